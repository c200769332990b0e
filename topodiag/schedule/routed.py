"""Rounds that are planned by the forwarding tables: no flows collide, and every routed cable is filled.

`filling_every_cable` reshapes a diagnosis's rounds. It and the retests build each one as a `RoutedRound`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from topodiag.arrays import Bools, Ints
from topodiag.schedule.matching import Pair
from topodiag.schedule.rounds import Round
from topodiag.topology.fabric import NO_HOP, Fabric
from topodiag.topology.routes import EXAMPLES, Survey, survey_of

_FILLINGS = 2
"""Each direction of a cable should be full in this many rounds, since one slow flow may be an outlier."""

_ROUNDING = 1.001
_STAGES = 16


def filling_every_cable(
    fabric: Fabric, endpoints: Sequence[int], rounds: Sequence[Round], seed: int
) -> list[Round]:
    """Keep each round's pairs as far as they do not collide, and give the rest the cables least tested.

    So the rounds still load whole leaves where the routes allow it, which is what the diagnosis goes by if
    the tables prove wrong. In the second half, the cables that have fallen behind come before those pairs.
    """
    survey, members, rng = survey_of(fabric, endpoints), np.array(endpoints, int), np.random.default_rng(seed)
    routed = np.flatnonzero(survey.routed)
    filled, reshaped = np.zeros(len(survey.routed), int), []
    for number, round_ in enumerate(rounds):
        own = RoutedRound(fabric, survey, members, rng)
        # Those with the fewest routes have the fewest chances.
        order = routed[np.lexsort((rng.random(len(routed)), survey.load[routed], filled[routed]))]
        due = int(2 * _FILLINGS * number / len(rounds)) + 1 - _FILLINGS
        for times in range(due):
            own.fill(order[filled[order] == times])
        own.add_pairs(round_.groups)
        if round_.role == "spine":
            for times in np.unique(filled[order]).tolist():
                own.fill(order[filled[order] == times])
        filled += own.full
        reshaped.append(replace(round_, groups=tuple(own.pairs)))
    return reshaped


class RoutedRound:
    """The pairs so far, and what they ask of each hop. No endpoint is in two."""

    def __init__(
        self, fabric: Fabric, survey: Survey, members: Ints, rng: np.random.Generator, overbooking: int = 1
    ) -> None:
        """With an `overbooking` of 2, each cable is asked for up to twice its rate."""
        assert fabric.forwarding
        self._forwarding, self._survey, self._rng = fabric.forwarding, survey, rng
        self._node, self._leaf = fabric.node_of.tolist(), fabric.forwarding.leaf_of.tolist()
        speed, line = fabric.forwarding.speed, fabric.forwarding.line
        room, least = speed * overbooking * _ROUNDING, np.minimum(speed, line[members].min(initial=np.inf))
        self.full: Bools = least > room
        """By hop: it has no room for another flow."""
        # Pairs are added one at a time, for which lists are much faster than arrays.
        self._speed, self._line, self._room, self._least = (a.tolist() for a in (speed, line, room, least))
        self._asked = [0.0] * len(speed)
        self._free = np.zeros(fabric.n_endpoints, bool)
        self._free[members] = True
        self._n_free = np.bincount(fabric.forwarding.leaf_of[members] + 1, minlength=len(fabric.names))[1:]
        self._under: dict[int, list[int]] = {}
        for member in rng.permutation(members).tolist():
            self._under.setdefault(self._leaf[member], []).append(member)
        self.pairs: list[Pair] = []

    def add_pairs(self, pairs: Iterable[Sequence[int]]) -> None:
        """Add those of some pairs that fit."""
        src, dst = np.array(list(pairs), int).reshape(-1, 2).T
        for sender, receiver, hops in zip(
            src.tolist(), dst.tolist(), self._forwarding.between(src, dst).hops.tolist(), strict=True
        ):
            if self._free[sender] and self._free[receiver]:
                self._add(sender, receiver, hops)

    def fill(self, wanted: Ints, avoid: Bools | None = None) -> None:
        """Fill as many of some hops as will go, the first ones first, by routes that keep off `avoid`."""
        for column in self._rng.permutation(EXAMPLES).tolist():
            wanted = wanted[~self.full[wanted]]
            if not len(wanted) or np.count_nonzero(self._free) < 2:
                return
            target = wanted[self._survey.examples[wanted, column] >= 0]
            leaf, dst = self._survey.ends(self._survey.examples[target, column])
            rows = np.flatnonzero(self._free[dst] & (self._n_free[leaf] > 0))
            hops = self._forwarding.trace(leaf[rows], dst[rows]).hops
            blocked = np.append(self.full if avoid is None else self.full | avoid, False)[hops]
            clear = ~(blocked & (hops != target[rows, None])).any(axis=1)
            for row, route in zip(rows[clear].tolist(), hops[clear].tolist(), strict=True):
                self._add_from_leaf(int(leaf[row]), int(dst[row]), route)

    def overbook(self, hops: Ints) -> None:
        """Fill some hops one after the other, so that endpoints do not run out before any is full."""
        # A hop that leads to only one endpoint can have only one flow.
        routes = self._survey.examples[hops]
        dst = np.where(routes >= 0, self._survey.ends(routes)[1], -1)
        hops = hops[((dst >= 0) & (dst != dst.max(axis=1, keepdims=True))).any(axis=1)]
        for some in np.array_split(hops[: len(self._free)], _STAGES):
            self.fill(some)

    def _add_from_leaf(self, leaf: int, dst: int, hops: list[int]) -> None:
        if self._free[dst] and self._n_free[leaf]:
            senders = (e for e in self._under[leaf] if self._free[e] and self._node[e] != self._node[dst])
            if (src := next(senders, None)) is not None:
                self._add(src, dst, hops)

    def _add(self, src: int, dst: int, padded: list[int]) -> None:
        hops = [hop for hop in padded if hop != NO_HOP]
        asked, room = self._asked, self._room
        demand = min(self._line[src], self._line[dst], *(self._speed[hop] for hop in hops))
        if all(asked[hop] + demand <= room[hop] for hop in hops):
            for hop in hops:
                asked[hop] += demand
                self.full[hop] = asked[hop] + self._least[hop] > room[hop]
            for end in (src, dst):
                self._free[end] = False
                self._n_free[self._leaf[end]] -= 1
            self.pairs.append((src, dst))
