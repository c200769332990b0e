"""What a healthy flow gives, from its peers and its line rate, and the thresholds that follow."""

from dataclasses import dataclass

import numpy as np

from topodiag.analysis.diagnosis.samples import count_pairs, pair_keys
from topodiag.analysis.diagnosis.tuning import HEALTHY_SPREAD, NOMINAL
from topodiag.arrays import Bools, Floats, Ints, dense, highest, quantile_of, split
from topodiag.topology.model import Marks

_HIGHEST_THRESHOLD = 0.98
_STRAY_SHARE = 0.02
"""If more of its flows than this are fast, a class is not slow as a whole."""
FEWEST_ALONE = 3
"""This many pairs, each run alone, show what the hosts can do."""


@dataclass(frozen=True)
class Readings:
    """Columns by flow."""

    src: Ints
    dst: Ints
    rate: Floats
    """What it would read with its links to itself, if they are sound and fairly shared; 0 for no evidence."""
    line: Floats
    crowded: Bools
    """It could have collided, so its rate may be far too low."""
    loaded: Bools
    near: Bools
    """It crossed no trunk."""
    exchange: Bools
    one_way_retest: Bools
    """Both are of flows across the network."""


@dataclass(frozen=True)
class Baseline:
    """Columns by flow. The thresholds are shares of the expected rate."""

    healthy: Floats
    """What it should give alone, in GB/s. NaN if it has neither peers nor a line rate."""
    warn: Floats
    fail: Floats
    slow_everywhere: Bools
    """Its peers are all under the line rate's threshold, and `healthy` is what they give."""
    from_load: Bools
    """`healthy` is known only from flows that shared links, and the hosts may be able to do more."""


def find_baseline(readings: Readings, peers: Ints, marks: Marks) -> Baseline:
    """Find the healthy rate of each class of `peers`, whose flows all have the same line rate."""
    line, healthy = readings.line, NOMINAL * readings.line
    low, from_load = np.zeros((2, len(line)), bool)
    for _, rows in split(peers):
        if len(seen := rows[readings.rate[rows] > 0]):
            healthy[rows], low[rows], from_load[rows] = _class_rate(readings, seen, marks)
    # One direction is no slower than an exchange, which matters where all the retests are of faulty parts.
    if readings.exchange.any() and len(rows := np.flatnonzero(readings.one_way_retest)):
        known = readings.exchange & np.isfinite(healthy)
        size = int(max(readings.src.max(), readings.dst.max())) + 1
        of_end = highest(readings.src[known], healthy[known], size)
        exchanged = np.minimum(of_end[readings.src[rows]], of_end[readings.dst[rows]])
        low[rows] &= healthy[rows] > HEALTHY_SPREAD * exchanged
        healthy[rows] = np.fmax(healthy[rows], np.where(exchanged > 0, exchanged, np.nan))
    # A slow class among sound ones is a set of faulty parts, and not a slow cluster.
    low &= 2 * low.sum() > np.isfinite(line).sum()
    by_line = ~low & (healthy < marks.line_warn * line)
    healthy[by_line] = max(NOMINAL, marks.line_warn) * line[by_line]
    # What a full trunk carries says little of what a host can do alone.
    alone = from_load & ~low & ~readings.loaded

    def threshold(of_peers: float, of_line_rate: float) -> Floats:
        of_line = of_line_rate * line / healthy
        return np.select(
            [by_line, alone], [of_line, np.fmax(of_line, of_peers)], _stricter(of_peers, of_line)
        )

    warn, fail = threshold(marks.peer_warn, marks.line_warn), threshold(marks.peer_fail, marks.line_fail)
    return Baseline(healthy, np.maximum(warn, fail), fail, low, from_load)


def _stricter(of_peers: float, of_line: Floats) -> Floats:
    """Apply the line rate's threshold too, unless the whole class is under it: that is one finding."""
    return np.where(of_line <= 1, np.maximum(of_peers, np.minimum(of_line, _HIGHEST_THRESHOLD)), of_peers)


def _class_rate(readings: Readings, rows: Ints, marks: Marks) -> tuple[float, bool, bool]:
    """Return a class's typical rate, whether that proves it all slow, and whether it was read under load."""
    src, dst, rate = readings.src[rows], readings.dst[rows], readings.rate[rows]
    alone, crowded, floor = (
        ~readings.loaded[rows],
        readings.crowded[rows],
        marks.line_warn * readings.line[rows[0]],
    )
    # A pair can be held against its own other runs, but agreeing with them proves nothing.
    if np.isnan(floor) and not np.ptp(pair_keys(src, dst)) and rate.min() > marks.peer_fail * rate.max():
        return np.nan, False, False
    rest, inside = ~alone, alone & readings.near[rows]
    if 4 * inside.sum() > alone.sum() > FEWEST_ALONE**2:  # those that cross trunks may all be slower
        near, any_ = (typical(rate[these], src[these], dst[these]) for these in (inside, alone))
        alone = inside if near >= HEALTHY_SPREAD * any_ else alone
    by_itself, in_company = (
        typical(rate[these], src[these], dst[these]) if these.any() else 0.0 for these in (alone, rest)
    )
    if not rest.any() and not by_itself < floor:
        return by_itself, False, False
    members, pairs = dense(np.r_[src, dst])[1], count_pairs(src, dst)
    # The flows that ran alone may all be retests of a faulty part, and company never makes a flow faster.
    if 2 * dense(np.r_[src[alone], dst[alone]])[1] > members and by_itself > HEALTHY_SPREAD * in_company:
        sound = alone & (rate >= max(floor, by_itself / marks.peer_fail))
        if by_itself < floor and sound.sum() > max(FEWEST_ALONE, _STRAY_SHARE * alone.sum()):
            return quantile_of(rate[sound], 0.5), False, False
        return by_itself, by_itself < floor and members > 2, False
    # A few pairs may all lie at the top of the healthy spread.
    best = by_itself if in_company < HEALTHY_SPREAD * by_itself else in_company
    sampled = count_pairs(src[alone], dst[alone]) >= FEWEST_ALONE and by_itself >= HEALTHY_SPREAD * best
    # With no topology, some of many partners share a leaf.
    proven = sampled or not crowded.any() or 2 * pairs >= FEWEST_ALONE * members > 2 * np.sum(~crowded)
    return best, bool(best < floor and proven and members > 2 and np.mean(rate >= floor) < _STRAY_SHARE), True


def typical(rate: Floats, src: Ints, dst: Ints) -> float:
    """Return the median of the healthy flows, even where a fault slows most of them.

    Those are the flows within the healthy spread of what the faster endpoints reach.
    """
    side, size = dense(np.concatenate([2 * src, 2 * dst + 1]))
    top = -quantile_of(-highest(side, np.tile(rate, 2), size), 0.25)
    middle = quantile_of(rate[rate >= HEALTHY_SPREAD * top], 0.5)
    return quantile_of(rate[rate >= min(HEALTHY_SPREAD * top, NOMINAL * middle)], 0.5)
