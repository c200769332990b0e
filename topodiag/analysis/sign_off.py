"""Join an audit, a diagnosis, collectives and a burn-in of one cluster into one verdict.

The sign-off fails while a failure is open: no later run has cleared it, and no waiver accepts it. A fall from
an earlier run's bandwidth is a failure too. Otherwise it is incomplete while a stage (`stages`), a part
(`verified_by`) or a term of the contract lacks recent evidence from a complete run.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import combinations

import numpy as np

from topodiag.analysis.audit.cabling import Cabling
from topodiag.analysis.clearing import Lack, LaterRun, cluster_differences, host_key, known_start
from topodiag.analysis.compare import compare, follow_up
from topodiag.analysis.contract import (
    Reading,
    breach,
    is_over,
    left_open,
    readings,
    strictest,
    unread,
)
from topodiag.analysis.requirement import Reach, Requirement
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
from topodiag.analysis.stages import (
    STAGES,
    Evidence,
    Stage,
    StageName,
    is_of_the_design,
    not_recent,
    stages_of,
)
from topodiag.analysis.verified_by import Verified, who_verified
from topodiag.analysis.waivers import as_first_seen, waive
from topodiag.analysis.wording import listed
from topodiag.arrays import Bools, Ints
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.journal.records import CollectiveRow
from topodiag.topology.fabric import Crosses, cables_in
from topodiag.topology.model import Topology

_GPU_NODE_NICS = 4
"""A host with this many NICs on the fabric is hardly one for storage or management."""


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
    verified: tuple[Verified, ...]
    left_out: tuple[str, ...]
    """The runs that were given and are no evidence, each with the reason."""

    @property
    def missing(self) -> tuple[StageName, ...]:
        """Return the stages for which no run counts."""
        return tuple(stage.name for stage in self.stages if stage.state not in ("done", "partial"))


def sign_off(
    results: Mapping[str, Result], waivers: Sequence[Waiver] = (), required: Collection[StageName] = STAGES
) -> SignOff:
    """Return one verdict on the runs of one cluster, which are given by name, in any order."""
    given = {
        name: _own(results[name]) for name in sorted(results, key=lambda n: (known_start(results[n]), n))
    }
    no_evidence = _no_evidence(given)
    # The faults that an audit finds in a design are real ones.
    kept = {n: r for n, r in given.items() if n not in no_evidence or (r.findings and not r.launch.simulated)}
    whole = _whole_cluster(kept or given)
    found = _with_drift(kept or given)
    waivers = as_first_seen(waivers, (finding for result in found.values() for finding in result.findings))
    cluster = replace(whole.topology, contract=strictest([run.topology.contract for run in found.values()]))
    unfit = not_recent(found) | no_evidence
    replaced = {name: _replacement(name, found) for name in found}
    fit = {name: run for name, run in found.items() if name not in unfit and not replaced[name]}
    contract, met = _contract(cluster, fit)
    still_open, cleared, repaired = _follow_findings(found, fit, met)
    runs = [
        SignedRun(
            name,
            waive(replace(result, findings=still_open[name]), waivers),
            results[name].verdict,
            stages_of(result),
            replaced[name],
        )
        for name, result in found.items()
    ]
    standing = {name: run for name, run in (given | found).items() if not replaced.get(name)}
    evidence = Evidence(cluster, standing, still_open, unfit)
    stages = tuple(evidence.stage(stage, stage in required, repaired) for stage in STAGES)
    vouching = [run.result for run in runs if run.name in fit and _may_vouch(run.result, cluster)]
    joined, verified = who_verified(_joined_result(cluster, runs), vouching)

    incomplete = [stage.shortfall for stage in stages if stage.required and stage.shortfall]
    incomplete += [
        f"{run.name}: {why}" for run in runs if not run.replaced_by for why in run.result.incomplete
    ]
    incomplete += (
        f"no run on the whole cluster meets the contract's {reading.name}: {reading.shortfall}"
        for reading in contract
        if reading.met is None
    )
    lacking = {stage.name for stage in stages if stage.required and stage.shortfall}
    not_verified = joined.coverage.not_verified
    if not_verified and lacking.isdisjoint(("audit", "diagnosis")):  # those would verify them
        incomplete.append(
            f"nothing verifies {listed(not_verified)}; add an audit of the fabric as built, or a "
            "diagnosis with the switches' counters or forwarding tables (--collect)"
        )
    untested, others = _outside(cluster, found)
    notes: list[str] = []
    # A topology file says what the cluster is. One made from a job's hosts may just have missed some.
    for names, lines in (untested, incomplete), (others, notes if whole.has_topology_file else incomplete):
        if names:
            lines.append(
                f"this sign-off does not cover {abridge(names)}, which the topology {cluster.name} lacks"
            )
    left_out = tuple(f"{name} does not count: {why}" for name, why in sorted(unfit.items()))
    if undated := [name for name, run in found.items() if run.launch.time <= 0]:
        notes.append(
            f"{', '.join(undated)}: another tool's measurements carry no date, so they may be old, "
            "and they neither clear a failure nor are cleared"
        )
    notes += (*left_out, *_notes(runs))

    known = {finding.id for finding in joined.findings}
    breaches = [breach(reading) for reading in contract if reading.breached and not reading.is_ceiling]
    findings = (*(finding for finding in breaches if finding.id not in known), *joined.findings)
    joined = replace(joined, findings=findings, incomplete=tuple(incomplete), notes=tuple(notes))
    return SignOff(waive(joined, waivers), tuple(runs), stages, cleared, tuple(contract), verified, left_out)


def _own(result: Result) -> Result:
    """Leave the contract's bisection to the sign-off, which adds up all the runs."""
    return replace(result, incomplete=tuple(why for why in result.incomplete if why not in left_open(result)))


