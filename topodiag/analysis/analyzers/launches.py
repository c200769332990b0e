"""Whether a run is whole: who was launched and who was measured, and whether its journal has gaps.

This analyzer blames no part. It keeps a run that tested too little from passing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby

import numpy as np

from topodiag.analysis.analyzer import Analyzer, Item, RunState, Step
from topodiag.analysis.analyzers.collectives import loads_the_network
from topodiag.analysis.analyzers.notices import ENDINGS
from topodiag.analysis.result import Result
from topodiag.analysis.wording import name_endpoints, utc_time
from topodiag.arrays import Bools
from topodiag.core.findings import Finding
from topodiag.importers.counters.files import stored_readings
from topodiag.journal.records import End, Launch, Notice, Notices, StepEnd
from topodiag.messages import counted
from topodiag.schedule.diagnose import NETWORK_ROUNDS, diagnosis_rounds
from topodiag.schedule.rounds import LOCAL
from topodiag.topology.fabric import Fabric

_CHECKS_ONLY = ("preflight", "audit")
"""The commands that send no traffic."""
_KEEPS_A_JOURNAL = ("bisection", "diagnose", "latency", "collectives", "burnin")
"""The commands whose rounds are numbered without gaps. Other tools' need not be."""


class Launches(Analyzer):
    """The launches of a run, and the endpoints that each began with."""

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._continuity = _Continuity(self.fabric, state.launch)
        self._n_launches, self._ended = 1, False
        self._launched = state.launched
        self._out_of_service = np.zeros(self.fabric.n_endpoints, bool)
        """The latest job began without them, because a check found them faulty."""
        self._left_at, self._joined_at = np.full((2, self.fabric.n_endpoints), np.nan)
        self._given_reasons: set[str] = set()
        """The kinds of the notices that already make the run incomplete."""
        self._loaded = np.zeros(self.fabric.n_endpoints, bool)
        self._load_seconds = np.zeros(self.fabric.n_endpoints)
        self._collecting_failed = False

    def add(self, item: Item) -> None:
        """Follow the launches, and notice what the journal lacks."""
        if lacking := self._continuity.add(item):
            self.state.add_notices(lacking)
            self._given_reasons.update(n.kind for n in lacking.notices if n.level == "incomplete")
        match item:
            case Launch():
                before, self._launched = self._launched, self.state.launched
                self._left_at[before & ~self._launched] = item.time
                self._joined_at[self._launched & ~before] = item.time
                self._n_launches, self._ended = self._n_launches + 1, False
                self._out_of_service[:] = False
                self._given_reasons.difference_update(ENDINGS)
            case Step():
                self._loaded = _under_load(self.fabric, item)
            case StepEnd():
                self._load_seconds[self._loaded] += self.state.step_seconds
                self._loaded[:] = False
            case Notices():
                self._collecting_failed |= any(notice.kind == "collect" for notice in item.notices)
                self._given_reasons.update(n.kind for n in item.notices if n.level == "incomplete")
                for notice in (n for n in item.notices if n.level in ("fail", "incomplete")):
                    endpoints = list(self.state.endpoints_of(notice))
                    if not self._launched[endpoints].any():
                        self._out_of_service[endpoints] = True
            case End():
                self._ended = True

    def with_measurements(self, result: Result) -> Result:
        """Add how long each endpoint was under load."""
        return replace(result, load_seconds=self._load_seconds)

    def incomplete(self, findings: Sequence[Finding]) -> Iterator[str]:
        """Say if the run did not end, or left out endpoints that it should have measured."""
        state, launch = self.state, self.state.launch
        if not self._ended and state.run.running:
            yield "the run is still going; `topodiag status` says how far it has come"
        elif not self._ended:
            remedy = "continue it with --resume" if launch.command == "burnin" else "run it again"
            yield f"the run was cut off before its end; {remedy}"
        elif launch.command not in _CHECKS_ONLY and (state.crossed_a_cable or not self._given_reasons):
            yield from self._unmeasured()
        absent = ~self._launched & ~self._out_of_service
        if launch.require_all and absent.any():
            yield f"--require-all: not launched: {self._describe(absent)}; add them to the job"
        if self._collecting_failed and (unread := self._not_collected()):
            yield f"--collect did not read the switches' {' or '.join(unread)}; the notes say why"

    def notes(self, findings: Sequence[Finding]) -> Iterator[str]:
        """Say if the job covers only part of the topology, or if its nodes changed."""
        state, launch = self.state, self.state.launch
        measured_any = (state.measured & self._launched).any()
        if measured_any and not state.crossed_a_cable and len(self.fabric.topology.nodes) == 1:
            yield "no network link was measured: every rank ran on one host"
        never = ~self._launched & ~state.dropped & ~self._out_of_service
        if never.any() and not launch.require_all and launch.command != "audit":
            yield f"the job covers part of the topology; untested: {self._describe(never)}"
        if self._n_launches > 1:
            yield f"the run was resumed {counted(self._n_launches - 1, 'time')}"
        for times, who, text in (
            (self._left_at, state.dropped, "dropped from the job, and untested since"),
            (self._joined_at, self._launched, "added to the job, and tested without a break only since"),
        ):
            for time in np.unique(times[who & np.isfinite(times)]):
                yield f"{self._describe(who & (times == time))}: {text} {utc_time(time)}"

    def _not_collected(self) -> list[str]:
        run = self.state.run
        unread = {
            "counters": not (run.counters or stored_readings(run.folder)),
            "forwarding tables": not run.topology.tables and run.topology.routing not in ("adaptive", "ecmp"),
        }
        return [name for name, lacking in unread.items() if lacking]

    def _unmeasured(self) -> list[str]:
        command, launched, crossed_a_cable = (
            self.state.launch.command,
            self._launched,
            self.state.crossed_a_cable,
        )
        measured = self.state.measured & launched
        hint = "give the launcher its hosts (mpirun -hostfile FILE, or srun -N)"
        if command == "analyze":
            hint = "add measurements between nodes"
            if not measured.any():
                return ["the input holds no measurement; give logs or a CSV that do"]
        if self._out_of_service.any() and not crossed_a_cable:
            return ["no cable was measured: too few endpoints have a working NIC"]
        if launched.sum() < 2 and not measured.any():
            return [f"one rank alone has no partner to measure with; start several (mpirun -n) and {hint}"]
        nodes = self.fabric.node_of
        if not crossed_a_cable and len(np.unique(nodes)) > 1:
            if len(np.unique(nodes[launched])) > 1 and command != "analyze":
                hint = "choose a pairing or groups that join different nodes"
            return [f"no cable was measured, though the topology has several nodes; {hint}"]
        missed = launched & ~measured
        if missed.any():
            in_groups = command == "collectives"
            hint = "add --groups that include them" if in_groups else "add a partner that each can reach"
            return [f"launched but not measured: {self._describe(missed)}; {hint}"]
        return []

    def _describe(self, chosen: Bools) -> str:
        names = name_endpoints(self.fabric.topology, np.flatnonzero(chosen))
        return f"{counted(int(chosen.sum()), 'endpoint')} ({names})"


