"""Host checks of the hardware: GPUs, ports, PCIe links, and the way from each GPU to its NIC."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from topodiag.hostrange import abridge, abridge_set
from topodiag.journal.records import Level, Notice
from topodiag.messages import counted
from topodiag.probe.assignment import ActiveRank, lost_gpus
from topodiag.probe.endpoints import HostPort, is_numbered, name_endpoints
from topodiag.probe.gpus import Gpu
from topodiag.probe.hosts import commonest
from topodiag.probe.nics import Nic, card_of, is_host_local
from topodiag.probe.notices import fold_endpoints
from topodiag.probe.path_check import no_gpudirect
from topodiag.probe.place import Placement
from topodiag.probe.rails import nearer_port, rail_distance
from topodiag.probe.sysfs import OTHER_NUMA_NODE, SAME_NUMA_NODE, UNKNOWN_DISTANCE, Link
from topodiag.probe.telemetry import RESEAT_CARD, describe_link, gpu_link_level, is_too_slow
from topodiag.units import format_line_rate

# Names for one rate differ by their line coding (56G and 54.5G); real steps are a fifth or more.
_SAME_RATE = 0.9
_RESEAT_CABLE = "Reseat or replace the cable, and check that the switch's port is not split."
_CHECK_SPEED = (
    "Compare the speeds that are enabled at both ends, the cable's rating (`mlxlink -m`) and the "
    "topology's speed; if they agree, reseat the cable."
)
_CHECK_MEMBER = "Check that the member is enabled at both ends (`ethtool`), then reseat its cable."
_WHY_NOT_DIRECT = (
    "If nvidia-smi topo -m shows them behind one switch, check NCCL_NET_GDR_LEVEL and, "
    "in a virtual machine, NCCL_TOPO_FILE."
)
_LOOK_AT_GPUS = "Check nvidia-smi, lspci and dmesg for an Xid."
_LOOK_AT_NICS = "Look for the cards in lspci and dmesg, and check their names in the topology."


class _Slot(NamedTuple):
    """The speed and width that most links of one model of GPU can reach, and the width that most have."""

    max_gt_per_s: float
    max_lanes: int
    lanes: int


_Fault = tuple[Link, Level, str]
_Slots = Mapping[str | None, _Slot]


def check_rates(placement: Placement) -> Iterator[Notice]:
    """Compare each port's rate and width with the topology's, or else with those of its peers."""
    faults, faster, unknown = [], [], []
    for port in _ports(placement):
        rates, expected = [nic.gbytes_per_s or 0 for nic in port.nics], port.gbytes_per_s
        narrow = next((nic for nic in port.nics if _is_narrow(nic, port.lanes)), None)
        label, names = port.endpoint.label, "+".join(nic.name for nic in port.nics)
        if bond := next((nic.bond for nic in port.nics if nic.bond and nic.bond.down), None):
            message = f"{names} is a bond of {len(bond.members)} ports, and {abridge(bond.down)} is down."
            faults.append(Notice("fail", "degraded", label, message, _CHECK_MEMBER))
        elif all(rates) and expected and sum(rates) < _SAME_RATE * expected:
            width = f" ({port.nics[0].lanes}X)" if len(rates) == 1 and port.nics[0].lanes else ""
            message = f"{names} runs at {format_line_rate(sum(rates))}{width}, "
            message += f"not {format_line_rate(expected)}."
            fault = Notice("fail", "degraded", label, message, _CHECK_SPEED)
            faults.append(replace(fault, action=_RESEAT_CABLE, cause="cable") if narrow else fault)
        elif narrow:
            message = f"{narrow.name} has trained to {narrow.lanes}X, under its full width."
            level: Level = "warn" if expected else "fail"
            faults.append(Notice(level, "degraded", label, message, _RESEAT_CABLE, cause="cable"))
        elif not all(rates):
            unknown.append(port.endpoint.node)
        elif expected and _SAME_RATE * sum(rates) > expected:
            faster.append(port.endpoint)
    yield from fold_endpoints(faults, placement)
    if faster:
        message = f"The ports of {name_endpoints(faster)} are faster than the topology says."
        yield Notice("note", "faster-port", "", message, "Correct its speed, or slow links may pass.")
    if unknown:
        message = f"Port rates are unknown on {abridge_set(unknown)}: the NICs are virtual, or do not say."
        yield Notice("note", "unknown", "", message)


def _is_narrow(nic: Nic, lanes: int | None) -> bool:
    # Two lanes are a split port, such as HDR100 or NDR200. One lane is never meant.
    return nic.lanes is not None and nic.lanes < (lanes or 2)


def check_pcie(placement: Placement, slow_slots: bool = True) -> Iterator[Notice]:
    """Compare the PCIe links of the NICs and GPUs, and of the switches above them, with their maximum.

    With `slow_slots`, also warn of a link that is at its maximum and still too slow for its NIC.
    """
    faults: dict[tuple[str, str], Notice] = {}
    unknown, idle, usual_slots = [], [], _usual_gpu_slots(placement)
    for port, gpu, *_ in placement.active_ranks:
        node, label = port.endpoint.node, port.endpoint.label
        for link, level, message in _find_pcie_faults(port, gpu, usual_slots):
            if not (slow_slots or link.is_reduced):
                continue
            # A card's functions share a link, and so do the devices behind a switch.
            place = node, link.bus_id.partition(".")[0]
            faults.setdefault(place, Notice(level, "degraded", label, message, RESEAT_CARD, cause="pcie"))
        if any(nic.pci and not nic.pci.link for nic in port.nics) or (gpu and not gpu.pci.link):
            unknown.append(node)
        if gpu and (own := gpu.pci.link) and gpu.saves_power and own.gt_per_s < own.max_gt_per_s:
            idle.append(node)
    yield from fold_endpoints(list(faults.values()), placement)
    if unknown:
        yield Notice("note", "unknown", "", f"Some PCIe links are unknown on {abridge_set(unknown)}.")
    if idle:
        message = f"Idle GPUs on {abridge_set(idle)} save power, so their PCIe speed shows only under load."
        yield Notice("note", "unknown", "", message)


def check_node_pcie(placement: Placement) -> Iterator[Notice]:
    """Check the PCIe links of one host, with the GPUs that no job would use, each at its nearest rail."""
    (host,), placed = placement.hosts, {active.gpu.uuid for active in placement.active_ranks if active.gpu}
    spare = (
        ActiveRank(min(placement.ports, key=lambda port: rail_distance(gpu, port.nics)), gpu, host.ranks[0])
        for gpu in host.gpus
        if gpu.uuid and gpu.uuid not in placed
    )
    # Only NCCL knows whether Data Direct takes a NIC's traffic past its slot, and it is not asked here.
    return check_pcie(replace(placement, active_ranks=(*placement.active_ranks, *spare)), slow_slots=False)


def _find_pcie_faults(port: HostPort, gpu: Gpu | None, usual_slots: _Slots) -> Iterator[_Fault]:
    places = {nic.name: nic.pci for nic in port.nics if nic.pci}
    for nic in port.nics:
        if nic.pci and nic.pci.link:
            yield from _nic_link_faults(nic, nic.pci.link)
    if gpu:
        # A bridge on an idle GPU's own board slows down with it.
        above = (link for link in gpu.pci.reduced_above if link.lanes < link.max_lanes or not gpu.saves_power)
        places[f"GPU {gpu.pci.bus_id}"] = gpu.pci._replace(reduced_above=tuple(above))
        if (link := gpu.pci.link) and _crosses_its_link(gpu, port):
            yield from _gpu_link_faults(gpu, link, port.gbytes_per_s, usual_slots)
        elif link and link.lanes < (lanes := usual_slots[gpu.model].lanes):
            message = f"The PCIe link of GPU {link.bus_id} is x{link.lanes}, where its peers' are x{lanes}."
            yield link, "warn", message
    for name, pci in places.items():
        # Only a warning: traffic between a GPU and a NIC behind one switch does not cross these.
        for link in pci.reduced_above:
            yield link, "warn", describe_link(link, f"the switch {link.bus_id}, above {name},")


def _crosses_its_link(gpu: Gpu, port: HostPort) -> bool:
    """A Grace GPU's traffic takes NVLink, but for Data Direct. Its PCIe link may have one lane by design."""
    return not gpu.c2c or any(device.data_direct for nic in port.nics for device in nic.seen.values())


