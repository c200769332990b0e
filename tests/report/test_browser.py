"""The HTML in Chromium, with the network off. Any console error, dialog or request fails the test."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.needs import unavailable
from tests.report.examples import HOSTILE, SLOW, pod, result_of, with_everything
from topodiag.analysis.result import Finding
from topodiag.report.formats import render
from topodiag.report.view import View
from topodiag.simulate.shapes import Shape
from topodiag.topology.assumed import assume_wiring

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        unavailable("there is no Chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    troubles = []
    context = browser.new_context(offline=True, viewport={"width": 1360, "height": 900})
    page = context.new_page()
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error.stack))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))

    def open_report(result, **choices):
        path = tmp_path / "report.html"
        path.write_text(render(View(result, **choices), "html"), "utf-8")
        page.goto(path.as_uri())
        assert (page.get_attribute("body", "data-ready"), troubles) == ("true", [])
        return page

    yield open_report
    context.close()
    assert troubles == []


def click_corner(page, selector):
    """Click the first cell that a path draws; a path's middle may be a gap."""
    page.locator(selector).scroll_into_view_if_needed()
    point = page.locator(selector).evaluate(
        """path => {
            const start = path.getPointAtLength(0);
            const {x, y} = new DOMPoint(start.x + 3, start.y + 3).matrixTransform(path.getScreenCTM());
            return [x, y];
        }"""
    )
    page.mouse.click(*point)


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
    expect(page.locator(".pin, svg .weak, svg .weaker, svg .suspect, svg .untested")).to_have_count(0)


def test_clicking_a_finding_shows_its_evidence_and_its_place(show):
    result = result_of(pod(), {SLOW: 0.5, "gpu002/mlx5_0": 0.6})
    second = result.findings[1]
    page = show(result)
    evidence = page.locator("#finding-2").get_by_text(second.evidence[0])
    expect(evidence).to_be_hidden()
    page.click("#finding-2 summary")
    expect(evidence).to_be_visible()
    expect(page.locator("#closeup tbody tr")).to_contain_text([f"{second.target}, port 1, rack"])
    expect(page.locator("#fabric .choice text")).to_contain_text(second.target)
    page.click("#closeup button")
    expect(page.locator("#fabric .choice .pin")).to_have_count(0)


def test_a_host_can_be_searched_for(show, faulty):
    page = show(faulty)
    page.fill("#search", "GPU00")
    expect(page.locator("#matches button")).to_have_count(8)
    page.get_by_role("button", name="gpu007").click()
    expect(page.locator("#closeup tbody tr")).to_contain_text([SLOW, "gpu007/mlx5_0"])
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
    click_corner(page, "#matrix .cells.weaker")
    expect(page.locator("#matrix svg")).to_contain_text(SLOW)
    click_corner(page, "#matrix .cells.weaker")
    expect(page.locator("#closeup h3")).to_contain_text(SLOW)
    page.get_by_role("button", name="All").click()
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


def test_on_paper_every_finding_is_open(show, hostile):
    page = show(hostile)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    expect(page.locator(".finding[open]")).to_have_count(len(hostile.findings))
    expect(page.locator("#search")).to_be_hidden()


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
