"""What only NCCL can show. The ranks share one GPU, which proves function and not speed."""

import os
import signal
from statistics import fmean

import pytest

from tests.measuring import command, failures, needs_gpu, verdict, wait_for_round, worker_pid
from topodiag.schedule.collectives import DTYPES, OPS

rank_counts = pytest.mark.parametrize("n", [2, 4, 8])


def collectives(*flags):
    return command("collectives", "nccl", *flags)


@needs_gpu
@rank_counts
def test_the_correctness_sweep_passes(mpirun, n):
    rows = verdict(mpirun(n, *collectives("--sweep"), timeout=900), 0)["collectives"]
    assert {row["wrong"] for row in rows} == {0}
    assert {len(row["members"]) for row in rows} == set(range(2, n + 1))
    assert {(row["op"], row["dtype"]) for row in rows} == {(op, dtype) for op in OPS for dtype in DTYPES}


@needs_gpu
@rank_counts
def test_graphs_are_timed_and_checked_beside_plain_launches(mpirun, n):
    flags = ("--compare-graphs", "--ops", "all", "-b", "1K", "-e", "256K", "-f", "256", "-n", "3", "-m", "2")
    rows = verdict(mpirun(n, *collectives(*flags, "-w", "0"), timeout=300), 0)["collectives"]
    assert len(rows) == 2 * len(OPS)
    for graphs in (row["graphs"] for row in rows):
        assert len(graphs["plain_us"]) == len(graphs["graph_us"]) == 3 and graphs["capture_us"] > 0
        assert graphs["speedup"] == pytest.approx(fmean(graphs["plain_us"]) / fmean(graphs["graph_us"]), 1e-3)
        assert graphs["plain_wrong"] == graphs["graph_wrong"] == 0


@needs_gpu
def test_a_wrong_element_is_caught_after_a_graph_too(mpirun):
    flags = (
        "--compare-graphs",
        "-G",
        "2",
        "--in-place",
        "--size",
        "4K",
        "-n",
        "2",
        "--plant-wrong-byte",
        "1",
    )
    rows = verdict(mpirun(2, *collectives(*flags)), 1)["collectives"]
    assert [(row["graphs"]["plain_wrong"], row["graphs"]["graph_wrong"]) for row in rows] == [(1, 1)] * 3


@needs_gpu
def test_each_variant_is_proved_or_said_not_to_be(mpirun):
    sets = (
        "ring:NCCL_ALGO=Ring+NCCL_BUFFSIZE=1048576,tree:NCCL_ALGO=Tree,typo:NCCL_AGLO=Tree,bad:NCCL_ALGO=None"
    )
    result = verdict(mpirun(2, *collectives("--ops", "all_reduce", "--nccl-variants", sets), timeout=300), 3)
    rows = result["collectives"]
    assert [row["variant"] for row in rows] == [None, "ring", "tree", "typo", "bad"]
    assert len({row["bytes"] for row in rows}) == 1
    assert sum("NCCL's log confirms" in note for note in result["notes"]) == 2
    unproved, refused = result["incomplete"]
    assert "NCCL_AGLO" in unproved and "variant bad" in refused


@needs_gpu
def test_a_worker_that_dies_leaves_its_group_untested_and_the_rest_go_on(mpistart):
    flags = ("--groups", "world,rows:2,columns:2", "--size", "64K", "-n", "2", "--timeout", "10")
    job = mpistart(4, *collectives(*flags))
    wait_for_round(job)
    os.kill(worker_pid(job, 3), signal.SIGKILL)
    result = verdict(job.finish(), 3)
    assert {row["status"] for row in result["collectives"]} == {"ok"}
    assert any(row["group"].startswith("columns") for row in result["collectives"])
    assert "its worker was killed" in str(result["incomplete"])


@needs_gpu
@pytest.mark.parametrize(
    ("groups", "named"), [("rail", ("rail", "rail1")), ("node,rail", ("endpoint", "node1/rail1"))]
)
def test_the_group_with_a_half_rate_nic_is_named(lab, groups, named):
    # Here a node's ranks reach each other through the spines, which must not be what limits them.
    fabric = lab(nodes=4, rails=2, mbit=100, uplink_mbit=400, namespace_per_nic=True)
    fabric.set_rate("node1/rail1", "leaf1", 50)
    flags = ("--topology", fabric.topology, "--ops", "all_reduce", "--groups", groups)
    result = verdict(fabric.run(collectives(*flags), timeout=300), 1)
    print(*(line for finding in result["findings"] for line in finding["evidence"]), sep="\n")
    assert failures(result) == [named]
    assert result["findings"][0]["ratio"] == pytest.approx(0.5, abs=0.15)
