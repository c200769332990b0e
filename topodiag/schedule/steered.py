"""Under ECMP: which connections to trace, and rounds in which source ports keep the flows apart.

Every endpoint traces a few connections, each to a new partner and from new ports. That finds every cable even
where the switches hash by address alone, and costs each rank the same at any size. Rounds are chosen from
those routes, as `routed.py` chooses them from the forwarding tables.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, highest
from topodiag.schedule.diagnose import Planner, diagnosis_rounds
from topodiag.schedule.rounds import LOCAL, ONE_WAY, Round
from topodiag.topology.fabric import NO_HOP, Fabric, rates_to_plan_by
from topodiag.topology.routes import links_of
from topodiag.topology.traced import TracedFabric, traced_fabric
from topodiag.topology.traceroutes import Traceroutes, route_keys

PORTS = range(61_000, 65_536)
"""RoCE can send from these, and Linux gives none of them to other sockets."""
WAVES = (2, 6, 8, 8)
"""The connections that each endpoint traces, until there are enough. The first only try the switches."""
ENOUGH_ROUTES = 5
"""Over each hop, for its rounds and for retests by new routes."""
ROUNDS_ACROSS, ROUNDS_INSIDE = 12, 4

Ends = tuple[int, ...]
_LOSING_ROUNDS = 4
"""Only this many cross the hops that swallowed their probes, since each then waits out a deadline."""
_ROUNDING = 1.001
_STAGES = 16


def probe_waves(fabric: Fabric, endpoints: Sequence[int], seed: int) -> Iterator[Traceroutes]:
    """Yield the routes to trace, each with its reverse. The first wave has some twice."""
    planner, ports = Planner(fabric, endpoints, seed), iter(Random(seed).sample(PORTS, 128))
    # A planner's odd turns stay inside the pods, and the cables above them need twice as many.
    turns = (turn for turn in range(2 * sum(WAVES)) if turn % 4 != 3)
    for number, size in enumerate(WAVES):
        pairings = [planner.across_leaves(next(turns)) for _ in range(size)]
        if number == 1 and fabric.assumed[fabric.leaf_of].any():  # these show who shares a leaf
            pairings += [planner.inside_leaves(turn) for turn in range(4)]
        blocks = []
        for pairs in pairings:
            ends = np.array(pairs, np.int32).reshape(-1, 2)
            there = np.column_stack([ends, np.tile([next(ports), next(ports)], (len(ends), 1))])
            blocks.append(np.r_[there, there[:, [1, 0, 3, 2]]])
        src, dst, port, peer_port = np.concatenate(blocks + blocks[: number == 0]).T
        yield Traceroutes(src, dst, port, peer_port, _lengths(fabric, src, dst))


def has_enough_routes(fabric: Fabric, traces: Traceroutes) -> bool:
    """Tell whether more probes would add nothing."""
    traced = traced_fabric(fabric, (traces,))
    n_routes = traced.n_routes[traced.n_routes > 0]
    return bool(len(n_routes) and n_routes.min() >= ENOUGH_ROUTES and traced.complete)


def _lengths(fabric: Fabric, src: Ints, dst: Ints) -> Ints:
    """Return how many switches the topology has on each route; 0 if it does not say."""
    links, leaf = links_of(fabric), fabric.leaf_of - fabric.n_endpoints
    if fabric.assumed.any() or not links.paths:
        return np.zeros(len(src), np.int32)
    return links.paths.hops(links.group_of[leaf[src]], links.group_of[leaf[dst]]).astype(np.int32) + 1


def steered_rounds(fabric: TracedFabric, endpoints: Sequence[int], seed: int) -> list[Round]:
    """Plan a diagnosis in which each round fills the cables that have been filled least."""
    members, rng = np.array(endpoints, int), np.random.default_rng(seed)
    filled, across = np.zeros(fabric.n_hops), []
    for number in range(ROUNDS_ACROSS):
        own = SteeredRound(fabric, members, rng)
        # Those with the fewest routes have the fewest chances.
        need = 8.0 ** -(filled - filled[fabric.n_routes > 0].min()) / np.sqrt(fabric.n_routes.clip(1))
        # Flows that are lost in rounds of their own, or in several in a row, would pass for an outage.
        if losing := number % (ROUNDS_ACROSS // _LOSING_ROUNDS) == 1 and bool(fabric.silent.any()):
            own.fill(np.flatnonzero(fabric.silent))
        own.fill_by_need(need * ~fabric.silent, avoid=fabric.silent)
        filled += own.full
        across.append(Round(ONE_WAY, tuple(own.pairs), "spine", source_ports=own.pairs, likely_lost=losing))
    inside, local = _off_the_uplinks(fabric, endpoints, seed)
    # The kinds alternate, so that a part which fails half-way is still seen in both.
    half, some = len(across) // 2, ROUNDS_INSIDE // 2
    rounds = [*inside[:some], *across[:half], *inside[some:], *across[half:], *local]
    return [round_ for round_ in rounds if round_.groups]


def _any_ports(fabric: TracedFabric) -> tuple[int, int]:
    """Return ports for a pair under one leaf. It is steered too, as that decides its queue pairs."""
    return int(fabric.traces.port[0]), int(fabric.traces.peer_port[0])


def _off_the_uplinks(
    fabric: TracedFabric, endpoints: Sequence[int], seed: int
) -> tuple[list[Round], list[Round]]:
    """Return a diagnosis's first rounds under the leaves, and those inside the nodes."""
    placed = [end for end in endpoints if fabric.leaf_of[end] >= 0]
    rounds, leaf = diagnosis_rounds(fabric.without_tables, placed, seed), fabric.leaf_of.tolist()
    pairings = ([p for p in own.groups if leaf[p[0]] == leaf[p[1]]] for own in rounds if own.role == "leaf")
    inside = [
        Round(ONE_WAY, tuple(pairs), "leaf", source_ports=dict.fromkeys(pairs, _any_ports(fabric)))
        for pairs in pairings
    ]
    return inside[:ROUNDS_INSIDE], [round_ for round_ in rounds if round_.profile == LOCAL]


