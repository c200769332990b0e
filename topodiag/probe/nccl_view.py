"""What NCCL makes of a host, read from the log and the topology dump of a communicator of one rank."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from topodiag.probe.nccl_log import DATA_DIRECT, parse_nccl_log

PATHS = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS", "NET", "DIS")
"""NCCL's words for the way from a GPU to a NIC, from near to far."""
OLDEST_WITH_PATHS = "2.28.7"
"""Earlier releases drop the NICs from a communicator of one host before they log its paths."""

_SHUNNED_MBIT = "1000"
_DEVICE_NAME = re.compile(r"GPU Direct RDMA \w+ for HCA (\d+) '([^']+)'")
_GPU_PATHS = re.compile(r"NCCL INFO GPU/\S+ :(.*)\n")
_NET_PATH = re.compile(r"NET/(?:[0-9a-fA-F]+-)?([0-9a-fA-F]+) \(\d+/([\d.]+)/(\w+)\)")


class Device(NamedTuple):
    """A network device as NCCL lists it for one GPU."""

    name: str
    bus_ids: tuple[str, ...]
    """Its place on the bus. A plugin may make one device of several NICs."""
    gbytes_per_s: float | None
    gpudirect: bool
    """Whether it and the GPU can do GPUDirect at all."""
    path: str | None = None
    """One of `PATHS`."""
    direct: bool = False
    """Whether NCCL would use GPUDirect between the two, which also depends on the path."""
    preferred: bool = False
    """NCCL would send the GPU's traffic through it: none is faster from there, or as fast and nearer."""
    data_direct: bool = False
    """A ConnectX-8 that reaches the GPU by a PCIe link of its own, and not through its slot."""


class NcclView(NamedTuple):
    """NCCL's answer for one GPU, under the site's settings and plugin."""

    gpu_uuid: str
    network: str = ""
    """Such as `IB`, `Socket`, `Libfabric` or `FasTrak`."""
    devices: tuple[Device, ...] = ()
    sockets: bool = False
    """The network is TCP: NCCL's own, or libfabric's."""
    hca_list: str | None = None
    """`NCCL_IB_HCA` as NCCL found it, wherever it was set."""
    dump: str = ""
    """NCCL's topology, kept only where no variable can choose among the devices."""
    problem: str | None = None
    """Why there is no answer."""
    version: str | None = None

    @property
    def is_too_old_for_paths(self) -> bool:
        """Tell whether this release of NCCL cannot say which devices are near the GPU."""
        return self.version is not None and _release(self.version) < _release(OLDEST_WITH_PATHS)


class _Path(NamedTuple):
    names: tuple[str, ...]
    """Several where NCCL has fused ports."""
    gbytes_per_s: float
    kind: str


def read_view(gpu_uuid: str, log_text: str, dump: str, site: Mapping[str, str]) -> NcclView:
    """Read a log of `NCCL_DEBUG_SUBSYS=INIT,ENV,NET,GRAPH`, and the file of `NCCL_TOPO_DUMP_FILE`."""
    log = parse_nccl_log(log_text)
    try:
        system = ElementTree.fromstring(dump)
    except ElementTree.ParseError:
        return NcclView(gpu_uuid, problem="NCCL wrote no topology that can be read")
    gpu = system.find(".//gpu")
    if gpu is None or not log.network:
        return NcclView(gpu_uuid, problem="NCCL did not say which network it uses")
    paths = _read_paths(log_text)
    kind_of = {name: path.kind for path in paths for name in path.names}
    preferred = _preferred(paths)
    variables = {**site, **log.variables}  # a plugin may set some, and NCCL logs only those that it needed
    direct_paths = _direct_paths(variables.get("NCCL_NET_GDR_LEVEL", ""))
    groups = log.devices.get("OFI", {}).values()
    devices = []
    for bus_id, net in _nets(system):
        names = net.get("name", "").split("+")
        able = net.get("gdr") == "1" and gpu.get("gdr") != "0"
        devices += [
            Device(
                name=sys.intern(name.removesuffix(DATA_DIRECT)),
                bus_ids=next((group for group in groups if bus_id in group), (bus_id,) if bus_id else ()),
                gbytes_per_s=_number(net.get("speed")) / 8000 / len(names) or None,
                gpudirect=able,
                path=kind_of.get(name),
                direct=able and kind_of.get(name) in direct_paths,
                preferred=name in preferred,
                data_direct=name.endswith(DATA_DIRECT),
            )
            for name in names
        ]
    by_verbs = not is_libfabric(log.network) and (log.network == "IB" or bool(log.devices.get("IB")))
    return NcclView(
        gpu_uuid,
        log.network,
        tuple(devices),
        sockets=log.network == "Socket" or (log.provider_is_sockets and is_libfabric(log.network)),
        hca_list=variables.get("NCCL_IB_HCA"),
        dump="" if log.network == "Socket" or by_verbs else dump,
        version=log.version and sys.intern(log.version),
    )


def has_paths(log_text: str) -> bool:
    """Tell whether a log has come as far as the GPU's paths, which follow the dump."""
    return bool(_GPU_PATHS.search(log_text))


def favouring(dump: str, names: Collection[str]) -> str:
    """Return a topology for `NCCL_TOPO_FILE` in which all other devices are too slow for NCCL to choose."""
    system = ElementTree.fromstring(dump)
    for _, net in _nets(system):
        if net.get("name") not in names:
            net.set("speed", _SHUNNED_MBIT)
    # NCCL's own parser takes no space before the end of a tag.
    return ElementTree.tostring(system, "unicode").replace(" />", "/>")


def is_libfabric(network: str) -> bool:
    """Tell whether a network is the aws-ofi-nccl plugin, under any of its names."""
    return "libfabric" in network.lower() or network == "OFI"


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def _nets(system: ElementTree.Element) -> Iterator[tuple[str, ElementTree.Element]]:
    """Yield each network device with its bus id, which a virtual one lacks."""
    for parent in system.iter():
        for net in parent.iterfind("nic/net"):
            if net.get("net") != "0":  # such a one serves only in-network collectives
                yield sys.intern(parent.get("busid", "").lower()), net


def _read_paths(log_text: str) -> list[_Path]:
    """Return the GPU's way to each device, in NCCL's order. The dump's numbers lack the fused devices."""
    names: Mapping[int, str] = {int(index): name for index, name in _DEVICE_NAME.findall(log_text)}
    lines = _GPU_PATHS.findall(log_text)
    return [
        _Path(tuple(names[int(index, 16)].split("+")), float(rate), sys.intern(kind))
        for index, rate, kind in _NET_PATH.findall(lines[-1] if lines else "")
        if int(index, 16) in names and kind in PATHS
    ]


def _preferred(paths: Sequence[_Path]) -> set[str]:
    """Choose as ncclTopoGetLocal does. A GPU that is alone in its communicator uses all of these."""
    grades = [(-path.gbytes_per_s, PATHS.index(path.kind)) for path in paths]
    best = min(grades, default=None)
    return {name for path, grade in zip(paths, grades, strict=True) if grade == best for name in path.names}


def _direct_paths(level: str) -> Sequence[str]:
    """Return the paths on which GPUDirect is used. NCCL reports a nearer one that it refuses as PHB."""
    farthest = {"3": "PHB", "4": "SYS", "5": "SYS"}.get(level, level)
    return PATHS[: PATHS.index(farthest if farthest in ("PHB", "SYS") else "P2C") + 1]
