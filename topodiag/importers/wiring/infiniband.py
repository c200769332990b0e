"""An InfiniBand subnet's wiring, from `ibnetdiscover`, `iblinkinfo` or a `.lst` file.

`ibnetdiscover` prints a record for each node that lists its cabled ports, or with `-p` a line for each port.
`iblinkinfo` prints a line for each port, under a heading for each node or, with `--line`, whole in itself.
`ibdiagnet` and OpenSM write a `.lst` file, with a line for each cable from one end or from both.
All give GUIDs and node descriptions, from which hosts, NICs and switches are named.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Literal, NamedTuple

from topodiag.hostrange import abridge_set
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH, Adapter, Survey, Wire, assemble, numbered_lines
from topodiag.messages import counted
from topodiag.topology.model import Port, Switch, Topology
from topodiag.units import LANE_GBITS_PER_S

_FLAGS = re.I | re.A
IBNETDISCOVER = re.compile(r'^[ \t]*+(?:(?:switch|ca|hca|rt)[ \t]*+\d++[ \t]*+"|vendid=0x)', _FLAGS | re.M)
IBNETDISCOVER_PORTS = re.compile(
    r"^[ \t]*+(?:sw|ca|rt)[ \t]++\d++[ \t]++\d++[ \t]++0x[0-9a-f]", _FLAGS | re.M
)

Kind = Literal["switch", "host", "router"]

_KIND_BY_LETTER: dict[str, Kind] = {"s": "switch", "h": "host", "c": "host", "r": "router"}
_ID = r'"(?P<kind>[shr])-(?P<guid>[0-9a-f]{1,16})"'
_RECORD = re.compile(
    rf'(?:switch|ca|hca|rt)\s*\d+\s*{_ID}\s*+(?:#\s*+"(?P<description>.*)".*|#[^"]*)?', _FLAGS
)
_PORT = re.compile(
    r"\[(?P<port>\d{1,3})\](?:\[ext \d+\])?(?:\((?P<port_guid>[0-9a-f]{1,16})\))?\s*"
    + _ID
    + r"\[(?P<far_port>\d{1,3})\](?:\[ext \d+\])?\s*+(?:\((?P<far_guid>[0-9a-f]{1,16})\))?\s*+"
    r'(?:#[^"]*+"(?P<description>.*)"\s*+lid (?P<far_lid>\d+)\s*+(?P<rate>.*))?',
    _FLAGS,
)
_RATE = r"(?:(?P<lanes>\d{1,2})x|\?\?) *(?P<generation>[a-z]dr(?:10)?\b|\?\?\?)"
_HALF = r"(?P<{0}kind>sw|ca|rt)\s+(?P<{0}lid>\d+)\s+(?P<{0}port>\d{{1,3}})\s+0x(?P<{0}guid>[0-9a-f]{{16}})\s+"
_PORT_REPORT = re.compile(
    _HALF.format("")
    + _RATE
    + r"\s++(?:'(?P<alone>.*)'|(?P<unquoted>\w.*)|-\s+"
    + _HALF.format("far_")
    + r"\(\s*'(?>(?P<description>.*?)'\s-\s')(?P<far_description>.*)'\s*\))",
    _FLAGS,
)
IBLINKINFO = re.compile(r"^[ \t]*+[0-9][^\n]{0,200}?\[[ \d]{0,3}\] ?==\(", _FLAGS | re.M)

_HEADING = re.compile(r"(switch|ca|router)(?::\s*+|\s++(?=0x))(?:0x([0-9a-f]{16})\s*+)?(.*):", _FLAGS)
_NEAR = re.compile(r'(?:0x([0-9a-f]{16})\s++(?:"(.*)"\s++)?)?(\d++)\s++(\d{1,3})\[[ \d]*+\]\s*', _FLAGS)
_FAR = re.compile(
    r'\s*+(?:0x([0-9a-f]{16})\s++)?(\d++)\s++(\d{1,3})\[[ \d]*+\]\s*+"(.*)"\s*+\((.*)\)', _FLAGS
)
_NO_FAR = re.compile(r'\s*+(?:\[\s*\]\s*""\s*\(\s*\)|"port not available")', _FLAGS)
_LINK_STATE = re.compile(r"\s*(\d{1,2})x\s+(?:(\d{1,3})[.\d]*+ gbps( \(fdr10\))?)?", _FLAGS)
_GENERATIONS = {2: "SDR", 5: "DDR", 10: "QDR", 14: "FDR", 25: "EDR", 53: "HDR", 106: "NDR", 212: "XDR"}
"""By the whole Gb/s of a lane's signalling rate, which is what the tool prints."""
LST = re.compile(r"^[ \t]*+\{[ \t]*+(?:sw|ca|rt|rtr)(?:-sm)?[ \t]++ports:", _FLAGS | re.M)
_LST_END = (
    r"\{ ?(sw|ca|rtr?)(?:-sm)? ports:([0-9a-f]{1,4}) systemguid:\w++ nodeguid:([0-9a-f]{1,16}) "
    r"portguid:([0-9a-f]{1,16}) [^{}]*+\{(.*?)\} lid:([0-9a-f]{1,4}) pn:([0-9a-f]{1,4}) ?\} "
)
_LST_STATE = r"phy=(?:(\d{1,2})x|\S++) log=(\w{3,})(?: spd=(\S++))?.*"
_LST_CABLE = re.compile((_LST_END * 2 + _LST_STATE).replace(" ?", r"\s*+").replace(" ", r"\s++"), _FLAGS)
_LST_GENERATIONS = {
    **{"2.5": "SDR", "5": "DDR", "10": "QDR", "FDR10": "FDR10", "14": "FDR"},
    **{"25": "EDR", "50": "HDR", "100": "NDR", "200": "XDR"},
}
_KIND_BY_HEADING: dict[str, Kind] = {"switch": "switch", "ca": "host", "router": "router"}
_MAX_ADAPTER_PORT = 4
INCOMPLETE = "The file may be cut short"
"""Starts the note on a file that lacks lines which its tool would have printed."""

