"""Moved."""

from topodiag.importers.endpoints import Mention as Mention
from topodiag.importers.endpoints import assume_endpoints as assume_endpoints
from topodiag.importers.endpoints import find_endpoints as find_endpoints
