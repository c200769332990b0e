"""Continue an interrupted burn-in.

`read_progress` finds how far it came, `check_same_run` and `rejoin` refuse to continue it as a different one,
and `repair_journal` measures again what damaged lines of the journal held.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from topodiag.analysis.analyzers.notices import ENDINGS
from topodiag.analysis.slurm_job import slurm_job_of
from topodiag.analysis.wording import listed
from topodiag.errors import InputError
from topodiag.journal.codec import JOURNAL_FILE, encode
from topodiag.journal.reader import MAX_LINE_BYTES, is_run_folder, read_lines
from topodiag.journal.records import (
    CollectiveRound,
    End,
    Key,
    Launch,
    Notice,
    Notices,
    PairRound,
    Record,
    Run,
    StepEnd,
)
from topodiag.messages import counted
from topodiag.probe.assignment import link_planes
from topodiag.runner.burnin.suite import Suite
from topodiag.runner.session import Position, Session
from topodiag.runner.startup import Started
from topodiag.topology.layout import with_rails
from topodiag.topology.model import Cable, Topology

TERMS = "suite"
"""The launch record's setting that holds what a resumed run must keep."""
MOST_CHANGES_NAMED = 3

_NO_ROUND = re.compile(rb'"record":"(notices|launch)"')
"""What such a line held cannot be measured again, and may have been a finding."""
_AFTER_ANY_ROUND = 2**63


@dataclass
class LastJob:
    """The latest launch of a run, and what the journal holds of its end."""

    launch: Launch
    last_time: float
    """That of its last round."""
    notices: list[Notice] = field(default_factory=list)
    """What was said of its end."""

    def nodes(self, topology: Topology) -> tuple[str, ...]:
        """Return the nodes that it ran on."""
        return tuple(dict.fromkeys(topology.endpoints[end].node for end in self.launch.endpoints))

    def leader(self, topology: Topology) -> str | None:
        """Return the node of rank 0, unless that rank sat out."""
        by_rank = dict(zip(self.launch.ranks, self.launch.endpoints, strict=False))
        return topology.endpoints[by_rank[0]].node if 0 in by_rank else None


@dataclass(frozen=True)
class Progress:
    """How far a burn-in has come."""

    position: Position = field(default_factory=Position)
    """The step to run next, with those of its rounds that are finished."""
    spent_s: float = 0.0
    """The time that jobs have spent on it, without the waits between them."""
    ended: bool = False
    damaged: bool = False
    """Some line of the journal cannot be read."""
    last_job: LastJob | None = None


def read_progress(run: Run, n_steps: int) -> Progress:
    """Read a journal through, keeping only the rounds of its unfinished step."""
    at, earlier_s, ended, damaged = (0, 0), 0.0, False, False
    job: LastJob | None = None
    began_with: Sequence[int] | None = None
    finished: dict[Key, Record] = {}
    for record in run.records():
        if isinstance(record, Launch):
            earlier_s, job, ended = earlier_s + _span_s(job), LastJob(record, record.time), False
        elif job is None:
            continue
        elif isinstance(record, Notices):
            damaged |= any(notice.kind == "journal" for notice in record.notices)
            job.notices += (notice for notice in record.notices if notice.kind in (*ENDINGS, "stall"))
        else:
            job.last_time, job.notices, ended = record.time, [], isinstance(record, End)
        if isinstance(record, StepEnd):
            at, finished, began_with = divmod(record.cycle * n_steps + record.step + 1, n_steps), {}, None
        elif isinstance(record, PairRound | CollectiveRound):
            if record.key[:2] != at or not finished:
                at, finished, began_with = record.key[:2], {}, job.launch.endpoints
            finished[record.key] = record
    return Progress(Position(*at, began_with, finished), earlier_s + _span_s(job), ended, damaged, job)


def _span_s(job: LastJob | None) -> float:
    return max(job.last_time - job.launch.time, 0.0) if job else 0.0


def has_begun(folder: Path) -> bool:
    """Tell whether a folder's job lived to write its first record."""
    if not is_run_folder(folder):
        return False
    with (folder / JOURNAL_FILE).open("rb") as file:
        return all(file.readline(MAX_LINE_BYTES).endswith(b"\n") for _ in ("header", "launch"))


def check_same_run(run: Run, terms: Mapping[str, Any], topology: Topology | None) -> None:
    """Raise InputError unless the suite and the topology are those that the run began with."""
    launch = first_launch(run)
    if TERMS not in launch.settings:
        raise InputError(f"holds a run of {launch.command}, not a burn-in", "check --out", run.folder)
    _refuse(run, "suite", _suite_changes(launch.settings[TERMS], terms))
    if topology:
        _refuse(run, "topology", topology_changes(run.topology, topology))


