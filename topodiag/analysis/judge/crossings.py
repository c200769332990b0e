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
        return np.concatenate([self.evidence.samples.src[self.rows], self.evidence.samples.dst[self.rows]])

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
        return np.asarray(2 * self.group + np.repeat([TX, RX], len(self.rows)))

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
        return with_both(total(self.key, values, 2 * self.tier.n_groups))

    def different(self, values: Ints, ends: Bools) -> Floats:
        """Count the different values of a column by end, among some ends."""
        size = self.tier.n_groups
        one_way = distinct(self.key[ends], values[ends], 2 * size).reshape(-1, 2)
        return np.column_stack([one_way, distinct(self.group[ends], values[ends], size)])

    def independent_draws(self, ends: Bools) -> Floats:
        """Count the flows whose luck is their own. A flow that repeats another's adds nothing."""
        return self.sums(ends * self._novelty)

    @cached_property
    def _novelty(self) -> Floats:
        """Fixed routes repeat a destination's luck, hashes a pair's, and lasting rates its reverse's too."""
        samples, rows = self.evidence.samples, self.rows
        src, dst, exchange, crowded = (
            samples.src[rows],
            samples.dst[rows],
            samples.exchange[rows],
            self.crowded[: len(rows)],
        )
        fixed = crowded & (self.evidence.fabric.topology.routing != "ecmp")
        swap = (~crowded | exchange) & (src > dst)
        luck = dense(combine(np.where(fixed | swap, dst, src), np.where(swap & ~fixed, src, dst)))[0]
        repeats = np.bincount(luck)[luck]
        # A sender meets a destination less often than the destination receives. In an exchange it is one too.
        sent = np.minimum(repeats, np.where(fixed & ~exchange & (self.tier.n_groups > 4), 2, repeats))
        return np.asarray(np.tile(np.where(exchange & fixed, 0.5, 1), 2) / np.concatenate([sent, repeats]))

    def rounds(self, ends: Bools) -> Floats:
        """Count the rounds that some ends lie in."""
        return self.different(self.evidence.samples.round[self.flow], ends)


def with_both(by_key: Floats) -> Floats:
    """Turn sums by group and direction into the three views. Further axes are kept."""
    one_way = by_key.reshape(-1, 2, *by_key.shape[1:])
    return np.concatenate([one_way, one_way.sum(axis=1, keepdims=True)], axis=1)


def elsewhere(views: Floats) -> Floats:
    """Return, for each group, the sum over the flows that do not touch it."""
    return np.asarray(np.maximum(views[:, BOTH].sum(axis=0) / 2 - views[:, BOTH], 0)[:, None])
