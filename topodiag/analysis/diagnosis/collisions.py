"""Which flows may owe their rate to others on the same cable, and what hashing leaves them on average."""

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.hashing import Hashing, Spreading, estimate_spreading, hashes_anew
from topodiag.analysis.diagnosis.samples import Samples
from topodiag.analysis.diagnosis.sharing import Sharing
from topodiag.arrays import Bools, Floats, Ints, Ranked, quantiles, row_of_highest, running, total
from topodiag.topology.model import Routing

_FEWEST_SPREAD = 4
_UNHINDERED = 0.98
"""A flow with this share of the healthy rate lost nothing to a collision."""
_LASTING_LUCK = 0.25
"""Uneven fixed routes give one destination's flows about twice this correlation."""
_HALF_FULL, _FAR_OVER = 0.5, 1.3
"""The least and the most of a cable that flows seem to carry, where they share it unevenly."""


class Collisions:
    """The collisions that one step's routing allows."""

    def __init__(self, sharing: Sharing, routing: Routing, samples: Samples) -> None:
        self._sharing, spreading = sharing, Spreading(np.ones(len(samples), np.int64), False)
        anew = None
        if routing in ("ecmp", "unknown"):
            anew = hashes_anew(sharing, samples)
            spreading = estimate_spreading(sharing, samples, routing == "ecmp", anew)
        self.anew = bool(anew)
        """A pair is seen to take other cables when it is repeated."""
        self.queue_pairs = spreading.queue_pairs
        self.spread: Bools = sharing.pinned_to_cables & (sharing.width(self.queue_pairs) > 1)
        """By use, the flow could take several cables of the trunk at once."""
        self.random = routing == "ecmp" or bool(
            self.spread.any() or (spreading.hashed and self._luck_passes(samples.dst))
        )
        """The switches are said or seen to hash."""
        self.hashed: Bools = sharing.contended & (sharing.shared | self.spread)
        """By use, the flow could collide on one of the trunk's cables, if only with itself."""
        uses = np.flatnonzero(self.hashed | self.spread)
        self.hashing = Hashing(sharing, uses, self.queue_pairs, samples.ways)
        self.usual_limit, self.scatter = np.zeros((2, len(self.spread)))
        """By use, the limit that the trunk puts on a spread flow, as in `hashing.TrunkLimit`."""
        self.usual_limit[uses] = self.hashing.usual_limit
        self.scatter[uses] = self.hashing.scatter * self.spread[uses]

    def _luck_passes(self, dst: Ints) -> bool:
        """Tell hashing from uneven fixed routes, under which a destination has the same luck every time.

        This bounds the correlation of flows to one destination, each taken against the others on its trunk.
        """
        sharing = self._sharing
        uses = np.flatnonzero(sharing.contended & sharing.shared)
        last = row_of_highest(sharing.flow[uses], uses, len(dst))
        flow, slot = sharing.flow[uses[last[last >= 0]]], sharing.slot[uses[last[last >= 0]]]
        luck = (
            sharing.of_line[flow] - total(slot, sharing.of_line[flow], 0)[slot] / total(slot, None, 0)[slot]
        )
        count, sums, squares = (total(dst[flow], values, 0) for values in (None, luck, luck**2))
        couples = float(count @ (count - 1))
        if not couples or not squares.any():
            return False
        correlation = (sums**2 - squares).sum() / couples / np.mean(luck**2)
        return bool(correlation + tuning.SURE * np.sqrt(2 / couples) < _LASTING_LUCK)

    def explain(self, rate: Floats, healthy: Floats, routes_known: bool) -> tuple[Bools, Bools]:
        """Tell which flows' rates fit a collision: if cables are shared evenly, and if they are not."""
        uneven = self._fill_a_cable(rate, healthy, tuning.UNEVEN_SHARING, _HALF_FULL, _FAR_OVER, True)
        if routes_known:  # they do share the cable, however they divide it
            even = self._fill_a_cable(rate, healthy, tuning.UNEVEN_SHARING, tuning.FILLED, np.inf)
        else:
            even = self._fill_a_cable(
                rate, healthy, tuning.EVEN_SHARING, tuning.FILLED, tuning.OVER_LINE_RATE
            )
        if self.spread.any():  # so many queue pairs can always fill a cable, but are seldom all on it
            chance = self.hashing.chance_of(np.nan_to_num(rate / healthy, nan=1) / tuning.NOMINAL)
            even &= (chance > tuning.STRAY) | self._sharing.any_use(self._sharing.blind)
        return even, even | uneven

    def _fill_a_cable(
        self,
        rate: Floats,
        healthy: Floats,
        unevenness: float,
        least: float,
        most: float,
        held_up: bool = False,
    ) -> Bools:
        """Tell which flows could have filled a cable, with others at most `unevenness` times as fast.

        Together they carry from `least` to `most` of it. If `held_up`, a slower flow may have had as much on
        this cable, and lost it further on.
        """
        sharing, found = self._sharing, np.zeros(len(rate), bool)
        slow = (rate < tuning.NOMINAL * healthy)[sharing.flow]
        uses = np.flatnonzero(self.hashed | sharing.blind & slow)
        ranked = Ranked(sharing.slot[uses], rate[sharing.flow[uses]] * sharing.leg[uses])
        uses, own, place = uses[ranked.order], ranked.values, np.arange(len(uses))
        flow, sums, end = sharing.flow[uses], running(own), ranked.after(unevenness * own)
        slower = own * (place - ranked.start) if held_up else sums[place] - sums[ranked.start]
        full = healthy[flow] * np.nan_to_num(sharing.room[uses] * sharing.leg[uses], nan=1)
        fills = slower + sums[end] - sums[place] >= least * full
        # A flow that keeps to one cable needs company there, and both must fit on it.
        slowest_other = own[np.minimum(ranked.start + (place == ranked.start), len(own) - 1)]
        too_fast = (own + slowest_other) * sharing.n_cables[uses] > most * sharing.capacity[uses]
        fits = np.where(
            self.spread[uses], (rate < _UNHINDERED * healthy)[flow], ~too_fast & (end - ranked.start > 1)
        )
        found[flow[fills & fits]] = True
        return found

    def evened_out(self, slow: Bools) -> Bools:
        """Tell which flows shared a trunk on which nearly all were slow, and at one rate.

        Collisions of whole flows slow some and spare others. Adaptive routing slows all alike.
        """
        sharing = self._sharing
        uses = np.flatnonzero(self.hashed & (sharing.company >= _FEWEST_SPREAD))
        slot, flow = sharing.slot[uses], sharing.flow[uses]
        rate = sharing.of_line[flow]
        middle = quantiles(slot, rate, 0.5, sharing.n_slots)[slot]
        alike = slow[flow] & (np.abs(np.log(rate / middle)) < -np.log(tuning.HEALTHY_SPREAD))
        n_spared, n_alike, n_flows = (
            total(slot, rows, sharing.n_slots)[slot]
            for rows in (rate > tuning.EVEN_SHARING * middle, alike, None)
        )
        return np.bincount(flow[(n_spared == 0) & (n_alike > tuning.MOST * n_flows)], minlength=len(slow)) > 0
