"""What a rank reads of its host."""

import pickle
import shutil
import socket

import pynvml
import pytest

from tests.probe.machines import FakeGpu, efa_node, namespace_node
from topodiag.probe.inventory import take_inventory
from topodiag.probe.sysfs import Link


@pytest.fixture
def node(build):
    return build(hosts=["gpu1"])[0]


def nics_of(machine):
    return {nic.name: nic for nic in machine.inventory().nics}


def test_this_machine_has_a_name_and_a_loopback():
    inventory = take_inventory(3, environ={})
    assert (inventory.rank, inventory.host) == (3, socket.gethostname())
    assert any(nic.address == "127.0.0.1" for nic in inventory.nics)


def test_a_variable_replaces_the_root(node):
    inventory = take_inventory(0, environ={"TOPODIAG_SYSFS_ROOT": str(node.root)})
    assert inventory.host == "gpu1"
    assert sum(nic.kind == "rdma" for nic in inventory.nics) == 12


def test_an_inventory_survives_pickling_and_is_small(node):
    inventory = node.inventory()
    assert pickle.loads(pickle.dumps(inventory)) == inventory
    assert len(pickle.dumps(inventory)) < 8000


def test_an_rdma_port_has_its_rate_lanes_and_interface(node):
    node.set_port("mlx5_3", rate="2.5 Gb/sec (1X SDR)")
    nic = nics_of(node)["mlx5_3"]
    assert (nic.gbytes_per_s, nic.lanes, nic.interface, nic.address) == (2.5 / 8, 1, "ib1", "10.2.0.9")
    assert nic.pci.link == Link("0000:28:00.0", 32, 16, 32, 16)


def test_each_port_of_a_dual_port_device_is_a_nic(node):
    node.write("sys/class/infiniband/mlx5_3/ports/2", state="1: DOWN")
    found = nics_of(node)
    assert (found["mlx5_3:1"].up, found["mlx5_3:2"].up, found["mlx5_3:2"].interface) == (True, False, None)


def test_roce_on_a_vlan_takes_the_interface_that_has_the_address(node):
    node.interface("storage", None, node.card("mlx5_2"))
    node.interface("storage.7", "10.77.0.9")
    node.write("sys/class/infiniband/mlx5_2/ports/1/gid_attrs/ndevs", **{"0": "storage", "3": "storage.7"})
    assert nics_of(node)["mlx5_2"].address == "10.77.0.9"


def test_an_interface_without_ipv4_has_its_global_ipv6_address(node):
    node.addresses["ib0"] = None
    rows = f"fd{'0' * 29}7 02 40 00 80 ib0\nfe80{'0' * 27}7 02 40 20 80 ib0"
    node.write("proc/net", if_inet6=rows)
    assert nics_of(node)["mlx5_0"].address == "fd00::7"


def test_the_speeds_of_virtual_nics_are_unknown(build):
    (lab,), (cloud,) = build(namespace_node, ["node0"]), build(efa_node, ["p5"])
    lab.interface("eth0", "192.0.2.2", lab.pci(lab.root_port(1), 2, 0x1AF4, 0x1041, 0x020000, "virtio_net"))
    assert {nic.gbytes_per_s for nic in lab.inventory().nics} == {None}
    assert {nic.gbytes_per_s for nic in cloud.inventory().nics if nic.kind == "efa"} == {None}
    assert nics_of(cloud)["eno1"].gbytes_per_s == 1.25


@pytest.mark.parametrize("text", ["", "-1", "Unknown", "\0\xff"])
def test_files_that_hold_nonsense_read_as_unknown(node, text):
    for path in (node.root / "sys").rglob("*"):
        if path.is_file():
            path.write_text(text)
    assert {(nic.gbytes_per_s, nic.pci and nic.pci.link) for nic in node.inventory().nics} == {(None, None)}


@pytest.mark.parametrize(
    ("wanted", "indices"),
    [("2,0", "20"), ("", ""), ("-1", ""), ("1,9,2", "1"), ("GPU-5", "5"), ("GPU-", ""), (" 3, 4", "34")],
)
def test_visible_devices_are_read_as_cuda_reads_them(node, wanted, indices):
    gpus = node.inventory(CUDA_VISIBLE_DEVICES=wanted).gpus
    assert [gpu.uuid for gpu in gpus.visible] == [f"GPU-{i}-gpu1" for i in indices]
    assert (len(gpus.others), gpus.problem) == (8 - len(indices), None)


def test_a_gpu_that_a_cgroup_denies_is_no_problem(node):
    node.gpus[0].error = pynvml.NVML_ERROR_NO_PERMISSION
    gpus = node.inventory().gpus
    assert (len(gpus.visible), len(gpus.others), gpus.problem) == (7, 1, None)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"error": pynvml.NVML_ERROR_GPU_IS_LOST}, "GPU is lost"),
        ({"answers": {"MigMode": [1, 1]}}, "MIG mode"),
        ({"answers": {"ComputeMode": pynvml.NVML_COMPUTEMODE_PROHIBITED}}, "Prohibited"),
    ],
)
def test_a_broken_gpu_is_a_problem_only_for_ranks_that_were_given_it(node, fault, words):
    vars(node.gpus[1]).update(fault)
    assert words in node.inventory().gpus.problem
    assert node.inventory(CUDA_VISIBLE_DEVICES="0").gpus.problem is None


def test_gpus_without_a_driver_are_a_problem_unless_a_container_was_not_given_them(node):
    node.nvml_error = "Driver Not Loaded"
    assert "Driver Not Loaded" in node.inventory().gpus.problem
    node.write(".", **{".dockerenv": ""})
    assert node.inventory().gpus.problem is None
    node.write("dev", nvidia0="")
    assert node.inventory().gpus.problem


def test_a_gpu_that_sysfs_lacks_is_described_by_nvml_and_counted_once(node):
    link = {"CurrPcieLinkGeneration": 1, "MaxPcieLinkGeneration": 5, "CurrPcieLinkWidth": 16}
    node.gpus = [FakeGpu("0000:fa:00.0", "GPU-a", answers=link | {"MaxPcieLinkWidth": 16})]
    gpus = node.inventory().gpus
    assert ([gpu.pci.link for gpu in gpus.visible], gpus.others) == (
        [Link("0000:fa:00.0", 2.5, 16, 32, 16)],
        (),
    )


@pytest.mark.parametrize(
    ("driver", "kernel", "expected"),
    [
        ("Open Kernel Module", "6.8.0", True),
        ("Open Kernel Module", "4.18.0", None),
        ("Kernel Module", "6.8", False),
    ],
)
def test_gpudirect_without_a_peer_memory_module_needs_the_open_driver(node, driver, kernel, expected):
    shutil.rmtree(node.root / "sys/module/nvidia_peermem")
    node.write("proc/driver/nvidia", version=f"NVRM version: NVIDIA UNIX {driver} for x86_64  570.86")
    node.write("proc/sys/kernel", osrelease=kernel)
    assert node.inventory().gpudirect is expected
