"""What fixed routes lose by loading parallel cables unevenly.

Every endpoint is taken to send at its line rate, spread over all those under other leaves. A route then gets
the share that its fullest cable allows. That is held against the same traffic spread evenly over each trunk.
"""

from dataclasses import dataclass

import numpy as np

from topodiag.arrays import Floats, Ints, total
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.links import links_of
from topodiag.topology.routes.survey import survey_of

_SAMPLE = 2**19


@dataclass(frozen=True)
class Balance:
    """Shares are of what even routes would give."""

    unused: Ints
    """The cables between switches that no route between endpoints crosses, in either direction."""
    share: float = 1.0
    worst_share: float = 1.0
    worst_leaf: str = ""
    """The leaf that loses most, as sender or as receiver."""


def balance_of(fabric: Fabric) -> Balance:
    """Return how evenly the tables use the cables."""
    assert fabric.forwarding
    forwarding, survey = fabric.forwarding, survey_of(fabric)
    unused = np.flatnonzero(fabric.between_switches & ~survey.routed.reshape(2, -1).any(axis=0))
    if not survey.routed.any():
        return Balance(unused)
    speed, line = forwarding.speed, forwarding.line
    trunk = links_of(fabric.without_tables).trunk_of_hop + 1
    uneven, even = survey.load / speed, total(trunk, survey.load, 0)[trunk] / total(trunk, speed, 0)[trunk]

    members, size = survey.members, len(fabric.topology.switches)
    src, dst = np.random.default_rng(0).choice(members, (2, min(_SAMPLE, 16 * len(members) ** 2)))
    hops = forwarding.between(src, dst).hops
    across = (hops >= 0).any(axis=1)
    src, dst, hops, leaf = src[across], dst[across], hops[across], forwarding.leaf_of
    under = total(leaf[members], line[members], size)
    elsewhere = total(fabric.island_of[members], line[members], 0)[fabric.island_of[src]] - under[leaf[src]]

    def rates(load: Floats) -> Floats:
        return np.asarray(np.minimum(1, elsewhere / np.append(load, 0)[hops].max(axis=1)))

    got, could = rates(uneven), rates(even)
    # A switch with a stray host or two has too few routes to be even.
    leaves = np.flatnonzero(2 * under >= np.median(under[leaf[members]]))
    sides = [[total(leaf[end], rate, size)[leaves] + 1e-9 for rate in (got, could)] for end in (src, dst)]
    by_leaf = np.min([own / fair for own, fair in sides], axis=0)
    share, worst = min(1.0, float(got.sum() / could.sum())), int(np.argmin(by_leaf))
    return Balance(unused, share, min(share, by_leaf[worst]), fabric.topology.switches[leaves[worst]].name)
