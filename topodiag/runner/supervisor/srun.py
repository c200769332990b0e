"""An srun line inside a Slurm allocation, and how to leave nodes out of it."""

import os
import re
from collections.abc import Sequence

from topodiag.control.launcher import (
    slurm_job_id,
)
from topodiag.errors import InputError
from topodiag.hostrange import compress, expand

_CHOOSES_NODES = re.compile(r"-[Nnwx].*|--(nodes|ntasks|nodelist|exclude|exclusive)(=.*)?")
_PMIX_LOST_A_TASK = re.compile(r"_errhandler: (\S+) \[\d+\]")
_TASK_FAILED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: (?!Exited|Terminated)")
_STEP_IS_KILLED = re.compile(r"CANCELLED AT|Terminating StepId|Job step aborted|forcing job termination")


class Srun:
    """The words of a launch line, up to the program. Its hosts are the allocation's, by Slurm's names."""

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

    def roll_call_line(self, host: str) -> list[str]:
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
