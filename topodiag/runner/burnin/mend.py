"""Moved."""

from topodiag.runner.burnin.resume import repair_journal as mend

__all__ = ["mend"]
