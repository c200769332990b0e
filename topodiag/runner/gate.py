"""A gate's session: it measures while there is time, and goes on without a host that hangs.

A round is begun only if it should end in time for the analysis. One that runs over is given up, and counts
for nothing. The job may then have to end by force, so all but the first rounds leave room for a deadline.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from topodiag.analysis.retests.batch import plan_retests
from topodiag.capabilities import capabilities
from topodiag.journal.records import STEERED, Key, Launch, Notice, Notices, PairRound, StepEnd
from topodiag.journal.writer import Journal
from topodiag.runner.budget import Budget
from topodiag.runner.communicators import stall_notice
from topodiag.runner.dispatch import OutOfTime, Stall
from topodiag.runner.pair_step import PairStep
from topodiag.runner.session import Position, Session
from topodiag.runner.sizing import Settings
from topodiag.runner.startup import Started
from topodiag.schedule.gate import gate_rounds
from topodiag.schedule.rounds import Round
from topodiag.topology.fabric import Fabric

_ANSWER_S, _ANSWER_SHARE, _ANSWER_S_PER_ENDPOINT = 0.5, 0.05, 0.001
"""Kept for the analysis and the output. Their sum is several times what those take on one core."""
_LEAST_BUDGET_TO_TRACE_S = 120.0
_FIRST_ROUNDS = 6
"""Three pairings, both ways: enough for an endpoint that first has no partner, and then a faulty one."""
_BEFORE_THE_OFFERS = ("bind", "prepare")


class GateSession(Session):
    """A session within a budget. Each turn, such as a plane's, gets an equal share of what is left."""

    def __init__(self, budget: Budget, started: Started, journal: Journal) -> None:
        super().__init__(started, journal)
        self._budget_s = budget.seconds
        self._answer_s = _ANSWER_S + _ANSWER_SHARE * budget.seconds
        self._answer_s += _ANSWER_S_PER_ENDPOINT * self.fabric.n_endpoints
        self._ends_at = self.coordinator.stop_at = budget.ends_at - self._answer_s
        self._spare_s = min(self.workers.timeout_s, budget.timeout_s)
        self._turn_ends_at: dict[int, float] = {}
        self._round_s = 0.0
        """How long the latest round took in which every pair finished."""
        self._cut_short = ""
        """At what the time ran out, if it did."""

    def run_gate(self, settings: Settings, seed: int) -> None:
        """Measure the planned rounds and their retests, as far as the time goes."""
        local = not capabilities(self.launch.transport).in_host_memory  # or such a round crosses no link

        def plan(fabric: Fabric, endpoints: Sequence[int], cycle: int) -> list[Round]:
            return gate_rounds(fabric, endpoints, seed, local)

        # Probes keep to no turn's share of the time.
        traces = len(self.turns) == 1 and self._budget_s >= _LEAST_BUDGET_TO_TRACE_S
        step = PairStep(plan, settings, self._retests, "after" if traces else "never", seed)
        try:
            self.run_step(step, Position())
        except OutOfTime as cut:
            self._cut_short = str(cut)
            try:  # a step of no rounds still reads the hosts' error counters
                self.run_step(PairStep(lambda *_: [], settings), Position())
            except OutOfTime:
                self.record(StepEnd(0, 0, time.time()))
        if self._cut_short:
            note = Notice(
                "note", "budget", "", f"The budget ran out {self._cut_short}", "a longer one tests more"
            )
            self.record(Notices(time.time(), (note,)))

    def measure(self, round_: Round, key: Key, settings: Settings) -> PairRound:
        """Measure a round; or journal it as empty, if its turn's time is up or a host hangs in it."""
        began, empty = time.monotonic(), replace(round_, groups=())
        if not self._goes_on(key):
            return super().measure(empty, key, settings)
        try:
            record = super().measure(round_, key, settings)
        except Stall as stall:
            if key.turn >= STEERED:  # these come last, so their end costs no endpoint its test
                raise
            self._go_on_without(stall, round_, key.turn)
            return super().measure(empty, key, settings)
        if len(record.src) and record.gbytes_per_s.all() and key.round:  # the first also finds the pace
            self._round_s = time.monotonic() - began
        return record

    def _retests(self, fabric: Fabric, launch: Launch, records: Sequence[PairRound]) -> Sequence[Round]:
        """Plan retests if there is time to: that takes an analysis, which nothing can cut short."""
        key = records[-1].key._replace(attempt=1)
        return plan_retests(fabric, launch, records) if self._goes_on(key, self._answer_s) else []

    def _goes_on(self, key: Key, planning_s: float = 0.0) -> bool:
        """Tell whether a round fits in its turn's time. Raise OutOfTime if not, and no turn follows."""
        now, turn = time.monotonic(), key.turn % STEERED
        if turn not in self._turn_ends_at:
            self._turn_ends_at[turn] = now + (self._ends_at - now) / (len(self.turns) - turn)
        is_early = not key.attempt and key.turn < STEERED and key.round < _FIRST_ROUNDS
        spare_s = max(0.0 if is_early else self._spare_s, planning_s)
        if now + self._round_s + spare_s < self._turn_ends_at[turn]:
            return True
        self._cut_short = "before the last retest" if key.attempt else "before the last round"
        if turn == len(self.turns) - 1:
            raise OutOfTime(self._cut_short)
        return False

    def _go_on_without(self, stall: Stall, round_: Round, turn: int) -> None:
        """Leave out the hosts of ranks that have stopped, and end the round for the others."""
        silent = {*stall.ranks, *stall.unheard}
        hosts = {binding.host for binding in self.bindings if binding.rank in silent}
        kept = [binding for binding in self.bindings if binding.host not in hosts]
        if 2 * len(kept) <= len(self.bindings):  # it may be rank 0 that is cut off
            raise stall
        how = f"no reply for {stall.waited_s:.0f} s"
        stopped = {binding.rank: binding for binding in reversed(self.bindings) if binding.rank in silent}
        self.record(Notices(time.time(), tuple(stall_notice(b, stall.phase, how) for b in stopped.values())))
        self.say(f"going on without {', '.join(sorted(hosts))}: {how}")
        self.coordinator.leave_out({binding.rank for binding in self.bindings if binding.host in hosts} - {0})
        own = self.turns[turn]
        begun = {*stall.replies, *(own[end].rank for ends in round_.groups for end in ends if end in own)}
        self.bindings = tuple(kept)
        self.turns = [{end: b for end, b in each.items() if b.host not in hosts} for each in self.turns]
        if stall.phase not in _BEFORE_THE_OFFERS:
            orders = {binding.rank: (True, False, False) for binding in kept if binding.rank in begun}
            self.coordinator.call("disconnect", orders, self.workers.timeout_s)
        self.workers.ready.clear()
