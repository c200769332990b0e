"""Retests that take a bisection from its slow pairs to the slow endpoints.

One pairing shows only pairs. Where flows collided or shared thin uplinks, one round inside the leaves shows
what each endpoint can do. Then each end that is still in doubt sends to a good partner, and receives from
one, which gives the direction. What stays slow between two cleared ends is the path.
"""

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.retests.partners import GoodPartners
from topodiag.arrays import Bools
from topodiag.schedule.diagnose import Planner
from topodiag.schedule.diagnose_matching import Pair


class Ends:
    """What a bisection's flows across the network have shown of each endpoint so far."""

    def __init__(self, diagnosis: Diagnosis, network: Bools) -> None:
        self._diagnosis, self._fabric, seen = diagnosis, diagnosis.fabric, diagnosis.seen
        size, judged = self._fabric.n_endpoints, network & np.isfinite(seen.healthy) & ~seen.dead
        at_full_rate = judged & ~seen.under & (seen.fair > tuning.NOMINAL * seen.healthy)
        self._cleared = seen.sides(at_full_rate, size)
        """By direction and endpoint."""
        # Lost transfers have retests of their own, each of which may cost a deadline.
        self._working = seen.sides(judged, size).all(axis=0) & ~seen.sides(network & seen.dead, size).any(
            axis=0
        )
        self._slow = seen.sides(judged & seen.under & ~seen.may_have_collided, size)
        self._tried_one_way = seen.sides(judged & ~seen.exchange, size)

    def screen(self) -> list[Pair]:
        """Return a pairing inside the leaves, if shared links kept some endpoints from showing their rate."""
        if not (self._working & ~self._cleared & ~self._slow).any():
            return []
        return Planner(self._fabric, np.flatnonzero(self._working).tolist(), 1).inside_leaves(0, lend=False)

    def with_good_partners(self, turn: int) -> list[Pair]:
        """Return one-way flows for each side of an endpoint that is neither cleared nor confirmed slow."""
        doubtful = self._working & ~self._cleared
        for fault in self._diagnosis.faults:
            if fault.confirmed or (fault.kind == "cluster" and not fault.cause):
                doubtful[:, fault.endpoints] &= ~self._tried_one_way[:, fault.endpoints] & bool(fault.cause)
        good = self._working & self._cleared[0] & self._cleared[1]
        partners = GoodPartners(self._fabric, good, False, turn)
        # One flow clears most ends. It takes two more to confirm the rest, if the first was not enough.
        tries = np.where(self._tried_one_way & self._slow, 2, 1)
        ways, ends = np.nonzero(doubtful)
        order = np.argsort(~self._slow[ways, ends], kind="stable")
        return [
            (partner, end) if way else (end, partner)
            for way, end in zip(ways[order].tolist(), ends[order].tolist(), strict=True)
            for partner in partners.choose(end, int(tries[way, end]))
        ]
