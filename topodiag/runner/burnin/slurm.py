"""The Slurm job that a supervisor runs in: its srun line, its time limit, its nodes, and requeueing it.

Run as a program, this module is the `RequeueTask`.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from topodiag.control.launcher import slurm_job_id, slurm_node_name
from topodiag.errors import InputError
from topodiag.hostrange import compress, expand
from topodiag.journal.heartbeat import SUPERVISOR, read_heartbeat
from topodiag.runner.burnin.launchers import end_launcher, start_launcher

_CHOOSES_NODES = re.compile(r"-[Nnwx].*|--(nodes|ntasks|nodelist|exclude|exclusive)(=.*)?")
_PMIX_LOST_A_TASK = re.compile(r"_errhandler: (\S+) \[\d+\]")
_TASK_FAILED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: (?!Exited|Terminated)")
_STEP_IS_KILLED = re.compile(r"CANCELLED AT|Terminating StepId|Job step aborted|forcing job termination")

WARNING_S = 600.0
"""The time that is kept back from the limit, for the reports."""
_ANSWER_S = 60.0
_REQUEUE_S = 10.0
_INHERITED = {"partition": "SLURM_JOB_PARTITION", "account": "SLURM_JOB_ACCOUNT"}

_LOOK_S = 5.0


class Srun:
    """An srun line, up to the program. Its hosts are the allocation's, by Slurm's names."""

    def __init__(self, words: Sequence[str]) -> None:
        if not slurm_job_id():
            raise InputError("srun can be supervised only inside a job", "submit configs/burnin.sbatch")
        if flag := next(filter(_CHOOSES_NODES.fullmatch, words[1:]), None):
            raise InputError(
                f"the supervisor chooses the nodes of srun, so it cannot take {flag}",
                "give it to sbatch or salloc",
            )
        self._words = list(words)
        self.hosts: Sequence[str] = expand(os.environ.get("SLURM_JOB_NODELIST", ""))
        given = re.search(r"--ntasks-per-node[= ](\d+)", " ".join(words))
        allotted = re.match(r"\d+", os.environ.get("SLURM_TASKS_PER_NODE", ""))
        self.ranks_per_node = int(given[1] if given else allotted[0] if allotted else 1)

    def line(self, hosts: Sequence[str]) -> list[str]:
        """Return the line for some nodes."""
        return [*self._step(hosts, self.ranks_per_node), *self._words[1:]]

    def one_task_line(self, host: str) -> list[str]:
        """Return the line for one task on one node."""
        return [*self._step([host], 1), "--mpi=none", "--cpu-bind=none"]

    def first_failure(self, output: Sequence[str]) -> list[str]:
        """Return the node of the first task that failed, if that was said before the step was killed."""
        for line in output:
            if found := _PMIX_LOST_A_TASK.search(line) or _TASK_FAILED.match(line):
                return [found[1]]
            if _STEP_IS_KILLED.search(line):
                break
        return []

    def _step(self, hosts: Sequence[str], per_node: int) -> list[str]:
        # The step that lost a node keeps its CPUs and GPUs until the controller gives that node up.
        where = (f"--nodelist={compress(hosts)}", f"--nodes={len(hosts)}", "--overlap")
        return [self._words[0], *where, f"--ntasks={len(hosts) * per_node}", f"--ntasks-per-node={per_node}"]


def is_running() -> bool:
    """Tell whether the job goes on. A controller that does not answer has not ended it."""
    return _of_job("%T") in (None, "RUNNING")


def seconds_to_work() -> float | None:
    """Return how long the job may still measure; None if it has no limit, or the controller is silent."""
    times = [_seconds(text) for text in (_of_job("%L %l") or "").split()]
    if len(times) != 2 or times[0] is None or times[1] is None:
        return None
    left_s, limit_s = times[0], times[1]
    return left_s - (WARNING_S if limit_s > WARNING_S else limit_s / 3)


def host_names(nodes: Sequence[str]) -> dict[str, str]:
    """Return the host name that Slurm has for each node."""
    return _of_nodes(nodes, "%n")


def nodes_down(nodes: Sequence[str]) -> list[str]:
    """Return those that Slurm has given up, or cannot reach."""
    return [node for node, state in _of_nodes(nodes, "%T").items() if re.search(r"down|\*", state)]


def requeue(nodes: Sequence[str], ranks_per_node: int) -> bool:
    """Put the job back in the queue, for these nodes. Slurm then sends this process SIGTERM."""
    if _ask("scontrol", "requeue", str(slurm_job_id())) is None:
        return False
    keep_to(nodes, ranks_per_node)
    return True


def keep_to(nodes: Sequence[str], ranks_per_node: int) -> None:
    """If the job has been requeued, have it ask for those of these nodes that can run it, and no others."""
    deadline = time.monotonic() + _REQUEUE_S
    usable = [n for n, state in _of_nodes(nodes, "%T").items() if not re.search(r"down|dr|fail|\*", state)]
    tasks = len(usable) * ranks_per_node
    cpus = tasks * int(os.environ.get("SLURM_CPUS_PER_TASK") or 1)
    size = (f"NumNodes={len(usable)}-{len(usable)}", f"NumTasks={tasks}", f"NumCPUs={cpus}")
    while usable and is_running() and time.monotonic() < deadline:
        time.sleep(0.5)
    if usable and not is_running():  # the same words would shrink a job that runs
        update = ("scontrol", "update", f"JobId={slurm_job_id()}", *size, f"ReqNodeList={compress(usable)}")
        if _ask(*update) is None:
            _once_pending(update)


def _once_pending(command: Sequence[str]) -> None:
    """Leave a command to a small job of its own.

    Slurm may refuse to change a job that lost a node until all its processes have ended, this one too.
    """
    state = f'"$({shlex.join(_question("%T"))})"'
    script = (
        f"while [ {state} = COMPLETING ]; do sleep 2; done; [ {state} = PENDING ] && {shlex.join(command)}"
    )
    own = (f"--{key}={os.environ[name]}" for key, name in _INHERITED.items() if os.environ.get(name))
    _ask("sbatch", "--job-name=topodiag-requeue", "--time=10", "--output=/dev/null", *own, f"--wrap={script}")


def _question(fields: str) -> tuple[str, ...]:
    return "squeue", "--noheader", "--states=all", f"--jobs={slurm_job_id()}", f"--format={fields}"


def _of_job(fields: str) -> str | None:
    said = _ask(*_question(fields))
    return said and said.strip()


def _of_nodes(nodes: Sequence[str], field: str) -> dict[str, str]:
    said = _ask(
        "sinfo", "--noheader", "--all", "--Node", f"--nodes={compress(nodes)}", f"--format=%N {field}"
    )
    rows = [line.split() for line in (said or "").splitlines()]
    return {row[0]: row[1] for row in rows if len(row) == 2 and row[0] in nodes}


def _seconds(text: str) -> float | None:
    """Read Slurm's [[days-]hours:]minutes:seconds."""
    if not (found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)):
        return None
    return float(
        sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
    )


