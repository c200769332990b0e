"""Sort flows by medium, and find what each should have given."""

from dataclasses import replace

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.grouping import combine, dense, distinct, quantile_of, total
from topodiag.analysis.judge.reference import Load, find_reference
from topodiag.analysis.judge.samples import Samples, speed_classes
from topodiag.analysis.judge.sharing import Sharing, find_sharing, undescribed
from topodiag.arrays import Bools, Floats, Ints
from topodiag.importers.host_view import ANY_RAIL
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric

OVER_LINE_RATE = 1.1
"""A flow above this share of its line rate did not take the path that the topology describes."""


def line_rates(fabric: Fabric, samples: Samples) -> Floats:
    """Return the line rate of the slower end of each flow."""
    return np.minimum(fabric.line_gbytes_per_s[samples.src], fabric.line_gbytes_per_s[samples.dst])


def is_local(fabric: Fabric, samples: Samples) -> Bools:
    """Tell which flows stayed inside a node or an NVLink domain."""
    near = fabric.domain_of[samples.src] == fabric.domain_of[samples.dst]
    too_fast = samples.rate > OVER_LINE_RATE * line_rates(fabric, samples)
    # Another tool does not say whether it let a domain's pairs use NVLink, but its figures do.
    size = int(samples.round.max(initial=0)) + 1
    rode_nvlink = np.bincount(samples.round, near & too_fast, size) > 0.5 * np.bincount(
        samples.round, near, size
    )
    nvlink = samples.local_profile | samples.site_profile | rode_nvlink[samples.round]
    return np.asarray((fabric.node_of[samples.src] == fabric.node_of[samples.dst]) | (near & nvlink))


def network_evidence(fabric: Fabric, launch: Launch, samples: Samples) -> Evidence:
    """Weigh the flows that crossed the network."""
    line = line_rates(fabric, samples)
    like = combine(samples.method, speed_classes(line))
    line = np.where(samples.saturating & launch.held_to_line_rate, line, np.nan)
    nics = np.bincount(fabric.node_of)[fabric.node_of]
    several = (nics[samples.src] > 1) | (nics[samples.dst] > 1)
    whole_hosts = set(fabric.topology.rails) == {ANY_RAIL}
    by_node = not launch.rails_chosen and (whole_hosts or bool(several.any()))
    if by_node:
        line[several] = np.nan
        samples, busy = _by_node(fabric, samples)
        like = combine(like, np.where(several, busy, 0))
    sharing = find_sharing(fabric, samples, line, by_node)
    crowded = sharing.crowded(len(samples)) > 0
    if by_node:  # a node's own flows always share its NICs, which `like` allows for
        senders = distinct(samples.round, samples.src, int(samples.round.max()) + 1)[samples.round]
        crowded &= senders > np.where(samples.exchange, 2, 1)
    share = np.nan_to_num(sharing.fair_rates(line) / line, nan=1)
    load = Load(share, crowded, undescribed(fabric, samples.src, samples.dst))
    reference = find_reference(samples, dense(like)[0], line, load, fabric.topology.marks)
    return Evidence(fabric, launch, samples, line, sharing, load, reference, by_node=by_node)


def _by_node(fabric: Fabric, samples: Samples) -> tuple[Samples, Ints]:
    """Even out the flows that share a node's NICs, and return how many the busier node of each had."""
    first = np.searchsorted(fabric.node_of, fabric.node_of)
    src, dst, alive = first[samples.src], first[samples.dst], samples.rate > 0
    means, counts = [], []
    for end in (src, dst):
        key, size = dense(combine(samples.round, end))
        means.append((total(key, samples.rate, size) / np.maximum(1, np.bincount(key, alive)))[key])
        counts.append(np.bincount(key)[key])
    bundle, size = dense(combine(dense(combine(samples.round, src))[0], dst))
    between = (total(bundle, samples.rate, size) / np.maximum(1, np.bincount(bundle, alive)))[bundle]
    rate = np.where(alive, np.maximum(between, np.minimum(*means)), 0)
    return replace(samples, src=src, dst=dst, rate=rate), np.maximum(*counts)


def local_evidence(fabric: Fabric, launch: Launch, samples: Samples) -> Evidence:
    """Weigh the flows inside nodes against those between the same two slots of other nodes."""
    size, none = len(samples), np.zeros(len(samples), bool)
    slots, n_slots = dense(combine(fabric.rail_of[samples.src], fabric.rail_of[samples.dst]))
    matched = distinct(slots, fabric.node_of[samples.src], n_slots)[slots] >= 3
    judged = _between_gpus(fabric, launch, samples)
    held = judged & samples.saturating & launch.held_to_line_rate
    line = np.where(held, fabric.topology.nvlink_gbytes_per_s or np.nan, np.nan)
    like = dense(combine(2 * samples.method + judged, np.where(matched, slots + 1, 0)))[0]
    load = Load(np.ones(size), none, none)
    reference = find_reference(samples, like, line, load, fabric.topology.marks)
    sharing = Sharing(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0), np.zeros(0))
    evidence = Evidence(fabric, launch, samples, line, sharing, load, reference, local=True)
    unlike = judged & ~matched & np.isnan(line) & ~evidence.dead
    healthy, warn, fail = reference.healthy.copy(), reference.warn * judged, reference.fail * judged
    if unlike.any():
        # Pairs of one node differ by design, so only a GPU that is slow with every partner stands out.
        healthy[unlike] = quantile_of(samples.rate[unlike], 0.5)
        reached = evidence.best[evidence.sides].reshape(2, -1).min(axis=0)
        warn[unlike & (reached >= warn * healthy)] = 0
        fail[unlike] = 0
    return replace(evidence, reference=replace(reference, healthy=healthy, warn=warn, fail=fail))


def _between_gpus(fabric: Fabric, launch: Launch, samples: Samples) -> Bools:
    """Tell which local flows measured a link. Host memory and a shared GPU are none."""
    if launch.transport in ("mpi", "tcp") or launch.settings.get("share_gpu"):
        return np.zeros(len(samples), bool)
    if launch.transport == "nccl" or launch.simulated:
        return np.ones(len(samples), bool)
    # Another tool may have sent them through the NICs, or through memory.
    line = fabric.line_gbytes_per_s
    fastest = float(line[np.isfinite(line)].max(initial=0))
    beyond_nics = len(samples) > 0 and 0 < OVER_LINE_RATE * fastest < quantile_of(samples.rate, 0.5)
    return np.full(len(samples), beyond_nics or fabric.topology.nvlink_gbytes_per_s is not None)
