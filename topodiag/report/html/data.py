"""What the page's scripts draw. Long columns of numbers travel as base64, to keep the file small."""

import base64
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from topodiag.analysis.result import LinkStatus, Parts
from topodiag.messages import printable
from topodiag.report.headline import is_inspection
from topodiag.report.html.findings import finding_places
from topodiag.report.json_format import plain
from topodiag.report.node_map import columns
from topodiag.report.pairs import ENDINGS
from topodiag.report.view import View
from topodiag.report.worklist.ends import Ends
from topodiag.report.worklist.jobs import WorkList
from topodiag.topology.fabric import Crosses

MAX_PAIRS = 300_000
BINS = 60

Data = dict[str, Any]


def page_data(view: View, work: WorkList) -> Data:
    """Return the fabric, its measurements and the findings' places."""
    result, fabric = view.result, view.fabric
    topology = result.topology
    column_names, column = columns(view)
    switches = slice(fabric.n_endpoints, None)
    ends = Ends(topology)
    return {
        "inspection": is_inspection(result),
        "lowShare": topology.marks.peer_fail,
        "nodes": {"name": _texts(topology.nodes, "name"), "rack": _texts(topology.nodes, "rack")},
        "rails": [printable(rail) for rail in topology.rails],
        "columns": [printable(name) for name in column_names],
        "endpoints": {
            "node": _packed(fabric.node_of, "i4"),
            "rail": _packed(fabric.rail_of, "i4"),
            "column": _packed(column, "i4"),
            "leaf": _packed(fabric.leaf_of, "i4"),
            "nic": _column([" ".join(endpoint.nics) for endpoint in topology.endpoints]),
            "shown": _packed(view.shown, "u1"),
            **_parts(result.endpoints),
        },
        "switches": {
            "name": _texts(topology.switches, "name"),
            "rack": _texts(topology.switches, "rack"),
            "tier": _packed(fabric.tier[switches], "i4"),
            "assumed": _packed(fabric.assumed[switches], "u1"),
        },
        "cables": {
            "a": _packed(fabric.cable_a, "i4"),
            "b": _packed(fabric.cable_b, "i4"),
            "aPort": _texts(topology.cables, "a_port"),
            "bPort": _texts(topology.cables, "b_port"),
            "aCage": _column([ends.cage(cable.a, cable.a_port) for cable in topology.cables]),
            "bCage": _column([ends.cage(cable.b, cable.b_port) for cable in topology.cables]),
            "pooled": _packed(view.pooled, "u1"),
            **_parts(result.links),
        },
        "pairs": _pairs(view),
        "findings": [
            place | {key: _packed(place[key], "i4") for key in ("endpoints", "cables")}
            for place in finding_places(view, work)
        ],
        "spread": plain(_spread(view)),
        "curves": plain([asdict(point) for point in result.curves]),
        "timeline": plain([{**asdict(point), "findings": len(point.findings)} for point in result.timeline]),
    }


def _packed(column: ArrayLike, kind: str) -> Data:
    return {"packed": kind, "base64": base64.b64encode(np.asarray(column, f"<{kind}").tobytes()).decode()}


def _texts(parts: tuple[Any, ...], field: str) -> list[str]:
    return _column([getattr(part, field) or "" for part in parts])


def _column(texts: list[str]) -> list[str]:
    """Return a column of text; an empty one if no part has any."""
    return [printable(text) for text in texts] if any(texts) else []


def _parts(parts: Parts) -> Data:
    return {
        "measured": _packed(parts.measured, "f4"),
        "expected": _packed(parts.expected, "f4"),
        "status": _packed(parts.status, "u1"),
    }


def _pairs(view: View) -> Data:
    """Return the worst row of each direction of each pair. Past the limit, the best are left out."""
    flows, n_endpoints = view.result.flows, view.fabric.n_endpoints
    rows = np.flatnonzero(view.shown_flows)
    rows = rows[np.lexsort((view.flow_share[rows], ~flows.weak[rows], flows.gbytes_per_s[rows] != 0))]
    pair = flows.src[rows].astype(np.int64) * n_endpoints + flows.dst[rows]
    distinct = rows[np.sort(np.unique(pair, return_index=True)[1])]
    rows = distinct[:MAX_PAIRS]
    index = "u2" if n_endpoints <= 2**16 else "i4"
    return {
        "src": _packed(flows.src[rows], index),
        "dst": _packed(flows.dst[rows], index),
        "measured": _packed(flows.gbytes_per_s[rows], "f4"),
        "expected": _packed(flows.expected[rows], "f4"),
        "lineShare": _packed(flows.line_share[rows], "f4"),
        "ending": _packed(flows.status[rows], "u1"),
        "endings": {int(status): word for status, word in ENDINGS.items()},
        "status": _packed(np.where(flows.weak[rows], LinkStatus.WEAK, LinkStatus.OK), "u1"),
        "omitted": len(distinct) - len(rows),
    }


def _spread(view: View) -> list[Data]:
    """Return a histogram for each class of pairs. Retests are left out: they would count a fault again."""
    flows = view.result.flows
    first = view.shown_flows & ~flows.retest & np.isfinite(flows.gbytes_per_s)
    histograms = []
    for tier in np.unique(flows.crosses[first]):
        like = first & (flows.crosses == tier)
        speeds, expected = flows.gbytes_per_s[like], flows.expected[like]
        expected = expected[np.isfinite(expected)]
        typical = float(np.median(expected)) if len(expected) else None
        top = 1.05 * max(float(speeds.max()), typical or 0) or 1
        histograms.append(
            {
                "crosses": Crosses(tier).word,
                "top": top,
                "median": np.median(speeds),
                "expected": typical,
                "all": np.histogram(speeds, BINS, (0, top))[0],
                "weak": np.histogram(speeds[flows.weak[like]], BINS, (0, top))[0],
            }
        )
    return histograms
