"""Flows between rails that no switch joins.

Many fabrics are built so, and another tool may still try such flows. They are lost through no fault of any
NIC, node or rail, so they are kept from the diagnosis.
"""

from collections.abc import Sequence

import numpy as np

from topodiag.analysis.diagnosis.flows import count_pairs
from topodiag.arrays import Bools, Ints
from topodiag.hostrange import abridge
from topodiag.journal.records import Notice, PairRound
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric

_STAY_ON_THE_RAIL = "run NCCL with NCCL_CROSS_NIC=0"


def lost_between_rails(fabric: Fabric, rounds: Sequence[PairRound]) -> tuple[Bools, Notice] | None:
    """Tell which of the rounds' rows had no way to arrive, if any, and what to say of them."""
    src, dst = (np.concatenate([getattr(round_, end) for round_ in rounds]) for end in ("src", "dst"))
    arrived = np.concatenate([round_.gbytes_per_s > 0 for round_ in rounds])
    between_nodes = fabric.node_of[src] != fabric.node_of[dst]
    across = between_nodes & (fabric.rail_of[src] != fabric.rail_of[dst])
    if not (lost := across & ~arrived).any():
        return None
    if (by_design := lost & _never_joined(fabric)[fabric.rail_of[src], fabric.rail_of[dst]]).any():
        message = "the flows between rails never arrived, which is no fault: the topology does not join them"
        return by_design, Notice("note", "unjoined rails", "", message, _STAY_ON_THE_RAIL)
    if not fabric.assumed.any() or arrived[across].any():  # described spines can be blamed
        return None
    working = np.zeros(fabric.n_endpoints, bool)
    working[src[between_nodes & arrived]] = working[dst[between_nodes & arrived]] = True
    between_healthy = lost & working[src] & working[dst]
    if count_pairs(src[between_healthy], dst[between_healthy]) < 2:
        return None
    return lost, _not_joined(fabric, np.union1d(src[between_healthy], dst[between_healthy]), int(lost.sum()))


def _never_joined(fabric: Fabric) -> Bools:
    """Tell, for each two rails, whether the topology has no path from any endpoint of one to the other."""
    islands, island = np.unique(fabric.island_of[: fabric.n_endpoints], return_inverse=True)
    on_island = np.zeros((len(fabric.topology.rails), len(islands)), bool)
    on_island[fabric.rail_of, island] = True
    return ~(on_island @ on_island.T)


def _not_joined(fabric: Fabric, endpoints: Ints, n_flows: int) -> Notice:
    rails = [fabric.topology.rails[rail] for rail in np.unique(fabric.rail_of[endpoints]).tolist()]
    return Notice(
        "fail",
        "path",
        f"{rails[0]} {rails[-1]}",
        f"The rails {abridge(rails)} are not joined: all {counted(n_flows, 'flow')} from one to another were "
        "lost, while flows along each rail arrived.",
        "If that is by design, put `fabric: {layout: rail-optimized, spines: 0}` in the topology, and "
        f"{_STAY_ON_THE_RAIL}. If not, check the routes between the rails' subnets.",
        tuple(endpoints.tolist()),
        ratio=0.0,
        confirmed=False,
    )