DEFAULT_HOST = re.compile(
    r"localhost(\d*\..*)?|\(none\)|none|unknown|ubuntu(-server)?|debian|centos|rocky|fedora|linux|host(name)?",
    re.I,
)
_VENDOR_WORD = re.compile(r"mellanox|nvidia|technologies|qlogic|intel|connectx.*|bluefield.*|mt\d{4,5}", re.I)
NIC_NAME = re.compile(r"hca-\d+|(mlx\d|hfi\d|bnxt_re|qib|mthca|ib|roce)\w*\d\w*", re.I)
MANAGED_SWITCH = re.compile(r"MF\d+;([^:]+):[^/]*((?:/\w+)*)", re.I)
IN_SWITCH = re.compile(r"aggregation node", re.I)


def read_ibnetdiscover(text: str, file: str | PathLike[str]) -> Topology:
    """Read the default output, grouped by chassis or not."""
    subnet, device = Subnet(file), None
    for number, line in numbered_lines(text):
        if record := _RECORD.fullmatch(line):
            device = guid(record["guid"])
            if record["description"] is not None or device not in subnet.devices:
                subnet.devices[device] = _device(record["kind"], record["description"])
        elif device and (port := _PORT.fullmatch(line)):
            _add_port(subnet, device, port, number)
        elif re.match(r'\[\d{0,3}(\]|$)|(?i:switch|ca|rt)(\s*\d+\s*"|\s+\d+$)', line):
            raise subnet.broken_line("ibnetdiscover", number)
    if failed := len(re.findall(r"(?i)bad status|failed; skipping|recv failed", text)):
        subnet.notes.append(
            f"ibnetdiscover reported failed queries ({failed}); parts behind them are absent."
        )
    return _subnet_topology(subnet)


