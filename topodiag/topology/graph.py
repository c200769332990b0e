"""A topology as a networkx graph."""

from dataclasses import fields

import networkx as nx

from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology


def to_graph(topology: Topology) -> nx.MultiGraph:
    """Return endpoints and switches joined by cables, keyed by index. Unknown attributes are absent."""
    graph = nx.MultiGraph(name=topology.name, routing=topology.routing)
    nodes = {node.name: _known(node, "name") for node in topology.nodes}
    for label, endpoint in zip(topology.labels, topology.endpoints, strict=True):
        graph.add_node(label, kind="endpoint", **nodes[endpoint.node], **_known(endpoint))
    for switch in topology.switches:
        graph.add_node(switch.name, kind="switch", **_known(switch, "name"))
    graph.add_edges_from((cable.a, cable.b, i, _known(cable)) for i, cable in enumerate(topology.cables))
    return graph


def _known(part: Node | Endpoint | Switch | Cable, skip: str = "") -> dict[str, object]:
    """Return a part's known fields, with lists as comma-separated text, which every graph format holds."""
    values = ((field.name, getattr(part, field.name)) for field in fields(part) if field.name != skip)
    return {key: ",".join(v) if isinstance(v, tuple) else v for key, v in values if v not in (None, ())}
