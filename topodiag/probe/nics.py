"""A host's RDMA ports, bonds and network interfaces, from sysfs."""

import fcntl
import ipaddress
import re
import socket
import struct
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from topodiag.probe.arp import filters_arp, find_arp_rivals
from topodiag.probe.binding import NicKind
from topodiag.probe.nccl_view import Device
from topodiag.probe.sysfs import REAL_ROOT, Pci, driver_of, exists, list_names, read_int, read_pci, read_text

RDMA_CLASS = "sys/class/infiniband"
NET_CLASS = "sys/class/net"
_ROCE_HEADER_BYTES = 96
"""What Linux allows for in `iboe_get_mtu`."""
ROCE_PAYLOADS = (256, 512, 1024, 2048, 4096)
_RATE = re.compile(r"(\d+(?:\.\d+)?) Gb/sec(?: \((\d+)X)?")
_SIOCGIFADDR = 0x8915
# Their speed is a constant in the driver, or that of a port which the hypervisor shares out.
_VIRTUAL_DRIVERS = frozenset(("virtio_net", "vmxnet3", "hv_netvsc", "ena", "efa", "gve", "iavf", "ixgbevf"))
# A cloud's network answers ARP itself, and delivers by address.
_CLOUD_DRIVERS = frozenset(("ena", "gve", "hv_netvsc", "mana"))
_MELLANOX_VIRTUAL_FUNCTIONS = frozenset(f"15b3:{device:x}" for device in range(0x1012, 0x101F, 2))
# Made by container runtimes and tunnels: never a way into the fabric.
_HOST_LOCAL = re.compile(r"lo$|docker|virbr|br-|cni|flannel|cali|cilium|kube-|nodelocal|tun|tap|wg|tailscale")


class Bond(NamedTuple):
    """The interfaces under a bonded RDMA device."""

    members: tuple[str, ...]
    down: tuple[str, ...]
    gbytes_per_s: float | None
    """What the members that are up can carry between them."""


class GidChoice(NamedTuple):
    """The GID that a transport would use."""

    sorts: tuple[tuple[str, int], ...] = ()
    """The sort of its address and its version of RoCE; then the same of any that it can fall back on."""
    problem: str | None = None
    """Why there is none."""


class Nic(NamedTuple):
    """An RDMA port or a network interface. A RoCE or IPoIB port is one of each."""

    name: str
    """For a port of an RDMA device that has several, `device:port`."""
    kind: NicKind
    up: bool
    state: str = ""
    """The kernel's words for it."""
    link_layer: str = "Ethernet"
    gbytes_per_s: float | None = None
    """None also where the device is virtual, and its speed made up."""
    lanes: int | None = None
    pci: Pci | None = None
    model: str | None = None
    firmware: str | None = None
    aliases: tuple[str, ...] = ()
    """The GUIDs and the description by which fabric tools know it."""
    interface: str | None = None
    address: str | None = None
    management: bool = False
    accessible: bool = True
    """False for an RDMA device that sysfs lists, but which this container was not given."""
    claimed_gbytes_per_s: float | None = None
    """The rate that an RDMA port reports, true or not: enough to tell a rail from a storage port."""
    driver: str | None = None
    parent: str | None = None
    """For a virtual function, the bus id of the port that it is a share of."""
    bond: Bond | None = None
    seen: Mapping[str | None, Device] = {}
    """What NCCL says of it to each GPU, by UUID. Rank 0 adds this, and the two below."""
    excluded: bool = False
    """The site's `NCCL_IB_HCA` or `NCCL_SOCKET_IFNAME` leaves it out."""
    unlisted: bool = False
    """NCCL does not list it, though it is up and nothing that the site has set explains that."""
    mtu: int | None = None
    """Of its interface."""
    nccl_gid: GidChoice | None = None
    """Of a live RoCE port, like the next."""
    verbs_gid: GidChoice | None = None
    arp_rivals: tuple[str, ...] = ()
    """The other interfaces on its subnet that would answer ARP for its address."""
    filters_arp: bool = False
    """They answer only where the routes lead through them."""


def read_nics(root: Path, host: str) -> tuple[Nic, ...]:
    """Return the RDMA ports, then the interfaces that have hardware or an address."""
    interfaces = {nic.name: nic for nic in _read_interfaces(root, host)}
    devices = _rdma_devices(root)
    cards = {(root / RDMA_CLASS / name / "device").resolve() for name in devices}
    ports = (port for name in devices for port in _read_ports(root, name, interfaces, cards))
    return (*ports, *interfaces.values())


def port_folders(root: Path) -> dict[str, Path]:
    """Return each RDMA port's folder, by the name that `Nic` gives it."""
    return {name: folder for device in _rdma_devices(root) for name, folder in _ports_of(root, device)}


def _rdma_devices(root: Path) -> list[str]:
    """Return the RDMA devices, less those whose PCI function has its verbs on another.

    A multi-plane ConnectX-8 adds such a one, as `smi0`, for subnet management alone.
    """
    owners = {device: _verbs_owners(root, device) for device in list_names(root / RDMA_CLASS)}
    return [device for device, names in owners.items() if device in names or not names]


