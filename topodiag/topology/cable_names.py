"""Moved."""

from topodiag.topology.fabric import cables_in as cables_in
