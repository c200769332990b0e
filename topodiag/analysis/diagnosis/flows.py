"""The flows of a step as one table: what each read, which links it crossed, and what it shared them with.

A flow is one measured direction of one pair in one round.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.analysis.diagnosis.tuning import OVER_LINE_RATE
from topodiag.arrays import (
    Bools,
    Floats,
    Ints,
    Ranked,
    combine,
    dense,
    distinct,
    highest,
    lowest,
    or_else,
    quantile_of,
    row_of_highest,
    running,
    total,
)
from topodiag.capabilities import capabilities
from topodiag.journal.records import Launch, PairRound, Status
from topodiag.schedule.rounds import EXCHANGE, LOCAL, SITE
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import ANY_RAIL, FASTEST_NIC_GBYTES_PER_S, Topology
from topodiag.topology.routes import Links, Routes, links_of, route
from topodiag.topology.traced import TracedFabric
from topodiag.topology.traceroutes import Traceroutes


@dataclass(frozen=True)
class Samples:
    """A row for each measured direction, in the order of the rounds."""

    round: Ints
    src: Ints
    dst: Ints
    rate: Floats
    """GB/s; 0 where the transfer never finished."""
    status: Ints
    queue_pairs: Ints
    """0 where the source does not say."""
    retest: Bools
    exchange: Bools
    saturating: Bools
    local_profile: Bools
    site_profile: Bools
    method: Ints
    """The same number for rows that were measured in the same way."""
    host_memory: Bools
    """It went over RDMA without GPUDirect, which is slower by design."""
    strayed: Bools
    """It finished over another path than the one intended, so its rate says nothing of that one."""
    source_port: Ints
    """0 where it was not steered."""
    traces: tuple[Traceroutes, ...]
    """Those that the rounds were steered by, and any that were made afterwards."""

    def __len__(self) -> int:
        return len(self.src)

    @property
    def n_directions(self) -> Ints:
        """Return how many directions each row may have waited for: an exchange ends with its slower one."""
        return np.where(self.exchange, 2, 1)


def gather(topology: Topology, rounds: Sequence[PairRound]) -> Samples:
    """Join rounds into one table."""
    number = np.repeat(np.arange(len(rounds)), [len(round_.src) for round_ in rounds])

    def joined(columns: list[Any], dtype: type) -> Any:
        return np.concatenate([np.zeros(0, dtype), *columns]).astype(dtype, copy=False)

    def by_round(values: list[Any], dtype: type = bool) -> Any:
        return np.array(values, dtype)[number]

    status = joined([round_.status for round_ in rounds], np.uint8)
    rate = joined([round_.gbytes_per_s for round_ in rounds], float)
    finished = ((status == Status.OK) | (status == Status.CORRUPT)) & np.isfinite(rate) & (rate > 0)
    methods: dict[tuple[str, str, int | None], int] = {}
    kinds = [(r.op, r.profile, 0 if r.saturating else r.size_bytes) for r in rounds]
    return Samples(
        round=number,
        src=joined([round_.src for round_ in rounds], np.int64),
        dst=joined([round_.dst for round_ in rounds], np.int64),
        rate=np.where(finished, rate, 0),
        status=status,
        queue_pairs=joined([0 * r.src if r.queue_pairs is None else r.queue_pairs for r in rounds], np.int64),
        retest=by_round([round_.key.attempt > 0 for round_ in rounds]),
        exchange=by_round([round_.op == EXCHANGE for round_ in rounds]),
        saturating=by_round([round_.saturating for round_ in rounds]),
        local_profile=by_round([round_.profile == LOCAL for round_ in rounds]),
        site_profile=by_round([round_.profile == SITE for round_ in rounds]),
        method=by_round([methods.setdefault(kind, len(methods)) for kind in kinds], int),
        host_memory=joined(list(map(_through_host_memory, rounds)), bool),
        strayed=finished & joined([off_path(topology, round_) for round_ in rounds], bool),
        source_port=joined(
            [0 * r.src if r.source_ports is None else r.source_ports for r in rounds], np.int64
        ),
        traces=tuple(round_.traces for round_ in rounds if round_.traces),
    )


def _through_host_memory(round_: PairRound) -> Bools:
    staged = np.zeros(len(round_.src), bool)
    for path, rows in round_.paths.items():
        ends = path.split(" / ")
        if any(end.startswith("NET/") and "GDRDMA" not in end and "NET/Socket" not in end for end in ends):
            staged[rows[(rows >= 0) & (rows < len(staged))]] = True
    return staged


def off_path(topology: Topology, round_: PairRound) -> Bools:
    """Tell which rows have an end whose path check failed in this round."""
    targets = {notice.target for notice in round_.notices if notice.level == "incomplete"}
    ends = [topology.index[target] for target in targets if target in topology.index]
    return np.isin(round_.src, ends) | np.isin(round_.dst, ends) if ends else np.zeros(len(round_.src), bool)


def pair_keys(src: Ints, dst: Ints) -> Ints:
    """Return a key for each pair, whichever way it ran."""
    return combine(np.minimum(src, dst), np.maximum(src, dst))


def count_pairs(src: Ints, dst: Ints) -> int:
    """Return the number of different pairs."""
    return dense(pair_keys(src, dst))[1]


def reverse_rows(samples: Samples) -> Ints:
    """Return the row of each exchange's other direction; a one-way row is its own."""
    reverse, rows = np.arange(len(samples)), np.flatnonzero(samples.exchange)
    src, dst = samples.src[rows], samples.dst[rows]
    slot, size = dense(combine(np.tile(dense(samples.round[rows])[0], 2), np.concatenate([src, dst])))
    sent_in = np.zeros(size, np.int64)
    sent_in[slot[: len(rows)]] = np.arange(len(rows))
    other = sent_in[slot[len(rows) :]]
    found = (dst[other] == src) & (other[other] == np.arange(len(rows))) & (src[other] == dst)
    reverse[rows[found]] = rows[other[found]]
    return reverse


