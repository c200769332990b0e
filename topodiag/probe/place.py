"""Decide, from every rank's inventory, which ranks are active and what each one drives, and say why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from topodiag.capabilities import Capabilities, capabilities
from topodiag.errors import InputError, UnfitHosts
from topodiag.hostrange import abridge, abridge_set
from topodiag.journal.records import Notice
from topodiag.probe.assignment import (
    ActiveRank,
    fill_slots,
    link_planes,
    lost_gpus,
    make_bindings,
    planes_by_pcie,
    share_gpus,
    slots_for_gpus,
    slots_for_ranks,
    split_into_planes,
)
from topodiag.probe.binding import Binding
from topodiag.probe.endpoints import (
    HostPort,
    add_rails,
    assume_ports,
    assume_topology,
    find_outages,
    find_ports,
    fold_faults,
    has_rdma_rails,
    is_numbered,
    rails_are_used,
    require_queue_pairs,
    uncounted_ports,
)
from topodiag.probe.hosts import (
    GPU_TRANSPORT,
    VERBS_TRANSPORT,
    WITHOUT_GPUS,
    Host,
    choose_transport,
    commonest,
    group_hosts,
    with_nccl_facts,
    with_site_lists,
)
from topodiag.probe.inventory import Inventory
from topodiag.probe.nccl_environment import turns_rdma_off
from topodiag.probe.nics import Nic, is_host_local, rough_gbytes_per_s, slot_of
from topodiag.probe.rails import rail_distance
from topodiag.probe.sysfs import OTHER_NUMA_NODE, SAME_NUMA_NODE, UNKNOWN_DISTANCE
from topodiag.topology.model import Endpoint, Topology
from topodiag.units import format_line_rate


@dataclass(frozen=True)
class Placement:
    """Who measures what."""

    topology: Topology
    transport: str
    bindings: tuple[Binding, ...]
    """The active ranks, by endpoint and then turn. A rank has one in each plane that it drives."""
    notes: tuple[Notice, ...]
    outages: tuple[Notice, ...]
    out_of_service: frozenset[str]
    """The labels of endpoints whose NICs are down or absent. They have no binding if `uses_rails`."""
    hosts: tuple[Host, ...]
    ports: tuple[HostPort, ...]
    """Every endpoint of these hosts, with or without a rank."""
    active_ranks: tuple[ActiveRank, ...]
    """One for each of `bindings`."""
    uses_rails: bool
    """False on one host and under `mpi`, where no traffic is bound to a NIC."""
    share_gpu: bool
    rails_named: bool
    """False where we chose the NICs, because no topology did."""
    undriven: tuple[HostPort, ...] = ()
    """The launched hosts' rails that no rank drives."""
    in_job: bool = True
    """False for `preflight --node`, which has one host, no launcher and no answer from NCCL."""
    expected_gpus: int | None = None
    """What `preflight --node --gpus` says that the host should have."""

    @property
    def capabilities(self) -> Capabilities:
        """Return what the transport can do."""
        return capabilities(self.transport)

    @property
    def notices(self) -> tuple[Notice, ...]:
        """Return what was chosen, and what is out of service."""
        return self.notes + self.outages

    @property
    def rdma_ranks(self) -> list[ActiveRank]:
        """Return the active ranks that send from a GPU over an RDMA rail."""
        return [
            active
            for binding, active in zip(self.bindings, self.active_ranks, strict=True)
            if self.uses_rails and binding.gpu_uuid and binding.nic_kind in ("rdma", "efa")
        ]


class Choice(NamedTuple):
    """A GPU and its NIC, or a NIC that is not measured, on all the hosts that are alike in this."""

    hosts: str
    gpu: str
    nic: str
    rate: str
    reason: str


