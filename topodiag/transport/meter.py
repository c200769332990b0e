"""Measure one device of this host in a worker of its own, while its PCIe links are read.

These measurements only explain others, so nothing here raises: a meter that fails keeps the reason, and
measures no more.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from topodiag.control.deadline import Deadline
from topodiag.probe.gpus import Gpu, read_gpu_link, read_slowdown
from topodiag.probe.nics import RDMA_CLASS
from topodiag.probe.sysfs import PCI_DEVICES, Pci, find_root, read_pci
from topodiag.transport.worker import Worker

NIC_ENGINE = "topodiag.transport.host_legs:HostLegs"
GPU_ENGINE = "topodiag.transport.gpu.host_copy:HostCopy"
LOAD_S = 0.3
_READ_EVERY_S = 0.05


class Reading(NamedTuple):
    """A device's rate, and its state under that load."""

    gbytes_per_s: float
    pci: Pci | None
    slowdown: str | None = None


class Meter:
    """A worker that starts loading its libraries at once."""

    def __init__(self, engine: str, cpus: Sequence[int], **variables: str) -> None:
        self.problem: str | None = None
        self._worker: Worker | None = None
        try:
            self._worker = Worker(engine, {**os.environ, **variables}, cpus)
        except OSError as error:
            self.problem = str(error)

    def call(self, method: str, timeout_s: float, *args: Any) -> Any:
        """Return the result of one of the engine's methods; None if it or an earlier one failed."""
        try:
            return self._worker.call(method, Deadline(timeout_s), *args) if self._worker else None
        except Exception as error:
            self.problem = str(error).strip().rpartition("\n")[2]
            self.close()
            return None

    def close(self) -> None:
        """End the worker, whatever it is doing."""
        if self._worker:
            self._worker.kill(wait=False)
        self._worker = None

    def _under_load(self, timeout_s: float, look: Callable[[], Pci | None], *args: Any) -> Reading | None:
        """Measure, and keep the best state of the links: one that ever ran at full speed is healthy."""
        seen: list[Pci | None] = []
        done = threading.Event()

        def watch() -> None:
            with suppress(Exception):
                while not done.wait(_READ_EVERY_S):
                    seen.append(look())

        threading.Thread(target=watch, daemon=True).start()
        rate = self.call("measure", timeout_s, LOAD_S, *args)
        done.set()
        return Reading(rate, max(filter(None, seen), key=_soundness, default=None)) if rate else None


def _soundness(pci: Pci) -> tuple[float, int]:
    return pci.link.gt_per_s * pci.link.lanes if pci.link else 0, -len(pci.reduced_above)


class NicMeter(Meter):
    """An endpoint's RDMA ports."""

    def __init__(self, nics: Sequence[str], cpus: Sequence[int]) -> None:
        super().__init__(NIC_ENGINE, cpus)
        self._nics = nics

    def read(self, timeout_s: float) -> Reading | None:
        """Run them in loopback."""
        card = find_root() / RDMA_CLASS / self._nics[0].partition(":")[0] / "device"
        return self._under_load(timeout_s, lambda: read_pci(card), self._nics)


class GpuMeter(Meter):
    """A GPU."""

    def __init__(self, uuid: str, bus_id: str, cpus: Sequence[int]) -> None:
        super().__init__(GPU_ENGINE, cpus, CUDA_VISIBLE_DEVICES=uuid)
        self._gpu = Gpu(Pci(bus_id), uuid)

    def read(self, timeout_s: float) -> Reading | None:
        """Copy to and from host memory."""
        reading = self._under_load(timeout_s, self._look)
        return reading and reading._replace(slowdown=read_slowdown(self._gpu.uuid))

    def _look(self) -> Pci:
        pci = read_pci(find_root() / PCI_DEVICES / self._gpu.pci.bus_id) or self._gpu.pci
        return pci if pci.link else pci._replace(link=read_gpu_link(self._gpu))
