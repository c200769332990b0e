"""The host's GPUs, from NVML and the PCI bus. Nothing here starts CUDA."""

import ctypes
import re
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from topodiag.probe.sysfs import (
    PCI_DEVICES,
    Link,
    Pci,
    driver_of,
    exists,
    find_root,
    list_names,
    normal_bus_id,
    read_int,
    read_pci,
)

_NVIDIA = 0x10DE
_VGA_CLASS, _3D_CLASS = 0x0300, 0x0302
_GT_PER_S = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".singularity.d")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES")
_NVLINK_ERRORS = {"replay": 0, "recovery": 1, "crc_flit": 2, "crc_data": 3}
"""By NVML's nvmlNvLinkErrorCounter_t."""
_NVLINK5_ERRORS = {"rcv_errors": 208, "link_integrity_errors": 211, "recovery": 215}
"""By NVML's field ids: from NVLink 5, the counters above are not kept."""
_FABRIC_INFO = struct.Struct("16sIIB3x")
"""nvmlGpuFabricInfo_t. pynvml's class for it has changed the names and types of its fields."""
FABRIC_NOT_STARTED, FABRIC_JOINED = "not started", "completed"
_FABRIC_STATES = {1: FABRIC_NOT_STARTED, 2: "in progress", 3: FABRIC_JOINED}
"""By nvmlGpuFabricState_t. 0 is a GPU without NVLink switches."""
_SLOWDOWNS = {0x40: "HW Thermal Slowdown", 0x80: "HW Power Brake Slowdown", 0x08: "HW Slowdown"}
"""By bit of NVML's clock event reasons, in nvidia-smi's words. Each of the first two sets the third too."""
_CLOCK_CHANGE_S = 0.05
_C2C_LINK_COUNT = 170
"""A field id of NVML's."""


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
    nvlinks: int | None = None
    """How many are up. Like the fields below, None where NVML does not say."""
    fabric: str | None = None
    """How far it has come in joining the NVLink switches' fabric."""
    clique: tuple[str, int] | None = None
    """The cluster UUID and clique id of a fabric that spans hosts."""
    uncorrected: int | None = None
    """Memory errors since the driver was loaded."""
    remap: Literal["none", "pending", "failed"] | None = None
    slowdown: str | None = None
    """Why its hardware has cut its clocks; empty if it has not."""
    c2c: bool = False
    """NVLink joins it to a Grace CPU, so its PCIe link may stay idle while it works."""

    @property
    def saves_power(self) -> bool:
        """Tell whether its link may be slow on purpose."""
        return self.asleep or self.c2c or not self.busy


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


class Unavailable(Exception):
    """NVML did not start. The text is its own reason."""


def read_gpus(root: Path, environ: Mapping[str, str]) -> Gpus:
    """Find the GPUs, without starting CUDA."""
    on_bus = _find_on_bus(root)
    wanted = environ.get("CUDA_VISIBLE_DEVICES")
    try:
        nvml = library()
    except Unavailable as error:
        ours = wanted not in ("", "-1") and _meant_for_us(root, environ, on_bus)
        return Gpus((), _not_ours(root, on_bus), f"NVML does not start ({error})" if ours else None)
    listed = _list_gpus(nvml, root)
    visible = listed if wanted is None else _select(listed, wanted)
    problem = next((gpu.problem for gpu in visible if gpu.problem), None)
    if (wanted or "").startswith("MIG-"):
        problem = "CUDA_VISIBLE_DEVICES names a MIG instance, which NCCL cannot use"
    others = {gpu.pci.bus_id: Gpu(gpu.pci) for gpu in listed if gpu.uuid}
    # A sandbox's sysfs may use other bus ids than NVML, and must not double the count.
    if others.keys() <= set(on_bus):
        others |= {gpu.pci.bus_id: gpu for gpu in _not_ours(root, [b for b in on_bus if b not in others])}
    for gpu in visible:
        others.pop(gpu.pci.bus_id, None)
    usable = tuple(gpu for gpu in visible if not gpu.problem)
    driver = _ask(nvml.nvmlSystemGetDriverVersion)
    return Gpus(usable, tuple(others.values()), problem, driver, tuple(gpu.pci.bus_id for gpu in listed))


def count_device_files(root: Path) -> int:
    """Return how many GPUs have a file in /dev. It costs far less than starting NVML."""
    return sum(bool(re.fullmatch(r"nvidia\d+", name)) for name in list_names(root / "dev"))


