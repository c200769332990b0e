"""Join an audit, a diagnosis, collectives and a burn-in of one cluster into one verdict.

The sign-off fails while a failure is open: no later run has cleared it, and no waiver accepts it. Otherwise
it is incomplete while a stage, an endpoint of a stage or a term of the contract lacks a complete run.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

import numpy as np

from topodiag.analysis.clearing import LaterRun, Reach, Requirement, cluster_differences, host_key
from topodiag.analysis.compare import follow_up
from topodiag.analysis.contract import Reading, breach, readings
from topodiag.analysis.result import (
    BandwidthTable,
    Coverage,
    Flows,
    Latencies,
    LinkStatus,
    Result,
    Verdict,
    Waiver,
    untested,
)
from topodiag.analysis.waivers import as_first_seen, waive
from topodiag.analysis.wording import name_endpoints
from topodiag.arrays import Bools, Ints
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.journal.records import CollectiveRow
from topodiag.topology.fabric import Crosses, cables_in
from topodiag.topology.model import Contract, Topology

StageName = Literal["audit", "diagnosis", "collectives", "burn-in"]
STAGES: tuple[StageName, ...] = get_args(StageName)
State = Literal["done", "partial", "simulated", "missing"]

_STAGE_COMMANDS: Mapping[StageName, str] = {
    "audit": "topodiag topology audit",
    "diagnosis": "topodiag diagnose",
    "collectives": "topodiag collectives",
    "burn-in": "topodiag burnin",
}
_STAGE_REACH: Mapping[StageName, Reach] = {"audit": Reach.AUDIT, "collectives": Reach.COLLECTIVE}


@dataclass(frozen=True)
class SignedRun:
    """One of a sign-off's runs."""

    name: str
    result: Result
    """With only those of its findings that are still open."""
    verdict: Verdict
    """Its own, with no waiver and no later run."""
    stages: tuple[StageName, ...]
    replaced_by: str | None = None
    """The later run that did the whole of its work again, if it was incomplete."""


@dataclass(frozen=True)
class Stage:
    """One of the four parts of an acceptance, and how much of the cluster has been through it."""

    name: StageName
    state: State
    runs: tuple[str, ...]
    required: bool


@dataclass(frozen=True)
class Cleared:
    """A finding that a later run could have seen, and did not."""

    finding: Finding
    found_by: str
    cleared_by: str


@dataclass(frozen=True)
class SignOff:
    """One verdict on several runs."""

    result: Result
    """The open findings, every reason for `incomplete`, and each part's latest measurements."""
    runs: tuple[SignedRun, ...]
    """The earliest first."""
    stages: tuple[Stage, ...]
    cleared: tuple[Cleared, ...]
    contract: tuple[Reading, ...]

    @property
    def missing(self) -> tuple[StageName, ...]:
        """Return the stages that no real run did."""
        return tuple(stage.name for stage in self.stages if stage.state in ("missing", "simulated"))


