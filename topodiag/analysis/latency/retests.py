"""Moved."""

from topodiag.analysis.analyzers.latency import plan_latency_retests as plan_latency_retests
