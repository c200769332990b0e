"""Moved."""

from topodiag.probe.nccl_log import DATA_DIRECT as DATA_DIRECT
from topodiag.probe.nccl_log import SPEAKER as SPEAKER
from topodiag.probe.nccl_log import Connection as Connection
from topodiag.probe.nccl_log import NcclLog as NcclLog
from topodiag.probe.nccl_log import lasting_lines as lasting_lines
from topodiag.probe.nccl_log import parse_nccl_log as parse_nccl_log
from topodiag.probe.nccl_log import split_nccl_log as split_nccl_log
