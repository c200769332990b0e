"""Analyze a burn-in while it runs, so that its verdict is ready soon after it ends.

A `Follower` reads the journal as it grows. It lives in the supervisor, or else in rank 0, which uses it only
between steps. Its results are those of `analyze`: if what it has read changes, it starts over.
"""

import logging
import math
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from topodiag.analysis.analyze import Analysis
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.waivers import waive
from topodiag.analysis.wording import listed
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.importers.counters.files import stored_readings
from topodiag.journal.codec import JOURNAL_FILE, TOPOLOGY_FILE
from topodiag.journal.heartbeat import is_running
from topodiag.journal.reader import Line, damage_notice, open_run, read_lines
from topodiag.journal.records import Launch, Record, Run, StepEnd
from topodiag.runner.burnin.resume import has_begun
from topodiag.runner.burnin.snapshot import Outline, save_snapshot, stamp_of
from topodiag.topology.tables import TABLES_FILE

SHARE_OF_TIME = 0.02
"""Of a job's time, the most that goes into working out the findings so far."""
REMINDER_S = 3600.0
_TURN_S = 5.0
"""A follower that is behind, as after a resume, reads for this long at a time."""
_POLL_S = 0.25
_CHUNK_BYTES = 2**20

_log = logging.getLogger(__name__)


class _Reading:
    """One pass over a journal, and the analysis of the lines so far."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._other_inputs = folder, _other_inputs(folder)
        self.run = open_run(folder)
        self._first, text, launch = next(self._lines(None))
        assert isinstance(launch, Launch), "a run begins with a launch"
        self.analysis, self.outline = Analysis(self.run, launch), Outline()
        self.outline.add(self._first, launch)
        self.n_steps = 0
        self._checksum = zlib.crc32(text)

    def advance(self, seconds: float) -> bool:
        """Take in new lines for about so long. Tell whether that was all of them."""
        stop_at = time.monotonic() + seconds
        for line, text, record in self._lines(self.outline.last):
            self.analysis.add(record or damage_notice(line, of_burn_in=True))
            self.outline.add(line, record)
            self._checksum = zlib.crc32(text, self._checksum)
            if isinstance(record, StepEnd):
                self.n_steps += 1
                if time.monotonic() >= stop_at:
                    return False
        return True

    def is_current(self) -> bool:
        """Tell whether all that was read is unchanged. A line may be damaged later, or be repaired."""
        checksum, left = 0, self.outline.last.end - self._first.start
        with (self._folder / JOURNAL_FILE).open("rb") as file:
            file.seek(self._first.start)
            while chunk := file.read(min(left, _CHUNK_BYTES)):
                checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
        return (checksum, _other_inputs(self._folder)) == (self._checksum, self._other_inputs)

    def _lines(self, after: Line | None) -> Iterator[tuple[Line, bytes, Record | None]]:
        return read_lines(self._folder, len(self.run.topology.endpoints), after)


def _other_inputs(folder: Path) -> tuple[object, ...]:
    """Return what else decides how a step is analyzed. `--collect` adds tables and readings during a run."""
    files = (folder / name for name in (TOPOLOGY_FILE, TABLES_FILE))
    return *(file.exists() and file.read_bytes() for file in files), bool(stored_readings(folder))


class Follower:
    """The analysis of a run folder, which several threads may ask for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.Lock()
        self._reading: _Reading | None = None

    def advance(self, seconds: float = _TURN_S) -> int | None:
        """Read on for about so long. Return the number of steps that have ended; None if there is more."""
        with self._held() as reading:
            return reading.n_steps if reading.advance(seconds) else None

    def so_far(self) -> Result | None:
        """Return the result of the whole steps that have been read; None if it has to start over."""
        with self._lock:
            if not (self._reading and self._reading.is_current()):
                self._reading = None
                return None
            return self._finish(self._reading, self._reading.analysis.copy(), stamp=None)

    def result(self, unwritten: Sequence[Record] = ()) -> Result:
        """Return the result of the whole journal, followed by any records that it could not take."""
        stamp = stamp_of(self.folder)
        with self._held(check=True) as reading:
            reading.advance(math.inf)
            analysis = reading.analysis.copy()
            for record in unwritten:
                analysis.add(record)
            analysis.cut_off()
            return self._finish(reading, analysis, stamp)

    def in_outline(self) -> Run:
        """Return the run with enough of its records to tell its progress."""
        with self._held(check=True) as reading:
            return Outline(list(reading.outline.lines)).of(reading.run)

    @contextmanager
    def _held(self, check: bool = False) -> Iterator[_Reading]:
        with self._lock:
            reading, self._reading = self._reading, None  # an error may leave it half way through a step
            if reading is None or (check and not reading.is_current()):
                reading = _Reading(self.folder)
            yield reading
            self._reading = reading

    def _finish(self, reading: _Reading, analysis: Analysis, stamp: str | None) -> Result:
        analysis.state.run = replace(reading.run, running=is_running(self.folder))
        result = analysis.finish()
        save_snapshot(result, reading.outline, stamp)
        return result


class ProgressReport:
    """Keeps a follower up with one job, and says the findings so far when they change, or once an hour."""

    def __init__(self, follower: Follower, waivers: Sequence[Waiver], say: Callable[[str], None]) -> None:
        self._follower, self._waivers, self._say = follower, waivers, say
        self._next_look = self._next_reminder = 0.0
        self._n_steps, self._said = 0, ""

    def update(self) -> None:
        """Read what is new, and look at the findings if a step has ended and a look is due."""
        try:
            if has_begun(self._follower.folder):
                self._update()
        except (InputError, OSError) as error:  # a file server's hiccup must not end the run
            _log.debug("cannot follow the run: %s", error)

    def _update(self) -> None:
        n_steps, began = self._follower.advance(), time.monotonic()
        if n_steps in (None, self._n_steps) or began < self._next_look:
            return
        if (result := self._follower.so_far()) is None:
            return
        now = time.monotonic()
        self._n_steps, self._next_look = n_steps or 0, began + (now - began) / SHARE_OF_TIME
        found = [_brief(finding) for finding in waive(result, self._waivers).findings]
        line = f"found so far: {listed(found) or 'nothing'}"
        if line != self._said or now > self._next_reminder:
            self._said, self._next_reminder = line, now + REMINDER_S
            self._say(line)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Keep updating in a thread, for the length of the block."""
        done = threading.Event()

        def keep_up() -> None:
            while not done.wait(_POLL_S):
                self.update()

        thread = threading.Thread(target=keep_up, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _brief(finding: Finding) -> str:
    return f"{'waived' if finding.waived else finding.severity.upper()} {finding.id}"
