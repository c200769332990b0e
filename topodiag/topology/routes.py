"""The directed links of a fabric, and which of them a flow crosses.

`Links` numbers the links as finely as traffic between hosts can tell them apart. `route` follows the
forwarding tables or traces where there are any, and otherwise spreads a flow over the shortest `Paths`.

A `Survey` follows all the tables' routes once, and keeps examples of those that cross each cable: the
diagnosis plans its rounds from them. `Balance` says what is lost where parallel cables are loaded unevenly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path

from topodiag.arrays import Bools, Floats, Ints, combine, dense, highest, in_order, lowest, mix, total
from topodiag.topology.fabric import NO_HOP, Fabric

# Shortest paths in any graph, without a table for every pair


UNREACHABLE = np.iinfo(np.int16).max


class Choices(NamedTuple):
    """For each question, the links `links[start : start + size]`."""

    start: Ints
    size: Ints
    links: Ints

    def all(self) -> tuple[Ints, Ints]:
        """Return a row for every choice: its question, and its link."""
        question, position = expand_ranges(self.start, self.size)
        return question, self.links[position]


def range_members(start: Ints, count: Ints) -> Ints:
    """Return the members of some ranges, one range after another."""
    members = np.repeat(start - np.cumsum(count) + count, count)
    return members + np.arange(len(members))


def expand_ranges(start: Ints, count: Ints) -> tuple[Ints, Ints]:
    """Return a row for every member of the ranges: its range's number, and the member."""
    return np.repeat(np.arange(len(start)), count), range_members(start, count)


def _number_by_neighbours(own: Ints, tail: Ints, colour_of_head: Ints) -> Ints:
    """Number vertices so that those alike in `own` and in their set of neighbours' colours are equal."""
    span = int(colour_of_head.max(initial=0)) + 1
    vertex, colour = np.divmod(in_order(tail.astype(np.int64) * span + colour_of_head), span)
    signature = mix(own, 1)
    np.bitwise_xor.at(signature, vertex, mix(colour, 2))
    return np.unique(signature, return_inverse=True)[1]


def alike_switches(n_switches: int, tail: Ints, head: Ints, apart: Ints) -> Ints:
    """Give one number to switches that the wiring cannot tell apart, and its own to each of `apart`.

    This is colour refinement: switches stay together while their neighbours have the same numbers.
    """
    colour: Ints = np.zeros(n_switches, np.int64)
    colour[apart] = apart + 1
    while True:
        finer = _number_by_neighbours(colour, tail, colour[head])
        if len(np.unique(finer)) == len(np.unique(colour)):
            return finer
        colour = finer


class Paths:
    """The next hops towards each target, over directed links that all have a reverse."""

    def __init__(self, n_vertices: int, tail: Ints, head: Ints, targets: Ints) -> None:
        self.head = head
        self._n_vertices = n_vertices
        ends = tail.astype(np.int64) * n_vertices + head
        self._by_ends = np.argsort(ends, kind="stable")
        self._ends = ends[self._by_ends]
        # Listing each neighbour's first cable before any second one lets consecutive choices change switch.
        copy = np.arange(len(ends)) - np.searchsorted(self._ends, self._ends)
        self._by_tail = self._by_ends[np.lexsort((copy, tail[self._by_ends]))]
        self._degree = np.bincount(tail, minlength=n_vertices)
        # Twins, such as the leaves of a pod, have the same neighbours: one search serves them all.
        alone = np.where(self._degree == 0, np.arange(n_vertices), -1)
        self._twin = _number_by_neighbours(alone, tail, head)
        n_twins = int(self._twin.max(initial=0)) + 1
        graph = coo_array(
            (np.ones(len(tail)), (self._twin[tail], self._twin[head])), (n_twins, n_twins)
        ).tocsr()
        graph.indices, graph.indptr = graph.indices.astype(np.int32), graph.indptr.astype(np.int32)
        sources = np.unique(self._twin[targets])
        self._row = np.searchsorted(sources, self._twin)
        self._hops = np.empty((len(sources), n_twins), np.int16)
        for first in range(0, len(sources), 256):
            found = shortest_path(graph, "D", unweighted=True, indices=sources[first : first + 256])
            self._hops[first : first + 256] = np.minimum(found, UNREACHABLE)

    def hops(self, at: Ints, target: Ints) -> Ints:
        """Return the length of each shortest path, or UNREACHABLE."""
        hops = self._hops[self._row[target], self._twin[at]]
        return np.where((hops == 0) & (at != target), 2, hops)

    def next_links(self, at: Ints, target: Ints) -> Choices:
        """Return the links that lead from each vertex one hop nearer to its target."""
        ends = at.astype(np.int64) * self._n_vertices + target
        start = np.searchsorted(self._ends, ends)
        count = np.searchsorted(self._ends, ends, "right") - start
        far = np.flatnonzero((count == 0) & (at != target))
        questions = at[far].astype(np.int64) * len(self._hops) + self._row[target[far]]
        _, first, same_as = np.unique(questions, return_index=True, return_inverse=True)
        here, there = at[far[first]], target[far[first]]
        question, position = expand_ranges((np.cumsum(self._degree) - self._degree)[here], self._degree[here])
        link = self._by_tail[position]
        nearer = self.hops(self.head[link], there[question]) < self.hops(here, there)[question]
        found = np.bincount(question[nearer], minlength=len(first))
        start[far] = len(self._by_ends) + (np.cumsum(found) - found)[same_as]
        count[far] = found[same_as]
        return Choices(start, count, np.r_[self._by_ends, link[nearer]])


