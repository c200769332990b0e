"""The rates that flows get from a fabric's cables, before any noise: routing, and max-min fair sharing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, lowest, mix
from topodiag.simulate.faults import Health
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import UNREACHABLE, Choices, Paths, alike_switches, expand_ranges


class Loads(NamedTuple):
    """A row for each link that a flow uses, with the part of the flow's traffic that goes there."""

    flow: Ints
    link: Ints
    part: Floats


def fair_rates(n_flows: int, loads: Loads, capacity: Floats) -> Floats:
    """Raise all flows together, and stop each when one of its links is full. A flow with no link gets 0."""
    rate = np.zeros(n_flows)
    carries = loads.part > 0
    flow, part = loads.flow[carries], loads.part[carries]
    used, link = np.unique(loads.link[carries], return_inverse=True)
    left = capacity[used].astype(float)
    while len(flow):
        level = left[link] / np.bincount(link, part, len(left))[link]
        bound = np.full(n_flows, np.inf)
        np.minimum.at(bound, flow, level)
        # Every link whose flows are held back nowhere else fills in the same pass, which keeps passes few.
        waits = np.zeros(len(left), bool)
        waits[link[bound[flow] < level * (1 - 1e-9)]] = True
        stops = np.zeros(n_flows, bool)
        stops[flow[~waits[link]]] = True
        rate[stops] = bound[stops]
        done = stops[flow]
        left = np.maximum(left - np.bincount(link[done], part[done] * rate[flow[done]], len(left)), 0)
        flow, link, part = flow[~done], link[~done], part[~done]
    return rate


ROUTINGS = ("adaptive", "ecmp", "ecmp-pair", "static")
"""`ecmp` hashes each queue pair, `ecmp-pair` only its two addresses; `static` goes by destination."""
TABLES = "tables"
"""The routing of switches that follow the topology's forwarding tables."""


class Trunks(NamedTuple):
    """The directed links between switches."""

    tail: Ints
    head: Ints
    gbytes_per_s: Floats


class Legs(NamedTuple):
    """Traffic on its way from switch to switch: a part of a flow, and the number that steers it."""

    flow: Ints
    at: Ints
    target: Ints
    part: Floats
    steer: Ints

    def take(self, rows: Ints) -> "Legs":
        """Return some of the rows."""
        return Legs(self.flow[rows], self.at[rows], self.target[rows], self.part[rows], self.steer[rows])

    def unfinished(self) -> "Legs":
        """Return those that have yet to arrive."""
        return self.take(np.flatnonzero(self.at != self.target))


class SinglePath:
    """Each leg takes one link at each switch: by a hash, or by its destination modulo the choices."""

    def __init__(self, tier: Ints, trunks: Trunks, leaves: Ints, hashed: bool) -> None:
        self.paths = Paths(len(tier), trunks.tail, trunks.head, leaves)
        self.place_of: Ints = np.arange(len(tier))
        self.gbytes_per_s = trunks.gbytes_per_s
        self._stride = None if hashed else _strides(tier, trunks)

    def loads(self, legs: Legs) -> Iterator[Loads]:
        """Yield each hop's loads."""
        while len((legs := legs.unfinished()).flow):
            link = self.next_link(legs.at, legs.target, legs.steer)
            yield Loads(legs.flow, link, legs.part)
            legs = legs._replace(at=self.paths.head[link])

    def next_link(self, at: Ints, target: Ints, steer: Ints) -> Ints:
        """Return the link that each switch chooses."""
        return self.choose(self.paths.next_links(at, target), at, steer)

    def choose(self, choices: Choices, at: Ints, steer: Ints) -> Ints:
        """Return the link that each switch takes, of those that lead nearer."""
        start, count, links = choices
        pick = mix(steer, at) if self._stride is None else steer // self._stride[at]
        return np.asarray(links[start + pick % count])


def _strides(tier: Ints, trunks: Trunks) -> Ints:
    """Return how far apart the destinations that reach each switch are, as in a fat tree's d-mod-k."""
    up = tier[trunks.head] > tier[trunks.tail]
    tails = np.unique(trunks.tail[up].astype(np.int64) * len(tier) + trunks.head[up]) // len(tier)
    fan_out = np.ones(tier.max(initial=0) + 1, np.int64)
    np.maximum.at(fan_out, tier[tails], np.bincount(tails)[tails])
    return np.asarray(np.cumprod(fan_out)[np.maximum(tier - 1, 0)])


