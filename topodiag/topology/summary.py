"""A topology in a few numbers: its counts, its oversubscription and its bisection bandwidth.

The bisection is the narrowest cut that halves the nodes, and finding it is NP-hard in general. For any one
split of the nodes, a maximum flow gives the exact cut. On a small fabric, every split that matters is tried.
On a large one, those that follow its hierarchy are, each improved until no node gains by changing sides.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, maximum_flow

from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology

FORMAT = 1

_CAPACITY = 2**29  # scipy's flows are int32
_MAX_KINDS_SEARCHED = 6
_MAX_LEVELS = 4
_REFINEMENTS = 3


def summarise(topology: Topology) -> dict[str, Any]:
    """Return what `topology show --json` prints. Assumed switches and their cables are not counted."""
    fabric = Fabric(topology)
    real = fabric.described
    tiers = fabric.tier[fabric.n_endpoints :][~fabric.assumed[fabric.n_endpoints :]]
    at_host = ~fabric.between_switches
    uncabled = np.setdiff1d(np.arange(fabric.n_endpoints), np.r_[fabric.cable_a, fabric.cable_b])
    return {
        "format": FORMAT,
        "name": topology.name,
        "nodes": len(topology.nodes),
        "endpoints": len(topology.endpoints),
        "switches": len(tiers),
        "cables": int(real.sum()),
        "bisection_gbytes_per_s": bisection_gbytes_per_s(topology) if topology.endpoints else None,
        "rails": list(topology.rails),
        "routing": topology.routing,
        "switches_by_tier": np.bincount(tiers[tiers > 0])[1:].tolist(),
        "host_cables": _by_speed(fabric.cable_gbytes_per_s[at_host].tolist()),
        "switch_cables": _by_speed(fabric.cable_gbytes_per_s[real & ~at_host].tolist()),
        "oversubscription": _oversubscription(fabric),
        "islands": len(np.unique(np.delete(fabric.island_of, uncabled))),
        "wiring_assumed": bool(fabric.assumed.any()),
        "uncabled": [topology.labels[i] for i in uncabled],
        "notes": list(topology.notes),
    }


def _by_speed(speeds: list[float]) -> list[dict[str, float | None]]:
    counts = Counter(speed if speed > 0 else None for speed in speeds)
    return [{"gbytes_per_s": speed, "count": count} for speed, count in counts.most_common()]


def _oversubscription(fabric: Fabric) -> float | None:
    """Return the highest ratio of a leaf's host cables to its uplinks, in line rate."""
    near, far = np.r_[fabric.cable_a, fabric.cable_b], np.r_[fabric.cable_b, fabric.cable_a]
    speed = np.tile(fabric.cable_gbytes_per_s, 2)
    on_leaf = (fabric.tier[near] == 1) & ~fabric.assumed[near] & (near != far)
    down, up = (
        np.bincount(near[chosen], speed[chosen], len(fabric.names))
        for chosen in (on_leaf & (far < fabric.n_endpoints), on_leaf & (far >= fabric.n_endpoints))
    )
    known = (down > 0) & (up > 0)
    return round(float((down[known] / up[known]).max()), 3) if known.any() else None


# The bisection


def bisection_gbytes_per_s(topology: Topology) -> float | None:
    """Return the line rate across the narrowest cut found; None for one node or if unknown speeds matter."""
    fabric = Fabric(topology)
    speed = fabric.cable_gbytes_per_s
    unknown = np.isnan(speed)
    at_host = ~fabric.between_switches
    if len(np.unique(fabric.node_of)) < 2 or not at_host.any() or (unknown & at_host).any():
        return None
    widest = _Network(fabric, np.where(unknown, speed[at_host].sum(), speed)).narrowest()
    if unknown.any() and _Network(fabric, np.nan_to_num(speed)).narrowest() < widest * (1 - 1e-9):
        return None
    return float(f"{widest:.12g}")


