"""The GPUs that this process may use, from NVML, and those that it may not."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from topodiag.probe.hardware import nvml
from topodiag.probe.hardware.pci import Link, Pci, normal_bus_id, read_pci
from topodiag.probe.hardware.sysfs import driver_of, exists, find_root, list_names, read_int

_DEVICES = "sys/bus/pci/devices"
_NVIDIA = 0x10DE
_VGA_CLASS, _3D_CLASS = 0x0300, 0x0302
_GT_PER_S = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".singularity.d")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES")


class Gpu(NamedTuple):
    """A GPU. One that is not ours has a place on the bus and nothing else."""

    pci: Pci
    uuid: str | None = None
    model: str | None = None
    firmware: str | None = None
    busy: bool = False
    """An idle GPU slows its PCIe link to save power."""
    asleep: bool = False
    """In a low performance state it may narrow the link too."""
    problem: str | None = None

    @property
    def saves_power(self) -> bool:
        """Tell whether its link may be slow on purpose."""
        return self.asleep or not self.busy


class Gpus(NamedTuple):
    """What one process finds."""

    visible: tuple[Gpu, ...] = ()
    others: tuple[Gpu, ...] = ()
    """On the bus, but kept from this process by the scheduler, a container or a variable."""
    problem: str | None = None
    """Why GPUs that are meant for this process cannot be used."""
    driver: str | None = None
    reachable: tuple[str, ...] = ()
    """The bus ids of those that it could open: a variable only hides a GPU, but a cgroup bars it."""


def read_gpus(root: Path, environ: Mapping[str, str]) -> Gpus:
    """Find the GPUs, without starting CUDA."""
    on_bus = _find_on_bus(root)
    wanted = environ.get("CUDA_VISIBLE_DEVICES")
    try:
        library = nvml.library()
    except nvml.Unavailable as error:
        ours = wanted not in ("", "-1") and _meant_for_us(root, environ, on_bus)
        return Gpus((), _bare(root, on_bus), f"NVML does not start ({error})" if ours else None)
    listed = _list_gpus(library, root)
    visible = listed if wanted is None else _select(listed, wanted)
    problem = next((gpu.problem for gpu in visible if gpu.problem), None)
    if (wanted or "").startswith("MIG-"):
        problem = "CUDA_VISIBLE_DEVICES names a MIG instance, which NCCL cannot use"
    others = {gpu.pci.bus_id: Gpu(gpu.pci) for gpu in listed if gpu.uuid}
    # A sandbox's sysfs may use other bus ids than NVML, and must not double the count.
    if others.keys() <= set(on_bus):
        others |= {gpu.pci.bus_id: gpu for gpu in _bare(root, [b for b in on_bus if b not in others])}
    for gpu in visible:
        others.pop(gpu.pci.bus_id, None)
    usable = tuple(gpu for gpu in visible if not gpu.problem)
    driver = nvml.ask(library.nvmlSystemGetDriverVersion)
    return Gpus(usable, tuple(others.values()), problem, driver, tuple(gpu.pci.bus_id for gpu in listed))


def count_device_files(root: Path) -> int:
    """Return how many GPUs have a file in /dev. It costs far less than starting NVML."""
    return sum(bool(re.fullmatch(r"nvidia\d+", name)) for name in list_names(root / "dev"))


def read_gpu_link(gpu: Gpu) -> Link | None:
    """Return the PCIe link of a visible GPU, as it is now."""
    pci = read_pci(find_root() / _DEVICES / gpu.pci.bus_id)
    if pci and pci.link:
        return pci.link
    library = nvml.library()
    handle = nvml.ask(library.nvmlDeviceGetHandleByUUID, gpu.uuid)
    return None if handle is None else _ask_link(library, handle, gpu.pci.bus_id)


def _find_on_bus(root: Path) -> list[str]:
    """Return the bus ids of NVIDIA's GPUs, less desktop cards and those lent to virtual machines."""
    found = []
    for bus_id in list_names(root / _DEVICES):
        device = root / _DEVICES / bus_id
        if read_int(device / "vendor", 16) == _NVIDIA:
            kind, driver = (read_int(device / "class", 16) or 0) >> 8, driver_of(device)
            if (kind == _3D_CLASS and driver != "vfio-pci") or (kind == _VGA_CLASS and driver == "nvidia"):
                found.append(bus_id)
    return found


