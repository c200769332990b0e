"""Moved."""

from topodiag.probe.nccl_view import OLDEST_WITH_PATHS as OLDEST_WITH_PATHS
from topodiag.probe.nccl_view import PATHS as PATHS
from topodiag.probe.nccl_view import Device as Device
from topodiag.probe.nccl_view import NcclView as NcclView
from topodiag.probe.nccl_view import favouring as favouring
from topodiag.probe.nccl_view import has_paths as has_paths
from topodiag.probe.nccl_view import is_libfabric as is_libfabric
from topodiag.probe.nccl_view import read_view as read_view
