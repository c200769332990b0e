"""The flows that crossed one tier's uplinks, as each leaf or pod saw them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.grouping import combine, dense, distinct, highest, total
from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.tiers import Tier

TX, RX, BOTH = range(3)


@dataclass(frozen=True)
class Crossings:
    """Columns by end: every flow where it leaves its group, then where it enters the other.

    Results come in a row for each group and a column for each view: TX, RX and BOTH.
    """

    evidence: Evidence
    tier: Tier
    rows: Ints
    fair: Floats
    """By row of the evidence, once the flows that a known fault holds back have given up their share."""

    @cached_property
    def flow(self) -> Ints:
        """Return each end's row in the evidence."""
        return np.tile(self.rows, 2)

    @cached_property
    def endpoint(self) -> Ints:
        """Return the endpoint at each end."""
        return np.r_[self.evidence.samples.src[self.rows], self.evidence.samples.dst[self.rows]]

    @cached_property
    def group(self) -> Ints:
        """Return the leaf or pod at each end."""
        return self.tier.group_of[self.endpoint].astype(np.int64)

    @cached_property
    def partner(self) -> Ints:
        """Return the leaf or pod at each end's other end."""
        return np.roll(self.group, len(self.rows))

    @cached_property
    def key(self) -> Ints:
        """Return each end's group and direction as one number."""
        return 2 * self.group + np.repeat([TX, RX], len(self.rows))

    @cached_property
    def trunk(self) -> Ints:
        """Return a number for each end's round, group and direction."""
        return dense(combine(self.evidence.samples.round[self.flow], self.key))[0]

    @cached_property
    def ratio(self) -> Floats:
        """Return each end's measured over fair."""
        return (self.evidence.samples.rate / self.fair)[self.flow]

    @cached_property
    def crowded(self) -> Bools:
        """Tell which ends' flows could have collided."""
        return self.evidence.load.crowded[self.flow]

    @cached_property
    def loaded(self) -> Bools:
        """Tell which ends belong to the rounds that asked most of their uplinks."""
        demand = total(self.trunk, self.fair[self.flow], len(self.flow))[self.trunk]
        return np.asarray(demand >= 0.75 * highest(self.key, demand, 2 * self.tier.n_groups)[self.key])

    def sums(self, values: Floats | Ints | Bools) -> Floats:
        """Add up a column by end."""
        return with_both(total(self.key, values.astype(float), 2 * self.tier.n_groups))

    def different(self, values: Ints, ends: Bools) -> Floats:
        """Count the different values of a column by end, among some ends."""
        size = self.tier.n_groups
        one_way = distinct(self.key[ends], values[ends], 2 * size).reshape(-1, 2)
        return np.column_stack([one_way, distinct(self.group[ends], values[ends], size)])

    def independent_draws(self, ends: Bools) -> Floats:
        """Count the flows whose luck is their own: fixed routes repeat a destination's, and hashes a pair's."""
        samples, fabric = self.evidence.samples, self.evidence.fabric
        src, dst, exchange = samples.src[self.flow], samples.dst[self.flow], samples.exchange[self.flow]
        fixed = self.crowded & (fabric.topology.routing != "ecmp")
        swap = (~self.crowded | exchange) & (src > dst)
        first, second = np.where(fixed | swap, dst, src), np.where(swap & ~fixed, src, dst)
        draws = self.different(dense(combine(first, second))[0], ends)
        return draws / 2 if exchange[ends & fixed].any() else draws

    def rounds(self, ends: Bools) -> Floats:
        """Count the rounds that some ends lie in."""
        return self.different(self.evidence.samples.round[self.flow], ends)


def with_both(by_key: Floats) -> Floats:
    """Turn sums by group and direction into the three views. Further axes are kept."""
    one_way = by_key.reshape(-1, 2, *by_key.shape[1:])
    return np.concatenate([one_way, one_way.sum(axis=1, keepdims=True)], axis=1)


def elsewhere(views: Floats) -> Floats:
    """Return, for each group, the sum over the flows that do not touch it."""
    return np.maximum(views[:, BOTH].sum(axis=0) / 2 - views[:, BOTH], 0)[:, None]
