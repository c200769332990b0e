"""Choose the NICs to measure where no topology names them, and pair each rail with its nearest GPUs.

Storage and management NICs are left out. Distances come from NCCL's paths or else from the PCI bus.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from topodiag.hostrange import natural_key
from topodiag.probe.gpus import Gpu
from topodiag.probe.hosts import Host, commonest
from topodiag.probe.nics import Nic, card_of, is_host_local, rough_gbytes_per_s, slot_of
from topodiag.probe.sysfs import OTHER_NUMA_NODE, SAME_NUMA_NODE, UNKNOWN_DISTANCE, distance

Rail: TypeAlias = tuple[Nic, ...]
"""The NICs of one endpoint."""
ABSENT = "absent"
"""The state of a NIC that the host's peers have, and this one has not."""

_ABSENT = OTHER_NUMA_NODE + 1
_DISTANCES = {"PIX": 2, "PXB": 4, "P2C": SAME_NUMA_NODE, "PHB": SAME_NUMA_NODE, "SYS": OTHER_NUMA_NODE}
"""NCCL's paths, on the scale of `pci.distance`."""
_DETOUR = SAME_NUMA_NODE // 2


class Position(NamedTuple):
    """The plane in which a rail is driven, and the GPU that drives it."""

    plane: int
    gpu: int


def discover_rails(hosts: Sequence[Host], sockets: bool, counted: bool = False) -> dict[str, list[Rail]]:
    """Return the NICs of each host's GPUs, in their order, those that are down or absent included.

    A rail is absent where like hosts have it. Hosts are alike if their GPUs are or, where they
    have none, if a topology has `counted` their rails.
    """
    # A port that is up on some hosts is meant to be up on all of them, and as fast.
    in_use: dict[tuple[str, str], float] = {}
    for nic in (nic for host in hosts for nic in host.nics.values() if nic.up):
        in_use[slot_of(nic)] = max(in_use.get(slot_of(nic), 0), rough_gbytes_per_s(nic))
    chosen = {host.name: _choose(host, in_use, sockets) for host in hosts}
    alike = defaultdict(list)
    for host in hosts:
        if counted or any(gpu.pci.above for gpu in host.gpus):
            alike[tuple(gpu.pci.bus_id for gpu in host.gpus)].append(host)
    for group in alike.values():
        completeness = {host.name: _completeness(host, chosen[host.name]) for host in group}
        usual = commonest(completeness.values())
        peer = next(host for host in group if completeness[host.name] == usual)
        for host in group:
            if completeness[host.name] < usual:
                chosen[host.name] = _complete(host, chosen[host.name], peer, chosen[peer.name])
    return {host.name: _by_gpu(host.gpus, chosen[host.name], in_use, sockets) for host in hosts}


def _completeness(host: Host, nics: Sequence[Nic]) -> tuple[int, int, int]:
    """Order sets of rails, so that a host that has lost some, or fallen back to others, comes lower."""
    ports = [nic for nic in nics if nic.kind != "ethernet"]
    switched = sum(_shares_a_switch(host.gpus, nic) for nic in ports)
    return switched, len(ports), sum(not nic.management for nic in nics)


def _complete(host: Host, own: list[Nic], peer: Host, whole: Sequence[Nic]) -> list[Nic]:
    """Return a peer's rails as this one has them, so that none is replaced by a lesser NIC."""
    present = {slot_of(nic): nic for nic in _one_for_each_port(list(host.nics.values()))}
    known = set(map(slot_of, peer.nics.values()))
    if any(nic.kind == whole[0].kind and not nic.management and slot_of(nic) not in known for nic in own):
        return own  # its cards are in other slots
    return [present.get(slot_of(nic)) or _absent_nic(host, nic) for nic in whole]


def _absent_nic(host: Host, nic: Nic) -> Nic:
    name = f"pci-{nic.pci.bus_id}" if nic.pci and nic.name in host.nics else nic.name
    return Nic(name, nic.kind, False, ABSENT, pci=nic.pci, parent=nic.parent)


