"""Moved."""

from topodiag.topology.tables import NO_ROUTE as NO_ROUTE
from topodiag.topology.tables import TABLES_FILE as TABLES_FILE
from topodiag.topology.tables import Tables as Tables
from topodiag.topology.tables import load_tables as load_tables
from topodiag.topology.tables import save_tables as save_tables
