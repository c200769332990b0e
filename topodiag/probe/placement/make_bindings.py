"""Turn the placed ranks into the bindings that are sent to them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address
from typing import NamedTuple

from topodiag.probe.hardware.cpus import CPUS_PER_WORKER
from topodiag.probe.hardware.gpus import Gpu
from topodiag.probe.hardware.hosts import Host
from topodiag.probe.hardware.inventory import Inventory
from topodiag.probe.hardware.nics import Nic, is_plumbing
from topodiag.probe.hardware.sysfs import expand_cpus
from topodiag.probe.nccl.profiles import LOOPBACK, QUEUE_PAIRS_FOR_A_BOND, channels_for
from topodiag.probe.nccl.view import favouring
from topodiag.probe.placement.binding import Binding
from topodiag.probe.placement.gpu_nic_affinity import uses_gpudirect
from topodiag.probe.placement.host_ports import HostPort
from topodiag.topology.model import Topology


class ActiveRank(NamedTuple):
    """An active rank, with the devices that preflight checks."""

    port: HostPort
    gpu: Gpu | None
    inventory: Inventory
    plane: int = 0


def make_bindings(
    hosts: Mapping[str, Host],
    active_ranks: Sequence[ActiveRank],
    ports: Mapping[str, Sequence[HostPort]],
    topology: Topology,
    transport: str,
    uses_rails: bool,
) -> Iterator[Binding]:
    """Yield a binding for each of `active_ranks`."""
    users = Counter((active.gpu.uuid, active.plane) for active in active_ranks if active.gpu)
    bonded = any(nic.bond for active in active_ranks for nic in active.port.nics)
    channels = max((channels_for(s.port.nics, _line_rate(s.port)) for s in active_ranks), default=0)
    unbound = (None, None) if transport == "mpi" else (LOOPBACK, "127.0.0.1")
    bootstrap_interfaces = _bootstrap_interfaces(active_ranks) if transport == "nccl" and uses_rails else {}
    fenced, crowded = _fenced_hosts(active_ranks), _crowded_ranks(active_ranks)
    turns: Counter[str] = Counter()
    for port, gpu, inventory, plane in active_ranks:
        label = port.endpoint.label
        # Each rank has its own view of an interface, and with it its own address.
        own = {nic.name: nic for nic in inventory.nics}
        nics = [own.get(nic.name, nic) for nic in port.nics[: 1 if transport == "tcp" else None]]
        interface, address = (nics[0].interface, nics[0].address) if uses_rails else unbound
        near = gpu.pci if gpu else nics[0].pci if uses_rails else None
        yield Binding(
            rank=inventory.rank,
            host=port.endpoint.node,
            endpoint=topology.index[label],
            label=label,
            turn=turns[label],
            gpu_bus_id=gpu.pci.bus_id if gpu else None,
            gpu_uuid=gpu.uuid if gpu else None,
            shares_gpu=bool(gpu and users[gpu.uuid, plane] > 1),
            fenced=port.endpoint.node in fenced,
            nics=tuple(nic.name for nic in nics),
            nic_kind="none" if not nics else "ethernet" if transport == "tcp" else port.nics[0].kind,
            interface=interface,
            address=address,
            bootstrap_interface=bootstrap_interfaces.get(inventory.rank),
            cpus=expand_cpus(near.cpulist) if near and inventory.rank not in crowded else (),
            gbytes_per_s=_line_rate(port),
            channels=channels,
            host_devices=_devices(ports[port.endpoint.node]) if transport == "mpi" else (),
            plane=plane,
            gpudirect=uses_gpudirect(gpu, port.nics) if gpu else None,
            queue_pairs=QUEUE_PAIRS_FOR_A_BOND if bonded else 1,
            nccl_topology=_steer(hosts[port.endpoint.node], gpu, port) if gpu and uses_rails else None,
        )
        turns[label] += 1


def link_planes(bindings: Sequence[Binding]) -> tuple[Binding, ...]:
    """Tell each binding of plane 0 of its GPU's others."""
    others = defaultdict(list)
    for binding in bindings:
        if binding.plane:
            others[binding.host, binding.gpu_uuid].append(binding)
    return tuple(
        replace(binding, other_planes=tuple(own))
        if not binding.plane and (own := others.get((binding.host, binding.gpu_uuid)))
        else binding
        for binding in bindings
    )


