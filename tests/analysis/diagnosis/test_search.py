"""Which part a diagnosis names, on modelled fabrics."""

from dataclasses import replace

import numpy as np
import pytest

from tests.analysis.diagnosis.fabrics import (
    PODS,
    RACKS,
    RAILS,
    ROUTINGS,
    build,
    judge,
    named,
    scaled,
    simulate,
    touching,
)
from topodiag.analysis.result import LinkStatus
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import ROUGH, TIGHT
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Cable, Marks

NIC = "gpu007/mlx5_3"
INDEX = RAILS.build().index[NIC]

either_way = pytest.mark.parametrize("retests", [True, False], ids=["with retests", "fixed rounds alone"])
any_routing = pytest.mark.parametrize("routing", ROUTINGS)


@either_way
@any_routing
@pytest.mark.parametrize("shape", [RAILS, RACKS, PODS], ids=["rails", "racks", "pods"])
def test_a_healthy_fabric_with_many_dips_has_only_warnings_of_dips(shape, routing, retests):
    world = replace(ROUGH, outlier_chance=0.02)
    findings = judge(simulate(build(shape, routing), world=world), retests=retests).findings
    assert {(finding.kind, finding.severity) for finding in findings} <= {("path", "warn")}


@either_way
@any_routing
@pytest.mark.parametrize(
    ("fault", "direction", "ratio"),
    [
        (f"endpoint:{NIC}=85%", "both", 0.85),
        (f"endpoint:{NIC}=50%,tx", "tx", 0.5),
        (f"endpoint:{NIC}=50%,rx", "rx", 0.5),
        (f"endpoint:{NIC}=dead", "both", 0),
        ("node:gpu007=70%", "both", 0.7),
        ("switch:leaf3=70%", "both", 0.7),
        ("rail:mlx5_1=70%", "both", 0.7),
        ("uplinks:leaf3=75%", "both", 0.75),
        ("uplinks:leaf3=50%,tx", "tx", 0.5),
        ("uplinks:leaf3=dead", "both", 0),
    ],
)
def test_one_cause_gives_one_finding(fault, direction, ratio, routing, retests):
    (finding,) = judge(simulate(build(RAILS, routing), fault), retests=retests).findings
    assert (finding.id, finding.direction) == (fault.partition("=")[0], direction)
    assert finding.ratio == pytest.approx(ratio, abs=0.03)
    assert finding.severity == ("warn" if ratio > 0.8 else "fail")
    assert finding.confirmed and finding.evidence and finding.action


@any_routing
def test_a_cluster_that_is_slow_everywhere_is_one_finding(routing):
    (finding,) = judge(simulate(build(RACKS, routing), "cluster=60%")).findings
    assert (finding.id, finding.ratio) == ("cluster:simulated", pytest.approx(0.58, abs=0.02))


def test_several_faults_at_once_are_each_named():
    faults = ["node:gpu003=60%", "switch:leaf5=70%", "uplinks:leaf2=50%", f"endpoint:{NIC}=dead,rx"]
    assert set(named(judge(simulate(build(RAILS, "ecmp"), *faults)))) == {f.partition("=")[0] for f in faults}


def test_a_dead_nic_on_a_slightly_slow_rail_still_fails():
    found = judge(simulate(build(RAILS), "rail:mlx5_3=85%", f"endpoint:{NIC}=dead"), retests=False).findings
    assert [(f.id, f.severity) for f in found] == [(f"endpoint:{NIC}", "fail"), ("rail:mlx5_3", "warn")]


def test_a_fault_that_slows_most_flows_does_not_become_the_standard():
    topology = build(Shape(3, 2, spines=2, links_per_spine=2))
    assert named(judge(simulate(topology, "node:gpu002=85%"), retests=False)) == {"node:gpu002": "both"}


def test_one_uplink_of_sixteen_at_quarter_rate_shows_in_the_pooled_flows():
    (finding,) = judge(simulate(build(RAILS), "uplink:leaf3=25%", world=TIGHT)).findings
    assert (finding.id, finding.severity) == ("uplinks:leaf3", "warn")
    assert finding.ratio == pytest.approx(15.25 / 16, abs=0.01)


