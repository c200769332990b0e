"""What some rounds of pairs tested: a reading for each endpoint and cable, and what they could have missed.

A part is `ok` only if it carried its full rate in both directions. Whatever was driven less hard, such as an
uplink that the hosts could not fill, is named in the coverage. `smallest_losses` says how much each kind of
part would have had to lose to be reported, and `verified_by_traffic` which parts are thereby shown healthy.
"""

from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.collisions import trunk_limit
from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.flows import off_path
from topodiag.analysis.diagnosis.observations import Observations
from topodiag.analysis.diagnosis.parts import (
    ALL_TRUNKS,
    CABLE,
    ENDPOINT,
    LEAF,
    NODE,
    RAIL,
    UPLINKS,
    UPPER_SWITCH,
)
from topodiag.analysis.diagnosis.tuning import NOMINAL
from topodiag.analysis.result import (
    BandwidthTable,
    Coverage,
    HeldTo,
    LinkStatus,
    PartSet,
    status_of,
    untested,
)
from topodiag.analysis.thresholds import marks_for
from topodiag.arrays import (
    Bools,
    Floats,
    Ints,
    combine,
    dense,
    highest,
    quantile_of,
    quantiles,
    row_of_highest,
    total,
)
from topodiag.core.findings import Finding, lies_in_trunks
from topodiag.hostrange import abridge
from topodiag.journal.records import PairRound
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric, cable_name
from topodiag.topology.routes import links_of
from topodiag.topology.traced import TracedFabric, routed_hops
from topodiag.units import format_line_rate

_BY_NODE = "This transport chooses its own NICs, so it tested nodes, and not each of their rails."
_WORTH_A_NOTE = 3.0
"""The score from which a trunk's low total is mentioned, short of proof."""
_SCATTER_OF_A_GAIN = 1.5
"""The standard deviation of one flow's score, with the flows in a fault's own tails."""
_LEVELS = -np.arange(1, 300) / 100
_PARTS_TRIED = 8
HALF = 0.5
"""A part is verified if it would have been reported at this share of its rate, as at half its lanes."""
_QUIET = 0.0125
"""With more scatter than this, leaves may differ for good by as much as a loss within the thresholds."""
_FEWEST_LEAVES = 4
"""With fewer, a small loss on one leaf touches so many flows that it passes for the tier's design."""


