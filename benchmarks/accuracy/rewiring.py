"""Turn a fat tree into the other shapes that clusters have."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from random import Random

from topodiag.topology.model import Cable, Switch, Topology


def _with_cables(tree: Topology, cables: Iterable[Cable]) -> Topology:
    cables = tuple(cables)
    names = dict.fromkeys(end for cable in cables for end in (cable.a, cable.b) if "/" not in end)
    return replace(tree, switches=tuple(map(Switch, names)), cables=cables)


def _doubled(tree: Topology, *tiers: str) -> Topology:
    """Give the switches of some tiers a twin each, and run every cable at half its speed."""

    def twin(name: str) -> str:
        return f"{name}b" if name.startswith(tiers) else name

    halves = [replace(cable, gbytes_per_s=cable.gbytes_per_s / 2) for cable in tree.cables]
    return _with_cables(
        tree, [*halves, *(replace(cable, a=twin(cable.a), b=twin(cable.b)) for cable in halves)]
    )


def _above_pods(tree: Topology) -> tuple[list[Cable], dict[str, list[str]], int]:
    """Return the cables inside the pods, each plane's spines, and the number of cables up from a spine."""
    upper = [cable for cable in tree.cables if cable.b.startswith("core")]
    core_of = {cable.a: cable.b for cable in upper}
    planes = {core: [spine for spine in core_of if core_of[spine] == core] for core in core_of.values()}
    inside = [cable for cable in tree.cables if not cable.b.startswith("core")]
    return inside, planes, len(upper) // max(1, len(core_of))


def _dragonfly_plus(tree: Topology, _: Random) -> Topology:
    """Take out the cores, and join each spine to its like in every other pod."""
    cables, planes, up = _above_pods(tree)
    for spines in planes.values():
        for a, b in combinations(spines, 2):
            cables += [Cable(a, b, 50.0)] * -(-up // (len(spines) - 1))
    return _with_cables(tree, cables)


def _four_tiers(tree: Topology, _: Random) -> Topology:
    """Give each two pods cores of their own, and join those one tier higher."""
    cables, planes, up = _above_pods(tree)
    for plane, spines in enumerate(planes.values()):
        for pod, spine in enumerate(spines):
            core = f"core{pod // 2}-{plane}"
            cables += [Cable(spine, core, 50.0), Cable(core, f"top{plane}", 50.0)] * up
    return _with_cables(tree, cables)


def _mixed_speeds(tree: Topology, rng: Random) -> Topology:
    """Put some of the nodes on cables of half the speed."""
    share = rng.choice([0.25, 0.5, 0.75])
    older = {node.name for node in tree.nodes if rng.random() < share}
    halved = (replace(c, gbytes_per_s=25.0) if c.a.partition("/")[0] in older else c for c in tree.cables)
    return replace(tree, cables=tuple(halved))


REWIRED = {
    "two-planes": lambda tree, _: _doubled(tree, "leaf", "spine"),
    "two-leaves": lambda tree, _: _doubled(tree, "leaf"),
    "four-tier": _four_tiers,
    "dragonfly+": _dragonfly_plus,
    "mixed-speeds": _mixed_speeds,
}
TWINNED = ("two-planes", "two-leaves")
"""Every flow through one leaf also crosses its twin, so no measurement tells the two apart."""
