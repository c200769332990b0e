"""What a rank asks of a transport that runs collectives."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from topodiag.control.deadline import Deadline
from topodiag.schedule.cases import Case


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

    @property
    def operations(self) -> int:
        """Return how many operations are timed."""
        return self.agg_iters * self.iters * max(1, self.graph_launches)


@dataclass(frozen=True)
class Outcome:
    """What one member saw."""

    seconds: tuple[float, ...]
    """One figure for all the work, or one for each step of it."""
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