def _steer(host: Host, gpu: Gpu, port: HostPort) -> str | None:
    """Return a topology that leads NCCL to the endpoint's NICs, if by itself it would take others."""
    view = next((view for view in host.views if view.gpu_uuid == gpu.uuid and view.dump), None)
    own = {device.name for nic in port.nics if nic.kind != "rdma" and (device := nic.seen.get(gpu.uuid))}
    if not view or not own or own == {device.name for device in view.devices if device.preferred}:
        return None
    return favouring(view.dump, own)


def _bootstrap_interfaces(active_ranks: Sequence[ActiveRank]) -> dict[int, str]:
    """Return each rank's interface for NCCL to meet over, if all have one: the management one if known.

    NCCL would take the first that it finds, which may be a rail, a container's bridge or the BMC's.
    """
    ranks = {active.inventory.rank: active.inventory for active in active_ranks}
    rails = {(s.inventory.host, nic.interface) for s in active_ranks for nic in s.port.nics if nic.address}
    hosts_with = defaultdict(set)
    for rank in ranks.values():
        for nic in rank.nics:
            hosts_with[nic.address].add(rank.host)

    def leads_out(host: str, nic: Nic) -> bool:
        if nic.kind != "ethernet" or not nic.up or not nic.address or (host, nic.name) in rails:
            return False
        if nic.management and not is_plumbing(nic):
            return True
        # A host's own address may lie on a bridge, but a private network has the same one on every host.
        is_own = len(hosts_with[nic.address]) == 1 and not ip_address(nic.address).is_loopback
        # Rails with addresses are surer to join the hosts than an interface that we know nothing of.
        return is_own and (nic.management or not (rails or is_plumbing(nic)))

    found = {}
    for rank in ranks.values():
        if not (usable := [nic for nic in rank.nics if leads_out(rank.host, nic)]):
            return {}
        found[rank.rank] = min(usable, key=lambda nic: (not nic.management, is_plumbing(nic))).name
    return found


def _crowded_ranks(active_ranks: Sequence[ActiveRank]) -> set[int]:
    """Return the ranks whose job was given too few of the CPUs near their GPUs for all the workers there."""
    neighbours: dict[tuple[str, str, tuple[int, ...]], set[int]] = defaultdict(set)
    for _, gpu, rank, _ in active_ranks:
        if gpu:
            neighbours[rank.host, gpu.pci.cpulist, rank.cpus].add(rank.rank)
    crowded = set()
    for (_, cpulist, allowed), ranks in neighbours.items():
        near = set(expand_cpus(cpulist))
        if len(near.intersection(allowed)) < min(len(near), CPUS_PER_WORKER * len(ranks)):
            crowded |= ranks
    return crowded


def _fenced_hosts(active_ranks: Sequence[ActiveRank]) -> set[str]:
    """Return the hosts where some rank may not open another's GPU."""
    driven = defaultdict(set)
    for port, gpu, *_ in active_ranks:
        driven[port.endpoint.node].update([gpu.pci.bus_id] if gpu else [])
    return {
        port.endpoint.node
        for port, gpu, rank, _ in active_ranks
        if gpu and not driven[port.endpoint.node].issubset(rank.gpus.reachable)
    }


def _devices(ports: Sequence[HostPort]) -> tuple[str, ...]:
    names = (name for port in ports for nic in port.nics for name in (nic.name, nic.interface))
    return tuple(dict.fromkeys(filter(None, names)))


def _line_rate(port: HostPort) -> float | None:
    return port.gbytes_per_s or sum(nic.gbytes_per_s or 0 for nic in port.nics) or None