_SAME_READING = 0.97
"""Two directions of an exchange that agree this closely both show the slower one."""
_FEWEST_NODES = 3
"""It takes this many nodes for a pair of GPUs to have peers in the same two slots."""


@dataclass(frozen=True)
class Media:
    """What each flow went over: NICs, NVLink or host memory. That decides its line rate and its peers."""

    src: Ints
    dst: Ints
    rate: Floats
    """As measured, unless `by_node`: then a node goes by its first endpoint, and its flows are evened out."""
    line: Floats
    """NaN where the flow is not held to a line rate."""
    peers: Ints
    """The same number for flows that should read the same."""
    local: Bools
    """It stayed inside a node or an NVLink domain."""
    by_node: Bools
    """The transport chose among its nodes' NICs."""
    on_a_link: Bools
    """Its rate tells of a link, which a copy in host memory does not."""
    peerless: Bools
    """It ran between two GPUs, with no line rate and too few pairs like it."""
    same_as: Ints
    """The first row of those that are one observation, such as both directions of an NCCL exchange."""

    @cached_property
    def two_way(self) -> Bools:
        """Tell which rows also stand for a flow in the other direction."""
        return np.bincount(self.same_as[self.src != self.src[self.same_as]], minlength=len(self.src)) > 0


def line_rates(fabric: Fabric, samples: Samples) -> Floats:
    """Return the line rate of the slower end of each flow."""
    return np.minimum(fabric.line_gbytes_per_s[samples.src], fabric.line_gbytes_per_s[samples.dst])