def _bare(root: Path, bus_ids: Sequence[str]) -> tuple[Gpu, ...]:
    places = (read_pci(root / _DEVICES / bus_id) for bus_id in bus_ids)
    return tuple(Gpu(pci._replace(link=None, reduced_above=())) for pci in places if pci)


def _meant_for_us(root: Path, environ: Mapping[str, str], on_bus: Sequence[str]) -> bool:
    """Tell a broken driver from a container, whose sysfs also shows the GPUs that it was not given."""
    if count_device_files(root):
        return True
    contained = any(exists(root / file) for file in _CONTAINER_FILES)
    return bool(on_bus) and not contained and not any(name in environ for name in _CONTAINER_VARIABLES)


def _list_gpus(library: Any, root: Path) -> list[Gpu]:
    """Return the GPUs that this process's cgroup allows, in the order that CUDA numbers them."""
    gpus = []
    for index in range(nvml.ask(library.nvmlDeviceGetCount) or 0):
        try:
            gpus.append(_describe(library, library.nvmlDeviceGetHandleByIndex(index), root))
        except library.NVMLError as error:
            if error.value != library.NVML_ERROR_NO_PERMISSION:
                gpus.append(Gpu(Pci(""), problem=f"a GPU does not answer ({error})"))
    return gpus


def _describe(library: Any, handle: Any, root: Path) -> Gpu:
    uuid = library.nvmlDeviceGetUUID(handle)
    place = nvml.ask(library.nvmlDeviceGetPciInfo, handle)
    bus_id = (place and normal_bus_id(place.busId)) or uuid
    pci = read_pci(root / _DEVICES / bus_id) or Pci(bus_id)
    load = nvml.ask(library.nvmlDeviceGetUtilizationRates, handle)
    state = nvml.ask(library.nvmlDeviceGetPerformanceState, handle)
    return Gpu(
        pci=pci if pci.link else pci._replace(link=_ask_link(library, handle, bus_id)),
        uuid=uuid,
        model=nvml.ask(library.nvmlDeviceGetName, handle),
        firmware=nvml.ask(library.nvmlDeviceGetVbiosVersion, handle),
        busy=bool(load and load.gpu),
        asleep=state is None or state > library.NVML_PSTATE_2,
        problem=_find_problem(library, handle),
    )


def _ask_link(library: Any, handle: Any, bus_id: str) -> Link | None:
    """Return the link as the GPU sees it. NVML's maxima already allow for the slot."""
    speed = _GT_PER_S.get(nvml.ask(library.nvmlDeviceGetCurrPcieLinkGeneration, handle))
    best = _GT_PER_S.get(nvml.ask(library.nvmlDeviceGetMaxPcieLinkGeneration, handle))
    lanes = nvml.ask(library.nvmlDeviceGetCurrPcieLinkWidth, handle)
    most = nvml.ask(library.nvmlDeviceGetMaxPcieLinkWidth, handle)
    return Link(bus_id, speed, lanes, best, most) if speed and best and lanes and most else None


def _find_problem(library: Any, handle: Any) -> str | None:
    mig = nvml.ask(library.nvmlDeviceGetMigMode, handle)
    if mig and mig[0] == library.NVML_DEVICE_MIG_ENABLE:
        return "a GPU is in MIG mode, which NCCL cannot use"
    if nvml.ask(library.nvmlDeviceGetComputeMode, handle) == library.NVML_COMPUTEMODE_PROHIBITED:
        return "a GPU's compute mode is Prohibited"
    return None


def _select(gpus: Sequence[Gpu], wanted: str) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: indices or starts of UUIDs, up to the first bad entry."""
    chosen: list[Gpu] = []
    for entry in map(str.strip, wanted.split(",")):
        if entry.isdecimal():
            matches = list(gpus[int(entry) : int(entry) + 1])
        else:
            matches = [g for g in gpus if entry.startswith("GPU-") and (g.uuid or "").startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen
