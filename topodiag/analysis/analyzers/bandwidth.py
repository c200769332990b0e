"""The bandwidth of pairs: the main source of evidence.

`Bandwidth` collects steps of pairs into windows, and `analyze_steps` analyzes each window:

- `diagnosis.diagnose` finds the faults;
- `bandwidth_findings` describes each as a finding;
- `bandwidth_coverage` gives each cable and endpoint its reading, and says what the window could have missed.

The findings go into the run's history. `line_rate` keeps slow hosts from being taken for a slow network.

Steered and hashed rounds are analyzed apart. Where a step has both, the steered ones speak only of what lies
between switches, and `traced` ties that to what the hashed ones lost.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from topodiag.analysis.analyzer import Findings, Item, RunState, Step, StepAnalyzer
from topodiag.analysis.analyzers.bandwidth_coverage import (
    Sides,
    cable_readings,
    coverage_of,
    endpoint_readings,
    notes_on,
    partly_tested,
    tested_endpoints,
    with_sensitivity,
)
from topodiag.analysis.analyzers.bandwidth_findings import Routing, collapse_notices, findings_of, reason_for
from topodiag.analysis.analyzers.bisection import Bisections, bisection_of
from topodiag.analysis.analyzers.line_rate import HostLimits, LineRates, line_rates_of, with_line_share
from topodiag.analysis.analyzers.traced import (
    cost_to,
    explains,
    given_finding,
    given_links,
    given_parts,
    notes_on_traces,
    reach_of,
    unused_uplinks,
)
from topodiag.analysis.diagnosis.diagnose import Diagnosis, diagnose
from topodiag.analysis.diagnosis.faults import Fault
from topodiag.analysis.diagnosis.flows import Samples, gather
from topodiag.analysis.diagnosis.tables_fit import TablesFit
from topodiag.analysis.diagnosis.tuning import MOST
from topodiag.analysis.result import (
    NO_FLOWS,
    BandwidthTable,
    Bisection,
    Coverage,
    CurvePoint,
    Flows,
    HeldTo,
    Result,
    untested,
)
from topodiag.arrays import Bools, Floats, Ints, quantiles
from topodiag.core.findings import Finding, lies_in_trunks
from topodiag.journal.records import STEERED, Launch, Notices, PairRound
from topodiag.messages import counted
from topodiag.schedule.rounds import LOCAL
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.traced import TracedFabric

WINDOW_FLOWS, WINDOW_ROUNDS = 200_000, 2_000
"""Steps are analyzed together until they hold this many flows or rounds."""
_EFFECTS_LISTED = 3
MOST_OLD_ROWS = 100_000
"""Flows kept from before the last cycle: all of them, then the weak ones, then an even share of those."""


class _Turn(NamedTuple):
    """The rounds of one turn of a step, and their place in the run's timeline."""

    step: Step
    rounds: Sequence[PairRound]
    place: int


class _Paths(IntEnum):
    """How the flows of a turn got their paths."""

    AS_ROUTED = 0
    STEERED = 1
    STEERED_BESIDE = 2


