"""What a rank asks of a transport, in the order that it asks within a round.

A transport is a class that follows `Transport`, and `Collectives` too if it runs them. It is made from the
rank's `Binding`, and `topodiag.capabilities` registers it. `tcp.py` is the example to copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from topodiag.control.deadline import Deadline
from topodiag.schedule.collectives import Case
from topodiag.schedule.rounds import EXCHANGE


class TransferError(Exception):
    """The group's work failed. The transport is usable again after `disconnect`."""


class TransferTimeout(TransferError):
    """The deadline passed."""

    def __init__(self, deadline: Deadline) -> None:
        super().__init__(f"not done after {deadline.seconds:g} s")
        self.called_off = deadline.called_off


class SoftwareError(TransferError):
    """The work failed for a reason that cannot be the network's."""

    fix = ""


@dataclass(frozen=True)
class Member:
    """One rank as a member of its group, for one round."""

    op: str
    group: Sequence[int]
    """The group's ranks."""
    position: int
    profile: str
    serial: int
    """Differs for every round of a job, so that nothing left from another round can pass a check."""
    same_host: bool = False
    one_rail: bool = False
    """The group stands for its members' rail, which must then be what carries it."""
    source_port: int | None = None
    """The TCP or UDP port that this rank's packets must leave from, which steers them under ECMP."""

    @property
    def rank(self) -> int:
        """Return this rank's number."""
        return self.group[self.position]

    @property
    def peer(self) -> int:
        """Return the other rank of a pair. A group of one is its own peer."""
        return self.group[self.position - 1]

    @property
    def sends(self) -> bool:
        """Tell whether this rank of a pair sends."""
        return self.op == EXCHANGE or self.position == 0

    @property
    def receives(self) -> bool:
        """Tell whether this rank of a pair receives."""
        return self.op == EXCHANGE or self.position == 1


@dataclass(frozen=True)
class Load:
    """What a pair moves in each direction: `agg_iters` messages to a group, `iters` times."""

    size_bytes: int
    agg_iters: int = 1
    iters: int = 1
    graph_launches: int = 0
    """If set, the iterations are captured in a CUDA graph, which is launched this often."""
    check: bool = False
    padded: bool = False
    """Traffic goes on after the timed bytes, so that slower pairs are still measured under full load."""
    gbytes_per_s: float = 0.0
    """The pair's rate so far; 0 if unknown."""
    plant_wrong_byte: bool = False

    @property
    def messages(self) -> int:
        """Return how many messages are timed."""
        return self.agg_iters * self.iters * max(1, self.graph_launches)

    @property
    def total_bytes(self) -> int:
        """Return how many bytes are timed."""
        return self.size_bytes * self.messages

    def ring_bytes(self, limit_bytes: int) -> int:
        """Return the length of the buffer that the messages rotate through; all of it gets written."""
        slots = min(self.agg_iters * self.iters, max(1, limit_bytes // self.size_bytes))
        return slots * self.size_bytes


@dataclass(frozen=True)
class Readiness:
    """What a transport knows once it has started."""

    ring_limit_bytes: int
    """The most memory that it rotates through in each direction, unless one message is larger."""
    versions: tuple[tuple[str, str], ...] = ()
    settings: tuple[tuple[str, str], ...] = ()
    """The NCCL variables that it runs under."""
    overridden: tuple[str, ...] = ()
    """The site's variables that it changed, each as a phrase."""
    alone: bool = False
    """It ended the other profiles, to make room for this one."""


class Burst(NamedTuple):
    """Round trips that ran back to back."""

    seconds: list[float]
    """What each took."""
    cpu_wait_s: float | None
    """For all of them together; None where the kernel does not count it."""


class Transport(Protocol):
    """A way to move bytes within one group at a time. Any call may raise TransferError."""

    def prepare(self, profile: str, deadline: Deadline) -> Readiness:
        """Start whatever the profile needs."""

    def offer(self, member: Member, deadline: Deadline) -> Any:
        """Return what the other members need to reach this one."""

    def connect(self, offers: Sequence[Any], deadline: Deadline) -> None:
        """Make new connections, given each member's offer, and prove that they carry a byte."""

    def stage(self, load: Load, deadline: Deadline) -> None:
        """Fill the send buffer and poison the receive buffer."""

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load. Return the seconds that it took to arrive, which only a receiver knows."""

    def ping_pong(self, deadline: Deadline) -> Burst:
        """Time the staged exchange as round trips: the pair's second rank answers each message."""

    def pad(self, stop: Callable[[], bool], new_deadline: Callable[[], Deadline]) -> None:
        """After a padded load, keep the path busy until either end says stop."""

    def verify(self, deadline: Deadline) -> str | None:
        """Describe the wrong bytes received, if there are any."""

    def disconnect(self, broken: bool, deadline: Deadline) -> str | None:
        """Drop the connections, by force if `broken`. Return NCCL's log of them, if there is one."""

    def close(self) -> None:
        """Release everything."""


@runtime_checkable
class Steerable(Protocol):
    """A transport that sends from `Member.source_port`, so that its flows can be steered under ECMP."""

    def source(self) -> tuple[str, str | None] | None:
        """Return the IP address and the interface that its packets leave from; None if they have no one."""


@dataclass(frozen=True)
class Work:
    """`agg_iters` operations to a group, each on its own data, `iters` times."""

    case: Case
    size_bytes: int
    agg_iters: int = 1
    iters: int = 1
    graph_launches: int = 0
    """If set, the iterations are captured in a CUDA graph, which is launched this often."""
    stepwise: bool = False
    """Wait for each plain iteration or graph launch, and time it on the host, launch and all."""
    check: bool = False
    """Only for one iteration: in place, a second would work on the first one's result."""
    salt: int = 0
    """Chooses the data, so that nothing left from other work can pass the check."""
    plant_at_rank: int | None = None
    """The rank that spoils one element of its result, to show that the check can fail."""


@dataclass(frozen=True)
class Outcome:
    """What one member saw."""

    seconds: tuple[float, ...]
    """One time for all the work, or one for each step of it."""
    wrong: int = 0
    first_wrong: str = ""
    capture_s: float = 0.0


@runtime_checkable
class Collectives(Protocol):
    """The calls that come between a transport's `connect` and `disconnect`, for a collective."""

    def stage_work(self, work: Work, deadline: Deadline) -> None:
        """Fill the inputs and poison the outputs."""

    def run_work(self, deadline: Deadline) -> Outcome:
        """Start the staged work together with the other members; time it, and check it if it asks."""
