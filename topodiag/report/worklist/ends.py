"""A cable's end as someone on the floor finds it: device, rack, port, cage, and the host's name for a NIC."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from topodiag.hostrange import abridge, natural_key
from topodiag.importers.endpoints import ANY_RAIL
from topodiag.messages import counted
from topodiag.topology.model import Endpoint, Topology

_QUANTUM_2 = re.compile(r"\bM?QM97\d\d\b")
"""The QM9700 family: 64 ports, two in each of 32 OSFP cages. A managed switch's description has its model."""
_QUANTUM_2_PORTS = 64
_NUMBERED_HCA = re.compile(r"HCA-\d+", re.I)
"""What a host's start-up script writes in a node description. It is no device's name."""
_NO_DEVICE = re.compile(f"{ANY_RAIL}|[0-9]+")
"""The rails of a source that names no NIC."""


class Location(NamedTuple):
    """One end of a cable, or of several. What is unknown is empty."""

    name: str = ""
    rack: str = ""
    port: str = ""
    cage: str = ""
    nic: str = ""

    def __str__(self) -> str:
        port = f"{'ports' if ' ' in self.port else 'port'} {self.port}" if self.port else ""
        nic = f"NIC {self.nic}" if self.nic and not self.name.endswith(f"/{self.nic}") else ""
        facts = ", ".join(
            filter(None, (nic, self.cage and f"cage {self.cage}", self.rack and f"rack {self.rack}"))
        )
        return " ".join(filter(None, (self.name, port, facts and f"({facts})")))


class Ends:
    """Looks up the ends of a topology's cables."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._racks = {switch.name: switch.rack or "" for switch in topology.switches}
        self._racks |= {node.name: node.rack or "" for node in topology.nodes}
        self._twin_port = _twin_port_switches(topology)
        self._nics_of_rail: dict[str, Counter[str]] = defaultdict(Counter)
        for endpoint in topology.endpoints:
            self._nics_of_rail[endpoint.rail].update(endpoint.nics)

    def at(self, name: str, port: str | None = None) -> Location:
        """Return the end at an endpoint, a node or a switch's port, which need not be in the topology."""
        index = self._topology.index.get(name)
        node, _, rail = name.partition("/")
        nic = rail if index is None else self._nic(self._topology.endpoints[index])
        return Location(name, self._racks.get(node, ""), port or "", self.cage(name, port), nic)

    def of_cables(self, cables: Sequence[int], near: str | None = None) -> tuple[Location, Location]:
        """Return the near and the far end of some cables. By default the near one is the host's."""
        sides = []
        for cable in (self._topology.cables[i] for i in cables):
            a, b = self.at(cable.a, cable.a_port), self.at(cable.b, cable.b_port)
            turned = cable.b == near if near in (cable.a, cable.b) else "/" in cable.b and "/" not in cable.a
            sides.append((b, a) if turned else (a, b))
        return _together([a for a, _ in sides]), _together([b for _, b in sides])

    def cage(self, switch: str, port: str | None) -> str:
        """Return the label as the switch's own CLI gives it: port 31 is IB1/16/1, the first of cage 16."""
        if switch not in self._twin_port or not (number := _port_number(port)):
            return ""
        return f"IB1/{(number + 1) // 2}/{2 - number % 2}"

    def _nic(self, endpoint: Endpoint) -> str:
        if endpoint.nics:
            return " ".join(endpoint.nics)
        words = (endpoint.description or "").split()
        if endpoint.guid and endpoint.node.startswith("hca-"):  # its host is unknown, and its rail inferred
            return f"GUID {endpoint.guid}"
        own = words[1] if len(words) == 2 and words[0] == endpoint.node else endpoint.rail
        if _NUMBERED_HCA.fullmatch(own) and (others := self._nics_of_rail[endpoint.rail]):
            usual, count = others.most_common(1)[0]
            if 2 * count > others.total():
                return f"{own}, which is {usual} on {counted(count, 'other host')}"
        return "" if _NO_DEVICE.fullmatch(own) else own


def _together(ends: Sequence[Location]) -> Location:
    """Combine one side of several cables. Ports are listed only if they are all on one device."""
    if len(ends) == 1:
        return ends[0]
    names = sorted({end.name for end in ends}, key=natural_key)
    racks = {end.rack for end in ends}
    rack = racks.pop() if len(racks) == 1 else ""
    if len(names) > 1:
        return Location(abridge(names), rack)
    ends = sorted(ends, key=lambda end: natural_key(end.port))
    ports, cages = (
        " ".join(filter(None, texts)) for texts in zip(*((e.port, e.cage) for e in ends), strict=True)
    )
    return ends[0]._replace(port=ports, cage=cages)


def _port_number(port: str | None) -> int | None:
    number = int(port) if port and re.fullmatch(r"[0-9]{1,3}", port) else 0
    return number if 1 <= number <= _QUANTUM_2_PORTS else None


def _twin_port_switches(topology: Topology) -> set[str]:
    """Return the switches whose port numbers certainly give their cages.

    A switch that is set up for split cables numbers 128 half ports instead, and has a four-lane link only on
    an odd number. So a four-lane link on an even port shows that it is not.
    """
    models = {switch.name for switch in topology.switches if _QUANTUM_2.search(switch.description or "")}
    return {
        name
        for cable in topology.cables
        for name, port in ((cable.a, cable.a_port), (cable.b, cable.b_port))
        if name in models and cable.lanes == 4 and (_port_number(port) or 1) % 2 == 0
    }
