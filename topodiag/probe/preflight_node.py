"""Preflight for this host alone: every GPU and rail that it has, with no job and no traffic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.plurals import counted
from topodiag.probe.assignment import ActiveRank, make_bindings, slots_for_gpus
from topodiag.probe.endpoints import (
    HostPort,
    assume_ports,
    assume_topology,
    find_outages,
    find_ports,
    is_counted,
)
from topodiag.probe.hardware_checks import check_pcie, check_rates
from topodiag.probe.hosts import Host, group_hosts
from topodiag.probe.inventory import Inventory
from topodiag.probe.launch_checks import check_affinity, check_gpudirect, check_own_nics
from topodiag.probe.nics import card_of, is_plumbing
from topodiag.probe.notices import fold_faults, merge_findings
from topodiag.probe.place import Placement
from topodiag.probe.preflight import Row, summarise
from topodiag.probe.rails import rail_distance
from topodiag.probe.sysfs import SAME_NUMA_NODE, normal_bus_id
from topodiag.topology.model import Endpoint, Topology
from topodiag.topology.supplement import lacks_rails

_LOOK_AT_GPUS = "Check nvidia-smi, lspci and dmesg for an Xid."
_LOOK_AT_NICS = "Look for the cards in lspci and dmesg, and check their names in the topology."


@dataclass(frozen=True)
class NodeCheck:
    """What one host showed."""

    topology: Topology
    """The one given, or else one of this host's rails."""
    endpoints: tuple[int, ...]
    notices: tuple[Notice, ...]
    rows: tuple[Row, ...]


def check_node(inventory: Inventory, topology: Topology | None, n_gpus: int | None) -> NodeCheck:
    """Check a host against its part of the topology and the number of GPUs that it should have, if given."""
    (host,) = group_hosts([inventory], topology)
    named = topology if topology and not lacks_rails(topology) else None
    ports = _ports(host, named)
    placement = _place(host, ports, named or assume_topology(ports), rails_named=bool(named))
    live, gpus = [port for port in ports if port.nics], [gpu for gpu in host.gpus if gpu.uuid]
    has_rdma = bool(gpus) and any(binding.nic_kind in ("rdma", "efa") for binding in placement.bindings)
    has_pci = bool(gpus) or any(nic.pci for port in live for nic in port.nics)
    names = abridge(nic.name for port in live for nic in port.nics)
    counted_rails = bool(named) and all(is_counted(port.endpoint) for port in ports)
    fully_described = named and n_gpus and not counted_rails
    # Only NCCL knows whether Data Direct takes a NIC's traffic past its slot, and it is not asked here.
    pcie = check_pcie(_with_every_device(placement, ports), slow_slots=False)
    checks = (
        ("GPUs", _check_gpus(host, ports, n_gpus), f"{len(gpus)} answer" if gpus else "this host has none"),
        ("port state", _check_ports(placement, ports), f"up: {names}"),
        ("NICs for GPUs", () if fully_described else _check_balance(host, ports, counted_rails), None),
        ("NICs", check_own_nics(placement), None),
        ("GPU to NIC", check_affinity(placement), has_rdma and "each on its nearest"),
        ("port rate and width", check_rates(placement), live and "none under its expected rate"),
        ("PCIe", pcie, has_pci and "every link at its maximum"),
        (
            "GPUDirect",
            _about(host, check_gpudirect(placement)),
            has_rdma and "the kernel and driver support it",
        ),
    )
    notices, rows = [], []
    for name, check, when_sound in checks:
        if found := list(check):
            notices += found
            rows.append(summarise(name, found))
        elif when_sound:
            rows.append(Row(name, "ok", str(when_sound)))
    endpoints = tuple(placement.topology.index[port.endpoint.label] for port in ports)
    return NodeCheck(placement.topology, endpoints, tuple(merge_findings(notices)), tuple(rows))


def _ports(host: Host, topology: Topology | None) -> list[HostPort]:
    """Return the host's endpoints, of which there is at least one, if only for its GPUs to belong to."""
    if topology:
        return find_ports([host], topology, "nccl", all_rails=True)[host.name]
    found = assume_ports([host], "nccl", every_rank=False, all_rails=True)[host.name]
    return found or [HostPort(Endpoint(host.name, "0"), ())]


def _place(host: Host, ports: Sequence[HostPort], topology: Topology, rails_named: bool) -> Placement:
    """Return the placement of a job that drives every working rail of the host, from each of its GPUs."""
    outages = find_outages([host], ports, "nccl", uses_rails=True)
    broken = frozenset(outage.target for outage in outages)
    present = [
        replace(port, endpoint=replace(port.endpoint, gpus=())) if _lost_gpus(host, port) else port
        for port in ports
    ]
    slots = [slot for slot in slots_for_gpus(host, present, take_turns=True) if slot.gpu and slot.gpu.uuid]
    driven = {slot.port.endpoint.label for slot in slots}
    active = [ActiveRank(*slot, host.ranks[0]) for slot in slots]
    active += [ActiveRank(port, None, host.ranks[0]) for port in ports if port.endpoint.label not in driven]
    active = [each for each in active if each.port.nics and each.port.endpoint.label not in broken]
    bindings = make_bindings({host.name: host}, active, {host.name: ports}, topology, "nccl", uses_rails=True)
    return Placement(
        topology=topology,
        transport="nccl",
        bindings=tuple(bindings),
        notes=(),
        outages=tuple(fold_faults(outages, [port.endpoint for port in ports], topology.name)),
        out_of_service=broken,
        hosts=(host,),
        active_ranks=tuple(active),
        uses_rails=True,
        share_gpu=False,
        rails_named=rails_named,
    )


