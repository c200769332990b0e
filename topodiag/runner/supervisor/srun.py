"""Moved."""

from topodiag.runner.burnin.slurm import Srun as Srun
