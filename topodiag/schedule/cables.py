"""Moved."""

from topodiag.schedule.routed import filling_every_cable as filling_every_cable