@pytest.mark.parametrize("share", ["25%", "dead"])
def test_one_bad_downlink_under_fixed_routes_is_not_blamed_on_its_destination(share):
    judgement = judge(simulate(build(RAILS, "static"), f"uplink:leaf3={share},rx"))
    assert named(judgement) == {"uplinks:leaf3": "rx"}
    assert np.bincount(judgement.links.status)[LinkStatus.SUSPECT :].tolist() == [16]


@any_routing
def test_a_bad_spine_is_one_finding_that_lists_the_spines(routing):
    (finding,) = judge(simulate(build(RAILS, routing), "switch:spine1=dead")).findings
    assert (finding.kind, finding.severity) == ("cluster", "fail")
    assert "spine1" in finding.candidates


def test_a_pods_slow_uplinks_are_not_blamed_on_its_leaves():
    topology = build(PODS)
    spines = {f"spine{number}" for number in range(4)}
    slowed = [replace(c, gbytes_per_s=25) if c.a in spines else c for c in topology.cables]
    (finding,) = judge(simulate(replace(topology, cables=tuple(slowed))), described=topology).findings
    assert (finding.kind, set(finding.candidates)) == ("uplinks", spines)


def test_two_leaves_that_only_meet_each_other_are_both_listed():
    (finding,) = judge(simulate(build(replace(RAILS, nodes=16, rails=2)), "uplinks:leaf1=50%")).findings
    assert (finding.id, finding.severity, finding.confirmed) == ("path:leaf0 leaf1", "fail", False)
    assert finding.candidates == ("leaf0", "leaf1", "spine0", "spine1", "spine2", "spine3")


def test_a_rail_with_one_leaf_is_listed_beside_it():
    (finding,) = judge(simulate(build(replace(RAILS, nodes=16)), "rail:mlx5_2=50%")).findings
    assert finding.candidates == ("leaf2", "mlx5_2")


@either_way
@pytest.mark.parametrize("speed", [50, None])
def test_with_no_topology_hidden_oversubscription_passes_and_a_slow_nic_is_named(speed, retests):
    wired = build(replace(RAILS, links_per_spine=2), "ecmp")
    options = {"described": assume_wiring("cluster", wired.endpoints, speed), "retests": retests}
    assert named(judge(simulate(wired), **options)) == {}
    assert named(judge(simulate(wired, f"endpoint:{NIC}=70%"), **options)) == {f"endpoint:{NIC}": "both"}


@any_routing
def test_slower_links_that_the_topology_lists_are_no_fault(routing):
    topology = build(RAILS, routing)
    cables = [
        replace(c, gbytes_per_s=25) if c.a.startswith(("gpu00", "leaf5")) else c for c in topology.cables
    ]
    assert named(judge(simulate(replace(topology, cables=tuple(cables))))) == {}


@any_routing
def test_a_healthy_ring_of_leaves_passes(routing):
    topology = build(replace(RACKS, spines=0), routing)
    ring = tuple(Cable(f"leaf{i}", f"leaf{(i + 1) % 6}", 50) for i in range(6) for _ in range(4))
    assert named(judge(simulate(replace(topology, cables=topology.cables + ring)))) == {}


@pytest.mark.parametrize("factor", [0, 0.5])
@pytest.mark.parametrize("since", [3, 9])
def test_a_link_that_fails_half_way_is_named_and_its_partners_are_not(factor, since):
    def fail(round_):
        late = round_.key.attempt > 0 or round_.key.round >= since
        return scaled(round_, touching(round_, INDEX) & late & (round_.role != "local"), factor)

    (finding,) = judge(simulate(build(RAILS, "ecmp")), tamper=fail).findings
    assert (finding.id, finding.severity, finding.intermittent) == (f"endpoint:{NIC}", "fail", False)


def test_a_link_that_drops_out_now_and_then_is_intermittent():
    def flap(round_):
        return scaled(round_, touching(round_, INDEX) & (round_.key[3:] in ((0, 2), (0, 7), (0, 12))), 0)

    (finding,) = judge(simulate(build(RAILS)), tamper=flap).findings
    assert (finding.id, finding.severity, finding.intermittent) == (f"endpoint:{NIC}", "fail", True)


