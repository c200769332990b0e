"""What a long burn-in's follower last found, kept in the run folder so that `status` need not analyze it.

It is a cache: without it only time is lost, and no other command reads it.
"""

import json
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import TypeAdapter

from topodiag.analysis.history.stored import inputs_of, program_hash
from topodiag.analysis.result import NO_FLOWS, Coverage, Result, Tally, untested
from topodiag.core.findings import Finding
from topodiag.journal.codec import JOURNAL_FILE
from topodiag.journal.reader import Line, damage_notice, read_lines
from topodiag.journal.records import Launch, Notices, Record, Run

SNAPSHOT_FILE = ".status.json"
LEAST_BYTES = 2**18
"""A shorter journal is analyzed in under a second, and gets no snapshot."""


@dataclass
class Outline:
    """The few lines of a journal, up to some point, from which its progress can be told.

    They are each job's launch, its last round or end of a step, the notices after that, and any damaged line.
    """

    lines: list[Line] = field(default_factory=list)
    n_settled: int = 0
    """The lines after so many give way to the next round."""

    @property
    def last(self) -> Line:
        """Return the line that it goes up to."""
        return self.lines[-1]

    def add(self, line: Line, record: Record | None) -> None:
        """Take in the next line. A damaged one has no record."""
        if record is not None and not isinstance(record, Launch | Notices):
            del self.lines[self.n_settled :]
        self.lines.append(line)
        if record is None or isinstance(record, Launch):
            self.n_settled = len(self.lines)

    def of(self, run: Run) -> Run:
        """Return a stored run with only these records, and all that follow them."""
        folder, n_endpoints = run.folder, len(run.topology.endpoints)
        assert folder

        def records() -> Iterator[Record]:
            for own in self.lines:
                for line, _, record in read_lines(folder, n_endpoints, Line(own.number - 1, 0, own.start)):
                    yield record or damage_notice(line, of_burn_in=True)
                    break
            for line, _, record in read_lines(folder, n_endpoints, self.last):
                yield record or damage_notice(line, of_burn_in=True)

        return replace(run, records=records)


@dataclass(frozen=True)
class Snapshot:
    """As much of a result as `status` shows, before any waivers."""

    time: float
    outline: Outline
    checksum: int
    """Of the outline's lines, which tells whether the journal is still the same one."""
    stamp: str | None
    """The state of the run folder, if all that it held is in the result."""
    findings: tuple[Finding, ...]
    incomplete: tuple[str, ...]
    launched: tuple[bool, ...]
    measured: tuple[bool, ...]
    tallies: tuple[Tally, ...]
    format: Literal[1] = 1

    def is_final(self, folder: Path) -> bool:
        """Tell whether it is what `analyze` would find now, and so gives the run's verdict."""
        return self.stamp == stamp_of(folder)

    def as_result(self, run: Run, launch: Launch) -> Result:
        """Return a result that has the findings and the verdict, and no measurements."""
        coverage = Coverage(np.array(self.launched), np.array(self.measured), tallies=self.tallies)
        links, endpoints = untested(len(run.topology.cables)), untested(len(run.topology.endpoints))
        return Result(
            run.topology, launch, NO_FLOWS, links, endpoints, coverage, self.findings, self.incomplete
        )


def stamp_of(folder: Path) -> str:
    """Return what changes with any input of a run's result, or with topodiag, without reading the run."""
    files = ((path.relative_to(folder), path.stat()) for path in inputs_of(folder))
    return "\n".join([program_hash(), *(f"{name} {own.st_size} {own.st_mtime_ns}" for name, own in files)])


def save_snapshot(result: Result, outline: Outline, stamp: str | None) -> None:
    """Store the result of a journal as far as the outline goes, if that is long."""
    assert result.folder
    if outline.last.end < LEAST_BYTES:
        return
    coverage, draft = result.coverage, result.folder / f"{SNAPSHOT_FILE}.new"
    with suppress(OSError):
        snapshot = Snapshot(
            time=time.time(),
            outline=outline,
            checksum=_checksum(result.folder / JOURNAL_FILE, outline),
            stamp=stamp,
            findings=result.findings,
            incomplete=result.incomplete,
            launched=tuple(coverage.launched.tolist()),
            measured=tuple(coverage.measured.tolist()),
            tallies=coverage.tallies,
        )
        draft.write_text(json.dumps(asdict(snapshot), default=lambda number: np.asarray(number).tolist()))
        draft.replace(result.folder / SNAPSHOT_FILE)


def load_snapshot(folder: Path) -> Snapshot | None:
    """Return a run's snapshot, unless it has none that fits its journal."""
    with suppress(OSError, ValueError):
        snapshot = TypeAdapter(Snapshot).validate_python(json.loads((folder / SNAPSHOT_FILE).read_bytes()))
        if snapshot.outline.lines and snapshot.checksum == _checksum(folder / JOURNAL_FILE, snapshot.outline):
            return snapshot
    return None


def _checksum(journal: Path, outline: Outline) -> int:
    checksum = 0
    with journal.open("rb") as file:
        for line in outline.lines:
            file.seek(line.start)
            checksum = zlib.crc32(file.read(line.end - line.start), checksum)
    return checksum
