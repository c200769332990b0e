"""Moved."""

from topodiag.runner.burnin.launchers import MpiRun as MpiRun
