"""The topology's graph with a result on its edges and vertices, and its GraphML."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import networkx as nx

from topodiag.analysis.result import BandwidthTable, Result
from topodiag.messages import printable
from topodiag.report.layout import known
from topodiag.report.view import STATUS_WORDS, View, share, switch_of
from topodiag.topology.graph import to_graph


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
    if renamed := {vertex: printable(vertex) for vertex in graph if not vertex.isprintable()}:
        graph = nx.relabel_nodes(graph, renamed)
    for attributes in (graph.graph, *graph.nodes.values(), *graph.edges.values()):
        attributes.update(
            {key: printable(value) for key, value in attributes.items() if isinstance(value, str)}
        )
    lines = nx.generate_graphml(graph)
    return "\n".join(['<?xml version="1.0" encoding="UTF-8"?>', *lines]) + "\n"
