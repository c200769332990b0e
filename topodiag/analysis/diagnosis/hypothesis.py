"""A guess at a fault, with its score."""

from dataclasses import dataclass, field

import numpy as np

from topodiag.arrays import Floats, Ints

BOTH_WAYS = (0, 1)


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A part has only some of its capacity, in some directions, for some of its flows."""

    part: int
    ways: tuple[int, ...]
    """0 is out of the part, and 1 into it."""
    level: float
    score: float
    """The log-likelihood ratio against the fabric without it, less the price of its choices."""
    explains: Ints
    """The flows that it accounts for better than anything else."""
    at_level: Ints
    """Those of them that read its level, and were not slowed further."""
    duty: float = 1.0
    """The share of its flows that it touches while it lasts."""
    pooled: bool = False
    """Its flows share what is left. Otherwise each is held to that level, even alone."""
    erratic: bool = False
    """Its level varies far more than healthy flows do."""
    spell: bool = False
    """It held for only part of the time."""
    recovered: bool = False
    """It was later seen to be gone."""
    from_totals: bool = False
    """No one flow shows it, but its trunks carried too little in all."""
    covers: Ints = field(default_factory=lambda: np.zeros(0, int))
    """The flows that it would account for, were there no other cause."""
    flows: Ints = field(default_factory=lambda: np.zeros(0, int))
    hazard: Floats = field(default_factory=lambda: np.zeros(0))
    """What it adds to the hazard of each of `flows`."""

    @property
    def lasting(self) -> bool:
        """Tell whether it touched every flow, all along."""
        return self.duty == 1 and not self.spell

    @property
    def steady(self) -> bool:
        """Tell whether it also kept to one level."""
        return self.lasting and not self.erratic


@dataclass(frozen=True, eq=False)
class Cause:
    """The best hypothesis for some slow flows, and those about other parts that score nearly as well."""

    best: Hypothesis
    rivals: tuple[Hypothesis, ...] = ()
