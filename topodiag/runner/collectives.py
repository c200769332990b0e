"""The step behind `collectives`: a round for each grouping and variant, then repeats of what was slow.

In a round, every group runs the same collectives on its own communicator. A variant is a set of NCCL's
variables, and NCCL's own log must show that it took effect.
"""

import logging
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from topodiag.analysis.analyzers.collectives import has_failed, plan_repeats
from topodiag.capabilities import capabilities, transports
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.journal.records import CollectiveRound, CollectiveRow, Key, Notice, Notices, Status
from topodiag.probe.binding import Binding
from topodiag.runner import sizing
from topodiag.runner.communicators import Communicators, Group, Workers
from topodiag.runner.first_contact import FirstContact
from topodiag.runner.path_evidence import SOFTWARE_KIND, Teardown
from topodiag.runner.session import Position, Session
from topodiag.runner.sizing import Settings, collective_timeout_s, round_timeout_s
from topodiag.runner.startup import Started, split_by_plane
from topodiag.schedule.collectives import (
    ALL_REDUCE,
    BROADCAST,
    COLLECTIVE,
    DTYPES,
    MPI_DTYPES,
    REDOPS,
    Case,
    Grouping,
    Variant,
    all_cases,
    every_size,
    groups_of,
)
from topodiag.schedule.rounds import SITE
from topodiag.topology.fabric import Fabric
from topodiag.transport.protocol import Load, Outcome, Work

_log = logging.getLogger(__name__)
USUAL_GROUPINGS = (Grouping("node"), Grouping("rail"), Grouping("world"))
SWEEP_SIZES = (8, 3_000, 2**20)
"""From one element to many chunks, with one that is no multiple of any vector's width."""
Members = Mapping[str, tuple[int, ...]]
"""Each group's ranks, by its name."""

_CASE_S = 0.5
_TRIAL_S = 0.125
"""A trial this long is not set by latency, so it gives a group's pace."""
_COMPARED_ITERS = 20
_MOST_TROUBLES = 3
_CUT_SHORT = Notice(
    "note", "timeout", "", "slow groups moved less than was asked for, to finish in time", "raise --timeout"
)
Outcomes = dict[Group, list[Outcome]]
"""For each group that finished, what each member saw."""

_VARIANT_ACTION = "check its spelling and its value, and that this version of NCCL uses it on this path"


@dataclass(frozen=True)
class Workload:
    """What every group of a round runs."""

    cases: tuple[Case, ...]
    settings: Settings
    timed: bool = True
    """If not, each case is only checked, and its times are those of that one cold run."""
    compare_graphs: bool = False
    variant: Variant | None = None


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
        if not capabilities(transport).collectives:
            able = " or ".join(other.name for other in transports() if other.collectives)
            raise InputError(f"the `{transport}` transport has no collectives", f"give --transport {able}")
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
            if given and not capabilities(transport).uses_nccl:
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
            working = rounds.working(members)
            if working and rows:
                for offset, variant in enumerate(self.variants, 1):
                    like = replace(_at_size_of(rows, workload), variant=variant)
                    rounds.measure(key._replace(round=key.round + offset), working, like)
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
        every_dtype = DTYPES if capabilities(transport).uses_nccl else MPI_DTYPES
        dtypes = self.dtypes or (every_dtype if self.sweep else DTYPES[:1])
        redops = self.redops or (REDOPS if self.sweep else REDOPS[:1])
        root = self.root if self.root is not None else -1 if self.sweep else 0
        settings = replace(self.settings, sizes=self.settings.sizes or (SWEEP_SIZES if self.sweep else ()))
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
            record = _Measurement(session.workers, groups, workload).measure(key, session.first_contact)
            session.record(record)
            if not session.quiet:
                session.say(_summary(record, len(self._records)))
        self._records.append(record)
        return record.rows

    def working(self, members: Members) -> Members:
        """Leave out the groups that have failed: each costs one deadline, and no more."""
        rows = (row for record in self._records for row in record.rows)
        failed = {row.group for row in rows if has_failed(row) and row.variant is None}
        return {name: ranks for name, ranks in members.items() if name not in failed}

    def note_empty(self, grouping: Grouping) -> None:
        why = "; leaves need a topology with a fabric" if grouping.kind == "leaf" else ""
        notice = Notice("note", "groups", "", f"--groups {grouping} gave no group of two or more ranks{why}")
        self._session.record(Notices(time.time(), (notice,)))

    def repeat_slow(self, members: Members, workload: Workload) -> None:
        session, key = self._session, Key(self._position.cycle, self._position.step)
        plan = partial(plan_repeats, session.fabric, session.launch, self._records)
        while repeats := session.coordinator.while_busy(partial(plan, key.attempt + 1)):
            key = key._replace(attempt=key.attempt + 1)
            for number, repeat in enumerate(repeats):
                chosen = self.working({name: members[name] for name in repeat.groups if name in members})
                again = replace(_at_size_of(repeat.rows, workload), compare_graphs=False)
                again = replace(
                    again,
                    cases=tuple(case for case in again.cases if _ran(case, repeat.rows)),
                    settings=replace(again.settings, sizes=again.settings.sizes[-1:]),
                )
                self.measure(key._replace(round=number), chosen, again)


