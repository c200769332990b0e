"""Rank 0's handle on the ranks: it sends orders and gathers the replies, always against a deadline.

The first orders have the ranks describe their hosts. Like `phases`, this loads no heavy library.
"""

import gc
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from topodiag.control.deadline import Deadline
from topodiag.control.launcher import Signals, under_torchrun
from topodiag.control.protocol import Control, abort_after_output
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.probe.inventory import Inventory
from topodiag.runner.budget import Budget
from topodiag.runner.messages import CALL_OFF, LEAVE, SIT_OUT, WAIT, Failure, Hub, Order
from topodiag.runner.phases import Phases
from topodiag.runner.sizing import nccl_answer_timeout_s, reply_timeout_s
from topodiag.transport.nccl import NcclQueries
from topodiag.transport.worker import Worker

T = TypeVar("T")
_FLUSH_S = 1.0
_PING_S = 10.0
_LAST_WORDS_S = 0.5
_STALL_PING_S = 3.0
_FEWEST_RANKS_FOR_RELAYS = 256
_LONGEST_NEGLECT_S = 3.0
"""For this long, idle ranks get no word of a phase: less than the reporter's head start in `RankLoop`."""
_MOST_REPLIES_AT_A_LOOK = 64
"""Rank 0 may be timing a transfer of its own when it looks for failures."""
_OBJECTS_PER_RANK = 64
"""More than a round holds at once. Passes of the cycle collector within a round would free nothing."""


class Stall(Exception):
    """Ranks did not reply at all, though a failed transfer would have been replied to."""

    def __init__(self, ranks: Collection[int], phase: str, waited_s: float) -> None:
        super().__init__(ranks, phase, waited_s)
        self.ranks, self.phase, self.waited_s = sorted(ranks), phase, waited_s
        self.replies: Mapping[int, Any] = {}
        """Those that did come."""
        self.unheard: Collection[int] = ()
        """Ranks that had no part in the phase, and did not answer when they were asked afterwards."""


class OutOfTime(Exception):
    """A job with a budget was still at work when it had to stop. The text says at what."""


