"""What a perfect diagnosis could say of each fault. It follows from the wiring, never from any result."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from benchmarks.accuracy.cases import Case
from topodiag.simulate.faults import Fault, health_with
from topodiag.topology.fabric import Fabric

TARGET_DEPTH = {"tight": 0.85, "rough": 0.70}
COLLIDING_DEPTH = 0.75
"""Where flows may collide, the target for uplinks is a quarter lost."""

TARGET = "target"
SHALLOW = "harder than the target"
SAME_PORTS = "ambiguous: another part has the same ports"
TWO_ENDS = "ambiguous: only two parts ever meet"
SPARE = "invisible: the hosts cannot fill what is left"
NO_YARDSTICK = "invisible: no partner, or nothing to compare with"


@dataclass(frozen=True)
class Truth:
    """A fault, and the findings that would be right."""

    fault: Fault
    endpoints: frozenset[int]
    names: frozenset[tuple[str, str]]
    """Each is a finding's kind and target."""
    standing: str


class Referee:
    """Knows the wiring, the launch and the faults of one case."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.site, self.faults = case.drawn
        self.fabric = fabric = Fabric(self.site.wired)
        self.ports: dict[tuple[str, str], set[int]] = defaultdict(set)
        self.islands: dict[int, set[int]] = defaultdict(set)
        for i in self.site.launched:
            end, leaf = self.site.wired.endpoints[i], fabric.names[fabric.leaf_of[i]]
            names = [("endpoint", end.label), ("node", end.node), ("rail", end.rail), ("switch", leaf)]
            for name in [*names, ("cluster", self.site.wired.name)]:
                self.ports[name].add(i)
            self.islands[fabric.island_of[i]].add(i)
        self.stranded = {i for ends in self.islands.values() if len(self._nodes(ends)) < 2 for i in ends}

    def truths(self) -> list[Truth]:
        """Return one for each faulty part."""
        judges = {"uplink": self._uplinks, "uplinks": self._uplinks, "nvlink": self._nvlink}
        return [judges.get(fault.kind, self._ports)(fault) for fault in dict.fromkeys(self.faults)]

    def _nodes(self, endpoints: set[int]) -> set[int]:
        return set(self.fabric.node_of[list(endpoints)].tolist())

    def _by_depth(self, share: float, target: float = 1) -> str:
        return TARGET if share <= min(target, TARGET_DEPTH[self.case.world]) + 1e-9 else SHALLOW

    def _ports(self, fault: Fault) -> Truth:
        """Judge a fault that slows a set of host ports."""
        own = self.ports[fault.kind, fault.target]
        seen = own - self.stranded
        faulty = {
            i for f in self.faults for i in self.ports.get((f.kind, f.target), ()) if f.kind == fault.kind
        }
        names = {name for name, ends in self.ports.items() if seen <= ends and ends - self.stranded <= faulty}
        reach = set().union(*(self.islands[island] for island in set(self.fabric.island_of[list(own)])))
        speeds_known = self.site.described.cables[0].gbytes_per_s is not None
        standing = self._by_depth(fault.share)
        if not seen or (len(own) == len(self.site.launched) and fault.share > (0.7 if speeds_known else 0)):
            names, standing = {(fault.kind, fault.target)}, NO_YARDSTICK
        elif fault.kind in ("endpoint", "node") and self._one_partner(fault, own, reach):
            standing = TWO_ENDS
        elif len(names) > 1 or (fault.kind != "cluster" and self._alone_in_leaves(own)):
            standing = SAME_PORTS
        if self._alone_in_leaves(own):
            names |= {("uplinks", name) for kind, name in names if kind == "switch"}
        return Truth(fault, frozenset(own), frozenset(names), standing)

    def _alone_in_leaves(self, own: set[int]) -> bool:
        leaves = {self.fabric.names[leaf] for leaf in self.fabric.leaf_of[list(own)]}
        return all(len(self._nodes(self.ports["switch", leaf])) == 1 for leaf in leaves)

    def _one_partner(self, fault: Fault, own: set[int], reach: set[int]) -> bool:
        """Tell whether the part can meet just one other like it, which can meet nothing else."""
        return len(reach) == 2 if fault.kind == "endpoint" else len(self._nodes(reach)) == 2

    def _nvlink(self, fault: Fault) -> Truth:
        own = self.ports["node", fault.target]
        peers = len(self._nodes(set(self.site.launched))) - 1
        standing = self._by_depth(fault.share) if len(own) > 1 and peers else NO_YARDSTICK
        return Truth(fault, frozenset(own), frozenset({("node", fault.target)}), standing)

    def _uplinks(self, fault: Fault) -> Truth:
        own = self.ports["switch", fault.target]
        names = {("uplinks", fault.target)}
        others = [
            ends for (kind, name), ends in self.ports.items() if kind == "switch" and name != fault.target
        ]
        collides = self.site.described.routing in ("ecmp", "unknown")
        one_of_many = self.case.scenario == "one-uplink"
        depth = self.case.depth if fault.down else fault.share
        nominal = 1 - (1 - depth) / 16 if one_of_many else depth
        if one_of_many:
            standing = TARGET if self.case.routing == "adaptive" else SHALLOW
        else:
            standing = self._by_depth(depth, COLLIDING_DEPTH if collides else 1)
        shows = self._share_that_shows(fault, own, others, nominal)
        if shows > (nominal if one_of_many else max(nominal, TARGET_DEPTH[self.case.world])) + 1e-9:
            standing = SPARE
        elif len(others) == 1:
            standing = TWO_ENDS
        elif len(self._nodes(own)) == 1:
            names |= {name for name, ends in self.ports.items() if ends == own}
            standing = SAME_PORTS
        elif shows > nominal + 1e-9 and standing == TARGET:
            standing = self._by_depth(shows, COLLIDING_DEPTH if collides else 1)
        return Truth(fault, frozenset(own), frozenset(names), standing)

    def _share_that_shows(self, fault: Fault, own: set[int], others: list[set[int]], left: float) -> float:
        """Return faulty over healthy throughput, under the heaviest load that the job can offer."""
        if not others:
            return 1
        health = health_with(self.fabric, [f for f in self.faults if f.kind in ("endpoint", "node", "rail")])
        hosts = np.maximum(health.a_to_b, health.b_to_a)  # host cables come first, in the endpoints' order
        if self.case.routing != "adaptive" and not fault.down:  # each flow has one cable, and feels its loss
            return min(1, left / max(hosts[list(own)].max(), 1e-9))
        uplinks = self.site.shape.spines * self.site.shape.links_per_spine
        load = min(uplinks, hosts[list(own)].sum(), sum(min(uplinks, len(ends)) for ends in others))
        return min(1, left * uplinks / max(load, 1e-9))
