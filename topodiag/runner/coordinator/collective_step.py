"""Moved."""

from topodiag.runner.collectives import SWEEP_SIZES as SWEEP_SIZES
from topodiag.runner.collectives import USUAL_GROUPINGS as USUAL_GROUPINGS
from topodiag.runner.collectives import CollectiveStep as CollectiveStep
from topodiag.runner.collectives import Members as Members
