"""The one rule for what a run must have done before its silence about a part counts as evidence.

    requirement = requirement_of(earlier, finding)
    gaps = LaterRun(later, earlier.topology).lacks(requirement)

With no gaps, the later run would have seen the fault if it were still there, and the part has the speed that
its peers had. `compare`, the sign-off and the line that resumes Slurm's nodes all ask this.

A new condition is a field of `Requirement`, which `requirement_of` fills in, a check in `LaterRun`, and a
member of `Lack`.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum
from functools import cached_property

import numpy as np

from topodiag.analysis.analyzers.collectives import family
from topodiag.analysis.contract import readings
from topodiag.analysis.requirement import (
    LEAST_GAIN,
    Audit,
    Bandwidth,
    Collectives,
    Counters,
    Latency,
    Peers,
    Reach,
    Requirement,
    Trunks,
    has_load,
    latency_limit,
    length_of,
    load_of,
    most_hops,
    rows_at,
    suite_flags,
)
from topodiag.analysis.result import Result
from topodiag.analysis.slurm_job import slurm_job_of
from topodiag.analysis.wording import name_endpoints, utc_time
from topodiag.arrays import Bools, Ints
from topodiag.capabilities import capabilities
from topodiag.core.parts import Part
from topodiag.hostrange import abridge
from topodiag.journal.records import CollectiveRow, Launch
from topodiag.topology.fabric import Crosses, Fabric, cables_in
from topodiag.topology.model import Cable, Topology
from topodiag.units import format_duration

CLOCK_SKEW_S = 300.0
"""How far two hosts' clocks may be apart before Slurm refuses to work with them."""
_Ports = frozenset[tuple[str, str | None]]


class Lack(Enum):
    """Each way to fall short of a requirement, with its wording. `str(gap)` fills in the fields."""

    KNOWN_KIND = "this release does not know its kind"
    REAL_RUN = "the later run is simulated"
    SAME_CLUSTER = "the later run is of another cluster: {detail}"
    DATE = "the later run carries no date, so it may be older than the fault"
    CLOCK = "the later run is dated {detail}, which is in the future, so it may be older than the fault"
    LATER = "the later run is older than the fault: it began at {detail}, and the fault was seen at {since}"
    THRESHOLDS = "the later run has looser thresholds: {detail}"
    COUNTERS = "the later run did not read its ports' {detail}; give it --collect, or --counters with them"
    LOAD = "its counters rose under load, and the later run did not load it"
    AUDIT = "only another audit of the fabric as built can clear a finding about the cabling"
    PLAN = "it was found against the plan {need.audit.plan}, and the later audit was not"
    RECABLING = "it is cabled as before, so only the plan has changed; if the old plan was wrong, waive it"
    CABLE_SPEED = "the later audit does not list it at a higher speed"
    DEVICE = "the later topology lacks it"
    CONTRACT = "the later run does not show that the contract is met: {detail}"
    WHOLE_CLUSTER = "the later run's topology is only a part of the cluster"
    SAME_TOOL = "{need.transport} found it: run that again, and compare with its new logs"
    ENDPOINTS = "the later run did not test {endpoints}"
    JOB = "the later run did not test it"
    HOST_CHECKS = "the later run did not inspect the hosts"
    HOST_LOAD = "it was found with --load, and the later run did not load the host"
    COMPLETE_RUN = "the later run is incomplete: {detail}"
    TRANSPORT = "it was found with {need.transport}, and the later run used {detail}"
    CHECKED_DATA = "the later run did not check its data"
    LATENCY = "it showed in latency, which the later run did not measure there"
    LATENCY_LIMIT = "it was held to {need.latency.limit_us:g} us, and the later run was not"
    HOPS = "the later run's pairs crossed fewer switches"
    COLLECTIVE = "it showed in collectives, and the later run did not repeat {detail} on its endpoints"
    LIKE_GROUP = "the later run had no like group to compare its {detail.op} with"
    BANDWIDTH = "the later run measured only latency"
    CHOSEN_RAILS = "the later run could not choose its rail"
    INSIDE_NODE = "the later run did not test the paths inside its node"
    OVER_CABLES = "the later run did not measure its cables"
    SENDING = "{endpoints} sent nothing in the later run"
    RECEIVING = "{endpoints} received nothing in the later run"
    SAME_PATH = "the later run neither paired its two ends nor diagnosed the fabric between them"
    SENSITIVITY = "the later run could not have seen a loss of under {detail:.0%}"
    ROUTES = "it takes the forwarding tables and as many endpoints to clear it"
    TRUNK_TRAFFIC = "the later run sent nothing over a cable that it lies on"
    UPLINK_LOAD = (
        "the later run loaded {need.trunks.leaf}'s uplinks to {detail:.0%}, "
        "and it takes over {need.trunks.load:.0%} to clear it"
    )
    ONE_CABLE = "the later run could not have seen a loss in one cable; give it --routes"
    DURATION = "it took time to appear, so it takes a burn-in of {duration} to clear it"
    LIKE_LOAD = "it has {detail:.0%} of the speed that its peers had, but the later run loaded it otherwise"
    SPEED = "it has {detail:.0%} of the speed that its peers had when it failed"


