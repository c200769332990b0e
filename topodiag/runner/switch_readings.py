"""`--collect`: read the fabric's counters and forwarding tables with the site's own tools, around the load.

The command lines are fixed, and only read. `ibqueryerrors -k` and `-K` would clear the counters.
"""

import logging
import math
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from topodiag.errors import InputError
from topodiag.importers.counters.files import Heading, next_reading, parse_readings, store
from topodiag.importers.forwarding_tables import read_tables, with_tables
from topodiag.journal.records import Notice
from topodiag.probe.binding import Binding
from topodiag.textfile import read_text
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology
from topodiag.topology.tables import load_tables, save_tables

_log = logging.getLogger(__name__)
DEADLINE_S = 120.0
"""For each tool, unless --timeout is given."""
_BLOCK_LIDS, _BLOCK_S = 64, 0.003
"""`dump_fts` asks each switch for this many LIDs at a time, in turn, and gets this much longer for each."""
INTERVAL_S = 3600.0
"""A burn-in reads the counters this often, as their thresholds are for an hour."""
TABLES_FOLDER = "forwarding"
_LARGEST_KEPT_BYTES = 2**28
"""A larger dump of the tables is deleted once it has been read."""
_COUNTER_TOOLS = {
    "ibqueryerrors": ("ibqueryerrors", "--skip-sl"),
    "ibqueryerrors-counters": ("ibqueryerrors", "--skip-sl", "--counters", "--switch"),
}
_TABLE_TOOL = "dump_fts"
_BY_HAND = "read them where that works, and give the files to `topodiag analyze`"


class Collector:
    """Takes one job's readings. A tool that fails earns a note, and is not run again."""

    def __init__(self, folder: Path, subnets: Sequence[Sequence[str]], timeout_s: float | None) -> None:
        self._folder, self._subnets, self._timeout_s = folder, subnets, timeout_s
        self._failed: set[str] = set()
        self._read_at: float | None = None
        self._notes: list[Notice] = []

    @property
    def is_due(self) -> bool:
        """Tell whether a long run should read the counters again."""
        return self._read_at is not None and time.monotonic() - self._read_at >= INTERVAL_S

    def take_notes(self) -> tuple[Notice, ...]:
        """Return what went wrong since the last call."""
        notes, self._notes = tuple(self._notes), []
        return notes

    def read_counters(self) -> None:
        """Add a reading of every port's errors and traffic to the run folder."""
        place = next_reading(self._folder)
        heading = Heading(time=time.time(), begins_job=self._read_at is None)
        for number, flags in enumerate(self._subnets, 1):
            for name, argv in _COUNTER_TOOLS.items():
                path = place / (f"{name}-{number}.txt" if len(self._subnets) > 1 else f"{name}.txt")
                if self._failed.isdisjoint((path.name, f"{argv[0]} {number}")):
                    try:
                        store(path, self._counters([*argv, *flags]), heading)
                    except (InputError, OSError) as error:
                        self._failed.add(f"{argv[0]} {number}" if name == argv[0] else path.name)
                        self._note("counters", argv[0], error)
        self._read_at = time.monotonic()

    def _counters(self, argv: Sequence[str]) -> str:
        with tempfile.NamedTemporaryFile() as output:
            status, said = _run(argv, output, self._timeout_s or DEADLINE_S)
            text = read_text(output.name)
        with suppress(InputError):  # its exit status is 1 when it merely finds errors
            if any(
                reading.ports or (reading.sweep and reading.sweep.ports)
                for reading in parse_readings(text, Path())
            ):
                return text
        raise InputError(f"read no port: {_complaint(status, said)}")

    def read_tables(self, topology: Topology) -> Topology:
        """Keep the forwarding tables, and return the topology with them. Only fixed routes follow them."""
        described = {switch.name for switch in topology.switches if not switch.assumed}
        if _TABLE_TOOL in self._failed or len(described) < 2 or topology.routing in ("adaptive", "ecmp"):
            return topology
        folder = self._folder / TABLES_FOLDER
        dump = folder / f"{_TABLE_TOOL}-{len(list(folder.glob('*'))) + 1:03d}.txt"
        try:
            folder.mkdir(exist_ok=True)
            deadline_s = self._timeout_s or tables_deadline_s(topology)
            with dump.open("ab") as output:
                endings = [_run([_TABLE_TOOL, *flags], output, deadline_s) for flags in self._subnets]
                if not dump.stat().st_size:
                    raise InputError(f"read no switch: {_complaint(*endings[0])}")
                # Only stderr tells of wrong rows, so it stays with them, for whoever reads the file.
                for _, said in endings:
                    output.write(b"\n" + said)
            topology = keep_reading(self._folder, topology, dump)
        except (InputError, OSError) as error:
            self._failed.add(_TABLE_TOOL)
            self._note("forwarding tables", _TABLE_TOOL, error)
            with suppress(InputError, OSError):  # tables that were read before the load are now unproven
                topology = keep_reading(self._folder, topology, Path(os.devnull))
        with suppress(OSError):
            if not 0 < dump.stat().st_size <= _LARGEST_KEPT_BYTES:
                dump.unlink()
                folder.rmdir()
        return topology

    def _note(self, what: str, tool: str, error: InputError | OSError) -> None:
        if isinstance(error, OSError):
            why = f"{tool}: {error.strerror}"
        else:
            why = error.problem if error.file or error.remedy else f"{tool} {error.problem}"
        message = f"the switches' {what} were not collected: {why}"
        self._notes.append(Notice("note", "collect", "", message, _BY_HAND))


