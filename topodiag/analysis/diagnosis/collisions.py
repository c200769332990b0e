"""Which flows may owe their rate to a collision, and what healthy switches that hash would leave each flow.

That is found by hashing the plan's own flows many times. A flow divides its bytes evenly among its queue
pairs, and ends with the slowest. Each queue pair takes one cable of each trunk on its way, and the queue
pairs on a cable share it evenly. So a trunk limits a flow by the fullest of the cables that it uses, and the
flow runs at the lowest limit of its trunks.

Limits are shares of the flow's line rate. Their distributions are kept over `_LEVELS`, the logarithms.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.sparse import csr_array
from scipy.special import bdtr, bdtrc, logsumexp

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.flows import Samples, Sharing
from topodiag.arrays import (
    Bools,
    Floats,
    Ints,
    Ranked,
    combine,
    dense,
    highest,
    lowest,
    mix,
    or_else,
    quantile_of,
    quantiles,
    row_of_highest,
    running,
    total,
)
from topodiag.topology.model import Routing

_FEWEST_SPREAD = 4
_UNHINDERED = 0.98
"""A flow with this share of the healthy rate lost nothing to a collision."""
_SAME_EACH_TIME = 0.25
"""Uneven fixed routes give one destination's flows about twice this correlation."""
_HALF_FULL, _FAR_OVER = 0.5, 1.3
"""The least and the most of a cable that flows seem to carry, where they share it unevenly."""


class Collisions:
    """The collisions that one step's routing allows."""

    def __init__(self, sharing: Sharing, routing: Routing, samples: Samples) -> None:
        self._sharing, spreading = sharing, Spreading(np.ones(len(samples), np.int64), False)
        anew = None
        if routing in ("ecmp", "unknown"):
            anew = hashes_anew(sharing, samples)
            spreading = estimate_spreading(sharing, samples, routing == "ecmp", anew)
        self.anew = bool(anew)
        """A pair is seen to take other cables when it is repeated."""
        self.queue_pairs = spreading.queue_pairs
        self.width = sharing.width(self.queue_pairs)
        self.spread: Bools = sharing.pinned_to_cables & (self.width > 1)
        """By use, the flow could take several cables of the trunk at once."""
        self.random = routing == "ecmp" or bool(
            self.spread.any() or (spreading.hashed and self._changes_by_chance(samples.dst))
        )
        """The switches are said or seen to hash."""
        self.hashed: Bools = sharing.contended & (sharing.shared | self.spread)
        """By use, the flow could collide on one of the trunk's cables, if only with itself."""
        uses = np.flatnonzero(self.hashed | self.spread)
        self.hashing = Hashing(sharing, uses, self.queue_pairs, samples.n_directions)
        self.usual_limit, self.scatter = np.zeros((2, len(self.spread)))
        """By use, the limit that the trunk puts on a spread flow, as in `hashing.TrunkLimit`."""
        self.usual_limit[uses] = self.hashing.usual_limit
        self.scatter[uses] = self.hashing.scatter * self.spread[uses]

    def _changes_by_chance(self, dst: Ints) -> bool:
        """Tell hashing from uneven fixed routes, under which a destination is slowed alike every time.

        This bounds the correlation of flows to one destination, each taken against the others on its trunk.
        """
        sharing = self._sharing
        uses = np.flatnonzero(sharing.contended & sharing.shared)
        last = row_of_highest(sharing.flow[uses], uses, len(dst))
        flow, slot = sharing.flow[uses[last[last >= 0]]], sharing.slot[uses[last[last >= 0]]]
        by_chance = (
            sharing.of_line[flow] - total(slot, sharing.of_line[flow], 0)[slot] / total(slot, None, 0)[slot]
        )
        count, sums, squares = (total(dst[flow], values, 0) for values in (None, by_chance, by_chance**2))
        couples = float(count @ (count - 1))
        if not couples or not squares.any():
            return False
        correlation = (sums**2 - squares).sum() / couples / np.mean(by_chance**2)
        return bool(correlation + tuning.SURE * np.sqrt(2 / couples) < _SAME_EACH_TIME)

    def explain(self, rate: Floats, healthy: Floats, routes_known: bool) -> tuple[Bools, Bools]:
        """Tell which flows' rates fit a collision: if cables are shared evenly, and if they are not."""
        sharing, slow = self._sharing, rate < tuning.NOMINAL * healthy
        uses = np.flatnonzero(self.hashed | sharing.blind & slow[sharing.flow])
        rivals = _Rivals(sharing, uses, self.spread, rate, healthy)
        uneven = rivals.fill_a_cable(tuning.UNEVEN_SHARING, _HALF_FULL, _FAR_OVER, held_up=True)
        if routes_known:  # they do share the cable, however they divide it
            even = rivals.fill_a_cable(tuning.UNEVEN_SHARING, tuning.FILLED, np.inf)
        else:
            even = rivals.fill_a_cable(tuning.EVEN_SHARING, tuning.FILLED, tuning.OVER_LINE_RATE)
        if self.spread.any():  # so many queue pairs can always fill a cable, but are seldom all on it
            chance = self.hashing.chance_of(np.nan_to_num(rate / healthy, nan=1) / tuning.NOMINAL)
            even &= (chance > tuning.STRAY) | sharing.any_use(sharing.blind)
        return even, even | uneven

    def evened_out(self, slow: Bools) -> Bools:
        """Tell which flows shared a trunk on which nearly all were slow, and at one rate.

        Collisions of whole flows slow some and spare others. Adaptive routing slows all alike.
        """
        sharing = self._sharing
        uses = np.flatnonzero(self.hashed & (sharing.n_sharing >= _FEWEST_SPREAD))
        slot, flow = sharing.slot[uses], sharing.flow[uses]
        rate = sharing.of_line[flow]
        middle = quantiles(slot, rate, 0.5, sharing.n_slots)[slot]
        alike = slow[flow] & (np.abs(np.log(rate / middle)) < -np.log(tuning.HEALTHY_SPREAD))
        n_spared, n_alike, n_flows = (
            total(slot, rows, sharing.n_slots)[slot]
            for rows in (rate > tuning.EVEN_SHARING * middle, alike, None)
        )
        return np.bincount(flow[(n_spared == 0) & (n_alike > tuning.MOST * n_flows)], minlength=len(slow)) > 0


