"""Moved."""

import sys

from topodiag.probe import assignment
from topodiag.probe.assignment import ActiveRank as ActiveRank
from topodiag.probe.assignment import link_planes as link_planes
from topodiag.probe.assignment import make_bindings as make_bindings

sys.modules[__name__] = assignment  # a test patches it
