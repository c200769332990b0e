"""The rates that flows get from a fabric's cables, before any noise."""

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, lowest, mix
from topodiag.simulate.faults import Health
from topodiag.simulate.routing import Adaptive, Legs, SinglePath, Trunks
from topodiag.simulate.sharing import Loads, fair_rates
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import UNREACHABLE, spread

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
        flow, number = spread(np.zeros(len(src), int), count)
        own_hashes = np.where(number > 0, mix(hashes[flow], number), hashes[flow])
        rates, joined = self.rates(src[flow], dst[flow], own_hashes, free)
        return count * lowest(flow, rates, len(src)), joined[number == 0]

    def _ports(self, src: Ints, dst: Ints) -> tuple[Ints, Ints, Ints]:
        """Join each of a sender's ports to the receiver's nearest; return flow, port out and port in."""
        flow, out = spread(self._first_port[src], self._port_count[src])
        way, into = spread(self._first_port[dst[flow]], self._port_count[dst[flow]])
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
