"""Cut sheets: tables with a row for each cable, from a CSV or from the sheets of an .xlsx workbook.

Headings and cells may be spelt as people, UFM, NetBox, NetQ, SONiC or Arista AVD spell them.
"""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from topodiag.csvfile import Columns, Table, find_table, heading_key, parse_number
from topodiag.errors import InputError
from topodiag.hostrange import abridge_set
from topodiag.importers.wiring.infiniband import IN_SWITCH, MANAGED_SWITCH, NIC_NAME, switch_name
from topodiag.importers.wiring.survey import NOTHING, Plan, Wire, is_device, plan_topology
from topodiag.messages import counted
from topodiag.topology.model import Port, Topology, check_count
from topodiag.units import parse_speed

_MOST_PARALLEL = 1024
_LEAST_MBITS = 10_000
"""No cable carries this many Gb/s, so a bare number this large is in Mb/s."""
_MANAGEMENT_PORT = re.compile(r"(?:ilo|i?drac|bmc|ipmi|mgmt|management|console)\d*", re.I)
_APPLIANCE = re.compile(r"firewall|load.?balancer|pdu|access.?point|printer|camera|phone", re.I)
_OTHER_USE = re.compile(r"mgmt|management|oob|power|serial|console", re.I)

_SIDES = {
    "a": "a 1 start source src from local near sidea aside enda aend terminationa",
    "b": "b z 2 end destination dest dst to remote far peer target neighbor neighbour terminationb "
    "sideb bside sidez zside endb bend zend",
}
_PARTS = {
    "": "device devicename host hostname node nodename switch system systemname",
    "_port": "port portname portnumber interface intf nic termination hcaport",
    "_rack": "rack cabinet",
    "_slot": "slot tray",
    "_address": "ip ipaddress address portip interfaceip",
    "_role": "type role devicetype devicerole",
}
_SPEEDS = ("speed", "bandwidth", "rate", "linkspeed", "portspeed", "activespeed")
_SPEED_UNITS = ("", "g", "gbs", "gbps", "gbits", "gbe", "mbs", "mbps", "mbits")
_SHARED = {
    "speed": {n + u for n in _SPEEDS for u in _SPEED_UNITS},
    "width": {"width", "activewidth", "linkwidth"},
    "enabled": {"nodeinterfaceenabled"},
    "state": {"state"},
    "use": {"linktype"},
    "label": {"label", "cablelabel"},
    "label#2": {"label#2"},  # where each end has one, the first stands for the cable
    "count": {"count", "qty", "quantity", "cables"},
    "id": {"cable", "cableid", "cableno", "cablenumber"},
    # Headings with no side belong to the device on their left.
    **{f"{part}{n}": {f"{part}{n}"} for part in ("port", "rack") for n in ("", "#2")},
    **{f"slot{n}": {f"slot{n}", f"tray{n}"} for n in ("", "#2")},
}

_NUMBERED = re.compile(r"(?:port ?)?(\d{1,4})[.,]0|port ?(\d[\d/]*)", re.I)
_BLADE = re.compile(r"blade ?(\d{1,2})[_ ]port ?(\d)/(\d{1,3})", re.I)
_NIC_PORT = re.compile(r"(.+?)/p?([12])", re.I)
_SUBINTERFACE = re.compile(r"(ethernet\d[\d/]*)\.\d+", re.I)
_DATE = re.compile(
    r"\d{4}-\d\d-\d\d.*|\d\d?[-. ]+(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:-\d+)?", re.I
)

MAX_UNPACKED_BYTES = 64 * 2**20
MAX_CELLS = 2_000_000
_MERGED = re.compile(rb"mergeCell\s+ref=.([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})")
_SMALLER = "copy the cables to a workbook of their own, or save them as CSV"


class Socket(NamedTuple):
    """One end of a cable, by the names that the fabric itself uses."""

    device: str
    port: str
    is_host: bool | None = None
    """None where the spelling does not show it."""
    chassis: str | None = None
    """The modular switch of which `device` is one chip."""


