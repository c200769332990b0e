"""Moved."""

from topodiag.importers.counters.mlxlink import UNKNOWN_LINK as UNKNOWN_LINK
