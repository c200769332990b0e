"""What the launcher's variables say of this process and its job, before any MPI library is loaded.

`Signals` takes the SIGTERM or Ctrl-C that a launcher passes on: rank 0 then stops measuring and reports,
while the other ranks stay alive for it.
"""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from topodiag.errors import InputError
from topodiag.hostrange import abridge, abridge_set, expand

# Innermost first: mpirun inside a Slurm allocation inherits the allocation's variables.
_RANK_AND_SIZE = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def under_torchrun() -> bool:
    """Tell whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def _rank_and_size() -> tuple[int, int]:
    for names in (("RANK", "WORLD_SIZE"),) if under_torchrun() else _RANK_AND_SIZE:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def launcher_rank() -> int:
    """Return the rank that the launcher gave this process; 0 without a launcher."""
    return _rank_and_size()[0]


def local_rank() -> int:
    """Return this process's place among the ranks of its host; 0 where the launcher does not say."""
    places = (os.environ.get(name, "") for name in (("LOCAL_RANK",) if under_torchrun() else _LOCAL_RANK))
    return next((int(place) for place in places if place.isdecimal()), 0)


def is_on_one_host() -> bool:
    """Tell whether the launcher says that it started every rank on this host."""
    size = str(launcher_size())
    local = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "LOCAL_WORLD_SIZE")
    return size == "1" or any(os.environ.get(name) == size for name in local)


def launcher_size() -> int:
    """Return how many ranks the launcher started; 1 without a launcher."""
    return _rank_and_size()[1]


def slurm_job_id() -> str | None:
    """Return the Slurm job's number; None outside one."""
    return os.environ.get("SLURM_JOB_ID") or None


def slurm_node_name() -> str | None:
    """Return Slurm's name for this host, which need not be its host name."""
    return os.environ.get("SLURMD_NODENAME") or None


def was_requeued() -> bool:
    """Tell whether Slurm has run this job before. It has then made sure that the earlier run is over."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def under_srun() -> bool:
    """Tell whether srun itself started this rank. mpirun also uses srun, but only for its daemons."""
    by_mpirun = {"OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS", "TORCHELASTIC_RUN_ID"} & os.environ.keys()
    return "SLURM_STEP_NUM_TASKS" in os.environ and not by_mpirun


def slurm_mpi_plugin() -> str:
    """Return the value of `srun --mpi` that this rank was started with."""
    if "PMIX_RANK" in os.environ:
        asked = os.environ.get("SLURM_MPI_TYPE", "")
        return asked if asked.startswith("pmix") else "pmix"
    return "pmi2" if "PMI_FD" in os.environ else os.environ.get("SLURM_MPI_TYPE", "none")


def nodes_by_rank() -> list[str]:
    """Return each rank's node under srun; nothing where the variables do not settle it."""
    if not under_srun() or not os.environ.get("SLURM_DISTRIBUTION", "block").startswith("block"):
        return []
    # `8(x3),4` is three nodes with eight tasks and one with four.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, times in groups for _ in range(int(times or 1))]
    try:
        nodes = expand(os.environ.get("SLURM_STEP_NODELIST", ""))
        by_rank = [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]
        return by_rank if by_rank[int(os.environ["SLURM_PROCID"])] == slurm_node_name() else []
    except (InputError, ValueError, LookupError):
        return []


def absent_hosts(present: Mapping[int, str], size: int) -> list[str]:
    """Return the hosts of the ranks that are not among `present`, as far as the launcher says them."""
    nodes = nodes_by_rank()
    if len(nodes) == size:
        return list(dict.fromkeys(nodes[rank] for rank in range(size) if rank not in present))
    return []


def describe_absent(present: Mapping[int, str], size: int) -> str:
    """Name the ranks that are not among `present`, with their hosts or else those of the others."""
    ranks = abridge(f"rank{rank}" for rank in range(size) if rank not in present)
    if hosts := absent_hosts(present, size):
        return f"{ranks} on {abridge(hosts)}"
    return f"{ranks} (the others are on {abridge_set(present.values())})"


class Signals:
    """Remembers a request to stop, and raises KeyboardInterrupt only where that is safe."""

    def __init__(self) -> None:
        self.received = False
        self._raising = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.receive)

    def receive(self, *_: object) -> None:
        """Take a request to stop, from a signal or from another rank."""
        self.received = True
        if self._raising:
            self._raising = False  # launchers often deliver one twice
            raise KeyboardInterrupt

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a request to stop, even an earlier one, end the block."""
        self._raising = True
        try:
            if self.received:
                self.receive()
            yield
        finally:
            self._raising = False
