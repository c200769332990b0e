"""Moved."""

from topodiag.probe.telemetry import find_port_down as find_port_down
