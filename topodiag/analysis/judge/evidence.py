"""Flows beside what each should have given."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topodiag.analysis.judge.grouping import highest, total
from topodiag.analysis.judge.reference import HEALTHY_SPREAD, Load, Reference
from topodiag.analysis.judge.samples import Samples, reverse_rows
from topodiag.analysis.judge.sharing import Sharing
from topodiag.arrays import Bools, Floats, Ints
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric

_UNEVEN_SHARING = 6.0
"""Real transports can give one of two colliding flows this many times what the other gets."""
_EVEN_SHARING = 1.25
"""Flows that collide on a fabric that shares fairly differ by less than this factor."""


@dataclass(frozen=True)
class Evidence:
    """Flows of one medium: the network, or the links inside nodes and NVLink domains."""

    fabric: Fabric
    launch: Launch
    samples: Samples
    line: Floats
    """NaN where the flow is not held to a line rate."""
    sharing: Sharing
    load: Load
    reference: Reference
    local: bool = False
    by_node: bool = False
    """The transport chose among a node's NICs, so each node goes by its first endpoint."""

    @property
    def from_logs(self) -> bool:
        """Tell whether each round is a long run of another tool, in no known order."""
        return self.launch.transport == "nccl-tests"

    def name_of(self, endpoint: int) -> str:
        """Return the smallest part that a flow's end is known to have used."""
        where = self.fabric.topology.endpoints[endpoint]
        return where.node if self.by_node else where.label

    @cached_property
    def fair(self) -> Floats:
        """Return the rate of a healthy flow whose trunks are shared evenly."""
        return self.reference.healthy * self.load.share

    @cached_property
    def ratio(self) -> Floats:
        """Return measured over fair."""
        return self.samples.rate / self.fair

    @cached_property
    def mark(self) -> Floats:
        """Return the rate under which each flow is slow."""
        return self.reference.warn * self.fair

    @cached_property
    def dead(self) -> Bools:
        """Tell which transfers never finished."""
        return np.equal(self.samples.rate, 0)

    @cached_property
    def slow(self) -> Bools:
        """Tell which flows are under their mark, for whatever reason."""
        return (self.samples.rate < self.mark) | self.dead

    @cached_property
    def telling(self) -> Bools:
        """Tell which flows are slow in a way that no collision explains."""
        return self.slow & ~self._collided(_UNEVEN_SHARING)

    @cached_property
    def collided_evenly(self) -> Bools:
        """Tell which flows could owe their rate to a cable that was shared evenly."""
        return self._collided(_EVEN_SHARING)

    @cached_property
    def reverse(self) -> Ints:
        """Return the other row of each exchange."""
        return reverse_rows(self.samples)

    @cached_property
    def inside(self) -> Bools:
        """Tell which flows crossed no described uplink."""
        leaf = self.fabric.leaf_of
        return np.asarray((leaf[self.samples.src] == leaf[self.samples.dst]) | self.local | self.by_node)

    @cached_property
    def well_inside(self) -> Bools:
        """Tell which endpoints reached their mark in a flow inside their leaf."""
        ends = self.sides[np.tile(self.inside & ~self.slow, 2)] // 2
        return np.bincount(ends, minlength=self.fabric.n_endpoints) > 0

    @cached_property
    def best(self) -> Floats:
        """Return the highest rate of each side: endpoint e sends as 2e and receives as 2e + 1."""
        size, rate = 2 * self.fabric.n_endpoints, np.tile(self.samples.rate, 2)
        best = highest(self.sides, rate, size)
        # Healthy pairs differ, so a slightly slow side can just pass its mark with one lucky partner.
        slow = np.tile(self.telling & self.load.alone, 2)
        count = total(self.sides[slow], None, size)
        if count.max() < 3:
            return best
        alone = np.tile(self.load.alone, 2)
        usual = highest(self.sides[slow], rate[slow], size)
        lucky = (
            (count >= 3)
            & (count >= 0.7 * total(self.sides[alone], None, size))
            & (usual > HEALTHY_SPREAD * best)
        )
        lucky &= best < 0.97 * highest(self.sides, np.tile(self.reference.healthy, 2), size)
        return np.where(lucky, usual, best)

    @cached_property
    def sides(self) -> Ints:
        """Return every flow's sending side, and then every flow's receiving side."""
        return np.concatenate([2 * self.samples.src, 2 * self.samples.dst + 1])

    @cached_property
    def cleared(self) -> Bools:
        """Tell which flows have two ends that each reached its mark in some flow."""
        rows = len(self.samples)
        reached = np.minimum(self.best[self.sides[:rows]], self.best[self.sides[rows:]])
        return np.asarray((reached >= self.mark) & (reached > 0))

    @cached_property
    def likely(self) -> Floats:
        """Return the mean rate of a healthy flow, with the collisions that its routing brings."""
        crowded = self.load.crowded
        if self.fabric.topology.routing != "ecmp" and 2 * (self.slow & crowded).sum() <= crowded.sum():
            return self.fair
        # Between two leaves, flows that collide on the way up often meet again on the way down.
        return self._hashed(0.5)

    @cached_property
    def unluckiest(self) -> Floats:
        """Return the mean rate of a healthy flow that is hashed anew on every trunk."""
        return self._hashed(1)

    def _hashed(self, independent: float) -> Floats:
        """Return the mean rate under random hashing, if this share of a flow's trunks collide apart."""
        fabric = self.fabric
        cables = np.bincount(np.r_[fabric.cable_a, fabric.cable_b], minlength=fabric.n_endpoints)
        # A transfer waits for its slowest part: either direction, and each cable that it is spread over.
        parts = np.where(self.samples.exchange, 2, 1) * cables[self.samples.src]
        points = self.sharing.crowded(len(self.samples)) * parts
        rate = self.sharing.hashed_rates(self.line, np.maximum(1, independent * points))
        return np.fmin(self.fair, rate / self.line * self.reference.healthy)

    def _collided(self, unevenness: float) -> Bools:
        """Tell which flows could owe their rate to a collision, in either direction of an exchange."""
        if not (self.slow & self.load.crowded).any():
            return np.zeros(len(self.samples), bool)
        found = self.sharing.collided(self.samples.rate, self.reference.healthy, self.line, unevenness)
        return (found | found[self.reverse]) & self.load.crowded & ~self.dead