@pytest.mark.parametrize(
    ("factor", "retests", "severities"), [(0.3, False, ["warn"]), (0.3, True, []), (0, True, ["fail"])]
)
def test_a_lone_dip_warns_unless_a_retest_clears_it_and_a_lost_transfer_fails(factor, retests, severities):
    def dip(round_):
        return scaled(round_, touching(round_, INDEX) & (round_.key[3:] == (0, 2)), factor)

    findings = judge(simulate(build(RAILS)), tamper=dip, retests=retests).findings
    assert [(f.kind, f.severity, f.confirmed) for f in findings] == [("path", s, False) for s in severities]


def test_the_topologys_marks_decide_the_severity():
    def severities(marks):
        topology = replace(build(RAILS), marks=marks)
        return [finding.severity for finding in judge(simulate(topology, f"endpoint:{NIC}=85%")).findings]

    assert severities(Marks(peer_warn=0.95, peer_fail=0.9)) == ["fail"]
    assert severities(Marks(peer_warn=0.8, peer_fail=0.7)) == []
    assert severities(Marks(peer_warn=0.8, peer_fail=0.7, line_warn=0.9, line_fail=0.85)) == ["fail"]


def test_only_the_faulty_cable_and_its_flows_are_weak():
    topology = build(RAILS, "ecmp")
    judgement = judge(simulate(topology, f"endpoint:{NIC}=50%,tx"))
    (weak,) = np.flatnonzero(judgement.links.status != LinkStatus.OK)
    assert (topology.cables[weak].a, judgement.links.status[weak]) == (NIC, LinkStatus.WEAK)
    assert judgement.links.measured[weak] / judgement.links.expected[weak] == pytest.approx(0.5, abs=0.02)
    assert set(judgement.flows.src[judgement.flows.weak]) == {INDEX}


def test_slow_nvlink_is_named_but_slow_host_memory_is_not():
    simulator = simulate(build(RAILS), "nvlink:gpu007=50%")
    (finding,) = judge(simulator).findings
    assert (finding.id, finding.cables) == ("node:gpu007", ())
    assert "NVLink" in finding.summary
    assert named(judge(simulator, transport="tcp")) == {}


@pytest.mark.parametrize("nodes", [1, 8])
def test_bridged_gpus_are_compared_only_with_their_like(nodes):
    def bridged(round_):
        return scaled(round_, (round_.role == "local") & (round_.src // 2 != round_.dst // 2), 0.1)

    assert named(judge(simulate(build(replace(RAILS, nodes=nodes))), tamper=bridged)) == {}


def test_coverage_says_how_far_spare_uplinks_were_tested():
    coverage = judge(simulate(build(replace(RAILS, links_per_spine=8)))).coverage
    assert list(coverage.uplink_load.values()) == pytest.approx([0.485] * 8, abs=0.01)
    losses = [coverage.smallest_loss[kind] for kind in ("endpoint", "uplinks", "spine")]
    assert losses == pytest.approx([0.12, 0.53, 0.56], abs=0.02)
    assert "only up to the load they carried" in coverage.remarks[0]


@pytest.mark.parametrize("speed", [50, None])
@pytest.mark.parametrize(("nodes", "rails"), [(3, 2), (4, 1), (4, 2), (6, 1), (2, 4)])
def test_in_a_handful_of_endpoints_with_no_topology_the_suspect_sets_no_standard(nodes, rails, speed):
    topology = assume_wiring("cluster", Shape(nodes, rails).build().endpoints, speed)
    assert named(judge(simulate(topology, "endpoint:gpu002/mlx5_0"))) == {"endpoint:gpu002/mlx5_0": "both"}


def test_a_dead_nic_does_not_set_the_level_of_its_slow_rail():
    topology = assume_wiring("cluster", RAILS.build().endpoints, 50)
    findings = judge(simulate(topology, "rail:mlx5_3=50%", f"endpoint:{NIC}=dead")).findings
    ratios = {finding.id: finding.ratio for finding in findings}
    assert ratios == pytest.approx({f"endpoint:{NIC}": 0, "rail:mlx5_3": 0.5}, abs=0.02)


def test_a_node_behind_hidden_thin_uplinks_is_cleared_by_retests_and_never_confirmed():
    wired = build(Shape(5, 4, "top-of-rack", 2, 2, 1), "static")
    options = {"described": assume_wiring("cluster", wired.endpoints, 50)}
    for seed in (0, 11):
        assert named(judge(simulate(wired, seed=seed), **options)) == {}
        assert not any(
            f.confirmed for f in judge(simulate(wired, seed=seed), retests=False, **options).findings
        )