def _verbs_owners(root: Path, device: str) -> set[str]:
    """Return the RDMA devices that have verbs on this one's PCI function."""
    folder = root / RDMA_CLASS / device / "device/infiniband_verbs"
    return set(filter(None, (read_text(folder / name / "ibdev") for name in list_names(folder))))


def _ports_of(root: Path, device: str) -> list[tuple[str, Path]]:
    folder = root / RDMA_CLASS / device / "ports"
    ports = [port for port in list_names(folder) if port.isdecimal()]
    return [(device if len(ports) == 1 else f"{device}:{port}", folder / port) for port in ports]


def _read_ports(root: Path, device: str, interfaces: dict[str, Nic], cards: set[Path]) -> Iterator[Nic]:
    folder = root / RDMA_CLASS / device
    pci, model = read_pci(folder / "device"), _read_model(folder / "device")
    is_efa = driver_of(folder / "device") == "efa" or (model or "").startswith("1d0f:efa")
    verbs = list_names(folder / "device/infiniband_verbs")
    bond, parent = _read_bond(folder / "device", root / NET_CLASS, cards), folder / "device/physfn"
    for name, port in _ports_of(root, device):
        link_layer = sys.intern(read_text(port / "link_layer") or "Unknown")
        infiniband = link_layer == "InfiniBand"
        rate = _RATE.match(read_text(port / "rate") or "")
        claimed = (float(rate[1]) / 8 or None) if rate else None
        # A bond reports the rate of one member, and only InfiniBand reports true lanes.
        real = pci and "bond" not in device and (infiniband or not _is_virtual(folder / "device"))
        state, physical = (read_port_state(port / file) for file in ("state", "phys_state"))
        netdev = next((interfaces[n] for n in _interfaces_of(root, folder, port) if n in interfaces), None)
        yield Nic(
            name=name,
            kind="efa" if is_efa else "rdma",
            up=state.startswith("ACTIVE") or not state,
            state=sys.intern(", ".join(filter(None, (state, physical)))),
            link_layer=link_layer,
            gbytes_per_s=bond.gbytes_per_s if bond else claimed if real and not is_efa else None,
            lanes=int(rate[2]) if rate and rate[2] and infiniband else None,
            pci=netdev.pci if netdev and netdev.pci == pci else pci,
            model=model,
            firmware=sys.intern(read_text(folder / "fw_ver") or "") or None,
            aliases=_read_aliases(folder, port),
            interface=netdev.name if netdev else None,
            address=netdev.address if netdev else None,
            management=bool(netdev and netdev.management and not infiniband),
            accessible=not verbs or exists(root / "dev/infiniband" / verbs[0]),
            claimed_gbytes_per_s=claimed,
            parent=parent.resolve().name if exists(parent) else None,
            bond=bond,
            mtu=netdev.mtu if netdev else None,
            arp_rivals=netdev.arp_rivals if netdev else (),
            filters_arp=bool(netdev and netdev.filters_arp),
        )


def _read_bond(card: Path, interfaces: Path, rdma_cards: Collection[Path]) -> Bond | None:
    """Return the bond that a card's RDMA device sends through, if there is one and we may see it."""
    for name in list_names(card / "net"):
        bonding = interfaces / name / "master/bonding"
        members = (read_text(bonding / "slaves") or "").split()
        # Where the card does not bond in hardware, each member keeps an RDMA device of its own.
        if sum((interfaces / member / "device").resolve() in rdma_cards for member in members) == 1:
            up = [member for member in members if read_text(interfaces / member / "operstate") == "up"]
            megabits = [read_int(interfaces / member / "speed") or 0 for member in up]
            if (read_text(bonding / "mode") or "").startswith("active-backup"):
                megabits = megabits[:1]
            rate = sum(megabits) / 8000 if megabits and all(megabits) else None
            return Bond(tuple(members), tuple(member for member in members if member not in up), rate)
    return None


def read_port_state(path: Path) -> str:
    """Return `ACTIVE` for `4: ACTIVE`."""
    return (read_text(path) or "").rpartition(": ")[2]


def _read_model(device: Path) -> str | None:
    vendor, product = (read_int(device / file, 16) for file in ("vendor", "device"))
    return sys.intern(f"{vendor:04x}:{product:04x}") if vendor and product else None


def _is_virtual(device: Path) -> bool:
    return (
        driver_of(device) in _VIRTUAL_DRIVERS
        or exists(device / "physfn")
        or _read_model(device) in _MELLANOX_VIRTUAL_FUNCTIONS
    )


def _read_aliases(folder: Path, port: Path) -> tuple[str, ...]:
    node_guid = (read_text(folder / "node_guid") or "").replace(":", "")
    port_guid = (read_text(port / "gids/0") or "").replace(":", "")[16:]
    # The description is `host HCA-3` or `host mlx5_2` once set, and the maker's name before.
    words = (read_text(folder / "node_desc") or "").split()
    names = (node_guid.lstrip("0"), port_guid.lstrip("0"), words[1] if len(words) == 2 else "")
    return tuple(dict.fromkeys(filter(None, names)))


