"""What LLDP tells a device of its neighbour, whichever tool printed it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

MAC_ADDRESS = re.compile(r"(?:[0-9a-f]{2}[:. -]?){5}[0-9a-f]{2}", re.I)
_MANAGEMENT = re.compile(r"(?<![a-z])(?:mgmt|management|oob|bmc|idrac|ipmi)", re.I)
_PORT_NAME = re.compile(r"[A-Za-z-]{2,20}\d[\w/:.]*")
_OF_LLDPAD = re.compile(r"Interface +\d+ as ")


@dataclass
class Neighbour:
    """What one device said of itself on one of ours."""

    interface: str
    chassis: str = ""
    name: str = ""
    port: str = ""
    port_is_mac: bool = False
    port_description: str = ""
    medium: str = ""
    """Such as `25GbaseSR`."""
    capabilities: set[str] = field(default_factory=set)
    """Those that are enabled, in lower case."""
    addresses: list[str] = field(default_factory=list)
    """For its management."""
    gbytes_per_s: float | None = None

    @property
    def port_name(self) -> str | None:
        """Return its port's name. Where the id is a MAC address, a description of one word is the name."""
        if not self.port_is_mac:
            return self.port or None
        described = _OF_LLDPAD.sub("", self.port_description)
        return described if _PORT_NAME.fullmatch(described) else None


Seen = Mapping[str, Sequence[Neighbour]]
"""Each device's neighbours, by the device's name."""


def plain(name: str) -> str:
    """Return a name with only the characters that a topology's names may have."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-")


def is_switch(neighbour: Neighbour) -> bool:
    """Tell a switch from a host. A host that forwards packets calls itself a router, and passes for one."""
    return "station" not in neighbour.capabilities


def is_management(neighbour: Neighbour) -> bool:
    """Tell whether the names of the interface or of the neighbour are those of a management network."""
    return bool(_MANAGEMENT.search(f"{neighbour.interface} {neighbour.name}"))
