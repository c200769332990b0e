"""Count the connections that NCCL spreads a send over, each of which a switch hashes on its own.

A message is cut evenly over channels. Each channel has a connection for each direction, whose queue pairs
or sockets all carry an equal share: in turn, or under NCCL_IB_SPLIT_DATA_ON_QPS at once.
"""

import math
import re

from topodiag.probe.nccl.log import Connection, NcclLog

_VERBS = re.compile(r"IB(ext.*)?|NCCL RDMA Plugin.*")
"""NCCL's own transport, and the plugins that are copies of it. Others may spray packets, as EFA does."""
_RANKS = 2


def count_queue_pairs(log: NcclLog, size_bytes: int) -> int:
    """Return how many carry a pair's messages of this size in one direction; 0 if the log does not say."""
    network = [connection for connection in log.connections if connection.transport == "NET"]
    if not network or not size_bytes:
        return 0
    return _channels_used(log, size_bytes) * max(_per_channel(log, connection) for connection in network)


def _channels_used(log: NcclLog, size_bytes: int) -> int:
    """Choose as addP2pToPlan does between hosts. NCCL connects every channel, but small sends use few."""
    most, chunk_bytes = log.p2p_channels_per_peer, log.p2p_chunk_bytes
    if not (most and chunk_bytes and log.p2p_channels):
        return 0
    channels = min(most, max(1, log.p2p_channels // _RANKS), math.ceil(2 * size_bytes / chunk_bytes))
    while size_bytes > channels * chunk_bytes and 2 * channels <= most:
        channels *= 2
    return channels


def _per_channel(log: NcclLog, connection: Connection) -> int:
    if connection.network == "Socket":
        return log.sockets_per_channel or 1  # without helper threads, the control socket carries the data
    if not _VERBS.fullmatch(connection.network or ""):
        return 0
    per_port = log.variables.get("NCCL_IB_QPS_PER_CONNECTION", "1")
    return int(per_port) * max(1, len(connection.nics)) if per_port.isdecimal() else 0
