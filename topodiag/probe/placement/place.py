"""Decide, from every rank's inventory, which ranks are active and what each one drives."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from topodiag.journal.notice import Notice
from topodiag.probe.hardware.hosts import (
    WITHOUT_GPUS,
    Host,
    choose_transport,
    commonest,
    group_hosts,
    name_hosts,
)
from topodiag.probe.hardware.inventory import Inventory
from topodiag.probe.notices import fold_faults
from topodiag.probe.placement.assign_ranks import fill_slots, share_gpus, slots_for_gpus, slots_for_ranks
from topodiag.probe.placement.binding import Binding
from topodiag.probe.placement.host_ports import (
    HostPort,
    add_rails,
    assume_ports,
    assume_topology,
    find_ports,
    is_counted,
    rails_are_used,
    uncounted_ports,
)
from topodiag.probe.placement.make_bindings import ActiveRank, link_planes, make_bindings
from topodiag.probe.placement.nccl_facts import with_nccl_facts
from topodiag.probe.placement.planes import split_into_planes
from topodiag.probe.placement.ports_down import find_outages
from topodiag.probe.unfit import UnfitHosts
from topodiag.topology.model import Topology
from topodiag.topology.supplement import lacks_rails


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
    active_ranks: tuple[ActiveRank, ...]
    """One for each of `bindings`."""
    uses_rails: bool
    """False on one host and under `mpi`, where no traffic is bound to a NIC."""
    share_gpu: bool
    rails_named: bool
    """False where we chose the NICs, because no topology did."""
    undriven: tuple[HostPort, ...] = ()
    """The launched hosts' rails that no rank drives."""

    @property
    def notices(self) -> tuple[Notice, ...]:
        """Return what was chosen, and what is out of service."""
        return self.notes + self.outages


def place(
    inventories: Sequence[Inventory], topology: Topology | None, transport: str, share_gpu: bool
) -> Placement:
    """Place the ranks, in time that grows with their number. Raise InputError if the launch cannot work."""
    hosts = group_hosts(inventories, topology)
    transport, notes = choose_transport(hosts, transport)
    uses_rails = rails_are_used(hosts, transport)
    if transport == "nccl":
        hosts = with_nccl_facts(hosts)
    share_gpu = share_gpu and transport == "nccl"
    by_gpu = transport == "nccl" and not share_gpu
    described = topology is not None
    rails_named = topology is not None and not all(map(is_counted, topology.endpoints))
    if topology:
        if lacks_rails(topology) and transport != "mpi":
            topology = add_rails(hosts, topology, assume_ports(hosts, transport, every_rank=not by_gpu))
        ports = find_ports(hosts, topology, transport)
    else:
        ports = assume_ports(hosts, transport, every_rank=not by_gpu)
    if by_gpu:
        _refuse_lost_gpus(hosts, ports if described else {})

    planes = split_into_planes(hosts, ports) if by_gpu and uses_rails else {}
    active_ranks = []
    for host in hosts:
        for plane, own in enumerate(planes.get(host.name, [ports[host.name]])):
            if by_gpu:
                slots = slots_for_gpus(host, own, take_turns=plane == 0)
            else:
                slots = slots_for_ranks(host, own, take_turns=not described)
            filled = fill_slots(host, slots, uses_rails)
            active_ranks += [
                ActiveRank(*slot, rank, plane) for slot, rank in (share_gpus(filled) if share_gpu else filled)
            ]
    surplus = len(inventories) - len({active.inventory.rank for active in active_ranks})

    labels = {active.port.endpoint.label for active in active_ranks}
    launched = [o for host in hosts for o in ports[host.name] if o.endpoint.label in labels]
    undriven = [o for host in hosts for o in ports[host.name] if o.endpoint.label not in labels]
    if described and not rails_named and transport == "nccl":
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
        active_ranks=tuple(active_ranks),
        uses_rails=uses_rails,
        share_gpu=share_gpu,
        rails_named=rails_named,
        undriven=tuple(undriven),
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
                f"GPUs are missing on {name_hosts(short)}: hosts like them have {usual}",
                f"check nvidia-smi there, leave those hosts out, {WITHOUT_GPUS}",
            ).on(short)


def _note_planes(active_ranks: Sequence[ActiveRank]) -> list[Notice]:
    count = len({active.plane for active in active_ranks})
    message = f"GPUs have up to {count} ports, and drive one at a time: each round loads just one plane."
    return [Notice("note", "planes", "", message)] if count > 1 else []


def _note_surplus(surplus: int, ranks: int, by_gpu: bool) -> list[Notice]:
    message = f"{surplus} of {ranks} ranks sit out: one is active for each {'GPU' if by_gpu else 'rail'}."
    action = "To try several on one GPU, pass --share-gpu." if by_gpu else ""
    return [Notice("note", "surplus", "", message, action)] if surplus else []
