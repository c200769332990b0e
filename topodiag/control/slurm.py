"""What Slurm's variables say of the job that this process is part of."""

import os
import re

from topodiag.errors import InputError
from topodiag.hostrange import expand


def job_id() -> str | None:
    """Return the Slurm job's number; None outside one."""
    return os.environ.get("SLURM_JOB_ID") or None


def node_name() -> str | None:
    """Return Slurm's name for this host, which need not be its host name."""
    return os.environ.get("SLURMD_NODENAME") or None


def was_requeued() -> bool:
    """Tell whether Slurm has run this job before. It has then made sure that the earlier run is over."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def under_srun() -> bool:
    """Tell whether srun itself started this rank. mpirun also uses srun, but only for its daemons."""
    by_mpirun = {"OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS", "TORCHELASTIC_RUN_ID"} & os.environ.keys()
    return "SLURM_STEP_NUM_TASKS" in os.environ and not by_mpirun


def mpi_plugin() -> str:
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
        return by_rank if by_rank[int(os.environ["SLURM_PROCID"])] == node_name() else []
    except (InputError, ValueError, LookupError):
        return []
