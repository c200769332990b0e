"""Pool each leaf's flows across the spines, and compare them with all those that avoid it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, xlogy

from topodiag.analysis.judge.crossings import BOTH, RX, Crossings, elsewhere, with_both
from topodiag.analysis.judge.grouping import Ranked, combine, dense, quantile_of, total
from topodiag.analysis.judge.samples import speed_classes
from topodiag.arrays import Bools, Floats, Ints

SMALLEST_EVEN_LOSS = 0.012
SMALLEST_HASHED_LOSS = 0.07
"""Smaller losses are not reported, however sure the statistics are."""
_QUARTER_DOWN = 0.12
"""What a fully loaded leaf loses under hashing when a quarter of its uplinks are down.

Flows hashed onto as many cables occupy 63% of them, and onto three quarters as many, 55%.
"""

_RARE = 0.05
"""Passing dips slow no more than this share of the flows."""
_FULL_RATE = 0.95
_BINS = 12
_CLEARED = 3.0
"""The logarithm of how much better a group's flows must fit sound uplinks than a quarter down."""
_LOOKS = 2.0
"""The logarithm of the extra chances that looking at every rank gives."""


@dataclass(frozen=True)
class Standing:
    """By group and view."""

    share: Floats
    """What its flows got, over what the others got. NaN with no others."""
    log_chance: Floats
    visible_loss: Floats
    """About the smallest loss that would have stood out."""
    unlucky: Bools
    """By group: its routes account for whatever its colliding flows lost."""
    blur: Floats
    """By group: its standard error over the loss that this could hide, or infinity if it is cleared."""


def compare_with_peers(crossings: Crossings) -> Standing:
    """Rank each flow among its like, and ask whether a group's flows reach the upper ranks as others' do."""
    n_rows, routing = len(crossings.rows), crossings.evidence.fabric.topology.routing
    like, rank, value = _rank_among_like(crossings)
    bundle, n_bundles = _bundles(crossings, like)
    sizes = total(bundle, None, n_bundles)
    hashed = crossings.crowded[:n_rows]
    # Evenly shared flows should all read the same, so their median ignores dips and loses nothing.
    means = total(bundle, value, n_bundles) / sizes
    level = np.where(hashed, means[bundle], Ranked(bundle, value).quantiles(0.5, n_bundles)[bundle])
    # Where healthy pairs differ by several per cent, so may healthy leaves.
    scatter = (value / level)[~hashed & (level > 0)]
    spread = (quantile_of(scatter, 0.9) - quantile_of(scatter, 0.1)) / 2 if len(scatter) else 0.0
    ends = crossings.loaded | crossings.crowded
    tally = _Tally(crossings, ends, bundle, sizes)
    share = tally.own_mean(level) / tally.others_mean(level)
    mostly_hashed = tally.own_mean(hashed.astype(float)) > 0.5
    # Routing that could collide may turn out not to, and then hides no more than adaptive routing does.
    collide = mostly_hashed & ~(tally.others_mean(1.0 * crossings.evidence.slow[crossings.rows]) < _RARE)
    floor = np.where(collide, SMALLEST_HASHED_LOSS, max(SMALLEST_EVEN_LOSS, spread))
    draws, rounds = crossings.independent_draws(ends), crossings.rounds(ends)
    # One unlucky draw slows all the flows on a cable, and one round proves nothing.
    by_cable = np.where(mostly_hashed, 2 * rounds * crossings.tier.n_uplinks[:, None], np.inf)
    draws = np.minimum(draws, by_cable) * (rounds > 1)
    if routing != "ecmp":
        # Fixed routes deal a leaf's endpoints onto its downlinks once, and those on one cable share its luck.
        # An exchange may show that luck in both its rows.
        exchanges = tally.own_mean(crossings.evidence.samples.exchange[crossings.rows].astype(float)) > 0.5
        dealt = collide & (exchanges | (np.arange(3) == RX))
        draws /= 1 + dealt * draws / np.maximum(crossings.tier.n_uplinks, 1)[:, None]
    clumping = np.maximum(tally.between_bundles(rank) * 12, np.where(mostly_hashed, 1.5, 1))
    own = np.minimum(draws, tally.own / clumping)
    others = tally.others * own / np.maximum(tally.own, 1)
    log_chance = _log_chance_of_ranks(tally, rank, own, others)
    error = np.sqrt(
        np.maximum(tally.between_bundles(value), 0.1 * mostly_hashed) * (1 / draws + 1 / tally.others)
    )
    # Missing uplinks leave the rates as they were, and only make the low ones more common. Fixed routes can
    # do that to all that a healthy leaf receives, but not to what it sends to one full leaf after another.
    views = [True, True, True] if routing == "ecmp" else [True, False, False]
    by_mean = np.log(stdtr(tally.other_bundles - 1, (share - 1) / error))
    log_chance = np.where(mostly_hashed & views, np.fmin(log_chance, by_mean), log_chance)
    # Fixed routes can take all that a leaf sends to a few nodes over the same few uplinks.
    unlucky = collide[:, BOTH] & _only_collides_one_way(crossings, share) & (routing != "ecmp")
    worse = (share < _inside_share(crossings)[:, None] - floor) & ~unlucky[:, None]
    fits_loss = _QUARTER_DOWN * (1 - share - _QUARTER_DOWN / 2) / error**2 > -_CLEARED
    # More rounds average out the luck of hashes. That of fixed routes would only come to look like a fault.
    unsettled = collide & fits_loss & (routing == "ecmp")
    blur = np.where(unsettled, error / np.fmax(_QUARTER_DOWN, 1 - share), np.inf)[:, BOTH]
    log_chance = np.where(worse, np.nan_to_num(log_chance, posinf=0), 0)
    return Standing(share, log_chance, np.fmax(floor, 5 * error), unlucky, blur)


