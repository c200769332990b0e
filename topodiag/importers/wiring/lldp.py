"""Ethernet wiring from LLDP: a file for each host, named after it, and for any switch that has one.

`lldpctl`'s output may be plain, or that of `-f json`, `json0` or `keyvalue`. `lldp_tables` reads the
switches' own tables, and `lldp_switches` makes the topology wherever the switches are the main source.
"""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from topodiag.errors import InputError
from topodiag.hostrange import abridge, abridge_set, natural_key
from topodiag.importers.wiring.lldp_switches import is_default_name, read_plan, topology_of
from topodiag.importers.wiring.lldp_tables import Table, read_tables
from topodiag.importers.wiring.neighbours import Neighbour, Seen, is_management, is_switch, plain
from topodiag.importers.wiring.survey import Adapter, Survey, Wire, assemble, numbered_lines
from topodiag.textfile import read_text
from topodiag.topology.layout import UNDESCRIBED_SPINE
from topodiag.topology.model import Cable, Port, Switch, Topology, check_count

_COMMAND_WORDS = r"(?:show[._ -])?lldp(?:ctl)?(?:[._ -](?:neighbou?rs?|table))?"
_AROUND_THE_NAME = re.compile(
    rf"^{_COMMAND_WORDS}[._-]|(?:[._ -]{_COMMAND_WORDS}|\.(?:json0?|keyvalue|kv|txt|out|log))+$", re.I
)
_SWITCH_INTERFACE = re.compile(r"swp\d\w*|Ethernet\d+")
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


def read(
    text: str, file: str | PathLike[str], interfaces: Collection[str] = (), needs_hosts: bool = True
) -> Topology:
    """Read one file: a host's output, or the tables of any number of switches."""
    return _read([(Path(file), text)], Path(file), interfaces, needs_hosts)


def read_files(paths: Sequence[Path], interfaces: Collection[str] = (), needs_hosts: bool = True) -> Topology:
    """Read files, and the files in folders. `interfaces` are the fabric's; by default, a guess."""
    files = [
        f
        for path in paths
        for f in (sorted(path.glob("[!.]*")) if path.is_dir() else [path])
        if not f.is_dir()
    ]
    check_count(len(files), "nodes")
    source = paths[0] if len(paths) == 1 else paths[0].absolute().parent
    return _read(((file, read_text(file)) for file in files), source, interfaces, needs_hosts)


def _read(
    texts: Iterable[tuple[Path, str]], source: Path, interfaces: Collection[str], needs_hosts: bool
) -> Topology:
    seen: dict[str, list[Neighbour]] = {}
    tables: dict[str, Table] = {}
    for file, text in texts:
        is_lldpctl = SIGN.search(text) or not text.strip()  # `-f keyvalue` prints nothing for no neighbour
        for table in [Table("")] if is_lldpctl else _read_tables(text, file):
            name = table.machine if table.machine and not is_default_name(table.machine) else file.name
            name = _device(file.with_name(name.rpartition("/")[2] or file.name))
            if name in seen:
                remedy = "name each file after its own host or switch, or keep the prompt above each table"
                raise InputError(f"this is a second file for {name}", remedy, file)
            seen[name] = _read_neighbours(text, file) if is_lldpctl and text.strip() else table.neighbours
            if not is_lldpctl:
                tables[name] = table
    switches = {*tables, *_switch_files({name: own for name, own in seen.items() if name not in tables})}
    switches |= {name for name, own in seen.items() if own and any(map(_is_at_a_switch_port, own))}
    if tables or (seen and switches == seen.keys()):
        topology = _from_switches(seen, switches, tables, source, interfaces, needs_hosts)
    else:
        topology = _topology(seen, source, interfaces)
    return _joined(replace(topology, name=source.absolute().name if source.is_dir() else topology.name))


def _read_tables(text: str, file: Path) -> list[Table]:
    if tables := list(read_tables(text, file)):
        return tables
    remedy = "save `lldpctl -f json` for each host, or `show lldp neighbors` with its header for each switch"
    raise InputError("this is not the output of lldpctl, or a switch's table of neighbours", remedy, file)


