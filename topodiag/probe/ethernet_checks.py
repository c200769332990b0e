"""Host checks of the settings that RoCE and sockets depend on: MTU, GIDs, ARP, and a bond's queue pairs.

Verbs on InfiniBand use none of them, so a rail is checked only where this job's bytes travel over IP.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from topodiag.core.causes import least_ratio_of_mtu
from topodiag.hostrange import abridge, abridge_set
from topodiag.journal.records import Notice
from topodiag.probe.hosts import commonest
from topodiag.probe.inventory import LINK_LOCAL
from topodiag.probe.nics import ROCE_PAYLOADS, GidChoice, Nic, roce_payload_bytes
from topodiag.probe.notices import clue, fold_endpoints, fold_hosts
from topodiag.probe.place import Placement
from topodiag.probe.rdma_ports import GID_FIX
from topodiag.topology.model import Endpoint

_ALIKE = 0.75
"""Jumbo frames go by many sizes, from 8,244 to 9,216, and the ends of a connection settle on the lower."""
Gid = tuple[str, int]
_STOP_FLUX = (
    "Run `sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`, give each rail's "
    "address a routing table of its own (`ip rule add from ADDRESS`), and flush the peers' neighbours."
)


class IpPort(NamedTuple):
    """A NIC that carries this job's bytes over IP."""

    endpoint: Endpoint
    nic: Nic
    is_roce: bool
    settings: Mapping[str, str]
    """NCCL's, on its host."""
    gid: GidChoice

    @property
    def packet_bytes(self) -> int:
        """Return the size that its MTU gives the job's packets."""
        return roce_payload_bytes(self.nic.mtu or 0) if self.is_roce else self.nic.mtu or 0


def ip_ports(placement: Placement) -> list[IpPort]:
    """Return the NICs of the rails that run RoCE or sockets, once each."""
    ports = {}
    for binding, (port, _, inventory, _) in zip(placement.bindings, placement.active_ranks, strict=True):
        for nic in port.nics if placement.uses_rails else ():
            is_roce = binding.nic_kind == "rdma" and nic.link_layer == "Ethernet"
            if nic.name in binding.nics and (is_roce or binding.nic_kind == "ethernet"):
                by_verbs = placement.capabilities.uses_verbs or not (
                    placement.in_job or inventory.gpus.visible
                )
                gid = (nic.verbs_gid if by_verbs else nic.nccl_gid) or GidChoice()
                ports[binding.label, nic.name] = IpPort(
                    port.endpoint, nic, is_roce, inventory.nccl_settings, gid
                )
    return list(ports.values())


def check_mtu(placement: Placement) -> Iterator[Notice]:
    """Find the rails whose packets are smaller than those of other NICs of their model."""
    peers = defaultdict(list)
    for port in ip_ports(placement):
        if port.nic.mtu:
            peers[port.nic.model, port.is_roce].append(port)
    for ports in peers.values():
        usual_bytes = commonest(port.packet_bytes for port in ports)
        usual = [port for port in ports if port.packet_bytes == usual_bytes]
        mtu = commonest(port.nic.mtu for port in usual)
        small = [port for port in ports if port.packet_bytes < _ALIKE * usual_bytes]
        yield from fold_endpoints(_small_mtus(small, mtu or 0, usual_bytes), placement)
        if large := [port.endpoint for port in ports if _ALIKE * port.packet_bytes > usual_bytes]:
            message = f"Its MTU is above the {mtu} of most rails, and the switches may drop such packets."
            yield clue(placement, large, "mtu", message, f"Try `ip link set INTERFACE mtu {mtu}`.", 1.0)
        if usual[0].is_roce and usual_bytes < ROCE_PAYLOADS[-1]:
            message = f"The rails' MTU of {mtu} holds RoCE to packets of {usual_bytes} bytes, not 4096."
            action = "Raise the MTU to 4200 or more, on the switches first and then on every rail."
            least = least_ratio_of_mtu(usual_bytes, ROCE_PAYLOADS[-1])
            yield clue(placement, (port.endpoint for port in usual), "mtu", message, action, least)


def _small_mtus(ports: list[IpPort], usual: int, usual_bytes: int) -> Iterator[Notice]:
    commands = defaultdict(list)
    for endpoint, nic, *_ in ports:
        commands[endpoint.node].append(f"ip link set {shlex.quote(nic.interface or nic.name)} mtu {usual}")
    for port in ports:
        message = f"{port.nic.name} has MTU {port.nic.mtu}, where its peers have {usual}"
        message += f", so RoCE's packets hold {port.packet_bytes} bytes." if port.is_roce else "."
        action = f"Run `{'; '.join(commands[port.endpoint.node])}`, and check the MTU at the switch."
        least = least_ratio_of_mtu(port.packet_bytes, usual_bytes, port.is_roce)
        yield Notice("warn", "setting", port.endpoint.label, message, action, ratio=least, cause="mtu")