def _no_evidence(runs: Mapping[str, Result]) -> dict[str, str]:
    """Say of each run that shows nothing of the real cluster why it does not."""
    designs = [run.topology for run in runs.values() if run.launch.command != "audit"]
    reasons = {name: "it is simulated" for name, run in runs.items() if run.launch.simulated}
    for name, run in runs.items():
        if run.launch.command == "audit" and is_of_the_design(run, designs):
            reasons[name] = "it read the design, and not a dump or a list of the cables as built"
    return reasons


def _may_vouch(run: Result, cluster: Topology) -> bool:
    return run.launch.command == "audit" or is_over(run, cluster.contract.transport)


def _with_drift(runs: Mapping[str, Result]) -> dict[str, Result]:
    """Give each run a finding for each part that has fallen from its bandwidth in any earlier one."""
    measuring = [name for name, run in runs.items() if known_start(run) > 0 and run.coverage.measured.any()]
    with_falls = dict(runs)
    for earlier, later in combinations(measuring, 2):
        findings = {finding.id: finding for finding in with_falls[later].findings}
        for change in compare(runs[earlier], runs[later]).changes:
            if change.drifted and (fall := change.after):
                known = findings.get(fall.id)
                if not known or (known.severity, fall.severity) == ("warn", "fail"):
                    findings[fall.id] = replace(fall, evidence=(*fall.evidence, f"compared with {earlier}"))
        with_falls[later] = replace(runs[later], findings=tuple(findings.values()))
    return with_falls


def _contract(cluster: Topology, runs: Mapping[str, Result]) -> tuple[list[Reading], set[tuple[str, str]]]:
    """Return each of the contract's terms, from the latest run that settles it for the whole cluster.

    Also return each run with each term that it meets, when the runs before it are added to it.
    """
    whole = {name: run for name, run in runs.items() if run.topology.index.keys() >= cluster.index.keys()}
    latest, met = {reading.name: reading for reading in unread(cluster.contract)}, set()
    for place, (name, run) in enumerate(whole.items()):
        for reading in readings(run, cluster.contract, list(whole.values())[:place]):
            if reading.met:
                met.add((name, reading.name))
            known = latest[reading.name]
            too_late = reading.is_ceiling and (reading.measured or 0) > reading.required
            if too_late or reading.met is not None or reading.close_call:
                latest[reading.name] = reading
            elif known.measured is None and reading.measured is not None:
                latest[reading.name] = replace(known, shortfall=reading.shortfall)
    return list(latest.values()), met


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


