"""The table of host checks, in a job and under `preflight --node`, on hosts made of files."""

import json
import shutil
import subprocess
import sys

import pynvml
import pytest

from tests.probe.checking import HOSTS, POD, check, not_ok
from tests.probe.machines import (
    DGX_RAILS,
    HDR,
    efa_node,
    eight_nic_node,
    four_nic_node,
    launch,
    namespace_node,
)
from tests.probe.real_machines import shapes
from topodiag.journal.records import Notice
from topodiag.probe import gpus, nics, preflight
from topodiag.probe.place import place
from topodiag.probe.preflight import HostCheck, check_launch, describe_checks

NAMED = f"[{', '.join(DGX_RAILS)}]"


@pytest.fixture
def pod(build):
    return build(hosts=HOSTS)


@pytest.mark.parametrize("topology", [POD, None])
def test_a_healthy_pod_passes_every_check(pod, topology):
    found = check(launch(pod, 8), topology)
    assert (found.faults, not_ok(found), len(found.rows)) == ([], {}, 16)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize(
    ("shape", "hosts"),
    [(four_nic_node, HOSTS), (efa_node, HOSTS), (namespace_node, HOSTS), (None, ["laptop"])],
)
def test_other_healthy_hosts_give_no_warning(build, shape, hosts, transport):
    found = check(launch(build(shape, hosts), 8), None, transport)
    assert (found.faults, set(not_ok(found).values()) - {"unknown"}) == ([], set())


def test_what_is_unknown_on_a_thousand_hosts_is_one_line(build):
    view = build(namespace_node, ["node0"])[0].inventory()
    found = check([view._replace(rank=i, host=f"node{i}") for i in range(1000)], None, "tcp")
    (notice,) = found.notices
    assert (notice.level, notice.kind) == ("note", "unknown")
    assert "Port rates" in notice.message and " node[0-999]:" in notice.message


@pytest.fixture
def check_node(cli, monkeypatch, tmp_path):
    """Run the command on a machine, as a prolog would; return its status and output."""

    def run(machine, *flags, rails=None):
        monkeypatch.setattr(gpus, "library", machine.library)
        monkeypatch.setattr(nics, "ipv4_address", machine.addresses.get)
        monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(machine.root))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setenv("PMI_RANK", "3")
        if rails:
            (tmp_path / "pod.yaml").write_text(f"nodes: gpu[1-4]\nrails: {rails}\nspeed: 400G\n")
            flags += ("--topology", tmp_path / "pod.yaml")
        status, out, err = cli("preflight", "--node", *flags)
        return status, out + err

    return run


@pytest.mark.parametrize(
    "shape, rails",
    [
        (eight_nic_node, None),
        (eight_nic_node, NAMED),
        (eight_nic_node, 8),
        (four_nic_node, None),
        (efa_node, None),
        (shapes.gb200, None),
        (shapes.bonds, None),
    ],
)
def test_a_healthy_host_passes(build, check_node, shape, rails):
    status, out = check_node(*build(shape, ["gpu1"]), rails=rails)
    assert (status, out.splitlines()[0]) == (0, "PASS: every GPU and rail is fit")


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_host_with_no_gpu_does_not_pass(build, check_node, flags):
    status, out = check_node(*build(namespace_node, ["gpu1"]), *flags)
    assert (status, "Found no GPU to check on gpu1" in out, "--gpus 0" in out) == (3, True, True)


def test_a_host_that_is_meant_to_have_no_gpu_passes_for_its_rails_alone(build, check_node):
    status, out = check_node(*build(namespace_node, ["gpu1"]), "--gpus", 0)
    assert (status, out.splitlines()[0]) == (0, "PASS: every rail is fit")


def lose_gpu(machine):
    machine.gpus[7].error = pynvml.NVML_ERROR_GPU_IS_LOST


def stop_driver(machine):
    machine.nvml_error = "Driver Not Loaded"
    machine.write("dev", nvidia0="")


def remove_gpu(machine):
    (machine.root / "sys/bus/pci/devices" / machine.gpus.pop().bus_id).unlink()


def remove_nic(machine):
    shutil.rmtree(machine.root / "sys/class/infiniband/mlx5_11")
    shutil.rmtree(machine.root / "sys/class/net/ib7")


