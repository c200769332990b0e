"""Prometheus text, read back by its own client."""

from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.report.examples import SLOW
from topodiag.report.formats import render
from topodiag.report.view import View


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