@dataclass(frozen=True)
class Gap:
    """One thing that a run lacks."""

    lack: Lack
    need: Requirement = field(repr=False)
    detail: object = None
    """What the run has instead, or which of several things it lacks."""
    endpoints: tuple[int, ...] = ()
    """Those that lack it; none if the whole run does."""

    def __str__(self) -> str:
        need, detail = self.need, self.detail
        if isinstance(detail, tuple):
            detail = ", ".join(detail)
        elif isinstance(detail, CollectiveRow) and self.lack is Lack.COLLECTIVE:
            detail = f"{detail.op} of {detail.dtype} over {family(detail)} groups"
        return self.lack.value.format(
            need=need,
            detail=detail,
            endpoints=name_endpoints(need.topology, self.endpoints),
            duration=need.duration and format_duration(np.ceil(need.duration.seconds)),
            since=utc_time(need.since),
        )


class LaterRun:
    """A run as evidence for requirements, all of which are in terms of `topology`."""

    def __init__(self, result: Result, topology: Topology) -> None:
        self._run, self._topology = result, topology
        self._index: Ints = np.array([result.topology.index.get(name, -1) for name in topology.labels], int)
        self._of: Result | None = None
        self._other_cluster = ""
        """Why the run is not of the same cluster as `_of`; empty if it is."""

    @cached_property
    def fabric(self) -> Fabric:
        """Return the run's own fabric."""
        return Fabric(self._run.topology)

    def own_endpoints(self, endpoints: Sequence[int]) -> list[int]:
        """Return the run's own indices for some endpoints; -1 for those that its topology lacks."""
        return [int(self._index[end]) for end in endpoints]

    def lacks(self, need: Requirement) -> tuple[Gap, ...]:
        """Return what keeps the run from meeting a requirement, the most basic first.

        `Lack.SPEED` comes first, and only where the run's figure can be trusted: the part is still slow.
        """
        gaps = tuple(self._gaps(need))
        trusted = all(gap.lack in (Lack.THRESHOLDS, Lack.SENSITIVITY, Lack.DURATION) for gap in gaps)
        return (*self._speed_gaps(need, need.peers), *gaps) if need.peers and trusted else gaps

    def line_share(self, endpoints: Sequence[int]) -> float | None:
        """Return the median share of the line rate in some endpoints' flows; None if it is not known."""
        flows = self._run.flows
        shares = flows.line_share[rows_at(flows, self.own_endpoints(endpoints)) & (flows.line_share > 0)]
        return float(np.median(shares)) if len(shares) else None

    def verifies(self, need: Requirement) -> set[int]:
        """Return those of a requirement's endpoints for which the run lacks nothing."""
        gaps = self.lacks(need)
        if not all(gap.endpoints for gap in gaps):
            return set()
        return set(need.endpoints).difference(*(gap.endpoints for gap in gaps))

    def _gaps(self, need: Requirement) -> Iterator[Gap]:
        launch = self._run.launch
        if not need.known_kind:
            yield Gap(Lack.KNOWN_KIND, need)
        if launch.simulated and not need.may_be_simulated:
            yield Gap(Lack.REAL_RUN, need)
        if need.found_in:
            yield from self._sequel_gaps(need, need.found_in)
        if need.counters:
            yield from self._counter_gaps(need, need.counters)
        if need.audit:
            yield from self._audit_gaps(need, need.audit)
        if need.contract:
            yield from self._contract_gaps(need)
        if need.endpoints:
            yield from self._reach_gaps(need)
        if need.job and launch.command == "audit":
            yield Gap(Lack.JOB, need)
        if need.host_checks and not (
            capabilities(launch.transport).inspects_hosts or launch.command == "preflight"
        ):
            yield Gap(Lack.HOST_CHECKS, need)
        if need.host_load and not (launch.settings.get("load") or has_load(self._run)):
            yield Gap(Lack.HOST_LOAD, need)
        if self._run.incomplete and not need.may_be_incomplete:
            yield Gap(Lack.COMPLETE_RUN, need, self._run.incomplete[0])
        if need.transport is not None and not capabilities(launch.transport).can_clear(need.transport):
            yield Gap(Lack.TRANSPORT, need, launch.transport)
        if need.loaded and self._run.latencies and not has_load(self._run):
            yield Gap(Lack.BANDWIDTH, need)
        if need.checked_data and not _checks_data(launch):
            yield Gap(Lack.CHECKED_DATA, need)
        if need.latency:
            yield from self._latency_gaps(need, need.latency)
        if need.collectives:
            yield from self._collective_gaps(need, need.collectives)
        if need.bandwidth:
            yield from self._bandwidth_gaps(need, need.bandwidth)
        if need.trunks:
            yield from self._trunk_gaps(need, need.trunks)
        if need.duration and not length_of(self._run, need.since).covers(need.duration):
            yield Gap(Lack.DURATION, need)

    def _sequel_gaps(self, need: Requirement, earlier: Result) -> Iterator[Gap]:
        """Yield what keeps the run from being a later look at the same cluster, by the same standard."""
        began = self._run.launch.time
        if self._of is not earlier:  # a run may have thousands of findings
            self._of, self._other_cluster = earlier, next(cluster_differences(earlier, self._run), "")
        if self._other_cluster:
            yield Gap(Lack.SAME_CLUSTER, need, self._other_cluster)
        if need.since and began <= 0:
            yield Gap(Lack.DATE, need)
        elif is_in_the_future(began):
            yield Gap(Lack.CLOCK, need, utc_time(began))
        elif began < need.since - (CLOCK_SKEW_S if _is_retest_of(self._run, earlier, need) else 0):
            yield Gap(Lack.LATER, need, utc_time(began))
        if "baseline" in earlier.launch.settings and "baseline" not in self._run.launch.settings:
            yield Gap(Lack.THRESHOLDS, need, "no --baseline")
        if looser := tuple(what for name in need.thresholds for what in self._looser[name]):
            yield Gap(Lack.THRESHOLDS, need, looser)
        elif "marks" in need.thresholds and self._rated_lower:
            trunks, labels = need.trunks or Trunks(), self._topology.labels
            cables = [self._topology.cables[i] for i in trunks.cables]
            devices = {trunks.leaf, *(labels[end] for end in need.endpoints), *(c.a for c in cables)}
            if lower := self._rated_lower & devices:
                yield Gap(Lack.THRESHOLDS, need, f"the line rate of {abridge(sorted(lower))}")

    def _counter_gaps(self, need: Requirement, counters: Counters) -> Iterator[Gap]:
        wanted = {_ports(self._topology.cables[cable]) for cable in counters.cables}
        read = self._cables_read
        if unread := tuple(s for s in counters.subjects if s not in read or not wanted <= read[s]):
            yield Gap(Lack.COUNTERS, need, unread)
        idle = self._outside(self._run.coverage.measured, counters.loaded_endpoints)
        if idle or self._any_idle(counters.loaded_cables):
            yield Gap(Lack.LOAD, need)

    def _audit_gaps(self, need: Requirement, audit: Audit) -> Iterator[Gap]:
        launch = self._run.launch
        was_built = need.found_in and not need.found_in.launch.settings.get("of_design", True)
        if launch.command != "audit" or (was_built and launch.settings.get("of_design")):
            yield Gap(Lack.AUDIT, need)
        elif audit.plan and audit.plan != launch.settings.get("against"):
            yield Gap(Lack.PLAN, need)
        elif audit.device and audit.device not in self._devices:
            if not (audit.plan and self._is_back_under_its_own_name(audit)):
                yield Gap(Lack.DEVICE, need)
        elif audit.plan and not (audit.slow_cables or need.counters or self._was_recabled(audit)):
            yield Gap(Lack.RECABLING, need)
        for cable in audit.slow_cables:
            own, was = self._own_cables[cable], self._topology.cables[cable].gbytes_per_s
            if was and own >= 0 and (self._run.topology.cables[own].gbytes_per_s or 0) <= was:
                yield Gap(Lack.CABLE_SPEED, need)

    def _is_back_under_its_own_name(self, audit: Audit) -> bool:
        """Tell whether the fabric has gained a part that was absent, and so had only the plan's name."""
        topology, (_, changed) = self._run.topology, self._recabling
        if audit.absent_switch:
            return len(topology.switches) > len(self._topology.switches)
        host, _, rail = audit.device.partition("/")
        rails = {rail} if rail in topology.rails else set(topology.rails)
        return audit.device not in self._topology.index and any(
            end.label in changed and end.rail in rails and host_key(end.node) == host_key(host)
            for end in topology.endpoints
        )

    def _was_recabled(self, audit: Audit) -> bool:
        """Tell whether the fabric has changed where a fault lay, since a plan is known only by its name."""
        gone, changed = self._recabling
        if audit.misplaced_cables:
            return all(_ports(self._topology.cables[cable]) in gone for cable in audit.misplaced_cables)
        if audit.device:
            return audit.device in changed
        was, now = (
            [c.gbytes_per_s or 0 for c in each.cables] for each in (self._topology, self._run.topology)
        )
        return bool(np.median(now) > np.median(was))

    def _contract_gaps(self, need: Requirement) -> Iterator[Gap]:
        for reading in readings(self._run, self._topology.contract, [need.found_in] if need.found_in else []):
            if reading.name == need.contract and not reading.met:
                yield Gap(Lack.CONTRACT, need, reading.shortfall or "it falls short of the earlier contract")
        if (self._index < 0).any():
            yield Gap(Lack.WHOLE_CLUSTER, need)

    def _reach_gaps(self, need: Requirement) -> Iterator[Gap]:
        if not (missed := self._not_reached(need)):
            return
        if (
            need.transport
            and capabilities(need.transport).from_logs
            and need.transport != self._run.launch.transport
        ):
            yield Gap(Lack.SAME_TOOL, need, endpoints=missed)
        yield Gap(Lack.ENDPOINTS, need, endpoints=missed)

    def _not_reached(self, need: Requirement) -> tuple[int, ...]:
        run, theirs = self._run, self._topology.endpoints
        if need.reach is Reach.AUDIT:
            absent = (Part.parse(f.target, run.topology) for f in run.findings if f.kind == "missing")
            names = [*(node.name for node in run.topology.nodes), *(p.node or p.name for p in absent)]
            hosts = set(map(host_key, names))
            return tuple(end for end in need.endpoints if host_key(theirs[end].node) not in hosts)
        if need.reach is Reach.COLLECTIVE:
            reached = np.zeros_like(run.coverage.measured)
            for members in {row.endpoints for row in run.collectives}:
                nodes = {run.topology.endpoints[end].node for end in members}
                if len(nodes) > 1 or len(self._topology.nodes) == 1:
                    reached[list(members)] = True
        else:
            reached = run.coverage.launched if need.reach is Reach.LAUNCH else run.coverage.measured
        if need.by_host and run.launch.command == "analyze" and not run.launch.rails_chosen:
            hosts = {run.topology.endpoints[end].node for end in np.flatnonzero(reached).tolist()}
            return tuple(end for end in need.endpoints if theirs[end].node not in hosts)
        return self._outside(reached, need.endpoints)

    def _latency_gaps(self, need: Requirement, latency: Latency) -> Iterator[Gap]:
        table = self._run.latencies
        ends = self.own_endpoints(need.endpoints)
        if table is None or not np.isin(ends, np.r_[table.src, table.dst]).all():
            yield Gap(Lack.LATENCY, need)
        elif latency_limit(self._run.topology) > latency.limit_us:
            yield Gap(Lack.LATENCY_LIMIT, need)
        elif most_hops(self._run) < latency.hops:
            yield Gap(Lack.HOPS, need)

    def _collective_gaps(self, need: Requirement, collectives: Collectives) -> Iterator[Gap]:
        alike: dict[tuple[object, ...], list[CollectiveRow]] = {}
        for row in self._run.collectives:
            if row.wrong is not None or not need.checked_data:
                alike.setdefault(_case(row), []).append(row)
        ends = self.own_endpoints(need.endpoints)
        for case, row in {_case(row): row for row in collectives.rows}.items():
            again = alike.get(case, ())
            whole_group_was_slow = collectives.was_slow and set(row.endpoints) == set(need.endpoints)
            if not {end for other in again for end in other.endpoints}.issuperset(ends):
                yield Gap(Lack.COLLECTIVE, need, row)
            elif whole_group_was_slow and len({other.group for other in again}) < 2:
                yield Gap(Lack.LIKE_GROUP, need, row)

    def _bandwidth_gaps(self, need: Requirement, bandwidth: Bandwidth) -> Iterator[Gap]:
        run = self._run
        if bandwidth.chosen_rails and not run.launch.rails_chosen:
            yield Gap(Lack.CHOSEN_RAILS, need)
        inside, sent, received = self._in_flows
        if bandwidth.inside_node and (idle := self._outside(inside, need.endpoints)):
            yield Gap(Lack.INSIDE_NODE, need, endpoints=idle)
        unmeasured = self._outside(~np.isnan(run.endpoints.measured), need.endpoints)
        if bandwidth.over_cables and unmeasured == need.endpoints:
            yield Gap(Lack.OVER_CABLES, need)
        if idle := self._outside(sent, bandwidth.senders):
            yield Gap(Lack.SENDING, need, endpoints=idle)
        if idle := self._outside(received, bandwidth.receivers):
            yield Gap(Lack.RECEIVING, need, endpoints=idle)
        if bandwidth.same_path and not self._retraced(self.own_endpoints(need.endpoints)):
            yield Gap(Lack.SAME_PATH, need)
        least = run.coverage.smallest_loss.get(bandwidth.kind, 0.0)
        if bandwidth.ratio is not None and 1 - bandwidth.ratio < least and not _is_held_to_a_figure(need):
            yield Gap(Lack.SENSITIVITY, need, least)

    def _retraced(self, ends: list[int]) -> bool:
        """Tell whether the run sent over the path between these endpoints, or over all that it could be."""
        if min(ends, default=-1) < 0:
            return False
        if self.fabric.crosses(np.array(ends[:1]), np.array(ends[-1:]))[0] == Crosses.LEAF:
            return True
        flows = self._run.flows
        met = (np.isin(flows.src, ends) & np.isin(flows.dst, ends)).any()
        return bool(met) or self._run.launch.command in ("diagnose", "burnin", "simulate")

    def _trunk_gaps(self, need: Requirement, trunks: Trunks) -> Iterator[Gap]:
        coverage, least = self._run.coverage, trunks.routed_endpoints
        if least is not None and (self._run.topology.tables is None or coverage.launched.sum() < least):
            yield Gap(Lack.ROUTES, need)
        if self._any_idle(trunks.cables):
            yield Gap(Lack.TRUNK_TRAFFIC, need)
        load = coverage.uplink_load.get(trunks.leaf, 0.0)
        if trunks.leaf and load <= trunks.load:
            yield Gap(Lack.UPLINK_LOAD, need, load)
        if trunks.one_cable and coverage.smallest_loss.get("cable") is None:
            yield Gap(Lack.ONE_CABLE, need)

    def _speed_gaps(self, need: Requirement, peers: Peers) -> Iterator[Gap]:
        run, ends = self._run, self.own_endpoints(peers.endpoints)
        like_load = need.latency is not None or load_of(run.launch) == peers.load
        if need.latency and (table := run.latencies):
            rows = rows_at(table, ends) & (table.hops == peers.hops) & (table.latency_us > 0)
            share = peers.figure / np.median(table.latency_us[rows]) if rows.any() else np.nan
        elif need.collectives:
            cases, members = set(map(_case, need.collectives.rows)), set(ends)
            again = (row for row in run.collectives if _case(row) in cases and members <= set(row.endpoints))
            share = max((row.busbw for row in again), default=np.nan) / peers.figure
            like_load &= max(r.size_bytes for r in run.collectives) >= max(
                r.size_bytes for r in need.collectives.rows
            )
        elif need.bandwidth and need.bandwidth.inside_node:
            rows = rows_at(run.flows, ends) & (run.flows.crosses == Crosses.NODE)
            share = np.median(run.flows.gbytes_per_s[rows]) / peers.figure
        else:
            share = np.mean(run.endpoints.measured[ends]) / peers.figure
        if share < peers.least:
            yield Gap(Lack.SPEED if like_load else Lack.LIKE_LOAD, need, float(share), peers.endpoints)

    def _outside(self, chosen: Bools, endpoints: Sequence[int]) -> tuple[int, ...]:
        """Return the endpoints that are not among the `chosen` ones of the run's own."""
        own = self.own_endpoints(endpoints)
        return tuple(end for end, i in zip(endpoints, own, strict=True) if i < 0 or not chosen[i])

    def _any_idle(self, cables: Sequence[int]) -> bool:
        measured = self._run.links.measured
        own = (self._own_cables[cable] for cable in cables)
        return any(i < 0 or np.isnan(measured[i]) for i in own)

    @cached_property
    def _own_cables(self) -> Ints:
        return cables_in(self._topology, self._run.topology)

    @cached_property
    def _recabling(self) -> tuple[set[_Ports], set[str]]:
        """Return the cables that the run's fabric no longer has, and the devices and nodes with new ones."""
        topology = self._run.topology
        was, now = (Counter(map(_ports, each.cables)) for each in (self._topology, topology))
        devices = {device for ports in now - was for device, _ in ports}
        return set(was - now), devices | {end.node for end in topology.endpoints if end.label in devices}

    @cached_property
    def _looser(self) -> dict[str, list[str]]:
        """Return the thresholds that let more pass in the run. A limit that is not given may be any."""
        was, now = self._topology, self._run.topology
        marks, limits = asdict(now.marks), asdict(now.link_health)
        return {
            "marks": [name for name, least in asdict(was.marks).items() if marks[name] < least],
            "link_health": [
                name
                for name, most in asdict(was.link_health).items()
                if limits[name] != most and (None in (most, limits[name]) or limits[name] > most)
            ],
        }

    @cached_property
    def _rated_lower(self) -> set[str]:
        """Return the devices to which the run's topology gives slower or fewer cables, or no speed."""
        was, now = _line_rates(Fabric(self._topology)), _line_rates(self.fabric)
        return {name for name, rate in was.items() if now.get(name, np.inf) * LEAST_GAIN < rate}

    @cached_property
    def _devices(self) -> set[str]:
        return {*self.fabric.names, *(node.name for node in self._run.topology.nodes)}

    @cached_property
    def _cables_read(self) -> dict[str, set[object]]:
        """Return, for each subject of the switches' readings, the cables on which it was read."""
        cables = self._run.topology.cables
        return {
            subject: {_ports(cables[i]) for i in np.flatnonzero(read).tolist()}
            for subject, read in self._run.watched_cables.items()
        }

    @cached_property
    def _in_flows(self) -> tuple[Bools, Bools, Bools]:
        """Return whether each endpoint had a flow inside its node, sent out of it, and received into it."""
        flows, ends = self._run.flows, np.arange(len(self._run.topology.endpoints))
        local = flows.crosses == Crosses.NODE
        inside = np.isin(ends, np.r_[flows.src[local], flows.dst[local]])
        return inside, np.isin(ends, flows.src[~local]), np.isin(ends, flows.dst[~local])


