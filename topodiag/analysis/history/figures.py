"""A run's figures and coverage, gathered from its steps."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.diagnosis.edges import lies_in_trunks, status_of
from topodiag.analysis.history.causes import is_lone_dip, is_of_a_group
from topodiag.analysis.history.steps import Step, Turn
from topodiag.analysis.history.tables import FlowTable, GroupTable, PartTable
from topodiag.analysis.latency.table import Latencies, LatencyTable
from topodiag.analysis.line_rate import LineRates
from topodiag.analysis.result import Bisection, Coverage, CurvePoint, Finding, Parts
from topodiag.analysis.step import Judgement
from topodiag.arrays import Bools, Floats
from topodiag.journal.records import PairRound
from topodiag.topology.fabric import Crosses, Fabric


class Figures:
    """Everything in a result that is measured, and not concluded."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self.flows, self.groups, self.latencies = FlowTable(), GroupTable(), LatencyTable()
        self.crossed_a_cable = False
        self._links, self._endpoints = PartTable(len(fabric.cable_a)), PartTable(fabric.n_endpoints)
        self._measured = np.zeros(fabric.n_endpoints, bool)
        self._smallest_loss: dict[str, float] = {}
        self._uplink_load: dict[str, float] = {}
        self._remarks: tuple[str, ...] = ()
        self._bisections: dict[int, list[Bisection]] = {}
        self._curves: dict[tuple[str, int], CurvePoint] = {}

    def add_pairs(
        self, turns: Sequence[Turn], rates: Sequence[LineRates], judgement: Judgement, speaks: bool
    ) -> None:
        """Take in a window of steps of pairs. If it `speaks` for the run, its remarks replace the last."""
        coverage = judgement.coverage
        for (step, rounds, _), line, figures in zip(turns, rates, judgement.steps, strict=True):
            self.flows.add(replace(figures.flows, line_share=line.shares), step.cycle, len(rounds))
            self.crossed_a_cable |= bool((figures.flows.crosses != Crosses.NODE).any())
            if figures.bisection:
                self._bisections.setdefault(step.number, []).append(line.with_shares(figures.bisection))
            self._curves |= {(p.crosses, p.size_bytes): p for p in _curve(self._fabric, rounds)}
        self._remarks = coverage.remarks if speaks else self._remarks
        self._measured |= coverage.measured
        self._links.add(judgement.links)
        self._endpoints.add(judgement.endpoints)
        for kind, loss in coverage.smallest_loss.items():
            self._smallest_loss[kind] = min(loss, self._smallest_loss.get(kind, loss))
        for leaf, load in coverage.uplink_load.items():
            self._uplink_load[leaf] = max(load, self._uplink_load.get(leaf, load))

    def add_latencies(self, rows: Latencies, cycle: int, n_rounds: int) -> None:
        """Take in a step of latency."""
        self.latencies.add(rows, cycle, n_rounds)
        self._measured[rows.src] = self._measured[rows.dst] = True
        self.crossed_a_cable |= bool((rows.crosses != Crosses.NODE).any())

    def add_groups(self, step: Step) -> Bools:
        """Take in a step of collectives; return the endpoints that took part."""
        rows = [row for round_ in step.collectives if not round_.key.attempt for row in round_.rows]
        self.groups.add(step.number, rows)
        tested = np.zeros(self._fabric.n_endpoints, bool)
        for members in map(list, {row.endpoints for row in rows}):
            tested[members] = True
            self.crossed_a_cable |= len(set(self._fabric.node_of[members].tolist())) > 1
        self._measured |= tested
        return tested

    @property
    def curves(self) -> tuple[CurvePoint, ...]:
        """Return the latest sweep's points, by class of pair and then size."""
        return tuple(point for _, point in sorted(self._curves.items()))

    def bisection(self) -> Bisection | None:
        """Return the median figure of the step that crossed the most; of equals, the first."""
        tiers = [tier.word for tier in Crosses]
        medians = [
            sorted(figures, key=lambda figure: figure.measured)[(len(figures) - 1) // 2]
            for figures in self._bisections.values()
        ]
        return max(medians, key=lambda figure: tiers.index(figure.crosses), default=None)

    def coverage(self, launched: Bools) -> Coverage:
        """Return what the run could have seen. An endpoint that left the job counts as untested."""
        remarks = self._remarks
        return Coverage(launched, self._measured & launched, self._smallest_loss, self._uplink_load, remarks)

    def parts(self, findings: Iterable[Finding], dropped: Bools) -> tuple[Parts, Parts]:
        """Return the readings of the cables and of the endpoints."""
        fabric = self._fabric
        cables, endpoints = np.zeros(len(fabric.cable_a), np.uint8), np.zeros(fabric.n_endpoints, np.uint8)
        for finding in findings:
            if (finding.ratio is not None or finding.cables) and not (
                is_lone_dip(finding) or is_of_a_group(finding)
            ):
                status = status_of(finding)
                members = (
                    () if finding.kind == "uplinks" or lies_in_trunks(fabric, finding) else finding.endpoints
                )
                for column, rows in ((cables, list(finding.cables)), (endpoints, list(members))):
                    column[rows] = np.maximum(column[rows], status)
        gone = np.r_[dropped, np.zeros(len(fabric.names) - len(dropped), bool)]
        links = self._links.parts(cables, gone[fabric.cable_a] | gone[fabric.cable_b])
        return links, self._endpoints.parts(endpoints, dropped)


def _curve(fabric: Fabric, rounds: Iterable[PairRound]) -> list[CurvePoint]:
    """Return the spread at each size of a sweep, for each class of pair."""
    samples: dict[tuple[int, int], list[Floats]] = {}
    for round_ in rounds:
        if not round_.curve or round_.key.attempt:
            continue
        crosses = fabric.crosses(round_.src, round_.dst)
        largest = [(round_.size_bytes, round_.gbytes_per_s)] if round_.size_bytes else []
        for size, rates in dict([*round_.curve, *largest]).items():
            for tier in np.unique(crosses[rates > 0]):
                samples.setdefault((int(tier), size), []).append(rates[(crosses == tier) & (rates > 0)])
    return [
        CurvePoint(Crosses(tier).word, size, *map(float, np.quantile(np.concatenate(rates), (0, 0.5, 1))))
        for (tier, size), rates in samples.items()
    ]
