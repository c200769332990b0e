"""Trunks that carry too little in all, though collisions could account for each flow.

That is how missing cables show where routes are hashed or fixed. A part's flows are added up by round and
direction, and the totals get one of three one-sided tests:

- a leaf under hashing: a z-test against like flows under other leaves;
- a leaf under fixed routes, whose luck lasts: a rank test of its best round among other leaves' rounds;
- anything higher: a z-test against random hashing, which sound routing is no worse than.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.hypothesis import BOTH_WAYS, Cause, Hypothesis
from topodiag.analysis.diagnosis.score import Scorer
from topodiag.arrays import Bools, Floats, Ints, combine, dense, distinct, highest, quantile_of, total
from topodiag.topology.fabric import Fabric

_FEWEST_FLOWS = 3
"""In one round and direction, for a total worth testing."""
_LEAST_SCATTER = 0.05
_PRIOR_ROUNDS = 2
"""Until the totals show their own scatter, that of random hashing counts as this many rounds."""
_SUSPICION = {False: 0.7, True: 2.0}
"""The score, minus the log of a p-value, that earns a part more load: at first, and once it has had some."""
_MANY_DESTINATIONS = 48
_PASSES = 3
_SHARES = np.arange(1, 100) / 100


@dataclass(frozen=True)
class Total:
    """What a part's flows carried, as a share of what healthy ones would."""

    share: float
    score: float
    reported: float
    """The share of that which would be proven short, 19 times in 20."""
    flows: Ints


@dataclass(frozen=True)
class _Cells:
    """A part's flows, and a row for each round and direction."""

    flows: Ints
    cell: Ints
    size: Ints
    way: Ints


