"""Moved."""

from topodiag.probe.preflight import Row as Row
from topodiag.probe.preflight import State as State
from topodiag.probe.preflight import as_table as as_table
from topodiag.probe.preflight import check_launch as check_launch
from topodiag.probe.preflight import describe_checks as describe_checks
from topodiag.probe.preflight import summarise as summarise