def _interfaces_of(root: Path, folder: Path, port: Path) -> Iterator[str]:
    """Yield the interfaces of an RDMA port, best first."""
    # RoCE names the interface behind each address, and lists VLANs after their parent.
    indices = list_names(port / "gid_attrs/ndevs")[:8]
    yield from filter(None, (read_text(port / "gid_attrs/ndevs" / index) for index in reversed(indices)))
    names = list_names(folder / "device/net")
    yield from (n for n in names if read_int(root / NET_CLASS / n / "dev_port") == int(port.name) - 1)
    if len(names) == 1 and len(list_names(folder / "ports")) == 1:
        yield names[0]


def _read_interfaces(root: Path, host: str) -> Iterator[Nic]:
    routes = _read_rows(root / "proc/net/route")
    ipv6, default_routes, own_addresses = _read_ipv6(root), _default_routes(routes), _read_hosts(root, host)
    all_rivals = find_arp_rivals(root, routes)
    for name in _interface_names(root):
        folder = root / NET_CLASS / name
        pci = read_pci(folder / "device")
        address = ipv4_address(name) or ipv6.get(name)
        if not pci and not address:
            continue
        state = read_text(folder / "operstate") or "unknown"
        megabits = read_int(folder / "speed") if pci and not _is_virtual(folder / "device") else None
        driver = driver_of(folder / "device")
        rivals = () if driver in _CLOUD_DRIVERS else all_rivals.get(name, ())
        yield Nic(
            name=name,
            kind="ethernet",
            up=state in ("up", "unknown"),
            state=sys.intern(state),
            gbytes_per_s=megabits / 8000 if megabits and megabits < 2**32 - 1 else None,
            pci=pci,
            model=_read_model(folder / "device"),
            interface=name,
            address=address,
            management=name in default_routes or address in own_addresses or name.startswith("mgmt"),
            driver=driver,
            mtu=read_int(folder / "mtu"),
            arp_rivals=rivals,
            filters_arp=bool(rivals) and all(filters_arp(root, rival) for rival in rivals),
        )


def is_host_local(nic: Nic) -> bool:
    """Tell whether an interface leads nowhere but to this host's containers, tunnels or BMC."""
    return bool(not nic.pci and _HOST_LOCAL.match(nic.name)) or (nic.address or "").startswith("169.254.")


def card_of(nic: Nic) -> str:
    """Return what a card's ports and interfaces have in common."""
    return (nic.parent or nic.pci.bus_id).partition(".")[0] if nic.pci else nic.name


def slot_of(nic: Nic) -> tuple[str, str]:
    """Return what is the same on peer hosts, and for all the virtual functions of a port.

    RDMA names are not: they shift when a NIC drops off the bus.
    """
    return nic.kind, f"{nic.parent or nic.pci.bus_id}/{nic.name.partition(':')[2]}" if nic.pci else nic.name


def roce_payload_bytes(mtu: int) -> int:
    """Return RoCE's own MTU on an interface: the largest of its five sizes that fits."""
    return max((size for size in ROCE_PAYLOADS if size + _ROCE_HEADER_BYTES <= mtu), default=0)


def rough_gbytes_per_s(nic: Nic) -> float:
    """Return a rate by which to rank a NIC, even where its line rate is unknown."""
    return nic.gbytes_per_s or nic.claimed_gbytes_per_s or 0


def _interface_names(root: Path) -> list[str]:
    if root != REAL_ROOT:
        return list_names(root / NET_CLASS)
    # Sandboxes, and namespaces that kept their parent's /sys, have interfaces that sysfs does not list.
    try:
        return [name for _, name in socket.if_nameindex()]
    except OSError:
        return list_names(root / NET_CLASS)


def ipv4_address(interface: str) -> str | None:
    """Ask the kernel for an interface's first IPv4 address, which no file holds."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as unbound:
            reply = fcntl.ioctl(unbound, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))
    except OSError:
        return None
    return socket.inet_ntoa(reply[20:24])


def _read_rows(path: Path) -> list[list[str]]:
    return [line.partition("#")[0].split() for line in (read_text(path) or "").splitlines()]


def _read_ipv6(root: Path) -> dict[str, str]:
    """Return each interface's address of global scope."""
    rows = _read_rows(root / "proc/net/if_inet6")
    return {r[5]: str(ipaddress.IPv6Address(int(r[0], 16))) for r in rows if len(r) == 6 and r[3] == "00"}


def _default_routes(routes: list[list[str]]) -> set[str]:
    """Return the interface of the preferred default route: rails may have their own, at higher metrics."""
    rows = [r for r in routes if len(r) > 7 and r[1] == r[7] == "00000000"]
    return {min(rows, key=lambda row: int(row[6]))[0]} if rows else set()


def _read_hosts(root: Path, host: str) -> set[str]:
    """Return the addresses of this host's name, without asking a name server that may not answer."""
    return {row[0] for row in _read_rows(root / "etc/hosts") if host in row[1:]}
