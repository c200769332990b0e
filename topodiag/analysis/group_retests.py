"""Moved."""

from topodiag.analysis.clearing import rows_behind as rows_behind
