"""Moved."""

from topodiag.analysis.analyzers.bandwidth_findings import set_aside as set_aside