def place(
    inventories: Sequence[Inventory],
    topology: Topology | None,
    transport: str,
    share_gpu: bool,
    collectives: bool = False,
) -> Placement:
    """Place the ranks, in time that grows with their number. Raise InputError if the launch cannot work.

    With `collectives`, `auto` takes a transport that runs them.
    """
    hosts = group_hosts(inventories, topology)
    transport, notes = choose_transport(
        hosts, transport, lambda: not collectives and _suits_verbs(hosts, topology)
    )
    can, uses_rails = capabilities(transport), rails_are_used(hosts, transport)
    if can.uses_nccl:
        hosts = with_nccl_facts(hosts)
    elif can.uses_verbs:
        hosts = with_site_lists(hosts)
    share_gpu = share_gpu and can.uses_nccl
    by_gpu = can.uses_nccl and not share_gpu
    described = topology is not None
    rails_named = topology is not None and not all(map(is_numbered, topology.endpoints))
    if topology:
        if topology.lacks_rails and can.chooses_rail:
            topology = add_rails(hosts, topology, assume_ports(hosts, transport, every_rank=not by_gpu))
        ports = find_ports(hosts, topology, transport)
    else:
        ports = assume_ports(hosts, transport, every_rank=not by_gpu)
    if can.uses_verbs:
        require_queue_pairs([port for own in ports.values() for port in own], transport)
    if by_gpu:
        _refuse_lost_gpus(hosts, ports if described else {})

    planes = split_into_planes(hosts, ports) if by_gpu and uses_rails else {}
    active_ranks = []
    for host in hosts:
        for plane, own in enumerate(planes.get(host.name, [ports[host.name]])):
            if by_gpu:
                slots = slots_for_gpus(host, own, take_turns=plane == 0)
            else:
                slots = slots_for_ranks(host, own, take_turns=not described and not can.uses_verbs)
            filled = fill_slots(host, slots, uses_rails)
            active_ranks += [
                ActiveRank(*slot, rank, plane) for slot, rank in (share_gpus(filled) if share_gpu else filled)
            ]
    if can.uses_verbs:
        plane_of = planes_by_pcie(ports)
        active_ranks = [active._replace(plane=plane_of[active.port.endpoint.rail]) for active in active_ranks]
    surplus = len(inventories) - len({active.inventory.rank for active in active_ranks})

    labels = {active.port.endpoint.label for active in active_ranks}
    all_ports = tuple(port for host in hosts for port in ports[host.name])
    launched = [port for port in all_ports if port.endpoint.label in labels]
    undriven = [port for port in all_ports if port.endpoint.label not in labels]
    if described and not rails_named and can.uses_nccl:
        undriven += uncounted_ports(hosts, ports)
    topology = topology or assume_topology(launched)
    outages = find_outages(hosts, launched, transport, uses_rails)
    out_of_service = frozenset(outage.target for outage in outages)
    if uses_rails:
        active_ranks = [active for active in active_ranks if active.port.endpoint.label not in out_of_service]
    elif not described:  # nothing says that these ports are meant to be cabled
        outages = [replace(outage, level="warn") for outage in outages]
    active_ranks.sort(key=lambda active: topology.index[active.port.endpoint.label])
    by_name = {host.name: host for host in hosts}
    return Placement(
        topology=topology,
        transport=transport,
        bindings=link_planes([*make_bindings(by_name, active_ranks, ports, topology, transport, uses_rails)]),
        notes=(*notes, *_note_surplus(surplus, len(inventories), by_gpu), *_note_planes(active_ranks)),
        outages=tuple(fold_faults(outages, [port.endpoint for port in launched], topology.name)),
        out_of_service=out_of_service,
        hosts=tuple(hosts),
        ports=all_ports,
        active_ranks=tuple(active_ranks),
        uses_rails=uses_rails,
        share_gpu=share_gpu,
        rails_named=rails_named,
        undriven=tuple(undriven),
    )


def _suits_verbs(hosts: Sequence[Host], topology: Topology | None) -> bool:
    """Tell whether the rails have RDMA, and the site has not turned it off."""
    if turns_rdma_off(hosts[0].ranks[0].nccl_settings):
        return False
    hosts = with_site_lists(hosts)
    if topology and not topology.lacks_rails:
        return has_rdma_rails(find_ports(hosts, topology, VERBS_TRANSPORT))
    try:
        return has_rdma_rails(assume_ports(hosts, VERBS_TRANSPORT, every_rank=True))
    except InputError:  # some host has no NIC at all
        return False


def place_node(inventory: Inventory, topology: Topology | None, expected_gpus: int | None) -> Placement:
    """Return the placement that would drive every working rail of one host, from each of its GPUs."""
    (host,) = group_hosts([inventory], topology)
    transport = GPU_TRANSPORT
    if topology and not topology.lacks_rails:
        rails_named, ports = True, find_ports([host], topology, transport, all_rails=True)[host.name]
    else:
        rails_named, ports = (
            False,
            assume_ports([host], transport, every_rank=False, all_rails=True)[host.name],
        )
        ports = ports or [HostPort(Endpoint(host.name, "0"), ())]  # for its GPUs to belong to
        topology = assume_topology(ports)
    outages = find_outages([host], ports, transport, uses_rails=True)
    broken = frozenset(outage.target for outage in outages)
    present = [
        replace(port, endpoint=replace(port.endpoint, gpus=())) if lost_gpus(host, port) else port
        for port in ports
    ]
    slots = [slot for slot in slots_for_gpus(host, present, take_turns=True) if slot.gpu and slot.gpu.uuid]
    driven = {slot.port.endpoint.label for slot in slots}
    active = [ActiveRank(*slot, inventory) for slot in slots]
    active += [ActiveRank(port, None, inventory) for port in ports if port.endpoint.label not in driven]
    active = [each for each in active if each.port.nics and each.port.endpoint.label not in broken]
    bindings = make_bindings(
        {host.name: host}, active, {host.name: ports}, topology, transport, uses_rails=True
    )
    return Placement(
        topology=topology,
        transport=transport,
        bindings=tuple(bindings),
        notes=(),
        outages=tuple(fold_faults(outages, [port.endpoint for port in ports], topology.name)),
        out_of_service=broken,
        hosts=(host,),
        ports=tuple(ports),
        active_ranks=tuple(active),
        uses_rails=True,
        share_gpu=False,
        rails_named=rails_named,
        in_job=False,
        expected_gpus=expected_gpus,
    )


