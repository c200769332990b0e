"""What ports and GPUs counted during a run: findings for unhealthy links, and evidence for the others."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from topodiag.analysis.history.causes import ABOVE_LEAVES, with_seen_causes
from topodiag.analysis.history.steps import Step
from topodiag.analysis.link_health.counts import HOSTS, Count
from topodiag.analysis.link_health.links import SickLinks
from topodiag.analysis.link_health.narrowing import WeakFlows, clear_victims, narrow
from topodiag.analysis.link_health.readings import PortEvidence, weigh_readings
from topodiag.analysis.link_health.remarks import Remarks
from topodiag.analysis.link_health.retransmissions import retransmitters
from topodiag.analysis.link_health.siblings import Siblings
from topodiag.analysis.result import Coverage, Finding, Flows, LinkStatus, Parts
from topodiag.arrays import Bools, Floats
from topodiag.errors import InputError
from topodiag.importers.counters.files import load_readings, stored_readings
from topodiag.importers.counters.reading import LinkEnd as PortEnd
from topodiag.importers.counters.reading import Ports
from topodiag.journal.records import End, Launch, Notices, Run, StepEnd
from topodiag.probe.counter_kinds import AT_MAXIMUM
from topodiag.topology.fabric import Crosses, Fabric

_TIMED = ("nccl", "mpi", "tcp")
"""The transports of runs whose records say when the load really ran."""


class Health:
    """The hosts' own counts, and any readings of the switches."""

    def __init__(self, fabric: Fabric, run: Run) -> None:
        self._fabric, self._labels, self._ports = fabric, fabric.topology.labels, Ports(fabric.topology)
        self._unread: list[str] = []
        self._readings = load_readings(run.counters, self._ports)
        for path in reversed(stored_readings(run.folder)):
            try:
                self._readings[:0] = load_readings([path], self._ports)
            except InputError as error:  # the run still has its verdict
                self._unread.insert(0, f"reading {path.name} of the counters was left out: {error.problem}")
        self._counts: dict[tuple[int, str], Count] = {}
        self._celsius = np.full(len(self._labels), np.nan)
        self._flows = np.zeros((2, len(fabric.names)))
        self._during: tuple[float, float] | None = None
        self._looked_at, self._rails_chosen = 0.0, True
        self._remarks = Remarks(fabric, [], PortEvidence())
        self._explained: list[Finding] = []
        self.watched_cables: dict[str, Bools] = {}

    def add(self, item: Step | Launch | Notices | StepEnd | End) -> None:
        """Take in the next part of the run."""
        if isinstance(item, Step):
            if self._readings:
                self._count_flows(item)
            time = max((round_.time for rounds in item.turns.values() for round_ in rounds), default=0)
        else:
            time = item.time
        if isinstance(item, Launch):
            self._looked_at, self._rails_chosen = time, item.rails_chosen
            if not self._during and item.transport in _TIMED and not item.simulated:
                self._during = time, time
        elif isinstance(item, StepEnd):
            self._add_counts(item)
        self._during = self._during and (self._during[0], max(self._during[1], time))

    def _add_counts(self, end: StepEnd) -> None:
        for endpoint, rises in end.counters.items():
            for reported, rise in rises.items():
                name = reported.removesuffix(AT_MAXIMUM)
                new = Count(PortEnd(self._labels[endpoint]), HOSTS, name)
                count = self._counts.setdefault((endpoint, name), new)
                count.add(max(rise, 0), max(end.time - self._looked_at, 0), end.time)
                count.at_maximum |= name != reported
        self._looked_at = end.time
        warm = list(end.gpu_celsius)
        self._celsius[warm] = np.fmax(self._celsius[warm], list(end.gpu_celsius.values()))

    def _count_flows(self, step: Step) -> None:
        fabric = self._fabric
        for round_ in (round_ for rounds in step.turns.values() for round_ in rounds):
            far = fabric.crosses(round_.src, round_.dst) == Crosses.SPINE
            for way, ends in enumerate((round_.src[far], round_.dst[far])):
                self._flows[way] += np.bincount(fabric.leaf_of[ends], minlength=len(fabric.names))

    def findings(
        self, inferred: Sequence[Finding], reported: Iterable[Finding], coverage: Coverage, flows: Flows
    ) -> list[Finding]:
        """Join what bandwidth showed, what ports counted and what hosts reported, cause by cause."""
        fabric, reported = self._fabric, list(reported)
        n_ports = 2 * int(fabric.described.sum())
        evidence = weigh_readings(self._readings, self._ports, n_ports, self._during)
        counts = [*self._counts.values(), *evidence.counts]
        links = SickLinks(fabric, counts, evidence.gauges, coverage.launched)
        # A port that went down once and was found so is `missing`. One that came back to go down again flaps.
        gone = {
            e for f in reported if f.kind == "missing" for e in f.endpoints if 0 < links.link_downs(e) < 2
        }
        at_ports = [f for f in links.findings() if f.kind == "cable" or not _only_at(f, gone)]
        siblings = Siblings(fabric, evidence.counts, self._flows_by_switch())
        weak = WeakFlows(fabric, flows, self._rails_chosen)
        narrowed, standing, self._explained = narrow(fabric, inferred, at_ports, siblings, weak)
        findings = with_seen_causes([*narrowed, *standing], reported)
        if not any(finding.severity == "fail" for finding in findings):  # or these may be only its victims
            others = *retransmitters(fabric, counts, coverage.launched), *siblings.alone(coverage.uplink_load)
            findings = with_seen_causes(findings, others)
        self._remarks = Remarks(fabric, counts, evidence)
        self.watched_cables = evidence.watched_cables(fabric)
        known = self._celsius[np.isfinite(self._celsius)]
        usual = float(np.median(known)) if len(known) else np.nan
        return [
            replace(f, evidence=(*f.evidence, *self._remarks.on(f), *self._heat(f.endpoints, usual)))
            for f in findings
        ]

    def _flows_by_switch(self) -> Floats:
        """Add to the leaves' own flows an even share of them for each switch above: half leave their pod."""
        tier = self._fabric.tier
        peers = np.bincount(np.maximum(tier, 0))[np.maximum(tier, 0)]
        return np.where(tier > 1, self._flows.sum(axis=1, keepdims=True) / 2 / peers, self._flows)

    def clear_victims(self, links: Parts, endpoints: Parts, findings: Sequence[Finding]) -> None:
        """Leave the blame that a wider finding spread only on the parts that the findings now name."""
        warn = self._fabric.topology.marks.peer_warn
        for parts, members in (links, attrgetter("cables")), (endpoints, attrgetter("endpoints")):
            named = (f for f in findings if parts is links or f.kind not in ABOVE_LEAVES)
            victims = {row for finding in self._explained for row in members(finding)}
            clear_victims(parts, victims.difference(*map(members, named)), warn)
        for finding in findings if self._explained else ():
            if finding.kind in ("cable", "endpoint") and finding.confirmed and finding.severity == "fail":
                links.status[list(finding.cables)] = LinkStatus.WEAK
                endpoints.status[list(finding.endpoints) * (finding.kind == "endpoint")] = LinkStatus.WEAK

    def notes(self, findings: Iterable[Finding]) -> list[str]:
        """Remark on the counters that rose where no finding lies, and on those that could not be judged."""
        return [*self._unread, *self._remarks.notes(findings)]

    def _heat(self, endpoints: Collection[int], usual: float) -> list[str]:
        known = [i for i in endpoints if np.isfinite(self._celsius[i])]
        if not known:
            return []
        hottest = max(known, key=lambda i: self._celsius[i])
        peak = f"{self._celsius[hottest]:.0f} °C"
        return [f"the GPU of {self._labels[hottest]} peaked at {peak}, and the median GPU at {usual:.0f} °C"]


def _only_at(finding: Finding, endpoints: set[int]) -> bool:
    return bool(finding.endpoints) and endpoints.issuperset(finding.endpoints)