class Adaptive:
    """Traffic spreads over all shortest paths.

    Switches that no leaf can tell apart, such as a pod's spines, act as one, and the cables between two such
    places act as one link. Where several paths remain, traffic splits in proportion to their capacity.
    """

    def __init__(self, tier: Ints, trunks: Trunks, leaves: Ints) -> None:
        self.place_of = alike_switches(len(tier), trunks.tail, trunks.head, leaves)
        places = int(self.place_of.max(initial=0)) + 1
        ends = self.place_of[trunks.tail] * places + self.place_of[trunks.head]
        pools, pool_of = np.unique(ends, return_inverse=True)
        self.gbytes_per_s: Floats = np.bincount(pool_of, trunks.gbytes_per_s).astype(float)
        self.paths = Paths(places, pools // places, pools % places, self.place_of[leaves])

    def loads(self, legs: Legs) -> Iterator[Loads]:
        """Yield each hop's loads."""
        while len((legs := legs.unfinished()).flow):
            leg, link = self.paths.next_links(legs.at, legs.target).all()
            moved = legs.take(leg)._replace(at=self.paths.head[link])
            if len(leg) > len(legs.flow):
                room = np.minimum(self.gbytes_per_s[link], self._room_beyond(moved)) + 1e-300
                moved = moved._replace(part=moved.part * (room / np.bincount(leg, room)[leg]))
            yield Loads(moved.flow, link, np.where(moved.part > 1e-100, moved.part, 0))
            legs = self._merged(moved)

    def _room_beyond(self, legs: Legs) -> Floats:
        leg, link = self.paths.next_links(legs.at, legs.target).all()
        return np.where(
            legs.at == legs.target, np.inf, np.bincount(leg, self.gbytes_per_s[link], len(legs.at))
        )

    def _merged(self, legs: Legs) -> Legs:
        """Join the parts of a flow that meet again, or a mesh would multiply them at every hop."""
        places = len(self.place_of)
        whereabouts = (legs.flow * places + legs.at) * places + legs.target
        _, first, same_as = np.unique(whereabouts, return_index=True, return_inverse=True)
        return legs.take(first)._replace(part=np.bincount(same_as, legs.part).astype(float))


DEFAULT_GBYTES_PER_S = 50.0


class Network:
    """Directed links: each endpoint's way to and from each of its switches, then those between switches."""

    def __init__(self, fabric: Fabric, health: Health, routing: str) -> None:
        first_switch, speed = fabric.n_endpoints, cable_speeds(fabric)
        linked = np.tile(health.linked, 2)
        near = np.r_[fabric.cable_a, fabric.cable_b][linked].astype(np.int64)
        far = np.r_[fabric.cable_b, fabric.cable_a][linked].astype(np.int64)
        out = np.r_[speed * health.a_to_b, speed * health.b_to_a][linked]
        back = np.r_[speed * health.b_to_a, speed * health.a_to_b][linked]

        # Two endpoints that are cabled to each other get a switch of their own in the middle.
        direct = np.maximum(near, far) < first_switch
        couples, couple = np.unique(
            (np.minimum(near, far) * first_switch + np.maximum(near, far))[direct], return_inverse=True
        )
        far[direct] = len(fabric.names) + couple
        tier = np.r_[fabric.tier[first_switch:], np.ones(len(couples) + 1, int)]

        host = near < first_switch
        ports, port = np.unique(near[host] * len(tier) + far[host] - first_switch, return_inverse=True)
        owner, leaf = np.divmod(ports, len(tier))
        trunk = np.minimum(near, far) >= first_switch
        trunks = Trunks(near[trunk] - first_switch, far[trunk] - first_switch, out[trunk])
        self._router = (
            Adaptive(tier, trunks, leaf)
            if routing == "adaptive"
            else SinglePath(tier, trunks, leaf, routing != "static")
        )
        self._port_count = np.bincount(owner, minlength=first_switch)
        self._first_port = np.cumsum(self._port_count) - self._port_count
        self._place = self._router.place_of[leaf]
        self._line = np.bincount(port, np.tile(speed, 2)[linked][host])
        # Subnet managers number the hosts leaf by leaf, which spreads a leaf's hosts over its uplinks.
        self._address = np.argsort(np.argsort(leaf, kind="stable")) if routing == "static" else None
        self._capacity = np.r_[np.bincount(port, out[host]), np.bincount(port, back[host])]
        self.n_trunks = len(self._router.gbytes_per_s)
        self._hop = np.flatnonzero(linked)[trunk]

    def paths(self, src: Ints, dst: Ints, hashes: Ints) -> tuple[Ints, Bools]:
        """Return the hops between switches that single packets take, and whether each gets to the far leaf.

        A row ends in -1. It is for endpoints with one cable, and for any routing but `adaptive`.
        """
        flow, out, into = self._ports(src, dst)
        steer = hashes[flow] if self._address is None else self._address[into]
        columns = [np.full(len(src), -1)]
        for hop in self._router.loads(Legs(flow, self._place[out], self._place[into], 1.0 + 0 * flow, steer)):
            columns[-1][hop.flow] = self._hop[hop.link]
            columns.append(np.full(len(src), -1))
        return np.column_stack(columns), np.bincount(flow, minlength=len(src)) > 0

    def rates(self, src: Ints, dst: Ints, hashes: Ints, free: Floats | float = 1) -> tuple[Floats, Bools]:
        """Return the GB/s of flows that run at the same time, and whether each has a path.

        `free` is the share of each link between switches that other jobs leave.
        """
        flow, out, into = self._ports(src, dst)
        line = np.minimum(self._line[out], self._line[into])
        part = line / np.bincount(flow, line)[flow]
        steer = hashes[flow] if self._address is None else self._address[into]
        hops = self._router.loads(Legs(flow, self._place[out], self._place[into], part, steer))
        n_ports = len(self._place)
        loads = [Loads(flow, out, part), Loads(flow, n_ports + into, part)]
        loads += [hop._replace(link=2 * n_ports + hop.link) for hop in hops]
        capacity = np.r_[self._capacity, self._router.gbytes_per_s * free]
        rates = fair_rates(len(src), Loads(*map(np.concatenate, zip(*loads, strict=True))), capacity)
        return rates, np.bincount(flow, minlength=len(src)) > 0

    def rates_over_queue_pairs(
        self, src: Ints, dst: Ints, queue_pairs: Ints, hashes: Ints, free: Floats | float = 1
    ) -> tuple[Floats, Bools]:
        """Return the same for flows that are split evenly over queue pairs, and end with the slowest.

        Each queue pair has a hash of its own, and competes for its links like a whole flow.
        """
        count = np.maximum(queue_pairs // np.maximum(self._port_count[src], 1), 1)  # on each port
        flow, number = expand_ranges(np.zeros(len(src), int), count)
        own_hashes = np.where(number > 0, mix(hashes[flow], number), hashes[flow])
        rates, joined = self.rates(src[flow], dst[flow], own_hashes, free)
        return count * lowest(flow, rates, len(src)), joined[number == 0]

    def _ports(self, src: Ints, dst: Ints) -> tuple[Ints, Ints, Ints]:
        """Join each of a sender's ports to the receiver's nearest; return flow, port out and port in."""
        flow, out = expand_ranges(self._first_port[src], self._port_count[src])
        way, into = expand_ranges(self._first_port[dst[flow]], self._port_count[dst[flow]])
        hops = self._router.paths.hops(self._place[out[way]], self._place[into])
        fewest = np.full(len(out), UNREACHABLE - 1)
        np.minimum.at(fewest, way, hops)
        nearest = hops == fewest[way]
        return flow[way[nearest]], out[way[nearest]], into[nearest]


def cable_speeds(fabric: Fabric) -> Floats:
    """Return each cable's GB/s. Where uplinks have none, they are just enough for what lies below them."""
    speed = fabric.cable_gbytes_per_s.copy()
    a_is_lower = fabric.tier[fabric.cable_a] <= fabric.tier[fabric.cable_b]
    lower = np.where(a_is_lower, fabric.cable_a, fabric.cable_b)
    upper = np.where(a_is_lower, fabric.cable_b, fabric.cable_a)
    for tier in range(1, fabric.tier.max(initial=0) + 1):
        below = fabric.tier[lower] < tier
        speed[below & np.isnan(speed)] = DEFAULT_GBYTES_PER_S
        offered = np.bincount(upper[below], speed[below], len(fabric.names))
        unknown = (fabric.tier[lower] == tier) & np.isnan(speed)
        speed[unknown] = offered[lower[unknown]] / np.bincount(lower)[lower[unknown]]
    return np.nan_to_num(speed, nan=DEFAULT_GBYTES_PER_S)
