"""Moved."""

from topodiag.importers.forwarding_tables import check_readings as check_readings
from topodiag.importers.forwarding_tables import read_tables as read_tables
from topodiag.importers.forwarding_tables import with_routes as with_routes
from topodiag.importers.forwarding_tables import with_tables as with_tables
