"""The interface of a source of evidence, what it is fed, and the state that all sources share.

A new source is one module with a subclass of `Analyzer`, and one `register` line in `analyze.py`.
tests/analysis/test_analyzer.py has a whole example.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import ClassVar

import numpy as np

from topodiag.analysis.result import NO_FLOWS, Coverage, PartSet, Result, untested
from topodiag.analysis.run_history import RunHistory
from topodiag.analysis.unjoined_rails import lost_between_rails
from topodiag.arrays import Bools
from topodiag.capabilities import capabilities
from topodiag.core.causes import Clue
from topodiag.core.findings import Finding, Kind
from topodiag.importers.counters.files import READINGS_FOLDER
from topodiag.journal.records import (
    CollectiveRound,
    End,
    Launch,
    Notice,
    Notices,
    PairRound,
    Record,
    Run,
    Status,
    StepEnd,
)
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology

MOST_REASONS = 10
"""Once an analyzer has this many reasons for an incomplete verdict, later steps add none."""
_FINISHED = (Status.OK, Status.CORRUPT)


@dataclass
class Step:
    """The rounds of one step of one cycle, which may span several launches."""

    launch: Launch
    """The launch that began it."""
    cycle: int
    number: int
    turns: dict[int, list[PairRound]] = field(default_factory=dict)
    collectives: list[CollectiveRound] = field(default_factory=list)
    finished: bool = True
    """False where the run was cut off before the step's last retest."""


Item = Step | Launch | Notices | StepEnd | End
"""What an analyzer is fed."""


class Evidence(Enum):
    """The kinds of record that only some runs have."""

    NOTICES = auto()
    LATENCY = auto()
    COLLECTIVES = auto()
    COUNTERS = auto()
    """The hosts' counters or GPU temperatures, or readings of the switches."""


@dataclass(frozen=True)
class Findings:
    """What an analyzer hands to the merge, by how it relates to slow traffic.

    What one step's traffic shows is not here. It goes into `RunState.history`, which weighs it over the run.
    """

    reported: Sequence[Finding] = ()
    """Seen directly, as by a host check. Each joins a finding of slow traffic that it explains."""
    at_ports: Sequence[Finding] = ()
    """Links whose ports show a fault. Each takes the place of the slow traffic that it explains."""
    down_once: Collection[int] = ()
    """The endpoints whose link went down just once: no flapping, if the port was then found down."""
    links_behind: Callable[[Finding], Iterable[Finding]] | None = None
    """Given slow traffic that no port's fault explains, it returns the links that may be its cause."""
    hints: Sequence[Finding] = ()
    """A fault elsewhere could cause these, so they are reported only if nothing else fails."""
    clues: Sequence[Clue] = ()
    """Evidence of a cause. Each is shown only with a finding that it explains."""
    common_cause: Callable[[Sequence[Finding]], tuple[Finding, Collection[str]] | None] | None = None
    """Given all other findings, it may return one more, and the ids of those whose place it takes."""


class Analyzer:
    """A source of evidence. Every method is optional, and `analyze` calls them in this order."""

    kinds: ClassVar[Mapping[str, Kind]] = {}
    """The kinds of finding that it adds to `KINDS`."""
    reads: ClassVar[Evidence | None] = None
    """It is started at the first record of this kind, and not at all in a run with none. None: at once."""

    def __init__(self, state: "RunState") -> None:
        self.state, self.fabric = state, state.fabric

    def add(self, item: Item) -> None:
        """Take in the next step or record.

        What is kept must not grow with the length of the run, and `copy.deepcopy` must be able to copy it.
        """

    def with_measurements(self, result: Result) -> Result:
        """Return the result with this source's tables and coverage in it. The run has ended."""
        return result

    def findings(self, result: Result) -> Findings:
        """Return what this source found. The result has every source's measurements, and no findings."""
        return Findings()

    def evidence_on(self, finding: Finding) -> Iterable[str]:
        """Return what this source saw where a finding lies, whichever source found it."""
        return ()

    def incomplete(self, findings: Sequence[Finding]) -> Iterable[str]:
        """Return the reasons why the run cannot pass, each with its remedy."""
        return ()

    def notes(self, findings: Sequence[Finding]) -> Iterable[str]:
        """Return what is worth knowing, and decides nothing."""
        return ()


