"""Read a text file, however it was saved: in any encoding, with any line endings, or pasted from a chat."""

import gc
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from charset_normalizer import from_bytes

from topodiag.errors import InputError

_log = logging.getLogger(__name__)
MAX_BYTES = 256 * 2**20

_ONE_BYTE = ["ascii", "utf_8", "cp1252", "latin_1"]
"""Excel and Notepad call cp1252 ANSI. Latin-1 takes any byte, so other code pages open too."""
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
"""Only for files with a zero byte, as ASCII has in these: a short host list can pass for Chinese."""
_PACKED = {
    b"\x1f\x8b": ("is compressed", "unpack it with gunzip"),
    b"PK\x03\x04": ("is a spreadsheet or a zip archive", "save the sheet as CSV, or unpack the archive"),
    b"\xd0\xcf\x11\xe0": ("is a spreadsheet", "save the sheet as CSV"),
}
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
_FENCE = re.compile(r"^```\w*+ *+$", re.M)


def read_text(path: str | PathLike[str], limit_bytes: int = MAX_BYTES) -> str:
    """Return a file's text with plain newlines and spaces, and no byte-order mark, colours or code fences."""
    data = _read_bytes(Path(path), limit_bytes)
    for start, (problem, remedy) in _PACKED.items():
        if data.startswith(start):
            raise InputError(f"the file {problem}", remedy, path)
    text = _decode(data)
    _log.info("read %s: %d bytes", Path(path).name, len(data))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        problem = "the file holds binary data, or is UTF-16 that is cut short"
        raise InputError(problem, "give a text file, saved as UTF-8", path, line)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = _FENCE.sub("", text) if "```" in text else text
    return _COLOUR.sub("", text.replace("\ufeff", "").replace("\xa0", " "))


def _read_bytes(path: Path, limit_bytes: int) -> bytes:
    too_large = InputError(f"the file is over {limit_bytes / 2**20:g} MiB", "check the path", path)
    try:
        if path.stat().st_size > limit_bytes:
            raise too_large
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)  # a pipe has no size to check beforehand
    except OSError as error:
        raise InputError(error.strerror or "cannot be read", "check the path", path) from None
    if len(data) > limit_bytes:
        raise too_large
    return data


def _decode(data: bytes) -> str:
    # The library's thresholds are off: they look for prose, and would refuse tables and fabric dumps.
    match = from_bytes(
        data,
        cp_isolation=_ONE_BYTE + _WIDE if 0 in data else _ONE_BYTE,
        threshold=math.inf,
        language_threshold=1,
        preemptive_behaviour=False,
    ).best()
    assert match is not None
    return str(match)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector while a large file is parsed or written: its passes would free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