class _Row(NamedTuple):
    """A row that stands for one cable or more."""

    line: int
    cells: Mapping[str, str]
    sockets: Mapping[str, Socket]
    """By side: `a` and `b`."""
    n_cables: int
    gbytes_per_s: float | None


def read(
    tables: Sequence[Table], file: str | PathLike[str], needs_hosts: bool, notes: Sequence[str] = ()
) -> Topology:
    """Read the tables of one file as one fabric."""
    plan, left_out, unitless = Plan(file, notes=list(notes)), Counter[str](), False
    for table in tables:
        if {"round", "gbs"} <= set(map(heading_key, table.headings)):
            remedy = "give them to `topodiag analyze`"
            raise InputError("these are measurements, not cables", remedy, table.file)
        rows = _with_slots(list(_rows(table, left_out)))
        namesakes = _namesakes(rows)
        for row in rows:
            try:
                _add(plan, table, row, namesakes)
            except InputError as error:
                raise error.at(table.file, row.line) from None
            unitless |= row.gbytes_per_s is None and row.cells.get("speed", "").lower() not in NOTHING
        if namesakes:
            which = abridge_set(namesakes)
            plan.notes.append(f"Kept apart: several racks have a device called {which}. Each is RACK-NAME.")
        _check_last_row(table)
    plan.notes += [f"Left out: {counted(count, 'row')} {reason}." for reason, count in left_out.items()]
    if unitless:
        plan.notes.append("Speeds have no unit. Write 400G, or head the column `Speed (Gb/s)`.")
    return plan_topology(plan, needs_hosts)


def _rows(table: Table, left_out: Counter[str]) -> Iterator[_Row]:
    """Yield the rows that are cables of the fabric, and count the others by their reason."""
    sides = _sides_of_bare_headings(table)
    for line, cells in table.rows():
        cells |= {ours: cells[bare] for bare, ours in sides.items()}
        try:
            if reason := _why_no_cable(cells):
                left_out[reason] += 1
            elif count := _count_cables(cells):
                sockets = {side: _read_socket(cells[side], cells.get(f"{side}_port", "")) for side in "ab"}
                yield _Row(line, cells, sockets, count, _speed(cells, table))
            else:
                left_out["with no device at one end"] += 1
        except InputError as error:
            raise error.at(table.file, line) from None


def _why_no_cable(cells: Mapping[str, str]) -> str | None:
    if cells.get("enabled", "").lower() == "false" or cells.get("state", "").lower() == "disabled":
        return "whose port is disabled"
    ports = (cells.get(side + part, "") for side in "ab" for part in ("_port", "_slot"))
    if _OTHER_USE.fullmatch(cells.get("use", "")) or any(map(_MANAGEMENT_PORT.fullmatch, ports)):
        return "of management, console or power cables"
    if any(_APPLIANCE.fullmatch(cells.get(f"{side}_role", "")) for side in "ab"):
        return "of firewalls and other appliances"
    if IN_SWITCH.search(cells["a"]) or IN_SWITCH.search(cells["b"]):
        return "of SHARP aggregation nodes"
    return None


def _with_slots(rows: Sequence[_Row]) -> list[_Row]:
    """Put the slot into the ports of the devices on which a port's number alone is in several slots."""
    slots: dict[tuple[Socket, str], set[str]] = defaultdict(set)
    for row in rows:
        for side, socket in row.sockets.items():
            if socket.port and (slot := row.cells.get(f"{side}_slot")):
                slots[socket, row.cells.get(f"{side}_rack", "")].add(slot)
    slotted = {socket.device for (socket, _), its in slots.items() if len(its) > 1}

    def with_slot(row: _Row, side: str) -> Socket:
        socket, slot = row.sockets[side], row.cells.get(f"{side}_slot")
        return socket._replace(port=f"{slot}-{socket.port}") if slot and socket.device in slotted else socket

    return [row._replace(sockets={side: with_slot(row, side) for side in "ab"}) for row in rows]


