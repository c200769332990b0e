"""Max-min fair sharing of links among flows."""

from typing import NamedTuple

import numpy as np

from topodiag.arrays import Floats, Ints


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