class SteeredRound:
    """The pairs so far with their source ports, and what they ask of each hop. No endpoint is in two."""

    def __init__(self, fabric: TracedFabric, members: Ints, rng: np.random.Generator, overbooking: int = 1):
        """With an `overbooking` of 2, each cable is asked for up to twice its rate."""
        self._fabric, self._rng, traces = fabric, rng, fabric.traces
        speed, line = rates_to_plan_by(fabric)
        self._speed, self._least = speed, float(line[members].min(initial=np.inf))
        # Flows on cables that look alike may or may not meet, which would show nothing.
        room = speed * np.where(np.tile(fabric.wiring.bundled, 2), 1, overbooking) * _ROUNDING
        self._room: Floats = np.append(room, np.inf)
        self._asked = np.zeros(len(self._room))
        self._free = np.zeros(fabric.n_endpoints, bool)
        self._free[members] = True
        self._src, self._dst, self._hops, self._line = traces.src, traces.dst, fabric.hops, line
        self.pairs: dict[Ends, tuple[int, int]] = {}

    @property
    def full(self) -> Bools:
        """Tell which hops have no room for another flow."""
        return np.asarray(self._asked[:-1] + np.minimum(self._least, self._speed) > self._room[:-1])

    def fill(self, wanted: Ints, avoid: Bools | None = None) -> None:
        """Fill as many of some hops as will go, the first ones first, by routes that keep off `avoid`."""
        need = np.zeros(self._fabric.n_hops)
        need[wanted] = np.linspace(2, 1, len(wanted))
        self.fill_by_need(need, self._fabric.silent if avoid is None else avoid | self._fabric.silent)

    def overbook(self, hops: Ints) -> None:
        """Fill some hops, by routes that keep off all the others."""
        fabric, others = self._fabric, np.ones(self._fabric.n_hops, bool)
        others[hops] = False
        self.fill(hops[~(fabric.silent | np.tile(fabric.wiring.bundled, 2))[hops]], avoid=others)

    def fill_by_need(self, need: Floats, avoid: Bools) -> None:
        """Add the routes whose hops are most needed. One may cross a hop to `avoid` only for its own sake.

        Those with one such hop come first, and then those with two, as into a switch and out of it.
        """
        rows = self._fabric.usable
        hops, wanted, avoid = self._hops[rows], np.append(need > 0, False), np.append(avoid, False)
        n_avoided = avoid[hops].sum(axis=1)
        keep = wanted[hops].any(axis=1) & (n_avoided == (avoid & wanted)[hops].sum(axis=1))
        # A route through a dead switch is silent from there on.
        keep &= (n_avoided <= 2) | np.append(self._fabric.silent, False)[hops].any(axis=1)
        order = np.argsort(-need, kind="stable")[: np.count_nonzero(need)]
        # Where a cable takes several flows, endpoints would run out with all of them half full.
        stages = np.array_split(order, _STAGES) if self._room[:-1].max() >= 2 * self._least else []
        for own in (rows[keep & (n_avoided <= 1)], rows[keep & (n_avoided > 1)]):
            for some in stages:
                now = np.zeros(len(wanted))
                now[some] = need[some]
                self._add_best(own[now[self._hops[own]].any(axis=1)], now)
            self._add_best(own, np.append(need, 0))

    def add_pairs(self, pairs: Iterable[Ends], ports: Mapping[Ends, int]) -> list[Ends]:
        """Add pairs from these ports or else by any route. Return those that have one, and did not fit."""
        fabric, left = self._fabric, []
        usable = fabric.usable[np.argsort(fabric.traces.keys[fabric.usable])]
        keys, silent = fabric.traces.keys[usable], np.append(fabric.silent, False)
        for pair in pairs:
            if fabric.leaf_of[pair[0]] == fabric.leaf_of[pair[1]]:
                if self._free[list(pair)].all():
                    self._free[list(pair)], self.pairs[pair] = False, _any_ports(fabric)
                continue
            first = int(route_keys(np.array(pair[0]), np.array(pair[1]), ports.get(pair, 0)))
            rows = usable[slice(*np.searchsorted(keys, [first, first + (1 if pair in ports else 2**16)]))]
            rows = rows if pair in ports else rows[~silent[self._hops[rows]].any(axis=1)]
            self._take(self._rng.permutation(self._fitting(rows))[:1])
            left += [pair] if len(rows) and pair not in self.pairs else []
        return left

    def _demand(self, rows: Ints) -> Floats:
        slowest = np.append(self._speed, np.inf)[self._hops[rows]].min(axis=1)
        return np.asarray(np.min([self._line[self._src[rows]], self._line[self._dst[rows]], slowest], axis=0))

    def _fitting(self, rows: Ints) -> Ints:
        rows = rows[self._free[self._src[rows]] & self._free[self._dst[rows]]]
        return np.asarray(
            rows[(self._room - self._asked)[self._hops[rows]].min(axis=1) >= self._demand(rows)]
        )

    def _add_best(self, rows: Ints, need: Floats) -> None:
        """Add, over and over, every route that beats all those with which it shares a hop or an endpoint."""
        n_hops = self._fabric.n_hops
        while len(rows := self._fitting(rows)):
            hops = self._hops[rows]
            score = need[hops].sum(axis=1) * (1 + self._rng.random(len(rows)) / 100)
            shared = np.column_stack([hops, n_hops + self._src[rows], n_hops + self._dst[rows]])
            used = shared != NO_HOP
            scores = np.broadcast_to(score[:, None], shared.shape)
            best = highest(shared[used], scores[used], n_hops + len(self._free))
            self._take(rows[((scores == best[shared]) | ~used).all(axis=1)])

    def _take(self, rows: Ints) -> None:
        traces, src, dst = self._fabric.traces, self._src[rows], self._dst[rows]
        self._asked[self._hops[rows]] += self._demand(rows)[:, None]
        self._free[src] = self._free[dst] = False
        ports = zip(traces.port[rows].tolist(), traces.peer_port[rows].tolist(), strict=True)
        self.pairs.update(zip(zip(src.tolist(), dst.tolist(), strict=True), ports, strict=True))
