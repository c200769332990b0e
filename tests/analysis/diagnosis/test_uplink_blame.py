"""Uplinks are blamed for their own faults, and for nobody else's."""

from dataclasses import replace
from itertools import chain
from random import Random

import numpy as np
import pytest

from tests.analysis.diagnosis.fabrics import (
    RAILS,
    build,
    judge,
    measure,
    named,
    scaled,
    simulate,
    written_out,
)
from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.schedule.rounds import EXCHANGE
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric


def test_one_slow_leaf_that_all_the_smallest_leaves_meet_is_no_spine():
    topology = build(replace(RAILS, nodes=33, rails=2), "static")
    assert set(named(judge(simulate(topology, "uplinks:leaf1=70%")))) == {"uplinks:leaf1"}


@pytest.mark.parametrize("seed", range(6))
def test_a_nearly_empty_leaf_is_not_blamed_for_its_partners_uplinks(seed):
    topology = build(Shape(13, 8, "top-of-rack", 4, 8, 4), "ecmp")
    judgement = judge(simulate(topology, "uplinks:leaf0=70%", seed=seed), retests=False)
    assert set(named(judgement)) == {"uplinks:leaf0"}


@pytest.mark.parametrize("seed", range(4))
def test_a_slightly_slow_nic_does_not_hide_behind_another_leafs_slow_uplinks(seed):
    faults = ["uplinks:leaf1=25%", f"endpoint:gpu04{seed}/mlx5_0=70%,tx"]
    topology = build(Shape(48, 1, nodes_per_leaf=16, spines=4, links_per_spine=4), "static")
    assert set(named(judge(simulate(topology, *faults), retests=False))) == {
        f.partition("=")[0] for f in faults
    }


@pytest.mark.parametrize("retests", [True, False])
@pytest.mark.parametrize("routing", ["static", "ecmp", "adaptive"])
def test_one_slow_node_of_two_is_not_the_uplinks(routing, retests):
    topology = build(Shape(2, 4, nodes_per_leaf=2, spines=2, links_per_spine=1), routing)
    findings = judge(simulate(topology, "node:gpu001=70%,tx"), retests=retests).findings
    assert {(finding.kind, finding.severity) for finding in findings} == {("path", "fail")}
    assert any("gpu001" in finding.candidates for finding in findings)


@pytest.mark.parametrize("left", ["50%", "dead", "dead,tx"])
@pytest.mark.parametrize("routing", ["static", "ecmp", "adaptive"])
def test_many_faulty_leaves_are_neither_a_spine_nor_their_partners(routing, left):
    leaves = [f"uplinks:leaf{leaf}" for leaf in Random(0).sample(range(32), 12)]
    topology = build(replace(RAILS, nodes=64, rails=8), routing)
    assert set(named(judge(simulate(topology, *(f"{leaf}={left}" for leaf in leaves))))) == set(leaves)


def test_the_partners_of_dead_uplinks_are_not_blamed_where_all_their_other_flows_collide():
    faults = ["uplinks:leaf2=dead,tx", "uplinks:leaf5=dead,rx"]
    fabric, launch, rounds = measure(simulate(build(RAILS, "ecmp"), *faults), retests=False)
    loaded = [r for r in rounds if (fabric.leaf_of[r.src] != fabric.leaf_of[r.dst]).all()]
    assert named(judge_step(fabric, launch, loaded)) == {"uplinks:leaf2": "tx", "uplinks:leaf5": "rx"}


def test_a_nic_that_sends_slowly_on_a_rail_that_receives_slowly_is_not_its_uplinks():
    topology = build(Shape(12, 8, nodes_per_leaf=4, spines=4, links_per_spine=1))
    judgement = judge(simulate(topology, "rail:mlx5_1=70%,rx", "endpoint:gpu011/mlx5_1=70%,tx"))
    assert named(judgement) == {"rail:mlx5_1": "rx", "endpoint:gpu011/mlx5_1": "tx"}


@pytest.mark.parametrize("leaf", ["leaf4", "leaf5"])
@pytest.mark.parametrize("fault", ["uplink:{}=25%", "uplinks:{}=70%"])
def test_two_leaves_that_only_load_each_other_fully_are_both_listed_until_a_third_tells(fault, leaf):
    topology = build(Shape(64, 2, "top-of-rack", 8, 4, 4, leaves_per_pod=2, links_per_core=4))
    simulator = simulate(topology, fault.format(leaf))
    (finding,) = judge(simulator, retests=False).findings
    assert (finding.kind, finding.candidates) == ("path", ("leaf4", "leaf5"))
    assert set(named(judge(simulator))) == {f"uplinks:{leaf}"}


