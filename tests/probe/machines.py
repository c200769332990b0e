"""Sysfs trees of real shapes of server, and an NVML that answers for their GPUs."""

import re
import struct
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address
from types import SimpleNamespace
from unittest.mock import patch

import pynvml

from topodiag.probe import gpus, inventory, nics
from topodiag.probe.inventory import take_inventory
from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology

NDR = "400 Gb/sec (4X NDR)"
HDR = "200 Gb/sec (4X HDR)"
DGX_RAILS = ("mlx5_0", "mlx5_3", "mlx5_4", "mlx5_5", "mlx5_6", "mlx5_9", "mlx5_10", "mlx5_11")


@dataclass
class FakeGpu:
    bus_id: str
    uuid: str
    error: int | None = None
    answers: dict = field(default_factory=dict)
    """By NVML function, less `nvmlDeviceGet`: a value, or a function of the arguments after the handle."""


class FakeNvml:
    """Real pynvml's constants and errors, with made-up devices. What is not listed is not supported."""

    def __init__(self, gpus, driver):
        self.gpus = gpus
        self.nvmlDeviceGetCount = lambda: len(gpus)
        self.nvmlSystemGetDriverVersion = lambda: driver
        self.nvmlDeviceGetHandleByUUID = {gpu.uuid: gpu for gpu in gpus}.get

    def nvmlDeviceGetHandleByIndex(self, index):
        if self.gpus[index].error:
            raise pynvml.NVMLError(self.gpus[index].error)
        return self.gpus[index]

    def __getattr__(self, name):
        real = getattr(pynvml, name)

        def query(gpu, *arguments):
            answer = {
                "UUID": gpu.uuid,
                "Name": "NVIDIA H100",
                "PciInfo": SimpleNamespace(busId="0000" + gpu.bus_id.upper()),
                "PerformanceState": 0,
                "UtilizationRates": SimpleNamespace(gpu=0),
                "TotalEccErrors": 0,
                "RemappedRows": (0, 0, 0, 0),
                "CurrentClocksEventReasons": pynvml.nvmlClocksEventReasonGpuIdle,
                **gpu.answers,
            }.get(name.removeprefix("nvmlDeviceGet"))
            answer = answer(*arguments) if callable(answer) else answer
            if answer is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer

        return query if name.startswith("nvmlDeviceGet") else real


def nvlinks(up, of=18):
    """Return NVML's answer to `NvLinkState`."""
    return lambda link: int(link < up) if link < of else None


def fabric(state=pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, status=0, cluster=0, clique=0):
    """Return NVML's answer to `GpuFabricInfo`, laid out by pynvml's own class."""

    def fill(buffer):
        info = pynvml.c_nvmlGpuFabricInfo_t.from_buffer(buffer)
        info.state, info.status, info.cliqueId, info.clusterUuid[15] = state, status, clique, cluster
        return pynvml.NVML_SUCCESS

    return fill


