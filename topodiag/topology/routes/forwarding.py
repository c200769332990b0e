"""Follow the forwarding tables through a topology's cables.

A *hop* is one direction of one cable. With n cables, hop c leads from cable c's end `a` to its end `b`, and
hop n + c leads back.
"""

import re
from typing import NamedTuple, Protocol

import numpy as np

from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.model import Topology
from topodiag.topology.routes.tables import NO_ROUTE, Tables

NO_HOP = -1
_MAX_HOPS = 64
"""InfiniBand's limit on a directed route. A longer one is a loop."""
_PORT = re.compile(r"[a-z ]{0,8}(\d{1,3})", re.I | re.A)


class CableColumns(Protocol):
    """The columns that routes are traced over. `Fabric` has them, and builds its `Forwarding` from them."""

    topology: Topology
    n_endpoints: int
    cable_a: Ints
    cable_b: Ints
    cable_gbytes_per_s: Floats

    @property
    def leaf_of(self) -> Ints:
        """Return the vertex of each endpoint's switch."""

    @property
    def line_gbytes_per_s(self) -> Floats:
        """Return each endpoint's line rate."""


class Traces(NamedTuple):
    """A row for each route."""

    hops: Ints
    """Those between switches, in order, padded with NO_HOP."""
    arrived: Bools
    last: Ints
    """The switch at which it ended."""


def port_number(label: str | None) -> int:
    """Return the number of a port such as `17` or `P17`; NO_ROUTE for any other label."""
    found = _PORT.fullmatch(label or "")
    return min(int(found[1]), NO_ROUTE) if found else NO_ROUTE


def why_unusable(topology: Topology) -> str:
    """Say what keeps a topology's tables from being followed; nothing if they can be."""
    tables = topology.tables
    assert tables
    if tables.flaw:
        return tables.flaw
    if topology.routing in ("adaptive", "ecmp"):
        return f"the topology says `routing: {topology.routing}`, under which traffic does not keep to them"
    if any(switch.assumed for switch in topology.switches):
        return "the topology does not describe all its switches"
    if (tables.switches, tables.endpoints) != (tuple(s.name for s in topology.switches), topology.labels):
        return "they were read for a topology with other switches or endpoints"
    return ""


def hops_by_port(fabric: CableColumns) -> Ints:
    """Return a matrix of switches by port numbers: the hop that leaves there, or NO_HOP."""
    cables = fabric.topology.cables
    switch = np.r_[fabric.cable_a, fabric.cable_b] - fabric.n_endpoints
    labels = [*(cable.a_port for cable in cables), *(cable.b_port for cable in cables)]
    numbers = {label: port_number(label) for label in set(labels)}
    port = np.array([numbers[label] for label in labels], int)
    known = np.flatnonzero((switch >= 0) & (port != NO_ROUTE))
    hops = np.full((len(fabric.topology.switches), NO_ROUTE + 1), NO_HOP, np.int32)
    hops[switch[known], port[known]] = known
    return hops


class Forwarding:
    """The one route from each leaf to each endpoint. Switches are numbered in the topology's order."""

    def __init__(self, fabric: CableColumns, tables: Tables) -> None:
        self._topology, self._ports, self._hop_at = fabric.topology, tables.ports, hops_by_port(fabric)
        self._first_switch = n = fabric.n_endpoints
        self._head = np.r_[fabric.cable_b, fabric.cable_a, -1]
        self.leaf_of: Ints = np.maximum(fabric.leaf_of - n, -1)
        self.n_hops = 2 * len(fabric.cable_a)
        known = not np.isnan(fabric.cable_gbytes_per_s).any()
        self.speed: Floats = np.tile(fabric.cable_gbytes_per_s, 2) if known else np.ones(self.n_hops)
        self.line: Floats = np.nan_to_num(fabric.line_gbytes_per_s, nan=np.inf) if known else np.ones(n)
        """The line rates by hop and by endpoint. Where any cable's is unknown, all count as 1."""
        own = self._hop_at[self.leaf_of, self._ports[self.leaf_of, np.arange(n)]]
        self.addressed: Bools = (self.leaf_of >= 0) & (self._head[own] == np.arange(n))
        """By endpoint: its leaf has a route to it. One that was down when the tables were read has none."""

    def trace(self, leaf: Ints, dst: Ints) -> Traces:
        """Follow the tables from some leaves to some endpoints."""
        columns: list[Ints] = []
        arrived, last = np.zeros(len(dst), bool), leaf.copy()
        rows = np.flatnonzero(leaf >= 0)
        while len(rows) and len(columns) < _MAX_HOPS:
            at, target = last[rows], dst[rows]
            hop = self._hop_at[at, self._ports[at, target]]
            reached = self._head[hop]
            arrived[rows] = reached == target
            onward = reached >= self._first_switch
            rows = rows[onward]
            last[rows] = reached[onward] - self._first_switch
            if len(rows):
                columns.append(np.full(len(dst), NO_HOP, np.int32))
                columns[-1][rows] = hop[onward]
        hops = np.stack(columns, axis=1) if columns else np.zeros((len(dst), 0), np.int32)
        hops[~arrived] = NO_HOP
        return Traces(hops, arrived, last)

    def between(self, src: Ints, dst: Ints) -> Traces:
        """Follow the tables between pairs of endpoints."""
        return self.trace(self.leaf_of[src], dst)

    def path(self, src: int, dst: int) -> list[tuple[str, int]]:
        """Return each switch on a pair's route with the port that it sends by; nothing if there is none."""
        hops, arrived, _ = self.between(np.array([src]), np.array([dst]))
        switches = [self.leaf_of[src], *(self._head[hops[0]] - self._first_switch)] if arrived[0] else []
        return [(self._topology.switches[at].name, int(self._ports[at, dst])) for at in switches]