# The directed links of a fabric


class Links:
    """With n endpoints, the links are, in this order:

    - 2n host links: endpoint e sends over 2e and receives over 2e + 1;
    - 2n links inside nodes, numbered alike from `first_local`;
    - the trunks, from `first_trunk`: all the cables from one group of switches to another;
    - one for each island's undescribed wiring, from `first_undescribed`.

    Each leaf is a group. Switches that lead to the same leaves, such as a pod's spines, are one group.
    With forwarding tables or traces each switch is a group, and each cable a trunk of its own.
    """

    def __init__(self, fabric: Fabric) -> None:
        n, n_cables = fabric.n_endpoints, len(fabric.cable_a)
        near, far = np.r_[fabric.cable_a, fabric.cable_b] - n, np.r_[fabric.cable_b, fabric.cable_a] - n
        speed, between = np.tile(fabric.cable_gbytes_per_s, 2), (near >= 0) & (far >= 0)
        assumed = fabric.assumed[n:]
        tier = np.where(assumed, 1, np.maximum(fabric.tier[n:], 1))
        self.exact = fabric.exact
        apart = np.flatnonzero(fabric.has_hosts[n:] | assumed | self.exact)
        self.group_of: Ints = alike_switches(len(tier), near[between], far[between], apart)
        """By switch, in the topology's order."""
        self.n_groups = groups = int(self.group_of.max(initial=-1)) + 1
        self.tier: Ints = highest(self.group_of, tier, groups).astype(int)
        self.assumed: Bools = total(self.group_of, assumed, groups) > 0

        between[between] = self.group_of[near[between]] != self.group_of[far[between]]
        ends = self.group_of[near[between]] * groups + self.group_of[far[between]]
        trunks, trunk = (ends, np.arange(len(ends))) if self.exact else np.unique(ends, return_inverse=True)
        self.tail, self.head = np.divmod(trunks, max(groups, 1))
        """By trunk, the groups that it leaves and enters."""
        self.first_local, self.first_trunk = 2 * n, 4 * n
        self.first_undescribed = self.first_trunk + len(trunks)
        self.size = self.first_undescribed + int(fabric.island_of.max(initial=0)) + 1

        self.trunk_of_hop: Ints = np.full(2 * n_cables, -1)
        """The link that holds each hop between switches; -1 for the others. `forwarding` numbers hops."""
        self.trunk_of_hop[between] = self.first_trunk + trunk

        access = (near < 0) & (far >= 0)
        ports, port = np.unique(
            (near[access] + n).astype(np.int64) * groups + self.group_of[far[access]], return_inverse=True
        )
        self.port_endpoint, self.port_leaf = np.divmod(ports, max(groups, 1))
        """A row for each leaf that an endpoint is cabled to, in the endpoints' order."""
        self.port_speed: Floats = np.nan_to_num(total(port, speed[access], len(ports)), nan=1)

        cable = np.tile(np.arange(n_cables), 2)
        self.cable: Ints = np.r_[cable[near < 0], cable[far < 0], cable[between]]
        self.cable_link: Ints = np.r_[
            2 * (near[near < 0] + n), 2 * (far[far < 0] + n) + 1, self.first_trunk + trunk
        ]
        """A row for each direction of each cable."""
        speed = fabric.cable_gbytes_per_s[self.cable]
        self.n_cables: Floats = total(self.cable_link, None, self.size)
        known = self.n_cables > 0
        known[self.trunks] &= ~(self.assumed[self.tail] | self.assumed[self.head])
        self.gbytes_per_s: Floats = np.where(known, total(self.cable_link, speed, self.size), np.nan)
        self.slowest_cable: Floats = np.where(known, lowest(self.cable_link, speed, self.size), np.nan)
        members = np.bincount(self.group_of, minlength=groups)
        self.parallel = np.ones(self.size)
        """How many cables join two of its switches, on average."""
        couples = members[self.tail] * members[self.head]
        self.parallel[self.trunks] = np.maximum(self.n_cables[self.trunks] / couples, 1)
        self.paths = Paths(groups, self.tail, self.head, self.port_leaf) if len(trunks) else None

    @property
    def trunks(self) -> slice:
        """Select the trunks among all links."""
        return slice(self.first_trunk, self.first_undescribed)

    def cables_of(self, links: Ints) -> Ints:
        """Return the cables that make up some links."""
        return np.unique(self.cable[np.isin(self.cable_link, links, kind="table")])


