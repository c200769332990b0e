"""Ports' counters beside real packets."""

import json
import time

from tests.measuring import command, failures, verdict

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


def test_the_one_slow_uplink_of_a_leaf_is_named_from_the_switches_counters_under_hashing(lab, cli):
    fabric = lab(nodes=3, rails=3, spines=2, uplink_mbit=300, routing="l4")
    fabric.set_rate("leaf1", "spine1", 20)
    before, after, run = (fabric.folder / name for name in ("before.csv", "after.csv", "run"))
    before.write_text(fabric.switch_counters())
    fabric.run(command("diagnose", "tcp", "--topology", fabric.topology, "--out", run, *LOAD), timeout=300)
    after.write_text(fabric.switch_counters())
    status, out, _ = cli("analyze", run, "--counters", before, "--counters", after, "--json")
    result = json.loads(out)
    assert (status, failures(result)) == (1, [("cable", "leaf1 spine1")])
    finding = result["findings"][0]
    assert "as much over this cable" in finding["summary"] and finding["ratio"] < 0.8
