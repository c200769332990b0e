"""Records to lines of JSON, and back. Short columns of numbers stay readable, and long ones are packed."""

import base64
import json
import zlib
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from topodiag.arrays import Floats, Ints
from topodiag.journal.records import (
    CollectiveRound,
    End,
    Key,
    LatencyColumns,
    Launch,
    Notice,
    Notices,
    PairRound,
    Record,
    StepEnd,
)
from topodiag.topology.traceroutes import COLUMNS, SILENT, Traceroutes, by_value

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
_OPTIONAL_COLUMNS = ("latency", "queue_pairs", "source_ports", "traces")

_TRACES_FORMAT = 1

_PLAIN_ROWS = 64
MAX_ROWS = 2**24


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
        return _pack_floats(value) if value.dtype.kind == "f" else _pack_ints(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Traceroutes):
        stored = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"format": _TRACES_FORMAT, **stored, "answers": list(value.answers.T)}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return dict(value)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _pair_round(stored: dict[str, Any]) -> PairRound:
    by_row = stored.keys() & {"queue_pairs", "source_ports"}
    stored |= {name: _unpack_ints(stored[name]) for name in (*_INT_COLUMNS, *by_row)}
    if "traces" in stored:
        stored["traces"] = _traceroutes(stored["traces"])
    stored |= {
        "key": Key(*map(int, stored["key"])),
        "time": float(stored["time"]),
        "gbytes_per_s": _unpack_floats(stored["gbytes_per_s"]),
        "curve": tuple((int(size), _unpack_floats(column)) for size, column in stored["curve"]),
        "paths": {path: _unpack_ints(rows) for path, rows in stored["paths"].items()},
        "details": {int(row): str(text) for row, text in stored["details"].items()},
        "notices": _adapter(tuple[Notice, ...]).validate_python(stored["notices"]),
    }
    times = {name: _unpack_floats(column) for name, column in stored.pop("latency", {}).items()}
    record = PairRound(**stored, latency=LatencyColumns(**times) if times else None)
    columns = (record.src, record.dst, record.status, record.gbytes_per_s, *(c for _, c in record.curve))
    optional = (*times.values(), *(stored[name] for name in by_row))
    if len(set(map(len, (*columns, *optional)))) > 1:
        raise ValueError("its columns differ in length")
    return record


def _traceroutes(stored: dict[str, Any]) -> Traceroutes:
    if stored["format"] != _TRACES_FORMAT:
        raise ValueError("its traces have a later format")
    columns = {name: _unpack_ints(stored[name]) for name in COLUMNS}
    answers = np.column_stack([_unpack_ints(column) for column in stored["answers"]])
    addresses, length = by_value(set(map(str, stored["addresses"]))), columns["length"]
    if (
        {len(column) for column in columns.values()} != {len(answers)}
        or not SILENT <= answers.min() <= answers.max() < len(addresses)
        or not 0 <= length.min() <= length.max() <= answers.shape[1] + 1
    ):
        raise ValueError("its traces do not fit together")
    transport, again = str(stored["transport"]), bool(stored["again"])
    return Traceroutes(**columns, answers=answers, addresses=addresses, transport=transport, again=again)


def _endpoints_in(record: Record) -> Any:
    match record:
        case PairRound(traces=Traceroutes() as traces):
            return np.r_[record.src, record.dst, traces.src, traces.dst]
        case PairRound():
            return np.r_[record.src, record.dst]
        case Launch():
            return record.endpoints
        case CollectiveRound():
            return [endpoint for row in record.rows for endpoint in row.endpoints]
        case StepEnd():
            return [*record.counters, *record.gpu_celsius]
    return ()


def _pack_ints(column: Ints) -> list[int] | str:
    """Store differences, which are mostly equal in a column of endpoints."""
    if len(column) <= _PLAIN_ROWS:
        return [int(value) for value in column]
    return _pack(np.diff(np.asarray(column, np.int64), prepend=0).astype("<i4"))


def _unpack_ints(stored: list[int] | str) -> Ints:
    """Undo `_pack_ints`."""
    if isinstance(stored, str):
        return np.cumsum(_unpack(stored).view("<i4"), dtype=np.int32)
    return np.array(stored, np.int32).reshape(len(stored))


def _pack_floats(column: Floats) -> list[float] | str:
    """Store long columns in single precision, far finer than any measurement."""
    if len(column) <= _PLAIN_ROWS:
        return [float(value) for value in column]
    return _pack(np.ascontiguousarray(column, "<f4"))


def _unpack_floats(stored: list[float] | str) -> Floats:
    """Undo `_pack_floats`."""
    if isinstance(stored, str):
        return _unpack(stored).view("<f4").astype(float)
    return np.array(stored, float).reshape(len(stored))


def _pack(words: NDArray[Any]) -> str:
    # The high bytes of neighbouring values are alike, so each byte position is stored together.
    return base64.b64encode(zlib.compress(words.view(np.uint8).reshape(-1, 4).T.tobytes())).decode()


def _unpack(text: str) -> NDArray[np.uint8]:
    stream = zlib.decompressobj()
    try:
        raw = stream.decompress(base64.b64decode(text, validate=True), 4 * MAX_ROWS)
    except zlib.error as error:
        raise ValueError(str(error)) from error
    if not stream.eof:
        raise ValueError("a packed column is cut short or too long")
    return np.frombuffer(raw, np.uint8).reshape(4, -1).T.flatten()
