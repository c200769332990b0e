"""The one analyser: fold a run's records into a result, holding one step's samples at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.collectives import judge_collectives
from topodiag.analysis.history.attendance import Attendance
from topodiag.analysis.history.causes import with_seen_causes
from topodiag.analysis.history.figures import Figures
from topodiag.analysis.history.health import Health
from topodiag.analysis.history.notices import NoticeBoard
from topodiag.analysis.history.sightings import Sightings
from topodiag.analysis.history.steps import Remarks, Step, in_steps
from topodiag.analysis.history.weighing import weigh
from topodiag.analysis.result import Finding, Result
from topodiag.analysis.step import judge_step
from topodiag.hostrange import natural_key
from topodiag.journal.records import End, Launch, Notices, Run, StepEnd
from topodiag.topology.fabric import Fabric

MOST_REASONS = 10
"""Later steps' reasons for an incomplete verdict add nothing to this many."""


def analyze(run: Run) -> Result:
    """Return the verdict on a run, however long it is and however it ended."""
    items = in_steps(run.topology, run.records())
    first = next(items)
    assert isinstance(first, Launch), "a run begins with a launch"
    analysis = _Analysis(Fabric(run.topology), first)
    for item in items:
        analysis.add(item)
    return replace(analysis.result(), folder=run.folder)


class _Analysis:
    """All that is kept of the records read so far."""

    def __init__(self, fabric: Fabric, first: Launch) -> None:
        self._fabric = fabric
        self._attendance = Attendance(fabric, first)
        self._board = NoticeBoard(fabric.topology)
        self._sightings = Sightings(fabric)
        self._figures = Figures(fabric)
        self._health = Health(fabric.topology)
        self._notes = Remarks()
        self._incomplete: dict[str, None] = {}

    def add(self, item: Step | Launch | Notices | StepEnd | End) -> None:
        match item:
            case Step():
                self._add_step(item)
            case Launch():
                self._attendance.resume(item)
                self._board.forget_interruptions()
            case Notices():
                self._board.add(item)
                for notice in item.notices:
                    if notice.level in ("fail", "incomplete"):
                        self._attendance.excuse(self._board.endpoints_of(notice))
            case StepEnd():
                self._health.add(item)
                self._sightings.diary.add_heat(item)
            case End():
                self._attendance.ended = True

    def _add_step(self, step: Step) -> None:
        for turn, rounds in step.turns.items():
            judgement = judge_step(self._fabric, step.launch, rounds)
            self._figures.add_pairs(step, rounds, judgement)
            self._sightings.add_pairs(step, rounds, judgement)
            self._add_remarks(step, turn, judgement.notes, judgement.incomplete)
        if step.collectives:
            groups = judge_collectives(self._fabric, step.launch, step.collectives)
            self._sightings.add_groups(step, groups.findings, self._figures.add_groups(step))
            self._add_remarks(step, -1, groups.notes, groups.incomplete)

    def _add_remarks(self, step: Step, turn: int, notes: Sequence[str], incomplete: Sequence[str]) -> None:
        self._notes.add(step, turn, notes)
        if step.finished and len(self._incomplete) < MOST_REASONS:
            self._incomplete |= dict.fromkeys(incomplete)

    def result(self) -> Result:
        attendance, figures, diary = self._attendance, self._figures, self._sightings.diary
        timed = attendance.launch.command == "burnin" or diary.n_cycles > 1
        weighed = weigh(self._sightings, timed, attendance.launch.rails_chosen)
        reported = self._board.findings(attendance.launch, timed)
        findings = _ordered(self._health.with_evidence(with_seen_causes(weighed.findings, reported)))
        coverage = figures.coverage(attendance.launched)
        links, endpoints = figures.parts(findings, attendance.dropped)
        reasons = self._board.lines("incomplete")
        incomplete = (
            *reasons,
            *attendance.incomplete(coverage.measured, figures.crossed_a_cable, explained=bool(reasons)),
            *self._incomplete,
        )
        notes = (
            *attendance.notes(coverage.measured, figures.crossed_a_cable),
            *self._board.lines("note"),
            *self._notes.lines(),
            *weighed.notes,
            *self._health.notes(findings),
            *figures.flows.notes(),
        )
        seen_at = {f.id: weighed.seen_at.get(f.id, ()) for f in findings}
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
            diary.timeline(seen_at) if timed else (),
            figures.groups.rows(),
        )


def _ordered(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Put failures first, and among those wrong cabling, then the widest, then the deepest."""

    def rank(finding: Finding) -> tuple[object, ...]:
        width = 0 if finding.kind == "path" else len(finding.endpoints)
        ratio = np.inf if finding.ratio is None else round(finding.ratio, 2)
        inferred = finding.kind not in ("miswired", "missing", "degraded")
        return finding.severity != "fail", inferred, -width, ratio, natural_key(finding.id)

    return tuple(sorted(findings, key=rank))
