"""Explain the slow flows with as few causes as the evidence allows.

This is stepwise selection: take the best hypothesis, update what is expected, and repeat; then drop
whatever the others have made needless.
"""

import heapq

import numpy as np
from scipy.sparse import csr_array
from scipy.special import xlogy

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.likelihood import Cause, Hypothesis, Scorer, fit_part
from topodiag.analysis.diagnosis.observations import DEAD
from topodiag.analysis.diagnosis.parts import (
    ALL_TRUNKS,
    CABLE,
    CLUSTER,
    ENDPOINT,
    LEAF,
    NODE,
    RAIL,
    TRUNK,
    UPLINKS,
    UPPER_SWITCH,
)
from topodiag.arrays import Bools, Floats, Ints, dense, highest, in_order, quantile_of, total
from topodiag.topology.routes import expand_ranges

_PASSES = 4
_SEVERAL, _OFTEN = 4, 8
"""A host that is this often slow, but only across trunks, is tried after them; and gives way to them."""
_SAMPLE = 16
"""A cause's alternatives are looked for on this many of its flows."""
_WIDER_HOSTS, _WIDER_TRUNKS = 4, 128
"""A part with this many times a cause's flows, nearly all of them fine, is no alternative."""


class Search:
    """The causes that are proven, and the suspects that are not."""

    def __init__(self, scorer: Scorer, known: Bools) -> None:
        """`known` marks the flows that need no cause."""
        self._scorer, self._seen, self._noise, self._parts = scorer, scorer.seen, scorer.noise, scorer.parts
        self._accepted: list[Hypothesis] = []
        self._unproven: list[Hypothesis] = []
        self._hopeless: dict[int, float] = {}
        """For parts that fell far short, the rough score at which they are worth another try."""
        scorer.settled += known
        scorer.accepted[known] = self._noise.peak[known]
        self._screen = Screen(scorer)
        self._exposure = self._screen.exposure
        for _ in range(_PASSES):
            if not self._forward():
                break
            self._backward()
        self._widen()
        self.causes = [self._contested(hypothesis) for hypothesis in self._without_overlaps()]
        self._count_outliers()
        self.explained: Bools = self._unexplained() < 0.5
        self.suspects = self._suspects()

    def _unexplained(self) -> Floats:
        rows, share = np.flatnonzero(self._scorer.accepted > 0), np.ones(len(self._seen))
        healthy = np.where(self._seen.collided[rows], 0, self._noise.steady[rows]) + self._noise.outliers(
            rows
        )
        share[rows] = healthy / (healthy + self._scorer.accepted[rows])
        return share

    def _count_outliers(self) -> None:
        self._noise.count_outliers(self._unexplained())

    def _apply(self, hypothesis: Hypothesis, sign: int) -> None:
        accepted = self._scorer.accepted
        accepted[hypothesis.flows] = np.maximum(accepted[hypothesis.flows] + sign * hypothesis.hazard, 0)
        self._scorer.faulty[self._scorer.flows(hypothesis.part)] += sign
        if hypothesis.duty == 1 and not hypothesis.erratic:
            self._scorer.settled[hypothesis.explains] += sign

    def _lateness(self, hypothesis: Hypothesis) -> int:
        """Put those that touch only some flows last, or many faulty parts would pass for one flaky whole.

        Retests dwell on slow endpoints, so an interval that only they show is as late.
        All the trunks together come later still, once several leaves' are known to be that slow for good.
        Hosts that are slow only across trunks come after those.
        """
        if self._only_across_trunks(hypothesis, _SEVERAL):
            return 3
        if hypothesis.duty == 1 or not self._parts.is_whole_network(hypothesis.part):
            picked = hypothesis.in_intervals and self._seen.retest[hypothesis.explains].mean() >= tuning.MOST
            return int((hypothesis.duty < 1 or picked) and self._parts.kind(hypothesis.part) != ENDPOINT)
        leaves = [h.level for h in self._accepted if h.persistent and self._parts.kind(h.part) == UPLINKS]
        return 1 + (sum(abs(level - hypothesis.level) < tuning.LEVEL_WINDOW for level in leaves) > 1)

    def _suspicion(self, hypothesis: Hypothesis) -> float:
        """Ask less of a trunk that holds a colliding flow far down: collisions hide most of such a fault."""
        rows = hypothesis.explains
        hidden = self._parts.is_leaf_uplinks(hypothesis.part) and not self._seen.retest[rows].any()
        hidden = hidden and bool(self._seen.crowded[rows].any()) and hypothesis.level < tuning.FAR_DOWN
        return tuning.SUSPICION - tuning.CANDIDATE_MARGIN if hidden else tuning.SUSPICION

    def _forward(self) -> bool:
        """Accept hypotheses, best first, and tell whether any was.

        A part enters the queue with a rough score. At its turn it is fitted and queued again, and at its next
        it is accepted, unless a cause accepted since then explains some of its flows: then it is fitted anew.
        The rough scores are renewed after `patience` parts that came to nothing.
        """
        self._count_outliers()
        self._unproven, before = [], len(self._accepted)
        rough, screened_at, misses, patience = self._screen.candidates(), before, 0, 2
        queue: list[tuple[int, float, int, float, Hypothesis | None]]
        queue = [(0, -score, part, 0, None) for part, score in rough.items()]
        heapq.heapify(queue)
        while queue:
            _, _, part, explained_then, hypothesis = heapq.heappop(queue)
            if misses >= patience and screened_at < len(self._accepted):
                # Most of what still waits was only the partners of what has been found.
                rough, screened_at, patience = self._screen.candidates(), len(self._accepted), 4 * patience
            if hypothesis is None and rough.get(part, -np.inf) <= self._hopeless.get(part, tuning.SUSPICION):
                continue
            if hypothesis is None or self._scorer.accepted[hypothesis.flows].sum() > explained_then + 1:
                hypothesis = fit_part(self._scorer, part)
                if hypothesis and len(hypothesis.explains) and hypothesis.score > self._suspicion(hypothesis):
                    rank = self._lateness(hypothesis), -hypothesis.score
                    heapq.heappush(
                        queue, (*rank, part, self._scorer.accepted[hypothesis.flows].sum(), hypothesis)
                    )
                else:
                    misses += 1
                    if hypothesis and screened_at == len(self._accepted):
                        self._hopeless[part] = rough.get(part, 0) - hypothesis.score / 2
            elif hypothesis.score < tuning.PROOF:
                self._unproven.append(hypothesis)
            else:
                self._accepted.append(hypothesis)
                self._apply(hypothesis, 1)
        return len(self._accepted) > before

    def _backward(self) -> None:
        """Score each cause again beside all the others, the widest first, and keep those still needed."""
        self._count_outliers()
        earlier, self._accepted = self._accepted, []
        for hypothesis in sorted(earlier, key=lambda h: (h.duty, h.persistent, not h.erratic, h.score)):
            self._apply(hypothesis, -1)
            certain = (
                hypothesis.persistent
                and np.mean(self._scorer.accepted[hypothesis.explains] < 1) >= tuning.MOST
                and hypothesis.score > 2 * tuning.PROOF
            )
            again = hypothesis if certain else self._proven(hypothesis.part)
            recount = not again and self._stands_for_outliers(hypothesis)
            if recount:
                self._count_outliers()
                again = self._proven(hypothesis.part)
            if again:
                self._accepted.append(again)
                self._apply(again, 1)
            if recount:
                self._count_outliers()

    def _stands_for_outliers(self, hypothesis: Hypothesis) -> bool:
        """Tell whether a fault's flows would be the run's outliers without it, and so set their rate.

        That holds for a few of all the cables, where each flow keeps to one.
        """
        few = hypothesis.duty < 1 and self._parts.is_whole_network(hypothesis.part)
        return few and not self._seen.spread[hypothesis.explains].any()

    def _proven(self, part: int) -> Hypothesis | None:
        fit = fit_part(self._scorer, part)
        return fit if fit and len(fit.explains) and fit.score >= tuning.PROOF else None

    def _widen(self) -> None:
        """Put a node, a leaf or a rail in place of the causes within it, if one fault of it all will do."""
        parts, within = self._parts, dict[int, list[Hypothesis]]()
        wide = parts.of_kind(NODE, LEAF, RAIL)
        for hypothesis in self._accepted:
            for part in self._crossed_by_most(hypothesis).tolist():
                if wide[part]:
                    within.setdefault(part, []).append(hypothesis)
        for part, found in sorted(within.items()):
            usual = quantile_of(np.array([h.level for h in found]), 0.5)
            alike = [h for h in found if h in self._accepted and abs(h.level - usual) < tuning.LEVEL_WINDOW]
            above = len(alike) == 1 and parts.kind(alike[0].part) == UPLINKS and parts.kind(part) == LEAF
            flaky = (len(alike) > 1 or above) and not any(h.persistent for h in alike)
            if not (flaky or ((len(alike) > 1 or above) and self._screen.seldom_fast(part))):
                continue
            for hypothesis in alike:
                self._apply(hypothesis, -1)
            whole = fit_part(self._scorer, part)
            fits = (
                whole
                and (
                    whole.persistent
                    or (flaky and (whole.duty == 1 or len(alike) >= len(parts.endpoints(part))))
                )
                and whole.score >= tuning.PROOF
                and not (
                    above and np.sum(self._seen.n_trunks[whole.explains] == 0) < (_SEVERAL if flaky else 1)
                )
                and all(np.isin(h.explains, whole.explains).mean() >= tuning.MOST for h in alike)
            )
            self._accepted = [h for h in self._accepted if h not in alike]
            for hypothesis in [whole] if whole and fits else alike:
                self._accepted.append(hypothesis)
                self._apply(hypothesis, 1)

    def _without_overlaps(self) -> list[Hypothesis]:
        """Leave out a part that is slow only where two faulty ones overlap, and as slow as both together.

        The overlap may lie at either end of a flow: under a slow leaf, a slow rail's NICs meet each other.
        """
        uses = self._seen.uses
        holders: dict[int, list[Hypothesis]] = {}
        for hypothesis in (h for h in self._accepted if h.duty == 1 and not h.recovered):
            for link in self._parts.links(hypothesis.part, hypothesis.ways).tolist():
                holders.setdefault(link, []).append(hypothesis)

        def is_overlap(small: Hypothesis) -> bool:
            margin = tuning.SLOW_SCATTERS * self._noise.scatter[small.explains[0]]
            uncollided = self._noise.uncollided[small.explains]
            rows = small.explains[uncollided] if uncollided.any() else small.explains
            own, overlaps = self._scorer.uses_of(rows), []
            for link in holders.keys() & uses.link[own].tolist():
                levels = [h.level for h in holders[link] if h.part != small.part]
                if len(levels) > 1 and small.level >= sum(levels) - margin:
                    overlaps.append(link)
            return bool(np.isin(rows, uses.flow[own[np.isin(uses.link[own], overlaps)]]).all())

        return [hypothesis for hypothesis in self._accepted if not is_overlap(hypothesis)]

    def _crossed_by_most(self, hypothesis: Hypothesis) -> Ints:
        """Return the parts that most of a hypothesis's flows crossed, its own included."""
        flows, index = hypothesis.explains[:: 1 + len(hypothesis.explains) // _SAMPLE], self._parts.by_link
        uses = self._scorer.uses_of(flows)
        link = self._seen.uses.link[uses]
        use, place = expand_ranges(index.indptr[link], index.indptr[link + 1] - index.indptr[link])
        crossings = in_order(
            index.indices[place].astype(np.int64) * len(self._seen) + self._seen.uses.flow[uses[use]]
        )
        parts, count = np.unique(crossings // len(self._seen), return_counts=True)
        return np.asarray(parts[count >= tuning.MOST * len(flows)])

    def _others_crossed(self, hypothesis: Hypothesis) -> list[int]:
        """Return the other parts that could be at fault instead."""
        size = max(self._exposure[:, hypothesis.part].sum(), len(hypothesis.explains))
        return [
            part
            for part in self._crossed_by_most(hypothesis).tolist()
            if part != hypothesis.part
            and (kind := self._parts.kind(part)) != CLUSTER
            and self._exposure[:, part].sum() <= size * (_WIDER_TRUNKS if kind.trunks else _WIDER_HOSTS)
        ]

    def _with_alternatives(self, hypothesis: Hypothesis) -> Cause:
        """Score the other parts on the same flows. The hypothesis itself must not be applied."""
        across = np.mean(self._seen.n_trunks[hypothesis.explains] > 0) >= tuning.MOST
        others = (p for p in self._others_crossed(hypothesis) if across or not self._parts.kind(p).trunks)
        fits = [fit_part(self._scorer, part) for part in others]
        evidence = hypothesis.explains, hypothesis.explains[self._noise.uncollided[hypothesis.explains]]
        same = [
            fit
            for fit in fits
            if fit and any(2 * np.isin(own, fit.explains).sum() > len(own) for own in evidence)
        ]
        if same and (again := fit_part(self._scorer, hypothesis.part)) and len(again.explains):
            hypothesis = again  # scored against the same causes and outliers as they are
        # A smaller part may fit its own flows better, but is no candidate if it leaves many unexplained.
        own = hypothesis.explains[self._noise.uncollided[hypothesis.explains]]
        same = [
            fit
            for fit in same
            if fit.score <= hypothesis.score
            or len(np.setdiff1d(own, fit.explains)) < max(_OFTEN, len(own) / _OFTEN)
        ]
        best, *rest = sorted([hypothesis, *same], key=lambda fit: -fit.score)
        above = [fit for fit in rest if self._parts.kind(fit.part).trunks]
        if above and self._only_across_trunks(best, _OFTEN):
            best, rest = (
                above[0],
                [fit for fit in rest if fit.score <= above[0].score and fit is not above[0]],
            )
        near = (
            fit
            for fit in rest
            if fit.score > best.score - tuning.CANDIDATE_MARGIN or self._goes_beyond(fit, best)
        )
        return Cause(best, tuple(near))

    def _goes_beyond(self, wider: Hypothesis, best: Hypothesis) -> bool:
        """Tell whether a wider trunk explains several more flows: chance can keep most to one leaf."""
        if wider.score < tuning.PROOF or not all(self._parts.kind(h.part).trunks for h in (best, wider)):
            return False
        # A slight loss of all the spines shows only on the fullest leaves.
        slight = best.pooled and best.level > np.log(tuning.MOST) and wider.duty == 1
        further = np.setdiff1d(wider.covers if slight else wider.explains, best.explains)
        return (slight or best.duty < 1) and len(further) >= _SEVERAL

    def _only_across_trunks(self, hypothesis: Hypothesis, times: int) -> bool:
        """Tell whether hosts were often slow but never under their leaf: fixed routes can do that."""
        if (
            not self._scorer.assumptions.single_paths
            or self._parts.kind(hypothesis.part).trunks
            or len(hypothesis.explains) < times
        ):
            return False
        flows = self._scorer.flows(hypothesis.part, hypothesis.ways)
        fine_inside = np.count_nonzero((self._seen.n_trunks[flows] == 0) & ~self._noise.slow[flows])
        return bool(self._seen.n_trunks[hypothesis.explains].all() and fine_inside > 2)

    def _contested(self, hypothesis: Hypothesis) -> Cause:
        self._apply(hypothesis, -1)
        cause = self._with_alternatives(hypothesis)
        self._apply(cause.best, 1)
        return cause

    def _suspects(self) -> list[Cause]:
        """Return the best of the hypotheses that fell short, each for flows of its own."""
        taken, suspects = self.explained.copy(), []
        for hypothesis in sorted(self._unproven, key=lambda h: -h.score):
            if np.mean(taken[hypothesis.explains]) < 0.5:
                suspects.append(self._with_alternatives(hypothesis))
                taken[hypothesis.explains] = True
        return suspects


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
        return bool((self._fast[:, part] <= tuning.PRIOR_OUTLIERS * self.exposure[:, part]).any())

    def _by_part(self, values: Floats | Bools, uses: Ints | slice = slice(None)) -> Floats:
        """Add up the flows' values by way and part, over all uses or over some."""
        by_link = total(self._seen.uses.link[uses], values[self._seen.uses.flow[uses]], self._n_links)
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
            + noise.outliers(rows, own_share=noise.own_share_of_a_few(rows))
            + self._scorer.accepted[rows]
        )
        gain[rows] = np.log1p(noise.peak[rows] / hazard)
        open_uses = np.flatnonzero(unsettled[seen.uses.flow])
        open_flows = seen.uses.flow[open_uses]

        def uses_of(flows: Bools) -> Ints:
            return open_uses[flows[open_flows]]

        # Where every flow may have collided, a part stands out by never once being fast.
        rough = (self._by_part(gain, open_uses) * (self._fast == 0)).sum(axis=0)
        uncollided = unsettled & noise.uncollided
        under, within = uses_of(uncollided & seen.under), uses_of(uncollided & ~seen.under)
        # Within the thresholds only switches matter: they may have lost capacity, or differ by design.
        switches = self._parts.of_kind(CABLE, LEAF, UPLINKS, UPPER_SWITCH)
        for uses, kinds in ((under, True), (within, switches)):
            for when in (0 * seen.step, seen.step) if seen.step[-1] else (seen.step,):
                rough = np.maximum(rough, self._at_best_level(uses, gain, when) * kinds)
        # A trunk may be slow for only a few rounds, each with many flows.
        uses = under[seen.uses.link[under] >= self._parts.first_trunk]
        rough = np.maximum(
            rough, self._at_best_level(uses, gain, seen.round) / tuning.FEWEST_ROUNDS * switches
        )
        if self._scorer.assumptions.single_paths:
            far_down = uncollided & seen.crowded & (seen.level < tuning.FAR_DOWN)
            rough = np.maximum(
                rough, self._by_part(gain, uses_of(far_down)).max(axis=0) * self._parts.of_kind(UPLINKS)
            )
            rough += (
                _AMONG_COLLISIONS
                * self._parts.of_kind(UPLINKS, UPPER_SWITCH, TRUNK, ALL_TRUNKS)
                * (rough > 0)
            )
        # What slows whole rounds must be tried on the cluster, before it is tried on each leaf.
        network = seen.counts & ~seen.local & ~seen.retest & ~seen.collided
        n_rounds = int(seen.round[-1]) + 1
        n_slow, n_flows, n_inside = (
            np.bincount(seen.round[rows], minlength=n_rounds)
            for rows in (network & uncollided & seen.under, network, network & (seen.n_trunks == 0))
        )
        whole_rounds = (n_inside > 0) & (n_slow > tuning.MOST * n_flows)
        rough[self._parts.of_kind(CLUSTER)] = np.inf if whole_rounds.any() else 0
        # One cable or switch of many slows a few flows of every leaf: outliers, until tried together.
        # Where leaves share what the spines have left, each reads another rate, and so fills no one bin.
        leaves = np.count_nonzero(rough[self._parts.of_kind(UPLINKS)] > tuning.PROOF)
        across = np.count_nonzero(uncollided & seen.under & (seen.n_trunks > 0))
        if (self._scorer.assumptions.single_paths or leaves > 2) and across > 2:
            wide = self._parts.of_kind(UPPER_SWITCH, ALL_TRUNKS)
            rough[wide] = np.maximum(rough, self._by_part(gain, under).sum(axis=0) / 2)[wide]
        rough -= self._parts.cost + tuning.LEVEL_COST
        chosen = np.flatnonzero(rough > tuning.SUSPICION)
        return dict(zip(chosen.tolist(), rough[chosen].tolist(), strict=True))

    def _at_best_level(self, uses: Ints, gain: Floats, when: Ints) -> Floats:
        """Return each part's score for its best bin of levels, in its best stretch of time `when`."""
        seen, flow, best = self._seen, self._seen.uses.flow[uses], np.zeros(len(self._parts))
        if len(uses) < 2:
            return best
        # Two overlapping sets of bins, and a last column for all levels together.
        depth = -2 * seen.level[flow] / tuning.LEVEL_WINDOW
        n_columns, n_times = int(-2 * DEAD / tuning.LEVEL_WINDOW) + 3, int(when[-1]) + 1
        column = np.r_[depth.astype(int), depth.astype(int) + 1, np.full(len(flow), n_columns - 1)]
        column += np.tile(when[flow].astype(int) * n_columns, 3)
        wide = np.log(np.expm1(gain[flow]) * _WIDE_PEAK / self._noise.peak[flow])
        # One product adds up both the flows and their gains, as real and imaginary parts.
        values = 1 + 1j * (np.r_[gain[flow], gain[flow], wide] - _OFF_THE_PEAK)
        row, n_links = dense(link := seen.uses.link[uses])
        by_link = csr_array((values, (np.tile(row, 3), column)), (n_links, n_columns * n_times))
        sent, received = (way @ by_link for way in self._parts.ways_over(in_order(link)))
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
