"""A quick, seeded part of the accuracy benchmark, and checks that its scoring can fail."""

from dataclasses import replace
from itertools import count, islice

import pytest

from benchmarks.accuracy.cases import SCENARIOS, draw_case
from benchmarks.accuracy.hashed import is_right, run_hashed
from benchmarks.accuracy.tables import Tables
from benchmarks.accuracy.trial import run_trial, score_findings
from benchmarks.accuracy.truth import TARGET, WIDER, Referee
from topodiag.core.findings import Finding

pytestmark = pytest.mark.slow


def cases(scenario, standings=(TARGET, WIDER)):
    """Yield a scenario's cases that the target covers, in order of seed."""
    for case in map(draw_case, count()):
        wanted = case.scenario == scenario and case.family != "large" and len(case.drawn[0].launched) <= 128
        if wanted and all(truth.standing in standings for truth in Referee(case).truths()):
            yield case


def with_queue_pairs(case, queue_pairs):
    """Return a case with so many queue pairs; for None, with those that its seed draws."""
    return replace(case, queue_pairs=queue_pairs or case.queue_pairs)


def quick_trials(scenario, how_many=3):
    return [run_trial(case, quick=True) for case in islice(cases(scenario), how_many)]


KNOWN_MISSES = {
    (173, 1): "2 of a leaf's 8 uplinks are down, and hashing hides it",
    (222, 4): "a slow spine also gets a healthy leaf's uplinks an unconfirmed failure",
    (287, 2): "one core of many is at 30%, and hashing hides it",
    (9300371, 2): "other traffic goes unseen among collisions, so the run passes",
}
"""By seed and queue pairs. Each is expected to fail, so that a fix has to take it off the list."""


def expect_known_miss(case, request):
    if reason := KNOWN_MISSES.get((case.seed, case.queue_pairs)):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


@pytest.mark.parametrize("queue_pairs", [1, 8, None])
@pytest.mark.parametrize(
    ("scenario", "nth"),
    [
        (scenario, nth)
        for scenario in SCENARIOS
        if scenario not in ("mixed", "burn-in")
        for nth in range({"spine": 4, "uplinks-down": 6}.get(scenario, 3))
    ],
)
def test_each_fault_is_named_and_nothing_else(scenario, nth, queue_pairs, request):
    case = with_queue_pairs(next(islice(cases(scenario), nth, None)), queue_pairs)
    trial = run_trial(case, quick=True)
    assert not trial.scores["diagnose"].condemned
    expect_known_miss(case, request)
    assert (case.seed, trial.flaws("diagnose")) == (case.seed, [])


@pytest.mark.parametrize("seed", range(12))
def test_a_hashed_fabric_passes_and_its_slow_nic_and_missing_uplinks_are_named(seed):
    assert [run for run, trial in run_hashed(seed).items() if not is_right(trial)] == []


HASHED_HARD_CASES = {
    "NICs of two speeds": 224,
    "unknown routing": 275,
    "three leaves on two planes": 452,
    "a partner that is slowed as much": 568,
    "two leaves of two uplinks": 600,
    "two leaves, so that every trunk is faulty": 1227,
    "three leaves": 1298,
    "whole spines lost, in a pod of two leaves": 1315,
}


@pytest.mark.parametrize("seed", HASHED_HARD_CASES.values(), ids=HASHED_HARD_CASES)
def test_missing_uplinks_are_named_on_a_hard_hashed_fabric(seed):
    trial = run_hashed(seed, ("uplinks",))["uplinks"]
    assert is_right(trial) and trial.flaws("diagnose") == []


def test_nine_in_ten_overlapping_faults_of_several_kinds_are_named():
    scores = [trial.scores["diagnose"] for trial in quick_trials("mixed", 8)]
    found = [hit for score in scores for hit in score.found]
    assert sum(found) >= 0.9 * len(found)
    assert sum(len(score.false) for score in scores) <= 0.1 * sum(found)


def test_healthy_fabrics_pass_from_a_csv_where_the_median_rule_accuses_some():
    trials = [run_trial(case) for case in islice(cases("healthy"), 5)]
    assert all(trial.scores["csv"].passed for trial in trials)
    assert any(trial.scores["median"].false for trial in trials)
    tables = Tables()
    for trial in trials:
        tables.add(trial)
    assert "Healthy fabrics" in (text := "".join(tables.render())) and "5 of 5" in text


def test_scoring_counts_a_miss_a_wrong_direction_and_a_false_warning():
    trial = run_trial(next(c for c in cases("endpoint", [TARGET]) if len(c.drawn[1]) == 1), quick=True)
    fault = trial.truths[0].fault

    def score(*findings):
        result = replace(trial.results["diagnose"], findings=findings)
        scored = score_findings(result, trial.truths, Referee(trial.case))
        return scored.found, scored.turned, len(scored.false)

    right = Finding("endpoint", fault.target, "fail", "", direction=fault.direction)
    assert score(right, Finding("path", "a b", "warn", "")) == ([True], [False], 0)
    assert score(replace(right, direction="rx" if fault.direction == "tx" else "tx")) == ([True], [True], 0)
    assert score(right, Finding("uplinks", "leaf0", "warn", "")) == ([True], [False], 1)
    assert score(Finding("path", "a b", "fail", "", candidates=(fault.target,))) == ([False], [False], 1)
    sure = Finding("uplinks", "leaf0", "fail", "", confirmed=True)
    result = replace(
        trial.results["diagnose"], findings=(sure, replace(sure, target="leaf1", confirmed=False))
    )
    scored = score_findings(result, trial.truths, Referee(trial.case))
    assert (scored.condemned, scored.listed) == (["uplinks:leaf0"], [False])