class Device(NamedTuple):
    """A node of the subnet."""

    kind: Kind
    description: str


def _device(kind: str, description: str | None) -> Device:
    return Device(_KIND_BY_LETTER[kind[0].lower()], (description or "").strip())


@dataclass
class Subnet(Survey):
    """A survey whose devices are GUIDs, where the format gives them."""

    devices: dict[str, Device] = field(default_factory=dict)
    port_guids: dict[Port, str] = field(default_factory=dict)
    """Of hosts' ports, where they are not the device's own."""
    lids: dict[Port, int] = field(default_factory=dict)


def _add_port(subnet: Subnet, device: str, match: re.Match[str], number: int) -> None:
    near, far = (
        Port(device, str(int(match["port"]))),
        Port(guid(match["guid"]), str(int(match["far_port"]))),
    )
    if far.device not in subnet.devices:
        subnet.devices[far.device] = _device(match["kind"], match["description"])
    for end, digits in (near, match["port_guid"]), (far, match["far_guid"]):
        if digits:
            subnet.port_guids[end] = guid(digits)
    if match["far_lid"]:
        subnet.lids[far] = int(match["far_lid"][:5])
    rate = re.match(_RATE, match["rate"] or "", _FLAGS)
    if match["rate"] and not rate:
        raise subnet.broken_line("ibnetdiscover", number)
    subnet.add(_wire(near, far, number, rate))


def _wire(near: Port, far: Port, number: int, rate: re.Match[str] | None) -> Wire:
    lanes = int(rate["lanes"] or 0) or None if rate else None
    return Wire(near, far, number, _link_speed(lanes, rate["generation"]) if rate else None, lanes)


def read_ibnetdiscover_ports(text: str, file: str | PathLike[str]) -> Topology:
    """Read the output of `ibnetdiscover -p`."""
    subnet = Subnet(file)
    for number, line in numbered_lines(text):
        match = _PORT_REPORT.fullmatch(line)
        if not match:
            if re.match(r"(?i:sw|ca|rt)(\s+\d|$)", line):
                raise subnet.broken_line("ibnetdiscover -p", number)
            continue
        near = Port(guid(match["guid"]), str(int(match["port"])))
        subnet.lids[near] = int(match["lid"][:5])
        description = match["alone"] or match["unquoted"] or match["description"]
        subnet.devices[near.device] = _device(match["kind"], description)
        if match["far_guid"]:
            far = Port(guid(match["far_guid"]), str(int(match["far_port"])))
            subnet.devices[far.device] = _device(match["far_kind"], match["far_description"])
            subnet.add(_wire(near, far, number, match))
    return _subnet_topology(subnet)


class _Seen(NamedTuple):
    """All that the default layout says of a cable's far end."""

    lid: str
    port: str
    description: str


class _Row(NamedTuple):
    line: int
    guid: str
    kind: Kind | None
    near: _Seen
    state: str
    far: _Seen | None
    far_guid: str | None
    comment: str


def read_iblinkinfo(text: str, file: str | PathLike[str]) -> Topology:
    """Read either layout."""
    subnet = Subnet(file)
    rows = list(_rows(text, subnet))
    _add_devices(subnet, rows)
    owners: dict[object, set[str]] = defaultdict(set)
    for row in rows:
        owners[row.near, row.far].add(row.guid)
        owners[row.near.lid, row.near.description].add(row.guid)
    for row in rows:
        subnet.lids[Port(row.guid, row.near.port)] = int(row.near.lid[:5])
        if row.far:
            far = row.far_guid or _far_device(subnet, row, row.far, owners)
            rate = _LINK_STATE.match(row.state)
            lanes = int(rate[1]) or None if rate else None
            generation = rate and ("FDR10" if rate[3] else _GENERATIONS.get(int(rate[2] or 0)))
            ends = Port(row.guid, row.near.port), Port(far, row.far.port)
            subnet.add(Wire(*ends, row.line, _link_speed(lanes, generation), lanes))
    _note_states(subnet, rows)
    return _subnet_topology(subnet)


