"""Choose the few parts that are worth scoring in full, by a rough and generous score of all at once."""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import xlogy

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.observations import DEAD
from topodiag.analysis.diagnosis.parts import ALL_TRUNKS, CABLE, CLUSTER, LEAF, TRUNK, UPLINKS, UPPER_SWITCH
from topodiag.analysis.diagnosis.score import Scorer
from topodiag.arrays import Bools, Floats, Ints, highest, total

_WIDE_PEAK = 2.0
"""The density of a limit whose level keeps changing."""
_AMONG_COLLISIONS = 6.0
"""What a trunk may gain beyond its rough score, from flows that could also have collided."""
_OFF_THE_PEAK = 0.5
"""What a flow's gain loses, on average, for lying beside the limit's level."""


class Screen:
    """Counts, for each part, its slow flows at each level against all the flows that crossed it."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._seen, self._noise, self._parts = scorer, scorer.seen, scorer.noise, scorer.parts
        self._n_links = self._parts.ways[0].shape[1]
        self.exposure: Floats = self._by_part(self._seen.counts & ~self._seen.collided)
        """By way and part, the flows that could show a fault."""
        self._fast = self._by_part(self._seen.counts & ~self._noise.slow)

    def seldom_fast(self, part: int) -> bool:
        """Tell whether a part was slow for nearly every flow, in at least one direction."""
        return bool((self._fast[:, part] <= tuning.PRIOR_DIPS * self.exposure[:, part]).any())

    def _by_part(self, values: Floats | Bools) -> Floats:
        by_link = total(self._seen.uses.link, values[self._seen.uses.flow], self._n_links)
        return np.array([way @ by_link for way in self._parts.ways])

    def candidates(self) -> dict[int, float]:
        """Return the parts that may reach suspicion, each with its rough score."""
        seen, noise, unsettled = self._seen, self._noise, self._scorer.open
        if np.count_nonzero(unsettled) < 2:
            return {}
        rows, gain = np.flatnonzero(unsettled), np.zeros(len(seen))
        # A part's own slow flows do not count against it in full.
        hazard = (
            noise.steady[rows]
            + noise.dips(rows, own_share=noise.own_share_of_a_few(rows))
            + self._scorer.accepted[rows]
        )
        gain[rows] = np.log1p(noise.peak[rows] / hazard)
        # Where every flow may have collided, a part stands out by never once being fast.
        rough = (self._by_part(gain) * (self._fast == 0)).sum(axis=0)
        telling = unsettled & noise.telling
        # Within the thresholds only switches matter: they may have lost capacity, or differ by design.
        switches = self._parts.of_kind(CABLE, LEAF, UPLINKS, UPPER_SWITCH)
        for flows, kinds in ((telling & seen.under, True), (telling & ~seen.under, switches)):
            uses = np.flatnonzero(flows[seen.uses.flow])
            for when in (0 * seen.step, seen.step) if seen.step[-1] else (seen.step,):
                rough = np.maximum(rough, self._at_best_level(uses, gain, when) * kinds)
        # A trunk's spell may be only a few rounds, each with many flows.
        uses = np.flatnonzero(
            (telling & seen.under)[seen.uses.flow] & (seen.uses.link >= self._parts.first_trunk)
        )
        rough = np.maximum(
            rough, self._at_best_level(uses, gain, seen.round) / tuning.FEWEST_ROUNDS * switches
        )
        if self._scorer.rules.single_paths:
            far_down = telling & seen.crowded & (seen.level < tuning.FAR_DOWN)
            rough = np.maximum(
                rough, self._by_part(gain * far_down).max(axis=0) * self._parts.of_kind(UPLINKS)
            )
            rough += (
                _AMONG_COLLISIONS
                * self._parts.of_kind(UPLINKS, UPPER_SWITCH, TRUNK, ALL_TRUNKS)
                * (rough > 0)
            )
        # What slows whole rounds must be tried on the cluster, before it is tried on each leaf.
        network = seen.counts & ~seen.local & ~seen.retest & ~seen.collided
        n_slow, n_flows = (total(seen.round, rows, 0) for rows in (network & telling & seen.under, network))
        inside = total(seen.round, network & (seen.n_links == 0), 0) > 0
        whole_rounds = inside & (n_slow > tuning.MOST * n_flows)
        rough[self._parts.of_kind(CLUSTER)] = np.inf if whole_rounds.any() else 0
        # One cable or switch of many slows a few flows of every leaf: dips, until they are tried together.
        # Where leaves share what the spines have left, each reads another rate, and so fills no one bin.
        leaves = np.count_nonzero(rough[self._parts.of_kind(UPLINKS)] > tuning.PROOF)
        across = np.count_nonzero(telling & seen.under & (seen.n_links > 0))
        if (self._scorer.rules.single_paths or leaves > 2) and across > 2:
            wide = self._parts.of_kind(UPPER_SWITCH, ALL_TRUNKS)
            rough[wide] = np.maximum(rough, self._by_part(gain * (telling & seen.under)).sum(axis=0) / 2)[
                wide
            ]
        rough -= self._parts.cost + tuning.LEVEL_COST
        chosen = np.flatnonzero(rough > tuning.SUSPICION)
        return dict(zip(chosen.tolist(), rough[chosen].tolist(), strict=True))

    def _at_best_level(self, uses: Ints, gain: Floats, when: Ints) -> Floats:
        """Return each part's score for its best bin of levels, in its best stretch of time `when`."""
        seen, flow, best = self._seen, self._seen.uses.flow[uses], np.zeros(len(self._parts))
        if len(uses) < 2:
            return best
        # Two overlapping sets of bins, and a last column for all levels together.
        depth = -2 * seen.level[flow] / tuning.DIP_WINDOW
        n_columns, n_times = int(-2 * DEAD / tuning.DIP_WINDOW) + 3, int(when[-1]) + 1
        column = np.r_[depth.astype(int), depth.astype(int) + 1, np.full(len(flow), n_columns - 1)]
        column += np.tile(when[flow].astype(int) * n_columns, 3)
        wide = np.log(np.expm1(gain[flow]) * _WIDE_PEAK / self._noise.peak[flow])
        # One product adds up both the flows and their gains, as real and imaginary parts.
        values = 1 + 1j * (np.r_[gain[flow], gain[flow], wide] - _OFF_THE_PEAK)
        by_link = csr_array(
            (values, (np.tile(seen.uses.link[uses], 3), column)), (self._n_links, n_columns * n_times)
        )
        sent, received = (way @ by_link for way in self._parts.ways)
        for sums, exposure in zip(
            (sent, received, sent + received), (*self.exposure, self.exposure.sum(axis=0)), strict=True
        ):
            part, slow = np.repeat(np.arange(len(best)), np.diff(sums.indptr)), sums.data.real
            flows = np.maximum(exposure[part] / n_times, slow)
            entropy = xlogy(slow, slow / flows) + xlogy(flows - slow, 1 - slow / flows)
            score = np.where(
                slow > 1, sums.data.imag + entropy - np.log(n_times) - tuning.CHOICE_COST * (slow < flows), 0
            )
            best = np.maximum(best, highest(part, score, len(best)))
        return best
