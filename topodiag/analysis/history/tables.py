"""Tables that take in any number of steps and stay of bounded size."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from topodiag.analysis.diagnosis.edges import untested
from topodiag.analysis.result import Flows, LinkStatus, Parts
from topodiag.arrays import Bools, Ints
from topodiag.journal.records import CollectiveRow, Status

MOST_OLD_ROWS = 100_000
"""Flows kept from before the last cycle: all of them, then the weak ones, then an even share of those."""
MOST_OLD_GROUPS = 1_000
_DTYPES = (np.int32, np.int32, np.int32, float, float, np.uint8, np.uint8, bool, bool, float)


class FlowTable:
    """The last cycle's flows, and as many of the earlier ones as matter."""

    def __init__(self) -> None:
        self._old: list[Flows] = []
        self._n_old = 0
        self._last: list[Flows] = []
        self._cycle = 0
        self._n_rounds = 0
        self._weak_only = False
        self._stride = 1
        self._n_weak = 0

    def add(self, flows: Flows, cycle: int, n_rounds: int) -> None:
        """Take in a step's flows, numbering its rounds on from the last."""
        if cycle != self._cycle:
            for earlier in self._last:
                self._retire(earlier)
            self._last, self._cycle = [], cycle
        self._last.append(replace(flows, round=flows.round.astype(np.int32) + self._n_rounds))
        self._n_rounds += n_rounds

    def flows(self) -> Flows:
        """Return the rows kept."""
        return _joined([*self._old, *self._last])

    def notes(self) -> list[str]:
        """Say which rows were left out."""
        if not self._weak_only:
            return []
        share = "those" if self._stride == 1 else f"one in {self._stride} of those"
        return [f"the pairs listed are the last cycle's, and {share} weak before it; the journal has all"]

    def _retire(self, flows: Flows) -> None:
        if self._weak_only:
            weak = np.flatnonzero(flows.weak)
            flows = _rows(flows, weak[-self._n_weak % self._stride :: self._stride])
            self._n_weak += len(weak)
        self._old.append(flows)
        self._n_old += len(flows.src)
        if self._n_old > MOST_OLD_ROWS or len(self._old) > 256:
            self._compact()

    def _compact(self) -> None:
        old = _joined(self._old)
        if len(old.src) > MOST_OLD_ROWS and not self._weak_only:
            old, self._weak_only = _rows(old, old.weak), True
        while len(old.src) > MOST_OLD_ROWS:
            old, self._stride = _rows(old, np.arange(0, len(old.src), 2)), self._stride * 2
        self._old, self._n_old = [old], len(old.src)


def _rows(flows: Flows, rows: Ints | Bools) -> Flows:
    return Flows(*(getattr(flows, column.name)[rows] for column in fields(Flows)))


def _joined(tables: Sequence[Flows]) -> Flows:
    if len(tables) == 1:
        return tables[0]
    columns = zip(fields(Flows), _DTYPES, strict=True)
    return Flows(
        *(np.concatenate([np.zeros(0, kind), *(getattr(t, c.name) for t in tables)]) for c, kind in columns)
    )


class PartTable:
    """For each cable or endpoint, its most alarming reading and its latest sound one."""

    def __init__(self, size: int) -> None:
        self._worst, self._sound = untested(size), untested(size)

    def add(self, parts: Parts) -> None:
        """Take in a step's readings."""
        _copy(parts, self._worst, parts.status >= self._worst.status)
        _copy(parts, self._sound, parts.status == LinkStatus.OK)

    def parts(self, blamed: Ints, dropped: Bools) -> Parts:
        """Return the readings. `blamed` is the status that the run's findings give each part, if any.

        In time a dip falls on every part, so only those with a finding keep their worst reading.
        """
        parts = untested(len(blamed))
        never_sound = self._sound.status != LinkStatus.OK
        _copy(self._sound, parts, ~dropped)
        _copy(self._worst, parts, (blamed > 0) | (never_sound & ~dropped))
        unmarked = (blamed > 0) & (parts.status <= LinkStatus.OK)  # no one step could see it
        parts.status[unmarked] = blamed[unmarked]
        return parts


def _copy(source: Parts, target: Parts, rows: Bools) -> None:
    for column in fields(Parts):
        np.copyto(getattr(target, column.name), getattr(source, column.name), "unsafe", rows)


class GroupTable:
    """Each collective step's latest rows, and the earlier ones that went wrong."""

    def __init__(self) -> None:
        self._latest: dict[int, Sequence[CollectiveRow]] = {}
        self._bad: list[CollectiveRow] = []

    def add(self, step: int, rows: Sequence[CollectiveRow]) -> None:
        """Take in a step's rows."""
        bad = [row for row in self._latest.get(step, ()) if row.wrong or row.status != Status.OK]
        self._bad += bad[: MOST_OLD_GROUPS - len(self._bad)]
        self._latest[step] = rows

    def rows(self) -> tuple[CollectiveRow, ...]:
        """Return the rows kept."""
        return (*self._bad, *(row for rows in self._latest.values() for row in rows))
