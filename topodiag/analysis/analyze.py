"""The one analyser: fold a run's records into a result, holding a bounded window of samples at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.collapse import collapse_notices
from topodiag.analysis.collectives import judge_collectives
from topodiag.analysis.contract import hold_to_contract
from topodiag.analysis.diagnosis.samples import off_path
from topodiag.analysis.history.attendance import Attendance
from topodiag.analysis.history.continuity import Continuity
from topodiag.analysis.history.figures import Figures
from topodiag.analysis.history.health import Health
from topodiag.analysis.history.host_limits import HostLimits
from topodiag.analysis.history.ledger import Ledger
from topodiag.analysis.history.notices import NoticeBoard
from topodiag.analysis.history.routing import Routing
from topodiag.analysis.history.steps import Step, Turn, in_steps
from topodiag.analysis.latency.step import judge_latency
from topodiag.analysis.line_rate import line_rates_of
from topodiag.analysis.result import Finding, Result
from topodiag.analysis.step import judge_steps
from topodiag.hostrange import natural_key
from topodiag.journal.records import End, Launch, Notices, Run, StepEnd
from topodiag.topology.fabric import Fabric

WINDOW_FLOWS, WINDOW_ROUNDS = 200_000, 2_000
"""Steps are judged together until they hold this many flows or rounds."""
MOST_REASONS = 10
"""Later steps' reasons for an incomplete verdict add nothing to this many."""


def analyze(run: Run) -> Result:
    """Return the verdict on a run, however long it is and however it ended."""
    items = in_steps(run.topology, run.records())
    first = next(items)
    assert isinstance(first, Launch), "a run begins with a launch"
    analysis = _Analysis(Fabric(run.topology), first, run)
    for item in items:
        analysis.add(item)
    return hold_to_contract(replace(analysis.result(), folder=run.folder))


