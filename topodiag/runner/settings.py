"""What the user chose for a measurement. `None` leaves the choice to the link's speed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """How pairs are measured."""

    sizes: tuple[int, ...] = ()
    """Message sizes in bytes, ascending. The last is the one judged."""
    iters: int | None = None
    agg_iters: int = 1
    warmup_iters: int | None = None
    graph_launches: int = 0
    check: bool = True
    timeout_s: float | None = None
    plant_wrong_byte: int | None = None
    """The rank that sends one wrong byte, to show that the check can fail."""
    ping_pong: bool = False
    """Time round trips of the last size, in place of bandwidth."""
