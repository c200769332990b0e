"""Moved."""

from topodiag.runner import sizing as sizing