class Totals:
    """The flows that could collide on trunks of known capacity, and that no other cause has slowed."""

    def __init__(self, fabric: Fabric, scorer: Scorer, slowed: Bools, used: Bools) -> None:
        """`used` marks the endpoints that took part."""
        self._scorer, self._parts, self._fabric, self._used = scorer, scorer.parts, fabric, used
        self._seen = seen = scorer.seen
        self._rehashed = fabric.topology.routing == "ecmp"
        self._usable = seen.counts & seen.crowded & ~seen.blind & ~seen.dead & ~slowed
        self._read, self._random = seen.rate / seen.fair, seen.if_hashed / seen.fair
        rows, self._like = np.flatnonzero(self._usable), np.zeros(len(seen), np.int64)
        self._like[rows], self._n_likes = dense(
            combine(seen.n_links[rows], np.rint(self._random[rows] * 25).astype(int))
        )
        self._peers = self._moments(rows)
        crossed = total(
            seen.uses.link, self._usable[seen.uses.flow] & seen.uses.hashed, self._parts.ways[0].shape[1]
        )
        loaded = np.flatnonzero(self._parts.by_link.T @ crossed >= _FEWEST_FLOWS).tolist()
        cells = {part: self._cells(part) for part in loaded if self._parts.kind(part).trunks}
        self._all = {part: own for part, own in cells.items() if own}
        rounds = defaultdict(list)
        for part, own in self._all.items():
            if not self._rehashed and self._parts.is_leaf_uplinks(part):
                for like, share in zip(*self._by_round(own), strict=True):
                    rounds[like].append(share)
        self._rounds = {like: np.sort(shares) for like, shares in rounds.items()}
        """By shape and size, the sorted totals of all leaves' rounds."""

    def _moments(self, rows: Ints) -> Floats:
        like, read = self._like[rows], self._read[rows]
        return np.array([total(like, values, self._n_likes) for values in (None, read, read**2)])

    def _cells(self, part: int) -> _Cells | None:
        seen, pieces = self._seen, []
        for ways in ((0,), (1,)) if self._parts.kind(part).directed else (BOTH_WAYS,):
            uses = self._scorer.uses(self._parts.links(part, ways))
            flows = np.unique(seen.uses.flow[uses[seen.uses.hashed[uses]]])
            flows = flows[self._usable[flows] & (~seen.two_way[flows] | (ways[-1] == 1))]
            pieces.append((flows, 2 * seen.round[flows] + ways[-1]))
        flows, cell = map(np.concatenate, zip(*pieces, strict=True))
        keys, cell, size = np.unique(cell, return_inverse=True, return_counts=True)
        return _Cells(flows, cell, size, keys % 2) if size.max(initial=0) >= _FEWEST_FLOWS else None

    def _by_round(self, own: _Cells) -> tuple[list[tuple[int, int]], Floats]:
        """Return each cell's class of peers, and the share of fair that it read."""
        seen, size, leaf = self._seen, len(own.size), self._fabric.leaf_of
        # Fixed routes are even between two whole leaves, and less so between parts of several.
        several = distinct(own.cell, combine(leaf[seen.src[own.flows]], leaf[seen.dst[own.flows]]), size) > 1
        hops = 2 * highest(own.cell, seen.n_links[own.flows], size).astype(int) + several
        likes = list(zip(hops.tolist(), np.rint(2 * np.log2(own.size)).astype(int).tolist(), strict=True))
        return likes, np.bincount(own.cell, self._read[own.flows]) / own.size

    def total(self, part: int) -> Total | None:
        """Return what a part carried, or None if it had no round with enough flows."""
        own = self._all.get(part)
        if own and not self._usable[own.flows].all():
            own = self._cells(part)
        if own is None:
            return None
        if not self._parts.is_leaf_uplinks(part):
            return self._against_hashing(part, own)
        return self._against_peers(part, own) if self._rehashed else self._by_rank(part, own)

    def _z_test(self, part: int, own: _Cells, share: float, variance: float) -> Total:
        error, cost = np.sqrt(variance + tuning.TOTAL_DIFFERENCE**2), self._parts.cost[part]
        reported = (1 + (ndtri_exp(-tuning.PROOF - cost) - tuning.SURE) * error) / max(share, 1)
        return Total(share, float(-log_ndtr((share - 1) / error) - cost), reported, own.flows)

    def _n_pairs(self, flows: Ints) -> float:
        """Count a pair once however often it ran, as some switches hash it the same way each time.

        An exchange counts half: its rate is tied to that of the pairs it meets in either direction.
        """
        pairs = np.unique(combine(self._seen.src[flows], self._seen.dst[flows]))
        return len(pairs) / (1 + float(self._seen.two_way[flows].mean()))

    def _against_peers(self, part: int, own: _Cells) -> Total:
        like, moments = self._like[own.flows], self._moments(own.flows)
        count, sums, squares = (self._peers - moments)[:, like]
        enough, count = 2 * count >= moments[0, like], np.maximum(count, 1)
        mean = np.where(enough, sums / count, self._fabric.topology.marks.peer_fail * self._random[own.flows])
        spread = np.where(enough, squares / count / mean**2 - 1, tuning.HASH_SCATTER**2)
        variance = max(float(spread.mean()), _LEAST_SCATTER**2) * (
            1 / self._n_pairs(own.flows) + np.mean(enough / count)
        )
        return self._z_test(part, own, float(self._read[own.flows].sum() / mean.sum()), variance)

    def _against_hashing(self, part: int, own: _Cells) -> Total:
        shares = np.bincount(own.cell, self._read[own.flows]) / np.bincount(own.cell, self._random[own.flows])
        share = float(np.average(shares, weights=own.size))
        squares = _PRIOR_ROUNDS * tuning.HASH_SCATTER**2 + own.size @ (shares - share) ** 2
        variance = squares / (_PRIOR_ROUNDS + len(shares) - 1) / self._n_pairs(own.flows)
        if not self._rehashed:
            # A missing cable bounds even the best round. Fixed routes are even over all hosts, not over some.
            share = float(shares[own.size >= tuning.NOMINAL * own.size.max()].max())
            variance = (
                variance if self._used.all() else max(variance, tuning.HASH_SCATTER**2 / own.size.max())
            )
            if self._used.all() and len(np.unique(self._seen.dst[own.flows])) >= _MANY_DESTINATIONS:
                # However they were dealt, some of so many routes would have had their fair share.
                share = min(share, quantile_of(self._read[own.flows], 0.99))
        found, threshold = (
            self._z_test(part, own, share, float(variance)),
            self._fabric.topology.marks.peer_fail,
        )
        # Real hashing is only roughly that of the model, so it takes a loss past the threshold.
        within = (threshold - tuning.SURE * np.sqrt(variance + tuning.TOTAL_DIFFERENCE**2)) / max(share, 1)
        return replace(
            found,
            score=found.score if share < threshold else -np.inf,
            reported=min(found.reported, float(within)),
        )

    def _by_rank(self, part: int, own: _Cells) -> Total:
        """Return the chance that as many draws of luck as the leaf had all stay under its best round."""
        likes, shares = self._by_round(own)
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
        """Return the hypothesis that a part lacks some of its cables, if it is worth suspicion."""
        found = self.total(part)
        if (
            found is None
            or found.share >= 1
            or found.score <= _SUSPICION[bool(self._seen.retest[found.flows].any())]
        ):
            return None
        flows = np.unique(found.flows)
        return Hypothesis(
            part,
            BOTH_WAYS,
            float(np.log(found.share)),
            found.score,
            flows,
            flows,
            pooled=True,
            from_totals=True,
        )

    def search(self) -> tuple[list[Cause], list[Cause]]:
        """Return the causes and the suspects. Each sets its flows aside, which clears its partners."""
        found: list[Cause] = []
        before = self._usable.copy(), self._peers
        for _ in range(_PASSES):  # without the lowest leaves among their peers, more may stand out
            fits = list(filter(None, map(self.fit, self._all.keys() - {cause.best.part for cause in found})))
            if not fits:
                break
            while fits:
                best, *rest = sorted(fits, key=lambda fit: (-fit.score, fit.part))
                self._usable[best.explains] = False
                self._peers = self._peers - self._moments(best.explains)
                shared = [np.count_nonzero(~self._usable[fit.explains]) for fit in rest]
                same = [
                    fit for fit, n in zip(rest, shared, strict=True) if n >= tuning.MOST * len(best.explains)
                ]
                found.append(Cause(best, tuple(fit for fit in same if fit.score > best.score - tuning.RIVAL)))
                again = (self.fit(fit.part) if n else fit for fit, n in zip(rest, shared, strict=True))
                fits = list(filter(None, again))
        # The first were held against peers that included the later ones.
        for place, cause in enumerate(found):
            self._usable[cause.best.explains] = True
            self._peers = self._peers + self._moments(cause.best.explains)
            found[place] = replace(cause, best=self.fit(cause.best.part) or cause.best)
            self._usable[found[place].best.explains] = False
            self._peers = self._peers - self._moments(found[place].best.explains)
        self._usable, self._peers = before
        proven = [cause for cause in found if cause.best.score >= tuning.PROOF]
        return proven, [cause for cause in found if cause not in proven]
