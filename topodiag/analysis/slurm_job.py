"""The Slurm job that a run was part of, as its launch recorded it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from pydantic import TypeAdapter

from topodiag.errors import InputError
from topodiag.hostrange import expand
from topodiag.journal.records import Launch


@dataclass(frozen=True)
class SlurmJob:
    """A launch record's `slurm` setting. A run outside Slurm has one with no `id`."""

    id: str = ""
    user: str = ""
    account: str = ""
    partition: str = ""
    gpus_per_node: str = ""
    mpi: str = ""
    retest_of: str = ""
    found_in: str = ""
    nodes: Mapping[str, str] = field(default_factory=dict)
    """Slurm's names, for the nodes that the topology calls otherwise."""

    @property
    def drained(self) -> list[str]:
        """Return Slurm's names for the drained nodes that the job retests."""
        try:
            return list(expand(self.retest_of)) if self.retest_of else []
        except InputError:
            return []

    def name_of(self, node: str) -> str:
        """Return Slurm's name for a node of the topology."""
        return self.nodes.get(node, node)


def slurm_job_of(launch: Launch) -> SlurmJob:
    """Return the Slurm job that a launch was part of."""
    try:
        return _reader().validate_python(launch.settings.get("slurm") or {})
    except ValueError:
        return SlurmJob()


@cache
def _reader() -> TypeAdapter[SlurmJob]:
    return TypeAdapter(SlurmJob)
