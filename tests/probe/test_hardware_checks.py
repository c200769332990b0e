"""The checks of ports, PCIe links and GPUDirect, each with a faulty and a healthy case."""

import shutil
from types import SimpleNamespace

import pytest

from tests.probe.checking import HOSTS, POD, check, not_ok
from tests.probe.machines import (
    DGX_RAILS,
    HDR,
    eight_nic_node,
    four_nic_node,
    launch,
    topology_of,
)

SLOW = "2.5 GT/s PCIe"


@pytest.fixture
def pod(build):
    return build(hosts=HOSTS)


@pytest.mark.parametrize("transport", ["nccl", "tcp"])
def test_two_names_for_one_nic_are_incomplete(pod, transport):
    found = check(launch(pod, 2), topology_of(HOSTS, ["mlx5_0", "ib0"]), transport)
    assert ("incomplete", "same-nic", "") in found.faults
    assert found.rows["NICs"] == "fail"


def test_a_storage_nic_named_as_a_rail_is_pointed_out(pod):
    found = check(launch(pod, 8), topology_of(HOSTS, [*DGX_RAILS[:7], "mlx5_7"]))
    assert found.faults == [("warn", "placement", "pod")]
    assert "uses gpu1/mlx5_7, but shares a PCIe switch with mlx5_11" in found.text


def test_a_port_without_a_subnet_manager_is_one_failure_with_its_fix(pod):
    pod[1].set_port("mlx5_3", state="2: INIT", rate=HDR)
    found = check(launch(pod, 8))
    assert (found.faults, not_ok(found)) == ([("fail", "missing", "gpu2/mlx5_3")], {"port state": "fail"})
    assert "subnet manager" in found.text


@pytest.mark.parametrize("topology", [POD, None])
@pytest.mark.parametrize("rate", [HDR, "100 Gb/sec (1X NDR)", "200 Gb/sec (2X NDR)"])
def test_a_slow_or_narrow_port_is_degraded(pod, topology, rate):
    pod[1].set_port("mlx5_3", rate=rate)
    found = check(launch(pod, 8), topology)
    assert (found.faults, not_ok(found)) == (
        [("fail", "degraded", "gpu2/mlx5_3")],
        {"port rate and width": "fail"},
    )
    assert "not 400G" in found.text


def test_a_slow_storage_port_is_no_concern(pod):
    pod[1].set_port("mlx5_1", rate=HDR)
    pod[1].take_down("mlx5_7")
    assert check(launch(pod, 8), None).faults == []


def test_ports_are_checked_on_hosts_without_gpus_too(pod):
    pod[1].set_port("mlx5_3", rate=HDR)
    assert check(launch(pod, 8), transport="mpi").faults == [("fail", "degraded", "gpu2/mlx5_3")]


@pytest.mark.parametrize(
    ("hosts", "rails", "fault"),
    [
        ([1], DGX_RAILS, ("node", "gpu2")),
        ([0, 1, 2], ["mlx5_9"], ("rail", "mlx5_9")),
        ([0, 1, 2], DGX_RAILS, ("cluster", "pod")),
    ],
)
def test_ports_that_are_slow_together_are_one_finding(pod, hosts, rails, fault):
    for host in hosts:
        for rail in rails:
            pod[host].set_port(rail, rate=HDR)
    assert check(launch(pod, 8)).faults == [("fail", *fault)]


def test_ports_faster_than_the_file_says_are_pointed_out(pod):
    found = check(launch(pod, 8), topology_of(HOSTS, gbytes_per_s=25))
    assert (found.faults, not_ok(found)) == ([], {"port rate and width": "warn"})


@pytest.mark.parametrize("link", [{"current_link_width": 8}, {"current_link_speed": "16.0 GT/s PCIe"}])
def test_a_nic_whose_pcie_link_cannot_fill_its_port_fails(pod, link):
    pod[0].write(pod[0].card("mlx5_4"), **link)
    found = check(launch(pod, 8))
    assert (found.faults, not_ok(found)) == ([("fail", "degraded", "gpu1/mlx5_4")], {"PCIe": "fail"})


def test_a_reduced_link_that_still_fills_the_port_warns(build):
    machines = build(four_nic_node)
    machines[0].write(machines[0].card("mlx5_2"), current_link_width=8)
    assert check(launch(machines, 8), None).faults == [("warn", "degraded", "gpu1/mlx5_2")]


