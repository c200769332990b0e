"""Give each of a host's ranks an endpoint and a GPU that it can see, and make the binding that it is sent.

A rank drives one port at a time. Where a host has more ports than GPUs, each GPU's first port is in plane 0,
its second in plane 1, and so on, and the planes are measured one after another.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from ipaddress import ip_address
from typing import NamedTuple

from topodiag.capabilities import capabilities
from topodiag.errors import UnfitHosts
from topodiag.probe.binding import Binding
from topodiag.probe.endpoints import HostPort
from topodiag.probe.gpus import Gpu
from topodiag.probe.hosts import Host, commonest
from topodiag.probe.inventory import Inventory
from topodiag.probe.limits import CPUS_PER_WORKER, expand_cpus
from topodiag.probe.nccl_environment import LOOPBACK, QUEUE_PAIRS_FOR_A_BOND, channels_for
from topodiag.probe.nccl_view import favouring
from topodiag.probe.nics import Nic, is_host_local, rough_gbytes_per_s
from topodiag.probe.rails import assign_gpus, distribute_rails, nearer_port, rail_distance, uses_gpudirect
from topodiag.probe.sysfs import link_gbytes_per_s, normal_bus_id
from topodiag.topology.model import Topology

_QUEUE_PAIR_GBYTES_PER_S = 25.0
"""What `rdma` asks of one queue pair. Not every NIC fills a port of 400G or more with one."""
_MOST_GBYTES_PER_S = 32 * _QUEUE_PAIR_GBYTES_PER_S


class Slot(NamedTuple):
    """An endpoint and a GPU, for one rank to take."""

    port: HostPort
    gpu: Gpu | None = None


class ActiveRank(NamedTuple):
    """An active rank, with the devices that preflight checks."""

    port: HostPort
    gpu: Gpu | None
    inventory: Inventory
    plane: int = 0


def slots_for_ranks(host: Host, ports: Sequence[HostPort], take_turns: bool) -> list[Slot]:
    """Return a slot for each rail and, if ranks beyond them are to take turns, enough more."""
    return [Slot(port) for port in ports] * (len(host.ranks) if take_turns else 1)


def slots_for_gpus(host: Host, ports: Sequence[HostPort], take_turns: bool) -> list[Slot]:
    """Return a slot for every rail's nearest GPU and, if the other GPUs are to take turns, for those."""
    fixed = {i: named_gpus(host, port) for i, port in enumerate(ports) if port.endpoint.gpus}
    if not fixed and len(ports) == len(host.gpus) and any(not o.nics and not o.absent for o in ports):
        fixed = {i: [i] for i in range(len(ports))}  # numbered endpoints without NICs are the GPUs
    assigned = assign_gpus(host.gpus, [port.nics for port in ports], fixed)
    for i in set(range(len(ports))) - fixed.keys():
        # A GPU whose own NIC the topology leaves out would only make another's look slow.
        rail, nics = ports[i].nics, host.nics.values()
        assigned[i][1:] = [gpu for gpu in assigned[i][1:] if not nearer_port(host.gpus[gpu], rail, nics)]
    return [
        Slot(port, host.gpus[gpus[turn]])
        for turn in range(max(map(len, assigned), default=0) if take_turns else 1)
        for port, gpus in zip(ports, assigned, strict=True)
        if turn < len(gpus)
    ]


def named_gpus(host: Host, port: HostPort) -> list[int]:
    """Return the positions of the GPUs that the topology gives an endpoint."""
    positions = {gpu.pci.bus_id: i for i, gpu in enumerate(host.gpus)}
    positions |= {str(i): i for i in range(len(host.gpus))}
    names = [normal_bus_id(name) or name for name in port.endpoint.gpus]
    # Without sysfs, the GPUs that the job was not given leave no trace.
    if (unknown := set(names) - positions.keys()) and len(host.ranks) > host.usable_gpus:
        raise UnfitHosts(
            f"the topology gives {port.endpoint.label} GPU {min(unknown)}, which {host.name} lacks",
            f"correct its gpus, or check nvidia-smi there: it has {len(host.gpus)}",
        ).on([host.name])
    return [positions[name] for name in names if name in positions]


def lost_gpus(host: Host, port: HostPort) -> list[str]:
    """Return the GPUs that the topology gives an endpoint, and that are not on the bus."""
    present = {*map(str, range(len(host.gpus))), *(gpu.pci.bus_id for gpu in host.gpus)}
    return [name for name in port.endpoint.gpus if (normal_bus_id(name) or name) not in present]


