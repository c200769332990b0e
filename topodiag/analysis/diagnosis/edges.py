"""Moved."""

from topodiag.analysis.analyzers.bandwidth_coverage import Sides as Sides
from topodiag.analysis.result import untested as untested
from topodiag.core.findings import lies_in_trunks as lies_in_trunks