def _outside(cluster: Topology, runs: Mapping[str, Result]) -> tuple[list[str], list[str]]:
    """Return what the runs have and the cluster's topology lacks: what looks like a part of it, and the rest.

    The latest audit says what is there now. It also lists hosts for storage and management.
    """
    ours = {host_key(node.name) for node in cluster.nodes}
    stems = {re.sub(r"\d+", "", name) for name in ours}
    nics = {(host_key(endpoint.node), endpoint.rail) for endpoint in cluster.endpoints}
    rails, alike, spare = set(cluster.rails), list[str](), list[str]()
    if audits := [run.topology for run in runs.values() if run.launch.command == "audit"]:
        n_nics = Counter(endpoint.node for endpoint in audits[-1].endpoints)
        for endpoint in audits[-1].endpoints:
            host = host_key(endpoint.node)
            if host in ours:
                if endpoint.rail in rails and (host, endpoint.rail) not in nics:
                    alike.append(endpoint.label)
            elif re.sub(r"\d+", "", host) in stems or n_nics[endpoint.node] >= max(
                len(rails), _GPU_NODE_NICS
            ):
                alike.append(endpoint.node)
        dropped, spare = _further_rails(cluster, audits[-1])
        alike += dropped
    nodes = dict.fromkeys(node.name for result in runs.values() for node in result.topology.nodes)
    named = dict.fromkeys(alike)
    return list(named), [
        *(name for name in nodes if host_key(name) not in ours and name not in named),
        *spare,
    ]


def _further_rails(cluster: Topology, built: Topology) -> tuple[list[str], list[str]]:
    """Return the hosts' NICs on rails that the topology lacks: those like its own, and those for other uses.

    One for storage or management is slower, or shares its leaf with other hosts. An audit may have other
    names for the rails, so a host's NICs are counted.
    """
    own, cabling = Cabling(cluster), Cabling(built)
    planned = Counter[str]()
    for endpoint in cluster.endpoints:
        planned[host_key(endpoint.node)] += max(len(endpoint.nics), len(own.links[endpoint.label]), 1)
    foreign = {leaf for leaf in cabling.switches if {*map(host_key, cabling.nodes_on(leaf))} - planned.keys()}
    rails, dropped, spare = set(cluster.rails), list[str](), list[str]()
    for node, its_rails in cabling.rails_of.items():
        links = {rail: links[0] for rail in its_rails if (links := cabling.links[f"{node}/{rail}"])}
        if not 0 < planned[host_key(node)] < len(links):
            continue
        speeds = {rail: cabling.cable(link).gbytes_per_s or 0 for rail, link in links.items()}
        least = sorted(speeds.values())[-planned[host_key(node)]]
        like = {
            r for r, link in links.items() if r in rails or (speeds[r] >= least and link.far not in foreign)
        }
        for rail in (rail for rail in links if rail not in rails):
            if rail not in like:
                spare.append(links[rail].near)
            elif len(like) > planned[host_key(node)]:
                dropped.append(links[rail].near)
    return dropped, spare


# Which findings are open


