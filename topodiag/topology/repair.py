"""Moved."""

from topodiag.topology.model import Port as Port
from topodiag.topology.repairs import ConnectUplinks as ConnectUplinks
from topodiag.topology.repairs import Repair as Repair
from topodiag.topology.repairs import RestoreSwitch as RestoreSwitch
from topodiag.topology.repairs import Swap as Swap
