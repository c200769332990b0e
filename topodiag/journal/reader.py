"""Open a run folder, however its job ended and whichever release stored it.

What an earlier release kept only in a sentence becomes data here, so no other code reads one.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from topodiag.errors import InputError
from topodiag.journal.codec import FORMAT, JOURNAL_FILE, TOPOLOGY_FILE, decode
from topodiag.journal.heartbeat import is_running
from topodiag.journal.records import Launch, Notice, Notices, Record, Run
from topodiag.topology.load import load_yaml_topology
from topodiag.topology.model import ConnectUplinks, Port, Repair, RestoreSwitch, Swap, Topology
from topodiag.topology.tables import load_tables

MAX_LINE_BYTES = 2**28

_OLD_PARTNER = re.compile(r"swapped with (.+?)(?: \([^()]*\))?\.?$")
_OLD_COUNT = re.compile(r"missing (\d{1,6}) cables")
_OLD_PLACE = re.compile(r"[:,] (\d{1,4}) to ([^,]+?)(?: port ([^,]+?))?(?: from port ([^,]+))?(?=,|$)")


class Line(NamedTuple):
    """A line's place in the journal: its number, and its bytes from `start` up to `end`."""

    number: int
    start: int
    end: int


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


def read_lines(
    folder: Path, n_endpoints: int, after: Line | None = None
) -> Iterator[tuple[Line, bytes, Record | None]]:
    """Yield each whole line after the header, or a given line, with its record unless it is damaged."""
    journal = folder / JOURNAL_FILE
    with journal.open("rb") as file:
        line = after or Line(1, 0, len(file.readline()))
        file.seek(line.end)
        for text in iter(lambda: file.readline(MAX_LINE_BYTES), b""):
            line = Line(line.number + 1, line.end, line.end + len(text))
            if len(text) == MAX_LINE_BYTES:
                problem = f"a line is longer than {MAX_LINE_BYTES >> 20} MiB"
                raise InputError(problem, "give an unchanged run folder", journal, line.number)
            if not text.endswith(b"\n"):
                return  # torn by a kill or a full disk: no End follows, so the run counts as cut off
            try:
                record = decode(text, n_endpoints)
            except ValueError:
                record = None
            yield line, text, record


def damage_notice(line: Line, of_burn_in: bool) -> Notices:
    """Return the record that stands for a damaged line."""
    message = f"line {line.number} of {JOURNAL_FILE} is damaged, and what it held is lost"
    remedy = "--resume measures it again, if it was a round" if of_burn_in else "measure again"
    return Notices(0.0, (Notice("incomplete", "journal", "", message, remedy),))


def _records(folder: Path, topology: Topology) -> Iterator[Record]:
    command = ""
    for line, text, record in read_lines(folder, len(topology.endpoints)):
        if isinstance(record, Launch):
            command = record.command
        if command == "audit" and isinstance(record, Notices) and _predates_repairs(text):
            record = _with_repairs(record, topology)
        yield record or damage_notice(line, command == "burnin")


def _predates_repairs(line: bytes) -> bool:
    """Tell whether a line of notices lacks the key. Inside a string, its quotes would be escaped."""
    return b'"repair":' not in line


def _with_repairs(record: Notices, topology: Topology) -> Notices:
    """Recover the repairs of an audit that was stored before notices had a `repair`.

    Such a journal has them only in its sentences, and lacks the plan from which to work them out again. The
    patterns are the wording of those releases. They never see a newer notice, and never need to change.
    """
    switches = {switch.name for switch in topology.switches}
    miswired = {
        _as_worded(notice.target): _port(notice.target)
        for notice in record.notices
        if notice.kind == "miswired"
    }
    notices = (replace(notice, repair=_repair(notice, miswired, switches)) for notice in record.notices)
    return replace(record, notices=tuple(notices))


def _repair(notice: Notice, miswired: Mapping[str, Port], switches: Collection[str]) -> Repair | None:
    if notice.kind == "miswired":
        partner = _OLD_PARTNER.search(notice.message)
        if partner and partner[1] in miswired:
            return Swap(_port(notice.target), miswired[partner[1]])
    elif notice.kind == "uplinks" and notice.target in switches:
        count = _OLD_COUNT.search(notice.action)
        cables = tuple(
            (Port(notice.target, port or None), Port(spine if spine in switches else "", spine_port or None))
            for number, spine, spine_port, port in _OLD_PLACE.findall(notice.action)
            for _ in range(int(number))
        )
        return ConnectUplinks(int(count[1]) if count else 1, cables, "where the plan has" in notice.message)
    elif notice.kind == "missing" and "switch's power" in notice.action and "/" not in notice.target:
        return RestoreSwitch(notice.target)
    return None


def _port(target: str) -> Port:
    device, colon, name = target.partition(":")
    return Port(device, name) if colon and "/" not in device else Port(target)


def _as_worded(target: str) -> str:
    return target if "/" in target.partition(":")[0] else target.replace(":", " port ")
