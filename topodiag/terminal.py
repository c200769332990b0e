"""Moved."""

from topodiag.messages import printable as printable
