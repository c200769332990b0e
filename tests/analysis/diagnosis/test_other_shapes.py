"""Fabrics that are not two-tier fat trees of one speed."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from benchmarks.accuracy.rewiring import REWIRED
from tests.analysis.diagnosis.fabrics import PODS, RAILS, ROUTINGS, build, judge, measure, named, simulate
from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.analysis.result import LinkStatus
from topodiag.simulate.shapes import Shape
from topodiag.topology.model import Switch

TREES = {
    "two-planes": RAILS,
    "two-leaves": RAILS,
    "mixed-speeds": RAILS,
    "four-tier": PODS,
    "dragonfly+": PODS,
}


def rewired(family, routing="adaptive"):
    return REWIRED[family](build(TREES[family], routing), Random(0))


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("family", TREES)
def test_each_passes_when_healthy_and_gives_up_its_slow_nic(family, routing):
    healthy = judge(simulate(rewired(family, routing)))
    assert (healthy.findings, healthy.incomplete) == ((), ())
    faulty = judge(simulate(rewired(family, routing), "endpoint:gpu007/mlx5_3=60%,tx"))
    assert named(faulty) == {"endpoint:gpu007/mlx5_3": "tx"}


@pytest.mark.parametrize("leaf", ["leaf2", "leaf2b"])
@pytest.mark.parametrize("family", ["two-planes", "two-leaves"])
def test_two_leaves_that_carry_the_same_flows_are_both_listed_and_neither_is_confirmed(family, leaf):
    (finding,) = judge(simulate(rewired(family), f"switch:{leaf}=30%")).findings
    assert (finding.candidates, finding.confirmed, finding.severity) == (("leaf2", "leaf2b"), False, "fail")


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("switch", ["spine9", "core2"])
def test_a_switch_of_any_tier_is_one_finding_that_lists_its_like(switch, routing):
    (finding,) = judge(simulate(build(PODS, routing), f"switch:{switch}=10%")).findings
    assert switch in finding.candidates and not finding.confirmed
    assert not any(name.startswith(("leaf", "gpu")) for name in finding.candidates)


def test_one_spine_of_four_at_half_rate_is_found_among_collisions():
    (finding,) = judge(simulate(build(RAILS, "ecmp"), "switch:spine1=50%")).findings
    assert set(finding.candidates) >= {"spine0", "spine1", "spine2", "spine3"}
    assert (finding.severity, finding.confirmed) == ("fail", False)


def test_a_slow_trunk_between_two_groups_of_a_dragonfly_lists_both_its_ends():
    (finding,) = judge(simulate(rewired("dragonfly+"), "trunk:spine1+spine5=10%")).findings
    assert {"spine1", "spine5"} <= set(finding.candidates) and not finding.confirmed


def test_a_leaf_with_no_hosts_is_no_third_tier():
    tree = build(RAILS)
    spare = [replace(cable, a="spare") for cable in tree.cables if cable.a == "leaf0"]
    topology = replace(tree, switches=(*tree.switches, Switch("spare")), cables=(*tree.cables, *spare))
    assert set(named(judge(simulate(topology, "switch:spine1=dead")))) == {"cluster:simulated"}


def few_fast_nics():
    """Return a fabric at 200G with one 400G NIC under each leaf of one rail."""
    tree, fast = (
        build(Shape(16, 2, nodes_per_leaf=8, spines=2, links_per_spine=4)),
        ("gpu001/mlx5_0", "gpu009/mlx5_0"),
    )
    return replace(
        tree,
        cables=tuple(
            replace(c, gbytes_per_s=25) if "/" in c.a and c.a not in fast else c for c in tree.cables
        ),
    )


def test_fast_nics_meet_their_equals():
    (finding,) = judge(simulate(few_fast_nics(), "endpoint:gpu001/mlx5_0=50%")).findings
    assert finding.severity == "fail" and "gpu001/mlx5_0" in finding.candidates


def test_a_nic_that_met_only_slower_partners_is_not_called_tested():
    fabric, launch, rounds = measure(simulate(few_fast_nics()), retests=False)
    fast = np.flatnonzero(fabric.line_gbytes_per_s == 50)
    judgement = judge_step(
        fabric, launch, [r for r in rounds if not (np.isin(r.src, fast) & np.isin(r.dst, fast)).any()]
    )
    assert any(
        "Tested only to 200G" in remark and "gpu[001,009]/mlx5_0" in remark
        for remark in judgement.coverage.remarks
    )
    assert np.array_equal(np.flatnonzero(judgement.endpoints.status == LinkStatus.UNTESTED), fast)
    assert judgement.coverage.smallest_loss["endpoint"] > 0.5
