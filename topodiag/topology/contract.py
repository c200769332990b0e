"""Absolute thresholds: the values that a contract names, whatever the peers and the line rate are."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BusBandwidth:
    """The least bus bandwidth, in GB/s, that each group of one kind must reach in a collective."""

    op: str
    groups: str
    gbytes_per_s: float
    size_bytes: int | None = None
    """Only messages of this size or more count. None: any size."""

    @property
    def name(self) -> str:
        """Return such as `all_reduce world`."""
        return f"{self.op} {self.groups}"


@dataclass(frozen=True, slots=True)
class Contract:
    """None, or an empty tuple, means that the contract names no such threshold."""

    min_bisection: float | None = None
    """GB/s in one direction, with every endpoint of the topology running."""
    min_busbw: tuple[BusBandwidth, ...] = ()
    max_latency_us: float | None = None
    """One way, for every pair."""
