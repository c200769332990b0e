"""A topology as NumPy columns of indices: the form in which plans and analyses use it.

`Fabric` numbers the *vertices* (the endpoints, then the switches) and works out each one's tier. A `Tier`
groups the endpoints by leaf or by pod, with the uplinks of each group. `Forwarding` follows the switches'
tables, where those are known, from *hop* to hop. A hop is one direction of one cable: with n cables, hop c
leads from cable c's end `a` to its end `b`, and hop n + c leads back.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.model import Topology
from topodiag.topology.tables import NO_ROUTE, Tables

_UPPER_NAME = re.compile(r"core|spine|super|agg|root|top", re.I)
_Neighbours = Mapping[int, set[int]]


NO_HOP = -1
_MAX_HOPS = 64
"""InfiniBand's limit on a directed route. A longer one is a loop."""
_PORT = re.compile(r"[a-z ]{0,8}(\d{1,3})", re.I | re.A)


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

    unnamed: frozenset[str] = frozenset()
    """The switches that go by an address, since only a trace has shown them."""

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
    def forwarding(self) -> "Forwarding | None":
        """Return the exact routes, if the topology has forwarding tables that can be followed."""
        tables = self.topology.tables
        return Forwarding(self, tables) if tables and not why_unusable(self.topology) else None

    @property
    def exact(self) -> bool:
        """Tell whether each flow's hops are known: from forwarding tables or, in `TracedFabric`, traces."""
        return self.forwarding is not None

    def hops_of(self, src: Ints, dst: Ints, ports: Ints | None = None) -> "Traces":
        """Return the hops of flows, where those are `exact`. Tables take no notice of source ports."""
        assert self.forwarding
        return self.forwarding.between(src, dst)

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
        """Return whether each cable is a real one, and not part of the assumed wiring."""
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
    def tiers(self) -> "tuple[Tier, ...]":
        """Return the leaves, and each tier above them that has uplinks of its own."""
        return tuple(_tier(self, height) for height in range(1, max(2, int(self.tier.max(initial=0)))))

    @cached_property
    def island_of(self) -> Ints:
        """Return a number for each endpoint, the same for those that have a path between them."""
        near, far = self._ends
        # An endpoint forwards nothing, so one with cables to two planes must not join them.
        keep = np.tile(self.between_switches, 2)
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


# Leaves and pods, with their uplinks


@dataclass(frozen=True)
class Tier:
    """Groups of switches. Traffic between two groups crosses the uplinks of both."""

    height: int
    """1 for leaves, 2 for pods."""
    group_of: Ints
    """By endpoint. Those with no switch share the last group, which has no uplinks."""
    cable: Ints
    """The uplinks. `owner`, `near` and `far` give each one's group and its two ends."""
    owner: Ints
    near: Ints
    far: Ints
    n_uplinks: Ints
    gbytes_per_s: Floats
    """By group, what its uplinks carry together. NaN where the wiring does not say."""
    blameable: Bools
    """By group: its uplinks are described, and carry nobody else's traffic."""

    @property
    def n_groups(self) -> int:
        """Return the number of groups."""
        return len(self.n_uplinks)


def _tier(fabric: Fabric, height: int) -> Tier:
    cable = np.flatnonzero(fabric.between_switches)
    a, b = fabric.cable_a[cable], fabric.cable_b[cable]
    cable, near, far = np.tile(cable, 2), np.r_[a, b], np.r_[b, a]
    group, n_groups = _group_switches(fabric, height, near, far)
    here = (fabric.tier[near] == height) & (group[near] < n_groups - 1)
    up = here & (fabric.tier[far] > height)
    # Leaves with nothing above them reach each other sideways.
    has_up = np.bincount(group[near[up]], minlength=n_groups) > 0
    sideways = here & (fabric.tier[far] == height) & (group[near] != group[far]) & ~has_up[group[near]]
    keep = up | sideways
    owner = group[near[keep]]
    n_uplinks = np.bincount(owner, minlength=n_groups)
    blameable = n_uplinks > 0
    blameable[owner[fabric.assumed[near[keep]] | fabric.assumed[far[keep]]]] = False
    if len(np.unique(near[sideways])) != 2:  # in a ring or a mesh, other leaves' traffic passes through
        blameable[group[near[sideways]]] = False
    group_of = np.where(fabric.leaf_of >= 0, group[fabric.leaf_of], n_groups - 1)
    carried = np.bincount(owner, fabric.cable_gbytes_per_s[cable[keep]], n_groups)
    speed = np.where(blameable, carried * _planes(fabric, group_of, n_groups), np.nan)
    return Tier(height, group_of, cable[keep], owner, near[keep], far[keep], n_uplinks, speed, blameable)


