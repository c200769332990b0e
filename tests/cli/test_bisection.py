"""`topodiag bisection` with real packets, on 4 nodes × 2 rails of 100 Mbit/s."""

import pytest

from tests.measuring import command, failures, verdict, weak_pairs

LINE_GBYTES_PER_S = 0.0125
NIC = ("node1/rail1", "leaf1")


def bisection(fabric, *args, transport="tcp"):
    return command("bisection", transport, "--topology", fabric.topology, "--agg-iters", "8", *args)


def rates(result):
    return [pair["gbytes_per_s"] for pair in result["pairs"] if not pair["retest"]]


def rails(pair):
    return {pair[end].partition("/")[2] for end in ("src", "dst")}


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_healthy_halves_read_the_shaped_rate(lab, mpi):
    fabric = lab()
    result = verdict(fabric.run(bisection(fabric, "--pairing", "halves"), mpi=mpi), 0)
    assert rates(result) == pytest.approx([LINE_GBYTES_PER_S] * 8, rel=0.05)
    assert result["bisection"]["measured"] == pytest.approx(4 * LINE_GBYTES_PER_S, rel=0.05)
    assert result["bisection"]["crosses"] == "leaf"
    assert {link["status"] for link in result["links"] if "/" in link["a"]} == {"ok"}
    assert {link["status"] for link in result["links"] if "/" not in link["a"]} == {"untested"}


def test_a_half_rate_nic_is_named_and_nothing_else(lab):
    fabric = lab()
    fabric.set_rate(*NIC, 50)
    result = verdict(fabric.run(bisection(fabric, "--pairing", "halves")), 1)
    assert weak_pairs(result) == {frozenset(("node1/rail1", "node3/rail1"))}
    (finding,) = result["findings"]
    assert (finding["id"], finding["ratio"]) == ("endpoint:node1/rail1", pytest.approx(0.5, abs=0.05))
    assert (finding["direction"], finding["confirmed"]) == ("both", True)


@pytest.mark.parametrize("routing", ["static", "l3", "l4"])
def test_the_default_pairing_loads_the_spines_and_a_healthy_fabric_passes(lab, routing):
    fabric = lab(routing=routing)
    result = verdict(fabric.run(bisection(fabric, "--no-trace")), 0)
    assert result["bisection"]["crosses"] == "spine"
    assert sum(sent for (source, _), sent in fabric.counters().items() if source.startswith("spine")) > 10**7
    # An unlucky hash has every pair repeated alone, at its full rate, and then nothing is hidden.
    repeated = {pair[end] for pair in result["pairs"] if pair["retest"] for end in ("src", "dst")}
    assert ("would hide a NIC" in str(result["notes"])) == (len(repeated) < 8)


@pytest.mark.parametrize("uplink_mbit", [100, 400])
def test_the_default_pairing_names_the_half_rate_nic_among_collisions(lab, uplink_mbit):
    fabric = lab(uplink_mbit=uplink_mbit, routing="l4")
    fabric.set_rate(*NIC, 50)
    result = verdict(fabric.run(bisection(fabric, "--no-trace")), 1)
    assert [finding["id"] for finding in result["findings"]] == ["endpoint:node1/rail1"]
    if uplink_mbit == 400:  # thinner uplinks hold its pair to half rate anyway, and only a retest shows it
        assert weak_pairs(result) == {frozenset(("node1/rail1", "node3/rail0"))}


def test_the_bisection_bandwidth_never_exceeds_what_the_uplinks_carry(lab):
    fabric = lab(spines=1)
    fabric.set_rate(*NIC, 10)  # its pair ends last, and must not then have the uplink to itself
    result = verdict(fabric.run(bisection(fabric, "--size", "256K", "--iters", "1")), 1)
    planned = [pair for pair in result["pairs"] if not pair["retest"] and pair["src"].endswith("rail0")]
    assert sum(pair["gbytes_per_s"] for pair in planned) == pytest.approx(LINE_GBYTES_PER_S, rel=0.1)


def test_with_no_topology_unjoined_rails_are_found_and_are_only_a_note(lab):
    fabric = lab(nodes=3, spines=0)
    result = verdict(fabric.run(command("bisection", "tcp", "--timeout", "3")), 0)
    assert all(len(rails(pair)) == 1 for pair in result["pairs"])
    assert len({pair["src"] for pair in result["pairs"]}) == 6
    assert "not joined" in str(result["notes"])


def test_with_no_topology_one_dead_nic_does_not_pass_for_unjoined_rails(lab):
    fabric = lab(uplink_mbit=400)
    fabric.cut(*NIC)
    result = verdict(fabric.run(command("bisection", "tcp", "--timeout", "2")), 1)
    ((_, target),) = failures(result)
    assert NIC[0] in target
    assert "not joined" not in str(result["notes"])


def test_part_of_the_nodes_passes_unless_all_are_required(lab):
    fabric = lab()
    args = bisection(fabric, "--pairing", "halves")
    assert "4 of 8 endpoints" in str(verdict(fabric.run(args, nodes=[1, 3]), 0))
    verdict(fabric.run([*args, "--require-all"], nodes=[1, 3]), 3)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_mpi_is_held_to_the_line_rate_where_a_node_has_one_nic(lab, mpi):
    fabric = lab(rails=1, spines=0)
    args, launch = bisection(fabric, transport="mpi"), {"mpi": mpi, "mpi_over": "rail0"}
    assert rates(verdict(fabric.run(args, **launch), 0)) == pytest.approx([LINE_GBYTES_PER_S] * 4, rel=0.05)
    for node in range(4):
        fabric.set_rate(f"node{node}/rail0", "leaf0", 50)
    assert failures(verdict(fabric.run(args, **launch), 1))


def test_mpi_over_the_management_network_does_not_pass_the_fabric(lab):
    fabric = lab(nodes=2)
    fabric.topology.write_text(fabric.topology.read_text().replace("100M", "400G"))
    result = verdict(fabric.run(bisection(fabric, transport="mpi")), 3)
    assert "took mgmt0, and none of the rails" in str(result["incomplete"])


def test_links_faster_than_sockets_are_incomplete_and_none_is_blamed(lab):
    fabric = lab()
    fabric.topology.write_text(fabric.topology.read_text().replace("100M", "400G"))
    result = verdict(fabric.run(bisection(fabric, "--pairing", "halves")), 3)
    assert "their like" in str(result["notes"])
    assert (result["findings"], "--transport rdma" in str(result["incomplete"])) == ([], True)
    assert result["bisection"]["line_share"] == pytest.approx(LINE_GBYTES_PER_S / 50, rel=0.1)


def test_a_bandwidth_far_above_the_line_rate_is_no_pass(lab):
    fabric = lab()
    fabric.topology.write_text(fabric.topology.read_text().replace("100M", "50M"))
    assert "line rate" in str(verdict(fabric.run(bisection(fabric, "--pairing", "halves")), 3)["incomplete"])


def test_collectives_over_the_management_network_do_not_pass_the_fabric(lab):
    fabric = lab(nodes=2, rails=1)
    flags = ("--topology", fabric.topology, "--ops", "all_reduce", "--groups", "world", "--size", "4M")
    result = verdict(fabric.run(command("collectives", "mpi", *flags)), 3)
    assert "took mgmt0, and none of the rails" in str(result["incomplete"])
