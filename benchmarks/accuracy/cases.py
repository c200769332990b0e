"""Seeded cases: a fabric, a world, and the faults put in."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from random import Random

import numpy as np

from benchmarks.accuracy.fabrics import FAMILIES, WEIGHTS, Site, draw_site, racked_otherwise
from benchmarks.accuracy.rewiring import REWIRED
from topodiag.analysis.result import Result
from topodiag.simulate.faults import Fault, targets_of
from topodiag.simulate.network import ROUTINGS
from topodiag.simulate.simulator import WORLDS, World
from topodiag.topology.fabric import Fabric

SCENARIOS = {
    "healthy": 16,
    "endpoint": 16,
    "node": 8,
    "switch": 8,
    "rail": 7,
    "cluster": 4,
    "uplinks": 14,
    "uplinks-down": 4,
    "one-uplink": 8,
    "nvlink": 3,
    "mixed": 12,
    "spine": 6,
    "core": 3,
    "trunk": 4,
    "flaky": 7,
    "wrong-file": 3,
    "other-traffic": 3,
    "burn-in": 5,
    "smallest-loss": 12,
}
FAULTLESS = ("healthy", "burn-in", "wrong-file", "other-traffic", "smallest-loss")
"""The scenarios that begin with no fault. The last then gets the smallest that its run claims to see."""
DEPTHS = {"tight": (0.85, 0.85, 0.7, 0.5, 0), "rough": (0.85, 0.7, 0.7, 0.7, 0.5, 0)}
DEPTHS |= dict.fromkeys(("uneven", "noisy"), (0.7, 0.7, 0.5, 0))
NEED_UPLINKS = (
    "uplinks",
    "uplinks-down",
    "one-uplink",
    "spine",
    "core",
    "trunk",
    "wrong-file",
    "other-traffic",
)
QUEUE_PAIRS = (1, 2, 4, 8, 16)
MOST_CYCLES, MOST_IN_A_BURN_IN = 100, 128


@dataclass(frozen=True)
class Case:
    """All of it follows from the seed. The fabric is built only when it is asked for."""

    seed: int
    world: str
    scenario: str
    depth: float
    """The share of health that the faulty parts have left."""
    family: str
    routing: str
    queue_pairs: int = 1

    @cached_property
    def drawn(self) -> tuple[Site, list[Fault]]:
        """Return the family's first cluster that has the parts which the scenario needs, and its faults."""
        rng = Random(f"fabric {self.seed}")
        while True:
            site = draw_site(self.family, self.routing, rng, 16 if self.scenario == "one-uplink" else None)
            if self.scenario == "burn-in" and len(site.launched) > MOST_IN_A_BURN_IN:
                continue
            if (faults := _faults(self, site, rng)) or self.scenario in FAULTLESS:
                return racked_otherwise(site, rng) if self.scenario == "wrong-file" else site, faults

    @property
    def conditions(self) -> World:
        """Return the world, with persistent differences of 2 to 8% where it has any."""
        rng, world = Random(f"world {self.seed}"), WORLDS[self.world]
        if world.leaf_spread:
            world = replace(world, leaf_spread=rng.uniform(0.02, 0.08), tier_loss=rng.uniform(0.02, 0.08))
        return (
            replace(world, other_traffic=rng.uniform(0.3, 0.7)) if self.scenario == "other-traffic" else world
        )

    @property
    def cycles(self) -> int:
        """Return the length of a burn-in, spread evenly over its logarithm."""
        return round(2 * (MOST_CYCLES / 2) ** Random(f"cycles {self.seed}").random())


def draw_case(seed: int) -> Case:
    """Choose what a seed stands for."""
    rng = Random(f"case {seed}")
    world = rng.choices(list(DEPTHS), (2, 2, 1, 1))[0]
    scenario = rng.choices(list(SCENARIOS), list(SCENARIOS.values()))[0]
    depth = rng.choice(DEPTHS[world])
    routing = rng.choice(["adaptive", *ROUTINGS, "static"])
    if scenario == "uplinks" and world == "tight" and depth == 0.7:
        depth = 0.75
    if scenario in ("cluster", "mixed") and depth in (0, 0.85):
        depth = 0.85 if (scenario, world, depth) == ("mixed", "tight", 0.85) else 0.7
    if scenario == "one-uplink":
        world = "tight"
    if scenario in ("spine", "core", "trunk", "flaky"):
        depth = rng.choice((0.5, 0.3, 0.1, 0))
    depth = 1 if scenario in FAULTLESS else {"uplinks-down": 0.75, "one-uplink": 0.25}.get(scenario, depth)
    # A switch has no name without a topology, and leaves that are not joined have no uplinks.
    unfit = {"no-topology"} if scenario in ("switch", *NEED_UPLINKS) else set()
    unfit |= {"unjoined"} if scenario in NEED_UPLINKS else set()
    unfit |= {"tiny", "large", "oversubscribed", *REWIRED} if scenario == "one-uplink" else set()
    unfit |= set(REWIRED) if scenario == "uplinks-down" else set()
    unfit |= (
        {"large"} if scenario == "burn-in" else {"tiny", "partial"} if scenario == "wrong-file" else set()
    )
    unfit |= set(FAMILIES) - {"three-tier", "four-tier"} if scenario == "core" else set()
    family = rng.choices(FAMILIES, [w * (f not in unfit) for f, w in zip(FAMILIES, WEIGHTS, strict=True)])[0]
    return Case(seed, world, scenario, depth, family, routing, rng.choice(QUEUE_PAIRS))


