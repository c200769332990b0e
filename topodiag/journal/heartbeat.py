"""Whether anyone is still at work on a run folder.

A process that is holds a lock on a small file there, and rewrites it every few seconds. The lock answers at
once, but many cluster file systems keep locks to one machine. For a reader elsewhere, the file's age answers.
"""

import fcntl
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

FORMAT = 1
JOB, SUPERVISOR = ".job-heartbeat", ".supervisor-heartbeat"
BEAT_S = 3.0
LATE_S = 5 * BEAT_S
GONE_S = 120.0
"""This leaves room for a slow file server, and for clocks that disagree."""
_SIZE_BYTES = 1024
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Heartbeat:
    """The latest sign of a process that is, or may well be, still there."""

    age_s: float
    trouble: str = ""
    """What it has been waiting for too long."""

    @property
    def late(self) -> bool:
        """Tell whether it has missed several beats."""
        return self.age_s > LATE_S


@contextmanager
def beating(folder: Path, name: str, trouble: Callable[[], str] = str) -> Iterator[None]:
    """Keep a heartbeat for the length of the block. Where none can be written, go on without."""
    path, done, kernel = folder / name, threading.Event(), _kernel()
    try:
        path.unlink(missing_ok=True)  # a process that hangs may still hold the lock of the old one
        file = path.open("wb", buffering=0)
    except OSError:
        yield
        return

    def write() -> None:
        state = {"format": FORMAT, "kernel": kernel, "trouble": trouble()[: _SIZE_BYTES // 4]}
        with suppress(OSError, ValueError):
            os.pwrite(file.fileno(), json.dumps(state).ljust(_SIZE_BYTES).encode(), 0)
            os.fsync(file.fileno())

    def keep_beating() -> None:
        while not done.wait(BEAT_S):
            write()

    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            kernel = None  # with no locks, readers on this machine must go by the age too
        write()
        thread = threading.Thread(target=keep_beating, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(BEAT_S)
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(file.fileno())):
                    path.unlink()


def read_heartbeat(folder: Path, name: str) -> Heartbeat | None:
    """Return the heartbeat of a job or of its supervisor; None if that has ended or died."""
    try:
        with (folder / name).open("rb") as file:
            age_s, text = time.time() - os.fstat(file.fileno()).st_mtime, file.read(2 * _SIZE_BYTES)
            locked = _is_locked(file.fileno())
    except OSError:
        return None
    try:
        state = json.loads(text)
        here, trouble = state["kernel"] is not None and state["kernel"] == _kernel(), str(state["trouble"])
    except (ValueError, KeyError, TypeError):
        here, trouble = False, ""
    alive = locked if here else age_s < GONE_S
    return Heartbeat(max(age_s, 0.0), trouble) if alive else None


def is_running(folder: Path) -> bool:
    """Tell whether a job is at work on a run, or a supervisor is about to start one."""
    return any(read_heartbeat(folder, name) for name in (JOB, SUPERVISOR))


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _kernel() -> str | None:
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return None