def _rows(text: str, subnet: Subnet) -> Iterator[_Row]:
    heading = None
    for number, line in numbered_lines(text):
        if "==(" not in line:
            if re.match(r"(?i)0x[0-9a-f]*(\s|$)|\d+(\s+\d+(\[|$)|$)", line):
                raise subnet.broken_line("iblinkinfo", number)
            heading = _HEADING.fullmatch(line) or heading
            continue
        before, _, rest = line.partition("==(")
        state, _, after = rest.partition(")==>")
        near, far = _NEAR.fullmatch(before), _FAR.fullmatch(after)
        if not near or not (far or _NO_FAR.fullmatch(after)):
            raise subnet.broken_line("iblinkinfo", number)
        if near[2] is not None:
            kind, digits, description = None, near[1], near[2]
        elif heading and (near[1] is None) == (heading[1].lower() == "switch") and (near[1] or heading[2]):
            kind, digits, description = (
                _KIND_BY_HEADING[heading[1].lower()],
                near[1] or heading[2],
                heading[3],
            )
        else:
            raise subnet.error("this port lacks its `Switch:` or `CA:` line", "save the whole output", number)
        yield _Row(
            number,
            guid(digits),
            kind,
            _Seen(near[3], str(int(near[4])), description.strip()),
            state,
            _Seen(far[2], str(int(far[3])), far[4].strip()) if far else None,
            guid(far[1]) if far and far[1] else None,
            far[5] if far else "",
        )


def _guess_kind(ports: set[str], description: str) -> Kind:
    """Tell what `--line` does not say. An adapter has a GUID for each port, a switch one for all."""
    many = len(ports) > 1 or int(min(ports)) > _MAX_ADAPTER_PORT
    return "switch" if many or _looks_like_switch(description) else "host"


def _add_devices(subnet: Subnet, rows: Sequence[_Row]) -> None:
    ports: dict[str, set[str]] = defaultdict(set)
    descriptions = {}
    for row in rows:
        for key, seen in (row.far_guid, row.far), (row.guid, row.near):
            if key and seen:
                ports[key].add(seen.port)
                descriptions[key] = seen.description
    kinds = {row.guid: row.kind for row in rows}
    for key, description in descriptions.items():
        subnet.devices[key] = Device(kinds.get(key) or _guess_kind(ports[key], description), description)


def _far_device(subnet: Subnet, row: _Row, far: _Seen, owners: dict[object, set[str]]) -> str:
    """Return the device that lists this cable from its other end, or else the one with that address."""
    found = owners.get((far, row.near)) or owners.get((far.lid, far.description)) or set()
    if len(found) > 1:
        problem = f"{len(found)} devices are called {far.description!r} and have LID {far.lid}"
        raise subnet.error(problem, "use `iblinkinfo --line`, which gives both ends' GUIDs", row.line)
    if found:
        return min(found)
    kind = _guess_kind({far.port}, far.description)
    # With no GUID, the near end's place is all that tells this device from others.
    stand_in = f"{int(far.lid[:5]):05x}{int(row.near.port):03x}{row.guid[-8:]}"
    subnet.devices[stand_in] = Device(kind, far.description)
    return stand_in


def _note_states(subnet: Subnet, rows: Sequence[_Row]) -> None:
    def cables(chosen: Iterator[_Row]) -> int:
        return len({frozenset((row.near, row.far)) for row in chosen if row.far})

    if slow := cables(row for row in rows if re.search(r"(?i)could be (4x|fdr10|[\d.]+ gbps)", row.comment)):
        subnet.notes.append(f"iblinkinfo says that both ends of {counted(slow, 'link')} could run faster.")
    _note_idle(subnet, cables(row for row in rows if re.search(r"(?i)init|armed", row.state)))


