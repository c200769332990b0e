"""Load the uplinks again with new partners, where the figures so far settle nothing."""

from collections.abc import Sequence
from itertools import accumulate, chain
from random import Random

import numpy as np

from topodiag.analysis.judge.diagnosis import Diagnosis
from topodiag.analysis.judge.parts import measured_endpoints
from topodiag.arrays import Bools, Ints
from topodiag.schedule.diagnose import PAIRINGS_OF_EACH_KIND, Planner, both_ways
from topodiag.schedule.diagnose_matching import Pair
from topodiag.topology.tiers import tiers_of

HASHED_PAIRINGS = (8, 16, 24)
"""By batch, where collisions could hide missing uplinks. Each pairing runs both ways."""

_PAIRINGS = 3
_CLEAR = 3.5
"""A loss of fewer standard errors than this is seldom told from chance."""
_GROUPS = 32
"""Other leaves or pods join the doubted ones, as partners and peers, up to this many in all."""


def more_load(diagnosis: Diagnosis, batch: int) -> list[Sequence[tuple[int, ...]]]:
    """Return the one-way rounds of a batch, counted from 1, that load the uplinks in doubt."""
    load = _Load(diagnosis, batch)
    pairings = load.with_a_third_leaf() or load.through_the_hashes() or load.everywhere()
    return [way.groups for pairs in pairings for way in both_ways(pairs, "retest")]


class _Load:
    """The pairings that each kind of doubt calls for."""

    def __init__(self, diagnosis: Diagnosis, batch: int) -> None:
        evidence = diagnosis.evidence
        self.diagnosis, self.batch, self.fabric = diagnosis, batch, evidence.fabric
        self.seed = len(evidence.samples) + batch
        self.random = Random(self.seed)
        self.sound = np.zeros(self.fabric.n_endpoints, bool)
        self.sound[measured_endpoints(evidence)] = True
        for fault in diagnosis.faults:  # a faulty part would hold up every round
            self.sound[fault.endpoints] &= fault.kind == "path"

    def with_a_third_leaf(self) -> list[list[Pair]]:
        """Tell apart two leaves that were slow only with each other: each in turn meets a sound one."""
        leaf, island = self.fabric.leaf_of, self.fabric.island_of
        twins = [
            fault.endpoints
            for fault in self.diagnosis.faults
            if fault.kind == "path" and len(fault.uplinks) and fault.level.measured
        ]
        free = self.sound & ~np.isin(leaf, leaf[list(chain.from_iterable(twins))])
        pairings: list[list[Pair]] = []
        for ends in twins:
            sizes = np.bincount(leaf[free & (island == island[ends[0]])])
            if len(sizes):
                third = self.random.choice(np.flatnonzero(sizes == sizes.max()).tolist())
                free &= leaf != third
                own = [pairs for end in ends for pairs in self._across(self._under([leaf[end], third]), 2)]
                pairings = [a + b for a, b in zip(pairings, own, strict=True)] if pairings else own
        return pairings

    def through_the_hashes(self) -> list[list[Pair]]:
        """Load the leaves where collisions could hide a loss, beside some peers, for many rounds."""
        evidence, sound = self.diagnosis.evidence, self.sound
        # Pods take part whole, or the leaves of the fuller ones would meet more collisions than their peers.
        group = tiers_of(self.fabric)[-1].group_of
        doubted = np.unique(group[sound & self._worth_settling()]).tolist()
        # A transfer that no faulty part accounts for may be lost again, and cost each round a deadline.
        if not doubted or (evidence.dead & sound[evidence.samples.src] & sound[evidence.samples.dst]).any():
            return []
        rest = np.setdiff1d(group[sound], doubted).tolist()
        peers = self.random.sample(rest, min(len(rest), max(_GROUPS - len(doubted), _GROUPS // 4)))
        members = np.flatnonzero(sound & np.isin(group, doubted + peers))
        return self._across(members, HASHED_PAIRINGS[self.batch - 1])

    def everywhere(self) -> list[list[Pair]]:
        """Load all uplinks a few more times, where a leaf stands out, but not beyond chance."""
        in_doubt = self.diagnosis.uplinks.in_doubt
        return self._across(measured_endpoints(self.diagnosis.evidence), _PAIRINGS) if in_doubt else []

    def _worth_settling(self) -> Bools:
        """Tell which endpoints lie under uplinks whose loss the remaining batches could show."""
        pairings = list(accumulate(HASHED_PAIRINGS, initial=PAIRINGS_OF_EACH_KIND))
        at_the_end = self.diagnosis.uplinks.blur * np.sqrt(pairings[self.batch - 1] / pairings[-1])
        return np.asarray(_CLEAR * at_the_end < 1)

    def _under(self, leaves: list[int]) -> Ints:
        return np.flatnonzero(self.sound & np.isin(self.fabric.leaf_of, leaves))

    def _across(self, members: Ints, count: int) -> list[list[Pair]]:
        planner = Planner(self.fabric, members.tolist(), self.seed)
        return [planner.across_leaves(turn) for turn in range(1, count + 1)]
