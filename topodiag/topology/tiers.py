"""Moved."""

from topodiag.topology.fabric import Tier as Tier
from topodiag.topology.fabric import tiers_of as tiers_of
