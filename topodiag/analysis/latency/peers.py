"""What a healthy pair's latency is, from pairs with as many hops, and how far over it a pair may be.

Times are in microseconds, one way.
"""

from dataclasses import dataclass

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, lowest, quantile_of, split

_FAST_PAIRS = 0.1
"""This quantile of a class is healthy, even where a fault delays most of its pairs."""
_ALIKE = 1.5
"""A pair within this factor of its peers is healthy: hosts and cable lengths differ by that much."""
_SCATTERS = 6.0
"""So is one within this many standard deviations of the run's own noise."""
_CABLE_US = 1.0
"""So is one within the time of 200 m of fibre."""
_UNKNOWN_HOPS_US = 5.0
"""In undescribed wiring, a pair may cross four switches more than its peers."""
_HOP_US = 3.0
"""What one more switch and its cable may add, unless a whole path under one leaf takes longer."""
_DEVIATIONS_IN_QUARTILE = 0.6745


@dataclass(frozen=True)
class Times:
    """Columns by flow, for those that finished and have something to be compared with."""

    latency_us: Floats
    pair: Ints
    """The same number for the repeats of one pair."""
    hops: Ints
    """The switches that it crossed: 0 inside a node, and -1 where the wiring is not described."""
    like: Ints
    """The same number for flows that should take equally long, if they have as many hops."""


@dataclass(frozen=True)
class Expectation:
    """Columns by flow."""

    expected_us: Floats
    allowed_us: Floats
    """How much longer a healthy pair may take. It is one figure for all hop counts, since delays add."""
    tier_is_slow: Bools
    """All pairs with its hops are slower than the added hops explain, so `expected_us` is not theirs."""


def expect(times: Times, limit_us: float | None) -> Expectation:
    """Return what is expected of each flow. Hops may cost any time that keeps within `limit_us`."""
    expected, allowed = np.zeros((2, len(times.pair)))
    capped = np.zeros(len(expected), bool)
    for _, alike in split(times.like):
        classes = [alike[rows] for _, rows in split(times.hops[alike] + 1)]
        nearest = None
        for rows in classes:
            usual, hops = _usual(times.latency_us[rows]), int(times.hops[rows[0]])
            if nearest and not (limit_us and usual <= limit_us):
                near_us, more_hops = nearest[0], hops - nearest[1]
                most = near_us + more_hops * max(near_us, _HOP_US)
                capped[rows], usual = usual > most, min(usual, most)
            elif hops > 0 and not nearest:
                nearest = usual, hops
            expected[rows] = usual
        least = _UNKNOWN_HOPS_US if (times.hops[alike] < 0).any() else _CABLE_US
        noise = _scatter(times.latency_us[alike], expected[alike], times.pair[alike])
        allowed[alike] = max(least, (_ALIKE - 1) * quantile_of(expected[alike], 0.5), _SCATTERS * noise)
    return Expectation(expected, allowed, capped)


def _usual(latency_us: Floats) -> float:
    """Return the median of the flows that are near the fastest."""
    return quantile_of(latency_us[latency_us <= _ALIKE * quantile_of(latency_us, _FAST_PAIRS)], 0.5)


def _scatter(latency_us: Floats, expected_us: Floats, pair: Ints) -> float:
    """Return the standard deviation of healthy flows: among pairs or among repeats, whichever is more.

    A fault is the same in every repeat, so it is in neither.
    """
    near = latency_us <= _ALIKE * expected_us
    among_pairs = quantile_of(np.abs(latency_us - expected_us)[near], 0.5) / _DEVIATIONS_IN_QUARTILE
    rows = np.flatnonzero(lowest(pair, latency_us, int(pair.max()) + 1)[pair] <= _ALIKE**2 * expected_us)
    rows = rows[np.argsort(pair[rows], kind="stable")]
    changes = np.abs(np.diff(latency_us[rows]))[np.diff(pair[rows]) == 0]
    changes = changes[changes > 0]  # the two rows of one exchange are one reading
    among_repeats = quantile_of(changes, 0.5) / _DEVIATIONS_IN_QUARTILE / 2**0.5 if len(changes) else 0.0
    return float(max(among_pairs, among_repeats))
