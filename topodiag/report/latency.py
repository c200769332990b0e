"""A run's latencies: by hop count, then pair by pair."""

import math
from typing import Any

import numpy as np

from topodiag.analysis.latency.table import Latencies
from topodiag.analysis.result import Result
from topodiag.arrays import Ints, combine, split
from topodiag.journal.records import Status
from topodiag.report.figures import UNKNOWN, figure
from topodiag.report.layout import Table
from topodiag.report.view import View
from topodiag.topology.fabric import Crosses

WORST_HEALTHY = 5
MAX_WEAK = 50


def latency_tables(view: View) -> list[Table]:
    """Give the spread for each hop count, and list the weak pairs or else the slowest."""
    table = view.result.latencies
    if table is None:
        return []
    rows = np.flatnonzero((view.shown[table.src] | view.shown[table.dst]) & (table.src < table.dst))
    tables = [_by_hops(view, table, rows), _by_pair(view, table, rows)]
    return [each for each in tables if each.rows]


def _by_hops(view: View, table: Latencies, rows: Ints) -> Table:
    rows, cells = rows[np.isfinite(table.latency_us[rows])], []
    for _, own in split(combine(table.hops[rows] + 1, table.crosses[rows].astype(int))):
        first, times = rows[own[0]], table.latency_us[rows[own]]
        pairs = len(np.unique(combine(table.src[rows[own]], table.dst[rows[own]])))
        spread = map(figure, np.quantile(times, (0, 0.5, 0.99, 1)))
        cells.append([_hops(table, first), Crosses(table.crosses[first]).word, f"{pairs:,}", *spread])
    limit_us = view.result.topology.contract.max_latency_us
    caption = "Latency, in µs one way" + (f" (threshold {limit_us:g})" if limit_us else "")
    return Table(
        caption, ("switches", "crosses", "pairs", "lowest", "median", "99%", "highest"), "rlrrrrr", cells
    )


def _by_pair(view: View, table: Latencies, rows: Ints) -> Table:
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
            figure(table.latency_us[row]),
            figure(table.expected_us[row]),
            _hops(table, row),
            _standing(table, row),
        ]
        for row in chosen
    ]
    caption = f"The {len(chosen)} slowest of {len(rows):,} pairs ({weak:,} weak), in µs one way"
    headers = ("round", "A", "B", "latency", "expected", "switches", "status")
    return Table(caption, headers, "rllrrrl", cells, alarming=set(range(min(weak, len(cells)))))


def _hops(table: Latencies, row: int) -> str:
    return UNKNOWN if table.hops[row] < 0 else str(table.hops[row])


def _standing(table: Latencies, row: int) -> str:
    if table.status[row] != Status.OK:
        return Status(table.status[row]).name.lower().replace("_", " ")
    return "weak" if table.weak[row] else "ok" if np.isfinite(table.expected_us[row]) else "not compared"


def latency_rows(result: Result, most: int) -> tuple[list[dict[str, Any]], int]:
    """Return the latencies as rows of the JSON's `pairs`, and how many were left out.

    Past `most`, only the weak ones are listed. Their rounds are numbered after those of bandwidth.
    """
    table, labels = result.latencies, result.topology.labels
    if table is None:
        return [], 0
    first_round = int(result.flows.round.max(initial=-1)) + 1
    listed = np.flatnonzero(table.weak | (len(table.weak) <= most)).tolist()
    rows = [
        {
            "round": first_round + int(table.round[row]),
            "src": labels[table.src[row]],
            "dst": labels[table.dst[row]],
            "gbytes_per_s": 0.0 if math.isnan(table.latency_us[row]) else None,
            "weak": bool(table.weak[row]),
            "retest": bool(table.retest[row]),
            "expected": None,
            "line_share": None,
            "crosses": Crosses(table.crosses[row]).word,
            "status": Status(table.status[row]).name.lower(),
            "latency_us": _number(table.latency_us[row]),
            "expected_latency_us": _number(table.expected_us[row]),
            "hops": None if table.hops[row] < 0 else int(table.hops[row]),
        }
        for row in listed
    ]
    return rows, len(table.weak) - len(rows)


def _number(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None
