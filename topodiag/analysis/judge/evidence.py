"""Flows beside what each should have given."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from topodiag.analysis.judge.grouping import combine, dense, distinct, highest, quantile_of, total
from topodiag.analysis.judge.reference import HEALTHY_SPREAD, Load, Reference, find_reference
from topodiag.analysis.judge.samples import Samples, reverse_rows, speed_classes
from topodiag.analysis.judge.sharing import Sharing, find_sharing, undescribed
from topodiag.arrays import Bools, Floats, Ints
from topodiag.importers.host_view import ANY_RAIL
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric

OVER_LINE_RATE = 1.1
"""A flow above this share of its line rate did not take the path that the topology describes."""

_UNEVEN_SHARING = 6.0
"""Real transports can give one of two colliding flows this many times what the other gets."""


@dataclass(frozen=True)
class Evidence:
    """Flows of one medium: the network, or the links inside nodes and NVLink domains."""

    fabric: Fabric
    launch: Launch
    samples: Samples
    line: Floats
    """NaN where the flow is not held to a line rate."""
    sharing: Sharing
    load: Load
    reference: Reference
    local: bool = False
    by_node: bool = False
    """The transport chose among a node's NICs, so each node goes by its first endpoint."""

    @property
    def from_logs(self) -> bool:
        """Tell whether each round is a long run of another tool, in no known order."""
        return self.launch.transport == "nccl-tests"

    def name_of(self, endpoint: int) -> str:
        """Return the smallest part that a flow's end is known to have used."""
        where = self.fabric.topology.endpoints[endpoint]
        return where.node if self.by_node else where.label

    @cached_property
    def fair(self) -> Floats:
        """Return the rate of a healthy flow whose trunks are shared evenly."""
        return self.reference.healthy * self.load.share

    @cached_property
    def ratio(self) -> Floats:
        """Return measured over fair."""
        return self.samples.rate / self.fair

    @cached_property
    def mark(self) -> Floats:
        """Return the rate under which each flow is slow."""
        return self.reference.warn * self.fair

    @cached_property
    def dead(self) -> Bools:
        """Tell which transfers never finished."""
        return np.equal(self.samples.rate, 0)

    @cached_property
    def slow(self) -> Bools:
        """Tell which flows are under their mark, for whatever reason."""
        return (self.samples.rate < self.mark) | self.dead

    @cached_property
    def telling(self) -> Bools:
        """Tell which flows are slow in a way that no collision explains."""
        return self.slow & ~self.collided(_UNEVEN_SHARING)

    @cached_property
    def reverse(self) -> Ints:
        """Return the other row of each exchange."""
        return reverse_rows(self.samples)

    @cached_property
    def inside(self) -> Bools:
        """Tell which flows crossed no described uplink."""
        leaf = self.fabric.leaf_of
        return np.asarray((leaf[self.samples.src] == leaf[self.samples.dst]) | self.local | self.by_node)

    @cached_property
    def well_inside(self) -> Bools:
        """Tell which endpoints reached their mark in a flow inside their leaf."""
        ends = self.sides[np.tile(self.inside & ~self.slow, 2)] // 2
        return np.bincount(ends, minlength=self.fabric.n_endpoints) > 0

    @cached_property
    def best(self) -> Floats:
        """Return the highest rate of each side: endpoint e sends as 2e and receives as 2e + 1."""
        size, rate = 2 * self.fabric.n_endpoints, np.tile(self.samples.rate, 2)
        best = highest(self.sides, rate, size)
        # Healthy pairs differ, so a slightly slow side can just pass its mark with one lucky partner.
        slow = np.tile(self.telling & self.load.alone, 2)
        count = total(self.sides[slow], None, size)
        if count.max() < 3:
            return best
        alone = np.tile(self.load.alone, 2)
        usual = highest(self.sides[slow], rate[slow], size)
        lucky = (
            (count >= 3)
            & (count >= 0.7 * total(self.sides[alone], None, size))
            & (usual > HEALTHY_SPREAD * best)
        )
        lucky &= best < 0.97 * highest(self.sides, np.tile(self.reference.healthy, 2), size)
        return np.where(lucky, usual, best)

    @cached_property
    def sides(self) -> Ints:
        """Return every flow's sending side, and then every flow's receiving side."""
        return np.concatenate([2 * self.samples.src, 2 * self.samples.dst + 1])

    @cached_property
    def cleared(self) -> Bools:
        """Tell which flows have two ends that each reached its mark in some flow."""
        rows = len(self.samples)
        reached = np.minimum(self.best[self.sides[:rows]], self.best[self.sides[rows:]])
        return np.asarray((reached >= self.mark) & (reached > 0))

    @cached_property
    def likely(self) -> Floats:
        """Return the mean rate of a healthy flow, with the collisions that its routing brings."""
        crowded = self.load.crowded
        if self.fabric.topology.routing != "ecmp" and 2 * (self.slow & crowded).sum() <= crowded.sum():
            return self.fair
        # Between two leaves, flows that collide on the way up often meet again on the way down.
        return self._hashed(0.5)

    @cached_property
    def unluckiest(self) -> Floats:
        """Return the mean rate of a healthy flow that is hashed anew on every trunk."""
        return self._hashed(1)

    def _hashed(self, independent: float) -> Floats:
        """Return the mean rate under random hashing, if this share of a flow's trunks collide apart."""
        fabric = self.fabric
        cables = np.bincount(np.r_[fabric.cable_a, fabric.cable_b], minlength=fabric.n_endpoints)
        # A transfer waits for its slowest part: either direction, and each cable that it is spread over.
        parts = np.where(self.samples.exchange, 2, 1) * cables[self.samples.src]
        points = self.sharing.crowded(len(self.samples)) * parts
        rate = self.sharing.hashed_rates(self.line, np.maximum(1, independent * points))
        return np.fmin(self.fair, rate / self.line * self.reference.healthy)

    def collided(self, unevenness: float) -> Bools:
        """Tell which flows could owe their rate to a collision, in either direction of an exchange."""
        if not (self.slow & self.load.crowded).any():
            return np.zeros(len(self.samples), bool)
        found = self.sharing.collided(self.samples.rate, self.reference.healthy, self.line, unevenness)
        return (found | found[self.reverse]) & self.load.crowded & ~self.dead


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
    sharing = find_sharing(fabric, samples, line)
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
