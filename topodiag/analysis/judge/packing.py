"""Fit many retests into few rounds, each alone on its links."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from topodiag.analysis.judge.sharing import undescribed
from topodiag.schedule.diagnose_matching import Pair
from topodiag.topology.fabric import Fabric
from topodiag.topology.tiers import tiers_of


class Packer:
    """Rounds in which no two flows can slow each other.

    Undescribed wiring gives no such promise. There `unknown_room` flows may run together, and what they
    read tells whether they collided.
    """

    def __init__(
        self, fabric: Fabric, max_rounds: int, exchange: bool, local: bool, unknown_room: int
    ) -> None:
        self._fabric, self._exchange, self._local = fabric, exchange, local
        self._unknown_room = unknown_room
        self._tiers = tiers_of(fabric)
        self._used: list[Counter[Hashable]] = [Counter() for _ in range(max_rounds)]
        self._rounds: list[list[Pair]] = [[] for _ in range(max_rounds)]

    @property
    def rounds(self) -> list[list[Pair]]:
        """Return the rounds that hold any pair."""
        return [pairs for pairs in self._rounds if pairs]

    def add(self, pair: Pair) -> bool:
        """Put a pair into the first round that has room for it, and tell whether one had."""
        needs = self._needs(*pair)
        for used, pairs in zip(self._used, self._rounds, strict=True):
            if all(used[resource] < room for resource, room in needs.items()):
                used.update(needs.keys())
                pairs.append(pair)
                return True
        return False

    def _needs(self, src: int, dst: int) -> dict[Hashable, int]:
        """Return what a pair uses, and how many flows each of those has room for."""
        fabric = self._fabric
        if self._local:  # pairs of one node may share a PCIe link
            return {int(fabric.node_of[end]): 1 for end in (src, dst)}
        needs: dict[Hashable, int] = {src: 1, dst: 1}
        line = min(fabric.line_gbytes_per_s[src], fabric.line_gbytes_per_s[dst])
        for tier in self._tiers:
            groups = int(tier.group_of[src]), int(tier.group_of[dst])
            if groups[0] == groups[1]:
                continue
            for way, group in enumerate(groups):
                hashed = 1 if fabric.topology.routing == "adaptive" else max(1, tier.n_uplinks[group])
                room = np.nan_to_num(1.001 * tier.gbytes_per_s[group] / hashed / line)
                needs[tier.height, group, 0 if self._exchange else way] = max(1, int(room))
        if undescribed(fabric, np.array([src]), np.array([dst]))[0]:
            needs["unknown", int(fabric.island_of[src])] = self._unknown_room
        return needs
