"""The counter CSV, for any switch whose own format is not read: `time,device,port,counter,value`."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from os import PathLike

from topodiag.csvfile import find_table, parse_number
from topodiag.errors import InputError
from topodiag.importers.counters.reading import Format, Port, Reading
from topodiag.probe.counter_kinds import Kind, kind_of

_HEADER = "time,device,port,counter,value"
_COLUMNS = {
    "time": ("time", "timestamp"),
    "device": ("device", "switch"),
    "port": ("port", "interface"),
    "counter": ("counter", "metric"),
    "value": ("value",),
}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u202f])\d{3}(?:\1\d{3}){0,5}", re.A)
_NOT_READ = ("", "-", "n/a", "na", "nan", "null")
_TIMES = "write times such as 2027-01-05T10:00:00Z, or seconds"
_LATEST_S = 1e11
"""A larger number of seconds since the epoch is one of milliseconds, or of something finer."""


def _read(text: str, file: str | PathLike[str]) -> list[Reading]:
    """Return a reading for each time. Times that are words, such as `before`, are in the file's order."""
    table = find_table(text, file, _COLUMNS, _COLUMNS)
    if table is None:
        return []
    readings: list[Reading] = []
    by_time: dict[str, Reading] = {}
    for line, row in table.rows():
        if not (row["device"] and row["counter"]):
            raise InputError("this row lacks its device or its counter", f"fill in {_HEADER}", file, line)
        if row["value"].lower() in _NOT_READ:
            continue
        port, counter = Port(row["device"], re.sub(r"^(\d+)[.,]0$", r"\1", row["port"])), row["counter"]
        try:
            value, time = _value(row["value"], counter), _parse_time(row["time"])
        except InputError as error:
            raise error.at(file, line) from None
        reading = by_time.get(row["time"])
        if reading is None or reading.ports.get(port, {}).get(counter, value) != value:
            reading = by_time[row["time"]] = Reading(file, "CSV", time=time)
            readings.append(reading)
        reading.ports.setdefault(port, {})[counter] = value
    if not readings:
        raise InputError("the table holds no counter's value", f"add rows of {_HEADER}", file)
    times = [reading.time or 0 for reading in readings]
    if 40_000 < min(times) < max(times) < min(min(times) + 4, 60_000) and any(time % 1 for time in times):
        raise InputError("the times look like a spreadsheet's count of days", _TIMES, file)
    if any(reading.time is None for reading in readings):
        for reading in readings:
            reading.time = None
    return sorted(readings, key=lambda reading: reading.time or 0)


FORMAT = Format(f"a CSV with the header {_HEADER}", _read)


def _value(cell: str, counter: str) -> float:
    kind = kind_of(counter)
    if kind is not Kind.GAUGE and (re.fullmatch(r"\d{1,20}", cell, re.A) or _GROUPED.fullmatch(cell)):
        return int(re.sub(r"\D", "", cell))  # a count is whole, so 1.200 is 1200
    value = parse_number(cell.replace("−", "-"))
    if kind not in (None, Kind.GAUGE) and not 0 <= value <= 2**64:
        raise InputError(f"{cell[:40]!r} is not a count", "give the counter as the device shows it")
    return value


@lru_cache(maxsize=1024)
def _parse_time(text: str) -> float | None:
    """Return the seconds in a number, or since the epoch at an ISO 8601 time, which is UTC unless it says."""
    try:
        seconds = (
            float(re.sub(r"\D", "", text))
            if _GROUPED.fullmatch(text) and len(text) > 8
            else parse_number(text)
        )
    except InputError:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            if re.search(r"\d[/.-]\d+[/.-]\d|[a-z]{3}.*\b20\d\d\b|\d-[a-z]{3}-\d", text[:100], re.I):
                raise InputError(f"the date {text[:40]!r} is not ISO 8601", _TIMES) from None
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    while abs(seconds) > _LATEST_S:
        seconds /= 1000
    return seconds
