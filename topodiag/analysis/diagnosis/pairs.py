"""Slow or failed pairs that no part explains."""

from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.faults import Doubt, Fault, pair_fault
from topodiag.analysis.diagnosis.fit import fit_part
from topodiag.analysis.diagnosis.samples import count_pairs, pair_keys
from topodiag.analysis.diagnosis.score import Scorer
from topodiag.arrays import Bools, Ints, dense, split, total
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import links_of

LISTED = {True: 200, False: 10}
"""The most pairs to list one by one, by whether they fail. All are marked weak."""
_NO_DIP = 0.4
"""Between ends that were never seen to be fast, even one flow this slow is no pass."""
_FEW_PAIRS = 12
"""The median of fewer may lie at the top of the healthy spread."""


@dataclass(frozen=True)
class PairVerdict:
    """The pairs worth a finding, and what became of the rest."""

    faults: list[Fault]
    weak: Bools
    recovered: int
    """The number of slow pairs that were fine when repeated."""
    unlisted: int


def judge_pairs(fabric: Fabric, scorer: Scorer, unexplained: Bools, list_dips: bool) -> PairVerdict:
    """Fail pairs that never finished or were slow too often for dips; warn of a dip that no retest clears."""
    seen = scorer.seen
    slow = seen.counts & seen.under & unexplained
    recovered = len(np.unique(seen.pair[slow & ~seen.dead & ~seen.retest & seen.recovered]))
    weak = slow & ~seen.may_have_collided & (seen.dead | ~seen.recovered)
    weak &= ~_by_chance(scorer)
    if weak.any() and len(seen) < 1000 and count_pairs(seen.src, seen.dst) < _FEW_PAIRS:
        weak &= ~(seen.rate >= tuning.HEALTHY_SPREAD * seen.fair) | (
            seen.warn > fabric.topology.marks.peer_warn
        )
    if not weak.any():
        return PairVerdict([], weak, recovered, 0)
    pair, n_pairs = dense(2 * pair_keys(seen.src, seen.dst) + seen.local)
    suspect = np.flatnonzero(np.isin(pair, pair[weak], kind="table") & seen.counts)
    groups = [suspect[same] for _, same in split(pair[suspect])]
    groups.sort(key=lambda rows: (-weak[rows].sum(), seen.level[rows].min()))
    faults: dict[bool, list[Fault]] = {True: [], False: []}
    n_weak, fast = 0, seen.sides(~seen.under & ~seen.local, fabric.n_endpoints)
    for rows in groups:
        own = rows[weak[rows]]
        if len(faults[True]) >= LISTED[True] or (len(own) == 1 and not list_dips and not seen.dead[own[0]]):
            n_weak += list_dips
            continue
        # Another tool's log holds the mean of a long run, which does not dip.
        score = _score(fabric, scorer, rows, n_pairs) if scorer.rules.timed and len(own) > 1 else 0.0
        proven = score >= tuning.PROOF or not scorer.rules.timed
        fault = pair_fault(fabric, seen, own, proven)
        if (
            not (proven or fault.fails)
            and (len(own) > 1 or fault.ratio < _NO_DIP)
            and not (fast[0, seen.src[own]] & fast[1, seen.dst[own]]).any()
        ):
            fault = fault.doubted(Doubt.FEW_FLOWS)
        if proven or list_dips or fault.fails:
            n_weak += 1
            faults[fault.fails].append(replace(fault, score=max(score, tuning.PROOF * proven)))
    listed = [fault for fails in (True, False) for fault in faults[fails][: LISTED[fails]]]
    return PairVerdict(listed, weak, recovered, n_weak - len(listed))


def _by_chance(scorer: Scorer) -> Bools:
    """Tell which flows lie within the run's own scatter, in pairs whose retests do not bear out a loss."""
    seen = scorer.seen
    alone = seen.counts & ~seen.may_have_collided
    n_flows, n_under, n_retests = (
        total(seen.pair, rows, 0)[seen.pair] for rows in (alone, alone & seen.under, alone & seen.retest)
    )
    lasts = (n_under > 1) & (2 * n_under > n_flows)
    return np.asarray(~scorer.noise.slow & (n_retests > 0) & ~lasts)


def _score(fabric: Fabric, scorer: Scorer, rows: Ints, n_pairs: int) -> float:
    """Score a pair as a fault at one of its ends, on its own flows alone."""
    seen, parts = scorer.seen, scorer.parts
    part = parts.smallest_on(
        2 * int(seen.src[rows[0]]) + links_of(fabric).first_local * int(seen.local[rows[0]])
    )
    fit = fit_part(scorer, part, among=rows)
    return fit.score + float(parts.cost[part] - np.log(n_pairs)) if fit else 0.0
