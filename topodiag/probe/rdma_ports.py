"""How an RDMA port is addressed: its GID from sysfs, and the classes that the site gives NCCL's traffic."""

import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from topodiag.probe.nccl_environment import site_variables
from topodiag.probe.nics import port_folders
from topodiag.probe.sysfs import REAL_ROOT, find_root, read_text
from topodiag.topology.model import RootCause

GID_FIX = (
    "Give the port's interface an IP address, and unset NCCL_IB_GID_INDEX or set it to that address's "
    "RoCE v2 entry (show_gids lists them)."
)
_GID_ENTRIES = 256
"""A queue pair names its GID in one byte."""
_NUMBER = re.compile(r"(0x[0-9a-f]+)|(0[0-7]*)|(-?[1-9][0-9]{0,8})", re.IGNORECASE)


class UnusablePort(Exception):
    """A port that no queue pair can use as it is set up."""

    def __init__(self, problem: str, fix: str, cause: RootCause = "software") -> None:
        super().__init__(problem)
        self.fix, self.cause = fix, cause


class Gid(NamedTuple):
    """An entry of a port's table of addresses."""

    entry: int
    value: ipaddress.IPv6Address
    roce_version: int = 0
    """0 on InfiniBand."""

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        """Return the IP address that it stands for on RoCE."""
        return self.value.ipv4_mapped or self.value

    @property
    def is_routable(self) -> bool:
        """Tell whether its packets can cross an IP router."""
        return self.roce_version == 2 and not self.value.is_link_local

    @property
    def subnet(self) -> bytes:
        """Return the number of its InfiniBand subnet."""
        return self.value.packed[6:8]

    @property
    def floating_lid(self) -> int:
        """Return the LID by which other InfiniBand subnets reach it; 0 if it has none."""
        return int.from_bytes(self.value.packed[4:6])

    def __str__(self) -> str:
        return f"GID {self.entry} ({self.ip}, RoCE v{self.roce_version})"


class RdmaPort(NamedTuple):
    """A port, and how its packets are sent."""

    name: str
    """As `Nic` has it: `device` or `device:port`."""
    gid: Gid
    interface: str | None = None
    """On RoCE, the one that holds the GID's address. It may be a VLAN."""
    traffic_class: int = 0
    """On RoCE v2, the IP header's whole TOS byte."""
    service_level: int = 0
    pkey_index: int = 0
    link_local: Gid | None = None
    """For a peer that has no IPv6 address, where `gid` is of one that the site did not ask for."""

    @property
    def is_roce(self) -> bool:
        """Tell Ethernet from InfiniBand."""
        return self.gid.roce_version > 0

    @property
    def source_address(self) -> str | None:
        """Return the IP address that its packets come from; None unless they are routable RoCE v2."""
        return str(self.gid.ip) if self.gid.is_routable else None


def read_rdma_port(name: str, root: Path = REAL_ROOT, environ: Mapping[str, str] = os.environ) -> RdmaPort:
    """Choose a port's GID by the settings that NCCL reads, in its files too. Raise UnusablePort."""
    site = site_variables(environ, root)
    folder = port_folders(find_root(root, environ)).get(name)
    if folder is None:
        raise UnusablePort(f"{name} is not an RDMA port", "Load the card's RDMA driver, and see ibv_devinfo.")
    if "RNIC" in (read_text(folder.parents[1] / "node_type") or ""):
        fix = "Switch the card to RoCE, or use --transport tcp."
        raise UnusablePort(f"{name} speaks iWARP, and neither InfiniBand nor RoCE", fix)
    if read_text(folder / "link_layer") == "Ethernet":
        gid = _choose_roce_gid(name, folder, site)
    else:
        gid = _choose_infiniband_gid(folder, site)
    return RdmaPort(
        name,
        gid,
        read_text(folder / f"gid_attrs/ndevs/{gid.entry}"),
        traffic_class=_number(site, "NCCL_IB_TC", 255) or 0,
        service_level=_number(site, "NCCL_IB_SL", 15) or 0,
        pkey_index=_number(site, "NCCL_IB_PKEY", 255) or 0,
        link_local=_link_local_beside(gid, folder, site),
    )


def read_nccl_gid(name: str, root: Path = REAL_ROOT, environ: Mapping[str, str] = os.environ) -> Gid:
    """Return the GID that NCCL takes on a RoCE port. Raise UnusablePort.

    It leaves entry 0 only for an address of its family, which is IPv4 unless the site says otherwise.
    """
    site, folder = site_variables(environ, root), port_folders(find_root(root, environ))[name]
    if gid := _given_gid(name, folder, site):
        return gid
    roce_version, ip_version, network = _wanted(site)
    other_version = None
    for gid in _roce_gids(folder):
        outside = network is not None and network.version == ip_version and gid.ip not in network
        if gid.ip.version == ip_version and not (gid.value.is_link_local or outside):
            if gid.roce_version == roce_version:
                return gid
            if ip_version == 4:
                other_version = other_version or gid
    if gid := other_version or _read_gid(folder, 0, roce=True):
        return gid
    raise UnusablePort(f"{name} has no IPv{ip_version} GID for NCCL to choose", GID_FIX, "gid")