def latest_credible_time() -> float:
    """Return the latest time that a run made until now can bear."""
    return time.time() + CLOCK_SKEW_S


def is_in_the_future(moment: float) -> bool:
    """Tell a time that a wrong clock gave. It says no more than none does of when a run was made."""
    return moment > latest_credible_time()


def known_start(result: Result) -> float:
    """Return when a run began; 0 if it has no date, or one in the future."""
    return 0.0 if is_in_the_future(result.launch.time) else result.launch.time


def cluster_differences(one: Result, other: Result, compare_nodes: bool = False) -> Iterator[str]:
    """Say why two runs are not of one cluster. A retest may have other nodes, and a repair a few new NICs."""
    ours, theirs = one.topology, other.topology
    nodes, their_nodes = ([node.name for node in topology.nodes] for topology in (ours, theirs))
    shared = set(map(host_key, nodes)).intersection(map(host_key, their_nodes))
    if compare_nodes and 2 * len(shared) <= min(len(nodes), len(their_nodes)):
        yield f"one has the nodes {abridge(nodes, 3)}, and the other {abridge(their_nodes, 3)}"
    guids, their_guids = _guids(ours), _guids(theirs)
    both = guids.keys() & their_guids.keys()
    if 2 * sum(guids[name] != their_guids[name] for name in both) > len(both):
        yield "their NICs and switches have the same names, but other GUIDs"
    # An audit's topology is named after its dump's file, whatever that was called.
    named = all(run.has_topology_file and run.launch.command != "audit" for run in (one, other))
    if named and not both and ours.name != theirs.name:
        yield f"their topologies are named {ours.name!r} and {theirs.name!r} (each run has its topology.yaml)"


