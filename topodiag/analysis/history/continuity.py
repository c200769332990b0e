"""Check that a journal holds all that its jobs measured, and that each job said why it ended."""

from collections.abc import Iterator
from itertools import groupby

from topodiag.analysis.history.notices import ENDINGS
from topodiag.analysis.history.steps import Step
from topodiag.analysis.history.wording import when
from topodiag.journal.notice import Notice
from topodiag.journal.records import End, Launch, Notices, StepEnd
from topodiag.schedule.diagnose import NETWORK_ROUNDS, diagnosis_rounds
from topodiag.schedule.rounds import LOCAL
from topodiag.topology.fabric import Fabric

_KEEPS_A_JOURNAL = ("bisection", "diagnose", "latency", "collectives", "burnin")
"""The commands whose rounds are numbered without gaps. Other tools' need not be."""


class Continuity:
    """Follows the records of a run, and notices what should lie between them."""

    def __init__(self, fabric: Fabric, first: Launch) -> None:
        self._fabric, self._launch = fabric, first
        self._open: tuple[int, int] | None = None
        """The cycle and number of a step whose end has not come yet."""
        self._last: tuple[int, int] | None = None
        self._accounted_for = False
        """The latest job has ended, or said why it could not go on."""

    def add(self, item: Step | Launch | Notices | StepEnd | End) -> Notices | None:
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
            if step.finished and 0 < fixed < NETWORK_ROUNDS:
                planned = diagnosis_rounds(self._fabric, step.launch.endpoints, step.cycle)
                if fixed < sum(round_.profile != LOCAL for round_ in planned):
                    return False
        return True


def _name(cycle: int, step: int) -> str:
    return f"step {step + 1} of cycle {cycle + 1:,}"


def _killed(resumed: Launch) -> Notice:
    message = (
        f"The job before the one of {when(resumed.time)} ended without a word, as it does when a rank or a "
        "node is killed or crashes. The journal does not say which."
    )
    return Notice("warn", "stall", "", message, "Read that job's output, and its hosts' kernel logs.")
