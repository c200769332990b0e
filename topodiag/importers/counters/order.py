"""The order in which readings were taken. In the wrong order, or with one twice, a rise would go unseen."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from topodiag.errors import InputError
from topodiag.importers.counters.reading import Port, Reading
from topodiag.probe.counter_kinds import gauge_of

_LEAST_GAP_S = 1.0
"""Files that were saved within this time of each other were probably copied or unpacked together."""
_IN_ORDER = "give each with its own --counters, in the order taken"
_ANEW = "give each reading once; a rise shows only between two that were taken at different times"


def in_order_taken(by_file: Mapping[Path, list[Reading]], n_ports: int) -> dict[Path, list[Reading]]:
    """Sort a folder's files by the times that they state, or else by when they were saved."""
    times = {
        file: file.stat().st_mtime if readings[0].time is None else readings[0].time
        for file, readings in by_file.items()
    }
    ordered = {file: by_file[file] for file in sorted(by_file, key=times.__getitem__)}
    for earlier, later in _successive((r for readings in ordered.values() for r in readings), n_ports):
        first, second = Path(earlier.file), Path(later.file)
        if first == second or (earlier.time is not None and later.time is not None):
            continue
        if times[second] - times[first] < _LEAST_GAP_S:
            why = "they state no time, and were saved at the same moment"
        elif _fell(earlier, later):
            why = "it was saved later, but has lower counts"
        else:
            continue
        raise InputError(f"cannot tell whether this was read after {first}: {why}", _IN_ORDER, second)
    return ordered


def _successive(readings: Iterable[Reading], n_ports: int) -> Iterator[tuple[Reading, Reading]]:
    """Yield each reading after the last before it in which the same tool read one of its ports."""
    latest: dict[tuple[str, Port | None], Reading] = {}
    for reading in readings:
        subjects: list[Port | None] = [*reading.ports, *([None] if reading.sweeps_fabric(n_ports) else [])]
        keys = [(reading.tool, subject) for subject in subjects]
        for earlier in {id(latest[key]): latest[key] for key in keys if key in latest}.values():
            yield earlier, reading
        latest |= dict.fromkeys(keys, reading)


def _fell(earlier: Reading, later: Reading) -> bool:
    """Tell whether a counter is lower in the later reading. A sweep leaves out those at 0."""
    return any(
        later.ports.get(port, {}).get(name, 0 if later.sweep else value) < value
        for port, counters in earlier.ports.items()
        for name, value in counters.items()
        if not gauge_of(name)
    )


def refuse_repeated_files(files: Iterable[Path]) -> None:
    """Refuse one file under two names. Its text cannot tell, since a healthy fabric reads the same twice."""
    seen = set()
    for file in files:
        status = file.stat()
        if (status.st_dev, status.st_ino) in seen:
            raise InputError("this reading is given twice", _ANEW, file)
        seen.add((status.st_dev, status.st_ino))


def refuse_repeated_readings(readings: Sequence[Reading]) -> None:
    """Refuse the copy of a reading that states its time."""
    seen = defaultdict[object, list[Reading]](list)
    for reading in (reading for reading in readings if reading.time is not None):
        alike = seen[reading.tool, reading.time, frozenset(reading.ports)]
        if same := next((other for other in alike if other.ports == reading.ports), None):
            raise InputError(f"this reading is given twice, also as {same.file}", _ANEW, reading.file)
        alike.append(reading)
