"""Write a run folder: one writer at a time, and every record on disk before the next round."""

import errno
import fcntl
import itertools
import mmap
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from topodiag.errors import DISK_FULL, InputError
from topodiag.journal.codec import HEADER, JOURNAL_FILE, TOPOLOGY_FILE, encode
from topodiag.journal.reader import is_run_folder, open_run
from topodiag.journal.records import Record, Run
from topodiag.topology.model import Topology
from topodiag.topology.tables import TABLES_FILE, save_tables
from topodiag.topology.write import dump_topology

RUNS_FOLDER = Path("topodiag-runs")
_DRAFT = ".journal.new"
_LOCK_TRIES, _LOCK_PAUSE_S = 10, 0.5


class InUse(InputError):
    """Another process is writing the journal."""


class JournalError(InputError):
    """A record could not be written. Those before it are whole."""

    @property
    def disk_is_full(self) -> bool:
        """Tell whether that was for want of space, or of quota."""
        return isinstance(self.__cause__, OSError) and self.__cause__.errno in DISK_FULL


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "free some space, or give --out another disk"
        raise JournalError(f"cannot be written: {error.strerror}", remedy, folder) from error


def new_folder(out: Path | None) -> Path:
    """Return `out`, or else make a folder that no other run has."""
    if out is not None:
        return out
    stamp = time.strftime("%Y%m%d-%H%M%S")
    RUNS_FOLDER.mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = RUNS_FOLDER / (stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def check_unused(folder: Path, *names: str) -> None:
    """Refuse to begin a run in a folder that has something else under a name which the run will take."""
    for path in () if is_run_folder(folder) else (folder / name for name in names):
        if any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size:
            raise InputError("exists, and the run would take it for its own", "choose another --out", path)


def save_run(run: Run, folder: Path) -> Run:
    """Store a run that came from elsewhere, and return it as stored."""
    with Journal.create(folder, run.topology) as journal:
        for record in run.records():
            journal.append(record, sync=False)
    return open_run(folder)


class Journal:
    """A locked, open journal."""

    def __init__(self, folder: Path, name: str = JOURNAL_FILE) -> None:
        self.folder = folder
        self._file = (folder / name).open("a+b", buffering=0)
        self._diversion: list[Record] | None = None
        self._length = 0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some cluster file systems have no locks. `append` still notices a second writer.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self._file.close()
                raise self._in_use() from None

    @classmethod
    def create(cls, folder: Path, topology: Topology) -> Self:
        """Start a run in a folder that holds none."""
        text, stored = dump_topology(topology), folder / TOPOLOGY_FILE
        folder.mkdir(parents=True, exist_ok=True)
        if not is_run_folder(folder) and stored.exists() and stored.read_bytes() != text.encode():
            raise InputError("would be overwritten by the run's own copy", "choose another --out", stored)
        check_unused(folder, TABLES_FILE)
        journal = cls(folder)
        try:
            if journal._holds_a_record():
                remedy = "choose another --out, or continue a burn-in with --resume"
                raise InputError("already holds a run", remedy, folder)
            with _writing(folder), stored.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
                save_tables(topology.tables, folder)
                journal._file.truncate(0)
                journal._write(HEADER)
        except BaseException:
            journal._file.close()
            raise
        return journal

    @classmethod
    def reopen(cls, folder: Path) -> Self:
        """Continue a run after its last whole record."""
        open_run(folder)
        journal = cls(folder)
        with mmap.mmap(journal._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            journal._length = content.rfind(b"\n") + 1
        journal._file.truncate(journal._length)
        return journal

    @classmethod
    def take_over(cls, folder: Path) -> Self:
        """Continue a run whose job is known to be over, though a hung or dead host may still hold its lock.

        The journal is then replaced by a copy, so that the old writer can do no harm if it wakes.
        """
        for _ in range(_LOCK_TRIES):
            with suppress(InUse):
                return cls.reopen(folder)
            time.sleep(_LOCK_PAUSE_S)
        with _writing(folder):
            draft = Path(shutil.copyfile(folder / JOURNAL_FILE, folder / _DRAFT))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(folder / JOURNAL_FILE)
        return cls.reopen(folder)

    def rewrite(self, lines: Iterable[bytes]) -> None:
        """Replace all that follows the header, in one step."""
        draft = self.folder / _DRAFT
        with _writing(self.folder):
            draft.unlink(missing_ok=True)
            with Journal(self.folder, _DRAFT) as new:
                for line in itertools.chain([HEADER], lines):
                    new._write(line)
                os.fsync(new._file.fileno())
                draft.replace(self.folder / JOURNAL_FILE)
                self._file, new._file, self._length = new._file, self._file, new._length

    @contextmanager
    def diverted(self, records: list[Record]) -> Iterator[None]:
        """Have `append` add to a list, and not to the file."""
        self._diversion = records
        try:
            yield
        finally:
            self._diversion = None

    def append(self, record: Record, sync: bool = True) -> None:
        """Add a record."""
        if self._diversion is not None:
            self._diversion.append(record)
            return
        with _writing(self.folder):
            whole = self._length
            try:
                self._write(encode(record))
            except OSError:  # half a line would spoil the next, which may be short enough to fit
                self._length = self._file.truncate(whole)
                raise
            if sync:
                os.fsync(self._file.fileno())

    def _write(self, line: bytes) -> None:
        if os.fstat(self._file.fileno()).st_size != self._length:
            raise self._in_use()
        left = memoryview(line)
        while left:
            written = self._file.write(left)
            self._length += written
            left = left[written:]

    def _holds_a_record(self) -> bool:
        """Tell a run from what a job leaves when it is killed before its first record is whole."""
        with (self.folder / JOURNAL_FILE).open("rb") as file:
            return not HEADER.startswith(file.readline(len(HEADER))) or file.readline().endswith(b"\n")

    def _in_use(self) -> InputError:
        return InUse("another job is writing this run", "wait for it, or use another --out", self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
