"""A topology as columns of indices, for the loops that must stay linear."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.model import Topology
from topodiag.topology.routes.forwarding import Forwarding, why_unusable

_UPPER_NAME = re.compile(r"core|spine|super|agg|root|top", re.I)
_Neighbours = Mapping[int, set[int]]


class Crosses(IntEnum):
    """The highest tier that a pair's traffic reaches."""

    NODE = 0
    LEAF = 1
    NETWORK = 2
    """Some part of a network whose wiring is not described."""
    SPINE = 3
    NO_PATH = 4

    @property
    def word(self) -> str:
        """Return the name used in output."""
        return self.name.lower().replace("_", " ")


class Fabric:
    """Index columns over a topology. Vertices are the endpoints, then the switches. NaN is unknown."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.n_endpoints = len(topology.endpoints)
        self.names = (*topology.labels, *(switch.name for switch in topology.switches))
        vertex = {name: i for i, name in enumerate(self.names)}
        node = {node.name: i for i, node in enumerate(topology.nodes)}
        rail = {name: i for i, name in enumerate(topology.rails)}
        cables = topology.cables
        self.node_of: Ints = np.array([node[e.node] for e in topology.endpoints], np.int32)
        self.rail_of: Ints = np.array([rail[e.rail] for e in topology.endpoints], np.int32)
        self.cable_a: Ints = np.array([vertex[cable.a] for cable in cables], np.int32)
        self.cable_b: Ints = np.array([vertex[cable.b] for cable in cables], np.int32)
        self.cable_gbytes_per_s: Floats = np.array([cable.gbytes_per_s for cable in cables], float)
        self.assumed: Bools = np.array(
            [False] * self.n_endpoints + [switch.assumed for switch in topology.switches], bool
        )

    @cached_property
    def forwarding(self) -> Forwarding | None:
        """Return the exact routes, if the topology has forwarding tables that can be followed."""
        tables = self.topology.tables
        return Forwarding(self, tables) if tables and not why_unusable(self.topology) else None

    @cached_property
    def without_tables(self) -> "Fabric":
        """Return the same fabric with its routes unknown."""
        return Fabric(replace(self.topology, tables=None)) if self.topology.tables else self

    @cached_property
    def _ends(self) -> tuple[Ints, Ints]:
        """Return every cable seen from both ends."""
        return np.r_[self.cable_a, self.cable_b], np.r_[self.cable_b, self.cable_a]

    @cached_property
    def between_switches(self) -> Bools:
        """Return whether each cable joins two switches."""
        return np.minimum(self.cable_a, self.cable_b) >= self.n_endpoints

    @cached_property
    def described(self) -> Bools:
        """Return whether each cable is a real one, and not a stand-in for wiring that nobody described."""
        return ~(self.assumed[self.cable_a] | self.assumed[self.cable_b])

    @cached_property
    def first_of_node(self) -> Ints:
        """Return, for each endpoint, the first endpoint of its node."""
        return np.searchsorted(self.node_of, self.node_of)

    @cached_property
    def leaf_of(self) -> Ints:
        """Return the vertex of each endpoint's switch (the last listed, of several), or -1."""
        near, far = self._ends
        access = (near < self.n_endpoints) & (far >= self.n_endpoints)
        leaf = np.full(self.n_endpoints, -1, np.int32)
        np.maximum.at(leaf, near[access], far[access])
        return leaf

    @cached_property
    def has_hosts(self) -> Bools:
        """Return whether each vertex is a switch with a cable to an endpoint."""
        near, far = self._ends
        access = (near >= self.n_endpoints) & (far < self.n_endpoints)
        return np.bincount(near[access], minlength=len(self.names)) > 0

    @cached_property
    def line_gbytes_per_s(self) -> Floats:
        """Return each endpoint's line rate: the sum of its cables."""
        near, _ = self._ends
        total = np.bincount(near, np.tile(self.cable_gbytes_per_s, 2), len(self.names))[: self.n_endpoints]
        return np.where(total > 0, total, np.nan)

    @cached_property
    def tier(self) -> Ints:
        """Return 0 for an endpoint, 1 for a leaf, 2 for a spine and so on; -1 for a switch no host reaches.

        A spine with a stray host on it is still a spine, and a leaf with no hosts yet is still a leaf, so
        tier 1 is not the same as `has_hosts`. Assumed wiring decides no described switch's tier.
        """
        near, far = self._ends
        n, size = self.n_endpoints, len(self.names)
        hosts = np.bincount(near[(near >= n) & (far < n)], minlength=size).tolist()
        neighbours: dict[int, set[int]] = {v: set() for v in range(n, size) if not self.assumed[v]}
        trunk = np.tile(self.between_switches & self.described, 2) & (near != far)
        for switch, other in zip(near[trunk].tolist(), far[trunk].tolist(), strict=True):
            neighbours[switch].add(other)
        described = _switch_tiers(neighbours, hosts, self.names)
        tier = np.full(size, -1, np.int32)
        tier[:n] = 0
        tier[list(described)] = list(described.values())
        # An assumed switch is one tier above the lowest thing that is cabled to it.
        near, far = near[self.assumed[far]], far[self.assumed[far]]
        level = 0
        while level <= tier.max(initial=0):
            tier[far[(tier[near] == level) & (tier[far] < 0)]] = level + 1
            level += 1
        return tier

    @cached_property
    def island_of(self) -> Ints:
        """Return a number for each endpoint, the same for those that have a path between them."""
        near, far = self._ends
        # An endpoint forwards nothing, so one with cables to two planes must not join them.
        keep = near >= self.n_endpoints
        keep &= far >= self.n_endpoints
        host = near < self.n_endpoints
        keep[host] = (far[host] == self.leaf_of[near[host]]) | (far[host] < self.n_endpoints)
        size = len(self.names)
        graph = coo_array((np.ones(keep.sum(), bool), (near[keep], far[keep])), shape=(size, size))
        return np.asarray(connected_components(graph, directed=False)[1][: self.n_endpoints])

    @cached_property
    def domain_of(self) -> Ints:
        """Return a number for each endpoint, the same within a node or an NVLink domain."""
        numbers: dict[tuple[bool, str], int] = {}
        by_node = [
            numbers.setdefault((node.nvlink_domain is None, node.nvlink_domain or node.name), len(numbers))
            for node in self.topology.nodes
        ]
        return np.array(by_node, np.int32)[self.node_of]

    def crosses(self, src: Ints, dst: Ints) -> Ints:
        """Return the `Crosses` value of each pair of endpoints."""
        leaf = self.leaf_of[src]
        result = np.where(leaf == self.leaf_of[dst], Crosses.LEAF, Crosses.SPINE).astype(np.uint8)
        result[(result == Crosses.LEAF) & (leaf >= 0) & self.assumed[leaf]] = Crosses.NETWORK
        result[self.island_of[src] != self.island_of[dst]] = Crosses.NO_PATH
        result[self.node_of[src] == self.node_of[dst]] = Crosses.NODE
        return result


