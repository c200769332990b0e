"""A run's measurements as tables, for the terminal, Markdown and HTML.

In order: the endpoints, the pairs' bandwidth, their latency, sweeps and burn-ins, and the collectives.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean, median

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from topodiag.analysis.analyzers.collectives import family
from topodiag.analysis.result import Latencies, LinkStatus
from topodiag.analysis.wording import listed, utc_time
from topodiag.arrays import Ints, combine, split
from topodiag.journal.records import CollectiveRow, Status
from topodiag.report.headline import off_network_phrase
from topodiag.report.layout import (
    UNKNOWN,
    Alarm,
    Caution,
    Section,
    Table,
    first_rows,
    line_percent,
    name_range,
    percent,
    three_digits,
)
from topodiag.report.view import View, group_of
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.units import format_size

MAX_RAILS = 32
SYMBOLS = {
    LinkStatus.UNTESTED: "-",
    LinkStatus.OK: "o",
    LinkStatus.SUSPECT: Caution("?"),
    LinkStatus.WEAK: Alarm("X"),
}
FEW_PAIRS = 32
WORST_HEALTHY = 5
MAX_WEAK = 50
ENDINGS = {
    Status.NO_CONNECTION: Alarm("no connection"),
    Status.TIMED_OUT: Alarm("timed out"),
    Status.FAILED: Alarm("failed"),
    Status.CORRUPT: Alarm("wrong bytes"),
}
FEW_ROWS = 64
CASE = ("operation", "size", "data")
Rows = Sequence[CollectiveRow]


def map_section(view: View) -> Section:
    """Draw the map in characters. Nodes that look the same share a row, so any cluster takes a few lines."""
    status = view.endpoint_status
    if not (view.result.endpoints.status != LinkStatus.UNTESTED).any():
        return Section("Nodes and rails")
    names, column = columns(view)
    nodes = view.result.topology.nodes
    grid = np.full((len(nodes), len(names)), -1)
    grid[view.fabric.node_of[view.shown], column[view.shown]] = status[view.shown]
    alike = defaultdict(list)
    for node, row in zip(nodes, grid.tolist(), strict=True):
        if max(row) >= 0:
            alike[tuple(row)].append(node.name)
    rows = [
        [name_range(alike[row], "node"), *(SYMBOLS[LinkStatus(s)] if s >= 0 else "" for s in row)]
        for row in sorted(alike, key=lambda row: (-max(row), -row.count(max(row))))
    ]
    caption = "Nodes and rails: o ok, ? suspect, X weak, - not verified"
    table = first_rows(caption, ("nodes", *names), "l" * (len(names) + 1), rows, view.max_rows)
    return Section("Nodes and rails", tables=[table])


def columns(view: View) -> tuple[list[str], Ints]:
    """Return the map's column names and each endpoint's column: its rail, or its place if rails are many."""
    fabric = view.fabric
    if len(fabric.topology.rails) <= MAX_RAILS:
        return list(fabric.topology.rails), fabric.rail_of
    place = np.arange(fabric.n_endpoints) - fabric.first_of_node
    return [f"#{i}" for i in range(place.max() + 1)], place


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
    headers = (
        grouping,
        "tested",
        "lowest",
        "median",
        "highest",
        "expected",
        "of line rate",
        "weak",
        "suspect",
    )
    caption = f"Endpoints of each {grouping}, in GB/s"
    if grouping == "rail" and not view.result.launch.rails_chosen:
        caption += " (this transport chooses its own NIC, so a rail here is only a rank's place)"
    alarming = {i for i, (_, members) in enumerate(groups) if parts.status[members].max() == LinkStatus.WEAK}
    table = Table(caption, headers, "lrrrrrrrr", rows, len(groups) - len(rows), alarming)
    return Section(title, tables=[table.without_blank_columns()])


def _group_cells(view: View, endpoints: list[int]) -> list[str]:
    parts = view.result.endpoints
    status, measured, expected = (c[endpoints] for c in (parts.status, parts.measured, parts.expected))
    measured, expected, of_line = (
        column[np.isfinite(column)] for column in (measured, expected, view.endpoint_line_share[endpoints])
    )
    return [
        f"{(status != LinkStatus.UNTESTED).sum()} of {len(endpoints)}",
        *(map(three_digits, np.percentile(measured, [0, 50, 100])) if len(measured) else [UNKNOWN] * 3),
        three_digits(float(np.median(expected)) if len(expected) else None),
        line_percent(float(np.median(of_line)) if len(of_line) else None),
        str((status == LinkStatus.WEAK).sum()),
        str((status == LinkStatus.SUSPECT).sum()),
    ]


def pairs_section(view: View) -> Section:
    """List the pairs' bandwidth, and then their latency."""
    return Section("Pairs", tables=[*_bandwidth_tables(view), *_latency_tables(view)])


