"""What it takes to clear a finding, worked out from the run that found it. `clearing` holds a run to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from topodiag.analysis.result import Flows, Latencies, LinkStatus, Result
from topodiag.arrays import Bools
from topodiag.core.findings import KINDS, Finding, is_of_a_group
from topodiag.journal.records import CollectiveRow, Launch
from topodiag.topology.fabric import Crosses, Fabric
from topodiag.topology.model import RestoreSwitch, Topology
from topodiag.units import parse_size

LEAST_GAIN = 1.05
"""Two bandwidths or loads that differ by a smaller factor are taken as equal."""
MISSED_RETURNS = 3
"""A fault that comes at random stays away for three of its mean gaps once in twenty times."""
_LOAD_FLAGS = ("size", "min_size", "max_size", "iters", "agg_iters")
_RATE_WINDOW_S = 3600.0
"""The thresholds of error counters are for one hour."""


class Reach(Enum):
    """What a run must have done with each endpoint."""

    LAUNCH = auto()
    TRAFFIC = auto()
    COLLECTIVE = auto()
    """It was in a group of several nodes: a group inside one node shows nothing of the network."""
    AUDIT = auto()
    """Its node was in the audited file, which may call the NICs by other names, or was reported missing."""


class Counters(NamedTuple):
    """The switches' readings that showed a fault. An idle link counts few errors, so load must return too."""

    subjects: tuple[str, ...]
    cables: tuple[int, ...]
    loaded_endpoints: tuple[int, ...] = ()
    loaded_cables: tuple[int, ...] = ()


class Audit(NamedTuple):
    """The audit that showed a fault."""

    device: str
    """Empty if the fault is of the whole fabric."""
    plan: str | None
    slow_cables: tuple[int, ...] = ()
    """Each must be listed with a higher speed."""
    misplaced_cables: tuple[int, ...] = ()
    absent_switch: bool = False
    """`device` is the plan's name for it, which need not be its own."""


class Latency(NamedTuple):
    """The round of latency that showed a fault."""

    limit_us: float
    hops: int
    """How many switches some pair must cross."""


class Collectives(NamedTuple):
    """The collectives that showed a fault."""

    rows: tuple[CollectiveRow, ...]
    was_slow: bool
    """A slow group shows only beside a like one."""


class Bandwidth(NamedTuple):
    """What it takes for pairs to show a loss of bandwidth again."""

    kind: str
    """The key of `Coverage.smallest_loss`."""
    ratio: float | None
    chosen_rails: bool
    inside_node: bool = False
    over_cables: bool = False
    senders: tuple[int, ...] = ()
    receivers: tuple[int, ...] = ()
    same_path: bool = False


class Trunks(NamedTuple):
    """What it takes to show a fault between switches again."""

    cables: tuple[int, ...] = ()
    """Each must carry traffic."""
    leaf: str = ""
    load: float = 0.0
    """The share of their line rate that the uplinks of `leaf` must exceed."""
    as_its_peers: bool = False
    """`load` is what other leaves carried, and so shows by itself that the uplinks are healthy."""
    one_cable: bool = False
    """The run must be able to tell one slow cable from the others."""
    routed_endpoints: int | None = None
    """The run must have forwarding tables, and at least this many endpoints."""


class Duration(NamedTuple):
    """How long a burn-in lasted, or must last."""

    cycles: float
    seconds: float

    def covers(self, need: "Duration") -> bool:
        """Tell whether it is long enough. As many cycles may take less time, once no part holds them up."""
        share = 0.5 if self.cycles >= need.cycles > 0 else 0.9
        return self.seconds >= share * need.seconds and (need.seconds > 0 or self.cycles >= need.cycles)


class Peers(NamedTuple):
    """What a part's peers had when it failed. Beside partners as slow as itself, it would give no finding."""

    endpoints: tuple[int, ...]
    figure: float
    """GB/s; microseconds for a latency."""
    least: float
    """The share of the peers' speed that the part must reach."""
    load: Mapping[str, int]
    """What `load_of` says of that run."""
    hops: int = 0
    """How many switches the pairs crossed whose latency `figure` is."""


