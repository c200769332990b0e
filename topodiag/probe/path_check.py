"""Check that a round's bytes took the intended NIC and transport, from NCCL's log and the byte counters.

`check_path` is for a pair that is pinned to one rail. `check_collective_path`, `check_own_rail` and
`check_mpi_path` are for traffic that may use any of a host's rails. Missing evidence accuses nobody.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from topodiag.hostrange import abridge
from topodiag.journal.records import Notice
from topodiag.messages import counted
from topodiag.probe.binding import Binding
from topodiag.probe.nccl_environment import CHANNEL_GBYTES_PER_S, LOOPBACK
from topodiag.probe.nccl_log import Connection, NcclLog
from topodiag.schedule.rounds import LOCAL, SITE

Traffic: TypeAlias = Mapping[str, tuple[int, int]]

FELL_BACK = "socket-fallback"
_GPUDIRECT_ACTION = (
    "Load nvidia-peermem or use NVIDIA's open kernel driver, and check NCCL_NET_GDR_LEVEL "
    "and that each GPU shares a PCIe switch with its NIC."
)

_KNOWN_NETWORK = re.compile(r"Socket|IB(ext.*)?|(AWS )?Libfabric|OFI")
_RDMA_NETWORK = re.compile(r"IB(ext.*)?|(AWS )?Libfabric|OFI|gIB|NCCL RDMA Plugin.*")
FEWEST_BYTES = 2**20
"""Under this, a host's background traffic can pass for ours."""
_MOST = 0.9
_LITTLE = 0.1

_LEAST_SHARE = 0.25
"""Of a collective's bytes, what a member's own NIC must carry. Some algorithms move only half of them."""


def check_path(
    binding: Binding,
    profile: str,
    log: NcclLog | None,
    before: Traffic,
    after: Traffic,
    sent_bytes: int,
    received_bytes: int,
) -> tuple[str, list[Notice]]:
    """Name the path that a rank's pair took, and say where it was not the one intended.

    The byte counts are those of transfers that finished between the two readings of the counters.
    """
    connections = log.connections if log else ()
    label = path_label(log) if log else "TCP" if binding.interface else "MPI"
    network = [connection for connection in connections if connection.transport == "NET"]
    if binding.interface == LOOPBACK and (log is None or binding.shares_gpu):
        return f"{label}, loopback", []
    if profile == LOCAL or binding.interface == LOOPBACK:
        return label, [_left_the_node(binding, network[0])] if network and not binding.shares_gpu else []
    if not binding.nics or (log is None and not binding.interface):
        return label, []
    if connections and not network:
        return label, [] if profile == SITE else [_avoided_the_network(binding, connections[0])]

    notices = list(_check_log(binding, profile, log, network)) if log else []
    if any(notice.level == "incomplete" for notice in notices):
        return label, notices
    own = binding.devices
    counted, strays = check_counters(own, before, after, sent_bytes, received_bytes)
    named = bool(network) and all(c.nics and _is_known(c) for c in network) and binding.named_in_log
    if strays and binding.nic_kind == "ethernet":
        # NCCL's log names the interface whose address it used, but the kernel's routes choose the way out.
        return f"{label}, wrong NIC", [*notices, _misrouted(binding)]
    if strays and not named:
        return f"{label}, wrong NIC", [*notices, _wrong_nic(binding, profile, strays)]
    if counted or named:
        return label, notices
    if unknown := [connection.network for connection in network if not _is_known(connection)]:
        notices.append(_unverified(f"NCCL's network plugin {unknown[0]} is not one that we know"))
    elif max(sent_bytes, received_bytes) >= FEWEST_BYTES:
        notices.append(_unverified("neither a log nor a byte counter shows which NIC carried some flows"))
    return f"{label}, unverified", notices


