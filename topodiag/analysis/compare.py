"""What became of one run's findings in a later one.

A fault is fixed only if the later run meets its `Requirement`, and did not see it again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal, cast

from topodiag.analysis.clearing import Gap, Lack, LaterRun, cluster_differences
from topodiag.analysis.drift import find_drift
from topodiag.analysis.merge import could_cause
from topodiag.analysis.requirement import requirement_of
from topodiag.analysis.result import Result, Verdict, Waiver
from topodiag.analysis.waivers import as_first_seen, waive
from topodiag.core.findings import Finding, is_slow_path_warning
from topodiag.errors import InputError
from topodiag.journal.records import Launch

Outcome = Literal["still bad", "new", "not retested", "fixed"]
OUTCOMES: tuple[Outcome, ...] = ("still bad", "new", "not retested", "fixed")
_NO_SETTINGS = ("slurm", "supervised", "resume", "suite_file", "topology", "require_all", "timeout")
"""What a launch records that has no bearing on what it measures."""


@dataclass(frozen=True)
class Change:
    """What became of a finding, or a finding that the earlier run lacked."""

    outcome: Outcome
    before: Finding | None
    after: Finding | None = None
    gaps: tuple[Gap, ...] = ()
    """What the later run lacks to clear `before`."""
    drifted: bool = False
    """`after` is a fall from the part's own earlier bandwidth."""
    line_share: float | None = None
    """What a part that is fixed now has of its line rate."""

    @property
    def finding(self) -> Finding:
        """Return the finding as it was first known."""
        finding = self.before or self.after
        assert finding
        return finding

    @property
    def latest(self) -> Finding:
        """Return the finding as it was last known. Only a whole test turns a failure into a warning."""
        if self.after and (self.was_retested or self.after.severity == "fail"):
            return self.after
        if (share := self._share) is not None and self.finding.ratio:
            return replace(self.finding, ratio=share)
        return self.after if self.after and self.finding.severity == "warn" else self.finding

    @property
    def was_retested(self) -> bool:
        """Tell whether the later run was a whole test of it, so that `after` says all that is left of it."""
        if (share := self._share) is None or len(self.gaps) > 1:
            return not self.gaps
        fails_again = self.after is not None and self.after.severity == "fail"
        return fails_again or share >= self.gaps[0].need.topology.marks.peer_fail

    @property
    def _share(self) -> float | None:
        """Return what a part that is still slow has of the speed that its peers had."""
        return next((cast(float, gap.detail) for gap in self.gaps if gap.lack is Lack.SPEED), None)

    @property
    def reason(self) -> str:
        """Return the outcome's reason in words; empty if it needs none."""
        if self.after is None or (self.after.severity == "warn" and not self.was_retested):
            return str(self.gaps[0]) if self.gaps else ""
        if self.drifted:
            return self.after.summary
        return "" if self.after.id == self.finding.id else f"now seen as {self.after.id}"


