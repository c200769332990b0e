"""Orders and replies through one rank of each node, as in a large job."""

import os
import signal

import pytest

from tests.measuring import failures, verdict, wait_for_round, with_patch

RELAYED = """
from topodiag.runner import dispatch
dispatch._FEWEST_RANKS_FOR_RELAYS = 0
"""
COUNTING = """
import atexit
from topodiag.control.mpi import MpiControl
heard = set()
def poll(self, poll=MpiControl.poll):
    if (arrival := poll(self)) and self.rank == 0 and "Teardown" in str(arrival):
        heard.add(arrival[0])
    return arrival
MpiControl.poll = poll
atexit.register(lambda: heard and sys.stderr.write(f"heard from {sorted(heard)}"))
"""


def relayed(name, fabric, *flags, patch=""):
    usual = ("--json", "--transport=tcp", "--topology", fabric.topology, "--size=2M", "-n2")
    return with_patch(RELAYED + patch, name, *usual, *flags)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_rank_0_hears_from_one_rank_of_each_node_and_all_are_measured(lab, mpi):
    fabric = lab(nodes=2, rails=3, uplink_mbit=400)
    done = fabric.run(relayed("bisection", fabric, patch=COUNTING), mpi=mpi)
    assert verdict(done, 0)["endpoints"]["measured"] == 6
    assert "heard from [1, 3]" in done.stderr


def test_an_error_behind_a_relay_ends_its_partners_wait(lab):
    patch = """
from topodiag.control.launcher import launcher_rank
from topodiag.transport.tcp import TcpTransport
from topodiag.transport.worker import WorkerDied
def die(*_):
    raise WorkerDied("its worker was killed")
if launcher_rank() == 3:
    TcpTransport.connect = die"""
    fabric = lab(uplink_mbit=400)
    done = fabric.run(relayed("bisection", fabric, "--timeout=600", patch=patch))
    assert "its worker was killed" in str(verdict(done, 3)["incomplete"])


@pytest.mark.parametrize(
    ("rank", "label"), [(2, "node1/rail0"), (3, "node1/rail1")], ids=["relay", "behind it"]
)
def test_only_the_rank_that_stopped_is_named(lab, rank, label):
    fabric = lab(nodes=2, uplink_mbit=400)
    job = fabric.start(relayed("diagnose", fabric, "--timeout=2"))
    wait_for_round(job)
    os.kill(job.rank_pid(rank), signal.SIGSTOP)
    assert failures(verdict(job.finish(60), 1)) == [("stall", label)]