class StepAnalyzer(Analyzer):
    """A source of traffic. It keeps the latest notes of each step of a suite, and the first reasons."""

    def __init__(self, state: "RunState") -> None:
        super().__init__(state)
        self._notes: dict[int, Sequence[str]] = {}
        self._reasons: dict[str, None] = {}

    def add_notes(self, number: int, finished: bool, notes: Sequence[str], incomplete: Sequence[str]) -> None:
        """Take in what a step had to say. One that was cut off lacks its retests, and replaces nothing."""
        if finished or number not in self._notes:
            self._notes[number] = notes
        if finished and len(self._reasons) < MOST_REASONS:
            self._reasons |= dict.fromkeys(incomplete)

    def incomplete(self, findings: Sequence[Finding]) -> Iterable[str]:
        """Return the reasons why a step was incomplete."""
        return list(self._reasons)

    def notes(self, findings: Sequence[Finding]) -> Iterable[str]:
        """Return the notes of all the steps."""
        return [note for notes in self._notes.values() for note in notes]


class RunState:
    """What every analyzer knows of the run so far. The masks are by endpoint."""

    def __init__(self, run: Run, first: Launch) -> None:
        self.run, self.fabric = run, Fabric(run.topology)
        self.history = RunHistory(self.fabric)
        self.launch = first
        """The latest launch."""
        self.launched = self._mask(first)
        self._ever_launched = self.launched
        self.measured = np.zeros(self.fabric.n_endpoints, bool)
        self.verified = PartSet.empty(run.topology)
        """The parts that some step showed to be healthy, whatever the others found in them."""
        self.crossed_a_cable = False
        """Analyzers of traffic set this, `measured` and `verified`."""
        self.new_notices: list[Notices] = []
        self.evidence: set[Evidence] = set()
        """What the run has had so far."""
        if run.counters or (run.folder and (run.folder / READINGS_FOLDER).is_dir()):
            self.evidence.add(Evidence.COUNTERS)
        self.step_seconds = 0.0
        """How long the step took that ended last."""
        self._step_began = first.time

    def add(self, item: Item) -> None:
        """Take in the next step or record, before any analyzer does."""
        match item:
            case Launch():
                self.launch, self.launched, self._step_began = item, self._mask(item), item.time
                self._ever_launched = self._ever_launched | self.launched
            case Notices():
                self.add_notices(item)
            case Step():
                self._drop_flows_between_rails(item)
                if item.collectives:
                    self.evidence.add(Evidence.COLLECTIVES)
                if any(rounds[0].latency for rounds in item.turns.values()):
                    self.evidence.add(Evidence.LATENCY)
            case StepEnd():
                self.step_seconds, self._step_began = max(item.time - self._step_began, 0), item.time
                self.history.timeline.add_end(item, self.step_seconds)
                if item.counters or item.gpu_celsius:
                    self.evidence.add(Evidence.COUNTERS)

    def add_notices(self, record: Notices) -> None:
        """Take in the journal's notices, or an analyzer's own, which are treated alike."""
        if record.notices:
            self.new_notices.append(record)
            self.evidence.add(Evidence.NOTICES)

    def add_to_timeline(self, step: Step, time: float, tested: Bools) -> int:
        """Note that a step ran on some endpoints, and return its place in the timeline."""
        return self.history.timeline.add(time, step.cycle, step.number, tested if step.finished else None)

    @property
    def dropped(self) -> Bools:
        """Return the endpoints that an earlier launch had and the latest has not."""
        return self._ever_launched & ~self.launched

    @property
    def is_dated(self) -> bool:
        """Tell whether the run has cycles, so that its findings say when they were seen."""
        return self.launch.command == "burnin" or self.history.timeline.n_cycles > 1

    def empty_result(self) -> Result:
        """Return a result for the analyzers to fill. An endpoint that left the job counts as untested."""
        links, endpoints = untested(len(self.fabric.cable_a)), untested(self.fabric.n_endpoints)
        coverage = Coverage(self.launched, self.measured & self.launched)
        return Result(
            self.run.topology,
            self.launch,
            NO_FLOWS,
            links,
            endpoints,
            coverage,
            folder=self.run.folder,
        )

    def endpoints_of(self, notice: Notice) -> Sequence[int]:
        """Return the endpoints that a notice's target stands for."""
        topology = self.run.topology
        if notice.kind == "rail":
            return [i for i, endpoint in enumerate(topology.endpoints) if endpoint.rail == notice.target]
        if notice.kind != "cluster" and notice.target in self.members:
            return self.members[notice.target]
        return range(len(topology.endpoints)) if notice.target in ("", topology.name) else ()

    @cached_property
    def members(self) -> Mapping[str, list[int]]:
        """Return the endpoints that each node's name and each endpoint's label stands for."""
        members: dict[str, list[int]] = {}
        for i, endpoint in enumerate(self.run.topology.endpoints):
            members.setdefault(endpoint.node, []).append(i)
            members[endpoint.label] = [i]
        return members

    def _drop_flows_between_rails(self, step: Step) -> None:
        """Forget another tool's flows that had no way to arrive. A job of ours tries the rails first."""
        if not capabilities(step.launch.transport).imported:
            return
        for rounds in step.turns.values():
            if found := lost_between_rails(self.fabric, rounds):
                lost, notice = found
                by_round = np.split(lost, np.cumsum([len(round_.src) for round_ in rounds])[:-1])
                rounds[:] = [_with_rows(round_, ~own) for round_, own in zip(rounds, by_round, strict=True)]
                self.add_notices(Notices(rounds[0].time, (notice,)))

    def _mask(self, launch: Launch) -> Bools:
        mask = np.zeros(self.fabric.n_endpoints, bool)
        mask[list(launch.endpoints)] = True
        return mask


