"""Moved."""

from topodiag.core.capabilities import transport_choices

TRANSPORTS = transport_choices()
