"""A started job and its journal: what the steps of every measuring command work with.

`run_to_end` runs a session's work, and leaves in the journal how it ended.
"""

import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from topodiag import log
from topodiag.capabilities import capabilities
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.journal.heartbeat import JOB, beating
from topodiag.journal.records import STEERED, End, Key, Launch, Notice, Notices, PairRound, Record, StepEnd
from topodiag.journal.writer import Journal, JournalError
from topodiag.messages import counted, printable
from topodiag.runner.communicators import Group, stall_notice
from topodiag.runner.dispatch import Stall
from topodiag.runner.first_contact import LARGER_CHUNKS, FirstContact
from topodiag.runner.pair_round import PairMeasurement
from topodiag.runner.sizing import Pace, Settings
from topodiag.runner.split import Splitter
from topodiag.runner.startup import Started, list_turns
from topodiag.runner.switch_readings import Collector, subnet_flags
from topodiag.schedule.rounds import LOCAL, PINNED, Round
from topodiag.topology.fabric import Fabric

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Position:
    """Which run of a step this is, and what an interrupted job had done of it."""

    cycle: int = 0
    step: int = 0
    endpoints: Sequence[int] | None = None
    """Those that began the step; by default, those launched now."""
    finished: Mapping[Key, Record] = field(default_factory=dict)


class Step(Protocol):
    """A measuring command's work, alone or in a burn-in."""

    def check(self, started: Started) -> None:
        """Raise InputError if it cannot run on this launch. Nothing has been written yet."""

    def run(self, session: "Session", position: Position) -> None:
        """Measure and journal every round that is not finished."""