@lru_cache(maxsize=2)
def links_of(fabric: Fabric) -> Links:
    """Return a fabric's links, worked out once."""
    return Links(fabric)


# The links that flows cross


class Routes(NamedTuple):
    """A sparse matrix of flows by links."""

    flow: Ints
    link: Ints
    share: Floats
    """The share of the flow's traffic that the link carries: exact if routing spreads it, else on average."""
    leg: Floats
    """The share that stays on one path: all of it, unless the endpoint has cables to several leaves."""


def route(fabric: Fabric, src: Ints, dst: Ints, ports: Ints | None = None) -> Routes:
    """Return the links that flows between endpoints cross. Source `ports` choose among traced routes."""
    links, flows, whole = links_of(fabric), np.arange(len(src)), np.ones(len(src))
    pieces = [Routes(flows, 2 * src, whole, whole), Routes(flows, 2 * dst + 1, whole, whole)]
    if fabric.exact:
        hops = fabric.hops_of(src, dst, ports).hops
        on, place = np.nonzero(hops != NO_HOP)
        pieces.append(Routes(on, links.trunk_of_hop[hops[on, place]], whole[on], whole[on]))
        return Routes(*map(np.concatenate, zip(*pieces, strict=True)))
    flow, first, last, part = _legs(links, fabric.n_endpoints, src, dst)
    undescribed = total(flow, links.assumed[first] | links.assumed[last], len(src)) > 0
    if len(far := np.flatnonzero(first != last)):
        ends = first[far] * links.n_groups + last[far]
        couples, couple = in_order(ends), dense(ends)[0]
        owner, trunk, share = _trunks_between(links, *np.divmod(couples, links.n_groups))
        count = np.bincount(owner, minlength=len(couples))
        leg, row = expand_ranges((np.cumsum(count) - count)[couple], count[couple])
        leg = far[leg]
        pieces.append(Routes(flow[leg], links.first_trunk + trunk[row], part[leg] * share[row], part[leg]))
        undescribed[flow[leg[links.assumed[links.head[trunk[row]]]]]] = True
    rows = flows[undescribed]
    pieces.append(
        Routes(rows, links.first_undescribed + fabric.island_of[src[rows]], whole[rows], whole[rows])
    )
    return Routes(*map(np.concatenate, zip(*pieces, strict=True)))


