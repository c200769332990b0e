"""Give each of a host's ranks an endpoint and a GPU that it can see, or leave it out."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from topodiag.probe.hardware.gpus import Gpu
from topodiag.probe.hardware.hosts import Host
from topodiag.probe.hardware.inventory import Inventory
from topodiag.probe.hardware.pci import normal_bus_id
from topodiag.probe.placement.gpu_nic_affinity import assign_gpus, nearer_port, rail_distance
from topodiag.probe.placement.host_ports import HostPort
from topodiag.probe.unfit import UnfitHosts


class Slot(NamedTuple):
    """An endpoint and a GPU, for one rank to take."""

    port: HostPort
    gpu: Gpu | None = None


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
