"""A result as text for a terminal or a job's log."""

from tabulate import tabulate

from topodiag.analysis.result import Result
from topodiag.core.causes import CAUSES
from topodiag.core.findings import Finding
from topodiag.messages import counted, printable
from topodiag.report import headline
from topodiag.report.headline import next_steps
from topodiag.report.layout import Alarm, Caution, Section, Table
from topodiag.report.measurements import (
    collectives_section,
    curves_section,
    groups_section,
    map_section,
    pairs_section,
    timeline_section,
)
from topodiag.report.sections import coverage_section, repair_section
from topodiag.report.signoff import record_tables, reservations
from topodiag.report.view import View

MAX_ROWS = 16
MAX_IN_FULL = 10
"""Findings past this many get a line each."""
MAX_FINDINGS = 60
MAX_EVIDENCE = 8
SCREEN_LINES = 24

BOLD, RED, GREEN, YELLOW = "1", "1;31", "1;32", "1;33"
STYLES = {"pass": GREEN, "fail": RED, "incomplete": YELLOW, "warn": YELLOW, "waived": BOLD}
CELL_STYLES: dict[type[str], str] = {Alarm: RED, Caution: YELLOW}


def render_text(result: Result, colour: bool = False) -> str:
    """Return the verdict, the findings and the measurements behind them, with no final newline."""
    view = View(result, max_rows=MAX_ROWS)
    pen = _Pen(colour)
    verdict = pen.styled(headline.verdict_line(result), STYLES[result.verdict])
    cautions = [pen.styled(line, YELLOW) for line in headline.cautions(view)]
    reserved = [pen.styled(line, YELLOW) for line in reservations(view)]
    opening = [headline.run_line(result), headline.bandwidth_line(result), headline.how_summed(result)]
    measurements = (
        map_section,
        pairs_section,
        groups_section,
        curves_section,
        timeline_section,
        collectives_section,
    )
    findings, incomplete = (
        _findings(pen, result.findings),
        pen.section(Section("Incomplete", result.incomplete)),
    )
    blocks = [
        [*cautions, verdict, *reserved, *(printable(line) for line in opening if line)],
        *([incomplete, *findings] if result.verdict == "incomplete" else [*findings, incomplete]),
        *map(pen.table, record_tables(view)),
        *(pen.table(table) for section in measurements for table in section(view).tables),
        pen.section(coverage_section(view)),
        pen.section(Section("Notes", result.notes)),
        pen.section(repair_section(view)),
    ]
    closing = [headline.thresholds_line(view), f"Run folder: {result.folder}" if result.folder else None]
    blocks.append([printable(line) for line in closing if line])
    if sum(map(len, blocks)) > SCREEN_LINES:  # the top has scrolled away
        blocks[-1] += [*cautions, verdict]
    return "\n\n".join("\n".join(block) for block in blocks if block)


class _Pen:
    """Writes lines in which users' text cannot act on the terminal."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour

    def styled(self, text: str, style: str | None) -> str:
        """Return text in a style, if there is colour."""
        text = printable(text)
        return f"\x1b[{style}m{text}\x1b[0m" if self._colour and style else text

    def section(self, section: Section) -> list[str]:
        """Return a heading over its sentences and commands, or nothing if it has none."""
        if not section:
            return []
        lines = [self.styled(section.title, BOLD), *(f"  {printable(line)}" for line in section.lines)]
        for purpose, commands in section.commands:
            listed = commands.split("\n")
            if len(listed) > MAX_FINDINGS:
                listed[MAX_ROWS:] = [f"# and {len(listed) - MAX_ROWS} more, which --json lists"]
            lines += [f"  {purpose}:", *(f"    {printable(line)}" for line in listed)]
        return lines

    def table(self, table: Table) -> list[str]:
        """Return a caption over aligned rows."""
        text = tabulate(
            [[self._cell(cell) for cell in row] for row in table.rows],
            [printable(header) for header in table.headers],
            tablefmt="plain",
            colalign=["right" if side == "r" else "left" for side in table.align] if table.rows else None,
            disable_numparse=True,
        )
        lines = text.split("\n") + (
            [f"... and {counted(table.omitted, 'more row')}"] if table.omitted else []
        )
        return [self.styled(table.caption, BOLD), *(f"  {line}".rstrip() for line in lines)]

    def _cell(self, cell: str) -> str:
        return self.styled(cell, CELL_STYLES.get(type(cell)))


def _findings(pen: _Pen, findings: tuple[Finding, ...]) -> list[list[str]]:
    brief = [
        _title(pen, finding) + (f" (cause: {CAUSES[finding.cause].name})" if finding.cause else "")
        for finding in findings[MAX_IN_FULL:MAX_FINDINGS]
    ]
    if len(findings) > MAX_FINDINGS:
        brief.append(f"... and {counted(len(findings) - MAX_FINDINGS, 'more finding')}")
    if brief:
        brief.append("--json and `topodiag report` give every finding in full.")
    first = findings[:MAX_IN_FULL]
    return [*(_in_full(pen, *each) for each in zip(first, next_steps(first), strict=True)), brief]


def _title(pen: _Pen, finding: Finding) -> str:
    facts = ", ".join(headline.finding_facts(finding)) or finding.summary
    status = headline.finding_status(finding)
    severity = pen.styled(status.upper(), STYLES[status])
    return f"{severity}  {pen.styled(f'{finding.kind} {finding.target}', BOLD)}: {printable(facts)}"


def _in_full(pen: _Pen, finding: Finding, action: str) -> list[str]:
    """Return a finding's lines. The cause and the next step come before the evidence, which may be long."""
    evidence = headline.finding_evidence(finding)
    n_own = len(finding.evidence) - bool(finding.cause_evidence)
    if n_own > MAX_EVIDENCE:
        evidence[MAX_EVIDENCE:n_own] = [f"and {n_own - MAX_EVIDENCE} more"]
    lines = [finding.summary] if headline.finding_facts(finding) else []
    if cause := headline.cause_phrase(finding):
        lines.append(f"Cause: {cause}")
    if action:
        lines.append(f"Next: {action}")
    lines += [f"- {line}" for line in evidence]
    return [_title(pen, finding), *(f"      {printable(line)}" for line in lines)]
