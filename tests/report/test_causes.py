"""A finding's cause in every format."""

import csv
import re
from dataclasses import replace
from typing import get_args

import pytest
from markdown_it import MarkdownIt

from tests.analysis.runs import BAD, HALF, one_step, result_of, with_notices
from tests.report.test_json_format import strict_json
from topodiag.core.causes import CAUSES, CLUE
from topodiag.journal.records import Notice
from topodiag.report.formats import render
from topodiag.report.redaction import redact
from topodiag.report.terminal import render_text
from topodiag.report.view import View
from topodiag.topology.model import RootCause

SEEN, COMMAND = "The MTU of gpu003 at 192.0.2.7 is 1500.", "ip link set eth1 mtu 9000"


@pytest.fixture(scope="module")
def records():
    return one_step(HALF)


@pytest.fixture(scope="module")
def result(records):
    note = Notice("note", "advice", "", "see `topodiag preflight`")
    clue = Notice("note", CLUE, BAD, SEEN, f"Run `{COMMAND}`.", cause="mtu")
    return result_of(with_notices(records, note, clue))


def test_the_first_ten_lines_have_the_verdict_the_part_the_cause_and_the_next_step(result, records):
    for each, cause in (result, f"the MTU. {SEEN}"), (result_of(records), "not known yet."):
        top = render_text(replace(each, launch=replace(each.launch, simulated=True))).split("\n")[:10]
        lines = [line.strip() for line in top]
        assert lines[1].startswith("FAIL:") and any(f"endpoint {BAD}" in line for line in lines)
        assert {f"Cause: {cause}", f"Next: {each.findings[0].action}"} <= set(lines)


def test_why_a_run_is_incomplete_comes_before_its_warnings(result):
    warned = replace(
        result, findings=(replace(result.findings[0], severity="warn"),), incomplete=("cut off",)
    )
    assert "  cut off" in render_text(warned).split("\n")[:10]


@pytest.mark.parametrize("format", ["html", "markdown", "junit"])
def test_a_report_names_the_cause_and_gives_its_evidence_once(result, format):
    text = render(View(result), format)
    assert re.search(r"Cause:\S* the MTU\. ", text) and text.count(SEEN) == 1


@pytest.mark.parametrize("cause", [*get_args(RootCause), None])
def test_the_schema_allows_every_cause(result, cause):
    (finding,) = strict_json(replace(result, findings=(replace(result.findings[0], cause=cause),)))[
        "findings"
    ]
    assert (finding["cause"], finding["cause_evidence"]) == (cause, SEEN)
    assert cause is None or CAUSES[cause].fix


def test_the_work_list_sends_nobody_to_a_cable_for_a_setting(result, records):
    (setting,), (unknown,) = (
        list(csv.DictReader(render(View(each), "csv").splitlines())) for each in (result, result_of(records))
    )
    assert (setting["cause"], setting["a"], setting["b"], setting["cables"]) == ("mtu", BAD, "", "")
    assert (unknown["cause"], unknown["cables"]) == ("", "1")


def test_pages_show_commands_as_code_and_no_backticks(result):
    page = render(View(result), "html").partition("<script")[0].partition("</style>")[2]
    assert "`" not in page and page.count(f"<code>{COMMAND}</code>") == 2  # its card, and the work list
    blocks = MarkdownIt("commonmark").enable("table").parse(render(View(result), "markdown"))
    spans = [span for block in blocks for span in block.children or ()]
    assert not any("`" in span.content for span in spans)
    assert sum((span.type, span.content) == ("code_inline", COMMAND) for span in spans) == 2


def test_markup_between_backticks_stays_text(result):
    hostile = replace(result, notes=("see `<img src=x>` and `a|b`",))
    assert "<code>&lt;img src=x&gt;</code>" in render(View(hostile), "html")
    assert "<img" not in MarkdownIt("commonmark").render(render(View(hostile), "markdown"))


def test_redaction_keeps_the_cause_and_hides_the_names_in_its_evidence(result):
    (finding,) = redact(View(result)).result.findings
    assert (finding.cause, finding.evidence[0]) == ("mtu", finding.cause_evidence)
    assert re.fullmatch(r"The MTU of host-\d+ at address-\d+ is 1500\.", finding.cause_evidence)
