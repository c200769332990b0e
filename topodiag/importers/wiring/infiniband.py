"""From an InfiniBand subnet's GUIDs and node descriptions to hosts and switches."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from topodiag.hostrange import abridge, natural_key
from topodiag.importers.wiring.assemble import assemble
from topodiag.importers.wiring.survey import Adapter, End, Survey, Wire
from topodiag.plurals import counted
from topodiag.topology.model import Switch, Topology
from topodiag.units import LANE_GBITS_PER_S

Kind = Literal["switch", "host", "router"]
INCOMPLETE = "The file may be cut short"
"""Starts the note on a file that lacks lines which its tool would have printed."""

_DEFAULT_HOST = re.compile(
    r"localhost(\d*\..*)?|\(none\)|none|unknown|ubuntu(-server)?|debian|centos|rocky|fedora|linux|host(name)?",
    re.I,
)
_VENDOR_WORD = re.compile(r"mellanox|nvidia|technologies|qlogic|intel|connectx.*|bluefield.*|mt\d{4,5}", re.I)
NIC_NAME = re.compile(r"hca-\d+|(mlx\d|hfi\d|bnxt_re|qib|mthca|ib|roce)\w*\d\w*", re.I)
MANAGED_SWITCH = re.compile(r"MF\d+;([^:]+):[^/]*((?:/\w+)*)", re.I)
IN_SWITCH = re.compile(r"aggregation node", re.I)


class Device(NamedTuple):
    """A node of the subnet."""

    kind: Kind
    description: str


@dataclass
class Subnet(Survey):
    """A survey whose devices are GUIDs, where the format gives them."""

    devices: dict[str, Device] = field(default_factory=dict)
    port_guids: dict[End, str] = field(default_factory=dict)
    """Of hosts' ports, where they are not the device's own."""
    lids: dict[End, int] = field(default_factory=dict)


def guid(digits: str) -> str:
    """Return a GUID as the tools print it in full."""
    return f"0x{int(digits, 16):016x}"


def link_speed(lanes: int | None, generation: str | None) -> float | None:
    """Return the GB/s of a link such as 4 lanes of NDR."""
    lane = LANE_GBITS_PER_S.get((generation or "").upper())
    return lanes * lane / 8 if lanes and lane else None


def looks_like_switch(description: str) -> bool:
    """Tell a switch by the description that its maker gave it."""
    return bool(
        MANAGED_SWITCH.match(description) or re.match(r"(?i)quantum|switch(ib|x)|infiniscale", description)
    )


def to_topology(subnet: Subnet) -> Topology:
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
        subnet.notes.append(f"{INCOMPLETE}: it lists {counted(len(once), 'cable')} from one end only.")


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


def _adapters(subnet: Subnet) -> dict[End, Adapter]:
    ends = [end for w in subnet.wires for end in (w.a, w.b) if subnet.devices[end.device].kind == "host"]
    names = {end: _host_and_nic(subnet.devices[end.device].description) for end in ends}
    claims = Counter((*names[end], end.port) for end in ends)
    shared = {host for (host, nic, _), count in claims.items() if host and nic and count > 1}
    shared |= {host for host, _, _ in claims if host and _DEFAULT_HOST.fullmatch(host)}
    ports: dict[tuple[str | None, str | None], set[str | None]] = defaultdict(set)
    for host, nic, port in claims:
        ports[host, nic].add(port)
    adapters = {}
    for end, (host, nic) in names.items():
        if nic and end.port != "1" and len(ports[host, nic]) > 1:
            nic = f"{nic}:{end.port}"
        if host is None or host in shared:
            host = f"{(host or 'hca').strip('()')}-{end.device.removeprefix('0x')}"
        port_guid = subnet.port_guids.get(end, end.device if end.device.startswith("0x") else None)
        description = subnet.devices[end.device].description or None
        adapters[end] = Adapter(host, nic, None if end.port == "1" else end.port, port_guid, description)
    if unnamed := sum(host is None for host, _ in names.values()):
        subnet.notes.append(f"Unknown: the hosts of {counted(unnamed, 'adapter')}. Each is a node, hca-GUID.")
    if shared:
        which = abridge(sorted(shared, key=natural_key))
        subnet.notes.append(
            f"Kept apart: {which} may be several machines. Each adapter is a node, NAME-GUID."
        )
    return adapters