def path_label(log: NcclLog) -> str:
    """Return such as `NET/IB/GDRDMA, 8 channels`: the same for every rank that took the same sort of path."""
    routes = set()
    direct = "/GDRDMA" if any(connection.gdrdma for connection in log.connections) else ""
    for c in log.connections:
        if c.transport == "NET":
            relayed = "" if c.relay is None else "/PXN"
            routes.add(f"NET/{c.network}{direct}{relayed}")
        else:
            routes.add("P2P/MNNVL" if "MNNVL" in c.via else c.transport)
    if not routes:
        return f"NET/{log.network}" if log.network else "NCCL"
    channels = log.p2p_channels_per_peer
    return "+".join(sorted(routes)) + (f", {counted(channels, 'channel')}" if channels else "")


def used_sockets(log: NcclLog) -> bool:
    """Tell whether NCCL connected over TCP, by its own transport or through libfabric."""
    emulated = log.provider_is_sockets
    return any(c.network == "Socket" or (emulated and c.transport == "NET") for c in log.connections)


def lost_rdma(binding: Binding, log: NcclLog) -> bool:
    """Tell whether NCCL took to sockets on an RDMA rail, whether or not it got as far as connecting."""
    on_rdma = binding.avoids_sockets and binding.interface != LOOPBACK
    return on_rdma and (used_sockets(log) or (log.network == "Socket" and not log.connections))


def lacks_gpudirect(log: NcclLog) -> bool:
    """Tell whether RDMA went through host memory. Sends alone do not show it: they may rightly do so."""
    rdma = [c for c in log.connections if _RDMA_NETWORK.fullmatch(c.network or "")]
    return any(c.direction == "receive" for c in rdma) and not any(c.gdrdma for c in rdma)


def lost_gpudirect(binding: Binding, log: NcclLog) -> bool:
    """Tell whether RDMA went through host memory, where preflight has not said that it would."""
    return binding.nic_kind in ("rdma", "efa") and binding.gpudirect is not False and lacks_gpudirect(log)


def _is_known(connection: Connection) -> bool:
    return bool(_KNOWN_NETWORK.fullmatch(connection.network or ""))


def _check_log(
    binding: Binding, profile: str, log: NcclLog, network: Sequence[Connection]
) -> Iterator[Notice]:
    if not network:
        return
    known = all(map(_is_known, network))  # an unknown plugin's device numbers may mean anything
    if binding.avoids_sockets and used_sockets(log):
        yield fell_back(binding.label, efa=binding.nic_kind == "efa")
    elif any(connection.relay is not None for connection in network):
        cause = "was relayed through another GPU and its NIC (PXN)"
        yield _astray(binding.label, "pxn", cause, "Set NCCL_PXN_DISABLE=1, or leave out --nccl-env site.")
    elif known and (strays := _other_nics(binding, network)):
        yield _wrong_nic(binding, profile, strays)
    else:
        if lost_gpudirect(binding, log):
            yield no_gpudirect(binding.host)
        if known:
            yield from _check_channels(binding, log.p2p_channels_per_peer)


def _other_nics(binding: Binding, network: Sequence[Connection]) -> list[str]:
    """Return the NICs that the log names and that are not the binding's."""
    own = {binding.interface, *(nic.partition(":")[0] for nic in binding.nics)}
    used = {nic for connection in network for nic in connection.sysfs_nics}
    return sorted(used.difference(own)) if binding.named_in_log else []


def _check_channels(binding: Binding, channels: int | None) -> Iterator[Notice]:
    # One channel may well carry more than its budget, so only a clear shortfall counts.
    if channels and channels * CHANNEL_GBYTES_PER_S < 0.75 * (binding.gbytes_per_s or 0):
        message = (
            f"NCCL gave a network peer {counted(channels, 'channel')}, "
            f"too few to fill a link of {binding.gbytes_per_s:g} GB/s."
        )
        action = f"Set NCCL_NCHANNELS_PER_NET_PEER and NCCL_MIN_P2P_NCHANNELS to {binding.channels}."
        yield Notice("incomplete", "channels", "", message, action)


