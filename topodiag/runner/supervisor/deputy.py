"""A small task on a second node, which requeues a Slurm job when the node with the supervisor dies.

Some versions of Slurm leave a --no-kill job running with no batch script. Others requeue it, and it would
then wait for as many nodes as it had. Either way the deputy has it ask for only those that are left.
"""

import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from topodiag.control.launcher import (
    slurm_node_name,
)
from topodiag.hostrange import compress, expand
from topodiag.journal.heartbeat import SUPERVISOR, read_heartbeat
from topodiag.runner.supervisor import batch_job, launcher
from topodiag.runner.supervisor.srun import Srun

_LOOK_S = 5.0


class Deputy:
    """The supervisor's handle on that task."""

    def __init__(self, srun: Srun, folder: Path) -> None:
        self._srun, self._folder = srun, folder.absolute()
        self._step: subprocess.Popen[str] | None = None

    def appoint(self, nodes: Sequence[str]) -> None:
        """Start one for a job on these nodes, in place of the last."""
        self.dismiss()
        own = slurm_node_name()
        if own and (others := [node for node in nodes if node != own]):
            facts = (str(self._folder), own, compress(nodes), str(self._srun.ranks_per_node))
            words = [*self._srun.roll_call_line(others[-1]), sys.executable, "-m", __name__, *facts]
            self._step = launcher.start(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def dismiss(self) -> None:
        """End it."""
        if self._step:
            launcher.end(self._step)


def _stand_by(folder: Path, supervisors_node: str, nodes: Sequence[str], ranks_per_node: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    while not signal.sigtimedwait({signal.SIGTERM}, _LOOK_S):
        heartbeat = read_heartbeat(folder, SUPERVISOR)
        silent = heartbeat is None or heartbeat.late
        if silent and batch_job.nodes_down([supervisors_node]) and batch_job.requeue(nodes, ranks_per_node):
            return
    batch_job.keep_to(nodes, ranks_per_node)


if __name__ == "__main__":
    _stand_by(Path(sys.argv[1]), sys.argv[2], expand(sys.argv[3]), int(sys.argv[4]))