class Session:
    """Rank 0's view of a job that is measuring."""

    def __init__(self, started: Started, journal: Journal) -> None:
        self.options, self.launch, self.workers = started.options, started.launch, started.workers
        self.coordinator, self.journal, self.early_stall = started.workers.coordinator, journal, started.stall
        self.fabric = Fabric(started.topology)
        self.bindings = started.placement.bindings
        self.turns = list_turns(self.bindings)
        self.quiet = False
        """Whether to leave out the line for each round."""
        self.journal_error: JournalError | None = None
        self.unwritten: list[Notices] = []
        """What was to be said of the job's end, if the journal could not take it."""
        self._paces: dict[str, Pace] = {}
        self.first_contact = FirstContact(self.workers, self.fabric, self.launch_of(0), self._pair)
        self._collector: Collector | None = None
        self._splitter = Splitter(self.fabric, self.launch, self.turns)
        self._began = time.monotonic()
        gc.freeze()  # or every full collection would walk all the ranks' inventories again
        log.keep_in(journal.folder)
        self.record(started.launch)
        if started.notices:
            self.record(Notices(time.time(), started.notices))

    def launch_of(self, turn: int) -> Launch:
        """Return the launch as one turn has it: with only the endpoints of its plane."""
        own = self.turns[turn]
        if len(own) == len(self.launch.endpoints):
            return self.launch
        endpoints = tuple(endpoint for endpoint in self.launch.endpoints if endpoint in own)
        return replace(self.launch, endpoints=endpoints, ranks=tuple(own[end].rank for end in endpoints))

    def say(self, text: str) -> None:
        """Print a line of progress. Standard output is kept for the result."""
        print(f"[{time.monotonic() - self._began:7.1f} s] {printable(text)}", file=sys.stderr, flush=True)

    def record(self, record: Record) -> None:
        """Put a record on disk, and the log so far."""
        for notice in getattr(record, "notices", ()):
            level = logging.DEBUG if notice.level == "note" and self.quiet else logging.INFO
            _log.log(level, "%s: %s", notice.level, ": ".join(filter(None, (notice.target, notice.message))))

        def write() -> None:
            self.journal.append(record)
            log.save()
            self._splitter.see(record)

        self.coordinator.while_busy(write)

    @contextmanager
    def between_readings(self) -> Iterator[None]:
        """With --collect, read the switches before and after the load, even one that ends in a stall."""
        if self.launch.settings.get("collect"):
            subnets = subnet_flags(self.fabric, self.bindings)
            self._collector = Collector(self.journal.folder, subnets, self.options.timeout_s)
        self._collect(tables=True)
        try:
            yield
        except Stall:
            with suppress(KeyboardInterrupt, JournalError):  # neither may take the stall's place
                self._collect(tables=True)
            raise
        self._collect(tables=True)

    def _collect(self, tables: bool) -> None:
        if collector := self._collector:
            self.say("reading the switches")
            self.coordinator.while_busy(collector.read_counters)
            if tables:
                topology = self.coordinator.while_busy(lambda: collector.read_tables(self.fabric.topology))
                self.fabric = self.fabric if topology is self.fabric.topology else Fabric(topology)
            if notes := collector.take_notes():
                self.record(Notices(time.time(), notes))

    def run_step(self, step: Step, position: Position) -> None:
        """Run a step, then record its end with the hosts' error counters and temperatures."""
        if self._collector and self._collector.is_due:
            self._collect(tables=False)
        with log.timed(_log, f"cycle {position.cycle + 1}, step {position.step + 1}"):
            step.run(self, position)
        bindings = self.bindings
        orders = {binding.rank: () for binding in bindings}
        health = self.coordinator.call("health", orders, self.workers.timeout_s)
        counters: dict[int, dict[str, int]] = {}
        celsius: dict[int, float] = {}
        for binding in bindings:
            risen, temperature = health[binding.rank].get(binding.plane, ({}, None))
            if risen:
                counters.setdefault(binding.endpoint, {}).update(risen)
            if temperature is not None:
                celsius[binding.endpoint] = max(temperature, celsius.get(binding.endpoint, temperature))
        self.record(StepEnd(position.cycle, position.step, time.time(), counters, celsius))
        # After the counters, which its traffic must not raise. A gate has no time to spare.
        if self.launch.command != "gate" and (splits := self._splitter.run(self.workers)):
            self.record(splits)

    def measure(self, round_: Round, key: Key, settings: Settings) -> PairRound:
        """Measure and journal a round of pairs, less those that this launch cannot connect."""
        if round_.profile == PINNED:
            round_ = replace(round_, profile=self.options.profile)
        turn = key.turn % STEERED
        launched = [ends for ends in round_.groups if all(end in self.turns[turn] for end in ends)]
        profile = self.first_contact.pinned_profile if round_.profile == PINNED else round_.profile
        pairs = [self._pair(ends, profile, turn) for ends in launched]
        for pair, ends in zip(pairs, launched, strict=True):
            pair.source_ports = round_.source_ports[ends] if round_.source_ports else None
        only_nics = capabilities(self.workers.transport).uses_verbs  # it has no way inside a node
        pairs = [pair for pair in pairs if not (pair.same_host and (only_nics or pair.bindings[0].fenced))]
        _log.debug("%s: %s, profile %s", key, counted(len(pairs), f"{round_.op} pair"), round_.profile)
        measurement = PairMeasurement(self.workers, round_, pairs, settings)
        measurement.run(self._paces)
        if self.workers.transport == self.launch.transport:
            notice = self.first_contact.review_pairs(measurement, settings)
        else:
            notice = None
            _check_companion(measurement)
        if notice and notice.kind == LARGER_CHUNKS:
            self.record(Notices(time.time(), (notice,)))
            return self.measure(round_, key, settings)
        if notice:
            measurement.notices.append(notice)
            for pair in pairs:
                pair.left_out |= pair.crosses_network
        record = measurement.record(key)
        self.record(record)
        if pairs and not self.quiet:
            self.say(_summary(record, len(pairs)))
        return record

    @contextmanager
    def over_companion(self, transport: str, turn: int) -> Iterator[None]:
        """Have a turn's ranks measure over another transport. If that fails, end the block with a note."""
        own, paces = self.workers, self._paces
        bindings = {binding.rank: (binding, transport) for binding in self.turns[turn].values()}
        self.coordinator.call("begin_companion", bindings, own.timeout_s)
        self.workers, self._paces = replace(own, transport=transport, ready={}), {}
        try:
            yield
        except (CompanionFailed, InputError) as error:
            message = f"No flows were steered over single cables, as {transport} did not run: {error}"
            self.record(Notices(time.time(), (Notice("note", "companion", "", message),)))
        own.serial, self.workers, self._paces = self.workers.serial, own, paces
        self.coordinator.call("end_companion", dict.fromkeys(bindings, ()), own.timeout_s)

    def _pair(self, ends: Sequence[int], profile: str, turn: int = 0) -> Group:
        a, b = (self.turns[turn][end] for end in ends)
        return Group((a, b), LOCAL if a.host == b.host else profile)


