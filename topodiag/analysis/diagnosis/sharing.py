"""What the flows of a round share, and what that leaves each of them."""

from functools import cached_property, lru_cache

import numpy as np
from scipy.special import bdtr

from topodiag.analysis.diagnosis.tuning import (
    EVEN_SHARING,
    FILLED,
    HEALTHY_SPREAD,
    MOST,
    NOMINAL,
    OVER_LINE_RATE,
    UNEVEN_SHARING,
)
from topodiag.arrays import (
    Bools,
    Floats,
    Ints,
    Ranked,
    combine,
    dense,
    highest,
    lowest,
    quantiles,
    row_of_highest,
    running,
    split,
    total,
)
from topodiag.topology.routes.links import Links
from topodiag.topology.routes.shortest import Routes

_TIDY, _UNTIDY = (EVEN_SHARING, FILLED, OVER_LINE_RATE), (UNEVEN_SHARING, 0.5, 1.3)
"""For flows that collide: how far they may differ, and the least and the most of a cable that they carry."""
_KNOWN = (UNEVEN_SHARING, FILLED, np.inf)
"""The same where forwarding tables say that they share a cable, however they divide it."""
_FILLING_PASSES = 12
_FEWEST_SPREAD = 4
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
        self.slot, self.n_slots = dense(slot)
        self.trunk: Bools = link >= links.first_trunk
        held = np.isfinite(line[flow])
        self.capacity: Floats = np.where(held, links.gbytes_per_s[link], np.nan)
        self.cable: Floats = np.where(self.trunk & held, links.slowest_cable[link], self.capacity)
        self._cables, self._adaptive = links.n_cables[link], adaptive
        self._parallel, self._exact = links.parallel[link], links.exact
        self._alive = rate[flow] > 0
        self.company: Floats = self._by_slot(self._alive * self.share / self.leg)
        """The number of flows in its slot."""
        self._shared: Bools = self._alive & (self._by_slot(self._alive) > 1)
        self._asked = self._by_slot(np.where(self._alive, np.nan_to_num(line[flow]) * self.share, 0))
        self.oversubscribed: Bools = self._asked > OVER_LINE_RATE * self.capacity
        self.blind: Bools = self._shared & np.isnan(self.capacity)
        """It shares a link whose capacity is not known."""
        self.hashed: Bools = self._shared & self.trunk & (self._asked > 1.001 * self.cable) & (not adaptive)
        """It could collide with others on one of a trunk's cables."""

    def _by_slot(self, values: Floats | Bools) -> Floats:
        return total(self.slot, values, self.n_slots)[self.slot]

    def any_use(self, uses: Bools) -> Bools:
        """Tell which flows have one of these uses."""
        return np.bincount(self.flow[uses], minlength=self._size) > 0

    @property
    def loaded(self) -> Bools:
        """Tell which flows had enough company for it to matter."""
        return self.any_use(
            self.blind | self.hashed | self._shared & (self._asked > LIGHT_LOAD * self.capacity)
        )

    @cached_property
    def implied_capacity(self) -> Floats:
        """Return the capacity at which a fairly shared link would hold the flow to just the rate it read."""
        implied, uses = self.share * self._rate[self.flow], np.flatnonzero(self._shared)
        ranked = Ranked(self.slot[uses], self._rate[self.flow[uses]])
        uses, place = uses[ranked.order], np.arange(len(uses))
        carried, shares = running(implied[uses]), running(self.share[uses])
        slower, as_fast = carried[place] - carried[ranked.start], shares[ranked.end] - shares[place]
        implied[uses] = slower + ranked.values * as_fast
        return implied

    @cached_property
    def fair_share(self) -> Floats:
        """Return the share of its line rate that max-min fairness leaves each flow on sound links."""
        known = np.isfinite(self.capacity)
        widest = (
            self.capacity
            if self._adaptive
            else np.where(self.trunk, self.capacity / self._cables, self.capacity)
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

    def hashed_share(self, ways: Ints) -> Floats:
        """Return the mean share of its line rate that random hashing leaves each flow.

        A transfer waits for its slowest leg, in each of its `ways`, and each trunk hashes it anew.
        """
        uses, shares = np.flatnonzero(self.hashed), self.fair_share.copy()
        worst = row_of_highest(self.flow[uses], (self._asked / self.capacity)[uses], self._size)
        flows = np.flatnonzero(worst >= 0)
        hashings = total(self.flow[uses], (self.share / self.leg)[uses], self._size)
        # Between just two leaves, flows that collide on the way up to a spine have its one cable down too.
        way = dense(
            combine(
                *(
                    ends(self.flow[uses], self.slot[uses], self._size)[flows].astype(int)
                    for ends in (lowest, highest)
                )
            )
        )[0]
        uses = uses[worst[flows]]
        together = (np.bincount(way)[way] >= self.company[uses]) & ~self.any_use(self._parallel)[flows]
        hashings[flows] = np.where(together & (hashings[flows] == 2), 1, hashings[flows]) * ways[flows]
        room = self.capacity[uses] / self._cables[uses] / (self._line[flows] * self.leg[uses])
        cases = np.array([self.company[uses], self._cables[uses], room, np.maximum(hashings[flows], 1)])
        keys: Ints = np.zeros(len(flows), np.int64)
        for column in cases:
            keys = dense(combine(keys, np.rint(column * 16).astype(np.int64)))[0]
        for _, same in split(keys):
            shares[flows[same]] = np.minimum(shares[flows[same]], mean_share(*cases[:, same[0]].tolist()))
        return shares

    def collided(self, healthy: Floats) -> tuple[Bools, Bools]:
        """Tell which flows could owe their rate to a collision: if cables are shared evenly, and if not.

        Flows that collide fill a cable between them, and none of them is much faster than another.
        """
        rate = self._rate[self.flow]
        uses = np.flatnonzero(self.hashed | self.blind & (rate < NOMINAL * healthy[self.flow]))
        ranked = Ranked(self.slot[uses], (rate * self.leg)[uses])
        uses, own, place = uses[ranked.order], ranked.values, np.arange(len(uses))
        flow, cable, sums = self.flow[uses], self.cable[uses], running(ranked.values)
        full = healthy[flow] * np.nan_to_num(cable / self._line[flow], nan=1)
        slowest_other = own[np.minimum(ranked.start + (place == ranked.start), len(own) - 1)]
        least = (own + slowest_other) * self._cables[uses] / self.capacity[uses]
        found = np.zeros((2, self._size), bool)
        for row, (unevenness, filled, room) in enumerate([_KNOWN if self._exact else _TIDY, _UNTIDY]):
            fits = ~(least > room)
            end = ranked.after(unevenness * own)
            # A slower one may have had as much here, and lost it further on.
            most = sums[end] - (sums[place] - own * (place - ranked.start) if row else sums[ranked.start])
            found[row, flow[fits & (end - ranked.start > 1) & (most >= filled * full)]] = True
        return found[0], found[0] | found[1]

    def spread_evenly(self, slow: Bools) -> Bools:
        """Tell which flows shared a trunk on which nearly all were slow, and at one rate.

        Collisions slow some flows and spare others. A switch that spreads its traffic slows all alike.
        """
        uses = np.flatnonzero(self.hashed & (self.company >= _FEWEST_SPREAD))
        slot, rate = self.slot[uses], (self._rate / self._line)[self.flow[uses]]
        middle = quantiles(slot, rate, 0.5, self.n_slots)[slot]
        alike = slow[self.flow[uses]] & (np.abs(np.log(rate / middle)) < -np.log(HEALTHY_SPREAD))
        spared = total(slot, rate > EVEN_SHARING * middle, self.n_slots)[slot]
        even = (spared == 0) & (total(slot, alike, self.n_slots) > MOST * total(slot, None, self.n_slots))[
            slot
        ]
        return np.bincount(self.flow[uses[even]], minlength=self._size) > 0

    def tightest(self, values: Floats) -> Floats:
        """Return each flow's highest value over its uses, leaving out NaN."""
        known = ~np.isnan(values)
        return highest(self.flow[known], values[known], self._size)


@lru_cache(maxsize=4096)
def mean_share(n_flows: float, cables: float, room: float, hashings: float) -> float:
    """Return a flow's mean share of its line rate, where each cable has `room` for that many flows.

    At each of its `hashings`, the other flows on its cable are binomial; the fullest cable sets its rate.
    """
    others = np.arange(max(1, round(n_flows)))
    at_most = bdtr(others, len(others) - 1, min(1.0, 1 / cables)) ** hashings
    return float(np.diff(at_most, prepend=0) @ np.minimum(1, room / (others + 1)))