def read_gpu_link(gpu: Gpu) -> Link | None:
    """Return the PCIe link of a visible GPU, as it is now; None if its work need not load that link."""
    if gpu.c2c:
        return None
    pci = read_pci(find_root() / PCI_DEVICES / gpu.pci.bus_id)
    if pci and pci.link:
        return pci.link
    nvml = library()
    handle = _ask(nvml.nvmlDeviceGetHandleByUUID, gpu.uuid)
    return None if handle is None else _ask_link(nvml, handle, gpu.pci.bus_id)


def read_gpu_errors(uuid: str | None) -> dict[str, int]:
    """Return a GPU's PCIe and NVLink error counts, each summed over its links."""
    counts: dict[str, int] = {}
    if (handle := _find_gpu(uuid)) is not None:
        for name, count in _gpu_errors(library(), handle):
            if count is not None:
                counts[name] = counts.get(name, 0) + count
    return counts


def read_celsius(uuid: str | None) -> float | None:
    """Return a GPU's temperature."""
    if (handle := _find_gpu(uuid)) is None:
        return None
    nvml = library()
    celsius = _ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
    return None if celsius is None else float(celsius)


def read_slowdown(uuid: str | None) -> str | None:
    """Return why a GPU's hardware is cutting its clocks now; an empty text if it is not."""
    return None if (handle := _find_gpu(uuid)) is None else _ask_slowdown(library(), handle)


def is_shareable(uuid: str) -> bool:
    """Tell whether several processes may have a GPU open at once."""
    if (handle := _find_gpu(uuid)) is None:
        return False
    nvml = library()
    return bool(_ask(nvml.nvmlDeviceGetComputeMode, handle) == nvml.NVML_COMPUTEMODE_DEFAULT)


def _find_gpu(uuid: str | None) -> Any:
    try:
        return _ask(library().nvmlDeviceGetHandleByUUID, uuid) if uuid else None
    except Unavailable:
        return None


def _gpu_errors(nvml: Any, handle: Any) -> Iterator[tuple[str, int | None]]:
    yield "gpu pcie_replay", _ask(nvml.nvmlDeviceGetPcieReplayCounter, handle)
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        # A link that has just gone down is the one whose counts matter, so only absent ones are skipped.
        if _ask(nvml.nvmlDeviceGetNvLinkState, handle, link) is None:
            continue
        read = nvml.nvmlDeviceGetNvLinkErrorCounter
        counts = {name: _ask(read, handle, link, counter) for name, counter in _NVLINK_ERRORS.items()}
        if all(count is None for count in counts.values()):
            counts = _nvlink5_errors(nvml, handle, link)
        yield from ((f"nvlink {name}", count) for name, count in counts.items())


def _nvlink5_errors(nvml: Any, handle: Any, link: int) -> dict[str, int]:
    fields = [(field, link) for field in _NVLINK5_ERRORS.values()]
    answers = _ask(nvml.nvmlDeviceGetFieldValues, handle, fields) or ()
    return {n: a.value.ullVal for n, a in zip(_NVLINK5_ERRORS, answers, strict=False) if a.nvmlReturn == 0}


def _find_on_bus(root: Path) -> list[str]:
    """Return the bus ids of NVIDIA's GPUs, less desktop cards and those lent to virtual machines."""
    found = []
    for bus_id in list_names(root / PCI_DEVICES):
        device = root / PCI_DEVICES / bus_id
        if read_int(device / "vendor", 16) == _NVIDIA:
            kind, driver = (read_int(device / "class", 16) or 0) >> 8, driver_of(device)
            if (kind == _3D_CLASS and driver != "vfio-pci") or (kind == _VGA_CLASS and driver == "nvidia"):
                found.append(bus_id)
    return found


def _not_ours(root: Path, bus_ids: Sequence[str]) -> tuple[Gpu, ...]:
    places = (read_pci(root / PCI_DEVICES / bus_id) for bus_id in bus_ids)
    return tuple(Gpu(pci._replace(link=None, reduced_above=())) for pci in places if pci)


def _meant_for_us(root: Path, environ: Mapping[str, str], on_bus: Sequence[str]) -> bool:
    """Tell a broken driver from a container, whose sysfs also shows the GPUs that it was not given."""
    if count_device_files(root):
        return True
    contained = any(exists(root / file) for file in _CONTAINER_FILES)
    return bool(on_bus) and not contained and not any(name in environ for name in _CONTAINER_VARIABLES)