def _namesakes(rows: Sequence[_Row]) -> set[str]:
    """Return the names, such as `Server 1`, that start again in each rack: one port is in several."""
    racks: dict[Socket, set[str]] = defaultdict(set)
    for row in rows:
        for side, socket in row.sockets.items():
            if socket.port and (rack := row.cells.get(f"{side}_rack")):
                racks[socket].add(rack.casefold())
    ports = Counter(socket.device for socket in racks)
    repeated = Counter(socket.device for socket, its in racks.items() if len(its) > 1)
    # One such port among many is a slip in a row, and is refused as a port with two cables.
    return {device for device, count in repeated.items() if 2 * count > ports[device]}


def _add(plan: Plan, table: Table, row: _Row, namesakes: set[str]) -> None:
    def end(side: str) -> Port:
        socket, rack = row.sockets[side], row.cells.get(f"{side}_rack")
        name = f"{rack}-{socket.device}" if rack and socket.device in namesakes else socket.device
        found = plan.end(name, socket.port, row.line)
        plan.set_role(found.device, row.cells.get(f"{side}_role", ""))
        if heading_key(table.headings[table.places[side]]) in ("switch", "switchname", "leaf", "leafswitch"):
            plan.is_host[found.device] = False
        elif socket.is_host is not None:
            plan.is_host[found.device] = socket.is_host
        if socket.chassis:
            plan.chassis[found.device] = plan.device(socket.chassis)
        if rack:
            plan.racks[found.device] = rack
        if address := row.cells.get(f"{side}_address"):
            plan.addresses[found].append(address)
        return found

    check_count(len(plan.wires) + row.n_cables, "cables")
    label = (row.cells.get("label") or row.cells.get("id", ""))[:255] or None
    wire = Wire(end("a"), end("b"), row.line, row.gbytes_per_s, label=label)
    for _ in range(row.n_cables):
        plan.add(wire)


def _count_cables(row: Mapping[str, str]) -> int:
    """Return how many cables a row stands for: none if it is a spare port."""
    has_port = [row.get(f"{side}_port", "").lower() not in NOTHING for side in "ab"]
    if not (row["a"] and row["b"]) and all(has_port):
        raise InputError("a port has no device", "name it in every row; a merged cell is saved only once")
    if not (is_device(row["a"]) and is_device(row["b"])):
        return 0
    count = parse_number(row.get("count") or "1")
    if not count.is_integer() or not 0 <= count <= _MOST_PARALLEL or (count > 1 and any(has_port)):
        raise InputError(f"this row cannot stand for {count:g} cables", "give each cable a row and ports")
    return int(count)


def _sides_of_bare_headings(table: Table) -> dict[str, str]:
    left, right = sorted("ab", key=table.places.__getitem__)
    sides: dict[str, str] = {}
    for part in "port", "rack", "slot":
        if f"{part}#2" in table.places:
            sides |= {part: f"{left}_{part}", f"{part}#2": f"{right}_{part}"}
        elif part == "port" and len(lacking := [s for s in "ab" if f"{s}_port" not in table.places]) == 1:
            sides |= {part: f"{lacking[0]}_port"} if part in table.places else {}
        elif part in table.places:
            sides[part] = f"{right if table.places[part] > table.places[right] else left}_{part}"
    return {bare: ours for bare, ours in sides.items() if ours not in table.places}


def _check_last_row(table: Table) -> None:
    """Refuse a last row that stops, with no line end, before the columns that we read."""
    last = table.text.rpartition("\n")[2]
    if table.delimiter in last and last.count(table.delimiter) < max(table.places.values()):
        line = table.header_line + table.text.count("\n")
        raise InputError("the file is cut short in this row", "save the whole sheet again", table.file, line)


