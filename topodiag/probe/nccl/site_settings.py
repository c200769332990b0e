"""Moved."""

from topodiag.probe.nccl_environment import WITHHELD as WITHHELD
from topodiag.probe.nccl_environment import list_allows as list_allows
from topodiag.probe.nccl_environment import nccl_settings as nccl_settings
from topodiag.probe.nccl_environment import site_variables as site_variables
from topodiag.probe.nccl_environment import turns_rdma_off as turns_rdma_off
