"""NCCL on RoCE, over a fabric that hashes each queue pair on its own. Run with `pytest -m gpu`."""

import pytest

from tests.measuring import command, needs_gpu, pair_rounds, verdict

MBIT = 200


@pytest.fixture
def fabric(hca_lab):
    """The uplinks run at the hosts' rate, so that flows collide on them."""
    usual = {"nodes": 4, "rails": 2, "spines": 2, "mbit": MBIT, "routing": "l4", "roce": True}
    return lambda **shape: hca_lab(**usual | shape)


def nccl(name, fabric, *args):
    return command(name, "nccl", "--topology", fabric.topology, "--out", "run", *args)


@needs_gpu
def test_a_healthy_fabric_passes_with_no_finding(fabric):
    f = fabric()
    result = verdict(f.run(nccl("diagnose", f, "--size", "8M", "--iters", "1"), timeout=300), 0)
    assert result["findings"] == []


@needs_gpu
def test_a_bisection_names_a_half_rate_nic_and_nothing_else(fabric):
    f = fabric()
    f.set_rate(*f.cable("node1/mlx5_10"), MBIT / 2)
    result = verdict(f.run(nccl("bisection", f, "--agg-iters", "8")), 1)
    assert [finding["id"] for finding in result["findings"]] == ["endpoint:node1/mlx5_10"]
    for record in pair_rounds(f.folder / "run"):  # or the wait for a turn on the GPU would be in the figure
        assert 8 * record.size_bytes / record.gbytes_per_s.max() / 1e9 > 0.3


@needs_gpu
def test_the_journal_has_as_many_queue_pairs_as_nccl_connected_to_send_on(fabric):
    f = fabric(nodes=2, rails=1, spines=0)
    site = {"NCCL_IB_QPS_PER_CONNECTION": "3", "NCCL_RUN_DIAGNOSTICS": "1"}
    verdict(f.run(nccl("diagnose", f, "--size", "8M", "--iters", "1"), env=site), 0)
    log = (f.folder / "run/nccl.log").read_text()
    counts = {count for record in pair_rounds(f.folder / "run") for count in record.queue_pairs}
    assert counts == {log.count(" mtu ")} == {6}
    assert "NCCL DIAG" not in log


@needs_gpu
def test_a_network_that_needs_larger_chunks_is_measured_with_them(fabric):
    f = fabric(nodes=2, rails=1, spines=0)
    result = verdict(f.run(nccl("bisection", f), env={"LAB_HCA_CRAWLS_IF_SMALL": "1"}), 0)
    assert result["findings"] == []
    assert "NCCL_P2P_NET_CHUNKSIZE=524288" in str(result["notes"])
    assert all(pair["gbytes_per_s"] * 8e3 / MBIT > 0.75 for pair in result["pairs"])
