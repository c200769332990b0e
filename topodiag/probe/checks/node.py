"""Moved."""

from topodiag.probe.preflight import NodeCheck as NodeCheck
from topodiag.probe.preflight import check_node as check_node