@pytest.mark.parametrize("rails", [None, NAMED])
@pytest.mark.parametrize(
    "fault, words",
    [
        (lambda machine: machine.take_down("mlx5_11"), "mlx5_11 is not up"),
        (lambda machine: machine.set_port("mlx5_9", rate=HDR), "mlx5_9 runs at 200G"),
        (lambda machine: machine.write(machine.card("mlx5_6"), current_link_width=4), "PCIe link of mlx5_6"),
        (lambda machine: machine.write(machine.gpu_folder(7), current_link_width=4), "PCIe link of GPU"),
        (lose_gpu, "a GPU does not answer"),
        (stop_driver, "NVML does not start"),
        (remove_gpu, "has 7 GPUs, not 8"),
    ],
)
def test_a_fault_of_any_gpu_or_rail_fails_in_the_first_line(build, check_node, fault, words, rails):
    (machine,) = build(hosts=["gpu1"])
    fault(machine)
    status, out = check_node(machine, "--gpus", 8, rails=rails)
    assert status == 1
    assert out.startswith("FAIL: ") and words in out.splitlines()[0]


@pytest.mark.parametrize(
    "rails, status, words",
    [(NAMED, 1, "has no mlx5_11"), (8, 1, "no NIC is behind"), (None, 0, "no NIC is behind")],
)
def test_a_nic_that_left_the_bus_fails_by_the_topology_and_else_warns(
    build, check_node, rails, status, words
):
    (machine,) = build(hosts=["gpu1"])
    remove_nic(machine)
    done = check_node(machine, rails=rails)
    assert done[0] == status and words in done[1].splitlines()[0]


def test_a_gpu_that_the_driver_does_not_list_is_no_pass(build, check_node):
    (machine,) = build(hosts=["gpu1"])
    machine.gpus.pop()
    assert check_node(machine)[0] == check_node(machine, "--json")[0] == 3


def test_a_host_without_gpus_fails_for_a_rail_that_is_down_or_absent(build, check_node):
    (machine,) = build(namespace_node, ["gpu1"])
    assert check_node(machine, rails="[ib0, ib1]")[0] == 1
    machine.write("sys/class/net/rail1", operstate="down")
    assert check_node(machine)[0] == check_node(machine, rails="[rail0, rail1]")[0] == 1


def test_a_host_that_the_topology_lacks_is_a_mistake_and_not_a_fault(build, check_node):
    assert check_node(*build(hosts=["login1"]), rails=NAMED)[0] == 2


def test_a_waiver_lets_a_known_fault_pass_and_the_run_can_be_stored(build, check_node, cli, tmp_path):
    (machine,) = build(hosts=["gpu1"])
    machine.take_down("mlx5_3")
    (tmp_path / "w.yaml").write_text('waivers: [{finding: "missing:gpu1/mlx5_3", reason: RMA}]')
    status, out = check_node(machine, "--json", "--waivers", tmp_path / "w.yaml", "--out", tmp_path / "run")
    assert (status, [f["id"] for f in json.loads(out)["findings"]]) == (0, ["missing:gpu1/mlx5_3"])
    assert check_node(machine, "--waivers", tmp_path / "w.yaml")[0] == 0
    assert check_node(machine, "--json")[0] == 1
    assert "missing gpu1/mlx5_3" in cli("analyze", tmp_path / "run")[1]


def test_it_loads_no_mpi_and_no_numerical_library_and_leaves_no_file(tmp_path):
    program = "import sys; sys.modules.update(mpi4py=None, numpy=None)\n"
    program += "from topodiag.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "preflight", "--node"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "\nGPUs " in done.stdout, done.stderr
    assert not list(tmp_path.iterdir())


def check_kernel(placement):
    """A host check as a contributor would add one."""
    for host in placement.hosts:
        if host.ranks[0].versions["kernel"].startswith("4."):
            yield Notice("fail", "node", host.name, f"{host.name} runs too old a kernel.", "Upgrade it.")


@pytest.mark.parametrize("kernel, status, state", [("6.8.0", 0, "ok"), ("4.18.0", 1, "fail")])
def test_one_function_and_one_line_add_a_host_check_to_a_job_and_to_a_node(
    build, check_node, monkeypatch, kernel, status, state
):
    added = HostCheck("kernel", check_kernel, "new enough")
    monkeypatch.setattr(preflight, "HOST_CHECKS", [*preflight.HOST_CHECKS, added])
    machines = build()
    for machine in machines:
        machine.write("proc/sys/kernel", osrelease=kernel)
    faulty = ["gpu1", "gpu2"] if status else []

    inventories = launch(machines, 8)
    placement = place(inventories, None, "auto", False)
    notices = check_launch(placement)
    assert [notice.target for notice in notices if notice.level == "fail"] == faulty
    assert describe_checks(placement)[-1][:2] == ("kernel", state)

    node_status, out = check_node(machines[0], "--json")
    result = json.loads(out)
    assert (node_status, [finding["target"] for finding in result["findings"]]) == (status, faulty[:1])
    assert (result["checks"][-1]["check"], result["checks"][-1]["state"]) == ("kernel", state)
