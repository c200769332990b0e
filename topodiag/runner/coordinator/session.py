"""Moved."""

from topodiag.runner.session import Position as Position
from topodiag.runner.session import Session as Session
from topodiag.runner.session import Step as Step
