"""Trunks that carry too little in all, though collisions could account for each flow.

That is how missing cables show where routes are hashed or fixed. A part's flows are added up by round and
direction, and the totals get one of two one-sided tests:

- a z-test against random hashing, which healthy routing is no worse than;
- for a leaf under fixed routes, whose collisions repeat: a rank test of its best round among other leaves'.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtrc, log_ndtr, ndtri_exp

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.likelihood import BOTH_WAYS, Cause, Hypothesis, Scorer
from topodiag.arrays import Floats, Ints, combine, dense, highest, in_order, lowest, mix, quantile_of, total

_FEWEST_FLOWS = 3
"""In one round and direction, for a total worth testing under fixed routes."""
_LEAST_SCATTER = 0.05
_SUSPICION = 1.0
"""The score, minus the log of a p-value, that earns a part more load."""
_ONLY_SUSPECT = 2.5
"""The highest score of a total that may earn retests, but could not prove a fault."""
_MANY_DESTINATIONS = 48
_ENOUGH_PEERS = 24
"""What other leaves' flows must add up to, in fair shares of one flow, to set a standard."""
_PASSES = 3
_SELDOM = 0.01
_SHARES = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Total:
    """What a part's flows carried, as a share of what healthy ones would."""

    share: float
    score: float
    reported: float
    """The share of that which would be proven short, 19 times in 20."""
    flows: Ints
    error: float = 0
    """The standard error of `share`, where it has one."""
    erratic: bool = False
    """Its rounds differ far more than hashing explains."""


@dataclass(frozen=True)
class _Cells:
    """A part's flows, and a row for each round and direction."""

    scorer: Scorer
    flows: Ints
    cell: Ints
    size: Ints
    way: Ints

    @cached_property
    def by_round(self) -> tuple[list[tuple[int, int]], Floats]:
        """Return each cell's class of peers, and the share of fair that it read."""
        seen, leaf, flows, n_cells = self.scorer.seen, self.scorer.fabric.leaf_of, self.flows, len(self.size)
        # Fixed routes are even between two whole leaves, and less so between parts of several.
        couple = combine(leaf[seen.src[flows]], leaf[seen.dst[flows]])
        several = lowest(self.cell, couple, n_cells) < highest(self.cell, couple, n_cells)
        hops = 2 * highest(self.cell, seen.n_trunks[flows], n_cells).astype(int) + several
        likes = list(zip(hops.tolist(), np.rint(2 * np.log2(self.size)).astype(int).tolist(), strict=True))
        return likes, np.bincount(self.cell, seen.rate[flows] / seen.fair[flows]) / self.size

    @cached_property
    def repetition(self) -> float:
        """Return by how much repeated pairs raise the variance of a total, if each keeps to the same cables.

        Collisions repeat only where both flows do: with the square of the share of pairs that two cells have
        in common.
        """
        seen = self.scorer.seen
        pair = dense(combine(seen.src[self.flows], seen.dst[self.flows]))[0]
        same_pairs = dense(total(self.cell, mix(pair, 0) >> 32, 0).astype(np.int64))[0]
        repeats = float(total(pair, None, 0)[pair].mean())
        copies = float(total(same_pairs, None, 0)[same_pairs[self.cell]].mean())
        return copies + (repeats - copies) ** 2 / max(len(same_pairs) - copies, 1)