def classify_flows(fabric: Fabric, launch: Launch, samples: Samples) -> Media:
    """Say what each flow of a step crossed, and which flows are its peers."""
    transport = capabilities(launch.transport)
    src, dst, rate = samples.src.copy(), samples.dst.copy(), samples.rate.copy()
    line, local = line_rates(fabric, samples), _is_local(fabric, launch, samples)
    speeds = np.nan_to_num(line)
    like = np.searchsorted(np.unique(speeds), speeds)
    reverse = reverse_rows(samples)
    tied = np.minimum(rate, rate[reverse]) >= _SAME_READING * np.maximum(rate, rate[reverse])
    same_as = np.where(tied, np.minimum(reverse, np.arange(len(src))), np.arange(len(src)))

    nics = np.bincount(fabric.node_of)[fabric.node_of]
    several = ((nics[src] > 1) | (nics[dst] > 1)) & ~local
    by_node = ~local & (not launch.rails_chosen and (fabric.topology.rails == (ANY_RAIL,) or several.any()))
    if len(rows := np.flatnonzero(by_node)):
        first = fabric.first_of_node
        src[rows], dst[rows], line[several] = first[src[rows]], first[dst[rows]], np.nan
        rate[rows], busy, bundle = _evened(samples.round[rows], src[rows], dst[rows], rate[rows])
        like[rows] = combine(like[rows], busy * several[rows])
        same_as[rows] = same_as[rows[row_of_highest(bundle, -same_as[rows], len(rows))[bundle]]]

    on_a_link, peerless = ~local & ~samples.strayed, np.zeros(len(src), bool)
    if len(rows := np.flatnonzero(local)):
        slots, size = dense(combine(fabric.rail_of[src[rows]], fabric.rail_of[dst[rows]]))
        matched = distinct(slots, fabric.node_of[src[rows]], size)[slots] >= _FEWEST_NODES
        like[rows], on_a_link[rows] = (
            np.where(matched, slots + 1, 0),
            _between_gpus(fabric, launch, rate[rows]),
        )
        if transport.imported:  # only NVLink leaves a node without the network
            on_a_link[rows] |= fabric.domain_of[src[rows]] != fabric.domain_of[dst[rows]]
        if transport.from_logs:  # their importers mark only what the log shows to be NVLink
            on_a_link[rows] |= samples.local_profile[rows]
        line[rows] = fabric.topology.nvlink_gbytes_per_s or np.nan
        peerless[rows] = ~matched & np.isnan(line[rows])
    line[~(samples.saturating & on_a_link & ~samples.host_memory & launch.held_to_line_rate)] = np.nan
    peers = dense(combine(like, 8 * samples.method + 4 * samples.host_memory + 2 * local + on_a_link))[0]
    return Media(
        src, dst, rate, line, peers, local, by_node, on_a_link, peerless & on_a_link, same_as[same_as]
    )


def routes_of(fabric: Fabric, media: Media, ports: Ints) -> Routes:
    """Return the links of every flow that is evidence."""
    links, src, dst = links_of(fabric), media.src, media.dst
    evidence = media.on_a_link | (media.rate == 0)
    # A transfer between ends that no cable joins says nothing of either.
    joined = (fabric.island_of[src] == fabric.island_of[dst]) | (media.rate > 0)
    network = np.flatnonzero(evidence & joined & ~media.local & ~media.by_node)
    routed = route(fabric, src[network], dst[network], ports[network])
    if isinstance(fabric, TracedFabric):
        elsewhere = (
            np.isin(routed.link, links.trunk_of_hop[fabric.doubtful]) & (media.rate > 0)[network[routed.flow]]
        )
        routed = Routes._make(column[~elsewhere] for column in routed)
    inside = np.flatnonzero(evidence & media.local)
    nodes = np.flatnonzero(evidence & media.by_node & (media.same_as == np.arange(len(src))))
    # A transfer inside a node that is known to use no GPU link may have been lost in a NIC.
    hosts, both_ways = np.r_[nodes, inside[~media.on_a_link[inside]]], nodes[media.two_way[nodes]]
    direct = [  # an endpoint e sends over link 2e, and receives over 2e + 1
        (hosts, 2 * src[hosts]),
        (hosts, 2 * dst[hosts] + 1),
        (both_ways, 2 * dst[both_ways]),
        (both_ways, 2 * src[both_ways] + 1),
        (nodes, np.full(len(nodes), links.first_undescribed)),
        (inside, links.first_local + 2 * src[inside]),
        (inside, links.first_local + 2 * dst[inside] + 1),
    ]
    flow, link = map(np.concatenate, zip((network[routed.flow], routed.link), *direct, strict=True))
    whole = np.ones(len(flow) - len(routed.flow))
    return Routes(flow, link, np.r_[routed.share, whole], np.r_[routed.leg, whole])


def _is_local(fabric: Fabric, launch: Launch, samples: Samples) -> Bools:
    transport = capabilities(launch.transport)
    near = fabric.domain_of[samples.src] == fabric.domain_of[samples.dst]
    local = (fabric.node_of[samples.src] == fabric.node_of[samples.dst]) | (near & samples.site_profile)
    if transport.from_logs:  # their importers tell the routes apart
        return np.asarray(local | samples.local_profile)
    too_fast = near & (samples.rate > OVER_LINE_RATE * line_rates(fabric, samples))
    # Another tool does not say whether it let a domain's pairs use NVLink, but its bandwidths do.
    rode_nvlink = np.bincount(samples.round, too_fast) > 0.5 * np.bincount(samples.round, near)
    local |= near & (samples.local_profile | rode_nvlink[samples.round])
    if transport.imported:
        local |= _in_unnamed_domains(fabric, samples)
    return np.asarray(local)


