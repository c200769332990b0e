"""Moved."""

from topodiag.runner.steps import simulate_diagnosis as simulate_diagnosis
from topodiag.runner.steps import simulate_plan as simulate_plan
