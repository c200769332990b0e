"""Host checks of the hardware: GPUs, ports, PCIe links, and the way from each GPU to its NIC."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from topodiag.hostrange import abridge
from topodiag.journal.notice import Level, Notice
from topodiag.probe.endpoints import HostPort
from topodiag.probe.gpus import Gpu
from topodiag.probe.hosts import commonest, name_hosts
from topodiag.probe.nics import Nic
from topodiag.probe.notices import fold_faults, merge_findings, name_endpoints
from topodiag.probe.place import Placement
from topodiag.probe.sysfs import Link
from topodiag.probe.telemetry import RESEAT_CARD, describe_link, judge_gpu_link, starves
from topodiag.units import format_line_rate

# Names for one rate differ by their line coding (56G and 54.5G); real steps are a fifth or more.
_SAME_RATE = 0.9
_RESEAT_CABLE = "Reseat or replace the cable, and check the switch port's settings and the topology's speed."
_Fault = tuple[Link, Level, str]
_Slots = Mapping[str | None, tuple[float, int]]
"""By model of GPU, the speed and width that most of their links can reach."""


def _ports(placement: Placement) -> list[HostPort]:
    """Return the endpoints that have a rank and working NICs, once each."""
    ports = {active.port.endpoint.label: active.port for active in placement.active_ranks}
    return [o for label, o in ports.items() if o.nics and label not in placement.out_of_service]


def _fold(faults: list[Notice], placement: Placement) -> list[Notice]:
    endpoints = list(dict.fromkeys(active.port.endpoint for active in placement.active_ranks))
    return fold_faults(merge_findings(faults), endpoints, placement.topology.name)


def check_rates(placement: Placement) -> Iterator[Notice]:
    """Compare each port's rate and width with the topology's, or else with those of its peers."""
    faults, faster, unknown = [], [], []
    for port in _ports(placement):
        rates, expected = [nic.gbytes_per_s or 0 for nic in port.nics], port.gbytes_per_s
        narrow = next((nic for nic in port.nics if _is_narrow(nic, port.lanes)), None)
        label, names = port.endpoint.label, "+".join(nic.name for nic in port.nics)
        if bond := next((nic.bond for nic in port.nics if nic.bond and nic.bond.down), None):
            message = f"{names} is a bond of {len(bond.members)} ports, and {abridge(bond.down)} is down."
            faults.append(Notice("fail", "degraded", label, message, _RESEAT_CABLE))
        elif all(rates) and expected and sum(rates) < _SAME_RATE * expected:
            width = f" ({port.nics[0].lanes}X)" if len(rates) == 1 and port.nics[0].lanes else ""
            message = f"{names} runs at {format_line_rate(sum(rates))}{width}, "
            message += f"not {format_line_rate(expected)}."
            faults.append(Notice("fail", "degraded", label, message, _RESEAT_CABLE))
        elif narrow:
            message = f"{narrow.name} has trained to {narrow.lanes}X, under its full width."
            faults.append(Notice("warn" if expected else "fail", "degraded", label, message, _RESEAT_CABLE))
        elif not all(rates):
            unknown.append(port.endpoint.node)
        elif expected and _SAME_RATE * sum(rates) > expected:
            faster.append(port.endpoint)
    yield from _fold(faults, placement)
    if faster:
        message = f"The ports of {name_endpoints(faster)} are faster than the topology says."
        yield Notice("note", "faster-port", "", message, "Correct its speed, or slow links may pass.")
    if unknown:
        message = f"Port rates are unknown on {name_hosts(unknown)}: the NICs are virtual, or do not say."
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
            faults.setdefault(place, Notice(level, "degraded", label, message, RESEAT_CARD))
        if any(nic.pci and not nic.pci.link for nic in port.nics) or (gpu and not gpu.pci.link):
            unknown.append(node)
        if gpu and (own := gpu.pci.link) and gpu.saves_power and own.gt_per_s < own.max_gt_per_s:
            idle.append(node)
    yield from _fold(list(faults.values()), placement)
    if unknown:
        yield Notice("note", "unknown", "", f"Some PCIe links are unknown on {name_hosts(unknown)}.")
    if idle:
        message = f"Idle GPUs on {name_hosts(idle)} save power, so their PCIe speed shows only under load."
        yield Notice("note", "unknown", "", message)


def _find_pcie_faults(port: HostPort, gpu: Gpu | None, usual_slots: _Slots) -> Iterator[_Fault]:
    places = {nic.name: nic.pci for nic in port.nics}
    for nic in port.nics:
        if nic.pci and nic.pci.link:
            yield from _judge_nic(nic, nic.pci.link)
    if gpu:
        # A bridge on the GPU's own board slows down with it.
        narrow = tuple(link for link in gpu.pci.reduced_above if link.lanes < link.max_lanes)
        places[f"GPU {gpu.pci.bus_id}"] = gpu.pci._replace(reduced_above=narrow)
        yield from _judge_gpu(gpu, gpu.pci.link, port.gbytes_per_s, usual_slots) if gpu.pci.link else ()
    for name, pci in places.items():
        # Only a warning: traffic between a GPU and a NIC behind one switch does not cross these.
        for link in pci.reduced_above if pci else ():
            yield link, "warn", describe_link(link, f"the switch {link.bus_id}, above {name},")


def _judge_nic(nic: Nic, link: Link) -> Iterator[_Fault]:
    bypassed = any(device.data_direct for device in nic.seen.values())
    too_slow = not bypassed and starves(link.gt_per_s, link.lanes, nic.gbytes_per_s)
    if link.is_reduced and (too_slow or link.slot_known or link.lanes < link.max_lanes):
        yield link, "fail" if too_slow else "warn", describe_link(link, nic.name)
    elif too_slow and nic.gbytes_per_s:
        yield link, "warn", _describe_slot(nic.name, link.gt_per_s, link.lanes, nic.gbytes_per_s)


def _judge_gpu(gpu: Gpu, link: Link, gbytes_per_s: float | None, usual_slots: _Slots) -> Iterator[_Fault]:
    slot = link.max_gt_per_s, link.max_lanes
    if level := judge_gpu_link(gpu, gbytes_per_s):
        yield link, level, describe_link(link, f"GPU {link.bus_id}")
    # Only beside its peers: a Grace GPU has one lane, and its bytes take another way.
    elif gbytes_per_s and starves(*slot, gbytes_per_s) and not starves(*usual_slots[gpu.model], gbytes_per_s):
        yield link, "warn", _describe_slot(f"GPU {link.bus_id}", *slot, gbytes_per_s)


def _usual_gpu_slots(placement: Placement) -> _Slots:
    slots = defaultdict(list)
    for _, gpu, *_ in placement.active_ranks:
        if gpu and (link := gpu.pci.link):
            slots[gpu.model].append((link.max_gt_per_s, link.max_lanes))
    return {model: commonest(own) for model, own in slots.items()}


def _describe_slot(owner: str, gt_per_s: float, lanes: int, gbytes_per_s: float) -> str:
    rate = format_line_rate(gbytes_per_s)
    return f"The PCIe slot of {owner}, {gt_per_s:g} GT/s x{lanes}, cannot carry {rate}."
