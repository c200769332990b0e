"""What the launcher says of this process, before any MPI library is loaded."""

import os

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


def _place() -> tuple[int, int]:
    for names in (("RANK", "WORLD_SIZE"),) if under_torchrun() else _RANK_AND_SIZE:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def launcher_rank() -> int:
    """Return the rank that the launcher gave this process; 0 without a launcher."""
    return _place()[0]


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
    return _place()[1]
