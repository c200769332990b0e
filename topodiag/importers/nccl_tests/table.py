"""The table of results that nccl-tests prints, whose columns differ by version, program and flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from topodiag.importers.nccl_tests.trial import ELEMENT_BYTES, Row, Timing

_FIGURE = r"N/A|-?(?:\d{1,15}(?:\.\d{1,9})?(?:e[+-]\d\d)?|inf|nan)"
_is_figure = re.compile(_FIGURE, re.ASCII).fullmatch
LEADING_FIGURE = re.compile(_FIGURE, re.ASCII)
_ROW = re.compile(
    rf"(?<![\w.])(\d{{1,15}})\s+(\d{{1,15}})\s+({'|'.join(ELEMENT_BYTES)})\b"
    r"(?:\s+(sum|prod|max|min|avg|mulsum|none)\b)?",
    re.ASCII,
)
_HEADER = re.compile(r"(?<!\w)(size\s+count|bytes\s+N)\s+type\s(.*busbw.*)")
_CHECKS = ("#wrong", "error", "res")


@dataclass(frozen=True)
class Columns:
    """The names of the figures that follow a row's type and reduction."""

    names: Sequence[str]
    time_unit_us: float = 1.0

    @classmethod
    def of_header(cls, line: str) -> "Columns | None":
        """Return the columns that a line announces, if it is the header."""
        if found := _HEADER.search(line):
            names = [name for name in found[2].split() if name not in ("redop", "op", "timestamp")]
            return cls(names, 1000.0 if found[1].startswith("bytes") else 1.0)
        return None

    @classmethod
    def of_width(cls, width: int) -> "Columns":
        """Return the columns of a row with this many figures, where the header is lost."""
        per_iteration = ("i_min", "i_max", "i_p99", "i_cv%") if width >= 16 else ()
        group = ("time", "algbw", "busbw", "#wrong", *per_iteration)
        return cls(("root",) * (width % 4 == 1) + group * 2)


@dataclass
class OpenRow:
    """A row as it is printed: in pieces, between which other output may fall."""

    start: re.Match[str]
    figures: list[str]

    @classmethod
    def of_line(cls, line: str) -> "OpenRow | None":
        """Return the row that begins on a line, after any prefix."""
        found = _ROW.search(line)
        return cls(found, list(takewhile(_is_figure, line[found.end() :].split()))) if found else None

    def is_whole(self, columns: Columns | None) -> bool:
        """Tell whether it has all its figures."""
        return len(self.figures) >= (len(columns.names) if columns else 8)

    def go_on(self, line: str) -> None:
        """Add the figures on a later line, if it has a timing's worth of them."""
        figures = list(takewhile(_is_figure, dropwhile(lambda word: not _is_figure(word), line.split())))
        if len(figures) >= 4:
            self.figures += figures

    def close(self, columns: Columns | None) -> Row:
        """Return the row, with the timings that are whole."""
        columns = columns or Columns.of_width(len(self.figures))
        cells = list(zip(columns.names, self.figures, strict=False))
        root = dict(cells).get("root", "")
        starts = [i for i, (name, _) in enumerate(cells) if name in ("time", "cputime")]
        timings = [
            _timing(dict(cells[start:end]), columns.time_unit_us)
            for start, end in zip(starts, [*starts[1:], None], strict=False)
        ]
        out_of_place, in_place = [*timings, None, None][:2]
        size, elements, dtype, redop = self.start.groups()
        root_rank = int(root) if root.removeprefix("-").isdecimal() else None
        return Row(int(size), int(elements), dtype, redop, root_rank, out_of_place, in_place)


def _timing(cells: dict[str, str], time_unit_us: float) -> Timing | None:
    figures = [cells.get("time", cells.get("cputime", "")), cells.get("algbw", ""), cells.get("busbw", "")]
    # The check comes last, so without it the bandwidth may have lost digits.
    if not any(name in cells for name in _CHECKS) or not all(figure[:1].isdecimal() for figure in figures):
        return None
    time, algbw, busbw = map(float, figures)
    # Before `#wrong` the column held the largest rounding error, which is no count.
    wrong = cells.get("#wrong", "")
    counted = wrong[:1].isdecimal() and "e-" not in wrong
    return Timing(time * time_unit_us, algbw, busbw, min(int(float(wrong)), 2**62) if counted else None)
