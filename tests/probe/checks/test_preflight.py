"""Each check of a launch, with a faulty and a healthy case."""

import shutil
from types import SimpleNamespace

import pynvml
import pytest

from tests.probe.machines import (
    DGX_RAILS,
    HDR,
    FakeGpu,
    efa_node,
    eight_nic_node,
    four_nic_node,
    launch,
    namespace_node,
    topology_of,
)
from topodiag.probe.limits import CpuQuota
from topodiag.probe.place import place
from topodiag.probe.preflight import check_launch, describe_checks

HOSTS = ("gpu1", "gpu2", "gpu3")
POD = topology_of(HOSTS)
ONE_RAIL = topology_of(HOSTS, DGX_RAILS[:1])
SLOW = "2.5 GT/s PCIe"


@pytest.fixture
def pod(build):
    return build(hosts=HOSTS)


def check(inventories, topology=POD, transport="auto", share_gpu=False):
    placement = place(inventories, topology, transport, share_gpu)
    notices = [*placement.notices, *check_launch(inventories, placement)]
    return SimpleNamespace(
        faults=[(n.level, n.kind, n.target) for n in notices if n.level != "note"],
        text=" ".join(f"{n.message} {n.action}" for n in notices),
        notices=notices,
        rows={name: state for name, state, _ in describe_checks(inventories, placement)},
    )


def not_ok(found):
    return {name: state for name, state in found.rows.items() if state != "ok"}


@pytest.mark.parametrize("topology", [POD, None])
def test_a_healthy_pod_passes_every_check(pod, topology):
    found = check(launch(pod, 8), topology)
    assert (found.faults, not_ok(found), len(found.rows)) == ([], {}, 12)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize(
    ("shape", "hosts"),
    [(four_nic_node, HOSTS), (efa_node, HOSTS), (namespace_node, HOSTS), (None, ["laptop"])],
)
def test_other_healthy_hosts_give_no_warning(build, shape, hosts, transport):
    found = check(launch(build(shape, hosts), 8), None, transport)
    assert (found.faults, set(not_ok(found).values()) - {"unknown"}) == ([], set())


@pytest.mark.parametrize("topology", [POD, None])
def test_a_live_port_without_a_rank_is_incomplete(pod, topology):
    found = check(launch(pod, 8)[:-1], topology)
    assert (found.faults, not_ok(found)) == (
        [("incomplete", "no-rank", "")],
        {"ranks": "fail", "GPUs": "warn"},
    )
    assert "No rank drives gpu3/mlx5_11," in found.text


def test_without_gpus_too_few_ranks_are_only_pointed_out(pod):
    found = check(launch(pod, 8)[:-1], transport="tcp")
    assert (found.faults, not_ok(found)) == ([], {"ranks": "warn"})


@pytest.mark.parametrize(
    ("rails", "faults"), [("0123", [("incomplete", "no-rank", "")]), (DGX_RAILS[:4], [])]
)
def test_a_topology_leaves_live_ports_out_only_by_naming_the_others(pod, rails, faults):
    assert check(launch(pod, 8), topology_of(HOSTS, rails)).faults == faults


def test_a_forgotten_host_file_is_incomplete(pod):
    assert check(launch(pod[:1], 24)).faults == [("incomplete", "one-host", "")]


def test_one_gpu_under_two_host_names_is_incomplete_unless_it_is_meant(build):
    machines = build(namespace_node)
    for machine in machines:
        machine.gpus = [FakeGpu("0000:01:00.0", "GPU-only")]
    assert check(launch(machines, 2), None).faults == [("incomplete", "same-gpu", "")]
    assert check(launch(machines, 2), None, share_gpu=True).faults == []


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


def test_a_host_with_another_driver_and_firmware_is_one_finding(pod):
    pod[1].driver = "550.54"
    pod[1].write("sys/class/infiniband/mlx5_9", fw_ver="28.36.1010")
    found = check(launch(pod, 8))
    assert found.faults == [("warn", "drift", "gpu2")]
    assert "nvidia driver 550.54, where 2 hosts have 570.86" in found.text and "28.36.1010" in found.text


def test_of_two_hosts_that_differ_neither_is_blamed(pod):
    first, second = launch(pod[:2], 1)
    inventories = [first._replace(versions={"nccl": "2.28.9"}), second._replace(versions={"nccl": "2.21.5"})]
    found = check(inventories, ONE_RAIL)
    assert found.faults == [("warn", "drift", "pod")]
    assert "2.28.9 on gpu1; 2.21.5 on gpu2" in found.text


def test_settings_that_differ_are_found_unless_each_host_has_its_own(pod):
    inventories = [m.inventory(i, NCCL_HOSTID=m.host, NCCL_DEBUG_FILE=m.host) for i, m in enumerate(pod)]
    assert check(inventories, ONE_RAIL).faults == []
    found = check([pod[0].inventory(0, NCCL_IB_GID_INDEX="3"), *inventories[1:]], ONE_RAIL)
    assert found.faults == [("warn", "drift", "gpu1")]
    assert "NCCL_IB_GID_INDEX 3, where 2 hosts have (unset)" in found.text