def sign_off(
    results: Mapping[str, Result], waivers: Sequence[Waiver] = (), required: Collection[StageName] = STAGES
) -> SignOff:
    """Return one verdict on the runs of one cluster, which are given by name."""
    dated = all(result.launch.time > 0 for result in results.values())
    if dated:
        results = dict(sorted(results.items(), key=lambda item: item[1].launch.time))
    waivers = as_first_seen(waivers, (finding for result in results.values() for finding in result.findings))
    whole = _whole_cluster(results)
    contracts = [run.topology.contract for run in results.values() if run.topology.contract != Contract()]
    cluster = replace(whole.topology, contract=contracts[-1] if contracts else Contract())
    still_open, cleared = _follow_findings(results)
    runs = [
        SignedRun(
            name,
            waive(replace(result, findings=still_open[name]), waivers),
            result.verdict,
            stages_of(result),
            _replacement(result, dict(list(results.items())[place + 1 :])),
        )
        for place, (name, result) in enumerate(results.items())
    ]
    progress = [
        _stage_progress(stage, stage in required, cluster, runs, results, cleared) for stage in STAGES
    ]
    contract = _contract(cluster, runs)

    incomplete = [
        each.describe(cluster) for each in progress if each.stage.required and each.stage.state != "done"
    ]
    incomplete += [
        f"{run.name}: {why}" for run in runs if not run.replaced_by for why in run.result.incomplete
    ]
    unsettled = (reading.name for reading in contract if reading.met is None)
    incomplete += [f"no run on the whole cluster meets the contract's {name}; add one" for name in unsettled]
    notes: list[str] = []
    if others := _nodes_outside(cluster, results):
        # A topology file says what the cluster is. One made from a job's hosts may just have missed some.
        lines = notes if whole.has_topology_file else incomplete
        lines.append(
            f"this sign-off does not cover {abridge(others)}, which the topology {cluster.name} lacks"
        )
    if not dated:
        notes.append("another tool's measurements carry no date, so the runs were taken in the order given")
    notes += _notes(runs)

    joined = _joined_result(cluster, runs)
    known = {finding.id for finding in joined.findings}
    breaches = [breach(reading) for reading in contract if reading.breached and not reading.is_ceiling]
    findings = (*(finding for finding in breaches if finding.id not in known), *joined.findings)
    joined = replace(joined, findings=findings, incomplete=tuple(incomplete), notes=tuple(notes))
    stages = tuple(each.stage for each in progress)
    return SignOff(waive(joined, waivers), tuple(runs), stages, cleared, tuple(contract))


def _contract(cluster: Topology, runs: Sequence[SignedRun]) -> list[Reading]:
    """Return each of the contract's terms, from the latest run that settles it for the whole cluster."""
    latest: dict[str, Reading] = {}
    for run in runs:
        whole = run.result.topology.index.keys() >= cluster.index.keys() and not run.result.launch.simulated
        for reading in readings(run.result, cluster.contract):
            too_late = reading.is_ceiling and (reading.measured or 0) > reading.required
            if whole and (too_late or not reading.shortfall):
                latest[reading.name] = reading
            else:
                latest.setdefault(reading.name, replace(reading, measured=None, shortfall="no run shows it"))
    return list(latest.values())


def _notes(runs: Sequence[SignedRun]) -> Iterator[str]:
    said: dict[str, list[str]] = {}
    for run in runs:
        if not run.replaced_by:
            for note in run.result.notes:
                said.setdefault(note, []).append(run.name)
    return (f"{', '.join(names)}: {note}" for note, names in said.items())


# Which cluster is signed for


def _whole_cluster(runs: Mapping[str, Result]) -> Result:
    """Return the run whose topology is signed for: the largest that was measured, and of equals the latest.

    An audit's is taken last, since a dump also lists storage hosts, and lacks what is unplugged.
    """
    name = max(
        reversed(list(runs)),
        key=lambda name: (runs[name].launch.command != "audit", len(runs[name].topology.endpoints)),
    )
    names = list(runs)
    for place, one in enumerate(names):
        for other in names[place + 1 :]:
            # Two retests on different nodes have nothing in common but the whole.
            reasons = cluster_differences(runs[one], runs[other], compare_nodes=name in (one, other))
            if reason := next(reasons, None):
                raise InputError(
                    f"{one} and {other} are runs of different clusters: {reason}",
                    "report on each cluster by itself",
                )
    return runs[name]


def _nodes_outside(cluster: Topology, results: Mapping[str, Result]) -> list[str]:
    ours = {host_key(node.name) for node in cluster.nodes}
    nodes = dict.fromkeys(node.name for result in results.values() for node in result.topology.nodes)
    return [name for name in nodes if host_key(name) not in ours]


# Which findings are open


