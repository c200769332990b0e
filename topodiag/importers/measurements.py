"""Load measurements from wherever they came: a run folder, CSV files, nccl-tests or perftest."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from topodiag.csvfile import Table
from topodiag.errors import InputError
from topodiag.hostrange import abridge, natural_key
from topodiag.importers.forwarding_tables import with_tables
from topodiag.importers.measurement_csv import HEADER, csv_run, explain_header, find_measurements
from topodiag.importers.nccl_tests.output import Trial, is_json_report, read_json_trials, read_trials
from topodiag.importers.nccl_tests.run import settle, trials_run
from topodiag.importers.perftest import SIGN as PERFTEST
from topodiag.importers.perftest import Transfer, hosts_in_name, read_transfers, transfers_run
from topodiag.journal.codec import JOURNAL_FILE
from topodiag.journal.reader import is_run_folder, open_run
from topodiag.journal.records import Launch, Notice, Run
from topodiag.textfile import read_text
from topodiag.topology.model import Topology

MAX_FILES = 200_000
_NO_LOG = re.compile(r"\.(png|jpe?g|svg|pdf|html|xlsx?|md|py|sh|sbatch)$", re.IGNORECASE)
_WHAT_WE_READ = (
    f"give a run folder, a CSV with the header {HEADER}, or the output of nccl-tests or ib_write_bw"
)


@dataclass
class _Found:
    tables: list[Table] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    """A folder's files that hold no measurements."""
    unread: list[Notice] = field(default_factory=list)


def load_run(paths: Sequence[Path], topology: Topology | None = None, require_all: bool = False) -> Run:
    """Return the run in one run folder, or the one that CSV files or other tools' logs make together."""
    paths = [path.parent if path.name == JOURNAL_FILE else path for path in paths]
    stored = [path for path in paths if is_run_folder(path)]
    if stored and len(paths) > 1:
        raise InputError(
            "a run folder is analyzed alone", "to compare two, use `topodiag compare`", stored[0]
        )
    run = _rewired(open_run(stored[0]), topology) if stored else _import(paths, topology, require_all)
    if not require_all:
        return run
    return replace(
        run,
        records=lambda: (replace(r, require_all=True) if isinstance(r, Launch) else r for r in run.records()),
    )


def _rewired(run: Run, topology: Topology | None) -> Run:
    """Give a run other wiring, speeds or thresholds. Its samples name endpoints by their place."""
    if topology and topology.labels != run.topology.labels:
        problem = f"the topology {topology.name!r} does not have the run's endpoints in the run's order"
        raise InputError(problem, "leave out --topology, or edit a copy of the run's own", run.folder)
    return replace(run, topology=with_tables(topology, run.topology.tables) if topology else run.topology)


def _import(paths: Sequence[Path], topology: Topology | None, require_all: bool) -> Run:
    found = _read_all(paths)
    if found.tables and any(trial.rows for trial in found.trials):
        problem = f"a CSV cannot be analyzed together with nccl-tests output ({found.trials[0].file})"
        raise InputError(problem, "analyze each by itself", found.tables[0].file)
    if found.transfers and (found.tables or any(trial.rows for trial in found.trials)):
        problem = "perftest's output cannot be analyzed together with a CSV or nccl-tests output"
        raise InputError(problem, "analyze each by itself", found.transfers[0].file)
    if found.transfers:
        return transfers_run(found.transfers, topology, [*found.unread, *_lost_runs(found, topology)])
    if found.tables:
        return csv_run(found.tables, topology, [*found.unread, *_passed_over(found.others)])
    if not found.trials:
        problem = found.unread[0].message if found.unread else "holds no measurements"
        raise InputError(problem, _WHAT_WE_READ, None if found.unread else paths[0])
    trials, others, notices = settle(found.trials, found.others)
    return trials_run(trials, topology, [*found.unread, *notices, *_passed_over(others)], require_all)


def _read_all(paths: Sequence[Path]) -> _Found:
    found = _Found()
    files = {file.resolve(): (file, file is path) for path in paths for file in _files(path)}
    for file, named in files.values():
        try:
            if not _read(file, named, found):
                found.others.append(file)
        except InputError as error:
            if named:
                raise
            # One bad file should not cost the verdict on the rest, but nor may it pass unseen.
            found.unread.append(Notice("incomplete", "unread", "", str(error)))
    if found.others and not (
        found.tables or found.trials or found.transfers or any(path.is_dir() for path in paths)
    ):
        raise InputError("holds no measurements", _WHAT_WE_READ, found.others[0])
    return found


def _files(path: Path) -> Iterator[Path]:
    """Yield a file, or the files under a folder in natural order, without hidden ones and run folders."""
    if not path.is_dir():
        yield path
        return
    folders, count = [path], 0
    for folder in folders:
        for entry in sorted(folder.iterdir(), key=lambda entry: natural_key(entry.name)):
            if (count := count + 1) > MAX_FILES:
                raise InputError(f"holds more than {MAX_FILES:,} files", "give a smaller folder", path)
            if entry.name.startswith("."):
                continue
            if entry.is_file() and not _NO_LOG.search(entry.name):
                yield entry
            elif entry.is_dir() and not entry.is_symlink() and not is_run_folder(entry):
                folders.append(entry)


def _read(file: Path, named: bool, found: _Found) -> bool:
    """Add what a file holds, and tell whether it held anything."""
    text = read_text(file)
    is_json = is_json_report(text)
    if not (is_json or "# Using devices" in text) and (table := find_measurements(text, file)):
        found.tables.append(table)
        return True
    if "# Using devices" not in text and PERFTEST.search(text) and (transfers := read_transfers(text, file)):
        found.transfers += transfers
        return True
    trials = read_json_trials(text, file) if is_json else read_trials(text, file)
    if named and not trials and (error := explain_header(text, file)):
        raise error
    if trials and PERFTEST.search(text):
        message = f"{file.name} also holds perftest's output, which was not analyzed"
        found.unread.append(Notice("note", "perftest", "", message, "give it a file of its own"))
    found.trials += trials
    return bool(trials)


def _lost_runs(found: _Found, topology: Topology | None) -> Iterator[Notice]:
    """Tell of the files beside perftest's: one that is named after two hosts is a run that never started."""
    nodes = {node.name for node in topology.nodes} if topology else None
    lost = [file for file in found.others if hosts_in_name(file, nodes) and "_lat" not in file.name]
    for file in lost:
        yield Notice("incomplete", "no run", "", f"{file.name} holds no bandwidth run", "run that pair again")
    yield from _passed_over([file for file in found.others if file not in lost])


def _passed_over(files: Sequence[Path]) -> list[Notice]:
    names = abridge(file.name for file in files)
    return [Notice("note", "other files", "", f"no measurements were found in {names}")] if files else []
