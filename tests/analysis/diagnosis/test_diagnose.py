"""When the file, the load or the coverage is in doubt, nothing sound is condemned and nothing is promised."""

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
    written_out,
)
from topodiag.analysis.analyzers.bandwidth import analyze_step as judge_step
from topodiag.analysis.result import LinkStatus
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import WORLDS
from topodiag.topology.fabric import Fabric
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Cable

NIC = "gpu007/mlx5_3"


def failures(judgement):
    return [finding.id for finding in judgement.findings if finding.severity == "fail"]


def dealt_round_the_racks(topology):
    """Return the topology with node i in rack i mod 6, where the file fills one rack after another."""
    nodes = [node.name for node in topology.nodes]
    cables = (
        replace(c, b=f"leaf{nodes.index(c.a.partition('/')[0]) % 6}") if "/" in c.a else c
        for c in topology.cables
    )
    return replace(topology, cables=tuple(cables))


@pytest.mark.parametrize(("routing", "links"), [("adaptive", 2), ("static", 2), ("ecmp", 2), ("ecmp", 4)])
def test_nodes_racked_otherwise_than_the_file_says_make_the_run_incomplete(routing, links):
    described = build(replace(RACKS, links_per_spine=links), routing)
    judgement = judge(simulate(dealt_round_the_racks(described)), described=described)
    assert "The wiring is not the topology's" in judgement.incomplete[0]
    assert not failures(judgement) and not any(finding.confirmed for finding in judgement.findings)


def test_a_dead_nic_still_fails_on_wiring_that_is_in_doubt_but_is_not_confirmed():
    described = build(RACKS, "static")
    judgement = judge(simulate(dealt_round_the_racks(described), f"endpoint:{NIC}=dead"), described=described)
    assert failures(judgement) == [f"endpoint:{NIC}"] and not judgement.findings[0].confirmed


def test_traffic_between_rails_that_the_file_does_not_join_doubts_the_file():
    fabric = Fabric(Shape(2, 2, spines=0).build())
    assert "does not join" in written_out(fabric, [[(0, 3, 48), (2, 1, 48)]]).incomplete[0]


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_changing_load_is_named_as_other_traffic_and_hides_no_slow_nic(routing):
    judgement = judge(simulate(build(RAILS, routing), f"endpoint:{NIC}=30%", world=WORLDS["busy"]))
    assert [f.id for f in judgement.findings if f.confirmed] == failures(judgement) == [f"endpoint:{NIC}"]
    assert "other traffic is the likely cause" in str([finding.evidence for finding in judgement.findings])


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("world", ["uneven", "noisy"])
def test_lasting_differences_and_heavy_tails_are_no_fault(world, routing):
    judgement = judge(simulate(build(RAILS, routing), world=WORLDS[world]))
    assert {finding.kind for finding in judgement.findings} <= {"path"} and not failures(judgement)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_flaky_nic_is_that_endpoint_and_not_its_uplinks(routing, seed):
    (finding,) = judge(simulate(build(RAILS, routing), f"endpoint:{NIC}=30%@60%", seed=seed)).findings
    assert (finding.id, finding.intermittent, finding.confirmed) == (f"endpoint:{NIC}", True, True)


