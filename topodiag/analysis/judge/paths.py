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
from topodiag.arrays import Bools, Floats, Ints

RETESTS_OF_A_PAIR = 2
"""A pair that is slow in this many retests is faulty, however common dips are."""
LISTED = {True: 200, False: 10}
"""The most pairs to list one by one, by whether they fail. All are marked weak."""

_FEW_PAIRS = 12


@dataclass(frozen=True)
class PairVerdict:
    """Columns by flow, and the pairs worth a finding."""

    faults: list[Fault]
    weak: Bools
    standing: Bools
    """It is slow, and the same pair never did better in that direction."""
    recovered: int = 0
    """The number of slow pairs that were fine on a retest."""
    unlisted: int = 0


def judge_pairs(evidence: Evidence, unexplained: Bools) -> PairVerdict:
    """Fail pairs that never finished or were slow again; warn of a dip that nothing repeats."""
    samples, slow = evidence.samples, evidence.slow & unexplained
    if not slow.any():
        return PairVerdict([], slow, slow)
    way, n_ways = dense(combine(samples.src, samples.dst))
    pair, n_pairs = dense(pair_keys(samples.src, samples.dst))
    standing = slow & (evidence.dead | (highest(way, samples.rate, n_ways)[way] < evidence.mark))
    retested = highest(way[samples.retest], samples.rate[samples.retest], n_ways)[way] >= evidence.mark
    telling = slow & evidence.telling & (evidence.dead | ~retested)
    if n_pairs < _FEW_PAIRS:  # the median of so few may lie at the top of the healthy spread
        telling &= (evidence.ratio < HEALTHY_SPREAD) | (
            evidence.reference.warn > evidence.fabric.topology.marks.peer_warn
        )
    again = np.flatnonzero(standing & samples.retest)
    retests = distinct(pair[again], samples.round[again], n_pairs)
    repeated = _repeated(evidence, unexplained, telling & standing, pair, retests)
    weak = telling | (standing & (repeated | (retests >= RETESTS_OF_A_PAIR))[pair])
    fails = repeated & (
        total(pair, (telling & (evidence.ratio < evidence.reference.fail)).astype(float), n_pairs) > 0
    )
    fails[pair[telling & evidence.dead]] = True
    groups = _gather(
        evidence, np.flatnonzero(weak), pair, fails, lowest(pair[weak], evidence.ratio[weak], n_pairs)
    )
    faults, counts = [], {True: 0, False: 0}
    for rows, parts in groups:
        failing = bool(fails[pair[rows]].any())
        counts[failing] += 1
        if counts[failing] <= LISTED[failing]:
            faults.append(_path(evidence, rows, parts, bool(repeated[pair[rows]].any())))
    recovered = len(np.unique(pair[slow & retested & ~samples.retest & ~evidence.dead]))
    return PairVerdict(faults, weak, standing, recovered, len(groups) - len(faults))


def _repeated(evidence: Evidence, unexplained: Bools, lasting: Bools, pair: Ints, retested: Floats) -> Bools:
    """Tell which pairs were slow more often than passing dips would make them."""
    samples, rows, n_pairs = evidence.samples, np.flatnonzero(lasting), len(retested)
    times = distinct(pair[rows], samples.round[rows], n_pairs)

    top = 1.03 * highest(pair[rows], evidence.ratio[rows], n_pairs)
    background = unexplained & ((times < 2) & (retested == 0))[pair] & ~evidence.dead
    chance = dip_chance(evidence, background, np.zeros(n_pairs), top) ** times
    # In undescribed wiring only the last retest runs by itself, so it must agree with those before it.
    best = highest(pair, evidence.ratio, n_pairs)
    steady = (times > 0) & (0.95 * best < highest(pair[rows], evidence.ratio[rows], n_pairs))
    again = ((retested >= RETESTS_OF_A_PAIR) & ((times > 1) | steady)) | (
        (times > 1) & (chance * n_pairs < FALSE_ALARM / 3)
    )
    # A log's figure is already the mean of many large transfers, and no retest can follow.
    return np.asarray(again | ((times > 0) & evidence.from_logs))


def _gather(
    evidence: Evidence, rows: Ints, pair: Ints, fails: Bools, ratio: Floats
) -> list[tuple[Ints, tuple[str, ...]]]:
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
    key = np.where(ends[1] >= 0, len(fails) + combine(ends[0] + 1, ends[1] + 1), pair[rows])
    groups = [
        (rows[same], tuple(names[i] for i in dict.fromkeys(ends[:, same[0]]) if i >= 0))
        for _, same in split(key)
    ]
    return sorted(groups, key=lambda group: ratio[pair[group[0][0]]])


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