def _note_idle(subnet: Subnet, n_links: int) -> None:
    if n_links:
        subnet.notes.append(f"Up but not Active: {counted(n_links, 'link')}. Is a subnet manager running?")


def read_lst(text: str, file: str | PathLike[str]) -> Topology:
    """Read ibdiagnet2.lst or opensm-subnet.lst. Their numbers are hexadecimal."""
    subnet, idle = Subnet(file), set()
    for number, line in numbered_lines(text):
        if not (match := _LST_CABLE.fullmatch(line)):
            if line.startswith("{"):
                raise subnet.broken_line("ibdiagnet", number)
            continue
        *fields, width, state, speed = match.groups()
        ends = []
        for kind, n_ports, node, port_guid, description, lid, port in fields[:7], fields[7:]:
            ends.append(Port(guid(node), str(int(port, 16))))
            # ibutils' simulator calls every node a CA.
            is_switch = kind.upper() == "CA" and int(n_ports, 16) > _MAX_ADAPTER_PORT
            device = subnet.devices[guid(node)] = _device("SW" if is_switch else kind, description)
            subnet.lids[ends[-1]] = int(lid, 16)
            if device.kind == "host":
                subnet.port_guids[ends[-1]] = guid(port_guid)
        if state.upper() != "ACT":
            idle.add(frozenset(ends))
        lanes = int(width or 0) or None
        rate = _link_speed(lanes, _LST_GENERATIONS.get((speed or "").upper()))
        subnet.add(Wire(ends[0], ends[1], number, rate, lanes))
    _note_idle(subnet, len(idle))
    if not subnet.listed_twice:  # ibdiagnet2 may list each cable once, under a comment that names it
        subnet.listed_twice = set(range(len(subnet.wires)))
        if not re.search(r"^[ \t]*+#.*ibdiag", text[:MAX_LINE_LENGTH], _FLAGS | re.M):
            subnet.note_incomplete("it lists every cable from one end only.")
    return _subnet_topology(subnet)


# From GUIDs and node descriptions to hosts and switches


def guid(digits: str) -> str:
    """Return a GUID as the tools print it in full."""
    return f"0x{int(digits, 16):016x}"


def _link_speed(lanes: int | None, generation: str | None) -> float | None:
    """Return the GB/s of a link such as 4 lanes of NDR."""
    lane = LANE_GBITS_PER_S.get((generation or "").upper())
    return lanes * lane / 8 if lanes and lane else None


def _looks_like_switch(description: str) -> bool:
    """Tell a switch by the description that its maker gave it."""
    return bool(
        MANAGED_SWITCH.match(description) or re.match(r"(?i)quantum|switch(ib|x)|infiniscale", description)
    )


def _subnet_topology(subnet: Subnet) -> Topology:
    """Return the hosts, switches and cables of a subnet."""
    _check_complete(subnet)
    inside = {key for key, device in subnet.devices.items() if IN_SWITCH.search(device.description)}
    routers = {key for key, device in subnet.devices.items() if device.kind == "router"}
    for keys, what in (inside, "SHARP aggregation node"), (routers, "router"):
        if keys:
            subnet.notes.append(f"Left out: {counted(len(keys), what)}.")
    left_out = inside | routers
    subnet.wires = [w for w in subnet.wires if w.a.device not in left_out and w.b.device not in left_out]
    lids = {lid: subnet.port_guids.get(end, end.device) for end, lid in subnet.lids.items() if lid}
    return replace(assemble(subnet, _switches(subnet), _adapters(subnet)), lids=lids)