def _refuse_lost_gpus(hosts: Sequence[Host], ports: Mapping[str, Sequence[HostPort]]) -> None:
    """Refuse hosts that have ranks for more GPUs than are on their bus, where their peers have more."""
    alike = defaultdict(list)
    for host in hosts:
        model = next(gpu.model for gpu in host.gpus if gpu.uuid)
        n_rdma = sum(nic.kind != "ethernet" for nic in host.nics.values())
        alike[model, len(ports.get(host.name, ())) or n_rdma].append(host)
    for group in alike.values():
        usual = commonest(len(host.gpus) for host in group)
        if short := [host.name for host in group if len(host.gpus) < min(usual, len(host.ranks))]:
            raise UnfitHosts(
                f"GPUs are missing on {abridge_set(short)}: hosts like them have {usual}",
                f"check nvidia-smi there, leave those hosts out, {WITHOUT_GPUS}",
            ).on(short)


def _note_planes(active_ranks: Sequence[ActiveRank]) -> list[Notice]:
    count = len({active.plane for active in active_ranks})
    message = f"GPUs have up to {count} ports, and drive one at a time: each round loads just one plane."
    if not any(active.gpu for active in active_ranks):
        message = f"NICs that share a PCIe link to memory take turns: each round loads one of {count} sets."
    return [Notice("note", "planes", "", message)] if count > 1 else []


def _note_surplus(surplus: int, ranks: int, by_gpu: bool) -> list[Notice]:
    message = f"{surplus} of {ranks} ranks sit out: one is active for each {'GPU' if by_gpu else 'rail'}."
    action = "To try several on one GPU, pass --share-gpu." if by_gpu else ""
    return [Notice("note", "surplus", "", message, action)] if surplus else []


def list_choices(placement: Placement) -> list[Choice]:
    """Return the table of GPU, NIC and reason; nothing where no traffic is bound to a NIC."""
    hosts_of = defaultdict(list)
    if placement.uses_rails:
        several = any(binding.plane for binding in placement.bindings)
        for binding, active in zip(placement.bindings, placement.active_ranks, strict=True):
            reason = _why_chosen(binding, active, placement)
            if several:
                reason += f"; plane {binding.plane}"
            rate = _rate([nic for nic in active.port.nics if nic.name in binding.nics])
            hosts_of[binding.gpu_bus_id or "", ",".join(binding.nics), rate, reason].append(binding.host)
        for host, nic, reason in _unused_nics(placement):
            hosts_of["", nic.name, _rate([nic]), f"not measured: {reason}"].append(host)
    return [Choice(abridge_set(hosts), *row) for row, hosts in hosts_of.items()]


def describe_placement(placement: Placement) -> Iterator[str]:
    """Yield the rule for the NICs, a line for each active rank, and the NICs that no rank uses."""
    yield _rule(placement)
    verbs = placement.capabilities.uses_verbs
    for binding, active in zip(placement.bindings, placement.active_ranks, strict=True):
        devices = [f"NIC {_describe_nic(nic)}" for nic in active.port.nics if nic.name in binding.nics]
        devices += [f"GPU {binding.gpu_bus_id}"] if active.gpu else []
        devices += [_affinity(active)] if active.gpu and active.port.nics else []
        devices += [f"sockets on {binding.interface}"] if binding.interface and not verbs else []
        yield f"rank {binding.rank} is {binding.label}: {'; '.join(devices) or 'no device of its own'}"
    hosts_of = defaultdict(list)
    for host, nic, reason in _unused_nics(placement):
        description = _describe_nic(nic)
        hosts_of[f"{description}: {reason}" if placement.uses_rails else description].append(host)
    for description, hosts in hosts_of.items():
        yield f"passed over on {abridge_set(hosts)}: {description}"


