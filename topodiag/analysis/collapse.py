"""Find bandwidth that falls as messages grow. Where every pair's does, no pair is slower than the rest."""

from collections.abc import Sequence

import numpy as np

from topodiag.analysis.diagnosis.samples import count_pairs, off_path
from topodiag.analysis.history.wording import name_endpoints
from topodiag.arrays import Floats
from topodiag.journal.notice import Notice
from topodiag.journal.records import Launch, PairRound
from topodiag.messages import counted
from topodiag.schedule.rounds import LOCAL, SITE
from topodiag.topology.fabric import Fabric
from topodiag.units import format_size, format_speed

_COLLAPSED = 0.5
"""A flow collapsed if it kept less than this share of its peak. A change of NCCL's algorithm costs less."""
_COLLAPSED_IN_HOST_MEMORY = 0.25
"""The same for MPI and TCP, whose smaller messages gain from caches and buffers."""
_ACTION = (
    "Long bursts lose packets where flow control fails: on RoCE, check PFC and ECN on the NICs and the "
    "switches, and that the traffic class is the lossless one. On any fabric, check the IOMMU and ACS."
)


def collapse_notices(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> tuple[Notice, ...]:
    """Fail the cluster if most flows of a sweep ended far under their peak; if few did, only say so."""
    swept = [_peaks(fabric, launch, r) for r in rounds if r.curve and r.size_bytes and not r.key.attempt]
    if not swept:
        return ()
    flows = np.concatenate(swept, axis=1)
    share = _COLLAPSED_IN_HOST_MEMORY if launch.transport in ("mpi", "tcp") else _COLLAPSED
    ends, (last, _, peak, _) = flows[:2].astype(int), flows[2:]
    fell = last < share * peak
    if not fell.any():
        return ()
    typical = np.flatnonzero(fell)[np.argsort((last / peak)[fell])[fell.sum() // 2]]
    last, last_bytes, peak, peak_bytes = flows[2:, typical].tolist()
    fall = (
        f"from {format_speed(peak)} at {format_size(int(peak_bytes))} "
        f"to {format_speed(last)} at {format_size(int(last_bytes))}"
    )
    n_fell, n_pairs = count_pairs(*ends[:, fell]), count_pairs(*ends)
    members, nodes = np.unique(ends[:, fell]).tolist(), fabric.node_of[ends[:, fell]]
    in_all = [node for node in nodes[:, 0].tolist() if (nodes == node).any(axis=0).all()]
    message = f"Bandwidth collapses as messages grow, on {n_fell:,} of {counted(n_pairs, 'pair')}"
    if not fell.all() and (in_all or 2 * fell.sum() <= len(fell)):
        # These are slow beside the other pairs, which is how the diagnosis finds their part.
        message += f" among {name_endpoints(fabric.topology, members)}: {fall}."
        return (Notice("note", "collapse", "", message, _ACTION),)
    return (
        Notice(
            "fail",
            "cluster",
            fabric.topology.name,
            f"{message}: {fall}.",
            _ACTION,
            endpoints=tuple(members),
            ratio=last / peak,
            measured=last,
            expected=peak,
            candidates=tuple(fabric.topology.nodes[node].name for node in in_all),
        ),
    )


def _peaks(fabric: Fabric, launch: Launch, round_: PairRound) -> Floats:
    """Return a column for each flow over the network: its ends, last rate and size, peak rate and size."""
    src, dst, last = round_.src, round_.dst, round_.gbytes_per_s
    sizes = np.array([size for size, _ in round_.curve])
    rates = np.nan_to_num([rates for _, rates in round_.curve]) * (sizes < round_.size_bytes)[:, None]
    peak = rates.max(axis=0)
    if launch.rails_chosen and launch.held_to_line_rate:  # what read above the line rate was buffered
        peak = np.fmin(peak, np.minimum(fabric.line_gbytes_per_s[src], fabric.line_gbytes_per_s[dst]))
    together = fabric.domain_of if round_.profile == SITE else fabric.node_of
    network = (together[src] != together[dst]) & (round_.profile != LOCAL)
    columns = [src, dst, last, np.full(len(src), round_.size_bytes), peak, sizes[rates.argmax(axis=0)]]
    return np.array(columns, float)[:, network & (last > 0) & ~off_path(fabric.topology, round_)]