def _choose(host: Host, in_use: Mapping[tuple[str, str], float], sockets: bool) -> list[Nic]:
    nics = sorted(host.nics.values(), key=lambda nic: natural_key(nic.name))
    ports = _usable_ports(host, nics)
    live = [nic for nic in ports if slot_of(nic) in in_use]
    down = [nic for nic in ports if slot_of(nic) not in in_use]
    rails = _compute_nics(host.gpus, [nic for nic in live if not nic.management] or live, down)
    if any(_shares_a_switch(host.gpus, nic) for nic in rails):
        rails += _never_up(host.gpus, rails, down)
    elif len(dead := _never_up(host.gpus, [], down)) > len(set(map(card_of, rails))):
        rails = dead  # the fabric is down, and what works is storage
    if rails and (not sockets or any(nic.address and not nic.management for nic in rails)):
        return rails
    addressed = [nic for nic in nics if nic.kind == "ethernet" and nic.address and not is_host_local(nic)]
    addressed = [nic for nic in addressed if slot_of(nic) in in_use]
    management = max((nic.gbytes_per_s or 0 for nic in addressed if nic.management), default=0)
    data = [nic for nic in addressed if not nic.management and (nic.gbytes_per_s or management) >= management]
    data = [nic for nic in data if not nic.excluded] or data
    return _compute_nics(host.gpus, data or [nic for nic in addressed if nic.management][:1], [])


def _usable_ports(host: Host, nics: Sequence[Nic]) -> list[Nic]:
    """Return the ports that could be rails: those of one network, as far as the job and the site allow."""
    kinds = {nic.kind for nic in nics}
    # Beside EFA or a plugin's NICs, other RDMA ports serve storage or the NVLink switches.
    kind = next((kind for kind in ("efa", "plugin") if kind in kinds), "rdma")
    ports = [nic for nic in nics if nic.kind == kind]
    if host.rdma_off and kind == "rdma":  # any modern Ethernet card can do RoCE, but not any network
        ports = [nic for nic in ports if nic.link_layer == "InfiniBand"]
    # A container may be given some of the devices that its sysfs lists.
    ports = [nic for nic in ports if nic.accessible] or ports
    return _one_for_each_port([nic for nic in ports if not nic.excluded] or ports)


def _one_for_each_port(nics: Sequence[Nic]) -> list[Nic]:
    """Keep the most usable of the functions of each port: they share its cable."""

    def drawbacks(nic: Nic) -> tuple[bool, ...]:
        unaddressed = nic.link_layer == "Ethernet" and not nic.address
        return not nic.accessible, nic.excluded, not nic.up, nic.unlisted, unaddressed, bool(nic.parent)

    functions = defaultdict(list)
    for nic in nics:
        functions[slot_of(nic)].append(nic)
    return [min(own, key=drawbacks) for own in functions.values()]


def _compute_nics(gpus: Sequence[Gpu], nics: Sequence[Nic], down: Sequence[Nic]) -> list[Nic]:
    """Keep the NICs that are some GPU's nearest, and of those the model that carries most."""
    if switched := [nic for nic in nics if _shares_a_switch(gpus, nic)]:
        rails = switched + [nic for nic in down if _shares_a_switch(gpus, nic)]
        unserved = [gpu for gpu in gpus if rail_distance(gpu, rails) >= SAME_NUMA_NODE]
        nics = switched + [
            nic
            for nic in nics
            if nic not in switched and any(nearness(nic_distance(gpu, nic)) == 1 for gpu in unserved)
        ]
    weight: Counter[tuple[str, str | None]] = Counter()
    for nic in nics:
        weight[nic.link_layer, nic.model] += 1
    fastest = {
        model: max(rough_gbytes_per_s(n) for n in nics if (n.link_layer, n.model) == model)
        for model in weight
    }
    best = max(weight, key=lambda model: (weight[model] * fastest[model], weight[model]), default=None)
    # A replacement card of another model is a rail too, if it is as fast.
    return [
        nic
        for nic in nics
        if best and nic.link_layer == best[0] and fastest[nic.link_layer, nic.model] >= fastest[best]
    ]


