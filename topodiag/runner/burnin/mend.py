"""Measure again what damaged lines of a journal held, and put it in their place."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from topodiag.journal.codec import encode
from topodiag.journal.notice import Notice
from topodiag.journal.reader import read_lines
from topodiag.journal.records import CollectiveRound, End, Key, Launch, Notices, PairRound, Record, StepEnd
from topodiag.messages import counted
from topodiag.runner.burnin.resume import Progress
from topodiag.runner.burnin.suite import Suite
from topodiag.runner.coordinator.session import Position, Session

_NO_ROUND = re.compile(rb'"record":"(notices|launch)"')
"""What such a line held cannot be measured again, and may have been a finding."""
_AFTER_ANY_ROUND = 2**63


def mend(session: Session, suite: Suite, progress: Progress) -> None:
    """Fill the holes in finished steps. Those of the step that is under way are filled as it goes on."""
    journal, busy = session.journal, session.coordinator.while_busy
    survey = _Survey(journal.folder, len(session.fabric.topology.endpoints), len(suite.steps))
    busy(survey.read)
    under_way = (
        _AFTER_ANY_ROUND if progress.ended else survey.index(progress.position.cycle, progress.position.step)
    )
    made: list[Record] = []
    for index, position in survey.positions.items():
        if index < under_way:
            with journal.diverted(made):
                suite.steps[position.step].work.run(session, position)
            if index not in survey.ended:
                began = [record.time for record in position.finished.values()]
                made.append(StepEnd(position.cycle, position.step, max(began, default=time.time())))
    placed = sorted(((place, r) for r in made if (place := _place(r))), key=lambda pair: pair[0])
    filled = {survey.index(*place[:2]) for place, _ in placed}
    mended = {
        number
        for number, steps in survey.damaged.items()
        if number not in survey.beyond_repair and any(i in filled or i >= under_way for i in steps)
    }
    if placed or mended:
        busy(lambda: journal.rewrite(survey.lines_with(placed, mended)))
        message = f"{counted(len(mended), 'damaged line')} of the journal: what was lost was measured again"
        said = [notice for record in made if isinstance(record, Notices) for notice in record.notices]
        session.record(Notices(time.time(), (*said, Notice("note", "mended", "", message))))
        session.say(message)


def _place(record: Record | None) -> Key | None:
    """Return where a record belongs among the rounds and the ends of steps; None for any other."""
    if isinstance(record, StepEnd):
        return Key(record.cycle, record.step, _AFTER_ANY_ROUND)
    return record.key if isinstance(record, PairRound | CollectiveRound) else None


class _Survey:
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
        for number, line, record in read_lines(self._folder, self._n_endpoints):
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
            elif record and (place := _place(record)) and (index := self.index(*place[:2])) in wanted:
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
        for number, line, record in read_lines(self._folder, self._n_endpoints):
            place = Key(_AFTER_ANY_ROUND) if isinstance(record, End) else _place(record)
            while waiting and place and waiting[-1][0] < place:
                yield encode(waiting.pop()[1])
            if number not in without:
                yield line
        yield from (encode(record) for _, record in reversed(waiting))
