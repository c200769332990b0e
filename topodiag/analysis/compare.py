"""Compare two runs. A fault is fixed only if the later run could have seen it, and did not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

from topodiag.analysis.drift import find_drift
from topodiag.analysis.later_run import LaterRun
from topodiag.analysis.result import Finding, Result, Verdict, Waiver
from topodiag.analysis.waivers import waive
from topodiag.journal.records import Launch

Outcome = Literal["still bad", "new", "not retested", "fixed"]
OUTCOMES: tuple[Outcome, ...] = ("still bad", "new", "not retested", "fixed")
_NO_SETTINGS = ("slurm", "supervised", "resume", "suite_file", "topology", "require_all", "timeout")
"""What a launch records that has no bearing on its figures."""


@dataclass(frozen=True)
class Change:
    """What became of a finding, or a finding that the earlier run lacked."""

    outcome: Outcome
    before: Finding | None
    after: Finding | None = None
    reason: str = ""
    conclusive: bool = False
    """It is still bad, and the later run was a whole test of it, so `after` says all that is left of it."""

    @property
    def finding(self) -> Finding:
        """Return the finding as it was first known."""
        finding = self.before or self.after
        assert finding
        return finding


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
        latest = ((change.outcome, change.after or change.finding) for change in self.changes)
        grave = {outcome for outcome, finding in latest if finding.severity == "fail" and not finding.waived}
        if grave & {"still bad", "new"}:
            return "fail"
        return "incomplete" if "not retested" in grave or self.incomplete else "pass"


def compare(before: Result, after: Result, waivers: Sequence[Waiver] = ()) -> Comparison:
    """Sort two runs' findings, and add the parts that slowed. The topologies need only share names."""
    drift = find_drift(before, after)
    retest = LaterRun(before, after)
    changes = [_change(retest, finding) for finding in before.findings]
    known = {other.id for finding in before.findings for other in retest.successors(finding)}
    changes += [Change("new", None, finding) for finding in after.findings if finding.id not in known]
    changes = _with_drift(changes, drift.findings, after)
    # A waiver is held against the name that a fault has now.
    waived = waive(replace(after, findings=tuple(c.after or c.finding for c in changes)), waivers)
    accepted = {finding.id for finding in waived.findings if finding.waived}
    changes = [_waived(c) if (c.after or c.finding).id in accepted else c for c in changes]
    changes.sort(key=lambda change: OUTCOMES.index(change.outcome))
    differences = tuple(_differences(before, after))
    return Comparison(tuple(changes), after.incomplete, differences, drift.notes, waived.waivers)


def follow_up(before: Result, after: Result) -> list[Change]:
    """Return what became of each of the earlier run's findings."""
    retest = LaterRun(before, after)
    return [_change(retest, finding) for finding in before.findings]


def _change(retest: LaterRun, finding: Finding) -> Change:
    """Return what became of an earlier finding."""
    again = min(retest.successors(finding), key=lambda other: other.severity != "fail", default=None)
    gap = next(retest.gaps(finding), "")
    if again:
        now = "" if again.id == finding.id else f"now seen as {again.id}"
        return Change("still bad", finding, again, now, conclusive=not gap)
    if gap:
        return Change("not retested", finding, reason=gap)
    if reason := retest.no_faster(finding):
        return Change("still bad", finding, reason=reason)
    return Change("fixed", finding)


def _with_drift(changes: Sequence[Change], falls: Sequence[Finding], after: Result) -> list[Change]:
    """Add each fall that the later run's own failures do not account for."""
    failures = [f for f in after.findings if f.severity == "fail" and f.kind != "path"]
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
        kept.append(replace(change, after=fall, reason=fall.summary) if fall and worse else change)
    return [*kept, *(Change("new", None, fall, fall.summary) for fall in news.values())]


def _waived(change: Change) -> Change:
    if change.after:
        return replace(change, after=replace(change.after, waived=True))
    return replace(change, before=replace(change.finding, waived=True))


def _differences(before: Result, after: Result) -> Iterator[str]:
    was, now = before.launch, after.launch
    yield from _changed(was.versions, now.versions)
    yield from _changed(was.nccl_settings, now.nccl_settings)
    yield from _changed(*(_setup(run) for run in (before, after)))
    if was.command == now.command:  # each command has flags of its own
        yield from _changed(_flags(was), _flags(now))


def _setup(result: Result) -> dict[str, object]:
    launch, topology = result.launch, result.topology
    marks = {name: f"{share * 100:g}%" for name, share in asdict(topology.marks).items()}
    return {"command": launch.command, "transport": launch.transport, "routing": topology.routing, **marks}


def _flags(launch: Launch) -> dict[str, object]:
    given = {name: value for name, value in launch.settings.items() if value is not None}
    return {name: value for name, value in given.items() if name not in (*_NO_SETTINGS, "transport")}


def _changed(was: Mapping[str, object], now: Mapping[str, object]) -> Iterator[str]:
    for name in sorted(was.keys() | now.keys()):
        if was.get(name) != now.get(name):
            yield f"{name}: {was.get(name, 'none')}, then {now.get(name, 'none')}"
