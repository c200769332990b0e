"""The one analyser: fold a run's records into a result, holding one step's samples at a time."""

from dataclasses import replace

import numpy as np

from topodiag.analysis.history.attendance import Attendance
from topodiag.analysis.history.figures import (
    FlowTable,
    GroupTable,
    PartTable,
    curve_points,
    typical_bisection,
)
from topodiag.analysis.history.notices import NoticeBoard
from topodiag.analysis.history.steps import Step, in_steps
from topodiag.analysis.result import Coverage, CurvePoint, Result
from topodiag.analysis.step import Judgement, judge_step
from topodiag.journal.records import End, Launch, Notices, Run
from topodiag.topology.fabric import Fabric


def analyze(run: Run) -> Result:
    """Return the verdict on a run, however long it is and however it ended."""
    fabric = Fabric(run.topology)
    items = in_steps(run.topology, run.records())
    first = next(items)
    assert isinstance(first, Launch)
    attendance, board = Attendance(fabric, first), NoticeBoard(run.topology)
    flows, groups = FlowTable(), GroupTable()
    links, endpoints = PartTable(len(fabric.cable_a)), PartTable(fabric.n_endpoints)
    measured, crossed = np.zeros(fabric.n_endpoints, bool), False
    judged: list[Judgement] = []
    curves: list[CurvePoint] = []
    for item in items:
        if isinstance(item, Launch):
            attendance.resume(item)
        elif isinstance(item, Notices):
            board.add(item)
        elif isinstance(item, End):
            attendance.ended = True
        elif isinstance(item, Step):
            for rounds in item.turns.values():
                one = judge_step(fabric, item.launch, rounds)
                judged.append(one)
                flows.add(one.flows, item.cycle, len(rounds))
                links.add(one.links)
                endpoints.add(one.endpoints)
                measured |= one.coverage.measured
                crossed |= bool(one.flows.crosses.any())
                curves += curve_points(fabric, rounds)
    found = {
        f.id: f
        for f in (*board.findings(len(first.endpoints), False), *(f for j in judged for f in j.findings))
    }
    coverage = (
        replace(judged[-1].coverage, measured=measured) if judged else Coverage(attendance.launched, measured)
    )
    n = len(fabric.cable_a)
    return Result(
        run.topology,
        attendance.launch,
        flows.flows(),
        links.parts(np.ones(n, bool), np.zeros(n, bool)),
        endpoints.parts(measured, attendance.dropped),
        coverage,
        tuple(sorted(found.values(), key=lambda f: f.severity)),
        (
            *attendance.incomplete(measured, crossed),
            *board.lines("incomplete"),
            *(i for j in judged for i in j.incomplete),
        ),
        (*attendance.notes(), *board.lines("note"), *(i for j in judged for i in j.notes)),
        typical_bisection([j.bisection for j in judged if j.bisection]),
        tuple(curves),
        (),
        groups.rows(),
        run.folder,
    )
