"""What probes with a rising TTL showed of the paths between endpoints, as the journal keeps it.

`traced.py` turns these addresses into cables.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from ipaddress import ip_address
from typing import Any, Self

import numpy as np

from topodiag.arrays import Bools, Ints, highest, lowest

SILENT = -1
COLUMNS = ("src", "dst", "port", "peer_port", "length")


def route_keys(src: Ints, dst: Ints, port: Ints | int) -> Ints:
    """Return a number for each route, which sorts those of one pair together."""
    return np.asarray((src.astype(np.int64) << 21 | dst) << 16 | port)


@dataclass(frozen=True, eq=False)
class Traceroutes:
    """A row for each route: one direction of a connection, whose two source ports decide its hash."""

    src: Ints
    dst: Ints
    port: Ints
    peer_port: Ints
    length: Ints
    """How many switches lie on the way; 0 where that is not known."""
    answers: Ints = field(default_factory=lambda: np.zeros((0, 0), np.int32))
    """A column for each switch after the sender's own leaf: its place in `addresses`, or SILENT."""
    addresses: tuple[str, ...] = ()
    """In numerical order."""
    transport: str = ""
    """Whose packets the probes were made like, and which then ran over these routes."""
    again: bool = False
    """They were traced a second time, after the load."""

    def __len__(self) -> int:
        return len(self.src)

    @cached_property
    def keys(self) -> Ints:
        """Return each row's `route_keys`."""
        return route_keys(self.src, self.dst, self.port)

    @cached_property
    def is_middle(self) -> Bools:
        """Tell which of `answers` are of switches between the two leaves."""
        return np.asarray(np.arange(self.answers.shape[1]) < self.length[:, None] - 2)

    @cached_property
    def last(self) -> Ints:
        """Return the far leaf's answer; SILENT too where the route stays under one leaf."""
        rows, last = np.flatnonzero(self.length > 1), np.full(len(self), SILENT)
        last[rows] = self.answers[rows, self.length[rows] - 2]
        return last

    @cached_property
    def whole(self) -> Bools:
        """Tell which routes leave their leaf, and were answered by every switch."""
        return np.asarray((self.length > 1) & ((self.answers != SILENT).sum(axis=1) == self.length - 1))

    def changed(self, with_last: bool = False) -> int:
        """Count the routes that were traced more than once, with different answers."""
        keys, route = np.unique(self.keys, return_inverse=True)
        changed = np.zeros(len(keys), bool)
        for column, counts in zip(self.answers.T, self.is_middle.T | with_last, strict=True):
            heard = counts & (column != SILENT)
            changed |= highest(route[heard], column[heard], len(keys)) > lowest(
                route[heard], column[heard], len(keys)
            )
        return int(changed.sum())

    def to_repeat(self, rows: Ints) -> Self:
        """Return some rows without their answers."""
        return type(self)(*(getattr(self, name)[rows] for name in COLUMNS))

    def with_answers(self, paths: Sequence[Sequence[str | None] | None]) -> Self:
        """Return the rows with each one's answers, or None where not even its length is known."""
        addresses = by_value({address for path in paths for address in path or () if address})
        place = {None: SILENT} | {address: i for i, address in enumerate(addresses)}
        length = np.array([0 if path is None else len(path) + 1 for path in paths], np.int32)
        answers = np.full((len(paths), max(length.max(initial=0) - 1, 1)), SILENT, np.int32)
        heard = [place[address] for path in paths for address in path or ()]
        answers[np.arange(answers.shape[1]) < length[:, None] - 1] = heard
        return replace(self, length=length, answers=answers, addresses=addresses)

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of all the tables, with the first one's other fields."""
        if len(tables) == 1:
            return tables[0]
        addresses = by_value({address for table in tables for address in table.addresses})
        place, width = {a: i for i, a in enumerate(addresses)}, max(t.answers.shape[1] for t in tables)
        answers = [
            np.pad(
                np.array([*(place[a] for a in table.addresses), SILENT], np.int32)[table.answers],
                ((0, 0), (0, width - table.answers.shape[1])),
                constant_values=SILENT,
            )
            for table in tables
        ]
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(t, name) for t in tables]) for name in COLUMNS
        }
        return replace(tables[0], **columns, answers=np.concatenate(answers), addresses=addresses)


def by_value(addresses: set[str]) -> tuple[str, ...]:
    """Sort IP addresses numerically. Raise ValueError for any other text."""
    return tuple(sorted(addresses, key=lambda text: int(ip_address(text))))
