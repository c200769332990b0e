"""Run folders, each with a cache of what a history has worked out from it.

The cache is one hidden file in the run's folder. It holds the run's summary, and the outcome of each
comparison with an earlier run. All of it is filed under a hash of the runs' contents and of topodiag's
own, so a run that has changed is analysed again. Where it cannot be read or written, only time is lost.
"""

import gzip
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from topodiag.analysis.analyze import analyze
from topodiag.analysis.clearing import cluster_differences, is_in_the_future
from topodiag.analysis.compare import compare, follow_up
from topodiag.analysis.figures import BASELINE_FILE
from topodiag.analysis.history.summary import Failure, Parts, Summary, failures_of, summarise
from topodiag.analysis.result import Result
from topodiag.core.findings import Finding
from topodiag.importers.counters.files import stored_readings
from topodiag.journal.codec import JOURNAL_FILE, TOPOLOGY_FILE
from topodiag.journal.heartbeat import is_running
from topodiag.journal.reader import is_run_folder, open_run, read_lines
from topodiag.topology.fabric import Fabric
from topodiag.topology.tables import TABLES_FILE

CACHE_FILE = ".history.json.gz"
FORMAT = 1


@dataclass
class _Cache:
    format: int
    key: str
    summary: Summary
    differences: dict[str, str] = field(default_factory=dict)
    falls: dict[str, list[Failure]] = field(default_factory=dict)
    settled: dict[str, list[str]] = field(default_factory=dict)


_CACHE = TypeAdapter(_Cache)


def run_folders(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each path once, but in place of a folder of runs the folders in it."""
    seen = set[Path]()
    for path in paths:
        inner = [] if _was_a_run(path) else sorted(p for p in path.glob("[!.]*") if p.is_dir())
        for folder in inner if any(map(_was_a_run, inner)) else [path]:
            if folder.resolve() not in seen:
                seen.add(folder.resolve())
                yield folder


def _was_a_run(path: Path) -> bool:
    try:
        return is_run_folder(path) or (path / TOPOLOGY_FILE).is_file()
    except OSError:  # it may be one that this user cannot read, which must be named
        return True


class StoredRun:
    """A run that is analysed only when its cache lacks an answer."""

    def __init__(self, folder: Path) -> None:
        """Raise InputError or OSError if the folder is no run, or cannot be read."""
        self.folder, self.key = folder, _key(folder)
        self._result: Result | None = None
        if (kept := self._read_cache()) is None:
            lines = read_lines(folder, len(self.result.topology.endpoints))
            kept = _Cache(FORMAT, self.key, summarise(self.result, any(r is None for *_, r in lines)))
            self._write_cache(kept)
            self.release()
        self._cache, self.is_postdated = kept, is_in_the_future(kept.summary.time)
        self.summary = kept.summary.undated() if self.is_postdated else kept.summary

    @property
    def result(self) -> Result:
        """Return the run's result, which is kept until `release`."""
        self._result = self._result or analyze(open_run(self.folder))
        return self._result

    def release(self) -> None:
        """Free the result's memory."""
        self._result = None

    def differs_from(self, other: "StoredRun") -> str:
        """Say why another run is of another cluster; empty if it is not."""
        if other.key not in self._cache.differences:
            self._cache.differences[other.key] = next(cluster_differences(other.result, self.result), "")
            self._write_cache(self._cache)
        return self._cache.differences[other.key]

    def falls_from(self, earlier: "StoredRun") -> list[Failure]:
        """Return the parts that `compare` fails for having less than their bandwidth in an earlier run."""
        if earlier.key not in self._cache.falls:
            result = replace(self.result, findings=self._findings(earlier))
            self._cache.falls[earlier.key] = list(failures_of(result, Parts(Fabric(result.topology))))
            self._write_cache(self._cache)
        return self._cache.falls[earlier.key]

    def settles(self, earlier: "StoredRun", fell_from: "StoredRun | None") -> list[str]:
        """Return the ids of an earlier run's failures that this one clears, or has its own finding for."""
        key = f"{earlier.key} {fell_from.key}" if fell_from else earlier.key
        if key not in self._cache.settled:
            changes = follow_up(replace(earlier.result, findings=earlier._findings(fell_from)), self.result)
            self._cache.settled[key] = [
                c.finding.id for c in changes if c.outcome == "fixed" or (c.after and c.was_retested)
            ]
            self._write_cache(self._cache)
        return self._cache.settled[key]

    def _findings(self, fell_from: "StoredRun | None") -> tuple[Finding, ...]:
        """Return the run's own failures, or else its falls from an earlier run."""
        findings = self.result.findings
        if fell_from:
            changes = compare(fell_from.result, self.result).changes
            findings = tuple(change.after for change in changes if change.drifted and change.after)
        return tuple(finding for finding in findings if finding.severity == "fail")

    def _read_cache(self) -> _Cache | None:
        with suppress(OSError, EOFError, ValueError, zlib.error):  # gzip's checksum catches a torn file
            kept = _CACHE.validate_json(gzip.decompress((self.folder / CACHE_FILE).read_bytes()))
            if (kept.format, kept.key) == (FORMAT, self.key):
                return kept
        return None

    def _write_cache(self, kept: _Cache) -> None:
        with suppress(OSError, ValueError):
            data = gzip.compress(_CACHE.dump_json(kept), 3)
            (self.folder / CACHE_FILE).unlink(missing_ok=True)  # it may be another user's, or a link
            with (self.folder / CACHE_FILE).open("xb") as file:
                file.write(data)


def inputs_of(folder: Path) -> Iterator[Path]:
    """Yield the files that a run's result depends on."""
    own = (folder / name for name in (JOURNAL_FILE, TOPOLOGY_FILE, TABLES_FILE, BASELINE_FILE))
    for path in (*own, *stored_readings(folder)):
        yield from filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path])


def _key(folder: Path) -> str:
    return _hash(folder, inputs_of(folder), f"{program_hash()} {is_running(folder)}")


@cache
def program_hash() -> str:
    """Hash topodiag's source, as two installs from git may have one version and different analyses."""
    package = Path(__file__).parents[2]
    return _hash(package, sorted(package.rglob("*.py")))


def _hash(root: Path, paths: Iterable[Path], more: str = "") -> str:
    whole = hashlib.sha256(more.encode())
    for file in filter(Path.is_file, paths):
        with file.open("rb") as stream:
            whole.update(bytes(file.relative_to(root)) + hashlib.file_digest(stream, "sha256").digest())
    return whole.hexdigest()[:32]
