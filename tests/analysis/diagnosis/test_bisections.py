"""How one pairing is judged and retested, on modelled fabrics."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.diagnosis.fabrics import (
    RACKS,
    RAILS,
    ROUTINGS,
    build,
    judge,
    measure,
    named,
    scaled,
    simulate,
)
from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.analysis.retests.batch import MAX_BATCHES, MAX_ROUNDS
from topodiag.simulate.shapes import Shape
from topodiag.topology.layout import assume_wiring

NIC = "gpu007/mlx5_3"
INDEX = RAILS.build().index[NIC]


def weak_pairs(judgement):
    flows = judgement.flows
    return {frozenset(pair) for pair in zip(flows.src[flows.weak], flows.dst[flows.weak], strict=True)}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("shape", [RAILS, RACKS], ids=["rails", "racks"])
def test_collisions_and_oversubscription_make_no_pair_weak(shape, routing, seed):
    judgement = judge(simulate(build(shape, routing), seed=seed), pairing="auto")
    assert (named(judgement), weak_pairs(judgement)) == ({}, set())
    assert judgement.bisection.measured == pytest.approx(judgement.bisection.expected, rel=0.3)


def test_the_figure_is_the_sum_over_the_pairs_in_one_direction():
    bisection = judge(simulate(build(RAILS)), pairing="auto").bisection
    assert (bisection.measured, bisection.crosses) == (pytest.approx(64 * 48.5, rel=0.01), "spine")


@pytest.mark.parametrize("way", ["both", "tx", "rx"])
@pytest.mark.parametrize(("routing", "queue_pairs"), [*((routing, 1) for routing in ROUTINGS), ("ecmp", 8)])
@pytest.mark.parametrize("shape", [RAILS, RACKS], ids=["rails", "racks"])
def test_a_slow_nic_is_confirmed_with_its_direction(shape, routing, queue_pairs, way):
    simulator = simulate(build(shape, routing), f"endpoint:{NIC}=50%,{way}", queue_pairs=queue_pairs)
    judgement = judge(simulator, pairing="auto")
    (finding,) = judgement.findings
    assert (finding.id, finding.direction) == (f"endpoint:{NIC}", way)
    assert (finding.severity, finding.confirmed, finding.candidates) == ("fail", True, ())
    assert {INDEX} == frozenset.intersection(*weak_pairs(judgement))


def test_the_ends_of_all_the_slow_pairs_are_tried_at_once():
    def run(*faults):
        fabric, launch, rounds = measure(simulate(build(RAILS), *faults), "auto")
        return len(rounds), [f.confirmed for f in judge_step(fabric, launch, rounds).findings]

    assert run(f"endpoint:{NIC}=50%") == (3, [True])
    assert run(*(f"endpoint:gpu{node:03}/mlx5_{node % 4}=50%" for node in range(1, 13))) == (7, [True] * 12)


def test_a_pair_that_stays_slow_between_two_cleared_ends_is_a_path():
    _, _, (first, *_) = measure(simulate(build(RAILS)), "auto")
    ends = INDEX, int(first.dst[first.src == INDEX][0])

    def slow_between(round_):
        return scaled(round_, np.isin(round_.src, ends) & np.isin(round_.dst, ends), 0.5)

    (finding,) = judge(simulate(build(RAILS)), pairing="auto", tamper=slow_between).findings
    assert (finding.kind, finding.severity, set(finding.endpoints)) == ("path", "fail", set(ends))


@pytest.mark.parametrize("described", [True, False])
def test_a_slow_nic_is_found_among_more_collisions_than_can_be_repeated(described):
    wired = build(RAILS, "ecmp")
    known = wired if described else assume_wiring("cluster", wired.endpoints, 50)
    fabric, launch, rounds = measure(simulate(wired, f"endpoint:{NIC}=50%"), "auto", described=known)
    (finding,) = judge_step(fabric, launch, rounds).findings
    assert finding.severity == "fail" and INDEX in finding.endpoints
    assert len(rounds) <= 1 + MAX_BATCHES * MAX_ROUNDS


def test_retests_run_alone_on_their_uplinks_and_many_at_once():
    def slow_across(round_):
        across = leaf_of[round_.src] != leaf_of[round_.dst]
        return scaled(round_, across & (np.minimum(round_.src, round_.dst) % 5 == 0), 0.1)

    simulator = simulate(build(RAILS, "ecmp"))
    leaf_of = simulator.fabric.leaf_of
    fabric, _, rounds = measure(simulator, "auto", tamper=slow_across)
    crossing = [r.src[fabric.leaf_of[r.src] != fabric.leaf_of[r.dst]] for r in rounds if r.key.attempt]
    assert max(np.bincount(fabric.leaf_of[src]).max(initial=0) for src in crossing) == 1
    assert max(map(len, crossing)) > 4


def test_a_dead_nic_is_named_and_its_partner_is_not():
    assert named(judge(simulate(build(RAILS), f"endpoint:{NIC}=dead"), pairing="auto")) == {
        f"endpoint:{NIC}": None
    }


@pytest.mark.parametrize("fault", ["switch:spine0=dead", "uplink:leaf0=dead"])
def test_transfers_that_are_hashed_onto_a_dead_cable_fail_the_run(fault):
    topology = build(Shape(8, 2, nodes_per_leaf=4, spines=4, links_per_spine=1), "ecmp")
    for seed in range(6):
        judgement = judge(simulate(topology, fault, seed=seed), pairing="auto")
        assert any(f.severity == "fail" for f in judgement.findings) == (judgement.flows.status != 0).any()


def test_a_slow_node_is_one_finding():
    (finding,) = judge(simulate(build(RAILS), "node:gpu007=50%"), pairing="auto").findings
    assert (finding.id, finding.severity, finding.confirmed) == ("node:gpu007", "fail", True)


def test_where_oversubscription_hides_a_slow_nic_the_result_says_so():
    judgement = judge(simulate(build(RACKS), f"endpoint:{NIC}=50%"), pairing="auto", retests=False)
    assert named(judgement) == {}
    assert judgement.coverage.smallest_loss["endpoint"] == pytest.approx(0.57, abs=0.02)
    assert "would hide" in judgement.notes[0]


@pytest.mark.parametrize(("collided", "hidden"), [(0, ["8"]), (4, [])])
def test_oversubscription_hides_only_the_pairs_that_were_not_repeated_alone(collided, hidden):
    def unlucky(round_):
        slowed = np.minimum(round_.src, round_.dst) < collided
        return scaled(round_, slowed & (round_.role == "bisection"), 0.7)

    shape = Shape(4, 2, spines=2, links_per_spine=1)
    options = {"described": build(shape, "ecmp"), "tamper": unlucky, "retests": not hidden}
    judgement = judge(simulate(build(shape)), pairing="auto", **options)
    assert named(judgement) == {}
    assert re.findall(r"held (\d+) endpoints", str(judgement.notes)) == hidden


def test_congestion_that_no_cable_explains_fails_on_the_total():
    def congested(round_):
        return scaled(round_, round_.role == "bisection", 0.4)

    (finding,) = judge(simulate(build(RAILS, "ecmp")), pairing="auto", tamper=congested).findings
    assert (finding.kind, finding.severity) == ("cluster", "fail")


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_cluster_under_its_line_rate_fails_although_all_pairs_agree(routing):
    assert set(named(judge(simulate(build(RAILS, routing), "cluster=50%"), pairing="auto"))) == {
        "cluster:simulated"
    }


@pytest.mark.parametrize("shape", [RAILS, RACKS, Shape(2, 1)], ids=["rails", "racks", "pair"])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_one_round_with_no_retest_never_passes_a_cluster_at_a_quarter_of_its_rate(shape, routing):
    def passes(*faults):
        judgement = judge(simulate(build(shape, routing), *faults), pairing="auto", retests=False)
        return not judgement.incomplete and all(f.severity != "fail" for f in judgement.findings)

    assert passes() and not passes("cluster=25%")


def test_a_transport_that_cannot_fill_a_link_is_not_held_to_it():
    assert named(judge(simulate(build(RAILS), "cluster=10%"), pairing="auto", held_to_line_rate=False)) == {}


def test_a_single_slow_pair_lists_both_ends():
    (finding,) = judge(simulate(build(Shape(2, 1)), "endpoint=50%"), pairing="auto").findings
    assert (finding.severity, finding.candidates[:2]) == ("fail", ("gpu001/mlx5_0", "gpu002/mlx5_0"))


@pytest.mark.parametrize("pairing", ["auto", None])
def test_a_transport_that_chooses_its_own_nic_blames_only_nodes(pairing):
    options = {"pairing": pairing, "transport": "mpi", "rails_chosen": False}
    (finding,) = judge(simulate(build(RAILS), "node:gpu007=50%"), **options).findings
    assert finding.severity == "fail" and "gpu007" in (finding.target, *finding.candidates)
    kinds = {finding.kind for finding in judge(simulate(build(RAILS), "rail:mlx5_1=50%"), **options).findings}
    assert not kinds & {"rail", "endpoint"}


def test_small_messages_prove_nothing():
    def small(round_):
        return replace(scaled(round_, True, 0.01), saturating=False, size_bytes=1024)

    judgement = judge(simulate(build(RAILS)), pairing="auto", tamper=small)
    assert named(judgement) == {}
    assert "--size" in judgement.incomplete[0]


def test_a_figure_above_its_line_rate_is_no_pass():
    judgement = judge(simulate(build(RAILS)), pairing="auto", tamper=lambda r: scaled(r, r.src == INDEX, 1.2))
    assert NIC in judgement.incomplete[0] and "above their line rate" in judgement.incomplete[0]


def test_a_node_that_sends_more_than_all_its_nics_can_took_another_network():
    options = {"pairing": "auto", "transport": "mpi", "rails_chosen": False}
    assert not judge(simulate(build(RAILS)), **options).incomplete
    assert judge(simulate(build(RAILS)), tamper=lambda r: scaled(r, True, 2), **options).incomplete