def _under_load(fabric: Fabric, step: Step) -> Bools:
    """Return the endpoints that moved large messages to or from another node, where there is one."""
    loaded, node = np.zeros(fabric.n_endpoints, bool), fabric.node_of
    for round_ in chain.from_iterable(step.turns.values()):
        if round_.saturating and not round_.latency:
            apart = (node[round_.src] != node[round_.dst]) | (len(fabric.topology.nodes) == 1)
            rows = apart & (round_.gbytes_per_s > 0)
            loaded[round_.src[rows]] = loaded[round_.dst[rows]] = True
    if step.launch.rails_chosen:  # otherwise nothing shows which network the collectives took
        for row in (row for round_ in step.collectives for row in round_.rows):
            loaded[list(row.endpoints)] |= loads_the_network(fabric, row)
    return loaded


class _Continuity:
    """Checks that a journal holds all that its jobs measured, and that each job said why it ended."""

    def __init__(self, fabric: Fabric, first: Launch) -> None:
        self._fabric, self._launch = fabric, first
        self._open: tuple[int, int] | None = None
        """The cycle and number of a step whose end has not come yet."""
        self._last: tuple[int, int] | None = None
        self._accounted_for = False
        """The latest job has ended, or said why it could not go on."""

    def add(self, item: Item) -> Notices | None:
        """Take in the next item, and return what is amiss before it."""
        if isinstance(item, Launch):
            silent, self._launch, self._accounted_for = not self._accounted_for, item, False
            return Notices(item.time, (_killed(item),)) if silent else None
        if isinstance(item, Notices):
            self._accounted_for |= any(notice.kind in (*ENDINGS, "stall") for notice in item.notices)
            return None
        self._accounted_for |= isinstance(item, End)
        gap = next(self._gaps(item), None) if self._launch.command in _KEEPS_A_JOURNAL else None
        if isinstance(item, Step):
            self._open = self._last = item.cycle, item.number
        elif isinstance(item, StepEnd):
            self._open, self._last = None, (item.cycle, item.step)
        message = f"the journal lacks {gap}, so it was changed or damaged"
        return Notices(0.0, (Notice("incomplete", "gap", "", message, "measure again"),)) if gap else None

    def _gaps(self, item: Step | StepEnd | End) -> Iterator[str]:
        suite = self._launch.settings.get("suite") or {}
        n_steps = len(suite.get("steps", ()))
        if isinstance(item, End):
            if suite and self._open:
                yield f"the end of {_name(*self._open)}"
            if (
                n_steps
                and self._last
                and not suite.get("duration")
                and self._last < ((suite.get("cycles") or 0) - 1, n_steps - 1)
            ):
                yield f"all that follows {_name(*self._last)}"
            return
        at = (item.cycle, item.number if isinstance(item, Step) else item.step)
        due = (
            divmod(self._last[0] * n_steps + self._last[1] + 1, n_steps) if self._last and n_steps else (0, 0)
        )
        if n_steps and at != self._last and at > due:
            yield _name(*due)
        if isinstance(item, StepEnd) and self._open != at and n_steps and len(self._launch.endpoints) > 1:
            yield f"the rounds of {_name(*at)}"
        if isinstance(item, Step) and not self._is_whole(item):
            yield f"rounds of {_name(*at)}"

    def _is_whole(self, step: Step) -> bool:
        for written in step.turns.values():
            rounds = sorted(written, key=lambda round_: round_.key)  # one that was damaged comes again later
            for attempt, (number, batch) in enumerate(groupby(rounds, lambda round_: round_.key.attempt)):
                if number != attempt or any(round_.key.round != n for n, round_ in enumerate(batch)):
                    return False
            fixed = sum(round_.role in ("leaf", "spine") for round_ in rounds)
            # A plan ends with its local rounds. That holds for every release, whose plans differ in length.
            reached_its_end = any(round_.role == "local" for round_ in rounds)
            if step.finished and 0 < fixed < NETWORK_ROUNDS and not (reached_its_end or rounds[0].traces):
                planned = diagnosis_rounds(self._fabric, step.launch.endpoints, step.cycle)
                if fixed < sum(round_.profile != LOCAL for round_ in planned):
                    return False
        return True


def _name(cycle: int, step: int) -> str:
    return f"step {step + 1} of cycle {cycle + 1:,}"


def _killed(resumed: Launch) -> Notice:
    message = (
        f"The job before the one of {utc_time(resumed.time)} ended without a word, as it does when a rank "
        "or a node is killed or crashes. The journal does not say which."
    )
    return Notice("warn", "stall", "", message, "Read that job's output, and its hosts' kernel logs.")
