"""Moved."""

from topodiag.topology.fabric import cable_ends as cable_ends
from topodiag.topology.fabric import cable_name as cable_name
from topodiag.topology.fabric import reversed_names as reversed_names
