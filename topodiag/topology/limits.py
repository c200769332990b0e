"""Moved."""

from topodiag.topology.model import LIMITS as LIMITS
from topodiag.topology.model import check_count as check_count
