"""Which sides of which endpoints never reached their mark, and how easily chance could do that.

A path is as fast as its slowest link. So one fast flow clears both its ends, while a slow flow
only counts against an end that no flow clears.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.grouping import Ranked, distinct, highest, lowest, row_of_highest, total
from topodiag.arrays import Bools, Floats, Ints

_STEADY = 1.03
"""A faulty part gives the same rate again within this factor; passing dips do not."""
_COMMON = 0.2
"""A collision that this share of a round's flows suffer is no evidence at all."""
_ROUND_SAMPLE = 32
_CLEARLY_BETTER = 0.85
_CHOSEN_RANGE = 2
"""A range of rates that was chosen to fit the flows flatters them by about this factor."""


@dataclass(frozen=True)
class Suspicion:
    """Columns by end: every flow's sending end, then every flow's receiving end."""

    evidence: Evidence
    unexplained: Bools
    """By flow."""
    considered: Bools
    best: Floats
    """By side, over the ends considered."""
    mark: Floats
    """By flow: lower than the evidence's own where a known fault already holds it back."""

    @cached_property
    def flow(self) -> Ints:
        """Return each end's flow."""
        return np.tile(np.arange(len(self.unexplained)), 2)

    @cached_property
    def short(self) -> Bools:
        """Tell which ends belong to a side that never reached this flow's mark."""
        best = self.best[self.evidence.sides]
        return np.asarray(self.considered & ((best < self.mark[self.flow]) | (best == 0)))

    @cached_property
    def against(self) -> Bools:
        """Tell which ends are evidence that nothing else has explained."""
        return self.short & self.unexplained[self.flow]

    @cached_property
    def own(self) -> Bools:
        """Tell which of those ends had a partner that is known to do better."""
        best = self.best[self.evidence.sides]
        better = _CLEARLY_BETTER * other_end(best) > best
        return np.asarray(self.against & (~other_end(self.short) | better))

    @cached_property
    def log_chance(self) -> Floats:
        """Return, for each end, how often a flow between cleared sides reads as this one's side does."""
        evidence, ends = self.evidence, np.flatnonzero(self.against)
        flow, side = self.flow[ends], evidence.sides[ends]
        background = self.unexplained & ~self.short.reshape(2, -1).any(axis=0)
        top = _STEADY * self.best[side] / evidence.fair[flow]
        telling = evidence.telling[flow]
        slowest = lowest(side[telling], evidence.samples.rate[flow[telling]], len(self.best))
        bottom = np.minimum(slowest[side] / evidence.fair[flow] / _STEADY, top)
        chance = np.where(
            telling,
            np.minimum(1, _CHOSEN_RANGE * dip_chance(evidence, background, bottom, top)),
            # Described wiring says where collisions are usual, so there no flow need be left out as suspect.
            _collision_chance(
                evidence, background | (self.unexplained & ~evidence.load.undescribed), flow, top
            ),
        )
        # The two rows of an exchange may be one measurement.
        twice = (evidence.reverse[flow] != flow) & evidence.slow[evidence.reverse[flow]]
        result = np.zeros(len(self.flow))
        result[ends] = np.log(chance) * np.where(twice, 0.5, 1)
        return result


def other_end(column: NDArray[Any]) -> NDArray[Any]:
    """Return a column by end as the partner sees it."""
    return np.roll(column, len(column) // 2)


def over_whole_step(evidence: Evidence, unexplained: Bools) -> Suspicion:
    """Judge each side by all its flows."""
    return Suspicion(evidence, unexplained, np.ones(len(evidence.sides), bool), evidence.best, evidence.mark)


def over_worst_spell(evidence: Evidence, unexplained: Bools) -> Suspicion:
    """Judge each side by its longest spell without a healthy flow: a part can fail half-way, or recover."""
    side, size = evidence.sides, len(evidence.best)
    telling = np.tile(evidence.telling & unexplained, 2)
    ends = np.flatnonzero(total(side[telling], None, size)[side] >= 2)
    ends = ends[np.argsort(side[ends], kind="stable")]
    flow = ends % max(1, len(unexplained))
    rate, reference = evidence.samples.rate[flow], evidence.reference
    healthy = (rate > 0) & (rate >= reference.warn[flow] * reference.healthy[flow])
    spell: Ints = np.cumsum(healthy | (np.diff(side[ends], prepend=-1) > 0))
    length = np.bincount(spell, telling[ends])[spell]
    worst = spell[row_of_highest(side[ends], length, size)[side[ends]]]
    # A spell with a single partner may be that partner's.
    slow = telling[ends]
    partners = distinct(spell[slow], other_end(side)[ends[slow]], len(ends) + 1)[spell]
    keep = ~healthy & (spell == worst) & (partners >= 2)
    considered = np.zeros(len(side), bool)
    considered[ends[keep]] = True
    return Suspicion(
        evidence, unexplained, considered, highest(side[ends[keep]], rate[keep], size), evidence.mark
    )


def dip_chance(evidence: Evidence, background: Bools, bottom: Floats, top: Floats) -> Floats:
    """Return how often a background flow dips to a ratio in a range, allowing for a small sample."""
    dips = np.sort(evidence.ratio[background & evidence.telling])
    count = np.searchsorted(dips, top, "right") - np.searchsorted(dips, bottom)
    size = np.count_nonzero(background & (evidence.telling | ~evidence.slow))  # a collision would hide a dip
    return np.asarray((count + min(1, 0.1 + size / 500)) / (size + 10))


def _collision_chance(evidence: Evidence, background: Bools, flow: Ints, top: Floats) -> Floats:
    """Return how often crowded background flows read under `top`: in the same round, if it has enough.

    A flow that nearly equals its side's best is judged by how often others land in that narrow range.
    """
    rounds, ratio = evidence.samples.round, evidence.ratio
    crowded = np.flatnonzero(background & evidence.load.crowded)
    if not evidence.load.crowded[flow].any():
        return np.ones(len(flow))
    n_rounds = int(rounds.max()) + 1
    sample = np.r_[total(rounds[crowded], None, n_rounds), len(crowded)]
    ranked = Ranked(np.r_[rounds[crowded], np.full(len(crowded), n_rounds)], np.tile(ratio[crowded], 2))
    key = np.where(sample[rounds[flow]] >= _ROUND_SAMPLE, rounds[flow], n_rounds)
    count, bottom = ranked.below(key, top), top / _STEADY**3
    repeats_best = (ratio[flow] > bottom) & (_STEADY * ratio[flow] < top * (1 - 1e-9))
    near = np.minimum(count, _CHOSEN_RANGE * (count - ranked.below(key, bottom)))
    chance = (np.where(repeats_best, near, count) + 1) / (sample[key] + 2)
    return np.where(chance > _COMMON, 1, chance)
