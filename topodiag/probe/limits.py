"""The limits on this process: its CPUs, its CPU quota, and the memory that it may lock."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from topodiag.probe.sysfs import read_text

CPUS_PER_WORKER = 2
"""One waits for the GPU and one drives the NIC, and both spin."""
RAISE_MEMLOCK = (
    "Make it unlimited where the ranks start: memlock in /etc/security/limits.conf for ssh, "
    "LimitMEMLOCK and PropagateResourceLimitsExcept=MEMLOCK for Slurm, IPC_LOCK in a container."
)

_CAP_IPC_LOCK = 14
_ALL_USER_IDS = "4294967295"


class CpuQuota(NamedTuple):
    """A limit on CPU time, such as a container's, which all the processes of a cgroup share."""

    cpus: float
    cgroup: int
    """Its inode, which tells a host's cgroups apart even where each container calls its own `/`."""


def allowed_cpus() -> set[int]:
    """Return the CPUs of this process's cgroup. Unlike a launcher's binding, that limit cannot be undone."""
    bound = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, bound)
        return allowed | bound
    return bound


@cache
def expand_cpus(cpulist: str) -> tuple[int, ...]:
    """Return the CPUs in a list such as `0-3,8`."""
    spans = (span.partition("-") for span in cpulist.split(","))
    return tuple(
        cpu
        for first, _, last in spans
        if first.isdecimal() and (last or first).isdecimal()
        for cpu in range(int(first), int(last or first) + 1)
    )


def choose_cpus(near: Collection[int], allowed: set[int]) -> set[int]:
    """Return the near CPUs, unless the job has so few of them that workers would crowd each other."""
    usable = allowed.intersection(near)
    return usable if usable and 2 * len(usable) >= min(len(near), len(allowed) / 2) else allowed


def read_cpu_quota(root: Path) -> CpuQuota | None:
    """Return the lowest quota of this process's cgroup and those above it; None if none has one."""
    quotas = []
    for line in (read_text(root / "proc/self/cgroup") or "").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # version 2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (mount / cgroup for cgroup in (own, *own.parents)):
            quota_us, _, period_us = " ".join(read_text(folder / file) or "" for file in files).partition(" ")
            if quota_us.isdecimal() and period_us.isdecimal():
                quotas.append(CpuQuota(int(quota_us) / int(period_us), folder.stat().st_ino))
    return min(quotas, default=None)


def read_memlock_bytes(root: Path) -> int | None:
    """Return how much memory RDMA may lock; None if that is unlimited, unknown, or lifted by a capability."""
    process = root / "proc/self"
    limit = re.search(r"^Max locked memory +(\d+)", read_text(process / "limits") or "", re.MULTILINE)
    held = re.search(r"^CapEff:\s*([0-9a-f]+)", read_text(process / "status") or "", re.MULTILINE)
    # The root of a rootless container has every capability, but the kernel's RDMA layer honours none.
    honoured = _ALL_USER_IDS in (read_text(process / "uid_map") or _ALL_USER_IDS)
    if not limit or (held and honoured and int(held[1], 16) >> _CAP_IPC_LOCK & 1):
        return None
    return int(limit[1])