def rejoin(run: Run, started: Started, last_job: LastJob | None) -> Started:
    """Number a new job's endpoints as the run does, whose topology the first job's hosts may have shaped."""
    was, index = first_launch(run), run.topology.index
    _refuse(
        run, "launch", _changes("", {"transport": was.transport}, {"transport": started.launch.transport})
    )
    labels = [started.topology.labels[endpoint] for endpoint in started.launch.endpoints]
    _refuse(run, "launch", (f"endpoint {label} was added" for label in labels if label not in index))
    bindings = link_planes([replace(b, endpoint=index[b.label]) for b in started.placement.bindings])
    ranks = dict(sorted(zip((index[label] for label in labels), started.launch.ranks, strict=True)))
    settings = dict(started.launch.settings)
    if "slurm" in settings and last_job:  # a node that has gone may still need its drain line
        known = slurm_job_of(last_job.launch).nodes
        settings["slurm"] = settings["slurm"] | {"nodes": {**known, **settings["slurm"]["nodes"]}}
    return replace(
        started,
        topology=run.topology,
        placement=replace(started.placement, topology=run.topology, bindings=bindings),
        launch=replace(
            started.launch, endpoints=tuple(ranks), ranks=tuple(ranks.values()), settings=settings
        ),
    )


def first_launch(run: Run) -> Launch:
    """Return the launch that began a run."""
    return next(record for record in run.records() if isinstance(record, Launch))


def _refuse(run: Run, what: str, changes: Iterable[str]) -> None:
    if found := list(changes):
        problem = f"cannot be resumed, as its {what} has changed: {listed(found, MOST_CHANGES_NAMED)}"
        raise InputError(problem, "undo the change, or begin a new run with another --out", run.folder)


