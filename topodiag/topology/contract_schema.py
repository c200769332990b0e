"""Moved."""

from topodiag.topology.schema import Op as Op
