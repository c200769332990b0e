"""What a gate makes of modelled fabrics, wherever its time runs out."""

from dataclasses import replace

import pytest

from tests.analysis.runs import CALM, FABRIC, START, endpoints_of, launch_of, result_of
from topodiag.analysis.gate import gate_status
from topodiag.analysis.verified import good_nodes
from topodiag.journal.records import End, StepEnd
from topodiag.runner.pair_step import SetAside
from topodiag.runner.steps import run_plan
from topodiag.schedule.gate import gate_rounds
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Contract


def gate_records(*faults, nodes=None, need=None, fabric=FABRIC, world=CALM, seed=0, **changes):
    """Return a gate's launch, and all the rounds that it has with no limit of time."""
    launch = launch_of(fabric, nodes and endpoints_of(*nodes), command="gate", **changes)
    launch = replace(launch, settings={"need": need or len(set(fabric.node_of[list(launch.endpoints)]))})
    simulator, aside = (
        Simulator(fabric, list(map(parse_fault, faults)), world, seed),
        SetAside(fabric, launch),
    )

    def measure(round_, key):
        record = simulator.measure(aside.adapt(round_), key, START)
        aside.learn(record)
        return record

    return launch, run_plan(gate_rounds(fabric, launch.endpoints, seed), fabric, launch, measure)


def after(n_rounds, launch, rounds, fabric=FABRIC):
    return result_of([launch, *rounds[:n_rounds], StepEnd(0, 0, START), End(START)], fabric)


def names(nodes):
    return [f"gpu{node:03}" for node in nodes]


@pytest.mark.parametrize("n_rounds, n_good", [(0, 0), (1, 0), (2, 16)])
def test_a_node_that_there_was_no_time_for_is_not_good(n_rounds, n_good):
    result = after(n_rounds, *gate_records())
    assert len(good_nodes(result)) == n_good
    assert (result.verdict, gate_status(result)) == (("pass", 0) if n_good else ("incomplete", 3))


@pytest.mark.parametrize("nodes", [(2, 3, 4), (3, 4, 11, 12), (1, 3, 5, 7, 9), tuple(range(1, 17))])
@pytest.mark.parametrize("fault", ["endpoint:gpu003/mlx5_1=50%,rx", "endpoint:gpu003/mlx5_0=dead"])
def test_a_faulty_node_is_never_good_and_its_partners_soon_are(nodes, fault):
    gate = gate_records(fault, nodes=nodes, need=len(nodes) - 1)
    for n_rounds in (1, 2, 4):
        assert "gpu003" not in good_nodes(after(n_rounds, *gate))
    for n_rounds in (8, None):
        result = after(n_rounds, *gate)
        assert (good_nodes(result), gate_status(result)) == (names(sorted(set(nodes) - {3})), 0)


@pytest.mark.parametrize(
    "fault, good",
    [
        ("uplinks:leaf0=40%", range(9, 17)),
        ("uplinks:leaf0=dead", range(9, 17)),
        ("switch:leaf0=40%", range(9, 17)),
        ("switch:spine0=30%", ()),
    ],
)
def test_no_failure_lies_on_the_paths_among_the_good_nodes(fault, good):
    result = after(None, *gate_records(fault))
    assert (good_nodes(result), gate_status(result)) == (names(good), 1)
    assert gate_status(after(None, *gate_records(fault, need=8))) == (0 if good else 1)


def test_a_waived_failure_between_switches_takes_no_node_off_the_list():
    result = after(None, *gate_records("uplinks:leaf0=40%"))
    result = replace(result, findings=tuple(replace(finding, waived=True) for finding in result.findings))
    assert gate_status(result) == 0


def test_too_few_good_nodes_close_the_gate():
    assert gate_status(after(None, *gate_records("node:gpu003=50%"))) == 1
    result = after(None, *gate_records(nodes=(1, 2, 3), need=4))
    assert (result.verdict, gate_status(result)) == ("incomplete", 3)


def test_a_transport_that_picks_its_own_nic_verifies_no_node_that_has_several():
    result = after(None, *gate_records(transport="mpi", rails_chosen=False))
    assert (good_nodes(result), gate_status(result)) == ([], 3) and "--transport" in result.incomplete[0]


def held_to_a_share(least):
    return Fabric(replace(FABRIC.topology, contract=Contract(min_line_share=least)))


@pytest.mark.parametrize("n_rounds, most_lost", [(2, 2), (None, 1)])
def test_a_node_under_the_contracts_share_of_the_line_rate_is_not_good(n_rounds, most_lost):
    gate = gate_records("endpoint:gpu003/mlx5_1=94%")
    assert len(good_nodes(after(n_rounds, *gate))) == 16
    result = after(n_rounds, *gate, held_to_a_share(0.92))
    assert "gpu003" not in good_nodes(result) and len(good_nodes(result)) == 16 - most_lost
    assert "endpoint:gpu003/mlx5_1" in result.coverage.not_verified
    (reason,) = result.incomplete
    assert (result.findings, gate_status(result)) == ((), 3) and "min_line_share of 92%" in reason


@pytest.mark.parametrize("least, n_good, status", [(0.92, 3, 0), (0.99, 0, 3)])
def test_a_share_that_all_its_nodes_miss_closes_the_gate(least, n_good, status):
    result = after(None, *gate_records(nodes=(1, 2, 3)), held_to_a_share(least))
    assert (len(good_nodes(result)), gate_status(result)) == (n_good, status)
