"""Moved."""

from topodiag.probe.preflight_node import NodeCheck as NodeCheck
from topodiag.probe.preflight_node import check_node as check_node