@dataclass(frozen=True)
class Comparison:
    """The changes between two runs, in the order of `OUTCOMES`."""

    changes: tuple[Change, ...]
    incomplete: tuple[str, ...] = ()
    """The later run's own reasons."""
    differences: tuple[str, ...] = ()
    """The versions, settings and thresholds that changed between the runs."""
    notes: tuple[str, ...] = ()
    waivers: tuple[Waiver, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """Return `fail` while a failure remains, and `incomplete` while one has not been retested."""
        failures = {c.outcome for c in self.changes if c.latest.severity == "fail" and not c.latest.waived}
        if failures & {"still bad", "new"}:
            return "fail"
        return "incomplete" if "not retested" in failures or self.incomplete else "pass"


def compare(before: Result, after: Result, waivers: Sequence[Waiver] = ()) -> Comparison:
    """Sort two runs' findings, and add the parts that slowed. The topologies need only share names."""
    if reason := next(cluster_differences(before, after), None):
        raise InputError(f"the runs are of different clusters: {reason}", "compare two runs of one cluster")
    drift = find_drift(before, after)
    waivers = as_first_seen(waivers, (*before.findings, *after.findings))
    later = _FollowUp(before, waive(after, waivers))
    changes = [later.change(finding) for finding in before.findings]
    known = {other.id for finding in before.findings for other in later.successors(finding)}
    changes += [Change("new", None, finding) for finding in after.findings if finding.id not in known]
    changes = _with_drift(changes, drift.findings, after)
    # A waiver is matched with the name that a fault has now.
    latest = tuple(change.latest for change in changes)
    waived = waive(replace(after, findings=latest), as_first_seen(waivers, (*before.findings, *latest)))
    accepted = {finding.id for finding in waived.findings if finding.waived}
    changes = [_marked(change, change.latest.id in accepted) for change in changes]
    changes.sort(key=lambda change: OUTCOMES.index(change.outcome))
    differences = tuple(_differences(before, after))
    return Comparison(tuple(changes), after.incomplete, differences, drift.notes, waived.waivers)


def follow_up(before: Result, after: Result) -> list[Change]:
    """Return what became of each of the earlier run's findings."""
    return list(map(_FollowUp(before, after).change, before.findings))


class _FollowUp:
    """The later run's findings, indexed by where they lie."""

    def __init__(self, before: Result, after: Result) -> None:
        self._before, self._later = before, LaterRun(after, before.topology)
        self._by_id = {finding.id: finding for finding in after.findings}
        self._at: dict[int, list[Finding]] = {}
        for finding in after.findings:
            if not is_slow_path_warning(finding):
                for end in finding.endpoints:
                    self._at.setdefault(end, []).append(finding)

    def change(self, finding: Finding) -> Change:
        """Return what became of an earlier finding."""
        # Of several, one that is waived or only warns must not hide a failure.
        again = min(self.successors(finding), key=lambda f: (f.severity != "fail", f.waived), default=None)
        gaps = self._later.lacks(requirement_of(self._before, finding))
        is_slow = any(gap.lack is Lack.SPEED for gap in gaps)
        if again and gaps and not is_slow and again.severity == "warn" and again.id != finding.id:
            again = None if finding.severity == "fail" else again  # a warning nearby settles nothing
        if again or is_slow:
            return Change("still bad", finding, again, gaps)
        if gaps:
            return Change("not retested", finding, gaps=gaps)
        at_hosts = finding.ratio is not None and finding.traits.part in ("endpoint", "node")
        line_share = self._later.line_share(finding.endpoints) if at_hosts else None
        return Change("fixed", finding, line_share=line_share)

    def successors(self, finding: Finding) -> Iterator[Finding]:
        """Yield the later findings that are this one, under its own name or another."""
        if finding.id in self._by_id:
            yield self._by_id[finding.id]
        ends = tuple(end for end in self._later.own_endpoints(finding.endpoints) if end >= 0)
        near = {other.id: other for end in ends for other in self._at.get(end, ())}
        near.pop(finding.id, None)
        if not near:
            return
        fabric, moved = self._later.fabric, replace(finding, endpoints=ends)
        symptoms = [other for other in near.values() if could_cause(fabric, moved, other)]
        # One bad endpoint is what is left of a bad node, but it is news on a rail that was bad.
        spread = {end for other in symptoms for end in other.endpoints}.intersection(ends)
        if finding.traits.part in ("endpoint", "node") or 2 * len(spread) >= len(ends):
            yield from symptoms
        for other in near.values():
            both_paths = finding.traits.part == other.traits.part == "path"
            one_fault = _explains(finding, other) or _explains(other, finding)
            if both_paths or one_fault or could_cause(fabric, other, moved):
                yield other


def _explains(port: Finding, slow: Finding) -> bool:
    """Tell whether one finding is a port's bad state, and the other is slow traffic at a host."""
    return (
        port.traits.cabling and port.traits.slows_traffic and slow.traits.part in ("endpoint", "node", "path")
    )


def _with_drift(changes: Sequence[Change], falls: Sequence[Finding], after: Result) -> list[Change]:
    """Add each fall that the later run's own failures do not account for."""
    failures = [f for f in after.findings if f.severity == "fail" and f.traits.part != "path"]
    failed = {end for finding in failures for end in finding.endpoints}
    news = {
        fall.id: fall
        for fall in falls
        if not failed.issuperset(fall.endpoints) and not (fall.kind == "group" and failed & {*fall.endpoints})
    }
    kept = []
    for change in changes:
        fall = news.pop(change.after.id, None) if change.after else None
        worse = fall and change.after and change.after.severity == "warn"
        kept.append(replace(change, after=fall, drifted=True) if fall and worse else change)
    return [*kept, *(Change("new", None, fall, drifted=True) for fall in news.values())]


def _marked(change: Change, waived: bool) -> Change:
    before, after = (finding and replace(finding, waived=waived) for finding in (change.before, change.after))
    return replace(change, before=before, after=after)


def _differences(before: Result, after: Result) -> Iterator[str]:
    was, now = before.launch, after.launch
    yield from _changed(was.versions, now.versions)
    yield from _changed(was.nccl_settings, now.nccl_settings)
    yield from _changed(*(_setup(run) for run in (before, after)))
    if was.command == now.command:  # each command has flags of its own
        yield from _changed(_flags(was), _flags(now))


def _setup(result: Result) -> dict[str, object]:
    launch, topology = result.launch, result.topology
    thresholds = {name: f"{share * 100:g}%" for name, share in asdict(topology.marks).items()}
    return {
        "command": launch.command,
        "transport": launch.transport,
        "routing": topology.routing,
        **thresholds,
    }


def _flags(launch: Launch) -> dict[str, object]:
    given = {name: value for name, value in launch.settings.items() if value is not None}
    if "suite" in given:  # the rest of its record repeats the flags
        given["suite"] = given["suite"].get("steps")
    return {name: value for name, value in given.items() if name not in (*_NO_SETTINGS, "transport")}


def _changed(was: Mapping[str, object], now: Mapping[str, object]) -> Iterator[str]:
    for name in sorted(was.keys() | now.keys()):
        if was.get(name) != now.get(name):
            yield f"{name}: {was.get(name, 'none')}, then {now.get(name, 'none')}"
