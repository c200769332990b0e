"""The latencies of a result, and how a long run keeps their number bounded."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from topodiag.arrays import Bools, Floats, Ints

MOST_OLD_ROWS = 100_000


@dataclass(frozen=True)
class Latencies:
    """A row for each direction of each pair. Times are in microseconds, one way; NaN is unknown."""

    round: Ints
    """Counted through the run's rounds of latency."""
    src: Ints
    dst: Ints
    latency_us: Floats
    expected_us: Floats
    hops: Ints
    """The switches that it crossed: 0 inside a node, and -1 where that is not known."""
    crosses: Ints
    """`topology.fabric.Crosses` values."""
    status: Ints
    """`journal.records.Status` values."""
    weak: Bools
    retest: Bools


class LatencyTable:
    """The last cycle's rows, and the first weak ones of the cycles before it."""

    def __init__(self) -> None:
        self._old: list[Latencies] = []
        self._last: list[Latencies] = []
        self._cycle = self._n_rounds = self._n_old = 0

    def add(self, rows: Latencies, cycle: int, n_rounds: int) -> None:
        """Take in a step's rows, numbering its rounds on from the last."""
        if cycle != self._cycle:
            for earlier in self._last:
                if len(weak := np.flatnonzero(earlier.weak)[: MOST_OLD_ROWS - self._n_old]):
                    self._old.append(Latencies(*(column[weak] for column in _columns(earlier))))
                    self._n_old += len(weak)
            self._last, self._cycle = [], cycle
        self._last.append(replace(rows, round=rows.round + self._n_rounds))
        self._n_rounds += n_rounds

    def rows(self) -> Latencies | None:
        """Return the rows kept; None if the run measured no latency."""
        tables = [*self._old, *self._last]
        return Latencies(*map(np.concatenate, zip(*map(_columns, tables), strict=True))) if tables else None


def _columns(table: Latencies) -> Sequence[Any]:
    return [getattr(table, column.name) for column in fields(Latencies)]
