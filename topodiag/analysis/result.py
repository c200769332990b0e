"""What the analysis concludes, and all that reports are made from. NaN in a column is unknown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from enum import Flag, IntEnum, auto
from pathlib import Path
from typing import Literal, Self

import numpy as np

from topodiag.arrays import Bools, Floats, Ints
from topodiag.core.findings import Finding
from topodiag.journal.records import CollectiveRow, Launch
from topodiag.topology.model import Topology

Verdict = Literal["pass", "fail", "incomplete"]
TallyKind = Literal["endpoints", "leaves", "uplinks", "spines", "cores", "cables"]


@dataclass(frozen=True)
class Waiver:
    """Someone's acceptance of the finding with this id, through the day `until`."""

    finding: str
    reason: str
    until: date | None = None
    expired: bool = False
    matched: bool = False
    """The result has such a finding."""
    min_ratio: float | None = None
    """Its floor: under this share of what is expected, the finding counts again."""
    outgrown: bool = False
    """The finding is under the floor or, where there is none, clearly worse than in an earlier run."""


@dataclass(frozen=True)
class _Columns:
    """A table whose fields are arrays of one length."""

    def rows(self, chosen: Ints | Bools) -> Self:
        """Return some of its rows."""
        return type(self)(*(column[chosen] for column in vars(self).values()))

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of all the tables."""
        if len(tables) == 1:
            return tables[0]
        return cls(*map(np.concatenate, zip(*(vars(table).values() for table in tables), strict=True)))


@dataclass(frozen=True)
class Flows(_Columns):
    """A row for each measured direction. A long burn-in keeps its weak rows and its last cycle."""

    round: Ints
    """The round's number, counted through the run."""
    src: Ints
    dst: Ints
    gbytes_per_s: Floats
    expected: Floats
    crosses: Ints
    """`topology.fabric.Crosses` values."""
    status: Ints
    """`journal.records.Status` values."""
    weak: Bools
    retest: Bools
    line_share: Floats = field(default_factory=lambda: np.zeros(0))
    """Measured over what the line rate allows, 0 to 1. It is filled in when a step joins the run."""


NO_FLOWS = Flows(
    *(
        np.zeros(0, dtype)
        for dtype in (np.int32, np.int32, np.int32, float, float, np.uint8, np.uint8, bool, bool, float)
    )
)


@dataclass(frozen=True)
class Latencies(_Columns):
    """A row for each direction of each pair. Times are in microseconds, one way; NaN is unknown."""

    round: Ints
    """Counted through the run's rounds of latency."""
    src: Ints
    dst: Ints
    latency_us: Floats
    expected_us: Floats
    hops: Ints
    """The switches that it crossed: 0 inside a node, and -1 where that is not known."""
    crosses: Ints
    """`topology.fabric.Crosses` values."""
    status: Ints
    """`journal.records.Status` values."""
    weak: Bools
    retest: Bools


class LinkStatus(IntEnum):
    """What is known of a cable, from least to most alarming. One that is not verified is never `OK`."""

    UNTESTED = 0
    OK = 1
    SUSPECT = 2
    WEAK = 3


@dataclass(frozen=True)
class BandwidthTable:
    """A row for each cable, or for each endpoint, of the topology; GB/s in one direction."""

    measured: Floats
    expected: Floats
    status: Ints
    """`LinkStatus` values."""


def untested(size: int) -> BandwidthTable:
    """Return rows for parts that nothing crossed."""
    return BandwidthTable(np.full(size, np.nan), np.full(size, np.nan), np.zeros(size, np.uint8))


def status_of(finding: Finding) -> int:
    """Call a part weak only where it is itself the failure, and not one of several candidates."""
    if finding.severity == "warn":
        return LinkStatus.UNTESTED if finding.traits.part == "path" else LinkStatus.SUSPECT
    return LinkStatus.SUSPECT if finding.traits.part == "path" or finding.candidates else LinkStatus.WEAK


@dataclass(frozen=True)
class Bisection:
    """The sum over the pairs while all of them ran, in the slower direction."""

    measured: float
    expected: float | None
    crosses: str
    round: int = 0
    """Its round's place in the step."""
    line_share: float | None = None
    """Measured over what the line rate allows, 0 to 1."""
    oversubscription: float | None = None
    """The line rate of the pairs' own ports, over what the uplinks between them allow: 1 or more."""
    between_hosts: bool = False
    """Some pair joined two hosts. If it also `crosses` no more than a node, it took multi-node NVLink."""
    sums: tuple[float, ...] = ()
    """Of every round that counts, the lowest first. `measured` is their median."""
    fair: bool = False
    """It loaded the links, in pairings whose luck is nobody's choice, so a contract can be held to it."""
    n_endpoints: int = 0
    n_pairs: int = 0
    n_crossing: int = 0
    """Those of the pairs that reach the tier in `crosses`."""
    n_planes: int = 1
    """How many were measured one after another, and added up."""
    steered: bool = False
    """Source ports kept its flows apart. Traffic that is left to the hash collides, and gets less."""


