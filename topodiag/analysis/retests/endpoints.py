"""Retests of endpoints: healthy partners for them, and rounds in which no two flows can slow each other."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.diagnose import Diagnosis
from topodiag.analysis.diagnosis.flows import LIGHT_LOAD
from topodiag.arrays import Bools, Ints
from topodiag.schedule.diagnose import Planner
from topodiag.schedule.matching import Pair, split_by
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import links_of, route

_SEARCH = 64


class GoodPartners:
    """Hands out good endpoints in turn."""

    def __init__(self, fabric: Fabric, good: Bools, local: bool, turn: int) -> None:
        members = np.flatnonzero(good).tolist()
        self._node: list[int] = fabric.node_of.tolist()
        self._line: list[float] = np.nan_to_num(fabric.line_gbytes_per_s).tolist()
        self._local, self._turn = local, turn
        leaf = np.where(fabric.leaf_of < 0, -1 - fabric.island_of, fabric.leaf_of)
        near: list[Ints] = [fabric.domain_of] if local else [leaf, fabric.island_of]
        self._places: list[list[int]] = [place.tolist() for place in near]
        self._pools = [{place[pool[0]]: pool for pool in split_by(members, place)} for place in self._places]

    def choose(self, suspect: int, count: int) -> list[int]:
        """Return different partners: as fast as the suspect, and from its own leaf, where it can."""
        found = list(islice(self._candidates(suspect), 2 * _SEARCH))
        return sorted(dict.fromkeys(found), key=lambda end: self._line[end] < self._line[suspect])[:count]

    def _candidates(self, suspect: int) -> Iterator[int]:
        self._turn += 2
        for place, pools in zip(self._places, self._pools, strict=True):
            pool = pools.get(place[suspect], [])
            for step in range(min(len(pool), _SEARCH)):
                partner = pool[(self._turn + step) % len(pool)]
                if partner != suspect and (self._local or self._node[partner] != self._node[suspect]):
                    yield partner


class Ends:
    """What a bisection's flows across the network have shown of each endpoint so far."""

    def __init__(self, diagnosis: Diagnosis, network: Bools) -> None:
        self._diagnosis, self._fabric, seen = diagnosis, diagnosis.fabric, diagnosis.seen
        size, on_a_link = self._fabric.n_endpoints, network & np.isfinite(seen.healthy) & ~seen.dead
        at_full_rate = on_a_link & ~seen.under & (seen.fair > tuning.NOMINAL * seen.healthy)
        self._cleared = seen.sides(at_full_rate, size)
        """By direction and endpoint."""
        # Lost transfers have retests of their own, each of which may cost a deadline.
        self._working = seen.sides(on_a_link, size).all(axis=0) & ~seen.sides(network & seen.dead, size).any(
            axis=0
        )
        self._slow = seen.sides(on_a_link & seen.under & ~seen.may_have_collided, size)
        self._tried_one_way = seen.sides(on_a_link & ~seen.exchange, size)

    def screen(self) -> list[Pair]:
        """Return a pairing inside the leaves, if shared links kept some endpoints from showing their rate."""
        if not (self._working & ~self._cleared & ~self._slow).any():
            return []
        return Planner(self._fabric, np.flatnonzero(self._working).tolist(), 1).inside_leaves(0, lend=False)

    def with_good_partners(self, turn: int) -> list[Pair]:
        """Return one-way flows for each side of an endpoint that is neither cleared nor confirmed slow."""
        suspect = self._working & ~self._cleared
        for fault in self._diagnosis.faults:
            if fault.confirmed or (fault.kind == "cluster" and not fault.cause):
                suspect[:, fault.endpoints] &= ~self._tried_one_way[:, fault.endpoints] & bool(fault.cause)
        good = self._working & self._cleared[0] & self._cleared[1]
        partners = GoodPartners(self._fabric, good, False, turn)
        # One flow clears most ends. It takes two more to confirm the rest, if the first was not enough.
        tries = np.where(self._tried_one_way & self._slow, 2, 1)
        ways, ends = np.nonzero(suspect)
        order = np.argsort(~self._slow[ways, ends], kind="stable")
        return [
            (partner, end) if way else (end, partner)
            for way, end in zip(ways[order].tolist(), ends[order].tolist(), strict=True)
            for partner in partners.choose(end, int(tries[way, end]))
        ]


def pack(
    fabric: Fabric,
    pairs: Sequence[Pair],
    max_rounds: int,
    exchange: bool,
    blind_room: int,
    one_at_a_time: Collection[int],
    apart: Collection[Pair],
) -> tuple[list[list[Pair]], list[bool]]:
    """Return rounds in which no two flows can slow each other, and whether each pair found room.

    Links of unknown capacity give no such promise. On those `blind_room` flows may run together, and what
    they read tells whether they collided. The nodes in `one_at_a_time` get one flow a round, and so do the
    leaves of the pairs in `apart`, in case those are not cabled as described. Those pairs take the last
    rounds, away from the flows that they may then have collided with.
    """
    used: list[Counter[int]] = [Counter() for _ in range(max_rounds)]
    rounds: list[list[Pair]] = [[] for _ in range(max_rounds)]
    undescribed = links_of(fabric).first_undescribed
    placed, node_of = [], fabric.node_of.tolist()
    for pair, needs in zip(pairs, _trunks_needed(fabric, pairs, exchange, blind_room), strict=True):
        for end in pair:
            needs[-1 - node_of[end] if node_of[end] in one_at_a_time else end] = 1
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
