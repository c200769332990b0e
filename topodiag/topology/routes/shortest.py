"""The links that flows cross: by the forwarding tables, or else over any shortest path."""

from typing import NamedTuple

import numpy as np

from topodiag.arrays import Floats, Ints, combine, lowest, total
from topodiag.topology.fabric import NO_HOP, Fabric
from topodiag.topology.routes.links import Links, links_of
from topodiag.topology.routes.paths import UNREACHABLE, spread


class Routes(NamedTuple):
    """A sparse matrix of flows by links."""

    flow: Ints
    link: Ints
    share: Floats
    """The share of the flow's traffic that the link carries: exact if routing spreads it, else on average."""
    leg: Floats
    """The share that stays on one path: all of it, unless the endpoint has cables to several leaves."""


def route(fabric: Fabric, src: Ints, dst: Ints) -> Routes:
    """Return the links that flows between endpoints cross."""
    links, flows, whole = links_of(fabric), np.arange(len(src)), np.ones(len(src))
    pieces = [Routes(flows, 2 * src, whole, whole), Routes(flows, 2 * dst + 1, whole, whole)]
    if fabric.forwarding:
        hops = fabric.forwarding.between(src, dst).hops
        on, place = np.nonzero(hops != NO_HOP)
        pieces.append(Routes(on, links.trunk_of_hop[hops[on, place]], whole[on], whole[on]))
        return Routes(*map(np.concatenate, zip(*pieces, strict=True)))
    flow, first, last, part = _legs(links, fabric.n_endpoints, src, dst)
    undescribed = total(flow, links.assumed[first] | links.assumed[last], len(src)) > 0
    if len(far := np.flatnonzero(first != last)):
        couples, couple = np.unique(first[far] * links.n_groups + last[far], return_inverse=True)
        owner, trunk, share = _trunks_between(links, *np.divmod(couples, links.n_groups))
        count = np.bincount(owner, minlength=len(couples))
        leg, row = spread((np.cumsum(count) - count)[couple], count[couple])
        leg = far[leg]
        pieces.append(Routes(flow[leg], links.first_trunk + trunk[row], part[leg] * share[row], part[leg]))
        undescribed[flow[leg[links.assumed[links.head[trunk[row]]]]]] = True
    rows = flows[undescribed]
    pieces.append(
        Routes(rows, links.first_undescribed + fabric.island_of[src[rows]], whole[rows], whole[rows])
    )
    return Routes(*map(np.concatenate, zip(*pieces, strict=True)))


def _legs(links: Links, n_endpoints: int, src: Ints, dst: Ints) -> tuple[Ints, Ints, Ints, Floats]:
    """Join each of a sender's leaves to the receiver's nearest; return flow, both leaves and its share."""
    count = np.bincount(links.port_endpoint, minlength=n_endpoints)
    start = np.cumsum(count) - count
    flow, out = spread(start[src], count[src])
    way, into = spread(start[dst[flow]], count[dst[flow]])
    first, last = links.port_leaf[out[way]], links.port_leaf[into]
    hops = links.paths.hops(first, last) if links.paths else np.where(first == last, 0, UNREACHABLE)
    nearest = (hops == lowest(way, hops, len(out))[way]) & (hops < UNREACHABLE)
    flow = flow[way[nearest]]
    speed = np.minimum(links.port_speed[out[way]], links.port_speed[into])[nearest]
    return flow, first[nearest], last[nearest], speed / total(flow, speed, len(src))[flow]


def _trunks_between(links: Links, at: Ints, target: Ints) -> tuple[Ints, Ints, Floats]:
    """Return, sorted by pair of leaves, the pair, a trunk on its way, and the share of traffic there.

    Where paths part, traffic divides in proportion to their capacity over the next two hops.
    """
    assert links.paths
    speed = links.gbytes_per_s[links.trunks]
    capacity = speed if np.isfinite(speed).all() else links.n_cables[links.trunks]
    share: Floats = np.ones(len(at))
    pair, hops = np.arange(len(at)), []
    while len(pair):
        choice, trunk = links.paths.next_links(at, target[pair]).all()
        pair, at = pair[choice], links.head[trunk]
        onward, beyond = links.paths.next_links(at, target[pair]).all()
        room = np.where(at == target[pair], np.inf, total(onward, capacity[beyond], len(at)))
        room = np.minimum(capacity[trunk], room)
        share = share[choice] * room / np.bincount(choice, room)[choice]
        hops.append((pair, trunk, share))
        # Paths that meet again go on as one, or a mesh would multiply them at every hop.
        going = np.flatnonzero(at != target[pair])
        _, first, same = np.unique(combine(pair[going], at[going]), return_index=True, return_inverse=True)
        pair, at, share = pair[going[first]], at[going[first]], total(same, share[going], len(first))
    pair, trunk, share = map(np.concatenate, zip(*hops, strict=True))
    order = np.argsort(pair, kind="stable")
    return pair[order], trunk[order], share[order]
