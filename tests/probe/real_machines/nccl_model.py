"""What NCCL would log and dump on a `Machine`. It follows NCCL 2.28's source, and is no evidence about it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from topodiag.probe.nccl_environment import list_allows, site_variables
from topodiag.probe.nccl_view import PATHS, NcclView, read_view

PCIE_GBYTES_PER_S = 48.0


@dataclass
class Plugin:
    """A network plugin. One without devices of its own drives the RDMA ports, as NCCL would."""

    name: str
    devices: dict = field(default_factory=dict)
    """By name: the speed in Mbit/s, then the folder of each card."""
    enforced: dict = field(default_factory=dict)
    """Variables that it refuses to run without."""


@dataclass
class Net:
    name: str
    megabits: int
    place: Path | None
    ports: tuple[str, ...]
    """The host's names for what carries its bytes."""


class Refused(Exception):
    """NCCL would not make a communicator."""


def _read(path):
    return path.read_text().strip()


def _rdma_nets(machine, settings):
    folders = sorted((machine.root / "sys/class/infiniband").glob("*"))
    for folder in folders if settings.get("NCCL_IB_DISABLE") != "1" else ():
        name, port = folder.name, folder / "ports/1"
        usable = "ACTIVE" in _read(port / "state") and _read(port / "link_layer") != "Unknown"
        if usable and list_allows(settings.get("NCCL_IB_HCA"), name):
            megabits, direct = 1000 * int(_read(port / "rate").split()[0]), machine.data_direct.get(name)
            yield Net(name + "_dma" * bool(direct), megabits, direct or machine.card(name), (name,))


def _plugins_nets(machine):
    for name, (megabits, *cards) in machine.plugin.devices.items():
        ports = [nic for nic in machine.sysfs_nics if nic.pci and nic.pci.bus_id in [c.name for c in cards]]
        if ports and all(nic.up for nic in ports):
            yield Net(name, megabits, cards[0], tuple(nic.name for nic in ports))


def choose_network(machine, settings):
    """Return the network that NCCL would take, and its devices."""
    graphs = settings.get("NCCL_GRAPH_FILE")
    if graphs and graphs != "/dev/null":
        raise Refused("Could not find GPU 1")
    rdma, plugin = list(_rdma_nets(machine, settings)), machine.plugin
    offered = {plugin.name: list(_plugins_nets(machine)) if plugin.devices else rdma} if plugin else {}
    interfaces = [n for n, address in machine.addresses.items() if address and n != "lo"]
    interfaces = [n for n in interfaces if list_allows(settings.get("NCCL_SOCKET_IFNAME"), n)]
    offered |= {"IB": rdma, "Socket": [Net(name, 10_000, None, (name,)) for name in interfaces]}
    for name, value in plugin.enforced.items() if plugin else ():
        if settings.get(name) != value:
            raise Refused(
                f"NCCL/NET (shim) mismatch enforced: {name}={settings.get(name)} (expected {value})"
            )
    for name, nets in offered.items():
        if nets and settings.get("NCCL_NET", name) == name:
            return name, nets
    raise Refused("Failed to initialize any NET plugin")


def has_gpudirect(machine, network):
    return network != "Socket" and (machine.root / "sys/module/nvidia_peermem").exists()


def path_between(machine, gpu, net, network):
    """Return NCCL's word for the way from a GPU's folder to a device."""
    if net.place is None:
        return "PHB"
    if _read(gpu / "numa_node") != _read(net.place / "numa_node"):
        return "SYS"
    if not has_gpudirect(machine, network):
        return "PHB"
    near = gpu.parents[1] == net.place.parents[1] and gpu.parents[1].name != "devices"
    return (
        "PIX" if near or (gpu.name, net.name) in machine.hidden_switches else "P2C" if machine.c2c else "PHB"
    )


def _path_rate(net, path):
    return min(net.megabits / 8000, PCIE_GBYTES_PER_S if path == "PIX" else PCIE_GBYTES_PER_S / 2)


def nets_taken(machine, gpu, settings):
    """Return the network, and the devices through which a GPU alone on its host would send."""
    network, nets = choose_network(machine, settings)
    if file := settings.get("NCCL_TOPO_FILE"):
        speeds = {net.get("name"): int(net.get("speed")) for net in ElementTree.parse(file).iter("net")}
        nets = [Net(net.name, speeds[net.name], net.place, net.ports) for net in nets]
    paths = [path_between(machine, gpu, net, network) for net in nets]
    grades = [(-_path_rate(net, path), PATHS.index(path)) for net, path in zip(nets, paths, strict=True)]
    return network, [net for net, grade in zip(nets, grades, strict=True) if grade == min(grades)]


def view_of(machine, uuid, environ):
    """Return what asking NCCL about a GPU would give."""
    settings = site_variables(environ, machine.root)
    try:
        network, nets = choose_network(machine, settings)
    except Refused as refusal:
        return NcclView(uuid, problem=str(refusal))
    gpu = machine.gpu_folder([gpu.uuid for gpu in machine.gpus].index(uuid))
    direct = has_gpudirect(machine, network)
    lines = [f"Using network {network}"]
    for number, (_, *cards) in enumerate(machine.plugin.devices.values() if network == "Libfabric" else ()):
        lines += [f"NET/OFI NIC group {number} device #{i} {card.name}" for i, card in enumerate(cards)]
    paths, by_card = [], defaultdict(str)
    for number, net in enumerate(nets):
        state = "Enabled" if direct else "Disabled"
        lines.append(f"NET/{network} : GPU Direct RDMA {state} for HCA {number} '{net.name}'")
        path = path_between(machine, gpu, net, network)
        paths.append(f"NET/0-{number:x} (3/{_path_rate(net, path):.1f}/{path})")
        by_card[net.place] += (
            f'<net name="{net.name}" dev="{number}" speed="{net.megabits}" gdr="{direct:d}"/>'
        )
    lines.append(f"GPU/0-60 :GPU/0-60 (0/5000.0/LOC) CPU/0-0 (1/48.0/PHB) {' '.join(paths)} ")
    cards = [
        f'<pci busid="{place.name}"><nic>{xml}</nic></pci>' if place else f"<nic>{xml}</nic>"
        for place, xml in by_card.items()
    ]
    own = f'<pci busid="{gpu.name}"><gpu dev="0" sm="90" rank="0" gdr="1"/></pci>'
    dump = f'<system version="1"><cpu numaid="0">{own}{"".join(cards)}</cpu></system>'
    return read_view(uuid, "".join(f"{machine.host}:1:1 [0] NCCL INFO {x}\n" for x in lines), dump, settings)
