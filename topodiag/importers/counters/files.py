"""Load readings of counters in any format, recognised by content, and keep them in a run folder.

A run folder holds each tool's own output as `counters/NUMBER/NAME`, in the order of the numbers. A first line
`# topodiag reading {JSON}` adds what the tool does not say: the time, and which device had which LID.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, ValidationError

from topodiag.errors import InputError
from topodiag.hostrange import natural_key
from topodiag.importers.counters import counter_csv, ethernet, infiniband, mlxlink
from topodiag.importers.counters.order import in_order_taken, refuse_repeated_files, refuse_repeated_readings
from topodiag.importers.counters.reading import Port, Ports, Reading
from topodiag.textfile import read_text
from topodiag.topology.model import Topology

FORMATS = [
    infiniband.IBQUERYERRORS,
    infiniband.PERFQUERY,
    mlxlink.FORMAT,
    ethernet.FORMAT,
    counter_csv.FORMAT,
]
"""Tried in this order. A new format is a module that defines a `Format`, and a line here."""

READINGS_FOLDER = "counters"
VERSION = 1
_MARK = "# topodiag reading "
_SNIFFED = 2**18
_UNNAMED = Port("", "")
"""In a heading, this stands for any port whose host is not named."""


class Heading(BaseModel):
    """What is known of a stored reading besides the tool's output."""

    version: int = VERSION
    time: FiniteFloat | None = None
    begins_job: bool = False
    ports: list[tuple[Port, Port]] = []
    """Those that went by a LID or by the file's name, each with a name that does not change."""


def load_readings(paths: Iterable[Path], ports: Ports) -> list[Reading]:
    """Return the readings in files or folders, in the order given. None may be given twice."""
    by_path = [_load_files(path, ports) for path in paths]
    refuse_repeated_files([file for by_file in by_path for file in by_file])
    readings = [reading for by_file in by_path for reading in _joined(by_file.values())]
    refuse_repeated_readings(readings)
    return readings


def load_stored(path: Path, ports: Ports) -> list[Reading]:
    """Return one of a run folder's readings, whose files' names give their order."""
    return _joined(_load(file, ports) for file in _files(path))


def _load_files(path: Path, ports: Ports) -> dict[Path, list[Reading]]:
    """Return the readings of a file, or of a folder's files in the order taken."""
    by_file = {file: _load(file, ports) for file in _files(path)}
    if len(by_file) == 1 or all(read_text(file).startswith(_MARK) for file in by_file):
        return by_file  # a run folder's are numbered in order
    return in_order_taken(by_file, ports.count)


def stored_readings(folder: Path | None) -> list[Path]:
    """Return the readings that a run folder holds."""
    if folder is None or not (folder / READINGS_FOLDER).is_dir():
        return []
    own = (path for path in (folder / READINGS_FOLDER).iterdir() if not path.name.startswith("."))
    return sorted(own, key=lambda path: natural_key(path.name))


def next_reading(folder: Path) -> Path:
    """Return the place for a run folder's next reading."""
    numbers = (int(path.name) for path in stored_readings(folder) if path.name.isdecimal())
    return folder / READINGS_FOLDER / f"{max(numbers, default=0) + 1:03d}"


def store(path: Path, text: str, heading: Heading) -> None:
    """Write a tool's output under its heading."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{_MARK}{heading.model_dump_json()}\n{text}", encoding="utf-8")


def copy_readings(paths: Sequence[Path], topology: Topology, folder: Path) -> None:
    """Add readings to a run folder. Its topology has no LIDs, so each port that needs one is named anew."""
    ports = Ports(topology)
    for path in paths:
        place = next_reading(folder)
        for number, file in enumerate(_load_files(path, ports) if path.is_dir() else [path], 1):
            heading, text = _split(read_text(file), file)
            stable = dict(heading.ports)
            for port, name in _names(parse_readings(text, file), file, ports).items():
                if (port.device.startswith("lid ") or name != port) and (end := ports.find(name)):
                    stable.setdefault(port, Port(end.device, name.number))
            heading.ports = list(stable.items())
            store(place / (f"{number}-{file.name}" if path.is_dir() else file.name), text, heading)


def parse_readings(text: str, file: Path) -> list[Reading]:
    """Return the readings in a file's text, with their ports as the tool names them."""
    start = text[:_SNIFFED]
    for known in FORMATS:
        if (not known.sign or known.sign.search(start)) and (readings := known.read(text, file)):
            # One session on a host may have run both.
            return readings + ethernet.FORMAT.read(text, file) if known is mlxlink.FORMAT else readings
    said = re.search(r"^(?:-E-|ibwarn|\w+: iberror).{0,200}", start, re.M)
    problem = (
        f"the tool failed: {said[0]!r}" if said else "this is not a reading of counters, or it is cut short"
    )
    raise InputError(problem, _what_we_read(), file)


def _what_we_read() -> str:
    *others, last = (known.name for known in FORMATS)
    return f"give the output of {', '.join(others)}, or {last}"


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [f for f in (*path.glob("*"), *path.glob("*/*")) if f.is_file() and not f.name.startswith(".")]
    if not files:
        raise InputError("the folder holds no file", _what_we_read(), path)
    return sorted(files, key=lambda file: natural_key(str(file)))


