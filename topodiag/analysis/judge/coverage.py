"""What a step could and could not have seen."""

import numpy as np

from topodiag.analysis.judge.diagnosis import Diagnosis
from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.grouping import combine, dense, highest, total
from topodiag.analysis.judge.samples import Samples, pair_keys
from topodiag.analysis.judge.weighing import OVER_LINE_RATE, line_rates
from topodiag.analysis.result import Coverage
from topodiag.arrays import Floats
from topodiag.hostrange import abridge
from topodiag.importers.host_view import ANY_RAIL
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric
from topodiag.topology.tiers import tiers_of
from topodiag.units import format_speed

_SATURATED = 0.9
_SHARED_BY_TWO = 0.4
"""A flow that shares a sound cable with one other still gets this share of what is expected of it."""


def coverage_of(fabric: Fabric, launch: Launch, samples: Samples, network: Diagnosis | None) -> Coverage:
    """Say which endpoints took part, how hard the uplinks were driven and what loss would have shown."""
    launched, measured = np.zeros((2, fabric.n_endpoints), bool)
    launched[list(launch.endpoints)] = True
    measured[samples.src] = measured[samples.dst] = True
    if network is None:
        return Coverage(launched, measured)
    load, remarks = _uplink_load(network.evidence)
    smallest = {"endpoint": 1 - proven_share(network)[0]}
    if not network.evidence.by_node and load:
        pooled = network.uplinks.visible_loss or 1 - float(network.evidence.reference.warn.min())
        smallest["uplinks"] = min(1.0, 1 - (1 - pooled) * min(1.0, _offered(network.evidence).min()))
    if network.evidence.by_node:
        smallest = {"node": smallest["endpoint"]}
        remarks.append(
            "This transport chooses its own NICs, so it tested nodes, and not each of their rails."
        )
    return Coverage(launched, measured, smallest, load, tuple(remarks))


def proven_share(network: Diagnosis) -> tuple[float, int]:
    """Return the lowest share of its rate that an endpoint could hide, and how many were held back."""
    evidence = network.evidence
    rate, reference = evidence.samples.rate, evidence.reference
    reached = np.where(evidence.load.crowded & evidence.slow, rate, evidence.fair) / reference.healthy
    by_side = highest(evidence.sides, np.tile(reached, 2), len(evidence.best))
    by_side[evidence.sides[np.tile(network.weak, 2)]] = np.inf
    by_endpoint = np.where(np.isfinite(by_side), by_side, 1).reshape(-1, 2).min(axis=1)
    warn = float(np.median(reference.warn))
    return warn * float(by_endpoint.min()), int((by_endpoint < warn).sum())


