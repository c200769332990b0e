"""Moved."""

from topodiag.probe.hosts import UnfitHosts as UnfitHosts
