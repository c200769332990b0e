"""Every link in the manual leads somewhere, and so does every page of it that another file names."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])
NAMING_PAGES = (
    "topodiag/**/*.py",
    "topodiag/**/*.json",
    "benchmarks/**/*.py",
    "configs/**/*",
    "reports/*.yaml",
)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))


def leads_somewhere(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_exists(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_leads_to_every_page():
    linked = {CHECKOUT / link for link in links(CHECKOUT / "README.md")}
    assert set(CHECKOUT.glob("docs/*.md")) - linked == set()


def test_every_page_that_the_source_names_exists():
    named = [
        (file, link)
        for pattern in NAMING_PAGES
        for file in CHECKOUT.glob(pattern)
        if file.is_file()
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(encoding="utf-8"))
    ]
    assert named
    assert [(file, link) for file, link in named if not leads_somewhere(link, CHECKOUT / "README.md")] == []
