"""The technician's list: a row for each cable that a finding points at."""

import csv
import io
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from topodiag.analysis.repair import retest_command
from topodiag.analysis.result import Finding
from topodiag.hostrange import natural_key
from topodiag.report.figures import figure, known
from topodiag.report.layout import Section, Table
from topodiag.report.view import View, group_of
from topodiag.terminal import printable

FORMULA_STARTS = tuple("=+-@")


class Job(NamedTuple):
    """One row; its fields are the CSV's columns. A finding on no known cable gives its target instead."""

    finding: str
    severity: str
    confirmed: str
    direction: str
    action: str
    retest: str
    a: str
    a_rack: str = ""
    a_port: str = ""
    b: str = ""
    b_rack: str = ""
    b_port: str = ""
    label: str = ""
    measured_gbytes_per_s: str = ""
    expected_gbytes_per_s: str = ""


COLUMNS = (*Job._fields[:4], *Job._fields[6:], "action", "retest", "simulated")


def cables_of(view: View, finding: Finding) -> list[int]:
    """Return the cables that a finding names or, failing that, those of its endpoints."""
    if finding.kind in ("cluster", "rail"):  # a cause that every node shares is in no one cable
        return []
    if finding.kind == "path" and view.fabric.assumed[view.fabric.leaf_of[list(finding.endpoints)]].all():
        return []  # the fault is between the two, in wiring that nobody described
    if finding.cables or finding.kind == "uplinks":
        return list(finding.cables)
    return [cable for endpoint in finding.endpoints for cable in view.endpoint_cables.get(endpoint, ())]


def work_list(view: View) -> dict[str, list[Job]]:
    """Return the jobs, failures first, under the name of each group; without grouping that is ''."""
    placed: dict[int | str, tuple[str, Job]] = {}
    racks = _racks(view)
    for finding in view.findings:
        job = _job(view, finding)
        cables: list[int | None] = [*cables_of(view, finding)]
        for cable in cables or [None]:
            key = finding.id if cable is None else cable
            if key in placed:
                group, first = placed[key]
                placed[key] = group, _joined(first, job)
            else:
                row = job if cable is None else _on_cable(view, job, cable, racks)
                placed[key] = _group(view, finding, cable, racks), row
    groups = defaultdict(list)
    for group, job in placed.values():
        groups[group].append(job)
    return {name: groups[name] for name in sorted(groups, key=natural_key)}


def _racks(view: View) -> dict[str, str]:
    topology = view.result.topology
    of_node = {node.name: node.rack or "" for node in topology.nodes}
    of_endpoint = {endpoint.label: of_node[endpoint.node] for endpoint in topology.endpoints}
    return of_endpoint | {switch.name: switch.rack or "" for switch in topology.switches}


def _number(value: float | None) -> str:
    return "" if known(value) is None else figure(value)


def _job(view: View, finding: Finding) -> Job:
    is_pair = finding.kind == "path" and len(finding.endpoints) == 2
    a, b = (view.result.topology.labels[i] for i in finding.endpoints) if is_pair else (finding.target, "")
    return Job(
        finding=finding.id,
        severity=finding.severity,
        confirmed="yes" if finding.confirmed else "no",
        direction=finding.direction or "",
        action=finding.action or finding.summary,
        retest=retest_command(view.result, [finding]) or "",
        a=a,
        b=b,
        measured_gbytes_per_s=_number(finding.measured),
        expected_gbytes_per_s=_number(finding.expected),
    )


def _joined(first: Job, other: Job) -> Job:
    action = first.action if other.action in first.action else f"{first.action} {other.action}"
    return first._replace(finding=f"{first.finding}; {other.finding}", action=action)


def _on_cable(view: View, job: Job, index: int, racks: dict[str, str]) -> Job:
    cable, links, fabric = view.result.topology.cables[index], view.result.links, view.fabric
    # An assumed switch is nothing that anyone can walk to.
    return job._replace(
        a="" if fabric.assumed[fabric.cable_a[index]] else cable.a,
        a_rack=racks[cable.a],
        a_port=cable.a_port or "",
        b="" if fabric.assumed[fabric.cable_b[index]] else cable.b,
        b_rack=racks[cable.b],
        b_port=cable.b_port or "",
        label=cable.label or "",
        measured_gbytes_per_s=_number(links.measured[index]) or job.measured_gbytes_per_s,
        expected_gbytes_per_s=_number(links.expected[index]) or job.expected_gbytes_per_s,
    )


def _group(view: View, finding: Finding, cable: int | None, racks: dict[str, str]) -> str:
    fabric, grouping = view.fabric, view.group_by
    if grouping is None:
        return ""
    ends = finding.endpoints if cable is None else (fabric.cable_a[cable], fabric.cable_b[cable])
    if cable is None:
        names = {group_of(view.fabric, endpoint, grouping) for endpoint in ends}
        return names.pop() if len(names) == 1 else f"no {grouping}"
    lower = min(ends, key=fabric.tier.__getitem__)
    if lower < fabric.n_endpoints:
        return group_of(view.fabric, lower, grouping)
    switch = fabric.names[lower]
    return {"leaf": switch, "rack": racks[switch] or "no rack"}.get(grouping, "between switches")


def worklist_section(view: View, max_rows: int | None = None) -> Section:
    """Lay the jobs out for reading, a table for each group."""
    groups = work_list(view)
    if not groups:
        return Section("Work list", ["No finding calls for work."])
    headers = ("finding", "end A", "end B", "GB/s", "expected", "action", "retest")
    total = sum(map(len, groups.values()))
    room = total if max_rows is None else max_rows
    tables = []
    for name, jobs in groups.items():
        if room > 0:
            caption = f"{(view.group_by or '').capitalize()}: {name}" if name else ""
            rows = [_cells(job, above) for above, job in pairwise([None, *jobs[:room]]) if job]
            tables.append(Table(caption, headers, "lllrrlc", rows).without_blank_columns())
        room -= len(jobs)
    lines = (
        [f"The first {max_rows} of {total:,} rows. The CSV and the Markdown have all."] if room < 0 else []
    )
    return Section("Work list", lines, tables)


def _cells(job: Job, above: Job | None) -> tuple[str, ...]:
    again = above is not None and (above.finding, above.action) == (job.finding, job.action)

    def end(name: str, rack: str, port: str, label: str = "") -> str:
        facts = (("port ", port), ("rack ", rack), ("cable ", label))
        return ", ".join([name, *(word + fact for word, fact in facts if fact)])

    return (
        f"{job.severity.upper()} {job.finding}{'' if job.confirmed == 'yes' else ' (not confirmed)'}",
        end(job.a, job.a_rack, job.a_port, job.label),
        end(job.b, job.b_rack, job.b_port),
        job.measured_gbytes_per_s,
        job.expected_gbytes_per_s,
        "as above" if again else job.action,
        "" if again else job.retest,
    )


def render_csv(view: View) -> str:
    """Return the work list as CSV in which no cell is a formula."""
    out = io.StringIO()
    writer = csv.DictWriter(out, COLUMNS, lineterminator="\n")
    writer.writeheader()
    simulated = {"simulated": "yes" if view.result.launch.simulated else "no"}
    for jobs in work_list(view).values():
        writer.writerows(
            {key: _inert(cell) for key, cell in job._asdict().items()} | simulated for job in jobs
        )
    return out.getvalue()


def _inert(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell
