"""What all the routes among some endpoints ask of each cable, and examples of the routes that cross it."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, highest, lowest, total
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.forwarding import NO_HOP

EXAMPLES = 64
_BLOCK = 2**18
"""Routes are followed this many at a time, which bounds the memory."""
_GOLDEN = 0.6180339887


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
        stride = next(step for step in range(int(_GOLDEN * size), size + 2) if gcd(step, size) == 1)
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