def _follow_findings(
    runs: Mapping[str, Result],
) -> tuple[dict[str, tuple[Finding, ...]], tuple[Cleared, ...]]:
    """Return each run's open findings, and those that were cleared. An id is open in one run only."""
    names, cleared = list(runs), []
    still_open: dict[str, tuple[str, Finding]] = {}
    for place, name in enumerate(names):
        left = {finding.id: finding for finding in runs[name].findings}
        why: dict[str, str] = {}
        for later in names[place + 1 :]:
            if not left:
                break
            for change in follow_up(replace(runs[name], findings=tuple(left.values())), runs[later]):
                finding = change.finding
                if change.outcome == "fixed":
                    cleared.append(Cleared(left.pop(finding.id), name, later))
                elif change.after and change.was_retested:  # the later finding takes its place
                    del left[finding.id]
                elif change.outcome == "still bad":
                    why[finding.id] = f"{later} saw it too" + (f": {change.reason}" if change.reason else "")
                elif finding.id not in why:
                    why[finding.id] = f"no later run clears it ({later}: {change.reason})"
        for finding in left.values():
            known = still_open.get(finding.id)
            if not known or finding.severity == "fail" or known[1].severity == "warn":
                lines = (f"found by {name}", *filter(None, [why.get(finding.id)]))
                still_open[finding.id] = name, replace(finding, evidence=(*finding.evidence, *lines))
    by_run = {name: tuple(f for its_run, f in still_open.values() if its_run == name) for name in names}
    return by_run, tuple(cleared)


# Which endpoints have been through each stage


def stages_of(result: Result) -> tuple[StageName, ...]:
    """Return the stages that a run did. A burn-in also counts for those that its suite has as steps."""
    launch = result.launch
    steps = [step.get("command") for step in launch.settings.get("suite", {}).get("steps", ())]
    # Another tool's measurements are a diagnosis if they could have named one slow endpoint.
    by_another_tool = (
        launch.command == "analyze" and result.coverage.smallest_loss.get("endpoint") is not None
    )
    did: Mapping[StageName, bool] = {
        "audit": launch.command == "audit",
        "diagnosis": launch.command in ("diagnose", "simulate") or "diagnose" in steps or by_another_tool,
        "collectives": launch.command == "collectives" or bool(result.collectives),
        "burn-in": launch.command == "burnin",
    }
    return tuple(stage for stage, done in did.items() if done)


def _replacement(result: Result, later: Mapping[str, Result]) -> str | None:
    """Return the first run that did all that an incomplete one set out to do."""
    if not result.incomplete:
        return None
    stages, launch = set(stages_of(result)), result.launch
    launched = tuple(np.flatnonzero(result.coverage.launched).tolist())
    need = Requirement(
        result.topology, launched, Reach.LAUNCH, may_be_simulated=launch.simulated, transport=launch.transport
    )
    for name, other in later.items():
        alike = stages <= set(stages_of(other)) if stages else other.launch.command == launch.command
        if alike and not LaterRun(other, result.topology).lacks(need):
            return name
    return None


@dataclass(frozen=True)
class _Progress:
    """A stage, and the endpoints that have not been through it."""

    stage: Stage
    left: Collection[int] = ()
    only_repaired: bool = False
    """All of them failed it, and have been repaired since."""

    def describe(self, cluster: Topology) -> str:
        """Say what a stage that is not done lacks."""
        name = self.stage.name
        remedy = f"add a run of `{_STAGE_COMMANDS[name]}`"
        if self.stage.state == "missing":
            return f"no run did the {name}; {remedy}"
        if self.stage.state == "simulated":
            return f"the {name} was only simulated; {remedy}"
        which = name_endpoints(cluster, self.left)
        if self.only_repaired:
            lack = f"{which} failed the {name}, and had none like it since the repair"
        else:
            lack = f"the {name} did not cover {which}"
        return f"{lack}; {remedy} that includes them"