@dataclass(frozen=True)
class Requirement:
    """What a run must have done to vouch for a part. By default: a complete, real run that sent traffic."""

    topology: Topology = field(repr=False)
    """All endpoints and cables are indices into this one. The run's own need only share their names."""
    endpoints: tuple[int, ...] = ()
    reach: Reach = Reach.TRAFFIC
    by_host: bool = False
    """Another tool's logs that name only hosts count for all of a host's endpoints."""
    found_in: Result | None = field(default=None, repr=False)
    """The run that showed a fault. The later one must be of the same cluster."""
    since: float = 0.0
    """When the fault was last seen; 0 if that is not known."""
    thresholds: tuple[str, ...] = ()
    """Those of `topology` that may be no looser in the run: `marks`, `link_health`."""
    may_be_simulated: bool = False
    may_be_incomplete: bool = False
    transport: str | None = None
    """The run's own must show all that this one does."""
    known_kind: bool = True
    job: bool = False
    """An audit will not do."""
    host_checks: bool = False
    host_load: bool = False
    """The check of one node found it, with --load."""
    checked_data: bool = False
    loaded: bool = False
    """The fault showed under load, which a test of latency does not bring."""
    contract: str | None = None
    """The name of a term of the contract of `topology`. A lower one in a later file repairs nothing."""
    counters: Counters | None = None
    audit: Audit | None = None
    latency: Latency | None = None
    collectives: Collectives | None = None
    bandwidth: Bandwidth | None = None
    trunks: Trunks | None = None
    duration: Duration | None = None
    peers: Peers | None = None


def requirement_of(result: Result, finding: Finding) -> Requirement:
    """Return what it takes to clear one of a run's findings."""
    launch, topology = result.launch, result.topology
    seen = finding.times or [point.time for point in result.timeline]
    need = Requirement(
        topology,
        found_in=result,
        since=max((launch.time, *seen)) if launch.time > 0 else 0.0,
        thresholds=_thresholds_behind(result, finding),
        may_be_simulated=launch.simulated,
        transport=launch.transport,
        known_kind=finding.kind in KINDS,
        counters=Counters(finding.from_readings, finding.cables) if finding.from_readings else None,
        duration=time_to_clear(result, finding),
        loaded=finding.traits.needs_traffic and finding.latency_us is None and has_load(result),
        peers=_peers(result, finding),
    )
    if finding.from_readings and finding.ratio is None:
        if not result.coverage.measured.any():  # the counters rose with no traffic of this run's
            return replace(need, transport=None)
        return replace(need, counters=_loaded_counters(result, finding))
    if launch.command == "audit":
        return replace(need, audit=_audit(result, finding))
    if finding.kind == "contract":
        return replace(need, contract=finding.target)

    inspected = launch.command == "preflight" or not finding.traits.needs_traffic
    slowed_traffic = finding.kind == "setting" and finding.ratio is not None and has_load(result)
    need = replace(
        need,
        endpoints=finding.endpoints,
        reach=Reach.LAUNCH if inspected and not slowed_traffic else Reach.TRAFFIC,
        job=True,
        host_checks=inspected,
        host_load=bool(launch.settings.get("node") and launch.settings.get("load")),
        checked_data=finding.kind == "corruption",
    )
    if finding.latency_us is not None:
        between_nodes = finding.traits.above_leaves or finding.traits.part in ("switch", "path")
        hops = most_hops(result) if between_nodes else 0
        return replace(need, latency=Latency(latency_limit(topology), hops))
    if rows := rows_behind(result, finding):
        return replace(need, collectives=Collectives(tuple(rows), bool(finding.ratio)))
    if not inspected and (finding.traits.width is not None or finding.traits.needs_switch_data):
        return replace(need, bandwidth=_bandwidth(result, finding), trunks=_trunks(result, finding))
    return need


def rows_behind(result: Result, finding: Finding) -> list[CollectiveRow]:
    """Return the collectives that showed a finding; none if pairs or the hosts did."""
    ends = set(finding.endpoints)
    if finding.kind == "corruption":
        return [row for row in result.collectives if ends.intersection(row.wrong_endpoints)]
    if not result.collectives or finding.ratio is None:
        return []
    if not is_of_a_group(finding) and (finding.traits.width is None or _weak_crossings(result, finding)):
        return []
    near = [row for row in result.collectives if row.variant is None and ends.intersection(row.endpoints)]
    return [row for row in near if set(row.endpoints) == ends] or near


