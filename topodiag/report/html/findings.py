"""What the page shows when a finding is clicked: its own cables, pairs or groups, with its own figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from topodiag.analysis.group_retests import rows_behind
from topodiag.analysis.result import Finding
from topodiag.messages import printable
from topodiag.report.collectives import each_group
from topodiag.report.figures import known, percent
from topodiag.report.headline import finding_facts
from topodiag.report.layout import Table
from topodiag.report.places import cables_of, is_inside_node, switch_of
from topodiag.report.view import View
from topodiag.report.worklist.jobs import Job, WorkList

MAX_FINDINGS = 1000
MAX_GROUPS = 16
MAX_CANDIDATES = 16


def finding_places(view: View, work: WorkList) -> Iterator[dict[str, Any]]:
    """Yield the place of each finding that the page has a card for."""
    jobs = defaultdict(list)
    for job in work.jobs:
        for finding in job.findings:
            jobs[finding.id].append(job)
    by_id = {finding.id: finding for finding in view.result.findings}
    for finding in view.findings[:MAX_FINDINGS]:
        own = jobs[finding.id]
        halves = [by_id[half.id] for half in own[0].findings] if finding.kind == "miswired" else []
        yield _place(view, finding, own, halves)


def _place(view: View, finding: Finding, jobs: Sequence[Job], halves: Sequence[Finding]) -> dict[str, Any]:
    ratio = "" if known(finding.ratio) is None else f" at {percent(finding.ratio)}"
    name = finding.target if finding.kind == "endpoint" else f"{finding.kind} {finding.target}"
    switch = switch_of(view, finding)
    # Hosts whose traffic crossed a spine, or a cable between switches, are not where its fault lies.
    above_leaves = finding.kind == "cable" or (switch is not None and view.fabric.tier[switch] != 1)
    own_figure = len(jobs) == 1 and jobs[0].measured is not None
    return {
        "kind": finding.kind,
        "target": printable(finding.target),
        "label": printable(name + ratio),
        "severity": finding.severity,
        "facts": ", ".join(finding_facts(finding)),
        "summary": printable(finding.summary),
        "candidates": [printable(name) for name in finding.candidates[:MAX_CANDIDATES]],
        "measured": known(finding.measured) if own_figure else None,
        "expected": known(finding.expected) if own_figure else None,
        "endpoints": () if above_leaves else finding.endpoints,
        "cables": list(dict.fromkeys(c for half in (finding, *halves) for c in cables_of(view, half))),
        "pairs": None if above_leaves else _which_pairs(view, finding),
        "tables": [_as_data(table) for table in _tables(view, finding, jobs)],
    }


def _which_pairs(view: View, finding: Finding) -> str | None:
    """Say which pairs show a finding: `between` its endpoints, `inside` its node, or `at` either end."""
    if is_inside_node(view, finding):
        return "inside"
    if finding.kind == "path":
        return "between"
    # Pairs that share uplinks each get a part of them, which is not the share that the uplinks have left.
    by_traffic = finding.ratio is not None or finding.kind in ("stall", "corruption")
    return "at" if by_traffic and finding.kind not in ("uplinks", "group") else None


def _tables(view: View, finding: Finding, jobs: Sequence[Job]) -> Iterator[Table]:
    if finding.kind == "uplinks" and jobs and all(job.absent for job in jobs):
        rows = [(str(j.a), str(j.b), "missing (ends inferred)" if j.inferred else "missing") for j in jobs]
        yield Table("Missing uplinks", ("from", "to", "status"), "lll", rows, alarming=range(len(rows)))
    if groups := rows_behind(view.result, finding):
        largest_first = sorted(groups, key=lambda row: (not row.wrong, -row.size_bytes, row.busbw))
        yield each_group(largest_first, MAX_GROUPS, "The collectives that showed it")


def _as_data(table: Table) -> dict[str, Any]:
    rows = [
        {"cells": [printable(cell) for cell in row], "alarming": i in table.alarming}
        for i, row in enumerate(table.rows)
    ]
    return {"caption": table.caption, "headers": table.headers, "rows": rows}