def _faults(case: Case, site: Site, rng: Random) -> list[Fault]:
    parts = launched_parts(site)
    scenario, depth = case.scenario, case.depth

    def some(kind: str, count: int, depths: tuple[float, ...] = (depth,)) -> list[Fault]:
        ways = {"endpoint": ("both", "tx", "rx"), "cluster": ("both",)}.get(
            kind, ("both",) * 4 + ("tx", "rx")
        )
        targets = rng.sample(parts[kind], min(count, len(parts[kind])))
        return [Fault(kind, target, rng.choice(depths), rng.choice(ways)) for target in targets]

    most = max(1, len(site.launched) // 20)
    if scenario in FAULTLESS:
        return []
    if scenario in ("spine", "core"):
        return [
            Fault("switch", name, depth) for name in rng.sample(parts[scenario], min(1, len(parts[scenario])))
        ]
    if scenario == "flaky":
        kinds = ["endpoint"] * 4 + ["node"] + ["switch", "uplinks"] * (case.family != "no-topology")
        return [replace(fault, duty=rng.uniform(0.4, 0.8)) for fault in some(rng.choice(kinds), 1)]
    if scenario == "endpoint":
        return some("endpoint", rng.choice([1, rng.randint(1, most), most]))
    if scenario == "one-uplink":
        return [Fault("uplink", leaf.target, depth) for leaf in some("uplinks", 1)]
    if scenario == "uplinks-down":
        count, odd = divmod(site.shape.spines * site.shape.links_per_spine, 4)
        return [Fault("uplink", leaf.target, 0, down=True) for leaf in some("uplinks", not odd)] * count
    if scenario == "mixed":
        depths = (depth, depth, 0.5)
        kinds = ["node", "rail"] if case.family == "no-topology" else ["node", "switch", "uplinks", "rail"]
        larger = {f.target: f for kind in rng.sample(kinds, rng.randint(1, 2)) for f in some(kind, 1, depths)}
        return [*larger.values(), *some("endpoint", rng.randint(1, min(4, most)), (*depths, 0))]
    return some(scenario, rng.choice([1, 1, 2]) if len(parts[scenario]) >= 16 else 1)


def launched_parts(site: Site) -> dict[str, list[str]]:
    """List, by kind of fault, the parts that the job touches."""
    fabric = Fabric(site.wired)
    endpoints = [site.wired.endpoints[i] for i in site.launched]
    labels = {endpoint.label for endpoint in endpoints}
    leaves = list(dict.fromkeys(cable.b for cable in site.wired.cables if cable.a in labels))
    nodes = list(dict.fromkeys(endpoint.node for endpoint in endpoints))
    several_rails = site.shape.rails > 1
    joined = set(targets_of(fabric, "uplinks"))
    return {
        "endpoint": [endpoint.label for endpoint in endpoints],
        "node": nodes if several_rails else [],
        "nvlink": nodes if several_rails else [],
        "rail": list(dict.fromkeys(endpoint.rail for endpoint in endpoints)) if several_rails else [],
        "switch": leaves,
        "uplinks": [leaf for leaf in leaves if leaf in joined],
        "cluster": [site.wired.name],
        "spine": [fabric.names[vertex] for vertex in np.flatnonzero(fabric.tier == 2)],
        "core": [fabric.names[vertex] for vertex in np.flatnonzero(fabric.tier > 2)],
        "trunk": list(targets_of(fabric, "trunk")),
    }


def smallest_loss(case: Case, healthy: Result) -> list[Fault]:
    """Return faults that cost a random part just what a healthy run says that it would have seen."""
    rng, site = Random(f"loss {case.seed}"), case.drawn[0]
    parts, fabric = launched_parts(site), Fabric(site.wired)
    if not (claims := sorted(healthy.coverage.smallest_loss.items())):
        return []
    kind, loss = rng.choice(claims)
    if kind == "spine":
        return [Fault("switch", spine, 1 - loss) for spine in parts["spine"]]
    if not parts[kind]:
        return []
    target = rng.choice(parts[kind])
    uplinks = sum(cable.a == target for cable in site.wired.cables)
    if kind == "uplinks" and rng.random() < 0.5 and ceil(loss * uplinks) < uplinks and fabric.tier.max() > 1:
        return [Fault("uplink", target, 0, down=True)] * ceil(loss * uplinks)
    return [Fault(kind, target, 1 - loss, rng.choice(("both", "tx", "rx")) if kind == "endpoint" else "both")]
