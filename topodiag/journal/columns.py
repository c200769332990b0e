"""Columns of numbers as JSON: short ones readable, long ones packed."""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topodiag.arrays import Floats, Ints

PLAIN_ROWS = 64
MAX_ROWS = 2**24


def pack_ints(column: Ints) -> list[int] | str:
    """Store differences, which are mostly equal in a column of endpoints."""
    if len(column) <= PLAIN_ROWS:
        return [int(value) for value in column]
    return _pack(np.diff(np.asarray(column, np.int64), prepend=0).astype("<i4"))


def unpack_ints(stored: list[int] | str) -> Ints:
    """Undo `pack_ints`."""
    if isinstance(stored, str):
        return np.cumsum(_unpack(stored).view("<i4"), dtype=np.int32)
    return np.array(stored, np.int32).reshape(len(stored))


def pack_floats(column: Floats) -> list[float] | str:
    """Store long columns in single precision, far finer than any measurement."""
    if len(column) <= PLAIN_ROWS:
        return [float(value) for value in column]
    return _pack(np.ascontiguousarray(column, "<f4"))


def unpack_floats(stored: list[float] | str) -> Floats:
    """Undo `pack_floats`."""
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