def _legs(links: Links, n_endpoints: int, src: Ints, dst: Ints) -> tuple[Ints, Ints, Ints, Floats]:
    """Join each of a sender's leaves to the receiver's nearest; return flow, both leaves and its share."""
    count = np.bincount(links.port_endpoint, minlength=n_endpoints)
    start = np.cumsum(count) - count
    flow, out = expand_ranges(start[src], count[src])
    way, into = expand_ranges(start[dst[flow]], count[dst[flow]])
    first, last = links.port_leaf[out[way]], links.port_leaf[into]
    hops = links.paths.hops(first, last) if links.paths else np.where(first == last, 0, UNREACHABLE)
    nearest = (hops == lowest(way, hops, len(out))[way]) & (hops < UNREACHABLE)
    flow = flow[way[nearest]]
    speed = np.minimum(links.port_speed[out[way]], links.port_speed[into])[nearest]
    return flow, first[nearest], last[nearest], speed / total(flow, speed, len(src))[flow]


def _trunks_between(links: Links, at: Ints, target: Ints) -> tuple[Ints, Ints, Floats]:
    """Return, sorted by pair of leaves, the pair, a trunk on its way, and the share of traffic there.

    Where paths part, traffic divides in proportion to their capacity over the next two hops.
    """
    assert links.paths
    speed = links.gbytes_per_s[links.trunks]
    capacity = speed if np.isfinite(speed).all() else links.n_cables[links.trunks]
    share: Floats = np.ones(len(at))
    pair, hops = np.arange(len(at)), []
    while len(pair):
        choice, trunk = links.paths.next_links(at, target[pair]).all()
        pair, at = pair[choice], links.head[trunk]
        onward, beyond = links.paths.next_links(at, target[pair]).all()
        room = np.where(at == target[pair], np.inf, total(onward, capacity[beyond], len(at)))
        room = np.minimum(capacity[trunk], room)
        share = share[choice] * room / np.bincount(choice, room)[choice]
        hops.append((pair, trunk, share))
        # Paths that meet again go on as one, or a mesh would multiply them at every hop.
        going = np.flatnonzero(at != target[pair])
        _, first, same = np.unique(combine(pair[going], at[going]), return_index=True, return_inverse=True)
        pair, at, share = pair[going[first]], at[going[first]], total(same, share[going], len(first))
    pair, trunk, share = map(np.concatenate, zip(*hops, strict=True))
    order = np.argsort(pair, kind="stable")
    return pair[order], trunk[order], share[order]


# The load that the forwarding tables put on each cable, if every endpoint sends to every other


EXAMPLES = 64
_BLOCK = 2**18
"""Routes are followed this many at a time, which bounds the memory."""
_GOLDEN_RATIO = 0.6180339887

_SAMPLED_PAIRS = 2**19


class Survey:
    """Every route from a leaf to an endpoint of another node. Routes go by numbers, which `ends` reads."""

    def __init__(self, fabric: Fabric, endpoints: Ints) -> None:
        assert fabric.forwarding
        forwarding, n_switches = fabric.forwarding, len(fabric.topology.switches)
        self._n_endpoints = fabric.n_endpoints
        self.members: Ints = endpoints[forwarding.addressed[endpoints]]
        self.load: Floats = np.zeros(forwarding.n_hops)
        """By hop, the pairs of endpoints that cross it, each weighed by the product of their line rates."""
        self.examples: Ints = np.full((forwarding.n_hops, EXAMPLES), -1, np.int64)
        """By hop, routes that cross it, drawn at random; -1 in the places left over."""
        self.n_broken, self.broken = 0, (0, 0)
        """How many routes never arrive, and for one of them the switch at which it ends and its endpoint."""

        leaf, node = forwarding.leaf_of[self.members], fabric.node_of[self.members]
        line = forwarding.line
        offered = total(leaf, line[self.members], n_switches)
        island = highest(leaf, fabric.island_of[self.members], n_switches)
        first_node = lowest(leaf, node, n_switches)
        only_node = np.where(first_node == highest(leaf, node, n_switches), first_node, -1)
        leaves, rng = np.unique(leaf), np.random.default_rng(0)
        size = len(leaves) * len(self.members)
        # A later example replaces an earlier one, so the routes are visited in a scattered order.
        stride = next(step for step in range(int(_GOLDEN_RATIO * size), size + 2) if gcd(step, size) == 1)
        for start in range(0, size, _BLOCK):
            row, column = np.divmod(np.arange(start, min(start + _BLOCK, size)) * stride % size, len(leaf))
            at, dst = leaves[row], self.members[column]
            keep = (island[at] == fabric.island_of[dst]) & (only_node[at] != node[column])
            at, dst = at[keep], dst[keep]
            hops, arrived, last = forwarding.trace(at, dst)
            if len(lost := np.flatnonzero(~arrived)):
                self.n_broken += len(lost)
                self.broken = int(last[lost[0]]), int(dst[lost[0]])
            route, place = np.nonzero(hops != NO_HOP)
            hop = hops[route, place]
            self.load += total(hop, (offered[at] * line[dst])[route], forwarding.n_hops)
            number = at.astype(np.int64) * self._n_endpoints + dst
            self.examples[hop, rng.integers(EXAMPLES, size=len(hop))] = number[route]

    @property
    def routed(self) -> Bools:
        """Tell which hops some route crosses."""
        return self.load > 0

    def ends(self, routes: Ints) -> tuple[Ints, Ints]:
        """Return the leaf that each route starts at, and the endpoint that it leads to."""
        return np.divmod(routes, self._n_endpoints)