def _in_unnamed_domains(fabric: Fabric, samples: Samples) -> Bools:
    """Tell which flows stayed within racks that the topology does not name, and that no NIC could match.

    Every node must be in one. A node that is slow with all the others is a suspect, and not a rack.
    """
    src, dst = fabric.node_of[samples.src], fabric.node_of[samples.dst]
    fast = (src != dst) & (samples.rate > OVER_LINE_RATE * FASTEST_NIC_GBYTES_PER_S)
    named = any(node.nvlink_domain for node in fabric.topology.nodes)
    whole_hosts = fabric.topology.rails == (ANY_RAIL,)
    if (
        named
        or whole_hosts
        or not (fast.any() and np.isin(np.r_[src, dst], np.r_[src[fast], dst[fast]]).all())
    ):
        return np.zeros(len(src), bool)
    n_nodes = len(fabric.topology.nodes)
    rack = connected_components(coo_array((fast[fast], (src[fast], dst[fast])), (n_nodes, n_nodes)))[1]
    within = rack[src] == rack[dst]
    return np.asarray(within & ~within.all())


def _evened(round_: Ints, src: Ints, dst: Ints, rate: Floats) -> tuple[Floats, Ints, Ints]:
    """Even out the flows that share a node's NICs.

    Return their rates, how many flows the busier node of each had, and a key for those that are now alike.
    """

    def mean(key: Ints) -> Floats:
        return np.asarray((np.bincount(key, rate) / np.maximum(1, np.bincount(key, rate > 0)))[key])

    sender, receiver = dense(combine(round_, src))[0], dense(combine(round_, dst))[0]
    bundle = dense(combine(combine(sender, dst), (rate > 0).astype(int)))[0]
    evened = np.where(rate > 0, np.maximum(mean(bundle), np.minimum(mean(sender), mean(receiver))), 0)
    busy = np.maximum(total(sender, None, 0)[sender], total(receiver, None, 0)[receiver])
    return evened, busy.astype(int), bundle


def _between_gpus(fabric: Fabric, launch: Launch, rate: Floats) -> bool:
    """Tell whether the flows inside nodes measured a link. Host memory and a shared GPU are none."""
    transport = capabilities(launch.transport)
    if transport.in_host_memory or launch.settings.get("share_gpu"):
        return False
    if transport.uses_nccl or launch.simulated or fabric.topology.nvlink_gbytes_per_s:
        return True
    # Another tool may have sent them through the NICs, or through memory.
    line = fabric.line_gbytes_per_s
    return 0 < OVER_LINE_RATE * float(line[np.isfinite(line)].max(initial=0)) < quantile_of(rate, 0.5)


_FILLING_PASSES = 12
LIGHT_LOAD = 0.5
"""A link that is asked for at most this share of its capacity holds no flow back."""


