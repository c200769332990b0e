"""Judge one step: its fixed rounds and their retests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from topodiag.analysis.judge.bisection import bisection_of
from topodiag.analysis.judge.coverage import coverage_of, notes_on, nothing_shown_sound, reasons_for_doubt
from topodiag.analysis.judge.diagnosis import Diagnosis, diagnose
from topodiag.analysis.judge.edges import endpoint_parts, link_parts
from topodiag.analysis.judge.samples import Samples, gather
from topodiag.analysis.judge.wording import Wording
from topodiag.analysis.result import Bisection, Coverage, Finding, Flows, Parts
from topodiag.journal.records import Launch, PairRound
from topodiag.topology.fabric import Crosses, Fabric


@dataclass(frozen=True)
class Judgement:
    """What one step of one cycle and turn shows."""

    flows: Flows
    """The rounds' rows in the order given; `round` is the place in that sequence."""
    findings: tuple[Finding, ...]
    links: Parts
    endpoints: Parts
    coverage: Coverage
    bisection: Bisection | None = None
    notes: tuple[str, ...] = ()
    incomplete: tuple[str, ...] = ()


def judge_step(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> Judgement:
    """Judge the rounds of one step of one cycle and turn, retests included."""
    samples = gather(rounds)
    media = diagnose(fabric, launch, samples)
    network = next((medium for medium in media if not medium.evidence.local), None)
    evidence = network.evidence if network else None
    findings = _findings(media, _details(rounds))
    partial = {f"{f.kind}:{f.target}" for medium in media for f in medium.faults if f.partial}
    flows = _flows(fabric, samples, media)
    endpoints = endpoint_parts(fabric, evidence, findings)
    doubts = reasons_for_doubt(evidence, samples.select(evidence.samples.row)) if evidence else []
    doubts += nothing_shown_sound(network) if network else []
    notes = notes_on(network) if network else []
    if unlisted := sum(medium.pairs.unlisted for medium in media):
        notes.append(
            f"{unlisted:,} more weak pairs are marked among the pairs, with no finding of their own."
        )
    return Judgement(
        flows=flows,
        findings=findings,
        links=link_parts(fabric, evidence, endpoints, findings, partial),
        endpoints=endpoints,
        coverage=coverage_of(fabric, launch, samples, network),
        bisection=bisection_of(rounds, samples, flows),
        notes=tuple(notes),
        incomplete=tuple(doubts),
    )


def _details(rounds: Sequence[PairRound]) -> dict[int, str]:
    starts = accumulate((len(round_.src) for round_ in rounds), initial=0)
    return {
        start + row: detail
        for start, round_ in zip(starts, rounds, strict=False)
        for row, detail in round_.details.items()
    }


def _findings(media: Sequence[Diagnosis], details: Mapping[int, str]) -> tuple[Finding, ...]:
    """Return one finding for each part, the worst first."""
    found: list[Finding] = []
    for medium in media:
        if medium.faults:
            found += map(Wording(medium.evidence, details).finding, medium.faults)
    found.sort(key=lambda finding: (finding.severity != "fail", finding.kind == "path", finding.ratio))
    by_id: dict[str, Finding] = {}
    for finding in found:
        worst = by_id.setdefault(finding.id, finding)
        if worst is not finding:
            direction = worst.direction if worst.direction == finding.direction else "both"
            by_id[finding.id] = replace(
                worst, direction=direction, evidence=(*worst.evidence, finding.summary)
            )
    return tuple(by_id.values())


def _flows(fabric: Fabric, samples: Samples, media: Sequence[Diagnosis]) -> Flows:
    expected, weak = np.full(len(samples), np.nan), np.zeros(len(samples), bool)
    crosses = fabric.crosses(samples.src, samples.dst)
    for medium in media:
        evidence, rows = medium.evidence, medium.evidence.samples.row
        known = np.isfinite(evidence.line) | (evidence.samples.rate.max() > 0)
        if evidence.local:  # nothing is expected of what is never judged, such as host memory
            known &= evidence.reference.warn > 0
        # Where everything is slow, what the others give is no standard.
        scale = np.where(evidence.reference.slow_everywhere, evidence.line / evidence.reference.healthy, 1)
        expected[rows] = np.where(known, evidence.likely * scale, np.nan)
        weak[rows] = medium.weak
        if evidence.local:
            crosses[rows] = Crosses.NODE
    return Flows(
        samples.round,
        samples.src,
        samples.dst,
        samples.rate,
        expected,
        crosses,
        samples.status,
        weak,
        samples.retest,
    )
