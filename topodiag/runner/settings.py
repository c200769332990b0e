"""What the user chose for a measurement. `None` leaves the choice to the link's speed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from topodiag.errors import InputError
from topodiag.units import parse_duration

DEFAULT_TIMEOUT_S = 30.0
_DEFAULT_STARTUP_S = 300.0
_LEAST_STARTUP_S = 30.0


@dataclass(frozen=True)
class Settings:
    """How pairs are measured."""

    sizes: tuple[int, ...] = ()
    """Message sizes in bytes, ascending. The last is the one judged."""
    iters: int | None = None
    agg_iters: int = 1
    warmup_iters: int | None = None
    graph_launches: int = 0
    check: bool = True
    timeout_s: float | None = None
    plant_wrong_byte: int | None = None
    """The rank that sends one wrong byte, to show that the check can fail."""


def parse_timeout(text: str) -> float:
    """Read bare seconds, or a duration such as `2m`."""
    seconds = parse_duration(text + "s" if text[-1:].isdigit() else text)
    if seconds <= 0:
        raise InputError("a deadline must be more than 0 seconds")
    return seconds


def startup_timeout_s(argv: Sequence[str]) -> float:
    """Return the deadline for starting MPI and CUDA, which ranks need before rank 0 has parsed anything."""
    words = [part for word in argv for part in word.split("=", 1)]
    with suppress(ValueError, IndexError, InputError):
        return max(_LEAST_STARTUP_S, 4 * parse_timeout(words[words.index("--timeout") + 1]))
    return _DEFAULT_STARTUP_S
