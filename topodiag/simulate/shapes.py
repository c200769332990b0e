"""Fat trees to simulate when there is no topology file."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from topodiag.errors import InputError
from topodiag.topology.model import Cable, Endpoint, Node, Routing, Switch, Topology

LAYOUTS = ("rail-optimized", "top-of-rack")
LEAF_PORTS = 32
"""The ports of a 64-port switch that face the hosts."""


@dataclass(frozen=True)
class Shape:
    """A fat tree of two tiers or, where it has several pods, three."""

    nodes: int
    rails: int = 8
    layout: str = "rail-optimized"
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
        """Return the topology, with names such as gpu001/mlx5_0, leaf1, spine1 and core1."""
        width = max(3, len(str(self.nodes)))
        nodes = tuple(Node(f"gpu{number:0{width}}") for number in range(1, self.nodes + 1))
        endpoints = tuple(Endpoint(node.name, f"mlx5_{rail}") for node in nodes for rail in range(self.rails))
        leaves = [self._leaf(*divmod(i, self.rails)) for i in range(len(endpoints))]
        ends = [(endpoint.label, f"leaf{leaf + 1}") for endpoint, leaf in zip(endpoints, leaves, strict=True)]
        ends += self._trunks(max(leaves) + 1)
        switches = tuple(map(Switch, dict.fromkeys(b for _, b in ends)))
        cables = tuple(Cable(a, b, self.gbytes_per_s) for a, b in ends)
        return Topology("simulated", nodes, endpoints, switches, cables, self.routing)

    def _leaf(self, node: int, rail: int) -> int:
        group = node // self.nodes_per_leaf
        return group if self.layout == "top-of-rack" else group * self.rails + rail

    def _trunks(self, leaves: int) -> Iterator[tuple[str, str]]:
        per_pod = self.leaves_per_pod or leaves
        for leaf in range(leaves if leaves > 1 else 0):
            for spine in range(self.spines):
                link = f"leaf{leaf + 1}", f"spine{leaf // per_pod * self.spines + spine + 1}"
                yield from [link] * self.links_per_spine
        for spine in range(ceil(leaves / per_pod) * self.spines if leaves > per_pod else 0):
            for core in range(self.cores_per_spine):
                link = f"spine{spine + 1}", f"core{spine % self.spines * self.cores_per_spine + core + 1}"
                yield from [link] * self.links_per_core


def shape_for(
    gpus: int,
    rails: int = 8,
    layout: str = "rail-optimized",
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
