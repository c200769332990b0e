"""Moved."""

from topodiag.probe.rails import assign_gpus as assign_gpus
from topodiag.probe.rails import nearer_port as nearer_port
from topodiag.probe.rails import nearness as nearness
from topodiag.probe.rails import nic_distance as nic_distance
from topodiag.probe.rails import rail_distance as rail_distance
from topodiag.probe.rails import uses_gpudirect as uses_gpudirect
