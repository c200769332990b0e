"""What the switches of a modelled fabric answer to probes, and addresses for their ports."""

from dataclasses import replace
from functools import lru_cache
from ipaddress import IPv4Address
from typing import Literal

import numpy as np

from topodiag.arrays import Bools, Ints, mix
from topodiag.simulate.faults import Health
from topodiag.simulate.network import Network
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Topology
from topodiag.topology.traceroutes import SILENT, Traceroutes, by_value

Answering = Literal["entry", "exit", "loopback", "never"]
"""What a switch answers from: such as the port that the probe came in by, or that the answer leaves by."""
_PORTS, _LOOPBACKS = IPv4Address("10.0.0.0"), IPv4Address("172.16.0.0")


def with_addresses(topology: Topology) -> Topology:
    """Give an address to each switch, and to each port between switches, that has none."""
    cables = (
        cable
        if "/" in cable.a + cable.b
        else replace(
            cable,
            a_address=cable.a_address or str(_PORTS + 2 * i),
            b_address=cable.b_address or str(_PORTS + 2 * i + 1),
        )
        for i, cable in enumerate(topology.cables)
    )
    switches = (
        replace(switch, addresses=switch.addresses or (str(_LOOPBACKS + i),))
        for i, switch in enumerate(topology.switches)
    )
    return replace(topology, cables=tuple(cables), switches=tuple(switches))


@lru_cache(maxsize=1)
def _addresses(fabric: Fabric, loopback: bool) -> tuple[tuple[str, ...], Ints]:
    """Return the addresses, and by hop the place of the one at its head."""
    topology = with_addresses(fabric.topology)
    own = {switch.name: switch.addresses[0] for switch in topology.switches}
    heads = [*((c.b, c.b_address) for c in topology.cables), *((c.a, c.a_address) for c in topology.cables)]
    texts = [own.get(switch) if loopback else port for switch, port in heads]
    addresses = by_value(set(filter(None, texts)))
    place = {None: SILENT} | {address: i for i, address in enumerate(addresses)}
    return addresses, np.array([*(place[text] for text in texts), SILENT], np.int32)


def crosses_dead_hop(health: Health, hops: Ints) -> Bools:
    """Tell which of some hops drop everything. -1 stands for none."""
    return np.asarray(np.r_[health.a_to_b, health.b_to_a, 1][hops] == 0)


def answers(
    fabric: Fabric, health: Health, network: Network, routes: Traceroutes, hashes: Ints, answering: Answering
) -> Traceroutes:
    """Send a probe to each switch of each route. An answer takes its own way back, and may be lost."""
    hops, arrives = network.paths(routes.src, routes.dst, hashes)
    back = network.paths(routes.dst, routes.src, mix(hashes, 1))[0]
    n_hops, rows = (hops >= 0).sum(axis=1), np.arange(len(routes))
    at_host = np.flatnonzero(~fabric.between_switches)
    cut_off = np.zeros(len(fabric.names), bool)
    cut_off[np.minimum(fabric.cable_a, fabric.cable_b)[at_host]] = (health.a_to_b * health.b_to_a)[
        at_host
    ] == 0
    n_cables = len(fabric.cable_a)
    # The far leaf's answer takes any way back, and another switch's the way that the probe came.
    reverse = np.where(hops >= 0, (hops + n_cables) % (2 * n_cables), -1)
    lost = np.maximum.accumulate(crosses_dead_hop(health, hops), axis=1) | cut_off[routes.src, None]
    unheard = np.maximum.accumulate(crosses_dead_hop(health, reverse), axis=1)
    unheard[rows, n_hops - 1] = crosses_dead_hop(health, back).any(axis=1)
    if answering == "exit":
        hops[rows, n_hops - 1] = np.where(back[:, 0] >= 0, (back[:, 0] + n_cables) % (2 * n_cables), -1)
    addresses, place = _addresses(fabric, answering == "loopback")
    heard = np.where(lost | unheard | (answering == "never"), SILENT, place[hops])
    reached = arrives & ~cut_off[routes.src] & ~cut_off[routes.dst]
    length = np.where(routes.length > 0, routes.length, (n_hops + 1) * reached).astype(np.int32)
    heard = np.pad(heard, ((0, 0), (0, length.max())), constant_values=SILENT)[:, : max(length.max() - 1, 1)]
    heard[np.arange(heard.shape[1]) >= length[:, None] - 1] = SILENT
    return replace(routes, length=length, answers=heard, addresses=addresses)