def _nic_link_faults(nic: Nic, link: Link) -> Iterator[_Fault]:
    bypassed = any(device.data_direct for device in nic.seen.values())
    too_slow = not bypassed and is_too_slow(link.gt_per_s, link.lanes, nic.gbytes_per_s)
    if link.is_reduced and (too_slow or link.slot_known or link.lanes < link.max_lanes):
        yield link, "fail" if too_slow else "warn", describe_link(link, nic.name)
    elif too_slow and nic.gbytes_per_s:
        yield link, "warn", _describe_slot(nic.name, link.gt_per_s, link.lanes, nic.gbytes_per_s)


def _gpu_link_faults(
    gpu: Gpu, link: Link, gbytes_per_s: float | None, usual_slots: _Slots
) -> Iterator[_Fault]:
    slot, usual = (link.max_gt_per_s, link.max_lanes), usual_slots[gpu.model]
    if level := gpu_link_level(gpu, gbytes_per_s):
        yield link, level, describe_link(link, f"GPU {link.bus_id}")
    # Only beside its peers: a slot that all of them have is the design.
    elif (
        gbytes_per_s
        and is_too_slow(*slot, gbytes_per_s)
        and not is_too_slow(usual.max_gt_per_s, usual.max_lanes, gbytes_per_s)
    ):
        yield link, "warn", _describe_slot(f"GPU {link.bus_id}", *slot, gbytes_per_s)


