"""Run the diagnosis's search on a step's delays, and hold its pairs against the topology's threshold."""

from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.analyzers.latency_delays import Delays
from topodiag.analysis.diagnosis.faults import LISTED, Fault, analyze_pairs, pair_fault
from topodiag.analysis.diagnosis.likelihood import Assumptions, Scorer
from topodiag.analysis.diagnosis.parts import CLUSTER
from topodiag.analysis.diagnosis.rules import faults_of
from topodiag.analysis.diagnosis.search import Search
from topodiag.analysis.diagnosis.tuning import MOST
from topodiag.arrays import Bools, split, total
from topodiag.topology.fabric import Fabric

_FEWEST_PAIRS = 3
"""Fewer pairs over the threshold may share a part by chance."""


@dataclass(frozen=True)
class Located:
    """The faults of one step, with columns by flow."""

    faults: list[Fault]
    """Parts and pairs that are slower than their peers, or lose their messages."""
    beyond_limit: list[Fault]
    """The pairs over the topology's threshold that none of those explains."""
    always_over: Bools
    """Its pair was over the threshold in every repeat."""
    unexplained: Bools
    """No part accounts for it, and no retest has cleared its pair."""
    weak: Bools


def locate(fabric: Fabric, delays: Delays) -> Located:
    """Find the parts that add delay, then the pairs that are left."""
    seen, routing = delays.seen, fabric.topology.routing
    assumptions = Assumptions(
        pooled=False,
        single_paths=True,  # even under adaptive routing, one small message takes one cable
        fixed_routes=routing != "ecmp",
        timed=True,
    )
    scorer = Scorer(fabric, seen, assumptions)
    faults = faults_of(scorer, Search(scorer, np.zeros(len(seen), bool)).causes)
    # What is late only now and then, and while its ranks wait for a CPU, is the hosts' noise.
    faults = [f for f in faults if not (f.measured and f.intermittent and delays.busy[f.rows].mean() >= 0.5)]
    faults = _without_sums(scorer, delays, faults)
    explained = np.zeros(len(seen), bool)
    for fault in faults:
        explained[fault.rows] = True
        if fault.cause and (best := fault.cause.best).duty == 1:
            flows = scorer.flows(best.part, best.ways)
            explained[flows[seen.dead[flows] == (not fault.measured)]] = True
    cleared = total(seen.pair, seen.retest & ~seen.under & np.isfinite(seen.fair), 0)[seen.pair] > 0
    excused = (cleared | delays.busy | seen.local) & ~seen.dead
    pairs = analyze_pairs(scorer, ~explained & ~excused, list_outliers=True)
    explained = explained[seen.same_as]

    always_over = (
        delays.over_limit & (total(seen.pair, delays.limited & ~delays.over_limit, 0) == 0)[seen.pair]
    )
    named = np.zeros(len(seen), bool)
    for fault in (*faults, *pairs.faults):
        named[fault.rows] = True
    weak = (explained & seen.under) | pairs.weak[seen.same_as] | seen.dead | always_over
    left = always_over & ~np.isin(seen.pair, seen.pair[named])
    return Located(
        [*faults, *pairs.faults],
        _beyond_limit(fabric, scorer, delays, left),
        always_over,
        ~explained & ~cleared,
        weak,
    )


def _without_sums(scorer: Scorer, delays: Delays, faults: list[Fault]) -> list[Fault]:
    """Leave out a part whose flows are only as late as the stronger faults on their paths add up to."""
    excess, added = delays.latency_us - delays.expected_us, np.zeros(len(delays.seen))
    kept = []
    for fault in sorted(faults, key=lambda fault: -fault.score):
        rows, best = fault.rows, fault.cause and fault.cause.best
        within = (added[rows] > 0) & (excess[rows] < added[rows] + delays.allowed_us[rows])
        if within.mean() < MOST:
            kept.append(fault)
            if best and best.persistent and fault.measured:
                own_us = np.median((excess - added)[best.at_level])
                added[scorer.flows(best.part, best.ways)] += max(own_us, 0)
    return kept


def _beyond_limit(fabric: Fabric, scorer: Scorer, delays: Delays, over: Bools) -> list[Fault]:
    """Name the part that all these pairs cross; else the cluster if they are many, or else each pair."""
    seen, parts = delays.seen, scorer.parts
    rows = np.flatnonzero(over & (seen.same_as == np.arange(len(seen))))
    pairs = [rows[own] for _, own in split(seen.pair[rows])]
    hops = delays.hops + 1
    everywhere = len(pairs) > 1 and (2 * total(hops, over, 0) > total(hops, delays.limited, 0)).any()
    if len(pairs) >= _FEWEST_PAIRS and not everywhere:
        crossed = np.unique(parts.by_link[seen.uses.link[scorer.uses_of(rows[:1])]].indices)
        for part in crossed[~parts.of_kind(CLUSTER)[crossed]].tolist():
            flows = scorer.flows(part)
            if np.isin(rows, flows).all() and over[flows[np.isin(hops[flows], hops[rows])]].mean() >= 0.5:
                kind, target = parts.heading(part)
                return [Fault(kind, target, rows, 1.0, 1.0, True, parts.endpoints(part), parts.links(part))]
    if everywhere or len(pairs) > LISTED[False]:
        members = np.unique(np.r_[delays.src[over], delays.dst[over]])
        return [Fault("cluster", fabric.topology.name, rows, 1.0, 1.0, True, members)]
    return [replace(pair_fault(fabric, seen, own, proven=False), fails=True) for own in pairs]
