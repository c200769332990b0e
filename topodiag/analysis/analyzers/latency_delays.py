"""Find the parts that add delay in one step. Times are in µs, one way.

`observe_delays` turns the latencies into observations, and `locate` runs the diagnosis's search on them.

Bandwidth is set by a path's slowest link, but delays add along it. So a flow is observed by its *excess*, the
time beyond that of pairs with as many hops: a part that adds 20 µs gives the same excess on a path of one hop
as on one of five. The model works on shares of a healthy rate, and is given `1 / (1 + excess / unit)`. A flow
with no excess then clears every link that it crossed, and one through two late parts is slower than either
explains, which the model counts against neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.diagnosis.faults import LISTED, Fault, analyze_pairs, pair_fault
from topodiag.analysis.diagnosis.flows import gather, pair_keys
from topodiag.analysis.diagnosis.likelihood import Assumptions, Scorer
from topodiag.analysis.diagnosis.observations import DEAD, Observations, observe
from topodiag.analysis.diagnosis.parts import CLUSTER
from topodiag.analysis.diagnosis.rules import faults_of
from topodiag.analysis.diagnosis.search import Search
from topodiag.analysis.diagnosis.tuning import MOST
from topodiag.arrays import Bools, Floats, Ints, combine, dense, lowest, quantile_of, quantiles, split, total
from topodiag.journal.records import Launch, PairRound
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import links_of

_UNIT = 4.0
"""In allowances. It brings healthy scatter within the range that the model's noise can take."""
_WARN, _FAIL = 1.0, 2.0
"""The excess, in allowances, at which a flow warns and fails."""
_EXPLAINING_SHARE = 0.5
"""A wait for a CPU, or uneven times, explain an excess if they account for this share of it."""
_FAST_PAIRS = 0.1
"""This quantile of a class is healthy, even where a fault delays most of its pairs."""
_ALIKE = 1.5
"""A pair within this factor of its peers is healthy: hosts and cable lengths differ by that much."""
_SCATTERS = 6.0
"""So is one within this many standard deviations of the run's own noise."""
_CABLE_US = 1.0
"""So is one within the time of 200 m of fibre."""
_UNKNOWN_HOPS_US = 5.0
"""In undescribed wiring, a pair may cross four switches more than its peers."""
_HOP_US = 3.0
"""What one more switch and its cable may add, unless a whole path under one leaf takes longer."""
_DEVIATIONS_IN_QUARTILE = 0.6745
_FEWEST_PAIRS = 3
"""Fewer pairs over the threshold may share a part by chance."""


@dataclass(frozen=True)
class Delays:
    """Columns by flow, beside the model's own. Times are in microseconds, one way; NaN is unknown."""

    seen: Observations
    src: Ints
    dst: Ints
    """As measured. Where the transport chose the NICs, `seen` has only their nodes."""
    latency_us: Floats
    expected_us: Floats
    allowed_us: Floats
    hops: Ints
    """The switches that it crossed: 0 inside a node, and -1 where the wiring is not described."""
    tier_is_slow: Bools
    """All pairs with its hops are slower than the added hops explain, so `expected_us` is not theirs."""
    limited: Bools
    """The topology's threshold holds for it."""
    over_limit: Bools
    busy: Bools
    """Its ranks waited for a CPU, or for a shared GPU, long enough to explain its excess."""
    uneven: Bools
    """Its fastest messages had little of its excess, so the path can do better."""
    unwatched: Bools
    """Nothing says whether its ranks waited for a CPU."""