def _usual_gpu_slots(placement: Placement) -> _Slots:
    links = defaultdict(list)
    for _, gpu, *_ in placement.active_ranks:
        if gpu and (link := gpu.pci.link):
            links[gpu.model].append(link)
    return {
        model: _Slot(
            *commonest((link.max_gt_per_s, link.max_lanes) for link in own),
            commonest(link.lanes for link in own),
        )
        for model, own in links.items()
    }


def _describe_slot(owner: str, gt_per_s: float, lanes: int, gbytes_per_s: float) -> str:
    rate = format_line_rate(gbytes_per_s)
    return f"The PCIe slot of {owner}, {gt_per_s:g} GT/s x{lanes}, cannot carry {rate}."


def check_own_nics(placement: Placement) -> Iterator[Notice]:
    """Find endpoints whose names lead to one NIC, so that another goes untested."""
    if not placement.uses_rails:
        return
    owners: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for binding in placement.bindings:
        for nic in binding.devices:
            owners[binding.host, nic][binding.label] = None
    if clashes := {place: labels for place, labels in owners.items() if len(labels) > 1}:
        (_, nic), labels = next(iter(clashes.items()))
        message = f"Two ranks would use one NIC on {abridge_set(host for host, _ in clashes)}: "
        message += f"{abridge(labels)} are all {nic}."
        action = "Name each NIC once in the topology. GPUs that share a NIC share its endpoint."
        yield Notice("incomplete", "same-nic", "", message, action)


def check_affinity(placement: Placement) -> Iterator[Notice]:
    """Find GPUs that are far from their NICs, where the PCI bus may be what is measured."""
    if not placement.uses_rails:
        return
    hosts = {host.name: host for host in placement.hosts}
    misplaced, far, unknown = [], [], []
    for binding, (port, gpu, *_) in zip(placement.bindings, placement.active_ranks, strict=True):
        if not gpu or binding.nic_kind in ("ethernet", "none") or binding.shares_gpu:
            continue
        own = rail_distance(gpu, port.nics)
        if own == UNKNOWN_DISTANCE:
            unknown.append(binding.host)
        elif nearer := nearer_port(gpu, port.nics, hosts[binding.host].nics.values()):
            misplaced.append((port.endpoint, gpu.pci.bus_id, nearer.name))
        elif own == OTHER_NUMA_NODE and not binding.turn:
            far.append(port.endpoint)
    if misplaced:
        first, bus_id, nearest = misplaced[0]
        endpoints = list(dict.fromkeys(endpoint for endpoint, _, _ in misplaced))
        message = f"A GPU is not on its nearest NIC at {name_endpoints(endpoints)}: "
        message += f"{bus_id} uses {first.label}, but shares a PCIe switch with {nearest}."
        action = "Compare the topology's rails and gpus with nvidia-smi topo -m."
        yield Notice("warn", "placement", placement.topology.name, message, action)
    if far:
        names = name_endpoints(list(dict.fromkeys(far)))
        yield Notice("note", "far-nic", "", f"A GPU reaches its NIC across CPU sockets at {names}.")
    if unknown:
        message = f"Which NIC is nearest to each GPU is unknown on {abridge_set(unknown)}."
        yield Notice("note", "unknown", "", message, "Give each rail its gpus in the topology.")


def check_gpudirect(placement: Placement) -> Iterator[Notice]:
    """Find the hosts whose RDMA traffic would be copied through host memory, and say why."""
    support = {active.port.endpoint.node: _supports_gpudirect(active) for active in placement.rdma_ranks}
    without = [host for host, supported in support.items() if supported is False]
    if without and not placement.in_job:
        message = f"{without[0]} has no GPUDirect RDMA, so network traffic is copied through host memory."
        yield replace(no_gpudirect(without[0]), message=message)
    elif len(without) == len(placement.hosts):
        message = "No host has GPUDirect RDMA, so network traffic is copied through host memory."
        yield replace(no_gpudirect(placement.topology.name), kind="cluster", message=message)
    else:
        yield from map(no_gpudirect, without)
    if unknown := [host for host, supported in support.items() if supported is None]:
        message = f"GPUDirect is unknown on {abridge_set(unknown)}. A measurement will show it."
        yield Notice("note", "unknown", "", message)
    yield from _check_distances(placement, {host for host, supported in support.items() if supported})


def _supports_gpudirect(active: ActiveRank) -> bool | None:
    nic = active.port.nics[0]
    if device := active.gpu and nic.seen.get(active.gpu.uuid):
        return device.gpudirect
    # EFA's driver has a way of its own, which NCCL's log will show.
    return active.inventory.gpudirect or (None if nic.kind == "efa" else active.inventory.gpudirect)


