"""What would make someone hesitate stands beside the verdict, in every format."""

import re
from dataclasses import replace
from datetime import date

import pytest

from tests.analysis.acceptance_runs import diagnosis, in_order, run_of, sound_runs
from tests.analysis.runs import BAD, HALF, one_step
from tests.report.examples import pod, result_of
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Waiver
from topodiag.analysis.sign_off import sign_off
from topodiag.analysis.waivers import waive
from topodiag.journal.records import PairRound
from topodiag.report.formats import render
from topodiag.report.headline import finding_facts, thresholds_line
from topodiag.report.terminal import render_text
from topodiag.report.view import View
from topodiag.topology.model import Marks


def top(view, format):
    """Return a report's first lines of text."""
    text = render_text(view.result) if format == "text" else render(view, format).replace("\\", "")
    text = re.sub(r"(?s)<(style|script)\b.*?</\1>|<[^>]*>", "", text) if format == "html" else text
    return "\n".join([line for line in text.splitlines() if line.strip()][:13])


def signed(results, **options):
    signoff = sign_off(results, **options)
    return View(signoff.result, signoff=signoff)


@pytest.mark.parametrize("format", ["html", "markdown", "text"])
def test_waivers_that_hold_have_expired_or_match_nothing(format):
    waivers = [
        Waiver(f"endpoint:{BAD}", "RMA 1"),
        Waiver("node:gpu004", "RMA 2", date(2020, 1, 1)),
        Waiver("endpoint:gpu003/mxl5_1", "RMA 3"),
    ]
    text = top(View(waive(diagnosis(HALF), waivers)), format)
    assert re.search("RMA 2.*EXPIRED.*\n.*RMA 3: matches no finding.*\n.*RMA 1: in force", text)


def test_many_waivers_are_counted():
    waivers = [Waiver(f"node:absent{number}", "RMA") for number in range(30)]
    assert "More waivers: matches no finding (26)" in top(View(waive(diagnosis(), waivers)), "markdown")


@pytest.mark.parametrize("format", ["html", "markdown"])
def test_the_transport_the_stages_left_out_and_the_evidence(format):
    over_tcp = replace(diagnosis(), launch=replace(diagnosis().launch, transport="tcp"))
    runs = in_order(audit=sound_runs()["audit"], diagnose=over_tcp)
    text = top(signed(runs, required=["audit", "diagnosis"]), format)
    assert "PASS" in text and "Only tcp carried traffic, so NCCL and the GPUs were not tested" in text
    assert "not done: collectives, burn-in" in text and "Verified by traffic: 32 endpoints" in text


@pytest.mark.parametrize("format", ["html", "markdown", "json", "junit", "prometheus", "graphml"])
def test_every_format_says_what_is_not_verified(healthy, format):
    said = r'ot verified:(</b> <span>| )cables|kind="cables",state="not_verified"} 16|cable:leaf0 spine0'
    assert re.search(said, render(View(healthy), format))


def test_a_slow_node_has_its_share_of_the_line_rate():
    (finding,) = diagnosis("node:gpu003=81%").findings
    assert finding_facts(finding)[1:3] == ["81% of expected", "78% of the line rate"]


def test_only_the_thresholds_that_were_applied_are_printed():
    assert "under 70% of what the line rate allows" in thresholds_line(View(result_of(pod())))
    assert "line rate" not in thresholds_line(View(result_of(pod(gbytes_per_s=None))))
    small = [replace(r, saturating=False) if isinstance(r, PairRound) else r for r in one_step()]
    line = thresholds_line(View(analyze(run_of(small))))
    assert "half those shares" in line and "70%" not in line
    assert thresholds_line(View(sound_runs()["collectives"])).startswith(
        "Thresholds: collectives warn under 90%"
    )


def test_a_sign_off_prints_each_runs_own_thresholds():
    strict = replace(diagnosis(), topology=replace(diagnosis().topology, marks=Marks(0.95, 0.85)))
    line = thresholds_line(signed(in_order(first=diagnosis(), second=strict)))
    assert re.search("Thresholds of first: warn under 90%.* Thresholds of second: warn under 95%", line)
