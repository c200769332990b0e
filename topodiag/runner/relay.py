"""Moved."""

from topodiag.runner.messages import Batch as Batch
from topodiag.runner.messages import Hub as Hub
from topodiag.runner.messages import Spoke as Spoke
