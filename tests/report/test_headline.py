"""Every format gives the share of the line rate, or says that there is none."""

import json
from dataclasses import replace

import pytest

from tests.report.examples import bisection_of, pod
from topodiag.analysis.analyze import analyze
from topodiag.journal.records import PairRound
from topodiag.report.formats import render
from topodiag.report.headline import bandwidth_line
from topodiag.report.measurements import pairs_section
from topodiag.report.terminal import render_text
from topodiag.report.view import View


def at(gbytes_per_s, line=50.0):
    """Return a bisection of eight pairs, all at one rate."""
    run = bisection_of(pod())
    records = [
        replace(r, gbytes_per_s=r.gbytes_per_s * 0 + gbytes_per_s) if isinstance(r, PairRound) else r
        for r in run.records()
    ]
    return analyze(replace(run, topology=pod(gbytes_per_s=line), records=lambda: records))


def test_each_format_has_the_share_and_gigabits():
    view = View(at(40))
    for text in render_text(view.result), render(view, "markdown"), render(view, "junit"):
        assert "80% of the line rate; expected 320 GB/s" in text
        assert "2560 Gb/s" in text
    assert "<b>80%</b><span>of the line rate</span>" in render(view, "html")
    assert 'topodiag_bisection_line_share{cluster="pod-a",simulated="true"} 0.8\n' in render(
        view, "prometheus"
    )
    document = json.loads(render(view, "json"))
    assert {row["line_share"] for row in (document["bisection"], *document["pairs"])} == {0.8}
    (table,) = pairs_section(view).tables
    columns = dict(zip(table.headers, zip(*table.rows, strict=True), strict=True))
    assert set(columns["of line rate"]) == {"80%"}
    assert "100%" not in render_text(view.result) + render(view, "markdown")


def test_with_no_line_rate_the_headline_says_so():
    view = View(at(40, line=None))
    for text in render_text(view.result), render(view, "markdown"), render(view, "html"):
        assert "no line rate is known" in text
    document = json.loads(render(view, "json"))
    assert {row["line_share"] for row in (document["bisection"], *document["pairs"])} == {None}


@pytest.mark.parametrize(("gbytes_per_s", "share"), [(0.005, "0.01%"), (0.4, "0.8%"), (0, "0%")])
def test_only_nothing_is_rounded_to_nothing(gbytes_per_s, share):
    assert f", {share} of the line rate" in bandwidth_line(at(gbytes_per_s))


def test_without_a_bisection_the_median_pair_heads_the_report():
    line = bandwidth_line(replace(at(40), bisection=None))
    assert line.startswith("Median pair across the network: 40.0 GB/s (320 Gb/s), 80% of the line rate")


def test_oversubscribed_uplinks_are_told_from_the_nics():
    result = at(40)
    result = replace(result, bisection=replace(result.bisection, line_share=0.96, oversubscription=2))
    assert "96% of the line rate of oversubscribed uplinks (48% of the NICs')" in bandwidth_line(result)
