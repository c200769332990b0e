"""What hypotheses are scored against: the observations, the noise, and the causes accepted so far."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topodiag.analysis.diagnosis.hypothesis import BOTH_WAYS, Hypothesis
from topodiag.analysis.diagnosis.noise import Noise
from topodiag.analysis.diagnosis.observations import Observations
from topodiag.analysis.diagnosis.parts import Parts
from topodiag.arrays import Bools, Floats, Ints, combine, highest, in_order
from topodiag.topology.routes import spread


@dataclass(frozen=True)
class Rules:
    """What the run and its routing allow a hypothesis to claim."""

    pooled: bool
    """Trunks may share their capacity among all their flows, as under adaptive routing."""
    single_paths: bool
    """A flow may keep to one cable of a trunk."""
    fixed_routes: bool
    """A destination may be reached over the same cables every time."""
    timed: bool
    """The rounds ran in the order given."""


class Scorer:
    """The observations by link and by flow, with the hazard that accepted causes add to each flow."""

    def __init__(self, seen: Observations, parts: Parts, noise: Noise, rules: Rules) -> None:
        self.seen, self.parts, self.noise, self.rules = seen, parts, noise, rules
        self.accepted = np.zeros(len(seen))
        """The hazard of the accepted causes, by flow."""
        self.settled = np.zeros(len(seen), np.int16)
        """How many of them leave no doubt about it."""
        self.faulty = np.zeros(len(seen), np.int16)
        """How many of their parts it crossed."""
        self._by_link = np.argsort(seen.uses.link, kind="stable")
        self._count = np.bincount(seen.uses.link, minlength=parts.ways[0].shape[1])
        self._start = np.cumsum(self._count) - self._count

    @property
    def open(self) -> Bools:
        """Tell which slow flows could still be evidence of a fault."""
        return np.asarray(self.noise.slow & (self.settled == 0) & np.isfinite(self.noise.steady))

    def uses(self, links: Ints) -> Ints:
        """Return the uses of some links."""
        return self._by_link[spread(self._start[links], self._count[links])[1]]

    @cached_property
    def _by_flow(self) -> tuple[Ints, Ints, Ints]:
        count = np.bincount(self.seen.uses.flow, minlength=len(self.seen))
        return np.argsort(self.seen.uses.flow, kind="stable"), np.cumsum(count) - count, count

    def uses_of(self, flows: Ints) -> Ints:
        """Return the uses of some flows."""
        order, start, count = self._by_flow
        return order[spread(start[flows], count[flows])[1]]

    @cached_property
    def best_levels(self) -> Floats:
        """Return the highest level that each link showed: one cable of it, and all pooled."""
        uses = self.seen.uses
        return np.array(
            [highest(uses.link, levels, len(self._count)) for levels in (uses.single, uses.pooled)]
        )

    def flows(self, part: int, ways: tuple[int, ...] = BOTH_WAYS) -> Ints:
        """Return the flows that crossed a part."""
        return in_order(self.seen.uses.flow[self.uses(self.parts.links(part, ways))])

    def held_back_by(self, hypothesis: Hypothesis) -> Ints:
        """Return the flows that a fault may slow.

        Hashed flows crowd onto the spines that a trunk has left, and so slow their company on other trunks.
        """
        seen, flows = self.seen, self.flows(hypothesis.part, hypothesis.ways)
        if not (hypothesis.lasting and self.parts.kind(hypothesis.part).trunks and seen.at_random.any()):
            return flows
        own = self.uses_of(flows)
        own = own[seen.uses.hashed[own]]
        uses = np.r_[own, self.uses(in_order(seen.uses.link[own]))]
        slots = combine(seen.round[seen.uses.flow[uses]], seen.uses.link[uses])
        return in_order(np.r_[flows, seen.uses.flow[uses[np.isin(slots, slots[: len(own)])]]])
