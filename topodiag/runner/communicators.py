"""One round's communicators, from connecting to teardown. A group that fails drops out; the rest go on."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from topodiag.capabilities import capabilities
from topodiag.journal.records import Notice, Status
from topodiag.probe.binding import Binding
from topodiag.runner.dispatch import Coordinator
from topodiag.runner.messages import Failure
from topodiag.runner.path_evidence import Cause, Teardown, software_notice
from topodiag.runner.sizing import DEFAULT_TIMEOUT_S
from topodiag.schedule.collectives import COLLECTIVE
from topodiag.schedule.rounds import LOCAL
from topodiag.transport.protocol import Member, Readiness

_log = logging.getLogger(__name__)
_MOST_TROUBLES_LOGGED = 4
_ROUNDS_PER_WORKER = 500
"""Workers then start afresh, so that whatever NCCL or a plugin keeps of each communicator cannot pile up."""


class Trouble(NamedTuple):
    """One member's account of its group's failure."""

    text: str
    only_waited: bool = False
    """It met no error, and its deadline passed."""
    from_nccl: bool = False


@dataclass(eq=False)
class Group:
    """Ranks that work together for a round, and how it is going."""

    bindings: tuple[Binding, ...]
    profile: str
    status: Status = Status.OK
    troubles: list[Trouble] = field(default_factory=list)
    path: str | None = None
    one_rail: bool = False
    left_out: bool = False
    """Its outcome is no evidence about the network, so it gets no row in the journal."""
    port_down: bool = False
    strayed: bool = False
    """It finished, but not over the path intended."""
    source_ports: tuple[int, int] | None = None
    """Of a pair that is steered."""

    @cached_property
    def ranks(self) -> Sequence[int]:
        """Return the members' ranks: as a range if they are one, since each member is sent them all."""
        ranks = tuple(binding.rank for binding in self.bindings)
        spaced = range(ranks[0], ranks[-1] + 1, max(1, ranks[1] - ranks[0]) if len(ranks) > 2 else 1)
        return spaced if len(ranks) > 2 and tuple(spaced) == ranks else ranks

    @cached_property
    def same_host(self) -> bool:
        """Tell whether all members are on one host."""
        return all(binding.host == self.bindings[0].host for binding in self.bindings)

    @property
    def crosses_network(self) -> bool:
        """Tell whether its traffic should leave by a NIC."""
        return self.profile != LOCAL and not self.same_host


@dataclass
class Workers:
    """What lasts from one round to the next: the worker processes that are running."""

    coordinator: Coordinator
    transport: str = ""
    timeout_s: float = DEFAULT_TIMEOUT_S
    planes: dict[int, int] = field(default_factory=dict)
    """The plane that each rank is bound in."""
    ready: dict[tuple[int, str], Readiness] = field(default_factory=dict)
    """By rank and profile."""
    serial: int = 0
    first_log: str | None = None
    """NCCL's own log of the first group that failed, or else of the first that had one."""
    has_failure_log: bool = False

    def bind(self, bindings: Iterable[Binding]) -> None:
        """Give ranks these bindings, unless they have them. One that changes plane loses its workers."""
        new = {
            binding.rank: binding for binding in bindings if self.planes.get(binding.rank) != binding.plane
        }
        if new:
            orders = {rank: (binding, self.transport) for rank, binding in new.items()}
            self.coordinator.call("bind", orders, self.timeout_s)
            self.planes |= {rank: binding.plane for rank, binding in new.items()}
            self.ready = {key: readiness for key, readiness in self.ready.items() if key[0] not in new}

    def start(self, profiles: Mapping[int, str]) -> dict[int, Failure]:
        """Start each rank's profile unless it is running; return the failures."""
        needed = {rank: (profile,) for rank, profile in profiles.items() if (rank, profile) not in self.ready}
        replies = self.coordinator.call("prepare", needed, self.coordinator.startup_s)
        failures = {rank: reply for rank, reply in replies.items() if isinstance(reply, Failure)}
        ended = failures.keys() | {r for r in replies.keys() - failures.keys() if replies[r].alone}
        self.ready = {key: readiness for key, readiness in self.ready.items() if key[0] not in ended}
        self.ready |= {(rank, profiles[rank]): replies[rank] for rank in replies.keys() - failures.keys()}
        return failures