def _shares_a_switch(gpus: Sequence[Gpu], nic: Nic) -> bool:
    return any(nic_distance(gpu, nic) < SAME_NUMA_NODE for gpu in gpus)


def _never_up(gpus: Sequence[Gpu], rails: Sequence[Nic], down: Sequence[Nic]) -> list[Nic]:
    """Return the dead cards that sit where a GPU's rail should. Other dead ports are just not cabled."""
    models, live_cards = {(nic.link_layer, nic.model) for nic in rails}, set(map(card_of, rails))
    # Where only NCCL knows the rails to be behind switches, nothing can say so of a port that is down.
    hidden = rails and all(distance(gpu.pci, nic.pci) >= SAME_NUMA_NODE for gpu in gpus for nic in rails)
    cards = {
        card_of(nic): nic
        for nic in reversed(down)
        if card_of(nic) not in live_cards
        and (hidden or _shares_a_switch(gpus, nic))
        and (not rails or (nic.link_layer, nic.model) in models)
    }
    return list(reversed(cards.values())) if len(live_cards) < len(gpus) else []


def _by_gpu(
    gpus: Sequence[Gpu], nics: Sequence[Nic], in_use: Mapping[tuple[str, str], float], sockets: bool
) -> list[Rail]:
    """Give each NIC to its nearest GPU. A GPU keeps further ones only if they are of the usual speed."""
    placed = any(gpu.pci.above for gpu in gpus) or any(nic.seen for nic in nics)
    if not placed or not all(nic.pci for nic in nics):
        return [(nic,) for nic in nics]
    devices = defaultdict(list)
    for nic in sorted(nics, key=slot_of):
        group = next(iter(nic.seen.values()), None) if nic.kind == "efa" else None
        devices[group.name if group else nic.name].append(nic)
    rails = list(devices.values())
    rates = [in_use.get(slot_of(rail[0]), 0) for rail in rails]
    usual = commonest(rates) if rates else 0
    # The slower ones get only the GPUs that are left.
    positions = distribute_rails(
        gpus, [rail for rail, rate in zip(rails, rates, strict=True) if rate >= usual], {}
    )
    rails = [rail for _, rail in sorted(zip(rates, rails, strict=True), key=lambda pair: pair[0] < usual)]
    fixed = {rail: [position.gpu] for rail, position in positions.items()}
    if len(positions) < len(rails):
        positions = distribute_rails(gpus, rails, fixed)
    owned: dict[int, list[Nic]] = defaultdict(list)
    for rail, (plane, gpu) in sorted(positions.items(), key=lambda item: item[1]):
        if plane == 0 or (not sockets and (rail in fixed or not rails[rail][0].up)):
            owned[gpu] += rails[rail]
    return [tuple(owned[gpu]) for gpu in sorted(owned)]


def nic_distance(gpu: Gpu, nic: Nic) -> int:
    """Return a number that orders pairs of a GPU and a NIC from near to far."""
    device = nic.seen.get(gpu.uuid)
    by_nccl = _DISTANCES.get(device.path or "") if device else None
    if by_nccl is not None and device and device.path != "PHB":
        return by_nccl
    on_bus = distance(gpu.pci, nic.pci)
    if by_nccl is None:
        return on_bus
    # Without GPUDirect, NCCL says PHB also of the NIC behind the GPU's own switch.
    return _DETOUR + on_bus if on_bus < _DETOUR else by_nccl


def nearness(gpu_distance: int) -> int:
    """Return 0 for one PCIe switch, 1 for one CPU socket, and 2 for anything farther or unknown."""
    return (gpu_distance >= SAME_NUMA_NODE) + (gpu_distance >= UNKNOWN_DISTANCE)


def rail_distance(gpu: Gpu, nics: Sequence[Nic]) -> int:
    """Return the distance to the nearest of a rail's NICs. A rail that has none is the farthest."""
    if len(nics) == 1:  # nearly always, and a large job asks a million times
        return nic_distance(gpu, nics[0])
    return min((nic_distance(gpu, nic) for nic in nics), default=_ABSENT)


