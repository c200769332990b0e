"""Score the ways in which one part could be faulty, and return the best.

A faulty part is a *limit* on the rate of the flows that cross it. It competes with noise and collisions to
explain a slow flow, and the *hazard* of each is how likely it is to have stopped the flow at just that rate.

The score is a log-likelihood ratio. With hazard h from all other risks, a limit with survival S and
density g at a flow's level multiplies that flow's likelihood by S + g/h. So a flow above the limit
counts against it, one at the limit counts for it unless something else explains it, and a slower one
says nothing. A limit that touches a share q of the flows gives 1 − q + q(S + g/h).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.noise import Noise
from topodiag.analysis.diagnosis.observations import DEAD, Observations
from topodiag.analysis.diagnosis.parts import CLUSTER, ENDPOINT, GPU, LEAF, RAIL, UPLINKS, parts_of
from topodiag.arrays import (
    Bools,
    Floats,
    Ints,
    Ranked,
    changes,
    combine,
    dense,
    distinct,
    highest,
    in_order,
    quantile_of,
    running,
    stable_order,
)
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import range_members

OUT, IN = BOTH_WAYS = (0, 1)
"""The directions of a part's traffic: what it sends, and what it receives."""


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A part has only some of its capacity, in some directions, for some of its flows."""

    part: int
    """Its number in `Parts`."""
    ways: tuple[int, ...]
    """`OUT`, `IN`, or both."""
    level: float
    score: float
    """The log-likelihood ratio against the fabric without it, less the price of its choices."""
    explains: Ints
    """The flows that it accounts for better than anything else."""
    at_level: Ints
    """Those of them that read its level, and were not slowed further."""
    duty: float = 1.0
    """The share of its flows that it touches while it lasts."""
    pooled: bool = False
    """Its flows share what is left. Otherwise each is held to that level, even alone."""
    erratic: bool = False
    """Its level varies far more than healthy flows do."""
    in_intervals: bool = False
    """It held for only part of the time."""
    recovered: bool = False
    """It was later seen to be gone."""
    from_totals: bool = False
    """No one flow shows it, but its trunks carried too little in all."""
    covers: Ints = field(default_factory=lambda: np.zeros(0, int))
    """The flows that it would account for, were there no other cause."""
    flows: Ints = field(default_factory=lambda: np.zeros(0, int))
    hazard: Floats = field(default_factory=lambda: np.zeros(0))
    """What it adds to the hazard of each of `flows`."""

    @property
    def persistent(self) -> bool:
        """Tell whether it touched every flow, all along."""
        return self.duty == 1 and not self.in_intervals

    @property
    def steady(self) -> bool:
        """Tell whether it also kept to one level."""
        return self.persistent and not self.erratic


@dataclass(frozen=True, eq=False)
class Cause:
    """The best hypothesis for some slow flows, and those about other parts that score nearly as well."""

    best: Hypothesis
    alternatives: tuple[Hypothesis, ...] = ()


@dataclass(frozen=True)
class Assumptions:
    """What the run and its routing allow a hypothesis to claim."""

    pooled: bool
    """Trunks may share their capacity among all their flows, as under adaptive routing."""
    single_paths: bool
    """A flow may keep to one cable of a trunk."""
    fixed_routes: bool
    """A destination may be reached over the same cables every time."""
    timed: bool
    """The rounds ran in the order given, and each was short enough to be an outlier."""
    steered: bool = False
    """Each flow is one connection on a traced route. A slow cable scatters those more than a healthy one."""


class Scorer:
    """The observations by link and by flow, with the hazard that accepted causes add to each flow."""

    def __init__(self, fabric: Fabric, seen: Observations, assumptions: Assumptions) -> None:
        self.fabric, self.seen, self.assumptions = fabric, seen, assumptions
        self.used: Bools = np.bincount(np.r_[seen.src, seen.dst], minlength=fabric.n_endpoints) > 0
        """The endpoints that took part."""
        self.parts = parts = parts_of(fabric, self.used, bool(seen.by_node.any()))
        self.any_spread = bool(seen.uses.scatter.any())
        """Hashing scatters the levels of some flows."""
        self.noise = Noise(seen, outliers=assumptions.timed)
        self.accepted = np.zeros(len(seen))
        """The hazard of the accepted causes, by flow."""
        self.settled = np.zeros(len(seen), np.int16)
        """How many of them explain it for certain."""
        self.faulty = np.zeros(len(seen), np.int16)
        """How many of their parts it crossed."""
        self._by_link = stable_order(seen.uses.link)
        self._count = np.bincount(seen.uses.link, minlength=parts.ways[0].shape[1])
        self._start = np.cumsum(self._count) - self._count
        self._place = np.zeros(len(seen), np.int64)

    @property
    def open(self) -> Bools:
        """Tell which slow flows could still be evidence of a fault."""
        return np.asarray(self.noise.slow & (self.settled == 0) & np.isfinite(self.noise.steady))

    def uses(self, links: Ints) -> Ints:
        """Return the uses of some links."""
        return self._by_link[range_members(self._start[links], self._count[links])]

    @cached_property
    def _by_flow(self) -> tuple[Ints, Ints, Ints]:
        count = np.bincount(self.seen.uses.flow, minlength=len(self.seen))
        return stable_order(self.seen.uses.flow), np.cumsum(count) - count, count

    def uses_of(self, flows: Ints) -> Ints:
        """Return the uses of some flows."""
        order, start, count = self._by_flow
        return order[range_members(start[flows], count[flows])]

    @cached_property
    def best_levels(self) -> Floats:
        """Return the highest level that each link showed: one cable of it, and all pooled."""
        uses = self.seen.uses
        return np.array(
            [highest(uses.link, levels, len(self._count)) for levels in (uses.single, uses.pooled)]
        )

    def flows(self, part: int, ways: tuple[int, ...] = BOTH_WAYS) -> Ints:
        """Return the flows that crossed a part."""
        return in_order(self.seen.uses.flow[self.uses(self.parts.links(part, ways))])

    def places(self, flows: Ints, among: Ints) -> Ints:
        """Return the place of each of some flows `among` others, which include them."""
        self._place[among] = np.arange(len(among))
        return self._place[flows]

    def flows_alone(self, hypothesis: Hypothesis) -> Ints:
        """Return the flows that had a part to themselves, in the steps in which it was slow."""
        seen, flows = self.seen, self.flows(hypothesis.part, hypothesis.ways)
        _, round_, count = np.unique(seen.round[flows], return_inverse=True, return_counts=True)
        slow_steps = np.isin(seen.step[flows], seen.step[hypothesis.explains])
        return np.asarray(flows[(count[round_] == 1) & slow_steps])

    def held_back_by(self, hypothesis: Hypothesis) -> Ints:
        """Return the flows that a fault may slow.

        Hashed flows crowd onto the spines that a trunk has left, and so slow the flows beside them elsewhere.
        """
        seen, flows = self.seen, self.flows(hypothesis.part, hypothesis.ways)
        if not (hypothesis.persistent and self.parts.kind(hypothesis.part).trunks and seen.at_random.any()):
            return flows
        own = self.uses_of(flows)
        own = own[seen.uses.hashed[own]]
        uses = np.r_[own, self.uses(in_order(seen.uses.link[own]))]
        slots = combine(seen.round[seen.uses.flow[uses]], seen.uses.link[uses])
        return in_order(np.r_[flows, seen.uses.flow[uses[np.isin(slots, slots[: len(own)])]]])


_DUTIES = np.array(tuning.DUTIES, np.float32)
_DUTY_COST = np.where(_DUTIES < 1, np.log(len(_DUTIES)), 0)
_DEEP = np.log(tuning.HEALTHY_SPREAD)
_LEVELS_TRIED = 3
_SHARING_A_CABLE = {2: 1 / 2, 3: 1 / 4}
"""Flows that collide on a slow cable divide its level. These are the odds of so many, against one."""
_SHARED_UNDER = np.log(tuning.MOST)
"""Flows that add up to more than this level may have shared a healthy cable untidily."""


class _Limit(NamedTuple):
    ways: tuple[int, ...]
    pooled: bool
    level: float
    scatter: float
    levels: Floats
    """What each of the part's flows shows of it; minus infinity for those that go the other way."""
    hashing: Floats
    """The standard deviation that hashing adds to each of those."""