class Communicators:
    """A new communicator for each group. Call `connect` first and `close` last."""

    def __init__(self, workers: Workers, op: str, groups: Sequence[Group], timeout_s: float) -> None:
        self._workers, self._op, self.groups, self.timeout_s = workers, op, groups, timeout_s
        self._begun: list[Group] = []
        self._group_of = {binding.rank: group for group in groups for binding in group.bindings}
        self._erred: int | None = None
        self._stalled: set[str] = set()
        self.notices: list[Notice] = []

    @property
    def live(self) -> list[Group]:
        """Return the groups that have not failed."""
        return [group for group in self.groups if not group.status]

    def connect(self) -> None:
        """Start the workers that are needed, pass the offers round, and connect."""
        workers = self._workers
        workers.serial += 1
        if workers.serial % _ROUNDS_PER_WORKER == 0:
            workers.ready.clear()
        if capabilities(workers.transport).uses_nccl:  # no other has planes
            workers.bind(binding for group in self.groups for binding in group.bindings)
        failures = workers.start(
            {binding.rank: group.profile for group in self.groups for binding in group.bindings}
        )
        for rank, failure in failures.items():
            self._note_no_worker(self._group_of[rank], rank, failure)
        self._begun = self.live
        offers = self.each("offer", self.live, lambda group, position: (self._member(group, position),))
        if self._op == COLLECTIVE:
            self._confirm_ids({g: made[0] for g, made in offers.items() if isinstance(made[0], bytes)})
        # Only the members of a pair need each other's offers.
        self.each("connect", self.live, lambda group, _: (offers[group][:2],))
        if capabilities(workers.transport).uses_verbs:
            self.each("greet", self.live)

    def each(
        self,
        method: str,
        groups: Sequence[Group],
        args: Callable[[Group, int], tuple[Any, ...]] = lambda *_: (),
        together: bool = False,
    ) -> dict[Group, list[Any]]:
        """Give every member an order with `args(group, position)`; return the surviving groups' replies."""
        orders = {rank: args(group, at) for group in groups for at, rank in enumerate(group.ranks)}
        # Only rank 0 can end a wait early: a member that has failed can tell nobody else.
        replies = self._workers.coordinator.call(
            method, orders, self.timeout_s, together, lambda rank: self._group_of[rank].ranks
        )
        failures = {rank: reply for rank, reply in replies.items() if isinstance(reply, Failure)}
        for group in dict.fromkeys(self._group_of[rank] for rank in sorted(failures)):
            self._note_failures(group, method, failures)
        return {g: [replies[rank] for rank in g.ranks] for g in groups if not g.status}

    def close(self, retire: bool = False) -> dict[int, Teardown]:
        """Disconnect, by force after a failure or to `retire` the workers; return what each rank saw."""
        workers = self._workers
        log_rank = None
        if self._erred is not None and not workers.has_failure_log:
            log_rank, workers.has_failure_log = self._erred, True
        elif self._begun and workers.first_log is None:
            log_rank = self._begun[0].bindings[0].rank
        orders = {
            binding.rank: (group.status != Status.OK, retire, binding.rank == log_rank)
            for group in self._begun
            for binding in group.bindings
        }
        teardowns: dict[int, Teardown] = workers.coordinator.call("disconnect", orders, self.timeout_s)
        if log_rank is not None:
            workers.first_log = teardowns[log_rank].log or workers.first_log
        for group in self._begun:
            self._take_teardowns(group, [teardowns[binding.rank] for binding in group.bindings])
        _log.debug("phases, each within %g s: %s", self.timeout_s, workers.coordinator.take_phase_times())
        if failed := [group for group in self.groups if group.status != Status.OK]:
            first = "; ".join(trouble.text for trouble in failed[0].troubles[:_MOST_TROUBLES_LOGGED])
            _log.info("%d of %d groups failed; the first: %s", len(failed), len(self.groups), first)
        return teardowns

    def _take_teardowns(self, group: Group, seen: Sequence[Teardown]) -> None:
        cause = max(teardown.cause for teardown in seen)
        group.left_out = cause in (Cause.LIKELY_SOFTWARE, Cause.SOFTWARE)
        group.port_down = cause == Cause.PORT_DOWN
        group.path = " / ".join(dict.fromkeys(filter(None, (teardown.path for teardown in seen)))) or None
        for binding, teardown in zip(group.bindings, seen, strict=True):
            self.notices += teardown.notices
            group.strayed |= any(notice.level == "incomplete" for notice in teardown.notices)
            if teardown.reason and teardown.cause == cause and binding.label not in self._stalled:
                self.notices.append(teardown.reason)
            if teardown.broken:
                del self._workers.ready[binding.rank, group.profile]
            if teardown.warning:
                group.troubles.append(Trouble(f"NCCL on {binding.label}: {teardown.warning}", from_nccl=True))

    def _confirm_ids(self, nccl_ids: Mapping[Group, bytes]) -> None:
        """Have every member show its NCCL id. A wrong one would hang, and pass for a dead link."""
        for group, held in self.each("hold", list(nccl_ids), lambda group, _: (nccl_ids[group],)).items():
            for binding, nccl_id in zip(group.bindings, held, strict=True):
                if nccl_id != nccl_ids[group]:
                    raise RuntimeError(
                        f"rank {binding.rank} holds another NCCL id than rank {group.ranks[0]} made"
                    )

    def _member(self, group: Group, position: int) -> Member:
        return Member(
            self._op,
            group.ranks,
            position,
            group.profile,
            self._workers.serial,
            group.same_host,
            group.one_rail,
            group.source_ports[position] if group.source_ports else None,
        )

    def _note_no_worker(self, group: Group, rank: int, failure: Failure) -> None:
        label = next(binding.label for binding in group.bindings if binding.rank == rank)
        group.status, group.left_out = Status.FAILED, True
        group.troubles.append(_trouble(label, "prepare", failure))
        fix = "Check its GPU with nvidia-smi, and dmesg for an Xid."
        self.notices.append(software_notice(label, f"its worker did not start ({failure.reason})", fix))

    def _note_failures(self, group: Group, phase: str, replies: Mapping[int, Any]) -> None:
        for binding in group.bindings:
            if not isinstance(failure := replies.get(binding.rank), Failure):
                continue
            if not failure.called_off:
                group.troubles.append(_trouble(binding.label, phase, failure))
                self._erred = binding.rank if self._erred is None else self._erred
            if phase in ("offer", "hold", "connect", "greet"):
                group.status = Status.NO_CONNECTION
            elif group.status != Status.FAILED:  # an error says more than the partner's wait for it
                group.status = Status.TIMED_OUT if failure.timed_out else Status.FAILED
            if failure.worker_stopped:
                self._stalled.add(binding.label)
                self.notices.append(stall_notice(binding, phase, failure.reason))


def _trouble(label: str, phase: str, failure: Failure) -> Trouble:
    only_waited = failure.timed_out and not failure.worker_stopped
    return Trouble(f"{label}, in phase `{phase}`: {failure.reason}", only_waited)


def stall_notice(binding: Binding, phase: str, how: str) -> Notice:
    """Name a rank that stopped."""
    message = f"rank {binding.rank} on {binding.host} stalled in phase `{phase}`: {how}"
    action = f"look at the process, the kernel log and the management network of {binding.host}"
    return Notice("fail", "stall", binding.label, message, action)
