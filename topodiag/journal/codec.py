"""Records to lines of JSON, and back."""

import json
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from topodiag.journal.columns import pack_floats, pack_ints, unpack_floats, unpack_ints
from topodiag.journal.latency import LatencyColumns
from topodiag.journal.notice import Notice
from topodiag.journal.records import CollectiveRound, End, Key, Launch, Notices, PairRound, Record, StepEnd

FORMAT = 1
JOURNAL_FILE = "journal.jsonl"
TOPOLOGY_FILE = "topology.yaml"
HEADER = json.dumps({"journal": "topodiag", "format": FORMAT}).encode() + b"\n"

_TYPES: dict[str, type] = {
    "launch": Launch,
    "pairs": PairRound,
    "collectives": CollectiveRound,
    "notices": Notices,
    "step-end": StepEnd,
    "end": End,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}
_LAST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
_INT_COLUMNS = ("src", "dst", "status")
_OPTIONAL_COLUMNS = ("latency", "queue_pairs")


def encode(record: Record) -> bytes:
    """Return a record's line."""
    line = {"record": _NAMES[type(record)], **_plain(record)}
    for name in _OPTIONAL_COLUMNS:
        if line.get(name, ()) is None:
            del line[name]
    return json.dumps(line, default=_plain, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes, n_endpoints: int) -> Record:
    """Return a line's record; raise ValueError if it is damaged."""
    try:
        stored = json.loads(line)
        kind = _TYPES[stored.pop("record")]
        record: Record = _pair_round(stored) if kind is PairRound else _adapter(kind).validate_python(stored)
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"not a record: {error!r}") from error
    if not 0 <= record.time < _LAST_TIME:
        raise ValueError("its time is no date")
    named = np.asarray(_endpoints_in(record))
    if len(named) and not 0 <= named.min() <= named.max() < n_endpoints:
        raise ValueError("it names an endpoint that the topology lacks")
    return record


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return pack_floats(value) if value.dtype.kind == "f" else pack_ints(value)
    if isinstance(value, np.generic):
        return value.item()
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(value)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _pair_round(stored: dict[str, Any]) -> PairRound:
    stored |= {name: unpack_ints(stored[name]) for name in (*_INT_COLUMNS, *stored.keys() & {"queue_pairs"})}
    stored |= {
        "key": Key(*map(int, stored["key"])),
        "time": float(stored["time"]),
        "gbytes_per_s": unpack_floats(stored["gbytes_per_s"]),
        "curve": tuple((int(size), unpack_floats(column)) for size, column in stored["curve"]),
        "paths": {path: unpack_ints(rows) for path, rows in stored["paths"].items()},
        "details": {int(row): str(text) for row, text in stored["details"].items()},
        "notices": _adapter(tuple[Notice, ...]).validate_python(stored["notices"]),
    }
    times = {name: unpack_floats(column) for name, column in stored.pop("latency", {}).items()}
    record = PairRound(**stored, latency=LatencyColumns(**times) if times else None)
    columns = (record.src, record.dst, record.status, record.gbytes_per_s, *(c for _, c in record.curve))
    optional = (*times.values(), stored.get("queue_pairs", record.src))
    if len(set(map(len, (*columns, *optional)))) > 1:
        raise ValueError("its columns differ in length")
    return record


def _endpoints_in(record: Record) -> Any:
    match record:
        case PairRound():
            return np.r_[record.src, record.dst]
        case Launch():
            return record.endpoints
        case CollectiveRound():
            return [endpoint for row in record.rows for endpoint in row.endpoints]
        case StepEnd():
            return [*record.counters, *record.gpu_celsius]
    return ()
