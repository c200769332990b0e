"""The page as a whole: its first screen, its pictures and its search."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.report.examples import HOSTILE, SLOW, pod, result_of, with_everything
from tests.report.html.clicking import click_cell
from topodiag.core.findings import Finding
from topodiag.simulate.shapes import Shape
from topodiag.topology.layout import assume_wiring

pytestmark = pytest.mark.browser


def test_the_first_screen_has_the_verdict_the_finding_and_its_flag(show, faulty):
    page = show(faulty)
    expect(page.locator("#verdict")).to_contain_text("FAIL")
    for selector in ("#finding-1", "#fabric .pins .flag"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    expect(page.locator("#fabric .pins text")).to_have_text(f"1 · {SLOW} at 50%")


def test_a_healthy_fabric_has_no_alarm(show, healthy):
    page = show(healthy)
    expect(page.locator("#verdict")).to_contain_text("PASS")
    expect(page.locator("#fabric .cells.ok")).to_have_count(1)
    expect(page.locator(".pin, svg .weak, svg .weaker, svg .suspect, .cells.untested")).to_have_count(0)
    expect(page.locator("#not-verified")).to_have_text("Not verified: cables")
    assert page.locator("#fabric .lines.untested").count() and not page.locator("#fabric .lines.ok").count()


def test_clicking_a_finding_shows_its_evidence_and_its_place(show):
    result = result_of(pod(), {SLOW: 0.5, "gpu002/mlx5_0": 0.6})
    second = result.findings[1]
    page = show(result)
    evidence = page.locator("#finding-2").get_by_text(second.evidence[0])
    expect(evidence).to_be_hidden()
    page.click("#finding-2 summary")
    expect(evidence).to_be_visible()
    expect(page.locator("#closeup .cables tbody tr")).to_contain_text([f"{second.target} port 1 (rack"])
    expect(page.locator("#fabric .choice text")).to_contain_text(second.target)
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#fabric .choice .pin")).to_have_count(0)


def test_a_host_can_be_searched_for(show, faulty):
    page = show(faulty)
    page.fill("#search", "GPU00")
    expect(page.locator("#matches button")).to_have_count(8)
    page.locator("#matches").get_by_role("button", name="gpu007").click()
    expect(page.locator("#closeup .cables tbody tr")).to_contain_text([SLOW, "gpu007/mlx5_0"])
    expect(page.locator("#heatmap .choice text")).to_have_text("gpu007")
    page.fill("#search", "gpu003.corp.example")
    expect(page.locator("#closeup h3")).to_have_text("gpu003")
    page.fill("#search", "absent")
    expect(page.locator("#matches")).to_contain_text("No host")


def test_search_works_without_the_fabric_section(show, faulty):
    page = show(faulty, sections=("summary",))
    page.fill("#search", "leaf1")
    expect(page.locator("#closeup tbody tr")).to_have_count(16)


def test_the_matrix_opens_from_leaves_down_to_a_pair(show, faulty):
    page = show(faulty)
    expect(page.locator("#matrix svg")).not_to_contain_text("gpu007")
    click_cell(page, "#matrix .cells.weaker")
    expect(page.locator("#matrix svg")).to_contain_text(SLOW)
    click_cell(page, "#matrix .cells.weaker")
    expect(page.locator("#closeup h3")).to_contain_text(SLOW)
    page.get_by_role("button", name="All", exact=True).click()
    expect(page.locator("#matrix svg")).not_to_contain_text("gpu007")


def test_untested_parts_are_hatched(show):
    page = show(result_of(pod(), endpoints=range(12)))
    for section in "fabric", "heatmap":
        expect(page.locator(f"#{section} .cells.untested")).to_have_css("fill", 'url("#hatch")')


def test_names_stay_text(show, hostile):
    page = show(hostile)
    page.fill("#search", "<img")
    expect(page.locator("#closeup h3")).to_have_text(HOSTILE[1])
    expect(page.locator("img")).to_have_count(0)


def test_curves_and_the_time_line_are_drawn(show, faulty):
    page = show(with_everything(faulty))
    for selector in "#curves .trace", "#timeline .trace", "#timeline .weaker", "#spread .weaker":
        expect(page.locator(selector).first).to_be_attached()


def test_a_table_that_is_cut_short_says_so(show, faulty):
    expect(show(faulty, group_by="node", max_rows=3).locator("#summary")).to_contain_text("And 5 more rows")


@pytest.mark.parametrize(
    "topology",
    [
        Shape(130, nodes_per_leaf=4, spines=4, links_per_spine=1, leaves_per_pod=32).build(),
        Shape(5, rails=3, spines=0).build(),
        assume_wiring("no wiring", pod().endpoints),
        replace(pod(["alone"]), switches=(), cables=()),
    ],
    ids=["three tiers", "unjoined", "assumed", "one node"],
)
def test_any_wiring_is_drawn_with_its_finding(show, topology):
    findings = (
        Finding("node", topology.nodes[0].name, "fail", "Slow.", endpoints=(0, 1)),
        Finding("missing", "nowhere:1", "warn", "Absent."),
    )
    page = show(replace(result_of(topology), findings=findings))
    expect(page.locator("#fabric .pins .flag")).to_have_count(1)
    page.click("#finding-2 summary")
    expect(page.locator("#closeup")).to_contain_text("no known cable")


def test_the_page_places_a_new_kind(extended, show):
    page = show(extended)
    assert page.locator("#fabric .pins .ring").count() == 2
    page.locator("#finding-1 summary").click()
    assert "leaf1 port 7" in page.locator("#closeup .cables").inner_text()