def _rule(placement: Placement) -> str:
    if not placement.uses_rails:
        why = "all ranks are on one host" if placement.capabilities.chooses_rail else "MPI chooses its own"
        return f"no traffic is bound to a NIC: {why}"
    if placement.rails_named:
        return "the NICs are those that the topology names"
    source = "NCCL's view and sysfs" if any(host.views for host in placement.hosts) else "sysfs"
    return (
        f"no topology names the NICs, so they were chosen from {source}: RDMA before Ethernet, data before "
        "management, those nearest to the GPUs, and of these the model that carries most"
    )


def _describe_nic(nic: Nic) -> str:
    facts = [nic.kind, "up" if nic.up else "down"]
    if nic.gbytes_per_s:
        facts.append(f"{nic.gbytes_per_s:g} GB/s")
    if nic.management:
        facts.append("management")
    if not nic.accessible:
        facts.append("no device file")
    if nic.kind == "ethernet" and not nic.address:
        facts.append("no address")
    return f"{nic.name} ({', '.join(facts)})"


def _rate(nics: Sequence[Nic]) -> str:
    known = all(nic.up and nic.gbytes_per_s for nic in nics)
    return format_line_rate(sum(nic.gbytes_per_s or 0 for nic in nics)) if known else ""


def _why_chosen(binding: Binding, active: ActiveRank, placement: Placement) -> str:
    first = active.port.nics[0]
    reasons = ["named in the topology"] if placement.rails_named else []
    if active.gpu:
        reasons.append(_affinity(active))
    if binding.nic_kind == "ethernet":
        reasons.append("over sockets")
    if first.bond:
        reasons.append(f"a bond of {abridge(first.bond.members)}")
    if first.parent:
        reasons.append(f"a virtual function of {first.parent}")
    if binding.turn:
        reasons.append(f"turn {binding.turn + 1} at this NIC")
    return "; ".join(reasons)


def _affinity(active: ActiveRank) -> str:
    assert active.gpu
    device = active.port.nics[0].seen.get(active.gpu.uuid)
    if device and device.path:
        way = "Data Direct" if device.data_direct else "GPUDirect"
        return f"NCCL: {device.path}, {way if device.direct else 'through host memory'}"
    distance = rail_distance(active.gpu, active.port.nics)
    if distance < SAME_NUMA_NODE:
        return "sysfs: behind the NIC's PCIe switch"
    named = {UNKNOWN_DISTANCE: "at an unknown distance", OTHER_NUMA_NODE: "across CPU sockets"}
    return "sysfs: " + named.get(distance, "on the NIC's NUMA node")


def _unused_nics(placement: Placement) -> Iterator[tuple[str, Nic, str]]:
    used: dict[str, list[Nic]] = defaultdict(list)
    for active in placement.active_ranks:
        used[active.port.endpoint.node] += active.port.nics
    undriven = {(port.endpoint.node, nic.name) for port in placement.undriven for nic in port.nics}
    for host in placement.hosts:
        names = {name for nic in used[host.name] for name in (nic.name, nic.interface)}
        for nic in _ports(host):
            if (host.name, nic.name) in undriven and nic.up:
                yield host.name, nic, "no rank drives it"
            elif nic.name not in names and (nic.kind == "ethernet" or nic.interface not in names - {None}):
                yield host.name, nic, _why_not(nic, used[host.name], placement.rails_named)


def _ports(host: Host) -> list[Nic]:
    """Return each port once: an RDMA device, and not also its interfaces."""
    covered = {nic.interface for nic in host.nics.values() if nic.interface != nic.name}
    covered |= {member for nic in host.nics.values() if nic.bond for member in nic.bond.members}
    return [nic for nic in host.nics.values() if nic.name not in covered and not is_host_local(nic)]


def _why_not(nic: Nic, rails: Sequence[Nic], named: bool) -> str:
    reasons = {
        f"not up ({nic.state})": not nic.up,
        "it shares its cable with a rail": slot_of(nic) in map(slot_of, rails),
        "the job was not given it": not nic.accessible,
        "NCCL does not list it": nic.unlisted,
        "the topology does not name it": named,
        "management": nic.management,
        "NCCL_IB_HCA leaves it out": nic.excluded and nic.kind == "rdma",
        "on another network than the rails": all(
            (nic.kind, nic.link_layer) != (rail.kind, rail.link_layer) for rail in rails
        ),
        "NCCL_SOCKET_IFNAME leaves it out": nic.excluded,
        "no address": nic.kind == "ethernet" and not nic.address,
        "slower than the rails": all(rough_gbytes_per_s(nic) < rough_gbytes_per_s(rail) for rail in rails),
    }
    return next((reason for reason, holds in reasons.items() if holds), "no GPU's nearest")
