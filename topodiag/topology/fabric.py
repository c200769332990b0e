"""A topology as columns of indices, for the loops that must stay linear."""

from dataclasses import replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.model import Topology
from topodiag.topology.routes.forwarding import Forwarding, why_unusable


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
    def line_gbytes_per_s(self) -> Floats:
        """Return each endpoint's line rate: the sum of its cables."""
        near, _ = self._ends
        total = np.bincount(near, np.tile(self.cable_gbytes_per_s, 2), len(self.names))[: self.n_endpoints]
        return np.where(total > 0, total, np.nan)

    @cached_property
    def tier(self) -> Ints:
        """Return each vertex's hops from the nearest endpoint: 1 for a leaf, 2 for a spine, -1 for none."""
        near, far = self._ends
        tier = np.full(len(self.names), -1, np.int32)
        reached: Ints = np.arange(self.n_endpoints)
        level = 0
        while len(reached):
            tier[reached] = level
            reached = far[(tier[near] == level) & (tier[far] < 0)]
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
