"""What every format of counters is read into."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import NamedTuple


class Port(NamedTuple):
    """A port as a file names it. `device` is a name, a GUID such as `0x2c9...` or a LID such as `lid 73`."""

    device: str
    number: str
    description: str = ""
    """The device's node description, for a topology that has no GUIDs."""
    bus_address: str = ""
    """A PCI address or an MST device. No topology has those, so the port is a switch's or is not known."""

    def __str__(self) -> str:
        port = self.number and f"port {self.number}"
        return " ".join(filter(None, (self.description or self.device, self.bus_address, port)))


@dataclass(frozen=True)
class Sweep:
    """What `ibqueryerrors` says of the counters that it left out, as it does those at 0."""

    ports: int
    """How many it read; 0 if its summary is lost."""
    thresholds: Mapping[str, int] = field(default_factory=dict)
    """Up to these values, too, it left a counter out."""
    suppressed: Collection[str] = ()


@dataclass
class Reading:
    """Some ports' counters at one moment."""

    file: str | PathLike[str]
    tool: str
    """Only the readings of one tool are compared: another's counters may be wider, or cleared apart."""
    ports: dict[Port, dict[str, float]] = field(default_factory=dict)
    time: float | None = None
    """In seconds, since the epoch or any other moment."""
    sweep: Sweep | None = None
    begins_job: bool = False
    """What rose before it rose between two jobs, perhaps during a repair."""
