"""The test fabric is what other tests take it to be."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launching import CHECKOUT, find_launcher

WHO = """
import json, os, socket
from mpi4py import MPI
nics = [name for _, name in socket.if_nameindex() if name.startswith("rail")]
everyone = MPI.COMM_WORLD.gather([socket.gethostname(), nics, os.environ.get("NCCL_HOSTID"), os.getpid()])
if everyone: print(json.dumps(everyone))
"""


def transfer(fabric, src, dst):
    """Return the Mbit/s from one (node, rail) to another."""
    ends = [(n * fabric.shape.rails + r, fabric.address(f"node{n}/rail{r}")) for n, r in (src, dst)]
    done = fabric.run([sys.executable, Path(__file__).with_name("transfer.py"), *ends[0], *ends[1]])
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
@pytest.mark.parametrize("per_nic", [False, True])
def test_ranks_sit_on_the_chosen_nodes_and_mpi_stays_off_the_rails(lab, mpi, per_nic):
    if find_launcher(mpi) is None:
        pytest.skip(f"{mpi} is not installed")
    fabric = lab(nodes=3, namespace_per_nic=per_nic)
    job = fabric.start([sys.executable, "-c", WHO], nodes=[0, 2], mpi=mpi)
    done = job.finish()
    assert done.returncode == 0, done.stderr
    hosts, nics, host_ids, pids = zip(*json.loads(done.stdout), strict=True)
    assert hosts == ("node0", "node0", "node2", "node2")
    assert nics == ((["rail0"], ["rail1"]) * 2 if per_nic else (["rail0", "rail1"],) * 4)
    assert len(set(host_ids)) == (4 if per_nic else 1)
    assert job.rank_pid(3) == pids[3]
    assert not any(fabric.counters().values())


def test_a_rate_set_one_way_slows_only_that_way(lab):
    fabric = lab(nodes=2, rails=1, spines=0)
    fabric.set_rate("node0/rail0", "leaf0", 50, one_way=True)
    assert transfer(fabric, (0, 0), (1, 0)) == pytest.approx(50, rel=0.1)
    assert transfer(fabric, (1, 0), (0, 0)) == pytest.approx(100, rel=0.1)


def test_a_cut_cable_carries_nothing_until_healed_and_keeps_its_rate(lab):
    fabric = lab(nodes=2, rails=1, spines=0)
    fabric.cut("node1/rail0", "leaf0")
    fabric.set_rate("node1/rail0", "leaf0", 50)
    assert transfer(fabric, (0, 0), (1, 0)) == 0
    fabric.heal("node1/rail0", "leaf0")
    assert transfer(fabric, (0, 0), (1, 0)) == pytest.approx(50, rel=0.1)


@pytest.mark.parametrize("routing", ["static", "l3", "l4"])
def test_traffic_between_rails_takes_one_spine_at_the_uplink_rate(lab, routing):
    fabric = lab(nodes=2, routing=routing, uplink_mbit=60)
    assert transfer(fabric, (0, 0), (1, 1)) == pytest.approx(60, rel=0.1)
    busy = {way for way, sent in fabric.counters().items() if sent > 1e6}
    spines = ["spine1"] if routing == "static" else ["spine0", "spine1"]
    assert busy in [
        {("node0/rail0", "leaf0"), ("leaf0", spine), (spine, "leaf1"), ("leaf1", "node1/rail1")}
        for spine in spines
    ]


def test_rails_without_spines_are_not_joined(lab):
    assert transfer(lab(nodes=2, spines=0), (0, 0), (1, 1)) == 0


def test_a_fabric_goes_even_when_its_owner_is_killed(lab):
    script = "from tests.lab.fabric import Lab\nwith Lab(nodes=1) as l: print(l.folder, flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], cwd=CHECKOUT, stdin=pipe, stdout=pipe) as owner:
        folder = Path(owner.stdout.readline().decode().strip())
        assert list(Path("/run/netns").glob(f"{folder.name}-*"))
        os.kill(owner.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(Path("/run/netns").glob(f"{folder.name}-*"))


@pytest.mark.parametrize("mpi", [None, "openmpi"])
def test_local_ranks_form_one_job(mpirun, mpi):
    done = mpirun(3, sys.executable, "-c", WHO, mpi=mpi)
    assert len(json.loads(done.stdout)) == 3
