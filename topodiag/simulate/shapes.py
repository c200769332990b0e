"""Fat trees to simulate when there is no topology file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from topodiag.errors import InputError
from topodiag.topology.layout import Arrangement, Layout, wire_layout
from topodiag.topology.model import Cable, Endpoint, Node, Routing, Switch, Topology

LEAF_PORTS = 32
"""The ports of a 64-port switch that face the hosts."""


@dataclass(frozen=True)
class Shape:
    """A fat tree of two tiers or, where it has several pods, three."""

    nodes: int
    rails: int = 8
    layout: Arrangement = "rail-optimized"
    nodes_per_leaf: int = 32
    spines: int = 8
    """In each pod. 0: the leaves are not joined."""
    links_per_spine: int = 4
    leaves_per_pod: int | None = None
    cores_per_spine: int = 1
    links_per_core: int = 1
    routing: Routing = "adaptive"
    gbytes_per_s: float = 50.0

    def build(self) -> Topology:
        """Return the topology, with names such as gpu001/mlx5_0, leaf0, spine0 and core0."""
        width = max(3, len(str(self.nodes)))
        nodes = [Node(f"gpu{number:0{width}}") for number in range(1, self.nodes + 1)]
        endpoints = [Endpoint(node.name, f"mlx5_{rail}") for node in nodes for rail in range(self.rails)]
        leaves = ceil(self.nodes / self.nodes_per_leaf) * (1 if self.layout == "top-of-rack" else self.rails)
        per_pod = self.leaves_per_pod or leaves
        spines = self.spines if 1 < leaves <= per_pod else 0
        speed = self.gbytes_per_s
        layout = Layout(speed, self.layout, self.nodes_per_leaf, spines, self.links_per_spine, speed)
        wired = wire_layout("simulated", nodes, endpoints, layout)
        pods = [Cable(a, b, speed) for a, b in self._pods(leaves, per_pod)] if leaves > per_pod else []
        switches = map(Switch, dict.fromkeys(cable.b for cable in pods))
        return replace(
            wired, switches=(*wired.switches, *switches), cables=(*wired.cables, *pods), routing=self.routing
        )

    def _pods(self, leaves: int, per_pod: int) -> Iterator[tuple[str, str]]:
        for leaf in range(leaves):
            for spine in range(self.spines):
                link = f"leaf{leaf}", f"spine{leaf // per_pod * self.spines + spine}"
                yield from [link] * self.links_per_spine
        for spine in range(ceil(leaves / per_pod) * self.spines):
            for core in range(self.cores_per_spine):
                link = f"spine{spine}", f"core{spine % self.spines * self.cores_per_spine + core}"
                yield from [link] * self.links_per_core


def shape_for(
    gpus: int,
    rails: int = 8,
    layout: Arrangement = "rail-optimized",
    oversubscription: int = 1,
    routing: Routing = "adaptive",
) -> Shape:
    """Return the usual tree for this many GPUs: 32 to a leaf, with three tiers past 64 leaves."""
    if gpus % rails:
        raise InputError(f"{gpus:,} GPUs do not fill nodes of {rails}", "change --gpus or --rails")
    nodes = gpus // rails
    if layout == "top-of-rack":
        per_leaf = min(nodes, max(1, LEAF_PORTS // rails))
        ports, leaves = per_leaf * rails, ceil(nodes / per_leaf)
    else:
        ports = per_leaf = min(nodes, LEAF_PORTS)
        leaves = ceil(nodes / per_leaf) * rails
    uplinks = ceil(ports / oversubscription)
    if leaves > 2 * LEAF_PORTS:
        return Shape(nodes, rails, layout, per_leaf, uplinks, 1, LEAF_PORTS, LEAF_PORTS, 1, routing)
    fewest = min(uplinks, max(2, ceil(leaves * uplinks / (2 * LEAF_PORTS))))
    spines = next(count for count in range(fewest, uplinks + 1) if uplinks % count == 0)
    return Shape(nodes, rails, layout, per_leaf, spines, uplinks // spines, routing=routing)