class Totals:
    """The flows that could collide on trunks of known capacity, and that no other cause has slowed."""

    def __init__(self, scorer: Scorer, known: Sequence[Hypothesis]) -> None:
        """`known` are the parts that may be faulty."""
        self._scorer, self._parts, self._fabric, self._used = scorer, scorer.parts, scorer.fabric, scorer.used
        self._seen = seen = scorer.seen
        self._at_random = bool(seen.at_random.any())
        self._usable = seen.counts & seen.crowded & ~seen.blind & ~seen.dead
        for hypothesis in known:
            self._usable[scorer.held_back_by(hypothesis)] = False
        self._read, self._random = seen.rate / seen.fair, seen.if_hashed / seen.fair
        self._variance = seen.hash_variance / seen.fair**2 + (_LEAST_SCATTER * self._random) ** 2
        rows, self._like = np.flatnonzero(self._usable), np.zeros(len(seen), np.int64)
        self._like[rows], self._n_likes = dense(
            combine(seen.n_trunks[rows], np.rint(self._random[rows] * 25).astype(int))
        )
        self._hops = highest(self._like[rows], seen.n_trunks[rows], self._n_likes).clip(0).astype(int)
        self._peers = self._sums(rows)
        crossed = total(
            seen.uses.link, self._usable[seen.uses.flow] & seen.uses.hashed, self._parts.ways[0].shape[1]
        )
        loaded = np.flatnonzero(self._parts.by_link.T @ crossed >= _FEWEST_FLOWS).tolist()
        cells = {part: self._cells(part) for part in loaded if self._parts.kind(part).trunks}
        self._all = {part: own for part, own in cells.items() if own}
        rounds = defaultdict(list)
        for part, own in self._all.items():
            if not self._at_random and self._parts.is_leaf_uplinks(part):
                for like, share in zip(*own.by_round, strict=True):
                    rounds[like].append(share)
        self._rounds = {like: np.sort(shares) for like, shares in rounds.items()}
        """By shape and size, the sorted totals of all leaves' rounds."""

    def _sums(self, rows: Ints) -> Floats:
        """Return, for each class of like flows, what some flows read, and the mean and variance of that."""
        like, columns = self._like[rows], (self._read, self._random, self._variance)
        return np.array([total(like, column[rows], self._n_likes) for column in columns])

    def _cells(self, part: int, only: tuple[int, ...] = BOTH_WAYS) -> _Cells | None:
        seen, pieces = self._seen, []
        for ways in [(way,) for way in only] if self._parts.kind(part).directed else [BOTH_WAYS]:
            uses = self._scorer.uses(self._parts.links(part, ways))
            flows = in_order(seen.uses.flow[uses[seen.uses.hashed[uses]]])
            flows = flows[self._usable[flows] & (~seen.two_way[flows] | (ways[-1] == 1))]
            pieces.append((flows, 2 * seen.round[flows] + ways[-1]))
        flows, cell = map(np.concatenate, zip(*pieces, strict=True))
        size = np.bincount(cell)
        keys = np.flatnonzero(size)
        cell, size = dense(cell)[0], size[keys]
        fewest = 1 if self._at_random else _FEWEST_FLOWS
        return _Cells(self._scorer, flows, cell, size, keys % 2) if size.max(initial=0) >= fewest else None

    def total(self, part: int, ways: tuple[int, ...] = BOTH_WAYS) -> Total | None:
        """Return what a part carried, or None if it had no round with enough flows."""
        own = self._all.get(part)
        if own and (ways != BOTH_WAYS or not self._usable[own.flows].all()):
            own = self._cells(part, ways)
        if own is None:
            return None
        if not self._parts.is_leaf_uplinks(part):
            return self._against_hashing(part, own, self._random[own.flows], None)
        if not self._at_random:
            return self._by_rank(part, own)
        # Peers make the finer test, unless the fault holds them back too.
        model, (peers, variance) = self._random[own.flows], self._from_peers(part, own)
        by_model = self._against_hashing(part, own, model, None)
        by_peers = self._against_hashing(part, own, peers, variance)
        stands_out = by_peers.share < self._fabric.topology.marks.peer_warn
        if stands_out and by_model.score > max(by_peers.score, _ONLY_SUSPECT):
            return by_model
        # A few peers are a noisy standard. While they agree with the model, that says better what to retest.
        if variance and (peers.sum() / model.sum() - 1) ** 2 < tuning.SURE**2 * variance:
            likely = self._against_hashing(part, own, model, min(variance, tuning.TOTAL_DIFFERENCE**2))
            return replace(by_peers, score=max(by_peers.score, min(likely.score, tuning.PROOF - 1)))
        return by_peers

    def _from_peers(self, part: int, own: _Cells) -> tuple[Floats, float | None]:
        """Return what healthy flows like a part's would read, and the relative variance of that estimate.

        Real switches follow the model only roughly, so other leaves' flows set its scale where there are
        enough. Where there are not, the variance is None.
        """
        like, model, mine = self._like[own.flows], self._random[own.flows], self._sums(own.flows)
        either_way = self._scorer.flows(part)
        peers = self._peers - self._sums(either_way[self._usable[either_way]])
        # Flows with as many hops stand in where too few had the same load.
        by_hops = np.array([total(self._hops, sums, 0)[self._hops] for sums in peers])
        needed = np.minimum(mine[1] / 2, _ENOUGH_PEERS)  # retests add to a suspect's flows, and not to these
        alike = peers[1] >= needed
        read, expected, variance = np.where(alike, peers, by_hops)[:, like]
        enough = expected >= needed[like]
        if enough.mean() < tuning.MOST:
            return model, None
        expected = np.where(enough, expected, 1)
        if not self._seen.rehashed[own.flows].any():
            variance = variance * self._repetition_of_peers
        error = np.sqrt(variance.clip(0)) / expected + tuning.PERSISTENT_DIFFERENCE / 3 * ~alike[like]
        by_class = total(like, model * np.where(enough, error, tuning.PERSISTENT_DIFFERENCE), 0) / model.sum()
        return model * np.where(enough, read / expected, 1), float(by_class @ by_class)

    @cached_property
    def _repetition_of_peers(self) -> float:
        """Return by how much a leaf's repeated pairs commonly raise the variance of its total."""
        leaves = [own for part, own in self._all.items() if self._parts.is_leaf_uplinks(part)]
        return float(np.median([own.repetition for own in leaves]))

    def _against_hashing(
        self, part: int, own: _Cells, healthy: Floats, error_of_peers: float | None
    ) -> Total:
        """Make a z-test of the total, with the variance of hashing or, if larger, of its own rounds."""
        seen, flows = self._seen, own.flows
        read, expected = (np.bincount(own.cell, values) for values in (self._read[flows], healthy))
        share, shares = float(read.sum() / expected.sum()), read / expected
        by_chance = self._at_random or not self._used.all()  # fixed routes are even over all hosts
        variance = float(self._variance[flows].sum() / self._random[flows].sum() ** 2) * by_chance
        erratic = False
        if len(shares) > 1:
            own_scatter = ((shares - share) ** 2 * expected).sum() / expected.sum() / (len(shares) - 1)
            steady = variance * share**2 + tuning.TOTAL_DIFFERENCE**2 / len(shares)
            erratic = chdtrc(len(shares) - 1, (len(shares) - 1) * own_scatter / steady) < _SELDOM
            variance = max(variance, float(own_scatter))
        if not seen.rehashed[flows].any():  # the switches may hash a pair the same way each time
            variance *= own.repetition
        if not self._at_random:
            # A missing cable bounds even the best round.
            fullest = own.size >= tuning.NOMINAL * own.size.max()
            share = float(shares[fullest].max())
            if not self._used.all():
                variance = max(
                    variance, float(self._variance[flows].mean() / healthy.mean() ** 2 / own.size.max())
                )
            elif dense(seen.dst[flows])[1] >= _MANY_DESTINATIONS:
                # However they were dealt, some of so many routes would have had their fair share.
                share = min(share, quantile_of(self._read[flows], 0.99))
        error = np.sqrt(variance + (error_of_peers or 0) + tuning.TOTAL_DIFFERENCE**2)
        cost = self._parts.cost[part]
        # With only the model to go by, it takes a loss past the threshold.
        threshold = self._fabric.topology.marks.peer_fail if error_of_peers is None else 1
        score = float(-log_ndtr((share - 1) / error) - cost)
        if share >= threshold:
            worth_load = self._at_random and share < self._fabric.topology.marks.peer_warn
            score = min(score, _ONLY_SUSPECT) if worth_load else -np.inf
        proven_under = min(threshold, 1 + ndtri_exp(-tuning.PROOF - cost) * error)
        return Total(
            share,
            score,
            float(proven_under - tuning.SURE * error) / max(share, 1),
            flows,
            float(error),
            bool(erratic),
        )

    def _by_rank(self, part: int, own: _Cells) -> Total:
        """Return the chance that as many independent routings as the leaf had stay under its best round."""
        likes, shares = own.by_round
        full = np.flatnonzero(own.size >= tuning.NOMINAL * own.size.max())
        best, seen = float(shares[full].max()), self._seen
        # What a leaf receives takes the same cables each time, and what it sends those of its partner.
        partner = highest(own.cell, self._fabric.leaf_of[seen.dst[own.flows]], len(own.size)) * (own.way == 0)
        draws = full[np.unique(partner[full], return_index=True)[1]]
        draws = draws if self._used[self._parts.endpoints(part)].all() else draws[:1]
        levels, scores, usual = np.r_[best, _SHARES] + tuning.SLOW_SCATTERS * _LEAST_SCATTER / 4, 0.0, []
        for cell in draws.tolist():
            # Each of its own rounds is there twice: as its own, and as its partner's.
            rounds = self._rounds.get(likes[cell], np.zeros(0))
            mine = np.sort(shares[[like == likes[cell] for like in likes]])
            under = np.searchsorted(rounds, levels) - 2 * np.searchsorted(mine, levels)
            scores -= np.log((under.clip(0) + 0.5) / (max(len(rounds) - 2 * len(mine), under.max(), 0) + 1))
            usual.append(rounds[-1 - len(rounds) // 8] if len(rounds) else best)
        scores = scores - self._parts.cost[part]
        reported = _SHARES[scores[1:] >= tuning.PROOF + tuning.SURE].max(initial=0) / max(best, max(usual))
        return Total(best / max(usual), float(scores[0]), float(reported), own.flows)

    def fit(self, part: int) -> Hypothesis | None:
        """Return the hypothesis that a part lacks some of its capacity, if it is worth suspicion."""
        both = self.total(part)
        if both is None or both.share >= 1 or both.score < -tuning.CANDIDATE_MARGIN:
            return None
        found, ways = self._with_direction(part, both)
        if not self._is_suspect(part, found):
            return None
        flows, level = in_order(found.flows), float(np.log(found.share))
        erratic = found.erratic and self._at_random and self._parts.is_whole_network(part)
        return Hypothesis(
            part, ways, level, found.score, flows, flows, pooled=True, erratic=erratic, from_totals=True
        )

    def _with_direction(self, part: int, both: Total) -> tuple[Total, tuple[int, ...]]:
        """Return the total of the one direction that is short, if the other plainly is not; else of both."""
        if not (self._at_random and self._parts.kind(part).directed) or self._seen.two_way[both.flows].any():
            return both, BOTH_WAYS
        out, into = (self.total(part, (way,)) for way in BOTH_WAYS)
        if not (out and into):
            return both, BOTH_WAYS
        way, slow, other = (0, out, into) if out.share < into.share else (1, into, out)
        score = slow.score - tuning.CHOICE_COST
        differ = other.share - slow.share > tuning.SLOW_SCATTERS * np.hypot(slow.error, other.error)
        if differ and 1 - other.share < (1 - slow.share) / 3:
            return replace(slow, score=score), (way,)
        return replace(both, score=max(both.score, min(score, _ONLY_SUSPECT))), BOTH_WAYS

    def _is_suspect(self, part: int, found: Total) -> bool:
        """Tell whether a total is unlikely by chance, or a leaf's and too uncertain to rule out a fault."""
        marks = self._fabric.topology.marks
        uncertain = (
            found.share < marks.peer_warn and found.share - tuning.SURE * found.error < marks.peer_fail
        )
        return found.score > _SUSPICION or bool(
            uncertain and self._at_random and self._parts.is_leaf_uplinks(part)
        )

    def _set_aside(self, flows: Ints, aside: bool = True) -> None:
        """Take usable flows out of all totals, or put them back."""
        self._usable[flows] = not aside
        self._peers = self._peers + self._sums(flows) * (-1 if aside else 1)

    def _held_back_by(self, hypothesis: Hypothesis) -> Ints:
        flows = self._scorer.held_back_by(hypothesis)
        return np.asarray(flows[self._usable[flows]])

    def _narrowest(self, fits: list[Hypothesis]) -> Hypothesis:
        """Return the best fit, or a leaf under it that is the only reason why its total is short."""
        best = fits[0]
        if self._parts.is_leaf_uplinks(best.part):
            return best
        leaves = (fit for fit in fits if self._parts.is_leaf_uplinks(fit.part) and fit.level < best.level)
        if (leaf := next(leaves, None)) is None or leaf.score < min(best.score, tuning.PROOF):
            return best
        self._set_aside(flows := self._held_back_by(leaf))
        rest = self.total(best.part)
        self._set_aside(flows, False)
        return best if rest is None or 1 - rest.share > (1 - np.exp(best.level)) / 2 else leaf

    def search(self) -> tuple[list[Cause], list[Cause]]:
        """Return the causes and the suspects. Each sets its flows aside, which clears its partners."""
        found: list[tuple[Cause, Ints]] = []
        before = self._usable.copy(), self._peers
        for _ in range(_PASSES):  # without the lowest leaves among their peers, more may stand out
            fits = list(filter(None, map(self.fit, self._all.keys() - {c.best.part for c, _ in found})))
            if not fits:
                break
            while fits:
                fits.sort(key=lambda fit: (-fit.score, fit.part))
                best = self._narrowest(fits)
                rest = [fit for fit in fits if fit is not best]
                close = (
                    fit
                    for fit in rest
                    if abs(fit.score - best.score) < tuning.CANDIDATE_MARGIN
                    or np.array_equal(self._scorer.flows(fit.part), self._scorer.flows(best.part))
                )
                alternatives = [
                    fit
                    for fit in close
                    if np.isin(best.explains, self._scorer.flows(fit.part)).mean() >= tuning.MOST
                ]
                self._set_aside(flows := self._held_back_by(best))
                found.append((Cause(best, tuple(alternatives)), flows))
                again = (fit if self._usable[fit.explains].all() else self.fit(fit.part) for fit in rest)
                fits = list(filter(None, again))
        causes = []
        for cause, flows in found:  # the first were held against peers that included the later ones
            self._set_aside(flows, False)
            causes.append(replace(cause, best=self.fit(cause.best.part) or cause.best))
            self._set_aside(flows)
        self._usable, self._peers = before[0].copy(), before[1]
        causes = self._without_circles(causes)
        self._usable, self._peers = before
        proven = [cause for cause in causes if cause.best.score >= tuning.PROOF]
        return proven, [cause for cause in causes if cause not in proven]

    def _rests_on_peers(self, hypothesis: Hypothesis) -> bool:
        """Tell whether a leaf is short only beside others, and carried all that hashing should leave it."""
        flows = hypothesis.explains
        as_modelled = self._read[flows].sum() >= self._random[flows].sum()
        return bool(as_modelled and self._at_random and self._parts.is_leaf_uplinks(hypothesis.part))

    def _without_circles(self, causes: list[Cause]) -> list[Cause]:
        """Take back the proof of leaves that stand out only while each is left out of the others' peers.

        Any leaf looks short beside only the luckiest, so it must be proven with just proven ones set aside.
        """
        waiting = {cause: cause.best for cause in causes if cause.best.score >= tuning.PROOF}
        n_waiting = 0
        while len(waiting) != n_waiting:
            n_waiting = len(waiting)
            for cause in list(waiting):
                part, best = cause.best.part, cause.best
                if self._rests_on_peers(best):
                    best = self.fit(part) or replace(best, score=_SUSPICION)
                waiting[cause] = best
                if best.score >= tuning.PROOF:
                    self._set_aside(self._held_back_by(waiting.pop(cause)))
        return [replace(cause, best=waiting.get(cause, cause.best)) for cause in causes]