def _suite_changes(was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    yield from _changes("", {**was, "steps": None}, {**now, "steps": None})
    for number, (old, new) in enumerate(zip_longest(was.get("steps", ()), now["steps"]), 1):
        if not (old and new):
            yield f"step {number} ({(old or new)['command']}) was {'removed' if old else 'added'}"
        elif old["command"] != new["command"]:
            yield f"step {number} was {old['command']} and is now {new['command']}"
        else:
            yield from _changes(f" of step {number}", old["flags"], new["flags"])


def topology_changes(was: Topology, now: Topology) -> Iterator[str]:
    """Yield the differences between two topologies, but for wiring that a job had to assume or probe."""
    if now.lacks_rails and now.rails != was.rails:  # the first job named them
        now = with_rails(now, was.rails)
    yield from _changes("", _settings(was), _settings(now))
    old_parts, new_parts = _parts(was), _parts(now)
    for name in old_parts | new_parts:
        old, new = old_parts.get(name), new_parts.get(name)
        if old is None or new is None:
            yield f"{name} was {'removed' if new is None else 'added'}"
        elif old != new:
            yield from _changes(f" of {name}", _values(old), _values(new))


def _settings(topology: Topology) -> dict[str, Any]:
    whole = {name: getattr(topology, name) for name in ("name", "routing", "nvlink_gbytes_per_s", "contract")}
    return whole | _values(topology.marks) | _values(topology.link_health)


def _parts(topology: Topology) -> dict[str, Any]:
    assumed = {switch.name for switch in topology.switches if switch.assumed}
    parts: dict[str, Any] = {f"node {node.name}": node for node in topology.nodes}
    parts |= {f"endpoint {endpoint.label}": endpoint for endpoint in topology.endpoints}
    parts |= {f"switch {switch.name}": switch for switch in topology.switches if not switch.assumed}
    between: dict[str, list[Cable]] = {}
    for cable in topology.cables:
        # An assumed switch may be the job's own, but the speed of a cable to it is the file's.
        name = " - ".join(end for end in (cable.a, cable.b) if end not in assumed)
        between.setdefault(name, []).append(replace(cable, a="", b=""))
    for ends, cables in between.items():
        for number, cable in enumerate(cables, 1):
            parts[f"cable {ends} (number {number})" if number > 1 else f"cable {ends}"] = cable
    return parts


def _values(part: Any) -> dict[str, Any]:
    return {column.name: getattr(part, column.name) for column in fields(part)}


def _changes(where: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key in {**was, **now}:
        if was.get(key) != now.get(key):
            old, new = ("not set" if side.get(key) in (None, ()) else side[key] for side in (was, now))
            yield f"{'speed in GB/s' if key == 'gbytes_per_s' else key}{where} was {old} and is now {new}"


def repair_journal(session: Session, suite: Suite, progress: Progress) -> None:
    """Fill the holes in finished steps. Those of the step that is under way are filled as it goes on."""
    journal, busy = session.journal, session.coordinator.while_busy
    damage = _Damage(journal.folder, len(session.fabric.topology.endpoints), len(suite.steps))
    busy(damage.read)
    under_way = (
        _AFTER_ANY_ROUND if progress.ended else damage.index(progress.position.cycle, progress.position.step)
    )
    made: list[Record] = []
    for index, position in damage.positions.items():
        if index < under_way:
            with journal.diverted(made):
                suite.steps[position.step].work.run(session, position)
            if index not in damage.ended:
                began = [record.time for record in position.finished.values()]
                made.append(StepEnd(position.cycle, position.step, max(began, default=time.time())))
    placed = sorted(((place, r) for r in made if (place := _place(r))), key=lambda pair: pair[0])
    filled = {damage.index(*place[:2]) for place, _ in placed}
    repaired = {
        number
        for number, steps in damage.damaged.items()
        if number not in damage.beyond_repair and any(i in filled or i >= under_way for i in steps)
    }
    if placed or repaired:
        busy(lambda: journal.rewrite(damage.lines_with(placed, repaired)))
        message = f"{counted(len(repaired), 'damaged line')} of the journal: what was lost was measured again"
        said = [notice for record in made if isinstance(record, Notices) for notice in record.notices]
        session.record(Notices(time.time(), (*said, Notice("note", "repaired", "", message))))
        session.say(message)


def _place(record: Record | None) -> Key | None:
    """Return where a record belongs among the rounds and the ends of steps; None for any other."""
    if isinstance(record, StepEnd):
        return Key(record.cycle, record.step, _AFTER_ANY_ROUND)
    return record.key if isinstance(record, PairRound | CollectiveRound) else None


class _Damage:
    """The damaged lines of a journal, and what is left of the steps that they may have belonged to."""

    def __init__(self, folder: Path, n_endpoints: int, n_steps: int) -> None:
        self._folder, self._n_endpoints, self._n_steps = folder, n_endpoints, n_steps
        self.damaged: dict[int, range] = {}
        """By line, those steps, counted through the run."""
        self.beyond_repair: set[int] = set()
        self.positions: dict[int, Position] = {}
        self.ended: set[int] = set()

    def index(self, cycle: int, step: int) -> int:
        return cycle * self._n_steps + step

    def read(self) -> None:
        due, open_lines, last = 0, [], -1
        for (number, *_), line, record in read_lines(self._folder, self._n_endpoints):
            if record is None:
                self.damaged[number] = range(due, due + 1)
                open_lines.append(number)
                if _NO_ROUND.search(line):
                    self.beyond_repair.add(number)
            elif place := _place(record):
                last = self.index(place.cycle, place.step)
                self.damaged |= {earlier: range(min(due, last), last + 1) for earlier in open_lines}
                due, open_lines = last + isinstance(record, StepEnd), []
        self._gather({index for steps in self.damaged.values() for index in steps if index <= last})

    def _gather(self, wanted: set[int]) -> None:
        rounds: dict[int, dict[Key, Record]] = {index: {} for index in sorted(wanted)}
        began_with: dict[int, Sequence[int]] = {}
        launched: Sequence[int] = ()
        for _, _, record in read_lines(self._folder, self._n_endpoints):
            if isinstance(record, Launch):
                launched = record.endpoints
            elif record and (place := _place(record)):
                index = self.index(place.cycle, place.step)
                if index not in wanted:
                    continue
                began_with.setdefault(index, launched)
                if isinstance(record, StepEnd):
                    self.ended.add(index)
                else:
                    rounds[index][place] = record
        self.positions = {
            index: Position(*divmod(index, self._n_steps), began_with.get(index), finished)
            for index, finished in rounds.items()
        }

    def lines_with(self, placed: Sequence[tuple[Key, Record]], without: set[int]) -> Iterator[bytes]:
        """Yield the journal's lines, less some damaged ones, and with new records where they belong."""
        waiting = list(reversed(placed))
        for (number, *_), line, record in read_lines(self._folder, self._n_endpoints):
            place = Key(_AFTER_ANY_ROUND) if isinstance(record, End) else _place(record)
            while waiting and place and waiting[-1][0] < place:
                yield encode(waiting.pop()[1])
            if number not in without:
                yield line
        yield from (encode(record) for _, record in reversed(waiting))