def _follow_findings(
    runs: Mapping[str, Result], fit: Mapping[str, Result], met: Collection[tuple[str, str]]
) -> tuple[dict[str, tuple[Finding, ...]], tuple[Cleared, ...], dict[str, list[Finding]]]:
    """Return each run's open findings, those that were cleared, and each run's that have been repaired.

    An id is open in one run only. A fault that later runs saw again is repaired once the last sight of it is.
    """
    names, cleared = list(runs), []
    still_open: dict[str, tuple[str, Finding]] = {}
    seen_again: dict[tuple[str, str], tuple[str, Finding]] = {}
    for name in names:
        left = {finding.id: finding for finding in runs[name].findings}
        why: dict[str, str] = {}
        for later in _after(name, runs):
            if not left or (runs[later].launch.command == "audit" and later not in fit):
                continue
            for change in follow_up(replace(runs[name], findings=tuple(left.values())), runs[later]):
                finding = change.finding
                fixed, reason = change.outcome == "fixed", change.reason
                if finding.kind == "contract":  # its runs are added up, so no two of them settle it
                    fixed = (later, finding.target) in met and all(
                        g.lack is Lack.CONTRACT for g in change.gaps
                    )
                    reason = reason or "with the runs before it, it does not meet the contract"
                if fixed:
                    cleared.append(Cleared(left.pop(finding.id), name, later))
                elif change.after and change.was_retested:  # the later finding takes its place
                    del left[finding.id]
                    seen_again[name, finding.id] = later, change.after
                elif change.outcome == "still bad":
                    why[finding.id] = f"{later} saw it too" + (f": {change.reason}" if change.reason else "")
                elif finding.id not in why:
                    why[finding.id] = f"no later run clears it ({later}: {reason})"
        for finding in left.values():
            known = still_open.get(finding.id)
            if not known or finding.severity == "fail" or known[1].severity == "warn":
                lines = (f"found by {name}", *filter(None, [why.get(finding.id)]))
                still_open[finding.id] = name, replace(finding, evidence=(*finding.evidence, *lines))
    by_run = {name: tuple(f for its_run, f in still_open.values() if its_run == name) for name in names}
    gone = {(each.found_by, each.finding.id) for each in cleared}
    for earlier, (later, again) in reversed(seen_again.items()):
        if (later, again.id) in gone or again.severity == "warn":
            gone.add(earlier)
    repaired = {name: [f for f in runs[name].findings if (name, f.id) in gone] for name in names}
    return by_run, tuple(cleared), repaired


def _after(name: str, runs: Mapping[str, Result]) -> list[str]:
    """Return the runs that are known to be later than one."""
    names = list(runs)
    return names[names.index(name) + 1 :] if known_start(runs[name]) > 0 else []


def _replacement(name: str, runs: Mapping[str, Result]) -> str | None:
    """Return the first run that did all that an incomplete one set out to do."""
    result = runs[name]
    if not result.incomplete:
        return None
    stages, launch = set(stages_of(result)), result.launch
    launched = tuple(np.flatnonzero(result.coverage.launched).tolist())
    need = Requirement(
        result.topology, launched, Reach.LAUNCH, may_be_simulated=launch.simulated, transport=launch.transport
    )
    for later in _after(name, runs):
        other = runs[later]
        alike = stages <= set(stages_of(other)) if stages else other.launch.command == launch.command
        if alike and not LaterRun(other, result.topology).lacks(need):
            return later
    return None


# The runs' measurements, laid over one topology so that a sign-off is drawn like a single run


def _joined_result(cluster: Topology, runs: Sequence[SignedRun]) -> Result:
    """Return the open findings, with each part's latest measurements. `runs` has the earliest first."""
    placed = [_Placed(run.result, cluster) for run in runs]
    sending = [each for each in placed if each.result.coverage.measured.any()]
    main = _widest([each for each in sending if len(each.result.flows.src)] or sending or placed)
    launch = replace(
        main.result.launch,
        command="sign-off" if sending else main.result.launch.command,
        time=max(known_start(run.result) for run in runs),
        simulated=any(run.result.launch.simulated for run in runs),
    )
    coverage = _coverage(sending or placed, main)
    findings = [each.finding(finding) for each in placed for finding in each.result.findings]
    timed = [each for each in placed if each.result.timeline]
    with_latency = [each for each in placed if each.result.latencies]
    bisections = [each for each in sending if each.result.bisection]
    bisections = [each for each in bisections if _is_fair(each.result, main.result)] or bisections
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


def _is_fair(run: Result, widest: Result) -> bool:
    """Tell whether a run's bisection is one that a contract could be held to."""
    return bool(
        run.bisection and run.bisection.fair and run.bisection.n_endpoints >= widest.coverage.launched.sum()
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
