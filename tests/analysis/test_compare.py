"""`topodiag compare`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.acceptance_runs import diagnosis, in_order, sound_runs
from tests.analysis.runs import (
    BAD,
    FABRIC,
    HALF,
    ONE_PAIRING,
    START,
    burn_in,
    endpoints_of,
    launch_of,
    one_step,
    result_of,
)
from topodiag.analysis.clearing import Lack
from topodiag.analysis.compare import compare
from topodiag.core.findings import Finding
from topodiag.journal.records import End, Notice, Notices, PairRound, Run
from topodiag.journal.writer import save_run
from topodiag.topology.fabric import cable_name
from topodiag.units import format_duration


@pytest.fixture
def saved(tmp_path):
    return lambda name, records: save_run(Run(FABRIC.topology, lambda: records), tmp_path / name).folder


def outcomes(before, after):
    return [(c.outcome, c.reason) for c in compare(result_of(before), result_of(after)).changes]


def only_change(before, after):
    (change,) = compare(result_of(before), result_of(after)).changes
    return change


def checked(command, *notices):
    return [launch_of(command=command), Notices(START, notices), End(START)]


def test_findings_are_sorted_into_fixed_still_bad_new_and_not_retested(cli, saved):
    before = saved("before", one_step(HALF, "node:gpu005=50%", "endpoint:gpu016/mlx5_0=0"))
    part = endpoints_of(*range(1, 16))
    after = saved("after", one_step("node:gpu005=50%", "endpoint:gpu010/mlx5_0=60%", endpoints=part))
    status, out, _ = cli("compare", before, after, "--json")
    document = json.loads(out)
    assert (status, document["verdict"]) == (1, "fail")
    assert {
        key: [row["id"] for row in document[key]] for key in ("fixed", "still_bad", "new", "not_retested")
    } == {
        "fixed": [f"endpoint:{BAD}"],
        "still_bad": ["node:gpu005"],
        "new": ["endpoint:gpu010/mlx5_0"],
        "not_retested": ["endpoint:gpu016/mlx5_0"],
    }
    status, out, _ = cli("compare", before, after)
    assert out.startswith("FAIL: 1 still bad, 1 new, 1 not retested, 1 fixed\n")
    assert "gpu016:2" in out.splitlines()[-1]


def test_the_exit_status_is_0_only_when_every_failure_was_retested_and_is_gone(cli, saved):
    before = saved("before", one_step(HALF))
    assert cli("compare", before, saved("whole", one_step()))[0] == 0
    assert cli("compare", before, saved("part", one_step(endpoints=endpoints_of(5, 6, 7, 8))))[0] == 3
    assert cli("compare", before, before)[0] == 1


def test_a_missing_run_is_one_message(cli, saved, tmp_path):
    status, out, err = cli("compare", saved("before", one_step()), tmp_path / "nothing")
    assert (status, out, err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    "after, lack, words",
    [
        (lambda: one_step()[:-1], Lack.COMPLETE_RUN, "cut off"),
        (lambda: one_step(simulated=True), Lack.REAL_RUN, "simulated"),
        (lambda: one_step(transport="tcp"), Lack.TRANSPORT, "tcp"),
        (lambda: one_step(rails_chosen=False), Lack.CHOSEN_RAILS, "rail"),
        (lambda: checked("preflight"), Lack.ENDPOINTS, BAD),
    ],
)
def test_a_run_that_could_not_have_seen_the_fault_fixes_nothing(after, lack, words):
    change = only_change(one_step(HALF), after())
    assert (change.outcome, change.gaps[0].lack) == ("not retested", lack) and words in change.reason


@pytest.mark.parametrize(
    "before, after",
    [
        (lambda: one_step(HALF, step=ONE_PAIRING), lambda: one_step(HALF)),
        (lambda: one_step(HALF), lambda: one_step(HALF, step=ONE_PAIRING)),
        (lambda: one_step("node:gpu003=50%"), lambda: one_step(HALF)),
        (lambda: one_step(HALF), lambda: one_step("switch:leaf1=50%")),
        (lambda: checked("preflight", Notice("fail", "degraded", BAD, "x8")), lambda: one_step(HALF)),
    ],
)
def test_a_fault_seen_under_another_name_is_still_bad_and_not_new(before, after):
    change = only_change(before(), after())
    assert change.outcome == "still bad" and change.before.id != change.after.id
    assert change.after.id in change.reason


def test_a_part_that_is_no_faster_is_still_bad_though_it_has_no_better_peer():
    after = one_step("cluster=76%", held_to_line_rate=False)
    assert result_of(after).verdict == "pass"
    before = one_step(HALF.replace("50%", "76%"))
    assert [outcome for outcome, _ in outcomes(before, after)] == ["still bad", "new"]


def test_a_run_far_under_the_line_rate_clears_nothing():
    after = one_step("cluster=60%", held_to_line_rate=False)
    assert [outcome for outcome, _ in outcomes(one_step(HALF), after)] == ["new", "not retested"]


def test_uplinks_are_fixed_only_if_the_retest_loads_them():
    ((outcome, _),) = outcomes(one_step("uplinks:leaf0=50%"), one_step(endpoints=endpoints_of(1, 2, 9, 10)))
    assert outcome == "not retested"


def test_a_slow_path_inside_a_node_is_not_cleared_by_pairs_that_leave_it():
    before = one_step("nvlink:gpu003=40%")
    assert [outcome for outcome, _ in outcomes(before, one_step(step="bisection"))] == ["not retested"]
    assert outcomes(before, one_step()) == [("fixed", "")]


@pytest.mark.parametrize("way, column, lack", [("tx", "src", Lack.SENDING), ("rx", "dst", Lack.RECEIVING)])
def test_a_slow_direction_is_not_cleared_by_a_run_that_measured_only_the_other(way, column, lack):
    def without(record):
        if not isinstance(record, PairRound):
            return record
        keep = getattr(record, column) != FABRIC.topology.index[BAD]
        columns = "src", "dst", "gbytes_per_s", "status"
        return replace(record, **{name: getattr(record, name)[keep] for name in columns})

    before = result_of(one_step(f"endpoint:{BAD}=50%,{way}"))
    (change,) = compare(before, result_of(list(map(without, one_step())))).changes
    assert (change.outcome, change.gaps[0].lack) == ("not retested", lack)
    assert change.gaps[0].endpoints == (FABRIC.topology.index[BAD],) and BAD in change.reason


def test_an_intermittent_fault_takes_a_burn_in_to_clear():
    before = burn_in(lambda cycle: [HALF] * (cycle % 3 == 1), cycles=18)
    before, short, long = in_order(
        a=result_of(before), b=result_of(burn_in(cycles=4)), c=result_of(burn_in(cycles=9))
    ).values()
    ((change,), (cleared,)) = (compare(before, after).changes for after in (short, long))
    (gap,) = change.gaps
    assert (change.outcome, gap.lack, gap.need.duration.cycles) == ("not retested", Lack.DURATION, 9)
    assert format_duration(510) in change.reason and cleared.outcome == "fixed"


@pytest.mark.parametrize("command, kind", [("preflight", "degraded"), ("audit", "miswired")])
def test_what_a_check_found_is_cleared_by_the_same_check(command, kind):
    before = checked(command, Notice("fail", kind, BAD, "wrong"))
    assert outcomes(before, checked(command)) == [("fixed", "")]
    assert outcomes(before, one_step(transport="csv"))[0][0] == "not retested"


def test_a_warning_that_comes_back_beside_a_failure_does_not_pass():
    slow = Notice("warn", "degraded", BAD, "x8")
    after = result_of(one_step(HALF))
    after = replace(after, findings=(*result_of(checked("preflight", slow)).findings, *after.findings))
    assert compare(result_of(checked("preflight", slow)), after).verdict == "fail"


def test_the_versions_and_settings_that_changed_are_named():
    before = result_of(one_step(versions={"nccl": "2.18.3", "python": "3.11"}))
    after = result_of(
        one_step(versions={"nccl": "2.21.5", "python": "3.11"}, nccl_settings={"NCCL_IB_TC": "106"})
    )
    assert compare(before, after).differences == ("nccl: 2.18.3, then 2.21.5", "NCCL_IB_TC: none, then 106")


TRUNK = int(np.flatnonzero(FABRIC.between_switches)[0])
CABLE = Finding("cable", cable_name(FABRIC, TRUNK), "fail", "Bad.", cables=(TRUNK,))


def outcome_of(finding, after):
    (change,) = compare(replace(diagnosis(), findings=(finding,)), after).changes
    return change.outcome


def test_a_slow_cable_between_switches_is_cleared_only_by_a_run_that_could_single_it_out():
    slow, healthy, one_leaf = replace(CABLE, ratio=0.5), diagnosis(), diagnosis(nodes=(9, 10, 11, 12))

    def with_routes(result):
        return replace(result, coverage=replace(result.coverage, smallest_loss={"cable": 0.2}))

    later = healthy, with_routes(one_leaf), with_routes(healthy)
    assert [outcome_of(slow, each) for each in later] == ["not retested", "not retested", "fixed"]


def test_what_counters_showed_under_load_takes_counters_and_load_to_clear():
    erring, everywhere = (
        replace(CABLE, from_readings=("symbol errors",)),
        {"symbol errors": np.ones(len(FABRIC.cable_a), bool)},
    )
    idle, loaded = (replace(run, watched_cables=everywhere) for run in (sound_runs()["audit"], diagnosis()))
    later = diagnosis(), idle, loaded
    assert [outcome_of(erring, each) for each in later] == ["not retested", "not retested", "fixed"]


def test_bandwidth_does_not_clear_a_latency():
    late = Finding("endpoint", BAD, "fail", "Late.", endpoints=(FABRIC.topology.index[BAD],), latency_us=90.0)
    assert outcome_of(late, diagnosis()) == "not retested"
