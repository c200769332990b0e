"""The repairs of cabling that an audit asks for, as data. Its sentences are for people only.

Journals store these classes, so their fields and kinds are a released format.
"""

from dataclasses import dataclass
from typing import Literal

from topodiag.topology.model import Port


@dataclass(frozen=True)
class Swap:
    """Exchange the far ends of two cables, once. Each has a finding, in which it is `this`."""

    this: Port
    other: Port
    kind: Literal["swap"] = "swap"


@dataclass(frozen=True)
class ConnectUplinks:
    """Connect, reseat or replace a switch's missing uplinks."""

    count: int
    cables: tuple[tuple[Port, Port], ...]
    """The lower and the upper end of those that are known. More than `count` are only possibilities."""
    planned: bool
    """They come from a plan, and not from the fabric's pattern."""
    kind: Literal["connect-uplinks"] = "connect-uplinks"


@dataclass(frozen=True)
class RestoreSwitch:
    """Check the power and the uplinks of a switch that is absent from the fabric."""

    switch: str
    kind: Literal["restore-switch"] = "restore-switch"


Repair = Swap | ConnectUplinks | RestoreSwitch
