"""Ethernet wiring from `lldpctl`: a file for each host, named after it, and for any switch that has one.

The output may be plain, or that of `-f json`, `json0` or `keyvalue`.
"""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from topodiag.errors import InputError
from topodiag.hostrange import abridge, abridge_set, natural_key
from topodiag.importers.wiring.survey import Adapter, Survey, Wire, assemble, numbered_lines
from topodiag.textfile import read_text
from topodiag.topology.layout import UNDESCRIBED_SPINE
from topodiag.topology.model import Cable, Port, Switch, Topology, check_count

_AROUND_THE_NAME = re.compile(
    r"^lldp(?:ctl)?[._-]|(?:[._-]lldp(?:ctl)?|\.(?:json0?|keyvalue|kv|txt|out|log))+$", re.I
)
_MANAGEMENT = re.compile(r"(?<![a-z])(?:mgmt|management|oob|bmc|idrac|ipmi)", re.I)
_SPELT_GBITS = {
    "eighthundred": 800,
    "fourhundred": 400,
    "twohundred": 200,
    "hundred": 100,
    "fifty": 50,
    "forty": 40,
    "twentyfive": 25,
    "ten": 10,
}
_SLOWER = 4
"""A network this many times slower than the hosts' fastest is for management or storage."""

SIGN = re.compile(r'^[ \t]*+(?:\{\s*+"lldp"\s*+:|lldp\.\S+\.via=|lldp neighbors:)', re.I | re.M)

_KEY_VALUE = re.compile(r"lldp\.(\S+?)\.(via|(?:chassis|port)\.[\w.-]+)=(.*)", re.I)
_ID_TYPES = ("mac", "ifname", "ifalias", "local", "ip")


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


_Seen = Mapping[str, Sequence[Neighbour]]
"""Each device's neighbours, by the device's name."""


def read(text: str, file: str | PathLike[str], interfaces: Collection[str] = ()) -> Topology:
    """Read one host's output."""
    return _topology({_device(Path(file)): _read_neighbours(text, file)}, Path(file), interfaces)


def read_files(paths: Sequence[Path], interfaces: Collection[str] = ()) -> Topology:
    """Read files, and the files in folders. `interfaces` are the fabric's; by default, a guess."""
    files = [
        f
        for path in paths
        for f in (sorted(path.glob("[!.]*")) if path.is_dir() else [path])
        if not f.is_dir()
    ]
    check_count(len(files), "nodes")
    seen: dict[str, list[Neighbour]] = {}
    for file in files:
        if (name := _device(file)) in seen:
            raise InputError(f"this is a second file for {name}", "name each file after its own host", file)
        text = read_text(file)
        seen[name] = _read_neighbours(text, file) if text.strip() else []  # `-f keyvalue` then prints nothing
    return _topology(seen, paths[0] if len(paths) == 1 else paths[0].absolute().parent, interfaces)


def _device(file: Path) -> str:
    return _plain(_AROUND_THE_NAME.sub("", file.name)) or _plain(file.absolute().parent.name) or "host"


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-")


def _short(name: str) -> str:
    return _plain(name).partition(".")[0].lower()


def _is_switch(neighbour: Neighbour) -> bool:
    """Tell a switch from a host. A host that forwards packets calls itself a router, and passes for one."""
    return "station" not in neighbour.capabilities


