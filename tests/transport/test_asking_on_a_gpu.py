"""Asking the real NCCL, on one GPU with software HCAs. Run with `pytest -m gpu`."""

import json
import subprocess
import sys

import pytest

from tests.launching import TOPODIAG
from tests.measuring import command, failures, needs_gpu, pair_rounds, verdict

STEERED = """
import os
from topodiag.control.deadline import Deadline
from topodiag.probe.inventory import take_inventory
from topodiag.probe import nccl_view as view
from topodiag.probe.nccl_environment import worker_profile
from topodiag.probe.binding import Binding
from topodiag.transport import nccl

def ask(environ):
    query = nccl.NcclQuery(environ)
    query.ask(take_inventory(0).gpus.visible[0].uuid)
    print(*sorted(device.name for device in query.answer(Deadline(60)).devices if device.preferred))

dumps = []
nccl.read_view = lambda *args: dumps.append(args[2]) or view.read_view(*args)
ask(os.environ)
binding = Binding(0, "node0", 0, "", nic_kind="plugin", nccl_topology=view.favouring(dumps[0], ["mlx5_10"]))
ask(worker_profile(binding, "pinned", os.environ).environment)
"""


@pytest.fixture
def fabric(hca_lab):
    """Two rails that are not joined."""
    return lambda nodes=2: hca_lab(nodes=nodes, rails=2, spines=0, mbit=200)


def choices(result):
    rows = (row for row in result["placement"] if row["nic"].startswith("mlx5"))
    return {row["nic"]: row["reason"].partition("; turn")[0] for row in rows}


@needs_gpu
def test_preflight_has_nccls_word_for_each_nic_that_the_site_allows(fabric):
    f = fabric()
    graphs = f.folder / "nccl.conf"
    graphs.write_text("NCCL_GRAPH_FILE=/no/such/graphs.xml\nNCCL_IB_HCA==mlx5_1\n")
    result = verdict(f.run(command("preflight", "nccl"), env={"NCCL_CONF_FILE": graphs}), 0)
    assert choices(result) == {
        "mlx5_1": "NCCL: PHB, GPUDirect",
        "mlx5_10": "not measured: NCCL_IB_HCA leaves it out",
    }
    assert {"check": "NCCL's network", "state": "ok", "detail": "IB"} in result["checks"]


@needs_gpu
def test_where_nccl_cannot_answer_sysfs_decides_and_nccl_is_quoted(fabric):
    result = verdict(fabric().run(command("preflight", "nccl"), env={"NCCL_NET": "Absent"}), 0)
    assert all(reason.startswith("sysfs") for reason in choices(result).values())
    assert "could not describe node[0-1] (Failed to initialize any NET plugin)" in str(result["notes"])


@needs_gpu
def test_one_gpu_measures_each_of_its_two_ports_in_turn(fabric):
    f = fabric(nodes=4)
    f.set_rate(*f.cable("node1/mlx5_10"), 100)
    # With --share-gpu each port would get a rank of its own.
    done = f.run([*TOPODIAG, "diagnose", "--json", "--out", "run", "--size", "8M", "--iters", "1"])
    result = json.loads(done.stdout)
    assert failures(result) == [("endpoint", "node1/mlx5_10")]
    assert ["have the same GPU" in reason for reason in result["incomplete"]] == [True]
    by_turn = {(record.key.turn, end % 2) for record in pair_rounds(f.folder / "run") for end in record.src}
    assert by_turn == {(0, 0), (1, 1)}


@needs_gpu
def test_a_collective_by_rail_does_not_pass_a_second_port_that_nccl_left_idle(fabric):
    """NCCL is told that one HCA fills the GPU's PCIe link, so it takes no second."""
    flags = ("--groups", "rail", "--ops", "all_reduce", "--size", "4M", "--iters", "2")
    result = json.loads(fabric().run([*TOPODIAG, "collectives", "--json", *flags]).stdout)
    same_gpu, idle = result["incomplete"]
    assert "have the same GPU" in same_gpu and "mlx5_10 did not carry its rail's collective" in idle


@needs_gpu
def test_a_topology_file_leads_nccl_to_one_of_two_equal_devices(fabric, monkeypatch):
    f = fabric(nodes=1)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(f.folder / "lib"), prepend=":")
    line = f.inside("node0", f.with_hcas([sys.executable, "-c", STEERED]))
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["mlx5_1 mlx5_10", "mlx5_10"], done.stderr
