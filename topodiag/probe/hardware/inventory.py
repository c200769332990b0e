"""Moved."""

from topodiag.probe.inventory import Inventory as Inventory
from topodiag.probe.inventory import host_only as host_only
from topodiag.probe.inventory import take_inventory as take_inventory
