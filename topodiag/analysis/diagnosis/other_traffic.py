"""Tell other jobs' traffic from a fault: a broken link keeps its level, and their load keeps changing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.faults import Doubt, Fault, middle_flow
from topodiag.analysis.diagnosis.hypothesis import Hypothesis
from topodiag.analysis.diagnosis.score import Scorer
from topodiag.arrays import Bools, Floats, Ints, Ranked, combine, dense, distinct, highest, quantiles, total
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import Links, links_of

_SEVERAL = 3
"""It takes this many slow rounds to call a trunk's level changing, and this many such trunks for a load."""


def with_other_traffic(fabric: Fabric, scorer: Scorer, faults: Sequence[Fault], whole: bool) -> list[Fault]:
    """Make one warning of the slowdowns between switches, if their levels keep changing.

    `whole`: the job has every endpoint, so that no other job can be loading just one leaf's uplinks.
    """
    seen, parts, links = scorer.seen, scorer.parts, links_of(fabric)
    above = {
        fault: best
        for fault in faults
        if fault.measured and (best := fault.cause and fault.cause.best)
        if parts.kind(best.part).trunks or (not best.lasting and seen.n_links[fault.rows].all())
    }
    free = scorer.noise.telling & seen.under & ~seen.dead & (~seen.crowded | scorer.rules.pooled)
    for fault in (fault for fault in faults if fault not in above):
        free[fault.rows] = False
    rows = _on_changing_trunks(scorer, links, free) if seen.n_links[free].any() else np.zeros(0, int)
    erratic = {fault for fault, best in above.items() if best.erratic or _lone_flows_differ(scorer, best)}
    passing = [fault for fault, best in above.items() if fault in erratic or best.spell]
    shared = any(
        parts.kind(part := above[fault].part).trunks and not (whole and parts.is_leaf_uplinks(part))
        for fault in erratic
    )
    levels = [above[fault].level for fault in passing if above[fault].pooled]
    unlike = max(levels, default=0) - min(levels, default=0) > tuning.DIP_WINDOW
    changing = (f for f in passing if f.doubt or f in erratic or (unlike and above[f].pooled))
    if shared or len({fault.target for fault in changing}) >= _SEVERAL:
        rows = np.concatenate([rows, *(fault.rows for fault in passing)])
    rows = np.unique(rows[seen.under[rows]])
    if not len(rows):
        # Several trunks at once, of which some keep no level, may still be a load.
        doubtful = len({fault.target for fault in above}) >= _SEVERAL and not all(
            h.steady for h in above.values()
        )
        return [replace(fault, confirmed=False) if doubtful and fault in above else fault for fault in faults]
    # Beside a changing load, only what is clearly slower than it and never lets up still counts.
    row, floor = (
        middle_flow(seen, rows, pooled=True),
        tuning.MOST * np.quantile((seen.rate / seen.fair)[rows], 0.1),
    )
    kept = [f for f in faults if f not in above or (f.ratio < floor and f not in passing)]
    trunks = np.unique(seen.uses.link[np.isin(seen.uses.flow, rows) & (seen.uses.link >= links.first_trunk)])
    ends = np.unique(np.r_[seen.src[rows], seen.dst[rows]])
    load = Fault("cluster", fabric.topology.name, rows, seen.rate[row], seen.fair[row], False, ends, trunks)
    names = (name for fault in above if fault not in kept for name in fault.candidates or [fault.target])
    return [*kept, replace(load, candidates=tuple(dict.fromkeys(names))).doubted(Doubt.OTHER_TRAFFIC)]


def _lone_flows_differ(scorer: Scorer, best: Hypothesis) -> bool:
    """Tell whether all trunks were slow, but at no one level for the flows that could not collide."""
    seen = scorer.seen
    if best.duty < 1 or best.pooled or not scorer.parts.is_whole_network(best.part):
        return False
    lone = np.flatnonzero(seen.counts & (seen.n_links > 0) & ~seen.crowded & ~seen.dead)
    if len(lone) < _SEVERAL**2:
        return False
    low, middle = np.quantile(seen.level[lone], (1 - tuning.NOMINAL, 0.5))
    spread = tuning.SLOW_SCATTERS * scorer.noise.scatter[lone[0]]
    return bool(middle < -spread and middle - low > spread + tuning.TAIL_SCATTER / 2)


def _on_changing_trunks(scorer: Scorer, links: Links, slow: Bools) -> Ints:
    """Return the slow flows of steps in which most of the trunks that were often slow kept no level."""
    seen, uses = scorer.seen, scorer.seen.uses
    own = np.flatnonzero((uses.link >= links.first_trunk) & (uses.link < links.first_undescribed))
    slot, _ = dense(combine(seen.round[uses.flow[own]], uses.link[own]))
    # A trunk under load says little unless most of its flows were slow, and it was their fullest link.
    company, slowed = (total(slot, flows, 0)[slot] for flows in (None, slow[uses.flow[own]]))
    held = slow[uses.flow[own]] & (2 * slowed > company)
    held &= (company == 1) | (uses.pooled[own] > seen.level[uses.flow[own]] - tuning.DIP_WINDOW / 2)
    own, alone = own[held], company[held] == 1
    flow, levels = uses.flow[own], np.where(alone, uses.single[own], uses.pooled[own])
    slot, n_slots = dense(slot[held])
    trunk, n_trunks = dense(combine(seen.step[flow], uses.link[own]))
    ranked = Ranked(highest(slot, trunk, n_slots).astype(int), quantiles(slot, levels, 0.5, n_slots))
    # Healthy pairs differ, which a median of many evens out.
    reach = np.maximum(
        -np.log(tuning.HEALTHY_SPREAD) / total(slot, None, n_slots),
        tuning.SLOW_SCATTERS * scorer.noise.scatter[flow].max(initial=0),
    )
    alike = ranked.after(ranked.values + reach[ranked.order]) - np.arange(n_slots)
    rounds = total(ranked.keys, None, n_trunks)
    changing = (rounds >= _SEVERAL) & (highest(ranked.keys, alike, n_trunks) < tuning.MOST * rounds)
    step = highest(trunk, seen.step[flow], n_trunks).astype(int)
    n_changing, n_slow = (total(step, trunks, seen.step[-1] + 1) for trunks in (changing, rounds >= _SEVERAL))
    many = distinct(seen.step[flow], flow, len(n_slow)) >= _SEVERAL**2
    across = seen.counts & (seen.n_links > 0) & (~seen.crowded | scorer.rules.pooled)
    n_held, n_across = (total(seen.step, rows, len(n_slow)) for rows in (slow & across, across))
    many &= n_held > tuning.PRONENESS * tuning.PRIOR_DIPS * n_across  # fewer are passing dips
    steps = np.flatnonzero((n_changing >= _SEVERAL) & (2 * n_changing > n_slow) & many).tolist()
    spread = [n for n in steps if _is_spread(ranked.values[step[ranked.keys] == n], float(np.median(reach)))]
    return np.asarray(flow[np.isin(seen.step[flow], spread)])


def _is_spread(levels: Floats, reach: float) -> bool:
    """Tell whether levels lie all over, and not at the one or two that a couple of faults would give."""
    left = np.sort(levels)
    for _ in range(2):
        if len(left):
            ends = np.searchsorted(left, left + reach)
            start = int(np.argmax(ends - np.arange(len(left))))
            left = np.delete(left, slice(start, ends[start]))
    return len(left) > (1 - tuning.NOMINAL) * len(levels)
