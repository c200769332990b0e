"""Flows between rails that no switch joins. Many fabrics are built so, and another tool may try them."""

from collections.abc import Iterator

import numpy as np

from topodiag.analysis.result import Flows
from topodiag.arrays import Bools, Ints
from topodiag.core.causes import Clue
from topodiag.hostrange import abridge
from topodiag.journal.records import Notice
from topodiag.messages import counted
from topodiag.topology.fabric import Crosses, Fabric

_FEWEST_LOST = 3
_STAY_ON_THE_RAIL = "run NCCL with NCCL_CROSS_NIC=0"


def between_unjoined_rails(fabric: Fabric, src: Ints, dst: Ints) -> Bools:
    """Tell which flows run between nodes, on two rails that the topology joins nowhere."""
    rail, island = fabric.rail_of, fabric.island_of[: fabric.n_endpoints]
    apart = (island[src] != island[dst]) & (fabric.node_of[src] != fabric.node_of[dst])
    if not apart.any():
        return np.asarray(apart)
    on_island = np.zeros((rail.max() + 1, len(np.unique(island))), bool)
    on_island[rail, np.unique(island, return_inverse=True)[1]] = True
    return np.asarray(apart & ~(on_island @ on_island.T)[rail[src], rail[dst]])


def set_aside_notice() -> Notice:
    """Return the note that such flows were left out of the analysis."""
    message = "the flows between rails never arrived, which is no fault: the topology does not join the rails"
    return Notice("note", "unjoined rails", "", message, _STAY_ON_THE_RAIL)


def unjoined_rails_clues(fabric: Fabric, flows: Flows) -> Iterator[Clue]:
    """Yield a clue if nothing passes between any two rails, on a fabric that nobody has described."""
    network, arrived = flows.crosses != Crosses.NODE, flows.gbytes_per_s > 0
    across = network & (fabric.rail_of[flows.src] != fabric.rail_of[flows.dst])
    if not fabric.assumed.any() or across.sum() < _FEWEST_LOST or arrived[across].any():
        return
    ends = np.unique(np.r_[flows.src[across], flows.dst[across]])
    working = np.isin(ends, np.r_[flows.src[network & arrived], flows.dst[network & arrived]])
    if 2 * working.sum() > len(ends):
        rails = abridge(fabric.topology.rails[rail] for rail in np.unique(fabric.rail_of[ends]).tolist())
        yield Clue(
            None,
            f"The rails {rails} are not joined: all {counted(int(across.sum()), 'flow')} from one to another "
            "were lost, while flows along a rail arrived.",
            "If that is by design, put `fabric: {layout: rail-optimized, spines: 0}` in the topology, and "
            f"{_STAY_ON_THE_RAIL}. If not, check the routes between the rails' subnets.",
            tuple(ends[working].tolist()),
            proven=True,
            of_lost_transfers=True,
        )
