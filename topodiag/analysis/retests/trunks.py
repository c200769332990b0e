"""Retests for suspects between switches: flows that cross them alone, and rounds that load them again."""

from random import Random

import numpy as np

from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.hypothesis import Cause
from topodiag.arrays import Bools
from topodiag.schedule.diagnose import Planner
from topodiag.schedule.diagnose_matching import Pair, match, split_by

PAIRINGS = (4, 8, 12)
"""By batch, for a leaf whose flows may collide. Each runs both ways."""
_PAIRINGS_WITHOUT_LUCK = 2
_LONE_FLOWS = 4
_PEERS = 6
_NEAR = 64
"""How many leaves to consider as partners. It keeps the work linear."""


class TrunkRetests:
    """The retests of one batch for the causes in doubt that lie above the hosts."""

    def __init__(self, diagnosis: Diagnosis, causes: list[Cause], working: Bools, batch: int) -> None:
        """`working` marks the endpoints that can be sent to."""
        self._fabric = fabric = diagnosis.fabric
        self._parts, self._causes, self._batch = diagnosis.scorer.parts, causes, batch
        self._random, self._members = Random(batch), np.flatnonzero(working).tolist()
        self._leaf, self._node, self._island = (
            c.tolist() for c in (fabric.leaf_of, fabric.node_of, fabric.island_of)
        )
        self._under = {self._leaf[leaf[0]]: leaf for leaf in split_by(self._members, self._leaf)}
        self._line: list[float] = np.nan_to_num(fabric.line_gbytes_per_s).tolist()
        tiers = fabric.tiers
        self._pod: list[int] = (tiers[1].group_of if len(tiers) > 1 else fabric.island_of).tolist()
        self._suspects = set[int]()
        for hypothesis in (h for cause in causes for h in (cause.best, *cause.rivals)):
            if self._parts.is_leaf_uplinks(hypothesis.part):
                self._suspects |= set(fabric.leaf_of[self._parts.endpoints(hypothesis.part)].tolist())
        self._suspects &= self._under.keys()
        self._wide = any(not self._parts.is_leaf_uplinks(cause.best.part) for cause in causes)

    def lone_flows(self) -> list[Pair]:
        """Return pairs that cross the suspects, for those that may hold back even one flow."""
        if all(cause.best.pooled for cause in self._causes):
            return []
        pairs: list[Pair] = []
        for _ in range(_LONE_FLOWS):
            for leaf, other in self._couples(
                list(self._under) if self._wide else sorted(self._suspects), False
            ):
                pairs += [way for pair in self._matched(leaf, other)[:1] for way in (pair, pair[::-1])]
        return pairs

    def loads(self) -> list[list[Pair]]:
        """Return pairings in which each suspect leaf fills its uplinks, with a new partner each time."""
        by_luck = any(c.best.from_totals or c.best.duty < 1 for c in self._causes)
        count = PAIRINGS[self._batch - 1] if by_luck else _PAIRINGS_WITHOUT_LUCK
        if self._wide:
            planner = Planner(self._fabric, self._members, self._batch)
            return [planner.across_leaves(turn) for turn in range(count)]
        return [
            [
                pair
                for leaf, other in self._couples(self._in_turn(turn), True)
                for pair in self._matched(leaf, other)
            ]
            for turn in range(count + count % 2)
        ]

    def _in_turn(self, turn: int) -> list[int]:
        """Return the suspects, and a few other leaves whose totals they can be held against."""
        others = (
            sorted(self._under.keys() - self._suspects)
            if any(c.best.from_totals for c in self._causes)
            else []
        )
        return [
            *sorted(self._suspects, reverse=turn % 2 == 1),
            *self._random.sample(others, min(len(others), _PEERS)),
        ]

    def _couples(self, leaves: list[int], loaded: bool) -> list[tuple[int, int]]:
        """Give leaves a partner each: not a suspect, in the same pod and as large, as far as there is one.

        Under load, only one couple may leave each pod, whose own uplinks might hide a leaf's.
        """
        free = self._random.sample(sorted(self._under), len(self._under))
        pools = {
            pod[0]: pod for pod in split_by(free, {leaf: self._pod[self._under[leaf][0]] for leaf in free})
        }
        pool_of = {leaf: pool for pool in pools.values() for leaf in pool}
        taken, left_pods, couples = set[int](), set[int](), []
        for leaf in leaves:
            if leaf in taken:
                continue
            first, size = self._under[leaf][0], len(self._under[leaf])
            start = self._random.randrange(len(free))
            near = [
                *pool_of[leaf][:_NEAR],
                *(free[(start + step) % len(free)] for step in range(min(_NEAR, len(free)))),
            ]
            options = [
                other
                for other in near
                if other != leaf
                and other not in taken
                and self._island[self._under[other][0]] == self._island[first]
            ]
            if not options:
                continue
            other = min(
                options,
                key=lambda o: (
                    o in self._suspects,
                    -min(len(self._under[o]), size),
                    pool_of[o] is not pool_of[leaf],
                ),
            )
            pods = {pool_of[leaf][0], pool_of[other][0]}
            if loaded and len(pods) > 1:
                if pods & left_pods:
                    continue
                left_pods |= pods
            taken |= {leaf, other}
            couples.append((leaf, other))
        return couples

    def _matched(self, leaf: int, other: int) -> list[Pair]:
        senders, receivers = (self._random.sample(self._under[x], len(self._under[x])) for x in (leaf, other))
        for ends in (senders, receivers):  # equals meet, so that the load is as high as it can be
            ends.sort(key=lambda end: -self._line[end])
        return match(senders, receivers, lambda a, b: self._node[a] != self._node[b])
