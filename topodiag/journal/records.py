"""What a run leaves behind. A job, the simulator and other tools' logs all yield these records.

A run is a `Launch`, the rounds of each step with a `StepEnd` after them, and an `End`. `Notices` may come
anywhere. Every verdict is rebuilt from these alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from topodiag.core.split import Split
from topodiag.schedule.rounds import PINNED, Role
from topodiag.topology.model import Repair, RootCause, Topology

if TYPE_CHECKING:  # `preflight --node` runs in a Slurm prolog, which must not wait for NumPy
    from topodiag.arrays import Bools, Floats, Ints
    from topodiag.topology.traceroutes import Traceroutes

Level = Literal["note", "warn", "incomplete", "fail"]


class Key(NamedTuple):
    """A round's place in a run. Retests have attempts from 1, one for each batch."""

    cycle: int = 0
    step: int = 0
    turn: int = 0
    """GPUs that share an endpoint take turns, as do planes: the whole step runs once for each."""
    attempt: int = 0
    round: int = 0


STEERED = 1000
"""Steered rounds are a turn of their own, whose number is higher by this than that of their ranks' turn."""


class Status(IntEnum):
    """How a flow ended."""

    OK = 0
    NO_CONNECTION = 1
    TIMED_OUT = 2
    FAILED = 3
    """The transport raised an error, or its process died."""
    CORRUPT = 4
    """It finished, so it has a bandwidth, but the receiver held wrong bytes."""


@dataclass(frozen=True)
class Notice:
    """Something seen directly, and not inferred from bandwidth.

    `warn` and `fail` become findings, `incomplete` a reason for that verdict, and `note` is only shown.
    """

    level: Level
    kind: str
    """A finding's kind, such as `stall`, `corruption` or `degraded`; for the other levels, a short tag."""
    target: str
    """An endpoint's label or a node's name; empty where it concerns the whole run."""
    message: str
    action: str = ""
    endpoints: tuple[int, ...] = ()
    """Where it lies, as indices into the topology, if the target does not say."""
    cables: tuple[int, ...] = ()
    ratio: float | None = None
    """Measured over expected. With the cause `mtu`, the least share that the setting leaves."""
    measured: float | None = None
    """In GB/s, like `expected`."""
    expected: float | None = None
    confirmed: bool | None = None
    """Whether it proves its target faulty; by default, its kind decides."""
    candidates: tuple[str, ...] = ()
    repair: Repair | None = None
    cause: RootCause | None = None


