"""What healthy links deliver, and how measurements scatter."""

from dataclasses import dataclass, replace

import numpy as np

from topodiag.arrays import Floats, Ints, mix


@dataclass(frozen=True)
class World:
    """Everything that moves a figure although nothing is broken."""

    quantiles: tuple[tuple[float, float], ...]
    """Points of the distribution of a pair's lasting share of line rate, as (quantile, share)."""
    noise: float = 0.01
    """The standard deviation of one measurement, as a share of it."""
    dip_chance: float = 0.002
    """How often a measurement falls to between 40% and 90%, for that round alone."""

    tail: float = 0
    """The scale of a further loss with heavy tails: Student's t with three degrees of freedom, folded."""
    leaf_spread: float = 0
    """How far the flows of the slowest leaves run under those of the fastest, for good."""
    tier_loss: float = 0
    """How far flows between leaves run under those inside one, for good."""
    other_traffic: float = 0
    """The most that other jobs take of a link between switches; it changes with each round."""

    def of_leaves(self, first: Ints, last: Ints, seed: int) -> Floats:
        """Return the lasting share that flows between these leaves show."""
        slowness = (mix(first, seed) / 2**62 + mix(last, seed) / 2**62) / 2
        return np.asarray((1 - self.leaf_spread * slowness) * (1 - self.tier_loss * (first != last)))

    def shares(self, src: Ints, dst: Ints, seed: int, rng: np.random.Generator) -> Floats:
        """Return the share of its fair rate that each flow shows this time."""
        pair = mix(mix(np.minimum(src, dst), seed), np.maximum(src, dst))
        points = np.array(self.quantiles)
        lasting = np.interp(pair / 2**62, points[:, 0], points[:, 1])
        dips = np.where(rng.random(len(src)) < self.dip_chance, rng.uniform(0.4, 0.9, len(src)), 1)
        if self.tail:
            dips = dips * np.exp(-self.tail * np.abs(rng.standard_t(3, len(src))))
        return np.asarray(np.clip(lasting * rng.normal(1, self.noise, len(src)), 0, 1) * dips)


TIGHT = World(((0, 0.97), (1, 0.97)))
# The spread of 45 healthy pairs of H100 nodes on 50 GB/s links, from the pairwise sendrecv_perf logs
# published in github.com/xxrjun/nccl-tests-cluster: most read 39-41 GB/s, and one in six about 44.
ROUGH = World(
    ((0, 0.781), (0.25, 0.788), (0.5, 0.794), (0.75, 0.807), (0.84, 0.817), (0.85, 0.871), (1, 0.884))
)
EXACT = World(((0, 1), (1, 1)), noise=0, dip_chance=0)
WORLDS = {
    "tight": TIGHT,
    "rough": ROUGH,
    "exact": EXACT,
    "uneven": replace(TIGHT, leaf_spread=0.08, tier_loss=0.05),
    "noisy": replace(TIGHT, tail=0.02, dip_chance=0.02),
    "busy": replace(TIGHT, other_traffic=0.5),
}
