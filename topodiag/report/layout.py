"""What a report says, before a format decides how it looks. All text here is unescaped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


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