class _Pattern(NamedTuple):
    score: float
    limit: int
    duty: float
    on: Bools | None = None
    """By flow, for a fault that comes and goes."""
    group: Ints | None = None
    """By flow, a number for those that take the same cables, and so are all touched or all spared."""


def fit_part(scorer: Scorer, part: int, among: Ints | None = None) -> Hypothesis | None:
    """Return the best hypothesis about a part, from all its flows or from those `among`."""
    uses = [scorer.uses(scorer.parts.links(part, (way,))) for way in BOTH_WAYS]
    if among is not None:
        uses = [way[np.isin(scorer.seen.uses.flow[way], among)] for way in uses]
    flows = scorer.seen.uses.flow[np.concatenate(uses)]
    if np.count_nonzero(scorer.noise.slow[flows] & (scorer.settled[flows] == 0)) < 2:
        return None
    return _Fit(scorer, part, in_order(flows), uses).best()


class _Fit:
    """The flows through one part. Matrices have a row for each limit that is tried, and a column a flow."""

    def __init__(self, scorer: Scorer, part: int, flows: Ints, uses: list[Ints]) -> None:
        self.scorer, self.part, self.flows, self.uses = scorer, part, flows, uses
        self.seen, self.kind, noise = scorer.seen, scorer.parts.kind(part), scorer.noise
        self.slow = np.flatnonzero(noise.slow[flows])
        rows = flows[self.slow]
        # Lost transfers are never the run's noise to a switch, a rail, or a part that has most of them.
        wide = self.kind.trunks or self.kind in (LEAF, RAIL, CLUSTER)
        lost = self.seen.dead[rows] & (wide or noise.holds_most_losses(rows))
        self.uncollided, own = noise.uncollided[rows], np.zeros(len(rows))
        own[self.uncollided] = noise.own_share(rows[self.uncollided], flows)  # the others are no outliers
        own[lost] = 1
        whole_rounds = noise.in_slow_rounds(rows, flows) if self.kind in (UPLINKS, LEAF) else True
        self.hazard = noise.steady[rows] + noise.outliers(rows, own, whole_rounds) + scorer.accepted[rows]
        self.hazard += tuning.UNSTEADY * (scorer.faulty[rows] > 0)
        self.open = (scorer.settled[rows] == 0) & np.isfinite(self.hazard)
        self.scatter = float(noise.scatter[rows[0]])
        # The flows of one round share whatever disturbed it, so n slow ones weigh as √n.
        rounds = self.seen.round[flows] - self.seen.round[flows[0]]
        together = np.bincount(rounds[self.slow[self.open & self.uncollided]], minlength=rounds[-1] + 1)
        self.weight = (np.maximum(together, 1) ** -0.5).astype(np.float32)[rounds]

    def best(self) -> Hypothesis | None:
        """Return the hypothesis with the highest score."""
        limits = list(self._limits())
        if not limits:
            return None
        # How far over each limit each flow read, and from that its likelihood ratio, S + g/h.
        levels = np.array([tried.levels for tried in limits])
        excess = levels - np.array([[tried.level] for tried in limits], np.float32)
        scatter: Floats = np.array([[tried.scatter] for tried in limits])
        hashing = np.array([tried.hashing for tried in limits])
        survival, density = self.scorer.noise.limit(
            excess, np.hypot(scatter, hashing) if hashing.any() else scatter
        )
        ratio, steady = survival, np.array([[tried.scatter == self.scatter] for tried in limits])
        # Only the slow flows can be at a limit.
        excess, survival, density = (matrix.take(self.slow, axis=1) for matrix in (excess, survival, density))
        density += self._when_shared(limits, excess)
        # A flow at the limit that may have collided is as likely either way.
        at_the_limit = excess < self.scorer.noise.reach + tuning.SURE * self.scatter
        either_way = at_the_limit & ~self.uncollided & steady
        of_slow = np.maximum(survival + density / self.hazard, either_way)
        # Collisions can make any few flows slow, so they count only towards one level that all flows keep.
        clipped = ratio.copy()
        _set_columns(ratio, self.slow, of_slow)
        _set_columns(clipped, self.slow, np.minimum(of_slow, np.where(self.uncollided, np.inf, 1)))
        thinned, cost = self._thinned(clipped, excess), np.array([self._cost(tried) for tried in limits])
        fullest = levels > self.seen.level[self.flows] - tuning.LEVEL_WINDOW / 2
        # The first pattern is the plain case: the part is always slow. Its score is the sum of the logs.
        patterns = [
            _best_of(np.log(np.where(steady & fullest, ratio, clipped)) @ self.weight - cost, 1.0),
            *self._in_time(clipped, thinned, cost),
            *self._by_round(clipped, cost),
            *self._by_destination(thinned, cost),
        ]
        chosen = max(patterns, key=lambda pattern: pattern.score)
        row = chosen.limit
        return self._hypothesis(limits[row], chosen, survival[row], density[row])

    def _when_shared(self, limits: list[_Limit], excess: Floats) -> Floats:
        """Return the density that each limit adds at the levels of flows which collide on a slow cable."""
        density = np.zeros(excess.shape, np.float32)
        if self.kind.has_trunks and (crowded := self._at_one_rate > 1).any():
            deep = np.array([[DEAD < tried.level < _SHARED_UNDER and not tried.pooled] for tried in limits])
            for flows, odds in _SHARING_A_CABLE.items():
                shared = excess[:, crowded] + np.log(np.float32(flows))
                density[:, crowded] += odds * deep * self.scorer.noise.limit(shared, self.scatter)[1]
        return density

    @cached_property
    def _at_one_rate(self) -> Ints:
        """Return for each slow flow how many of its round were as slow, too slow to share a healthy cable."""
        seen, count = self.seen, np.zeros(len(self.slow), int)
        rows = self.flows[self.slow]
        columns = np.flatnonzero(self.uncollided & seen.crowded[rows] & ~seen.spread[rows])
        flows = rows[columns]
        ranked = Ranked(seen.round[flows], seen.level[flows])
        low, high = (ranked.after(ranked.values + side * tuning.LEVEL_WINDOW / 2) for side in (-1, 1))
        count[columns[ranked.order]] = high - low
        return count

    def _thinned(self, ratio: Floats, excess: Floats) -> Floats:
        """Weaken the flows that could collide, as far as a fault of a few would pass for collisions there."""
        if self.uncollided.all():
            return ratio
        crowded = self.seen.crowded[self.flows]
        near = (np.abs(excess) < self.scorer.noise.reach) & crowded[self.slow]
        visible = ((near & self.uncollided).sum(axis=1) + 0.5) / (near.sum(axis=1) + 0.5)
        return np.where(crowded, 1 + visible.astype(np.float32)[:, None] * (ratio - 1), ratio)

    @cached_property
    def _once_a_pair(self) -> Floats:
        """Return weights under which a pair counts once: its repeats may take the same few links of many.

        They plainly do not if it was both slow and fine, each more than once.
        """
        seen, flows = self.seen, self.flows
        if self.kind in (ENDPOINT, GPU) and not self.scorer.assumptions.single_paths:
            return np.asarray(self.weight)
        pair, _ = dense(seen.pair[flows])
        uncollided, under = ~seen.collided[flows], seen.under[flows]
        slow, fine = np.bincount(pair, uncollided & under), np.bincount(pair, uncollided & ~under)
        repeats = np.where(np.minimum(slow, fine) > 1, 1, np.maximum(slow + fine, 1))[pair]
        own_link = (seen.n_trunks[flows] == 0) & (self.kind in (ENDPOINT, GPU))
        return np.asarray(self.weight / np.where(own_link, 1, repeats), np.float32)

    def _cost(self, tried: _Limit) -> float:
        choices = (
            (tried.ways != BOTH_WAYS) + (tried.scatter > self.scatter) + (tried.pooled and self.kind.trunks)
        )
        level = tuning.LEVEL_COST * (tried.level > DEAD)
        return float(self.scorer.parts.cost[self.part] + level + tuning.CHOICE_COST * choices)

    def _limits(self) -> Iterator[_Limit]:
        """Yield the directions and levels that the part's slow flows suggest."""
        uses = self.seen.uses
        may_pool = self.scorer.assumptions.pooled and self.kind.has_trunks
        unsettled = self.flows[self.slow[self.open]]
        may_pool &= self.kind == LEAF or bool(self.seen.loaded[unsettled].any())
        columns = [self.scorer.places(uses.flow[own], self.flows) for own in self.uses]
        directed = self.kind.directed and not self.seen.two_way[self.flows].all()
        for pooled in (False, True) if may_pool else (False,):
            levels = np.full((2, len(self.flows)), -np.inf, np.float32)
            hashing = np.zeros(levels.shape, np.float32)
            for way, (own, column) in enumerate(zip(self.uses, columns, strict=True)):
                by_use = (uses.pooled if pooled else uses.single)[own]
                np.maximum.at(levels[way], column, by_use)
                if not pooled and self.scorer.any_spread:
                    fullest = by_use == levels[way][column]
                    hashing[way][column[fullest]] = uses.scatter[own[fullest]]
            shown = self.open & (levels.take(self.slow, axis=1) > -np.inf)
            views = [(way,) for way in BOTH_WAYS if directed and shown[way].any()]
            for ways in views if len(views) == 1 else [BOTH_WAYS, *views]:
                view, rows = levels[list(ways)].max(axis=0), np.flatnonzero(shown[list(ways)].any(axis=0))
                own_hashing = np.where(levels[ways[0]] == view, hashing[ways[0]], hashing[ways[-1]])
                for level, scatter in self._levels(view[self.slow[rows]], own_hashing[self.slow[rows]], rows):
                    yield _Limit(ways, pooled, level, scatter, view, own_hashing)

    def _levels(self, levels: Floats, hashing: Floats, rows: Ints) -> Iterator[tuple[float, float]]:
        """Yield the levels at which the least likely flows gather, then one wide enough for them all."""
        order = np.argsort(levels)
        levels, rows = levels[order], rows[order]
        uncollided, weights = self.uncollided[rows], np.log1p(1 / (self.scatter * self.hazard[rows]))
        usual_scatter = float(np.hypot(self.scatter, quantile_of(hashing, 0.5) if hashing.any() else 0))
        reach = 2.5 * usual_scatter
        start, end = np.searchsorted(levels, levels - reach), np.searchsorted(levels, levels + reach, "right")
        if (
            len(levels) and not uncollided.all()
        ):  # under a persistent fault, the flows that collide are slower still
            yield float(levels[start[-1] :].mean()), self.scatter
            weights[~uncollided] *= self.seen.blind[self.flows[self.slow[rows[~uncollided]]]]
        for tried in range(min(_LEVELS_TRIED, len(levels))):
            sums = running(weights)
            top = int(np.argmax(sums[end] - sums[start]))
            if np.count_nonzero(weights[start[top] : end[top]]) <= (tried > 0):
                break
            yield float(levels[start[top] : end[top]].mean()), self.scatter
            # Hashing makes the window so wide that twice its width would take in the next level too.
            first, last = (top, top) if hashing.any() else (start[top], end[top] - 1)
            weights[start[first] : end[last]] = 0
        if self.kind.has_trunks:  # flows that share a slow cable add up to its level
            count = self._at_one_rate[rows]
            shared = np.isin(count, list(_SHARING_A_CABLE), kind="sort") & (levels > DEAD)
            if len(sums := levels[shared] + np.log(count[shared])) and sums.min() < _SHARED_UNDER:
                yield quantile_of(sums, 0.5), self.scatter
        alive = levels[(levels > DEAD) & uncollided]
        if self.kind != CLUSTER and len(alive) > 2 and (scatter := float(alive.std())) > 2 * usual_scatter:
            yield quantile_of(alive, 0.5), scatter

    def _in_time(self, ratio: Floats, thinned: Floats, cost: Floats) -> Iterator[_Pattern]:
        """Yield the best patterns in which the fault touches some of the flows, or lasts for intervals."""
        flows, seen = self.flows, self.seen
        period = np.cumsum(changes(seen.period[flows])) - 1
        # Periods with no slow flow are summed together.
        marked = np.zeros(period[-1] + 2, bool)
        marked[0] = marked[period[self.slow]] = marked[period[self.slow] + 1] = True
        starts = np.searchsorted(period, np.flatnonzero(marked[:-1]))
        some, surplus = self._once_a_pair, thinned - 1
        by_duty = (np.log1p(q * surplus) * some if q < 1 else np.log(ratio) * some for q in _DUTIES)
        gains = np.concatenate([np.add.reduceat(logs, starts, 1) for logs in by_duty])
        # A part with a few more outliers than the rest is healthy, and a flaky one must beat that.
        n_outliers = float(some[self.slow[self.open & self.uncollided]].sum())
        usual = max(float(some @ self.scorer.noise.rate[flows]), 1e-9)
        times = np.clip(n_outliers / usual, 1, tuning.PRONENESS)
        prone = max(0.0, n_outliers * np.log(times) - (times - 1) * usual - tuning.LEVEL_COST)
        # Trunks are many cables and an endpoint is one, but little slows a few of a node's or a leaf's flows.
        rare = (
            0
            if self.kind.trunks or self.kind in (ENDPOINT, GPU) or seen.by_node[flows[0]]
            else -np.log(_DUTIES)
        )
        rare = np.where(_DUTIES < 1, np.inf, 0) if self.kind == CLUSTER else rare  # that is what outliers are
        costs = (cost + (_DUTY_COST + rare + prone * (_DUTIES < 1))[:, None]).ravel()
        scores = gains.sum(axis=1) - costs
        duty, row = divmod(int(np.argmax(scores)), len(cost))
        yield _Pattern(float(scores.max()), row, float(_DUTIES[duty]))
        switch = float(np.log(period[-1] + 1) + tuning.CHOICE_COST)
        hopeful = np.flatnonzero(
            np.maximum(gains, 0).sum(axis=1) - switch - costs > max(scores.max(), -tuning.CANDIDATE_MARGIN)
        )
        if self.scorer.assumptions.timed and len(hopeful):
            scores = best_intervals(gains[hopeful], switch) - costs[hopeful]
            best = hopeful[np.argmax(scores)]
            on = np.repeat(when_on(gains[best], switch), np.diff(starts, append=len(flows)))
            if on.any():
                yield _Pattern(float(scores.max()), best % len(cost), float(_DUTIES[best // len(cost)]), on)

    def _by_round(self, ratio: Floats, cost: Floats) -> Iterator[_Pattern]:
        """Yield the best pattern in which the fault is on in a random share of the rounds, for all flows."""
        starts = np.flatnonzero(changes(self.seen.round[self.flows]))
        if self.kind == CLUSTER or 2 * len(starts) > len(self.flows):
            return
        sums = np.add.reduceat(np.log(ratio) * self._once_a_pair, starts, 1)
        for duty in tuning.DUTIES[1:3]:
            best = _best_of(_some_touched(sums, duty) - cost, 1.0)
            if (on := sums[best.limit] > np.log(1 / duty - 1)).sum() >= tuning.FEWEST_ROUNDS:
                on = np.repeat(on, np.diff(starts, append=len(self.flows)))
                yield best._replace(score=best.score - float(_DUTY_COST[-1]), on=on)

    def _by_destination(self, ratio: Floats, cost: Floats) -> Iterator[_Pattern]:
        """Yield the best pattern in which one cable of many slows all the flows to some destinations."""
        if not (self.kind.trunks and self.scorer.assumptions.fixed_routes):
            return
        seen, logs = self.seen, np.log(ratio)
        src, dst, two_way = seen.src[self.flows], seen.dst[self.flows], seen.two_way[self.flows]
        ends = [dst]
        if self.kind == UPLINKS and two_way.any():  # either end of an exchange may be the destination
            sends = np.isin(src, self.scorer.parts.endpoints(self.part))
            ends = [np.where(two_way & turned, src, dst) for turned in (sends, ~sends)]
        for end in ends:
            order = stable_order(end)
            starts = np.flatnonzero(changes(end[order]))
            # With several senders it is the destination that repeats its rate, and no longer one pair.
            weight = np.where(distinct(end, src + dst, 0)[end] > 1, self.weight, self._once_a_pair)
            sums = np.add.reduceat((logs * weight).take(order, axis=1), starts, 1)
            for duty in tuning.DUTIES[1:]:
                yield _best_of(_some_touched(sums, duty) - cost - _DUTY_COST[-1], duty)._replace(group=end)

    def _hypothesis(self, tried: _Limit, pattern: _Pattern, survival: Floats, density: Floats) -> Hypothesis:
        rows, duty = self.flows[self.slow], np.full(len(self.slow), pattern.duty)
        group = pattern.group
        if group is None and self.kind.trunks and self.scorer.assumptions.single_paths:
            group = self.seen.pair[self.flows]
        if group is not None:  # the odds against a group are paid once for its flows
            same, _ = dense(group[self.slow])
            duty **= 1 / np.bincount(same)[same]
        hazard = duty * density / (1 - duty + duty * survival)
        excess = tried.levels[self.slow] - tried.level
        if self.kind.has_trunks and tried.level < _DEEP:
            # Flows that collide on a slow cable end at any lower rate.
            below = self.seen.crowded[rows] & (excess < 0) & (excess > DEAD / 4)
            hazard = np.maximum(hazard, below * duty * self.scorer.noise.peak[rows])
        on = np.ones(len(self.flows), bool) if pattern.on is None else pattern.on
        hazard *= on[self.slow]
        others = np.where(self.uncollided, self.hazard, np.where(self.open, 0, np.inf))
        near = np.abs(excess) < tuning.SLOW_SCATTERS * np.maximum(
            tried.hashing[self.slow], max(tried.scatter, tuning.TAIL_SCATTER)
        )
        explained = (hazard > others) & (self.uncollided | near & (pattern.duty == 1))
        crossed = tried.levels > -np.inf
        return Hypothesis(
            self.part,
            tried.ways,
            tried.level,
            pattern.score,
            explains=rows[explained],
            at_level=rows[explained & near if (explained & near).any() else explained],
            duty=pattern.duty,
            pooled=tried.pooled,
            erratic=tried.scatter > max(self.scatter, tuning.TAIL_SCATTER * self.scorer.assumptions.steered),
            in_intervals=not on.all(),
            recovered=bool((~on & crossed)[np.argmax(on) :].any()),
            covers=rows[self.uncollided & (hazard > self.hazard - self.scorer.accepted[rows])],
            flows=rows[hazard > 0],
            hazard=hazard[hazard > 0],
        )


def _set_columns(matrix: Floats, columns: Ints, values: Floats) -> None:
    """Do `matrix[:, columns] = values`, which NumPy is slow at when the rows are long."""
    for row, own in zip(matrix, values, strict=True):
        row[columns] = own


def _some_touched(sums: Floats, duty: float) -> Floats:
    """Return each row's score if the fault touches a share of the groups, given their scores if touched."""
    spared, touched = np.log1p(-duty), np.log(duty) + sums
    # This is `np.logaddexp`, which has no vector code and takes several times as long.
    either = np.maximum(spared, touched) + np.log1p(np.exp(-np.abs(touched - spared)))
    return np.asarray(either.sum(axis=1))


def _best_of(scores: Floats, duty: float) -> _Pattern:
    return _Pattern(float(scores.max()), int(np.argmax(scores)), duty)


def best_intervals(gains: Floats, switch: float) -> Floats:
    """Return the best score of each row of gains."""
    on, off = np.zeros((2, len(gains)))
    for gain in gains.T:
        on, off = np.maximum(on, off - switch) + gain, np.maximum(off, on - switch)
    return np.asarray(np.maximum(on, off))


def when_on(gains: Floats, switch: float) -> Bools:
    """Tell in which stretches the best path has the fault on."""
    leads, lead = [], 0.0
    for gain in gains.tolist():
        lead = min(max(lead, -switch), switch) + gain
        leads.append(lead)
    states, on = [], lead > 0
    for lead in reversed(leads):
        on = lead > (-switch if on else switch)
        states.append(on)
    return np.array(states[::-1])
