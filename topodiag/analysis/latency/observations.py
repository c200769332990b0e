"""Turn a step's latencies into observations for the diagnosis's parts and search.

Bandwidth is set by a path's slowest link, but delays add along it. So a flow is observed by its *excess*, the
time beyond that of its peers: a part that adds 20 µs gives the same excess on a path of one hop as on one
of five. The model works on shares of a healthy rate, and is given `1 / (1 + excess / unit)`. A flow with no
excess then clears every link that it crossed, and one through two late parts is slower than either explains,
which the model counts against neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.diagnosis.observations import DEAD, Observations, observe
from topodiag.analysis.diagnosis.samples import gather, pair_keys
from topodiag.analysis.latency.peers import Times, expect
from topodiag.arrays import Bools, Floats, Ints, combine, dense, quantiles
from topodiag.journal.records import Launch, PairRound
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.links import links_of

_UNIT = 4.0
"""In allowances. It brings healthy scatter within the range that the model's noise can take."""
_WARN, _FAIL = 1.0, 2.0
"""The excess, in allowances, at which a flow warns and fails."""
_MOST = 0.5
"""An excuse holds if it accounts for this share of the excess."""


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
    hops = np.where(plain.local, 0, np.where(_is_undescribed(fabric, plain), -1, plain.n_links + 1))

    # A pair that is retested alone has no peers for bandwidth, but load is nothing to its latency.
    retested = samples.retest & ~samples.strayed & np.isin(plain.pair, plain.pair[plain.counts & finished])
    rows = np.flatnonzero(finished & (np.isfinite(plain.healthy) | retested))
    like = dense(combine(2 * samples.host_memory + plain.local, samples.method))[0]
    like = dense(
        combine(like, _line_rates(fabric, samples.src, samples.dst) * ~(plain.local | plain.by_node))
    )[0]
    found = expect(Times(latency_us[rows], plain.pair[rows], hops[rows], like[rows]), limit_us)
    expected_us, allowed_us = np.full((2, len(samples)), np.nan)
    tier_is_slow = np.zeros(len(samples), bool)
    expected_us[rows], allowed_us[rows] = found.expected_us, found.allowed_us
    tier_is_slow[rows] = found.tier_is_slow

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
        busy=finished & ((wait_us > _MOST * excess) | bool(launch.settings.get("share_gpu"))),
        uneven=fast_us - expected_us < _MOST * excess,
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
