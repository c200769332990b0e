"""Missing uplinks are told from the luck of hashes and of fixed routes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.diagnosis.fabrics import RAILS, build, judge, measure, named, simulate
from topodiag.analysis.analyze import analyze
from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.analysis.retests.batch import MAX_BATCHES, MAX_ROUNDS
from topodiag.analysis.retests.trunks import PAIRINGS
from topodiag.journal.records import Key
from topodiag.runner.steps import simulate_diagnosis
from topodiag.schedule.pairings import bisection_rounds
from topodiag.simulate.shapes import Shape, shape_for
from topodiag.simulate.simulator import ROUGH


def retests(rounds):
    return [round_ for round_ in rounds if round_.key.attempt]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hashing", ["ecmp", "ecmp-pair"])
@pytest.mark.parametrize("faulty", [[], ["leaf3"]], ids=len)
def test_a_quarter_of_the_uplinks_down_is_named_after_a_bounded_number_of_retests(faulty, hashing, seed):
    faults = [f"uplink:{leaf}=down" for leaf in faulty] * 4
    fabric, launch, rounds = measure(simulate(build(RAILS, "ecmp"), *faults, seed=seed, routing=hashing))
    assert set(named(judge_step(fabric, launch, rounds))) == {f"uplinks:{leaf}" for leaf in faulty}
    assert len(retests(rounds)) <= 2 * sum(PAIRINGS) + MAX_BATCHES * MAX_ROUNDS


@pytest.mark.parametrize("seed", range(2))
def test_uplinks_down_on_several_leaves_are_all_named_and_no_healthy_leaf_is(seed):
    faulty = {"uplinks:leaf1", "uplinks:leaf4", "uplinks:leaf6"}
    faults = [f"uplink:{name.partition(':')[2]}=down" for name in sorted(faulty)] * 4
    assert set(named(judge(simulate(build(RAILS, "ecmp"), *faults, seed=seed)))) == faulty


def test_a_leaf_too_small_to_convict_is_often_still_named_in_a_note():
    topology = build(Shape(8, 4, nodes_per_leaf=8, spines=8, links_per_spine=1), "ecmp")

    def mentions(*faults):
        judgements = [judge(simulate(topology, *faults, seed=seed)) for seed in range(10)]
        return sum("links of leaf1" in str(j.notes) or "uplinks:leaf1" in named(j) for j in judgements)

    assert mentions(*["uplink:leaf1=down"] * 2) >= 8
    assert mentions() == 0


@pytest.mark.parametrize("fault", ["endpoint:gpu007/mlx5_3=dead", "uplinks:leaf2=dead", "uplink:leaf2=dead"])
def test_long_retests_do_not_wait_out_a_deadline_in_every_round(fault):
    rounds = retests(measure(simulate(build(RAILS, "ecmp"), fault))[2])
    assert sum(not round_.gbytes_per_s.all() for round_ in rounds) <= 2 * MAX_ROUNDS


def test_a_full_leaf_that_sends_to_a_few_nodes_over_the_same_fixed_routes_is_no_fault():
    topology = build(Shape(16, 8, nodes_per_leaf=4, spines=4, links_per_spine=1), "static")
    launched = [i for i in range(128) if i // 8 in (0, 4, 8, 9, 10, 11)]
    for seed in range(8):
        assert analyze(simulate_diagnosis(simulate(topology), launched, seed)).findings == ()


@pytest.mark.parametrize("spines", [2, 4])
def test_all_pairs_exchanging_over_the_same_fixed_routes_are_no_fault(spines):
    topology = build(Shape(16, 4, nodes_per_leaf=4, spines=spines, links_per_spine=4 // spines), "static")
    assert named(judge(simulate(topology), pairing="all-pairs", retests=False)) == {}


def test_exchanges_that_keep_colliding_both_ways_on_fixed_routes_are_no_slow_uplink():
    simulator = simulate(build(Shape(40, 4, "top-of-rack", 4, 4, 1), "static"), world=ROUGH, seed=9500103)
    fabric, launch = simulator.fabric, simulator.launch()
    plan = [r for seed in range(8) for r in bisection_rounds(fabric, launch.endpoints, "random", seed=seed)]
    rounds = [simulator.measure(round_, Key(round=number)) for number, round_ in enumerate(plan)]
    assert "uplinks" not in {finding.kind for finding in judge_step(fabric, launch, rounds).findings}


@pytest.mark.parametrize("way", ["tx", "rx"])
@pytest.mark.parametrize("routing", ["static", "ecmp"])
def test_uplinks_that_are_slow_one_way_are_not_put_down_to_the_routes(routing, way):
    topology = build(replace(RAILS, links_per_spine=2), routing)
    assert named(judge(simulate(topology, f"uplinks:leaf3=70%,{way}"))) == {"uplinks:leaf3": way}


def test_a_healthy_hashed_fabric_is_seldom_loaded_again():
    counts = [len(retests(measure(simulate(build(RAILS, "ecmp"), seed=seed))[2])) for seed in range(10)]
    assert np.median(counts) <= 2 * PAIRINGS[0] and np.mean(counts) < 12


def test_only_the_leaves_in_doubt_and_some_peers_are_loaded_again():
    simulator = simulate(shape_for(2048, routing="ecmp").build(), *["uplink:leaf3=down"] * 8)
    fabric, launch, rounds = measure(simulator)
    assert set(named(judge_step(fabric, launch, rounds))) == {"uplinks:leaf3"}
    assert all(len(np.unique(fabric.leaf_of[np.r_[r.src, r.dst]])) <= 32 for r in retests(rounds))


@pytest.mark.parametrize("shape", [Shape(4, 2, nodes_per_leaf=4, spines=4, links_per_spine=1), RAILS])
def test_fixed_routes_that_avoid_half_the_spines_are_no_pass(shape):
    judgement = judge(simulate(build(shape, "static"), "switch:spine1=down", "switch:spine2=down"))
    (finding,) = judgement.findings
    assert (finding.severity, finding.confirmed, "spine1" in finding.candidates) == ("fail", False, True)
    assert judgement.bisection.measured / judgement.bisection.expected == pytest.approx(0.5, abs=0.03)