class Bandwidth(StepAnalyzer):
    """Every round of pairs that measured bandwidth."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._window: list[_Turn] = []
        self._beside: list[_Turn] = []
        """The steered turns of steps that also have hashed ones, each with the place of one of those."""
        self._window_flows = self._window_rounds = 0
        self._host_limits, self._routing = HostLimits(self.fabric), Routing(self.fabric)
        self._flows = _FlowTable()
        self._bisections = Bisections()
        self._curves: dict[tuple[str, int], CurvePoint] = {}
        self._smallest_loss: dict[str, float] = {}
        self._uplink_load: dict[str, float] = {}
        self._coverage_notes: dict[_Paths, tuple[str, ...]] = {}
        self._held_to = HeldTo(0)
        self._n_flows = self._n_outliers = 0

    def add(self, item: Item) -> None:
        """Add a step's rounds to the window, after analyzing the window if it is full."""
        if isinstance(item, Notices):
            self._host_limits.add_notices(self.state.launch, item.notices)
        if not isinstance(item, Step):
            return
        if self._window and not self._fits_the_window(item):
            self._analyze_window()
        places: dict[int, int] = {}
        for turn, rounds in sorted(item.turns.items()):
            n_flows, time = sum(len(round_.src) for round_ in rounds), rounds[0].time
            if turn - STEERED in places:
                if (
                    rounds[-1].traces and rounds[-1].traces.again
                ):  # or it was cut off, or its transport failed
                    self._beside.append(_Turn(item, rounds, places[turn - STEERED]))
            elif n_flows and not rounds[0].latency:
                places[turn] = self.state.add_to_timeline(item, time, tested_endpoints(self.fabric, rounds))
                self.state.add_notices(Notices(time, collapse_notices(self.fabric, item.launch, rounds)))
                self._window.append(_Turn(item, rounds, places[turn]))
                self._window_flows += n_flows
                self._window_rounds += len(rounds)

    def with_measurements(self, result: Result) -> Result:
        """Analyze the last window, and add the flows, the bisection, the sweep and the coverage."""
        self._analyze_window()
        coverage = replace(
            result.coverage,
            measured=self.state.measured & self.state.launched,
            smallest_loss=self._smallest_loss,
            uplink_load=self._uplink_load,
            held_to=self._held_to,
            remarks=tuple(dict.fromkeys(chain.from_iterable(self._coverage_notes.values()))),
        )
        curves = tuple(point for _, point in sorted(self._curves.items()))
        return replace(
            result,
            flows=self._flows.flows(),
            coverage=coverage,
            bisection=self._bisections.main(),
            curves=curves,
        )

    def findings(self, result: Result) -> Findings:
        """Return the finding on uneven routes. Each window's findings are in the history already."""
        if self._routing.misfit:  # tables that misfit in one window confirm nothing in any
            self.state.history.unconfirm(lambda finding: lies_in_trunks(self.fabric, finding))
        return Findings(reported=self._routing.findings(self.state.launched))

    def incomplete(self, findings: Sequence[Finding]) -> list[str]:
        """Return what the diagnosis could not settle, and where the hosts may have been the limit."""
        return [*super().incomplete(findings), *self._host_limits.incomplete(findings)]

    def notes(self, findings: Sequence[Finding]) -> Iterator[str]:
        """Yield the latest window's notes, and those on the whole run."""
        yield from super().notes(findings)
        yield from self._routing.notes()
        if self._n_outliers and self.state.history.timeline.n_cycles > 1:
            yield (
                f"{self._n_outliers:,} of {counted(self._n_flows, 'flow')} were outliers or collided, "
                "on no part more often than chance explains: no fault"
            )
        yield from self._flows.notes()

    def _fits_the_window(self, step: Step) -> bool:
        """Keep apart a step that was cut off before its retests, or whose hosts had other CPUs."""
        short_of_cpus = self._host_limits.short_of_cpus
        alike = step.finished and short_of_cpus(step.launch) == short_of_cpus(self._window[-1].step.launch)
        return alike and self._window_flows < WINDOW_FLOWS and self._window_rounds < WINDOW_ROUNDS

    def _analyze_window(self) -> None:
        turns, beside, self._window, self._beside = self._window, self._beside, [], []
        self._window_flows = self._window_rounds = 0
        if not turns:
            return
        steered, routed = ([t for t in turns if bool(t.rounds[0].traces) == own] for own in (True, False))
        between = self._between_switches(beside) if beside else None
        analyzed = [self._analyze(steered, _Paths.STEERED)] if steered else []
        if routed:
            analyzed.append(self._analyze(routed, _Paths.AS_ROUTED, between.reaches if between else ()))
        if between:
            self._add_findings(beside, _tied(between, analyzed[-1][0], routed[-1].step.launch.transport))
        # The table of flows takes them cycle by cycle.
        for _, measure in sorted(chain.from_iterable(own for _, own in analyzed), key=lambda each: each[0]):
            measure()

    def _analyze(
        self, turns: Sequence[_Turn], paths: _Paths, causes: Sequence[Finding] = ()
    ) -> tuple["WindowAnalysis", list[tuple[int, Callable[[], None]]]]:
        """Take in the findings and the coverage. Return too, by their places, what adds the measurements."""
        last, steps = turns[-1].step, [turn.rounds for turn in turns]
        first_cycle = self.state.history.timeline.n_cycles == 1
        rates = [line_rates_of(self.fabric, turn.step.launch, turn.rounds) for turn in turns]
        excuse = partial(self._host_limits.excuse, last.launch)
        found = analyze_steps(self.fabric, last.launch, steps, first_cycle, excuse, causes)
        if self._host_limits.add_window([turn.step for turn in turns], rates, found.findings):
            among_peers = replace(last.launch, held_to_line_rate=False)
            found = analyze_steps(self.fabric, among_peers, steps, first_cycle, excuse, causes)
        self._add_findings(turns, found)
        self._add_coverage(found, paths, last.finished)
        blamed = np.zeros(self.fabric.n_endpoints, bool)
        blamed[[end for finding in (*found.findings, *found.reaches) for end in finding.endpoints]] = True
        if paths == _Paths.AS_ROUTED:
            self._routing.add(found.tables)
        self.add_notes(paths, last.finished, found.notes, found.incomplete)
        return found, [
            (turn.place, partial(self._add_measurements, turn, line, measured, blamed))
            for turn, line, measured in zip(turns, rates, found.steps, strict=True)
        ]

    def _between_switches(self, turns: Sequence[_Turn]) -> "WindowAnalysis":
        """Analyze steered turns, and keep what they show of the cables between switches. Add its coverage."""
        fabric, last, traces = self.fabric, turns[-1].step, turns[-1].rounds[0].traces
        assert traces
        launch = replace(last.launch, transport=traces.transport)
        found = analyze_steps(fabric, launch, [turn.rounds for turn in turns], list_outliers=False)
        self.add_notes(_Paths.STEERED_BESIDE, last.finished, found.of_traces, ())
        believed = bool(found.tables and not found.tables.misfit)
        own, links = fabric.between_switches & believed, untested(len(fabric.cable_a))
        for column, read in zip(vars(links).values(), vars(found.links).values(), strict=True):
            column[own] = read[own]
        if believed and (verified := found.coverage.verified):
            self.state.verified |= replace(verified, endpoints=np.zeros(fabric.n_endpoints, bool))
            if loss := found.coverage.smallest_loss.get("cable"):
                self._smallest_loss["cable"] = min(loss, self._smallest_loss.get("cable", loss))
        ids = {finding.id for finding in found.reaches}
        findings = tuple(finding for finding in found.findings if finding.id in ids)
        return replace(found, findings=findings, links=links, endpoints=untested(fabric.n_endpoints))

    def _add_findings(self, turns: Sequence[_Turn], found: "WindowAnalysis") -> None:
        history, finished = self.state.history, turns[-1].step.finished
        history.n_windows += finished
        history.links.add(found.links)
        history.endpoints.add(found.endpoints)
        for finding in found.findings:
            support = found.support[finding.id]
            where = zip((turns[step] for step in support.steps), support.rounds, strict=True)
            times = [(turn.place, turn.rounds[round_].time) for turn, round_ in where]
            history.add_scored(finding, times, support.score, finished)

    def _add_coverage(self, found: "WindowAnalysis", paths: _Paths, finished: bool) -> None:
        coverage = found.coverage
        self.state.measured |= coverage.measured
        self._held_to |= coverage.held_to
        if coverage.verified:
            self.state.verified |= coverage.verified
        if finished or paths not in self._coverage_notes:
            self._coverage_notes[paths] = coverage.remarks
        for kind, loss in coverage.smallest_loss.items():
            self._smallest_loss[kind] = min(loss, self._smallest_loss.get(kind, loss))
        for leaf, load in coverage.uplink_load.items():
            self._uplink_load[leaf] = max(load, self._uplink_load.get(leaf, load))

    def _add_measurements(
        self, turn: _Turn, line: LineRates, measured: "StepMeasurements", blamed: Bools
    ) -> None:
        step, rounds, flows = turn.step, turn.rounds, measured.flows
        self._flows.add(replace(flows, line_share=line.shares), step.cycle, len(rounds))
        self.state.crossed_a_cable |= bool((flows.crosses != Crosses.NODE).any())
        self.state.history.timeline.add_shares(turn.place, flows)
        if measured.bisection:
            self._bisections.add(step.cycle, step.number, line.with_shares(measured.bisection), flows)
        self._curves |= {(point.crosses, point.size_bytes): point for point in _curve(self.fabric, rounds)}
        slow = flows.gbytes_per_s < self.fabric.topology.marks.peer_warn * flows.expected
        self._n_flows += len(flows.src)
        self._n_outliers += int((slow & ~blamed[flows.src] & ~blamed[flows.dst]).sum())
        if step.finished:
            # With other nodes in the job, pairs take other paths, so their bandwidths are not comparable.
            alike = step.number, step.launch.endpoints
            self.state.history.add_levels(alike, rounds[0].time, step.cycle, measured.levels)