def _speed(cells: Mapping[str, str], table: Table) -> float | None:
    """Return a row's speed. A bare number takes its unit from the heading, where that has one."""
    cell, width = cells.get("speed", ""), cells.get("width", "")
    if re.fullmatch(r"(?i)\d+x [a-z]dr", f"{width} {cell}"):
        return parse_speed(f"{width} {cell}")
    if cell.lower() in NOTHING:
        return None
    if re.fullmatch(r"\d{1,3}([,. ]000)+", cell):
        cell = re.sub(r"\D", "", cell)
    if not re.fullmatch(r"[\d.,]+([Ee][+-]?\d+)?", cell):
        # In `400G NDR` or `HDR (100G)`, the rate says more than the generation.
        rate = re.sub(r"(?i)\b[a-z]dr\b|[()]", "", cell).strip()
        return parse_speed((rate if re.match(r"\d[\d.,]*+ ?[GgMm]", rate) else cell).replace(",", "."))
    number, heading = parse_number(cell), table.headings[table.places["speed"]]
    if unit := re.search(r"(?i)[gm](?:b(?:it)?(?:/s|ps|e))?(?=\W*$)", heading):
        return parse_speed(f"{number:f} {unit[0].replace('BPS', 'bps')}")
    from_sonic = heading_key(table.headings[table.places["a"]]) == "startdevice"
    return parse_speed(f"{number:f}M") if from_sonic or number >= _LEAST_MBITS else None


# Headings


def _both_ways(sides: str, nouns: str) -> set[str]:
    return {key for s in sides.split() for n in nouns.split() for key in (s + n, n + s)}


def _heading_styles() -> Iterable[Columns]:
    """Yield the ways in which sheets name the two ends."""
    sided = {side + part: _both_ways(_SIDES[side], _PARTS[part]) for side in _SIDES for part in _PARTS}
    sided["a"].add("fieldsstartdevice")  # UFM's `#Fields:StartDevice`
    names = {side: _both_ways(words, "name") for side, words in _SIDES.items()}
    bare = {side: set(words.split()) - {"1", "2"} for side, words in _SIDES.items()}
    # NetBox has `side_a_device` for the device and `side_a_name` for its port.
    yield _SHARED | sided | {f"{side}_port": sided[f"{side}_port"] | names[side] for side in _SIDES}
    yield _SHARED | sided | names
    yield _SHARED | sided | bare
    yield (
        _SHARED | sided | {"b": sided["b"] | bare["b"], "a": {"device", "hostname"}, "a_port": {"interface"}}
    )
    # UFM's ports, NetQ's neighbours and AVD's topology name only the far side.
    near = {
        "a": {"system", "systemname", "node", "nodename", "device", "devicename", "hostname"},
        "a_port": {"interface", "nodeinterface", "portname", "ifname"},
        "a_role": {"type", "nodetype", "devicetype"},
        "a_address": {"ipaddress", "nodeipaddress", "leafipaddress"},
    }
    yield _SHARED | sided | near
    hosts = {"host", "hostname", "node", "server"}
    switches = {"switch", "switchname", "leaf", "leafswitch"}
    nics = {
        "nic",
        "hca",
        "rail",
        "interface",
        *(host + n for host in hosts for n in ("port", "nic", "interface")),
    }
    yield _SHARED | {"a": hosts, "b": switches, "a_port": nics, "b_port": {"switchport", "leafport"}}
    for device in "device", "name", "hostname":
        ports = {"a_port": {"interface", "hcaport"}, "b_port": {"interface#2"}}
        yield _SHARED | {"a": {device}, "b": {f"{device}#2"}} | ports


def find_sheet(text: str, file: str | PathLike[str]) -> Table | None:
    """Return the table of cables, if the text has one."""
    tables: list[Table] = []
    errors = []
    for columns in _heading_styles():
        try:
            tables += filter(None, [find_table(text, file, columns, ("a", "b"))])
        except InputError as error:
            errors.append(error)
    if errors and not tables:
        raise errors[0]
    # A row of titles such as `Source,,Destination` fits too, but with fewer columns than the header below it.
    return max(tables, key=lambda table: len(table.places), default=None)


# Device and port cells