class Steps:
    """Groups rounds into whole steps, with their notices apart. Other records pass as they are."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._launch: Launch | None = None
        self._step: Step | None = None

    def add(self, record: Record) -> Iterator[Item]:
        """Yield the items that a record completes."""
        if isinstance(record, PairRound | CollectiveRound):
            if self._step and (self._step.cycle, self._step.number) != record.key[:2]:
                yield from self._end_step()
            assert self._launch, "a run begins with a launch"
            step = self._step = self._step or Step(self._launch, record.key.cycle, record.key.step)
            if isinstance(record, PairRound):
                step.turns.setdefault(record.key.turn, []).append(record)
            else:
                step.collectives.append(record)
            if not record.notices:
                return
            record = Notices(record.time, record.notices)
        if isinstance(record, Launch):
            self._launch = record
        elif not isinstance(record, Notices):
            yield from self._end_step()
        elif self._step:
            _drop_stalled_flows(self._topology, self._step, record.notices)
        yield record

    def cut_off(self) -> Iterator[Step]:
        """Yield the step that is under way, if any, as the run's last."""
        return (replace(step, finished=False) for step in self._end_step())

    def _end_step(self) -> list[Step]:
        step, self._step = self._step, None
        return [step] if step else []


def in_steps(topology: Topology, records: Iterable[Record]) -> Iterator[Item]:
    """Yield the items of a whole run."""
    steps = Steps(topology)
    for record in records:
        yield from steps.add(record)
    yield from steps.cut_off()


def _drop_stalled_flows(topology: Topology, step: Step, notices: Iterable[Notice]) -> None:
    """Forget the flows that a stopped rank left unfinished: they say nothing about any link."""
    targets = {notice.target for notice in notices if notice.kind == "stall"}
    if targets:
        stalled = np.array([e.label in targets or e.node in targets for e in topology.endpoints], bool)
        for rounds in step.turns.values():
            rounds[:] = [_without_lost_flows(round_, stalled) for round_ in rounds]
        for number, round_ in enumerate(step.collectives):
            rows = (r for r in round_.rows if r.status in _FINISHED or not stalled[list(r.endpoints)].any())
            step.collectives[number] = replace(round_, rows=tuple(rows))


def _without_lost_flows(round_: PairRound, stalled: Bools) -> PairRound:
    keep = np.isin(round_.status, _FINISHED) | ~(stalled[round_.src] | stalled[round_.dst])
    return _with_rows(round_, keep)


def _with_rows(round_: PairRound, keep: Bools) -> PairRound:
    if keep.all():
        return round_
    row = np.cumsum(keep) - 1
    return replace(
        round_,
        src=round_.src[keep],
        dst=round_.dst[keep],
        gbytes_per_s=round_.gbytes_per_s[keep],
        status=round_.status[keep],
        curve=tuple((size, column[keep]) for size, column in round_.curve),
        paths={path: row[rows[keep[rows]]] for path, rows in round_.paths.items()},
        details={int(row[old]): text for old, text in round_.details.items() if keep[old]},
        latency=round_.latency and round_.latency.rows(keep),
        queue_pairs=None if round_.queue_pairs is None else round_.queue_pairs[keep],
        source_ports=None if round_.source_ports is None else round_.source_ports[keep],
    )
