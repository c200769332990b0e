"""How switches choose among shortest paths."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from topodiag.arrays import Floats, Ints, mix
from topodiag.simulate.sharing import Loads
from topodiag.topology.routes import Paths, alike_switches

ROUTINGS = ("adaptive", "ecmp", "ecmp-pair", "static")
"""`ecmp` hashes each queue pair, `ecmp-pair` only its two addresses; `static` goes by destination."""
TABLES = "tables"
"""The routing of switches that follow the topology's forwarding tables."""


class Trunks(NamedTuple):
    """The directed links between switches."""

    tail: Ints
    head: Ints
    gbytes_per_s: Floats


class Legs(NamedTuple):
    """Traffic on its way from switch to switch: a part of a flow, and the number that steers it."""

    flow: Ints
    at: Ints
    target: Ints
    part: Floats
    steer: Ints

    def take(self, rows: Ints) -> "Legs":
        """Return some of the rows."""
        return Legs(self.flow[rows], self.at[rows], self.target[rows], self.part[rows], self.steer[rows])

    def unfinished(self) -> "Legs":
        """Return those that have yet to arrive."""
        return self.take(np.flatnonzero(self.at != self.target))


class SinglePath:
    """Each leg takes one link at each switch: by a hash, or by its destination modulo the choices."""

    def __init__(self, tier: Ints, trunks: Trunks, leaves: Ints, hashed: bool) -> None:
        self.paths = Paths(len(tier), trunks.tail, trunks.head, leaves)
        self.place_of: Ints = np.arange(len(tier))
        self.gbytes_per_s = trunks.gbytes_per_s
        self._stride = None if hashed else _strides(tier, trunks)

    def loads(self, legs: Legs) -> Iterator[Loads]:
        """Yield each hop's loads."""
        while len((legs := legs.unfinished()).flow):
            link = self.next_link(legs.at, legs.target, legs.steer)
            yield Loads(legs.flow, link, legs.part)
            legs = legs._replace(at=self.paths.head[link])

    def next_link(self, at: Ints, target: Ints, steer: Ints) -> Ints:
        """Return the link that each switch chooses."""
        start, count, links = self.paths.next_links(at, target)
        pick = mix(steer, at) if self._stride is None else steer // self._stride[at]
        return np.asarray(links[start + pick % count])


def _strides(tier: Ints, trunks: Trunks) -> Ints:
    """Return how far apart the destinations that reach each switch are, as in a fat tree's d-mod-k."""
    up = tier[trunks.head] > tier[trunks.tail]
    tails = np.unique(trunks.tail[up].astype(np.int64) * len(tier) + trunks.head[up]) // len(tier)
    fan_out = np.ones(tier.max(initial=0) + 1, np.int64)
    np.maximum.at(fan_out, tier[tails], np.bincount(tails)[tails])
    return np.asarray(np.cumprod(fan_out)[np.maximum(tier - 1, 0)])


class Adaptive:
    """Traffic spreads over all shortest paths.

    Switches that no leaf can tell apart, such as a pod's spines, act as one, and the cables between two such
    places act as one link. Where several paths remain, traffic splits in proportion to their capacity.
    """

    def __init__(self, tier: Ints, trunks: Trunks, leaves: Ints) -> None:
        self.place_of = alike_switches(len(tier), trunks.tail, trunks.head, leaves)
        places = int(self.place_of.max(initial=0)) + 1
        ends = self.place_of[trunks.tail] * places + self.place_of[trunks.head]
        pools, pool_of = np.unique(ends, return_inverse=True)
        self.gbytes_per_s: Floats = np.bincount(pool_of, trunks.gbytes_per_s).astype(float)
        self.paths = Paths(places, pools // places, pools % places, self.place_of[leaves])

    def loads(self, legs: Legs) -> Iterator[Loads]:
        """Yield each hop's loads."""
        while len((legs := legs.unfinished()).flow):
            leg, link = self.paths.next_links(legs.at, legs.target).all()
            moved = legs.take(leg)._replace(at=self.paths.head[link])
            if len(leg) > len(legs.flow):
                room = np.minimum(self.gbytes_per_s[link], self._room_beyond(moved)) + 1e-300
                moved = moved._replace(part=moved.part * (room / np.bincount(leg, room)[leg]))
            yield Loads(moved.flow, link, np.where(moved.part > 1e-100, moved.part, 0))
            legs = self._merged(moved)

    def _room_beyond(self, legs: Legs) -> Floats:
        leg, link = self.paths.next_links(legs.at, legs.target).all()
        return np.where(
            legs.at == legs.target, np.inf, np.bincount(leg, self.gbytes_per_s[link], len(legs.at))
        )

    def _merged(self, legs: Legs) -> Legs:
        """Join the parts of a flow that meet again, or a mesh would multiply them at every hop."""
        places = len(self.place_of)
        whereabouts = (legs.flow * places + legs.at) * places + legs.target
        _, first, same_as = np.unique(whereabouts, return_index=True, return_inverse=True)
        return legs.take(first)._replace(part=np.bincount(same_as, legs.part).astype(float))
