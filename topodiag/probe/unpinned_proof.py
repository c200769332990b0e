"""Check traffic that may use any of a host's rails: it must still use them."""

from collections.abc import Iterator

from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.probe.nccl_log import NcclLog
from topodiag.probe.path_proof import (
    Traffic,
    check_counters,
    fell_back,
    lacks_gpudirect,
    no_gpudirect,
    used_sockets,
)
from topodiag.probe.seat import Seat


def check_collective_path(seat: Seat, log: NcclLog) -> Iterator[Notice]:
    """Let a collective use any NIC and relay, as training would, but not lose RDMA."""
    if seat.nic_kind in ("rdma", "efa") and not seat.shares_gpu:
        if used_sockets(log):
            yield fell_back(seat.label, efa=seat.nic_kind == "efa")
        elif lacks_gpudirect(log):
            yield no_gpudirect(seat.host)


def check_mpi_path(
    seat: Seat, before: Traffic, after: Traffic, sent_bytes: int, received_bytes: int
) -> Iterator[Notice]:
    """Let MPI choose its rail, but not the management network, which would leave the fabric untested."""
    _, strays = check_counters(seat.host_devices, before, after, sent_bytes, received_bytes)
    if strays:
        message = f"MPI's traffic on {seat.host} took {abridge(strays)}, and none of the rails."
        action = "Point MPI at the rails' devices, or use --transport tcp."
        yield Notice("incomplete", "off-rails", seat.host, message, action)