class _Rivals:
    """Some uses, sorted by slot and by rate within it, with what their flows would put on one cable."""

    def __init__(self, sharing: Sharing, uses: Ints, spread: Bools, rate: Floats, healthy: Floats) -> None:
        self._ranked = ranked = Ranked(sharing.slot[uses], rate[sharing.flow[uses]] * sharing.leg[uses])
        uses, own, place = uses[ranked.order], ranked.values, np.arange(len(uses))
        self._flow, self._size, self._spread = sharing.flow[uses], len(rate), spread[uses]
        self._n_slower, self._sums = place - ranked.start, running(own)
        self._full = healthy[self._flow] * or_else(sharing.room[uses] * sharing.leg[uses], 1)
        self._hindered = (rate < _UNHINDERED * healthy)[self._flow]
        slowest_other = own[np.minimum(ranked.start + (self._n_slower == 0), len(own) - 1)]
        self._least_of_two = own + slowest_other
        self._n_cables, self._capacity = sharing.n_cables[uses], sharing.capacity[uses]

    def fill_a_cable(self, unevenness: float, least: float, most: float, held_up: bool = False) -> Bools:
        """Tell which flows could have filled a cable, with others at most `unevenness` times as fast.

        Together they carry from `least` to `most` of it. If `held_up`, a slower flow may have had as much on
        this cable, and lost it further on.
        """
        ranked, sums, found = self._ranked, self._sums, np.zeros(self._size, bool)
        end, before = ranked.after(unevenness * ranked.values), sums[:-1]
        slower = ranked.values * self._n_slower if held_up else before - sums[ranked.start]
        fills = slower + sums[end] - before >= least * self._full
        # A flow that keeps to one cable needs another flow there, and both must fit on it.
        too_fast = self._least_of_two * self._n_cables > most * self._capacity
        fits = np.where(self._spread, self._hindered, ~too_fast & (end - ranked.start > 1))
        found[self._flow[fills & fits]] = True
        return found


