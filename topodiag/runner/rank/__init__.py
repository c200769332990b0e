"""Moved."""

from topodiag.runner import phases as phases
