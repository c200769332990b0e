"""Moved."""

from topodiag.analysis.analyzers.collectives import Repeat as Repeat
from topodiag.analysis.analyzers.collectives import family as family
from topodiag.analysis.analyzers.collectives import has_failed as has_failed
from topodiag.analysis.analyzers.collectives import plan_repeats as plan_repeats
