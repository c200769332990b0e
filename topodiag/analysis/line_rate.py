"""What the line rate allows each flow, and the share of it that a flow or a bisection reached.

A flow is allowed the line rate of its slower end, or its fair share of uplinks that its round oversubscribes.
Nothing is allowed for collisions: they are a loss, though no fault. Every transport is given a share, whether
or not the diagnosis holds it to the line rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.diagnosis.flows import (
    Samples,
    Sharing,
    classify_flows,
    gather,
    line_rates,
    reverse_rows,
)
from topodiag.analysis.diagnosis.tuning import OVER_LINE_RATE
from topodiag.analysis.result import Bisection
from topodiag.arrays import Bools, Floats, Ints, combine
from topodiag.journal.records import Launch, PairRound
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import ANY_RAIL
from topodiag.topology.routes import links_of, route


@dataclass(frozen=True)
class LineRates:
    """Columns by flow, for the rounds of one turn of a step. Rates are in GB/s, and NaN is unknown."""

    samples: Samples
    at_ends: Floats
    """The line rate of its slower end: of a NIC, or of NVLink."""
    allowed: Floats
    """The same, or less where the flows of its round ask more of some uplinks than they have."""
    local: Bools
    """It stayed inside a node or an NVLink domain."""
    by_node: Bools
    """The transport chose among its nodes' NICs."""
    may_collide: Bools

    @property
    def shares(self) -> Floats:
        """Return measured over allowed. A flow that gets more than its fair share has all of it."""
        return np.minimum(self.samples.rate / self.allowed, 1)

    def with_shares(self, bisection: Bisection) -> Bisection:
        """Return the bisection with its shares: of the pairs that crossed the network, if any did."""
        rows = self.samples.round == bisection.round
        if (rows & ~self.local).any():
            rows &= ~self.local
        rows &= np.isfinite(self.allowed)
        if not rows.any():
            return bisection
        reverse = reverse_rows(self.samples)
        measured, allowed, at_ends = (
            float(np.fmin(column, column[reverse])[rows].sum())
            for column in (self.samples.rate, self.allowed, self.at_ends)
        )
        return replace(bisection, line_share=min(measured / allowed, 1), oversubscription=at_ends / allowed)


def line_rates_of(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> LineRates:
    """Work out what the line rate allows the flows of one turn of a step.

    Where the transport chooses its NICs, each rank is still allowed its own endpoint's: a node's flows
    together are then allowed as many NICs as they could have used.
    """
    samples = gather(fabric.topology, rounds)
    media, at_ends = classify_flows(fabric, launch, samples), line_rates(fabric, samples)
    at_ends[samples.strayed] = np.nan
    # A figure that names only hosts is held to one NIC. If one is above that, any may be of several.
    if fabric.topology.rails == (ANY_RAIL,) and (samples.rate > OVER_LINE_RATE * at_ends).any():
        at_ends[:] = np.nan
    # Between the GPUs of a node the link is NVLink. A copy in host memory crosses none.
    nvlink = fabric.topology.nvlink_gbytes_per_s or np.nan
    at_ends[media.local] = np.where(media.on_a_link[media.local], nvlink, np.nan)

    allowed, may_collide = at_ends.copy(), np.zeros(len(samples), bool)
    if len(rows := np.flatnonzero(~media.local & np.isfinite(at_ends))):
        sharing = _on_all_paths(fabric.without_tables, samples, rows, at_ends[rows])
        allowed[rows] *= sharing.fair_share(samples.queue_pairs[rows])
        may_collide[rows] = sharing.any_use(sharing.blind)
        if fabric.topology.routing != "adaptive":
            may_collide[rows] |= sharing.any_use(sharing.trunk & (sharing.n_sharing > 1))
    return LineRates(samples, at_ends, allowed, media.local, media.by_node, may_collide)


def _on_all_paths(fabric: Fabric, samples: Samples, rows: Ints, line: Floats) -> Sharing:
    """Spread some flows evenly over their shortest paths, as if none had failed."""
    routes = route(fabric, samples.src[rows], samples.dst[rows])
    slot = combine(samples.round[rows][routes.flow], routes.link)
    return Sharing(links_of(fabric), routes, slot, line, line, adaptive=True)
