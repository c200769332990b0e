"""What the flows of a round share, and what that leaves each of them."""

from functools import cached_property

import numpy as np

from topodiag.analysis.diagnosis.tuning import OVER_LINE_RATE
from topodiag.arrays import Bools, Floats, Ints, Ranked, dense, highest, lowest, running, total
from topodiag.topology.routes import Links, Routes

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
        held = np.isfinite(line[flow])
        self.capacity: Floats = np.where(held, links.gbytes_per_s[link], np.nan)
        self.cable: Floats = np.where(self.trunk & held, links.slowest_cable[link], self.capacity)
        self.room: Floats = self.cable / (line[flow] * self.leg)
        """How many such flows one cable can carry at their line rate."""
        self.n_cables: Floats = links.n_cables[link]
        self.parallel: Floats = links.parallel[link]
        self._adaptive, self._alive = adaptive, rate[flow] > 0
        self.pinned_to_cables: Bools = self._alive & self.trunk & np.isfinite(self.room) & (not adaptive)
        """It crossed a trunk of known speed, on which each queue pair keeps to one cable."""
        self.company: Floats = self._by_slot(self._alive * self.share / self.leg)
        """The number of flows in its slot."""
        self.shared: Bools = self._alive & (self._by_slot(self._alive) > 1)
        self._asked = self._by_slot(np.where(self._alive, np.nan_to_num(line[flow]) * self.share, 0))
        self.oversubscribed: Bools = self._asked > OVER_LINE_RATE * self.capacity
        self.blind: Bools = self.shared & np.isnan(self.capacity)
        """It shares a link whose capacity is not known."""
        self.contended: Bools = self.pinned_to_cables & (self._asked > 1.001 * self.cable)
        """Its trunk's flows ask for more than one cable can carry."""

    def _by_slot(self, values: Floats | Bools) -> Floats:
        return total(self.slot, values, self.n_slots)[self.slot]

    def any_use(self, uses: Bools) -> Bools:
        """Tell which flows have one of these uses."""
        return np.bincount(self.flow[uses], minlength=self._size) > 0

    @property
    def loaded(self) -> Bools:
        """Tell which flows had enough company for it to matter."""
        busy = self.contended | (self._asked > LIGHT_LOAD * self.capacity)
        return self.any_use(self.blind | self.shared & busy)

    def on_each_leg(self, queue_pairs: Ints) -> Floats:
        """Return, by use, how many of the flow's queue pairs leave by one of its endpoint's ports."""
        return np.asarray(np.maximum(np.rint(queue_pairs[self.flow] * self.leg), 1))

    def width(self, queue_pairs: Ints) -> Floats:
        """Return, by use, how many cables of a trunk the flow could take at once."""
        return np.asarray(np.clip(self.n_cables, 1, self.on_each_leg(queue_pairs)))

    @cached_property
    def implied_capacity(self) -> Floats:
        """Return the capacity at which a fairly shared link would hold the flow to just the rate it read."""
        implied, uses = self.share * self._rate[self.flow], np.flatnonzero(self.shared)
        ranked = Ranked(self.slot[uses], self._rate[self.flow[uses]])
        uses, place = uses[ranked.order], np.arange(len(uses))
        carried, shares = running(implied[uses]), running(self.share[uses])
        slower, as_fast = carried[place] - carried[ranked.start], shares[ranked.end] - shares[place]
        implied[uses] = slower + ranked.values * as_fast
        return implied

    def fair_share(self, queue_pairs: Ints) -> Floats:
        """Return the share of its line rate that max-min fairness leaves each flow on healthy links."""
        known = np.isfinite(self.capacity)
        widest = self.capacity * np.where(
            self.pinned_to_cables, self.width(queue_pairs) / self.n_cables.clip(1), 1
        )
        demand = np.fmin(self._line, lowest(self.flow[known], (widest / self.leg)[known], self._size))
        uses = np.flatnonzero(known & self._alive & (self._asked > self.capacity))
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
        return np.nan_to_num(rate / self._line, nan=1)

    def tightest(self, values: Floats) -> Floats:
        """Return each flow's highest value over its uses, leaving out NaN."""
        known = ~np.isnan(values)
        return highest(self.flow[known], values[known], self._size)