def check_counters(
    own: Sequence[str], before: Traffic, after: Traffic, sent_bytes: int, received_bytes: int
) -> tuple[bool, list[str]]:
    """Return whether our own devices counted the bytes, and else which others clearly did."""
    counted = []
    strays: set[str] = set()
    for direction, expected in enumerate((sent_bytes, received_bytes)):
        if expected < FEWEST_BYTES:
            continue
        moved = {name: after[name][direction] - before[name][direction] for name in before.keys() & after}
        if any(moved.get(name, -1) < 0 for name in own):  # absent, or reset meanwhile
            return False, []
        carried = sum(moved[name] for name in own)
        counted.append(carried >= _MOST * expected)
        others = {
            name: count for name, count in moved.items() if name not in own and count > _LITTLE * expected
        }
        if carried < _LITTLE * expected and sum(others.values()) >= _MOST * expected:
            strays.update(others)
    return bool(counted) and all(counted), sorted(strays)


def no_gpudirect(host: str) -> Notice:
    """Return the one finding about a host without GPUDirect, whichever rank or check finds it."""
    message = f"{host} does not use GPUDirect RDMA, so its network traffic is copied through host memory."
    return Notice("warn", "node", host, message, _GPUDIRECT_ACTION, cause="gpudirect")


def _unverified(reason: str) -> Notice:
    return Notice("note", "unverified", "", f"The path is unverified: {reason}.")


def _astray(target: str, tag: str, cause: str, action: str) -> Notice:
    return Notice("incomplete", tag, target, f"The traffic of {target} {cause}.", action)


def fell_back(target: str, efa: bool = False) -> Notice:
    """Return the notice that an endpoint or a node used sockets where it has RDMA."""
    fix = "the aws-ofi-nccl plugin and its efa provider are" if efa else "libibverbs is"
    action = (
        f"Check that {fix} installed, that /dev/infiniband is there, and that NCCL_NET "
        "and NCCL_IB_DISABLE do not turn RDMA off."
    )
    return _astray(target, FELL_BACK, "fell back to TCP sockets, and did not use RDMA", action)


def _wrong_nic(binding: Binding, profile: str, strays: Sequence[str]) -> Notice:
    if binding.nic_kind == "efa":
        # Without NCCL's view, nothing tells the plugin how to divide a switch's devices between its GPUs.
        return _unverified("EFA's plugin gave some GPUs other devices than their endpoints' own")
    cause = (
        f"used {abridge(strays)}, which another rank may be using too, and not just {abridge(binding.nics)}"
    )
    action = "Look for an NCCL plugin or NCCL_TOPO_FILE that chooses NICs itself."
    return _astray(
        binding.label, "wrong-nic", cause, "Leave out --nccl-env site." if profile == SITE else action
    )


def _misrouted(binding: Binding) -> Notice:
    action = (
        "Give each rail's address a routing table of its own (ip rule add from ADDRESS), and set "
        "arp_ignore=1 and arp_announce=2 where rails share a subnet."
    )
    what = f"did not pass through {binding.interface}, but another interface"
    return replace(_astray(binding.label, "wrong-nic", what, action), cause="arp")


def _left_the_node(binding: Binding, connection: Connection) -> Notice:
    cause = f"to a GPU of its own node or NVLink domain crossed the network (NET/{connection.network})"
    action = "Check NCCL_P2P_DISABLE, NCCL_SHM_DISABLE and /dev/shm, and between nodes the IMEX service."
    return _astray(binding.label, "not-local", cause, action)


def _avoided_the_network(binding: Binding, connection: Connection) -> Notice:
    action = "Check that the two hosts are different machines, and that NCCL_HOSTID differs between them."
    return _astray(
        binding.label, "not-network", f"never reached the network: it took {connection.via}", action
    )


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
        action = "Point MPI at the rails' devices, or use --transport rdma or tcp."
        yield Notice("incomplete", "off-rails", binding.host, message, action)
