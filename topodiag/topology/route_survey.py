"""The load that the forwarding tables put on each cable, if every endpoint sends to every other.

A `Survey` follows all the routes once, and keeps examples of those that cross each cable: the diagnosis plans
its rounds from them. `Balance` says how much bandwidth is lost where parallel cables are loaded unevenly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, highest, lowest, total
from topodiag.topology.fabric import NO_HOP, Fabric
from topodiag.topology.routes import links_of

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