class Coordinator:
    """Rank 0's handle on all ranks, itself among them."""

    def __init__(
        self,
        control: Control,
        signals: Signals,
        startup_s: float,
        spare: Worker | None = None,
        queries: NcclQueries | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.control, self.signals, self.startup_s = control, signals, startup_s
        self.size, self.budget = control.size, budget
        gc.set_threshold(max(gc.get_threshold()[0], _OBJECTS_PER_RANK * self.size))
        self.stop_at = budget.ends_at - _LAST_WORDS_S if budget else math.inf
        """From then on, a call raises OutOfTime."""
        self._left_out: set[int] = set()
        self._phases = Phases(0, spare, self._is_called_off, queries)
        self._hub = Hub(control)
        self._others = list(range(1, control.size))
        self._timeout_s = startup_s
        self._order_s = 0.0
        """What it took to send one order, the last time."""
        self._spoke_at = time.monotonic()
        self._awaited: set[int] = set()
        self._replies: dict[int, Any] = {}
        self._group_of: Callable[[int], Collection[int]] | None = None
        self._called_off: set[int] = set()
        self._thread = BackgroundThread()
        self._task: Future[Any] | None = None
        self.inventories: list[Inventory] = []
        """By rank."""
        self._querying: Collection[int] = ()
        """The ranks that have started a query of NCCL."""
        self._phase_s: dict[str, float] = {}
        self._phase = "", 0.0
        """The latest, and when it began."""

    def gather_inventories(self, every_rank: bool = False) -> None:
        """Have every rank describe its host. From then on, one that stops can be named with it.

        Ranks beyond the GPUs look for themselves only if they may be active, as `every_rank` says all will.
        """
        replies = self.call("inventory", dict.fromkeys(range(self.size), ()), self.startup_s)
        self.inventories = [replies[rank] for rank in range(self.size)]
        known = self.inventories if every_rank else with_shared_views(self.inventories)
        needed = {inventory.rank: (True,) for inventory in known if not inventory.looked}
        late = self.call("inventory", needed, self.startup_s)
        self.inventories = [late.get(inventory.rank, inventory) for inventory in known]

    def start_nccl_queries(self) -> None:
        """Have NCCL describe each GPU, once, unless no NIC will be chosen: on one host, or without GPUs."""
        hosts = {rank.host for rank in self.inventories}
        with_gpus = {rank.host for rank in self.inventories if rank.gpus.visible}
        if not self._querying and len(hosts) > 1 and hosts == with_gpus:
            self._querying = asked = assign_queries(self.inventories)
            self.call("ask_nccl", {rank: (uuids,) for rank, uuids in asked.items()}, self.startup_s)

    def with_nccl_views(self) -> list[Inventory]:
        """Return the inventories, with NCCL's answers in those of the ranks that asked."""
        self.start_nccl_queries()
        orders = dict.fromkeys(self._querying, ())
        views = self.call("hear_nccl", orders, nccl_answer_timeout_s(self.startup_s))
        return [rank._replace(views=views.get(rank.rank, ())) for rank in self.inventories]

    def call(
        self,
        method: str,
        args: Mapping[int, tuple[Any, ...]],
        timeout_s: float,
        together: bool = False,
        group_of: Callable[[int], Collection[int]] | None = None,
    ) -> dict[int, Any]:
        """Have the ranks in `args` run a method of `Phases`; return each one's result or `Failure`.

        When a rank meets an error, the others that `group_of` gives for it stop waiting.
        """
        if not args:
            return {}
        if self._is_late():
            raise OutOfTime(f"before phase `{method}`")
        began = time.monotonic()
        heard_lately = began - self._spoke_at < min(_LONGEST_NEGLECT_S, timeout_s / 2)
        told = [rank for rank in args if rank] if heard_lately and timeout_s == self._timeout_s else None
        n_told = len(self._others if told is None else told)
        self._timeout_s, self._awaited, self._replies = timeout_s, set(args) - {0}, {}
        self._phase = method, began
        self._group_of, self._called_off = group_of, set()
        start = began + min(1.25 * self._order_s * n_told, _FLUSH_S) * together
        idle = Order(WAIT, timeout_s)

        def order_for(rank: int) -> Order:
            if rank not in args:
                return idle
            return Order(
                method, timeout_s, args[rank], max(0.0, start - time.monotonic()) if together else 0.0
            )

        self._scatter(order_for, told)
        self._order_s = (time.monotonic() - began) / max(1, n_told)
        if 0 in args:
            self._take(0, self._phases.execute(order_for(0)))
        deadline = Deadline(reply_timeout_s(timeout_s))
        self._phases.keep_padding(lambda: self._gather() or deadline.passed() or self._is_late())
        if not deadline.wait_for(lambda: self._gather() or self._is_late()):
            raise self._stall(method, deadline.seconds, args.keys())
        if self._is_late():  # rank 0's own part may have been called off, which is no failure
            waiting = f", with no reply yet from {self._name(self._awaited)}" if self._awaited else ""
            raise OutOfTime(f"in phase `{method}`{waiting}")
        self._phase_s[method] = self._phase_s.get(method, 0.0) + time.monotonic() - began
        replies, self._replies = self._replies, {}
        for reply in replies.values():
            if isinstance(reply, InputError):
                raise reply
        return replies

    def overdue(self) -> str:
        """Name the hosts whose replies are late, if any. Another thread may ask."""
        (phase, began), awaited = self._phase, self._awaited.copy()
        waited_s = time.monotonic() - began
        if not awaited or not self.inventories or waited_s < self._timeout_s + _STALL_PING_S:
            return ""
        return f"no reply from {self._name(awaited)} for {waited_s:.0f} s in phase `{phase}`"

    def take_phase_times(self) -> str:
        """Return, for the log, the time that each phase has taken since the last call."""
        times, self._phase_s = self._phase_s, {}
        return ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in times.items()) or "none"

    def keep(self, active: Collection[int]) -> None:
        """Let the other ranks sit out, and tell the active ones what to call rank 0 if it stops."""
        leader = f"rank 0 on {self.inventories[0].host}"
        staying = [rank for rank in self._others if rank in active]
        self._scatter(
            lambda rank: (
                Order(WAIT, self._timeout_s, (leader, rank == staying[0]))
                if rank in active
                else Order(SIT_OUT, self._timeout_s)
            )
        )
        self._others = staying
        if len(staying) >= _FEWEST_RANKS_FOR_RELAYS and not under_torchrun():  # its store joins only rank 0
            first: dict[str, int] = {}
            self._hub.relay_of = {
                rank: first.setdefault(self.inventories[rank].host, rank) for rank in staying
            }

    def leave_out(self, ranks: Collection[int]) -> None:
        """Go on after a stall without some ranks. Any that wakes will sit out, and is not listened to."""
        self._hub.send(ranks, lambda _: Order(SIT_OUT, self._timeout_s))
        self._left_out.update(ranks)
        self._others = [rank for rank in self._others if rank not in self._left_out]
        self._awaited -= self._left_out

    def while_busy(self, work: Callable[[], T]) -> T:
        """Do work of unknown length, meanwhile telling the other ranks that rank 0 has not stopped."""
        if self._task and not self._task.done():  # a signal cut the last wait short
            self._thread = BackgroundThread()
        self._task = outcome = self._thread.submit(work)
        while not wait([outcome], max(0.0, self._spoke_at + self._timeout_s - time.monotonic())).done:
            self._scatter(lambda _: Order(WAIT, self._timeout_s))
        return outcome.result()

    def end_job(self, status: int) -> None:
        """End the job: in good order if every rank is listening, and by force if not."""
        self._others = list(range(1, self.size))
        if self.budget:  # a launcher may give a status of its own to a job that is ended by force
            self.budget.status, self.stop_at = status, self.budget.ends_at - _LAST_WORDS_S
            self._awaited |= self._left_out
            Deadline(self._timeout_s).wait_for(lambda: self._left_out or self._gather() or self._is_late())
        if not self._awaited and not self.signals.received:
            # One that sat out may have stopped unseen, and would hold the job for ever.
            with suppress(Stall, OutOfTime):
                self.call("ping", dict.fromkeys(self._others, ()), min(self._timeout_s, _PING_S))
        if self._awaited or self.signals.received:
            abort_after_output(self.control, status)
        self._scatter(lambda _: Order(LEAVE, self._timeout_s))
        self._phases.close()
        self.control.close(status, self.startup_s)

    def _is_late(self) -> bool:
        return time.monotonic() >= self.stop_at

    def _name(self, ranks: Collection[int]) -> str:
        known = self.inventories
        return abridge(dict.fromkeys(known[rank].host if known else f"rank{rank}" for rank in sorted(ranks)))

    def _stall(self, phase: str, waited_s: float, asked: Collection[int]) -> Stall:
        """Describe a stall. The idle ranks' answers tell a silent host from a rank 0 that is cut off."""
        replies = dict(self._replies)
        stall = Stall(self._find_stalled(), phase, waited_s)
        self._awaited, self._group_of = set(self._others).difference(asked, stall.ranks), None
        self._hub.send(self._awaited, lambda _: Order("ping", self._timeout_s))
        Deadline(_STALL_PING_S).wait_for(self._gather)
        stall.replies, stall.unheard, self._awaited = replies, self._awaited, set(stall.ranks)
        return stall

    def _find_stalled(self) -> set[int]:
        """Tell a relay that has stopped from the ranks behind it, by asking each of them directly."""
        silent, relay_of = set(self._awaited), self._hub.relay_of
        if relay_of:
            self._hub.relay_of, self._group_of = {}, None
            self._awaited |= {relay_of[rank] for rank in silent if rank in relay_of}
            self._hub.send(self._awaited, lambda _: Order("ping", self._timeout_s))
            Deadline(_STALL_PING_S).wait_for(self._gather)
        self._awaited = self._awaited or silent
        return self._awaited

    def _scatter(self, order_for: Callable[[int], Order], only: Collection[int] | None = None) -> None:
        self._hub.send(self._others if only is None else only, order_for)
        Deadline(_FLUSH_S).wait_for(self.control.flushed)
        if only is None or len(only) == len(self._others):
            self._spoke_at = time.monotonic()

    def _gather(self, most: float = math.inf) -> bool:
        while self._awaited and most and (arrival := self._hub.poll()) is not None:
            rank, reply = arrival
            if rank in self._left_out:
                continue
            self._awaited.discard(rank)
            self._take(rank, reply.value)
            most -= 1
            if reply.signalled:
                self.signals.receive()
        return not self._awaited

    def _take(self, rank: int, result: Any) -> None:
        self._replies[rank] = result
        # Members that wait in vain run out of time together, and need not be told.
        if (
            isinstance(result, Failure)
            and not result.timed_out
            and self._group_of
            and rank not in self._called_off
        ):
            members = self._group_of(rank)
            self._called_off.update(members)
            others = (member for member in members if member not in (0, rank))
            self._hub.send(others, lambda _: Order(CALL_OFF, self._timeout_s))

    def _is_called_off(self) -> bool:
        self._gather(_MOST_REPLIES_AT_A_LOOK)
        return 0 in self._called_off or self._is_late()


