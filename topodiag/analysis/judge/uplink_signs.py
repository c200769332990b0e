"""Signs of bad uplinks that need no peers: too little got through, or slow flows keep coming."""

import numpy as np
from scipy.special import betainc

from topodiag.analysis.judge.crossings import Crossings, elsewhere
from topodiag.analysis.judge.grouping import row_of_highest, total
from topodiag.arrays import Bools, Floats

_FLOW_SCATTER = 0.5
"""The standard deviation of a hashed flow's rate, as a share of its mean."""
_EVEN_SHARING = 1.25
"""Flows that collide on a fabric that shares fairly differ by less than this factor."""
_DEEP = 0.4


def nearly_all_slow(crossings: Crossings) -> Bools:
    """Find where flows that nothing else could have slowed are almost all slow, under the heaviest load."""
    evidence, flow = crossings.evidence, crossings.flow
    even = ~crossings.crowded & np.isfinite(evidence.line[flow])
    if evidence.fabric.topology.routing == "adaptive":
        even &= crossings.loaded
    slow = even & (crossings.ratio < evidence.reference.warn[flow])
    found = crossings.sums(slow) >= np.maximum(3, 0.8 * crossings.sums(even))
    return found & (crossings.different(crossings.endpoint, slow) > 1) if found.any() else found


def total_too_low(crossings: Crossings) -> Bools:
    """Find where hashed flows together got less than the unluckiest healthy fabric gives."""
    evidence, flow = crossings.evidence, crossings.flow
    hashed = crossings.crowded & np.isfinite(
        crossings.tier.gbytes_per_s[crossings.group] + evidence.line[flow]
    )
    if not (hashed & evidence.slow[flow]).any():
        return np.zeros((crossings.tier.n_groups, 3), bool)
    floor = crossings.sums(np.where(hashed, (evidence.reference.warn * evidence.hashed(1))[flow], 0))
    measured = crossings.sums(evidence.samples.rate[flow] * hashed)
    draws = independent_draws(crossings, hashed)
    return np.asarray(measured < floor * np.exp(-4 * _FLOW_SCATTER / np.sqrt(np.maximum(draws, 0.1))))


def independent_draws(crossings: Crossings, ends: Bools) -> Floats:
    """Count the flows whose luck is their own: fixed routes repeat a destination's, and hashes a pair's."""
    samples, flow = crossings.evidence.samples, crossings.flow
    src, dst, size = samples.src[flow], samples.dst[flow], crossings.evidence.fabric.n_endpoints
    fixed = crossings.crowded & (crossings.evidence.fabric.topology.routing != "ecmp")
    either_way = ~crossings.crowded | samples.exchange[flow]
    pair = np.where(either_way, np.minimum(src, dst) * size + np.maximum(src, dst), src * size + dst)
    draws = crossings.different(np.where(fixed, dst * (size + 1), pair), ends)
    return draws / 2 if samples.exchange[flow[ends & fixed]].any() else draws


def unexplained_flows(crossings: Crossings) -> list[Bools]:
    """Return the ends of slow flows that no collision explains: at all, and if cables are shared evenly."""
    evidence = crossings.evidence
    deep = evidence.slow & (evidence.samples.rate < _DEEP * evidence.reference.healthy)
    if deep.any():
        deep &= ~evidence.collided(_EVEN_SHARING)
    return [evidence.telling[crossings.flow], deep[crossings.flow]]


def log_chance_of_recurring(crossings: Crossings, hits: Bools, prior: tuple[float, float]) -> Floats:
    """Return how likely a group is to collect this many hits at the rate of the flows that avoid it.

    `prior` is the hits and flows to add to theirs. A round counts twice at most, as one event can slow many flows.
    """
    if not hits.any():
        return np.zeros((crossings.tier.n_groups, 3))
    trunk, size = crossings.trunk, int(crossings.trunk.max()) + 1
    first = np.zeros(len(hits), bool)
    first[row_of_highest(trunk, trunk, size)] = True
    count, flows = total(trunk, hits.astype(float), size)[trunk], total(trunk, None, size)[trunk]
    others_hit = elsewhere(crossings.sums(hits)) + prior[0]
    rate = others_hit / (elsewhere(crossings.sums(np.ones(len(hits)))) + prior[1])
    expected = crossings.sums(first * np.minimum(2, flows * rate[crossings.group, 0]))
    seen = crossings.sums(first * np.minimum(2, count))
    # The negative binomial's tail: Poisson's, allowing for how little the others may say of the rate.
    tail = betainc(np.maximum(seen, 1), others_hit, expected / (expected + others_hit))
    return np.where(crossings.rounds(hits) >= 2, np.log(np.maximum(tail, 1e-300)), 0)
