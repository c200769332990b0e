"""What a report says, before a format decides how it looks. All text here is unescaped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from topodiag.report.figures import UNKNOWN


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