class CompanionFailed(Exception):
    """A second transport cannot run here, which says nothing of the network or of the job's own."""


def _check_companion(measurement: PairMeasurement) -> None:
    if trouble := next((notice for notice in measurement.notices if notice.level == "incomplete"), None):
        raise CompanionFailed(f"{trouble.message} {trouble.action}")
    pairs = measurement.pairs
    if len(pairs) > 1 and measurement.role == "leaf" and not measurement.gbytes_per_s():
        raise CompanionFailed(f"nothing got through under any leaf ({pairs[0].troubles[0].text})")


def run_to_end(session: Session, work: Callable[[Session], None]) -> None:
    """Do the work. A stall, a signal or a full disk ends it early, with no End, but raises nothing."""
    with beating(session.journal.folder, JOB, session.coordinator.overdue):
        _run_to_end(session, work)


def _run_to_end(session: Session, work: Callable[[Session], None]) -> None:
    try:
        if session.early_stall:
            raise session.early_stall
        with session.coordinator.signals.interruptible(), session.between_readings():
            work(session)
        session.record(End(time.time()))
        return
    except Stall as stall:
        notices = _stalled(session, stall)
    except KeyboardInterrupt:
        notices = [Notice("incomplete", "interrupted", "", "the job was told to stop by a signal")]
    except JournalError as error:
        session.say(str(error))
        session.journal_error = error
        message = f"the run folder {error.problem}"
        notices = [Notice("incomplete", "interrupted", "", message, error.remedy)]
    ending = Notices(time.time(), tuple(notices))
    try:
        session.record(ending)
    except JournalError as error:
        session.journal_error = error
        session.unwritten.append(ending)


def _stalled(session: Session, stall: Stall) -> list[Notice]:
    bindings = {binding.rank: binding for binding in reversed(session.bindings)}
    silent = [bindings[rank] for rank in stall.ranks]
    how = f"no reply for {stall.waited_s:.0f} s"
    hosts = dict.fromkeys(bindings[rank].host for rank in (*stall.ranks, *stall.unheard) if rank in bindings)
    heard = {binding.host for binding in bindings.values()} - hosts.keys()
    if len(hosts) > 1 and len(hosts) > len(heard):
        # When most hosts fall silent at once, the one listening is the likelier fault.
        message = f"rank 0 had {how} from {abridge(hosts)}, in phase `{stall.phase}`"
        return [
            Notice("incomplete", "control", "", message, "check the management network, from rank 0's host")
        ]
    return [stall_notice(binding, stall.phase, how) for binding in silent]


def _summary(record: PairRound, n_pairs: int) -> str:
    rates = record.gbytes_per_s
    name = (
        f"retest {record.key.attempt}.{record.key.round}"
        if record.key.attempt
        else f"round {record.key.round}"
    )
    spread = f"{rates.min():.3g} to {rates.max():.3g} GB/s" if len(rates) else "none measured"
    spread += ", steered" if record.source_ports is not None else ""
    if record.latency and len(times := record.latency.median_us):
        spread = f"{times.min():.4g} to {times.max():.4g} µs" if times.all() else "some never finished"
    return f"{name}: {counted(n_pairs, record.op + ' pair')}, {spread}"
