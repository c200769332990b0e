"""JUnit XML, read back by junitparser."""

from dataclasses import replace

from junitparser import Error, Failure, JUnitXml, Skipped

from tests.report.examples import SLOW, pod, result_of
from topodiag.core.findings import Finding
from topodiag.report.formats import render
from topodiag.report.view import View


def junit_cases(result):
    (suite,) = JUnitXml.fromstring(render(View(result), "junit").encode())
    return suite, {case.name: [type(outcome) for outcome in case.result] for case in suite}


def test_junit_fails_the_finding_and_passes_the_other_nodes(faulty):
    suite, cases = junit_cases(faulty)
    assert cases["verdict"] == cases[f"endpoint:{SLOW}"] == [Failure]
    assert cases["gpu001"] == []
    assert "gpu007" not in cases
    assert cases["cables"] == [Skipped]
    assert (suite.tests, suite.failures, suite.errors) == (10, 2, 0)


def test_junit_never_passes_an_incomplete_run():
    _, cases = junit_cases(replace(result_of(pod(), endpoints=range(14)), incomplete=("cut off",)))
    assert (cases["verdict"], cases["gpu008"]) == ([Error], [Skipped])


def test_junit_passes_a_run_with_only_warnings(healthy):
    suite, cases = junit_cases(replace(healthy, findings=(Finding("path", "a b", "warn", "One dip."),)))
    assert (suite.failures, suite.errors, cases["path:a b"]) == (0, 0, [])
