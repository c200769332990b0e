"""A report as Markdown, for tickets and wikis."""

import re

from topodiag.messages import counted, printable
from topodiag.report import headline
from topodiag.report.headline import next_steps
from topodiag.report.layout import CODE, Section, Table
from topodiag.report.sections import SECTIONS
from topodiag.report.signoff import record_section, reservations
from topodiag.report.view import View

# An underscore inside a word, as in mlx5_3, is no emphasis. The last three would start a link or a list.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?!$)|(?<=\d)[.)](?= )"
)


def render_markdown(view: View) -> str:
    """Return the verdict, and then each chosen section."""
    result = view.result
    facts = (
        headline.run_line(result),
        headline.bandwidth_line(result),
        headline.how_summed(result),
        headline.thresholds_line(view),
    )
    blocks = [
        f"# {escape(headline.title(view))}",
        *(f"> **{escape(line)}**" for line in headline.cautions(view)),
        f"**{headline.verdict_line(result)}**",
        "\n".join(f"- {_prose(line)}" for line in (*reservations(view), *facts) if line),
        *_section(Section("Incomplete", result.incomplete)),
        *(() if "signoff" in view.sections else _section(record_section(view))),
    ]
    notes = _section(Section("Notes", result.notes))
    for name in view.sections:
        if name == "signoff":  # nothing that bears on the verdict may come after the signatures
            blocks, notes = blocks + notes, []
        if name == "findings":
            blocks += _findings(view)
        elif name in SECTIONS:
            blocks += _section(SECTIONS[name](view))
    return "\n\n".join(blocks + notes) + "\n"


def escape(text: str) -> str:
    """Return Markdown that shows as just this text."""
    return _escaped(printable(text).strip())


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], text)


def _prose(text: str, in_table: bool = False) -> str:
    """Return a sentence, with its commands as code. In a table, a bar ends a cell even inside a code span."""
    pieces = CODE.split(printable(text).strip())
    return "".join(
        f"`{piece}`" if i % 2 and not (in_table and "|" in piece) else _escaped(piece)
        for i, piece in enumerate(pieces)
    )


def _backticks(code: str, least: int) -> str:
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", code)))


def _findings(view: View) -> list[str]:
    blocks = ["## Findings"] if view.findings else []
    for finding, action in zip(view.findings, next_steps(view.findings), strict=True):
        lines = [", ".join(headline.finding_facts(finding)), *headline.finding_evidence(finding)]
        blocks += [
            f"### {headline.finding_status(finding).upper()} {escape(f'{finding.kind} {finding.target}')}",
            _prose(finding.summary),
            f"**Cause:** {_prose(cause)}" if (cause := headline.cause_phrase(finding)) else "",
            f"**Next:** {_prose(action)}" if action else "",
            "\n".join(f"- {_prose(line)}" for line in lines if line),
        ]
    return [block for block in blocks if block]


def _section(section: Section) -> list[str]:
    if not section:
        return []
    blocks = [f"## {section.title}", "\n".join(f"- {_prose(line)}" for line in section.lines)]
    for table in section.tables:
        blocks += [escape(table.caption), _table(table)]
        blocks.append(f"And {counted(table.omitted, 'more row')}." if table.omitted else "")
    for purpose, commands in section.commands:
        fence = _backticks(commands, 3)
        blocks += [f"{purpose}:", "\n".join([fence, *map(printable, commands.split("\n")), fence])]
    return [block for block in blocks if block]


def _table(table: Table) -> str:
    rows = [
        [escape(header) for header in table.headers],
        ["---:" if side == "r" else "---" for side in table.align],
        *([_cell(cell, side) for cell, side in zip(row, table.align, strict=True)] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(text: str, side: str) -> str:
    if side != "c":
        return _prose(text, in_table=True)
    if not text or "|" in text:  # tables differ in how they unescape a bar inside a code span
        return escape(text)
    ticks = _backticks(text, 1)
    return f"{ticks} {printable(text)} {ticks}" if len(ticks) > 1 else f"`{printable(text)}`"
