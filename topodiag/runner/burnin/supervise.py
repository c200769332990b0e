"""Start a burn-in's job again until the run has ended, without the nodes that keep failing."""

import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from topodiag import log
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.wording import utc_time
from topodiag.control import exit_monitor
from topodiag.control.deadline import Deadline
from topodiag.control.launcher import Signals, slurm_job_id
from topodiag.errors import Exit, InputError
from topodiag.hostrange import abridge, match_hosts
from topodiag.journal.records import Notice, Notices
from topodiag.journal.writer import Journal, JournalError
from topodiag.messages import counted, printable
from topodiag.runner.burnin import losses, slurm
from topodiag.runner.burnin.follow import Follower, ProgressReport
from topodiag.runner.burnin.launchers import Ending, Launcher, PingResult, ping_hosts, run_attempt
from topodiag.runner.burnin.losses import Loss
from topodiag.runner.burnin.resume import Progress, has_begun, read_progress
from topodiag.runner.burnin.slurm import RequeueTask, Srun
from topodiag.runner.startup import LEFT_OUT
from topodiag.topology.model import Topology

_log = logging.getLogger(__name__)
MOST_RESTARTS = 20
MOST_FAILED_STARTS = 3
"""In a row, with no host to blame."""
_LEAST_PING_S = 10.0
_EXIT_NOTES_S = 5.0
_ASK_SLURM_EVERY_S = 60.0
_WAIT_FOR_SPACE_S = 30.0
_LEAST_SPACE_BYTES = 2**16

STATE_FILE = ".supervisor.json"
DISK_FULL_STATUS, UNWRITABLE_STATUS = os.EX_CANTCREAT, os.EX_IOERR
"""A supervised job's exit status is its only way to say that it could not write."""
_DISK_TROUBLE: dict[int | None, str] = {
    DISK_FULL_STATUS: "the run folder's disk was full",
    UNWRITABLE_STATUS: "the run folder's disk failed a write",
}


@dataclass(frozen=True)
class Plan:
    """What to run, and for how long to keep at it."""

    launcher: Launcher
    command: Sequence[str]
    """`topodiag burnin` with its flags."""
    folder: Path
    n_steps: int
    topology: Topology | None
    timeouts_s: tuple[float, float]
    """Start-up's, and a phase's."""
    most_restarts: int = MOST_RESTARTS


