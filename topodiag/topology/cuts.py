"""Moved."""

from topodiag.topology.summary import bisection_gbytes_per_s as bisection_gbytes_per_s
