"""Gather a stream of records into steps, holding one step at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from topodiag.arrays import Bools
from topodiag.journal.notice import Notice
from topodiag.journal.records import (
    CollectiveRound,
    End,
    Launch,
    Notices,
    PairRound,
    Record,
    Status,
    StepEnd,
)
from topodiag.topology.model import Topology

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


class Turn(NamedTuple):
    """The rounds of pairs of one turn of a step, and their place in the run's timeline."""

    step: Step
    rounds: Sequence[PairRound]
    place: int


def in_steps(
    topology: Topology, records: Iterable[Record]
) -> Iterator[Step | Launch | Notices | StepEnd | End]:
    """Yield rounds as whole steps, their notices apart, and other records as they are."""
    launch: Launch | None = None
    step: Step | None = None
    for record in records:
        if isinstance(record, PairRound | CollectiveRound):
            if step and (step.cycle, step.number) != record.key[:2]:
                yield step
                step = None
            assert launch, "a run begins with a launch"
            step = step or Step(launch, record.key.cycle, record.key.step)
            if isinstance(record, PairRound):
                step.turns.setdefault(record.key.turn, []).append(record)
            else:
                step.collectives.append(record)
            if not record.notices:
                continue
            record = Notices(record.time, record.notices)
        if isinstance(record, Launch):
            launch = record
        elif step and isinstance(record, Notices):
            _excuse_stalls(topology, step, record.notices)
        elif step:
            yield step
            step = None
        yield record
    if step:
        step.finished = False
        yield step


def _excuse_stalls(topology: Topology, step: Step, notices: Iterable[Notice]) -> None:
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
    )
