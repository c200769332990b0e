"""The checks of ranks, limits and software, each with a faulty and a healthy case."""

import re

import pynvml
import pytest

from tests.probe.checking import HOSTS, ONE_RAIL, POD, check, not_ok
from tests.probe.machines import (
    DGX_RAILS,
    FakeGpu,
    eight_nic_node,
    launch,
    namespace_node,
    topology_of,
)
from tests.probe.real_machines import nccl_model, shapes
from tests.probe.real_machines.job import Job
from topodiag.errors import UnfitHosts
from topodiag.probe.limits import CpuQuota
from topodiag.probe.nccl_view import read_view
from topodiag.probe.place import place

FOUR_HOSTS = ("gpu1", "gpu2", "gpu3", "gpu4")


@pytest.fixture
def pod(build):
    return build(hosts=HOSTS)


@pytest.mark.parametrize("topology", [POD, None])
def test_a_live_port_without_a_rank_is_incomplete(pod, topology):
    found = check(launch(pod, 8)[:-1], topology)
    assert (found.faults, not_ok(found)) == (
        [("incomplete", "no-rank", "")],
        {"ranks": "fail", "GPUs": "warn"},
    )
    assert [" gpu3/mlx5_11," in n.message for n in found.notices if n.level == "incomplete"] == [True]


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


@pytest.fixture
def install(monkeypatch):
    def install(version, paths=False, hosts=FOUR_HOSTS):
        def read(uuid, log, dump, site):
            if log.partition(":")[0] in hosts:
                log = f"NCCL version {version}+cuda12.9\n" + (log if paths else re.sub(r"NET/0-.*", "", log))
            return read_view(uuid, log, dump, site)

        monkeypatch.setattr(nccl_model, "read_view", read)

    return install


@pytest.mark.parametrize("shape", [shapes.gb200, shapes.ndv5])
@pytest.mark.parametrize("version", ["2.9.9", "2.27.7", "2.28.3"])
def test_it_is_refused_by_name_where_the_pci_bus_does_not_show_a_gpus_nic(build, install, shape, version):
    install(version, hosts=("gpu2", "gpu3"))
    with pytest.raises(UnfitHosts) as refusal:
        Job(build(shape, FOUR_HOSTS))
    assert refusal.value.hosts == ("gpu2", "gpu3")
    assert f"NCCL {version} on gpu[2-3]" in str(refusal.value) and "2.28.7" in str(refusal.value)


@pytest.mark.parametrize("version", ["2.28.7", "2.32.7", "3.0.0"])
def test_later_releases_are_taken(build, install, version):
    install(version, paths=True)
    assert Job(build(shapes.gb200, FOUR_HOSTS)).nics_by_gpu() == list(shapes.GB200_NICS)


def test_it_still_serves_where_each_gpu_shares_a_switch_with_its_nic(build, install):
    install("2.27.7")
    job = Job(build(eight_nic_node, FOUR_HOSTS))
    assert (job.nics_by_gpu(), job.faults) == (list(DGX_RAILS), [])
    assert job.run("bisection").verdict == "pass"
    slow = {f"{host}/{nic}": 0.5 for host in FOUR_HOSTS for nic in DGX_RAILS}
    assert job.run("bisection", slow).verdict == "fail"