_STEP = 0.01
_LEVELS = np.arange(-600, 1) * _STEP
_QUEUE_PAIRS_HASHED = 60_000
"""For each kind of trunk, over all the trials."""
_FEWEST_TRIALS = 16
_USUAL_QUEUE_PAIRS = (2, 4, 8, 16, 32)
_TRUNKS_SAMPLED, _FLOWS_SAMPLED = 128, 6
"""The queue pairs are estimated from this many rounds of a trunk, and this many flows of each."""
_BLUR = 0.045
_SCALES = np.exp(np.arange(-64, 2) * _BLUR / 2)
_BY_ADDRESS = 2.3
"""The log odds against switches that hash a flow's queue pairs all alike: ten to one."""
_CHANGED, _CHANGES, _SELDOM = 0.1, (0.15, 0.3), 0.02
"""A repeat changes its level by this much: at most so often by noise, and at least so often by hashing."""
_BETTER_THAN_CHANCE = 1.18
"""Routes under which flows carry this many times what hashing would leave them were not drawn at random."""
_FAULTY_TRUNKS = 0.3
"""The odds allowed for a trunk to be faulty, so that faults do not pass for fewer queue pairs."""
_OUTLIERS = 0.03
"""The density of levels that nothing explains."""
_SLOWED = 0.5
"""The hazard of faults and other traffic, which only ever slow a flow."""


class TrunkLimit(NamedTuple):
    """The limit that one trunk puts on one of its flows."""

    at_least: Floats
    """The chance that it is at least each of the levels."""
    usual: float
    """Its geometric mean, which may be over the line rate."""
    scatter: float
    """The standard deviation of its logarithm."""
    design_effect: float
    """The variance of all its flows' total, over what independent flows would have: they share cables."""

    def mean_share(self, other: "TrunkLimit", times: int) -> float:
        """Return the mean share of its line rate for a flow that also meets another limit several times."""
        return float(_chances(self.at_least * other.at_least**times) @ np.exp(_LEVELS))


