"""What a report says, before a format decides how it looks: sections, tables, and numbers as text.

All text here is unescaped. Each format escapes it as it writes.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from topodiag.hostrange import compress
from topodiag.messages import counted
from topodiag.units import format_share

UNKNOWN = "-"
CODE = re.compile(r"(?<![^\s(])`([^`\s](?:[^`\n]*[^`\s])?)`(?![\w`])")
"""A command or a setting in a sentence. Pages show it as code, without its backticks."""


class Alarm(str):
    """A cell that reports a fault. A terminal shows it in red."""


class Caution(str):
    """A cell that reports a suspect part. A terminal shows it in yellow."""


@dataclass(frozen=True)
class Table:
    """Rows of text. `align` has a letter for each column: `l`eft, `r`ight, or `c` for a command."""

    caption: str
    headers: Sequence[str]
    align: str
    rows: Sequence[Sequence[str]]
    omitted: int = 0
    """Rows left out to keep it readable."""
    alarming: Collection[int] = ()
    """The rows to draw the eye to."""

    def without_blank_columns(self) -> "Table":
        """Return the table less the columns in which nothing is known."""
        kept = [i for i in range(len(self.headers)) if any(row[i] not in ("", UNKNOWN) for row in self.rows)]
        return replace(
            self,
            headers=[self.headers[i] for i in kept],
            align="".join(self.align[i] for i in kept),
            rows=[[row[i] for i in kept] for row in self.rows],
        )


@dataclass(frozen=True)
class Section:
    """Sentences, then tables, then commands to copy, each with what it does."""

    title: str
    lines: Sequence[str] = ()
    tables: Sequence[Table] = ()
    commands: Sequence[tuple[str, str]] = ()

    def __bool__(self) -> bool:
        return bool(self.lines or self.tables or self.commands)


def first_rows(
    caption: str, headers: Sequence[str], align: str, rows: Sequence[Sequence[str]], limit: int
) -> Table:
    """Make a table of no more than `limit` rows."""
    return Table(caption, headers, align, rows[:limit], max(0, len(rows) - limit))


def known(value: float | None) -> float | None:
    """Return a plain float, or None for what is unknown or not finite."""
    return None if value is None or not math.isfinite(value) else float(value)


def three_digits(value: float | None) -> str:
    """Give three significant digits, and never an exponent: 0.0125, 48.2, 3072."""
    value = known(value)
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:.{max(0, 2 - magnitude)}f}"


def percent(share: float | None) -> str:
    """Give a share as a whole percentage."""
    return UNKNOWN if known(share) is None else f"{share:.0%}"


def line_percent(share: float | None) -> str:
    """Give a share of the line rate, which may be far under 1%."""
    share = known(share)
    return UNKNOWN if share is None else format_share(share)


def name_range(names: Sequence[str], noun: str, width: int = 40) -> str:
    """Give names as a host range or, where that is too long, as their number and the first."""
    text = compress(names)
    if len(text) <= width or len(names) == 1:
        return text
    return f"{names[0]} and {counted(len(names) - 1, 'more ' + noun)}"
