"""Repeat the pairs whose latency is in doubt, on new connections."""

from collections.abc import Sequence

import numpy as np

from topodiag.analysis.latency.locate import locate
from topodiag.analysis.latency.observations import observe_delays
from topodiag.journal.records import Launch, PairRound
from topodiag.schedule.rounds import EXCHANGE, Round
from topodiag.topology.fabric import Fabric

MAX_BATCHES = 2
MAX_ROUNDS = 8
"""In one batch."""


def plan_latency_retests(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> list[Round]:
    """Return the next batch: pairs that are late or lost with no part to explain it, and not yet cleared."""
    if not any(len(round_.src) for round_ in rounds) or rounds[-1].key.attempt >= MAX_BATCHES:
        return []
    delays = observe_delays(fabric, launch, rounds)
    seen, found = delays.seen, locate(fabric, delays)
    # Every repeat of a lost pair costs a deadline.
    first_batch = rounds[-1].key.attempt == 0
    doubted = seen.under & seen.counts & found.unexplained & (first_batch | ~seen.dead)
    for fault in found.beyond_limit:
        doubted[fault.rows] |= fault.kind == "path"
    rows = np.flatnonzero(doubted & ~seen.local)
    rows = rows[np.argsort(seen.level[rows], kind="stable")]
    pairings: list[list[tuple[int, int]]] = [[] for _ in range(MAX_ROUNDS)]
    taken: list[set[int]] = [set() for _ in pairings]
    for pair in dict.fromkeys(zip(delays.src[rows].tolist(), delays.dst[rows].tolist(), strict=True)):
        if (free := next((n for n, ends in enumerate(taken) if ends.isdisjoint(pair)), None)) is not None:
            pairings[free].append(pair)
            taken[free].update(pair)
    return [Round(EXCHANGE, tuple(pairs), "retest") for pairs in pairings if pairs]
