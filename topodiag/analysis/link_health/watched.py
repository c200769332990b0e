"""Moved."""

from topodiag.analysis.analyzers.counter_readings import subject_of as subject_of
from topodiag.analysis.analyzers.counter_readings import unwatched as unwatched
