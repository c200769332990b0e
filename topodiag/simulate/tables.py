"""Forwarding tables for a modelled fabric, and the rates of flows that follow tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from topodiag.arrays import Bools, Floats, Ints
from topodiag.errors import InputError
from topodiag.simulate.faults import Health
from topodiag.simulate.network import Loads, SinglePath, Trunks, cable_speeds, fair_rates
from topodiag.topology.fabric import NO_HOP, Fabric, Forwarding, hops_by_port, port_number
from topodiag.topology.model import Topology
from topodiag.topology.routes import Choices
from topodiag.topology.tables import NO_ROUTE, Tables

MAX_LIDS = 0xBFFF
"""The addresses of one InfiniBand subnet."""


def with_port_numbers(topology: Topology) -> Topology:
    """Number each switch's ports in the order of its cables, unless they all have numbers."""
    switches = {switch.name for switch in topology.switches}
    ends = (end for c in topology.cables for end in ((c.a, c.a_port), (c.b, c.b_port)))
    if all(port_number(port) != NO_ROUTE for name, port in ends if name in switches):
        return topology
    used = Counter[str]()

    def number(name: str, port: str | None) -> str | None:
        used[name] += 1
        return str(used[name]) if name in switches else port

    cables = (replace(c, a_port=number(c.a, c.a_port), b_port=number(c.b, c.b_port)) for c in topology.cables)
    return replace(topology, cables=tuple(cables))


def make_tables(fabric: Fabric, linked: Bools) -> Tables:
    """Route by destination over the cables that have a link, as the simulator's `static` routing does."""
    n, topology = fabric.n_endpoints, fabric.topology
    tail, head = np.r_[fabric.cable_a, fabric.cable_b] - n, np.r_[fabric.cable_b, fabric.cable_a] - n
    by_port, port_of = hops_by_port(fabric), np.full(len(tail), NO_ROUTE, np.uint8)
    port_of[by_port[by_port != NO_HOP]] = np.nonzero(by_port != NO_HOP)[1]
    up = np.tile(linked, 2) & (tail >= 0)
    if len(fabric.names) > MAX_LIDS or (port_of[up] == NO_ROUTE).any():
        problem = f"one subnet has at most {MAX_LIDS:,} endpoints and switches, of {NO_ROUTE - 1} ports each"
        raise InputError(problem, "simulate a smaller fabric, or another routing")
    down, trunk = np.flatnonzero(up & (head < 0)), np.flatnonzero(up & (head >= 0))
    down = down[np.lexsort((head[down], tail[down]))]
    ports = np.full((len(topology.switches), n), NO_ROUTE, np.uint8)
    ports[tail[down], head[down] + n] = port_of[down]
    if len(trunk):
        router = SinglePath(fabric.tier[n:], Trunks(tail[trunk], head[trunk], 0.0 * trunk), tail[down], False)
        leaves, leaf_of = np.unique(tail[down], return_inverse=True)
        endpoints, trunk_ports = head[down] + n, port_of[trunk]
        for switch in range(len(ports)):
            # The endpoints of one leaf all have the same choice of links.
            start, count, links = router.paths.next_links(np.full(len(leaves), switch), leaves)
            far = np.flatnonzero(((count > 0) & (leaves != switch))[leaf_of])
            choices = Choices(start[leaf_of[far]], count[leaf_of[far]], links)
            chosen = router.choose(choices, np.full(len(far), switch), far)
            ports[switch, endpoints[far]] = trunk_ports[chosen]
    return Tables(tuple(switch.name for switch in topology.switches), topology.labels, ports, read_again=True)


def dump_fts(tables: Tables, topology: Topology) -> Iterator[str]:
    """Yield tables as `dump_fts` prints them. Endpoints have LIDs from 1, in the topology's order."""
    guids = (endpoint.guid or f"{number:#018x}" for number, endpoint in enumerate(topology.endpoints, 1))
    rows = [
        (f"{lid:#06x} ", f" : (Channel Adapter portguid {guid}: '{endpoint.node} {endpoint.rail}')\n")
        for lid, (endpoint, guid) in enumerate(zip(topology.endpoints, guids, strict=True), 1)
    ]
    digits = [f"{port:03}" for port in range(NO_ROUTE)]
    for lid, (switch, ports) in enumerate(zip(topology.switches, tables.ports, strict=True), len(rows) + 1):
        guid = switch.guid or f"{lid:#018x}"
        yield f"Unicast lids [0x0-{len(rows):#x}] of switch Lid {lid} guid {guid} ({switch.name}):\n"
        yield "  Lid  Out   Destination\n       Port     Info \n"
        own = zip(rows, ports.tolist(), strict=True)
        lines = [start + digits[port] + end for (start, end), port in own if port != NO_ROUTE]
        yield f"{''.join(lines)}{len(lines)} valid lids dumped \n"


class TableNetwork:
    """Switches that keep to their tables, even where those lead over a cable with no link."""

    def __init__(self, fabric: Fabric, health: Health, tables: Tables) -> None:
        self._forwarding = Forwarding(fabric, tables)
        left = np.r_[health.a_to_b, health.b_to_a] * np.tile(health.linked, 2)
        self._capacity = np.tile(cable_speeds(fabric), 2) * left
        self._between_switches = np.tile(fabric.between_switches, 2)
        self.n_trunks = int(self._between_switches.sum())
        tail = np.r_[fabric.cable_a, fabric.cable_b]
        self._out = np.full(len(fabric.names), NO_HOP)
        self._out[tail] = np.arange(len(tail))

    def rates(self, src: Ints, dst: Ints, hashes: Ints, free: Floats | float = 1) -> tuple[Floats, Bools]:
        """Return the GB/s of flows that run at the same time, and whether each has a route."""
        trunks, arrived, _ = self._forwarding.between(src, dst)
        into = (self._out[dst] + len(self._capacity) // 2) % len(self._capacity)
        hops = np.column_stack([self._out[src], trunks, into])
        flow, place = np.nonzero((hops != NO_HOP) & arrived[:, None])
        capacity = self._capacity.copy()
        capacity[self._between_switches] *= free
        return fair_rates(len(src), Loads(flow, hops[flow, place], np.ones(len(flow))), capacity), arrived
