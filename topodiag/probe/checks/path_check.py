"""Moved."""

from topodiag.probe.path_check import FELL_BACK as FELL_BACK
from topodiag.probe.path_check import FEWEST_BYTES as FEWEST_BYTES
from topodiag.probe.path_check import Traffic as Traffic
from topodiag.probe.path_check import check_counters as check_counters
from topodiag.probe.path_check import check_path as check_path
from topodiag.probe.path_check import fell_back as fell_back
from topodiag.probe.path_check import lacks_gpudirect as lacks_gpudirect
from topodiag.probe.path_check import lost_gpudirect as lost_gpudirect
from topodiag.probe.path_check import lost_rdma as lost_rdma
from topodiag.probe.path_check import no_gpudirect as no_gpudirect
from topodiag.probe.path_check import path_label as path_label
from topodiag.probe.path_check import used_sockets as used_sockets
