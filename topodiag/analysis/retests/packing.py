"""Fit many retests into few rounds, each alone on its links."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from topodiag.analysis.diagnosis.sharing import LIGHT_LOAD
from topodiag.schedule.diagnose_matching import Pair
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import links_of, route


def pack(
    fabric: Fabric,
    pairs: Sequence[Pair],
    max_rounds: int,
    exchange: bool,
    blind_room: int,
    solo: Collection[int],
    apart: Collection[Pair],
) -> tuple[list[list[Pair]], list[bool]]:
    """Return rounds in which no two flows can slow each other, and whether each pair found room.

    Links of unknown capacity give no such promise. On those `blind_room` flows may run together, and what
    they read tells whether they collided. The nodes in `solo` get one flow at a time, and so do the leaves
    of the pairs in `apart`, in case those are not cabled as described. Those pairs take the last rounds,
    away from the flows that they may then have collided with.
    """
    used: list[Counter[int]] = [Counter() for _ in range(max_rounds)]
    rounds: list[list[Pair]] = [[] for _ in range(max_rounds)]
    undescribed = links_of(fabric).first_undescribed
    placed, node_of = [], fabric.node_of.tolist()
    for pair, needs in zip(pairs, _trunks_needed(fabric, pairs, exchange, blind_room), strict=True):
        for end in pair:
            needs[-1 - node_of[end] if node_of[end] in solo else end] = 1
        if pair in apart and not fabric.assumed[leaf := int(fabric.leaf_of[pair[0]])]:
            needs[-1 - len(node_of) - leaf] = 1
        free = (n for n, taken in enumerate(used) if all(taken[link] < room for link, room in needs.items()))
        # Pairs that collided lie together in the list, and are dealt round so as not to meet again.
        number = (
            min(free, key=lambda n: len(rounds[n]), default=None)
            if max(needs) >= undescribed
            else (max if pair in apart else min)(free, default=None)
        )
        placed.append(number is not None)
        if number is not None:
            used[number].update(needs.keys())
            rounds[number].append(pair)
    return [pairs for pairs in rounds if pairs], placed


def _trunks_needed(
    fabric: Fabric, pairs: Sequence[Pair], exchange: bool, blind_room: int
) -> list[dict[int, int]]:
    """Return the trunks of each pair, with how many such flows each has room for."""
    links, needs = links_of(fabric), [dict[int, int]() for _ in pairs]
    src, dst = np.array(pairs, np.int64).reshape(-1, 2).T
    line = np.minimum(fabric.line_gbytes_per_s[src], fabric.line_gbytes_per_s[dst])
    free = LIGHT_LOAD * links.gbytes_per_s if fabric.topology.routing == "adaptive" else links.slowest_cable
    for routes in [route(fabric, src, dst), *([route(fabric, dst, src)] if exchange else [])]:
        keep = (routes.link >= links.first_trunk) & (fabric.node_of[src] != fabric.node_of[dst])[routes.flow]
        flow, link = routes.flow[keep], routes.link[keep]
        room = np.nan_to_num(1.001 * free[link] / line[flow], nan=blind_room).astype(int).clip(1)
        for pair, trunk, flows in zip(flow.tolist(), link.tolist(), room.tolist(), strict=True):
            needs[pair][trunk] = flows
    return needs
