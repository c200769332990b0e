"""Find where an interrupted burn-in stands, and refuse to continue it as a different one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from topodiag.analysis.history.notices import ENDINGS
from topodiag.analysis.history.wording import listed
from topodiag.analysis.slurm_commands import slurm_job_of
from topodiag.errors import InputError
from topodiag.journal.codec import JOURNAL_FILE
from topodiag.journal.notice import Notice
from topodiag.journal.reader import MAX_LINE_BYTES, is_run_folder
from topodiag.journal.records import (
    CollectiveRound,
    End,
    Key,
    Launch,
    Notices,
    PairRound,
    Record,
    Run,
    StepEnd,
)
from topodiag.probe.assignment import link_planes
from topodiag.runner.coordinator.session import Position
from topodiag.runner.coordinator.startup import Started
from topodiag.topology.model import Cable, Topology
from topodiag.topology.supplement import lacks_rails, with_rails

TERMS = "suite"
"""The launch record's setting that holds what a resumed run must keep."""
MOST_CHANGES_NAMED = 3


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
        if lacks_rails(topology) and topology.rails != run.topology.rails:  # the first job named them
            topology = with_rails(topology, run.topology.rails)
        _refuse(run, "topology", _topology_changes(run.topology, topology))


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


def _topology_changes(was: Topology, now: Topology) -> Iterator[str]:
    """Yield the differences between two topologies, but for wiring that a job had to assume or probe."""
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
    return whole | _values(topology.marks)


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
        parts |= {f"cable {ends}{f' (number {i})' * (i > 1)}": cable for i, cable in enumerate(cables, 1)}
    return parts


def _values(part: Any) -> dict[str, Any]:
    return {column.name: getattr(part, column.name) for column in fields(part)}


def _changes(where: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key in {**was, **now}:
        if was.get(key) != now.get(key):
            old, new = ("not set" if side.get(key) in (None, ()) else side[key] for side in (was, now))
            yield f"{'speed in GB/s' if key == 'gbytes_per_s' else key}{where} was {old} and is now {new}"
