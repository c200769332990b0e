"""Moved."""

from topodiag.control.protocol import connect as connect
