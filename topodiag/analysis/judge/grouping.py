"""Statistics by group over columns, with no loop in Python. Keys are whole numbers from 0."""

from collections.abc import Iterator

import numpy as np

from topodiag.arrays import Floats, Ints


def combine(first: Ints, second: Ints) -> Ints:
    """Return a key for each combination of two keys."""
    return first.astype(np.int64) * (int(second.max(initial=0)) + 1) + second


def dense(keys: Ints) -> tuple[Ints, int]:
    """Number the distinct keys from 0, in order, and return how many there are."""
    if keys.max(initial=0) > 8 * len(keys) + 4096:
        distinct, numbers = np.unique(keys, return_inverse=True)
        return numbers, len(distinct)
    running = np.cumsum(np.bincount(keys, minlength=1) > 0)
    return running[keys] - 1, int(running[-1])


def total(keys: Ints, values: Floats | Ints | None, size: int) -> Floats:
    """Return each group's sum, or its number of rows."""
    return np.bincount(keys, values, size).astype(float)


def highest(keys: Ints, values: Floats | Ints, size: int) -> Floats:
    """Return each group's highest value, or minus infinity."""
    result = np.full(size, -np.inf)
    with np.errstate(invalid="ignore"):
        np.maximum.at(result, keys, values.astype(float, copy=False))
    return result


def lowest(keys: Ints, values: Floats | Ints, size: int) -> Floats:
    """Return each group's lowest value, or infinity."""
    return -highest(keys, -values, size)


def row_of_highest(keys: Ints, values: Floats | Ints, size: int) -> Ints:
    """Return the last row with each group's highest value, or -1."""
    rows = np.flatnonzero(values == highest(keys, values, size)[keys])
    result = np.full(size, -1)
    result[keys[rows]] = rows
    return result


def distinct(keys: Ints, values: Ints, size: int) -> Floats:
    """Return how many different values each group holds."""
    numbers, count = dense(combine(keys, values))
    owner = np.zeros(count, np.int64)
    owner[numbers] = keys
    return total(owner, None, size)


def split(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each key that occurs, with its rows."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    yield from zip(keys[order[starts]].tolist(), np.split(order, starts[1:]), strict=False)


def quantile_of(values: Floats, share: float) -> float:
    """Return one of the values themselves, the lower of two neighbours."""
    place = int(share * (len(values) - 1))
    return float(np.partition(values, place)[place])


class Ranked:
    """Values from 0 up, sorted within their groups."""

    def __init__(self, keys: Ints, values: Floats) -> None:
        self._span = 2 * float(values.max(initial=0)) + 1e-30
        self._sorted = np.sort(self._place(keys, values))

    def _place(self, keys: Ints, values: Floats | float) -> Floats:
        return np.asarray(keys + np.clip(values, 0, 0.75 * self._span) / self._span)

    def below(self, keys: Ints, limits: Floats | float, inclusive: bool = True) -> Ints:
        """Return how many values of each group lie under a limit."""
        end = np.searchsorted(self._sorted, self._place(keys, limits), "right" if inclusive else "left")
        return np.asarray(end - np.searchsorted(self._sorted, keys))

    def sum_below(self, keys: Ints, limits: Floats) -> Floats:
        """Return the sum of each group's values up to a limit."""
        running = np.r_[0, np.cumsum(self._sorted % 1)] * self._span
        start = np.searchsorted(self._sorted, keys)
        return np.asarray(running[start + self.below(keys, limits)] - running[start])

    def quantiles(self, share: float, size: int) -> Floats:
        """Return a quantile of each group, the higher of two neighbours, or NaN."""
        edges = np.searchsorted(self._sorted, np.arange(size + 1))
        count = np.diff(edges)
        place = edges[:-1] + np.ceil(share * (count - 1)).astype(int)
        return np.where(count > 0, np.r_[self._sorted, 0][place] % 1 * self._span, np.nan)
