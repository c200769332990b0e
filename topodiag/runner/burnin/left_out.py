"""Leave out of a suite the steps that need NCCL, on hosts that are measured without it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from topodiag.errors import InputError
from topodiag.journal.notice import Notice
from topodiag.journal.records import CollectiveRound, Key
from topodiag.runner.coordinator.session import Position, Session, Step
from topodiag.runner.coordinator.startup import Started

LEFT_OUT = "left-out"
"""The kind of the note that says so."""


@dataclass
class WhereItCan:
    """A step that, on a transport which cannot run it, journals a note and no figures."""

    step: Step
    name: str
    suite: Sequence["WhereItCan"]
    """All the suite's steps, which are checked in order."""
    obstacle: InputError | None = None

    def check(self, started: Started) -> None:
        """Raise InputError if NCCL could not run the step either, or if no step of the suite can run."""
        try:
            self.step.check(started)
        except InputError as error:
            self.step.check(replace(started, launch=replace(started.launch, transport="nccl")))
            self.obstacle = error
            if all(step.obstacle for step in self.suite):
                raise

    def run(self, session: Session, position: Position) -> None:
        """Run the step, or else journal an empty round, so that the journal has no gap."""
        key = Key(position.cycle, position.step)
        if self.obstacle is None:
            self.step.run(session, position)
        elif key not in position.finished:
            message = f"left out {self.name}: {self.obstacle.problem}"
            notice = Notice("note", LEFT_OUT, "", message, "run the suite again over nccl")
            session.record(CollectiveRound(key, time.time(), (), (notice,)))
            if not position.cycle:
                session.say(message)
