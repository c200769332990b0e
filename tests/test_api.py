"""The names that docs/python.md of release 1b2bb80 shows. Each must keep working."""

import inspect

import pytest

import topodiag
from tests.analysis.acceptance_runs import run_of
from tests.analysis.runs import HALF, one_step
from topodiag import (
    Finding,
    InputError,
    Result,
    Run,
    Topology,
    analyze,
    load_run,
    load_topology,
    render_report,
    to_dict,
    to_graph,
)

PARAMETERS = {
    load_topology: "path",
    load_run: "path more topology",
    analyze: "run waivers",
    to_graph: "source",
    to_dict: "result",
    render_report: "source format spec redact waivers",
}


@pytest.mark.parametrize("function", PARAMETERS)
def test_each_function_keeps_its_parameters(function):
    released = PARAMETERS[function].split()
    assert list(inspect.signature(function).parameters)[: len(released)] == released


def test_each_class_keeps_its_attributes():
    run = run_of(one_step(HALF))
    result = analyze(run)
    finding = "id kind target severity direction ratio summary evidence action candidates confirmed"
    shown = [
        (run.topology, Topology, "name nodes endpoints switches cables rails labels routing marks"),
        (run, Run, "topology folder"),
        (result, Result, "verdict findings incomplete notes bisection topology flows"),
        (result.bisection, object, "measured expected crosses"),
        (result.flows, object, "round src dst gbytes_per_s expected weak retest"),
        (result.findings[0], Finding, f"{finding} intermittent waived"),
        (InputError("bad", "change it"), Exception, "problem remedy file line"),
    ]
    for value, its_class, names in shown:
        assert isinstance(value, its_class)
        assert [name for name in names.split() if not hasattr(value, name)] == []


def test_the_package_offers_nothing_else():
    shown = (*PARAMETERS, Finding, InputError, Result, Run, Topology)
    assert set(topodiag.__all__) == {each.__name__ for each in shown} | {"__version__"}
