"""Moved."""

from topodiag.probe.nics import NET_CLASS as NET_CLASS
from topodiag.probe.nics import RDMA_CLASS as RDMA_CLASS
from topodiag.probe.nics import Nic as Nic
from topodiag.probe.nics import card_of as card_of
from topodiag.probe.nics import ipv4_address as ipv4_address
from topodiag.probe.nics import port_folders as port_folders
from topodiag.probe.nics import read_nics as read_nics
from topodiag.probe.nics import rough_gbytes_per_s as rough_gbytes_per_s
from topodiag.probe.nics import slot_of as slot_of