def _switch_tiers(neighbours: _Neighbours, hosts: Sequence[int], names: Sequence[str]) -> dict[int, int]:
    """Return the tier of each switch that hosts reach. `hosts` counts each vertex's cables to endpoints."""

    def is_leaf(switch: int) -> bool:
        theirs = [hosts[other] for other in neighbours[switch]]
        return hosts[switch] > 0 and (len(theirs) < 2 or 2 * hosts[switch] > statistics.median(theirs))

    queue = list(filter(is_leaf, neighbours))
    hops = dict.fromkeys(queue, 1)
    for switch in queue:
        for other in neighbours[switch]:
            if other not in hops:
                hops[other] = hops[switch] + 1
                queue.append(other)
    return _with_empty_branches(hops, neighbours, names)


def _with_empty_branches(
    hops: Mapping[int, int], neighbours: _Neighbours, names: Sequence[str]
) -> dict[int, int]:
    """Move down the switches that are reached from above: they share the uplinks of those two hops nearer.

    `hops` has each switch's distance from the hosts, nearest first.
    """
    uplink_sets: dict[int, set[frozenset[int]]] = defaultdict(set)
    for switch, count in hops.items():
        above = frozenset(other for other in neighbours[switch] if hops[other] > count)
        for other in above:
            uplink_sets[other].add(above)
    tiers = dict(hops)
    for switch, count in hops.items():
        if count < 3:
            continue
        nearer = {other for other in neighbours[switch] if hops[other] < count}
        if all(tiers[other] != hops[other] for other in nearer):
            tier = min(tiers[other] for other in nearer)
            tiers[switch] = tier - 1 if tier > 1 else 2
        elif len(nearer) > 1 and any(
            nearer <= theirs and 2 * len(nearer) > len(theirs) for theirs in uplink_sets[min(nearer)]
        ):
            # Over a single pod, a core switch is cabled just as a leaf is, and only its name tells.
            tiers[switch] = count if count == 3 and _UPPER_NAME.search(names[switch]) else count - 2
    return tiers
