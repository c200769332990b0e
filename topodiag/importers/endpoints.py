"""Moved."""

from topodiag.importers.imported_run import UNNAMED as UNNAMED
from topodiag.importers.imported_run import Mention as Mention
from topodiag.importers.imported_run import assume_endpoints as assume_endpoints
from topodiag.importers.imported_run import find_endpoints as find_endpoints
from topodiag.importers.imported_run import find_nodes as find_nodes
from topodiag.importers.imported_run import host_view as host_view
from topodiag.topology.model import ANY_RAIL as ANY_RAIL
