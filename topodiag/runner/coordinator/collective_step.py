"""The step behind `collectives`: a round for each grouping and variant, then repeats of what was slow."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from topodiag.analysis.group_speeds import has_failed, plan_repeats
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.journal.records import CollectiveRound, CollectiveRow, Key, Notices
from topodiag.probe.binding import Binding
from topodiag.runner.coordinator.collective_round import CollectiveMeasurement, Workload
from topodiag.runner.coordinator.communicators import Group
from topodiag.runner.coordinator.session import Position, Session
from topodiag.runner.coordinator.startup import Started
from topodiag.runner.coordinator.turns import split_by_plane
from topodiag.runner.settings import Settings
from topodiag.schedule.cases import BROADCAST, DTYPES, MPI_DTYPES, REDOPS, Case, all_cases
from topodiag.schedule.groups import Grouping, every_size, groups_of
from topodiag.schedule.rounds import SITE
from topodiag.schedule.variants import Variant
from topodiag.topology.fabric import Fabric

_log = logging.getLogger(__name__)
USUAL_GROUPINGS = (Grouping("node"), Grouping("rail"), Grouping("world"))
SWEEP_SIZES = (8, 3_000, 2**20)
"""From one element to many chunks, with one that is no multiple of any vector's width."""

Members = Mapping[str, tuple[int, ...]]
"""Each group's ranks, by its name."""


@dataclass(frozen=True)
class CollectiveStep:
    """What the user chose. Whatever is left empty has a default, which `sweep` widens."""

    settings: Settings
    ops: tuple[str, ...]
    groupings: tuple[Grouping, ...] = ()
    dtypes: tuple[str, ...] = ()
    redops: tuple[str, ...] = ()
    in_place: tuple[bool, ...] = (False,)
    root: int | None = None
    sweep: bool = False
    compare_graphs: bool = False
    variants: tuple[Variant, ...] = ()

    def check(self, started: Started) -> None:
        """Raise InputError if this launch cannot do what was asked."""
        transport, bindings = started.launch.transport, _in_one_plane(started.placement.bindings)
        if transport == "tcp":
            raise InputError("the `tcp` transport has no collectives", "give --transport nccl or mpi")
        if fenced := dict.fromkeys(binding.host for binding in bindings if binding.fenced):
            problem = f"ranks on {abridge(fenced)} may not open each other's GPUs, as collectives must"
            raise InputError(problem, "give each all its node's GPUs: under Slurm, --gpu-bind=none")
        needs_nccl = {
            "--compare-graphs": self.compare_graphs,
            "-G": self.settings.graph_launches,
            "--nccl-variants": self.variants,
            **{f"--dtypes {dtype}": dtype not in MPI_DTYPES for dtype in self.dtypes},
        }
        for flag, given in needs_nccl.items():
            if given and transport != "nccl":
                raise InputError(f"{flag} needs NCCL, and the transport is `{transport}`", "leave it out")
        for members in self._plan(Fabric(started.topology), bindings).values():
            for name, ranks in members.items():
                if BROADCAST in self.ops and (self.root or 0) >= len(ranks):
                    problem = f"--root {self.root} is outside {name}, which has {len(ranks)} members"
                    raise InputError(problem, "the root is a place within each group, counted from 0")

    def run(self, session: Session, position: Position) -> None:
        """Measure and journal every round that is not finished."""
        bindings = {binding.rank: binding for binding in _in_one_plane(session.bindings)}
        plan = session.coordinator.while_busy(partial(self._plan, session.fabric, list(bindings.values())))
        workload = self._workload(session.launch.transport)
        rounds = _Rounds(session, position, bindings)
        for number, (grouping, members) in enumerate(plan.items()):
            key = Key(position.cycle, position.step, round=number * (1 + len(self.variants)))
            rows = rounds.measure(key, members, workload)
            sound = rounds.sound(members)
            for offset, variant in enumerate(self.variants if sound and rows else (), 1):
                like = replace(_at_size_of(rows, workload), variant=variant)
                rounds.measure(key._replace(round=key.round + offset), sound, like)
            if not members and self.groupings:
                rounds.note_empty(grouping)
        rounds.repeat_slow(
            {name: ranks for members in plan.values() for name, ranks in members.items()}, workload
        )

    def _plan(self, fabric: Fabric, bindings: Sequence[Binding]) -> dict[Grouping, Members]:
        endpoint_of = {binding.rank: binding.endpoint for binding in bindings}
        groupings = self.groupings or (every_size(len(bindings)) if self.sweep else USUAL_GROUPINGS)
        plan: dict[Grouping, Members] = {g: groups_of(g, fabric, endpoint_of) for g in groupings}
        if not (self.groupings or self.sweep):
            # On one node, or with one rail, that group is the world.
            plan |= {
                g: {} for g in USUAL_GROUPINGS[:-1] if any(len(r) == len(bindings) for r in plan[g].values())
            }
        return plan

    def _workload(self, transport: str) -> Workload:
        every_dtype = DTYPES if transport == "nccl" else MPI_DTYPES
        dtypes = self.dtypes or (every_dtype if self.sweep else DTYPES[:1])
        redops = self.redops or (REDOPS if self.sweep else REDOPS[:1])
        root = self.root if self.root is not None else -1 if self.sweep else 0
        settings = replace(self.settings, sizes=self.settings.sizes or SWEEP_SIZES * self.sweep)
        timed = not self.sweep or settings.iters is not None
        return Workload(
            tuple(all_cases(self.ops, dtypes, redops, self.in_place, root)),
            settings,
            timed,
            self.compare_graphs,
        )


