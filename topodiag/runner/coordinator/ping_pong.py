"""Time the small messages of one round's pairs, once they are connected."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from topodiag.journal.latency import LatencyColumns
from topodiag.runner.coordinator.communicators import Communicators, Group
from topodiag.runner.rank.ping_pong import RoundTrips
from topodiag.runner.settings import Settings
from topodiag.transport.protocol import Load

BURSTS = 5
_WARMUP_TRIPS = 8
_ROUND_S = 0.1
_FEWEST_IN_A_BURST, _MOST_IN_A_BURST = 4, 200


class Latency(NamedTuple):
    """A pair's row of `LatencyColumns`."""

    median_us: float = 0.0
    fast_us: float = 0.0
    cpu_wait_us: float = 0.0


def time_pairs(comms: Communicators, settings: Settings) -> dict[Group, Latency]:
    """Warm each pair up, then time the user's count of round trips or a tenth of a second's worth."""
    size_bytes = settings.sizes[-1]
    warm_up = Load(size_bytes, iters=_WARMUP_TRIPS)
    trials = comms.each("ping_pong", comms.live, lambda *_: (warm_up, 1), together=True)
    loads = {
        pair: Load(size_bytes, iters=_burst(settings, first.median_s, comms.timeout_s), check=settings.check)
        for pair, (first, _) in trials.items()
    }
    timed = comms.each("ping_pong", list(loads), lambda pair, _: (loads[pair], BURSTS), together=True)
    return {pair: _one_way(*ends) for pair, ends in timed.items()}


def _burst(settings: Settings, trip_s: float, timeout_s: float) -> int:
    """Return the round trips in a burst. A crawling link gets fewer: it is a figure and not a timeout."""
    usual = min(max(int(_ROUND_S / BURSTS / trip_s), _FEWEST_IN_A_BURST), _MOST_IN_A_BURST)
    wanted = -(-settings.iters // BURSTS) if settings.iters else usual
    return max(1, min(wanted, int(timeout_s / 4 / BURSTS / trip_s)))


def _one_way(first: RoundTrips, second: RoundTrips) -> Latency:
    """Halve the times of the rank that sends first. A wait for a CPU at either end is in them."""
    waits = first.cpu_wait_s, second.cpu_wait_s
    wait_us = -1.0 if None in waits else sum(filter(None, waits)) / 2 * 1e6
    return Latency(first.median_s / 2 * 1e6, first.fast_s / 2 * 1e6, wait_us)


def as_columns(latencies: Mapping[Group, Latency], pairs: Sequence[Group]) -> LatencyColumns:
    """Return a row for each of some pairs."""
    rows = np.array([latencies.get(pair, Latency()) for pair in pairs], float)
    return LatencyColumns(*rows.reshape(-1, len(Latency._fields)).T)
