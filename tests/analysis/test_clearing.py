"""The rule that clears a finding."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.acceptance_runs import POD, audited, collective_run, diagnosis
from tests.analysis.analyzers.test_collectives import measure, only, result_of, row
from tests.analysis.runs import BAD, HALF
from topodiag.analysis.analyze import analyze
from topodiag.analysis.clearing import Audit, Lack, Latency, LaterRun, Requirement, Trunks, requirement_of
from topodiag.analysis.compare import compare
from topodiag.analysis.repair import retest_command
from topodiag.core.findings import Finding
from topodiag.journal.records import CollectiveRound, Key
from topodiag.topology.model import BusBandwidth, Contract


def over(transport, result):
    return replace(result, launch=replace(result.launch, transport=transport))


def outcomes(before, after):
    return [change.outcome for change in compare(before, after).changes if change.before]


def lacks(result, need):
    return [gap.lack for gap in LaterRun(result, need.topology).lacks(need)]


@pytest.mark.parametrize(
    "found_with, retested_with, outcome",
    [
        ("nccl", "nccl", "fixed"),
        ("tcp", "nccl", "fixed"),
        ("ucx", "ucx", "fixed"),
        ("nccl", "ucx", "not retested"),
        ("ucx", "tcp", "not retested"),
        ("ucx", "nccl", "not retested"),
        ("nccl", "perftest", "not retested"),
        ("csv", "tcp", "not retested"),
    ],
)
def test_only_a_transport_that_is_known_to_show_as_much_clears_a_fault(found_with, retested_with, outcome):
    assert outcomes(over(found_with, diagnosis(HALF)), over(retested_with, diagnosis())) == [outcome]


def test_a_contract_that_nccl_fell_short_of_is_not_met_over_mpi():
    topology = replace(POD, contract=Contract(min_busbw=(BusBandwidth("all_reduce", "world", 40.0),)))
    short, enough = (analyze(collective_run(busbw, topology=topology)) for busbw in (30.0, 45.0))
    assert (outcomes(short, enough), outcomes(short, over("mpi", enough))) == (["fixed"], ["not retested"])


def test_counters_that_rose_under_nccl_are_not_cleared_under_tcp():
    end = POD.index[BAD]
    erring = Finding("degraded", BAD, "fail", "Errors.", endpoints=(end,), from_readings=("symbol errors",))
    before = replace(diagnosis(), findings=(erring,))
    quiet = replace(diagnosis(), watched_cables={"symbol errors": np.ones(len(POD.cables), bool)})
    assert (outcomes(before, quiet), outcomes(before, over("tcp", quiet))) == (["fixed"], ["not retested"])


def test_nothing_clears_a_finding_of_an_unknown_kind():
    before = diagnosis(HALF)
    before = replace(before, findings=(replace(before.findings[0], kind="firmware"),))
    assert outcomes(before, diagnosis()) == ["not retested"]


def test_a_run_verifies_the_endpoints_that_lack_nothing_and_none_if_the_whole_run_lacks_something():
    need, later = Requirement(POD, tuple(range(32))), diagnosis(nodes=(1, 2, 3, 4))
    assert LaterRun(later, POD).verifies(need) == set(range(8))
    assert LaterRun(over("tcp", later), POD).verifies(replace(need, transport="nccl")) == set()


def test_every_gap_is_listed_and_slowness_only_by_itself():
    before = diagnosis(HALF)
    need = requirement_of(before, before.findings[0])
    assert lacks(before, need) == [Lack.SPEED]
    assert lacks(replace(over("tcp", before), incomplete=("cut off",)), need) == [
        Lack.COMPLETE_RUN,
        Lack.TRANSPORT,
    ]


@pytest.mark.parametrize(
    "changes, lack",
    [
        ({"trunks": Trunks(routed_endpoints=32)}, Lack.ROUTES),
        ({"trunks": Trunks(leaf="leaf0", load=1.0)}, Lack.UPLINK_LOAD),
        ({"latency": Latency(5.0, 3)}, Lack.LATENCY),
        ({"audit": Audit(BAD, False)}, Lack.AUDIT),
        ({"checked_data": True}, Lack.CHECKED_DATA),
    ],
)
def test_a_requirement_that_a_diagnosis_does_not_meet_is_a_gap_with_words(changes, lack):
    later = replace(diagnosis(), launch=replace(diagnosis().launch, settings={"check": 0}))
    (gap,) = LaterRun(later, POD).lacks(Requirement(POD, **changes))
    assert gap.lack is lack and "{" not in str(gap)


def test_an_audit_that_lacks_the_device_clears_nothing_at_it():
    later = analyze(audited())
    assert lacks(later, Requirement(POD, audit=Audit("leaf0", False))) == []
    assert lacks(later, Requirement(POD, audit=Audit("leaf99", False))) == [Lack.DEVICE]


def world(**fields):
    return result_of([CollectiveRound(Key(), 0.0, (row("world", tuple(range(32)), **fields),))])


@pytest.mark.parametrize(
    "groupings, outcome", [("rail", "fixed"), ("node", "not retested"), ("world", "not retested")]
)
def test_a_slow_rail_is_cleared_only_by_groups_of_rails(groupings, outcome):
    assert outcomes(measure(only("rail:b")), measure(only(), groupings)) == [outcome]


def test_an_endpoint_is_cleared_by_the_same_run():
    assert outcomes(measure(only("n3/b")), measure(only())) == ["fixed"]


def test_a_slow_group_is_not_cleared_without_a_like_one_beside_it():
    nodes = measure(only(), "node")
    alone = replace(nodes, collectives=tuple(r for r in nodes.collectives if r.group == "node:n3"))
    assert outcomes(measure(only("node:n3")), alone) == ["not retested"]


@pytest.mark.parametrize(
    "later, outcome",
    [
        ({"dtype": "int32"}, "fixed"),
        ({}, "not retested"),
        ({"dtype": "int32", "wrong": None}, "not retested"),
    ],
)
def test_wrong_elements_are_cleared_only_by_checking_the_same_case(later, outcome):
    assert outcomes(world(dtype="int32", wrong=1, wrong_endpoints=(2,)), world(**later)) == [outcome]


def test_what_a_burn_in_found_in_collectives_is_retested_by_one_cycle_of_its_suite():
    result = measure(only("node:n3"))
    launch = replace(result.launch, command="burnin", settings={"suite_file": "/soak.yaml"})
    command = retest_command(replace(result, launch=launch))
    assert command.startswith("mpirun -n 32 ") and "burnin /soak.yaml --cycles=1" in command
