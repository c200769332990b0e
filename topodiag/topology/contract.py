"""Moved."""

from topodiag.topology.model import BusBandwidth as BusBandwidth
from topodiag.topology.model import Contract as Contract
