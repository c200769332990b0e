import re
from dataclasses import replace

import numpy as np
import pytest

from tests.report.examples import SLOW, bisection_of, collective, pod, result_of, with_everything
from topodiag.analysis.analyze import analyze
from topodiag.journal.records import Status
from topodiag.report.layout import three_digits
from topodiag.report.terminal import render_text
from topodiag.simulate.shapes import shape_for
from topodiag.topology.fabric import Crosses


def words(text):
    return [line.split() for line in text.splitlines()]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.012345, "0.0123"),
        (48.26, "48.3"),
        (99.97, "100"),
        (409600.4, "409600"),
        (0, "0"),
        (float("nan"), "-"),
    ],
)
def test_values_keep_three_digits_at_any_magnitude(value, text):
    assert three_digits(value) == text


def test_a_fault_is_shown_with_its_evidence_its_place_and_its_repair(faulty):
    text = render_text(faulty)
    (finding,) = faulty.findings
    assert text.startswith("FAIL: 16 of 16 endpoints measured, 1 failure")
    assert f"endpoint {SLOW}" in text
    assert finding.evidence[0] in text
    assert f"Next: {finding.action}" in text
    assert ["gpu007", "o", "X"] in words(text)
    assert ["gpu[001-006,008]", "o", "o"] in words(text)
    assert "scontrol update NodeName=gpu007 State=DRAIN" in text
    assert "fail under 80%" in text


def test_a_small_bisection_lists_each_pair_with_the_switches_it_crosses():
    text = render_text(analyze(bisection_of(pod(["a1", "a2", "a3", "a4"], gbytes_per_s=0.0125))))
    pairs = [line for line in words(text) if "spine[0-1]" in line]
    assert len(pairs) == 4
    assert pairs[0][1:5] == ["a1/mlx5_0", "a3/mlx5_1", "0.0125", "0.0125"]
    assert pairs[0][-5:] == ["leaf0", ">", "spine[0-1]", ">", "leaf1"]
    assert "Bisection bandwidth across the spine: 0.0500 GB/s (0.400 Gb/s), 100% of the line rate;" in text


def test_eight_thousand_ranks_fit_on_a_page():
    text = render_text(analyze(bisection_of(shape_for(8192).build())))
    assert "8192 of 8192 endpoints" in text
    assert "worst of 4,096 pairs" in text
    assert len(text.splitlines()) < 60


def test_endpoints_that_were_not_launched_show_as_untested():
    text = render_text(result_of(pod(), endpoints=range(12)))
    assert "12 of 16 endpoints" in text
    assert ["gpu[007-008]", "-", "-"] in words(text)


def test_colour_changes_nothing_but_the_colour(faulty):
    coloured = render_text(faulty, colour=True)
    assert "\x1b[1;31mFAIL" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == render_text(faulty)


def test_names_cannot_act_on_the_terminal(hostile):
    text = render_text(hostile)
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"red\x1b[31m\nFAIL" in text


def test_graphs_and_variants_are_compared_side_by_side(healthy):
    lines = words(render_text(with_everything(healthy)))
    assert any(line[-2:] == ["ring", "tree"] for line in lines)
    assert any(line[-2:] == ["100", "80.0"] for line in lines)
    assert any(line[-5:] == ["812", "21.0", "10.5", "2.00", "ok"] for line in lines)
    assert any(line[-3:] == ["graph", "10.0", "11.0"] for line in lines)


def test_among_thousands_of_groups_the_slowest_and_the_wrong_are_named(healthy):
    rows = [collective(f"node:n{i}", size_bytes=2**k) for i in range(30) for k in range(4, 24)]
    rows += [collective(f"node:n{i}", dtype=f"t{i}") for i in range(60)]
    rows += [
        collective("node:slow", 40.0, size_bytes=2**23),
        collective("node:corrupt", size_bytes=16, wrong=3, status=Status.CORRUPT),
    ]
    text = render_text(replace(healthy, collectives=tuple(rows)))
    assert re.search(r"40\.0 .* node:slow", text)
    assert re.search(r"node:corrupt .* 3 wrong", text)
    assert len(text.splitlines()) < 60


@pytest.mark.parametrize("keeps_bisection", [True, False])
def test_nvlink_between_hosts_is_not_called_inside_the_node(keeps_bisection):
    result = analyze(bisection_of(pod(["a1", "a2"])))
    flows = replace(result.flows, crosses=np.full_like(result.flows.crosses, Crosses.NODE))
    bisection = replace(result.bisection, crosses="node", between_hosts=True) if keeps_bisection else None
    text = render_text(replace(result, flows=flows, bisection=bisection))
    assert (text.count("over NVLink"), "inside the node" in text) == (3, False)
