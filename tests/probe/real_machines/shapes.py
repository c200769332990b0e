"""Machines that people have, as sysfs trees. Each follows the source that docs/transports.md gives for it."""

import shutil

from tests.probe.machines import HDR, NDR, efa_node, eight_nic_node
from tests.probe.real_machines.nccl_model import Plugin

EDR = "100 Gb/sec (4X EDR)"
XDR = "800 Gb/sec (4X XDR)"
GB200_NICS = ("ibP2p3s0", "ibp3s0", "ibP18p3s0", "ibP16p3s0")
"""In the order of their GPUs, which is not that of the bus."""


def _finish(machine):
    machine.management()
    machine.write("sys/module/nvidia_peermem", version="570.86")


def _pairs_of_gpus(machine, nics_per_switch):
    """Put two GPUs behind each of four switches; yield the port, bus and NUMA node for each NIC there."""
    for i in range(4):
        bus, numa = 0x10 * (i + 1), i // 2
        ports = machine.switch(bus, 2 + nics_per_switch, numa)
        for j in range(2):
            machine.gpu(ports[j], bus + 13 + j, numa)
        yield from ((ports[2 + j], bus + 8 + j, numa) for j in range(nics_per_switch))
    _finish(machine)


def ndv5(machine):
    """A virtual machine: each device is alone on its bus, and only the site's topology file pairs them."""
    for i in range(8):
        machine.gpu(machine.root / f"sys/devices/pci{i + 1:04x}:00", 0, i // 4)
        machine.rdma(
            f"mlx5_ib{i ^ 1}", machine.connectx(machine.root / f"sys/devices/pci01{i ^ 1:02x}:00", 0, i // 4)
        )
        machine.hidden_switches.add((machine.gpus[i].bus_id, f"mlx5_ib{i ^ 1}"))
    _finish(machine)


def p5(machine):
    efa_node(machine)
    machine.write("sys/module/nvidia_peermem", version="570.86")
    groups = [[f"rdmap{16 * i + 24 + j}s0" for j in range(4)] for i in range(8)]
    machine.plugin = Plugin("Libfabric", {names[0]: (400_000, *map(machine.card, names)) for names in groups})


def gb200(machine):
    """A ConnectX-8 hangs from the CPU, and reaches its GPU by a Data Direct function elsewhere."""
    machine.c2c = True
    for name, nic_domain, gpu_domain in zip(GB200_NICS, (2, 0, 0x12, 0x10), (8, 9, 0x18, 0x19), strict=True):
        numa = gpu_domain // 0x10
        for_dma, for_gpu = machine.switch(0, 2, numa, gpu_domain)
        machine.gpu(for_gpu, 6, numa)
        machine.data_direct[name] = machine.pci(for_dma, 4, 0x15B3, 0x2100, 0x080100, "mlx5_ib", numa)
        machine.rdma(name, machine.connectx(machine.root_port(0, numa, nic_domain), 3, numa, 0, 0x1023), XDR)
    for numa in range(2):
        card = machine.connectx(machine.root_port(0, numa, 6 + 0x10 * numa), 3, numa, model=0xA2DC)
        machine.rdma(f"bluefield{numa}", card, HDR, "Ethernet")
    _finish(machine)


def multi_plane(machine):
    """Each ConnectX-8 has a second RDMA device, with a port for each plane and no verbs."""
    gb200(machine)
    for i, name in enumerate(GB200_NICS):
        machine.write(machine.card(name) / f"infiniband_verbs/uverbs{i}", ibdev=name)
        machine.write("dev/infiniband", **{f"uverbs{i}": ""})
        machine.rdma(f"smi{i}", machine.card(name), "200 Gb/sec (1X XDR)")
        ports = machine.root / f"sys/class/infiniband/smi{i}/ports"
        for plane in "234":
            shutil.copytree(ports / "1", ports / plane)


def grace_dual_port(machine):
    """Four GPUs and four dual-port cards, with no PCIe switch."""
    machine.c2c = True
    for i in range(4):
        numa = i // 2
        machine.gpu(machine.root_port(0, numa, 0x10 * numa + 8 + i % 2), 1, numa)
        slot = machine.root_port(0, numa, 0x10 * numa + 2 * (i % 2) + 1)
        for function in range(2):
            machine.rdma(
                f"mlx5_{2 * i + function}", machine.connectx(slot, 3, numa, function), HDR, "Ethernet"
            )
    _finish(machine)


def p6(machine, per_gpu=1):
    """400G of EFA for each GPU, and two ConnectX ports that manage the NVLink switches."""
    machine.plugin, cards = Plugin("Libfabric"), []
    for i, (port, bus, numa) in enumerate(_pairs_of_gpus(machine, 2 * per_gpu)):
        cards.append(machine.pci(port, bus, 0x1D0F, 0xEFA3, 0x020000, "efa", numa))
        machine.rdma(f"efa{i}", cards[-1], EDR, "Unknown")
    for i in range(0, len(cards), per_gpu):
        machine.plugin.devices[f"efa{i}"] = (400_000, *cards[i : i + per_gpu])
    port = machine.switch(0x80, 1, 0)[0]
    for function in range(2):
        machine.rdma(f"ibp{function}", machine.connectx(port, 0x84, 0, function), EDR)


def p5en(machine):
    p6(machine, per_gpu=2)


def bonds(machine):
    """Four bonds of two 200G ports, and a storage port that is faster than any member."""
    for i, (port, bus, numa) in enumerate(_pairs_of_gpus(machine, 1)):
        for function in range(2):
            card = machine.connectx(port, bus, numa, function)
            machine.interface(f"reth{2 * i + function}", None, card, 200_000)
            if function == 0:
                machine.rdma(f"mlx5_bond_{i}", card, HDR, "Ethernet")
        machine.bond(f"bond{i}", [f"reth{2 * i}", f"reth{2 * i + 1}"])
        machine.write(f"sys/class/infiniband/mlx5_bond_{i}/ports/1/gid_attrs/ndevs", **{"0": f"bond{i}"})
    port = machine.bridge(machine.card("mlx5_bond_0").parents[1], 0x16)
    machine.rdma("mlx5_0", machine.connectx(port, 0x17, model=0x101B), HDR, "Ethernet")
    machine.site = {"NCCL_IB_HCA": "mlx5_bond"}


def two_nics_four_gpus(machine):
    """Each GPU on a NUMA node of its own, and NICs behind the switches of just the second and third."""
    for i in range(4):
        bus = 0x10 * (i + 1)
        for_gpu, for_nic = machine.switch(bus, 2, i)
        machine.gpu(for_gpu, bus + 10, i)
        if i in (1, 2):
            machine.rdma(f"mlx5_{i - 1}", machine.connectx(for_nic, bus + 8, i), HDR)
    _finish(machine)


def two_planes(machine):
    """A dual-port card behind each GPU's switch. No cable joins the first ports to the second."""
    for i in range(4):
        bus, numa = 0x10 * (i + 1), i // 2
        for_gpu, for_nic = machine.switch(bus, 2, numa)
        machine.gpu(for_gpu, bus + 10, numa)
        for function in range(2):
            card = machine.connectx(for_nic, bus + 8, numa, function)
            machine.rdma(f"mlx5_{2 * i + function}", card, HDR, "Ethernet")
    _finish(machine)


def sriov(machine):
    """Four virtual functions on each port. The host's number decides which of them the job may open."""
    given = int(machine.host[-1]) % 4
    for i, (port, bus, numa) in enumerate(_pairs_of_gpus(machine, 2)):
        machine.rdma(f"mlx5_{i}", machine.connectx(port, bus, numa))
        machine.write(machine.card(f"mlx5_{i}") / "infiniband_verbs" / f"uverbs{i}")
        for vf in range(4):
            number = 8 + 4 * i + vf
            machine.virtual_function(f"mlx5_{number}", f"mlx5_{i}", 1 + vf, rate=NDR)
            machine.write(machine.card(f"mlx5_{number}") / "infiniband_verbs" / f"uverbs{number}")
        machine.write("dev/infiniband", **{f"uverbs{8 + 4 * i + given}": ""})


def a3_mega(machine):
    """Eight gVNICs that only the FasTrak plugin can fill."""
    machine.plugin = Plugin("FasTrak", enforced={"NCCL_CROSS_NIC": "0"})
    for i, (port, bus, numa) in enumerate(_pairs_of_gpus(machine, 2), 1):
        card = machine.pci(port, bus, 0x1AE0, 0x0042, 0x020000, "gve", numa)
        machine.interface(f"eth{i}", f"10.{i}.0.9", card, 200_000)
        machine.plugin.devices[f"eth{i}"] = (200_000, card)
    names = ",".join(machine.plugin.devices)
    machine.site = {"NCCL_FASTRAK_IFNAME": names, "NCCL_SOCKET_IFNAME": "eno1", "NCCL_CROSS_NIC": "0"}


def slingshot(machine):
    """Four GPUs, each with a Cassini NIC on its NUMA node, which libfabric calls by another name."""
    machine.plugin, machine.c2c = Plugin("AWS Libfabric"), True
    for i in range(4):
        machine.gpu(machine.root_port(0x10 * (i + 1), i), 0x10 * (i + 1) + 1, i)
        card = machine.pci(
            machine.root_port(0x90 + 2 * i, i), 0x91 + 2 * i, 0x17DB, 0x0501, 0x020000, "cxi_ss1", i
        )
        machine.interface(f"hsn{i}", f"10.{i + 1}.0.9", card, 200_000)
        machine.plugin.devices[f"cxi{i}"] = (200_000, card)
    _finish(machine)


def a3_ultra(machine):
    """Virtual functions of RoCE cards, under a plugin that checks the job's variables."""
    for i, (port, bus, numa) in enumerate(_pairs_of_gpus(machine, 2)):
        machine.rdma(f"mlx5_{i}", machine.connectx(port, bus, numa, model=0x101E), NDR, "Ethernet")
    machine.plugin = Plugin("gIB", enforced={"NCCL_CROSS_NIC": "0"})
    machine.site = {"NCCL_NET": "gIB", "NCCL_CROSS_NIC": "0"}


def hpcx(machine):
    eight_nic_node(machine)
    machine.plugin = Plugin("NCCL RDMA Plugin v10")


def ncv4(machine):
    """Four GPUs and Ethernet alone, with the rings of a four-GPU job in NCCL's own file."""
    for i in range(4):
        machine.gpu(machine.root_port(0x10 * (i + 1), i), 0x10 * (i + 1) + 1, i)
    machine.management()
    machine.write("etc", **{"nccl.conf": "NCCL_GRAPH_FILE=/opt/microsoft/ncv4/graph.xml"})
