"""What the user chose for a measurement, and the deadlines that follow from it.

A rank times its own phase with `control.deadline`, and replies with a failure when the time is up.
Rank 0 waits longer than that for the reply, and the ranks longer still for rank 0's next order.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from topodiag.errors import InputError
from topodiag.units import parse_duration

DEFAULT_TIMEOUT_S = 30.0
_DEFAULT_STARTUP_S = 300.0
_LEAST_STARTUP_S = 30.0
_LONGEST_ANSWER_S = 90.0
_GRACE_S = 8.0


@dataclass(frozen=True)
class Settings:
    """How pairs and groups are measured. `None` leaves the choice to `sizing`, by the link's speed."""

    sizes: tuple[int, ...] = ()
    """Message sizes in bytes, ascending. The verdict rests on the last."""
    iters: int | None = None
    agg_iters: int = 1
    warmup_iters: int | None = None
    graph_launches: int = 0
    check: bool = True
    timeout_s: float | None = None
    plant_wrong_byte: int | None = None
    """The rank that sends one wrong byte, to show that the check can fail."""
    ping_pong: bool = False
    """Time round trips of the last size, in place of bandwidth."""


def parse_timeout(text: str) -> float:
    """Read bare seconds, or a duration such as `2m`."""
    seconds = parse_duration(text + "s" if text[-1:].isdigit() else text)
    if seconds <= 0:
        raise InputError("a deadline must be more than 0 seconds")
    return seconds


def flag_words(argv: Sequence[str]) -> list[str]:
    """Return a command line with each `--flag=value` as two words, for ranks that do not parse it."""
    return [part for word in argv for part in word.split("=", 1)]


def startup_timeout_s(argv: Sequence[str]) -> float:
    """Return the deadline for starting MPI and CUDA, which ranks need before rank 0 has parsed anything."""
    words = flag_words(argv)
    with suppress(ValueError, IndexError, InputError):
        return max(_LEAST_STARTUP_S, 4 * parse_timeout(words[words.index("--timeout") + 1]))
    return _DEFAULT_STARTUP_S


def nccl_answer_timeout_s(startup_s: float) -> float:
    """Return how long NCCL may take to describe a host, before sysfs alone decides."""
    return min(startup_s, _LONGEST_ANSWER_S)


def round_timeout_s(settings: Settings, size_bytes: int, gbytes_per_s: float) -> float:
    """Return the user's deadline, or else one that the work they asked for fits in several times."""
    if settings.timeout_s is not None:
        return settings.timeout_s
    groups = max((settings.iters or 1) * max(1, settings.graph_launches), settings.warmup_iters or 0)
    return max(DEFAULT_TIMEOUT_S, 5 * groups * settings.agg_iters * size_bytes / (gbytes_per_s * 1e9))


def collective_timeout_s(settings: Settings, n_members: int) -> float:
    """Return the user's deadline, or else one that grows with the largest group.

    NCCL takes minutes to connect thousands of ranks, and connects again for each algorithm.
    """
    doublings = (n_members - 1).bit_length()
    return settings.timeout_s or DEFAULT_TIMEOUT_S * max(1, doublings - 2)


def reply_timeout_s(timeout_s: float) -> float:
    """Return how long a live rank can take: padding and then the order may each run out of time."""
    return 2 * timeout_s + _GRACE_S


def order_timeout_s(timeout_s: float) -> float:
    """Return how long rank 0 can be silent: it may first have to give up on another rank."""
    return reply_timeout_s(timeout_s) + timeout_s + _GRACE_S