def _is_at_a_switch_port(neighbour: Neighbour) -> bool:
    """Tell the lldpctl of Cumulus or SONiC by its interfaces, whatever the hosts call themselves."""
    return bool(_SWITCH_INTERFACE.fullmatch(neighbour.interface))


def _from_switches(
    seen: Seen,
    switches: Collection[str],
    tables: Mapping[str, Table],
    source: Path,
    interfaces: Collection[str],
    needs_hosts: bool,
) -> Topology:
    hosts = {name: own for name, own in seen.items() if name not in switches}
    plan = read_plan({name: own for name, own in seen.items() if name in switches}, hosts, source)
    for name, table in tables.items():
        switch = plan.device(name.partition(".")[0])
        cabled = {neighbour.interface for neighbour in table.neighbours if neighbour.interface != "eth0"}
        for interface, address in table.addresses:
            plan.addresses[Port(switch, interface) if interface in cabled else switch].append(address)
    return topology_of(plan, switches, interfaces, needs_hosts)


def _device(file: Path) -> str:
    return plain(_AROUND_THE_NAME.sub("", file.name)) or plain(file.absolute().parent.name) or "host"


def _short(name: str) -> str:
    return plain(name).partition(".")[0].lower()


def _topology(seen: Seen, source: Path, interfaces: Collection[str]) -> Topology:
    survey = Survey(source)
    seen = {device: _one_for_each_port(device, own, survey) for device, own in seen.items()}
    switch_files = _switch_files(seen)
    hosts: Seen = {device: own for device, own in seen.items() if device not in switch_files}
    silent = [host for host, own in hosts.items() if not own]
    hosts = _on_the_fabric({h: list(filter(is_switch, own)) for h, own in hosts.items()}, interfaces, survey)
    known_hosts = {_short(host) for host in hosts}
    above = {
        device: [
            n
            for n in seen[device]
            if is_switch(n) and _short(n.name) not in known_hosts and not is_management(n)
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
            survey.addresses[far.device] += neighbour.addresses
            if device in hosts:
                adapters[here] = Adapter(device, plain(neighbour.interface) or None)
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
                    adapters[here] = Adapter(host, plain(nic) or None)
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
    return assemble(survey, {end.device: Switch(end.device) for end in ends}, adapters)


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
        for chosen in own, [n for n in own if is_switch(n) and n.capabilities]:
            if len(chosen) == 1:
                kept += chosen
                break
        else:
            survey.notes.append(f"Left out: {device}/{interface}, which has several neighbours.")
    return kept


def _switch_files(seen: Seen) -> list[str]:
    """Return the files that are switches': another lists them as one, or half their neighbours are hosts."""
    listed = {_short(n.name): is_switch(n) for own in seen.values() for n in own}
    switches = {
        device
        for device, own in seen.items()
        if own and listed.get(_short(device), 2 * sum(not is_switch(n) for n in own) >= len(own))
    }
    # One whose interfaces are named as the hosts' are is a host that forwards packets.
    nics = {n.interface for device in seen.keys() - switches for n in seen[device]}
    return [d for d, own in seen.items() if d in switches and not nics.issuperset(n.interface for n in own)]


def _port(neighbour: Neighbour) -> str:
    return neighbour.port_name or neighbour.port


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


def _on_the_fabric(hosts: Seen, interfaces: Collection[str], survey: Survey) -> Seen:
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
        others = {name for name, own in by_name.items() if 2 * sum(map(is_management, own)) > len(own)}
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
    names = {n.chassis or n.name: plain(n.name) for n in neighbours}
    uses = Counter(names.values())
    return {
        chassis: name if name and uses[name] == 1 else f"{name or 'switch'}-{plain(chassis.replace(':', ''))}"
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
    note = "Unknown: the cables above the leaves, taken to be joined. Each leaf's LLDP neighbours give them."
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
                [_text(address) for address in _each(chassis.get("mgmt-ip"))],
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
            "mgmtip": (["chassis", "mgmt-ip"], value),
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
        case ["chassis", "mgmt-ip"]:
            neighbour.addresses.append(value)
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