def fill_slots(host: Host, slots: Sequence[Slot], needs_nics: bool) -> list[tuple[Slot, Inventory]]:
    """Fill the earliest slots that the ranks can. Where all see the same, the i-th rank takes the i-th."""
    ranks = host.ranks
    nics = [
        {nic.name for nic in rank.nics if nic.accessible >= host.nics[nic.name].accessible} for rank in ranks
    ]
    gpus = [{gpu.uuid for gpu in rank.gpus.visible} for rank in ranks]

    def suits(slot: int, rank: int) -> bool:
        port, gpu = slots[slot]
        if gpu and gpu.uuid not in gpus[rank]:
            return False
        return not needs_nics or all(nic.name in nics[rank] for nic in port.nics)

    slot_of: dict[int, int] = {}
    for slot in range(len(slots)):
        if len(slot_of) < len(ranks):
            _make_room(slot, range(len(ranks)), suits, slot_of, set())
    return [(slots[slot], ranks[rank]) for slot, rank in sorted((p, r) for r, p in slot_of.items())]


def _make_room(
    slot: int, ranks: range, suits: Callable[[int, int], bool], slot_of: dict[int, int], tried: set[int]
) -> bool:
    """Give a slot a free rank, or else one whose own slot another rank can take over."""
    free = next((rank for rank in ranks if rank not in slot_of and suits(slot, rank)), None)
    if free is not None:
        slot_of[free] = slot
        return True
    for rank in ranks:
        if rank not in tried and suits(slot, rank):
            tried.add(rank)
            if _make_room(slot_of[rank], ranks, suits, slot_of, tried):
                slot_of[rank] = slot
                return True
    return False


def share_gpus(filled: Sequence[tuple[Slot, Inventory]]) -> list[tuple[Slot, Inventory]]:
    """Give each active rank the least used of the GPUs that it sees, and of those the nearest."""
    load: Counter[str | None] = Counter()
    shared = []
    for (port, _), rank in filled:
        choices = [(load[g.uuid], rail_distance(g, port.nics), i) for i, g in enumerate(rank.gpus.visible)]
        if choices:
            gpu = rank.gpus.visible[min(choices)[2]]
            load[gpu.uuid] += 1
            shared.append((Slot(port, gpu), rank))
    return shared


def split_into_planes(
    hosts: Sequence[Host], ports: Mapping[str, Sequence[HostPort]]
) -> dict[str, list[list[HostPort]]]:
    """Return each host's ports by plane. A host that has lost a port follows those that have not."""
    planes_of = {host.name: _plane_of_each(host, ports[host.name]) for host in hosts}
    whole = {name for name in planes_of if all(_is_working(port) for port in ports[name])}
    planes_of_rail = defaultdict(list)
    for name in whole:
        for port, plane in zip(ports[name], planes_of[name], strict=True):
            planes_of_rail[port.endpoint.rail].append(plane)
    usual = {rail: commonest(planes) for rail, planes in planes_of_rail.items()}
    split = {}
    for name, own in planes_of.items():
        if name not in whole:
            own = [usual.get(port.endpoint.rail, plane) for port, plane in zip(ports[name], own, strict=True)]
        split[name] = [
            [port for port, its in zip(ports[name], own, strict=True) if its == plane]
            for plane in range(max(own, default=0) + 1)
        ]
    return split


def planes_by_pcie(ports: Mapping[str, Sequence[HostPort]]) -> dict[str, int]:
    """Return each rail's plane, so that those of one plane can all be filled from host memory."""
    planes_of_rail = defaultdict(list)
    for own in ports.values():
        for port, plane in zip(own, _first_fit(own), strict=True):
            planes_of_rail[port.endpoint.rail].append(plane)
    return {rail: commonest(planes) for rail, planes in planes_of_rail.items()}


def _first_fit(ports: Sequence[HostPort]) -> Iterator[int]:
    """NICs below one root port share its link, which is taken to be as fast as their own."""
    used: dict[tuple[tuple[str, ...], int], float] = defaultdict(float)
    for port in ports:
        plane, pci = 0, port.nics[0].pci if port.nics else None
        if pci and pci.link and pci.link.slot_known:  # a virtual machine's bus is made up
            capacity = link_gbytes_per_s(pci.link.max_gt_per_s, pci.link.max_lanes)
            root, rate = pci.above[:2], port.gbytes_per_s or sum(map(rough_gbytes_per_s, port.nics))
            while used[root, plane] and used[root, plane] + rate > capacity:
                plane += 1
            used[root, plane] += rate
        yield plane


def _is_working(port: HostPort) -> bool:
    return not port.absent and all(nic.up for nic in port.nics)