def _split(text: str, file: Path) -> tuple[Heading, str]:
    if not text.startswith(_MARK):
        return Heading(), text
    first, _, rest = text.partition("\n")
    try:
        heading = Heading.model_validate_json(first.removeprefix(_MARK))
    except ValidationError:
        raise InputError("the reading's first line is damaged", "give an unchanged file", file, 1) from None
    if heading.version != VERSION:
        raise InputError(f"this topodiag reads readings of version {VERSION}", "upgrade topodiag", file, 1)
    return heading, f"\n{rest}"


def _load(file: Path, ports: Ports) -> list[Reading]:
    heading, text = _split(read_text(file), file)
    readings = parse_readings(text, file)
    names, stable = _names(readings, file, ports), dict(heading.ports)
    for reading in readings:
        reading.ports = {
            stable.get(port if port.device or port in stable else _UNNAMED, names[port]): values
            for port, values in reading.ports.items()
        }
        reading.time = heading.time if reading.time is None else reading.time
    readings[0].begins_job = heading.begins_job
    listed = [port for reading in readings for port in reading.ports]
    # A sweep of the fabric may rightly list only ports outside the topology, such as a storage host's.
    if listed and not readings[0].sweep and not any(map(ports.find, listed)):
        raise _unplaced(listed[0], readings[0], file)
    return readings


def _names(readings: Sequence[Reading], file: Path, ports: Ports) -> dict[Port, Port]:
    """Return each port by a name that the topology knows, which the file's name may have to complete."""
    names = {}
    for tool in dict.fromkeys(reading.tool for reading in readings):
        own = [reading for reading in readings if reading.tool == tool]
        listed = list(dict.fromkeys(port for reading in own for port in reading.ports))
        one_device = len({port.device for port in listed}) == 1
        for port in listed:
            found = port if ports.find(port) else None
            if not found and port.device.startswith("lid "):
                found = ports.in_file_name(file, port.number)
            elif not found and own[0].named_by_file:
                found = _from_title(port, ports, own[0].by_interface)
                if not found and (one_device or not port.device):
                    found = _from_file_name(port, file, ports, len(listed) == 1, own[0].by_interface)
            names[port] = found or port
    return names


def _from_title(port: Port, ports: Ports, by_interface: bool) -> Port | None:
    """Read a title such as `gpu1 eth0` or `leaf1.txt`, which stood for the machine, as a file's name."""
    if not re.search(r"[ /]|\.(?:txt|log|out|json)$", port.device):
        return None
    title = port.device.replace("/", " ")
    found = ports.in_file_name(title, port.number)
    return found or (ports.in_file_name(title) if by_interface else None)


def _from_file_name(port: Port, file: Path, ports: Ports, alone: bool, by_interface: bool) -> Port | None:
    """Take from the file's name what the command line leaves open, and nothing that contradicts it."""
    machine = ports.machine(port.device)
    if port.number and not machine and (found := ports.in_file_name(file, port.number)):
        completed = port._replace(device=found.device)
        if ports.find(completed):
            return completed
    named = ports.in_file_name(file) if alone and (port.bus_address or by_interface or not machine) else None
    end = named and ports.find(named)
    if not end or (machine and machine != end.device.partition("/")[0].lower()):
        return None
    is_other_port = port.bus_address and port.number and "/" not in end.device
    return None if is_other_port else named


def _unplaced(port: Port, reading: Reading, file: Path) -> InputError:
    tool, one_port = reading.tool, reading.by_interface or len(reading.ports) == 1
    if not port.device and not one_port:
        remedy = "name the file after its host or switch, such as leaf3.txt, and check the ports' names"
        return InputError(f"nothing says on which machine of the topology {tool} was read", remedy, file)
    if not port.device or port.bus_address or reading.by_interface:
        remedy = "name the file after a port of the topology, such as leaf3_17.txt or gpu007_mlx5_3.json"
        read = f" ({str(port)[:120]})" if port.device or port.bus_address else ""
        return InputError(f"{tool} does not say which port of the topology it read{read}", remedy, file)
    problem = (
        f"the topology has none of these ports, such as port {port.number[:40]!r} of {port.device[:80]!r}"
    )
    if port.device.startswith("lid "):
        remedy = (
            "give ibnetdiscover's own output as the topology, or name the file after the switch or its GUID"
        )
        return InputError(problem, remedy, file)
    remedy = "give this fabric's topology, with the same names and ports"
    if reading.named_by_file:
        remedy += ", or name the file after the host or switch"
    return InputError(problem, remedy, file)


def _joined(by_file: Iterable[Sequence[Reading]]) -> list[Reading]:
    """Make one sweep of those that were taken at the same time, one in each subnet."""
    readings = [reading for own in by_file for reading in own]
    sweeps = [(reading, reading.sweep) for reading in readings if reading.sweep]
    times = {reading.time for reading, _ in sweeps}
    if len(times) != 1 or None in times:
        return readings
    whole = replace(
        sweeps[0][0],
        ports={port: values for reading, _ in sweeps for port, values in reading.ports.items()},
        sweep=replace(sweeps[0][1], ports=sum(sweep.ports for _, sweep in sweeps)),
    )
    return [whole, *(reading for reading in readings if not reading.sweep)]
