"""Moved."""

from topodiag.probe.nics import Bond as Bond