def check_gids(placement: Placement) -> Iterator[Notice]:
    """Find the RoCE rails whose GID, as the site's settings choose it, cannot talk to their peers'."""
    peers: dict[str, list[tuple[IpPort, Gid]]] = defaultdict(list)
    known_rails = placement.in_job or placement.rails_named
    faults, local = [], []
    for port in (port for port in ip_ports(placement) if port.is_roce):
        if port.gid.sorts:
            peers[port.endpoint.rail if placement.in_job else ""].append((port, port.gid.sorts[0]))
        elif port.gid.problem:
            faults.append(_gid_fault(port, f"{port.gid.problem}.", known_rails))
    for chosen in peers.values():
        counts = Counter(gid for _, gid in chosen)
        # One host's rails never talk to each other, so there one good rail shows what the rest lack.
        usual = max(counts, key=lambda gid: (counts[gid] * placement.in_job, _is_routable(gid), counts[gid]))
        for gid, count in counts.items():
            if 2 * count >= len(chosen) and all(gid in port.gid.sorts for port, _ in chosen):
                usual = gid  # the others fall back on it
        sure = known_rails and 2 * counts[usual] >= len(chosen)
        for port, gid in chosen:
            if usual not in port.gid.sorts:
                faults.append(_gid_fault(port, _describe_gid(port, gid, usual), sure))
            elif not _is_routable(usual):
                local.append(port.endpoint)
    yield from fold_endpoints(faults, placement)
    if local:
        message = "The rails use a link-local or RoCE v1 GID, which no router forwards."
        yield clue(placement, local, "gid", message, GID_FIX)


def _is_routable(gid: Gid) -> bool:
    return gid[0] != LINK_LOCAL and gid[1] == 2


def _describe_gid(port: IpPort, gid: Gid, usual: Gid) -> str:
    if gid[0] == LINK_LOCAL and "NCCL_IB_GID_INDEX" not in port.settings:
        return f"{port.nic.name} has no {usual[0]} GID, unlike its peers."
    own, theirs = (f"{sort} RoCE v{version}" for sort, version in (gid, usual))
    return f"The GID that {port.nic.name} would use is {own}, where its peers' is {theirs}."


def _gid_fault(port: IpPort, message: str, sure: bool) -> Notice:
    return Notice("fail" if sure else "warn", "setting", port.endpoint.label, message, GID_FIX, cause="gid")


def check_arp(placement: Placement) -> Iterator[Notice]:
    """Find the hosts where one interface answers ARP for another's address, and so gets its traffic."""
    sharing: dict[str, dict[str, None]] = defaultdict(dict)
    filtered = []
    for endpoint, nic, *_ in ip_ports(placement):
        if nic.arp_rivals and nic.filters_arp:
            filtered.append(endpoint)
        elif nic.arp_rivals:
            sharing[endpoint.node] |= dict.fromkeys((nic.interface or nic.name, *nic.arp_rivals))
    faults = {}
    for host, names in sharing.items():
        message = f"On {host}, {abridge(names)} share a subnet with arp_ignore 0, "
        message += "so one rail may answer ARP for another and get its traffic."
        faults[host] = Notice("warn", "setting", host, message, _STOP_FLUX, cause="arp")
    yield from fold_hosts(faults, placement)
    if filtered:
        message = "Its rails share a subnet with arp_ignore 0, so the routes decide which of them answers."
        yield clue(placement, filtered, "arp", message, _STOP_FLUX)


def check_bonds(placement: Placement) -> Iterator[Notice]:
    """Find a site that holds NCCL to one queue pair on a bond. Pinned pairs use more, and would hide it."""
    if hosts := [
        port.endpoint.node
        for port in ip_ports(placement)
        if port.is_roce and port.nic.bond and port.settings.get("NCCL_IB_QPS_PER_CONNECTION") == "1"
    ]:
        message = f"NCCL_IB_QPS_PER_CONNECTION is 1 on {abridge_set(hosts)}, "
        message += "so each connection of the site's jobs uses one member of a bond."
        action = "Set `NCCL_IB_QPS_PER_CONNECTION=8`."
        yield Notice("note", "bond", "", message, action, cause=None if placement.in_job else "software")
