"""`iblinkinfo`: a line for each port, under a heading for each node or, with `--line`, whole in itself."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import NamedTuple

from topodiag.importers.wiring.infiniband import (
    Device,
    Kind,
    Subnet,
    guid,
    link_speed,
    looks_like_switch,
    to_topology,
)
from topodiag.importers.wiring.survey import End, Wire, numbered_lines
from topodiag.plurals import counted
from topodiag.topology.model import Topology

_FLAGS = re.I | re.A
SIGN = re.compile(r"^[ \t]*+[0-9][^\n]{0,200}?\[[ \d]{0,3}\] ?==\(", _FLAGS | re.M)

_HEADING = re.compile(r"(switch|ca|router)(?::\s*+|\s++(?=0x))(?:0x([0-9a-f]{16})\s*+)?(.*):", _FLAGS)
_NEAR = re.compile(r'(?:0x([0-9a-f]{16})\s++(?:"(.*)"\s++)?)?(\d++)\s++(\d{1,3})\[[ \d]*+\]\s*', _FLAGS)
_FAR = re.compile(
    r'\s*+(?:0x([0-9a-f]{16})\s++)?(\d++)\s++(\d{1,3})\[[ \d]*+\]\s*+"(.*)"\s*+\((.*)\)', _FLAGS
)
_NO_FAR = re.compile(r'\s*+(?:\[\s*\]\s*""\s*\(\s*\)|"port not available")', _FLAGS)
_RATE = re.compile(r"\s*(\d{1,2})x\s+(?:(\d{1,3})[.\d]*+ gbps( \(fdr10\))?)?", _FLAGS)
_GENERATIONS = {2: "SDR", 5: "DDR", 10: "QDR", 14: "FDR", 25: "EDR", 53: "HDR", 106: "NDR", 212: "XDR"}
"""By the whole Gb/s of a lane's signalling rate, which is what the tool prints."""
_KINDS: dict[str, Kind] = {"switch": "switch", "ca": "host", "router": "router"}
_MAX_ADAPTER_PORT = 4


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
    remark: str


def read(text: str, file: str | PathLike[str]) -> Topology:
    """Read either layout."""
    subnet = Subnet(file)
    rows = list(_rows(text, subnet))
    _add_devices(subnet, rows)
    owners: dict[object, set[str]] = defaultdict(set)
    for row in rows:
        owners[row.near, row.far].add(row.guid)
        owners[row.near.lid, row.near.description].add(row.guid)
    for row in rows:
        subnet.lids[End(row.guid, row.near.port)] = int(row.near.lid[:5])
        if row.far:
            far = row.far_guid or _far_device(subnet, row, row.far, owners)
            rate = _RATE.match(row.state)
            lanes = int(rate[1]) or None if rate else None
            generation = rate and ("FDR10" if rate[3] else _GENERATIONS.get(int(rate[2] or 0)))
            ends = End(row.guid, row.near.port), End(far, row.far.port)
            subnet.add(Wire(*ends, row.line, link_speed(lanes, generation), lanes))
    _note_states(subnet, rows)
    return to_topology(subnet)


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
            kind, digits, description = _KINDS[heading[1].lower()], near[1] or heading[2], heading[3]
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
    return "switch" if many or looks_like_switch(description) else "host"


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

    if slow := cables(row for row in rows if re.search(r"(?i)could be (4x|fdr10|[\d.]+ gbps)", row.remark)):
        subnet.notes.append(f"iblinkinfo says that both ends of {counted(slow, 'link')} could run faster.")
    if idle := cables(row for row in rows if re.search(r"(?i)init|armed", row.state)):
        subnet.notes.append(f"Up but not Active: {counted(idle, 'link')}. Is a subnet manager running?")
