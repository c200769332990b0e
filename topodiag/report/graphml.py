"""The topology's graph with a result on its edges and vertices, and its GraphML."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from html import escape
from numbers import Integral, Real
from typing import Any

import networkx as nx

from topodiag.analysis.result import BandwidthTable, Result
from topodiag.messages import printable
from topodiag.report.layout import known
from topodiag.report.view import STATUS_WORDS, View, share, switch_of
from topodiag.topology.graph import to_graph

_NAMESPACE = "http://graphml.graphdrawing.org/xmlns"
_HEAD = (
    '<?xml version="1.0" encoding="UTF-8"?>\n'
    f'<graphml xmlns="{_NAMESPACE}" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" '
    f'xsi:schemaLocation="{_NAMESPACE} {_NAMESPACE}/1.0/graphml.xsd">\n'
)
_TYPES = {bool: "boolean", Integral: "long", Real: "double", object: "string"}


def annotated_graph(result: Result) -> nx.MultiGraph:
    """Return the graph with whichever it has of status, measured, expected, ratio, pooled and findings."""
    topology, view = result.topology, View(result)
    graph = to_graph(topology)
    graph.graph.update(
        verdict=result.verdict, transport=result.launch.transport, simulated=result.launch.simulated
    )
    if waived := [finding.id for finding in result.findings if finding.waived]:
        graph.graph["waived"] = "; ".join(waived)
    edges = [graph.edges[cable.a, cable.b, key] for key, cable in enumerate(topology.cables)]
    _annotate(edges, result.links)
    for edge, pooled in zip(edges, view.pooled.tolist(), strict=True):
        if pooled and "measured" in edge:
            edge["pooled"] = True
    _annotate(
        [graph.nodes[label] for label in topology.labels],
        replace(result.endpoints, status=view.endpoint_status),
    )
    if result.coverage.not_verified:
        graph.graph["not_verified"] = "; ".join(result.coverage.not_verified)
    on_vertex, on_edge = defaultdict(list), defaultdict(list)
    for finding in result.findings:
        part, traits = view.part(finding), finding.traits
        if switch_of(view, finding) is not None:
            on_vertex[part.name].append(finding.id)
        elif part.kind != "cable":  # a cable's endpoints are only its victims
            for endpoint in finding.endpoints:
                on_vertex[topology.labels[endpoint]].append(finding.id)
        in_forwarding_tables = traits.needs_switch_data and not traits.has_cables
        if not in_forwarding_tables:
            for cable in finding.cables:
                on_edge[cable].append(finding.id)
    nx.set_node_attributes(graph, {vertex: "; ".join(ids) for vertex, ids in on_vertex.items()}, "findings")
    for cable, ids in on_edge.items():
        edges[cable]["findings"] = "; ".join(ids)
    return graph


def _annotate(attributes: list[dict[str, Any]], parts: BandwidthTable) -> None:
    columns = {
        "measured": parts.measured,
        "expected": parts.expected,
        "ratio": share(parts.measured, parts.expected),
    }
    for i, part in enumerate(attributes):
        part["status"] = STATUS_WORDS[parts.status[i]]
        part.update(
            {key: value for key, column in columns.items() if (value := known(column[i])) is not None}
        )


def render_graphml(view: View) -> str:
    """Return GraphML. XML has no way to write most control characters, so they are spelt out."""
    graph = annotated_graph(view.result)
    if view.original:
        graph.graph["original_verdict"] = view.original.verdict
    if view.signoff:
        graph.graph["missing"] = "; ".join(view.signoff.missing)
    return _graphml(graph)


def _graphml(graph: nx.MultiGraph) -> str:
    """Write what `nx.generate_graphml` does. It makes an XML element of every value, which takes seconds."""
    escaped = cache(lambda text: escape(printable(text)))
    keys: dict[tuple[str, str, str], int] = {}

    def data(scope: str, attributes: dict[str, Any], indent: str = "      ") -> str:
        return "".join(
            f'{indent}<data key="d{keys.setdefault((scope, name, _xml_type(value.__class__)), len(keys))}">'
            f"{escaped(value) if isinstance(value, str) else value}</data>\n"
            for name, value in attributes.items()
        )

    own = data("graph", graph.graph, "    ")
    nodes = [
        f'    <node id="{escaped(vertex)}">\n{data("node", attributes)}    </node>\n'
        for vertex, attributes in graph.nodes.items()
    ]
    edges = [
        f'    <edge source="{escaped(a)}" target="{escaped(b)}" id="{key}">\n'
        f"{data('edge', attributes)}    </edge>\n"
        for a, b, key, attributes in graph.edges(keys=True, data=True)
    ]
    declared = [
        f'  <key id="d{number}" for="{scope}" attr.name="{name}" attr.type="{kind}" />\n'
        for (scope, name, kind), number in reversed(keys.items())
    ]
    start, end = '  <graph edgedefault="undirected">\n', "  </graph>\n</graphml>\n"
    text = "".join([_HEAD, *declared, start, *nodes, *edges, own, end])
    return text.encode("ascii", "xmlcharrefreplace").decode()


@cache
def _xml_type(kind: type) -> str:
    return next(name for general, name in _TYPES.items() if issubclass(kind, general))
