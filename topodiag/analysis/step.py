"""Judge steps of pairs: their fixed rounds and their retests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise

import numpy as np

from topodiag.analysis.diagnosis.bisection import bisection_of
from topodiag.analysis.diagnosis.coverage import coverage_of, notes_on, shortfalls
from topodiag.analysis.diagnosis.diagnose import Diagnosis, diagnose
from topodiag.analysis.diagnosis.edges import Sides, endpoint_parts, link_parts
from topodiag.analysis.diagnosis.faults import Fault
from topodiag.analysis.diagnosis.samples import Samples, gather
from topodiag.analysis.diagnosis.tables_fit import TablesFit
from topodiag.analysis.diagnosis.tuning import MOST
from topodiag.analysis.diagnosis.wording import Wording, reason_for
from topodiag.analysis.result import Bisection, Coverage, Finding, Flows, Parts
from topodiag.arrays import Bools, Floats, Ints, quantiles
from topodiag.journal.records import Launch, PairRound
from topodiag.topology.fabric import Crosses, Fabric


@dataclass(frozen=True)
class StepFigures:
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
class Judgement:
    """What some steps show together."""

    steps: tuple[StepFigures, ...]
    findings: tuple[Finding, ...]
    support: Mapping[str, Support]
    links: Parts
    endpoints: Parts
    coverage: Coverage
    notes: tuple[str, ...] = ()
    incomplete: tuple[str, ...] = ()
    tables: TablesFit | None = None

    @property
    def flows(self) -> Flows:
        """Return the last step's flows."""
        return self.steps[-1].flows

    @property
    def bisection(self) -> Bisection | None:
        """Return the last step's bisection figure."""
        return self.steps[-1].bisection


def judge_step(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> Judgement:
    """Judge the rounds of one step of one cycle and turn, retests included."""
    return judge_steps(fabric, launch, [rounds])


def judge_steps(
    fabric: Fabric, launch: Launch, steps: Sequence[Sequence[PairRound]], list_dips: bool = True
) -> Judgement:
    """Judge steps on all their flows at once. A long run has too many passing dips to list them."""
    samples = [gather(fabric.topology, rounds) for rounds in steps]
    diagnosis = diagnose(fabric, launch, samples, list_dips)
    seen, faults, sides = diagnosis.seen, diagnosis.faults, Sides(fabric, diagnosis.seen)
    findings = _findings(diagnosis, list(chain.from_iterable(steps)))
    endpoints = endpoint_parts(diagnosis, sides, findings)
    partial = {_id(fault) for fault in faults if fault.partial}
    measured = np.zeros(fabric.n_endpoints, bool)
    for step in samples:
        measured[step.src] = measured[step.dst] = True
    reasons = [*diagnosis.incomplete]
    reasons += filter(None, (reason_for(f) for f in faults if not f.fails and f.ratio < seen.fail[f.rows[0]]))
    if launch.require_all:
        reasons += (f"--require-all: {line[0].lower()}{line[1:]}" for line in shortfalls(diagnosis, sides))
    bounds, weak = pairwise(accumulate(map(len, samples), initial=0)), diagnosis.weak
    return Judgement(
        steps=tuple(
            _figures(fabric, diagnosis, rounds, step, slice(*rows), weak)
            for rounds, step, rows in zip(steps, samples, bounds, strict=True)
        ),
        findings=findings,
        support=_support(diagnosis),
        links=link_parts(diagnosis, endpoints, findings, partial),
        endpoints=endpoints,
        coverage=coverage_of(diagnosis, sides, measured),
        notes=tuple(notes_on(diagnosis, sides)),
        incomplete=tuple(dict.fromkeys(reasons)),
        tables=diagnosis.tables,
    )


def _id(fault: Fault) -> str:
    return f"{fault.kind}:{fault.target}"


def _findings(diagnosis: Diagnosis, rounds: Sequence[PairRound]) -> tuple[Finding, ...]:
    """Return one finding for each part, the worst first."""
    starts = accumulate((len(round_.src) for round_ in rounds), initial=0)
    details = {
        int(diagnosis.seen.same_as[start + row]): detail
        for start, round_ in zip(starts, rounds, strict=False)
        for row, detail in round_.details.items()
        if 0 <= row < len(round_.src)
    }
    found = list(map(Wording(diagnosis, details).finding, diagnosis.faults))
    found.sort(key=lambda f: (f.severity != "fail", f.kind == "path", not f.confirmed, f.ratio))
    by_id: dict[str, Finding] = {}
    for finding in found:
        worst = by_id.setdefault(finding.id, finding)
        if worst is not finding:
            direction = worst.direction if worst.direction == finding.direction else "both"
            by_id[finding.id] = replace(
                worst, direction=direction, evidence=(*worst.evidence, finding.summary)
            )
    return tuple(by_id.values())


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


def _figures(
    fabric: Fabric,
    diagnosis: Diagnosis,
    rounds: Sequence[PairRound],
    samples: Samples,
    rows: slice,
    weak: Bools,
) -> StepFigures:
    seen = diagnosis.seen
    crosses = np.where(seen.local[rows], np.uint8(Crosses.NODE), fabric.crosses(samples.src, samples.dst))
    # Where everything is slow, what the others give is no standard.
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
    return StepFigures(flows, bisection_of(rounds, samples, flows), levels)
