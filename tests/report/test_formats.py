"""Each format is read back by its usual library."""

import json
from dataclasses import replace
from importlib.resources import files

import jsonschema
import networkx as nx
import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt
from prometheus_client.parser import text_string_to_metric_families

from tests.report.examples import HOSTILE, SLOW, pod, result_of, with_everything
from topodiag.core.findings import Finding
from topodiag.messages import printable
from topodiag.report import json_format
from topodiag.report.formats import RENDERERS, render
from topodiag.report.view import View
from topodiag.topology.layout import assume_wiring

SCHEMA = json.loads((files("topodiag.report") / "result.schema.json").read_text())


def strict_json(result):
    return json.loads(render(View(result), "json"), parse_constant=pytest.fail)


def junit_cases(result):
    (suite,) = JUnitXml.fromstring(render(View(result), "junit").encode())
    return suite, {case.name: [type(outcome) for outcome in case.result] for case in suite}


def samples_of(result, name):
    families = text_string_to_metric_families(render(View(result), "prometheus"))
    return next(family.samples for family in families if family.name == f"topodiag_{name}")


def test_json_fits_its_schema_and_the_schema_names_every_key(hostile):
    document = strict_json(hostile)
    jsonschema.validate(document, SCHEMA)
    assert set(document) <= set(SCHEMA["properties"])
    for key, row in (
        ("pairs", "pair"),
        ("links", "link"),
        ("findings", "finding"),
        ("collectives", "collective"),
    ):
        assert set(document[key][0]) <= set(SCHEMA["$defs"][row]["properties"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"verdict": "fine"}, SCHEMA)


def test_json_names_the_fault_its_pairs_and_its_link(faulty):
    document = strict_json(faulty)
    (finding,) = document["findings"]
    assert (document["format"], document["verdict"], finding["id"]) == (1, "fail", f"endpoint:{SLOW}")
    assert finding["ratio"] == pytest.approx(0.5, abs=0.03)
    assert {SLOW in (pair["src"], pair["dst"]) for pair in document["pairs"] if pair["weak"]} == {True}
    assert [(link["a"], link["b"]) for link in document["links"] if link["status"] == "weak"] == [
        (SLOW, "leaf1")
    ]


def test_json_has_null_for_what_is_unknown():
    document = strict_json(result_of(pod(gbytes_per_s=None), endpoints=range(12)))
    jsonschema.validate(document, SCHEMA)
    assert (document["links"][15]["measured"], document["links"][15]["status"]) == (None, "untested")
    assert (document["endpoints"]["measured"], document["endpoints"]["total"]) == (12, 16)


def test_past_the_row_limit_json_lists_only_the_weak(faulty, monkeypatch):
    monkeypatch.setattr(json_format, "MAX_ROWS", 31)
    document = strict_json(faulty)
    assert len(document["pairs"]) == faulty.flows.weak.sum() > 0
    assert [link["a"] for link in document["links"]] == [SLOW]
    assert document["omitted"]["links"] == 31


def test_junit_fails_the_finding_and_passes_the_other_nodes(faulty):
    suite, cases = junit_cases(faulty)
    assert cases["verdict"] == cases[f"endpoint:{SLOW}"] == [Failure]
    assert cases["gpu001"] == []
    assert "gpu007" not in cases
    assert (suite.tests, suite.failures, suite.errors) == (9, 2, 0)


def test_junit_never_passes_an_incomplete_run():
    _, cases = junit_cases(replace(result_of(pod(), endpoints=range(14)), incomplete=("cut off",)))
    assert (cases["verdict"], cases["gpu008"]) == ([Error], [Skipped])


def test_junit_passes_a_run_with_only_warnings(healthy):
    suite, cases = junit_cases(replace(healthy, findings=(Finding("path", "a b", "warn", "One dip."),)))
    assert (suite.failures, suite.errors, cases["path:a b"]) == (0, 0, [])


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


def test_graphml_has_every_cable_with_its_measurement(faulty):
    graph = nx.parse_graphml(render(View(faulty), "graphml"))
    (edge,) = graph[SLOW]["leaf1"].values()
    assert (graph.number_of_nodes(), graph.number_of_edges(), graph.graph["verdict"]) == (20, 32, "fail")
    assert (edge["status"], edge["b_port"]) == ("weak", "7")
    assert edge["measured"] == pytest.approx(25, rel=0.01)
    assert graph.nodes[SLOW]["findings"] == f"endpoint:{SLOW}"


def test_a_pooled_bandwidth_and_an_assumed_cable_are_marked_for_machines(faulty):
    links = strict_json(faulty)["links"]
    assert {(link["b"][:-1], link["pooled"], link["assumed"]) for link in links} == {
        ("leaf", False, False),
        ("spine", True, False),
    }
    graph = nx.parse_graphml(render(View(faulty), "graphml"))
    assert {edge.get("pooled") for edge in graph["leaf0"]["spine0"].values()} == {True}
    unknown = strict_json(result_of(assume_wiring("pod", pod().endpoints)))
    assert {link["assumed"] for link in unknown["links"]} == {True}


def test_names_stay_text_in_markdown(hostile):
    blocks = MarkdownIt("commonmark").enable("table").parse(render(View(hostile), "markdown"))
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert "html_block" not in {block.type for block in blocks}
    for name in HOSTILE[0], HOSTILE[1], HOSTILE[4], HOSTILE[5]:
        assert any(f"endpoint {printable(name)}/mlx5_" in span.content for span in spans)


def test_names_stay_text_in_xml_and_in_labels(hostile):
    names = set(map(printable, HOSTILE))
    assert names <= {sample.labels["node"] for sample in samples_of(hostile, "endpoint_status")}
    assert {f"{name}/mlx5_0" for name in names} <= set(nx.parse_graphml(render(View(hostile), "graphml")))
    assert {printable(finding.id) for finding in hostile.findings} <= set(junit_cases(hostile)[1])


@pytest.mark.parametrize(
    ("format", "mark"),
    {
        "html": "SIMULATED",
        "markdown": "SIMULATED",
        "json": '"simulated": true',
        "csv": "# simulated: ",
        "junit": "SIMULATED",
        "prometheus": 'simulated="true"',
    }.items(),
)
def test_a_simulated_run_says_so_in_every_format(faulty, format, mark):
    simulated = replace(faulty, launch=replace(faulty.launch, simulated=True))
    assert mark in render(View(simulated), format)
    assert mark not in render(View(faulty), format)


def test_a_simulated_run_says_so_in_graphml(faulty):
    simulated = replace(faulty, launch=replace(faulty.launch, simulated=True))
    graphs = (nx.parse_graphml(render(View(result), "graphml")) for result in (simulated, faulty))
    assert [graph.graph["simulated"] for graph in graphs] == [True, False]


@pytest.mark.parametrize("format", RENDERERS)
def test_the_same_run_gives_the_same_bytes(faulty, format):
    again = with_everything(result_of(pod(), {SLOW: 0.5}))
    assert render(View(with_everything(faulty)), format) == render(View(again), format)
