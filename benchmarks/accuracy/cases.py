"""Seeded cases: a fabric, a world, and the faults put in."""

from dataclasses import dataclass
from functools import cached_property
from random import Random

from benchmarks.accuracy.fabrics import FAMILIES, WEIGHTS, Site, draw_site
from topodiag.simulate.faults import Fault, targets_of
from topodiag.simulate.routing import ROUTINGS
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
}
DEPTHS = {"tight": (0.85, 0.85, 0.7, 0.5, 0), "rough": (0.85, 0.7, 0.7, 0.7, 0.5, 0)}
NEED_UPLINKS = ("uplinks", "uplinks-down", "one-uplink")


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

    @cached_property
    def drawn(self) -> tuple[Site, list[Fault]]:
        """Return the family's first cluster that has the parts which the scenario needs, and its faults."""
        rng = Random(f"fabric {self.seed}")
        while True:
            site = draw_site(self.family, self.routing, rng, 16 if self.scenario == "one-uplink" else None)
            if (faults := _faults(self, site, rng)) or self.scenario == "healthy":
                return site, faults


def draw_case(seed: int) -> Case:
    """Choose what a seed stands for."""
    rng = Random(f"case {seed}")
    world = rng.choice(list(DEPTHS))
    scenario = rng.choices(list(SCENARIOS), list(SCENARIOS.values()))[0]
    depth = rng.choice(DEPTHS[world])
    routing = rng.choice(["adaptive", *ROUTINGS, "static"])
    if scenario == "uplinks" and world == "tight" and depth == 0.7:
        depth = 0.75
    if scenario in ("cluster", "mixed") and depth in (0, 0.85):
        depth = 0.85 if (scenario, world, depth) == ("mixed", "tight", 0.85) else 0.7
    if scenario == "one-uplink":
        world = "tight"
    depth = {"healthy": 1, "uplinks-down": 0.75, "one-uplink": 0.25}.get(scenario, depth)
    # A switch has no name without a topology, and leaves that are not joined have no uplinks.
    unfit = {"no-topology"} if scenario in ("switch", *NEED_UPLINKS) else set()
    unfit |= {"unjoined"} if scenario in NEED_UPLINKS else set()
    unfit |= {"tiny", "large", "oversubscribed"} if scenario == "one-uplink" else set()
    family = rng.choices(FAMILIES, [w * (f not in unfit) for f, w in zip(FAMILIES, WEIGHTS, strict=True)])[0]
    return Case(seed, world, scenario, depth, family, routing)


def _faults(case: Case, site: Site, rng: Random) -> list[Fault]:
    parts = _launched_parts(site)
    scenario, depth = case.scenario, case.depth

    def some(kind: str, count: int, depths: tuple[float, ...] = (depth,)) -> list[Fault]:
        ways = {"endpoint": ("both", "tx", "rx"), "cluster": ("both",)}.get(
            kind, ("both",) * 4 + ("tx", "rx")
        )
        targets = rng.sample(parts[kind], min(count, len(parts[kind])))
        return [Fault(kind, target, rng.choice(depths), rng.choice(ways)) for target in targets]

    most = max(1, len(site.launched) // 20)
    if scenario == "healthy":
        return []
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


def _launched_parts(site: Site) -> dict[str, list[str]]:
    """List, by kind of fault, the parts that the job touches."""
    fabric = Fabric(site.wired)
    endpoints = [site.wired.endpoints[i] for i in site.launched]
    leaves = list(dict.fromkeys(fabric.names[fabric.leaf_of[i]] for i in site.launched))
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
    }
