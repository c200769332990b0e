"""Moved."""

from topodiag.analysis.analyzers.notices import ENDINGS as ENDINGS
