"""Moved."""

from topodiag.importers.endpoints import ANY_RAIL as ANY_RAIL
from topodiag.importers.endpoints import host_view as host_view