def _weak_crossings(result: Result, finding: Finding) -> set[int]:
    """Return the `Crosses` values of a run's weak flows at a finding."""
    flows = result.flows
    weak = np.flatnonzero(flows.weak)
    own = np.isin(flows.src[weak], finding.endpoints) | np.isin(flows.dst[weak], finding.endpoints)
    return set(flows.crosses[weak[own]].tolist())


def _audit(result: Result, finding: Finding) -> Audit:
    return Audit(
        "" if finding.kind == "cluster" else finding.part(result.topology).device or finding.target,
        result.launch.settings.get("against"),
        finding.cables if finding.kind == "degraded" else (),
        finding.cables if finding.kind == "miswired" else (),
        isinstance(finding.repair, RestoreSwitch),
    )


def _loaded_counters(result: Result, finding: Finding) -> Counters:
    endpoints = () if finding.traits.part == "cable" else finding.endpoints
    cables = tuple(cable for cable in finding.cables if np.isfinite(result.links.measured[cable]))
    return Counters(finding.from_readings, finding.cables, endpoints, cables)


def _bandwidth(result: Result, finding: Finding) -> Bandwidth:
    part = finding.traits.part
    chosen_rails = result.launch.rails_chosen and part != "node"
    need = Bandwidth(finding.kind, finding.ratio, chosen_rails, same_path=part == "path")
    if _weak_crossings(result, finding) == {Crosses.NODE}:
        return need._replace(inside_node=True)
    if not np.isfinite(result.endpoints.measured[list(finding.endpoints)]).any():
        return need
    if finding.traits.above_leaves or part == "cluster":
        return need._replace(over_cables=True)
    flows = result.flows
    weak = flows.weak & (flows.crosses != Crosses.NODE)
    senders, receivers = (
        tuple(np.intersect1d(side[weak], finding.endpoints).tolist()) for side in (flows.src, flows.dst)
    )
    return need._replace(over_cables=True, senders=senders, receivers=receivers)


def _trunks(result: Result, finding: Finding) -> Trunks | None:
    topology, loads = result.topology, result.coverage.uplink_load
    part = finding.part(topology)
    if finding.kind == "routing":
        return Trunks(routed_endpoints=int(result.coverage.launched.sum()))
    if part.kind == "uplinks":
        own, others = loads.get(part.device, 0.0), [loads[leaf] for leaf in loads if leaf != part.device]
        # A leaf with fewer hosts than its peers cannot load its uplinks as far.
        healthy = min(float(np.median(others)), own / finding.ratio) if others and finding.ratio else 0.0
        least = _least_share(topology) * healthy
        return Trunks(leaf=part.device, load=max(own * LEAST_GAIN, least), as_its_peers=least > own)
    ends = {i: (topology.cables[i].a, topology.cables[i].b) for i in finding.cables}
    trunks = [i for i in finding.cables if topology.index.keys().isdisjoint(ends[i])]
    if not finding.cables and part.kind in ("cable", "switch") and not finding.endpoints:
        return Trunks(one_cable=True)  # it goes by an address, and only traces can find it again
    if part.kind not in ("cable", "switch") or not trunks:
        return None
    tested = tuple(i for i in trunks if np.isfinite(result.links.measured[i]))
    if part.kind == "cable" and finding.from_readings and loads.get(part.device):
        return Trunks(tested, part.device, loads[part.device] / LEAST_GAIN)
    return Trunks(tested, one_cable=part.kind == "cable" and not finding.from_readings)


def _thresholds_behind(result: Result, finding: Finding) -> tuple[str, ...]:
    if finding.kind == "contract" or (result.launch.command == "audit" and not finding.from_readings):
        return ()
    return ("link_health",) if finding.from_readings and finding.ratio is None else ("marks", "link_health")


def time_to_clear(result: Result, finding: Finding) -> Duration | None:
    """Return how long a burn-in's fault took to appear or to come back; None if it was always there."""
    if not result.timeline:
        return None
    whole, needs = length_of(result), []
    if finding.intermittent:
        share = min(MISSED_RETURNS / max(len(finding.times), 1), 1.0)
        needs.append(Duration(share * whole.cycles, share * whole.seconds))
    elif any("errors" in subject for subject in finding.from_readings):  # nothing says when they were counted
        needs.append(Duration(0, min(whole.seconds, _RATE_WINDOW_S)))
    until_seen = [point for point in result.timeline if point.time <= min(finding.times, default=-np.inf)]
    if len(until_seen) > 1:
        needs.append(length_of(replace(result, timeline=tuple(until_seen))))
    return max(needs, key=lambda need: (need.seconds, need.cycles), default=None)