class _Measurement:
    """Connect, find each group's pace, check and time each case under full load, and disconnect."""

    def __init__(self, workers: Workers, groups: Mapping[Group, str], workload: Workload) -> None:
        """`groups` gives each one's name."""
        self._workers, self._names, self._workload = workers, groups, workload
        self._settings = workload.settings
        timeout_s = collective_timeout_s(self._settings, max(len(group.bindings) for group in groups))
        self._comms = Communicators(workers, COLLECTIVE, list(groups), timeout_s)
        self._salts = count((workers.serial + 1) << 32)
        self._rates: dict[Group, float] = {}

    def measure(self, key: Key, first_contact: FirstContact) -> CollectiveRound:
        """Return the round's record. A group that the network fails has one row that says so."""
        comms, variant, began = self._comms, self._workload.variant, time.time()
        comms.connect()
        sizes = self._choose_sizes()
        rows: list[CollectiveRow] = []
        failed_at: dict[Group, tuple[Case, int]] = {}
        for case in self._workload.cases:
            for size_bytes in sizes:
                rows += self._measure_case(case, size_bytes, last=size_bytes == sizes[-1])
                for group in comms.groups:
                    if group.status != Status.OK:
                        failed_at.setdefault(group, (case, size_bytes))
        # A variant's workers go, so that each round's log shows what its own processes read.
        teardowns = comms.close(retire=variant is not None)
        notices = list(comms.notices)
        crossing = [] if variant else [group for group in comms.groups if group.crosses_network]
        if any(group.status == Status.OK for group in crossing):
            first_contact.note_success()
        elif crossing and (notice := first_contact.review_failure(crossing, self._settings)):
            notices.append(notice)
            for group in crossing:
                group.left_out = True
        # A group that left its path is compared with no other.
        strayed = {self._names[group] for group in comms.groups if group.strayed}
        rows = [replace(row, judged=False) if row.group in strayed else row for row in rows]
        rows += [self._failed_row(g, *where) for g, where in failed_at.items() if variant or not g.left_out]
        if variant:  # its failed rows are reasons for `incomplete` already
            notices = [notice for notice in notices if notice.kind != SOFTWARE_KIND]
            notices += check_variant(variant, [[teardowns[rank] for rank in g.ranks] for g in comms.live])
        return CollectiveRound(key, began, tuple(rows), tuple(dict.fromkeys(notices)))

    def _choose_sizes(self) -> tuple[int, ...]:
        """Find each group's pace by growing trials. All get the same sizes, so that they can be compared."""
        comms, settings, ready = self._comms, self._settings, self._workers.ready
        limits = (ready[rank, g.profile].ring_limit_bytes for g in comms.live for rank in g.ranks)
        limit_bytes = min(limits, default=0)
        largest = (
            min(settings.sizes[-1] * settings.agg_iters, limit_bytes) if settings.sizes else limit_bytes // 4
        )
        growing, size_bytes = comms.live, sizing.FIRST_TRIAL_BYTES
        while growing:
            trial = Work(Case(ALL_REDUCE, redop="sum"), size_bytes)
            # NCCL connects anew for each algorithm, so the first run of a size says little.
            taken = self._run(dict.fromkeys(self._run(dict.fromkeys(growing, trial)), trial))
            self._rates |= {group: size_bytes / _slowest_s(seen) / 1e9 for group, seen in taken.items()}
            growing = [g for g in taken if _slowest_s(taken[g]) < _TRIAL_S and size_bytes < largest]
            nearly = any(_slowest_s(taken[group]) > _TRIAL_S / 4 for group in growing)
            size_bytes = min(size_bytes * (2 if nearly else 8), largest)
        if not comms.live:
            return settings.sizes[-1:] or (sizing.FIRST_TRIAL_BYTES,)
        pace = statistics.median_high(self._rates[group] for group in comms.live)
        sizes = sizing.message_sizes(settings, pace, limit_bytes)
        comms.timeout_s = max(comms.timeout_s, round_timeout_s(settings, sizes[-1], pace))
        return sizes

    def _run(self, works: Mapping[Group, Work]) -> Outcomes:
        """Run each group's work, all at once."""
        comms, salt = self._comms, next(self._salts)
        salted = {group: replace(work, salt=salt) for group, work in works.items() if not group.status}
        staged = comms.each("stage_work", list(salted), lambda group, _: (salted[group],))
        return comms.each("run_work", list(staged), together=True)

    def _measure_case(self, case: Case, size_bytes: int, last: bool) -> list[CollectiveRow]:
        comms, settings, workload = self._comms, self._settings, self._workload
        budget_s = comms.timeout_s / 2
        loads = {g: sizing.fitted_load(settings, size_bytes, self._rates[g], budget_s) for g in comms.live}
        if any(load.size_bytes < size_bytes for load in loads.values()):
            comms.notices.append(_CUT_SHORT)
        works = {g: Work(_rooted(case, g), load.size_bytes, load.agg_iters) for g, load in loads.items()}
        checks = [self._check(works, graph=False)]
        if settings.graph_launches or workload.compare_graphs:
            checks.append(self._check(works, graph=True))
        group_s = {group: _slowest_s(seen) for group, seen in checks[0].items()}
        if workload.timed:
            group_s = self._time(works, group_s, _CASE_S if last else sizing.SWEEP_POINT_S)
        graphs = self._compare_graphs(works, group_s) if workload.compare_graphs else {}
        rows = []
        for group in comms.live:
            row = self._row(group, works[group], group_s[group] / settings.agg_iters)
            row = replace(row, judged=last and workload.timed, graphs=graphs.get(group))
            rows.append(_with_checks(row, group, [c[group] for c in checks]) if settings.check else row)
        return rows

    def _check(self, works: Mapping[Group, Work], graph: bool) -> Outcomes:
        """Run one group of operations on poisoned outputs. It is also the first warm-up."""
        check, planter = self._settings.check, self._settings.plant_wrong_byte
        return self._run(
            {
                g: replace(w, check=check, graph_launches=int(graph), plant_at_rank=planter)
                for g, w in works.items()
            }
        )

    def _time(
        self, works: Mapping[Group, Work], first_s: Mapping[Group, float], target_s: float
    ) -> dict[Group, float]:
        """Return the seconds for one iteration. All groups run for about as long, so the load stays full."""
        settings, budget_s = self._settings, self._comms.timeout_s / 2
        loads = {g: _as_load(works[g], seconds, self._rates[g]) for g, seconds in first_s.items()}
        group_s = {group: sizing.group_s(load) for group, load in loads.items()}
        counts = {group: sizing.warmup_iters(settings, load, budget_s) for group, load in loads.items()}
        warm_ups = {group: replace(works[group], iters=iters) for group, iters in counts.items() if iters}
        group_s |= {group: _slowest_s(seen) / counts[group] for group, seen in self._run(warm_ups).items()}
        counts = {
            g: sizing.timed_load(settings, loads[g], group_s[g], target_s, budget_s).iters for g in loads
        }
        if any(iters < (settings.iters or 0) for iters in counts.values()):
            self._comms.notices.append(_CUT_SHORT)
        launches = settings.graph_launches
        timed = {g: replace(works[g], iters=iters, graph_launches=launches) for g, iters in counts.items()}
        return {g: _slowest_s(seen) / counts[g] / max(1, launches) for g, seen in self._run(timed).items()}

    def _compare_graphs(
        self, works: Mapping[Group, Work], group_s: Mapping[Group, float]
    ) -> dict[Group, dict[str, Any]]:
        """Time the same iterations as plain calls, and as launches of a graph that holds one of them."""
        wanted, budget_s = self._settings.iters or _COMPARED_ITERS, self._comms.timeout_s / 2
        counts = {group: max(1, min(wanted, int(budget_s / seconds))) for group, seconds in group_s.items()}
        plain = self._run({g: replace(works[g], stepwise=True, iters=counts[g]) for g in counts})
        graph = self._run({g: replace(works[g], stepwise=True, graph_launches=counts[g]) for g in plain})
        return {group: _comparison(plain[group], graph[group]) for group in graph}

    def _row(self, group: Group, work: Work, seconds: float) -> CollectiveRow:
        case, n_members, variant = work.case, len(group.bindings), self._workload.variant
        size_bytes = case.real_bytes(work.size_bytes, n_members)
        algbw = size_bytes / seconds / 1e9 if seconds else 0.0
        return CollectiveRow(
            case.op,
            self._names[group],
            tuple(group.ranks),
            tuple(port.endpoint for own in group.bindings for port in (own, *own.other_planes)),
            size_bytes,
            time_us=seconds * 1e6,
            algbw=algbw,
            busbw=algbw * case.bus_factor(n_members),
            wrong=None,
            dtype=case.dtype,
            redop=case.redop,
            in_place=case.in_place,
            root=case.root,
            variant=variant.name if variant else None,
        )

    def _failed_row(self, group: Group, case: Case, size_bytes: int) -> CollectiveRow:
        row = self._row(group, Work(_rooted(case, group), size_bytes), 0.0)
        # An error says more than the other members' wait for it.
        troubles = sorted(group.troubles, key=lambda trouble: trouble.only_waited)[:_MOST_TROUBLES]
        return replace(row, status=group.status, detail="; ".join(trouble.text for trouble in troubles))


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
    repeat = " (a repeat)" if record.key.attempt else ""
    others = f" and {len(groups) - 1} more" if len(groups) > 1 else ""
    variant = f" under {rows[0].variant}" if rows[0].variant else ""
    parts = [f"round {number}{repeat}: {rows[0].group}{others}{variant}"]
    if speeds := [row.busbw for row in rows if row.judged]:
        spread = dict.fromkeys(f"{speed:.3g}" for speed in (min(speeds), max(speeds)))
        parts.append(f"busbw {' to '.join(spread)} GB/s")
    if any(row.wrong is not None for row in rows):
        parts.append(f"{sum(row.wrong or 0 for row in rows)} wrong")
    if n_failed := sum(map(has_failed, rows)):
        parts.append(f"{n_failed} failed")
    return ", ".join(parts)