def _check_complete(subnet: Subnet) -> None:
    """Refuse a dump that has lost part of the wiring. Every tool lists each cable from both ends."""
    once = [wire for i, wire in enumerate(subnet.wires) if i not in subnet.listed_twice]
    once = [wire for wire in once if not IN_SWITCH.search(subnet.devices[wire.b.device].description)]
    lost: list[Wire] = [wire for wire in once if subnet.devices[wire.b.device].kind == "switch"]
    if len(lost) > 1:
        name = subnet.devices[lost[0].b.device].description
        problem = f"the file is cut short: {len(lost)} cables lack their other end, here {name!r}"
        raise subnet.error(problem, "save the tool's whole output, unfiltered", lost[0].line)
    if once:
        subnet.note_incomplete(f"it lists {counted(len(once), 'cable')} from one end only.")


def _switches(subnet: Subnet) -> dict[str, Switch]:
    described = {key: d.description for key, d in subnet.devices.items() if d.kind == "switch"}
    names = {key: switch_name(description) for key, description in described.items()}
    uses = Counter(names.values())
    switches = {}
    for key, name in names.items():
        if uses[name] > 1 or not name:
            name = f"{name or 'switch'}-{key.removeprefix('0x')}"
        description = None if described[key] in (name, "") else described[key]
        switches[key] = Switch(name, guid=key if key.startswith("0x") else None, description=description)
    return switches


def switch_name(description: str) -> str:
    """Return `leaf1` for `MF0;leaf1:MQM9700/U1`, `core-L01` for a chassis's card, nothing for a default."""
    if managed := MANAGED_SWITCH.match(description):
        description = "-".join(
            [managed[1], *(p for p in managed[2].split("/") if p.upper() not in ("", "U1"))]
        )
    elif "mellanox technologies" in description.lower():
        return ""
    return re.sub(r"[^\w.-]+", "-", description).strip("-")[:200]


def _host_and_nic(description: str) -> tuple[str | None, str | None]:
    """Split a description that a host has set, such as `gpu007 mlx5_3`. Firmware's own names neither."""
    words = description.replace("/", "-").split()
    nic = next((word for word in reversed(words) if NIC_NAME.fullmatch(word)), None)
    if not words or (nic is None and any(map(_VENDOR_WORD.fullmatch, words))):
        return None, None
    if len(words) == 1:
        return (None, nic) if nic else (words[0][:200], None)
    return words[0][:200], nic if nic and nic != words[0] else words[1][:200] if len(words) == 2 else None


def _adapters(subnet: Subnet) -> dict[Port, Adapter]:
    ends = [end for w in subnet.wires for end in (w.a, w.b) if subnet.devices[end.device].kind == "host"]
    names = {end: _host_and_nic(subnet.devices[end.device].description) for end in ends}
    claims = Counter((*names[end], end.name) for end in ends)
    shared = {host for (host, nic, _), count in claims.items() if host and nic and count > 1}
    shared |= {host for host, _, _ in claims if host and DEFAULT_HOST.fullmatch(host)}
    ports: dict[tuple[str | None, str | None], set[str | None]] = defaultdict(set)
    for host, nic, port in claims:
        ports[host, nic].add(port)
    adapters = {}
    for end, (host, nic) in names.items():
        if nic and end.name != "1" and len(ports[host, nic]) > 1:
            nic = f"{nic}:{end.name}"
        if host is None or host in shared:
            host = f"{(host or 'hca').strip('()')}-{end.device.removeprefix('0x')}"
        port_guid = subnet.port_guids.get(end, end.device if end.device.startswith("0x") else None)
        description = subnet.devices[end.device].description or None
        adapters[end] = Adapter(host, nic, None if end.name == "1" else end.name, port_guid, description)
    if unnamed := sum(host is None for host, _ in names.values()):
        subnet.notes.append(f"Unknown: the hosts of {counted(unnamed, 'adapter')}. Each is a node, hca-GUID.")
    if shared:
        which = abridge_set(shared)
        subnet.notes.append(
            f"Kept apart: {which} may be several machines. Each adapter is a node, NAME-GUID."
        )
    return adapters
