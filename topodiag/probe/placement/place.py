"""Moved."""

from topodiag.probe.place import Placement as Placement
from topodiag.probe.place import place as place
