"""A cause, before it is put into words."""

from dataclasses import dataclass, field

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.result import Direction
from topodiag.arrays import Ints

FALSE_ALARM = 3e-3
"""The most that chance alone may be expected to produce of a pattern, over all the parts of a run."""


@dataclass(frozen=True)
class Level:
    """How bad it is, in GB/s."""

    measured: float
    expected: float
    fails: bool

    @property
    def ratio(self) -> float:
        """Return measured over expected."""
        return self.measured / self.expected


@dataclass(frozen=True)
class Fault:
    """A part, or a pair that no part explains. Rows are those of its `Evidence`."""

    kind: str
    target: str
    level: Level
    direction: Direction | None
    rows: Ints
    """The flows that show it."""
    endpoints: Ints
    confirmed: bool
    candidates: tuple[str, ...] = ()
    uplinks: Ints = field(default_factory=lambda: np.zeros(0, int))
    """The cables between switches that it lies in, or may lie in."""
    partial: bool = False
    """Only some of the flows through it are slow."""
    intermittent: bool = False
    remarks: tuple[str, ...] = ()

    @property
    def ways(self) -> slice:
        """Select the sides of its endpoints that it slows: sending, receiving or both."""
        if self.kind == "switch" or self.direction not in ("tx", "rx"):
            return slice(0, 2)
        return slice(0, 1) if self.direction == "tx" else slice(1, 2)


def level_of(evidence: Evidence, rows: Ints) -> Level:
    """Return the level of the middle flow, among those least disturbed by others."""
    for disturbed in (
        evidence.load.crowded[rows] | (evidence.load.share[rows] < 0.999),
        ~evidence.telling[rows],
    ):
        if not disturbed.all():
            rows = rows[~disturbed]
            break
    row = rows[np.argsort(evidence.ratio[rows])[(len(rows) - 1) // 2]]
    fails = evidence.ratio[row] < evidence.reference.fail[row] or evidence.dead[row]
    return Level(float(evidence.samples.rate[row]), float(evidence.fair[row]), bool(fails))


def direction_of(evidence: Evidence, rows: Ints, sends: bool, receives: bool) -> Direction | None:
    """Name the slow direction. Exchanges alone cannot, if both their rows are slow."""
    if sends != receives:
        return "tx" if sends else "rx"
    return None if evidence.samples.exchange[rows].all() else "both"
