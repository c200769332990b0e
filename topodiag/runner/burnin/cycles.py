"""Repeat a suite's steps until its cycles or its time have run out, and report the progress on the way."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

from topodiag import log
from topodiag.runner.burnin.resume import Progress
from topodiag.runner.burnin.suite import Suite
from topodiag.runner.session import Position, Session
from topodiag.units import format_duration

LONGEST_SILENCE_S = 60.0
"""Progress is printed for every step at first, and less often as the run grows long."""


@dataclass(frozen=True)
class BurnIn:
    """A suite, and where to begin."""

    suite: Suite
    progress: Progress
    clock: Callable[[], float] = time.monotonic
    after_step: Callable[[], None] | None = None

    def run(self, session: Session) -> None:
        """Run the steps that are left. One that has begun is finished, and so is the first cycle."""
        session.quiet = True
        position, origin = self.progress.position, self.clock() - self.progress.spent_s
        if position.finished:
            session.say(f"keeping the {len(position.finished)} finished round(s) of the interrupted step")
        next_line_s, logged_until = 0.0, self._steps_done(position) + len(self.suite.steps)
        while self._goes_on(position, spent_s := self.clock() - origin):
            if spent_s >= next_line_s:
                session.say(self._line(position, spent_s))
                next_line_s = spent_s + min(spent_s / 100, LONGEST_SILENCE_S)
            if self._steps_done(position) == logged_until:
                log.stop_keeping_rounds()
            session.run_step(self.suite.steps[position.step].work, position)
            if self.after_step:
                session.coordinator.while_busy(self.after_step)
            gc.collect()  # among all that rank 0 has imported, Python would put a full one off for hours
            position = Position(*divmod(self._steps_done(position) + 1, len(self.suite.steps)))

    def _steps_done(self, position: Position) -> int:
        return position.cycle * len(self.suite.steps) + position.step

    def _goes_on(self, position: Position, spent_s: float) -> bool:
        cycles, duration_s = self.suite.cycles, self.suite.duration_s
        if cycles is not None and position.cycle >= cycles:
            return False
        return duration_s is None or spent_s < duration_s or position.cycle == 0 or bool(position.finished)

    def _line(self, position: Position, spent_s: float) -> str:
        cycles, done = self.suite.cycles, self._steps_done(position)
        left_s = seconds_left(self.suite.duration_s, cycles and cycles * len(self.suite.steps), done, spent_s)
        cycle = f"cycle {position.cycle + 1:,}" + (f" of {cycles:,}" if cycles else "")
        step = (
            f"step {position.step + 1} of {len(self.suite.steps)} ({self.suite.steps[position.step].command})"
        )
        left = "" if left_s is None else f", about {format_duration(round(left_s))} left"
        return f"{cycle}, {step}: {format_duration(round(spent_s))} spent{left}"


def seconds_left(duration_s: float | None, steps: int | None, done: int, spent_s: float) -> float | None:
    """Return the time to the nearer of a run's limits, its duration and its steps in all; None if unknown."""
    left_s = [] if duration_s is None else [max(duration_s - spent_s, 0.0)]
    if steps is not None and done:
        left_s.append((steps - done) * spent_s / done)
    return min(left_s, default=None)
