"""Moved."""

from topodiag.topology.route_survey import Balance as Balance
from topodiag.topology.route_survey import balance_of as balance_of