def test_a_node_whose_nics_are_slow_only_together_is_not_confirmed_and_is_no_pass():
    def together(round_):
        own = np.isin(round_.src // 4, [6]) | np.isin(round_.dst // 4, [6])
        return scaled(round_, own & (own.sum() > 1) & (round_.profile == "pinned"), 0.5)

    judgement = judge(simulate(build(RAILS)), tamper=together)
    assert [(f.id, f.confirmed) for f in judgement.findings] == [("node:gpu007", False)]
    assert "fine one at a time" in judgement.incomplete[0]


def test_an_endpoint_that_never_sends_is_untested_and_incomplete_if_all_are_required():
    fabric = Fabric(Shape(4, 1).build())
    rounds = [[(0, 1, 48), (2, 3, 48)], [(1, 0, 48)], [(1, 2, 48), (0, 3, 48)]]
    judgement = written_out(fabric, rounds)
    assert judgement.links.status.tolist() == [LinkStatus.OK] * 3 + [LinkStatus.UNTESTED]
    assert "one direction only: gpu004/mlx5_0" in judgement.coverage.remarks[0] and not judgement.incomplete
    assert "gpu004/mlx5_0" in written_out(fabric, rounds, require_all=True).incomplete[0]


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("kind", ["endpoint", "node", "switch", "rail", "uplinks", "spine"])
def test_the_smallest_loss_that_a_run_claims_is_reported(kind, routing):
    topology = build(RAILS, routing)
    left = 1 - judge(simulate(topology)).coverage.smallest_loss[kind]
    faults = [f"switch:spine{n}={left:.2f}" for n in range(4)] if kind == "spine" else [f"{kind}={left:.2f}"]
    assert 0 < left < 0.97
    assert [f.kind for f in judge(simulate(topology, *faults)).findings] == [kind.replace("spine", "cluster")]


def test_the_expected_bisection_does_not_sink_with_a_slow_spine():
    def figure(*faults):
        return judge(simulate(build(RAILS), *faults), pairing="auto").bisection

    healthy, faulty = figure(), figure("switch:spine0=20%")
    assert faulty.expected == pytest.approx(healthy.expected, rel=0.02)
    assert faulty.measured == pytest.approx(0.8 * healthy.measured, rel=0.02)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_bisection_under_several_faults_draws_no_slow_nic_as_ok(routing):
    simulator = simulate(build(RAILS, routing), *["endpoint=50%"] * 12, "switch=60%")
    judgement = judge(simulator, pairing="auto")
    slow = [simulator.fabric.topology.index[fault.target] for fault in simulator.faults[:12]]
    assert (judgement.endpoints.status[slow] != LinkStatus.OK).all()
    assert not any(
        finding.confirmed and finding.kind == "endpoint" and finding.endpoints[0] not in slow
        for finding in judgement.findings
    )
    assert routing == "ecmp" or "fine when repeated" not in str(judgement.notes)


def test_a_slow_leaf_in_a_bisection_is_a_path_between_two_switches_until_it_is_retested():
    simulator = simulate(build(RAILS), "switch:leaf1=50%")
    assert set(named(judge(simulator, pairing="auto"))) == {"switch:leaf1"}
    (finding,) = judge(simulator, pairing="auto", retests=False).findings
    assert finding.kind == "path" and "leaf1" in finding.target.split() and "/" not in finding.target


def test_one_pair_with_no_line_rate_has_no_expected_figure_and_is_no_pass():
    judgement = written_out(
        Fabric(assume_wiring("two", Shape(2, 1).build().endpoints)), [[(0, 1, 3.2)], [(1, 0, 3.2)]]
    )
    assert "nothing to be compared with" in judgement.incomplete[0]
    assert np.isnan(judgement.flows.expected).all() and not judgement.coverage.smallest_loss


@pytest.mark.parametrize("transport", ["csv", "nccl-tests"])
def test_a_host_that_is_slow_with_two_partners_who_are_fine_elsewhere_is_the_suspect(transport):
    fabric = Fabric(assume_wiring("seven", Shape(7, 1).build().endpoints))
    pairs = [(0, 1, 44), (1, 2, 80), (0, 3, 44), (3, 4, 80), (5, 6, 44)]
    judgement = written_out(
        fabric, [[(a, b, rate), (b, a, rate)] for a, b, rate in pairs], "exchange", transport
    )
    assert set(named(judgement)) == {"endpoint:gpu001/mlx5_0", "path:gpu006/mlx5_0 gpu007/mlx5_0"}
    assert not any(finding.confirmed for finding in judgement.findings)


def test_a_pair_that_is_slow_in_some_long_runs_and_fast_in_others_does_not_pass():
    fabric = Fabric(assume_wiring("two", Shape(2, 1).build().endpoints))
    rounds = [[(0, 1, rate), (1, 0, rate)] for rate in (36, 3.2, 36, 3.2)]
    assert failures(written_out(fabric, rounds, "exchange", "nccl-tests")) == [
        "path:gpu001/mlx5_0 gpu002/mlx5_0"
    ]


def test_flows_through_host_memory_are_held_only_against_each_other():
    def staged(round_):
        rows = (round_.src % 4 == 0) | (round_.dst % 4 == 0)
        if round_.profile != "pinned":
            return round_
        return replace(scaled(round_, rows, 0.6), paths={"NET/IB, 2 channels": np.flatnonzero(rows)})

    assert named(judge_step(*measure(simulate(build(RAILS)), tamper=staged))) == {}


@pytest.mark.parametrize(
    ("factor", "rounds"),
    [(0, range(8, 99)), (0.42, range(8, 99)), (0.42, range(2, 99)), (0.42, range(4, 10))],
)
def test_what_befalls_all_traffic_in_the_middle_of_a_run_is_the_cluster_and_no_leaf(factor, rounds):
    def befall(round_):
        hit = (98 if round_.key.attempt else round_.key.round) in rounds and round_.role != "local"
        return scaled(round_, hit, factor)

    judgement = judge(simulate(build(RAILS)), tamper=befall)
    assert failures(judgement) == ["cluster:simulated"] and not judgement.findings[0].candidates


@pytest.mark.parametrize(("faulty", "left"), [(range(1, 8), "50%"), (range(4, 33), "dead")])
def test_a_leaf_with_a_sound_host_is_not_confirmed_for_its_many_faulty_ones(faulty, left):
    topology = build(Shape(32, 1, nodes_per_leaf=8, spines=8, links_per_spine=1))
    judgement = judge(simulate(topology, *(f"endpoint:gpu{n:03}/mlx5_0={left}" for n in faulty)))
    assert failures(judgement) and not any(f.confirmed and f.target == "leaf0" for f in judgement.findings)


def test_hosts_that_are_cabled_only_to_each_other_are_not_retested_with_others():
    tree = Shape(4, 1).build()
    cables = tuple(Cable(tree.labels[end], tree.labels[end + 1], 50) for end in (0, 2))
    judgement = judge(simulate(replace(tree, switches=(), cables=cables), "endpoint:gpu001/mlx5_0=40%"))
    assert [(f.kind, f.endpoints) for f in judgement.findings] == [("path", (0, 1))]


def test_one_very_slow_flow_between_ends_that_were_never_fast_is_no_pass():
    rows = [(2 * n, 2 * n + 1, 48 if n else 2) for n in range(16)]
    assert "too few to rule out chance" in written_out(Fabric(Shape(32, 1).build()), [rows]).incomplete[0]


def test_transfers_lost_on_one_spine_are_one_finding_however_many_they_are():
    topology = build(Shape(24, 2, "top-of-rack", 8, 4, 4), "ecmp")
    assert failures(judge(simulate(topology, "switch:spine1=dead"))) == ["cluster:simulated"]
