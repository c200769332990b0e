"""Endpoints laid out by node and rail."""

from collections import defaultdict

import numpy as np

from topodiag.analysis.result import LinkStatus
from topodiag.arrays import Ints
from topodiag.report.figures import name_range
from topodiag.report.layout import Section, first_rows
from topodiag.report.view import View

MAX_RAILS = 32
SYMBOLS = {LinkStatus.UNTESTED: "-", LinkStatus.OK: "o", LinkStatus.SUSPECT: "?", LinkStatus.WEAK: "X"}


def columns(view: View) -> tuple[list[str], Ints]:
    """Return the map's column names and each endpoint's column: its rail, or its place if rails are many."""
    fabric = view.fabric
    if len(fabric.topology.rails) <= MAX_RAILS:
        return list(fabric.topology.rails), fabric.rail_of
    index = np.arange(fabric.n_endpoints)
    first = np.full(len(fabric.topology.nodes), fabric.n_endpoints)
    np.minimum.at(first, fabric.node_of, index)
    place = index - first[fabric.node_of]
    return [f"#{i}" for i in range(place.max() + 1)], place


def map_section(view: View) -> Section:
    """Draw the map in characters. Nodes that look the same share a row, so any cluster takes a few lines."""
    status = view.result.endpoints.status
    if not (status != LinkStatus.UNTESTED).any():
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
    caption = "Nodes and rails: o ok, ? suspect, X weak, - untested"
    table = first_rows(caption, ("nodes", *names), "l" * (len(names) + 1), rows, view.max_rows)
    return Section("Nodes and rails", tables=[table])