def _only_collides_one_way(crossings: Crossings, share: Floats) -> Bools:
    """Tell which groups keep up in one direction, and in the other whenever a flow has the uplinks to itself.

    A cable that is down is down both ways, and a slow one slows a lone flow too, so that is neither.
    """
    lone = ~crossings.crowded
    fast, count = (crossings.sums(ends)[:, :BOTH] for ends in (lone & (crossings.ratio > _FULL_RATE), lone))
    keeps_up = share[:, :BOTH] > 1 - SMALLEST_HASHED_LOSS / 2
    return np.asarray((keeps_up[:, ::-1] & ~keeps_up & (2 * fast > count)).any(axis=1))


def _rank_among_like(crossings: Crossings) -> tuple[Ints, Floats, Floats]:
    """Return each flow's class by how its trunks were loaded, its rank in it from 0 to 1, and its value."""
    evidence, rows = crossings.evidence, crossings.rows
    crowded, ratio = crossings.crowded[: len(rows)], crossings.ratio[: len(rows)]
    share = crossings.fair[rows] / evidence.reference.healthy[rows]
    # Once the trunk and not the host sets the pace, even shares compare across all loads.
    load = np.rint(100 * np.clip(share, 0.75, 1))
    if crowded.any():
        n_uplinks = np.maximum(1, crossings.tier.n_uplinks[crossings.group])
        pressure = (np.bincount(crossings.trunk)[crossings.trunk] / n_uplinks).reshape(2, -1)
        steps = np.clip(np.rint(np.log(np.sort(pressure, axis=0)) / np.log(1.2)) + 30, 0, 63)
        luck = np.rint(-10 * np.log(evidence.unluckiest / evidence.reference.healthy)[rows]).clip(0, 63)
        load = np.where(crowded, 101 + (64 * steps[0] + steps[1]) * 64 + luck, load)
    speed = speed_classes(evidence.line[rows])
    like, size = dense(combine(combine(evidence.samples.method[rows], speed), dense(load.astype(int))[0]))
    rank, count = Ranked(like, ratio).ranks(like), total(like, None, size)
    return like, rank, np.nan_to_num(ratio / (total(like, ratio, size) / count)[like])


