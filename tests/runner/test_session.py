"""Dead cables, stopped ranks and signals on the namespace fabric: every run ends, and none passes."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.launching import TOPODIAG
from tests.measuring import command, failures, notice_kinds, pair_rounds, verdict, wait_for_round
from topodiag.journal.reader import open_run

NIC = ("node1/rail1", "leaf1")
SHORT_ROUNDS = ("--size", "2M", "--iters", "2")


def tcp(name, fabric, *args):
    return command(name, "tcp", "--topology", fabric.topology, "--out", "run", "--timeout", "2", *args)


def analysed(cli, fabric):
    status, out, _ = cli("analyze", fabric.folder / "run", "--json")
    return status, json.loads(out)


def test_a_cable_cut_before_the_run_is_named_and_not_its_partners(lab):
    fabric = lab(uplink_mbit=400)
    fabric.cut(*NIC)
    result = verdict(fabric.run(tcp("diagnose", fabric, *SHORT_ROUNDS)), 1)
    assert failures(result) == [("endpoint", NIC[0])]
    assert result["incomplete"] == []
    assert sum((record.gbytes_per_s == 0).any() for record in pair_rounds(fabric.folder / "run")) <= 3


def test_a_port_that_goes_down_is_called_down(lab):
    fabric = lab(rails=1, spines=0)
    job = fabric.start(tcp("diagnose", fabric, *SHORT_ROUNDS))
    wait_for_round(job, 1)
    subprocess.run(fabric.inside("node1", ["ip", "link", "set", "rail0", "down"]), check=True)
    result = verdict(job.finish(), 1)
    assert failures(result) == [("missing", "node1/rail0")]
    assert "rail0 is down" in result["findings"][0]["summary"]


def test_where_nothing_gets_through_no_part_is_blamed(lab):
    fabric = lab(rails=1, spines=0)
    for node in range(4):
        fabric.cut(f"node{node}/rail0", "leaf0")
    result = verdict(fabric.run(tcp("diagnose", fabric, *SHORT_ROUNDS)), 3)
    assert result["findings"] == []
    assert ("incomplete", "no-traffic") in notice_kinds(open_run(fabric.folder / "run"))


def test_a_first_round_that_is_all_lost_in_the_spines_is_still_a_failure(lab):
    fabric = lab(nodes=2, spines=1)
    fabric.cut("leaf1", "spine0")
    assert failures(verdict(fabric.run(tcp("bisection", fabric, *SHORT_ROUNDS)), 1))


def test_a_cable_cut_during_the_run_is_named_and_the_run_completes(lab):
    fabric = lab(uplink_mbit=400)
    job = fabric.start(tcp("diagnose", fabric, *SHORT_ROUNDS))
    wait_for_round(job, 2)
    fabric.cut(*NIC)
    result = verdict(job.finish(), 1)
    assert failures(result) == [("endpoint", NIC[0])]
    assert result["incomplete"] == []


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_a_stopped_rank_is_named_with_its_host_and_phase(lab, cli, mpi):
    fabric = lab()
    job = fabric.start(tcp("diagnose", fabric), mpi=mpi)
    wait_for_round(job)
    os.kill(job.rank_pid(3), signal.SIGSTOP)
    result = verdict(job.finish(60), 1)
    assert failures(result) == [("stall", "node1/rail1")]
    assert "rank 3 on node1 stalled in phase" in str(result["findings"])
    assert failures(analysed(cli, fabric)[1]) == failures(result)


def test_a_port_that_is_down_does_not_hide_that_the_rails_are_unjoined(lab):
    fabric = lab(nodes=2, spines=0)
    subprocess.run(fabric.inside("node1", ["ip", "link", "set", "rail1", "down"]), check=True)
    result = verdict(fabric.run(command("bisection", "tcp", "--timeout", "2")), 1)
    assert failures(result) == [("missing", NIC[0])]


def test_stopping_rank_0_ends_the_job_too(lab, cli):
    fabric = lab()
    job = fabric.start(tcp("diagnose", fabric))
    wait_for_round(job)
    os.kill(job.rank_pid(0), signal.SIGSTOP)
    done = job.finish(60)
    assert done.returncode == 3
    assert done.stderr.count("stall: rank 0 on node0") == 1
    assert analysed(cli, fabric)[0] == 3


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGTERM, None), (signal.SIGINT, None), (signal.SIGTERM, 5)]
)
def test_a_signal_leaves_a_report(lab, number, rank):
    fabric = lab()
    job = fabric.start(tcp("diagnose", fabric))
    wait_for_round(job)
    for target in range(8) if rank is None else [rank]:
        os.kill(job.rank_pid(target), number)
    result = verdict(job.finish(60), 3)
    assert result["pairs"]
    assert not failures(result)
    assert json.loads((fabric.folder / "run/result.json").read_text()) == result


def test_after_sigkill_the_finished_rounds_are_read_and_are_no_pass(lab, cli):
    fabric = lab()
    job = fabric.start(tcp("diagnose", fabric))
    wait_for_round(job, 1)
    job.kill_all()
    status, result = analysed(cli, fabric)
    assert status == 3
    assert {pair["round"] for pair in result["pairs"]} >= {0, 1}


@pytest.mark.untimed
def test_a_rank_that_never_starts_mpi_costs_the_start_up_deadline(mpirun):
    absent = (
        'if [ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" = 2 ]; then exec "$0" -c "import time; time.sleep(99)"; fi'
    )
    done = mpirun(
        3, "sh", "-c", f'{absent}; exec "$@"', sys.executable, *TOPODIAG, "bisection", "--timeout", "1"
    )
    assert done.returncode not in (0, 1)
    assert done.stderr.count("MPI did not start within 30 s") == 1
