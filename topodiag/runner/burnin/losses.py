"""Work out which node a burn-in's last job lost, and word that as a finding.

When one rank goes, the launcher kills the rest, and some of those crash first. So the kinds of evidence are
tried in order, from those that a bystander cannot produce to those that it can. Where the best kind points
at several nodes, they are only candidates.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from topodiag.analysis.wording import utc_time
from topodiag.control import exit_monitor
from topodiag.core.parts import Part
from topodiag.hostrange import abridge
from topodiag.journal.heartbeat import JOB, LATE_S
from topodiag.journal.records import Notice, Notices
from topodiag.runner.burnin.resume import LastJob
from topodiag.runner.session import Session
from topodiag.topology.model import Topology

LOOK = "Look in the kernel log and the BMC's event log for a panic, an Xid or the out-of-memory killer."


@dataclass(frozen=True)
class Loss:
    """The nodes that ended a job, and how that is known."""

    nodes: tuple[str, ...]
    how: str
    time: float
    certain: bool = True
    """False if it was only one of them, and the evidence cannot say which."""


@dataclass(frozen=True)
class HostNotes:
    """What the exit monitors on one host wrote, and when they last did."""

    lines: tuple[str, ...]
    time: float

    def after(self, word: str) -> list[str]:
        """Return the rest of each line that begins with a word."""
        return [rest for first, _, rest in (line.partition(" ") for line in self.lines) if first == word]


def start_exit_monitors(session: Session) -> None:
    """Have every active rank leave word if it dies. See `control.exit_monitor`."""
    folder = session.journal.folder.absolute()

    def renew() -> None:
        clear_notes(folder)
        with suppress(OSError):
            (folder / exit_monitor.FOLDER).mkdir(exist_ok=True)

    session.coordinator.while_busy(renew)
    endpoints = session.fabric.topology.endpoints
    nodes = {binding.rank: endpoints[binding.endpoint].node for binding in session.bindings}
    first = {node: rank for rank, node in reversed(nodes.items())}
    orders = {rank: (str(folder), node, first[node] == rank) for rank, node in nodes.items()}
    session.coordinator.call("watch", orders, session.workers.timeout_s)


def read_notes(folder: Path) -> dict[str, HostNotes]:
    """Return the exit monitors' notes by host."""
    notes = {}
    for path in sorted((folder / exit_monitor.FOLDER).glob("[!.]*")):
        with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            time = os.fstat(file.fileno()).st_mtime
            notes[unquote(path.name)] = HostNotes(tuple(file.read(2**16).splitlines()), time)
    return notes


def has_notes(folder: Path) -> bool:
    """Tell whether the end of the last job has yet to be looked into."""
    return (folder / exit_monitor.FOLDER).is_dir()


def clear_notes(folder: Path) -> None:
    """Remove the notes. A rank that still lives then writes to a file that nobody reads."""
    shutil.rmtree(folder / exit_monitor.FOLDER, ignore_errors=True)


def unaccounted_for(notes: Mapping[str, HostNotes]) -> list[str]:
    """Return the hosts with an exit monitor that should outlive the job, and has not written."""
    return [
        host
        for host, own in notes.items()
        if own.after(exit_monitor.WATCHING) and not own.after(exit_monitor.OUTLIVED)
    ]


def find_loss(
    folder: Path, topology: Topology, job: LastJob, named_by_launcher: Sequence[str] = ()
) -> Loss | None:
    """Return the loss that ended a job; None if nothing points to any node."""
    return next(_Evidence(folder, topology, job, named_by_launcher).losses(), None)


def find_hang(folder: Path, topology: Topology, job: LastJob) -> Loss | None:
    """Return a loss that the ranks saw themselves. No other evidence holds for a job that was stopped."""
    return next(_Evidence(folder, topology, job, ()).hangs(), None)


