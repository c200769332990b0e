"""Moved."""

from topodiag.analysis.analyzers.latency_delays import Delays as Delays
