"""What the user chose for a measurement, and the deadlines, sizes and counts that follow from it.

A rank times its own phase with `control.deadline`, and replies with a failure when the time is up.
Rank 0 waits longer than that for the reply, and the ranks longer still for rank 0's next order.

Sizes and counts are chosen so that a round is timed for as long as an accurate rate needs, on any link.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from topodiag.errors import InputError
from topodiag.transport.protocol import Load
from topodiag.units import parse_duration

DEFAULT_TIMEOUT_S = 30.0
_DEFAULT_STARTUP_S = 300.0
_LEAST_STARTUP_S = 30.0
_LONGEST_ANSWER_S = 90.0
_GRACE_S = 8.0


@dataclass(frozen=True)
class Settings:
    """How pairs and groups are measured. `None` leaves the choice to the link's speed."""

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


# Deadlines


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


# Sizes and counts


_log = logging.getLogger(__name__)
LONGEST_ROUND_S = 1.0
SHORTEST_ROUND_S = 0.2
_ENOUGH_BYTES = 2**25
"""Beside this many, what buffers and a shaper's burst let through early is under 1%."""
_LEAST_SHARE_OF_BYTES = 1 / 3
"""Of the usual pair's, unless a slow pair would then hold up the round more than `_MOST_STRETCH` times."""
_MOST_STRETCH = 4
SETTLED_WITHIN = 0.05
SWEEP_POINT_S = 0.1
TRIAL_S = 0.04
"""A trial this long gives a pair's rate well enough to size its work."""
SHARED_TRIAL_S = 0.3
"""Ranks that share a GPU wait for their turn on it, which can take longer than `TRIAL_S`."""
FIRST_TRIAL_BYTES = 2**18
_FEWEST_GROUPS = 4
_FEWEST_SHARED_GROUPS = 0.5
"""Ranks that share a GPU wait their turn on it at the end of every group, so they get just one."""
_MOST_ITERS = 10_000
_MOST_CAPTURED_ITERS = 1_000
_WARMUP_ITERS = 5
_NEVER_SATURATING_BYTES = 2**16
_ALWAYS_SATURATING_BYTES = 2**25
"""nccl-tests' default size, which people will ask for on NVLink too."""
_SATURATING_S = 250e-6
"""A group that takes less than this on the wire measures launch latency as much as bandwidth."""


@dataclass(frozen=True)
class Pace:
    """What the rounds so far have shown of a profile's pairs."""

    gbytes_per_s: float
    """Their usual rate. It is set once, so that all pairs get the same sizes."""
    settled: bool
    """The usual pair's last two readings agreed, so timing it for longer would not change its rate."""

    @property
    def least_s(self) -> float:
        """Return the shortest time that gives an accurate measurement at this rate."""
        return min(max(SHORTEST_ROUND_S, _ENOUGH_BYTES / self.gbytes_per_s / 1e9), LONGEST_ROUND_S)

    @property
    def round_s(self) -> float:
        """Return how long to time a round."""
        return self.least_s if self.settled else LONGEST_ROUND_S

    def round_s_for(self, trial_gbytes_per_s: float) -> float:
        """Return how long to time one pair: longer, if its trial was far slower than the usual pair.

        One lost packet can stall a trial. The pair would then be given so few bytes that those which buffers
        let through early could put it over its line rate.
        """
        stretch = _LEAST_SHARE_OF_BYTES * self.gbytes_per_s / trial_gbytes_per_s
        return self.round_s * min(max(1.0, stretch), _MOST_STRETCH)


def message_sizes(
    settings: Settings,
    gbytes_per_s: float,
    ring_limit_bytes: int,
    shared_gpu: bool = False,
    round_s: float = LONGEST_ROUND_S,
) -> tuple[int, ...]:
    """Return the user's sizes, or else the largest power of two that gives a round several groups."""
    if settings.sizes:
        _log.debug("messages of %s bytes, as asked", ", ".join(map(str, settings.sizes)))
        return settings.sizes
    longest_s = round_s / (_FEWEST_SHARED_GROUPS if shared_gpu else _FEWEST_GROUPS)
    by_time = gbytes_per_s * 1e9 * longest_s / settings.agg_iters
    by_memory = ring_limit_bytes / max(4, settings.agg_iters)
    size_bytes = 1 << max(1, int(min(by_time, by_memory))).bit_length() - 1
    limit = f"{longest_s:g} s for a group" if by_time < by_memory else "the buffers"
    _log.debug(
        "messages of %d bytes: trials gave %.3g GB/s, and the limit is %s", size_bytes, gbytes_per_s, limit
    )
    return (size_bytes,)


def trial_load(total_bytes: float, ring_limit_bytes: int, gbytes_per_s: float) -> Load:
    """Return an untimed load of about `total_bytes`."""
    size_bytes = int(min(total_bytes, ring_limit_bytes // 4))
    return Load(size_bytes, iters=round(total_bytes / size_bytes), gbytes_per_s=gbytes_per_s)


def fitted_load(settings: Settings, size_bytes: int, gbytes_per_s: float, budget_s: float) -> Load:
    """Return one group of messages, small enough for a slow link to finish before the timeout."""
    fitting_bytes = budget_s * gbytes_per_s * 1e9 / settings.agg_iters / max(1, settings.graph_launches)
    size_bytes = max(1, min(size_bytes, int(fitting_bytes)))
    return Load(size_bytes, settings.agg_iters, gbytes_per_s=gbytes_per_s)


def group_s(load: Load) -> float:
    """Return the time that one group should take on the wire."""
    return load.size_bytes * load.agg_iters / (load.gbytes_per_s * 1e9)


def warmup_iters(settings: Settings, load: Load, budget_s: float) -> int:
    """Return how many untimed groups precede a size. Long groups need none beyond the round's trial."""
    if settings.warmup_iters is None:
        return min(_WARMUP_ITERS, int(TRIAL_S / group_s(load)))
    wanted = settings.warmup_iters or int(settings.iters is None and group_s(load) < TRIAL_S)
    return min(wanted, max(1, int(budget_s / group_s(load))))


def timed_load(
    settings: Settings,
    load: Load,
    each_group_s: float,
    target_s: float,
    budget_s: float,
    padded: bool = False,
) -> Load:
    """Return the load with the user's count or one that takes `target_s`, in either case within budget."""
    iteration_s = each_group_s * max(1, settings.graph_launches)
    most = _MOST_CAPTURED_ITERS if settings.graph_launches else _MOST_ITERS
    iters = settings.iters or min(most, round(target_s / iteration_s))
    iters = max(1, min(iters, int(budget_s / iteration_s)))
    return replace(
        load, iters=iters, graph_launches=settings.graph_launches, check=settings.check, padded=padded
    )


def is_saturating(size_bytes: int, agg_iters: int, gbytes_per_s: float) -> bool:
    """Tell whether a group is large enough to fill a link of this rate."""
    needed_bytes = max(_NEVER_SATURATING_BYTES, _SATURATING_S * gbytes_per_s * 1e9)
    return size_bytes * agg_iters >= min(needed_bytes, _ALWAYS_SATURATING_BYTES)
