"""Moved."""

from topodiag.probe.place import Choice as Choice
from topodiag.probe.place import describe_placement as describe_placement
from topodiag.probe.place import list_choices as list_choices
