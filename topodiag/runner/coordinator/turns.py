"""Moved."""

from topodiag.runner.startup import Turn as Turn
from topodiag.runner.startup import list_turns as list_turns
from topodiag.runner.startup import split_by_plane as split_by_plane
