"""The orders that rank 0 sends, the replies that come back, and how both travel.

In a large job, rank 0 talks to one rank of each host, a relay, which passes orders on and collects the
replies. `Hub` and `Spoke` are the two ends, with or without a relay between them.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from topodiag.control.deadline import Deadline
from topodiag.control.protocol import Control
from topodiag.control.torch_store import Codec
from topodiag.core.split import Leg, LoadedLink
from topodiag.journal.records import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.gpus import Gpu, Gpus
from topodiag.probe.inventory import Inventory
from topodiag.probe.limits import CpuQuota
from topodiag.probe.nccl_view import Device, NcclView
from topodiag.probe.nics import Bond, GidChoice, Nic
from topodiag.probe.sysfs import Link, Pci
from topodiag.runner.path_evidence import Teardown
from topodiag.schedule.collectives import Case
from topodiag.transport.protocol import Load, Member, Outcome, Readiness, Work

WAIT = "wait"
"""Nothing to do; rank 0 is still there."""
CALL_OFF = "call off"
"""Give up the phase, if it still runs: another member of the group has failed."""
SIT_OUT = "sit out"
LEAVE = "leave"
NO_REPLY = frozenset((WAIT, CALL_OFF, SIT_OUT, LEAVE))

_FLUSH_S = 1.0
_LONGEST_HOLD_S = 0.1
"""A relay keeps replies back no longer than this: rank 0 must hear of a failure while others still wait."""


class Order(NamedTuple):
    """A method of the rank's `Phases` to call, or one of the words above."""

    method: str
    timeout_s: float
    args: tuple[Any, ...] = ()
    start_in_s: float = 0.0
    """Lets all ranks start together, however long it takes to tell them, with no shared clock."""


@dataclass(frozen=True)
class Failure:
    """Why a rank could not do its part."""

    reason: str
    timed_out: bool = False
    worker_stopped: bool = False
    called_off: bool = False


class Reply(NamedTuple):
    """The method's result, a `Failure`, or an `InputError` for rank 0 to raise."""

    value: Any
    signalled: bool = False


class RoundTrips(NamedTuple):
    """Seconds for one round trip."""

    median_s: float
    fast_s: float
    """The time that the fastest tenth kept to."""
    cpu_wait_s: float | None
    """How long this rank waited for a CPU in the usual burst; None where the kernel does not count it."""


_ORDERS = (Order, Binding, Member, Load, Work, Case)
_REPLIES = (Reply, Failure, Readiness, Outcome, RoundTrips, Teardown, Notice, Leg, LoadedLink)
_INVENTORY = (Inventory, CpuQuota, Gpus, Gpu, Nic, Bond, GidChoice, Pci, Link, NcclView, Device)
CODEC = Codec((*_ORDERS, *_REPLIES, *_INVENTORY))
"""Every class that an order or a reply may hold. Under torchrun, no other can be sent or built."""


class Batch(NamedTuple):
    """Orders for a host's ranks, or their replies."""

    rows: list[tuple[Any, ...]]
    """A rank, then the fields of its message. Plain tuples pickle several times as fast as any class."""

    def orders(self) -> dict[int, Order]:
        """Read it as orders, by rank."""
        return {row[0]: Order._make(row[1:]) for row in self.rows}

    def replies(self) -> list[tuple[int, Reply]]:
        """Read it as replies, each after its rank."""
        return [(row[0], Reply._make(row[1:])) for row in self.rows]


class Hub:
    """Rank 0's end."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self.relay_of: Mapping[int, int] = {}
        """A rank that is not listed is reached directly."""
        self._replies: deque[tuple[int, Reply]] = deque()

    def send(self, ranks: Iterable[int], order_for: Callable[[int], Order]) -> None:
        """Start sending each rank the order that `order_for(rank)` gives, at the last moment."""
        by_relay: dict[int, list[int]] = {}
        for rank in ranks:
            if (relay := self.relay_of.get(rank)) is None:
                self._control.send(rank, order_for(rank))
            else:
                by_relay.setdefault(relay, []).append(rank)
        for relay, own in by_relay.items():
            self._control.send(relay, Batch([(rank, *order_for(rank)) for rank in own]))

    def poll(self) -> tuple[int, Reply] | None:
        """Return the next reply that has arrived, after its rank."""
        if not self._replies and (arrival := self._control.poll()) is not None:
            self._replies.extend(arrival[1].replies() if isinstance(arrival[1], Batch) else [arrival])
        return self._replies.popleft() if self._replies else None


class Spoke:
    """Any other rank's end. A reply goes back the way that its order came."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._reply_to = 0
        self._awaited: set[int] = set()
        self._held: list[tuple[Any, ...]] = []
        self._held_since = 0.0

    def poll(self) -> Order | None:
        """Pass on what is for others, and return this rank's next order if it has arrived."""
        order = None
        while order is None and (arrival := self._control.poll()) is not None:
            source, message = arrival
            if isinstance(message, Reply):
                self._hold(source, message)
            elif isinstance(message, Batch):
                source, order = self._control.rank, self._pass_on(message)
            else:
                order = message
            if order and order.method not in NO_REPLY:
                self._reply_to = source
        self._release()
        return order

    def reply(self, reply: Reply) -> None:
        """Start sending the reply to the last order."""
        if self._reply_to == self._control.rank:
            self._hold(self._reply_to, reply)
            self._release()
        else:
            self._control.send(self._reply_to, reply)

    def _pass_on(self, batch: Batch) -> Order | None:
        orders = batch.orders()
        self._awaited.update(rank for rank, order in orders.items() if order.method not in NO_REPLY)
        own = orders.pop(self._control.rank, None)
        for rank, order in orders.items():
            self._control.send(rank, order)
        Deadline(_FLUSH_S).wait_for(self._control.flushed)
        return own

    def _hold(self, rank: int, reply: Reply) -> None:
        if not self._held:
            self._held_since = time.monotonic()
        self._held.append((rank, *reply))
        self._awaited.discard(rank)

    def _release(self) -> None:
        if self._held and (not self._awaited or time.monotonic() - self._held_since > _LONGEST_HOLD_S):
            self._control.send(0, Batch(self._held))
            self._held = []