@lru_cache(maxsize=4096)
def trunk_limit(n_flows: int, cables: int, room: float, queue_pairs: int) -> TrunkLimit:
    """Hash some flows onto a trunk whose cables each have `room` for that many flows at their line rate."""
    trials = max(_FEWEST_TRIALS, _QUEUE_PAIRS_HASHED // (n_flows * queue_pairs))
    cable = np.random.default_rng(0).integers(cables, size=(queue_pairs, n_flows, trials))
    cable += cables * np.arange(trials)
    limit = room * queue_pairs / np.bincount(cable.ravel())[cable].max(axis=0)
    count = np.bincount(_place(limit).ravel(), minlength=len(_LEVELS))
    share, level = np.minimum(limit, 1), np.log(limit)
    effect = share.sum(axis=0).var() / max(n_flows * share.var(), 1e-9)
    at_least = np.cumsum(count[::-1])[::-1] / limit.size
    return TrunkLimit(at_least, float(np.exp(level.mean())), float(level.std()), max(float(effect), 1))


def _place(share: Floats) -> Ints:
    """Return the place of the nearest level."""
    level = np.log(np.clip(share, np.exp(_LEVELS[0]), 1))
    return np.asarray(np.rint((level - _LEVELS[0]) / _STEP), np.int64)


def _chances(at_least: Floats) -> Floats:
    return np.asarray(-np.diff(at_least, append=0))


class Hashing:
    """The limits on the flows of one step. Flows with like trunks and loads form a class."""

    def __init__(self, sharing: Sharing, uses: Ints, queue_pairs: Ints, n_directions: Ints) -> None:
        """Hash some `uses` of trunks. In an exchange, a flow waits for the slower of two directions."""
        flow, size = sharing.flow[uses], len(queue_pairs)
        cases = np.array(
            [
                _rounded(sharing.n_alike(uses)),
                sharing.n_cables[uses],
                np.rint(100 * sharing.room[uses]).clip(1),
                sharing.on_each_leg(queue_pairs, uses),
            ],
            np.int64,
        )
        trunk: Ints = np.zeros(len(uses), np.int64)
        n_trunks = 0
        for column in cases:
            trunk, n_trunks = dense(combine(trunk, column))
        limits = [
            trunk_limit(n_flows, cables, room / 100, own)
            for n_flows, cables, room, own in cases[:, row_of_highest(trunk, trunk, n_trunks)].T.tolist()
        ]
        usual, scatter, effect = np.array([limit[1:] for limit in limits]).reshape(-1, 3)[trunk].T
        self.usual_limit: Floats = usual
        self.scatter: Floats = scatter
        """For each of the uses, as in `TrunkLimit`."""

        # Trunks hash independently, so the chances of getting past each multiply.
        hashings = _hashings(sharing, uses, size) * n_directions[flow]
        signature = total(flow, mix(trunk, np.rint(64 * hashings).astype(np.int64)) >> 32, size)
        self._class, n_classes = dense(signature.astype(np.int64))
        typical = row_of_highest(self._class, self._class, n_classes)[self._class[flow]] == flow
        by_class = csr_array(
            (hashings[typical], (self._class[flow[typical]], trunk[typical])), (n_classes, n_trunks)
        )
        past = np.array([limit.at_least for limit in limits]).reshape(-1, len(_LEVELS))
        self._at_least = np.exp(by_class @ np.log(np.maximum(past, 1e-300)))

        chances = _chances(self._at_least)
        mean, square = chances @ np.exp(_LEVELS), chances @ np.exp(2 * _LEVELS)
        self.mean: Floats = mean[self._class]
        """By flow, its mean share of its line rate."""
        self.variance: Floats = (square - mean**2)[self._class] * np.maximum(highest(flow, effect, size), 1)
        """By flow, what it adds to the variance of the total of its round."""

    def chance_of(self, share: Floats) -> Floats:
        """Return each flow's chance of getting no more than this share of its line rate."""
        return np.asarray(np.cumsum(_chances(self._at_least), axis=1)[self._class, _place(share)])

    def density(self, flows: Ints, shares: Floats) -> Floats:
        """Return the density of the levels of some flows, each at a row of shares of its line rate.

        It is blurred, since healthy pairs differ and cables are not shared quite evenly.
        """
        margin = round(5 * _BLUR / _STEP)
        chances = np.pad(_chances(self._at_least), ((0, 0), (0, margin)))
        blurred = gaussian_filter1d(chances, _BLUR / _STEP, mode="constant") / _STEP
        blurred += _SLOWED * np.pad(self._at_least, ((0, 0), (0, margin)))
        places = _place(shares * np.exp(-margin * _STEP)) + margin
        return np.asarray(blurred[self._class[flows, None], places])


def _rounded(counts: Floats) -> Floats:
    """Round to whole numbers, and large ones to steps of 3%, which keeps the kinds of trunk few."""
    return np.asarray(np.rint(np.exp(np.rint(32 * np.log(np.maximum(counts, 1))) / 32)))


def _hashings(sharing: Sharing, uses: Ints, size: int) -> Floats:
    """Return how many times, on average, each use hashes its flow anew."""
    flow, hashings = sharing.flow[uses], (sharing.share / sharing.leg)[uses]
    # Between just two leaves, flows that collide on the way up to a spine meet again on its cables down.
    first, last = (ends(flow, sharing.slot[uses], size)[flow].astype(int) for ends in (lowest, highest))
    couple = dense(combine(first, last))[0]
    together = total(couple, hashings, 0)[couple] >= 2 * sharing.n_sharing[uses]
    together &= total(flow, hashings, size)[flow] == 2
    return np.asarray(hashings * (1 - together / sharing.parallel(uses) / 2))


class Spreading(NamedTuple):
    """How the switches treated the flows of a step."""

    queue_pairs: Ints
    """By flow, those that took paths of their own."""
    hashed: bool
    """The rates scatter as under hashing, and not as under even routes."""


def hashes_anew(sharing: Sharing, samples: Samples) -> bool | None:
    """Tell whether pairs that ran again beside the same flows read otherwise. None if too few did to tell.

    Switches that hash only the addresses send them the same way each time.
    """
    uses = np.flatnonzero(sharing.contended & sharing.shared)
    flow, slot, pair = sharing.flow[uses], sharing.slot[uses], mix(samples.src, samples.dst) >> 32
    n_sharing = total(slot, pair[flow], 0).astype(np.int64)[slot]
    flows = np.flatnonzero(sharing.any_use(sharing.contended & sharing.shared))
    setting = total(flow, mix(n_sharing, pair[flow]) >> 16, len(samples)).astype(np.int64)[flows]
    order = np.argsort(setting, kind="stable")
    steps = np.abs(np.diff(np.log(sharing.of_line[flows[order]])))[np.diff(setting[order]) == 0]
    changed = np.count_nonzero(steps > _CHANGED)
    if bdtrc(changed - 1, len(steps), _CHANGES[0]) < tuning.STRAY:
        return True
    return False if bdtr(changed, len(steps), _CHANGES[1]) < _SELDOM else None


def estimate_spreading(
    sharing: Sharing, samples: Samples, said_to_hash: bool, anew: bool | None
) -> Spreading:
    """Return the number of queue pairs that makes the rates likeliest.

    It is the one that the samples state, or any where they do not. It is 1 where switches hash only the
    addresses, or turn out not to hash.
    """
    stated, single = samples.queue_pairs, np.ones(len(samples), np.int64)
    uses = np.flatnonzero(sharing.contended & ~samples.retest[sharing.flow])  # retests dwell on faults
    if not len(uses) or (said_to_hash and (stated[sharing.flow[uses]] == 1).all()):
        return Spreading(np.maximum(stated, 1) if said_to_hash else single, said_to_hash)
    sample = _Sample(sharing, uses, samples.n_directions)
    guessed = bool((stated[sample.flows] == 0).any())
    choices = [np.where(stated > 0, stated, count) for count in (_USUAL_QUEUE_PAIRS if guessed else (1,))]
    scores = [sample.score(choice) for choice in choices]
    best, score = choices[int(np.argmax(scores))], max(scores)
    # Of two that fit alike, what the source says is taken, and otherwise the one that excuses more.
    of_single = sample.score(single) + (-_BY_ADDRESS if said_to_hash and not guessed else tuning.CHOICE_COST)
    if anew is not None and not guessed:
        of_single += -tuning.PROOF if anew else tuning.PROOF
    of_even = (
        -np.inf if said_to_hash else sample.score(None) + (-tuning.PROOF if anew else tuning.CHOICE_COST)
    )
    if of_even >= max(score, of_single):
        return Spreading(single, False)
    if score > of_single:
        return Spreading(best, True)
    return Spreading(single, said_to_hash or sample.over_hashing() < _BETTER_THAN_CHANCE)


class _Sample:
    """The flows of some trunks, to score ways of hashing on.

    All rates are scaled by the share of the line rate that the hosts reach, unless a trunk is faulty.
    """

    def __init__(self, sharing: Sharing, uses: Ints, n_directions: Ints) -> None:
        self._sharing, self._n_directions = sharing, n_directions
        first_slot = lowest(sharing.flow[uses], sharing.slot[uses], len(n_directions))
        flows = np.flatnonzero(np.isfinite(first_slot))
        slot, n_slots = dense(first_slot[flows].astype(np.int64))
        rng = np.random.default_rng(0)
        slot = rng.permutation(n_slots)[slot]
        ranked = Ranked(slot, rng.random(len(slot)))
        drawn = (np.arange(len(slot)) - ranked.start < _FLOWS_SAMPLED) & (ranked.keys < _TRUNKS_SAMPLED)
        self.flows, slot = flows[ranked.order[drawn]], ranked.keys[drawn]
        self._uses = uses[np.isin(sharing.flow[uses], self.flows, kind="table")]
        # The flows on one trunk share their collisions, so together they weigh as one.
        weight = 1 / (np.bincount(slot)[slot] * n_directions[self.flows])
        self._by_slot = csr_array((weight, (slot, np.arange(len(slot)))))
        alone = sharing.of_line[(sharing.of_line > 0) & ~sharing.any_use(sharing.contended)]
        self._reached, self._unlike_hosts = tuning.NOMINAL, _SCALES < tuning.MOST
        if len(alone) > 2:
            self._reached = quantile_of(alone, 0.5)
            ratio = _SCALES / self._reached
            self._unlike_hosts = (ratio < tuning.HEALTHY_SPREAD) | (ratio > 1 + _BLUR)

    def over_hashing(self) -> float:
        """Return what the flows carried, over what hashing each as a whole would have left them."""
        sharing = self._sharing
        hashing = Hashing(sharing, self._uses, np.ones(len(self._n_directions), np.int64), self._n_directions)
        return float(sharing.of_line[self.flows].sum() / hashing.mean[self.flows].sum() / self._reached)

    def score(self, queue_pairs: Ints | None) -> float:
        """Return the log-likelihood of hashing so many queue pairs; for None, that of even routes."""
        sharing, uses, of_line = self._sharing, self._uses, self._sharing.of_line
        if queue_pairs is None:
            uses, queue_pairs = uses[:0], np.ones(len(of_line), np.int64)
            of_line = of_line / sharing.fair_share(queue_pairs)
        hashing = Hashing(sharing, uses, queue_pairs, self._n_directions)
        density = hashing.density(self.flows, of_line[self.flows, None] / _SCALES)
        by_scale = self._by_slot @ np.log(density + _OUTLIERS)
        faulty = logsumexp(by_scale, axis=1, b=_FAULTY_TRUNKS / len(_SCALES), keepdims=True)
        return float((np.logaddexp(by_scale, faulty).sum(axis=0) - tuning.PROOF * self._unlike_hosts).max())