class _Network:
    """The fabric with each node as one vertex. Vertices are the nodes, then the switches."""

    def __init__(self, fabric: Fabric, speed: Floats) -> None:
        _, node_of = np.unique(fabric.node_of, return_inverse=True)
        self.n_nodes = int(node_of.max()) + 1
        switches = np.arange(len(fabric.topology.switches))
        vertex = np.r_[node_of, self.n_nodes + switches]
        self.size = self.n_nodes + len(switches)
        a, b = vertex[fabric.cable_a], vertex[fabric.cable_b]
        keep = (a != b) & (speed > 0)
        ends = np.r_[a[keep], b[keep]], np.r_[b[keep], a[keep]]
        self.matrix = csr_array((np.tile(speed[keep], 2), ends), shape=(self.size, self.size))
        edges = self.matrix.tocoo()
        self.near, self.far, self.speed = edges.row, edges.col, edges.data
        self.tier: Ints = np.r_[np.zeros(self.n_nodes, int), fabric.tier[fabric.n_endpoints :]]
        self.node_speed: Floats = self.matrix.sum(axis=1)[: self.n_nodes]

    def narrowest(self) -> float:
        if not self.node_speed.any():
            return 0.0
        splits = {split.tobytes(): split for split in self._splits()}
        cuts = sorted(map(self._cut, splits.values()), key=lambda cut: cut[0])
        return min(self._refine(*cut) for cut in cuts[:_REFINEMENTS])

    def _cut(self, chosen: Bools) -> tuple[float, Bools]:
        """Return the least capacity between the chosen nodes and the rest, and the side of every vertex."""
        n_switches = self.size - self.n_nodes
        vertex = np.r_[np.where(chosen, 0, 1), 2 + np.arange(n_switches)].astype(np.int32)
        near, far = vertex[self.near], vertex[self.far]
        keep = near != far
        graph = csr_array((self.speed[keep], (near[keep], far[keep])), shape=(n_switches + 2,) * 2)
        scaled = np.minimum(np.ceil(graph.data * (_CAPACITY / self.node_speed.sum())), _CAPACITY)
        graph.data = scaled.astype(np.int32)
        spare = graph - maximum_flow(graph, 0, 1).flow
        reached = np.zeros(n_switches + 2, bool)
        reached[breadth_first_order(spare > 0, 0, return_predecessors=False)] = True
        side = reached[vertex]
        return float(self.speed[side[self.near] & ~side[self.far]].sum()), side

    def _refine(self, width: float, side: Bools) -> float:
        """Let the nodes choose sides again, given their switches' sides, while that narrows the cut."""
        for _ in range(_REFINEMENTS):
            pull = (self.matrix @ np.where(side, -1.0, 1.0))[: self.n_nodes]
            narrower, side = self._cut(self._first_half(np.lexsort((~side[: self.n_nodes], pull))))
            if narrower >= width:
                break
            width = narrower
        return width

    def _first_half(self, order: Ints) -> Bools:
        chosen = np.zeros(self.n_nodes, bool)
        chosen[order[: self.n_nodes // 2]] = True
        return chosen

    def _splits(self) -> Iterator[Bools]:
        kind = self._kinds()
        count = int(kind.max()) + 1
        if count <= _MAX_KINDS_SEARCHED:
            # A cut's width is concave in the count chosen of each kind, so at most one kind is split.
            ranks = (np.array(rank)[kind] for rank in _kind_ranks(count))
            return (self._first_half(np.argsort(rank, kind="stable")) for rank in ranks)
        return map(self._first_half, self._orders(kind))

    def _kinds(self) -> Ints:
        """Return a number for each node, the same for nodes that are cabled alike."""
        starts, far, speed = self.matrix.indptr, self.matrix.indices, self.matrix.data
        numbers: dict[bytes, int] = {}
        rows = (slice(*span) for span in itertools.pairwise(starts[: self.n_nodes + 1].tolist()))
        return np.array(
            [numbers.setdefault(far[r].tobytes() + speed[r].tobytes(), len(numbers)) for r in rows]
        )

    def _orders(self, kind: Ints) -> Iterator[Ints]:
        """Yield orders of the nodes whose first half is likely to be loosely tied to the second."""
        yield np.arange(self.n_nodes)
        yield np.lexsort((kind, self.node_speed))
        yield self._outward_order()
        keys: list[Ints | Floats] = [kind]
        levels = [*range(1, min(int(self.tier.max()), _MAX_LEVELS)), int(self.tier.max())]
        for group, outward in [(kind, np.bincount(kind, self.node_speed)), *map(self._groups, levels)]:
            sizes = np.bincount(group)
            keys += [group, (outward[: len(sizes)] / np.maximum(sizes, 1))[group]]
            weakest_first = np.lexsort(keys)
            yield from (weakest_first, weakest_first[::-1])
            yield np.lexsort([*keys, ~_fill_half(sizes, self.n_nodes // 2)[group]])

    def _groups(self, level: int) -> tuple[Ints, Floats]:
        """Return each node's group when switches above a tier are removed, and each group's uplink rate."""
        low = self.tier <= level
        inside = low[self.near] & low[self.far]
        graph = csr_array((self.speed[inside], (self.near[inside], self.far[inside])), self.matrix.shape)
        count, group = connected_components(graph, directed=False)
        up = low[self.near] & ~low[self.far]
        return group[: self.n_nodes], np.bincount(group[self.near[up]], self.speed[up], count).astype(float)

    def _outward_order(self) -> Ints:
        """Return the nodes by distance from an outermost one, which suits rings, chains and meshes."""
        start = breadth_first_order(self.matrix, int(self.node_speed.argmax()), return_predecessors=False)[-1]
        order = breadth_first_order(self.matrix, start, return_predecessors=False)
        place = np.full(self.size, self.size)
        place[order] = np.arange(len(order))
        return np.argsort(place[: self.n_nodes], kind="stable")


def _kind_ranks(count: int) -> Iterator[list[int]]:
    """Yield every way to rank kinds as first (0), split (1, one kind) or last (2)."""
    for split in range(count):
        for others in itertools.product((0, 2), repeat=count - 1):
            yield [*others[:split], 1, *others[split:]]


def _fill_half(sizes: Ints, half: int) -> Bools:
    """Choose whole groups that come as near to `half` nodes as they can, from below."""
    chosen = np.zeros(len(sizes), bool)
    # Groups of one size are interchangeable, so bundles of 1, 2, 4, ... of them reach every count.
    bundles = [
        members[2**power - 1 : 2 ** (power + 1) - 1]
        for members in (np.flatnonzero(sizes == size) for size in np.unique(sizes[sizes > 0]))
        for power in range(len(members).bit_length())
    ]
    weights = [int(sizes[bundle].sum()) for bundle in bundles]
    reachable = [1]  # bit n: some of the bundles so far hold n nodes
    for weight in weights:
        reachable.append((reachable[-1] | reachable[-1] << weight) & ((2 << half) - 1))
    total = reachable[-1].bit_length() - 1
    for i in reversed(range(len(bundles))):
        if not reachable[i] >> total & 1:
            chosen[bundles[i]] = True
            total -= weights[i]
    return chosen
