"""A click shows the thing that was clicked, with its own values."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.report.examples import (
    SLOW,
    audit_of,
    collective,
    pod,
    quantum_2,
    result_of,
    simulated,
    swapped,
    unplugged,
)
from tests.report.html.clicking import cell_box, click_cell, click_finding, count_cells, table
from topodiag.analysis.result import BandwidthTable, LinkStatus, Waiver
from topodiag.analysis.waivers import waive
from topodiag.core.findings import Finding
from topodiag.simulate.shapes import Shape

pytestmark = pytest.mark.browser


def hosts(row):
    return {row[end].partition("/")[0] for end in ("sender", "receiver")}


def share(row):
    return int(row["of expected"].removesuffix("%"))


def test_a_real_dead_pair_shows_nothing_arriving(show, faulty17):
    page = show(faulty17)
    finding = click_finding(page, faulty17, lambda f: f.kind == "path" and f.ratio == 0)
    rows = table(page, "pairs")
    assert [{row["sender"], row["receiver"]} for row in rows] == 2 * [set(finding.target.split())]
    assert {(row["GB/s"], row["status"][:4]) for row in rows} == {("0", "dead")}
    expect(page.locator("#closeup .table")).to_have_count(1)


def test_real_slow_and_dead_pairs_look_different_and_open_as_they_look(show, faulty17):
    page = show(faulty17)
    drawn = [count_cells(page, f"#matrix .{what}") for what in ("cells.dead", "cross", "cells.weaker")]
    assert drawn == [10, 10, 16]
    click_cell(page, "#matrix .cells.dead")
    assert {row["GB/s"] for row in table(page, "pairs")} == {"0"}
    page.get_by_role("button", name="Close").click()
    click_cell(page, "#matrix .cells.weaker")
    assert {(0 < float(row["GB/s"]) < 1, row["status"]) for row in table(page, "pairs")} == {(True, "slow")}


def test_searching_for_a_real_host_lists_its_partners_and_marks_them_in_the_matrix(show, faulty17):
    page = show(faulty17)
    page.fill("#search", "cnode2-008")
    rows = table(page, "pairs")
    assert len({host for row in rows for host in hosts(row)} - {"cnode2-008"}) == 16
    dead = {host for row in rows[:6] if row["GB/s"] == "0" for host in hosts(row)}
    assert dead == {"cnode2-002", "cnode2-003", "cnode2-008", "cnode2-009"}
    assert all(13 < float(row["GB/s"]) < 14 for row in rows[6:])
    assert count_cells(page, "#matrix .outline") == 32
    expect(page.locator("#matrix .heading")).to_have_text(2 * ["cnode2-008/any"])
    page.fill("#search", "")
    expect(page.locator("#matrix .outline, #matrix .faded")).to_have_count(0)


def test_a_marked_cell_shows_the_hosts_own_pairs_and_not_its_neighbours(show):
    result = simulated(256, "endpoint:gpu007/mlx5_1=0.5")
    page, flows, topology = show(result), result.flows, result.topology
    slowed = {topology.endpoints[i].node for i in np.r_[flows.src[flows.weak], flows.dst[flows.weak]]}
    page.fill("#search", "gpu007")
    expect(page.locator("#matrix .cells.weaker:not(.faded)")).to_have_count(1)
    page.fill("#search", next(node.name for node in topology.nodes if node.name not in slowed))
    expect(page.locator("#matrix .outline")).to_have_count(1)
    expect(page.locator("#matrix .cells.weaker:not(.faded)")).to_have_count(0)


def test_partners_are_listed_in_a_report_with_no_matrix(show, faulty):
    page = show(faulty, sections=("findings",))
    page.fill("#search", "gpu007")
    assert table(page, "pairs")[0]["status"] == "slow"


def test_a_node_that_failed_on_nvlink_shows_the_pairs_inside_it(show):
    result = simulated(64, "nvlink:gpu003=0.4")
    page = show(result)
    click_finding(page, result, lambda f: f.id == "node:gpu003")
    rows = table(page, "pairs")
    assert {(*hosts(row), row["path"], share(row)) for row in rows} == {("gpu003", "inside the node", 40)}
    assert table(page, "cables") == []
    expect(page.locator("#heatmap text", has_text="in node")).to_have_count(8)


def test_a_node_that_failed_in_a_collective_shows_the_collective(show, healthy):
    finding = Finding(
        "node", "gpu001", "fail", "Slow.", ratio=0.4, measured=40, expected=100, endpoints=(0, 1)
    )
    page = show(replace(healthy, findings=(finding,), collectives=(collective(busbw=40.0),)))
    page.click("#finding-1 summary")
    assert [(row["group"], row["busbw"]) for row in table(page, "own")] == [("node:gpu001", "40.0")]
    expect(page.locator("#closeup .table")).to_have_count(1)


def test_every_rail_of_a_host_is_in_sight(show):
    page = show(simulated(64, "endpoint:gpu003/mlx5_7=0.5"))
    page.fill("#search", "gpu005")
    page.press("#search", "Enter")
    assert len(table(page, "cables")) == 8
    cut_off = ".table, #closeup", "all => all.filter(e => e.scrollHeight > e.clientHeight + 1).length"
    assert page.eval_on_selector_all(*cut_off) == 0


@pytest.mark.parametrize("routing", ["adaptive", "ecmp"])
def test_an_oversubscribed_leaf_has_one_bandwidth_and_its_uplinks_none(show, routing):
    result = simulated(256, "uplinks:leaf3=0.5", oversubscription=2, routing=routing)
    page = show(result)
    finding = click_finding(page, result, lambda f: f.id == "uplinks:leaf3")
    for place in ".finding.chosen .facts", "#closeup .about":
        expect(page.locator(place)).to_contain_text(f"{finding.ratio:.0%} of expected")
    rows = table(page, "cables")
    assert len(rows) == 16
    assert {(*row, row["from"], row["to"][:5]) for row in rows} == {
        ("from", "to", "status", "leaf3", "spine")
    }
    page.fill("#search", "leaf3")
    assert {row["GB/s"] for row in table(page, "cables") if "spine" in row["to"]} == {"–"}


def test_a_cable_has_the_bandwidth_that_is_on_its_card(show, faulty):
    page = show(faulty)
    finding = click_finding(page, faulty, lambda f: f.target == SLOW)
    (row,) = table(page, "cables")
    assert (row["to"], row["of expected"]) == ("leaf1 port 7 (rack net)", f"{finding.ratio:.0%}")


def test_a_slow_endpoint_does_not_show_the_pairs_of_a_dead_one(show):
    result = result_of(pod(), {SLOW: 0.5, "gpu002/mlx5_1": 0})
    page = show(result)
    click_finding(page, result, lambda f: f.target == SLOW)
    assert {share(row) for row in table(page, "pairs")} == {50}


def test_a_real_audits_uplinks_finding_lists_the_empty_ports_and_no_host(show, dgx):
    page = show(dgx)
    click_finding(page, dgx, lambda f: f.id == "uplinks:A09-P1-IBLEAF-02-03")
    assert [row["from"].split()[2] for row in table(page, "own")] == ["34", "43", "44"]
    assert ["IBSPINE" in row["to"] for row in table(page, "cables")] == 15 * [True]


def test_an_audit_shows_a_missing_uplink_and_both_cables_of_a_swap(show):
    result = audit_of(unplugged(swapped(quantum_2(), "dgx01/rail0", "dgx01/rail1"), "leaf5:36"))
    page = show(result)
    click_finding(page, result, lambda f: f.kind == "uplinks")
    assert table(page, "own") == [
        {
            "from": "leaf5 port 36 (cage IB1/18/2)",
            "to": "spine1 port 12 (cage IB1/6/2)",
            "status": "missing (ends inferred)",
        }
    ]
    click_finding(page, result, lambda f: f.target == "dgx01/rail1")
    assert [row["from"] for row in table(page, "cables")] == [
        "dgx01/rail1 (NIC mlx5_2)",
        "dgx01/rail0 (NIC mlx5_0)",
    ]
    expect(page.locator(".finding.chosen .action")).to_contain_text("no action")


def test_a_spine_shows_its_own_cables_and_leads_to_its_candidates(show, healthy):
    crossed = tuple(range(16))
    finding = Finding(
        "switch", "spine1", "fail", "Slow.", ratio=0.5, endpoints=crossed, candidates=("spine1", "spine0")
    )
    page = show(replace(healthy, findings=(finding,)))
    expect(page.locator("#fabric .pins .ring")).to_have_count(1)
    expect(page.locator("#heatmap .pin")).to_have_count(0)
    page.click("#finding-1 summary")
    assert {row["to"] for row in table(page, "cables")} == {"spine1 (rack net)"}
    page.locator("#closeup").get_by_role("button", name="spine0").click()
    expect(page.locator("#closeup h3")).to_have_text("spine0")


def test_a_cable_between_switches_is_ringed_and_listed_alone(show):
    healthy = result_of(quantum_2())
    (cable,) = (i for i, c in enumerate(healthy.topology.cables) if (c.a, c.a_port) == ("leaf3", "35"))
    victims = tuple(range(3, 16, 4))
    finding = Finding("cable", "leaf3:35 spine1:7", "fail", "Slow.", endpoints=victims, cables=(cable,))
    page = show(replace(healthy, findings=(finding,)))
    ring = page.locator("#fabric .pins .ring")
    expect(ring).to_have_count(1)
    expect(page.locator("#heatmap .pin")).to_have_count(0)
    spine, leaf = (
        page.locator("#fabric text", has_text=name).first.bounding_box() for name in ("spine1", "leaf3")
    )
    assert spine["y"] < ring.bounding_box()["y"] < leaf["y"] - ring.bounding_box()["height"]
    ends = ["leaf3 port 35 (cage IB1/18/1)", "spine1 port 7 (cage IB1/4/1)"]
    assert page.locator("#worklist tbody td").all_text_contents()[1:3] == ends
    page.click("#finding-1 summary")
    assert [[row["from"], row["to"]] for row in table(page, "cables")] == [ends]


def test_a_pair_with_nothing_to_compare_with_is_not_called_ok(show):
    result = result_of(pod())
    page = show(replace(result, flows=replace(result.flows, expected=result.flows.expected * np.nan)))
    page.fill("#search", "gpu001")
    assert {(row["status"], "of expected" in row) for row in table(page, "pairs")} == {
        ("not compared", False)
    }
    expect(page.locator("#matrix .cells.ok")).to_have_count(0)


def test_all_of_a_red_square_opens_its_endpoint_among_16384(show):
    slow = "gpu1000/mlx5_3"
    topology = Shape(2048, spines=1, links_per_spine=1).build()
    is_slow = np.array(topology.labels) == slow
    status = np.where(is_slow, LinkStatus.WEAK, LinkStatus.OK)
    endpoints = BandwidthTable(np.where(is_slow, 25.0, 50.0), np.full(16384, 50.0), status)
    page = show(replace(result_of(topology, endpoints=[0, 8]), endpoints=endpoints))
    for picture in "#fabric", "#heatmap":
        assert cell_box(page, f"{picture} .cells.weaker")[2] < 7
        for across, down in (0.2, 0.2), (0.8, 0.2), (0.2, 0.8), (0.8, 0.8):
            click_cell(page, f"{picture} .cells.weaker", across, down)
            expect(page.locator("#closeup h3")).to_have_text(slow)
            page.get_by_role("button", name="Close").click()


def findings_found(page, name):
    page.fill("#search", name)
    page.press("#search", "Enter")
    return " ".join(page.locator("#closeup .links button").all_inner_texts())


def test_in_an_audit_a_search_leads_to_the_findings_even_of_what_is_absent(show):
    plan = quantum_2()
    first, absent, mover, other = (plan.nodes[i].name for i in (0, 1, 2, 3))
    built = replace(
        unplugged(swapped(plan, f"{mover}/{plan.rails[0]}", f"{other}/{plan.rails[1]}"), "leaf2:33"),
        nodes=tuple(node for node in plan.nodes if node.name != absent),
        endpoints=tuple(endpoint for endpoint in plan.endpoints if endpoint.node != absent),
    )
    built = replace(built, cables=tuple(c for c in built.cables if f"{absent}/" not in c.a + c.b))
    page = show(audit_of(built, plan))
    assert f"missing {absent}" in findings_found(page, absent)
    assert all("miswired" in findings_found(page, host) for host in (mover, other))
    assert all("leaf2" in findings_found(page, switch) for switch in ("leaf2", "spine0"))
    assert not findings_found(page, first)


def test_a_waived_finding_does_not_look_like_an_open_one(show, faulty):
    def colours(page):
        style = "e => getComputedStyle(e).getPropertyValue('--tone')"
        return [page.locator(what).first.evaluate(style) for what in (".finding", "#fabric .pin")]

    open_ = colours(show(faulty))
    page = show(waive(faulty, [Waiver(f"endpoint:{SLOW}", "RMA")]))
    assert set(colours(page)).isdisjoint(open_)
    expect(page.locator("#fabric .pins text")).to_contain_text("waived")
