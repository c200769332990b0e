"""Moved."""

from topodiag.probe.sysfs import OTHER_NUMA_NODE as OTHER_NUMA_NODE
from topodiag.probe.sysfs import SAME_NUMA_NODE as SAME_NUMA_NODE
from topodiag.probe.sysfs import UNKNOWN_DISTANCE as UNKNOWN_DISTANCE
from topodiag.probe.sysfs import Link as Link
from topodiag.probe.sysfs import Pci as Pci
from topodiag.probe.sysfs import distance as distance
from topodiag.probe.sysfs import link_gbytes_per_s as link_gbytes_per_s
from topodiag.probe.sysfs import normal_bus_id as normal_bus_id
from topodiag.probe.sysfs import read_pci as read_pci
