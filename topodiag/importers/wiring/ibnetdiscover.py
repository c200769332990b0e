"""`ibnetdiscover`: a record for each node that lists its cabled ports, or with `-p` a line for each port."""

import re
from os import PathLike

from topodiag.importers.wiring.infiniband import Device, Kind, Subnet, guid, link_speed, to_topology
from topodiag.importers.wiring.survey import End, Wire, numbered_lines
from topodiag.topology.model import Topology

_FLAGS = re.I | re.A
RECORDS = re.compile(r'^[ \t]*+(?:(?:switch|ca|hca|rt)[ \t]*+\d++[ \t]*+"|vendid=0x)', _FLAGS | re.M)
PORTS = re.compile(r"^[ \t]*+(?:sw|ca|rt)[ \t]++\d++[ \t]++\d++[ \t]++0x[0-9a-f]", _FLAGS | re.M)

_KINDS: dict[str, Kind] = {"s": "switch", "h": "host", "c": "host", "r": "router"}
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


def read_records(text: str, file: str | PathLike[str]) -> Topology:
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
    return to_topology(subnet)


def _device(kind: str, description: str | None) -> Device:
    return Device(_KINDS[kind[0].lower()], (description or "").strip())


def _add_port(subnet: Subnet, device: str, match: re.Match[str], number: int) -> None:
    near, far = End(device, str(int(match["port"]))), End(guid(match["guid"]), str(int(match["far_port"])))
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


def _wire(near: End, far: End, number: int, rate: re.Match[str] | None) -> Wire:
    lanes = int(rate["lanes"] or 0) or None if rate else None
    return Wire(near, far, number, link_speed(lanes, rate["generation"]) if rate else None, lanes)


def read_ports(text: str, file: str | PathLike[str]) -> Topology:
    """Read the output of `ibnetdiscover -p`."""
    subnet = Subnet(file)
    for number, line in numbered_lines(text):
        match = _PORT_REPORT.fullmatch(line)
        if not match:
            if re.match(r"(?i:sw|ca|rt)(\s+\d|$)", line):
                raise subnet.broken_line("ibnetdiscover -p", number)
            continue
        near = End(guid(match["guid"]), str(int(match["port"])))
        subnet.lids[near] = int(match["lid"][:5])
        description = match["alone"] or match["unquoted"] or match["description"]
        subnet.devices[near.device] = _device(match["kind"], description)
        if match["far_guid"]:
            far = End(guid(match["far_guid"]), str(int(match["far_port"])))
            subnet.devices[far.device] = _device(match["far_kind"], match["far_description"])
            subnet.add(_wire(near, far, number, match))
    return to_topology(subnet)
