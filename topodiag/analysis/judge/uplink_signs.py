"""The signs of bad uplinks: too little got through, less than elsewhere, or slow flows keep coming."""

from functools import cached_property

import numpy as np
from scipy.special import betainc, pdtrc

from topodiag.analysis.judge.crossings import BOTH, Crossings, elsewhere
from topodiag.analysis.judge.grouping import row_of_highest, total
from topodiag.analysis.judge.suspicion import other_end
from topodiag.analysis.judge.uplink_peers import compare_with_peers
from topodiag.arrays import Bools, Floats

_FALSE_ALARM = 2e-4
"""Over all leaves. Unlike an endpoint, a healthy leaf has slow flows in every run, so this is strict."""
_LOOKS = 4
"""Uplinks that are loaded again are judged after every batch, and chance has a try each time."""
_DOUBT = 0.05
_HASHED_DOUBT = 0.3
"""Evidence that chance gives this often, over all leaves, is worth more rounds. Hashing hides more."""
_FLOW_SCATTER = 0.5
"""The standard deviation of a hashed flow's rate, as a share of its mean."""
_DEEP = 0.4
_FEW_FLOWS = 8


class Signs:
    """What the flows show of each group, in each view."""

    def __init__(self, crossings: Crossings) -> None:
        evidence = crossings.evidence
        self.crossings = crossings
        self.value: Floats = (evidence.samples.rate / evidence.likely)[crossings.flow]
        self.n_flows = crossings.sums(np.ones(len(crossings.flow)))
        self.n_telling = crossings.sums(evidence.telling[crossings.flow])[:, BOTH]
        self.mean: Floats = crossings.sums(self.value) / self.n_flows
        self.standing = compare_with_peers(crossings)
        self._present = (self.n_flows[:, BOTH] > 0) & crossings.tier.blameable
        self._hits = _unexplained_flows(crossings)
        inside = evidence.inside & evidence.cleared
        self._dips = (evidence.telling[inside].sum() + 0.5) / (inside.sum() + 50)
        # Flows inside the leaves say how often any flow dips, but nothing of how unevenly cables are shared.
        priors = ((50 * self._dips + 1, 150), (0.5, 10))
        self._recurring = np.array(
            [_log_chance_of_recurring(crossings, *a) for a in zip(self._hits, priors, strict=True)]
        )
        looks = _LOOKS if (crossings.crowded & evidence.samples.retest[crossings.flow]).any() else 1
        self._limit = np.log(_FALSE_ALARM / looks / max(1, self._present.sum()))
        self._doubt_limit = self._limit + np.log(_DOUBT / _FALSE_ALARM)
        present = self._present[:, None]
        self.all_slow = present & _nearly_all_slow(crossings, self.standing.share)
        too_little = present & ~self.standing.unlucky[:, None] & _total_too_low(crossings)
        self.under_marks: Bools = self.all_slow | too_little
        self.pooled: Bools = self.under_marks | (present & (self.standing.log_chance < self._limit))
        self.recurs: Bools = present & (self._recurring.min(axis=0) < self._limit)

    @property
    def _log_chance(self) -> Floats:
        return np.asarray(np.minimum(self.standing.log_chance, self._recurring.min(axis=0)).min(axis=1))

    @property
    def in_doubt(self) -> bool:
        """Tell whether more rounds could turn some group's evidence into a finding."""
        doubt = _HASHED_DOUBT if self.crossings.crowded.mean() > 0.5 else _DOUBT
        pooled = self.standing.log_chance.min(axis=1) < self._limit + np.log(doubt / _FALSE_ALARM)
        either = self._log_chance < self._doubt_limit
        return bool((pooled | either)[self._present].any())

    @property
    def trailing(self) -> Bools:
        """Tell which groups do worse than their peers, as chance seldom has any group do."""
        return np.asarray(self._present & (self.standing.log_chance[:, BOTH] < self._doubt_limit))

    @property
    def sound_elsewhere(self) -> bool:
        """Tell whether some groups are plainly slow, and the flows that avoid them plainly are not."""
        crossings = self.crossings
        avoids = ~self._wholly_slow & ~other_end(self._wholly_slow) & _undisturbed(crossings)
        slow = avoids & crossings.evidence.slow[crossings.flow]
        enough = self.all_slow.any() and avoids.sum() / 2 >= _FEW_FLOWS
        return bool(enough and slow.sum() < 0.1 * avoids.sum())

    @cached_property
    def _wholly_slow(self) -> Bools:
        """Tell which ends lie in a group that is plainly slow in their direction."""
        return np.asarray((self.all_slow[:, :BOTH] | self.all_slow[:, BOTH:]).ravel()[self.crossings.key])

    @property
    def slow_everywhere(self) -> bool:
        """Tell whether nearly all groups are under their marks, and none far under the others."""
        if self.under_marks.any(axis=1).sum() <= max(2, 0.75 * self._present.sum()):
            return False
        others = elsewhere(self.crossings.sums(self.value)) / elsewhere(self.n_flows)
        # One direction has half the flows, so it scatters more, and one round more still.
        several = self.crossings.rounds(self.crossings.crowded)[:, BOTH:] != 1
        return not (self.mean < others * np.where(several, [0.4, 0.4, 0.65], 0.2))[self._present].any()

    def scattered(self) -> Bools | None:
        """Return the ends of unexplained slow flows, if they are too widespread for any few groups."""
        crossings, evidence = self.crossings, self.crossings.evidence
        hits = self._hits[0] & evidence.cleared[crossings.flow]
        by_group = crossings.sums(hits)[:, BOTH]
        n_groups = int(self._present.sum())
        if n_groups < 3 or (by_group > 0).sum() < 0.5 * n_groups:
            return None
        # A spine serves all groups alike. One that is plainly the slowest is set aside first.
        if (self.all_slow & (self.standing.log_chance < self._limit)).any():
            return None
        worst = np.zeros(len(by_group), bool)
        worst[np.argsort(-by_group / np.maximum(self.n_flows[:, BOTH], 1))[: max(1, n_groups // 4)]] = True
        # Flows that could have collided show only their worst dips, so lone ones also count apart.
        for among in (np.ones(len(hits), bool), ~crossings.crowded):
            rest = among & ~worst[crossings.group] & ~worst[crossings.partner]
            count, expected = (hits & rest).sum() / 2, 3 * self._dips * rest.sum() / 2
            rounds = len(np.unique(evidence.samples.round[crossings.flow[hits & rest]]))
            if rounds > 2 and pdtrc(count - 1, expected) < _FALSE_ALARM:
                return hits
        return None

    @property
    def visible_loss(self) -> float | None:
        """Return the loss that would have set a typical group apart from the others, if there are others."""
        compared = self._present & np.isfinite(self.standing.share[:, BOTH])
        return float(np.median(self.standing.visible_loss[compared, BOTH])) if compared.any() else None

    def hits(self, group: int) -> Bools:
        """Return the ends of the kind of slow flow that is most unusual of a group."""
        return self._hits[int(self._recurring[:, group].min(axis=1).argmin())]

    def order_of_blame(self) -> Floats:
        """Number the groups from the most clearly faulty. A faulty group's partners are slow only with it."""
        # Slow flows between two groups stand out more in the smaller, but only the faulty one trails overall.
        trails = self.standing.log_chance.min(axis=1) < self._limit / 2
        # A sound group may have met only faulty ones.
        telling = self.crossings.evidence.telling[self.crossings.flow]
        own = self.crossings.sums(telling & self._wholly_slow & ~other_end(self._wholly_slow))[:, BOTH] > 1
        keys = (self.mean[:, BOTH], self._log_chance, ~trails, -self.all_slow.sum(axis=1), ~own)
        return np.argsort(np.lexsort(keys)).astype(float)


def _undisturbed(crossings: Crossings) -> Bools:
    """Tell which ends' flows nothing else could have slowed. Adaptive routing needs the heaviest load."""
    evidence = crossings.evidence
    even = ~crossings.crowded & np.isfinite(evidence.line[crossings.flow])
    return even & crossings.loaded if evidence.fabric.topology.routing == "adaptive" else even


def _nearly_all_slow(crossings: Crossings, share: Floats) -> Bools:
    """Find where the undisturbed flows are almost all slow."""
    evidence, flow = crossings.evidence, crossings.flow
    even = _undisturbed(crossings)
    slow = even & (crossings.ratio < evidence.reference.warn[flow])
    fast = evidence.samples.rate[flow] >= (evidence.reference.warn * evidence.reference.healthy)[flow]
    # Two could be passing dips, unless the group also trails its peers and no flow of it was ever fast.
    fewest = np.where((share < 0.9) & (crossings.sums(fast) == 0), 2, 3)
    # A lost transfer never counts as crowded, so it is set against all flows, and not the few lone ones.
    alive = ~evidence.dead[flow]
    found = crossings.sums(slow & alive) >= np.maximum(fewest, 0.8 * crossings.sums(even & alive))
    found |= crossings.sums(slow) >= np.maximum(fewest, 0.8 * crossings.sums(even | crossings.crowded))
    if found.any():  # one endpoint could be the cause itself, unless it has done better
        cleared = crossings.sums(slow & evidence.cleared[flow]) > 1
        found &= cleared | (crossings.different(crossings.endpoint, slow) > 1)
        found &= crossings.rounds(slow) >= np.where(crossings.sums(slow) > 3, 1, 2)
    return np.asarray(found)


def _total_too_low(crossings: Crossings) -> Bools:
    """Find where hashed flows together got less than the unluckiest healthy fabric gives."""
    evidence, flow = crossings.evidence, crossings.flow
    hashed = crossings.crowded & np.isfinite(
        crossings.tier.gbytes_per_s[crossings.group] + evidence.line[flow]
    )
    if not (hashed & evidence.slow[flow]).any():
        return np.zeros((crossings.tier.n_groups, 3), bool)
    floor = crossings.sums(np.where(hashed, (evidence.reference.warn * evidence.unluckiest)[flow], 0))
    measured = crossings.sums(evidence.samples.rate[flow] * hashed)
    # One unlucky draw slows all the flows on a cable, so a round has no more draws than cables.
    rounds = crossings.rounds(hashed)
    draws = np.minimum(crossings.independent_draws(hashed), rounds * crossings.tier.n_uplinks[:, None]) / 2
    overall = measured[:, BOTH].sum() < floor[:, BOTH].sum() * _unlucky(draws[:, BOTH].sum() / 2)
    return np.asarray((measured < floor) & (overall | ((rounds > 1) & (measured < floor * _unlucky(draws)))))


def _unlucky(draws: Floats) -> Floats:
    """Return the lowest share of its mean that a sum of hashed flows reaches by chance."""
    return np.exp(-4 * _FLOW_SCATTER / np.sqrt(np.maximum(draws, 0.1)))


def _unexplained_flows(crossings: Crossings) -> list[Bools]:
    """Return the ends of slow flows that no collision explains: at all, and if cables are shared evenly."""
    evidence = crossings.evidence
    deep = evidence.slow & (evidence.samples.rate < _DEEP * evidence.reference.healthy)
    if evidence.fabric.topology.routing != "ecmp":
        # An exchange that collides both ways looks unevenly shared, and fixed routes do that again and again.
        deep &= ~(evidence.samples.exchange & evidence.load.crowded)
    if deep.any():
        deep &= ~evidence.collided_evenly
    return [evidence.telling[crossings.flow], deep[crossings.flow]]


def _log_chance_of_recurring(crossings: Crossings, hits: Bools, prior: tuple[float, float]) -> Floats:
    """Return how likely a group is to collect this many hits at the rate of the flows that avoid it.

    `prior` is the hits and flows to add to theirs. A round counts twice at most, as one event can
    slow many flows.
    """
    if not hits.any():
        return np.zeros((crossings.tier.n_groups, 3))
    trunk, size = crossings.trunk, int(crossings.trunk.max()) + 1
    first = np.zeros(len(hits), bool)
    first[row_of_highest(trunk, trunk, size)] = True
    count, flows = total(trunk, hits.astype(float), size)[trunk], total(trunk, None, size)[trunk]
    others_hit = elsewhere(crossings.sums(hits)) + prior[0]
    rate = others_hit / (elsewhere(crossings.sums(np.ones(len(hits)))) + prior[1])
    expected = crossings.sums(first * np.minimum(2, flows * rate[crossings.group, 0]))
    seen = crossings.sums(first * np.minimum(2, count))
    # The negative binomial's tail: Poisson's, allowing for how little the others may say of the rate.
    tail = betainc(np.maximum(seen, 1), others_hit, expected / (expected + others_hit))
    return np.where(crossings.rounds(hits) >= 2, np.log(np.maximum(tail, 1e-300)), 0)
