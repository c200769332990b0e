"""Turn runs on two hosts into rounds of one pair, in a step for each kind of run that can be compared."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from topodiag.hostrange import match_hosts
from topodiag.importers.nccl_tests.paths import NVLINK
from topodiag.importers.nccl_tests.trial import Row, Trial
from topodiag.journal.records import Key, PairRound, Status
from topodiag.schedule.rounds import EXCHANGE, ONE_WAY
from topodiag.units import format_size

SMALLEST_JUDGED_BYTES = 2**20
"""Under this a run times latency, and a link at half rate reads much like a sound one."""
_PLATEAU_BYTES = 2**30
"""From here on, bandwidth no longer grows with size."""
_SATURATING_BYTES = 2**27
_SATURATING_US = 5000.0

_FROM_ROOT = ("broadcast", "scatter")
_TO_ROOT = ("reduce", "gather")
# Both are made of sends and receives, and between two ranks they move the same bytes.
_POINT_TO_POINT = ("sendrecv", "all_to_all")
_HIERARCHICAL = ("all_reduce", "all_gather", "reduce_scatter")
_ADVICE = re.compile(r" ?\(run with NCCL_DEBUG=\w+ for details\)")


class Kind(NamedTuple):
    """What two runs must share for their figures to be compared."""

    operation: str
    gpus: tuple[int, ...]
    groups: int
    size_bytes: int
    route: str
    """What the run took instead of RDMA, if anything."""
    apart: str
    """What else the log shows that could explain its figure, such as `with NCCL 2.21.5`."""

    def __str__(self) -> str:
        size = format_size(self.size_bytes) + (" or more" if self.size_bytes == _PLATEAU_BYTES else "")
        gpus = "+".join(map(str, self.gpus))
        route = self.route and f" over {self.route}"
        return f"{self.operation} on {gpus} GPUs at {size}{route} {self.apart}".rstrip()


def is_pair(trial: Trial) -> bool:
    """Tell whether a run says anything about the path between just two hosts."""
    if len(set(trial.hosts)) != 2:
        return False
    return trial.died or (trial.finished and _largest(trial) >= SMALLEST_JUDGED_BYTES)


def sort_by_kind(
    trials: Sequence[Trial], route: Callable[[Trial], str], apart: Callable[[Trial], str]
) -> dict[Kind | None, list[Trial]]:
    """Group like runs, the network's first. One that died joins the largest group on their route."""
    found = [None if trial.died else _kind(trial, route(trial), apart(trial)) for trial in trials]
    counts = Counter(filter(None, found))
    commonest = {kind.route == NVLINK: kind for kind, _ in reversed(counts.most_common())}
    kinds: dict[Kind | None, list[Trial]] = {}
    for trial, kind in zip(trials, found, strict=True):
        kinds.setdefault(kind or commonest.get(route(trial) == NVLINK), []).append(trial)
    return dict(sorted(kinds.items(), key=lambda item: item[0] is not None and item[0].route == NVLINK))


def pair_rounds(
    step: int, trials: Sequence[Trial], endpoint_of: Mapping[str, int], profile: Callable[[Trial], str]
) -> Iterator[PairRound]:
    """Yield a round for each run: logs do not say which ran together, so each is taken to have run alone."""
    rows = [row for trial in trials if not trial.died for row in trial.largest_rows()]
    saturating = not rows or (
        rows[0].size_bytes >= _SATURATING_BYTES
        or median(row.timings[0].time_us for row in rows) >= _SATURATING_US
    )
    for number, trial in enumerate(trials):
        op, flows = _flows(trial)
        src, dst = np.array([[endpoint_of[a], endpoint_of[b]] for a, b in flows], np.int32).T
        status = Status.OK if not trial.died else Status.FAILED if trial.error else Status.TIMED_OUT
        counts = [_queue_pairs(trial, a, b) for a, b in flows]
        *curve, (size_bytes, rate) = [(None, 0.0)] if trial.died else _sweep(trial)
        yield PairRound(
            Key(step=step, round=number),
            0.0,
            op,
            "imported",
            src,
            dst,
            np.full(len(src), rate),
            np.full(len(src), status, np.uint8),
            profile(trial),
            size_bytes,
            saturating,
            tuple((size, np.full(len(src), figure)) for size, figure in curve if size),
            details=dict.fromkeys(range(len(src)), how_it_died(trial)) if trial.died else {},
            queue_pairs=np.array(counts, np.int32) if any(counts) else None,
        )


