"""What can stand between a GPU and its NIC on the PCI bus: ACS on the bridges, and the IOMMU."""

import re
from collections.abc import Iterable
from pathlib import Path

from topodiag.probe.sysfs import PCI_DEVICES, Pci, read_text

_FIRST_EXTENDED, _MOST_CAPABILITIES = 0x100, 480
_ACS, _ACS_CONTROL = 0x000D, 6
_REDIRECTS = 0x0004 | 0x0008
"""lspci's ReqRedir and CmpltRedir."""
_DIRECT_TRANSLATED = 0x0040
"""lspci's DirectTrans: requests that ATS has translated go straight to the peer."""
_VIRTUAL_PRODUCT = re.compile(r"Virtual|KVM|QEMU|Google Compute Engine")
_FIRST_CPU_BYTES = 8192


def read_acs(root: Path, devices: Iterable[Pci]) -> dict[str, bool]:
    """Tell, for each switch's bridge above these devices, whether ACS sends peer traffic up to the CPU.

    A bridge that cannot be read is left out: only root sees more than 64 bytes of its configuration.
    """
    bridges = {bridge for device in devices for bridge in device.above[2:]}
    found = {bridge: _redirects(root / PCI_DEVICES / bridge / "config") for bridge in sorted(bridges)}
    return {bridge: redirects for bridge, redirects in found.items() if redirects is not None}


def _redirects(config: Path) -> bool | None:
    """Walk the extended capabilities, reading no more than their headers: each word is a bus access."""
    try:
        with config.open("rb", buffering=0) as file:
            offset = _FIRST_EXTENDED
            for _ in range(_MOST_CAPABILITIES):
                file.seek(offset)
                if len(header := file.read(8)) < 8 or header[:4] == b"\xff" * 4:
                    return None
                if int.from_bytes(header[:2], "little") == _ACS:
                    control = int.from_bytes(header[_ACS_CONTROL:], "little")
                    return bool(control & _REDIRECTS and not control & _DIRECT_TRANSLATED)
                if (offset := int.from_bytes(header[:4], "little") >> 20 & 0xFFC) < _FIRST_EXTENDED:
                    return False
    except OSError:
        pass
    return None


def read_translated(root: Path, devices: Iterable[Pci]) -> tuple[str, ...]:
    """Return the bus ids of the devices whose addresses the IOMMU translates: `DMA`, or `DMA-FQ`."""
    return tuple(
        bus_id
        for bus_id in dict.fromkeys(device.bus_id for device in devices)
        if (read_text(root / PCI_DEVICES / bus_id / "iommu_group/type") or "").startswith("DMA")
    )


def is_virtual_machine(root: Path) -> bool:
    """Tell a guest by its CPU's flag or, as Arm has none, by the name of the product."""
    try:
        with (root / "proc/cpuinfo").open("rb", buffering=0) as file:
            if b" hypervisor" in file.read(_FIRST_CPU_BYTES):
                return True
    except OSError:
        pass
    return bool(_VIRTUAL_PRODUCT.search(read_text(root / "sys/class/dmi/id/product_name") or ""))
