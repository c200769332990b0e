"""NCCL on one real GPU, across the namespace fabric. Run with `pytest -m gpu`."""

import os
import signal

import pytest

from tests.measuring import (
    command,
    failures,
    needs_gpu,
    pair_rounds,
    verdict,
    wait_for_round,
    weak_pairs,
    worker_pid,
)
from topodiag.probe.nccl_log import parse_nccl_log

MBIT = 200
LINE_GBYTES_PER_S = MBIT / 8e3


@pytest.fixture
def fabric(lab):
    return lambda **shape: lab(**{"nodes": 4, "rails": 2, "mbit": MBIT, "namespace_per_nic": True} | shape)


def nccl(name, fabric, *args):
    return command(name, "nccl", "--topology", fabric.topology, "--out", "run", *args)


@needs_gpu
def test_a_healthy_fabric_passes_and_no_pair_reads_over_its_link(fabric):
    f = fabric(uplink_mbit=4 * MBIT)
    result = verdict(f.run(nccl("bisection", f, "--agg-iters", "8")), 0)
    rates = [pair["gbytes_per_s"] / LINE_GBYTES_PER_S for pair in result["pairs"]]
    print(f"shares of the line rate: {min(rates):.3f} to {max(rates):.3f}")
    assert 0.75 < min(rates) <= max(rates) < 1.05


@needs_gpu
def test_a_half_rate_nic_makes_exactly_its_pair_weak_and_is_named(fabric):
    f = fabric()
    f.set_rate("node1/rail1", "leaf1", MBIT / 2)
    result = verdict(f.run(nccl("bisection", f, "--agg-iters", "8", "--pairing", "halves")), 1)
    assert weak_pairs(result) == {frozenset(("node1/rail1", "node3/rail1"))}
    assert [finding["id"] for finding in result["findings"]] == ["endpoint:node1/rail1"]


@needs_gpu
def test_nccls_log_confirms_the_path_and_the_channels_for_a_400g_link(fabric):
    f = fabric(rails=1, spines=0)
    f.topology.write_text(f.topology.read_text().replace(f"{MBIT}M", "400G"))
    done = f.run(nccl("bisection", f), env={"NCCL_CROSS_NIC": "0", "NCCL_MAX_P2P_NCHANNELS": "2"})
    assert "NCCL_MAX_P2P_NCHANNELS (the site has 2)" in str(verdict(done, 3)["notes"])
    log = parse_nccl_log((f.folder / "run" / "nccl.log").read_text())
    assert len({c.channel for c in log.connections if c.direction == "send"}) == 8
    assert {(c.network, c.nics) for c in log.connections} == {("Socket", ("rail0",))}
    first = pair_rounds(f.folder / "run")[0]
    assert all("Socket" in path for path in first.paths)
    assert set(first.queue_pairs) == {8}


@needs_gpu
def test_a_peer_that_never_connects_is_named_and_the_other_pairs_are_measured(fabric):
    f = fabric(rails=1, spines=0)
    f.cut("node1/rail0", "leaf0")
    result = verdict(f.run(nccl("bisection", f, "--timeout", "4")), 1)
    ((_, target),) = failures(result)
    assert "node1/rail0" in target
    assert {pair["src"] for pair in result["pairs"] if pair["gbytes_per_s"]} >= {"node0/rail0", "node2/rail0"}


@needs_gpu
def test_a_peer_that_falls_silent_is_named_and_its_worker_replaced(fabric):
    f = fabric(rails=1, spines=0)
    job = f.start(nccl("bisection", f, "--pairing", "all-pairs", "--timeout", "4"))
    worker = worker_pid(job, 1)
    wait_for_round(job)
    os.kill(worker, signal.SIGSTOP)
    result = verdict(job.finish(), 1)
    assert failures(result) == [("stall", "node1/rail0")]
    assert all(pair_rounds(f.folder / "run")[2].gbytes_per_s > 0)


@needs_gpu
def test_a_broken_cupy_is_an_error_not_a_fall_back(mpirun, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart is missing')")
    done = mpirun(2, *command("bisection", "auto"))
    assert done.returncode == 2
    assert done.stderr.count("a GPU is present but unusable") == 1