def _stage_progress(
    stage: StageName,
    required: bool,
    cluster: Topology,
    runs: Sequence[SignedRun],
    results: Mapping[str, Result],
    cleared: Sequence[Cleared],
) -> _Progress:
    """Return how far a stage has come. `results` still have the findings that were cleared."""
    own = [run for run in runs if stage in run.stages and not run.replaced_by]
    names = tuple(run.name for run in own)
    if all(run.result.launch.simulated for run in own):
        return _Progress(Stage(stage, "simulated" if own else "missing", names, required))
    everywhere = tuple(range(len(cluster.endpoints)))
    # An incomplete run counts, since its own reasons keep the sign-off incomplete.
    need = Requirement(
        cluster, everywhere, _STAGE_REACH.get(stage, Reach.TRAFFIC), by_host=True, may_be_incomplete=True
    )
    needs, repaired = [need], set[int]()
    for run in own:
        if run.result.launch.simulated:
            continue
        later = LaterRun(results[run.name], cluster)
        # An open finding that a NIC is down accounts for that NIC, as it does in the run itself.
        down = _failed_endpoints(cluster, run.result, (f for f in run.result.findings if f.kind == "missing"))
        needs = [replace(n, endpoints=tuple(set(n.endpoints) - later.verifies(n) - down)) for n in needs]
        if stage == "burn-in":  # a short retest shows that a repair works, but not that it lasts
            faults = (each.finding for each in cleared if each.found_by == run.name)
            if again := _failed_endpoints(cluster, run.result, faults):
                needs.append(replace(need, endpoints=tuple(again), transport=run.result.launch.transport))
                repaired |= again
    left = {end for each in needs for end in each.endpoints}
    return _Progress(Stage(stage, "partial" if left else "done", names, required), left, left <= repaired)


def _failed_endpoints(cluster: Topology, result: Result, findings: Iterable[Finding]) -> set[int]:
    """Return where the failures among some of a run's findings lie in the cluster's topology."""
    labels = {result.topology.labels[end] for f in findings if f.severity == "fail" for end in f.endpoints}
    return {cluster.index[label] for label in labels if label in cluster.index}


# The runs' measurements, laid over one topology so that a sign-off is drawn like a single run


def _joined_result(cluster: Topology, runs: Sequence[SignedRun]) -> Result:
    """Return the open findings, with each part's latest measurements. `runs` has the earliest first."""
    placed = [_Placed(run.result, cluster) for run in runs]
    sending = [each for each in placed if each.result.coverage.measured.any()]
    main = _widest([each for each in sending if len(each.result.flows.src)] or sending or placed)
    launch = replace(
        main.result.launch,
        command="sign-off" if sending else main.result.launch.command,
        time=max(run.result.launch.time for run in runs),
        simulated=any(run.result.launch.simulated for run in runs),
    )
    coverage = _coverage(sending or placed, main)
    findings = [each.finding(finding) for each in placed for finding in each.result.findings]
    timed = [each for each in placed if each.result.timeline]
    with_latency = [each for each in placed if each.result.latencies]
    bisections = [each for each in sending if each.result.bisection]
    return Result(
        cluster,
        replace(launch, endpoints=tuple(np.flatnonzero(coverage.launched).tolist()), ranks=()),
        _flows(placed, main),
        _parts(placed, "links", len(cluster.cables)),
        _parts(placed, "endpoints", len(cluster.endpoints)),
        coverage,
        tuple(sorted(findings, key=lambda finding: finding.severity != "fail")),
        bisection=_widest(bisections).result.bisection if bisections else None,
        curves=next((each.result.curves for each in reversed(placed) if each.result.curves), ()),
        timeline=_widest(timed).result.timeline if timed else (),
        collectives=_collectives(placed),
        latencies=_widest(with_latency).latencies() if with_latency else None,
    )


class _Placed:
    """A run's result, and where its endpoints and cables are in the cluster's topology; -1 for nowhere."""

    def __init__(self, result: Result, cluster: Topology) -> None:
        self.result, self._size = result, len(cluster.endpoints)
        self.endpoints: Ints = np.array([cluster.index.get(name, -1) for name in result.topology.labels], int)
        self.links: Ints = cables_in(result.topology, cluster)

    def finding(self, finding: Finding) -> Finding:
        ends, cables = self.endpoints[list(finding.endpoints)], self.links[list(finding.cables)]
        return replace(
            finding, endpoints=tuple(ends[ends >= 0].tolist()), cables=tuple(cables[cables >= 0].tolist())
        )

    def latencies(self) -> Latencies:
        """Return the run's latencies, less the weak ones of findings that were cleared."""
        table, blamed = self.result.latencies, self.blamed("endpoints")
        assert table
        moved = replace(table, src=self.endpoints[table.src], dst=self.endpoints[table.dst])
        rows = (~table.weak | blamed[table.src] | blamed[table.dst]) & (moved.src >= 0) & (moved.dst >= 0)
        return moved.rows(rows)

    def mask(self, chosen: Bools) -> Bools:
        return np.isin(np.arange(self._size), self.endpoints[chosen])

    def blamed(self, column: str) -> Bools:
        """Return whether an open finding lies on each of the run's own `endpoints` or `links`."""
        own = [i for f in self.result.findings for i in (f.cables if column == "links" else f.endpoints)]
        return np.isin(np.arange(len(getattr(self, column))), own)


