"""Moved."""

from topodiag.control.launcher import nodes_by_rank as nodes_by_rank
from topodiag.control.launcher import slurm_job_id as job_id
from topodiag.control.launcher import slurm_mpi_plugin as mpi_plugin
from topodiag.control.launcher import slurm_node_name as node_name
from topodiag.control.launcher import under_srun as under_srun
from topodiag.control.launcher import was_requeued as was_requeued

__all__ = ["job_id", "mpi_plugin", "node_name"]
