"""Moved."""

from topodiag.runner.burnin.cycles import ProgressReport as Bulletin

__all__ = ["Bulletin"]
