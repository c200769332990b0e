"""What one rank can see of its host. Rank 0 gathers thousands of these, so they are small tuples."""

import os
import platform
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from topodiag.probe.gpus import Gpus, read_gpus
from topodiag.probe.limits import CpuQuota, allowed_cpus, read_cpu_quota, read_memlock_bytes
from topodiag.probe.nccl_environment import nccl_settings
from topodiag.probe.nccl_view import NcclView
from topodiag.probe.nics import GidChoice, Nic, port_folders, read_nics
from topodiag.probe.peer_to_peer import is_virtual_machine, read_acs, read_translated
from topodiag.probe.rdma_ports import UnusablePort, read_nccl_gid, read_rdma_port
from topodiag.probe.sysfs import REAL_ROOT, exists, find_root, list_names, read_text
from topodiag.version import __version__

_PEER_MEMORY_FILES = (
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem_nc/version",
)
LINK_LOCAL = "link-local"
_IMEX_CHANNELS = "dev/nvidia-caps-imex-channels"
_FIRST_KERNEL_WITH_DMA_BUF = (5, 12)
_PACKAGES = {"nccl": ("nvidia-nccl-cu13", "nvidia-nccl-cu12"), "cupy": ("cupy-cuda13x", "cupy-cuda12x")}


class Inventory(NamedTuple):
    """A rank's view. Ranks of one host may see different GPUs and interfaces."""

    rank: int
    host: str
    gpus: Gpus
    nics: tuple[Nic, ...]
    gpudirect: bool | None
    """Whether the kernel lets a NIC reach GPU memory."""
    versions: Mapping[str, str]
    nccl_settings: Mapping[str, str]
    cpus: tuple[int, ...]
    """Those that a worker could use, however the launcher bound its rank. None are listed without GPUs."""
    memlock_bytes: int | None = None
    views: tuple[NcclView, ...] = ()
    """NCCL's answers, for the GPUs that this rank was told to ask about."""
    cpu_quota: CpuQuota | None = None
    looked: bool = True
    """False where the rank has only named its host."""
    virtual: bool = False
    acs: Mapping[str, bool] = {}
    """By bus id, whether a bridge above a GPU or NIC redirects peer traffic. Those unread are absent."""
    translated: tuple[str, ...] = ()
    """The GPUs and NICs whose addresses the IOMMU translates."""
    imex_channel: bool = False
    """This user may open one, as multi-node NVLink requires."""
    loaded: Mapping[str, float] = {}
    """After `--load`, the GB/s of each NIC in loopback, by name, and of each GPU's copies, by bus id."""
    unloaded: Mapping[str, str] = {}
    """Why the others have none."""


def host_only(rank: int) -> Inventory:
    """Return the inventory of a rank that leaves the looking to the others of its host."""
    return Inventory(rank, _read_host(find_root()), Gpus(), (), None, {}, {}, (), looked=False)


def take_inventory(rank: int, root: Path = REAL_ROOT, environ: Mapping[str, str] = os.environ) -> Inventory:
    """Read sysfs and NVML. This never starts CUDA, and sends nothing over the network."""
    root = find_root(root, environ)
    host = _read_host(root)
    gpus = read_gpus(root, environ)
    kernel = read_text(root / "proc/sys/kernel/osrelease") or platform.release()
    versions = {
        "topodiag": __version__,
        "python": platform.python_version(),
        "kernel": kernel,
        "nvidia_driver": gpus.driver,
        "mlx5_driver": read_text(root / "sys/module/mlx5_core/version"),
        "efa_driver": read_text(root / "sys/module/efa/version"),
        **({name: _installed(packages) for name, packages in _PACKAGES.items()} if gpus.visible else {}),
    }
    nics = tuple(_with_gids(read_nics(root, host), root, environ))
    peers = [*(gpu.pci for gpu in gpus.visible), *(nic.pci for nic in nics if nic.pci and gpus.visible)]
    channels = (root / _IMEX_CHANNELS / name for name in list_names(root / _IMEX_CHANNELS))
    return Inventory(
        rank=rank,
        host=host,
        gpus=gpus,
        nics=nics,
        gpudirect=_has_gpudirect(root, kernel),
        versions={name: version for name, version in versions.items() if version},
        nccl_settings=nccl_settings(environ, root),
        cpus=tuple(sorted(allowed_cpus())) if gpus.visible else (),
        memlock_bytes=read_memlock_bytes(root),
        cpu_quota=read_cpu_quota(root) if gpus.visible else None,
        virtual=is_virtual_machine(root),
        acs=read_acs(root, peers),
        translated=read_translated(root, peers),
        imex_channel=any(os.access(channel, os.R_OK) for channel in channels),
    )


def _with_gids(nics: Sequence[Nic], root: Path, environ: Mapping[str, str]) -> Iterator[Nic]:
    """Add the GID of each RoCE port that could be a rail. A table is 256 files, and VFs may be hundreds."""
    live = {
        n.name: n for n in nics if (n.kind, n.link_layer) == ("rdma", "Ethernet") and n.up and n.accessible
    }
    whole_ports = {nic.pci.bus_id for nic in live.values() if nic.pci}
    # Even an entry that is not set has a text, so without one it is the table that is hidden.
    readable = {n for n, port in port_folders(root).items() if n in live and read_text(port / "gids/0")}
    for nic in nics:
        if nic.name in readable and nic.parent not in whole_ports:
            by_nccl, by_verbs = (_gid_choice(nic.name, root, environ, nccl) for nccl in (True, False))
            nic = nic._replace(nccl_gid=by_nccl, verbs_gid=by_verbs)
        yield nic


def _gid_choice(name: str, root: Path, environ: Mapping[str, str], nccl: bool) -> GidChoice:
    try:
        if nccl:
            gids = [read_nccl_gid(name, root, environ)]
        else:
            port = read_rdma_port(name, root, environ)
            gids = [port.gid, *filter(None, [port.link_local])]
    except UnusablePort as error:
        return GidChoice(problem=str(error) if error.cause == "gid" else None)
    return GidChoice(
        tuple((LINK_LOCAL if g.value.is_link_local else f"IPv{g.ip.version}", g.roce_version) for g in gids)
    )


def _read_host(root: Path) -> str:
    return (root != REAL_ROOT and read_text(root / "proc/sys/kernel/hostname")) or socket.gethostname()


def _installed(packages: tuple[str, ...]) -> str | None:
    for package in packages:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return None


def _has_gpudirect(root: Path, kernel: str) -> bool | None:
    """Look for NCCL's two ways: a peer-memory module, or DMA-BUF, which needs NVIDIA's open driver."""
    if any(exists(root / file) for file in _PEER_MEMORY_FILES):
        return True
    driver = read_text(root / "proc/driver/nvidia/version")
    if driver is None or not exists(root / "sys/module"):
        return None
    if "Open Kernel Module" not in driver:
        return False
    # Distributions carry DMA-BUF back to older kernels, so an old number settles nothing.
    return tuple(map(int, re.findall(r"\d+", kernel)[:2])) >= _FIRST_KERNEL_WITH_DMA_BUF or None
