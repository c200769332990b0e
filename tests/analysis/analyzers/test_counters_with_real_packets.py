"""Ports' counters and switches' routes, beside real packets."""

import json
import time

import numpy as np
import pytest

from tests.measuring import command, failures, verdict
from topodiag.analysis.analyzers.counters import HashedPairs
from topodiag.importers.topology import load_topology
from topodiag.simulate.tables import dump_fts, with_port_numbers
from topodiag.topology.tables import Tables
from topodiag.topology.write import dump_topology

LOAD = ("--size", "512K", "--iters", "2")


def test_a_carrier_that_drops_now_and_then_fails_the_burn_in_as_that_endpoint_alone(lab):
    fabric = lab(nodes=4, rails=2, spines=2, uplink_mbit=400)
    suite = fabric.folder / "suite.yaml"
    suite.write_text(f"topology: {fabric.topology}\ncycles: 2\nsteps: [{{diagnose: {{size: 1M, iters: 2}}}}]")
    job = fabric.start(command("burnin", "tcp", suite, "--out", fabric.folder / "run"))
    job.wait_until(lambda: "cycle 1" in job.output()[1], timeout=120)
    for _ in range(5):
        fabric.drop_carrier("node1/rail1", "leaf1", 0.2)
        time.sleep(2)
    result = verdict(job.finish(), 1)
    assert failures(result) == [("endpoint", "node1/rail1")]
    finding = result["findings"][0]
    assert "went down 5 times (rail1 carrier_down_count +5)" in finding["summary"]
    assert (finding["confirmed"], finding["intermittent"], finding["candidates"]) == (True, True, [])


TOO_FEW_PAIRS = pytest.mark.xfail(
    reason="the lab has too few pairs to rule out a hash of their addresses, so only `uplinks` is named",
    raises=AssertionError,
    strict=False,  # retests may bring more pairs
)


@pytest.mark.parametrize("each_pair_counts_as", [pytest.param(1, marks=TOO_FEW_PAIRS), 3])
def test_the_one_slow_uplink_of_a_leaf_is_named_from_the_switches_counters_under_ecmp(
    lab, cli, monkeypatch, each_pair_counts_as
):
    # Fixed routes stand for a hash that spreads flows evenly. A random one, over so few flows, leaves the two
    # uplinks' counts within chance of each other in some runs, and only `uplinks` can then be said.
    fabric = lab(nodes=4, rails=3, spines=2, uplink_mbit=300)
    fabric.topology.write_text(fabric.topology.read_text().replace("routing: static", "routing: ecmp"))
    fabric.set_rate("leaf1", "spine1", 20)
    before, after, run = (fabric.folder / name for name in ("before.csv", "after.csv", "run"))
    before.write_text(fabric.switch_counters())
    flags = "--topology", fabric.topology, "--no-trace", "--out", run, *LOAD
    fabric.run(command("diagnose", "tcp", *flags), timeout=300)
    after.write_text(fabric.switch_counters())
    line = "analyze", run, "--counters", before, "--counters", after, "--json"
    assert failures(json.loads(cli(*line)[1])) in ([("uplinks", "leaf1")], [("cable", "leaf1 spine1")])
    by_switch = HashedPairs.by_switch
    monkeypatch.setattr(HashedPairs, "by_switch", lambda pairs: each_pair_counts_as * by_switch(pairs))
    status, out, _ = cli(*line)
    result = json.loads(out)
    assert (status, failures(result)) == (1, [("cable", "leaf1 spine1")])
    finding = result["findings"][0]
    assert "as much over this cable" in finding["summary"] and finding["ratio"] < 0.8


def test_the_one_slow_uplink_of_a_leaf_is_named_from_the_routes_under_static_routing(lab):
    fabric = lab(nodes=4, rails=3, spines=2)
    topology = with_port_numbers(load_topology(fabric.topology))
    port = {ends: n for c in topology.cables for ends, n in (((c.a, c.b), c.a_port), ((c.b, c.a), c.b_port))}
    switches = tuple(switch.name for switch in topology.switches)
    ports = [[int(port[at, fabric.next_hop(at, to)]) for to in topology.labels] for at in switches]
    routes = fabric.folder / "routes.txt"
    routes.write_text("".join(dump_fts(Tables(switches, topology.labels, np.array(ports)), topology)))
    fabric.topology.write_text(dump_topology(topology))
    fabric.set_rate("leaf1", "spine1", 40, one_way=True)
    flags = "--topology", fabric.topology, "--routes", routes, "--routes", routes, *LOAD
    result = verdict(fabric.run(command("diagnose", "tcp", *flags), timeout=300), 1)
    assert failures(result) == [("cable", "leaf1:6 spine1:2")]
    assert (result["findings"][0]["direction"], result["findings"][0]["confirmed"]) == ("tx", True)