def _check_distances(placement: Placement, hosts: set[str]) -> Iterator[Notice]:
    """Find GPUs too far from their NICs for GPUDirect, which is a fault only where peers' are not."""
    seen = [
        (binding, active.port.endpoint)
        for binding, active in zip(placement.bindings, placement.active_ranks, strict=True)
        if binding.host in hosts and active.port.nics[0].seen
    ]
    direct_rails = {endpoint.rail for binding, endpoint in seen if binding.gpudirect and not binding.turn}
    odd, alike, others = defaultdict(list), [], []
    for binding, endpoint in seen:
        if binding.gpudirect is not False:
            continue
        if binding.turn:
            others.append(endpoint)
        elif endpoint.rail in direct_rails:
            odd[endpoint.node].append(endpoint.rail)
        else:
            alike.append(endpoint)
    for host, rails in odd.items():
        message = (
            f"NCCL does not use GPUDirect RDMA on {abridge(rails)} of {host}, as it does on other hosts."
        )
        yield Notice("warn", "node", host, message, _WHY_NOT_DIRECT, cause="gpudirect")
    if alike:
        message = f"No GPU is near enough to {name_endpoints(alike)} for GPUDirect RDMA. Their flows pass "
        message += "through host memory, and are compared with their peers but not with the line rate."
        yield Notice("note", "host-memory", "", message, _WHY_NOT_DIRECT)
    if others:
        message = f"Farther GPUs also take turns at {name_endpoints(list(dict.fromkeys(others)))}. "
        message += "Their flows pass through host memory, and are compared with their peers."
        yield Notice("note", "far-gpu", "", message)


def check_node_gpus(placement: Placement) -> Iterator[Notice]:
    """Find the GPUs of one host that are unusable, not listed by NVML, or gone from the bus."""
    (host,), expected = placement.hosts, placement.expected_gpus
    if problem := host.ranks[0].gpus.problem:
        yield Notice("fail", "node", host.name, f"On {host.name}, {problem}.", _LOOK_AT_GPUS, cause="gpu")
    elif hidden := [gpu.pci.bus_id for gpu in host.gpus if not gpu.uuid]:
        message = (
            f"NVML does not list {counted(len(hidden), 'GPU')} on the bus of {host.name}: {abridge(hidden)}."
        )
        action = (
            "Run this outside any job's cgroup or container. If it did, check dmesg for the driver's error."
        )
        yield Notice("incomplete", "hidden-gpu", "", message, action)
    elif not host.gpus and expected is None:
        action = "If it is meant to have none, give --gpus 0 to check its rails alone."
        yield Notice("incomplete", "no-gpus", "", f"Found no GPU to check on {host.name}.", action)
    if expected is not None and len(host.gpus) < expected:
        message = f"{host.name} has {counted(len(host.gpus), 'GPU')}, not {expected}."
        yield Notice("fail", "node", host.name, message, _LOOK_AT_GPUS, cause="gpu")
    elif lost := [name for port in placement.ports for name in lost_gpus(host, port)]:
        message = f"{host.name} lacks the topology's GPU {abridge(dict.fromkeys(lost))}."
        yield Notice("fail", "node", host.name, message, _LOOK_AT_GPUS, cause="gpu")


def check_node_ports(placement: Placement) -> Iterator[Notice]:
    """Find the rails of one host that are down or absent, and other cards that should be up."""
    (host,), ports = placement.hosts, placement.ports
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
    down = [nic for nic in host.nics.values() if card_of(nic) not in accounted and not is_host_local(nic)]
    action = "Bring it up or, if it is meant to be down, name the rails with --topology."
    if addressed := [nic.name for nic in down if nic.address]:
        message = f"Down on {host.name}, though configured with an address: {abridge(addressed)}."
        yield Notice("fail", "missing", host.name, message, action)
    elif cards := [
        nic.name for nic in down if nic.kind != "ethernet" and (nic.model in models or not models)
    ]:
        yield Notice("warn", "missing", host.name, f"Down on {host.name}: {abridge(cards)}.", action)


def check_node_balance(placement: Placement) -> Iterator[Notice]:
    """Find a shape that no server is built in: a device that has left the bus leaves no other trace."""
    (host,), ports = placement.hosts, placement.ports
    counted_rails = placement.rails_named and all(is_numbered(port.endpoint) for port in ports)
    if placement.rails_named and placement.expected_gpus and not counted_rails:
        return  # every device is named or counted, so the other checks find one that is gone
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


def _ports(placement: Placement) -> list[HostPort]:
    """Return the endpoints that have a rank and working NICs, once each."""
    ports = {active.port.endpoint.label: active.port for active in placement.active_ranks}
    return [port for label, port in ports.items() if port.nics and label not in placement.out_of_service]