def _guids(topology: Topology) -> dict[str, str]:
    guids = {endpoint.label: endpoint.guid for endpoint in topology.endpoints}
    guids |= {switch.name: switch.guid for switch in topology.switches}
    return {
        name: guid.lower().replace(":", "").removeprefix("0x").lstrip("0")
        for name, guid in guids.items()
        if guid
    }


def _is_retest_of(run: Result, earlier: Result, need: Requirement) -> bool:
    """Tell whether Slurm ran a job to retest the very nodes of a fault, which it can only have done later."""
    job = slurm_job_of(run.launch)
    if job.found_in and not (earlier.folder and job.found_in == str(earlier.folder.absolute())):
        return False
    nodes = {job.name_of(need.topology.endpoints[end].node) for end in need.endpoints}
    return bool(nodes) and nodes.issubset(job.drained)


def _is_held_to_a_figure(need: Requirement) -> bool:
    """Tell whether the part must reach a figure that its fault would not allow, however noisy the run."""
    if need.trunks:
        return need.trunks.as_its_peers
    if not (need.peers and need.bandwidth):
        return False
    return need.bandwidth.kind in ("endpoint", "node") and need.peers.least > (need.bandwidth.ratio or 0)


def _line_rates(fabric: Fabric) -> dict[str, float]:
    """Return the GB/s of each endpoint's cables, and of each switch's cables to other switches."""
    trunks = np.nan_to_num(fabric.cable_gbytes_per_s) * fabric.between_switches
    rates = np.bincount(np.r_[fabric.cable_a, fabric.cable_b], np.tile(trunks, 2), len(fabric.names)).astype(
        float
    )
    rates[: fabric.n_endpoints] = np.nan_to_num(fabric.line_gbytes_per_s)
    return dict(zip(fabric.names, rates.tolist(), strict=True))


def _checks_data(launch: Launch) -> bool:
    steps = suite_flags(launch, ("diagnose", "bisection", "collectives")) or [launch.settings]
    return any(str(flags.get("check")) != "0" for flags in steps)


def host_key(name: str) -> str:
    """Return what a host's short and qualified names share. An address stays whole."""
    return name if name.replace(".", "").isdigit() else name.casefold().partition(".")[0]


def _ports(cable: Cable) -> _Ports:
    return frozenset(((cable.a, cable.a_port), (cable.b, cable.b_port)))


def _case(row: CollectiveRow) -> tuple[object, ...]:
    """Return what makes two rows the same test. A run may choose the size for itself."""
    return family(row), row.op, row.dtype, row.redop, row.in_place, row.variant
