"""Where the log goes: to standard error under --verbose, and into the run folder of a job.

Modules write to `logging.getLogger(__name__)`: at DEBUG for each round, and at INFO for the rest.
Sites send the log to others, so it takes no command line and no variable that the journal would withhold.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from topodiag.messages import printable

LOG_FILE = "topodiag.log"

_package = logging.getLogger("topodiag")


class _Formatter(logging.Formatter):
    """One line for each message, timed in UTC like the result."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        clock = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        module = record.name.rpartition(".")[2]
        return f"{clock}.{int(record.msecs):03}Z {module}: {printable(record.message)}"


class _RunFolderHandler(logging.Handler):
    """Holds lines until `save`: the folder is made late, and a slow disk must not hold up a round."""

    def __init__(self) -> None:
        super().__init__()
        self.folder: Path | None = None
        self.lines: deque[str] = deque()
        self.setFormatter(_Formatter())

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record) + "\n")


_kept = _RunFolderHandler()


@contextmanager
def recording() -> Iterator[None]:
    """Collect the log of one command."""
    handlers, level = list(_package.handlers), _package.level
    _package.setLevel(logging.DEBUG)
    _package.addHandler(_kept)
    try:
        yield
    finally:
        _package.handlers = handlers
        _package.setLevel(level)
        _kept.folder = None
        _kept.lines.clear()
        _kept.setLevel(logging.NOTSET)


def show() -> None:
    """Print the log to standard error from now on."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    _package.addHandler(handler)


def keep_in(folder: Path) -> None:
    """Have `save` add the log, from its first line, to this run folder's."""
    _kept.folder = folder


def stop_keeping_rounds() -> None:
    """Leave each round's lines out of the run folder, where days of them would outgrow the journal."""
    _kept.setLevel(logging.INFO)


def save() -> None:
    """Write the lines that are waiting, if there is a run folder. A full disk loses them, and no more."""
    if _kept.folder and _kept.lines:
        lines = [_kept.lines.popleft() for _ in range(len(_kept.lines))]
        path = _kept.folder / LOG_FILE
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(lines)


@contextmanager
def timed(logger: logging.Logger, what: str) -> Iterator[None]:
    """Log how long a block took, if it finishes."""
    began = time.monotonic()
    yield
    logger.info("%s took %.3f s", what, time.monotonic() - began)
