"""Moved."""

from topodiag.analysis.analyzer import Step as Step
from topodiag.analysis.analyzer import in_steps as in_steps
