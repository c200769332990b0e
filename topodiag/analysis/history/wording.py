"""Moved."""

from topodiag.analysis.wording import listed as listed
from topodiag.analysis.wording import name_endpoints as name_endpoints
from topodiag.analysis.wording import when as when