class Supervisor:
    """Runs jobs one after another. It writes to the journal only while none does."""

    def __init__(self, plan: Plan, report: Callable[[], object], waivers: Sequence[Waiver]) -> None:
        """`report` writes the reports for the run so far."""
        self._plan, self._folder, self._report, self._signals = plan, plan.folder, report, Signals()
        self._follower, self._waivers = Follower(plan.folder), waivers
        self._srun = plan.launcher if isinstance(plan.launcher, Srun) else None
        self._requeue_task = self._srun and RequeueTask(self._srun, plan.folder)
        self._state = load_state(plan.folder, slurm_job_id())
        self._host_names: dict[str, str] = {}
        self._topology, self._progress = plan.topology, Progress()
        self._stop_at, self._next_question = math.inf, 0.0
        self.refused = False
        """The job would not take its flags or its files, and has said so."""
        self.wants_requeue = False

    def run(self) -> None:
        """Return when the run has ended, or cannot go on in this allocation."""
        self._read()
        if not self._progress.ended or self._progress.damaged:
            self._begin()
            reason = self._keep_going()
            if reason:
                self._say(reason)
                if not self._progress.ended and has_begun(self._folder):
                    self._record(Notices(time.time(), (Notice("incomplete", "interrupted", "", reason),)))
        self._record()

    def result(self) -> Result:
        """Return the result so far, before waivers, with what was found that the journal could not take."""
        return self._follower.result(self._state.unwritten)

    def leave(self) -> None:
        """Under Slurm, see that the job comes back on the right nodes, if it is to come back."""
        if self._requeue_task:
            self._requeue_task.stop()
        if self._srun and self.wants_requeue:
            if not slurm.requeue(self._state.hosts, self._srun.ranks_per_node):
                self._say("Slurm would not requeue the job; submit the same line again")
        elif self._srun and self._signals.received and not slurm.is_running():
            slurm.keep_to(self._state.hosts, self._srun.ranks_per_node)

    def _begin(self) -> None:
        """See which hosts there are, and look into the end of a job that had no supervisor left."""
        state, hosts = self._state, self._plan.launcher.hosts
        gone = [host for host in state.hosts if host not in hosts]
        state.hosts = [host for host in hosts if host not in state.left_out]
        if slurm_job_id():
            self._host_names = slurm.host_names([*hosts, *gone, *state.left_out])
        answers = self._ping_hosts()
        if 2 * len(answers.absent) > len(state.hosts):
            problem = (
                f"nothing can be started on {abridge(answers.absent)}: {next(iter(answers.absent.values()))}"
            )
            raise InputError(problem, "try the launch line with `hostname` in place of topodiag")
        down = slurm.nodes_down(gone) if gone else []
        absent = answers.absent | dict.fromkeys(down, "Slurm has given it up")
        self._record_losses(absent, None, launched=losses.has_notes(self._folder))

    def _keep_going(self) -> str:
        """Return why the run was left unfinished; nothing if it has ended."""
        state, failed_starts = self._state, 0
        spent_s, repairing = self._progress.spent_s, self._progress.damaged
        while len(state.hosts) > 1 or not state.left_out:
            last_job = self._progress.last_job
            ending = self._attempt()
            self._read()
            launched = self._progress.last_job is not None and (
                last_job is None or self._progress.last_job.launch.time != last_job.launch.time
            )
            if self._progress.ended and launched:
                losses.clear_notes(self._folder)
                if repairing or not self._progress.damaged:
                    return ""
                repairing = True
                continue
            blamed = self._look_into(ending, launched)
            if self._must_stop() or _allocation_ended():
                return self._stopped(made_progress=self._progress.spent_s > spent_s)
            if ending.status == DISK_FULL_STATUS and not self._has_space():
                return "gave up: the run folder's disk is full"
            if not (launched or blamed) and ending.status == Exit.USAGE:
                self.refused = True
                return "the job was refused, for the reason that it gave"
            failed_starts = 0 if launched or blamed else failed_starts + 1
            if failed_starts >= MOST_FAILED_STARTS:
                return f"gave up: the job failed to start {failed_starts} times in a row"
            if state.restarts >= self._plan.most_restarts:
                return f"gave up after {counted(state.restarts, 'restart')}, which is --max-restarts"
            state.restarts += 1
            if launched:
                self._report()
            self._say(f"restart {state.restarts} of at most {self._plan.most_restarts}")
        return "gave up: fewer than two nodes are left"

    def _look_into(self, ending: Ending, launched: bool) -> bool:
        """Record why a job ended early. Tell whether a host was to blame."""
        if trouble := _DISK_TROUBLE.get(ending.status):
            message = f"the job stopped at {utc_time(time.time())}, because {trouble}"
            self._say(message)
            # The first holds until another job goes on, and the note outlasts it.
            notices = Notice("incomplete", "interrupted", "", trouble), Notice("note", "disk", "", message)
            self._state.unwritten.append(Notices(time.time(), notices))
            Deadline(_WAIT_FOR_SPACE_S).wait_for(lambda: self._has_space() or self._must_stop())
        elif not self._must_stop():
            absent = self._absent_hosts()
            if not _allocation_ended():
                return self._record_losses(absent, ending, launched)
        job, topology = self._progress.last_job, self._topology
        hang = losses.find_hang(self._folder, topology, job) if launched and job and topology else None
        return self._blame([hang] if hang else [], {}, ending)

    def _has_space(self) -> bool:
        return shutil.disk_usage(self._folder).free >= _LEAST_SPACE_BYTES

    def _stopped(self, made_progress: bool) -> str:
        if self._signals.received or time.monotonic() < self._stop_at:
            return "the burn-in was told to stop"
        self.wants_requeue = made_progress
        if made_progress:
            return "Slurm's time limit is near, so the job is requeued"
        return "gave up: Slurm's time limit came before a round was measured"

    def _attempt(self) -> Ending:
        plan, state = self._plan, self._state
        state.save(self._folder)
        left_out = " ".join(f"{self._node(host)}={host}" for host in state.left_out)
        words = [*plan.launcher.line(state.hosts), *plan.command]
        if self._requeue_task:
            self._requeue_task.start(state.hosts)
        environment = {**os.environ, LEFT_OUT: left_out}
        with ProgressReport(self._follower, self._waivers, self._say).in_background():
            return run_attempt(words, environment, self._folder, plan.timeouts_s, self._must_stop)

    def _must_stop(self) -> bool:
        now = time.monotonic()
        if self._srun and now >= min(self._next_question, self._stop_at):  # the limit may have been changed
            self._next_question = now + _ASK_SLURM_EVERY_S
            if (seconds := slurm.seconds_to_work()) is not None:
                self._stop_at = now + seconds
        return self._signals.received or now >= self._stop_at

    def _ping_hosts(self) -> PingResult:
        timeout_s = max(self._plan.timeouts_s[1], _LEAST_PING_S)
        answers = ping_hosts(self._plan.launcher, self._state.hosts, timeout_s)
        self._host_names |= answers.present
        return answers

    def _absent_hosts(self) -> dict[str, str]:
        absent = self._ping_hosts().absent
        if 2 * len(absent) > len(self._state.hosts):
            self._say("most hosts do not answer, so the fault is likelier with this host or the launcher")
            return {}
        Deadline(_EXIT_NOTES_S).wait_for(
            lambda: (
                set(losses.unaccounted_for(losses.read_notes(self._folder))) <= set(map(self._node, absent))
            )
        )
        return absent

    def _record_losses(self, absent: dict[str, str], ending: Ending | None, launched: bool) -> bool:
        """Record the hosts that are absent, or else what other evidence shows. Tell if any was lost."""
        job = self._progress.last_job
        time_lost = job.last_time if job and launched else time.time()
        found = [
            Loss((self._node(host),), f"nothing can be started there ({why})", time_lost)
            for host, why in absent.items()
        ] or list(self._other_losses(ending, launched))
        return self._blame(found, absent, ending)

    def _blame(self, found: Sequence[Loss], absent: dict[str, str], ending: Ending | None) -> bool:
        """Record losses, and leave out the hosts that have had their second try. Tell if any was lost."""
        state = self._state
        records = [
            losses.as_notices(loss, self._topology, candidates_fail=ending is not None) for loss in found
        ]
        lost = {node for loss in found if loss.certain for node in loss.nodes}
        for host in dict.fromkeys((*state.hosts, *absent)):
            # A host that was lost under an earlier job may have been repaired since.
            if host in absent or (ending and self._node(host) in lost):
                state.losses[host] = state.losses.get(host, 0) + 1
                if host in absent or (state.losses[host] > 1 and len(state.hosts) > 1):
                    records.append(self._leave_out(host))
        for notice in (notice for record in records for notice in record.notices):
            self._say(notice.message)
        self._record(*records)
        losses.clear_notes(self._folder)
        return bool(lost)

    def _other_losses(self, ending: Ending | None, launched: bool) -> Iterator[Loss]:
        """Yield what is known of a job's end where every host answers."""
        job, topology = self._progress.last_job, self._topology
        notes = losses.read_notes(self._folder)
        unfit = {
            host: own.after(exit_monitor.UNFIT)[0]
            for host, own in notes.items()
            if own.after(exit_monitor.UNFIT)
        }
        named = [
            self._node(host) for host in self._plan.launcher.first_failure(ending.output if ending else ())
        ]
        if unfit:
            if 2 * len(unfit) <= len(self._state.hosts):  # or else it is the launch that is wrong
                yield from (Loss((self._node(host),), why, time.time()) for host, why in unfit.items())
        elif not (launched and job and topology):
            return
        elif loss := losses.find_loss(self._folder, topology, job, named):
            yield loss
        elif ending and ending.rank_0_stopped and (leader := job.leader(topology)):
            yield Loss((leader,), "it ran rank 0, which fell silent", job.last_time)
        elif ending:
            how = (
                f"the launcher ended with status {ending.status}"
                if ending.status is not None
                else "the job hung"
            )
            yield Loss(job.nodes(topology), how, job.last_time, certain=False)

    def _leave_out(self, host: str) -> Notices:
        self._state.hosts = [other for other in self._state.hosts if other != host]
        self._state.left_out.append(host)
        node, now = self._node(host), time.time()
        message = f"{node} failed again when it was tried, and has been left out since {utc_time(now)}."
        return Notices(now, (Notice("fail", "stall", node, message, losses.LOOK, confirmed=True),))

    def _node(self, name: str) -> str:
        """Return the topology's name for a host, from the launcher's name for it or from its own."""
        own = self._host_names.get(name, name)
        names = [own, name, *(host for host, its in self._host_names.items() if its == own)]
        known = match_hosts(names, (node.name for node in self._topology.nodes)) if self._topology else {}
        return next(iter(known.values()), own)

    def _read(self) -> None:
        if has_begun(self._folder):
            run = self._follower.in_outline()
            self._topology, self._progress = run.topology, read_progress(run, self._plan.n_steps)

    def _record(self, *records: Notices) -> None:
        """Add notices to the journal, or keep them until there is one with room for them."""
        unwritten = self._state.unwritten
        unwritten += records
        if has_begun(self._folder):
            with suppress(JournalError), Journal.take_over(self._folder) as journal:
                while unwritten:
                    journal.append(unwritten[0])
                    del unwritten[0]
        self._state.save(self._folder)

    def _say(self, text: str) -> None:
        print(printable(f"topodiag: supervisor: {text}"), file=sys.stderr, flush=True)
        _log.info("%s", text)
        log.save()


