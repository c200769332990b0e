"""Seeded fabrics of many shapes."""

from dataclasses import dataclass, replace
from random import Random

from benchmarks.accuracy.rewiring import REWIRED
from topodiag.simulate.shapes import Shape, shape_for
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import Topology

FAMILIES = (
    "rail-optimised",
    "top-of-rack",
    "three-tier",
    "unjoined",
    "uneven",
    "odd",
    "partial",
    "oversubscribed",
    "tiny",
    "no-topology",
    "large",
    *REWIRED,
)
WEIGHTS = (12, 12, 10, 8, 10, 8, 10, 10, 10, 8, 2, *[7] * len(REWIRED))


@dataclass(frozen=True)
class Site:
    """A cluster as it is, what its owner says of it, and the endpoints that a job got."""

    wired: Topology
    described: Topology
    launched: tuple[int, ...]
    shape: Shape


def draw_site(family: str, routing: str, rng: Random, uplinks: int | None = None) -> Site:
    """Draw a cluster of one family. One owner in six does not know the routing."""
    shape = replace(_shape(family, rng, uplinks), routing=routing.removesuffix("-pair"))
    wired = _thinned(shape.build(), rng) if family == "uneven" else shape.build()
    wired = REWIRED[family](wired, rng) if family in REWIRED else wired
    described = replace(wired, routing="unknown") if rng.random() < 1 / 6 and not uplinks else wired
    if family == "no-topology":
        described = assume_wiring(wired.name, wired.endpoints, rng.choice([None, shape.gbytes_per_s]))
    nodes = [node.name for node in wired.nodes]
    if family == "partial":
        count = rng.randint(max(3, len(nodes) // 4), max(3, len(nodes) - 1))
        first = rng.randint(0, len(nodes) - count)
        nodes = rng.choice([nodes[first : first + count], rng.sample(nodes, count)])
    chosen = set(nodes)
    return Site(wired, described, tuple(i for i, e in enumerate(wired.endpoints) if e.node in chosen), shape)


def _shape(family: str, rng: Random, uplinks: int | None) -> Shape:
    if family == "large":
        return shape_for(rng.choice([1024, 2048, 4096]), layout=rng.choice(["rail-optimized", "top-of-rack"]))
    in_pods = family in ("three-tier", "four-tier", "dragonfly+")
    by_rack = family == "top-of-rack" or (family != "rail-optimised" and rng.random() < 0.35)
    if family == "tiny" or (family == "no-topology" and rng.random() < 0.3):
        nodes, rails = rng.randint(2, 6), rng.choice([1, 2, 4, 8])
        per_leaf = 2 if by_rack else nodes
    elif by_rack:
        rails = rng.choice([2, 4, 8] if uplinks else [1, 2, 4, 8])
        per_leaf = (uplinks or rng.choice([16, 32] if rails == 8 else [8, 16, 32])) // rails
        nodes = per_leaf * rng.randint(8 if family == "four-tier" else 4 if in_pods else 2, 10)
    else:
        rails, per_leaf = rng.choice([2, 4, 8]), uplinks or rng.choice([4, 8, 16, 32])
        nodes = per_leaf * rng.randint(2 if in_pods else 1, 3 if per_leaf * rails > 64 else 5)
    if family == "odd":
        nodes += rng.choice([-1, 1, 3]) if nodes % 2 == 0 else 0
    ports = per_leaf * rails if by_rack else per_leaf
    count = uplinks or max(1, ports // (rng.choice([2, 3, 4]) if family == "oversubscribed" else 1))
    spines = rng.choice([n for n in (2, 4, 8, 16) if count % n == 0] or [count])
    shape = Shape(
        nodes, rails, "top-of-rack" if by_rack else "rail-optimized", per_leaf, spines, count // spines
    )
    if family == "unjoined":
        return replace(shape, spines=0)
    if in_pods:
        per_pod = 2 if by_rack else rails
        cores = rng.choice([1, 2])
        links = max(1, per_pod * shape.links_per_spine // cores // rng.choice([1, 1, 2]))
        return replace(shape, leaves_per_pod=per_pod, cores_per_spine=cores, links_per_core=links)
    return shape


def _thinned(topology: Topology, rng: Random) -> Topology:
    """Take out up to a third of the nodes, and one NIC in fifty."""
    names = [node.name for node in topology.nodes]
    gone = set(rng.sample(names, rng.randint(1, len(names) // 3)))
    endpoints = tuple(e for e in topology.endpoints if e.node not in gone and rng.random() > 0.02)
    missing = set(topology.labels) - {endpoint.label for endpoint in endpoints}
    present = {endpoint.node for endpoint in endpoints}
    return replace(
        topology,
        nodes=tuple(node for node in topology.nodes if node.name in present),
        endpoints=endpoints,
        cables=tuple(cable for cable in topology.cables if cable.a not in missing),
    )


def racked_otherwise(site: Site, rng: Random) -> Site:
    """Return a site whose nodes are not racked as its file says: all of them, or a few."""
    nodes = [node.name for node in site.wired.nodes]
    moved = rng.sample(nodes, min(len(nodes), rng.choice([2, 4, len(nodes), len(nodes)])))
    place = dict(zip(moved, moved[1:] + moved[:1], strict=True))

    def elsewhere(label: str) -> str:
        node, _, rail = label.partition("/")
        return f"{place.get(node, node)}/{rail}" if rail else label

    cables = tuple(replace(cable, a=elsewhere(cable.a)) for cable in site.wired.cables)
    whole = {cable.a for cable in cables} == {cable.a for cable in site.wired.cables}
    return replace(site, wired=replace(site.wired, cables=cables)) if whole else site
