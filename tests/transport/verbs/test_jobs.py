"""Whole jobs over `rdma`, under MPI, on the lab's software HCAs."""

import pytest

from tests.launching import TOPODIAG
from tests.measuring import failures, pair_rounds, verdict, with_patch

pytestmark = pytest.mark.untimed

# No speed decides these tests: the thresholds are out of reach.
LENIENT = "marks: {peer_warn: 2%, peer_fail: 1%, line_warn: 2%, line_fail: 1%}\n"


@pytest.fixture
def fabric(hca_lab, request):
    lab = hca_lab(nodes=2, rails=2, uplink_mbit=400, roce=getattr(request, "param", False))
    lab.topology.write_text(lab.topology.read_text() + LENIENT)
    return lab


def flags(fabric):
    return "--json", "--topology", fabric.topology, "--out", "run"


@pytest.mark.parametrize("fabric", [False, True], ids=["infiniband", "roce"], indirect=True)
def test_auto_takes_it_and_one_wrong_byte_names_its_receiver(fabric):
    planted = ("--pairing", "halves", "--size", "1M", "--iters", "2", "--plant-wrong-byte", "1")
    result = verdict(fabric.run([*TOPODIAG, "bisection", *flags(fabric), *planted]), 1)
    assert (result["transport"], failures(result)) == ("rdma", [("corruption", "node1/mlx5_10")])
    assert int(fabric.port_file("node0/mlx5_10", "counters/port_xmit_data").read_text()) * 4 > 2 * 2**20


def test_a_suite_runs_its_pairs_between_nodes_and_leaves_out_its_collectives(fabric):
    (fabric.folder / "suite.yaml").write_text(
        "transport: rdma\ncycles: 1\nsteps:\n"
        "  - bisection: {pairing: all-pairs, size: 1M, iters: 4}\n  - collectives\n"
    )
    result = verdict(fabric.run([*TOPODIAG, "burnin", "suite.yaml", *flags(fabric)]), 0)
    planned = [record for record in pair_rounds(fabric.folder / "run") if not record.key.attempt]
    flows = {(int(a), int(b)) for record in planned for a, b in zip(record.src, record.dst, strict=True)}
    assert flows == {(a, b) for a in range(4) for b in range(4) if a // 2 != b // 2}
    assert "left out" in str(result["notes"])


def test_with_no_library_the_run_is_incomplete_and_says_what_to_install(fabric):
    absent = "from topodiag.transport.verbs import abi; abi.LIBRARY = 'libibverbs.so.absent'"
    result = verdict(fabric.run(with_patch(absent, "diagnose", *flags(fabric))), 3)
    assert result["findings"] == []
    assert sum("libibverbs1" in reason for reason in result["incomplete"]) == 1


def test_nics_that_take_turns_are_all_measured_and_never_together(fabric):
    apart = "from topodiag.probe import place; place.planes_by_pcie = lambda _: {'mlx5_1': 0, 'mlx5_10': 1}"
    done = fabric.run(with_patch(apart, "bisection", *flags(fabric), "--size", "1M", "--iters", "4"))
    assert verdict(done, 0)["endpoints"]["measured"] == 4
    rounds = pair_rounds(fabric.folder / "run")
    assert {(record.key.turn, *sorted(record.src)) for record in rounds} == {(0, 0, 2), (1, 1, 3)}
