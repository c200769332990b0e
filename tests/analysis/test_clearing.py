"""The rule that clears a finding."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.acceptance_runs import (
    POD,
    audited,
    collective_run,
    dated,
    diagnosis,
    run_of,
    with_topology,
)
from tests.analysis.analyzers import test_latency
from tests.analysis.analyzers.test_collectives import measure, only, result_of, row
from tests.analysis.analyzers.test_counter_faults import counting
from tests.analysis.runs import BAD, CYCLE_S, HALF, START, endpoints_of, launch_of, one_step, step_records
from tests.importers.wiring import exports
from tests.report.examples import swapped
from topodiag.analysis.analyze import analyze
from topodiag.analysis.clearing import Lack, LaterRun
from topodiag.analysis.compare import compare, follow_up
from topodiag.analysis.repair import audit_command, retest_command
from topodiag.analysis.requirement import Audit, Latency, Requirement, Trunks, length_of, requirement_of
from topodiag.core.findings import Finding
from topodiag.journal.records import CollectiveRound, End, Key, PairRound
from topodiag.topology.model import BusBandwidth, Contract, LinkLimits, Marks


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
        ({"audit": Audit(BAD, None)}, Lack.AUDIT),
        ({"checked_data": True}, Lack.CHECKED_DATA),
    ],
)
def test_a_requirement_that_a_diagnosis_does_not_meet_is_a_gap_with_words(changes, lack):
    later = replace(diagnosis(), launch=replace(diagnosis().launch, settings={"check": 0}))
    (gap,) = LaterRun(later, POD).lacks(Requirement(POD, **changes))
    assert gap.lack is lack and "{" not in str(gap)


def test_an_audit_that_lacks_the_device_clears_nothing_at_it():
    later = analyze(audited())
    assert lacks(later, Requirement(POD, audit=Audit("leaf0", None))) == []
    assert lacks(later, Requirement(POD, audit=Audit("leaf99", None))) == [Lack.DEVICE]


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


def at_share(share, *faults, nodes=None, **launch):
    """Return a diagnosis in which sound parts have this share of the line rate."""
    records = one_step(*faults, endpoints=nodes and endpoints_of(*nodes), **launch)
    scale = share / 0.97
    return analyze(
        run_of(
            [
                replace(r, gbytes_per_s=r.gbytes_per_s * scale) if isinstance(r, PairRound) else r
                for r in records
            ]
        )
    )


@pytest.mark.parametrize("nodes", [(3, 4), (1, 2, 3, 4)])
@pytest.mark.parametrize("fault", ["node:gpu003=50%", f"endpoint:{BAD}=0"])
@pytest.mark.parametrize("peers, outcome", [(0.83, "fixed"), (0.97, "still bad")])
def test_a_part_is_held_to_what_its_peers_had_whoever_its_partners_are(nodes, fault, peers, outcome):
    retest = at_share(0.77, nodes=nodes)
    (change,) = follow_up(at_share(peers, fault), retest)
    assert (retest.verdict, change.outcome) == ("pass", outcome)
    assert change.line_share == (pytest.approx(0.77, abs=0.01) if outcome == "fixed" else None)


def test_a_slower_reading_with_smaller_messages_accuses_nothing():
    (change,) = follow_up(diagnosis(HALF), at_share(0.77, settings={"size": 65536}))
    assert (change.outcome, change.gaps[0].lack) == ("not retested", Lack.LIKE_LOAD)


def test_a_slow_group_is_not_cleared_by_a_like_one_that_is_as_slow():
    before, after = measure(only("node:n3")), measure(only())
    slowed = tuple(replace(r, busbw=r.busbw * 0.7) for r in after.collectives)
    assert (outcomes(before, after), outcomes(before, replace(after, collectives=slowed))) == (
        ["fixed"],
        ["still bad"],
    )


def test_a_latency_is_not_cleared_by_peers_that_have_become_as_slow():
    before = test_latency.analyzed((test_latency.at(test_latency.SICK), 6.0))
    everywhere = test_latency.analyzed((lambda a, b: np.ones(len(a)), 6.0))
    assert everywhere.verdict == "pass"
    assert (outcomes(before, test_latency.analyzed()), outcomes(before, everywhere)) == (
        ["fixed"],
        ["still bad"],
    )


def test_a_nodes_own_paths_are_held_to_what_other_nodes_had():
    assert outcomes(diagnosis("nvlink:gpu003=40%"), at_share(0.8)) == ["still bad"]


@pytest.mark.parametrize("left", ["50%", "76%"])
def test_a_fault_that_looser_marks_only_warn_of_or_pass_still_fails(left):
    loose = replace(POD, marks=Marks(0.7, 0.4, 0.7, 0.4))
    after = analyze(run_of(one_step(f"endpoint:{BAD}={left}"), loose))
    assert (after.verdict, compare(diagnosis(HALF), after).verdict) == ("pass", "fail")


@pytest.mark.parametrize("fault, device", [(HALF, BAD), ("uplinks:leaf1=50%", "leaf1")])
def test_a_topology_that_asks_less_of_the_part_clears_nothing(fault, device):
    cables = tuple(replace(c, gbytes_per_s=c.gbytes_per_s / 2) if c.a == device else c for c in POD.cables)
    (change,) = follow_up(diagnosis(fault), with_topology(diagnosis(), cables=cables))
    assert change.outcome == "not retested" and f"the line rate of {device}" in change.reason


def test_looser_limits_on_errors_clear_nothing():
    flaps = counting({BAD: {"mlx5_1 link_downed": 3}})
    lax = with_topology(diagnosis(), link_health=LinkLimits(link_downs=10))
    assert (outcomes(flaps, diagnosis()), outcomes(flaps, lax)) == (["fixed"], ["not retested"])


def test_a_burn_in_that_checks_no_data_clears_no_corruption():
    def suite(**flags):
        settings = {"suite": {"steps": [{"command": "diagnose", "flags": flags}]}}
        return replace(diagnosis(), launch=replace(diagnosis().launch, settings=settings))

    need = Requirement(POD, checked_data=True)
    assert (lacks(suite(), need), lacks(suite(check="0"), need)) == ([], [Lack.CHECKED_DATA])


def test_the_pause_in_a_resumed_burn_in_is_no_part_of_its_length():
    launch = launch_of()
    resumed = replace(launch, time=START + 1000 * CYCLE_S - 5)
    first, second = step_records(launch, "diagnose", 0), step_records(resumed, "diagnose", 1000)
    assert length_of(analyze(run_of([launch, *first, resumed, *second, End(resumed.time + 5)]))).seconds == 5


def test_only_slurms_retest_may_have_a_clock_that_is_a_little_behind():
    def retest(behind_s, **job):
        return dated(at_share(0.97, settings={"slurm": job}), START - behind_s)

    later = (
        retest(60, retest_of="gpu003"),
        retest(60),
        retest(3600, retest_of="gpu003"),
        retest(60, retest_of="gpu003", found_in="/another/run"),
        retest(60, retest_of="gpu004"),
    )
    assert [outcomes(diagnosis(HALF), each)[0] for each in later] == ["fixed", *["not retested"] * 4]


def without(topology, switch):
    cables = tuple(cable for cable in topology.cables if switch not in (cable.a, cable.b))
    return replace(topology, cables=cables, switches=tuple(s for s in topology.switches if s.name != switch))


@pytest.mark.parametrize(
    "built",
    [
        swapped(POD, "gpu001/mlx5_0", "gpu001/mlx5_1"),
        replace(POD, cables=POD.cables[:-1]),
        replace(POD, cables=POD.cables[1:]),
        replace(POD, cables=tuple(replace(cable, gbytes_per_s=25.0) for cable in POD.cables)),
        without(POD, "spine1"),
    ],
    ids=["swap", "uplink", "host's cable", "all slow", "spine"],
)
def test_a_repair_clears_an_audits_finding_and_a_plan_edited_to_match_the_fault_does_not(built):
    before = analyze(audited(built, POD))
    assert set(outcomes(before, analyze(audited(built, built)))) == {"not retested"}
    assert set(outcomes(before, analyze(audited(POD, POD)))) == {"fixed"}


@pytest.mark.parametrize("absent", [BAD, "gpu003/"])
@pytest.mark.parametrize("spelling", [("mlx5_", "rail"), ("/", ".pod.example/")])
def test_a_nic_or_a_node_that_is_back_is_cleared_though_the_plan_spells_it_otherwise(absent, spelling):
    cables = [(cable.a, cable.b) for cable in POD.cables]
    rest = [cable for cable in cables if not cable[0].startswith(absent)]

    def audit_of(built, planned):
        plan = exports.wired([(a.replace(*spelling), b) for a, b in planned])
        plan = replace(plan, cables=tuple(replace(c, a_port=None, b_port=None) for c in plan.cables))
        return analyze(audited(exports.wired(built), plan))

    before = audit_of(rest, cables)
    assert outcomes(before, audit_of(cables, cables)) == ["fixed"]
    assert outcomes(before, audit_of(rest, rest)) == ["not retested"]


def test_a_spine_that_is_back_is_cleared_though_the_plan_has_another_name_for_it():
    def own(name):
        return name.replace("spine", "core-")

    whole = replace(
        POD,
        switches=tuple(replace(switch, name=own(switch.name)) for switch in POD.switches),
        cables=tuple(replace(cable, a=own(cable.a), b=own(cable.b)) for cable in POD.cables),
    )
    before = analyze(audited(without(whole, "core-1"), POD))
    assert outcomes(before, analyze(audited(whole, POD))) == ["fixed"]


def test_an_audit_against_another_plan_or_without_speeds_clears_nothing():
    slow = replace(POD, cables=(replace(POD.cables[0], gbytes_per_s=12.5), *POD.cables[1:]))
    unrated = replace(POD, cables=tuple(replace(cable, gbytes_per_s=None) for cable in POD.cables))
    before = analyze(audited(slow, POD))
    later = (POD, POD), (slow, replace(slow, name="as-built")), (slow, slow), (unrated, POD)
    assert [outcomes(before, analyze(audited(*each)))[0] for each in later] == [
        "fixed",
        *["not retested"] * 3,
    ]


NUMBERED = replace(
    POD,
    cables=tuple(
        replace(c, a_port=c.a_port or str(i), b_port=c.b_port or str(i)) for i, c in enumerate(POD.cables)
    ),
)


@pytest.mark.parametrize("ports, outcome", [(2 * len(POD.cables), "fixed"), (4096, "not retested")])
def test_a_clean_sweep_of_another_fabric_clears_no_flapping_cable(tmp_path, ports, outcome):
    def sweeps(name, ports, *errors):
        paths = [tmp_path / f"{name}{i}.txt" for i in range(len(errors))]
        for path, text in zip(paths, errors, strict=True):
            summary = (
                f"## Summary: 40 nodes checked, 0 bad nodes found\n##          {ports} ports checked, 0 ports"
            )
            path.write_text(f"{text}\n{summary} have errors beyond threshold\n")
        return analyze(replace(audited(NUMBERED), counters=tuple(paths)))

    port = next(cable.a_port for cable in NUMBERED.cables if cable.a == "leaf1")
    downs = [
        f'Errors for 0x10 "leaf1"\n   GUID 0x10 port {port}: [LinkDownedCounter == {n}]\n' for n in (1, 9)
    ]
    flaps = sweeps("found", 2 * len(POD.cables), *downs)
    assert outcomes(flaps, sweeps("retest", ports, "", "\n")) == [outcome]
    assert "--counters" in audit_command(flaps, flaps.findings)