def _allocation_ended() -> bool:
    return bool(slurm_job_id()) and not slurm.is_running()


@dataclass
class SupervisorState:
    """What a supervisor has counted, kept in the run folder for the one that follows it after a requeue.

    Hosts go by the launcher's names.
    """

    job: str | None = None
    """Slurm's number for it. Another job begins afresh, since nodes may have been repaired."""
    hosts: list[str] = field(default_factory=list)
    """Those still in use."""
    losses: dict[str, int] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    restarts: int = 0
    unwritten: list[Notices] = field(default_factory=list)
    """What was found while the run had no journal, or no room in it."""
    format: Literal[1] = 1

    def save(self, folder: Path) -> None:
        """Store it. Without it the next supervisor only tries bad nodes once more, so a failure passes."""
        with suppress(OSError):
            draft = folder / f"{STATE_FILE}.new"
            draft.write_bytes(TypeAdapter(SupervisorState).dump_json(self))
            draft.replace(folder / STATE_FILE)


def load_state(folder: Path, job: str | None) -> SupervisorState:
    """Return this job's state so far."""
    try:
        stored = TypeAdapter(SupervisorState).validate_json((folder / STATE_FILE).read_bytes())
    except (OSError, ValueError):
        return SupervisorState(job)
    return stored if job and stored.job == job else SupervisorState(job, unwritten=stored.unwritten)
