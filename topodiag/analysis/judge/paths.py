"""Slow or failed pairs that no part explains."""

from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.judge.evidence import Evidence
from topodiag.analysis.judge.fault import FALSE_ALARM, Fault, level_of
from topodiag.analysis.judge.grouping import combine, dense, distinct, highest, lowest, split, total
from topodiag.analysis.judge.parts import partitions
from topodiag.analysis.judge.reference import HEALTHY_SPREAD
from topodiag.analysis.judge.samples import pair_keys
from topodiag.analysis.judge.suspicion import dip_chance
from topodiag.arrays import Bools, Ints

RETESTS_OF_A_PAIR = 2
"""A pair that is slow in this many retests is faulty, if they agree."""
LISTED = {True: 200, False: 10}
"""The most pairs to list one by one, by whether they fail. All are marked weak."""

_FEW_PAIRS = 12
_ROUNDS_OF_A_PART = 4


@dataclass(frozen=True)
class PairVerdict:
    """Columns by flow, and the pairs worth a finding."""

    faults: list[Fault]
    weak: Bools
    standing: Bools
    """It is slow, and the same pair never did better in that direction."""
    repeated: Bools
    """Its pair was slow too often for passing dips."""
    recovered: int = 0
    """The number of slow pairs that were fine on a retest."""
    unlisted: int = 0


def judge_pairs(evidence: Evidence, unexplained: Bools) -> PairVerdict:
    """Fail pairs that never finished or were slow again; warn of a dip that nothing repeats."""
    # A slow flow that may have collided, between ends that are fine elsewhere, says nothing of its pair.
    slow = evidence.slow & unexplained & (evidence.telling | ~evidence.cleared)
    if not slow.any():
        return PairVerdict([], slow, slow, slow, _recovered(evidence))
    history = _History(evidence, slow)
    telling = slow & evidence.telling & (evidence.dead | ~history.fine_on_retest)
    if len(slow) < 1000 and dense(pair_keys(evidence.samples.src, evidence.samples.dst))[1] < _FEW_PAIRS:
        # The median of so few may lie at the top of the healthy spread.
        stricter = evidence.reference.warn > evidence.fabric.topology.marks.peer_warn
        telling &= (evidence.ratio < HEALTHY_SPREAD) | stricter
    repeated = history.repeated(telling & history.standing, unexplained)
    weak = telling | (
        history.standing & (repeated | (history.slow_retests >= RETESTS_OF_A_PAIR))[history.pair]
    )
    under = telling & (evidence.ratio < evidence.reference.fail)
    groups = _gather(evidence, np.flatnonzero(weak), history.pair)
    faults, counts = [], {True: 0, False: 0}
    for rows, parts in groups:
        again = repeated[history.pair[rows]]
        if parts:  # between wholly slow parts, each pair repeats the others
            again = again | (len(np.unique(evidence.samples.round[rows[under[rows]]])) >= _ROUNDS_OF_A_PART)
        failing = bool((telling[rows] & evidence.dead[rows]).any() or (again & under[rows]).any())
        counts[failing] += 1
        if counts[failing] <= LISTED[failing]:
            faults.append(_path(evidence, rows, parts, bool(again.any())))
    return PairVerdict(
        faults,
        weak,
        history.standing,
        repeated[history.pair],
        _recovered(evidence),
        len(groups) - len(faults),
    )


def _recovered(evidence: Evidence) -> int:
    samples = evidence.samples
    again = np.flatnonzero(samples.retest & ~evidence.slow & ~evidence.load.crowded)
    if not len(again):
        return 0
    keys = pair_keys(samples.src, samples.dst)
    return len(np.intersect1d(keys[again], keys[evidence.slow & ~evidence.dead & ~samples.retest]))


