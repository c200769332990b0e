"""Prometheus text, read back by its own client."""

from dataclasses import replace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.analysis.acceptance_runs import diagnosis
from tests.analysis.runs import BAD, HALF, LABELS, START
from tests.report.examples import SLOW
from topodiag.analysis.result import Latencies
from topodiag.report.formats import render
from topodiag.report.view import View
from topodiag.topology.fabric import Crosses


def samples_of(result, name):
    families = text_string_to_metric_families(render(View(result), "prometheus"))
    return next(family.samples for family in families if family.name == f"topodiag_{name}")


def test_prometheus_has_the_verdict_and_each_endpoint_in_bytes(faulty):
    assert {s.labels["verdict"]: s.value for s in samples_of(faulty, "verdict")} == {
        "pass": 0,
        "fail": 1,
        "incomplete": 0,
    }
    speeds = {
        "{node}/{rail}".format(**s.labels): s.value for s in samples_of(faulty, "endpoint_bytes_per_second")
    }
    assert len(speeds) == 16
    assert speeds[SLOW] == pytest.approx(25e9, rel=0.01)


def test_prometheus_repeats_no_series(faulty):
    assert len(samples_of(replace(faulty, findings=faulty.findings * 2), "finding")) == 1


def by_endpoint(result, name):
    return {"{node}/{rail}".format(**s.labels): s.value for s in samples_of(result, name)}


def test_prometheus_has_the_share_of_the_line_rate_and_a_time_for_verified_endpoints_alone():
    result = diagnosis(HALF)
    assert by_endpoint(result, "endpoint_line_share")[BAD] == pytest.approx(0.485, abs=0.01)
    times = by_endpoint(result, "endpoint_last_verified_timestamp_seconds")
    assert times == {label: START for label in LABELS if label != BAD}


def test_prometheus_has_each_endpoints_median_latency_across_the_network():
    us, src = np.array([3.0, 9.0, 8.0, 1.0, 1.0, 0.0]), np.array([0, 0, 0, 0, 0, 2])
    crosses = np.array([Crosses.LEAF] * 3 + [Crosses.NODE] * 2 + [Crosses.LEAF])
    table = Latencies(0 * src, src, src + 4, us, np.full(6, 3.0), 0 * src, crosses, 0 * src, us > 5, us < 0)
    result = replace(diagnosis(), latencies=table)
    assert by_endpoint(result, "endpoint_latency_seconds") == {LABELS[0]: 8e-6}
    assert by_endpoint(result, "endpoint_expected_latency_seconds")[LABELS[0]] == 3e-6
