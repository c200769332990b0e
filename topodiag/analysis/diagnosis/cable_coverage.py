"""Moved."""

from topodiag.analysis.analyzers.bandwidth_coverage import least_load as least_load