@dataclass(frozen=True)
class StepMeasurements:
    """What was measured in one step of one cycle and turn."""

    flows: Flows
    """The rounds' rows in the order given; `round` is the place in that sequence."""
    bisection: Bisection | None
    levels: Floats
    """By endpoint, the GB/s that it gives alone; NaN where something else may have held it down."""


@dataclass(frozen=True)
class Support:
    """The evidence for a finding."""

    score: float
    steps: Ints
    rounds: Ints
    """Each step that showed it, and the first of that step's rounds that did."""


@dataclass(frozen=True)
class WindowAnalysis:
    """What some steps show together."""

    steps: tuple[StepMeasurements, ...]
    findings: tuple[Finding, ...]
    support: Mapping[str, Support]
    links: BandwidthTable
    endpoints: BandwidthTable
    coverage: Coverage
    notes: tuple[str, ...] = ()
    incomplete: tuple[str, ...] = ()
    tables: TablesFit | None = None
    of_traces: tuple[str, ...] = ()
    """Those of the notes that say what became of the traces."""
    reaches: tuple[Finding, ...] = ()
    """The findings that steered flows put between switches, each with all that it could lie in and slow."""
    explained: tuple[tuple[Finding, Finding], ...] = ()
    """The findings that are left out, each after the cause that steered flows found for it."""

    @property
    def flows(self) -> Flows:
        """Return the last step's flows."""
        return self.steps[-1].flows

    @property
    def bisection(self) -> Bisection | None:
        """Return the last step's bisection."""
        return self.steps[-1].bisection