def _ask(*words: str) -> str | None:
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_ANSWER_S
        )
        if done.returncode == 0:
            return done.stdout
    return None


class RequeueTask:
    """A small task on a second node, which requeues the job when the node with the supervisor dies.

    Some versions of Slurm leave a --no-kill job running with no batch script. Others requeue it, and it would
    then wait for as many nodes as it had. Either way the task has it ask for only those that are left.
    """

    def __init__(self, srun: Srun, folder: Path) -> None:
        self._srun, self._folder = srun, folder.absolute()
        self._step: subprocess.Popen[str] | None = None

    def start(self, nodes: Sequence[str]) -> None:
        """Start one for a job on these nodes, in place of the last."""
        self.stop()
        own = slurm_node_name()
        if own and (others := [node for node in nodes if node != own]):
            facts = (str(self._folder), own, compress(nodes), str(self._srun.ranks_per_node))
            words = [*self._srun.one_task_line(others[-1]), sys.executable, "-m", __name__, *facts]
            self._step = start_launcher(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def stop(self) -> None:
        """End it."""
        if self._step:
            end_launcher(self._step)


def _stand_by(folder: Path, supervisors_node: str, nodes: Sequence[str], ranks_per_node: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    while not signal.sigtimedwait({signal.SIGTERM}, _LOOK_S):
        heartbeat = read_heartbeat(folder, SUPERVISOR)
        silent = heartbeat is None or heartbeat.late
        if silent and nodes_down([supervisors_node]) and requeue(nodes, ranks_per_node):
            return
    keep_to(nodes, ranks_per_node)


if __name__ == "__main__":
    _stand_by(Path(sys.argv[1]), sys.argv[2], expand(sys.argv[3]), int(sys.argv[4]))
