"""One round's groups, from connecting to parting. A group that fails drops out, and the rest go on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from topodiag.journal.notice import Notice
from topodiag.journal.records import Status
from topodiag.probe.seat import Seat
from topodiag.runner.crew import Crew
from topodiag.runner.orders import Failure
from topodiag.runner.witness import Parting
from topodiag.transport.protocol import Part, Readiness

_ROUNDS_PER_WORKER = 500
"""Workers then start afresh, so that whatever NCCL or a plugin keeps of each communicator cannot pile up."""


@dataclass(eq=False)
class Group:
    """Ranks that work together for a round, and how it is going."""

    seats: tuple[Seat, ...]
    profile: str
    status: Status = Status.OK
    trouble: list[str] = field(default_factory=list)
    path: str | None = None

    @cached_property
    def ranks(self) -> Sequence[int]:
        """Return the members' ranks: as a range if they are one, since each member is sent them all."""
        ranks = tuple(seat.rank for seat in self.seats)
        spaced = range(ranks[0], ranks[-1] + 1, max(1, ranks[1] - ranks[0]) if len(ranks) > 2 else 1)
        return spaced if len(ranks) > 2 and tuple(spaced) == ranks else ranks

    @cached_property
    def same_host(self) -> bool:
        """Tell whether all members are on one host."""
        return all(seat.host == self.seats[0].host for seat in self.seats)


@dataclass
class Workers:
    """What lasts from one meeting to the next."""

    crew: Crew
    ready: dict[tuple[int, str], Readiness] = field(default_factory=dict)
    """By rank and profile."""
    serial: int = 0
    first_log: str | None = None
    """NCCL's own log of the first group that had one."""

    def start(self, profiles: Mapping[int, str]) -> dict[int, Failure]:
        """Start each rank's profile unless it is running; return the failures."""
        needed = {rank: (profile,) for rank, profile in profiles.items() if (rank, profile) not in self.ready}
        replies = self.crew.call("prepare", needed, self.crew.startup_s)
        failures = {rank: reply for rank, reply in replies.items() if isinstance(reply, Failure)}
        ended = failures.keys() | {r for r in replies.keys() - failures.keys() if replies[r].alone}
        self.ready = {key: readiness for key, readiness in self.ready.items() if key[0] not in ended}
        self.ready |= {(rank, profiles[rank]): replies[rank] for rank in replies.keys() - failures.keys()}
        return failures


class Meeting:
    """Groups with new connections. Call `connect` first and `part` last."""

    def __init__(self, workers: Workers, op: str, groups: Sequence[Group], timeout_s: float) -> None:
        self._workers, self._op, self.groups, self.timeout_s = workers, op, groups, timeout_s
        self._begun: list[Group] = []
        self.notices: list[Notice] = []

    @property
    def live(self) -> list[Group]:
        """Return the groups that have not failed."""
        return [group for group in self.groups if group.status == Status.OK]

    def connect(self) -> None:
        """Start the workers that are needed, pass the offers round, and connect."""
        workers = self._workers
        workers.serial += 1
        if workers.serial % _ROUNDS_PER_WORKER == 0:
            workers.ready.clear()
        failures = workers.start({seat.rank: group.profile for group in self.groups for seat in group.seats})
        for group in self.groups:
            self._note_failures(group, "prepare", failures)
        self._begun = self.live
        offers = self.each("offer", self.live, lambda group, position: (self._part(group, position),))
        self._confirm_ids({group: made[0] for group, made in offers.items() if isinstance(made[0], bytes)})
        # Only the members of a pair need each other's offers.
        self.each("connect", self.live, lambda group, _: (offers[group][:2],))

    def each(
        self,
        method: str,
        groups: Sequence[Group],
        args: Callable[[Group, int], tuple[Any, ...]] = lambda *_: (),
        together: bool = False,
    ) -> dict[Group, list[Any]]:
        """Give every member an order with `args(group, position)`; return the surviving groups' replies."""
        orders = {seat.rank: args(group, at) for group in groups for at, seat in enumerate(group.seats)}
        replies = self._workers.crew.call(method, orders, self.timeout_s, together)
        for group in groups:
            self._note_failures(group, method, replies)
        return {g: [replies[seat.rank] for seat in g.seats] for g in groups if g.status == Status.OK}

    def part(self, retire: bool = False) -> dict[int, Parting]:
        """Disconnect, by force after a failure or to `retire` the workers; return what each rank saw."""
        workers = self._workers
        witness = self._begun[0].seats[0].rank if self._begun and workers.first_log is None else None
        orders = {
            seat.rank: (retire or group.status != Status.OK, seat.rank == witness)
            for group in self._begun
            for seat in group.seats
        }
        partings: dict[int, Parting] = workers.crew.call("disconnect", orders, self.timeout_s)
        for group in self._begun:
            for seat in group.seats:
                parting = partings[seat.rank]
                workers.first_log = workers.first_log or parting.log
                self.notices += parting.notices
                if parting.broken:
                    del workers.ready[seat.rank, group.profile]
                if parting.warning and group.status != Status.OK:
                    group.trouble.append(f"NCCL on {seat.label}: {parting.warning}")
            paths = dict.fromkeys(filter(None, (partings[seat.rank].path for seat in group.seats)))
            group.path = " / ".join(paths) or None
        return partings

    def _confirm_ids(self, nccl_ids: Mapping[Group, bytes]) -> None:
        """Have every member show its NCCL id. A wrong one would hang, and pass for a dead link."""
        for group, held in self.each("hold", list(nccl_ids), lambda group, _: (nccl_ids[group],)).items():
            for seat, nccl_id in zip(group.seats, held, strict=True):
                if nccl_id != nccl_ids[group]:
                    raise RuntimeError(
                        f"rank {seat.rank} holds another NCCL id than rank {group.ranks[0]} made"
                    )

    def _part(self, group: Group, position: int) -> Part:
        return Part(self._op, group.ranks, position, group.profile, self._workers.serial, group.same_host)

    def _note_failures(self, group: Group, phase: str, replies: Mapping[int, Any]) -> None:
        for seat in group.seats:
            if not isinstance(failure := replies.get(seat.rank), Failure):
                continue
            group.trouble.append(f"{seat.label}, in phase `{phase}`: {failure.reason}")
            if phase in ("offer", "hold", "connect"):
                group.status = Status.NO_CONNECTION
            elif group.status != Status.FAILED:  # an error says more than the partner's wait for it
                group.status = Status.TIMED_OUT if failure.timed_out else Status.FAILED
            if failure.worker_stopped:
                self.notices.append(stall_notice(seat, phase, failure.reason))


def stall_notice(seat: Seat, phase: str, how: str) -> Notice:
    """Name a rank that stopped."""
    message = f"rank {seat.rank} on {seat.host} stalled in phase `{phase}`: {how}"
    action = f"look at the process, the kernel log and the management network of {seat.host}"
    return Notice("fail", "stall", seat.label, message, action)
