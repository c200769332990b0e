"""The bisection figure: the sum over the pairs while all of them run, in the slower direction."""

from collections.abc import Sequence

import numpy as np

from topodiag.analysis.diagnosis.samples import Samples, reverse_rows
from topodiag.analysis.result import Bisection, Flows
from topodiag.arrays import Bools, Ints, dense, total
from topodiag.journal.records import PairRound
from topodiag.topology.fabric import Crosses

_MOST = 0.9


def bisection_of(rounds: Sequence[PairRound], samples: Samples, flows: Flows) -> Bisection | None:
    """Return the middle figure of the rounds that count, with the highest tier that they cross."""
    counts = _counting_rounds(rounds, samples, flows.crosses)
    counts[samples.round[samples.strayed]] = False
    if not counts.any():
        return None
    reverse = reverse_rows(samples)
    weight = np.where(reverse == np.arange(len(samples)), 1, 0.5)
    measured, expected = (
        total(samples.round, weight * np.minimum(rate, rate[reverse]), len(rounds))
        for rate in (samples.rate, flows.expected)
    )
    numbers = np.flatnonzero(counts)
    middle = numbers[np.argsort(measured[numbers], kind="stable")[(len(numbers) - 1) // 2]]
    crosses = flows.crosses[counts[samples.round]]
    reachable = crosses[crosses != Crosses.NO_PATH]
    tier = Crosses(int(reachable.max() if len(reachable) else Crosses.NO_PATH))
    usual = float(expected[middle]) if expected[middle] > 0 else None
    return Bisection(float(measured[middle]), usual, tier.word, int(middle))


def _counting_rounds(rounds: Sequence[PairRound], samples: Samples, crosses: Ints) -> Bools:
    """Take the rounds planned as a bisection, or else those in which nearly all cross the highest tier."""
    flows = total(samples.round, None, len(rounds))
    planned: Bools = np.array([round_.role == "bisection" for round_ in rounds], bool) & (flows > 0)
    if planned.any() or not len(samples):
        return planned
    rows = ~samples.retest & (crosses == crosses[crosses != Crosses.NO_PATH].max(initial=0))
    weight = np.where(reverse_rows(samples) == np.arange(len(samples)), 1, 0.5)
    pairs = total(samples.round[rows], weight[rows], len(rounds))
    members = dense(np.r_[samples.src, samples.dst])[1]
    near = np.array([round_.role == "leaf" for round_ in rounds], bool)
    full = (pairs >= _MOST * (members // 2)) & (pairs > 0)
    return np.asarray(full & ~near if (full & ~near).any() else full)