class Machine:
    """A host, as files under `root`."""

    def __init__(self, root, host):
        self.root, self.host = root, host
        self.gpus, self.addresses = [], {"lo": "127.0.0.1"}
        self.driver, self.nvml_error, self.cpus = "570.86", None, range(64)
        self.site = {}
        """The variables that the site exports."""
        self.plugin, self.data_direct, self.c2c, self.hidden_switches = None, {}, False, set()
        """What only NCCL knows: see `nccl_model`."""
        self.write("proc/sys/kernel", hostname=host, osrelease="6.8.0")
        self.write("sys/class/net/lo", operstate="unknown")

    def write(self, folder, **files):
        folder = self.root / folder
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")
        return folder

    def _link(self, path, target):
        self.write(path.parent)
        path.symlink_to(target)

    def pci(self, parent, bus, vendor, device, kind, driver, numa=0, function=0):
        """Add a device with a PCIe 5 x16 link."""
        folder = self.write(
            parent / f"{parent.name.removeprefix('pci')[:4]}:{bus:02x}:00.{function}",
            **{"vendor": hex(vendor), "device": hex(device), "class": f"{kind:#08x}"},
            numa_node=numa,
            local_cpulist=f"{numa * 4}-{numa * 4 + 3},{8 + numa}",
            **{f"{which}_link_speed": "32.0 GT/s PCIe" for which in ("current", "max")},
            **{f"{which}_link_width": 16 for which in ("current", "max")},
        )
        self._link(self.root / "sys/bus/pci/devices" / folder.name, folder)
        self._link(folder / "driver", f"../drivers/{driver}")
        return folder

    def bridge(self, parent, bus, numa=0):
        folder = self.pci(parent, bus, 0x1000, 0xC030, 0x060400, "pcieport", numa)
        self.set_acs(folder, 0)
        return folder

    def set_acs(self, bridge, control):
        """Write a configuration space as root reads it: error reporting, and then ACS."""
        reporting = struct.pack("<I68x", 0x0001 | 0x148 << 20)
        (bridge / "config").write_bytes(bytes(0x100) + reporting + struct.pack("<IHH", 0x000D, 0x5F, control))

    def root_port(self, bus, numa=0, domain=0):
        return self.bridge(self.root / f"sys/devices/pci{domain:04x}:{bus:02x}", bus, numa)

    def switch(self, bus, ports, numa, domain=0):
        """Add a switch under a root port of its own, and return its downstream ports."""
        upstream = self.bridge(self.root_port(bus, numa, domain), bus + 1, numa)
        return [self.bridge(upstream, bus + 2 + port, numa) for port in range(ports)]

    def gpu(self, port, bus, numa=0):
        folder = self.pci(port, bus, 0x10DE, 0x2330, 0x030200, "nvidia", numa)
        self.gpus.append(FakeGpu(folder.name, f"GPU-{len(self.gpus)}-{self.host}"))

    def interface(self, name, address, card=None, megabits=10000):
        folder = self.write(f"sys/class/net/{name}", operstate="up", speed=megabits, dev_port=0, mtu=9000)
        self.write(folder / "statistics", tx_bytes=0, rx_bytes=0)
        self.addresses[name] = address
        if card:
            self._link(folder / "device", card)
            self.write(card / "net" / name)

    def rdma(self, name, card, rate=NDR, layer="InfiniBand"):
        folder = self.write(f"sys/class/infiniband/{name}", fw_ver="28.39.1002")
        self._link(folder / "device", card)
        self.write(folder / "ports/1", state="4: ACTIVE", phys_state="5: LinkUp", rate=rate, link_layer=layer)

    def roce(self, name, interface, address):
        """Give an RDMA port an interface, the GIDs that Linux makes for it, and a route to its /24."""
        self.interface(interface, address, self.card(name), 400_000)
        port = self.write(f"sys/class/infiniband/{name}/ports/1", link_layer="Ethernet")
        for index in range(8):
            gid = ("fe80::1", f"::ffff:{address}" if address else "::", "::", "::")[index // 2]
            self.write(
                port / "gids", **{str(index): ":".join(re.findall("....", IPv6Address(gid).packed.hex()))}
            )
            if gid != "::":
                self.write(port / "gid_attrs/types", **{str(index): ("IB/RoCE v1", "RoCE v2")[index % 2]})
                self.write(port / "gid_attrs/ndevs", **{str(index): interface})
        if address:
            self.route(interface, address)

    def route(self, interface, address):
        network = IPv4Address(address).packed[2::-1].hex().upper()
        with (self.write("proc/net") / "route").open("a") as table:
            print(interface, f"00{network}", "00000000", "0001", 0, 0, 0, "00FFFFFF", 0, 0, 0, file=table)
        self.write(f"proc/sys/net/ipv4/conf/{interface}", arp_ignore=0, arp_filter=0, rp_filter=2)

    def translate(self, *devices, mode="DMA-FQ"):
        for device in devices:
            self.write(device / "iommu_group", type=mode)

    def make_virtual(self):
        self.write("proc", cpuinfo="processor\t: 0\nflags\t\t: fpu vme rdrand hypervisor lahf_lm")

    def virtual_function(self, name, parent, function, **port):
        """Add an RDMA device that is a share of another's port."""
        whole = self.card(parent)
        numa, bus = int((whole / "numa_node").read_text()), int(whole.name[5:7], 16)
        card = self.connectx(whole.parent, bus, numa, function, model=0x101E)
        self._link(card / "physfn", whole)
        self.rdma(name, card, **port)

    def bond(self, name, members):
        self.interface(name, f"10.{len(self.addresses)}.0.9")
        folder = self.write(f"sys/class/net/{name}/bonding", slaves=" ".join(members), mode="802.3ad 4")
        for member in members:
            self._link(self.root / "sys/class/net" / member / "master", folder.parent)

    def limit_memlock(self, limit):
        self.write("proc/self", limits=f"Max locked memory         {limit}      {limit}      bytes")

    def connectx(self, port, bus, numa=0, function=0, model=0x1021):
        return self.pci(port, bus, 0x15B3, model, 0x020700, "mlx5_core", numa, function)

    def management(self):
        self.interface("eno1", "10.0.0.9", self.pci(self.root_port(1), 2, 0x8086, 0x1563, 0x020000, "ixgbe"))
        self.write("proc/net", route="eno1\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\t0\t0\t0")

    def set_port(self, name, **files):
        self.write(f"sys/class/infiniband/{name}/ports/1", **files)

    def take_down(self, name):
        self.set_port(name, state="1: DOWN", phys_state="2: Polling", rate="10 Gb/sec (4X SDR)")

    def card(self, name):
        return (self.root / "sys/class/infiniband" / name / "device").resolve()

    def gpu_folder(self, index):
        return (self.root / "sys/bus/pci/devices" / self.gpus[index].bus_id).resolve()

    def library(self):
        if self.nvml_error or not self.gpus:
            raise gpus.Unavailable(self.nvml_error or "NVML Shared Library Not Found")
        return FakeNvml(self.gpus, self.driver)

    def inventory(self, rank=0, **environ):
        with (
            patch.object(gpus, "library", self.library),
            patch.object(nics, "ipv4_address", self.addresses.get),
            patch.object(inventory, "allowed_cpus", lambda: self.cpus),
        ):
            return take_inventory(rank, self.root, self.site | environ)


def eight_nic_node(machine):
    """Like a DGX H100: a switch for each GPU and its NIC, and two dual-port storage cards at the CPUs."""
    for i, name in enumerate(DGX_RAILS):
        bus, numa = 0x10 * (i + 1), i // 4
        for_gpu, for_nic = machine.switch(bus, 2, numa)
        machine.gpu(for_gpu, bus + 10, numa)
        machine.rdma(name, machine.connectx(for_nic, bus + 8, numa))
        machine.interface(f"ib{i}", f"10.{i + 1}.0.9", machine.card(name), 400_000)
    for numa, names in enumerate((("mlx5_1", "mlx5_2"), ("mlx5_7", "mlx5_8"))):
        port = machine.root_port(0xA0 + 2 * numa, numa)
        for function, name in enumerate(names):
            card = machine.connectx(port, 0xA1 + 2 * numa, numa, function)
            machine.rdma(name, card, NDR, "Ethernet" if function else "InfiniBand")
    machine.management()
    machine.write("sys/module/nvidia_peermem", version="570.86")


def four_nic_node(machine, nics_per_switch=1):
    """Two GPUs behind each switch. With two NICs there as well, it is like a DGX A100."""
    for i in range(4):
        bus, numa = 0x10 * (i + 1), i // 2
        ports = machine.switch(bus, 4, numa)
        for j in range(2):
            machine.gpu(ports[j], bus + 10 + j, numa)
        for j in range(nics_per_switch):
            machine.rdma(
                f"mlx5_{i * nics_per_switch + j}", machine.connectx(ports[2 + j], bus + 8 + j, numa), HDR
            )
    machine.management()
    machine.write("sys/module/nvidia_peermem", version="570.86")


def efa_node(machine):
    """Like a p5: four EFA devices behind each GPU's switch."""
    for i in range(8):
        bus, numa = 0x10 * (i + 1), i // 4
        ports = machine.switch(bus, 5, numa)
        machine.gpu(ports[4], bus + 12, numa)
        for j in range(4):
            card = machine.pci(ports[j], bus + 8 + j, 0x1D0F, 0xEFA1, 0x020000, "efa", numa)
            machine.rdma(f"rdmap{bus + 8 + j}s0", card, "100 Gb/sec (4X EDR)", "Unknown")
    machine.management()


def namespace_node(machine, rails=(0, 1)):
    """Only virtual interfaces, which claim 10G."""
    machine.interface("admin", "10.0.0.10")
    machine.write("etc", hosts=f"127.0.0.1 localhost\n10.0.0.10 {machine.host}")
    for rail in rails:
        machine.interface(f"rail{rail}", f"10.{rail + 1}.0.2")


def launch(machines, per_host, **environ):
    """Return the inventories of ranks that fill one host after another."""
    views = [machine.inventory(**environ) for machine in machines]
    return [view._replace(rank=i * per_host + j) for i, view in enumerate(views) for j in range(per_host)]


def topology_of(nodes, rails=DGX_RAILS, gbytes_per_s=50.0):
    """Return one leaf for all endpoints. A rail is a name, or the fields of an `Endpoint`."""
    fields = [rail if isinstance(rail, dict) else {"rail": rail} for rail in rails]
    endpoints = tuple(Endpoint(node, **rail) for node in nodes for rail in fields)
    cables = tuple(Cable(endpoint.label, "leaf", gbytes_per_s) for endpoint in endpoints)
    return Topology("pod", tuple(map(Node, nodes)), endpoints, (Switch("leaf"),), cables)
