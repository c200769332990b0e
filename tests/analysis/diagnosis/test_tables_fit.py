"""With forwarding tables, a diagnosis names the exact cable. The bandwidths are modelled."""

import json
from dataclasses import replace

import numpy as np
import pytest

from topodiag.analysis.analyze import analyze
from topodiag.analysis.compare import compare
from topodiag.runner.steps import simulate_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.shapes import Shape
from topodiag.simulate.simulator import Simulator
from topodiag.simulate.tables import make_tables, with_port_numbers
from topodiag.topology.fabric import Fabric, cable_name
from topodiag.topology.routes import survey_of

POD = replace(
    with_port_numbers(Shape(32, 2, nodes_per_leaf=8, spines=4, links_per_spine=2).build()), routing="static"
)


def routed(without=()):
    """Return the pod with the tables that it would get if some of its cables were down."""
    linked = ~np.isin(np.arange(len(POD.cables)), without)
    return Fabric(replace(POD, tables=make_tables(Fabric(POD), linked)))


FABRIC = routed()


def diagnosed(*faults, real=FABRIC, given=FABRIC, routing=None):
    simulator = Simulator(real, list(map(parse_fault, faults)), seed=1, routing=routing)
    launch = simulator.launch()
    return analyze(simulate_plan(simulator, given, launch, diagnosis_rounds(given, launch.endpoints, 1)))


def found(result):
    return {
        (f.id, f.direction, f.confirmed) for f in result.findings if (f.kind, f.severity) != ("path", "warn")
    }


def test_no_flows_collide_and_every_routed_cable_is_filled_both_ways_in_16_rounds():
    rounds, forwarding = diagnosis_rounds(FABRIC, range(FABRIC.n_endpoints), 0), FABRIC.forwarding
    fullest = np.zeros(forwarding.n_hops, int)
    for round_ in rounds:
        src, dst = np.array(round_.groups).T
        apart = FABRIC.node_of[src] != FABRIC.node_of[dst]
        hops = forwarding.between(src[apart], dst[apart]).hops
        fullest = np.maximum(fullest, np.bincount(hops[hops >= 0], minlength=len(fullest)))
    assert sum(round_.role != "local" for round_ in rounds) <= 16
    assert np.array_equal(fullest, survey_of(FABRIC).routed)


def test_a_cable_at_the_smallest_loss_is_named_and_a_sound_run_then_clears_it():
    sound = diagnosed()
    loss, cable = sound.coverage.smallest_loss["cable"], cable_name(FABRIC, len(POD.cables) - 1)
    (change,) = compare(diagnosed(f"cable:{cable}={0.99 - loss}"), sound).changes
    assert (loss < 0.2, change.before.id, change.outcome) == (True, f"cable:{cable}", "fixed")


def test_a_sound_fabric_passes():
    result = diagnosed()
    assert (result.verdict, found(result)) == ("pass", set())
    assert any("kept to the forwarding tables" in note for note in result.notes)


def test_several_cables_are_each_named_with_their_direction():
    faults = "cable:leaf1:11=50%,tx", "cable:leaf2:16=75%,rx", "cable:leaf5:9=dead", "cable:leaf6:12=90%"
    assert {(name.split()[0], way, sure) for name, way, sure in found(diagnosed(*faults))} == {
        ("cable:leaf1:11", "tx", True),
        ("cable:leaf2:16", "rx", True),
        ("cable:leaf5:9", "both", True),
        ("cable:leaf6:12", "both", True),
    }


def test_tables_that_were_read_only_once_name_a_cable_and_do_not_confirm_it():
    once = Fabric(replace(POD, tables=replace(FABRIC.topology.tables, read_again=False)))
    result = diagnosed("cable:leaf1:11=50%,tx", given=once)
    assert found(result) == {("cable:leaf1:11 spine1:3", "tx", False)}
    assert "replace" not in result.findings[0].action and "read only once" in str(result.notes)


def test_a_bad_spine_is_one_finding_and_a_hosts_cable_stays_an_endpoint():
    ids = {name for name, _, _ in found(diagnosed("switch:spine2=50%", f"endpoint:{POD.labels[5]}=30%"))}
    assert ids == {"switch:spine2", f"endpoint:{POD.labels[5]}"}


@pytest.mark.parametrize(
    "truth",
    [{"routing": "adaptive"}, {"routing": "ecmp"}, {"real": routed(without=[len(POD.cables) - 3])}],
    ids=["adaptive", "hashed", "stale"],
)
def test_tables_that_traffic_does_not_follow_are_set_aside_and_confirm_nothing(truth):
    result = diagnosed("cable:leaf1:11=50%", **truth)
    assert any("tables were set aside" in note for note in result.notes)
    assert not any(f.confirmed or f.kind == "cable" for f in result.findings)


def test_simulate_names_a_cable_and_its_run_folder_gives_the_same_and_a_work_list(cli, tmp_path):
    status, out, _ = cli(
        "simulate", "--gpus", 128, "--fault", "cable=50%,rx", "--out", tmp_path / "r", "--json"
    )
    (finding,) = (f for f in json.loads(out)["findings"] if f["severity"] == "fail")
    assert (status, finding["kind"], finding["direction"], finding["confirmed"]) == (1, "cable", "rx", True)
    again = cli("analyze", tmp_path / "r", "--routes", tmp_path / "r/dump_fts.txt", "--json")[1]
    assert [f["id"] for f in json.loads(again)["findings"] if f["severity"] == "fail"] == [finding["id"]]
    listed = cli("report", tmp_path / "r", "--spec", "worklist", "--format", "markdown")[1]
    assert all(end.split(":")[0] in listed for end in finding["target"].split())
