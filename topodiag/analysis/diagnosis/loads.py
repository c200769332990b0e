"""What each trunk carried in each round."""

from dataclasses import dataclass

import numpy as np

from topodiag.analysis.diagnosis.observations import Observations
from topodiag.arrays import Floats, Ints, combine, dense, highest, total
from topodiag.topology.routes import Links


@dataclass(frozen=True)
class Loads:
    """A row for each trunk and round with traffic. Rates are in GB/s."""

    link: Ints
    round: Ints
    n_flows: Floats
    carried: Floats
    likely: Floats
    """What a healthy one would have carried."""
    offered: Floats
    """The share of its line rate that flows at their own line rates would have filled; NaN if unknown."""


def loads_of(seen: Observations, links: Links) -> Loads:
    """Add up the flows on each trunk."""
    uses = np.flatnonzero((seen.uses.link >= links.first_trunk) & (seen.uses.link < links.first_undescribed))
    flow, link, share = seen.uses.flow[uses], seen.uses.link[uses], seen.uses.share[uses]
    slot, size = dense(combine(seen.round[flow], link))
    link, round_ = (highest(slot, column, size).astype(int) for column in (link, seen.round[flow]))
    carried, likely, offered = (
        total(slot, share * rate[flow], size)
        for rate in (seen.rate, seen.likely, seen.line * seen.fair / seen.healthy)
    )
    return Loads(link, round_, total(slot, None, size), carried, likely, offered / links.gbytes_per_s[link])
