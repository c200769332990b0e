"""A new source of evidence, with a new kind of finding, takes one class and one line that registers it."""

import json
from dataclasses import replace

import pytest

from tests.analysis.runs import BAD, FABRIC, HALF, ids, one_step, result_of
from topodiag import render_report
from topodiag.analysis.analyze import ANALYZERS, register
from topodiag.analysis.analyzer import Analyzer, Evidence, Findings
from topodiag.core.findings import KINDS, Finding, Kind
from topodiag.journal.records import Notice, Notices, StepEnd
from topodiag.report.terminal import render_text


class Heat(Analyzer):
    """Fail the endpoints whose GPU reached 90 °C."""

    kinds = {"overheated": Kind("endpoint", drains_node=True, slows_traffic=True)}  # noqa: RUF012
    reads = Evidence.COUNTERS

    def __init__(self, state):
        super().__init__(state)
        self._hot = set()

    def add(self, item):
        if isinstance(item, StepEnd):
            self._hot |= {end for end, celsius in item.gpu_celsius.items() if celsius >= 90}

    def findings(self, result):
        like = Finding("overheated", "", "fail", "Its GPU overheated.", "Check the fans.", confirmed=True)
        return Findings([replace(like, target=self.fabric.names[end], endpoints=(end,)) for end in self._hot])


@pytest.fixture
def with_heat():
    register(Heat)
    yield
    ANALYZERS.remove(Heat)
    del KINDS["overheated"]


def with_a_hot_gpu(*faults):
    celsius = {FABRIC.topology.index[BAD]: 95}
    records = one_step(*faults)
    return result_of([replace(r, gpu_celsius=celsius) if isinstance(r, StepEnd) else r for r in records])


def test_without_it_the_run_passes():
    assert with_a_hot_gpu().verdict == "pass"


def test_it_is_started_only_in_a_run_that_has_its_evidence(with_heat, monkeypatch):
    runs = []
    monkeypatch.setattr(Heat, "with_measurements", lambda self, result: runs.append(result) or result)
    result_of(one_step())
    assert not runs
    with_a_hot_gpu()
    assert len(runs) == 1


def test_its_finding_reaches_the_verdict_the_terminal_and_the_json(with_heat):
    result = with_a_hot_gpu()
    assert (result.verdict, ids(result)) == ("fail", [f"overheated:{BAD}"])
    assert f"FAIL  overheated {BAD}: Its GPU overheated." in render_text(result, False)
    document = json.loads(render_report(result, format="json"))
    assert (document["verdict"], [f["id"] for f in document["findings"]]) == ("fail", [f"overheated:{BAD}"])


def test_its_finding_is_merged_with_the_slow_traffic_that_it_explains(with_heat):
    (finding,) = with_a_hot_gpu(HALF).findings
    assert (finding.id, finding.action) == (f"endpoint:{BAD}", "Check the fans.")


def test_it_cannot_redefine_a_kind(with_heat):
    with pytest.raises(ValueError, match="overheated"):
        register(Heat)


def test_a_kind_from_a_later_release_fails_the_run_and_confirms_nothing():
    launch, *rest = one_step()
    result = result_of([launch, Notices(launch.time, (Notice("fail", "novel", BAD, "It is bad."),)), *rest])
    assert (result.verdict, [(f.id, f.confirmed) for f in result.findings]) == (
        "fail",
        [(f"novel:{BAD}", False)],
    )