def _topology(seen: _Seen, source: Path, interfaces: Collection[str]) -> Topology:
    survey = Survey(source)
    seen = {device: _one_for_each_port(device, own, survey) for device, own in seen.items()}
    switch_files = _switch_files(seen)
    hosts: _Seen = {device: own for device, own in seen.items() if device not in switch_files}
    silent = [host for host, own in hosts.items() if not own]
    hosts = _on_the_fabric({h: list(filter(_is_switch, own)) for h, own in hosts.items()}, interfaces, survey)
    known_hosts = {_short(host) for host in hosts}
    above = {
        device: [
            n
            for n in seen[device]
            if _is_switch(n) and _short(n.name) not in known_hosts and not _is_management(n)
        ]
        for device in switch_files
    }
    name_of = _switch_names([n for own in (*hosts.values(), *above.values()) for n in own])
    as_seen = {_short(name): name for name in name_of.values()}
    adapters, taken = {}, dict[Port, Port]()
    for device, own in (*hosts.items(), *above.items()):
        near = f"host {device}" if device in hosts else as_seen.get(_short(device), device)
        for neighbour in own:
            here = Port(near, neighbour.interface)
            far = Port(name_of[neighbour.chassis or neighbour.name], _port(neighbour))
            if taken.setdefault(far, here) != here or taken.setdefault(here, far) != far:
                problem = (
                    f"two cables are listed for {far.device} port {far.name}, or for {device}/{here.name}"
                )
                raise survey.error(problem, "save every host's output again; check that no file is a copy")
            survey.add(Wire(here, far, 1))
            if device in hosts:
                adapters[here] = Adapter(device, _plain(neighbour.interface) or None)
    # LLDP is heard at each end apart: a switch may list a host that has not yet heard from it.
    host_of, nics = {_short(host): host for host in hosts}, {end.name for end in adapters}
    for device in switch_files:
        for neighbour in seen[device]:
            host, nic = host_of.get(_short(neighbour.name)), _port(neighbour)
            if host and nic in nics:
                here = Port(f"host {host}", nic)
                far = Port(as_seen.get(_short(device), device), neighbour.interface)
                if here not in taken and far not in taken:
                    taken |= {here: far, far: here}
                    survey.add(Wire(here, far, 1))
                    adapters[here] = Adapter(host, _plain(nic) or None)
    cabled = {end.device for end in adapters}
    if silent := [host for host in silent if f"host {host}" not in cabled]:
        survey.note_incomplete(f"no neighbour is listed for {abridge(silent)}. Is lldpd running?")
    if not adapters:
        raise survey.error(
            "no host's file lists a switch",
            "save `lldpctl -f json` on each host as HOST.json, "
            "and leave out the switches' own files if the hosts forward packets",
        )
    ends = (end for wire in survey.wires for end in (wire.a, wire.b) if end not in adapters)
    topology = assemble(survey, {end.device: Switch(end.device) for end in ends}, adapters)
    name = source.absolute().name if source.is_dir() else topology.name
    return _joined(replace(topology, name=name))


def _one_for_each_port(device: str, neighbours: Iterable[Neighbour], survey: Survey) -> list[Neighbour]:
    """Keep each cable once. A bond or a VLAN repeats its member's neighbour, and a NIC may have an agent."""
    by_far_end: dict[tuple[str, str], Neighbour] = {}
    for neighbour in sorted(
        neighbours, key=lambda n: (n.interface.startswith("bond"), natural_key(n.interface))
    ):
        by_far_end.setdefault((neighbour.chassis or neighbour.name, neighbour.port), neighbour)
    by_interface = defaultdict(list)
    for neighbour in by_far_end.values():
        by_interface[neighbour.interface].append(neighbour)
    kept = []
    for interface, own in by_interface.items():
        for chosen in own, [n for n in own if _is_switch(n) and n.capabilities]:
            if len(chosen) == 1:
                kept += chosen
                break
        else:
            survey.notes.append(f"Left out: {device}/{interface}, which has several neighbours.")
    return kept


def _switch_files(seen: _Seen) -> list[str]:
    """Return the files that are switches': another lists them as one, or half their neighbours are hosts."""
    listed = {_short(n.name): _is_switch(n) for own in seen.values() for n in own}
    switches = {
        device
        for device, own in seen.items()
        if own and listed.get(_short(device), 2 * sum(not _is_switch(n) for n in own) >= len(own))
    }
    # One whose interfaces are named as the hosts' are is a host that forwards packets.
    nics = {n.interface for device in seen.keys() - switches for n in seen[device]}
    return [d for d, own in seen.items() if d in switches and not nics.issuperset(n.interface for n in own)]