def length_of(result: Result, since: float = 0.0) -> Duration:
    """Return how long a burn-in ran after some time. Any other run is one cycle of no length."""
    points = [point for point in result.timeline if point.time >= since]
    if not points:
        return Duration(1, 0.0)
    return Duration(points[-1].cycle - points[0].cycle + 1, sum(point.seconds for point in points))


def load_of(launch: Launch) -> dict[str, int]:
    """Return the flags that set how much a run's pairs sent, and so bear on their bandwidth."""
    flags = [*suite_flags(launch, ("diagnose", "bisection")), launch.settings][0]
    given = {name: parse_size(str(flags[name])) for name in _LOAD_FLAGS if flags.get(name)}
    return {name: value for name, value in given.items() if (name, value) != ("agg_iters", 1)}


def _least_share(topology: Topology) -> float:
    """Return how much of its peers' figure a part must reach. Two runs differ more than two peers in one."""
    return topology.marks.peer_warn / LEAST_GAIN


def _peers(result: Result, finding: Finding) -> Peers | None:
    """Return the figure that a repaired part is held to; None where the fault is not one of its endpoints."""
    ends, traits, load = finding.endpoints, finding.traits, load_of(result.launch)
    least = _least_share(result.topology)
    if not ends or traits.above_leaves:
        return None
    if finding.latency_us is not None:
        table = result.latencies
        if (
            table is None
            or not (rows := table.weak & rows_at(table, ends) & (table.latency_us > table.expected_us)).any()
        ):
            return None
        hops = int(table.hops[rows].min())
        usual, own = (
            float(np.median(us[rows & (table.hops == hops)])) for us in (table.expected_us, table.latency_us)
        )
        return Peers(ends, usual, (usual / own) ** 0.5, {}, hops)  # latencies scatter more: half way will do
    gain = LEAST_GAIN * ratio if (ratio := finding.ratio or 0) * LEAST_GAIN**2 < 1 else 0.0
    if rows_behind(result, finding) or _weak_crossings(result, finding) == {Crosses.NODE}:
        return Peers(ends, finding.expected, max(least, gain), load) if finding.expected else None
    measured, expected = result.endpoints.measured, result.endpoints.expected.copy()
    if traits.part == "cluster":  # it has no peers, and a healthy one is well under its line rate
        least = 0.0
    if finding.ratio and traits.width is not None:
        ends = tuple(end for end in ends if measured[end] * LEAST_GAIN**2 < expected[end])
    elif traits.drains_node and (healthy := result.endpoints.status == LinkStatus.OK).any():
        line, gain = np.nan_to_num(Fabric(result.topology).line_gbytes_per_s), 0.0
        for end in ends:  # it may have carried nothing, and then nothing was expected of it
            alike = measured[healthy & (line == line[end])]
            expected[end] = np.median(alike) if len(alike) else np.nan
        ends = tuple(end for end in ends if expected[end] > 0)
    else:
        return None
    if not ends:
        return None
    figure = float(np.mean(expected[list(ends)]))
    before = float(np.mean(measured[list(ends)])) / figure if gain else 0.0
    return Peers(ends, figure, max(least, LEAST_GAIN * before), load)


def has_load(result: Result) -> bool:
    """Tell whether a run moved more than the few bytes of a test of latency."""
    return bool(len(result.flows.src) or result.collectives)


def suite_flags(launch: Launch, commands: Sequence[str]) -> list[Mapping[str, Any]]:
    """Return the flags of each step of a burn-in that runs one of some commands."""
    steps = launch.settings.get("suite", {}).get("steps", ())
    return [step.get("flags", {}) for step in steps if step.get("command") in commands]


def rows_at(table: Flows | Latencies, endpoints: Sequence[int]) -> Bools:
    """Return the rows that begin or end at one of some endpoints."""
    return np.isin(table.src, endpoints) | np.isin(table.dst, endpoints)


def latency_limit(topology: Topology) -> float:
    """Return the most microseconds that the contract allows; infinite if it names none."""
    return topology.contract.max_latency_us or np.inf


def most_hops(result: Result) -> int:
    """Return the most switches that a pair crossed in a run's rounds of latency."""
    return int(result.latencies.hops.max(initial=0)) if result.latencies else 0