def survey_of(fabric: Fabric, endpoints: Sequence[int] | None = None) -> Survey:
    """Return the survey of some endpoints, or of all, worked out once for a run's batches and cycles."""
    members = np.arange(fabric.n_endpoints) if endpoints is None else np.unique(np.array(endpoints, int))
    return _survey_of(fabric, members.tobytes())


@lru_cache(maxsize=2)
def _survey_of(fabric: Fabric, endpoints: bytes) -> Survey:
    return Survey(fabric, np.frombuffer(endpoints, int))


@dataclass(frozen=True)
class Balance:
    """Shares are of what even routes would give."""

    unused: Ints
    """The cables between switches that no route between endpoints crosses, in either direction."""
    share: float = 1.0
    worst_share: float = 1.0
    worst_leaf: str = ""
    """The leaf that loses most, as sender or as receiver."""


def balance_of(fabric: Fabric) -> Balance:
    """Return how evenly the tables use the cables.

    Every endpoint is taken to send at its line rate, spread over all those under other leaves. A route then
    gets the share that its fullest cable allows. That is compared with the same traffic spread evenly over
    each trunk.
    """
    assert fabric.forwarding
    forwarding, survey = fabric.forwarding, survey_of(fabric)
    unused = np.flatnonzero(fabric.between_switches & ~survey.routed.reshape(2, -1).any(axis=0))
    if not survey.routed.any():
        return Balance(unused)
    speed, line = forwarding.speed, forwarding.line
    trunk = links_of(fabric.without_tables).trunk_of_hop + 1
    uneven, even = survey.load / speed, total(trunk, survey.load, 0)[trunk] / total(trunk, speed, 0)[trunk]

    members, size = survey.members, len(fabric.topology.switches)
    src, dst = np.random.default_rng(0).choice(members, (2, min(_SAMPLED_PAIRS, 16 * len(members) ** 2)))
    hops = forwarding.between(src, dst).hops
    across = (hops >= 0).any(axis=1)
    src, dst, hops, leaf = src[across], dst[across], hops[across], forwarding.leaf_of
    under = total(leaf[members], line[members], size)
    elsewhere = total(fabric.island_of[members], line[members], 0)[fabric.island_of[src]] - under[leaf[src]]

    def rates(load: Floats) -> Floats:
        return np.asarray(np.minimum(1, elsewhere / np.append(load, 0)[hops].max(axis=1)))

    got, could = rates(uneven), rates(even)
    # A switch with a stray host or two has too few routes to be even.
    leaves = np.flatnonzero(2 * under >= np.median(under[leaf[members]]))
    sides = [[total(leaf[end], rate, size)[leaves] + 1e-9 for rate in (got, could)] for end in (src, dst)]
    by_leaf = np.min([own / fair for own, fair in sides], axis=0)
    share, worst = min(1.0, float(got.sum() / could.sum())), int(np.argmin(by_leaf))
    return Balance(unused, share, min(share, by_leaf[worst]), fabric.topology.switches[leaves[worst]].name)
