"""Moved."""

from topodiag.topology.layout import assume_wiring as assume_wiring