def _with_every_device(placement: Placement, ports: Sequence[HostPort]) -> Placement:
    """Add the GPUs that no job would use, each at its nearest rail: their PCIe links count too."""
    (host,), placed = placement.hosts, {active.gpu.uuid for active in placement.active_ranks if active.gpu}
    spare = (
        ActiveRank(min(ports, key=lambda port: rail_distance(gpu, port.nics)), gpu, host.ranks[0])
        for gpu in host.gpus
        if gpu.uuid and gpu.uuid not in placed
    )
    return replace(placement, active_ranks=(*placement.active_ranks, *spare))


def _about(host: Host, notices: Iterator[Notice]) -> Iterator[Notice]:
    """Say of this host what a job would say of all its hosts."""
    for notice in notices:
        message = notice.message.replace("No host has", f"{host.name} has no")
        yield (
            replace(notice, kind="node", target=host.name, message=message)
            if notice.kind == "cluster"
            else notice
        )


def _lost_gpus(host: Host, port: HostPort) -> list[str]:
    """Return the GPUs that the topology gives an endpoint, and that are not on the bus."""
    present = {*map(str, range(len(host.gpus))), *(gpu.pci.bus_id for gpu in host.gpus)}
    return [name for name in port.endpoint.gpus if (normal_bus_id(name) or name) not in present]


def _check_gpus(host: Host, ports: Sequence[HostPort], expected: int | None) -> Iterator[Notice]:
    if problem := host.ranks[0].gpus.problem:
        yield Notice("fail", "node", host.name, f"On {host.name}, {problem}.", _LOOK_AT_GPUS)
    elif hidden := [gpu.pci.bus_id for gpu in host.gpus if not gpu.uuid]:
        message = (
            f"NVML does not list {counted(len(hidden), 'GPU')} on the bus of {host.name}: {abridge(hidden)}."
        )
        action = (
            "Run this outside any job's cgroup or container. If it did, check dmesg for the driver's error."
        )
        yield Notice("incomplete", "hidden-gpu", "", message, action)
    if expected is not None and len(host.gpus) < expected:
        message = f"{host.name} has {counted(len(host.gpus), 'GPU')}, not {expected}."
        yield Notice("fail", "node", host.name, message, _LOOK_AT_GPUS)
    elif lost := [name for port in ports for name in _lost_gpus(host, port)]:
        message = f"{host.name} lacks the topology's GPU {abridge(dict.fromkeys(lost))}."
        yield Notice("fail", "node", host.name, message, _LOOK_AT_GPUS)


def _check_ports(placement: Placement, ports: Sequence[HostPort]) -> Iterator[Notice]:
    (host,) = placement.hosts
    yield from placement.outages
    rails = [nic for port in ports for nic in port.nics]
    if not rails and not placement.outages:
        if absent := [name for port in ports for name in port.absent]:
            yield Notice("fail", "node", host.name, f"{host.name} has no {abridge(absent)}.", _LOOK_AT_NICS)
        else:
            message = f"Found no network interface to check on {host.name}."
            yield Notice(
                "incomplete", "no-rails", "", message, "Bring one up, or name the rails with --topology."
            )
    if placement.rails_named:
        return
    # Rails are chosen from the ports that are up, and one host has no peers to show what else should be.
    accounted = {card_of(nic) for nic in (*rails, *(nic for nic in host.nics.values() if nic.up))}
    models = {nic.model for nic in rails if nic.kind != "ethernet"}
    down = [nic for nic in host.nics.values() if card_of(nic) not in accounted and not is_plumbing(nic)]
    action = "Bring it up or, if it is meant to be down, name the rails with --topology."
    if addressed := [nic.name for nic in down if nic.address]:
        message = f"Down on {host.name}, though configured with an address: {abridge(addressed)}."
        yield Notice("fail", "missing", host.name, message, action)
    elif cards := [
        nic.name for nic in down if nic.kind != "ethernet" and (nic.model in models or not models)
    ]:
        yield Notice("warn", "missing", host.name, f"Down on {host.name}: {abridge(cards)}.", action)


def _check_balance(host: Host, ports: Sequence[HostPort], counted_rails: bool) -> Iterator[Notice]:
    """Find a shape that no server is built in: a device that has left the bus leaves no other trace."""
    rails = [port.nics for port in ports if port.nics]
    counts = len(host.gpus), sum(bool(port.nics or port.absent) for port in ports)
    apart = [
        gpu.pci.bus_id
        for gpu in host.gpus
        if all(rail_distance(gpu, rail) >= SAME_NUMA_NODE for rail in rails)
    ]
    action = "Compare lspci with another node's. --gpus, and rails named in --topology, say what to expect."
    if 0 < 2 * len(apart) < len(host.gpus) and not any(port.absent for port in ports):
        # Where the topology only counts the rails, a storage NIC has made up the number.
        message = (
            f"On {host.name}, no NIC is behind the PCIe switch of GPU {abridge(apart)}, as for the others."
        )
        yield Notice("fail" if counted_rails else "warn", "node", host.name, message, action)
    elif min(counts) and max(counts) % min(counts):
        message = f"{host.name} has {counted(counts[0], 'GPU')} for {counted(counts[1], 'rail')}, "
        yield Notice("warn", "node", host.name, message + "so one may have left the PCI bus.", action)
