"""Host checks of the rates that `preflight --node --load` measured, each against like devices of its host."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator

from topodiag.core.causes import CAUSES
from topodiag.hostrange import abridge
from topodiag.journal.records import Level, Notice
from topodiag.probe.inventory import Inventory
from topodiag.probe.place import Placement
from topodiag.topology.model import Marks, RootCause

_MARKS = Marks()


def laggards(inventory: Inventory) -> dict[str, float]:
    """Return the devices that were clearly slower than those of their model, with the rate of those.

    A NIC that can fill its port is none of them.
    """
    sorts: dict[str, object] = {nic.name: (nic.model, nic.gbytes_per_s) for nic in inventory.nics}
    sorts |= {gpu.pci.bus_id: gpu.model for gpu in inventory.gpus.visible}
    alike = defaultdict(list)
    for name, rate in inventory.loaded.items():
        alike[sorts[name]].append(rate)
    usual = {name: statistics.median_high(alike[sorts[name]]) for name in inventory.loaded}
    enough = {nic.name: _MARKS.peer_warn * nic.gbytes_per_s for nic in inventory.nics if nic.gbytes_per_s}
    return {
        name: usual[name]
        for name, rate in inventory.loaded.items()
        if rate < min(_MARKS.peer_fail * usual[name], enough.get(name, math.inf))
    }


def check_loopback(placement: Placement) -> Iterator[Notice]:
    """Find the NICs that are slow with no cable in their path."""
    inventory = placement.hosts[0].ranks[0]
    slow = laggards(inventory)
    for port in placement.ports:
        for nic in (nic for nic in port.nics if nic.name in slow):
            rate, links = (
                inventory.loaded[nic.name],
                (nic.pci.link, *nic.pci.reduced_above) if nic.pci else (),
            )
            cause: RootCause = "pcie" if any(link and link.is_reduced for link in links) else "nic"
            message = f"{nic.name} carries {rate:.3g} GB/s in loopback, and its peers {slow[nic.name]:.3g}."
            level, label = _level(rate, nic.gbytes_per_s), port.endpoint.label
            yield Notice(level, "degraded", label, message, CAUSES[cause].fix, cause=cause)
    yield from _unmeasured(inventory, {nic.name for nic in inventory.nics})


def check_gpu_copies(placement: Placement) -> Iterator[Notice]:
    """Find the GPUs that are slow to and from host memory."""
    (host,), inventory = placement.hosts, placement.hosts[0].ranks[0]
    slow = laggards(inventory)
    ports = {rank.gpu.uuid: rank.port for rank in placement.active_ranks if rank.gpu}
    for gpu in (gpu for gpu in inventory.gpus.visible if gpu.pci.bus_id in slow):
        rate, usual = inventory.loaded[gpu.pci.bus_id], slow[gpu.pci.bus_id]
        cause: RootCause = "gpu" if gpu.slowdown or gpu.c2c else "pcie"
        message = (
            f"GPU {gpu.pci.bus_id} copies {rate:.3g} GB/s against host memory, and its peers {usual:.3g}."
        )
        port = ports.get(gpu.uuid)
        kind, target = ("degraded", port.endpoint.label) if port else ("node", host.name)
        level = _level(rate, port.gbytes_per_s if port else None)
        yield Notice(level, kind, target, message, CAUSES[cause].fix, cause=cause)
    yield from _unmeasured(inventory, {gpu.pci.bus_id for gpu in inventory.gpus.visible})


def _level(gbytes_per_s: float, line_gbytes_per_s: float | None) -> Level:
    return "fail" if gbytes_per_s < _MARKS.line_fail * (line_gbytes_per_s or 0) else "warn"


def _unmeasured(inventory: Inventory, devices: Collection[str]) -> Iterator[Notice]:
    by_problem = defaultdict(list)
    for name in (name for name in inventory.unloaded if name in devices):
        by_problem[inventory.unloaded[name].replace(name, "it").rstrip(".")].append(name)
    for problem, names in by_problem.items():
        yield Notice("note", "unknown", "", f"{abridge(names)} could not be measured: {problem}.")


def nic_rates(placement: Placement) -> str:
    """Return the NICs' figures for their row; nothing if there are none."""
    inventory = placement.hosts[0].ranks[0]
    return _span([inventory.loaded[nic.name] for nic in inventory.nics if nic.name in inventory.loaded])


def gpu_rates(placement: Placement) -> str:
    """Return the GPUs' figures for their row; nothing if there are none."""
    inventory = placement.hosts[0].ranks[0]
    bus_ids = (gpu.pci.bus_id for gpu in inventory.gpus.visible)
    return _span([inventory.loaded[bus_id] for bus_id in bus_ids if bus_id in inventory.loaded])


def _span(rates: list[float]) -> str:
    if len(rates) < 2:
        return "".join(f"{rate:.3g} GB/s, with no peer to compare" for rate in rates)
    return f"{min(rates):.3g} to {max(rates):.3g} GB/s"
