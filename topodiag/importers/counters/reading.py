"""A reading of ports' counters, which every format is read into, and the links that its ports belong to."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from topodiag.importers.wiring.infiniband import guid, switch_name
from topodiag.importers.wiring.survey import in_full
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology

WHOLE_FABRIC = 0.6
"""A sweep of this share of the topology's ports is not one of a single switch, or of one plane of two."""
_GUID = re.compile(r"0x([0-9a-f]{1,16})", re.I | re.A)
_CAGE = re.compile(r"(?:ib)?(?:1/)?(\d{1,2})/([12])", re.A)
_INTERFACE_BY_PATH = re.compile(r"\Aen([Pps]\d\w*?)(?:np\d)?\Z")
"""udev calls the RDMA device of `enp26s0f0np0` `rocep26s0f0`."""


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
    named_by_file: bool = False
    """The tool need not say which port it read, so the file's name may have to."""
    by_interface: bool = False
    """It goes by a NIC's network interface, where the topology may have its RDMA device."""
    begins_job: bool = False
    """What rose before it rose between two jobs, perhaps during a repair."""

    def sweeps_fabric(self, n_ports: int) -> bool:
        """Tell whether it read the whole of a fabric that has this many ports."""
        return bool(self.sweep and self.sweep.ports >= WHOLE_FABRIC * n_ports)


class Format(NamedTuple):
    """A way of printing counters. `files.FORMATS` lists them all."""

    name: str
    """For messages, such as `mlxlink`."""
    read: Callable[[str, Path], list[Reading]]
    """Return the readings in a file's text; none if the text is in another format."""
    sign: re.Pattern[str] | None = None
    """If it is given, only files that have this near their start are read."""


class LinkEnd(NamedTuple):
    """One end of a link of the topology."""

    device: str
    """A switch's name or an endpoint's label."""
    port: str = ""
    cable: int | None = None
    """None at an endpoint, and at a switch whose ports the topology does not number."""

    def __str__(self) -> str:
        return f"{self.device}:{self.port}" if self.port and "/" not in self.device else self.device


class Ports:
    """A topology's ports, by every name that a tool may use."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._found: dict[Port, LinkEnd | None] = {}

    @cached_property
    def count(self) -> int:
        """Return how many the topology describes."""
        return 2 * int(Fabric(self._topology).described.sum())

    def find(self, port: Port) -> LinkEnd | None:
        """Return the end of a link; None for a port that the topology lacks."""
        if port not in self._found:
            self._found[port] = self._find(port)
        return self._found[port]

    def in_file_name(self, file: str | PathLike[str], number: str = "") -> Port | None:
        """Return the port in a name such as `leaf3_17.txt`, `gpu1/mlx5_0.json` or, with `number`, `leaf3`."""
        path = Path(file)
        for name in path.name, f"{path.parent.name}/{path.name}":
            words = list(re.finditer(r"[^\W_]+", name[-300:].lower()))
            spans = [(a.start(), b.end()) for i, a in enumerate(words) for b in words[i : i + 12]]
            texts = {span: name[-300:][slice(*span)] for span in sorted(spans, key=lambda s: s[0] - s[1])}
            for (_, end), device in texts.items():
                if not (self._device(device) or device.lower() in self._nodes):
                    continue
                rest = (text for (start, _), text in texts.items() if start == end + 1)
                for label in (
                    [number] if number else [re.sub(r"(?i)^p(ort)?[_-]?(?=\d)", "", t) for t in rest]
                ):
                    if (found := self.find(Port(device, label))) and (
                        found.cable is not None or "/" in found.device
                    ):
                        return Port(device, label)
        return None

    def machine(self, name: str) -> str | None:
        """Return the node or switch that a host's name stands for, in lower case."""
        for known in name.lower(), name.lower().partition(".")[0]:
            if known in self._nodes or self._device(known):
                return known
        return None

    def _find(self, port: Port) -> LinkEnd | None:
        if port.bus_address:
            end = self.find(Port(self.machine(port.device) or "", port.number))
            return end if end and port.number and "/" not in end.device else None
        host, _, nic = port.description.partition(" ")
        machines = port.device, port.device.partition(".")[0]
        nics = port.number, _INTERFACE_BY_PATH.sub(r"roce\1", port.number)
        names = port.device, *(f"{machine}/{own}" for machine in machines for own in nics)
        device = next(filter(None, map(self._device, names)), None)
        if device is None and port.description:
            described = self._device(f"{host}/{nic}") or self._device(switch_name(port.description))
            # Two machines may share a description, as those called `localhost` do.
            device = None if described in self._with_guid else described
        if device is None or "/" in device:
            return LinkEnd(device) if device else None
        own, number = self._ports[device], in_full(port.number).lower()
        if number not in own and device in self._with_guid and (cage := _CAGE.fullmatch(number)):
            # The label 1/16/1 of a twin-port cage is port 31.
            number = str(2 * int(cage[1]) + int(cage[2]) - 2)
        if number in own:
            return own[number]
        return None if any(end.port for end in own.values()) else LinkEnd(device, port.number)

    def _device(self, name: str) -> str | None:
        if name.startswith("lid ") and name[4:].isdecimal():
            name = self._topology.lids.get(int(name[4:9]), "")
        digits = _GUID.fullmatch(name)
        return self._devices.get(guid(digits[1]) if digits else name.lower())

    @cached_property
    def _nodes(self) -> set[str]:
        return {node.name.lower() for node in self._topology.nodes}

    @cached_property
    def _with_guid(self) -> set[str]:
        topology = self._topology
        return {s.name for s in topology.switches if s.guid} | {e.label for e in topology.endpoints if e.guid}

    @cached_property
    def _devices(self) -> dict[str, str]:
        """Return each switch and endpoint by its names in lower case, and by its GUID."""
        topology = self._topology
        parts = [(s.name, s.guid) for s in topology.switches if not s.assumed]
        parts += [(e.label, e.guid) for e in topology.endpoints]
        devices = {name.lower(): name for name, _ in parts}
        devices |= {guid(found[1]): name for name, its in parts if (found := _GUID.fullmatch(its or ""))}
        # A tool on the host uses the host's own name for a NIC, which may be another rail's.
        return devices | {f"{e.node}/{nic}".lower(): e.label for e in topology.endpoints for nic in e.nics}

    @cached_property
    def _ports(self) -> dict[str, dict[str, LinkEnd]]:
        """Return each switch's ends by port. One with no number goes by its far end: `spine1`, `spine1#2`."""
        ports: dict[str, dict[str, LinkEnd]] = defaultdict(dict)
        parallel = Counter[tuple[str, str]]()
        for i, cable in enumerate(self._topology.cables):
            for near, port, far in (cable.a, cable.a_port, cable.b), (cable.b, cable.b_port, cable.a):
                if "/" not in near:
                    parallel[near, far] += 1
                    by_far_end = f"{far}#{parallel[near, far]}", far, far.partition("/")[0]
                    names = [port] if port else by_far_end
                    for name in names:
                        ports[near].setdefault(in_full(name).lower(), LinkEnd(near, port or "", i))
        return ports
