"""Read a table as spreadsheets and people save it."""

import csv
import io
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike

from topodiag.errors import InputError

MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"#(?!\d)")  # `#12` is a cable's number
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.I | re.A)

Columns = Mapping[str, Collection[str]]
"""By our name for a column, the headings that it may have, as `heading_key` gives them."""


def heading_key(heading: str) -> str:
    """Return a heading in lower case, with only its letters and digits."""
    return "".join(filter(str.isalnum, heading.lower()))


@dataclass(frozen=True)
class Table:
    """The part of a file from its header on."""

    file: str | PathLike[str]
    text: str
    delimiter: str
    header_line: int
    headings: Sequence[str]
    """As the file has them."""
    places: Mapping[str, int]
    """Where each of the columns that were asked for is, if the file has it."""

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line and trimmed cells, skipping blank rows, comments and repeated headers."""
        reader = csv.reader(io.StringIO(self.text), delimiter=self.delimiter, skipinitialspace=True)
        line = self.header_line
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and not _COMMENT.match(cells[0]) and cells != self.headings:
                    yield line, self._named(cells, line)
                line = self.header_line + reader.line_num
        except csv.Error as error:
            raise InputError(f"bad CSV ({error})", "check this row's quotes", self.file, line) from None

    def _named(self, cells: list[str], line: int) -> dict[str, str]:
        if any(cells[len(self.headings) :]):
            problem = f"this row has {len(cells)} cells, but the header has {len(self.headings)}"
            raise InputError(problem, f"quote any cell that holds {self.delimiter!r}", self.file, line)
        if any("\n" in cell and cell.count(self.delimiter) >= len(self.places) - 1 for cell in cells):
            raise InputError("a quote swallows the rows after this one", "close it", self.file, line)
        return {name: cells[i] if i < len(cells) else "" for name, i in self.places.items()}


def find_table(
    text: str, file: str | PathLike[str], columns: Columns, required: Collection[str]
) -> Table | None:
    """Return the table under the first line that has the required columns, or None if no line has."""
    offset = 0
    for number, line in enumerate(itertools.islice(io.StringIO(text[: 2**20]), MAX_TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            row = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            headings = [heading.strip() for heading in row]
            keys = _keys(headings, columns)
            found = {name: [i for i, key in enumerate(keys) if key in columns[name]] for name in columns}
            if all(found[name] for name in required):
                for places in found.values():
                    if len(places) > 1:
                        both = " and ".join(repr(headings[i]) for i in places[:2])
                        raise InputError(f"the columns {both} mean the same", "rename one", file, number)
                first = {name: places[0] for name, places in found.items() if places}
                return Table(file, text[offset:], delimiter, number, headings, first)
        offset += len(line)
    return None


def _keys(headings: Sequence[str], columns: Columns) -> list[str]:
    """Return the headings' keys. A second `port` is `port#2`, where a column asks for that."""
    keys = []
    seen = set()
    for key in map(heading_key, headings):
        again = key in seen and any(f"{key}#2" in wanted for wanted in columns.values())
        keys.append(f"{key}#2" if again else key)
        seen.add(key)
    return keys


def parse_number(cell: str) -> float:
    """Return the finite number in a cell, which may have a decimal comma."""
    if not _NUMBER.fullmatch(cell[:100]) or len(cell) > 100:
        raise InputError(f"{cell[:40]!r} is not a number", "write one such as 48.2, with no unit")
    number = float(cell.replace(",", "."))
    if not math.isfinite(number):
        raise InputError(f"{cell!r} is too large a number", "check the cell")
    return number