def _queue_pairs(trial: Trial, sender: str, receiver: str) -> int:
    """Count the queue pairs from one host to the other, as either's log shows them; 0 if neither does."""
    settings = (variables.get("NCCL_IB_QPS_PER_CONNECTION", "") for variables in trial.variables)
    each = max((int(text) for text in settings if re.fullmatch("[1-9][0-9]{0,2}", text)), default=1)
    verbs = [c for log in trial.nccl_logs for c in log.connections if (c.network or "").startswith("IB")]
    if trial.operation() in _POINT_TO_POINT:  # the rings that older releases connect at the start stay idle
        verbs = [c for c in verbs if "/Shared" in c.via] or verbs
    host_of = match_hosts({c.host for c in verbs}, (sender, receiver))
    counts = []
    for end in (sender, "send"), (receiver, "receive"):
        own = (c for c in verbs if (host_of.get(c.host), c.direction) == end)
        # A connection over fused NICs has queue pairs on each.
        counts.append(sum({(c.pid, c.channel, c.src, c.dst): len(c.nics) or 1 for c in own}.values()))
    return each * max(counts)


def how_it_died(trial: Trial) -> str:
    """Say where a run stopped, and what it said."""
    when = f"after {format_size(_largest(trial))}" if trial.largest_rows() else "before its first result"
    why = trial.error or "no error is shown, so it hung or was killed, or the file is cut short"
    if trial.warnings:
        why = f"{quote_warnings(trial)}; {_ADVICE.sub('', trial.error or 'no error follows')}"
    return f"{trial.place}: {trial.program or 'the run'} stopped {when}: {why}"


def quote_warnings(trial: Trial) -> str:
    """Quote NCCL's first warnings and its last: the cause may follow harmless ones, or lead to many."""
    lines = [f"{host}{': ' * bool(host)}NCCL WARN {text}" for text, host in trial.warnings.items()]
    return "; ".join(lines[:2] + lines[2:][-1:])


def bandwidth(trial: Trial) -> float:
    """Return the figure of a run that finished, in GB/s."""
    return _sweep(trial)[-1][1]


def outruns_wire(trial: Trial, line_gbytes_per_s: float) -> bool:
    """Tell whether a run's figure is above the hosts' line rate only by the way that it is defined.

    Bus bandwidth counts what a flat ring would send. An algorithm that first reduces or gathers inside each
    host sends less between the two: by the factor 2(n-1)/n for n ranks.
    """
    if trial.died or trial.operation() not in _HIERARCHICAL:
        return False
    return line_gbytes_per_s < bandwidth(trial) <= line_gbytes_per_s * 2 * (1 - 1 / len(trial.hosts))


def most_over_nics(trial: Trial) -> int:
    """Return how many GPUs' NICs, at most, add up in a run's figure."""
    gpus = max(Counter(trial.hosts).values())
    # In sendrecv's ring one GPU of a host sends to the other host, and in an all-to-all each sends half.
    return min(gpus, {"sendrecv": 1, "all_to_all": 2}.get(trial.operation(), gpus))


def _largest(trial: Trial) -> int:
    return max((row.size_bytes for row in trial.largest_rows()), default=0)


def _kind(trial: Trial, route: str, apart: str) -> Kind:
    gpus = tuple(sorted(Counter(trial.hosts).values()))
    operation = trial.operation()
    if operation in _POINT_TO_POINT and gpus == (1, 1):
        operation = " or ".join(_POINT_TO_POINT)
    size_bytes = min(2 ** round(math.log2(_largest(trial))), _PLATEAU_BYTES)
    return Kind(operation, gpus, len(trial.groups), size_bytes, route, apart)


def _flows(trial: Trial) -> tuple[str, list[tuple[str, str]]]:
    a, b = dict.fromkeys(trial.hosts)
    operation = trial.operation()
    roots = {row.root for row in trial.largest_rows()}
    root = roots.pop() if len(roots) == 1 else None
    if operation not in _FROM_ROOT + _TO_ROOT or root is None or not 0 <= root < len(trial.hosts):
        return EXCHANGE, [(a, b), (b, a)]
    return ONE_WAY, [(a, b) if (trial.hosts[root] == a) == (operation in _FROM_ROOT) else (b, a)]


def _sweep(trial: Trial) -> list[tuple[int, float]]:
    """Return the bus bandwidth at each size, smallest first."""
    operation = trial.operation()
    by_size: dict[int, list[float]] = {}
    for row in trial.rows:
        if row.timings:
            by_size.setdefault(row.size_bytes, []).append(_bus_bandwidth(row, operation))
    return [(size, median(by_size[size])) for size in sorted(by_size)]


def _bus_bandwidth(row: Row, operation: str) -> float:
    # The better of the two: a passing dip spares one, and out of place some programs also copy locally.
    timing = max(row.timings, key=lambda timing: (timing.busbw, -timing.time_us))
    if timing.busbw < 1 and timing.time_us > 0:
        # Two decimals are too few for a slow link. Between two ranks the bus factor is 1 or a half.
        halved = operation in ("all_to_all", "all_gather", "reduce_scatter", "scatter", "gather")
        exact = row.size_bytes / timing.time_us / 1000 * (0.5 if halved else 1)
        if abs(exact - timing.busbw) <= 0.005:
            return exact
    return timing.busbw