@pytest.mark.parametrize(("shape", "faults"), [(four_nic_node, 0), (eight_nic_node, 1)])
def test_a_card_in_an_older_slot_warns_only_if_the_slot_holds_it_back(build, shape, faults):
    machines = build(shape)
    machines[0].write(machines[0].card("mlx5_0"), current_link_speed="16.0 GT/s PCIe")
    machines[0].write(machines[0].card("mlx5_0").parent, max_link_speed="16.0 GT/s PCIe")
    assert check(launch(machines, 8), None).faults == [("warn", "degraded", "gpu1/mlx5_0")] * faults


def test_an_idle_gpus_slow_link_is_power_saving_and_a_busy_ones_is_a_fault(pod):
    pod[2].write(pod[2].gpu_folder(1), current_link_speed=SLOW)
    found = check(launch(pod, 8))
    assert (found.faults, not_ok(found)) == ([], {"PCIe": "unknown"})
    pod[2].gpus[1].answers["UtilizationRates"] = SimpleNamespace(gpu=97)
    assert check(launch(pod, 8)).faults == [("fail", "degraded", "gpu3/mlx5_3")]


@pytest.mark.parametrize(("state", "level"), [(0, "fail"), (8, "warn")])
def test_a_gpu_that_lost_lanes_is_degraded(pod, state, level):
    pod[2].write(pod[2].gpu_folder(1), current_link_width=4)
    pod[2].gpus[1].answers["PerformanceState"] = state
    assert check(launch(pod, 8)).faults == [(level, "degraded", "gpu3/mlx5_3")]


def test_a_narrow_link_above_a_switch_is_one_warning(build):
    machines = build(four_nic_node, nics_per_switch=2)
    machines[0].write(machines[0].card("mlx5_2").parents[1], current_link_width=4)
    found = check(launch(machines, 8), None)
    assert found.faults == [("warn", "degraded", "gpu1/mlx5_2")]
    assert found.text.count("the switch 0000:21:00.0") == 1


@pytest.mark.parametrize(
    "bridge",
    [
        {"vendor": "0x1b36", "current_link_speed": SLOW, "current_link_width": 1},
        {"current_link_speed": "Unknown", "current_link_width": 0, "max_link_width": 255},
        {"current_link_speed": SLOW, "current_link_width": 1, "max_link_speed": SLOW, "max_link_width": 1},
    ],
)
def test_virtual_bridges_are_no_fault_and_hide_none(pod, bridge):
    for folder in pod[0].card("mlx5_0").parents[:3]:
        pod[0].write(folder, **bridge)
    assert check(launch(pod, 8)).faults == []
    pod[0].write(pod[0].card("mlx5_0"), current_link_width=8)
    assert check(launch(pod, 8)).faults == [("fail", "degraded", "gpu1/mlx5_0")]


def test_a_slow_port_on_a_narrow_card_is_one_finding(pod):
    pod[0].set_port("mlx5_4", rate=HDR)
    pod[0].write(pod[0].card("mlx5_4"), current_link_width=8)
    found = check(launch(pod, 8))
    assert found.faults == [("fail", "degraded", "gpu1/mlx5_4")]
    assert "200G" in found.text and "x8" in found.text


def test_missing_gpudirect_is_one_finding_about_the_host(pod):
    shutil.rmtree(pod[1].root / "sys/module/nvidia_peermem")
    assert not_ok(check(launch(pod, 8))) == {"GPUDirect": "unknown"}
    pod[1].write("proc/driver/nvidia", version="NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86")
    assert check(launch(pod, 8)).faults == [("warn", "node", "gpu2")]


def test_a_card_under_its_own_maximum_in_a_virtual_machine_may_just_be_in_an_older_slot(build):
    machines = build(four_nic_node)
    machines[0].write(machines[0].card("mlx5_0"), current_link_speed="16.0 GT/s PCIe")
    assert check(launch(machines, 8), None).faults == [("warn", "degraded", "gpu1/mlx5_0")]
    machines[0].write(machines[0].card("mlx5_0").parent, vendor="0x1b36")
    assert check(launch(machines, 8), None).faults == []


def test_a_gpu_whose_nic_is_on_the_other_socket_is_pointed_out(build):
    machines = build(None)
    for machine in machines:
        machine.gpu(machine.root_port(0x10, 0), 0x11, 0)
        machine.rdma("mlx5_0", machine.connectx(machine.root_port(0x20, 1), 0x21, 1))
    found = check(launch(machines, 1), None)
    assert (found.faults, found.rows["GPU to NIC"]) == ([], "warn")
