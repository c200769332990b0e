"""The two usual rules, which accuse endpoints."""

from collections.abc import Sequence

import numpy as np

from topodiag.journal.records import Key
from topodiag.schedule.pairings import bisection_rounds
from topodiag.schedule.rounds import EXCHANGE, Round
from topodiag.simulate.simulator import Simulator

MARK = 0.9


def usual_rules(simulator: Simulator, endpoints: Sequence[int]) -> tuple[set[int], set[int]]:
    """Return those under 90% of a bisection's median, and those not cleared by a partner that passed."""
    fabric = simulator.fabric
    planned = bisection_rounds(fabric, endpoints)
    rounds = [simulator.measure(round_, Key(step=1, round=i)) for i, round_ in enumerate(planned)]
    mark = MARK * np.median(rounds[0].gbytes_per_s)
    suspects = {int(end) for one in rounds for end in one.src[one.gbytes_per_s < mark]}
    good = [end for end in endpoints if end not in suspects]
    pairs = []
    for suspect in sorted(suspects):
        fits = (fabric.island_of[good] == fabric.island_of[suspect]) & (
            fabric.node_of[good] != fabric.node_of[suspect]
        )
        if fits.any():
            pairs.append((suspect, good.pop(int(fits.argmax()))))
    second = simulator.measure(Round(EXCHANGE, tuple(pairs), "retest"), Key(step=1, attempt=1))
    return suspects, suspects - set(second.src[second.gbytes_per_s >= mark].tolist())
