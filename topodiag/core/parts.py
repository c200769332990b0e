"""A part of the cluster, which is what a finding is about.

    >>> part = Part.parse("leaf3:17 spine1:4", topology, "cable")
    >>> part.ports
    (Port(device='leaf3', name='17'), Port(device='spine1', name='4'))

Finding ids and journals hold a part's name as text. This is the only module that takes such a name apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from topodiag.arrays import Bools, Ints
from topodiag.topology.model import Port, Topology

if TYPE_CHECKING:  # every rank imports this module, and only rank 0 may load SciPy
    from topodiag.topology.fabric import Fabric

PartKind = Literal[
    "endpoint", "node", "port", "cable", "uplinks", "switch", "path", "rail", "cluster", "group", "unknown"
]
MOST = 0.75
"""A part is named in place of its endpoints when more than this share of them show the same."""


@dataclass(frozen=True)
class Part:
    """An endpoint, a node, a port, a cable and so on, by the name that it has in every run."""

    kind: PartKind
    """`unknown` is a plain name that the topology lacks, such as a planned node that is absent."""
    name: str
    ports: tuple[Port, ...] = ()
    """Both ends of a cable or a path; the one place of an endpoint, node, port or switch; else none."""

    @classmethod
    def parse(cls, name: str, topology: Topology, kind: PartKind | None = None) -> "Part":
        """Return the part with this name. Unless `kind` is given, the name and the topology decide it."""
        kind = kind or _kind_of(name, topology)
        if kind in ("rail", "cluster", "group"):
            return cls(kind, name)
        if kind == "port":
            return cls(kind, name, (_port(name),))
        if kind in ("cable", "path"):
            ends = name.split(" ")
            if len(ends) != 2:  # a switch's name holds a space, so the ends cannot be told apart
                return cls(kind, name)
            return cls(kind, name, tuple(map(_port if kind == "cable" else Port, ends)))
        return cls(kind, name, (Port(name),))

    @property
    def device(self) -> str:
        """Return the endpoint, node or switch of the first port: for a cable, the end nearer to the hosts."""
        return self.ports[0].device if self.ports else ""

    @property
    def node(self) -> str | None:
        """Return the name of the host, for a node or an endpoint."""
        return self.name.partition("/")[0] if self.kind in ("node", "endpoint") else None

    @property
    def rail(self) -> str | None:
        """Return the name of the rail, for a rail or an endpoint."""
        if self.kind == "endpoint":
            return self.name.partition("/")[2]
        return self.name if self.kind == "rail" else None


def is_endpoint(name: str) -> bool:
    """Tell an endpoint's label from a node's or a switch's name, whichever topology it is of."""
    return "/" in name


def levels(fabric: "Fabric") -> list[tuple[PartKind, Ints, Sequence[str]]]:
    """Return each kind of part that holds endpoints, the widest first.

    With it come the part that each endpoint is in, or -1, and the parts' names.
    """
    topology = fabric.topology
    return [
        ("cluster", np.zeros(fabric.n_endpoints, int), [topology.name]),
        ("rail", fabric.rail_of, topology.rails),
        ("switch", np.where(fabric.assumed[fabric.leaf_of], -1, fabric.leaf_of), fabric.names),
        ("node", fabric.node_of, [node.name for node in topology.nodes]),
    ]


def widest_parts(fabric: "Fabric", affected: Bools, tested: Bools) -> Iterator[tuple[str, str, list[int]]]:
    """Yield the kind, name and affected endpoints of the fewest parts that account for them all."""
    left = affected.copy()
    for kind, group_of, names in levels(fabric):
        size = np.bincount(group_of[tested & (group_of >= 0)], minlength=len(names))
        count = np.bincount(group_of[left & (group_of >= 0)], minlength=len(names))
        for group in np.flatnonzero((count > 1) & (count > MOST * size)).tolist():
            members = np.flatnonzero(left & (group_of == group))
            if kind == "node" or len(np.unique(fabric.node_of[members])) > 1:
                left[members] = False
                yield kind, names[group], members.tolist()
    for endpoint in np.flatnonzero(left).tolist():
        yield "endpoint", fabric.names[endpoint], [endpoint]


def lower_switch(fabric: "Fabric", cable: int) -> int:
    """Return the vertex of a cable's end that is nearer to the hosts: the one that its name starts with."""
    ends = int(fabric.cable_a[cable]), int(fabric.cable_b[cable])
    return min(ends, key=lambda end: (fabric.tier[end], end))


def _kind_of(name: str, topology: Topology) -> PartKind:
    device, colon, _ = name.partition(":")
    if is_endpoint(device) or name in topology.index:  # a port's name may hold `/`, and a rail's `:`
        return "endpoint"
    if any(node.name == name for node in topology.nodes):
        return "node"
    if any(switch.name == name for switch in topology.switches):
        return "switch"
    if name in ("", topology.name):
        return "cluster"
    if colon:
        return "cable" if " " in name else "port"
    return "unknown"


def _port(name: str) -> Port:
    device, colon, port = name.partition(":")
    return Port(device, port) if colon and not is_endpoint(device) else Port(name)
