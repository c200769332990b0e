"""Moved."""

from topodiag.analysis.merge import could_cause as could_cause
from topodiag.core.findings import is_of_a_group as is_of_a_group
from topodiag.core.findings import is_slow_path_warning as is_lone_dip

__all__ = ["could_cause", "is_lone_dip", "is_of_a_group"]
