"""Moved."""

from topodiag.runner.dispatch import BackgroundThread as BackgroundThread
from topodiag.runner.dispatch import Coordinator as Coordinator
from topodiag.runner.dispatch import Stall as Stall
from topodiag.runner.dispatch import T as T