def test_a_pod_is_not_blamed_where_only_one_of_its_leaves_is_slow_alone():
    topology = build(Shape(32, 4, "top-of-rack", 4, 4, 4, leaves_per_pod=2, links_per_core=4), "ecmp")
    judgement = judge(simulate(topology, "uplinks:leaf4=70%", seed=93), retests=False)
    assert set(named(judgement)) == {"uplinks:leaf4"}


def test_one_slow_uplink_shows_where_undeclared_routing_turns_out_not_to_collide():
    judgement = judge(simulate(build(RAILS), "uplink:leaf3=25%"), described=build(RAILS, "unknown"))
    assert set(named(judgement)) == {"uplinks:leaf3"}


def test_a_dead_nic_among_colliding_exchanges_is_not_its_leafs_uplinks():
    fabric, random, rounds = Fabric(build(RAILS, "ecmp")), Random(0), []
    first, second = range(64), range(64, 128)
    for _ in range(8):
        pairs = zip(first, random.sample(second, 64), strict=True)
        rates = [(a, b, 0 if a == 5 else 48 if a in range(12, 20) else 24) for a, b in pairs]
        rounds.append(rates + [(b, a, rate) for a, b, rate in rates])
    assert set(named(written_out(fabric, rounds, EXCHANGE))) == {f"endpoint:{fabric.names[5]}"}


def read_by_destination(routing, rate_into_first_leaf, rate_elsewhere, alone, retests=False):
    """Judge a diagnosis whose flows read given rates, by destination, when they load their leaf's uplinks."""
    simulator = simulate(build(RAILS))
    fabric = simulator.fabric
    port = np.argsort(np.argsort(fabric.leaf_of, kind="stable")) % 16
    first = fabric.leaf_of == fabric.leaf_of[0]
    share = np.where(first, np.resize(rate_into_first_leaf, 16)[port], np.resize(rate_elsewhere, 16)[port])

    def reread(round_):
        leaf = fabric.leaf_of[round_.src]
        across = (leaf != fabric.leaf_of[round_.dst]) & (
            fabric.node_of[round_.src] != fabric.node_of[round_.dst]
        )
        loaded = across & (np.bincount(leaf, across)[leaf] > 1)
        return scaled(round_, True, alone * np.where(loaded, share[round_.dst], 1))

    return judge_step(*measure(simulator, retests=retests, described=build(RAILS, routing), tamper=reread))


def test_one_unlucky_deal_of_fixed_routes_is_no_fault():
    assert named(read_by_destination("static", [1 / 2], [1] * 12 + [1 / 2] * 4, 1)) == {}


def test_a_small_loss_among_collisions_only_warns_where_hosts_fall_short_of_line_rate():
    (finding,) = read_by_destination("ecmp", [0.55], [1] * 5 + [1 / 2] * 11, 0.8, retests=True).findings
    assert (finding.id, finding.severity) == ("uplinks:leaf0", "warn")


def test_exchanges_that_show_one_unlucky_deal_in_both_rows_are_no_fault():
    fabric = Fabric(build(replace(RAILS, nodes=16, nodes_per_leaf=8, links_per_spine=2), "static"))
    leaves = [np.flatnonzero(fabric.leaf_of == leaf) for leaf in np.unique(fabric.leaf_of)]
    receives = np.full(fabric.n_endpoints, 48.0)
    receives[[*leaves[0], *chain.from_iterable(leaf[:2] for leaf in leaves)]] = 24
    rounds = []
    for step, shift in np.ndindex(7, 8):
        others = np.concatenate(
            [np.roll(leaves[i ^ (step + 1)], shift if i < i ^ (step + 1) else -shift) for i in range(8)]
        )
        pairs = zip(np.concatenate(leaves), others, strict=True)
        rounds.append([(a, b, min(receives[a], receives[b])) for a, b in pairs if a // 4 != b // 4])
    assert named(written_out(fabric, [rows for rows in rounds if rows], EXCHANGE)) == {}