def _bandwidth_tables(view: View) -> list[Table]:
    """List pairs, each with both its directions where one round measured both."""
    flows = view.result.flows
    rows = np.flatnonzero(view.shown_flows)
    if not len(rows):
        return []
    low, high = np.minimum(flows.src, flows.dst), np.maximum(flows.src, flows.dst)
    pair = low.astype(np.int64) * len(view.shown) + high
    if len(rows) <= 2 * FEW_PAIRS and len(chosen := _first_of_each_round(view, rows, pair)) <= FEW_PAIRS:
        caption = "Each pair, in GB/s"
    else:
        rows = rows[np.lexsort((view.flow_share[rows], np.isnan(flows.expected[rows]), ~flows.weak[rows]))]
        rows = rows[np.sort(np.unique(pair[rows], return_index=True)[1])]
        weak = int(flows.weak[rows].sum())
        chosen = rows[: min(weak, view.max_rows, MAX_WEAK) or WORST_HEALTHY].tolist()
        caption = f"The {len(chosen)} worst of {len(rows):,} pairs ({weak:,} weak), in GB/s"
    routes = _Routes(view.fabric)
    headers = (
        "round",
        "A",
        "B",
        "A to B",
        "B to A",
        "expected",
        "of expected",
        "of line rate",
        "status",
        "crosses",
    )
    cells = [_pair_cells(view, routes, row, pair) for row in chosen]
    alarming = {i for i, row in enumerate(cells) if any(isinstance(cell, Alarm) for cell in row)}
    table = Table(caption, headers, "rllrrrrrll", cells, alarming=alarming)
    return [table.without_blank_columns()]


def _first_of_each_round(view: View, rows: Ints, pair: Ints) -> list[int]:
    first: dict[tuple[int, int], int] = {}
    for row in rows.tolist():
        first.setdefault((view.result.flows.round[row], pair[row]), row)
    return list(first.values())


def _pair_cells(view: View, routes: "_Routes", row: int, pair: Ints) -> list[str]:
    flows, labels = view.result.flows, view.result.topology.labels
    src, dst = int(flows.src[row]), int(flows.dst[row])
    both = np.flatnonzero((pair == pair[row]) & (flows.round == flows.round[row]))
    back = both[flows.src[both] != src]
    worse = int(both[np.argmin(view.flow_share[both])])
    # To match its peers is no 100%, where the line rate says what it is.
    low = view.flow_share[worse] < view.result.topology.marks.peer_warn
    compared = np.isfinite(flows.expected[worse]) and (low or np.isnan(flows.line_share[worse]))
    status = _pair_status(view, both, worse)
    if flows.retest[row]:
        status = type(status)(f"{status}, retest")
    return [
        str(flows.round[row]),
        labels[src],
        labels[dst],
        three_digits(flows.gbytes_per_s[row]),
        three_digits(flows.gbytes_per_s[back[0]] if len(back) else None),
        three_digits(flows.expected[worse]),
        percent(view.flow_share[worse] if compared else None),
        line_percent(flows.line_share[both].min()),
        status,
        routes.describe(src, dst, int(flows.crosses[row])),
    ]


def _pair_status(view: View, both: Ints, worse: int) -> str:
    """Say how a pair did, from the rows of both its directions and that of the slower one."""
    flows = view.result.flows
    if ending := ENDINGS.get(Status(flows.status[both].max())):
        return ending
    if flows.weak[both].any():
        return Alarm("weak")
    if not np.isfinite(flows.expected[worse]):
        return "not compared"
    return "ok, though low" if view.flow_share[worse] < view.result.topology.marks.peer_warn else "ok"