def _group_switches(fabric: Fabric, height: int, near: Ints, far: Ints) -> tuple[Ints, int]:
    """Give each vertex a group, and return their number; the last takes whatever holds no endpoint."""
    size = len(fabric.names)
    inner = (np.maximum(fabric.tier[near], fabric.tier[far]) <= height) & (height > 1)
    graph = coo_array((np.ones(inner.sum(), bool), (near[inner], far[inner])), shape=(size, size))
    component = connected_components(graph, directed=False)[1]
    used = np.unique(component[fabric.leaf_of[fabric.leaf_of >= 0]])
    number = np.full(size, len(used), np.int32)
    number[used] = np.arange(len(used))
    return number[component], len(used) + 1


def _planes(fabric: Fabric, group_of: Ints, n_groups: int) -> Floats:
    """Return the planes that each group stands for, where its endpoints are cabled to several leaves."""
    host, switch = np.minimum(fabric.cable_a, fabric.cable_b), np.maximum(fabric.cable_a, fabric.cable_b)
    access = (host < fabric.n_endpoints) & (switch >= fabric.n_endpoints)
    host, switch = host[access], switch[access]
    every = np.bincount(group_of[host], minlength=n_groups)
    own = np.bincount(group_of[host], switch == fabric.leaf_of[host], n_groups)
    return np.maximum(every, 1) / np.maximum(own, 1)


# Routes by the forwarding tables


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


def hops_by_port(fabric: Fabric) -> Ints:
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


def rates_to_plan_by(fabric: Fabric) -> tuple[Floats, Floats]:
    """Return the line rates by hop and by endpoint. Where any cable's is unknown, all count as 1."""
    if np.isnan(fabric.cable_gbytes_per_s).any():
        return np.ones(2 * len(fabric.cable_a)), np.ones(fabric.n_endpoints)
    return np.tile(fabric.cable_gbytes_per_s, 2), np.nan_to_num(fabric.line_gbytes_per_s, nan=np.inf)


class Forwarding:
    """The one route from each leaf to each endpoint. Switches are numbered in the topology's order."""

    def __init__(self, fabric: Fabric, tables: Tables) -> None:
        self._topology, self._ports, self._hop_at = fabric.topology, tables.ports, hops_by_port(fabric)
        self._first_switch = n = fabric.n_endpoints
        self._head = np.r_[fabric.cable_b, fabric.cable_a, -1]
        self.leaf_of: Ints = np.maximum(fabric.leaf_of - n, -1)
        self.n_hops = 2 * len(fabric.cable_a)
        self.speed, self.line = rates_to_plan_by(fabric)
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


# Cables' names, such as `leaf3:17 spine1:4`


def reversed_names(fabric: Fabric, cables: Ints) -> Bools:
    """Tell which cables' names start with their end `b`. The end nearer to the hosts comes first."""
    a, b = fabric.cable_a[cables], fabric.cable_b[cables]
    return np.where(fabric.tier[a] == fabric.tier[b], b < a, fabric.tier[b] < fabric.tier[a])


def cable_ends(fabric: Fabric, cable: int) -> list[str]:
    """Return `switch:port` for both ends, in the order of the cable's name."""
    return next(_ends_of(fabric, np.array([cable])))


def cable_names(fabric: Fabric, cables: Ints) -> Iterator[str]:
    """Yield the names of many cables."""
    return map(" ".join, _ends_of(fabric, cables))


def _ends_of(fabric: Fabric, cables: Ints) -> Iterator[list[str]]:
    for cable, reverse in zip(cables.tolist(), reversed_names(fabric, cables).tolist(), strict=True):
        own = fabric.topology.cables[cable]
        ends = [
            f"{at}:{port}" if port else address if address and at in fabric.unnamed else at
            for at, port, address in ((own.a, own.a_port, own.a_address), (own.b, own.b_port, own.b_address))
        ]
        yield ends[::-1] if reverse else ends


def cable_name(fabric: Fabric, cable: int) -> str:
    """Return the target of a finding about a cable."""
    return " ".join(cable_ends(fabric, cable))


def cables_in(one: Topology, other: Topology) -> Ints:
    """Return the index in `other` of each of `one`'s cables, or -1.

    A cable between switches is known by its ends and their ports. A host's is known by its endpoint alone, so
    it stays the same cable when a repair moves it to another port.
    """
    if one.cables == other.cables:
        return np.arange(len(one.cables))
    index = {key: i for i, key in enumerate(_cable_keys(other))}
    return np.array([index.get(key, -1) for key in _cable_keys(one)], int)


def _cable_keys(topology: Topology) -> Iterator[Hashable]:
    seen = Counter[Hashable]()
    for cable in topology.cables:
        hosts = frozenset(end for end in (cable.a, cable.b) if end in topology.index)
        ports = frozenset(((cable.a, cable.a_port), (cable.b, cable.b_port)))
        ends = hosts or ports
        seen[ends] += 1
        yield ends, seen[ends]
