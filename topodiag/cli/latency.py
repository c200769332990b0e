"""Moved."""

from topodiag.cli.measure import latency_rounds as latency_rounds
