"""What a healthy pair gives when it runs alone, and the marks that follow from it."""

from dataclasses import dataclass

import numpy as np

from topodiag.analysis.judge.grouping import dense, highest, quantile_of, split
from topodiag.analysis.judge.samples import Samples, pair_keys
from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.model import Marks

HEALTHY_SPREAD = 0.87
"""The slowest healthy pair over the fastest, as seen on real clusters."""
NOMINAL = 0.9
"""The share of line rate to expect where no measurement shows what a healthy pair gives."""

_HIGHEST_MARK = 0.98


@dataclass(frozen=True)
class Reference:
    """Columns by flow. The marks are shares of the expected rate."""

    healthy: Floats
    warn: Floats
    fail: Floats
    slow_everywhere: Bools
    """Its whole class is under the line rate's mark, and `healthy` is what that class gives."""


@dataclass(frozen=True)
class Load:
    """What the other flows of its round leave each flow."""

    share: Floats
    """Its fair share of its own line rate."""
    crowded: Bools
    """It could have collided with others."""
    undescribed: Bools
    """It ran through wiring that nobody described."""

    @property
    def alone(self) -> Bools:
        """Tell which flows nothing else could have slowed."""
        return ~self.crowded & (self.share > 0.999)


def find_reference(samples: Samples, like: Ints, line: Floats, load: Load, marks: Marks) -> Reference:
    """Find the healthy rate of each class of `like` flows. `line` is NaN where they are not held to it."""
    size = len(samples)
    healthy, alone, low = np.ones(size), load.alone, np.zeros(size, bool)
    alive = samples.rate > 0
    for _, rows in split(like):
        finished = rows[alive[rows]]
        if len(finished):
            healthy[rows], low[rows] = _class_rate(samples, finished, line[rows[0]], load, alone, marks)
        else:
            healthy[rows] = np.nan_to_num(NOMINAL * line[rows], nan=1)
    # A slow class among sound ones is a set of faulty parts, and not a slow cluster.
    low &= 2 * low.sum() > np.isfinite(line).sum()
    by_line = ~low & (healthy < marks.line_warn * line)
    healthy[by_line] = max(NOMINAL, marks.line_warn) * line[by_line]
    # A share of a full trunk says little of what a host can do alone.
    by_line |= alone & samples.retest & _mostly(like, ~load.crowded & ~alone, ~samples.retest)
    line_warn, line_fail = (mark * line / healthy for mark in (marks.line_warn, marks.line_fail))
    fail = np.where(by_line, line_fail, _stricter(marks.peer_fail, line_fail))
    warn = np.where(by_line, line_warn, _stricter(marks.peer_warn, line_warn))
    leeway = np.where(samples.saturating, 1, 0.5)  # small messages measure latency, which varies far more
    return Reference(healthy, leeway * np.maximum(warn, fail), leeway * fail, low)


def _stricter(peer_mark: float, line_mark: Floats) -> Floats:
    """Apply the line rate's mark too, unless the whole class is under it: that is one finding."""
    return np.where(line_mark <= 1, np.maximum(peer_mark, np.minimum(line_mark, _HIGHEST_MARK)), peer_mark)


def _mostly(like: Ints, wanted: Bools, among: Bools) -> Bools:
    size = int(like.max(initial=0)) + 1
    return np.asarray(np.bincount(like, wanted & among, size) > 0.9 * np.bincount(like, among, size))[like]


def _class_rate(
    samples: Samples, rows: Ints, line: float, load: Load, alone: Bools, marks: Marks
) -> tuple[float, bool]:
    """Return a class's typical rate, and whether that proves the whole class slow."""
    src, dst, rate, alone = samples.src[rows], samples.dst[rows], samples.rate[rows], alone[rows]
    by_itself = typical(rate[alone], src[alone], dst[alone]) if alone.any() else 0.0
    mark = marks.line_warn * line
    if alone.all() and not by_itself < mark:
        return by_itself, False
    members = dense(np.r_[src, dst])[1]
    # The flows that ran alone may all be retests of a faulty part, and company never makes a flow faster.
    outrun = not alone.all() and by_itself < 0.92 * typical(rate[~alone], src[~alone], dst[~alone])
    if 2 * dense(np.r_[src[alone], dst[alone]])[1] > members and not outrun:
        return by_itself, by_itself < mark and members > 2
    evened = np.where(load.crowded[rows], rate, rate / load.share[rows])
    best = max(by_itself, typical(evened, src, dst))
    if not best < mark or np.mean(evened >= mark) > 0.02:
        return best, False
    sampled = dense(pair_keys(src[alone], dst[alone]))[1] >= 3 and by_itself >= HEALTHY_SPREAD * best
    # Whatever the wiring, some of many partners share a leaf.
    mixed = load.undescribed[rows].all() and 2 * dense(pair_keys(src, dst))[1] >= 3 * members
    return best, bool(sampled or mixed)


def typical(rate: Floats, src: Ints, dst: Ints) -> float:
    """Return the median of the healthy flows, even where a fault slows most of them.

    Those are the flows within the healthy spread of what the faster endpoints reach.
    """
    side, size = dense(np.r_[2 * src, 2 * dst + 1])
    top = -quantile_of(-highest(side, np.r_[rate, rate], size), 0.25)
    middle = quantile_of(rate[rate >= HEALTHY_SPREAD * top], 0.5)
    return quantile_of(rate[rate >= min(HEALTHY_SPREAD * top, 0.9 * middle)], 0.5)
