"""`topodiag diagnose` with real packets, on links of 100 Mbit/s whose paths are not traced."""

import re
from dataclasses import replace

import pytest

from tests.measuring import command, needs_gpu, verdict, wait_for_round

NIC = ("node1/rail1", "leaf1")


def diagnose(fabric, status, *args, transport="tcp"):
    line = command("diagnose", transport, "--topology", fabric.topology, "--no-trace", *args)
    return verdict(fabric.run(line, timeout=400), status)


def only_finding(result):
    """Return the one finding, leaving aside warnings of a passing dip, which a busy machine can cause."""
    (finding,) = [f for f in result["findings"] if (f["kind"], f["severity"]) != ("path", "warn")]
    return finding["id"], finding["direction"], finding["ratio"]


@pytest.mark.parametrize("routing", ["static", "l3", "l4"])
def test_a_healthy_fabric_passes(lab, routing):
    result = diagnose(lab(routing=routing), 0)
    assert [f for f in result["findings"] if f["kind"] != "path"] == []
    at_hosts = {(link["status"], "/" in link["a"]) for link in result["links"]}
    assert at_hosts == {("ok", True), ("untested", False)}  # no route over the two spines is known


def test_a_half_rate_nic_is_named(lab):
    fabric = lab(routing="l4")
    fabric.set_rate(*NIC, 50)
    result = diagnose(fabric, 1)
    assert only_finding(result) == ("endpoint:node1/rail1", "both", pytest.approx(0.5, abs=0.05))
    assert [(link["a"], link["b"]) for link in result["links"] if link["status"] == "weak"] == [NIC]


@pytest.mark.parametrize(("ends", "direction"), [(NIC, "tx"), (NIC[::-1], "rx")])
def test_a_nic_that_is_slow_one_way_is_named_with_its_direction(lab, ends, direction):
    fabric = lab(routing="l3")
    fabric.set_rate(*ends, 50, one_way=True)
    found = only_finding(diagnose(fabric, 1))
    assert found == ("endpoint:node1/rail1", direction, pytest.approx(0.5, abs=0.05))


@needs_gpu
def test_nccl_names_a_nic_that_only_sends_slowly(lab):
    fabric = lab(mbit=200, namespace_per_nic=True)
    fabric.set_rate(*NIC, 100, one_way=True)
    found = only_finding(diagnose(fabric, 1, transport="nccl"))
    assert found == ("endpoint:node1/rail1", "tx", pytest.approx(0.5, abs=0.08))


def test_a_slow_node_is_one_finding(lab):
    fabric = lab()
    for rail in range(2):
        fabric.set_rate(f"node2/rail{rail}", f"leaf{rail}", 50)
    assert only_finding(diagnose(fabric, 1)) == ("node:node2", "both", pytest.approx(0.5, abs=0.05))


@pytest.mark.parametrize("spines", [2, 4])
def test_one_quarter_rate_uplink_is_traced_to_its_leaf(lab, spines):
    fabric = lab(rails=4, spines=spines, routing="static")
    fabric.set_rate("leaf2", "spine1", 25)
    assert only_finding(diagnose(fabric, 1))[0] == "uplinks:leaf2"


def test_a_spine_that_is_routed_around_is_no_pass(lab):
    fabric = lab(spines=1, uplink_mbit=200)
    fabric.topology.write_text(replace(fabric.shape, spines=2).topology_yaml())
    result = diagnose(fabric, 1)
    (finding,) = [finding for finding in result["findings"] if finding["severity"] == "fail"]
    assert {"spine0", "spine1"} <= set(finding["candidates"]) and not finding["confirmed"]
    assert result["bisection"]["measured"] / result["bisection"]["expected"] == pytest.approx(0.5, abs=0.05)


def test_a_nic_that_flips_between_30_per_cent_and_full_rate_is_that_endpoint(lab):
    fabric = lab(nodes=6, uplink_mbit=400)
    job = fabric.start(command("diagnose", "tcp", "--topology", fabric.topology))
    for number, mbit in ((0, 30), (4, 100), (8, 30), (13, 100)):
        wait_for_round(job, number)
        fabric.set_rate(*NIC, mbit)
    result = verdict(job.finish(), 1)
    assert only_finding(result)[0] == "endpoint:node1/rail1"
    assert result["findings"][0]["intermittent"]


def test_a_file_with_the_wrong_leaves_is_incomplete_and_accuses_nothing(lab):
    fabric = lab(spines=1)
    by_rack = re.sub(
        r"(node(\d)/rail\d, b: leaf)\d",
        lambda found: f"{found[1]}{int(found[2]) // 2}",
        fabric.topology.read_text(),
    )
    fabric.topology.write_text(by_rack)
    result = diagnose(fabric, 3)
    assert "The wiring is not the topology's" in result["incomplete"][0]
    assert not any(finding["confirmed"] for finding in result["findings"])