def _list_gpus(nvml: Any, root: Path) -> list[Gpu]:
    """Return the GPUs that this process's cgroup allows, in the order that CUDA numbers them."""
    gpus = []
    for index in range(_ask(nvml.nvmlDeviceGetCount) or 0):
        try:
            gpus.append(_describe(nvml, nvml.nvmlDeviceGetHandleByIndex(index), root))
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                gpus.append(Gpu(Pci(""), problem=f"a GPU does not answer ({error})"))
    return gpus


def _describe(nvml: Any, handle: Any, root: Path) -> Gpu:
    uuid = nvml.nvmlDeviceGetUUID(handle)
    place = _ask(nvml.nvmlDeviceGetPciInfo, handle)
    bus_id = (place and normal_bus_id(place.busId)) or uuid
    pci = read_pci(root / PCI_DEVICES / bus_id) or Pci(bus_id)
    load = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    state = _ask(nvml.nvmlDeviceGetPerformanceState, handle)
    links = [_ask(nvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(nvml.NVML_NVLINK_MAX_LINKS)]
    fabric, clique = _ask_fabric(nvml, handle)
    since_load = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    return Gpu(
        pci=pci if pci.link else pci._replace(link=_ask_link(nvml, handle, bus_id)),
        uuid=uuid,
        model=_ask(nvml.nvmlDeviceGetName, handle),
        firmware=_ask(nvml.nvmlDeviceGetVbiosVersion, handle),
        busy=bool(load and load.gpu),
        asleep=state is None or state > nvml.NVML_PSTATE_2,
        problem=_find_problem(nvml, handle),
        nvlinks=sum(map(bool, links)) if any(link is not None for link in links) else None,
        fabric=fabric,
        clique=clique,
        uncorrected=_ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *since_load),
        remap=_ask_remap(nvml, handle),
        slowdown=_ask_slowdown(nvml, handle),
        c2c=_has_c2c(nvml, handle),
    )


def _has_c2c(nvml: Any, handle: Any) -> bool:
    answers = _ask(nvml.nvmlDeviceGetFieldValues, handle, [(_C2C_LINK_COUNT, 0)]) or ()
    return any(answer.nvmlReturn == 0 and answer.value.uiVal for answer in answers)


def _ask_fabric(nvml: Any, handle: Any) -> tuple[str | None, tuple[str, int] | None]:
    info = ctypes.create_string_buffer(_FABRIC_INFO.size)
    _ask(nvml.nvmlDeviceGetGpuFabricInfo, handle, info)  # a failure leaves it all 0
    uuid, status, clique, number = _FABRIC_INFO.unpack(info.raw)
    if (state := _FABRIC_STATES.get(number)) != FABRIC_JOINED:
        return state, None
    if status:
        return f"it failed with NVML's error {status}", None
    return state, (uuid.hex(), clique) if any(uuid) else None


def _ask_remap(nvml: Any, handle: Any) -> Literal["none", "pending", "failed"] | None:
    if (rows := _ask(nvml.nvmlDeviceGetRemappedRows, handle)) is None:
        return None
    *_, pending, failed = rows
    return "failed" if failed else "pending" if pending else "none"


def _ask_slowdown(nvml: Any, handle: Any) -> str | None:
    if (reasons := _ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle)) is None:
        return None
    if reasons & sum(_SLOWDOWNS):  # NVML may also report one while a GPU only changes its clocks
        time.sleep(_CLOCK_CHANGE_S)
        reasons &= _ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle) or 0
    return next((name for bit, name in _SLOWDOWNS.items() if reasons & bit), "")


def _ask_link(nvml: Any, handle: Any, bus_id: str) -> Link | None:
    """Return the link as the GPU sees it. NVML's maxima already allow for the slot."""
    speed = _GT_PER_S.get(_ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, handle))
    best = _GT_PER_S.get(_ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle))
    lanes = _ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    most = _ask(nvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
    return Link(bus_id, speed, lanes, best, most) if speed and best and lanes and most else None


def _find_problem(nvml: Any, handle: Any) -> str | None:
    mig = _ask(nvml.nvmlDeviceGetMigMode, handle)
    if mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        return "a GPU is in MIG mode, which NCCL cannot use"
    if _ask(nvml.nvmlDeviceGetComputeMode, handle) == nvml.NVML_COMPUTEMODE_PROHIBITED:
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


@cache
def library() -> Any:
    """Return pynvml, started once for the process. Tests replace this function."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise Unavailable(str(error)) from error
    return pynvml


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the answer to a query; None where this GPU or driver does not give one."""
    try:
        return function(*arguments)
    except library().NVMLError:
        return None