def _read_socket(device: str, port: str) -> Socket:
    """Return the end that two cells describe. Either may repeat a part of the other."""
    if _DATE.fullmatch(port):
        remedy = "a spreadsheet changed a port such as 1/2; format the column as text and type it again"
        raise InputError(f"the port {port[:40]!r} is a date", remedy)
    if port.casefold().startswith(f"{device} ".casefold()):
        port = port[len(device) :].strip()
    elif port and device.casefold().endswith(f" {port}".casefold()) and not port.isdecimal():
        device = device[: -len(port)].strip()
    if blade := _BLADE.fullmatch(port):
        chip = switch_name(f"MF0;{device}:/L{int(blade[1]):02}/U{blade[2]}")
        return Socket(chip, str(int(blade[3])), False, device)
    if numbered := _NUMBERED.fullmatch(port):  # spreadsheets turn 12 into 12.0
        port = numbered[1] or numbered[2]
    elif vlan := _SUBINTERFACE.fullmatch(port):
        port = vlan[1]
    if MANAGED_SWITCH.match(device):
        return Socket(switch_name(device), port, False)
    host, _, nic = device.rpartition(" ")
    if host and NIC_NAME.fullmatch(nic) and port in ("", "1", "2", nic):  # a node description
        return Socket(host.strip(), _nic_port(nic, port), True)
    if (found := _NIC_PORT.fullmatch(port)) and NIC_NAME.fullmatch(found[1]):
        port = _nic_port(found[1], found[2])
    return Socket(device, port)


def _nic_port(nic: str, port: str) -> str:
    return f"{nic}:2" if port == "2" else nic


# Workbooks


class Sheet(NamedTuple):
    """A worksheet, with a line of `text` for each of its rows."""

    name: str
    text: str
    hidden: bool


def is_workbook(path: Path) -> bool:
    """Tell an .xlsx file from other archives, whatever its name."""
    try:
        if not path.is_file():
            return False
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def read_sheets(path: Path) -> list[Sheet]:
    """Return every sheet. A formula gives its last result, and each cell of a merged range its value."""
    import openpyxl  # takes a tenth of a second, which no other input should cost

    try:
        with (
            zipfile.ZipFile(path) as archive,
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),  # of styles that it drops
        ):
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"the workbook unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB", _SMALLER)
            # Unless it is read-only, openpyxl makes an object of every cell, even an empty one.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            return [
                Sheet(sheet.title, _as_csv(sheet, archive), sheet.sheet_state != "visible")
                for sheet in workbook.worksheets
            ]
    except InputError as error:
        raise error.at(path) from None
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        problem = f"the workbook is damaged ({str(error)[:80]})"
        raise InputError(problem, "save it again, or save its sheet as CSV", path) from None


def _as_csv(sheet: Any, archive: zipfile.ZipFile) -> str:
    cells = _filled_cells(sheet)
    _unmerge(cells, archive.read(sheet._worksheet_path))  # a read-only sheet does not list its merged cells
    columns = range(1, max((max(row, default=0) for row in cells.values()), default=0) + 1)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [cells[row].get(column, "") for column in columns] if row in cells else []
        for row in range(1, max(cells, default=0) + 1)
    )
    return text.getvalue()


def _filled_cells(sheet: Any) -> dict[int, dict[int, str]]:
    """Return the text of each cell that has any, by row and column."""
    sheet.reset_dimensions()  # the size that a sheet states may be wrong
    cells, width = {}, 0
    for row, values in enumerate(sheet.iter_rows(values_only=True), 1):
        width = max(width, len(values))
        if values and row * width > MAX_CELLS:
            raise InputError(f"the workbook's sheets span more than {MAX_CELLS:,} cells", _SMALLER)
        if filled := {i: " ".join(str(v).split()) for i, v in enumerate(values, 1) if v is not None}:
            cells[row] = filled
    return cells


def _unmerge(cells: dict[int, dict[int, str]], xml: bytes) -> None:
    """Give a merged range's text to its first column alone: across columns, it is a title or a comment."""
    from openpyxl.worksheet.cell_range import CellRange

    ranges = [CellRange(ref.decode()) for ref in _MERGED.findall(xml)]
    if sum(each.size["rows"] * each.size["columns"] for each in ranges) > MAX_CELLS // 10:
        raise InputError(f"the workbook merges more than {MAX_CELLS // 10:,} cells", _SMALLER)
    for merged in ranges:
        text = cells.get(merged.min_row, {}).get(merged.min_col, "")
        for row, column in merged.cells:
            cells.setdefault(row, {})[column] = text if column == merged.min_col else ""
