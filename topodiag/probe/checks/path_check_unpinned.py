"""Check traffic that may use any of a host's rails: it must still use them."""

from collections.abc import Iterator

from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.checks.path_check import (
    FEWEST_BYTES,
    Traffic,
    check_counters,
    fell_back,
    lost_gpudirect,
    no_gpudirect,
    used_sockets,
)
from topodiag.probe.nccl.log import NcclLog
from topodiag.probe.nccl.profiles import LOOPBACK

_LEAST_SHARE = 0.25
"""Of a collective's bytes, what a member's own NIC must carry. Some algorithms move only half of them."""


def check_collective_path(binding: Binding, log: NcclLog) -> Iterator[Notice]:
    """Let a collective use any NIC and relay, as training would, but not lose RDMA."""
    if binding.avoids_sockets and binding.interface != LOOPBACK:
        if used_sockets(log):
            yield fell_back(binding.label, efa=binding.nic_kind == "efa")
        elif lost_gpudirect(binding, log):
            yield no_gpudirect(binding.host)


def check_own_rail(
    binding: Binding, log: NcclLog, before: Traffic, after: Traffic, moved_bytes: int
) -> Iterator[Notice]:
    """Confirm that a member of a rail's group used that rail. NCCL may use any that the site allows."""
    own = binding.devices
    if not binding.nics or binding.interface == LOOPBACK:
        return
    used = {nic for connection in log.connections for nic in connection.sysfs_nics}
    counts = [sum(after[nic]) - sum(before[nic]) for nic in own if nic in before and nic in after]
    if len(counts) == len(own) and min(counts) >= 0 and moved_bytes >= FEWEST_BYTES:
        carried = sum(counts) >= _LEAST_SHARE * moved_bytes
    elif used and binding.named_in_log:
        carried = not used.isdisjoint(nic.partition(":")[0] for nic in own)
    else:
        reason = "neither a log nor a byte counter shows that each rail carried its group"
        yield Notice("note", "unverified", "", f"The path is unverified: {reason}.")
        return
    if not carried:
        instead = f"; NCCL used {abridge(sorted(used))}" if used else ""
        message = f"{binding.label} did not carry its rail's collective, so that rail is untested{instead}."
        action = (
            "Have NCCL_IB_HCA or NCCL_SOCKET_IFNAME allow every rail; `topodiag diagnose` tests each one."
        )
        yield Notice("incomplete", "off-rail", binding.label, message, action)


def check_mpi_path(
    binding: Binding, before: Traffic, after: Traffic, sent_bytes: int, received_bytes: int
) -> Iterator[Notice]:
    """Let MPI choose its rail, but not the management network, which would leave the fabric untested."""
    _, strays = check_counters(binding.host_devices, before, after, sent_bytes, received_bytes)
    if strays:
        message = f"MPI's traffic on {binding.host} took {abridge(strays)}, and none of the rails."
        action = "Point MPI at the rails' devices, or use --transport tcp."
        yield Notice("incomplete", "off-rails", binding.host, message, action)