def _rooted(case: Case, group: Group) -> Case:
    """Resolve a root of -1, which stands for the group's last member."""
    return case if case.root is None else replace(case, root=case.root % len(group.bindings))


def _slowest_s(seen: Sequence[Outcome]) -> float:
    """Return the last member's time: a sender is done as soon as its data is buffered."""
    return max(sum(outcome.seconds) for outcome in seen)


def _as_load(work: Work, first_s: float, trial_gbytes_per_s: float) -> Load:
    """Give work the faster of two paces, since its first run may have had to connect."""
    gbytes_per_s = work.size_bytes * work.agg_iters / first_s / 1e9
    if first_s > sizing.TRIAL_S:
        gbytes_per_s = max(gbytes_per_s, trial_gbytes_per_s)
    return Load(work.size_bytes, work.agg_iters, gbytes_per_s=gbytes_per_s)


def _comparison(plain: Sequence[Outcome], graph: Sequence[Outcome]) -> dict[str, Any]:
    plain_us, graph_us = (
        [round(max(step) * 1e6, 2) for step in zip(*(outcome.seconds for outcome in seen), strict=True)]
        for seen in (plain, graph)
    )
    plain_mean_us, graph_mean_us = statistics.fmean(plain_us), statistics.fmean(graph_us)
    return {
        "capture_us": max(outcome.capture_s for outcome in graph) * 1e6,
        "plain_us": plain_us,
        "graph_us": graph_us,
        "plain_mean_us": plain_mean_us,
        "graph_mean_us": graph_mean_us,
        "speedup": plain_mean_us / graph_mean_us,
    }