def _tied(steered: WindowAnalysis, hashed: WindowAnalysis, transport: str) -> WindowAnalysis:
    """Add to what steered flows found what it cost those that were left to the hash."""
    flows, reaches = Flows.joined([step.flows for step in hashed.steps]), {f.id: f for f in steered.reaches}

    def tied(finding: Finding) -> Finding:
        effects = [effect for cause, effect in hashed.explained if cause.id == finding.id]
        lines = [f"It explains {f.kind} {f.target}: {f.summary}" for f in effects[:_EFFECTS_LISTED]]
        return replace(
            finding, evidence=(*finding.evidence, *cost_to(flows, reaches[finding.id], transport), *lines)
        )

    return replace(steered, findings=tuple(map(tied, steered.findings)))


def analyze_step(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> WindowAnalysis:
    """Analyze the rounds of one step of one cycle and turn, retests included."""
    return analyze_steps(fabric, launch, [rounds])


def analyze_steps(
    fabric: Fabric,
    launch: Launch,
    steps: Sequence[Sequence[PairRound]],
    list_outliers: bool = True,
    excuse: Callable[[Finding], Finding] = lambda finding: finding,
    causes: Sequence[Finding] = (),
) -> WindowAnalysis:
    """Analyze steps on all their flows at once. A long run has too many outliers to list them.

    `excuse` may lower a finding for what is known of its hosts, before it marks any part. One that any of
    the `causes` explains is left out.
    """
    samples = [gather(fabric.topology, rounds) for rounds in steps]
    diagnosis = diagnose(fabric, launch, samples, list_outliers)
    traced = diagnosis.fabric if isinstance(diagnosis.fabric, TracedFabric) else None
    seen, faults, sides = diagnosis.seen, diagnosis.faults, Sides(fabric, diagnosis.seen)
    inside_node = {_id(fault) for fault in faults if seen.local[fault.rows].any()}
    findings = tuple(
        finding if finding.id in inside_node else with_line_share(traced or fabric, finding)
        for finding in findings_of(diagnosis, list(chain.from_iterable(steps)))
    )
    explained = {f.id: (c, f) for f in findings for c in causes[::-1] if explains(fabric, c, f)}
    faults = [fault for fault in faults if _id(fault) not in explained]
    # `excuse` goes by the given cables.
    given = [excuse(given_finding(traced, f) if traced else f) for f in findings if f.id not in explained]
    original = {finding.id: finding for finding in findings}
    findings = tuple(
        replace(f, cables=original[f.id].cables, endpoints=original[f.id].endpoints) for f in given
    )
    endpoints = endpoint_readings(diagnosis, sides, findings)
    in_some_cables = {_id(fault) for fault in faults if fault.partial}
    measured = np.zeros(fabric.n_endpoints, bool)
    for step in samples:
        measured[step.src] = measured[step.dst] = True
    coverage = coverage_of(diagnosis, sides, measured)
    if not seen.local.all():
        coverage = with_sensitivity(coverage, diagnosis, sides, endpoints)
    reasons = [*diagnosis.incomplete]
    reasons += filter(None, (reason_for(f) for f in faults if not f.fails and f.ratio < seen.fail[f.rows[0]]))
    if launch.require_all:
        reasons += (f"--require-all: tested {how}" for how in partly_tested(diagnosis, sides))
    bounds, weak = pairwise(accumulate(map(len, samples), initial=0)), diagnosis.weak
    links = cable_readings(diagnosis, endpoints, findings, in_some_cables)
    reaches: tuple[Finding, ...] = ()
    of_traces: tuple[str, ...] = ()
    support = _support(diagnosis)
    if traced:
        links = given_links(traced, links)
        coverage = replace(coverage, verified=coverage.verified and given_parts(traced, coverage.verified))
        reaches = tuple(reach_of(traced, finding) for finding in findings if lies_in_trunks(traced, finding))
        unused = [finding for finding in unused_uplinks(traced) if finding.id not in support]
        given, reaches = [*given, *unused], (*reaches, *unused)
        support |= {finding.id: Support(np.inf, np.zeros(1, int), np.zeros(1, int)) for finding in unused}
    if diagnosis.tables and samples[0].traces:
        of_traces = tuple(notes_on_traces(diagnosis.fabric, diagnosis.tables, launch.transport))
    return WindowAnalysis(
        steps=tuple(
            _measurements(fabric, diagnosis, rounds, step, slice(*rows), weak)
            for rounds, step, rows in zip(steps, samples, bounds, strict=True)
        ),
        findings=tuple(given),
        support=support,
        links=links,
        endpoints=endpoints,
        coverage=coverage,
        notes=(*notes_on(diagnosis, sides), *of_traces),
        incomplete=tuple(dict.fromkeys(reasons)),
        tables=diagnosis.tables,
        of_traces=of_traces,
        reaches=reaches,
        explained=tuple(explained.values()),
    )


def _id(fault: Fault) -> str:
    return f"{fault.kind}:{fault.target}"


def _support(diagnosis: Diagnosis) -> dict[str, Support]:
    seen, by_id = diagnosis.seen, dict[str, list[Fault]]()
    for fault in diagnosis.faults:
        by_id.setdefault(_id(fault), []).append(fault)
    support = {}
    for name, faults in by_id.items():
        rows = np.unique(np.concatenate([fault.rows for fault in faults]))
        steps, first = np.unique(seen.step[rows], return_index=True)
        rounds = seen.round[rows[first]] - seen.round[np.searchsorted(seen.step, steps)]
        support[name] = Support(
            sum(fault.score if fault.measured else np.inf for fault in faults), steps, rounds
        )
    return support


def _measurements(
    fabric: Fabric,
    diagnosis: Diagnosis,
    rounds: Sequence[PairRound],
    samples: Samples,
    rows: slice,
    weak: Bools,
) -> StepMeasurements:
    seen = diagnosis.seen
    crosses = np.where(seen.local[rows], np.uint8(Crosses.NODE), fabric.crosses(samples.src, samples.dst))
    # Where everything is slow, what the others give is no baseline.
    scale = np.where(seen.slow_everywhere[rows], seen.line[rows] / seen.healthy[rows], 1)
    expected = np.where(seen.warn[rows] > 0, seen.likely[rows] * scale, np.nan)
    flows = Flows(
        samples.round,
        samples.src,
        samples.dst,
        samples.rate,
        expected,
        crosses,
        samples.status,
        weak[rows],
        samples.retest,
    )
    own = rows.start + np.flatnonzero(
        ~seen.local[rows] & ~seen.collided[rows] & (seen.rate[rows] > 0) & np.isfinite(seen.healthy[rows])
    )
    alone = np.tile(seen.rate[own] * seen.healthy[own] / seen.fair[own], 2)
    levels = quantiles(np.r_[2 * seen.src[own], 2 * seen.dst[own] + 1], alone, MOST, 2 * fabric.n_endpoints)
    levels = levels.reshape(-1, 2).min(axis=1)
    if seen.by_node[rows].any():
        levels = levels[fabric.first_of_node]
    return StepMeasurements(flows, bisection_of(fabric, rounds, samples, flows), levels)


def _curve(fabric: Fabric, rounds: Iterable[PairRound]) -> list[CurvePoint]:
    """Return the spread at each size of a sweep, for each class of pair."""
    samples: dict[tuple[int, int], list[Floats]] = {}
    for round_ in rounds:
        if not round_.curve or round_.key.attempt:
            continue
        crosses = fabric.crosses(round_.src, round_.dst)
        if round_.profile == LOCAL:  # NVLink may join several hosts
            crosses[:] = Crosses.NODE
        largest = [(round_.size_bytes, round_.gbytes_per_s)] if round_.size_bytes else []
        for size, rates in dict([*round_.curve, *largest]).items():
            for tier in np.unique(crosses[rates > 0]):
                samples.setdefault((int(tier), size), []).append(rates[(crosses == tier) & (rates > 0)])
    return [
        CurvePoint(Crosses(tier).word, size, *map(float, np.quantile(np.concatenate(rates), (0, 0.5, 1))))
        for (tier, size), rates in samples.items()
    ]


class _FlowTable:
    """The last cycle's flows, and as many of the earlier ones as matter."""

    def __init__(self) -> None:
        self._old: list[Flows] = []
        self._n_old = 0
        self._last: list[Flows] = []
        self._cycle = 0
        self._n_rounds = 0
        self._weak_only = False
        self._stride = 1
        self._n_weak = 0

    def add(self, flows: Flows, cycle: int, n_rounds: int) -> None:
        """Take in a step's flows, numbering its rounds on from the last."""
        if cycle != self._cycle:
            for earlier in self._last:
                self._retire(earlier)
            self._last, self._cycle = [], cycle
        self._last.append(replace(flows, round=flows.round.astype(np.int32) + self._n_rounds))
        self._n_rounds += n_rounds

    def flows(self) -> Flows:
        """Return the rows kept."""
        return Flows.joined([*self._old, *self._last] or [NO_FLOWS])

    def notes(self) -> list[str]:
        """Say which rows were left out."""
        if not self._weak_only:
            return []
        share = "those" if self._stride == 1 else f"one in {self._stride} of those"
        return [f"the pairs listed are the last cycle's, and {share} weak before it; the journal has all"]

    def _retire(self, flows: Flows) -> None:
        if self._weak_only:
            weak = np.flatnonzero(flows.weak)
            flows = flows.rows(weak[-self._n_weak % self._stride :: self._stride])
            self._n_weak += len(weak)
        self._old.append(flows)
        self._n_old += len(flows.src)
        if self._n_old > MOST_OLD_ROWS or len(self._old) > 256:
            self._compact()

    def _compact(self) -> None:
        old = Flows.joined(self._old)
        if len(old.src) > MOST_OLD_ROWS and not self._weak_only:
            old, self._weak_only = old.rows(old.weak), True
        while len(old.src) > MOST_OLD_ROWS:
            old, self._stride = old.rows(np.arange(0, len(old.src), 2)), self._stride * 2
        self._old, self._n_old = [old], len(old.src)