def _plane_of_each(host: Host, ports: Sequence[HostPort]) -> list[int]:
    fixed = {i: named_gpus(host, port)[:1] for i, port in enumerate(ports) if port.endpoint.gpus}
    planes_of = distribute_rails(host.gpus, [port.nics for port in ports], fixed)
    return [planes_of[i].plane if i in planes_of else 0 for i in range(len(ports))]


def make_bindings(
    hosts: Mapping[str, Host],
    active_ranks: Sequence[ActiveRank],
    ports: Mapping[str, Sequence[HostPort]],
    topology: Topology,
    transport: str,
    uses_rails: bool,
) -> Iterator[Binding]:
    """Yield a binding for each of `active_ranks`."""
    can = capabilities(transport)
    users = Counter((active.gpu.uuid, active.plane) for active in active_ranks if active.gpu)
    bonded = any(nic.bond for active in active_ranks for nic in active.port.nics)
    queue_pairs = QUEUE_PAIRS_FOR_A_BOND if bonded else 1
    if can.uses_verbs:
        queue_pairs = _verbs_queue_pairs([active.port for active in active_ranks], queue_pairs)
    channels = max((channels_for(s.port.nics, _line_rate(s.port)) for s in active_ranks), default=0)
    unbound = (LOOPBACK, "127.0.0.1") if can.chooses_rail else (None, None)
    bootstrap_interfaces = _bootstrap_interfaces(active_ranks) if can.uses_nccl and uses_rails else {}
    fenced, crowded = _fenced_hosts(active_ranks), _crowded_ranks(active_ranks)
    turns: Counter[str] = Counter()
    for port, gpu, inventory, plane in active_ranks:
        label = port.endpoint.label
        # Each rank has its own view of an interface, and with it its own address.
        own = {nic.name: nic for nic in inventory.nics}
        nics = [own.get(nic.name, nic) for nic in port.nics[: 1 if can.uses_sockets else None]]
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
            nic_kind="none" if not nics else "ethernet" if can.uses_sockets else port.nics[0].kind,
            interface=interface,
            address=address,
            bootstrap_interface=bootstrap_interfaces.get(inventory.rank),
            cpus=expand_cpus(near.cpulist) if near and inventory.rank not in crowded else (),
            gbytes_per_s=_line_rate(port),
            channels=channels,
            host_devices=() if can.chooses_rail else _devices(ports[port.endpoint.node]),
            plane=plane,
            gpudirect=uses_gpudirect(gpu, port.nics) if gpu else None,
            queue_pairs=queue_pairs,
            nccl_topology=_topology_for_nccl(hosts[port.endpoint.node], gpu, port)
            if gpu and uses_rails
            else None,
        )
        turns[label] += 1


def _verbs_queue_pairs(ports: Sequence[HostPort], fewest: int) -> int:
    """Return enough for the fastest endpoint, in a number that every endpoint's NICs can share evenly."""
    rates = (_line_rate(port) or sum(map(rough_gbytes_per_s, port.nics)) for port in ports)
    fastest = min(max(rates, default=0), _MOST_GBYTES_PER_S)
    step = math.lcm(*{len(port.nics) or 1 for port in ports})
    return step * math.ceil(max(fewest, fastest / _QUEUE_PAIR_GBYTES_PER_S) / step)


def link_planes(bindings: Sequence[Binding]) -> tuple[Binding, ...]:
    """Tell each binding of plane 0 of its GPU's others."""
    others: dict[tuple[str, str | None], list[Binding]] = defaultdict(list)
    for binding in bindings:
        if binding.plane and binding.gpu_uuid:
            others[binding.host, binding.gpu_uuid].append(binding)
    return tuple(
        replace(binding, other_planes=tuple(own))
        if not binding.plane and (own := others.get((binding.host, binding.gpu_uuid)))
        else binding
        for binding in bindings
    )


def _topology_for_nccl(host: Host, gpu: Gpu, port: HostPort) -> str | None:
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
        if nic.management and not is_host_local(nic):
            return True
        # A host's own address may lie on a bridge, but a private network has the same one on every host.
        is_own = len(hosts_with[nic.address]) == 1 and not ip_address(nic.address).is_loopback
        # Rails with addresses are surer to join the hosts than an interface that we know nothing of.
        return is_own and (nic.management or not (rails or is_host_local(nic)))

    found = {}
    for rank in ranks.values():
        if not (usable := [nic for nic in rank.nics if leads_out(rank.host, nic)]):
            return {}
        found[rank.rank] = min(usable, key=lambda nic: (not nic.management, is_host_local(nic))).name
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