def observe_delays(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> Delays:
    """Hold the latencies of one step against the wiring."""
    samples, limit_us = gather(fabric.topology, rounds), fabric.topology.contract.max_latency_us
    columns = [round_.latency for round_ in rounds if round_.latency]
    latency_us, fast_us, wait_us = (
        np.concatenate([getattr(round_, name) for round_ in columns])
        for name in ("median_us", "fast_us", "cpu_wait_us")
    )
    finished = (samples.rate > 0) & (latency_us > 0) & np.isfinite(latency_us)
    latency_us = np.where(finished, latency_us, np.nan)
    # At equal rates, the model gives each flow's links, and tells which flows are evidence at all.
    plain = observe(fabric, launch, replace(samples, rate=finished * 1.0, saturating=finished & False))
    hops = np.where(plain.local, 0, np.where(_is_undescribed(fabric, plain), -1, plain.n_trunks + 1))

    # A pair that is retested alone has no peers for bandwidth, but load is nothing to its latency.
    retested = samples.retest & ~samples.strayed & np.isin(plain.pair, plain.pair[plain.counts & finished])
    rows = np.flatnonzero(finished & (np.isfinite(plain.healthy) | retested))
    like = dense(combine(2 * samples.host_memory + plain.local, samples.method))[0]
    like = dense(
        combine(like, _line_rates(fabric, samples.src, samples.dst) * ~(plain.local | plain.by_node))
    )[0]
    expected_us, allowed_us = np.full((2, len(samples)), np.nan)
    tier_is_slow = np.zeros(len(samples), bool)
    expected_us[rows], allowed_us[rows], tier_is_slow[rows] = _expect(
        latency_us[rows], plain.pair[rows], hops[rows], like[rows], limit_us
    )

    excess = latency_us - expected_us
    limited = finished & ~plain.local & ~samples.strayed & (limit_us is not None)
    # Where the transport chose the NICs, one row stands for all the pairs between two nodes.
    scored = quantiles(plain.same_as[rows], (excess / allowed_us)[rows], 0.5, len(samples))[plain.same_as]
    return Delays(
        seen=_at_excess(plain, scored),
        src=samples.src,
        dst=samples.dst,
        latency_us=latency_us,
        expected_us=expected_us,
        allowed_us=allowed_us,
        hops=hops,
        tier_is_slow=tier_is_slow,
        limited=limited,
        over_limit=limited & (latency_us > (limit_us or np.inf)),
        busy=finished & ((wait_us > _EXPLAINING_SHARE * excess) | bool(launch.settings.get("share_gpu"))),
        uneven=fast_us - expected_us < _EXPLAINING_SHARE * excess,
        unwatched=finished & (wait_us < 0),
    )


def _line_rates(fabric: Fabric, src: Ints, dst: Ints) -> Ints:
    """Return a number for the line rates at each flow's two ends: each generation of NIC has its time."""
    rate = np.unique(np.nan_to_num(fabric.line_gbytes_per_s), return_inverse=True)[1]
    return pair_keys(rate[src], rate[dst])


def _is_undescribed(fabric: Fabric, seen: Observations) -> Bools:
    blind = seen.uses.flow[seen.uses.link >= links_of(fabric).first_undescribed]
    return np.asarray(np.bincount(blind, minlength=len(seen))[seen.same_as] > 0)


def _at_excess(plain: Observations, allowances: Floats) -> Observations:
    """Return the observations with each flow's excess as its level. Small messages load no link."""
    whole = np.where(np.isnan(allowances), np.nan, 1.0)
    allowances, never = np.nan_to_num(allowances), np.zeros(len(plain), bool)
    level = np.maximum(-np.sign(allowances) * np.log1p(np.abs(allowances) / _UNIT), DEAD / 2)
    level = np.where(plain.dead, DEAD, level)
    of_use = level[plain.uses.flow].astype(np.float32)
    return replace(
        plain,
        rate=np.where(plain.dead, 0, np.exp(level)),
        level=level,
        healthy=whole,
        fair=whole,
        likely=whole,
        if_hashed=whole,
        warn=np.full(len(plain), 1 / (1 + _WARN / _UNIT)),
        # The pairs of one node differ by design, as NVLink does from PCIe.
        fail=np.where(plain.local, 0, 1 / (1 + _FAIL / _UNIT)),
        loaded=never,
        crowded=never,
        blind=never,
        collided=never,
        may_have_collided=never,
        slow_everywhere=never,
        from_load=never,
        uses=replace(plain.uses, pooled=of_use, single=of_use, hashed=np.zeros(len(of_use), bool)),
    )


def _expect(
    latency_us: Floats, pair: Ints, hops: Ints, like: Ints, limit_us: float | None
) -> tuple[Floats, Floats, Bools]:
    """Return, by flow, the healthy latency, how much longer is still healthy, and `tier_is_slow`.

    Flows with the same `like` should take equally long, if they have as many hops. Hops may cost any time
    that keeps within `limit_us`. The allowance is the same for all hop counts, since delays add.
    """
    expected, allowed = np.zeros((2, len(pair)))
    capped = np.zeros(len(expected), bool)
    for _, alike in split(like):
        nearest = None
        for rows in (alike[own] for _, own in split(hops[alike] + 1)):
            usual, n_hops = _usual(latency_us[rows]), int(hops[rows[0]])
            if nearest and not (limit_us and usual <= limit_us):
                near_us, more_hops = nearest[0], n_hops - nearest[1]
                most = near_us + more_hops * max(near_us, _HOP_US)
                capped[rows], usual = usual > most, min(usual, most)
            elif n_hops > 0 and not nearest:
                nearest = usual, n_hops
            expected[rows] = usual
        least = _UNKNOWN_HOPS_US if (hops[alike] < 0).any() else _CABLE_US
        noise = _scatter(latency_us[alike], expected[alike], pair[alike])
        allowed[alike] = max(least, (_ALIKE - 1) * quantile_of(expected[alike], 0.5), _SCATTERS * noise)
    return expected, allowed, capped


def _usual(latency_us: Floats) -> float:
    """Return the median of the flows that are near the fastest."""
    return quantile_of(latency_us[latency_us <= _ALIKE * quantile_of(latency_us, _FAST_PAIRS)], 0.5)


def _scatter(latency_us: Floats, expected_us: Floats, pair: Ints) -> float:
    """Return the standard deviation of healthy flows: among pairs or among repeats, whichever is more.

    A fault is the same in every repeat, so it is in neither.
    """
    near = latency_us <= _ALIKE * expected_us
    among_pairs = quantile_of(np.abs(latency_us - expected_us)[near], 0.5) / _DEVIATIONS_IN_QUARTILE
    rows = np.flatnonzero(lowest(pair, latency_us, int(pair.max()) + 1)[pair] <= _ALIKE**2 * expected_us)
    rows = rows[np.argsort(pair[rows], kind="stable")]
    changes = np.abs(np.diff(latency_us[rows]))[np.diff(pair[rows]) == 0]
    changes = changes[changes > 0]  # the two rows of one exchange are one reading
    among_repeats = quantile_of(changes, 0.5) / _DEVIATIONS_IN_QUARTILE / 2**0.5 if len(changes) else 0.0
    return float(max(among_pairs, among_repeats))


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