def _given_gid(name: str, folder: Path, site: Mapping[str, str]) -> Gid | None:
    if (entry := _number(site, "NCCL_IB_GID_INDEX", _GID_ENTRIES - 1)) is None:
        return None
    if gid := _read_gid(folder, entry, roce=True):
        return gid
    raise UnusablePort(f"NCCL_IB_GID_INDEX is {entry}, and {name} has no such GID", GID_FIX, "gid")


def _wanted(site: Mapping[str, str]) -> tuple[int, int, ipaddress.IPv4Network | ipaddress.IPv6Network | None]:
    """Return the site's versions of RoCE and of IP, and its range of addresses."""
    roce_version = _number(site, "NCCL_IB_ROCE_VERSION_NUM", 2) or 2
    ip_version = 6 if site.get("NCCL_IB_ADDR_FAMILY") == "AF_INET6" else 4
    network = None
    with suppress(ValueError):  # NCCL passes over a range that it cannot read
        network = ipaddress.ip_network(site.get("NCCL_IB_ADDR_RANGE", ""), strict=False)
    return roce_version, ip_version, network


def _choose_roce_gid(name: str, folder: Path, site: Mapping[str, str]) -> Gid:
    if given := _given_gid(name, folder, site):
        return given
    roce_version, ip_version, network = _wanted(site)

    def drawbacks(gid: Gid) -> tuple[bool, ...]:
        outside = network is not None and gid.ip not in network
        return (
            gid.value.is_link_local,
            gid.roce_version != roce_version,
            outside,
            gid.ip.version != ip_version,
        )

    gids = []
    for gid in _roce_gids(folder):
        if not any(drawbacks(gid)):
            return gid
        gids.append(gid)
    if not gids:
        raise UnusablePort(f"{name} has no GID", GID_FIX, "gid")
    return min(gids, key=drawbacks)


def _link_local_beside(chosen: Gid, folder: Path, site: Mapping[str, str]) -> Gid | None:
    if not chosen.roce_version or chosen.ip.version == 4 or chosen.value.is_link_local:
        return None
    if _number(site, "NCCL_IB_GID_INDEX", _GID_ENTRIES - 1) is not None or _wanted(site)[1] == 6:
        return None
    alike = (gid for gid in _roce_gids(folder) if gid.roce_version == chosen.roce_version)
    return next((gid for gid in alike if gid.value.is_link_local), None)


def _roce_gids(folder: Path) -> Iterator[Gid]:
    return filter(None, (_read_gid(folder, entry, roce=True) for entry in range(_GID_ENTRIES)))


def _choose_infiniband_gid(folder: Path, site: Mapping[str, str]) -> Gid:
    entry = _number(site, "NCCL_IB_ROUTABLE_FLID_GID_INDEX", _GID_ENTRIES - 1)
    routable = _read_gid(folder, 1 if entry is None else entry, roce=False)
    if routable and routable.floating_lid:
        return routable
    return _read_gid(folder, 0, roce=False) or Gid(0, ipaddress.IPv6Address("fe80::"))


def _read_gid(folder: Path, entry: int, roce: bool) -> Gid | None:
    """Return an entry that is set. A container sees those of other network namespaces as zeros."""
    try:
        value = ipaddress.IPv6Address(read_text(folder / f"gids/{entry}") or "")
    except ValueError:
        return None
    if value.is_unspecified or value == ipaddress.IPv6Address("fe80::"):
        return None
    is_v2 = read_text(folder / f"gid_attrs/types/{entry}") == "RoCE v2"
    return Gid(entry, value, (2 if is_v2 else 1) if roce else 0)


def _number(site: Mapping[str, str], name: str, most: int) -> int | None:
    """Read a setting in C's notation, as NCCL does. One that is empty or negative is not set."""
    if not (text := site.get(name, "").strip()):
        return None
    found = _NUMBER.fullmatch(text)
    number = int(text, 16 if found[1] else 8 if found[2] else 10) if found else None
    if number is None or number > most:
        cause: RootCause = "gid" if "GID" in name else "software"
        raise UnusablePort(f"{name} is {text[:20]!r}", f"Unset it, or give a number up to {most}.", cause)
    return number if number >= 0 else None
