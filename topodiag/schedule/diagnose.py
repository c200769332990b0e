"""The fixed rounds of a diagnosis: at most 16 that cross the network, at any size.

Each pairing runs one way and then the other, because an exchange hides which direction is slow.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from random import Random

import numpy as np

from topodiag.schedule.matching import Pair, match, match_halves, round_robin, split_by, unpaired
from topodiag.schedule.rounds import EXCHANGE, LOCAL, ONE_WAY, Role, Round
from topodiag.schedule.routed import filling_every_cable
from topodiag.topology.fabric import Fabric

PAIRINGS_OF_EACH_KIND = 4
NETWORK_ROUNDS = 4 * PAIRINGS_OF_EACH_KIND
LOCAL_PAIRINGS = 3

_AMONG_EQUALS = (1, 2)
"""The turns in which NICs meet only those of their own speed, since a slower partner would hide a loss."""
_KEEPS_ALL = {2: (0, 2), 4: (0,), 6: (0,)}
"""By its number of endpoints, the turns in which a small leaf lends no pair to its uplinks."""


def diagnosis_rounds(fabric: Fabric, endpoints: Sequence[int], seed: int = 0) -> list[Round]:
    """Plan rounds inside the leaves, across the spines, and inside nodes or NVLink domains."""
    planner = Planner(fabric, endpoints, seed)
    speeds = split_by(endpoints, np.nan_to_num(fabric.line_gbytes_per_s).tolist())
    equals = [Planner(fabric, members, seed) for members in speeds] if len(speeds) > 1 else [planner]
    rounds: list[Round] = []
    # The kinds alternate, so that a part which fails half-way is still seen in both.
    for turn in range(PAIRINGS_OF_EACH_KIND):
        planners = equals if turn in _AMONG_EQUALS else [planner]
        across = [pair for own in planners for pair in own.across_leaves(turn)] or planner.across_leaves(turn)
        inside = [pair for own in planners for pair in own.inside_leaves(turn)]
        inside = inside or planner.inside_leaves(turn) or planner.inside_leaves(turn, lend=False)
        # With no uplinks to load, their rounds go to further partners inside the leaves.
        rounds += both_ways(across, "spine") or both_ways(
            planner.inside_leaves(PAIRINGS_OF_EACH_KIND + turn), "leaf"
        )
        rounds += both_ways(inside, "leaf")
    if fabric.forwarding:
        rounds = filling_every_cable(fabric, endpoints, rounds, seed)
    local = dict.fromkeys(tuple(planner.inside_domains(turn)) for turn in range(LOCAL_PAIRINGS))
    return rounds + [Round(EXCHANGE, pairs, "local", LOCAL) for pairs in local if pairs]


def both_ways(pairs: Sequence[Pair], role: Role) -> list[Round]:
    """Return a one-way round and its reverse, or nothing for no pairs."""
    ways = (tuple(pairs), tuple((dst, src) for src, dst in pairs))
    return [Round(ONE_WAY, way, role) for way in ways if way]


class Planner:
    """Pairings of the launched endpoints, by where they sit in the fabric."""

    def __init__(self, fabric: Fabric, endpoints: Sequence[int], seed: int) -> None:
        tiers = fabric.tiers
        self._random = Random(seed)
        self._seed = seed
        self._lent: Counter[int] = Counter()
        self._node: list[int] = fabric.node_of.tolist()
        self._rail: list[int] = fabric.rail_of.tolist()
        self._leaf: list[int] = fabric.leaf_of.tolist()
        self._assumed: list[bool] = fabric.assumed.tolist()
        self._groups: list[list[int]] = [tier.group_of.tolist() for tier in tiers]
        members = sorted(endpoints)
        self._domains = split_by(members, fabric.domain_of.tolist())
        self._islands = [
            [self._arrange(leaf) for leaf in split_by(island, self._leaf)]
            for island in split_by(members, fabric.island_of.tolist())
        ]

    def inside_leaves(self, turn: int, lend: bool = True) -> list[Pair]:
        """Pair endpoints under each leaf, and send one flow or two over its idle uplinks."""
        pairs: list[Pair] = []
        for leaves in self._islands:
            spare: list[list[int]] = []
            for leaf in leaves:
                inside = self._inside(leaf, turn)
                lends = lend and len(leaf) % 2 == 0 and turn not in _KEEPS_ALL.get(len(leaf), ())
                if len(leaves) > 1 and lends and len(inside) * 2 == len(leaf):
                    inside.remove(min(inside, key=lambda pair: self._lent[pair[0]] + self._lent[pair[1]]))
                pairs += inside
                spare.append(unpaired(leaf, inside))
                self._lent.update(spare[-1])
            pairs += self._join_spares([members for members in spare if members])
        return pairs

    def across_leaves(self, turn: int) -> list[Pair]:
        """Have whole leaves send to whole leaves, which loads their uplinks fully."""
        pairs: list[Pair] = []
        for leaves in self._islands:
            if len(leaves) > 1:
                scopes = self._scopes(leaves, turn)
                pairs += chain.from_iterable(self._across(scope, turn) for scope in scopes)
            elif self._is_assumed(leaves[0]):
                pairs += self._across_unknown_wiring(leaves[0], turn)
        return pairs

    def inside_domains(self, turn: int) -> list[Pair]:
        """Pair the GPUs of each node or NVLink domain, in the same way in all that are alike."""
        return [
            pair
            for domain in self._domains
            for pair in round_robin(domain, self._seed * LOCAL_PAIRINGS + turn)
        ]

    def _is_assumed(self, leaf: list[int]) -> bool:
        return self._leaf[leaf[0]] >= 0 and self._assumed[self._leaf[leaf[0]]]

    def _other_node(self, src: int, dst: int) -> bool:
        return self._node[src] != self._node[dst]

    def _other_leaf(self, src: int, dst: int) -> bool:
        return self._leaf[src] != self._leaf[dst] and self._node[src] != self._node[dst]

    def _shuffled(self, members: Sequence[int]) -> list[int]:
        return self._random.sample(members, len(members))

    def _arrange(self, leaf: list[int]) -> list[int]:
        return leaf if self._is_assumed(leaf) else self._shuffled(leaf)

    def _inside(self, leaf: list[int], turn: int) -> list[Pair]:
        if self._is_assumed(leaf):
            return self._neighbours(leaf, turn)
        nodes = split_by(leaf, self._node)
        if len(nodes) == len(leaf):
            return round_robin(leaf, turn)
        self._random.shuffle(nodes)
        return match_halves([e for node in nodes for e in self._shuffled(node)], self._other_node)

    def _neighbours(self, members: list[int], turn: int) -> list[Pair]:
        """Pair nearby nodes on the same rail: in unknown wiring they most likely share a leaf."""
        pairs: list[Pair] = []
        for rail in split_by(members, self._rail):
            if len(rail) < 2 * PAIRINGS_OF_EACH_KIND:
                pairs += round_robin(rail, self._seed + turn)
                continue
            gap = turn // 2 + 1
            start = (self._seed + turn % 2 * gap) % len(rail)
            ring = rail[start:] + rail[:start]
            pairs += [(ring[i], ring[i + gap]) for i in range(len(ring) - gap) if i // gap % 2 == 0]
        return pairs + match_halves(unpaired(members, pairs), self._other_node)

    def _across_unknown_wiring(self, members: list[int], turn: int) -> list[Pair]:
        nodes = split_by(members, self._node)
        if turn:  # the first pairing joins the two halves of the cluster as it is numbered
            self._random.shuffle(nodes)
        return match_halves([e for node in nodes for e in self._shuffled(node)], self._other_node)

    def _pods(self, leaves: list[list[int]], height: int) -> list[list[list[int]]]:
        """Group leaves by the tier above `height`; with none, they are all together."""
        if height >= len(self._groups):
            return [leaves]
        pods: dict[int, list[list[int]]] = {}
        for leaf in leaves:
            pods.setdefault(self._groups[height][leaf[0]], []).append(leaf)
        return list(pods.values())

    def _scopes(self, leaves: list[list[int]], turn: int) -> list[list[list[int]]]:
        """Return sets of blocks to pair among themselves. Every other turn stays inside the pods."""
        pods = self._pods(leaves, 1)
        if len(pods) == 1:
            return [leaves]
        if turn % 2 == 0:
            return [[list(chain.from_iterable(pod)) for pod in pods]]
        lonely = [pod[0] for pod in pods if len(pod) == 1]
        return [pod for pod in pods if len(pod) > 1] + [lonely]

    def _across(self, blocks: list[list[int]], turn: int) -> list[Pair]:
        """Line the blocks up, and have the first half of the line send to the second."""
        if len(blocks) < 2:
            return []
        line = [self._mixed(blocks[i]) for i in self._order(len(blocks), turn)]
        largest = max(line, key=len)
        others = [e for block in line if block is not largest for e in block]
        if len(largest) >= len(others):
            return match(largest, others, self._other_leaf)
        return match_halves(list(chain.from_iterable(line)), self._other_leaf)

    def _order(self, count: int, turn: int) -> list[int]:
        """Order blocks so that partners change, as does the one that the middle of the line splits."""
        pairs = round_robin(range(count), self._seed * PAIRINGS_OF_EACH_KIND + turn)
        middle = unpaired(range(count), pairs)
        return [first for first, _ in pairs] + middle + [second for _, second in pairs]

    def _mixed(self, block: list[int]) -> list[int]:
        return [e for leaf in split_by(block, self._leaf) for e in self._shuffled(leaf)]

    def _join_spares(self, spare: list[list[int]]) -> list[Pair]:
        """Pair what the leaves have to spare, each sending half and receiving half, within its pod."""
        pairs: list[Pair] = []
        left: list[list[int]] = []
        pods = self._pods(spare, 1)
        for pod in pods:
            # One leaf sends its single flows over the pod's own uplinks. A small pod offers too few partners.
            staying = self._random.sample(pod, len(pod) - 1) if len(pods) > 1 else pod
            joined = self._ring(staying) if len(pod) > 3 else []
            pairs += joined
            left += split_by(unpaired(chain.from_iterable(pod), joined), self._leaf)
        return pairs + self._ring(left)

    def _ring(self, leaves: list[list[int]]) -> list[Pair]:
        if len(leaves) < 2:
            return []
        line = [e for leaf in self._random.sample(leaves, len(leaves)) for e in leaf]
        receivers = line[1::2]
        shift = max(len(leaf) for leaf in leaves) // 2
        return match(line[::2], receivers[shift:] + receivers[:shift], self._other_leaf)