class Sharing:
    """Columns by use: one flow on one link. A slot is one link during one round.

    `line` is each flow's line rate, NaN where it is not held to one; then its links' speeds are not used.
    """

    def __init__(
        self, links: Links, routes: Routes, slot: Ints, rate: Floats, line: Floats, adaptive: bool
    ) -> None:
        self.flow, self.link, self.share, self.leg = flow, link, _, _ = routes
        self._rate, self._line, self._size = rate, line, len(rate)
        self.of_line: Floats = rate / line
        """By flow, the share of its line rate that it read."""
        self.slot, self.n_slots = dense(slot)
        self.trunk: Bools = link >= links.first_trunk
        own_line = line[flow]
        held = np.isfinite(own_line)
        self.capacity: Floats = links.gbytes_per_s[link]
        self.capacity[~held] = np.nan
        self.cable: Floats = np.where(self.trunk & held, links.slowest_cable[link], self.capacity)
        self.room: Floats = self.cable / (own_line * self.leg)
        """How many such flows one cable can carry at their line rate."""
        self.n_cables: Floats = links.n_cables[link]
        self._links, self._alive = links, (rate > 0)[flow]
        self.pinned_to_cables: Bools = self._alive & self.trunk & np.isfinite(self.room) & (not adaptive)
        """It crossed a trunk of known speed, on which each queue pair keeps to one cable."""
        self.shared: Bools = self._alive & (total(self.slot, self._alive, self.n_slots) > 1)[self.slot]
        self._asked = self._by_slot(np.where(self._alive & held, own_line * self.share, 0))
        self.oversubscribed: Bools = self._asked > OVER_LINE_RATE * self.capacity
        self.blind: Bools = self.shared & np.isnan(self.capacity)
        """It shares a link whose capacity is not known."""
        self.contended: Bools = self.pinned_to_cables & (self._asked > 1.001 * self.cable)
        """Its trunk's flows ask for more than one cable can carry."""

    def _by_slot(self, values: Floats | Bools) -> Floats:
        return total(self.slot, values, self.n_slots)[self.slot]

    @cached_property
    def n_sharing(self) -> Floats:
        """Return, by use, the number of flows in its slot."""
        return self._by_slot(self._alive * self.share / self.leg)

    def n_alike(self, uses: Ints) -> Floats:
        """Return `n_sharing` for some uses, with a flow between slower NICs counted as a part of one."""
        by_load = self._asked[uses] / (self._line[self.flow[uses]] * self.leg[uses])
        return np.asarray(np.fmin(self.n_sharing[uses], by_load))

    def parallel(self, uses: Ints) -> Floats:
        """Return `Links.parallel` for some uses."""
        return self._links.parallel[self.link[uses]]

    def any_use(self, uses: Bools) -> Bools:
        """Tell which flows have one of these uses."""
        found = np.zeros(self._size, bool)
        found[self.flow[uses]] = True
        return found

    @property
    def loaded(self) -> Bools:
        """Tell which flows shared a link with enough others for it to matter."""
        busy = self.contended | (self._asked > LIGHT_LOAD * self.capacity)
        return self.any_use(self.blind | self.shared & busy)

    def on_each_leg(self, queue_pairs: Ints, uses: Ints) -> Floats:
        """Return, for some uses, how many of the flow's queue pairs leave by one of its endpoint's ports."""
        return np.asarray(np.maximum(np.rint(queue_pairs[self.flow[uses]] * self.leg[uses]), 1))

    def width(self, queue_pairs: Ints) -> Floats:
        """Return, by use, how many cables of a trunk the flow could take at once."""
        width, uses = (
            np.ones(len(self.flow)),
            np.flatnonzero((queue_pairs > 1)[self.flow] & (self.n_cables > 1)),
        )
        width[uses] = np.minimum(self.n_cables[uses], self.on_each_leg(queue_pairs, uses))
        return width

    def implied_capacity(self) -> Floats:
        """Return the capacity at which a fairly shared link would hold the flow to just the rate it read."""
        implied, uses = self.share * self._rate[self.flow], np.flatnonzero(self.shared)
        ranked = Ranked(self.slot[uses], self._rate[self.flow[uses]])
        uses = uses[ranked.order]
        carried, shares = running(implied[uses]), running(self.share[uses])
        slower, as_fast = carried[:-1] - carried[ranked.start], shares[ranked.end] - shares[:-1]
        implied[uses] = slower + ranked.values * as_fast
        return implied

    def fair_share(self, queue_pairs: Ints) -> Floats:
        """Return the share of its line rate that max-min fairness leaves each flow on healthy links."""
        widest, pinned = or_else(self.capacity, np.inf), np.flatnonzero(self.pinned_to_cables)
        widest[pinned] *= self.width(queue_pairs)[pinned] / self.n_cables[pinned].clip(1)
        demand = np.fmin(self._line, lowest(self.flow, widest / self.leg, self._size))
        uses = np.flatnonzero(self._alive & (self._asked > self.capacity))
        flow, slot, share = self.flow[uses], self.slot[uses], self.share[uses]
        rate, left = demand.copy(), lowest(slot, self.capacity[uses], self.n_slots)
        for _ in range(_FILLING_PASSES):
            if not len(flow):
                break
            level = left[slot] / total(slot, share, self.n_slots)[slot]
            rate[flow] = np.minimum(demand, lowest(flow, level, self._size))[flow]
            # A flow is settled by its own demand, or by a link that is the tightest for all its flows.
            settled = rate >= demand
            settled[flow[lowest(slot, rate[flow], self.n_slots)[slot] >= level * (1 - 1e-9)]] = True
            done = settled[flow]
            left -= total(slot[done], (share * rate[flow])[done], self.n_slots)
            flow, slot, share = flow[~done], slot[~done], share[~done]
        return or_else(rate / self._line, 1)

    def tightest(self, values: Floats) -> Floats:
        """Return each flow's highest value over its uses, leaving out NaN."""
        return highest(self.flow, or_else(values, -np.inf), self._size)
