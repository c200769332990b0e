"""Moved."""

from topodiag.messages import counted as counted
