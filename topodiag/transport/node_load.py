"""`preflight --node --load`: each rail in loopback and each GPU against host memory, one at a time."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from topodiag.probe.gpus import Gpu
from topodiag.probe.inventory import Inventory
from topodiag.probe.limits import expand_cpus
from topodiag.probe.load_checks import laggards
from topodiag.probe.place import Placement
from topodiag.probe.sysfs import Pci, link_gbytes_per_s
from topodiag.transport.meter import GpuMeter, NicMeter, Reading

_LONGEST_S = 25.0
"""For a host where CUDA starts slowly, or a device hangs."""
_OPEN_S, _DEVICE_S = 15.0, 3.0


def measure_node(placement: Placement) -> Inventory:
    """Return the host's inventory with each device's rate, and with its links as they were under load."""
    inventory, end = placement.hosts[0].ranks[0], time.monotonic() + _LONGEST_S
    rails = [nic for rank in placement.active_ranks for nic in rank.port.nics if nic.kind == "rdma"]
    meters: dict[str, NicMeter | GpuMeter] = {}
    readings: dict[str, Reading] = {}

    def read(name: str) -> None:
        reading = meters[name].read(min(_DEVICE_S, max(0.0, end - time.monotonic())))
        if reading and reading.gbytes_per_s > (readings[name].gbytes_per_s if name in readings else 0):
            readings[name] = reading

    with ExitStack() as stack:
        for name, nic in {nic.name: nic for nic in rails}.items():
            meters[name] = stack.enter_context(closing(NicMeter([name], _cpus_near(nic.pci))))
        for gpu in inventory.gpus.visible:
            meter = GpuMeter(gpu.uuid or "", gpu.pci.bus_id, _cpus_near(gpu.pci))
            meters[gpu.pci.bus_id] = stack.enter_context(closing(meter))
        with ThreadPoolExecutor(len(meters) + 1) as pool:
            for each in meters.values():
                pool.submit(each.call, "open", _OPEN_S)
        for name in meters:
            read(name)
        for name in laggards(_with_readings(inventory, readings)):  # one slow sample accuses nobody
            read(name)
    problems = {name: meter.problem or "" for name, meter in meters.items() if name not in readings}
    return _with_readings(inventory, readings)._replace(unloaded=problems)


def _cpus_near(pci: Pci | None) -> tuple[int, ...]:
    return expand_cpus(pci.cpulist) if pci else ()


def _with_readings(inventory: Inventory, readings: Mapping[str, Reading]) -> Inventory:
    nics = tuple(
        nic._replace(pci=seen.pci) if (seen := readings.get(nic.name)) and seen.pci else nic
        for nic in inventory.nics
    )
    gpus = tuple(_under_load(gpu, readings.get(gpu.pci.bus_id)) for gpu in inventory.gpus.visible)
    rates = {name: reading.gbytes_per_s for name, reading in readings.items()}
    return inventory._replace(nics=nics, gpus=inventory.gpus._replace(visible=gpus), loaded=rates)


def _under_load(gpu: Gpu, reading: Reading | None) -> Gpu:
    if not reading:
        return gpu
    gpu, link = gpu._replace(slowdown=reading.slowdown), reading.pci.link if reading.pci else None
    if not reading.pci or not link:
        return gpu
    # Only a Grace GPU's copies can outrun its PCIe link, whatever NVML says of it: they take NVLink.
    if reading.gbytes_per_s > link_gbytes_per_s(link.gt_per_s, link.lanes):
        return gpu._replace(c2c=True)
    return gpu._replace(pci=reading.pci, busy=True, asleep=False)