def _bundles(crossings: Crossings, like: Ints) -> tuple[Ints, int]:
    """Number the sets of flows that went between the same two groups in the same round."""
    trunks = crossings.trunk.reshape(2, -1)
    return dense(combine(dense(combine(trunks[0], trunks[1]))[0], like))


def _inside_share(crossings: Crossings) -> Floats:
    """Return what each group's flows get inside their leaves, at most 1: slow hosts are not slow uplinks."""
    evidence, tier = crossings.evidence, crossings.tier
    rows = np.flatnonzero(evidence.inside & ~evidence.slow)
    median = Ranked(tier.group_of[evidence.samples.src[rows]], evidence.ratio[rows]).quantiles(
        0.5, tier.n_groups
    )
    return np.fmin(1, median)


class _Tally:
    """Sums of a column by flow, over a group's own ends and over the flows that avoid it."""

    def __init__(self, crossings: Crossings, ends: Bools, bundle: Ints, sizes: Floats) -> None:
        self.crossings, self.ends, self.bundle, self.sizes = crossings, ends, bundle, sizes
        self.peers = np.tile(ends.reshape(2, -1).any(axis=0), 2)
        self.own = crossings.sums(ends)
        self.others = elsewhere(crossings.sums(self.peers))
        self.other_bundles = self._others_sum(1 / sizes[bundle])

    def _others_sum(self, values: Floats) -> Floats:
        return elsewhere(self.crossings.sums(np.tile(values, 2) * self.peers))

    def own_mean(self, values: Floats) -> Floats:
        """Return the mean over each group's own flows."""
        return self.crossings.sums(np.tile(values, 2) * self.ends) / self.own

    def others_mean(self, values: Floats) -> Floats:
        """Return the mean over the flows that avoid each group."""
        return np.where(self.others > 0.5, self._others_sum(values) / self.others, np.nan)

    def between_bundles(self, values: Floats) -> Floats:
        """Return the variance of one flow that would account for the scatter of the others' bundles."""
        means = (total(self.bundle, values, len(self.sizes)) / self.sizes)[self.bundle]
        squares = self._others_sum(means**2) - self.others * self.others_mean(means) ** 2
        return np.maximum(squares, 0) / np.maximum(self.other_bundles - 1, 1)

    def reaching(self, rank: Floats) -> tuple[Floats, Floats]:
        """Return the share of own flows, and of the others, above each of a ladder of ranks."""
        step = np.tile(np.minimum(rank * _BINS, _BINS - 1).astype(int), 2)
        key, size = self.crossings.key * _BINS + step, 2 * self.crossings.tier.n_groups * _BINS

        def above(ends: Bools) -> Floats:
            counts = with_both(total(key[ends], None, size).reshape(-1, _BINS))
            return np.cumsum(counts[..., :0:-1], axis=-1)

        return above(self.ends) / self.own[..., None], elsewhere(above(self.peers)) / self.others[..., None]


def _log_chance_of_ranks(tally: _Tally, rank: Floats, own: Floats, others: Floats) -> Floats:
    """Return the likelihood ratio's bound, at the most telling rank that the group reaches half as often."""
    mine, theirs = tally.reaching(rank)
    own, others = own[..., None], others[..., None]
    pooled = (mine * own + theirs * others) / (own + others)
    evidence = own * _divergence(mine, pooled) + others * _divergence(theirs, pooled)
    return np.asarray(
        _LOOKS - np.where((2 * mine <= theirs) & np.isfinite(evidence), evidence, 0).max(axis=-1)
    )


def _divergence(share: Floats, pooled: Floats) -> Floats:
    return np.asarray(xlogy(share, share / pooled) + xlogy(1 - share, (1 - share) / (1 - pooled)))