class _History:
    """All that the pairs of some slow flows read, in any round."""

    def __init__(self, evidence: Evidence, slow: Bools) -> None:
        samples = evidence.samples
        involved = np.zeros(evidence.fabric.n_endpoints, bool)
        involved[samples.src[slow]] = involved[samples.dst[slow]] = True
        rows = np.flatnonzero(involved[samples.src] & involved[samples.dst])
        self._evidence, self._rows = evidence, rows
        self.pair = np.zeros(len(slow), int)
        """By flow. All that concern no slow flow share the number 0."""
        self.pair[rows] = 1 + dense(pair_keys(samples.src[rows], samples.dst[rows]))[0]
        self.size = int(self.pair.max()) + 1
        way, again = 2 * self.pair + (samples.src > samples.dst), rows[samples.retest[rows]]
        best = highest(way[rows], samples.rate[rows], 2 * self.size)[way]
        self.standing: Bools = slow & (evidence.dead | (best < evidence.mark))
        self.fine_on_retest: Bools = (
            highest(way[again], samples.rate[again], 2 * self.size)[way] >= evidence.mark
        )
        self.slow_retests = (
            total(way[again[self.standing[again]]], None, 2 * self.size).reshape(-1, 2).max(axis=1)
        )

    def repeated(self, lasting: Bools, unexplained: Bools) -> Bools:
        """Tell which pairs were slow, with no collision to blame, more often than dips would make them."""
        evidence, pair, rows = self._evidence, self.pair, np.flatnonzero(lasting)
        times = distinct(pair[rows], evidence.samples.round[rows], self.size)
        top = highest(pair[rows], evidence.ratio[rows], self.size)
        background = unexplained & ((times < 2) & (self.slow_retests == 0))[pair] & ~evidence.dead
        chance = dip_chance(evidence, background, np.zeros(self.size), 1.03 * top) ** times
        unlikely = (times > 1) & (chance * len(pair) / 2 < FALSE_ALARM / 3)
        # Fewer than three clear readings must agree, with each other and with those that may have collided.
        steady = top >= 0.95 * highest(pair[self._rows], evidence.ratio[self._rows], self.size)
        steady &= lowest(pair[rows], evidence.ratio[rows], self.size) >= 0.95 * top
        retested = (self.slow_retests >= RETESTS_OF_A_PAIR) & ((times > 2) | steady)
        # A log's figure is already the mean of many large transfers, and no retest can follow.
        return np.asarray(unlikely | retested | ((times > 0) & evidence.from_logs))


def _gather(evidence: Evidence, rows: Ints, pair: Ints) -> list[tuple[Ints, tuple[str, ...]]]:
    """Group weak rows by pair, worst first. Pairs that join the same wholly slow parts go together."""
    if not len(rows):
        return []
    names: list[str] = []
    weak = np.zeros(evidence.fabric.n_endpoints, bool)
    weak[evidence.sides.reshape(2, -1)[:, rows][:, ~evidence.cleared[rows]] // 2] = True
    measured = np.isfinite(evidence.best).reshape(-1, 2).any(axis=1)
    whole = np.full(len(weak), -1)
    for partition in [p for p in partitions(evidence) if p.subpart_of is not None][::-1]:
        members = np.bincount(partition.part_of, measured, partition.size)
        parts = (members > 2) & (np.bincount(partition.part_of, weak, partition.size) == members)
        parts[-1] = False
        whole = np.where(
            parts[partition.part_of], (len(names) + np.cumsum(parts) - 1)[partition.part_of], whole
        )
        names += [partition.name(part) for part in np.flatnonzero(parts).tolist()]
    ends = np.sort([whole[evidence.samples.src[rows]], whole[evidence.samples.dst[rows]]], axis=0)
    key = np.where(ends[1] >= 0, len(pair) + 1 + combine(ends[0] + 1, ends[1] + 1), pair[rows])
    groups = [
        (rows[same], tuple(names[i] for i in dict.fromkeys(ends[:, same[0]]) if i >= 0))
        for _, same in split(key)
    ]
    return sorted(groups, key=lambda group: evidence.ratio[group[0][0]])


def _path(evidence: Evidence, rows: Ints, parts: tuple[str, ...], repeated: bool) -> Fault:
    fabric, samples = evidence.fabric, evidence.samples
    dead = rows[evidence.dead[rows]]
    level = level_of(evidence, dead if len(dead) else rows)
    level = replace(level, fails=level.fails and (repeated or len(dead) > 0))
    ends = [int(samples.src[rows[0]]), int(samples.dst[rows[0]])]
    if len(set(samples.src[rows].tolist())) > 1:  # the same name whichever way it ran first
        ends.sort()
    members = np.unique(np.r_[samples.src[rows], samples.dst[rows]])
    nodes, counts = np.unique(fabric.node_of[members], return_counts=True)
    candidates = [
        *parts,
        *(fabric.topology.nodes[node].name for node in nodes[counts > 1] if parts),
        *map(evidence.name_of, members.tolist()),
    ]
    if not evidence.inside[rows].all():
        leaves = np.unique(fabric.leaf_of[members])
        candidates += [
            fabric.names[leaf] for leaf in leaves[leaves >= 0].tolist() if not fabric.assumed[leaf]
        ]
    target = " ".join(fabric.names[end] for end in ends)
    confirmed = repeated or len(np.unique(samples.round[dead])) > 1
    node = fabric.node_of[ends[0]]
    if evidence.local and confirmed and np.array_equal(members, np.flatnonzero(fabric.node_of == node)):
        return Fault("node", fabric.topology.nodes[node].name, level, None, rows, members, confirmed)
    return Fault("path", target, level, None, rows, members, confirmed, tuple(dict.fromkeys(candidates)))
