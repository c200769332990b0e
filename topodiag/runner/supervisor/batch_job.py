"""The Slurm job that the supervisor runs in: its time limit, its nodes' states, and requeueing it."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from topodiag.control.launcher import (
    slurm_job_id,
)
from topodiag.hostrange import compress

WARNING_S = 600.0
"""The time that is kept back from the limit, for the reports."""
_ANSWER_S = 60.0
_REQUEUE_S = 10.0
_INHERITED = {"partition": "SLURM_JOB_PARTITION", "account": "SLURM_JOB_ACCOUNT"}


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
