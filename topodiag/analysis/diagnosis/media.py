"""Which links each flow is taken to have crossed: NICs and switches, a whole node's, or those inside it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.analysis.diagnosis.samples import Samples, reverse_rows
from topodiag.analysis.diagnosis.tuning import OVER_LINE_RATE
from topodiag.arrays import Bools, Floats, Ints, combine, dense, distinct, quantile_of, row_of_highest, total
from topodiag.core.capabilities import capabilities
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import ANY_RAIL, FASTEST_NIC_GBYTES_PER_S
from topodiag.topology.routes import Routes, links_of, route

_SAME_READING = 0.97
"""Two directions of an exchange that agree this closely both show the slower one."""
_FEWEST_NODES = 3
"""It takes this many nodes for a pair of GPUs to have peers in the same two slots."""


@dataclass(frozen=True)
class Media:
    """Columns by flow."""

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
    judged: Bools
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


def sort_media(fabric: Fabric, launch: Launch, samples: Samples) -> Media:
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

    judged, peerless = ~local & ~samples.strayed, np.zeros(len(src), bool)
    if len(rows := np.flatnonzero(local)):
        slots, size = dense(combine(fabric.rail_of[src[rows]], fabric.rail_of[dst[rows]]))
        matched = distinct(slots, fabric.node_of[src[rows]], size)[slots] >= _FEWEST_NODES
        like[rows], judged[rows] = np.where(matched, slots + 1, 0), _between_gpus(fabric, launch, rate[rows])
        if transport.imported:  # only NVLink leaves a node without the network
            judged[rows] |= fabric.domain_of[src[rows]] != fabric.domain_of[dst[rows]]
        if transport.from_logs:  # their importers mark only what the log shows to be NVLink
            judged[rows] |= samples.local_profile[rows]
        line[rows] = fabric.topology.nvlink_gbytes_per_s or np.nan
        peerless[rows] = ~matched & np.isnan(line[rows])
    line[~(samples.saturating & judged & ~samples.host_memory & launch.held_to_line_rate)] = np.nan
    peers = dense(combine(like, 8 * samples.method + 4 * samples.host_memory + 2 * local + judged))[0]
    return Media(src, dst, rate, line, peers, local, by_node, judged, peerless & judged, same_as[same_as])


def routes_of(fabric: Fabric, media: Media) -> Routes:
    """Return the links of every flow that is evidence."""
    links, src, dst = links_of(fabric), media.src, media.dst
    evidence = media.judged | (media.rate == 0)
    # A transfer between ends that no cable joins says nothing of either.
    joined = (fabric.island_of[src] == fabric.island_of[dst]) | (media.rate > 0)
    network = np.flatnonzero(evidence & joined & ~media.local & ~media.by_node)
    routed = route(fabric, src[network], dst[network])
    inside = np.flatnonzero(evidence & media.local)
    nodes = np.flatnonzero(evidence & media.by_node & (media.same_as == np.arange(len(src))))
    # A transfer inside a node that is known to use no GPU link may have been lost in a NIC.
    hosts, both_ways = np.r_[nodes, inside[~media.judged[inside]]], nodes[media.two_way[nodes]]
    direct = [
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
    # Another tool does not say whether it let a domain's pairs use NVLink, but its figures do.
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