class BackgroundThread:
    """A thread that never holds up an exit. It is reused: under some MPIs, each one that ends leaks."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue work for the thread."""
        outcome: Future[T] = Future()
        self._queue.put((work, outcome))
        return outcome

    def _serve(self) -> None:
        while True:
            self._do(*self._queue.get())

    def _do(self, work: Callable[[], T], outcome: Future[T]) -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)


def assign_queries(inventories: Sequence[Inventory]) -> dict[int, list[str]]:
    """Return the UUIDs of the GPUs that each rank asks about.

    Each GPU is asked about once by the ranks of a host that see the same NICs under the same settings.
    """
    alike = defaultdict(list)
    for rank in inventories:
        nics = tuple(nic.name for nic in rank.nics if nic.accessible)
        alike[rank.host, nics, rank.nccl_settings.get("NCCL_IB_HCA")].append(rank)
    asked: dict[int, list[str]] = defaultdict(list)
    for ranks in alike.values():
        seen_by = defaultdict(list)
        for rank in ranks:
            for gpu in rank.gpus.visible:
                seen_by[gpu.uuid or ""].append(rank.rank)
        for uuid, numbers in seen_by.items():
            asked[min(numbers, key=lambda number: len(asked.get(number, ())))].append(uuid)
    return dict(asked)


def with_shared_views(inventories: Sequence[Inventory]) -> list[Inventory]:
    """Give ranks that did not look their host's view, where those that did have a GPU each and see alike."""
    lookers = defaultdict(list)
    for inventory in inventories:
        if inventory.looked:
            lookers[inventory.host].append(inventory)
    views = {host: own[0] for host, own in lookers.items() if _suffice(own)}
    return [
        views[own.host]._replace(rank=own.rank) if not own.looked and own.host in views else own
        for own in inventories
    ]


def _suffice(lookers: Sequence[Inventory]) -> bool:
    """Tell whether these ranks can drive all that their host has."""
    return all(
        0 < len(rank.gpus.visible) <= len(lookers) and not rank.gpus.others and rank.nics == lookers[0].nics
        for rank in lookers
    )
