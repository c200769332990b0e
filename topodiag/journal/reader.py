"""Open a run folder, however its job ended."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from topodiag.errors import InputError
from topodiag.journal.codec import FORMAT, JOURNAL_FILE, TOPOLOGY_FILE, decode
from topodiag.journal.heartbeat import is_running
from topodiag.journal.notice import Notice
from topodiag.journal.old_audits import predates_repairs, with_repairs
from topodiag.journal.records import Launch, Notices, Record, Run
from topodiag.topology.load import load_yaml_topology
from topodiag.topology.model import Topology
from topodiag.topology.routes.tables import load_tables

MAX_LINE_BYTES = 2**28


def is_run_folder(path: Path) -> bool:
    """Tell whether a path is a folder with a journal."""
    return (path / JOURNAL_FILE).is_file()


def open_run(folder: Path) -> Run:
    """Return a folder's run. Its records are read as they are asked for."""
    if not is_run_folder(folder):
        problem = f"is not a run folder: it has no {JOURNAL_FILE}" if folder.exists() else "does not exist"
        raise InputError(problem, "give the folder that a run named when it started", folder)
    journal = folder / JOURNAL_FILE
    _check_format(journal)
    topology = replace(load_yaml_topology(folder / TOPOLOGY_FILE), tables=load_tables(folder))
    run = Run(topology, lambda: _records(folder, topology), folder, is_running(folder))
    if not isinstance(next(iter(run.records()), None), Launch):
        remedy = "the job ended before it measured anything, or the folder was changed; run it again"
        raise InputError("does not begin with a launch that fits its topology", remedy, journal, 2)
    return run


def _check_format(journal: Path) -> None:
    with journal.open("rb") as file:
        line = file.readline(256)
    try:
        version = int(json.loads(line)["format"])
    except (ValueError, KeyError, TypeError, OverflowError):
        raise InputError("is not a topodiag journal", "give an unchanged run folder", journal, 1) from None
    if version != FORMAT:
        problem = f"has format {version}, and this topodiag reads format {FORMAT}"
        raise InputError(problem, "upgrade topodiag", journal, 1)


def read_lines(folder: Path, n_endpoints: int) -> Iterator[tuple[int, bytes, Record | None]]:
    """Yield each whole line after the header: its number, its bytes, and its record unless it is damaged."""
    journal = folder / JOURNAL_FILE
    with journal.open("rb") as file:
        file.readline()
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 2):
            if len(line) == MAX_LINE_BYTES:
                problem = f"a line is longer than {MAX_LINE_BYTES >> 20} MiB"
                raise InputError(problem, "give an unchanged run folder", journal, number)
            if not line.endswith(b"\n"):
                return  # torn by a kill or a full disk: no End follows, so the run counts as cut off
            try:
                record = decode(line, n_endpoints)
            except ValueError:
                record = None
            yield number, line, record


def _records(folder: Path, topology: Topology) -> Iterator[Record]:
    remedy, is_audit = "measure again", False
    for number, line, record in read_lines(folder, len(topology.endpoints)):
        if isinstance(record, Launch):
            is_audit = record.command == "audit"
        if is_audit and isinstance(record, Notices) and predates_repairs(line):
            record = with_repairs(record, topology)
        if isinstance(record, Launch) and record.command == "burnin":
            remedy = "--resume measures it again, if it was a round"
        if record is None:
            message = f"line {number} of {JOURNAL_FILE} is damaged, and what it held is lost"
            record = Notices(0.0, (Notice("incomplete", "journal", "", message, remedy),))
        yield record
