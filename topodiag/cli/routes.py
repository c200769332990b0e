"""Moved."""

from topodiag.cli.flags import add_routes as add_routes
from topodiag.cli.flags import routed as routed
