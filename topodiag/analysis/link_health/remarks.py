"""Counters that make no finding: evidence on a finding that lies there, or else a note."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from topodiag.analysis.history.wording import listed
from topodiag.analysis.link_health.counts import HOSTS, Count
from topodiag.analysis.link_health.links import Link, link_at
from topodiag.analysis.link_health.readings import TRAFFIC, PortEvidence
from topodiag.analysis.link_health.symptoms import PHYSICAL
from topodiag.analysis.result import Finding
from topodiag.messages import counted
from topodiag.probe.counter_kinds import Kind, kind_of
from topodiag.topology.fabric import Fabric

MOST_SHOWN = 3
_STUCK = "counters are stuck at their maximum, and can show no rise: {}"
_ONCE = "with only one reading, these errors may be old, and decide nothing: {}"


class Remarks:
    """What rose on each link, and what could not be counted."""

    def __init__(self, fabric: Fabric, counts: Sequence[Count], evidence: PortEvidence) -> None:
        self._fabric, self._counts, self._evidence = fabric, counts, evidence
        self._risen: dict[Link, list[Count]] = defaultdict(list)
        for count in sorted(counts, key=lambda count: (count.kind not in PHYSICAL, -count.total)):
            if count.total and (count.source == HOSTS or count.kind not in (*TRAFFIC, Kind.OTHER, None)):
                self._risen[link_at(fabric, count.end)].append(count)
        self._stuck: dict[Link, list[str]] = defaultdict(list)
        for count in counts:
            if count.at_maximum and count.kind is not Kind.CONGESTION:
                self._stuck[link_at(fabric, count.end)].append(count.name)
        self._old: dict[Link, list[str]] = defaultdict(list)
        for end, counters in evidence.read_once.items():
            for name, value in counters.items():
                if value and kind_of(name) in PHYSICAL:
                    self._old[link_at(fabric, end)].append(f"{name} {value:,.0f}")

    def on(self, finding: Finding) -> list[str]:
        """Return what the ports of a finding counted."""
        risen, old = (_links_of([finding], links) for links in (self._risen, self._old))
        stuck = _links_of([finding], self._stuck)
        return [
            *self._rises(risen),
            *([_ONCE.format(_each(old, self._old))] if old else []),
            *([_STUCK.format(_each(stuck, self._stuck))] if stuck else []),
        ]

    def notes(self, findings: Iterable[Finding]) -> Iterator[str]:
        """Yield the notes on the run."""
        findings, evidence = list(findings), self._evidence
        accused = set(_links_of(findings, self._risen))
        for text in self._rises([link for link in self._risen if link not in accused]):
            yield f"with no finding there, {text}"
        if evidence.read_once and not (evidence.counts or evidence.swept or evidence.gauges or self._old):
            yield "one reading of the counters shows no rise; give one from before the load, and one after"
        if self._old:
            yield f"{_ONCE.format(_each(self._old, self._old))}; give a second reading, taken after some load"
        if self._stuck:
            yield f"{_STUCK.format(_each(self._stuck, self._stuck))}; clear them, and run again"
        if reset := list(dict.fromkeys(str(count.end) for count in self._counts if count.was_reset)):
            yield (
                f"counters fell on {listed(reset, MOST_SHOWN)}: they were reset, and count only from then, "
                "or the readings are not in the order taken"
            )
        if unknown := sorted({c.name for c in evidence.counts if c.kind is None and c.source == "CSV"}):
            yield f"these counters are not known, and were not judged: {listed(unknown)}"
        unplaced = (end for end in evidence.gauges if end.cable is None and "/" not in end.device)
        if down := [str(end) for end in unplaced if evidence.gauges[end].get("link_gbits") == 0]:
            yield (
                f"there is no link at {listed(down, MOST_SHOWN)}, but the topology has no port numbers to "
                "say whether there should be"
            )
        if outside := list(map(str, evidence.outside)):
            yield (
                f"the counters of {counted(len(outside), 'port')} that no cable of the topology has were not "
                f"judged: {listed(outside, MOST_SHOWN)}"
            )

    def _rises(self, links: Iterable[Link]) -> Iterator[str]:
        by_noise = sorted(links, key=lambda link: (-self._risen[link][0].total, link.target))
        for what, congested in ("error", False), ("congestion", True):
            texts = {
                link: [
                    str(count) for count in self._risen[link] if (count.kind is Kind.CONGESTION) == congested
                ]
                for link in by_noise
            }
            if own := [link for link in by_noise if texts[link]]:
                yield f"{what} counters rose on {_each(own, texts)}"


def _links_of(findings: Sequence[Finding], links: Collection[Link]) -> list[Link]:
    """Return those of some links on which findings lie. The endpoints of a `cable` are only its victims."""
    endpoints = {end for finding in findings if finding.kind != "cable" for end in finding.endpoints}
    cables = {cable for finding in findings for cable in finding.cables}
    targets = {finding.target for finding in findings}
    return [
        link for link in links if link.endpoint in endpoints or link.cable in cables or link.target in targets
    ]


def _each(links: Iterable[Link], texts: Mapping[Link, Sequence[str]]) -> str:
    return listed([f"{link.target} ({listed(texts[link], MOST_SHOWN)})" for link in links], MOST_SHOWN)