HARD_CASES = {
    "a slow cable of four, between two hashing leaves": 9301054,
    "a slow spine of a pod": 9300056,
    "a flaky leaf": 9301120,
    "a slow leaf of few nodes, under fixed routes": 9300388,
    "a slow trunk between two leaves, in noise": 9302251,
    "a slow spine, under leaves of unlike sizes": 9400940,
    "a slow rail, whose two leaves differ": 9400778,
    "a leaf of two nodes that is slow one way": 9401179,
    "a few miscabled nodes, under fixed routes": 9400341,
    "a miscabled node that looks flaky": 9400805,
    "a miscabled node at half rate": 9500530,
    "a wrong file of a dragonfly": 9700167,
    "other traffic under hashing": 9300371,
    "a flaky leaf, whose uplinks fit as well": 9500565,
    "a flaky node with no topology": 9501332,
    "both nodes of a slow leaf": 9501132,
    "the slowest endpoint of a slow leaf": 9700407,
    "missing cables that slow the partners too": 9700122,
    "the only spine": 9800765,
    "a leaf on a slow rail": 9800727,
    "a slow leaf of two nodes, one of them slower still": 9800503,
    "a slow rail with a slower leaf": 9802202,
    "a slow uplink that alone leads to one endpoint": 9802689,
    "other traffic on a few leaves": 9903587,
    "a slow rail with a dead endpoint": 10000340,
    "a slow spine of two, under hashing": 10000765,
    "a slow rail of oversubscribed leaves": 10002546,
    "a dead trunk under unknown routing": 9500001,
}


@pytest.mark.parametrize("seed", HARD_CASES.values(), ids=HARD_CASES)
@pytest.mark.parametrize("queue_pairs", [1, None])
def test_a_hard_case_lists_its_fault_and_condemns_nothing_sound(seed, queue_pairs, request):
    trial = run_trial(with_queue_pairs(draw_case(seed), queue_pairs), quick=True)
    score = trial.scores["diagnose"]
    assert (score.condemned, all(score.listed)) == ([], True)
    expect_known_miss(trial.case, request)
    assert not score.passed


LOOKALIKES = {
    "an endpoint, for a node whose other NIC is on a slow leaf": 11000089,
    "a trunk, for the endpoint that it alone leads to": 11000297,
    "a flaky sender, for its leaf's uplinks": 11000585,
    "a slow NIC among slower ones, for its leaf's uplinks": 30001238,
    "a wrong file, for a flaky cluster": 11001013,
    "a flaky leaf, for some of its nodes": 11002129,
    "a wrong file, for a flaky rail": 11002205,
    "a slow spine, for some of one leaf's uplinks": 11002665,
    "a wrong file, for a slow cluster": 11002937,
    "an endpoint, for a node under a slow leaf whose other NIC is on a slow rail": 36002915,
    "a slow spine of two, for all of one leaf's uplinks": 36001940,
    "a slow leaf, for its faster NICs": 36001907,
    "a slow rail under a slow leaf, for the NICs on both": 36002923,
}


@pytest.mark.parametrize("seed", LOOKALIKES.values(), ids=LOOKALIKES)
@pytest.mark.parametrize("queue_pairs", [1, None])
def test_what_passes_for_a_fault_of_a_sound_part_does_not_confirm_it(seed, queue_pairs):
    score = run_trial(with_queue_pairs(draw_case(seed), queue_pairs), quick=True).scores["diagnose"]
    assert (score.condemned, score.passed) == ([], False)


NOTHING_ELSE = {
    "a slow rail's NICs that meet under a slow leaf": 35000138,
    "a slow rail under a leaf that seems slow only from some round on": 35001450,
    "flows that share cables with those lost on a dead spine": 35000524,
    "other traffic, around a node that is alone under its leaves": 35001163,
    "a healthy burn-in, with two lucky leaves of four": 35000108,
    "slow uplinks, where hashing is seen but not stated": 35000234,
    "a slow spine of sixteen, whose flows could pass for outliers": 35001860,
}


@pytest.mark.parametrize("seed", NOTHING_ELSE.values(), ids=NOTHING_ELSE)
def test_a_hashed_fabric_gets_its_own_faults_and_no_others(seed):
    assert run_trial(draw_case(seed), quick=True).flaws("diagnose") == []


def test_fixed_routes_that_halve_whole_leaves_in_one_round_are_not_repeated_into_a_fault():
    assert run_trial(draw_case(32001656), quick=True).scores["diagnose"].passed


def test_a_slow_leaf_among_spread_flows_condemns_none_of_its_endpoints():
    score = run_trial(draw_case(30002362), quick=True).scores["diagnose"]
    assert (score.condemned, score.listed) == ([], [True])


def test_uplinks_that_were_far_down_in_a_few_rounds_are_named_and_not_taken_for_hiccups():
    assert run_trial(replace(draw_case(9802044), queue_pairs=1), quick=True).scores["diagnose"].listed == [
        True
    ]