class _Rounds:
    """One run of the step: its rounds so far, whether measured now or by an interrupted job."""

    def __init__(self, session: Session, position: Position, bindings: Mapping[int, Binding]) -> None:
        self._session, self._position, self._bindings = session, position, bindings
        self._records: list[CollectiveRound] = []

    def measure(self, key: Key, members: Members, workload: Workload) -> Sequence[CollectiveRow]:
        session, record = self._session, self._position.finished.get(key)
        if not isinstance(record, CollectiveRound):
            if not members:
                return ()
            profile = workload.variant.profile if workload.variant else SITE
            groups = {
                Group(
                    tuple(self._bindings[r] for r in ranks), profile, one_rail=name.startswith("rail:")
                ): name
                for name, ranks in members.items()
            }
            _log.debug("%s: groups %s", key, abridge(members))
            record = CollectiveMeasurement(session.workers, groups, workload).measure(
                key, session.first_contact
            )
            session.record(record)
            if not session.quiet:
                session.say(_summary(record, len(self._records)))
        self._records.append(record)
        return record.rows

    def sound(self, members: Members) -> Members:
        """Leave out the groups that have failed: each costs one deadline, and no more."""
        rows = (row for record in self._records for row in record.rows)
        failed = {row.group for row in rows if has_failed(row) and row.variant is None}
        return {name: ranks for name, ranks in members.items() if name not in failed}

    def note_empty(self, grouping: Grouping) -> None:
        why = "; leaves need a topology with a fabric" * (grouping.kind == "leaf")
        notice = Notice("note", "groups", "", f"--groups {grouping} gave no group of two or more ranks{why}")
        self._session.record(Notices(time.time(), (notice,)))

    def repeat_slow(self, members: Members, workload: Workload) -> None:
        session, key = self._session, Key(self._position.cycle, self._position.step)
        plan = partial(plan_repeats, session.fabric, session.launch, self._records)
        while repeats := session.coordinator.while_busy(partial(plan, key.attempt + 1)):
            key = key._replace(attempt=key.attempt + 1)
            for number, repeat in enumerate(repeats):
                chosen = self.sound({name: members[name] for name in repeat.groups if name in members})
                again = replace(_at_size_of(repeat.rows, workload), compare_graphs=False)
                again = replace(
                    again,
                    cases=tuple(case for case in again.cases if _ran(case, repeat.rows)),
                    settings=replace(again.settings, sizes=again.settings.sizes[-1:]),
                )
                self.measure(key._replace(round=number), chosen, again)


def _in_one_plane(bindings: Sequence[Binding]) -> Sequence[Binding]:
    """Return one binding for each rank. Collectives are not pinned, so they use the other planes too."""
    return next(iter(split_by_plane(bindings)), ())


def _at_size_of(rows: Iterable[CollectiveRow], workload: Workload) -> Workload:
    """Where the size was left to us, keep the one that earlier rows had. It was a power of two."""
    if workload.settings.sizes:
        return workload
    size_bytes = 1 << (max(row.size_bytes for row in rows) - 1).bit_length()
    return replace(workload, settings=replace(workload.settings, sizes=(size_bytes,)))


def _ran(case: Case, rows: Iterable[CollectiveRow]) -> bool:
    return any(replace(case, root=None) == Case(row.op, row.dtype, row.redop, row.in_place) for row in rows)


def _summary(record: CollectiveRound, number: int) -> str:
    rows = record.rows
    if not rows:
        return f"round {number}: no group was measured"
    groups = dict.fromkeys(row.group for row in rows)
    name = f"round {number}" + " (a repeat)" * bool(record.key.attempt)
    who = rows[0].group + f" and {len(groups) - 1} more" * (len(groups) > 1)
    parts = [f"{name}: {who}" + f" under {rows[0].variant}" * bool(rows[0].variant)]
    if speeds := [row.busbw for row in rows if row.judged]:
        spread = dict.fromkeys(f"{speed:.3g}" for speed in (min(speeds), max(speeds)))
        parts.append(f"busbw {' to '.join(spread)} GB/s")
    if any(row.wrong is not None for row in rows):
        parts.append(f"{sum(row.wrong or 0 for row in rows)} wrong")
    if n_failed := sum(map(has_failed, rows)):
        parts.append(f"{n_failed} failed")
    return ", ".join(parts)