def _peaks(evidence: Evidence, rate: Floats) -> Floats:
    """Return the highest share of each leaf's uplinks that some rates add up to in one round."""
    leaves = tiers_of(evidence.fabric)[0]
    ends = np.flatnonzero(np.tile(~evidence.inside, 2))
    flow, group = ends % len(rate), leaves.group_of[evidence.sides[ends] // 2].astype(np.int64)
    trunk, size = dense(combine(evidence.samples.round[flow], 2 * group + evidence.sides[ends] % 2))
    return highest(group, total(trunk, rate[flow], size)[trunk], leaves.n_groups) / leaves.gbytes_per_s


def _offered(evidence: Evidence) -> Floats:
    """Return the share of their uplinks that the hosts asked for, for the leaves where that is known."""
    line = np.where(np.isfinite(evidence.line), evidence.line, evidence.reference.healthy)
    offered = _peaks(evidence, line * evidence.load.share)
    return offered[np.isfinite(offered)]


def _uplink_load(evidence: Evidence) -> tuple[dict[str, float], list[str]]:
    fabric, leaves = evidence.fabric, tiers_of(evidence.fabric)[0]
    if evidence.by_node:
        return {}, []
    switch = highest(leaves.owner, leaves.near, leaves.n_groups)
    carried = _peaks(evidence, evidence.samples.rate)
    load = {fabric.names[int(switch[g])]: float(carried[g]) for g in np.flatnonzero(np.isfinite(carried))}
    remarks = []
    crossed, used = np.zeros((2, leaves.n_groups), bool)
    used[leaves.group_of[evidence.sides // 2]] = True
    crossed[leaves.group_of[evidence.sides[np.tile(~evidence.inside, 2)] // 2]] = True
    if len(idle := np.flatnonzero(used & ~crossed & (leaves.n_uplinks > 0))):
        names = abridge(fabric.names[int(switch[group])] for group in idle)
        remarks.append(f"No flow crossed the uplinks of {names}, so they are untested.")
    if len(spare := (offered := _offered(evidence))[offered < _SATURATED]):
        remarks.append(
            f"The hosts could not fill the uplinks of {len(spare)} of the leaves: those are tested "
            f"only up to the load they carried, as little as {spare.min():.0%} of their line rate."
        )
    if evidence.load.undescribed.any():
        remarks.append("The switches are not described, so none of them, and no uplink, can be named.")
    return load, remarks


def notes_on(network: Diagnosis) -> list[str]:
    """Say what the network's figures do not."""
    evidence, notes = network.evidence, []
    share, held_back = proven_share(network)
    if held_back:
        notes.append(
            f"Shared or oversubscribed uplinks held {held_back:,} endpoints under their line rate, which "
            f"would hide a NIC with as little as {share:.0%} of its rate; `topodiag diagnose` tests each "
            "inside its leaf."
        )
    if network.uplinks.trailing:
        notes.append(
            f"The uplinks of {abridge(network.uplinks.trailing)} carried less than the others, though chance "
            "could still explain it; `topodiag topology audit` shows whether any are down."
        )
    if network.pairs.recovered:
        count = network.pairs.recovered
        notes.append(
            f"{count:,} slow {'pair was' if count == 1 else 'pairs were'} fine when repeated alone: "
            "congestion or a passing dip, and no fault of a cable."
        )
    if np.isnan(evidence.line).all() and evidence.samples.saturating.any():
        known = np.isfinite(line_rates(evidence.fabric, evidence.samples)).any()
        reason = "This transport is not held to the line rate" if known else "There is no line rate to go by"
        alone = np.ptp(pair_keys(evidence.samples.src, evidence.samples.dst)) == 0
        outcome = (
            "one pair has nothing to be compared with"
            if alone
            else "pairs were compared only with their like"
        )
        notes.append(f"{reason}, so {outcome}.")
    return notes


def nothing_shown_sound(network: Diagnosis) -> list[str]:
    """Refuse a pass where every flow was very slow, though collisions or dips could account for each."""
    evidence = network.evidence
    held = np.isfinite(evidence.line) & evidence.samples.saturating
    if not held.all() or evidence.ratio.max() >= _SHARED_BY_TWO or any(f.level.fails for f in network.faults):
        return []
    return [
        f"No flow read more than {evidence.ratio.max():.0%} of an even share of sound links, and these "
        "rounds cannot tell slow links from flows that collide; measure some pairs alone, or run "
        "`topodiag diagnose`."
    ]


def reasons_for_doubt(network: Evidence, samples: Samples) -> list[str]:
    """Return what makes the step incomplete, each with its remedy. `samples` are as they were measured."""
    fabric = network.fabric
    if not samples.saturating.any():
        return [] if network.dead.all() else [_TOO_SMALL]
    if fabric.topology.rails == (ANY_RAIL,):  # its one cable stands for any number of a host's NICs
        return []
    rate, line = samples.rate, line_rates(fabric, samples)
    # Where any NIC of a node may have carried a flow, only the node's total has a limit.
    unpinned = samples.site_profile | network.by_node
    if unpinned.any():
        node = fabric.node_of[samples.src]
        sender, size = dense(combine(samples.round, node))
        rate = np.where(unpinned, total(sender, rate, size)[sender], rate)
        line = np.where(unpinned, np.bincount(fabric.node_of, fabric.line_gbytes_per_s)[node], line)
    rows = np.flatnonzero(samples.saturating & (rate > OVER_LINE_RATE * line))
    if not len(rows):
        return []
    row = rows[np.argmax((rate / line)[rows])]
    sender_name = fabric.topology.endpoints[samples.src[row]]
    return [
        f"{len(rows):,} of {len(samples):,} flows read above their line rate: "
        f"{sender_name.node if unpinned[row] else sender_name.label} sent {format_speed(rate[row])} over "
        f"links of {format_speed(line[row])}. They took another network, the topology's speed is too low, "
        "or the transfers were short enough to be buffered; check the speed and which NICs the transport "
        "uses, or raise --size."
    ]


_TOO_SMALL = (
    "The messages were too small to fill a link, so no cable was held to its rate; raise --size or -e."
)