def _widest(placed: Sequence[_Placed]) -> _Placed:
    """Return the run on the most endpoints; of equals, the latest."""
    return max(reversed(placed), key=lambda each: int(each.result.coverage.launched.sum()))


def _coverage(placed: Sequence[_Placed], main: _Placed) -> Coverage:
    """Count every endpoint that any run reached, but only the sensitivity of the runs on all of them."""
    launched, measured = (
        np.logical_or.reduce([each.mask(getattr(each.result.coverage, column)) for each in placed])
        for column in ("launched", "measured")
    )
    smallest: dict[str, float] = {}
    loads: dict[str, float] = {}
    for coverage in (each.result.coverage for each in placed):
        if coverage.launched.sum() >= main.result.coverage.launched.sum():
            for kind, loss in coverage.smallest_loss.items():
                smallest[kind] = min(loss, smallest.get(kind, loss))
        for leaf, load in coverage.uplink_load.items():
            loads[leaf] = max(load, loads.get(leaf, load))
    return replace(
        main.result.coverage, launched=launched, measured=measured, smallest_loss=smallest, uplink_load=loads
    )


def _parts(placed: Sequence[_Placed], column: str, size: int) -> BandwidthTable:
    """Give each part its latest reading, or the one behind an open finding on it."""
    joined = untested(size)
    for of_open_findings in (False, True):
        for each in placed:
            own, where = getattr(each.result, column), getattr(each, column)
            if of_open_findings:
                rows = each.blamed(column) & (where >= 0) & (own.status > LinkStatus.OK)
                rows &= own.status >= joined.status[where] if size else False
            else:  # an alarm with no finding left behind it has been cleared
                rows = (where >= 0) & (own.status == LinkStatus.OK)
            for name in (field.name for field in fields(BandwidthTable)):
                getattr(joined, name)[where[rows]] = getattr(own, name)[rows]
    return joined


def _flows(placed: Sequence[_Placed], main: _Placed) -> Flows:
    """Return the flows from the widest run on. Weak ones, of any run, stay while their finding is open."""
    tables, n_rounds = [], 0
    for place, each in enumerate(placed):
        flows, blamed = each.result.flows, each.blamed("endpoints")
        src, dst = each.endpoints[flows.src], each.endpoints[flows.dst]
        at_open_finding = blamed[flows.src] | blamed[flows.dst]
        if any(not finding.endpoints for finding in each.result.findings):
            at_open_finding |= flows.crosses == Crosses.SPINE
        rows = np.where(flows.weak, at_open_finding, place >= placed.index(main)) & (src >= 0) & (dst >= 0)
        moved = replace(flows, round=flows.round + n_rounds, src=src, dst=dst)
        tables.append(moved.rows(rows))
        n_rounds += int(flows.round.max(initial=-1)) + 1
    return Flows.joined(tables)


def _collectives(placed: Sequence[_Placed]) -> tuple[CollectiveRow, ...]:
    """Return the latest rows of each case, and the earlier ones that an open finding lies on."""
    latest: dict[tuple[object, ...], list[CollectiveRow]] = {}
    kept = []
    for each in placed:
        own: dict[tuple[object, ...], list[CollectiveRow]] = {}
        blamed = each.blamed("endpoints")
        for row in each.result.collectives:
            ends, wrong = (
                tuple(each.endpoints[list(e)].tolist()) for e in (row.endpoints, row.wrong_endpoints)
            )
            if -1 in ends:
                continue
            moved = replace(row, endpoints=ends, wrong_endpoints=wrong)
            if blamed[list(row.endpoints)].any():
                kept.append(moved)
            else:
                own.setdefault((row.group, ends, row.op, row.dtype, row.redop, row.variant), []).append(moved)
        latest |= own
    return (*kept, *(row for rows in latest.values() for row in rows))
