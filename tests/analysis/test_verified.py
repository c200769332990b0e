"""A part is verified only by evidence that would have shown its loss."""

import json
from dataclasses import replace

import pytest

import topodiag
from tests.analysis.acceptance_runs import audited
from tests.analysis.diagnosis.fabrics import PODS, RAILS, build
from tests.analysis.runs import BAD, FABRIC, HALF, burn_in, endpoints_of, launch_of, one_step, result_of
from topodiag.analysis.result import LinkStatus
from topodiag.cli.main import main
from topodiag.journal.records import PairRound
from topodiag.report.headline import verdict_line
from topodiag.simulate.shapes import Shape
from topodiag.topology.fabric import Fabric

SMALL = Shape(16, 2, nodes_per_leaf=8, spines=2, links_per_spine=4)
ONE_UPLINK = Shape(16, 2, nodes_per_leaf=4, spines=1, links_per_spine=1)
SPARE = Shape(16, 2, nodes_per_leaf=4, spines=2, links_per_spine=5)


def diagnosis(topology, *faults, **launch):
    fabric = Fabric(topology)
    launch = launch_of(fabric, command="diagnose", **launch)
    return result_of(burn_in(lambda _: faults, launch=launch, fabric=fabric), fabric)


def lacking(result):
    return {tally.kind for tally in result.coverage.tallies if tally.not_verified}


def slowed(records, factor):
    return [
        replace(r, gbytes_per_s=r.gbytes_per_s * factor) if isinstance(r, PairRound) else r for r in records
    ]


@pytest.mark.parametrize(
    ("shape", "routing", "kinds"),
    [
        (SMALL, "adaptive", set()),
        (RAILS, "adaptive", {"cables"}),
        (PODS, "adaptive", {"cores", "cables"}),
        (SPARE, "adaptive", {"uplinks", "spines", "cables"}),
        (SMALL, "ecmp", {"uplinks", "spines", "cables"}),
        (ONE_UPLINK, "ecmp", set()),
    ],
)
def test_a_healthy_fabric_passes_and_says_what_its_routing_leaves_open(shape, routing, kinds):
    result = diagnosis(build(shape, routing))
    assert result.verdict == "pass" and lacking(result) == kinds
    assert ("not verified" in verdict_line(result)) == bool(kinds) == bool(result.coverage.not_verified)


@pytest.mark.parametrize(
    ("routing", "spines", "links", "left"),
    [
        ("ecmp", 4, 4, "down"),
        ("static", 4, 4, "down"),
        ("adaptive", 8, 2, "down"),
        ("adaptive", 16, 1, "10%"),
    ],
)
def test_a_lost_spine_is_never_verified_and_none_of_its_cables_is_ok(routing, spines, links, left):
    topology = build(replace(RAILS, spines=spines, links_per_spine=links), routing)
    result = diagnosis(topology, f"switch:spine1={left}")
    document = topodiag.to_dict(result)
    assert result.verdict == "fail" or "spines" in document["summary"].partition("not verified: ")[2]
    assert result.verdict == "fail" or "switch:spine1" in document["coverage"]["not_verified"]
    assert "ok" not in {link["status"] for link in document["links"] if "spine1" in (link["a"], link["b"])}


@pytest.mark.parametrize(
    ("shape", "routing", "part", "fault"),
    [
        (SMALL, "adaptive", "switch:spine1", "switch:spine1=50%"),
        (RAILS, "adaptive", "switch:spine2", "switch:spine2=50%"),
        (PODS, "adaptive", "uplinks:leaf3", "uplinks:leaf3=50%"),
        (ONE_UPLINK, "ecmp", "uplinks:leaf3", "uplinks:leaf3=50%"),
    ],
)
def test_what_a_healthy_run_verifies_is_found_at_half_its_rate(shape, routing, part, fault):
    topology = build(shape, routing)
    assert part not in diagnosis(topology).coverage.not_verified
    assert diagnosis(topology, fault).findings


def test_no_cable_is_verified_between_switches_that_a_warning_could_be_of():
    topology = build(Shape(16, 1, nodes_per_leaf=8, spines=4, links_per_spine=1))
    result = diagnosis(topology, "trunk:leaf1+spine0=50%")
    assert result.verdict == "pass" and result.findings
    assert {"cable:leaf1 spine0", "uplinks:leaf1"} <= set(result.coverage.not_verified)


def test_forwarding_tables_verify_each_cable(capsys):
    assert main(["simulate", "--gpus", "128", "--routing", "tables", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert not document["coverage"]["not_verified"]
    assert {link["status"] for link in document["links"]} == {"ok"}


def test_a_failed_endpoint_is_neither_verified_nor_listed_and_its_node_is_not_good():
    result = result_of(one_step(HALF))
    endpoints = result.coverage.tallies[0]
    assert (endpoints.verified, endpoints.failed, endpoints.not_verified) == (31, 1, 0)
    assert f"endpoint:{BAD}" not in result.coverage.not_verified
    good = topodiag.to_dict(result)["repair"]["good_nodes"]
    assert good == [node.name for node in FABRIC.topology.nodes if node.name != "gpu003"]


def test_a_job_on_part_of_the_cluster_verifies_only_its_own_parts():
    result = result_of(one_step(endpoints=endpoints_of(*range(1, 9))))
    assert "16 of 32 endpoints, 2 of 4 leaves, 2 of 4 uplinks, cables" in verdict_line(result)
    assert "endpoint:gpu009/mlx5_0" in result.coverage.not_verified
    assert "endpoint:gpu008/mlx5_0" not in result.coverage.not_verified


@pytest.mark.parametrize(("factor", "n_good"), [(1, 2), (0.8, 0)])
def test_two_nodes_alone_are_verified_only_by_the_line_rate(factor, n_good):
    result = result_of(slowed(one_step(endpoints=endpoints_of(1, 2)), factor))
    assert result.verdict == "pass" and len(topodiag.to_dict(result)["repair"]["good_nodes"]) == n_good


def test_hosts_far_under_the_line_rate_verify_nothing():
    result = result_of(slowed(one_step(transport="tcp", held_to_line_rate=False), 1e-4))
    assert result.verdict == "incomplete"
    assert not any(tally.verified for tally in result.coverage.tallies)
    assert not (result.links.status == LinkStatus.OK).any()


def test_a_transport_that_chooses_its_own_nics_verifies_no_rail():
    result = result_of(one_step(transport="mpi", rails_chosen=False))
    assert not any(tally.verified for tally in result.coverage.tallies)


def test_an_audit_verifies_the_cabling_but_calls_no_node_good():
    result = topodiag.analyze(audited(plan=FABRIC.topology))
    assert not result.coverage.not_verified and not topodiag.to_dict(result)["repair"]["good_nodes"]
