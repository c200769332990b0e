"""What one rank can see of its host. Rank 0 gathers thousands of these, so they are small tuples."""

import os
import platform
import re
import socket
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from topodiag.probe.gpus import Gpus, read_gpus
from topodiag.probe.limits import CpuQuota, allowed_cpus, read_cpu_quota, read_memlock_bytes
from topodiag.probe.nccl_environment import nccl_settings
from topodiag.probe.nccl_view import NcclView
from topodiag.probe.nics import Nic, read_nics
from topodiag.probe.sysfs import REAL_ROOT, exists, find_root, read_text
from topodiag.version import __version__

_PEER_MEMORY_FILES = (
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem_nc/version",
)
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
    return Inventory(
        rank=rank,
        host=host,
        gpus=gpus,
        nics=read_nics(root, host),
        gpudirect=_has_gpudirect(root, kernel),
        versions={name: version for name, version in versions.items() if version},
        nccl_settings=nccl_settings(environ, root),
        cpus=tuple(sorted(allowed_cpus())) if gpus.visible else (),
        memlock_bytes=read_memlock_bytes(root),
        cpu_quota=read_cpu_quota(root) if gpus.visible else None,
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
