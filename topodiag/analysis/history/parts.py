"""Give a finding the name of the part that it belongs to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.result import Finding
from topodiag.arrays import Bools, Ints
from topodiag.topology.fabric import Fabric

MOST = 0.75
"""A part is named in place of its endpoints when more than this share of them show the same."""


def endpoint_finding(fabric: Fabric, endpoint: int, like: Finding) -> Finding:
    """Return a finding like another, about one endpoint."""
    return placed(fabric, "endpoint", fabric.topology.labels[endpoint], [endpoint], like)


def placed(fabric: Fabric, kind: str, target: str, endpoints: Sequence[int], like: Finding) -> Finding:
    """Return a finding like another, about a part with these endpoints and their cables."""
    cables = np.flatnonzero(np.isin(fabric.cable_a, endpoints) | np.isin(fabric.cable_b, endpoints))
    return replace(
        like,
        kind=kind,
        target=target,
        candidates=(),
        endpoints=tuple(endpoints),
        cables=tuple(cables.tolist()),
    )


def widest_parts(fabric: Fabric, affected: Bools, tested: Bools) -> Iterator[tuple[str, str, list[int]]]:
    """Yield the kind, name and affected endpoints of the fewest parts that account for them all."""
    topology, left = fabric.topology, affected.copy()
    leaf = np.where(fabric.assumed[fabric.leaf_of], -1, fabric.leaf_of)
    levels: list[tuple[str, Ints, Sequence[str]]] = [
        ("cluster", np.zeros(len(left), int), [topology.name]),
        ("rail", fabric.rail_of, topology.rails),
        ("switch", leaf, fabric.names),
        ("node", fabric.node_of, [node.name for node in topology.nodes]),
    ]
    for kind, group_of, names in levels:
        size = np.bincount(group_of[tested & (group_of >= 0)], minlength=len(names))
        count = np.bincount(group_of[left & (group_of >= 0)], minlength=len(names))
        for group in np.flatnonzero((count > 1) & (count > MOST * size)).tolist():
            members = np.flatnonzero(left & (group_of == group))
            if kind == "node" or len(np.unique(fabric.node_of[members])) > 1:
                left[members] = False
                yield kind, names[group], members.tolist()
    for endpoint in np.flatnonzero(left).tolist():
        yield "endpoint", topology.labels[endpoint], [endpoint]