@dataclass(frozen=True)
class PartSet:
    """Some of a topology's parts, as masks. `&`, `|` and `~` work as they do on sets."""

    endpoints: Bools
    switches: Bools
    uplinks: Bools
    """By switch: a leaf's uplinks as a whole."""
    cables: Bools
    """Those between switches. A host's cable is part of its endpoint."""

    @classmethod
    def empty(cls, topology: Topology) -> "PartSet":
        """Return none of a topology's parts."""
        of = topology.endpoints, topology.switches, topology.switches, topology.cables
        return cls(*(np.zeros(len(parts), bool) for parts in of))

    def __and__(self, other: "PartSet") -> "PartSet":
        return PartSet(*map(np.logical_and, vars(self).values(), vars(other).values()))

    def __or__(self, other: "PartSet") -> "PartSet":
        return PartSet(*map(np.logical_or, vars(self).values(), vars(other).values()))

    def __invert__(self) -> "PartSet":
        return PartSet(*map(np.logical_not, vars(self).values()))


@dataclass(frozen=True)
class Tally:
    """How many parts of one kind are in each state."""

    kind: TallyKind
    verified: int
    failed: int
    not_verified: int

    @property
    def total(self) -> int:
        """Return how many the topology has."""
        return self.verified + self.failed + self.not_verified


class HeldTo(Flag):
    """The standards that a run's pairs were held to."""

    PEERS = auto()
    LINE_RATE = auto()
    HALF_THE_THRESHOLDS = auto()
    """Their messages were too small to fill a link."""
    WARNINGS_ONLY = auto()
    """They lay inside one node, where pairs differ by design."""


@dataclass(frozen=True)
class Coverage:
    """What the run could and could not have seen."""

    launched: Bools
    measured: Bools
    """By endpoint: it took part in a transfer, even one that never finished."""
    smallest_loss: Mapping[str, float] = field(default_factory=dict)
    """By kind of part, the smallest lost share of its bandwidth that would have been reported."""
    uplink_load: Mapping[str, float] = field(default_factory=dict)
    """By leaf, the highest share of its uplinks' line rate that they carried."""
    remarks: tuple[str, ...] = ()
    verified: PartSet | None = None
    """The parts that the evidence shows to be healthy; `verified.py` has the rule. None: no part."""
    not_verified: tuple[str, ...] = ()
    """The ids, as findings name them, of the parts that are neither verified nor failed."""
    tallies: tuple[Tally, ...] = ()
    """For each kind of part that the topology has, from the hosts upwards."""
    held_to: HeldTo = HeldTo(0)  # noqa: RUF009 - a flag is immutable


@dataclass(frozen=True)
class CurvePoint:
    """The spread of one class of pairs at one message size, in GB/s."""

    crosses: str
    size_bytes: int
    low: float
    median: float
    high: float


@dataclass(frozen=True)
class TimePoint:
    """One stretch of a burn-in; shares are measured over expected."""

    time: float
    cycle: int
    """Counted from 1."""
    low_share: float
    median_share: float
    findings: tuple[str, ...] = ()
    """The ids of those seen in it."""
    max_gpu_celsius: float | None = None
    seconds: float = 0.0
    """How long its steps took, without any pause between two launches."""


@dataclass(frozen=True)
class Result:
    """A verdict and everything behind it."""

    topology: Topology
    launch: Launch
    """The latest launch, with its transport, settings and versions."""
    flows: Flows
    links: BandwidthTable
    endpoints: BandwidthTable
    coverage: Coverage
    findings: tuple[Finding, ...] = ()
    """Failures first."""
    incomplete: tuple[str, ...] = ()
    """What was not measured, or not over the path intended, each with its remedy."""
    notes: tuple[str, ...] = ()
    bisection: Bisection | None = None
    curves: tuple[CurvePoint, ...] = ()
    timeline: tuple[TimePoint, ...] = ()
    collectives: tuple[CollectiveRow, ...] = ()
    folder: Path | None = None
    waivers: tuple[Waiver, ...] = ()
    latencies: Latencies | None = None
    watched_cables: Mapping[str, Bools] = field(default_factory=dict)
    """For each subject of the switches' readings, such as link-downs, the cables on which it was read."""
    load_seconds: Floats = field(default_factory=lambda: np.zeros(0))
    """By endpoint, how long the steps lasted in which it moved large messages over the network."""

    @property
    def has_topology_file(self) -> bool:
        """Tell whether the topology was given, and not made from the hosts that happened to take part."""
        return "topology" in self.launch.settings or not all(s.assumed for s in self.topology.switches)

    @property
    def commands(self) -> set[str]:
        """Return the run's command, and those of its suite's steps. A simulation is a diagnosis."""
        steps = (self.launch.settings.get("suite") or {}).get("steps", ())
        return {self.launch.command.replace("simulate", "diagnose"), *(step.get("command") for step in steps)}

    @property
    def verdict(self) -> Verdict:
        """Return `fail` if a failure is not waived, or else `incomplete` if something was missed."""
        if any(finding.severity == "fail" and not finding.waived for finding in self.findings):
            return "fail"
        return "incomplete" if self.incomplete else "pass"