def uses_gpudirect(gpu: Gpu, nics: Sequence[Nic]) -> bool | None:
    """Tell whether NCCL would use GPUDirect. Without its view, only a long distance settles that."""
    by_nccl = [device for nic in nics if (device := nic.seen.get(gpu.uuid)) and device.path]
    if by_nccl:
        return all(device.direct for device in by_nccl)
    far = rail_distance(gpu, nics)
    return False if nics and far >= SAME_NUMA_NODE and far != UNKNOWN_DISTANCE else None


def nearer_port(gpu: Gpu, rail: Sequence[Nic], nics: Iterable[Nic]) -> Nic | None:
    """Return a working RDMA port behind the GPU's own switch, if its RDMA rail is not."""
    if not rail or rail[0].kind == "ethernet" or rail_distance(gpu, rail) < SAME_NUMA_NODE:
        return None
    ports = (nic for nic in nics if nic.up and nic.kind == rail[0].kind and not nic.excluded)
    return next((nic for nic in ports if nic_distance(gpu, nic) < SAME_NUMA_NODE), None)


def distribute_rails(
    gpus: Sequence[Gpu], rails: Sequence[Sequence[Nic]], fixed: Mapping[int, Sequence[int]]
) -> dict[int, Position]:
    """Give every rail one of its nearest GPUs, in the first plane in which such a GPU is free.

    Every card's first port comes before any second, so that a plane is the same port of each card.
    """
    cards: Counter[str] = Counter()
    choices = []
    for rail, nics in enumerate(rails):
        card = card_of(nics[0]) if nics else ""
        distances = {gpu: rail_distance(gpus[gpu], nics) for gpu in fixed.get(rail, range(len(gpus)))}
        best = min(map(nearness, distances.values()), default=0)
        choices += [
            (rail not in fixed, best, cards[card], far, gpu, rail)
            for gpu, far in distances.items()
            if nearness(far) == best
        ]
        cards[card] += 1
    choices.sort()
    positions: dict[int, Position] = {}
    plane = 0
    while choices := [choice for choice in choices if choice[-1] not in positions]:
        busy = set()
        for *_, gpu, rail in choices:
            if rail not in positions and gpu not in busy:
                positions[rail] = Position(plane, gpu)
                busy.add(gpu)
        plane += 1
    return positions


def assign_gpus(
    gpus: Sequence[Gpu], rails: Sequence[Sequence[Nic]], fixed: Mapping[int, Sequence[int]]
) -> list[list[int]]:
    """Return each rail's GPUs, nearest first; `fixed` holds those that the topology chose.

    A rail that is down or absent keeps its GPUs, so that they never move to a neighbour's NIC.
    """
    assigned = [list(fixed.get(rail, ())) for rail in range(len(rails))]
    free_rails = [rail for rail in range(len(rails)) if rail not in fixed]
    waiting = set(range(len(gpus))).difference(*assigned)
    pairs = sorted((rail_distance(gpus[g], rails[r]), g, r) for g in waiting for r in free_rails)
    fair_share = -(-len(waiting) // max(len(free_rails), 1))

    def fill(limit: int, candidates: Sequence[tuple[int, int, int]]) -> None:
        for _, gpu, rail in candidates:
            if gpu in waiting and len(assigned[rail]) < limit:
                waiting.remove(gpu)
                assigned[rail].append(gpu)

    # Where every NIC is there, each gets a GPU, and then nearness matters more than an even load.
    # Otherwise each takes just its share, and the GPUs left over are those of the absent ones.
    complete = all(rails[rail] for rail in free_rails)
    if complete:
        fill(1, pairs)
    if not waiting:
        return assigned
    for level in sorted({pair[0] for pair in pairs}):
        equals = [pair for pair in pairs if pair[0] == level]
        for limit in range(1, (len(gpus) if complete else fair_share) + 1):
            fill(limit, equals)
    return assigned
