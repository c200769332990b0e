"""Each pair's bandwidth when there are few, and the worst when there are many."""

import numpy as np

from topodiag.arrays import Ints
from topodiag.journal.records import Status
from topodiag.report.figures import figure, line_percent, percent
from topodiag.report.latency import latency_tables
from topodiag.report.layout import Section, Table
from topodiag.report.routes import Routes
from topodiag.report.view import View

FEW_PAIRS = 32
WORST_HEALTHY = 5
MAX_WEAK = 50
ENDINGS = {
    Status.NO_CONNECTION: "no connection",
    Status.TIMED_OUT: "timed out",
    Status.FAILED: "failed",
    Status.CORRUPT: "wrong bytes",
}


def pairs_section(view: View) -> Section:
    """List the pairs' bandwidth, and then their latency."""
    return Section("Pairs", tables=[*_bandwidth_tables(view), *latency_tables(view)])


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
        rows = rows[np.lexsort((view.flow_share[rows], ~flows.weak[rows]))]
        rows = rows[np.sort(np.unique(pair[rows], return_index=True)[1])]
        weak = int(flows.weak[rows].sum())
        chosen = rows[: min(weak, view.max_rows, MAX_WEAK) or WORST_HEALTHY].tolist()
        caption = f"The {len(chosen)} worst of {len(rows):,} pairs ({weak:,} weak), in GB/s"
    routes = Routes(view.fabric)
    headers = (
        "round",
        "A",
        "B",
        "A to B",
        "B to A",
        "expected",
        "share",
        "of line rate",
        "status",
        "crosses",
    )
    cells = [_cells(view, routes, row, pair) for row in chosen]
    alarming = {
        i
        for i, row in enumerate(cells)
        if not row[headers.index("status")].startswith(("ok", "not compared"))
    }
    table = Table(caption, headers, "rllrrrrrll", cells, alarming=alarming)
    return [table.without_blank_columns()]


def _first_of_each_round(view: View, rows: Ints, pair: Ints) -> list[int]:
    first: dict[tuple[int, int], int] = {}
    for row in rows.tolist():
        first.setdefault((view.result.flows.round[row], pair[row]), row)
    return list(first.values())


def _cells(view: View, routes: Routes, row: int, pair: Ints) -> list[str]:
    flows, labels = view.result.flows, view.result.topology.labels
    src, dst = int(flows.src[row]), int(flows.dst[row])
    both = np.flatnonzero((pair == pair[row]) & (flows.round == flows.round[row]))
    back = both[flows.src[both] != src]
    worse = both[np.argmin(view.flow_share[both])]
    low = view.flow_share[worse] < view.result.topology.marks.peer_fail
    compared = bool(np.isfinite(flows.expected[worse]))
    sound = "not compared" if not compared else "ok, though low" if low else "ok"
    judged = "weak" if flows.weak[both].any() else sound
    ending = ENDINGS.get(Status(flows.status[both].max()), judged)
    return [
        str(flows.round[row]),
        labels[src],
        labels[dst],
        figure(flows.gbytes_per_s[row]),
        figure(flows.gbytes_per_s[back[0]] if len(back) else None),
        figure(flows.expected[worse]),
        percent(view.flow_share[worse] if compared else None),
        line_percent(flows.line_share[both].min()),
        ending + (", retest" if flows.retest[row] else ""),
        routes.describe(src, dst, int(flows.crosses[row])),
    ]
