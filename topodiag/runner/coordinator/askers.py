"""Moved."""

from topodiag.runner.dispatch import assign_queries as choose_askers

__all__ = ["choose_askers"]
