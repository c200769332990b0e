"""Moved."""

from topodiag.journal.records import LatencyColumns as LatencyColumns
