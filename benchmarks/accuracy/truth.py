"""What a perfect diagnosis could say of each fault. It follows from the wiring, never from any result."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from benchmarks.accuracy.cases import Case
from benchmarks.accuracy.rewiring import REWIRED, TWINNED
from topodiag.journal.records import Key
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.simulate.faults import Fault, health_with
from topodiag.simulate.simulator import EXACT, Simulator, World
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Marks

TARGET_DEPTH = {"tight": 0.85, "rough": 0.70, "uneven": 0.70, "noisy": 0.70}
COLLIDING_DEPTH = 0.75
"""Where flows may collide, the target for uplinks is a quarter lost."""

FELT_ROUNDS = 4

TARGET = "target"
SHALLOW = "harder than the target"
SAME_PORTS = "ambiguous: another part has the same ports"
TWO_ENDS = "ambiguous: only two parts ever meet"
WIDER = "other shapes and faults"
CLAIMED = "the smallest loss that the healthy run claimed to see"
UNFELT = "invisible: it slows too few flows of the fixed rounds"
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
    has_direction: bool = False
    """The samples hold it. They cannot where every flow both enters and leaves the part, or is exchanged."""


class Referee:
    """Knows the wiring, the launch and the faults of one case."""

    def __init__(self, case: Case, faults: list[Fault] | None = None) -> None:
        self.case = case
        self.site, self.faults = case.drawn[0], faults or case.drawn[1]
        self.fabric = fabric = Fabric(self.site.wired)
        self.ports: dict[tuple[str, str], set[int]] = defaultdict(set)
        self.islands: dict[int, set[int]] = defaultdict(set)
        for i in self.site.launched:
            end, leaf = self.site.wired.endpoints[i], fabric.names[fabric.leaf_of[i]]
            names = [("endpoint", end.label), ("node", end.node), ("rail", end.rail), ("switch", leaf)]
            for name in [*names, ("cluster", self.site.wired.name)]:
                self.ports[name].add(i)
            self.islands[fabric.island_of[i]].add(i)
        launched = {self.site.wired.labels[i]: i for i in self.site.launched}
        for cable in (cable for cable in self.site.wired.cables if cable.a in launched):
            self.ports["switch", cable.b].add(launched[cable.a])
        self.stranded = {i for ends in self.islands.values() if len(self._nodes(ends)) < 2 for i in ends}

    def simulator(self, faults: list[Fault], world: World) -> Simulator:
        """Return the case's fabric with some faults."""
        case = self.case
        return Simulator(self.fabric, faults, world, case.seed, case.routing, case.queue_pairs)

    def truths(self) -> list[Truth]:
        """Return one for each faulty part."""
        return [self._truth(fault) for fault in dict.fromkeys(self.faults)]

    def claimed(self) -> Truth:
        """Return one for faults that together are a loss which the run said it would see."""
        truths = self.truths()
        return replace(
            truths[0],
            names=frozenset().union(*(t.names for t in truths)),
            standing=CLAIMED,
            has_direction=False,
        )

    def _truth(self, fault: Fault) -> Truth:
        rewired, on_a_leaf = self.case.family in REWIRED, ("switch", fault.target) in self.ports
        if fault.kind == "trunk" or (fault.kind == "switch" and not on_a_leaf):
            return self._above_the_leaves(fault)
        judges = {"uplink": self._uplinks, "uplinks": self._uplinks, "nvlink": self._nvlink}
        truth = judges.get(fault.kind, self._ports)(fault)
        if truth.standing == NO_YARDSTICK or fault.down:
            twins = self.case.family in TWINNED and truth.standing == TARGET
            return replace(truth, standing=WIDER) if twins else truth
        unsure = fault.kind == "uplinks" and (rewired or len(self.faults) > 1)
        # Fixed routes may take none of a partial job's flows over one cable.
        unsure |= fault.kind == "uplink" and truth.standing == TWO_ENDS and self.case.routing == "static"
        if unsure and not self._is_felt(fault):
            return replace(truth, standing=UNFELT)
        if rewired or fault.duty < 1:
            deep = fault.share <= TARGET_DEPTH[self.case.world] + 1e-9
            return replace(
                truth,
                standing=UNFELT if not self._is_felt(fault) else WIDER if deep else SHALLOW,
                has_direction=False,
            )
        return truth

    def _above_the_leaves(self, fault: Fault) -> Truth:
        """Judge a spine, a core or a trunk. A trunk goes by either switch, or by its uplinks."""
        names = {(kind, end) for end in fault.target.split("+") for kind in ("switch", "uplinks")}
        names -= {name for name in names if name in self.ports}
        return Truth(fault, frozenset(), frozenset(names), WIDER if self._is_felt(fault) else UNFELT)

    def _is_felt(self, fault: Fault) -> bool:
        """Tell whether a fault slows some flow in several fixed rounds to the depth that we aim for."""
        if fault.kind in ("endpoint", "nvlink") and self.case.family != "mixed-speeds":
            return True
        plan = diagnosis_rounds(Fabric(self.site.described), self.site.launched, self.case.seed)
        rates = []
        for faults in ([f for f in self.faults if f != fault], self.faults):
            model = self.simulator(faults, EXACT)
            rates.append([model.measure(round_, Key(round=n)).gbytes_per_s for n, round_ in enumerate(plan)])
        depth = TARGET_DEPTH[self.case.world] + 1e-9
        return (
            sum(
                ((after <= depth * before) & (before > 0)).any() for before, after in zip(*rates, strict=True)
            )
            >= FELT_ROUNDS
        )

    def _nodes(self, endpoints: set[int]) -> set[int]:
        return set(self.fabric.node_of[list(endpoints)].tolist())

    def _by_depth(self, share: float, target: float = 1) -> str:
        return TARGET if share <= min(target, TARGET_DEPTH[self.case.world]) + 1e-9 else SHALLOW

    def _ports(self, fault: Fault) -> Truth:
        """Judge a fault that slows a set of host ports."""
        own = self.ports[fault.kind, fault.target]
        seen = own - self.stranded
        alike = [f for f in self.faults if f.kind == fault.kind]
        faulty = self.stranded.union(*(self.ports[f.kind, f.target] for f in alike))
        names = {name for name, ends in self.ports.items() if seen and seen <= ends <= faulty}
        # A node of one endpoint is that endpoint, and the only rail is the cluster.
        names -= {name for name in names if name[0] == "node" and len(self.ports[name]) == 1}
        names -= {name for name in names if name[0] == "rail" and self.site.shape.rails == 1}
        # Where no traffic stays inside a leaf, its ports and its uplinks are one.
        leaves = {self.fabric.names[leaf] for leaf in self.fabric.leaf_of[list(own)]}
        if all(len(self._nodes(self.ports["switch", leaf])) == 1 for leaf in leaves):
            names |= {("uplinks", name) for kind, name in names if kind == "switch"}
        has_peers = any(len(self._nodes(ends - own)) > 1 for ends in self.islands.values())
        speeds_known = self.site.described.cables[0].gbytes_per_s is not None
        if not seen or not (has_peers or fault.share <= (Marks().line_fail if speeds_known else 0)):
            standing = NO_YARDSTICK
        elif fault.kind != "cluster" and (self._one_partner(fault, own) or not has_peers):
            standing = TWO_ENDS
        else:
            standing = SAME_PORTS if len(names) > 1 else self._by_depth(fault.share)
        if not has_peers:
            names.add(("cluster", self.site.wired.name))
        directed = standing != TWO_ENDS and fault.kind != "switch" and own != self._reach(own)
        return Truth(fault, frozenset(own), frozenset(names), standing, directed)

    def _reach(self, own: set[int]) -> set[int]:
        return set().union(*(self.islands[island] for island in set(self.fabric.island_of[list(own)])))

    def _one_partner(self, fault: Fault, own: set[int]) -> bool:
        """Tell whether all its traffic runs between the same two endpoints or nodes, which have no other."""
        reach = self._reach(own)
        if fault.kind == "endpoint":
            return len(reach) == 2
        return len(self._nodes(reach)) == 2 and (fault.kind == "node" or own == reach)

    def _nvlink(self, fault: Fault) -> Truth:
        own = self.ports["node", fault.target]
        labels = [self.site.wired.labels[i] for i in own]
        names = {("node", fault.target)}
        if len(own) == 2:
            names |= {("path", " ".join(pair)) for pair in permutations(labels)}
        standing = {1: NO_YARDSTICK, 2: TWO_ENDS}.get(len(own), self._by_depth(fault.share))
        return Truth(fault, frozenset(own), frozenset(names), standing)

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
        return Truth(fault, frozenset(own), frozenset(names), standing, standing != TWO_ENDS)

    def _share_that_shows(self, fault: Fault, own: set[int], others: list[set[int]], left: float) -> float:
        """Return faulty over healthy throughput, under the heaviest load that the job can offer."""
        if not others:
            return 1
        health = health_with(self.fabric, [f for f in self.faults if f.kind in ("endpoint", "node", "rail")])
        hosts = np.maximum(health.a_to_b, health.b_to_a)  # host cables come first, in the endpoints' order
        if self.case.routing != "adaptive" and not fault.down:  # each flow has one cable, and feels its loss
            return min(1, left / max(hosts[list(own)].max(), 1e-9))
        uplinks = self.site.shape.spines * self.site.shape.links_per_spine
        speed = self.fabric.line_gbytes_per_s / self.site.shape.gbytes_per_s
        far = sum(min(uplinks, speed[list(ends)].sum()) for ends in others if ends != own)
        load = min(uplinks, (hosts[: len(speed)] * speed)[list(own)].sum(), far)
        return min(1, left * uplinks / max(load, 1e-9))