def as_notices(loss: Loss, topology: Topology | None, candidates_fail: bool) -> Notices:
    """Word a loss. A list of candidates only warns, unless `candidates_fail`."""
    moment = utc_time(loss.time)
    if loss.certain:
        named = (
            Notice("fail", "stall", n, f"{n} was lost at {moment}: {loss.how}.", LOOK) for n in loss.nodes
        )
        return Notices(loss.time, tuple(named))
    nodes = set(loss.nodes)
    notice = Notice(
        "fail" if candidates_fail else "warn",
        "stall",
        "",
        f"A rank or a node was lost at {moment}, and the evidence cannot say which: {loss.how}.",
        LOOK,
        endpoints=tuple(
            i for i, end in enumerate(topology.endpoints if topology else ()) if end.node in nodes
        ),
        candidates=loss.nodes,
    )
    return Notices(loss.time, (notice,))


class _Evidence:
    def __init__(self, folder: Path, topology: Topology, job: LastJob, by_launcher: Sequence[str]) -> None:
        self._folder, self._topology, self._job, self._notes = folder, topology, job, read_notes(folder)
        self._nodes = job.nodes(topology)
        self._by_launcher = [node for node in by_launcher if node in self._nodes]
        self._leader = job.leader(topology)

    def losses(self) -> Iterator[Loss]:
        yield from self.hangs()
        yield from filter(None, (kind() for kind in (self._went_down_whole, self._died_alone)))

    def hangs(self) -> Iterator[Loss]:
        return filter(None, (kind() for kind in (self._seen_by_rank_0, self._rank_0_fell_silent)))

    def _seen_by_rank_0(self) -> Loss | None:
        stalled = (Part.parse(n.target, self._topology) for n in self._job.notices if n.kind == "stall")
        if nodes := dict.fromkeys(part.node for part in stalled if part.kind == "endpoint" and part.node):
            return Loss(tuple(nodes), "it stopped answering rank 0", self._job.last_time)
        if self._leader and any(notice.kind == "control" for notice in self._job.notices):
            how = "it ran rank 0, which could no longer reach most other hosts"
            return Loss((self._leader,), how, self._job.last_time)
        return None

    def _rank_0_fell_silent(self) -> Loss | None:
        accusers = {host: own.time for host, own in self._notes.items() if own.after(exit_monitor.SILENCE)}
        if not accusers or not self._leader:
            return None
        try:
            had_stopped = min(accusers.values()) - (self._folder / JOB).stat().st_mtime > LATE_S
        except OSError:
            had_stopped = False
        if had_stopped or self._leader in accusers or len(accusers) > 1:
            return Loss((self._leader,), "it ran rank 0, which fell silent", self._job.last_time)
        how = f"{abridge(accusers)} no longer heard rank 0 on {self._leader}"
        return Loss((self._leader, *accusers), how, self._job.last_time, certain=False)

    def _went_down_whole(self) -> Loss | None:
        gone = unaccounted_for(self._notes)
        if not gone or 2 * len(gone) > sum(
            bool(own.after(exit_monitor.WATCHING)) for own in self._notes.values()
        ):
            return None
        return Loss(tuple(gone), "every process of the job there vanished at once", self._job.last_time)

    def _died_alone(self) -> Loss | None:
        died = {host: own for host, own in self._notes.items() if own.after(exit_monitor.DIED)}
        if 2 * len(died) > len(self._nodes) > 1 and not self._by_launcher:
            return None  # somebody killed the job, one process at a time
        both = [node for node in self._by_launcher if node in died]
        nodes = both or list(dict.fromkeys((*died, *self._by_launcher)))
        time = min((died[node].time for node in nodes if node in died), default=self._job.last_time)
        if len(nodes) != 1:
            how = f"ranks on {abridge(nodes)} ended at about the same time"
            return Loss(tuple(nodes), how, time, certain=False) if nodes else None
        if nodes[0] not in died:
            return Loss(tuple(nodes), "the launcher says that the job first failed there", time)
        ranks = died[nodes[0]].after(exit_monitor.DIED)
        return Loss(tuple(nodes), f"rank {' and rank '.join(ranks)} crashed or was killed", time)