class _Analysis:
    """All that is kept of the records read so far."""

    def __init__(self, fabric: Fabric, first: Launch, run: Run) -> None:
        self._fabric = fabric
        self._attendance = Attendance(fabric, first, run.running)
        self._continuity = Continuity(fabric, first)
        self._board = NoticeBoard(fabric.topology)
        self._ledger = Ledger(fabric)
        self._figures = Figures(fabric)
        self._health = Health(fabric, run)
        self._health.add(first)
        self._routing = Routing(fabric)
        self._host_limits = HostLimits(fabric)
        self._window: list[Turn] = []
        self._n_flows = self._n_rounds = 0
        self._notes: dict[int | None, Sequence[str]] = {}
        """The latest window's, under None, and the latest of each step of collectives."""
        self._incomplete: dict[str, None] = {}

    def add(self, item: Step | Launch | Notices | StepEnd | End) -> None:
        if notices := self._continuity.add(item):
            self._board.add(notices)
        self._health.add(item)
        match item:
            case Step():
                self._add_step(item)
            case Launch():
                self._attendance.resume(item)
                self._board.forget_interruptions()
            case Notices():
                self._board.add(item)
                self._host_limits.add_notices(self._attendance.launch, item.notices)
                for notice in item.notices:
                    if notice.level in ("fail", "incomplete"):
                        self._attendance.excuse(self._board.endpoints_of(notice))
            case StepEnd():
                self._ledger.timeline.add_heat(item)
            case End():
                self._attendance.ended = True

    def _add_step(self, step: Step) -> None:
        # A step that was cut off lacks its retests, and is judged apart.
        if not step.finished or self._n_flows >= WINDOW_FLOWS or self._n_rounds >= WINDOW_ROUNDS:
            self._judge_window()
        for rounds in step.turns.values():
            tested = np.zeros(self._fabric.n_endpoints, bool)
            for round_ in rounds:
                on_path = ~off_path(self._fabric.topology, round_) | (round_.gbytes_per_s == 0)
                tested[round_.src[on_path]] = tested[round_.dst[on_path]] = True
            if rounds[0].latency and any(len(round_.src) for round_ in rounds):
                late = judge_latency(self._fabric, step.launch, rounds)
                self._figures.add_latencies(late.rows, step.cycle, len(rounds))
                self._ledger.add_groups(step, late.findings, tested, rounds[0].time)
                self._add_remarks(step, step.number, late.notes, late.incomplete)
            elif any(len(round_.src) for round_ in rounds):
                place = self._ledger.timeline.add(
                    rounds[0].time, step.cycle, step.number, tested if step.finished else None
                )
                self._board.add(Notices(rounds[0].time, collapse_notices(self._fabric, step.launch, rounds)))
                self._window.append(Turn(step, rounds, place))
                self._n_flows += sum(len(round_.src) for round_ in rounds)
                self._n_rounds += len(rounds)
        if step.collectives:
            groups = judge_collectives(self._fabric, step.launch, step.collectives)
            tested = self._figures.add_groups(step)
            self._ledger.add_groups(step, groups.findings, tested, step.collectives[0].time)
            self._add_remarks(step, step.number, groups.notes, groups.incomplete)

    def _judge_window(self) -> None:
        turns, self._window, self._n_flows, self._n_rounds = self._window, [], 0, 0
        if turns:
            last, first_cycle = turns[-1].step, self._ledger.timeline.n_cycles == 1
            steps = [turn.rounds for turn in turns]
            rates = [line_rates_of(self._fabric, turn.step.launch, turn.rounds) for turn in turns]
            judgement = judge_steps(self._fabric, last.launch, steps, first_cycle)
            if self._host_limits.add_pairs(turns, rates, judgement.findings):
                among_peers = replace(last.launch, held_to_line_rate=False)
                judgement = judge_steps(self._fabric, among_peers, steps, first_cycle)
            self._figures.add_pairs(turns, rates, judgement, last.finished or None not in self._notes)
            self._ledger.add_pairs(turns, judgement)
            self._routing.add(judgement.tables)
            self._add_remarks(last, None, judgement.notes, judgement.incomplete)

    def _add_remarks(
        self, step: Step, key: int | None, notes: Sequence[str], incomplete: Sequence[str]
    ) -> None:
        if step.finished or key not in self._notes:
            self._notes[key] = notes
        if step.finished and len(self._incomplete) < MOST_REASONS:
            self._incomplete |= dict.fromkeys(incomplete)

    def result(self) -> Result:
        self._judge_window()
        attendance, figures, timeline = self._attendance, self._figures, self._ledger.timeline
        timed = attendance.launch.command == "burnin" or timeline.n_cycles > 1
        tracks, by_chance = self._ledger.tracks()
        inferred = [track.dated(timeline) if timed else track.finding for track in tracks]
        inferred = self._routing.with_findings(inferred, attendance.launched)
        reported = self._board.findings(attendance.launch, timed)
        coverage = figures.coverage(attendance.launched)
        findings = _ordered(self._health.findings(inferred, reported, coverage, figures.flows.flows()))
        links, endpoints = figures.parts(findings, attendance.dropped)
        self._health.clear_victims(links, endpoints, findings)
        reasons = self._board.lines("incomplete")
        incomplete = (
            *reasons,
            *attendance.incomplete(coverage.measured, figures.crossed_a_cable, explained=bool(reasons)),
            *self._incomplete,
            *self._host_limits.incomplete(),
        )
        notes = (
            *attendance.notes(coverage.measured, figures.crossed_a_cable),
            *self._board.lines("note"),
            *(line for lines in self._notes.values() for line in lines),
            *self._routing.notes(),
            *by_chance,
            *self._health.notes(findings),
            *figures.flows.notes(),
        )
        standing = {finding.id for finding in findings}
        seen_at = {track.finding.id: track.times for track in tracks if track.finding.id in standing}
        return Result(
            self._fabric.topology,
            attendance.launch,
            figures.flows.flows(),
            links,
            endpoints,
            coverage,
            findings,
            tuple(dict.fromkeys(incomplete)),
            tuple(dict.fromkeys(notes)),
            figures.bisection(),
            figures.curves,
            timeline.points(seen_at) if timed else (),
            figures.groups.rows(),
            watched_cables=self._health.watched_cables,
            latencies=figures.latencies.rows(),
        )


def _ordered(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Put failures first, and among those wrong cabling, then the widest, then the deepest."""

    def rank(finding: Finding) -> tuple[object, ...]:
        width = 0 if finding.kind == "path" else len(finding.endpoints)
        ratio = np.inf if finding.ratio is None else round(finding.ratio, 2)
        inferred = finding.kind not in ("miswired", "missing", "degraded")
        return finding.severity != "fail", inferred, -width, ratio, natural_key(finding.id)

    return tuple(sorted(findings, key=rank))
