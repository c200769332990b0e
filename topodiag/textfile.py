"""Read a text file, however it was saved."""

import codecs
import re
from os import PathLike
from pathlib import Path

from topodiag.errors import InputError

MAX_BYTES = 256 * 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    try:
        text = _decode(data)
    except UnicodeDecodeError as error:
        problem = f"the file is cut short or is not valid {error.encoding.upper()}"
        raise InputError(problem, "save it again as UTF-8", path) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError("the file holds binary data", "give a text file", path, line)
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
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    start = data[:200]
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if start[offset::2].count(0) > 0.4 * len(start) and 0 not in start[1 - offset :: 2]:
            return data.decode(encoding)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # what Excel and Notepad call ANSI
