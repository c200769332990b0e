"""Moved."""

from topodiag.textfile import collector_paused as collector_paused
