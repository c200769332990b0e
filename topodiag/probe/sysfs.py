"""Read the kernel's files, and a PCI device's place and links. Anything may be absent or unreadable."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from topodiag.hostrange import natural_key

REAL_ROOT = Path("/")
ROOT_VARIABLE = "TOPODIAG_SYSFS_ROOT"
PCI_DEVICES = "sys/bus/pci/devices"

_BUS_ID = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_SPEED = re.compile(r"(\d+(?:\.\d+)?) GT/s")
# Red Hat (QEMU), virtio, VMware, Microsoft and Amazon: their bridges are software, with made-up speeds.
_HYPERVISOR_VENDORS = frozenset((0x1B36, 0x1AF4, 0x15AD, 0x1414, 0x1D0F))
SAME_NUMA_NODE = 100
"""The distance between devices that meet at a CPU. Anything less is behind one PCIe switch."""
UNKNOWN_DISTANCE = 200
OTHER_NUMA_NODE = 300


class Link(NamedTuple):
    """A PCIe link, beside the best that both of its ends can do."""

    bus_id: str
    """The device at its lower end."""
    gt_per_s: float
    lanes: int
    max_gt_per_s: float
    max_lanes: int
    slot_known: bool = True
    """False in a virtual machine, where the maximum is the card's, and the slot may be an older one."""

    @property
    def is_reduced(self) -> bool:
        """Tell whether it runs under its maximum."""
        return self.lanes < self.max_lanes or self.gt_per_s < self.max_gt_per_s


class Pci(NamedTuple):
    """A device's place on the bus."""

    bus_id: str
    above: tuple[str, ...] = ()
    """The root complex, then each bridge down to the device. Empty where sysfs does not say."""
    numa_node: int | None = None
    cpulist: str = ""
    link: Link | None = None
    reduced_above: tuple[Link, ...] = ()
    """Links between the switches above it and the CPU that run under their maximum."""


def find_root(root: Path = REAL_ROOT, environ: Mapping[str, str] = os.environ) -> Path:
    """Return the folder that holds `sys`, `proc`, `dev` and `etc`: the caller's, or else the variable's."""
    return Path(environ.get(ROOT_VARIABLE) or root) if root == REAL_ROOT else root


def read_text(path: Path) -> str | None:
    """Return a file's text without surrounding space; None if it is unreadable or empty."""
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def read_int(path: Path, base: int = 10) -> int | None:
    """Return a file's number; None for anything else, and for the -1 that stands for unknown."""
    try:
        number = int(read_text(path) or "", base)
    except ValueError:
        return None
    return number if number >= 0 else None


def list_names(folder: Path) -> list[str]:
    """Return a folder's entries in natural order; none if it is unreadable."""
    try:
        return sorted((entry.name for entry in folder.iterdir()), key=natural_key)
    except OSError:
        return []


def exists(path: Path) -> bool:
    """Tell whether a path exists; one that we may not look at does not."""
    return os.access(path, os.F_OK)


def driver_of(device: Path) -> str | None:
    """Return the name of the driver that is bound to a device."""
    try:
        return (device / "driver").readlink().name
    except OSError:
        return None


def normal_bus_id(text: str) -> str | None:
    """Return a bus id as sysfs spells it (NVML pads it and uses capitals); None if it is not one."""
    found = _BUS_ID.fullmatch(text.lower())
    return f"{int(found[1] or '0', 16):04x}:{found[2]}" if found else None


def read_pci(device: Path) -> Pci | None:
    """Describe the PCI device at a path in sysfs, or the one that holds it; None if there is none."""
    folder = device.resolve()
    chain = [part for part in (*reversed(folder.parents), folder) if normal_bus_id(part.name)]
    if not chain or not chain[-1].is_dir():
        return None
    own = chain[-1]
    # A switch is two bridges, and the link between them is internal: real links end at every other step.
    upper_links = (_read_link(chain[i], chain[i - 1]) for i in range(1, len(chain) - 1, 2))
    return Pci(
        bus_id=sys.intern(own.name),
        # Interned text is pickled once, however many devices share it.
        above=tuple(sys.intern(part.name) for part in (chain[0].parent, *chain[:-1])),
        numa_node=read_int(own / "numa_node"),
        cpulist=sys.intern(read_text(own / "local_cpulist") or ""),
        link=_read_link(own, chain[-2] if len(chain) > 1 else None),
        reduced_above=tuple(link for link in upper_links if link and link.slot_known and link.is_reduced),
    )


def _read_speed_and_width(device: Path, which: str) -> tuple[float, int] | None:
    """Return a real port's `current` or `max` speed and width."""
    if read_int(device / "vendor", 16) in _HYPERVISOR_VENDORS:
        return None
    speed = _SPEED.match(read_text(device / f"{which}_link_speed") or "")
    lanes = read_int(device / f"{which}_link_width")
    # Virtual functions say "Unknown", with a width of 0, 63 or 255.
    return (float(speed[1]), lanes) if speed and lanes and lanes <= 32 else None


def _read_link(device: Path, port: Path | None) -> Link | None:
    current, best = _read_speed_and_width(device, "current"), _read_speed_and_width(device, "max")
    if not current or not best:
        return None
    slot = _read_speed_and_width(port, "max") if port else None
    # A port that claims less than its link is doing is emulated, whoever's name it bears.
    if slot and slot[0] >= current[0] and slot[1] >= current[1]:
        return Link(device.name, *current, min(best[0], slot[0]), min(best[1], slot[1]))
    return Link(device.name, *current, *best, slot_known=False)


def link_gbytes_per_s(gt_per_s: float, lanes: int) -> float:
    """Return what a link carries in one direction, after line coding."""
    return gt_per_s * lanes / 8 * (0.8 if gt_per_s < 8 else 128 / 130)


def distance(one: Pci | None, other: Pci | None) -> int:
    """Return a number that orders pairs of devices from near to far."""
    if one is None or other is None or not one.above or not other.above:
        return UNKNOWN_DISTANCE
    if len(one.above) > 1 and one.above[:2] == other.above[:2]:
        return len(set(one.above) ^ set(other.above))
    if one.numa_node != other.numa_node:
        return UNKNOWN_DISTANCE if None in (one.numa_node, other.numa_node) else OTHER_NUMA_NODE
    return SAME_NUMA_NODE + (one.above[0] != other.above[0])