def _with_checks(row: CollectiveRow, group: Group, checks: Sequence[Sequence[Outcome]]) -> CollectiveRow:
    """Add what the members found: after plain calls, and then after a graph if there was one."""
    wrong = [sum(outcome.wrong for outcome in seen) for seen in checks]
    graphs = row.graphs and {**row.graphs, "plain_wrong": wrong[0], "graph_wrong": wrong[1]}
    spoilt = [
        (binding.endpoint, f"rank {binding.rank}, {way}{outcome.first_wrong}")
        for way, seen in zip(("", "from a graph, "), checks, strict=False)
        for binding, outcome in zip(group.bindings, seen, strict=True)
        if outcome.wrong
    ]
    return replace(
        row,
        wrong=sum(wrong),
        graphs=graphs,
        status=Status.CORRUPT if spoilt else Status.OK,
        wrong_endpoints=tuple(dict.fromkeys(endpoint for endpoint, _ in spoilt)),
        detail=spoilt[0][1] if spoilt else "",
    )


def check_variant(variant: Variant, groups: Sequence[Sequence[Teardown]]) -> list[Notice]:
    """Say what NCCL read, given what the members of each finished group logged.

    NCCL reads some variables only on the ranks that need them, so one member of each group will do.
    """
    problems = []
    for name, value in variant.variables:
        read = [{member.variables[name] for member in group if name in member.variables} for group in groups]
        if others := sorted(text for texts in read for text in texts if not _same(text, value)):
            problems.append(f"NCCL took {name} as {others[0]}, not {value}")
        elif not all(read):
            problems.append(f"NCCL's log does not show that it read {name}")
    if problems:
        message = f"the variant {variant.name} is not proved to have taken effect: {'; '.join(problems)}"
        return [Notice("incomplete", "variant", "", message, _VARIANT_ACTION)]
    settings = ", ".join(map("=".join, variant.variables))
    message = f"the variant {variant.name} ran in new processes, and NCCL's log confirms {settings}"
    return [Notice("note", f"variant {variant.name}", "", message)] if groups else []


def _same(logged: str, given: str) -> bool:
    try:
        return int(logged) == int(given, 0)
    except ValueError:
        return logged.strip().lower() == given.strip().lower()
