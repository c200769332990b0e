"""What rank 0 and the other ranks say to each other, and how long each waits."""

from dataclasses import dataclass
from typing import Any

_GRACE_S = 8.0

WAIT = "wait"
"""Nothing to do; rank 0 is still there."""
SIT_OUT = "sit out"
LEAVE = "leave"


@dataclass(frozen=True)
class Order:
    """A method of the rank's `Agent` to call, or one of the words above."""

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


@dataclass(frozen=True)
class Reply:
    """The method's result, a `Failure`, or an `InputError` for rank 0 to raise."""

    value: Any
    signalled: bool = False


def patience_with_rank_s(timeout_s: float) -> float:
    """Return how long a live rank can take: padding and then the order may each run out of time."""
    return 2 * timeout_s + _GRACE_S


def patience_with_rank_0_s(timeout_s: float) -> float:
    """Return how long rank 0 can be silent: it may first have to give up on another rank."""
    return patience_with_rank_s(timeout_s) + timeout_s + _GRACE_S
