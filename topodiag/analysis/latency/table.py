"""Moved."""

from topodiag.analysis.result import Latencies as Latencies
