"""Decide, from every rank's inventory, which ranks are active and what each one drives."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from topodiag.errors import InputError
from topodiag.journal.notice import Notice
from topodiag.probe.folding import fold_faults
from topodiag.probe.gpus import Gpu
from topodiag.probe.hosts import WITHOUT_GPUS, Host, choose_transport, commonest, group_hosts, name_hosts
from topodiag.probe.inventory import Inventory
from topodiag.probe.nics import is_plumbing
from topodiag.probe.outages import find_outages
from topodiag.probe.profiles import LOOPBACK, channels_for
from topodiag.probe.rails import (
    Outlet,
    add_rails,
    assume_outlets,
    assume_topology,
    find_outlets,
    is_counted,
    rails_are_used,
)
from topodiag.probe.seat import Seat
from topodiag.probe.seating import fill_posts, posts_for_gpus, posts_for_ranks, share_gpus
from topodiag.probe.sysfs import expand_cpus
from topodiag.topology.model import Topology
from topodiag.topology.supplement import lacks_rails


class Station(NamedTuple):
    """An active rank, with the devices that preflight checks."""

    outlet: Outlet
    gpu: Gpu | None
    inventory: Inventory


@dataclass(frozen=True)
class Placement:
    """Who measures what."""

    topology: Topology
    transport: str
    seats: tuple[Seat, ...]
    """The active ranks, by endpoint and then turn."""
    notes: tuple[Notice, ...]
    outages: tuple[Notice, ...]
    out_of_service: frozenset[str]
    """The labels of endpoints whose NICs are down or absent. They have no seat if `uses_rails`."""
    hosts: tuple[Host, ...]
    stations: tuple[Station, ...]
    """One for each of `seats`."""
    uses_rails: bool
    """False on one host and under `mpi`, where no traffic is bound to a NIC."""
    share_gpu: bool
    rails_named: bool
    """False where we chose the NICs, because no topology did."""

    @property
    def notices(self) -> tuple[Notice, ...]:
        """Return what was chosen, and what is out of service."""
        return self.notes + self.outages


def place(
    inventories: Sequence[Inventory], topology: Topology | None, transport: str, share_gpu: bool
) -> Placement:
    """Seat the ranks, in time that grows with their number. Raise InputError if the launch cannot work."""
    hosts = group_hosts(inventories, topology)
    transport, notes = choose_transport(hosts, transport)
    uses_rails = rails_are_used(hosts, transport)
    share_gpu = share_gpu and transport == "nccl"
    by_gpu = transport == "nccl" and not share_gpu
    described = topology is not None
    rails_named = topology is not None and not all(map(is_counted, topology.endpoints))
    if topology:
        if lacks_rails(topology) and transport != "mpi":
            topology = add_rails(hosts, topology, assume_outlets(hosts, transport, every_rank=not by_gpu))
        outlets = find_outlets(hosts, topology, transport)
    else:
        outlets = assume_outlets(hosts, transport, every_rank=not by_gpu)
    if by_gpu:
        _refuse_lost_gpus(hosts, outlets if described else {})

    stations = []
    for host in hosts:
        own = outlets[host.name]
        posts = posts_for_gpus(host, own) if by_gpu else posts_for_ranks(host, own, take_turns=not described)
        filled = fill_posts(host, posts, uses_rails)
        stations += [Station(*post, rank) for post, rank in (share_gpus(filled) if share_gpu else filled)]
    surplus = len(inventories) - len(stations)

    labels = {station.outlet.endpoint.label for station in stations}
    launched = [o for host in hosts for o in outlets[host.name] if o.endpoint.label in labels]
    topology = topology or assume_topology(launched)
    outages = find_outages(hosts, launched, transport, uses_rails)
    out_of_service = frozenset(outage.target for outage in outages)
    if uses_rails:
        stations = [station for station in stations if station.outlet.endpoint.label not in out_of_service]
    elif not described:  # nothing says that these ports are meant to be cabled
        outages = [replace(outage, level="warn") for outage in outages]
    stations.sort(key=lambda station: topology.index[station.outlet.endpoint.label])
    return Placement(
        topology=topology,
        transport=transport,
        seats=tuple(_make_seats(stations, outlets, topology, transport, uses_rails)),
        notes=(*notes, *_note_surplus(surplus, len(inventories), by_gpu)),
        outages=tuple(fold_faults(outages, [outlet.endpoint for outlet in launched], topology.name)),
        out_of_service=out_of_service,
        hosts=tuple(hosts),
        stations=tuple(stations),
        uses_rails=uses_rails,
        share_gpu=share_gpu,
        rails_named=rails_named,
    )


def _refuse_lost_gpus(hosts: Sequence[Host], outlets: Mapping[str, Sequence[Outlet]]) -> None:
    """Refuse hosts that have ranks for more GPUs than are on their bus, where their like have more."""
    alike = defaultdict(list)
    for host in hosts:
        model = next(gpu.model for gpu in host.gpus if gpu.uuid)
        ports = sum(nic.kind != "ethernet" for nic in host.nics.values())
        alike[model, len(outlets.get(host.name, ())) or ports].append(host)
    for group in alike.values():
        usual = commonest(len(host.gpus) for host in group)
        if short := [host.name for host in group if len(host.gpus) < min(usual, len(host.ranks))]:
            raise InputError(
                f"GPUs are missing on {name_hosts(short)}: hosts like them have {usual}",
                f"check nvidia-smi there, leave those hosts out, {WITHOUT_GPUS}",
            )


def _note_surplus(surplus: int, ranks: int, by_gpu: bool) -> list[Notice]:
    message = f"{surplus} of {ranks} ranks sit out: one is active for each {'GPU' if by_gpu else 'rail'}."
    action = "To try several on one GPU, pass --share-gpu." if by_gpu else ""
    return [Notice("note", "surplus", "", message, action)] if surplus else []


def _make_seats(
    stations: Sequence[Station],
    outlets: Mapping[str, Sequence[Outlet]],
    topology: Topology,
    transport: str,
    uses_rails: bool,
) -> Iterator[Seat]:
    users = Counter(station.gpu.uuid for station in stations if station.gpu)
    channels = max((channels_for(s.outlet.nics, _line_rate(s.outlet)) for s in stations), default=0)
    unbound = (None, None) if transport == "mpi" else (LOOPBACK, "127.0.0.1")
    meeting_interfaces = _meeting_interfaces(stations) if transport == "nccl" and uses_rails else {}
    fenced = _fenced_hosts(stations)
    turns: Counter[str] = Counter()
    for outlet, gpu, inventory in stations:
        label = outlet.endpoint.label
        # Each rank has its own view of an interface, and with it its own address.
        own = {nic.name: nic for nic in inventory.nics}
        nics = [own.get(nic.name, nic) for nic in outlet.nics[: 1 if transport == "tcp" else None]]
        interface, address = (nics[0].interface, nics[0].address) if uses_rails else unbound
        near = gpu.pci if gpu else nics[0].pci if uses_rails else None
        yield Seat(
            rank=inventory.rank,
            host=outlet.endpoint.node,
            endpoint=topology.index[label],
            label=label,
            turn=turns[label],
            gpu_bus_id=gpu.pci.bus_id if gpu else None,
            gpu_uuid=gpu.uuid if gpu else None,
            shares_gpu=bool(gpu and users[gpu.uuid] > 1),
            fenced=outlet.endpoint.node in fenced,
            nics=tuple(nic.name for nic in nics),
            nic_kind="none" if not nics else "ethernet" if transport == "tcp" else nics[0].kind,
            interface=interface,
            address=address,
            meeting_interface=meeting_interfaces.get(inventory.rank),
            cpus=expand_cpus(near.cpulist) if near else (),
            gbytes_per_s=_line_rate(outlet),
            channels=channels,
            host_devices=_devices(outlets[outlet.endpoint.node]) if transport == "mpi" else (),
        )
        turns[label] += 1


def _meeting_interfaces(stations: Sequence[Station]) -> dict[int, str]:
    """Return each rank's management interface, if all have one and NCCL might choose a rail instead."""
    rails = {(s.inventory.host, nic.interface) for s in stations for nic in s.outlet.nics if nic.address}
    found = {
        rank.rank: nic.name
        for _, _, rank in stations
        for nic in reversed(rank.nics)
        if nic.kind == "ethernet" and nic.management and nic.up and nic.address
        if (rank.host, nic.name) not in rails and not is_plumbing(nic)
    }
    return found if rails and len(found) == len(stations) else {}


def _fenced_hosts(stations: Sequence[Station]) -> set[str]:
    """Return the hosts where some rank may not open another's GPU."""
    driven = defaultdict(set)
    for outlet, gpu, _ in stations:
        driven[outlet.endpoint.node].update([gpu.pci.bus_id] if gpu else [])
    return {
        outlet.endpoint.node
        for outlet, gpu, rank in stations
        if gpu and not driven[outlet.endpoint.node].issubset(rank.gpus.reachable)
    }


def _devices(outlets: Sequence[Outlet]) -> tuple[str, ...]:
    names = (name for outlet in outlets for nic in outlet.nics for name in (nic.name, nic.interface))
    return tuple(dict.fromkeys(filter(None, names)))


def _line_rate(outlet: Outlet) -> float | None:
    return outlet.gbytes_per_s or sum(nic.gbytes_per_s or 0 for nic in outlet.nics) or None
