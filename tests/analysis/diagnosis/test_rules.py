"""Each rule of the diagnosis has a simulated fabric that goes worse without it."""

from dataclasses import replace

import pytest

from benchmarks.accuracy.cases import draw_case
from benchmarks.accuracy.hashed import run_hashed
from benchmarks.accuracy.rules import RULES, errors, without
from benchmarks.accuracy.trial import run_trial
from tests.analysis.diagnosis.fabrics import RAILS, build, judge, scaled, simulate
from topodiag.simulate.shapes import Shape


def drawn(seed, **changes):
    return lambda: errors(run_trial(replace(draw_case(seed), **changes), quick=True))


def a_host_that_is_busy_for_three_rounds():
    def busy(round_):
        early = not round_.key.attempt and round_.key.round in (4, 5, 6)
        return scaled(round_, early & ((round_.src < 4) | (round_.dst < 4)), 0.3)

    return sum(finding.severity == "fail" for finding in judge(simulate(build(RAILS)), tamper=busy).findings)


def n_confirmed(kind, simulator):
    return sum(finding.confirmed for finding in judge(simulator).findings if finding.kind == kind)


def a_flaky_leaf_on_a_slow_rail():
    topology = build(Shape(24, 8, "top-of-rack", nodes_per_leaf=4, spines=4, links_per_spine=8))
    return n_confirmed("endpoint", simulate(topology, "switch:leaf1=50%@60%", "rail:mlx5_1=70%"))


def a_slow_spine_of_two():
    topology = build(Shape(63, 1, "top-of-rack", nodes_per_leaf=16, spines=2, links_per_spine=8), "ecmp")
    return n_confirmed("uplinks", simulate(topology, "switch:spine0=30%", seed=268))


ERRORS_ON = {
    "members_differ": drawn(21001333),
    "fine_under_its_leaf": drawn(21002104),
    "may_be_miscabled": drawn(9500530, queue_pairs=1),
    "many_devices_at_once": drawn(11002205, queue_pairs=1),
    "no_healthy_rate_seen": drawn(11002937, queue_pairs=1),
    "only_one_endpoint": drawn(11000585),
    "flaky_trunk_on_single_paths": drawn(30001892),
    "often_beaten": drawn(36001940),
    "beside_another_leaf": lambda: errors(run_hashed(675, ("uplinks",))["uplinks"]),
    "fine_alone": drawn(21000961),
    "brief": a_host_that_is_busy_for_three_rounds,
    "trunk_repeats_a_switch": drawn(21001151),
    "partners_of_a_thin_leaf": drawn(9700122, queue_pairs=1),
    "leaves_under_a_slow_spine": drawn(10013, queue_pairs=8),
    "within_a_candidate": drawn(21001415),
    "every_member_is_slow": drawn(9800503),
    "node_under_a_wider_fault": drawn(21000126),
    "member_of_a_slow_part": drawn(10002546),
    "much_of_a_slow_leaf": drawn(36001907),
    "where_two_faults_meet": a_flaky_leaf_on_a_slow_rail,
    "host_behind_a_slow_trunk": drawn(9802689),
    "node_with_one_nic_in_view": drawn(21002163),
    "uplinks_under_slow_spines": a_slow_spine_of_two,
    "other_traffic": drawn(21000035),
    "whole_node": drawn(9802202),
    "beats_the_wiring": drawn(21002646),
    "collides_under_one_leaf": drawn(21001919),
    "fine_only_alone": drawn(9400341),
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_a_fabric_goes_worse_without_the_rule(rule):
    with without(rule):
        lacking = ERRORS_ON[rule]()
    assert ERRORS_ON[rule]() < lacking