def _port(neighbour: Neighbour) -> str:
    """Return a port's name. Where its id is a MAC address, a description of one word is its name."""
    is_name = neighbour.port_is_mac and re.fullmatch(r"[A-Za-z-]{2,20}\d[\w/:.]*", neighbour.port_description)
    return neighbour.port_description if is_name else neighbour.port


def _is_management(neighbour: Neighbour) -> bool:
    return bool(_MANAGEMENT.search(f"{neighbour.interface} {neighbour.name}"))


def _gbits(neighbour: Neighbour) -> float | None:
    """Return the speed that a port's name or medium suggests. It may be set to less: it is no line rate."""
    port = neighbour.port.lower().replace("-", "")
    if spelt := re.match(rf"({'|'.join(_SPELT_GBITS)})gig", port):
        return _SPELT_GBITS[spelt[1]]
    if gigabits := re.match(r"(\d{1,3})ge", port) or re.match(
        r"(\d{1,3})g(?:base|ig)", neighbour.medium.lower()
    ):
        return int(gigabits[1])
    return 1 if port.startswith("gigabit") or re.match(r"(?i)10{1,3}base", neighbour.medium) else None


def _on_the_fabric(hosts: _Seen, interfaces: Collection[str], survey: Survey) -> _Seen:
    """Leave out the hosts' other networks. All hosts decide for a name, so that one slow link stays in."""
    by_name = defaultdict(list)
    for own in hosts.values():
        for neighbour in own:
            by_name[neighbour.interface].append(neighbour)
    if absent := [name for name in interfaces if name not in by_name]:
        remedy = f"give --rails some of {abridge_set(by_name, 16)}"
        raise survey.error(f"no host has a neighbour on {abridge(absent)}", remedy)
    chosen = set(interfaces)
    if not chosen:
        others = {name for name, own in by_name.items() if 2 * sum(map(_is_management, own)) > len(own)}
        speeds = {name: statistics.median_high(_gbits(n) or 0 for n in own) for name, own in by_name.items()}
        fastest = max(gbits or _SLOWER for gbits in (*speeds.values(), 1))  # an unknown speed is above 1G
        others |= {name for name, gbits in speeds.items() if 0 < gbits * _SLOWER <= fastest}
        chosen = by_name.keys() - others or set(by_name)
        if left_out := sorted(by_name.keys() - chosen, key=natural_key):
            survey.notes.append(f"Left out, as slower or for management: {abridge(left_out)}.")
        survey.notes.append(
            f"Inferred: the fabric's interfaces are {abridge_set(chosen, 16)}. "
            "`topology import --rails` names others."
        )
    return {host: [n for n in own if n.interface in chosen] for host, own in hosts.items()}


def _switch_names(neighbours: Iterable[Neighbour]) -> dict[str, str]:
    """Return a name for each chassis. One with no name, or with the same as another, gets its id added."""
    names = {n.chassis or n.name: _plain(n.name) for n in neighbours}
    uses = Counter(names.values())
    return {
        chassis: name
        if name and uses[name] == 1
        else f"{name or 'switch'}-{_plain(chassis.replace(':', ''))}"
        for chassis, name in names.items()
    }


def _joined(topology: Topology) -> Topology:
    """Join the leaves through an assumed switch, unless every one has uplinks that a switch's file gave."""
    leaves = dict.fromkeys(cable.b for cable in topology.cables if "/" in cable.a)
    uplinked = {end for cable in topology.cables if "/" not in cable.a for end in (cable.a, cable.b)}
    if len(leaves) < 2 or uplinked.issuperset(leaves):
        return topology
    name = UNDESCRIBED_SPINE.name
    if any(switch.name == name for switch in topology.switches):
        name += "-assumed"
    note = "Unknown: the cables above the leaves, taken to be joined. Each leaf's lldpctl gives them."
    return replace(
        topology,
        switches=(*(s for s in topology.switches if s.name in leaves), replace(UNDESCRIBED_SPINE, name=name)),
        cables=(*(c for c in topology.cables if "/" in c.a), *(Cable(leaf, name) for leaf in leaves)),
        notes=(*topology.notes, note),
    )