def subnet_flags(fabric: Fabric, bindings: Sequence[Binding]) -> list[tuple[str, ...]]:
    """Return the flags that point a tool at each subnet of rank 0's host. The first HCA may be storage's."""
    host = min(bindings, key=lambda binding: binding.rank).host if bindings else None
    flags = {}
    for binding in reversed(bindings):
        if binding.host == host and binding.nic_kind == "rdma" and binding.nics:
            device, _, port = binding.nics[0].partition(":")
            flags[int(fabric.island_of[binding.endpoint])] = ("-C", device, *(("-P", port) if port else ()))
    return sorted(flags.values()) or [()]


def tables_deadline_s(topology: Topology) -> float:
    """Return how long `dump_fts` may take. Every switch has a row for every port that has a LID."""
    n_switches = len(topology.switches)
    n_lids = max(max(topology.lids, default=0), len(topology.endpoints) + n_switches)
    return DEADLINE_S + _BLOCK_S * n_switches * math.ceil(n_lids / _BLOCK_LIDS)


def keep_reading(folder: Path, topology: Topology, dump: Path) -> Topology:
    """Store a run's first tables, or mark the stored ones if these differ; return the topology with them.

    Only a first reading raises InputError. A later one that fails leaves the stored tables unproven.
    """
    stored = load_tables(folder)
    if stored is None:
        topology = with_tables(topology, read_tables(dump, topology))
    else:
        try:
            tables = stored.beside(read_tables(dump, topology))
        except InputError as error:
            tables = replace(stored, flaw=f"they could not be read again after the run ({error.problem})")
        topology = replace(topology, tables=tables)
    save_tables(topology.tables, folder)
    return topology


def _run(argv: Sequence[str], output: IO[bytes], deadline_s: float) -> tuple[int, bytes]:
    """Run a tool to its end, and return its exit status and what it wrote to stderr."""
    if not shutil.which(argv[0]):
        raise InputError("is not on rank 0's PATH (it is in infiniband-diags, often under /usr/sbin)")
    _log.info("running %s, for at most %g s", argv[0], deadline_s)
    with tempfile.TemporaryFile() as errors:
        tool = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            status = tool.wait(deadline_s)
        except subprocess.TimeoutExpired:
            with suppress(OSError, subprocess.TimeoutExpired):  # a site's wrapper may run it as root
                os.killpg(tool.pid, signal.SIGKILL)
                tool.wait(1)
            raise InputError(f"did not end in {deadline_s:.4g} s (--timeout gives it longer)") from None
        errors.seek(0)
        return status, errors.read()


def _complaint(status: int, said: bytes) -> str:
    lines = said[-1000:].decode(errors="replace").strip().splitlines()
    return f'it said "{lines[-1][:200]}", and usually needs root' if lines else f"exit status {status}"
