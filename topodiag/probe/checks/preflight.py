"""Moved."""

from topodiag.probe.preflight import as_table as as_table
from topodiag.probe.preflight import check_launch as check_launch
from topodiag.probe.preflight import describe_checks as describe_checks