@dataclass(frozen=True)
class Launch:
    """The start of a job. A resumed run has several."""

    time: float
    """Seconds since the epoch, as in every record."""
    command: str
    transport: str
    """Our transport, or where else the samples came from: a name in `topodiag.capabilities`."""
    endpoints: tuple[int, ...]
    """Those that were launched."""
    rails_chosen: bool = True
    """False where the transport picks its own NIC: no rail or single endpoint of several can be blamed."""
    held_to_line_rate: bool = True
    """False where the transport cannot be expected to fill a link: compare pairs only with their like."""
    require_all: bool = False
    simulated: bool = False
    ranks: tuple[int, ...] = ()
    """The rank of each of `endpoints`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    nccl_settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LatencyColumns:
    """Microseconds one way, which is half a round trip, by row. All are 0 where the pair never finished."""

    median_us: Floats
    fast_us: Floats
    """The time that the fastest tenth of the messages kept to."""
    cpu_wait_us: Floats
    """How long the two ranks waited for a CPU, for each message. Negative where a kernel does not say."""

    def rows(self, keep: Bools) -> LatencyColumns:
        """Return some of the rows."""
        return LatencyColumns(self.median_us[keep], self.fast_us[keep], self.cpu_wait_us[keep])


@dataclass(frozen=True)
class PairRound:
    """One round of pairs, in columns, with a row for each direction."""

    key: Key
    time: float
    op: str
    """`exchange` or `one-way`. Both rows of an exchange may show its slower direction."""
    role: Role
    src: Ints
    dst: Ints
    gbytes_per_s: Floats
    """0 where the transfer never finished."""
    status: Ints
    profile: str = PINNED
    size_bytes: int | None = None
    saturating: bool = True
    """False where messages were too small to fill a link."""
    curve: tuple[tuple[int, Floats], ...] = ()
    """A sweep's smaller sizes, each with every row's GB/s. They are only checked for a collapse."""
    paths: Mapping[str, Ints] = field(default_factory=dict)
    """The rows that took each observed path, such as `NET/IB/GDRDMA, 8 channels`."""
    details: Mapping[int, str] = field(default_factory=dict)
    """What went wrong, by row."""
    notices: tuple[Notice, ...] = ()
    latency: LatencyColumns | None = None
    """Of a round of `latency`. `gbytes_per_s` is then one message over its time, and has no threshold."""
    queue_pairs: Ints | None = None
    """By row, how many connections the flow was spread over, each hashed on its own; 0 where unknown."""
    source_ports: Ints | None = None
    """By row, in a round that was steered. With the two endpoints, the port names a traced route."""
    traces: Traceroutes | None = None
    """In a round with the role `trace`. One begins a turn of steered rounds, and another ends it."""


@dataclass(frozen=True)
class CollectiveRow:
    """One group's measurements for one case of a collective."""

    op: str
    group: str
    """Such as `node:gpu007`, `rail:mlx5_3` or `rows:2[1]`."""
    members: tuple[int, ...]
    """Rank numbers."""
    endpoints: tuple[int, ...]
    size_bytes: int
    time_us: float
    algbw: float
    busbw: float
    wrong: int | None
    """Wrong elements; None if they were not checked."""
    status: int = Status.OK
    dtype: str = "float32"
    redop: str | None = None
    in_place: bool = False
    variant: str | None = None
    """The name of the set of NCCL variables that it ran under."""
    graphs: Mapping[str, Any] | None = None
    """CUDA graphs against plain launches: capture_us, plain_us and graph_us (lists), speedup."""
    root: int | None = None
    """Of a broadcast: a place within the group."""
    judged: bool = False
    """It was timed at the largest size, so like groups are compared on it."""
    wrong_endpoints: tuple[int, ...] = ()
    """Those that held wrong elements."""
    detail: str = ""
    """What went wrong."""


@dataclass(frozen=True)
class CollectiveRound:
    """One round of groups, each running a collective."""

    key: Key
    time: float
    rows: tuple[CollectiveRow, ...]
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Notices:
    """What was seen outside any round."""

    time: float
    notices: tuple[Notice, ...]
    splits: tuple[Split, ...] = ()
    """The figures behind notices that explain slow endpoints."""


@dataclass(frozen=True)
class StepEnd:
    """A step has run all its rounds and retests. It carries what the hosts counted meanwhile."""

    cycle: int
    step: int
    time: float
    counters: Mapping[int, Mapping[str, int]] = field(default_factory=dict)
    """By endpoint, the error counters that rose, and by how much."""
    gpu_celsius: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class End:
    """The job did all it set out to do. A run whose last launch has none was cut off."""

    time: float


Record: TypeAlias = Launch | PairRound | CollectiveRound | Notices | StepEnd | End


@dataclass(frozen=True)
class Run:
    """A topology and its records, which may be far more than memory holds."""

    topology: Topology
    records: Callable[[], Iterable[Record]]
    """Each call starts again from the first record, which is a `Launch`."""
    folder: Path | None = None
    running: bool = False
    """A job was at work on the folder when it was opened."""
    counters: tuple[Path, ...] = ()
    """Readings of ports' counters, in the order taken, besides those that the folder holds."""

    def followed_by(self, more: Sequence[Record]) -> Run:
        """Return the run with more records at its end, such as those that a full disk could not take."""
        return replace(self, records=lambda: chain(self.records(), more)) if more else self
