"""The parts that endpoints belong to: rails, leaf switches, nodes, and each endpoint by itself."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.grouping import distinct
from topodiag.arrays import Bools, Ints


@dataclass(frozen=True)
class Partition:
    """All the parts of one kind."""

    kind: str
    part_of: Ints
    """By endpoint; `size` - 1 for those in no part that could be blamed."""
    size: int
    name: Callable[[int], str]
    subpart_of: Ints | None = None
    """The next smaller parts. A fault that one of them explains is not the whole part's."""


def partitions(evidence: Evidence) -> list[Partition]:
    """Return the kinds of part that this evidence can blame, the largest first."""
    fabric, topology = evidence.fabric, evidence.fabric.topology
    everyone = np.arange(fabric.n_endpoints)

    def node_name(node: int) -> str:
        return topology.nodes[node].name

    n_nodes = len(topology.nodes) + 1
    if evidence.by_node:
        return [Partition("node", fabric.node_of, n_nodes, node_name)]
    small = [
        Partition("node", fabric.node_of, n_nodes, node_name, everyone),
        Partition("endpoint", everyone, fabric.n_endpoints + 1, topology.labels.__getitem__),
    ]
    if evidence.local:
        return small
    n_vertices = len(fabric.names)
    leaf = np.where((fabric.leaf_of < 0) | fabric.assumed[fabric.leaf_of], n_vertices, fabric.leaf_of)
    rail = np.where(_is_rail(evidence, leaf)[fabric.rail_of], fabric.rail_of, len(topology.rails))
    return [
        Partition("rail", rail, len(topology.rails) + 1, topology.rails.__getitem__, fabric.node_of),
        Partition("switch", leaf, n_vertices + 1, fabric.names.__getitem__, fabric.node_of),
        *small,
    ]


def measured_endpoints(evidence: Evidence) -> Ints:
    """Return the endpoints that took part in a flow."""
    return np.flatnonzero(np.isfinite(evidence.best).reshape(-1, 2).any(axis=1))


def _is_rail(evidence: Evidence, leaf: Ints) -> Bools:
    """Tell which rails span most nodes and are more than the ports of one switch."""
    fabric, members = evidence.fabric, measured_endpoints(evidence)
    rail, size = fabric.rail_of[members], len(fabric.topology.rails)
    count = np.bincount(rail, minlength=size)
    ports = np.bincount(leaf[members], minlength=len(fabric.names) + 1)
    ports[-1] = 0
    one_switch = distinct(rail, leaf[members], size) == 1
    one_switch[rail[ports[leaf[members]] != count[rail]]] = False
    n_nodes = len(np.unique(fabric.node_of[members]))
    return np.asarray((count > 0.75 * n_nodes) & (count < len(members)) & ~one_switch)