class _Routes:
    """Shortest routes over a fabric's switches. Which of them a flow took is not known."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        a, b, trunk = fabric.cable_a, fabric.cable_b, fabric.between_switches
        size = len(fabric.names)
        self._graph = coo_array((np.ones(trunk.sum()), (a[trunk], b[trunk])), shape=(size, size)).tocsr()

    def describe(self, src: int, dst: int, crosses: int) -> str:
        """Return each hop in turn, such as `leaf1 > spine[1-8] > leaf4`."""
        fabric = self._fabric
        leaves = fabric.leaf_of[[src, dst]]
        if crosses == Crosses.NODE:
            return off_network_phrase(fabric.node_of[src] != fabric.node_of[dst])
        if crosses not in (Crosses.LEAF, Crosses.SPINE) or leaves.min() < 0:
            return Crosses(crosses).word
        from_src, from_dst = dijkstra(self._graph, directed=False, indices=leaves, unweighted=True)
        length = from_src[leaves[1]]
        if not np.isfinite(length):
            return Crosses(crosses).word
        on_route = from_src + from_dst == length
        hops = (np.flatnonzero(on_route & (from_src == hop)) for hop in range(int(length) + 1))
        return " > ".join(name_range([fabric.names[v] for v in hop], "switch", 30) for hop in hops)


def latency_section(view: View) -> Section:
    """Give the latencies, unless the section of pairs has them already."""
    return Section("Latency", tables=[] if "pairs" in view.sections else _latency_tables(view))


def _latency_tables(view: View) -> list[Table]:
    """Give the spread for each hop count, and list the weak pairs or else the slowest."""
    table = view.result.latencies
    if table is None:
        return []
    rows = np.flatnonzero((view.shown[table.src] | view.shown[table.dst]) & (table.src < table.dst))
    tables = [_latency_by_hops(view, table, rows), _latency_by_pair(view, table, rows)]
    return [each for each in tables if each.rows]


def _latency_by_hops(view: View, table: Latencies, rows: Ints) -> Table:
    rows, cells = rows[np.isfinite(table.latency_us[rows])], []
    for _, own in split(combine(table.hops[rows] + 1, table.crosses[rows].astype(int))):
        first, times = rows[own[0]], table.latency_us[rows[own]]
        pairs = len(np.unique(combine(table.src[rows[own]], table.dst[rows[own]])))
        spread = map(three_digits, np.quantile(times, (0, 0.5, 0.99, 1)))
        cells.append([_hop_count(table, first), Crosses(table.crosses[first]).word, f"{pairs:,}", *spread])
    limit_us = view.result.topology.contract.max_latency_us
    caption = "Latency, in µs one way" + (f" (threshold {limit_us:g})" if limit_us else "")
    return Table(
        caption, ("switches", "crosses", "pairs", "lowest", "median", "99%", "highest"), "rlrrrrr", cells
    )


def _latency_by_pair(view: View, table: Latencies, rows: Ints) -> Table:
    labels, pair = view.result.topology.labels, combine(table.src, table.dst)
    excess = np.nan_to_num(table.latency_us - np.nan_to_num(table.expected_us), nan=np.inf)
    rows = rows[np.lexsort((-excess[rows], ~table.weak[rows]))]
    rows = rows[np.sort(np.unique(pair[rows], return_index=True)[1])]
    weak = int(table.weak[rows].sum())
    chosen = rows[: min(weak, view.max_rows, MAX_WEAK) or WORST_HEALTHY].tolist()
    cells = [
        [
            str(table.round[row]),
            labels[table.src[row]],
            labels[table.dst[row]],
            three_digits(table.latency_us[row]),
            three_digits(table.expected_us[row]),
            _hop_count(table, row),
            _latency_status(table, row),
        ]
        for row in chosen
    ]
    caption = f"The {len(chosen)} slowest of {len(rows):,} pairs ({weak:,} weak), in µs one way"
    headers = ("round", "A", "B", "latency", "expected", "switches", "status")
    return Table(caption, headers, "rllrrrl", cells, alarming=set(range(min(weak, len(cells)))))


def _hop_count(table: Latencies, row: int) -> str:
    return UNKNOWN if table.hops[row] < 0 else str(table.hops[row])


def _latency_status(table: Latencies, row: int) -> str:
    if table.status[row] != Status.OK:
        return ENDINGS[Status(table.status[row])]
    if table.weak[row]:
        return Alarm("weak")
    return "ok" if np.isfinite(table.expected_us[row]) else "not compared"


def curves_section(view: View) -> Section:
    """List the spread of each class of pairs at each message size."""
    points = sorted(view.result.curves, key=lambda point: (point.crosses, point.size_bytes))
    rows = [
        [p.crosses, format_size(p.size_bytes), *map(three_digits, (p.low, p.median, p.high))] for p in points
    ]
    headers = ("crosses", "size", "lowest", "median", "highest")
    swept = len({point.size_bytes for point in points}) > 1
    table = Table(
        "Pairs at each message size, in GB/s; only the large sizes decide the verdict", headers, "lrrrr", rows
    )
    return Section("Bandwidth over message size", tables=[table] if swept else [])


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
            utc_time(point.time),
            str(point.cycle),
            percent(point.low_share),
            percent(point.median_share),
            three_digits(point.max_gpu_celsius),
            listed(point.findings, 2),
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


def collectives_section(view: View) -> Section:
    """List every group when there are few, and similar groups together when there are many."""
    rows = [
        row for row in view.result.collectives if not row.endpoints or view.shown[list(row.endpoints)].any()
    ]
    if not rows:
        return Section("Collectives")
    limit = max(view.max_rows, FEW_ROWS)
    tables = (
        [each_group(rows, limit, "Each group")] if len(rows) <= FEW_ROWS else _similar_groups(rows, limit)
    )
    if len({row.variant for row in rows}) > 1:
        tables.append(_variants(rows, limit))
    if graphed := [row for row in rows if row.graphs]:
        tables += _graphs(graphed, limit)
    return Section("Collectives", tables=tables)


def _gather(rows: Iterable[CollectiveRow], key: Callable[[CollectiveRow], Hashable]) -> list[Rows]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def _case(row: CollectiveRow) -> tuple[str, str, str]:
    root = None if row.root is None else f"root {row.root}"
    data = " ".join(filter(None, (row.dtype, row.redop, root, "in-place" if row.in_place else None)))
    return row.op, format_size(row.size_bytes), data


def _group_shape(row: CollectiveRow) -> str:
    """Return `node x8` for `node:gpu007` with 8 members: what makes groups alike."""
    return f"{family(row)} x{len(row.members)}"


def _named(name: str, row: CollectiveRow) -> str:
    return f"{name} ({row.variant})" if row.variant else name


def _check(rows: Rows) -> str:
    if wrong := sum(row.wrong or 0 for row in rows):
        return Alarm(f"{wrong:,} wrong")
    unchecked = any(row.wrong is None for row in rows)
    return ENDINGS.get(Status(max(row.status for row in rows)), "not checked" if unchecked else "ok")


def each_group(rows: Rows, limit: int, caption: str) -> Table:
    """List some groups, a row for each case."""
    cells = [
        (
            *_case(row),
            _named(row.group, row),
            str(len(row.members)),
            *map(three_digits, (row.time_us, row.algbw, row.busbw)),
            _check([row]),
            row.detail,
        )
        for row in rows
    ]
    headers = (*CASE, "group", "ranks", "time us", "algbw", "busbw", "check", "detail")
    return first_rows(f"{caption}, in GB/s", headers, "lrllrrrrll", cells, limit).without_blank_columns()


def _similar_groups(rows: Rows, limit: int) -> list[Table]:
    caption = "Similar groups: bus bandwidth in GB/s"
    cases = _gather(rows, lambda row: (*_case(row), _group_shape(row), row.variant))
    if len(cases) > limit:
        caption += f", at the largest size; the check covers all {len(cases):,} cases"
        cases = _gather(rows, lambda row: (row.op, _group_shape(row), row.variant))
    headers = (*CASE, "kind", "groups", "time us", "lowest", "median", "highest", "slowest", "check")
    tables = [first_rows(caption, headers, "lrllrrrrrll", [_similar_cells(case) for case in cases], limit)]
    if bad := [row for row in rows if row.wrong or row.status != Status.OK]:
        tables.append(each_group(bad, limit, "Groups that failed"))
    return tables


def _similar_cells(rows: Rows) -> Sequence[str]:
    case = _case(max(rows, key=lambda row: row.size_bytes))
    timed = sorted((row for row in rows if _case(row) == case), key=lambda row: row.busbw)
    spread = (timed[0].busbw, median(row.busbw for row in timed), timed[-1].busbw)
    return (
        *case,
        _named(_group_shape(timed[0]), timed[0]),
        str(len({row.group for row in timed})),
        *map(three_digits, (median(row.time_us for row in timed), *spread)),
        timed[0].group,
        _check(rows),
    )


def _variants(rows: Rows, limit: int) -> Table:
    variants = list(dict.fromkeys(row.variant for row in rows))
    cells = []
    for case in _gather(rows, lambda row: (*_case(row), _group_shape(row))):
        speeds = ([row.busbw for row in case if row.variant == variant] for variant in variants)
        cells.append(
            (
                *_case(case[0]),
                _group_shape(case[0]),
                *(three_digits(median(s)) if s else UNKNOWN for s in speeds),
            )
        )
    headers = (*CASE, "kind", *(variant or "site" for variant in variants))
    caption = "NCCL settings side by side: median bus bandwidth in GB/s"
    return first_rows(caption, headers, "lrll" + "r" * len(variants), cells, limit)


def _graphs(rows: Rows, limit: int) -> list[Table]:
    means, iterations = [], []
    for row in rows:
        graphs, case = row.graphs or {}, (*_case(row), _named(row.group, row))
        times = {way: graphs.get(f"{way}_us", ()) for way in ("plain", "graph")}
        values = (graphs.get("capture_us"), *(fmean(t) if len(t) else None for t in times.values()))
        means.append((*case, *map(three_digits, (*values, graphs.get("speedup"))), _check([row])))
        iterations += [(*case, way, " ".join(map(three_digits, t))) for way, t in times.items()]
    headers = (*CASE, "group", "capture", "plain mean", "graph mean", "speed-up", "check")
    return [
        first_rows("CUDA graphs against plain launches, in us", headers, "lrllrrrrl", means, limit),
        first_rows("Each iteration, in us", (*CASE, "group", "launch", "times"), "lrllll", iterations, limit),
    ]