# One file's neighbours


def _read_neighbours(text: str, file: str | PathLike[str]) -> list[Neighbour]:
    """Return the neighbours in one device's output."""
    sign = SIGN.search(text)
    if not sign:
        raise InputError("this is not the output of lldpctl", "save `lldpctl -f json` for each host", file)
    start = sign[0].lstrip().lower()
    try:
        if start.startswith("{"):
            neighbours = list(_from_json(json.JSONDecoder().raw_decode(text[sign.start() :].lstrip())[0]))
        else:
            neighbours = list(_from_key_values(text) if start.startswith("lldp.") else _from_plain(text))
        if all(n.interface and (n.chassis or n.name) and n.port for n in neighbours):
            return neighbours
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        pass
    raise InputError("this output of lldpctl is cut short or damaged", "save `lldpctl -f json` again", file)


def _each(value: Any) -> list[Any]:
    """`-f json` gives an object for one item and a list for several; `json0` always gives a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _first(value: Any) -> Any:
    return next(iter(_each(value)), {})


def _text(value: Any) -> str:
    value = _first(value)
    return str(value.get("value", "") if isinstance(value, dict) else value).strip()[:200]


def _from_json(document: Any) -> Iterator[Neighbour]:
    for entry in _each(_first(document["lldp"]).get("interface")):
        for interface, said in [(entry["name"], entry)] if "via" in entry else entry.items():
            chassis, port = _first(said["chassis"]), _first(said["port"])
            name = _text(chassis.get("name"))
            if "id" not in chassis:  # `-f json` makes the name the key
                ((name, chassis),) = chassis.items()
            yield Neighbour(
                _text(interface),
                _text(chassis["id"]),
                _text(name),
                _text(port["id"]),
                _first(port["id"]).get("type") == "mac",
                _text(port.get("descr")),
                _text(_first(port.get("auto-negotiation")).get("current")),
                {_text(able["type"]).lower() for able in _each(chassis.get("capability")) if able["enabled"]},
            )


def _from_key_values(text: str) -> list[Neighbour]:
    neighbours: list[Neighbour] = []
    for _, line in numbered_lines(text):
        if pair := _KEY_VALUE.fullmatch(line):
            if pair[2].lower() == "via" or not neighbours or neighbours[-1].interface != pair[1]:
                neighbours.append(Neighbour(pair[1]))
            _set(neighbours[-1], pair[2].lower().split("."), pair[3])
    return neighbours


def _from_plain(text: str) -> list[Neighbour]:
    neighbours: list[Neighbour] = []
    for _, line in numbered_lines(text):
        key, _, value = (part.strip() for part in line.partition(":"))
        kind, _, rest = value.partition(" ")
        keys = {
            "chassisid": (["chassis", kind], rest),
            "sysname": (["chassis", "name"], value),
            "capability": (["chassis", kind.rstrip(",").lower(), "enabled"], rest),
            "portid": (["port", kind], rest),
            "portdescr": (["port", "descr"], value),
            "mau oper type": (["port", "auto-negotiation", "current"], value),
        }
        if key.lower() == "interface":
            neighbours.append(Neighbour(value.partition(",")[0]))
        elif neighbours and key.lower() in keys:
            _set(neighbours[-1], *keys[key.lower()])
    return neighbours


def _set(neighbour: Neighbour, key: list[str], value: str) -> None:
    value = value.strip()[:200]
    match key:
        case ["chassis", "name"]:
            neighbour.name = value
        case ["chassis", kind] if kind in _ID_TYPES:
            neighbour.chassis = value
        case ["chassis", capability, "enabled"] if value.lower() == "on":
            neighbour.capabilities.add(capability)
        case ["port", "descr"]:
            neighbour.port_description = value
        case ["port", kind] if kind in _ID_TYPES:
            neighbour.port, neighbour.port_is_mac = value, kind == "mac"
        case ["port", "auto-negotiation", "current"]:
            neighbour.medium = value
