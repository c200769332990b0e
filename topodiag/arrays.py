"""NumPy columns: names for their types, and statistics by group with no loop in Python.

The keys of groups are whole numbers from 0.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.floating[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]


def combine(first: Ints, second: Ints) -> Ints:
    """Return a key for each combination of two keys."""
    return first.astype(np.int64) * (int(second.max(initial=0)) + 1) + second


def dense(keys: Ints) -> tuple[Ints, int]:
    """Number the distinct keys from 0, in order, and return how many there are."""
    size = int(keys.max(initial=0)) + 1
    if size > 32 * len(keys) + 16384:  # too few for a table of all keys
        order, numbers = stable_order(keys), np.empty(len(keys), np.int64)
        numbers[order] = np.cumsum(changes(keys[order])) - 1
        return numbers, int(numbers[order[-1]]) + 1
    occurs, number = np.zeros(size, bool), np.empty(size, np.int32)
    occurs[keys] = True
    distinct = np.flatnonzero(occurs)
    number[distinct] = np.arange(len(distinct))
    return number[keys].astype(np.int64), len(distinct)


def changes(keys: Ints) -> Bools:
    """Tell which rows begin a run of equal keys."""
    begins = np.ones(len(keys), bool)
    begins[1:] = keys[1:] != keys[:-1]
    return begins


def stable_order(keys: Ints) -> Ints:
    """Return the rows sorted by key, as a stable `np.argsort` does, but several times as fast."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    key_and_row = keys.astype(np.int64) << bits | np.arange(len(keys))
    return np.asarray(np.sort(key_and_row) & (2**bits - 1))


def or_else(values: Floats, fallback: float) -> Floats:
    """Return the values with a fallback in place of NaN."""
    return np.where(np.isnan(values), fallback, values)


def in_order(keys: Ints) -> Ints:
    """Return the distinct keys. On millions of them, this sort is much faster than `np.unique`'s hashing."""
    keys = np.sort(keys)
    return keys[changes(keys)]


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
    order = stable_order(keys)
    starts = np.flatnonzero(changes(keys[order]))
    yield from zip(keys[order[starts]].tolist(), np.split(order, starts[1:]), strict=False)


def running(values: Floats | Ints | Bools) -> Floats:
    """Return the sum of the values before each place, with one more place for the sum of all."""
    sums = np.zeros(len(values) + 1)
    np.cumsum(values, dtype=float, out=sums[1:])
    return sums


def quantile_of(values: Floats, share: float) -> float:
    """Return one of the values themselves, the lower of two neighbours."""
    place = int(share * (len(values) - 1))
    return float(np.partition(values, place)[place])


def quantiles(keys: Ints, values: Floats, share: float, size: int) -> Floats:
    """Return a quantile of each group, the higher of two neighbours, or NaN."""
    count = np.bincount(keys, minlength=size)
    place = np.cumsum(count) - count + np.ceil(share * (count - 1)).astype(int)
    return np.where(count > 0, np.append(values[Ranked(keys, values).order], 0)[place], np.nan)


class Ranked:
    """Rows sorted by group, and by value within it. Values are finite."""

    def __init__(self, keys: Ints, values: Floats) -> None:
        self._least = float(values.min(initial=0))
        self._span = 4 * (float(values.max(initial=0)) - self._least) + 1e-30
        placed = keys + (values - self._least) / self._span
        self.order: Ints = np.argsort(placed)
        self.keys, self.values, self._placed = keys[self.order], values[self.order], placed[self.order]

    @cached_property
    def start(self) -> Ints:
        """Return, for each sorted row, the place where its group starts."""
        count = np.bincount(self.keys)
        return np.repeat(np.cumsum(count) - count, count)

    @cached_property
    def end(self) -> Ints:
        """Return, for each sorted row, the place after its group."""
        count = np.bincount(self.keys)
        return np.repeat(np.cumsum(count), count)

    def after(self, limits: Floats) -> Ints:
        """Return, for each sorted row, the place after the values of its group that are at most a limit."""
        within = np.clip((limits - self._least) / self._span, -0.25, 0.5)
        return np.asarray(np.searchsorted(self._placed, self.keys + within, "right"))


def mix(first: Ints, second: Ints | int) -> Ints:
    """Hash two columns to numbers under 2**62, with SplitMix64's finaliser. It is the same in every run."""
    state: NDArray[Any] = first.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.asarray(second).astype(np.uint64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((state ^ (state >> np.uint64(31))) >> np.uint64(2), np.int64)
