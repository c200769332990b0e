"""The sections that sum up a run: by rail, over size, over time, and what it covered."""

import json
from collections import defaultdict

import numpy as np

from topodiag.analysis.result import LinkStatus
from topodiag.messages import counted
from topodiag.report.claims import limits, stages_left_out
from topodiag.report.figures import UNKNOWN, figure, known, moment, name_range, percent, some
from topodiag.report.headline import cables_tested, cautions, is_inspection, verdict_line
from topodiag.report.latency import latency_tables
from topodiag.report.layout import Section, Table, first_rows
from topodiag.report.record import record_tables
from topodiag.report.view import View, group_of
from topodiag.topology.fabric import Crosses
from topodiag.units import format_size

PART_WORDS = {"uplinks": "one leaf's uplinks", "spine": "the spines", "cable": "one cable between switches"}
"""For the keys of `Coverage.smallest_loss` that do not explain themselves."""


def groups_section(view: View) -> Section:
    """Sum up the endpoints of each rail, node, leaf or rack."""
    grouping, parts = view.group_by or "rail", view.result.endpoints
    title = f"By {grouping}"
    if not np.isfinite(parts.measured[view.shown]).any():
        return Section(title)
    members = defaultdict(list)
    for endpoint in np.flatnonzero(view.shown).tolist():
        members[group_of(view.fabric, endpoint, grouping)].append(endpoint)
    groups = list(members.items())
    if len(groups) > view.max_rows:
        groups.sort(key=lambda group: -int(parts.status[group[1]].max()))
    rows = [[name, *_group_cells(view, endpoints)] for name, endpoints in groups[: view.max_rows]]
    headers = (grouping, "tested", "lowest", "median", "highest", "expected", "weak", "suspect")
    caption = f"Endpoints of each {grouping}, in GB/s"
    if grouping == "rail" and not view.result.launch.rails_chosen:
        caption += " (this transport chooses its own NIC, so a rail here is only a rank's place)"
    alarming = {i for i, (_, members) in enumerate(groups) if parts.status[members].max() == LinkStatus.WEAK}
    table = Table(caption, headers, "lrrrrrrr", rows, len(groups) - len(rows), alarming)
    return Section(title, tables=[table])


def _group_cells(view: View, endpoints: list[int]) -> list[str]:
    parts = view.result.endpoints
    status, measured, expected = (c[endpoints] for c in (parts.status, parts.measured, parts.expected))
    measured, expected = measured[np.isfinite(measured)], expected[np.isfinite(expected)]
    return [
        f"{(status != LinkStatus.UNTESTED).sum()} of {len(endpoints)}",
        *(map(figure, np.percentile(measured, [0, 50, 100])) if len(measured) else [UNKNOWN] * 3),
        figure(float(np.median(expected)) if len(expected) else None),
        str((status == LinkStatus.WEAK).sum()),
        str((status == LinkStatus.SUSPECT).sum()),
    ]


def curves_section(view: View) -> Section:
    """List the spread of each class of pairs at each message size."""
    points = sorted(view.result.curves, key=lambda point: (point.crosses, point.size_bytes))
    rows = [[p.crosses, format_size(p.size_bytes), *map(figure, (p.low, p.median, p.high))] for p in points]
    headers = ("crosses", "size", "lowest", "median", "highest")
    swept = len({point.size_bytes for point in points}) > 1
    table = Table(
        "Pairs at each message size, in GB/s; only the large sizes are judged", headers, "lrrrr", rows
    )
    return Section("Bandwidth over message size", tables=[table] if swept else [])


def latency_section(view: View) -> Section:
    """Give the latencies, unless the section of pairs has them already."""
    return Section("Latency", tables=[] if "pairs" in view.sections else latency_tables(view))


def timeline_section(view: View) -> Section:
    """List a burn-in's stretches: all of a short one, or else its ends and those with findings."""
    points = list(view.result.timeline)
    if len(points) < 2:
        return Section("Time line")
    limit = min(view.max_rows, 24)
    if len(points) > limit:
        points = [points[0], *[point for point in points[1:-1] if point.findings][: limit - 2], points[-1]]
    rows = [
        [
            moment(point.time),
            str(point.cycle),
            percent(point.low_share),
            percent(point.median_share),
            figure(point.max_gpu_celsius),
            some(point.findings, 2),
        ]
        for point in points
    ]
    headers = ("time", "cycle", "lowest", "median", "GPU Celsius", "findings")
    omitted = len(view.result.timeline) - len(rows)
    return Section(
        "Time line",
        tables=[
            Table("Share of expected over time", headers, "lrrrrl", rows, omitted).without_blank_columns()
        ],
    )


def coverage_section(view: View) -> Section:
    """Say what was tested, what was not, and the smallest loss that would have shown."""
    result, coverage = view.result, view.result.coverage
    lines = []
    if not is_inspection(result):
        if tested := cables_tested(view):
            lines.append(f"{'Simulated' if result.launch.simulated else 'Tested'} {tested} cables.")
        if missed := np.flatnonzero(~coverage.measured).tolist():
            nodes = list(dict.fromkeys(result.topology.endpoints[i].node for i in missed))
            lines.append(
                f"Not measured: {counted(len(missed), 'endpoint')}, on {name_range(nodes, 'node', 200)}."
            )
    lines += _smallest_losses(view)
    if loads := coverage.uplink_load:
        least = min(loads, key=loads.__getitem__)
        low, high = percent(loads[least]), percent(max(loads.values()))
        span = low if low == high else f"{low} ({least}) to {high}"
        lines.append(f"Uplinks were loaded to {span} of their line rate, and are tested only that far.")
    return Section("Coverage", [*lines, *coverage.remarks])


def _smallest_losses(view: View) -> list[str]:
    """Say how small a loss would have shown in each kind of part, and in which kinds none would."""
    result = view.result
    seen = {kind: loss for kind, loss in result.coverage.smallest_loss.items() if known(loss) is not None}
    losses = ", ".join(f"{PART_WORDS.get(kind, kind)} {percent(loss)}" for kind, loss in seen.items())
    lines = [f"Smallest loss that this run could have seen: {losses}."] if seen else []
    if not (result.flows.crosses != Crosses.NODE).any():
        return lines
    kinds = [
        "endpoint",
        *(("uplinks", "spine") if (view.fabric.described & view.fabric.between_switches).any() else ()),
    ]
    if blind := [PART_WORDS.get(kind, "one endpoint") for kind in kinds if kind not in seen]:
        lines.append(f"This run could have missed a loss of any size in: {', '.join(blind)}.")
    return lines


def settings_section(view: View) -> Section:
    """List what a vendor would need to repeat the run."""
    launch = view.result.launch
    groups = {"Settings": launch.settings, "NCCL settings": launch.nccl_settings, "Versions": launch.versions}
    tables = [
        first_rows(
            caption, ("name", "value"), "ll", [(k, _setting(v)) for k, v in values.items()], view.max_rows
        )
        for caption, values in groups.items()
        if values
    ]
    return Section("Settings and versions", [f"Routing: {view.result.topology.routing}."], tables)


def _setting(value: object) -> str:
    if value is None:
        return UNKNOWN
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def signoff_section(view: View) -> Section:
    """Leave room for signatures under the verdict, and under what the run left undone."""
    rows = [(role, "", "", "") for role in ("Tested by", "Accepted by")]
    lines = [*cautions(view), f"{verdict_line(view.result)}.", *limits(view.result), *stages_left_out(view)]
    signatures = Table("", ("role", "name", "date", "signature"), "llll", rows)
    return Section("Sign-off", lines, [*record_tables(view), signatures])
