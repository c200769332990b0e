"""Something seen directly, and not inferred from bandwidth."""

from dataclasses import dataclass
from typing import Literal

from topodiag.topology.repair import Repair

Level = Literal["note", "warn", "incomplete", "fail"]


@dataclass(frozen=True)
class Notice:
    """`warn` and `fail` become findings, `incomplete` a reason for that verdict, and `note` a remark."""

    level: Level
    kind: str
    """A finding's kind, such as `stall`, `corruption` or `degraded`; for the other levels, a short tag."""
    target: str
    """An endpoint's label or a node's name; empty where it concerns the whole run."""
    message: str
    action: str = ""
    endpoints: tuple[int, ...] = ()
    """Where it lies, as indices into the topology, if the target does not say."""
    cables: tuple[int, ...] = ()
    ratio: float | None = None
    measured: float | None = None
    """In GB/s, like `expected`."""
    expected: float | None = None
    confirmed: bool | None = None
    """Whether it proves its target faulty; by default, its kind decides."""
    candidates: tuple[str, ...] = ()
    repair: Repair | None = None
