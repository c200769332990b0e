"""Statistics by group over columns, with no loop in Python. Keys are whole numbers from 0."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from topodiag.arrays import Bools, Floats, Ints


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


def total(keys: Ints, values: Floats | Ints | Bools | None, size: int) -> Floats:
    """Return each group's sum, or its number of rows."""
    return np.bincount(keys, values, size).astype(float, copy=False)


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


def search(ordered: Floats, needles: Floats, side: Literal["left", "right"]) -> Ints:
    """Search in order: among millions of values, needles at random would each miss the cache."""
    if len(needles) < 1024 or (needles[1:] >= needles[:-1]).all():
        return np.asarray(np.searchsorted(ordered, needles, side))
    order, found = np.argsort(needles), np.empty(len(needles), np.int64)
    found[order] = np.searchsorted(ordered, needles[order], side)
    return found


class Ranked:
    """Values from 0 up, sorted within their groups."""

    def __init__(self, keys: Ints, values: Floats) -> None:
        self._span = 2 * float(values.max(initial=0)) + 1e-30
        self._placed = keys + values / self._span
        self._sorted = np.sort(self._placed)
        self._starts = np.r_[0, np.cumsum(np.bincount(keys))]

    def _start(self, keys: Ints) -> Ints:
        return np.asarray(self._starts[np.minimum(keys, len(self._starts) - 1)])

    def order(self) -> Ints:
        """Return the rows by group, and by value within it."""
        return np.argsort(self._placed)

    def below(self, keys: Ints, limits: Floats) -> Ints:
        """Return how many values of each group are at most a limit."""
        placed = keys + np.clip(limits, 0, 0.75 * self._span) / self._span
        return search(self._sorted, placed, "right") - self._start(keys)

    def sum_of_lowest(self, keys: Ints, counts: Ints) -> Floats:
        """Return the sum of a number of each group's lowest values."""
        running, start = np.r_[0, np.cumsum(self._sorted % 1)] * self._span, self._start(keys)
        return np.asarray(running[start + counts] - running[start])

    def ranks(self, keys: Ints) -> Floats:
        """Return each row's place in its group, from 0 to 1. Equal values share the middle of theirs."""
        firsts = np.r_[np.flatnonzero(np.diff(self._sorted, prepend=-1)), len(keys)]
        middle = np.empty(len(keys))
        middle[self.order()] = np.repeat((firsts[:-1] + firsts[1:]) / 2, np.diff(firsts))
        return np.asarray((middle - self._starts[keys]) / np.diff(self._starts)[keys])

    def quantiles(self, share: float, size: int) -> Floats:
        """Return a quantile of each group, the higher of two neighbours, or NaN."""
        edges = self._start(np.arange(size + 1))
        count = np.diff(edges)
        place = edges[:-1] + np.ceil(share * (count - 1)).astype(int)
        return np.where(count > 0, np.r_[self._sorted, 0][place] % 1 * self._span, np.nan)
