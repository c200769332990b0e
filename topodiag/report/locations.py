"""Where a technician finds a cable's ends: device, rack, port, cage, and the host's name for a NIC.

`Ends` looks them up for a cable that is there. `missing_uplinks` infers them for the uplinks that are not.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from topodiag.analysis.audit.cabling import Cabling, Link
from topodiag.core.parts import Part
from topodiag.hostrange import abridge, natural_key
from topodiag.messages import counted
from topodiag.topology.model import ANY_RAIL, ConnectUplinks, Endpoint, Topology

_QUANTUM_2 = re.compile(r"\bM?QM97\d\d\b")
"""The QM9700 family: 64 ports, two in each of 32 OSFP cages. A managed switch's description has its model."""
_QUANTUM_2_PORTS = 64
_NUMBERED_HCA = re.compile(r"HCA-\d+", re.I)
"""What a host's start-up script writes in a node description. It is no device's name."""
_NO_DEVICE = re.compile(f"{ANY_RAIL}|[0-9]+")
"""The rails of a source that names no NIC."""
FEWEST_LEAVES = 3
"""Fewer leaves than this miss the same spine by chance too often to point at it."""


class Location(NamedTuple):
    """One end of a cable, or of several. What is unknown is empty."""

    name: str = ""
    rack: str = ""
    port: str = ""
    cage: str = ""
    nic: str = ""

    def __str__(self) -> str:
        port = f"{'ports' if ' ' in self.port else 'port'} {self.port}" if self.port else ""
        nic = f"NIC {self.nic}" if self.nic and self.nic != Part("endpoint", self.name).rail else ""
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
        part = Part("endpoint", name)  # a node or a switch has no rail
        nic = (part.rail or "") if index is None else self._nic(self._topology.endpoints[index])
        return Location(name, self._racks.get(part.node or name, ""), port or "", self.cage(name, port), nic)

    def of_cables(self, cables: Sequence[int], near: str | None = None) -> tuple[Location, Location]:
        """Return the near and the far end of some cables. By default the near one is the host's."""
        sides = []
        for cable in (self._topology.cables[i] for i in cables):
            a, b = self.at(cable.a, cable.a_port), self.at(cable.b, cable.b_port)
            only_b_is_a_host = cable.b in self._topology.index and cable.a not in self._topology.index
            turned = cable.b == near if near in (cable.a, cable.b) else only_b_is_a_host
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


class MissingUplink(NamedTuple):
    """One absent cable. What is unknown is empty."""

    switch: str
    port: str = ""
    spine: str = ""
    spine_port: str = ""
    inferred: bool = False
    """Some of this comes from the fabric's pattern, and not from a plan."""


def missing_uplinks(cabling: Cabling, switch: str, repair: ConnectUplinks) -> list[MissingUplink]:
    """Return a record for each missing uplink of a switch, with what the pattern adds to the repair."""
    stated = [
        MissingUplink(switch, lower.name or "", upper.device, upper.name or "", inferred=not repair.planned)
        for lower, upper in repair.cables
    ]
    count, empty = repair.count, _empty_ports(cabling, switch)
    if len(empty) == count and _fits(stated, empty):
        stated = _with_ports(stated, empty)
    elif len(stated) > count:  # the peers differ in how they spread theirs, so these are only possibilities
        stated = []
    cables = [*stated, *[MissingUplink(switch)] * (count - len(stated))]
    return _with_spine_ports(cabling, switch, sorted(cables, key=_order))


def common_spine(cables: Sequence[MissingUplink], n_spines: int) -> tuple[str, int] | None:
    """Return the spine that far more than its share of the missing cables lead to, and their number."""
    counts = Counter(cable.spine for cable in cables if cable.spine).most_common(2)
    if not counts or n_spines < 2 or (len(counts) == 2 and counts[0][1] == counts[1][1]):
        return None
    spine, count = counts[0]
    leaves = {cable.switch for cable in cables if cable.spine == spine}
    stands_out = count >= min(2 / n_spines, 0.75) * len(cables)
    return (spine, count) if stands_out and len(leaves) >= FEWEST_LEAVES else None


def _fits(stated: Sequence[MissingUplink], empty: Sequence[MissingUplink]) -> bool:
    """Tell whether the empty ports can be those of the stated cables: by spine, or else by port."""
    spines = Counter(cable.spine for cable in stated if cable.spine)
    ports = {cable.port for cable in stated if cable.port and not cable.spine}
    return spines <= Counter(gap.spine for gap in empty) and ports <= {gap.port for gap in empty}


def _order(cable: MissingUplink) -> tuple[object, ...]:
    return not cable.port, natural_key(cable.port), not cable.spine, natural_key(cable.spine)


def _empty_ports(cabling: Cabling, switch: str) -> list[MissingUplink]:
    """Return the ports on which most peers have an uplink and this switch has nothing.

    Peers are the switches of its tier that share a switch above. A spine is given where most of them agree.
    """
    above = {link.far for link in cabling.uplinks(switch)}
    near = (link.far for spine in above for link in cabling.links[spine]) if above else cabling.switches
    peers = {name for name in near if cabling.tier[name] == cabling.tier[switch]} - {switch}
    links = [link for peer in peers for link in cabling.uplinks(peer) if link.near_port]
    users = Counter(link.near_port for link in links)
    votes = Counter((link.near_port, link.far) for link in links)
    spines = {port: spine for (port, spine), count in votes.items() if 2 * count > users[port]}
    taken = {link.near_port for link in cabling.links[switch]}
    ports = [port for port, count in users.items() if port and port not in taken and 2 * count > len(peers)]
    return sorted(
        (MissingUplink(switch, port, spines.get(port, ""), inferred=True) for port in ports), key=_order
    )


def _with_ports(stated: Iterable[MissingUplink], empty: Sequence[MissingUplink]) -> list[MissingUplink]:
    """Give each stated cable an empty port towards its spine, or else the spine that its port leads to."""
    cables, left = [], list(empty)
    for cable in sorted(stated, key=_order):
        on_port = [gap for gap in left if gap.port == cable.port]
        fits = [gap for gap in (*on_port, *left) if gap.spine == cable.spine] if cable.spine else on_port
        if not fits:  # it has neither, so any of the ports that are left over will do
            continue
        left.remove(fits[0])
        port, spine = cable.port or fits[0].port, cable.spine or fits[0].spine
        inferred = cable.inferred or (port, spine) != (cable.port, cable.spine)
        cables.append(cable._replace(port=port, spine=spine, inferred=inferred))
    return cables + left


def _with_spine_ports(cabling: Cabling, switch: str, cables: list[MissingUplink]) -> list[MissingUplink]:
    """Add the far ports, where this switch arrives on the same ports of most spines and they are empty."""
    usual = _usual_far_ports(cabling.uplinks(switch))
    for spine in {cable.spine for cable in cables if cable.spine in cabling.links}:
        rows = [i for i, cable in enumerate(cables) if cable.spine == spine and not cable.spine_port]
        empty = sorted(usual - {link.near_port for link in cabling.links[spine]}, key=natural_key)
        if len(rows) != len(empty):
            continue
        for i, port in zip(rows, empty, strict=True):
            cables[i] = cables[i]._replace(spine_port=port, inferred=True)
    return cables


def _usual_far_ports(uplinks: Sequence[Link]) -> set[str]:
    n_spines = len({link.far for link in uplinks})
    counts = Counter(link.far_port for link in uplinks)
    return {port for port, count in counts.items() if port and count > 1 and 2 * count > n_spines}