class Sides:
    """Every network flow twice: at its sender, as side 2e, and at its receiver, as side 2e + 1."""

    def __init__(self, fabric: Fabric, seen: Observations) -> None:
        self.size = 2 * fabric.n_endpoints
        rows = np.flatnonzero(~seen.local & (np.isfinite(seen.healthy) | seen.dead))
        self.flow, self.side = np.tile(rows, 2), np.r_[2 * seen.src[rows], 2 * seen.dst[rows] + 1]
        self.of_line: Floats = np.nan_to_num(
            seen.line[self.flow] / fabric.line_gbytes_per_s[self.side // 2], nan=1
        )
        """The share of this end's line rate that its partner's allows."""
        self.offered: Floats = self.of_line * np.nan_to_num((seen.fair / seen.healthy)[self.flow], nan=1)
        """The same, with the other flows of its round."""

    def best(self, values: Floats | Bools) -> Floats:
        """Return each endpoint's highest value in its worse direction; minus infinity if it lacks one."""
        return np.asarray(highest(self.side, values.astype(float), self.size).reshape(-1, 2).min(axis=1))


def tested_endpoints(fabric: Fabric, rounds: Sequence[PairRound]) -> Bools:
    """Tell which endpoints had a flow that kept to its intended path, or was lost."""
    tested = np.zeros(fabric.n_endpoints, bool)
    for round_ in rounds:
        on_path = ~off_path(fabric.topology, round_) | (round_.gbytes_per_s == 0)
        tested[round_.src[on_path]] = tested[round_.dst[on_path]] = True
    return tested


def endpoint_readings(diagnosis: Diagnosis, sides: Sides, findings: Sequence[Finding]) -> BandwidthTable:
    """Give each endpoint what it did in its slower direction, or what a finding says of it.

    It is `ok` only if it both sent and received at its full rate.
    """
    fabric, seen, flow = diagnosis.fabric, diagnosis.seen, sides.flow
    cleared = ~seen.under[flow] & (sides.offered > NOMINAL)
    # The median of the flows that cleared it is fairer than the best, which would flatter a noisy link.
    best = np.append(flow, -1)[row_of_highest(sides.side, seen.rate[flow], sides.size)]
    measured, expected = (
        np.where(
            np.isnan(median := quantiles(sides.side[cleared], usual[flow[cleared]], 0.5, sides.size)),
            np.append(other, np.nan)[best],
            median,
        )
        for usual, other in ((seen.rate, seen.rate), (seen.fair, seen.likely))
    )
    side = _slower_sides(measured, expected)
    parts = BandwidthTable(measured[side], expected[side], (sides.best(cleared) > 0).astype(np.uint8))
    if seen.by_node.any():  # nobody knows which of a node's NICs such a transport used
        first, alone = fabric.first_of_node, np.bincount(fabric.node_of)[fabric.node_of] == 1
        parts = BandwidthTable(parts.measured[first], parts.expected[first], parts.status[first] * alone)
    weak = np.bincount(sides.side[diagnosis.pairs.weak[seen.same_as[flow]]] // 2, minlength=len(side)) > 0
    parts.status[weak & (parts.status == LinkStatus.UNTESTED)] = LinkStatus.SUSPECT
    for finding in sorted(findings, key=status_of):
        if not lies_in_trunks(fabric, finding) and status_of(finding):
            members = list(finding.endpoints)
            parts.status[members] = np.maximum(parts.status[members], status_of(finding))
            if finding.kind == "cluster":
                parts.expected[members] = fabric.line_gbytes_per_s[members]
            elif finding.kind != "path" and finding.cables:
                parts.measured[members], parts.expected[members] = finding.measured, finding.expected
    return parts


def _slower_sides(measured: Floats, expected: Floats) -> Ints:
    share = np.nan_to_num(measured / expected, nan=np.inf).reshape(-1, 2)
    return np.asarray(2 * np.arange(len(share)) + share.argmin(axis=1))


def cable_readings(
    diagnosis: Diagnosis, endpoints: BandwidthTable, findings: Sequence[Finding], partial: Container[str]
) -> BandwidthTable:
    """Give each cable its endpoint's reading, or an even share of what its trunk carried at full load.

    The findings named in `partial` lie in only some of their cables.
    """
    fabric, loads = diagnosis.fabric, diagnosis.loads
    links, parts = links_of(fabric), untested(len(fabric.cable_a))
    full = np.flatnonzero(loads.likely >= NOMINAL * highest(loads.link, loads.likely, links.size)[loads.link])
    # The best of those rounds, since a slow partner must not count against it.
    best = row_of_highest(loads.link[full], (loads.carried / loads.likely)[full], links.size)
    measured, expected = (np.append(column[full], np.nan)[best] for column in (loads.carried, loads.likely))
    status = np.isfinite(measured).astype(np.uint8)
    for by_link, own in zip((measured, expected, status), vars(endpoints).values(), strict=True):
        by_link[: links.first_local] = np.repeat(own, 2)
    status[: links.first_local] = np.repeat(endpoints.status == LinkStatus.OK, 2)
    link, cable = links.cable_link, links.cable
    share = np.nan_to_num(fabric.cable_gbytes_per_s[cable] / links.gbytes_per_s[link], nan=0)
    share = np.where(share > 0, share, 1 / links.n_cables[link])
    row = row_of_highest(cable, -np.nan_to_num((measured / expected)[link], nan=np.inf), len(parts.status))
    known, row = row >= 0, row[row >= 0]
    parts.measured[known], parts.expected[known] = (
        column[link[row]] * share[row] for column in (measured, expected)
    )
    parts.status[known] = -highest(cable, -status[link].astype(float), len(known))[known]
    for finding in findings:
        cables, grave = list(finding.cables), status_of(finding)
        parts.status[cables] = np.maximum(
            parts.status[cables], min(grave, LinkStatus.SUSPECT) if finding.id in partial else grave
        )
    return parts


def coverage_of(diagnosis: Diagnosis, sides: Sides, measured: Bools) -> Coverage:
    """Say which endpoints took part, and how hard the uplinks were driven."""
    fabric, seen = diagnosis.fabric, diagnosis.seen
    launched = np.zeros(fabric.n_endpoints, bool)
    launched[list(diagnosis.launch.endpoints)] = True
    if seen.local.all():
        return Coverage(launched, measured, held_to=_held_to(seen))
    load, notes = ({}, [_BY_NODE]) if seen.by_node.any() else _uplink_load(diagnosis)
    notes += _unfilled_cables(diagnosis)
    notes += (f"Tested {how}" for how in partly_tested(diagnosis, sides))
    return Coverage(launched, measured, uplink_load=load, remarks=tuple(notes), held_to=_held_to(seen))


def _held_to(seen: Observations) -> HeldTo:
    compared, held_to = np.isfinite(seen.healthy), HeldTo(0)
    for standard, rows in {
        HeldTo.PEERS: seen.fail > 0,
        HeldTo.LINE_RATE: np.isfinite(seen.line),
        HeldTo.HALF_THE_THRESHOLDS: ~seen.saturating,
        HeldTo.WARNINGS_ONLY: seen.local & (seen.fail == 0),
    }.items():
        if (compared & rows).any():
            held_to |= standard
    return held_to


def partly_tested(diagnosis: Diagnosis, sides: Sides) -> Iterator[str]:
    """Name the endpoints that took part, but in only one direction or with only slower partners."""
    fabric = diagnosis.fabric
    took_part = np.bincount(sides.side // 2, minlength=fabric.n_endpoints) > 0
    of_line = sides.best(sides.of_line)
    if len(one_way := np.flatnonzero(took_part & np.isinf(of_line))):
        names = abridge(fabric.names[end] for end in one_way)
        yield f"in one direction only: {names}; measure the pairs the other way too."
    if len(held := np.flatnonzero(np.isfinite(of_line) & (of_line < NOMINAL))):
        reached = format_line_rate(float((of_line[held] * fabric.line_gbytes_per_s[held]).min()))
        names = abridge(fabric.names[end] for end in held)
        yield f"only to {reached}, the speed of slower partners: {names}; pair each with an equal."


def _uplink_load(diagnosis: Diagnosis) -> tuple[dict[str, float], list[str]]:
    fabric, links, loads = diagnosis.fabric, links_of(diagnosis.fabric), diagnosis.loads
    name = dict(zip(links.group_of.tolist(), fabric.names[fabric.n_endpoints :], strict=True))
    ends = np.array([links.tail, links.head])
    capacity = total(links.tail, links.gbytes_per_s[links.trunks], links.n_groups)
    group = ends[:, loads.link - links.first_trunk].ravel()
    slot, size = dense(combine(np.tile(loads.round, 2), 2 * group + np.repeat([0, 1], len(loads.link))))

    def peak(gbytes_per_s: Floats) -> Floats:
        most = highest(group, total(slot, np.tile(gbytes_per_s, 2), size)[slot], links.n_groups)
        if isinstance(fabric, TracedFabric):  # steered rounds fill a leaf's cables in turn
            by_trunk = np.maximum(highest(loads.link, gbytes_per_s, links.size), 0)[links.trunks]
            most = np.maximum(*(total(end, by_trunk, links.n_groups) for end in ends))
        return np.asarray(most / np.where(capacity > 0, capacity, np.nan))

    seen = diagnosis.seen
    used = np.zeros(links.n_groups, bool)
    used[links.port_leaf[np.isin(links.port_endpoint, np.r_[seen.src, seen.dst], kind="table")]] = True
    carried, offered = peak(loads.carried), peak(loads.offered * links.gbytes_per_s[loads.link])
    notes = []
    has_uplinks, crossed = (
        np.bincount(links.tail, minlength=len(used)) > 0,
        np.isin(np.arange(len(used)), group),
    )
    if len(idle := np.flatnonzero(used & has_uplinks & ~crossed)):
        notes.append(
            f"No flow crossed the uplinks of {abridge(name[leaf] for leaf in idle)}, so they are untested."
        )
    if len(spare := offered[used & np.isfinite(offered) & (offered < NOMINAL)]):
        notes.append(
            f"The hosts could not fill the uplinks of {len(spare)} of the leaves: those are tested "
            f"only up to the load they carried, as little as {spare.min():.0%} of their line rate."
        )
    if (used & links.assumed).any():
        notes.append("The switches are not described, so none of them, and no uplink, can be named.")
    return {name[leaf]: float(carried[leaf]) for leaf in np.flatnonzero(used & np.isfinite(carried))}, notes


def _unfilled_cables(diagnosis: Diagnosis) -> Iterator[str]:
    """Name the routed cables that were not filled in both directions."""
    if not diagnosis.fabric.exact:
        return
    cables, load = _fullest(diagnosis, np.nan_to_num(diagnosis.loads.offered, nan=1))
    if len(short := cables[load < NOMINAL]):
        yield (
            f"The rounds did not fill {len(short):,} of the {counted(len(cables), 'routed cable')} between "
            f"switches both ways, such as {cable_name(diagnosis.fabric, int(short[0]))}."
        )


def _least_load(diagnosis: Diagnosis) -> float:
    """Return the share of its line rate that healthy hosts asked of the least tested cable; 0 if unknown."""
    if not (diagnosis.tables and diagnosis.tables.borne_out and diagnosis.fabric.exact):
        return 0
    loads = diagnosis.loads
    asked = loads.likely / links_of(diagnosis.fabric).gbytes_per_s[loads.link]
    # Traces bear out a cable of unknown speed only if two flows were too many for it.
    asked = np.nan_to_num(asked, nan=not diagnosis.fabric.forwarding)
    return float(_fullest(diagnosis, asked)[1].min(initial=1))


def _fullest(diagnosis: Diagnosis, load: Floats) -> tuple[Ints, Floats]:
    """Return the routed cables, and for each its highest load in the direction that had less."""
    fabric, links = diagnosis.fabric, links_of(diagnosis.fabric)
    routed = routed_hops(fabric, diagnosis.launch.endpoints).reshape(2, -1)
    by_link = np.maximum(highest(diagnosis.loads.link, load, links.size), 0)
    cables = np.flatnonzero(routed.any(axis=0))
    return cables, np.where(routed, by_link[links.trunk_of_hop].reshape(2, -1), np.inf).min(axis=0)[cables]


def notes_on(diagnosis: Diagnosis, sides: Sides) -> Iterator[str]:
    """Yield what a reader of the measurements should also know."""
    seen, parts, flow = diagnosis.seen, diagnosis.scorer.parts, sides.flow
    reached = np.where(
        seen.may_have_collided[flow] & seen.under[flow],
        (seen.rate / seen.healthy)[flow],
        sides.offered / sides.of_line,
    )
    reached = sides.best(np.where((diagnosis.weak | ~diagnosis.unexplained[seen.same_as])[flow], 1, reached))
    if len(held := reached[np.isfinite(reached) & (reached < NOMINAL)]):
        yield (
            f"Shared or oversubscribed uplinks held {len(held):,} endpoints under their line rate, which "
            f"would hide a NIC with as little as {NOMINAL * held.min():.0%} of its rate; `topodiag diagnose` "
            "tests each inside its leaf."
        )
    trailing = [c.best for c in diagnosis.suspects if c.best.from_totals and c.best.score > _WORTH_A_NOTE]
    if trailing:
        names = abridge(name for hypothesis in trailing for name in parts.names(hypothesis.part))
        yield (
            f"The links of {names} carried less than they should, though chance could still explain it; "
            "`topodiag topology audit` shows whether any are down."
        )
    if count := diagnosis.pairs.recovered:
        yield (
            f"{counted(count, 'slow pair')} {'was' if count == 1 else 'were'} fine when repeated alone: "
            "congestion or a brief outlier."
        )
    if unlisted := diagnosis.pairs.unlisted:
        yield f"{unlisted:,} more weak pairs are marked among the pairs, with no finding of their own."
    if len(flow) and np.isnan(seen.line[flow]).all() and np.isfinite(seen.healthy[flow]).any():
        known = np.isfinite(diagnosis.fabric.line_gbytes_per_s[sides.side // 2]).any()
        reason = "This transport is not held to the line rate" if known else "There is no line rate to go by"
        yield f"{reason}, so pairs were compared only with their like."


def with_sensitivity(
    coverage: Coverage, diagnosis: Diagnosis, sides: Sides, ends: BandwidthTable
) -> Coverage:
    """Add the verified parts and, by kind, the smallest lost share that would be reported, 19 times in 20.

    Each kind is represented by its least exposed member, and trunks by the less visible way of losing
    capacity: cables that are slow, or cables that are gone and routed around.
    """
    if not (~diagnosis.seen.under[sides.flow]).any():
        return coverage
    model = _Sensitivity(diagnosis)
    by_leaf = model.of_trunks()
    left = model.of_hosts(sides) | {kind: np.nanmin(own) for kind, own in by_leaf.items()} | model.of_cables()
    losses = {kind: float(np.ceil(100 * (1 - share)) / 100) for kind, share in left.items() if share > 0}
    # Where the hosts were the limit, uplinks are shown to have no more than they carried.
    fabric, group_of = diagnosis.fabric, links_of(diagnosis.fabric).group_of
    carried = np.array([coverage.uplink_load.get(switch.name, 0) for switch in fabric.topology.switches])
    by_switch = {k: np.minimum(np.nan_to_num(own[group_of]), carried / NOMINAL) for k, own in by_leaf.items()}
    return replace(coverage, smallest_loss=losses, verified=verified_by_traffic(diagnosis, ends, by_switch))


def verified_by_traffic(diagnosis: Diagnosis, ends: BandwidthTable, left: Mapping[str, Floats]) -> PartSet:
    """Return the parts that would have been reported at half their rate.

    `left` has, by switch, the share at which its uplinks would be reported: alone, and with every leaf's.

    A cable must be known to have carried the traffic. Either the flows had no other way, by the wiring or by
    tables or traces; or adaptive routing spread them, and half of this cable is enough of its leaf's
    uplinks to be missed. A hash, or a route that is not known, verifies no cable that has a sibling. A switch
    is verified with any of its cables, and a spine also by its share of adaptive uplinks.
    """
    fabric, n = diagnosis.fabric, diagnosis.fabric.n_endpoints
    endpoints, cables = _verified_endpoints(diagnosis, ends), _known_to_carry(diagnosis)
    leaves = fabric.tiers[0]
    leaf, above = leaves.near - n, leaves.far - n
    one_leaf, all_leaves = (left.get(kind, np.zeros(len(fabric.names) - n)) for kind in ("uplinks", "spine"))
    vertices = np.r_[endpoints, np.zeros(len(one_leaf), bool)]
    if fabric.topology.routing == "adaptive":
        speed = fabric.cable_gbytes_per_s[leaves.cable]
        share = speed / total(leaf, speed, 0)[leaf]
        cables[leaves.cable[1 - (1 - HALF) * share <= one_leaf[leaf]]] = True
        couple = dense(combine(leaf, above))[0]
        vertices[n + above[1 - (1 - HALF) * total(couple, share, 0)[couple] <= all_leaves[leaf]]] = True
    host = np.minimum(fabric.cable_a, fabric.cable_b)
    healthy = (cables | (vertices[host] & (host < n))) & fabric.described
    vertices[fabric.cable_a[healthy]] = vertices[fabric.cable_b[healthy]] = True
    uplinks = (one_leaf >= HALF) | (total(leaf, ~healthy[leaves.cable], len(one_leaf)) == 0)
    described = ~fabric.assumed[n:]  # none is, if the measurements contradict the wiring
    return PartSet(
        endpoints, vertices[n:] & described, uplinks & described, healthy & fabric.between_switches
    )


def _verified_endpoints(diagnosis: Diagnosis, ends: BandwidthTable) -> Bools:
    """Tell which endpoints read well both ways, by a standard that they did not set themselves."""
    fabric, seen, marks = diagnosis.fabric, diagnosis.seen, diagnosis.fabric.topology.marks
    healthy, line = ends.status == LinkStatus.OK, fabric.line_gbytes_per_s
    # What the endpoint showed, without the share of a round that others took from it.
    rows = np.flatnonzero(~seen.local & ~seen.under & np.isfinite(seen.healthy))
    best = highest(np.r_[seen.src[rows], seen.dst[rows]], np.tile(seen.rate[rows], 2), len(healthy))
    nodes = fabric.node_of[np.r_[seen.src[~seen.local], seen.dst[~seen.local]]]
    if dense(nodes)[1] <= 2:  # either could hold the other back, so only the line rate can vouch for them
        return np.asarray(healthy & (ends.measured >= marks.peer_warn * line))
    # Where the hosts were the limit, a link at half its rate would have read the same.
    return np.asarray(healthy & ~(marks.peer_warn * best < HALF * line))


def _known_to_carry(diagnosis: Diagnosis) -> Bools:
    """Tell which cables carried well over half their rate, both ways, in flows that had no other way."""
    fabric, seen, links = diagnosis.fabric, diagnosis.seen, links_of(diagnosis.fabric)
    if links.exact and not (diagnosis.tables and diagnosis.tables.borne_out):
        alone = links_of(fabric.without_tables)
        only = np.append(alone.n_cables, 0)[alone.trunk_of_hop] == 1
    else:
        only = np.append(links.n_cables, 0)[links.trunk_of_hop] == 1
    if not only.any():
        return np.zeros(len(fabric.cable_a), bool)
    uses, legs = seen.uses, np.bincount(links.port_endpoint, minlength=fabric.n_endpoints)
    sure = (uses.link >= links.first_trunk) & (uses.share * legs[seen.src[uses.flow]] > 1 - 1e-3)
    flow, link = uses.flow[sure], uses.link[sure]
    slot, size = dense(combine(seen.round[flow], link))
    carried = highest(link, total(slot, uses.share[sure] * seen.rate[flow], size)[slot], links.size)
    # With no line rate, a cable can only be held to what one healthy flow gives.
    rate = np.where(
        np.isnan(links.gbytes_per_s), highest(link, seen.healthy[flow], links.size), links.gbytes_per_s
    )
    filled = (carried > 0) & (fabric.topology.marks.peer_warn * carried > HALF * rate)
    return np.asarray((only & filled[links.trunk_of_hop]).reshape(2, -1).all(axis=0))


class _Sensitivity:
    """Its methods return the largest share that a part could have left and be reported; 0 for none."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis, self.seen, self.parts = diagnosis, diagnosis.seen, diagnosis.scorer.parts
        self.noise, self.links, seen = diagnosis.scorer.noise, links_of(diagnosis.fabric), diagnosis.seen
        self.network = np.flatnonzero(seen.counts & ~seen.local & np.isfinite(seen.healthy))
        self.retested = diagnosis.launch.command != "analyze"
        self.scatter = float(self.noise.scatter[self.network[0]])
        self.warn = float(seen.warn[self.network].min())
        # Where a fault would slow every flow, only the line rate is left to go by.
        self.line_warn = marks_for(diagnosis.fabric.topology.marks, diagnosis.launch).line_warn
        by_line = self.line_warn * seen.line / seen.healthy
        self.by_line = float(np.nan_to_num(by_line[self.network]).min())
        fine = seen.level[self.network[~seen.under[self.network]]]
        self.headroom = max(quantile_of(fine, 0.97), tuning.SURE * self.scatter)
        """How far above its level one pair may read."""

    def _visible(self, threshold: float, flows: Ints, weight: float, cost: float) -> float:
        """Return the slightest limit on these flows that would score, and be under a threshold."""
        if not threshold or not len(flows):
            return 0
        margin = self.headroom / np.sqrt(weight) + self.scatter / 2
        top = min(np.log(threshold) - margin, -(tuning.SLOW_SCATTERS + tuning.SURE) * self.scatter)
        levels = np.r_[top, _LEVELS[top > _LEVELS]]
        gain = np.log(self.noise.peak[flows[0]] / self.noise.at(levels, flows)) - 1
        score = weight * gain - tuning.SURE * _SCATTER_OF_A_GAIN * np.sqrt(weight) - cost - tuning.LEVEL_COST
        return float(np.exp(levels[score >= tuning.PROOF].max(initial=-np.inf)))

    def of_hosts(self, sides: Sides) -> dict[str, float]:
        """Return the shares for the parts that hold NICs."""
        seen, flow, parts = self.seen, sides.flow, self.parts
        # A flow that could collide shows a loss if it is then retested alone, or if none around it collided.
        quiet = total(seen.round, seen.collided, 0)[seen.round[flow]] == 0
        shows = ~seen.under[flow] & (~seen.crowded[flow] | quiet | self.retested)
        offered = sides.best(sides.offered * shows)
        blamed = np.concatenate([np.zeros(0, int), *(fault.endpoints for fault in self.diagnosis.faults)])
        tested = np.setdiff1d(np.flatnonzero(np.isfinite(offered)), blamed)
        if not len(tested):
            return {}
        full = shows & (sides.offered >= NOMINAL * offered[sides.side // 2])
        count = total(sides.side[full], None, sides.size).reshape(-1, 2)[tested]
        side = 2 * tested[count.min(axis=1).argmin()] + count[count.min(axis=1).argmin()].argmin()
        flows, left = flow[full & (sides.side == side)], {}
        for kind in (ENDPOINT, NODE, LEAF, RAIL):
            if len(members := np.flatnonzero(parts.of_kind(kind))):
                widest = members[np.argmax(np.diff(parts.ways[0].indptr)[members])]
                most = np.isin(self.network, self.diagnosis.scorer.flows(widest)).mean() > tuning.MOST
                threshold = self.by_line if most else self.warn
                # Short of proof, a pair that stays slow is still listed with both its ends.
                listed = min(threshold, np.exp(-tuning.SLOW_SCATTERS * self.scatter)) * np.exp(
                    -self.headroom - self.scatter
                )
                proven = self._visible(threshold, flows, len(flows), parts.cost[widest] + tuning.CHOICE_COST)
                left[kind.finding] = (proven or listed * (len(flows) > 0)) * min(1.0, offered[tested].min())
        if (np.bincount(self.links.port_endpoint) > 1).any():  # the other plane may take up a leaf's traffic
            left.pop(LEAF.finding, None)
        return left

    def of_cables(self) -> dict[str, float]:
        """Return the share for one cable between switches. One that is slow in its rounds gets retests."""
        if not (load := _least_load(self.diagnosis)):
            return {}
        cost = self.parts.cost[self.parts.of_kind(CABLE)].max() + tuning.CHOICE_COST
        flows = self.network[(self.seen.n_trunks[self.network] > 0) & ~self.seen.crowded[self.network]]
        n_flows = 2 * tuning.FEWEST_ROUNDS
        return {"cable": load * self._visible(self.warn, flows[:n_flows], n_flows, cost)}

    def of_trunks(self) -> dict[str, Floats]:
        """Return the shares for one leaf's uplinks, and for all leaves' at once.

        Each is by group of switches, and NaN for all but the job's leaves. A few leaves are worked out, and
        each stands for those that were loaded no less.
        """
        parts, links, loads = self.parts, self.links, self.diagnosis.loads
        leaves = np.array(
            [part for part in np.flatnonzero(parts.of_kind(UPLINKS)).tolist() if parts.is_leaf_uplinks(part)],
            int,
        )
        if not len(leaves) or not np.isfinite(loads.offered).any():
            return {}
        fullest = np.maximum(highest(loads.link, np.nan_to_num(loads.offered), links.size), 0)
        load = np.min([way[leaves] @ fullest / np.diff(way.indptr)[leaves] for way in parts.ways], axis=0)
        leaves, load = leaves[np.argsort(load, kind="stable")], np.sort(load)
        steps = np.unique(np.round(load, 1), return_index=True)[1]
        tried = np.union1d(np.linspace(0, len(leaves) - 1, _PARTS_TRIED).astype(int), steps)
        groups = links.tail[parts.ways[0].indices[parts.ways[0].indptr[leaves]] - links.first_trunk]

        def by_group(shares: list[float]) -> Floats:
            column = np.full(links.n_groups, np.nan)
            column[groups] = np.array(shares)[np.searchsorted(tried, np.arange(len(leaves)), "right") - 1]
            return column

        under_load = bool(self.seen.from_load[self.network].any())
        # One leaf of two, like all at once, slows every flow that crosses: only single flows set a standard.
        everywhere = (
            min(
                self.warn,
                tuning.HEALTHY_SPREAD * self.by_line / self.line_warn * NOMINAL,
            )
            if under_load
            else self.warn
        )
        if under_load and not self.retested:
            everywhere = self.by_line
        slight = (
            len(leaves) >= _FEWEST_LEAVES
            and not under_load
            and self.diagnosis.fabric.topology.routing == "adaptive"
        )
        slight &= self.scatter < _QUIET
        one = 1.0 if slight else self.warn if len(leaves) > 2 else everywhere
        left = {"uplinks": by_group([self._of_uplinks(part, part, one) for part in leaves[tried].tolist()])}
        spines = [
            part
            for part in np.flatnonzero(parts.of_kind(UPPER_SWITCH, ALL_TRUNKS)).tolist()
            if parts.is_whole_network(part)
        ]
        if spines and (links.tier > 1).any():
            left["spine"] = by_group(
                [self._of_uplinks(spines[0], part, everywhere) for part in leaves[tried].tolist()]
            )
        return left

    def _slowed(self, part: int, threshold: float) -> float:
        """Return the share for uplinks whose cables are all slower, in the direction that shows less."""
        seen, loads, left = self.seen, self.diagnosis.loads, []
        for way in (0, 1):
            links = self.parts.links(part, (way,))
            flows = self.diagnosis.scorer.flows(part, (way,))
            if self.diagnosis.fabric.topology.routing == "adaptive":
                rows = np.flatnonzero(np.isin(loads.link, links))
                offered = highest(loads.round[rows], np.nan_to_num(loads.offered[rows]), seen.round[-1] + 1)[
                    seen.round[flows]
                ]
            else:  # each flow feels the one cable that it is on
                flows = flows if self.retested and seen.crowded[flows].all() else flows[~seen.crowded[flows]]
                flows = flows[~seen.spread[flows]]
                offered = np.nan_to_num(
                    seen.line[flows] / self._legs(flows) / self.links.slowest_cable[links].max()
                )
            flows = flows[offered >= NOMINAL * offered.max(initial=0)]
            weight = np.sqrt(np.unique(seen.round[flows], return_counts=True)[1]).sum()
            weight *= 1 + (self.retested and len(np.unique(seen.round[flows])) < tuning.FEWEST_ROUNDS)
            cost = self.parts.cost[part] + 2 * tuning.CHOICE_COST
            least = offered[offered >= NOMINAL * offered.max(initial=0)].min(initial=1)
            left.append(self._visible(threshold, flows, float(weight), cost) * min(1.0, least))
        return min(left)

    def _by_total(self, part: int, leaf: int) -> tuple[float, float]:
        """Return the shares of a leaf's uplinks, and of their speed, at which `part`'s total is short."""
        own, loads, seen = self.parts.links(leaf, (0,)), self.diagnosis.loads, self.seen
        cables = int(self.links.n_cables[own].sum())
        if self.diagnosis.fabric.topology.routing == "adaptive" or cables == 1 or self.links.exact:
            return 1, 0
        found, flows = self.diagnosis.totals.total(part), self.diagnosis.scorer.flows(leaf, (0,))
        if found is None or not len(flows):
            return 0, 0
        n_flows, legs = int(loads.n_flows[np.isin(loads.link, own)].max()), self._legs(flows).max()
        line = np.nanmin(seen.line[flows], initial=np.inf) / legs
        room = float(np.nan_to_num(self.links.slowest_cable[own].max() / line))
        queue_pairs = max(1, int(seen.queue_pairs[flows].min() // legs))
        healthy = trunk_limit(n_flows, cables, room, queue_pairs)
        # The other trunks on its way hold a flow back already, which hides some of the loss.
        others = int(np.median(seen.n_trunks[flows]) * (1 + seen.two_way[flows].any())) - 1

        def shows(cables_left: int, speed: float) -> bool:
            left = trunk_limit(n_flows, cables_left, room * speed, queue_pairs)
            return left.mean_share(healthy, others) <= found.reported * healthy.mean_share(healthy, others)

        left = bisect_left(range(1, cables), True, key=lambda n: not shows(n, 1))
        percent = bisect_left(range(1, 100), True, key=lambda n: not shows(cables, n / 100))
        return left / cables, percent / 100 if seen.spread[flows].any() else 0

    def _legs(self, flows: Ints) -> Ints:
        """Return how many leaves the sender of each flow is cabled to."""
        return np.asarray(np.bincount(self.links.port_endpoint, minlength=1)[self.seen.src[flows]])

    def _of_uplinks(self, part: int, leaf: int, threshold: float) -> float:
        """Return the share at which `part` shows a leaf's uplinks slow, or missing if that shows less."""
        missing, slow_in_total = self._by_total(part, leaf)
        return min(missing, min(slow_in_total, threshold) or self._slowed(leaf, threshold))
