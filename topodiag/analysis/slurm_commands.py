"""Moved."""

from topodiag.analysis.repair import RETEST_OF as RETEST_OF
from topodiag.analysis.repair import slurm_job_of as slurm_job_of
