"""Each format is read back by its usual library."""

from dataclasses import replace

import networkx as nx
import pytest
from markdown_it import MarkdownIt

from tests.report.examples import HOSTILE, SLOW, pod, result_of, with_everything
from tests.report.test_json_format import strict_json
from tests.report.test_junit import junit_cases
from tests.report.test_prometheus import samples_of
from topodiag.messages import printable
from topodiag.report.formats import RENDERERS, render
from topodiag.report.graphml import annotated_graph
from topodiag.report.view import View
from topodiag.topology.layout import assume_wiring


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


def test_graphml_reads_back_as_the_graph_that_was_written(faulty):
    graph = annotated_graph(faulty)
    ours = nx.parse_graphml(render(View(faulty), "graphml"))
    theirs = nx.parse_graphml("".join(nx.generate_graphml(graph)))
    assert ours.number_of_edges() == graph.number_of_edges()
    assert repr(ours.graph) == repr(theirs.graph)
    assert repr(ours.nodes(data=True)) == repr(theirs.nodes(data=True))
    assert repr(ours.edges(data=True)) == repr(theirs.edges(data=True))


def test_a_simulated_run_says_so_in_graphml(faulty):
    simulated = replace(faulty, launch=replace(faulty.launch, simulated=True))
    graphs = (nx.parse_graphml(render(View(result), "graphml")) for result in (simulated, faulty))
    assert [graph.graph["simulated"] for graph in graphs] == [True, False]


@pytest.mark.parametrize("format", RENDERERS)
def test_the_same_run_gives_the_same_bytes(faulty, format):
    again = with_everything(result_of(pod(), {SLOW: 0.5}))
    assert render(View(with_everything(faulty)), format) == render(View(again), format)