def test_what_is_unknown_on_a_thousand_hosts_is_one_line(build):
    view = build(namespace_node, ["node0"])[0].inventory()
    found = check([view._replace(rank=i, host=f"node{i}") for i in range(1000)], None, "tcp")
    assert [notice.message for notice in found.notices] == [
        "Port rates are unknown on node[0-999]: the NICs are virtual, or do not say."
    ]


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


@pytest.mark.parametrize("transport", ["tcp", "mpi"])
@pytest.mark.parametrize(("down", "level"), [(3, "incomplete"), (2, "incomplete"), (1, "note")])
def test_rails_that_are_down_on_every_host_are_not_passed_over(build, transport, down, level):
    machines = build(namespace_node, rails=range(3))
    for machine in machines:
        for rail in range(down):
            machine.write(f"sys/class/net/rail{rail}", operstate="down")
    found = check(launch(machines, 3), None, transport)
    assert [notice.level for notice in found.notices if notice.kind == "passed-over"] == [level]


@pytest.mark.parametrize(
    ("state", "faults"), [("4: ACTIVE", []), ("2: INIT", [("incomplete", "passed-over", "")])]
)
def test_a_fabric_without_a_subnet_manager_does_not_pass_on_the_management_network(build, state, faults):
    machines = build(None)
    for machine in machines:
        machine.management()
        machine.write("sys/module/nvidia_peermem", version="570.86")
        machine.gpu(machine.root_port(0x10), 0x11)
        machine.rdma("mlx5_0", machine.connectx(machine.root_port(0x20), 0x21))
        machine.set_port("mlx5_0", state=state)
    assert check(launch(machines, 1), None).faults == faults


@pytest.mark.parametrize("by_cgroup", [False, True])
def test_a_cgroup_for_each_rank_fences_its_gpu_and_a_variable_does_not(build, by_cgroup):
    (machine,), inventories = build(hosts=["gpu1"]), []
    for rank in range(2):
        for gpu in machine.gpus:
            barred = by_cgroup and gpu is not machine.gpus[rank]
            gpu.error = pynvml.NVML_ERROR_NO_PERMISSION if barred else None
        inventories.append(machine.inventory(rank, CUDA_VISIBLE_DEVICES=machine.gpus[rank].uuid))
    assert [binding.fenced for binding in place(inventories, None, "auto", False).bindings] == [by_cgroup] * 2
    assert ("--gpu-bind=none" in check(inventories, None).text) == by_cgroup


def test_a_job_with_one_cpu_for_each_gpu_is_warned(pod):
    pod[1].cpus = range(8)
    found = check(launch(pod, 8))
    assert (found.faults, not_ok(found)) == ([], {"CPUs": "warn"})
    assert "GPU on gpu2," in found.text and "salloc --exclusive" in found.text
    assert short_of_cpus(launch(pod, 8)) == list(range(8, 16))


def short_of_cpus(inventories):
    return [end for n in check(inventories).notices if n.kind == "few-cpus" for end in n.endpoints]


@pytest.mark.parametrize(
    ("cpus_of", "short"),
    [
        (lambda rank: range(16), False),
        (lambda rank: range(15), True),
        (lambda rank: (2 * rank, 2 * rank + 1), False),
        (lambda rank: range(1, 64) if rank else (0,), True),
        (lambda rank: (rank,) if rank < 8 else range(64), True),
    ],
    ids=["two-each", "one-short", "two-of-its-own", "one-rank-confined", "only-surplus-ranks-have-more"],
)
def test_each_worker_needs_two_cpus_within_its_own_cpuset(pod, cpus_of, short):
    inventories = [rank._replace(cpus=tuple(cpus_of(rank.rank % 10))) for rank in launch(pod, 10)]
    assert bool(short_of_cpus(inventories)) == short


@pytest.mark.parametrize(
    ("cgroup", "folder", "files", "short"),
    [
        ("0::/", "", {"cpu.max": "800000 100000"}, True),
        ("0::/", "", {"cpu.max": "1600000 100000"}, False),
        ("0::/", "", {"cpu.max": "max 100000"}, False),
        ("0::/pod/container", "pod", {"cpu.max": "800000 100000"}, True),
        ("0::/other", "pod", {"cpu.max": "800000 100000"}, False),
        ("4:cpu,cpuacct:/docker/1a", "cpu", {"cpu.cfs_quota_us": 400000, "cpu.cfs_period_us": 100000}, True),
        ("4:cpu,cpuacct:/", "cpu", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, False),
    ],
)
def test_a_quota_of_cpu_time_counts_like_too_few_cpus(pod, cgroup, folder, files, short):
    pod[0].write("proc/self", cgroup=cgroup)
    pod[0].write(f"sys/fs/cgroup/{folder}", **files)
    assert short_of_cpus(launch(pod, 8)) == (list(range(8)) if short else [])


def test_containers_with_a_quota_each_do_not_share_one(pod):
    inventories = [rank._replace(cpu_quota=CpuQuota(2, rank.rank)) for rank in launch(pod, 8)]
    assert short_of_cpus(inventories) == []
