"""A later run as a test of an earlier one's findings: what it saw again, and what it could not have seen."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from topodiag.analysis.contract import readings
from topodiag.analysis.group_retests import group_gaps, rows_behind, weak_crossings
from topodiag.analysis.history.causes import WIDTH, could_cause, is_lone_dip
from topodiag.analysis.history.wording import name_endpoints
from topodiag.analysis.link_health.watched import unwatched
from topodiag.analysis.result import Finding, LinkStatus, Result
from topodiag.arrays import Ints
from topodiag.core.capabilities import capabilities
from topodiag.core.findings import KINDS
from topodiag.messages import counted
from topodiag.topology.fabric import Crosses, Fabric, cables_in
from topodiag.units import format_duration

LEAST_GAIN = 1.05
MISSED_RETURNS = 3
"""A fault that comes at random stays away for three of its mean gaps once in twenty times."""
_NEED_TRAFFIC = (*WIDTH, "cable", "routing", "group", "stall", "corruption")


class LaterRun:
    """The later run, as a test of the earlier one's findings."""

    def __init__(self, before: Result, after: Result) -> None:
        self._before, self._after, self._fabric = before, after, Fabric(after.topology)
        self._index = np.array([after.topology.index.get(label, -1) for label in before.topology.labels])
        self._by_id = {finding.id: finding for finding in after.findings}
        self._at: dict[int, list[Finding]] = {}
        for finding in after.findings:
            for end in () if is_lone_dip(finding) else finding.endpoints:
                self._at.setdefault(end, []).append(finding)
        flows = after.flows
        self._local = np.zeros(self._fabric.n_endpoints, bool)
        for column in (flows.src, flows.dst):
            self._local[column[flows.crosses == Crosses.NODE]] = True

    def successors(self, finding: Finding) -> Iterator[Finding]:
        """Yield the later findings that are this one, under its own name or another."""
        if finding.id in self._by_id:
            yield self._by_id[finding.id]
        moved = replace(finding, endpoints=tuple(end for end in self._ends(finding) if end >= 0))
        near = {other.id: other for end in moved.endpoints for other in self._at.get(end, ())}
        near.pop(finding.id, None)
        symptoms = [other for other in near.values() if could_cause(self._fabric, moved, other)]
        # One bad endpoint is what is left of a bad node, but it is news on a rail that was bad.
        spread = {end for other in symptoms for end in other.endpoints}.intersection(moved.endpoints)
        if finding.kind in ("endpoint", "node") or 2 * len(spread) >= len(moved.endpoints):
            yield from symptoms
        for other in near.values():
            kinds = {finding.kind, other.kind}
            one_part = bool(kinds & {"degraded", "missing"}) and bool(kinds & {"endpoint", "node", "path"})
            if one_part or kinds == {"path"} or could_cause(self._fabric, other, moved):
                yield other

    def gaps(self, finding: Finding) -> Iterator[str]:
        """Yield the reasons why the later run's silence on a finding proves nothing."""
        was, now = self._before.launch, self._after.launch
        if finding.kind not in KINDS:
            yield "this release does not know its kind"
        if now.simulated and not was.simulated:
            yield "the later run is simulated"
        if subjects := unwatched(finding, self._before, self._after):
            unread = ", ".join(subjects)
            yield f"the later run did not read its ports' {unread}; give it --collect or --counters"
        if finding.from_readings and finding.ratio is None:
            yield from self._counter_gaps(finding)
            return
        if was.command == "audit":
            yield from self._audit_gaps(finding)
            return
        if finding.kind == "contract":
            yield from self._contract_gaps(finding)
            return
        ends = self._ends(finding)
        inspected = was.command == "preflight" or finding.kind not in _NEED_TRAFFIC
        seen = self._after.coverage.launched if inspected else self._after.coverage.measured
        missed = [old for old, new in zip(finding.endpoints, ends, strict=True) if new < 0 or not seen[new]]
        if missed and capabilities(was.transport).from_logs and was.transport != now.transport:
            yield f"{was.transport} found it: run that again, and compare with its new logs"
        if missed or now.command == "audit":
            yield f"the later run did not test {name_endpoints(self._before.topology, missed) or 'it'}"
        if inspected and not capabilities(now.transport).inspects_hosts:
            yield "the later run did not inspect the hosts"
        if self._after.incomplete:
            yield f"the later run is incomplete: {self._after.incomplete[0]}"
        if not capabilities(now.transport).can_clear(was.transport):
            yield f"it was found with {was.transport}, and the later run used {now.transport}"
        if finding.kind == "corruption" and now.settings.get("check") == 0:
            yield "the later run did not check its data"
        if finding.latency_us is not None:
            yield from self._latency_gaps(finding, ends)
        elif rows := rows_behind(self._before, finding):
            yield from group_gaps(finding, rows, ends, self._after.collectives)
        elif finding.kind in (*WIDTH, "cable", "routing") and not inspected:
            yield from self._bandwidth_gaps(finding, ends)
            yield from self._trunk_gaps(finding)
        if finding.intermittent:
            yield from self._duration_gaps(finding)

    def no_faster(self, finding: Finding) -> str:
        """Say so if a slow part is as slow as before: among peers as slow as itself it goes unremarked."""
        if finding.kind not in WIDTH or finding.kind == "uplinks" or (finding.ratio or 1) * LEAST_GAIN**2 > 1:
            return ""
        was = self._before.endpoints.measured[list(finding.endpoints)]
        now = self._after.endpoints.measured[self._ends(finding)]
        wanted = self._before.endpoints.expected[list(finding.endpoints)]
        slow = was * LEAST_GAIN**2 < wanted
        if slow.any() and np.mean(now[slow]) < LEAST_GAIN * np.mean(was[slow]):
            return f"it reads {np.mean(now[slow]):.3g} GB/s, and read {np.mean(was[slow]):.3g} before"
        return ""

    def _ends(self, finding: Finding) -> list[int]:
        """Return an earlier finding's endpoints in the later topology; -1 for those it lacks."""
        return [int(self._index[end]) for end in finding.endpoints]

    def _counter_gaps(self, finding: Finding) -> Iterator[str]:
        """Yield why quiet counters prove nothing: an idle link counts few errors, and flaps are rare."""
        before, after = self._before, self._after
        cables = list(finding.cables)
        now = np.append(after.links.status, LinkStatus.UNTESTED)[self._cables[cables]]
        if before.coverage.measured.any():
            ends = [] if finding.kind == "cable" else self._ends(finding)
            idle = (now == LinkStatus.UNTESTED) & np.isfinite(before.links.measured[cables])
            if idle.any() or not np.append(after.coverage.measured, False)[ends].all():
                yield "its counters rose under load, and the later run did not load it"
        if after.incomplete:
            yield f"the later run is incomplete: {after.incomplete[0]}"
        if finding.intermittent:
            yield from self._duration_gaps(finding)

    def _contract_gaps(self, finding: Finding) -> Iterator[str]:
        """Hold the later run to the earlier one's contract: a lower figure in the file mends nothing."""
        for reading in readings(self._after, self._before.topology.contract):
            if reading.name == finding.target and not reading.met:
                why = reading.shortfall or "it falls short of the earlier contract"
                yield f"the later run does not show the figure: {why}"
        if not self._after.topology.index.keys() >= self._before.topology.index.keys():
            yield "the later run's topology is only a part of the cluster"
        if self._after.incomplete:
            yield f"the later run is incomplete: {self._after.incomplete[0]}"

    def _latency_gaps(self, finding: Finding, ends: list[int]) -> Iterator[str]:
        table = self._after.latencies
        was, now = (run.topology.contract.max_latency_us or np.inf for run in (self._before, self._after))
        if table is None or not np.isin(ends, np.r_[table.src, table.dst]).all():
            yield "it showed in latency, which the later run did not measure there"
        elif now > was:
            yield f"it was held to {was:g} us, and the later run was not"
        elif finding.kind in ("uplinks", "cable", "switch", "path") and _farthest(self._after) < _farthest(
            self._before
        ):
            yield "the later run's pairs crossed fewer switches"

    def _trunk_gaps(self, finding: Finding) -> Iterator[str]:
        """Yield why the later run was no test of the cables between switches on which a finding lies."""
        before, after = self._before, self._after
        if finding.kind == "routing":
            if (
                after.topology.tables is None
                or after.coverage.launched.sum() < before.coverage.launched.sum()
            ):
                yield "it takes the forwarding tables and as many endpoints to clear it"
            return
        cables, was = before.topology.cables, before.links.status
        trunks = [
            i for i in finding.cables if before.topology.index.keys().isdisjoint((cables[i].a, cables[i].b))
        ]
        if finding.kind not in ("cable", "switch") or not trunks:
            return
        now = np.append(after.links.status, LinkStatus.UNTESTED)[self._cables[trunks]]
        if ((now == LinkStatus.UNTESTED) & (was[trunks] != LinkStatus.UNTESTED)).any():
            yield f"the later run sent nothing over {'it' if len(trunks) == 1 else 'some of its cables'}"
        elif finding.kind == "cable" and finding.from_readings:
            leaf = finding.target.partition(" ")[0].partition(":")[0]
            was_load, load = (run.coverage.uplink_load.get(leaf, 0.0) for run in (before, after))
            if load * LEAST_GAIN < was_load:
                yield f"the later run loaded {leaf}'s uplinks to {load:.0%}, down from {was_load:.0%}"
        elif finding.kind == "cable" and after.coverage.smallest_loss.get("cable") is None:
            yield "the later run could not have seen a loss in one cable; give it --routes"

    @cached_property
    def _cables(self) -> Ints:
        return cables_in(self._before.topology, self._after.topology)

    def _audit_gaps(self, finding: Finding) -> Iterator[str]:
        was, now = self._before.launch, self._after.launch
        if now.command != "audit":
            yield "only another audit can clear a finding about the cabling"
        elif was.settings.get("against") and not now.settings.get("against"):
            yield "it was found against a plan, and the later audit had none"
        elif self._after.incomplete:
            yield f"the later audit is incomplete: {self._after.incomplete[0]}"
        elif not {finding.target, finding.target.partition(" ")[0].rpartition(":")[0]} & {
            *self._fabric.names,
            *(node.name for node in self._after.topology.nodes),
        }:
            yield "the later topology lacks it"

    def _bandwidth_gaps(self, finding: Finding, ends: list[int]) -> Iterator[str]:
        before, after = self._before, self._after
        if after.latencies and not len(after.flows.src) and finding.ratio:
            yield "the later run measured only latency"
        was_of_pairs = np.isfinite(before.endpoints.measured[list(finding.endpoints)]).any()
        if before.launch.rails_chosen and not after.launch.rails_chosen and finding.kind != "node":
            yield "the later run could not choose its rail"
        if set(weak_crossings(before, finding).tolist()) == {Crosses.NODE}:
            if not self._local[ends].all():
                yield "the later run did not test the paths inside its node"
        elif np.isnan(after.endpoints.measured[ends]).all() and was_of_pairs:
            yield "the later run did not measure its cables"
        elif finding.kind in ("endpoint", "node", "rail", "switch", "path") and was_of_pairs:
            yield from self._direction_gaps(finding)
        if finding.kind == "uplinks":
            was, now = (run.coverage.uplink_load.get(finding.target, 0.0) for run in (before, after))
            if now <= was * LEAST_GAIN:
                yield f"the later run loaded them to {now:.0%}, and they carried {was:.0%} while faulty"
        elif finding.kind == "path" and not self._retraced(ends):
            yield "the later run neither paired its two ends nor diagnosed the fabric between them"
        least = after.coverage.smallest_loss.get(finding.kind, 0.0)
        if finding.ratio is not None and 1 - finding.ratio < least:
            yield f"the later run could not have seen a loss of under {least:.0%}"

    def _direction_gaps(self, finding: Finding) -> Iterator[str]:
        """Yield a direction in which one of a finding's endpoints was slow, and was not measured again."""
        old, new = self._before.flows, self._after.flows
        weak, across = old.weak & (old.crosses != Crosses.NODE), new.crosses != Crosses.NODE
        for verb, was, now in ("sent", old.src, new.src), ("received", old.dst, new.dst):
            slow = np.intersect1d(was[weak], finding.endpoints)
            if len(idle := slow[~np.isin(self._index[slow], now[across])]):
                names = name_endpoints(self._before.topology, idle.tolist())
                yield f"{names} {verb} nothing in the later run"

    def _retraced(self, ends: list[int]) -> bool:
        flows = self._after.flows
        if self._fabric.crosses(np.array(ends[:1]), np.array(ends[-1:]))[0] == Crosses.LEAF:
            return True
        met = (np.isin(flows.src, ends) & np.isin(flows.dst, ends)).any()
        return bool(met) or self._after.launch.command in ("diagnose", "burnin", "simulate")

    def _duration_gaps(self, finding: Finding) -> Iterator[str]:
        if not self._before.timeline:
            return
        share = min(MISSED_RETURNS / max(len(finding.times), 1), 1.0)
        (cycles, seconds), (cycles_now, seconds_now) = _length(self._before), _length(self._after)
        if cycles_now < share * cycles and not seconds_now >= 0.9 * share * seconds > 0:
            needed = f"{counted(int(np.ceil(share * cycles)), 'cycle')} or {format_duration(share * seconds)}"
            yield f"it came and went, so it takes a burn-in of {needed} to clear it"


def _farthest(result: Result) -> int:
    """Return the most switches that any pair crossed in a round of latency."""
    return int(result.latencies.hops.max(initial=0)) if result.latencies else 0


def _length(result: Result) -> tuple[int, float]:
    """Return a run's length in cycles and in seconds."""
    if not result.timeline:
        return 1, 0.0
    first, last = result.timeline[0], result.timeline[-1]
    return last.cycle - first.cycle + 1, last.time - first.time
