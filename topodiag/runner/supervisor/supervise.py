"""Start a burn-in's job again until the run has ended, without the nodes that keep failing."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from topodiag import log
from topodiag.analysis.history.wording import when
from topodiag.control import exit_monitor
from topodiag.control.deadline import Deadline
from topodiag.control.launcher import (
    slurm_job_id,
)
from topodiag.errors import Exit, InputError
from topodiag.hostrange import abridge, match_hosts
from topodiag.journal.notice import Notice
from topodiag.journal.reader import open_run
from topodiag.journal.records import Notices
from topodiag.journal.writer import Journal
from topodiag.messages import counted, printable
from topodiag.runner.burnin import losses
from topodiag.runner.burnin.losses import Loss
from topodiag.runner.burnin.resume import Progress, has_begun, read_progress
from topodiag.runner.coordinator.slurm_job import LEFT_OUT
from topodiag.runner.signals import Signals
from topodiag.runner.supervisor import batch_job, launcher
from topodiag.runner.supervisor.attempt import Ending, run_attempt
from topodiag.runner.supervisor.deputy import Deputy
from topodiag.runner.supervisor.launcher import Launcher, call_the_roll
from topodiag.runner.supervisor.srun import Srun
from topodiag.runner.supervisor.tally import load_tally
from topodiag.topology.model import Topology

_log = logging.getLogger(__name__)
MOST_RESTARTS = 20
MOST_FAILED_STARTS = 3
"""In a row, with no host to blame."""
_LEAST_ROLL_CALL_S = 10.0
_WITNESSES_WRITE_S = 5.0
_ASK_SLURM_EVERY_S = 60.0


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

    def __init__(self, plan: Plan, report: Callable[[], object]) -> None:
        """`report` writes the reports as the run stands."""
        self._plan, self._folder, self._report, self._signals = plan, plan.folder, report, Signals()
        self._srun = plan.launcher if isinstance(plan.launcher, Srun) else None
        self._deputy = self._srun and Deputy(self._srun, plan.folder)
        self._tally = load_tally(plan.folder, slurm_job_id())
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
            self._take_up()
            reason = self._keep_going()
            if reason:
                self._say(reason)
                if not self._progress.ended and has_begun(self._folder):
                    self._record(Notices(time.time(), (Notice("incomplete", "interrupted", "", reason),)))
        self._record()

    def leave(self) -> None:
        """Under Slurm, see that the job comes back on the right nodes, if it is to come back."""
        if self._deputy:
            self._deputy.dismiss()
        if self._srun and self.wants_requeue:
            if not batch_job.requeue(self._tally.hosts, self._srun.ranks_per_node):
                self._say("Slurm would not requeue the job; submit the same line again")
        elif self._srun and self._signals.received and not batch_job.is_running():
            batch_job.keep_to(self._tally.hosts, self._srun.ranks_per_node)

    def _take_up(self) -> None:
        """See which hosts there are, and look into the end of a job that had no supervisor left."""
        tally, hosts = self._tally, self._plan.launcher.hosts
        gone = [host for host in tally.hosts if host not in hosts]
        tally.hosts = [host for host in hosts if host not in tally.left_out]
        if slurm_job_id():
            self._host_names = batch_job.host_names([*hosts, *gone, *tally.left_out])
        roll = self._call_the_roll()
        if 2 * len(roll.absent) > len(tally.hosts):
            problem = f"nothing can be started on {abridge(roll.absent)}: {next(iter(roll.absent.values()))}"
            raise InputError(problem, "try the launch line with `hostname` in place of topodiag")
        down = batch_job.nodes_down(gone) if gone else []
        absent = roll.absent | dict.fromkeys(down, "Slurm has given it up")
        self._hold_inquest(absent, None, launched=losses.has_notes(self._folder))

    def _keep_going(self) -> str:
        """Return why the run was left unfinished; nothing if it has ended."""
        tally, failed_starts, spent_s, mending = (
            self._tally,
            0,
            self._progress.spent_s,
            self._progress.damaged,
        )
        while len(tally.hosts) > 1 or not tally.left_out:
            last_job = self._progress.last_job
            ending = self._attempt()
            self._read()
            launched = self._progress.last_job is not None and (
                last_job is None or self._progress.last_job.launch.time != last_job.launch.time
            )
            if self._progress.ended and launched:
                losses.clear_notes(self._folder)
                if mending or not self._progress.damaged:
                    return ""
                mending = True
                continue
            absent = {} if self._must_stop() else self._absent_hosts()
            if self._must_stop() or (slurm_job_id() and not batch_job.is_running()):
                losses.clear_notes(self._folder)
                return self._stopped(made_progress=self._progress.spent_s > spent_s)
            blamed = self._hold_inquest(absent, ending, launched)
            if not (launched or blamed) and ending.status == Exit.USAGE:
                self.refused = True
                return "the job was refused, for the reason that it gave"
            failed_starts = 0 if launched or blamed else failed_starts + 1
            if failed_starts >= MOST_FAILED_STARTS:
                return f"gave up: the job failed to start {failed_starts} times in a row"
            if tally.restarts >= self._plan.most_restarts:
                return f"gave up after {counted(tally.restarts, 'restart')}, which is --max-restarts"
            tally.restarts += 1
            if launched:
                self._report()
            self._say(f"restart {tally.restarts} of at most {self._plan.most_restarts}")
        return "gave up: fewer than two nodes are left"

    def _stopped(self, made_progress: bool) -> str:
        if self._signals.received or time.monotonic() < self._stop_at:
            return "the burn-in was told to stop"
        self.wants_requeue = made_progress
        if made_progress:
            return "Slurm's time limit is near, so the job is requeued"
        return "gave up: Slurm's time limit came before a round was measured"

    def _attempt(self) -> Ending:
        plan, tally = self._plan, self._tally
        tally.save(self._folder)
        left_out = " ".join(f"{self._node(host)}={host}" for host in tally.left_out)
        words = [*plan.launcher.line(tally.hosts), *plan.command]
        if self._deputy:
            self._deputy.appoint(tally.hosts)
        environment = {**os.environ, LEFT_OUT: left_out}
        return run_attempt(words, environment, self._folder, plan.timeouts_s, self._must_stop)

    def _must_stop(self) -> bool:
        now = time.monotonic()
        if self._srun and now >= min(self._next_question, self._stop_at):  # the limit may have been changed
            self._next_question = now + _ASK_SLURM_EVERY_S
            if (seconds := batch_job.seconds_to_work()) is not None:
                self._stop_at = now + seconds
        return self._signals.received or now >= self._stop_at

    def _call_the_roll(self) -> launcher.RollCall:
        timeout_s = max(self._plan.timeouts_s[1], _LEAST_ROLL_CALL_S)
        roll = call_the_roll(self._plan.launcher, self._tally.hosts, timeout_s)
        self._host_names |= roll.present
        return roll

    def _absent_hosts(self) -> dict[str, str]:
        absent = self._call_the_roll().absent
        if 2 * len(absent) > len(self._tally.hosts):
            self._say("most hosts do not answer, so the fault is likelier with this host or the launcher")
            return {}
        Deadline(_WITNESSES_WRITE_S).wait_for(
            lambda: (
                set(losses.unaccounted_for(losses.read_notes(self._folder))) <= set(map(self._node, absent))
            )
        )
        return absent

    def _hold_inquest(self, absent: dict[str, str], ending: Ending | None, launched: bool) -> bool:
        """Record what was lost, and leave out the hosts that have had their second try. Tell if any was."""
        tally, job = self._tally, self._progress.last_job
        time_lost = job.last_time if job and launched else time.time()
        found = [
            Loss((self._node(host),), f"nothing can be started there ({why})", time_lost)
            for host, why in absent.items()
        ] or list(self._other_losses(ending, launched))
        records = [losses.as_notices(loss, self._topology, doubt_fails=ending is not None) for loss in found]
        lost = {node for loss in found if loss.certain for node in loss.nodes}
        for host in dict.fromkeys((*tally.hosts, *absent)):
            # A host that was lost under an earlier job may have been repaired since.
            if host in absent or (ending and self._node(host) in lost):
                tally.losses[host] = tally.losses.get(host, 0) + 1
                if host in absent or (tally.losses[host] > 1 and len(tally.hosts) > 1):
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
            if 2 * len(unfit) <= len(self._tally.hosts):  # or else it is the launch that is wrong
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
        self._tally.hosts = [other for other in self._tally.hosts if other != host]
        self._tally.left_out.append(host)
        node, now = self._node(host), time.time()
        message = f"{node} failed again when it was tried, and has been left out since {when(now)}."
        return Notices(now, (Notice("fail", "stall", node, message, losses.LOOK, confirmed=True),))

    def _node(self, name: str) -> str:
        """Return the topology's name for a host, from the launcher's name for it or from its own."""
        own = self._host_names.get(name, name)
        names = [own, name, *(host for host, its in self._host_names.items() if its == own)]
        known = match_hosts(names, (node.name for node in self._topology.nodes)) if self._topology else {}
        return next(iter(known.values()), own)

    def _read(self) -> None:
        if has_begun(self._folder):
            run = open_run(self._folder)
            self._topology, self._progress = run.topology, read_progress(run, self._plan.n_steps)

    def _record(self, *records: Notices) -> None:
        """Add notices to the journal, or keep them until there is one."""
        unwritten = self._tally.unwritten
        unwritten += records
        if has_begun(self._folder):
            with Journal.take_over(self._folder) as journal:
                while unwritten:
                    journal.append(unwritten[0])
                    del unwritten[0]
        self._tally.save(self._folder)

    def _say(self, text: str) -> None:
        with suppress(OSError):
            print(printable(f"topodiag: supervisor: {text}"), file=sys.stderr, flush=True)
        _log.info("%s", text)
        log.save()
