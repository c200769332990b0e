"""Explain the slow flows with as few causes as the evidence allows.

This is stepwise selection: take the best hypothesis, update what is expected, and repeat; then drop
whatever the others have made needless.
"""

import heapq

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.fit import fit_part
from topodiag.analysis.diagnosis.hypothesis import Cause, Hypothesis
from topodiag.analysis.diagnosis.parts import CLUSTER, ENDPOINT, LEAF, NODE, RAIL, UPLINKS
from topodiag.analysis.diagnosis.score import Scorer
from topodiag.analysis.diagnosis.screening import Screen
from topodiag.arrays import Bools, Floats, Ints, quantile_of
from topodiag.topology.routes import spread

_PASSES = 4
_SEVERAL, _OFTEN = 4, 8
"""A host that is slow this many times, and only across trunks, yields to them: in turn, and as a rival."""
_SAMPLE = 16
"""A cause's rivals are looked for on this many of its flows."""
_WIDER_HOSTS, _WIDER_TRUNKS = 4, 128
"""A part with this many times a cause's flows, nearly all of them fine, is no rival to it."""


class Search:
    """The causes that are proven, and the suspects that are not."""

    def __init__(self, scorer: Scorer, known: Bools) -> None:
        """`known` marks the flows that need no cause."""
        self._scorer, self._seen, self._noise, self._parts = scorer, scorer.seen, scorer.noise, scorer.parts
        self._accepted: list[Hypothesis] = []
        self._doubted: list[Hypothesis] = []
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
        self._count_dips()
        self.explained: Bools = self._unexplained() < 0.5
        self.suspects = self._suspects()

    def _unexplained(self) -> Floats:
        rows, share = np.flatnonzero(self._scorer.accepted > 0), np.ones(len(self._seen))
        sound = np.where(self._seen.collided[rows], 0, self._noise.steady[rows]) + self._noise.dips(rows)
        share[rows] = sound / (sound + self._scorer.accepted[rows])
        return share

    def _count_dips(self) -> None:
        self._noise.count_dips(self._unexplained())

    def _apply(self, hypothesis: Hypothesis, sign: int) -> None:
        accepted = self._scorer.accepted
        accepted[hypothesis.flows] = np.maximum(accepted[hypothesis.flows] + sign * hypothesis.hazard, 0)
        self._scorer.faulty[self._scorer.flows(hypothesis.part)] += sign
        if hypothesis.duty == 1 and not hypothesis.erratic:
            self._scorer.settled[hypothesis.explains] += sign

    def _lateness(self, hypothesis: Hypothesis) -> int:
        """Put those that touch only some flows last, or many faulty parts would pass for one flaky whole.

        Retests dwell on slow endpoints, so a spell that only they show is as late.
        All the trunks together come later still, once several leaves' are known to be that slow for good.
        Hosts that are slow only across trunks come after those.
        """
        if self._only_across_trunks(hypothesis, _SEVERAL):
            return 3
        if hypothesis.duty == 1 or not self._parts.is_whole_network(hypothesis.part):
            picked = hypothesis.spell and self._seen.retest[hypothesis.explains].mean() >= tuning.MOST
            return int((hypothesis.duty < 1 or picked) and self._parts.kind(hypothesis.part) != ENDPOINT)
        leaves = [h.level for h in self._accepted if h.lasting and self._parts.kind(h.part) == UPLINKS]
        return 1 + (sum(abs(level - hypothesis.level) < tuning.DIP_WINDOW for level in leaves) > 1)

    def _suspicion(self, hypothesis: Hypothesis) -> float:
        """Ask less of a trunk that holds a colliding flow far down: collisions hide most of such a fault."""
        rows = hypothesis.explains
        hidden = self._parts.is_leaf_uplinks(hypothesis.part) and not self._seen.retest[rows].any()
        hidden = hidden and bool(self._seen.crowded[rows].any()) and hypothesis.level < tuning.FAR_DOWN
        return tuning.SUSPICION - tuning.RIVAL * bool(hidden)

    def _forward(self) -> bool:
        """Accept hypotheses, best first, and tell whether any was. A score is renewed when its turn comes."""
        self._count_dips()
        self._doubted, before = [], len(self._accepted)
        hopes, screened_at, misses, patience = self._screen.candidates(), before, 0, 2
        queue: list[tuple[int, float, int, float, Hypothesis | None]]
        queue = [(0, -rough, part, 0, None) for part, rough in hopes.items()]
        heapq.heapify(queue)
        while queue:
            _, _, part, beside, hypothesis = heapq.heappop(queue)
            if misses >= patience and screened_at < len(self._accepted):
                # Most of what still waits was only the partners of what has been found.
                hopes, screened_at, patience = self._screen.candidates(), len(self._accepted), 4 * patience
            if hypothesis is None and hopes.get(part, -np.inf) <= self._hopeless.get(part, tuning.SUSPICION):
                continue
            if hypothesis is None or self._scorer.accepted[hypothesis.flows].sum() > beside + 1:
                hypothesis = fit_part(self._scorer, part)
                if hypothesis and len(hypothesis.explains) and hypothesis.score > self._suspicion(hypothesis):
                    rank = self._lateness(hypothesis), -hypothesis.score
                    heapq.heappush(
                        queue, (*rank, part, self._scorer.accepted[hypothesis.flows].sum(), hypothesis)
                    )
                else:
                    misses += 1
                    if hypothesis and screened_at == len(self._accepted):
                        self._hopeless[part] = hopes.get(part, 0) - hypothesis.score / 2
            elif hypothesis.score < tuning.PROOF:
                self._doubted.append(hypothesis)
            else:
                self._accepted.append(hypothesis)
                self._apply(hypothesis, 1)
        return len(self._accepted) > before

    def _backward(self) -> None:
        """Score each cause again beside all the others, the widest first, and keep those still needed."""
        self._count_dips()
        earlier, self._accepted = self._accepted, []
        for hypothesis in sorted(earlier, key=lambda h: (h.duty, h.lasting, not h.erratic, h.score)):
            self._apply(hypothesis, -1)
            beyond_doubt = (
                hypothesis.lasting
                and np.mean(self._scorer.accepted[hypothesis.explains] < 1) >= tuning.MOST
                and hypothesis.score > 2 * tuning.PROOF
            )
            again = hypothesis if beyond_doubt else fit_part(self._scorer, hypothesis.part)
            if again and len(again.explains) and again.score >= tuning.PROOF:
                self._accepted.append(again)
                self._apply(again, 1)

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
            alike = [h for h in found if h in self._accepted and abs(h.level - usual) < tuning.DIP_WINDOW]
            above = len(alike) == 1 and parts.kind(alike[0].part) == UPLINKS and parts.kind(part) == LEAF
            flaky = (len(alike) > 1 or above) and not any(h.lasting for h in alike)
            if not (flaky or ((len(alike) > 1 or above) and self._screen.seldom_fast(part))):
                continue
            for hypothesis in alike:
                self._apply(hypothesis, -1)
            whole = fit_part(self._scorer, part)
            fits = (
                whole
                and (
                    whole.lasting or (flaky and (whole.duty == 1 or len(alike) >= len(parts.endpoints(part))))
                )
                and whole.score >= tuning.PROOF
                and not (
                    above and np.sum(self._seen.n_links[whole.explains] == 0) < (_SEVERAL if flaky else 1)
                )
                and all(np.isin(h.explains, whole.explains).mean() >= tuning.MOST for h in alike)
            )
            self._accepted = [h for h in self._accepted if h not in alike]
            for hypothesis in [whole] if whole and fits else alike:
                self._accepted.append(hypothesis)
                self._apply(hypothesis, 1)

    def _without_overlaps(self) -> list[Hypothesis]:
        """Leave out a part that is only where two faulty ones overlap, and as slow as both together."""
        holders: dict[int, list[Hypothesis]] = {}
        for hypothesis in (h for h in self._accepted if h.lasting):
            for link in self._parts.links(hypothesis.part, hypothesis.ways).tolist():
                holders.setdefault(link, []).append(hypothesis)

        def is_overlap(small: Hypothesis) -> bool:
            margin = tuning.SLOW_SCATTERS * self._noise.scatter[small.explains[0]]
            links = self._parts.links(small.part, small.ways)
            for link in links[
                np.isin(links, self._seen.uses.link[self._scorer.uses_of(small.explains)])
            ].tolist():
                levels = [h.level for h in holders.get(link, ()) if h.part != small.part]
                if len(levels) < 2 or small.level < sum(levels) - margin:
                    return False
            return True

        return [hypothesis for hypothesis in self._accepted if not is_overlap(hypothesis)]

    def _crossed_by_most(self, hypothesis: Hypothesis) -> Ints:
        """Return the parts that most of a hypothesis's flows crossed, its own included."""
        flows, index = hypothesis.explains[:: 1 + len(hypothesis.explains) // _SAMPLE], self._parts.by_link
        uses = self._scorer.uses_of(flows)
        link = self._seen.uses.link[uses]
        use, place = spread(index.indptr[link], index.indptr[link + 1] - index.indptr[link])
        crossings = np.unique(
            index.indices[place].astype(np.int64) * len(self._seen) + self._seen.uses.flow[uses[use]]
        )
        parts, count = np.unique(crossings // len(self._seen), return_counts=True)
        return np.asarray(parts[count >= tuning.MOST * len(flows)])

    def _others_crossed(self, hypothesis: Hypothesis) -> list[int]:
        """Return the other parts that could rival a hypothesis."""
        size = max(self._exposure[:, hypothesis.part].sum(), len(hypothesis.explains))
        return [
            part
            for part in self._crossed_by_most(hypothesis).tolist()
            if part != hypothesis.part
            and (kind := self._parts.kind(part)) != CLUSTER
            and self._exposure[:, part].sum() <= size * (_WIDER_TRUNKS if kind.trunks else _WIDER_HOSTS)
        ]

    def _with_rivals(self, hypothesis: Hypothesis) -> Cause:
        """Score the other parts on the same flows. The hypothesis itself must not be applied."""
        across = np.mean(self._seen.n_links[hypothesis.explains] > 0) >= tuning.MOST
        others = (p for p in self._others_crossed(hypothesis) if across or not self._parts.kind(p).trunks)
        fits = [fit_part(self._scorer, part) for part in others]
        evidence = hypothesis.explains, hypothesis.explains[self._noise.telling[hypothesis.explains]]
        same = [
            fit
            for fit in fits
            if fit and any(2 * np.isin(own, fit.explains).sum() > len(own) for own in evidence)
        ]
        if same and (again := fit_part(self._scorer, hypothesis.part)) and len(again.explains):
            hypothesis = again  # scored against the same causes and dips as they are
        # A smaller part may fit its own flows better, but is no rival if it leaves many others unexplained.
        own = hypothesis.explains[self._noise.telling[hypothesis.explains]]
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
        near = (fit for fit in rest if fit.score > best.score - tuning.RIVAL or self._goes_beyond(fit, best))
        return Cause(best, tuple(near))

    def _goes_beyond(self, wider: Hypothesis, best: Hypothesis) -> bool:
        """Tell whether a wider trunk explains several more flows: luck can keep most to one leaf."""
        if wider.score < tuning.PROOF or not all(self._parts.kind(h.part).trunks for h in (best, wider)):
            return False
        # A slight loss of all the spines shows only on the fullest leaves.
        slight = best.pooled and best.level > np.log(tuning.MOST) and wider.duty == 1
        further = np.setdiff1d(wider.covers if slight else wider.explains, best.explains)
        return (slight or best.duty < 1) and len(further) >= _SEVERAL

    def _only_across_trunks(self, hypothesis: Hypothesis, times: int) -> bool:
        """Tell whether hosts were often slow but never under their leaf: fixed routes can do that."""
        if (
            not self._scorer.rules.single_paths
            or self._parts.kind(hypothesis.part).trunks
            or len(hypothesis.explains) < times
        ):
            return False
        flows = self._scorer.flows(hypothesis.part, hypothesis.ways)
        fine_inside = np.count_nonzero((self._seen.n_links[flows] == 0) & ~self._noise.slow[flows])
        return bool(self._seen.n_links[hypothesis.explains].all() and fine_inside > 2)

    def _contested(self, hypothesis: Hypothesis) -> Cause:
        self._apply(hypothesis, -1)
        cause = self._with_rivals(hypothesis)
        self._apply(cause.best, 1)
        return cause

    def _suspects(self) -> list[Cause]:
        """Return the best of the hypotheses that fell short, each for flows of its own."""
        taken, suspects = self.explained.copy(), []
        for hypothesis in sorted(self._doubted, key=lambda h: -h.score):
            if np.mean(taken[hypothesis.explains]) < 0.5:
                suspects.append(self._with_rivals(hypothesis))
                taken[hypothesis.explains] = True
        return suspects
