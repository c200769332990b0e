"""Standard output and error. A command ends with its own status even if their reader has gone."""

import errno
import io
import os
import sys
from typing import Any

_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)
"""A closed pipe, a closed socket, and a terminal that has hung up."""


class _Messages(io.FileIO):
    """Drops what cannot be written: a job must not end for want of a place for its progress."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class _Output(io.FileIO):
    """Drops what has no reader. Any other failure, such as a full disk, is raised once."""

    _failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._failed else super().write(data)
        except OSError as error:
            self._failed = True
            if error.errno not in _READER_GONE:
                raise OSError(error.errno, error.strerror, "standard output") from None
            return len(data)


def protect() -> None:
    """Replace the two streams, unless a program that calls us has done so."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout, _Output)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr, _Messages)


def reserve_standard_output() -> None:
    """Send what C libraries print to standard error: UCX's warnings would spoil the JSON."""
    if isinstance(getattr(getattr(sys.stdout, "buffer", None), "raw", None), _Output):
        sys.stdout = _as_text(_Output(os.dup(1), "w"), sys.stdout.encoding)
        os.dup2(2, 1)


def is_terminal() -> bool:
    """Tell whether standard output is on a screen. Open MPI gives ranks a terminal, wherever its own goes."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ


def _reopened(stream: Any, kind: type[io.FileIO]) -> io.TextIOWrapper:
    if stream is None:  # it was closed, as by `>&-`
        return _as_text(kind(os.devnull, "w"), "utf-8")
    stream.flush()
    return _as_text(kind(stream.fileno(), "w", closefd=False), stream.encoding)


def _as_text(file: io.FileIO, encoding: str) -> io.TextIOWrapper:
    # A name that the locale cannot spell must not lose the verdict.
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True)
