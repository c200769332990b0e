"""Each flow beside what healthy links would have given it, and what it shows of each link it crossed.

A *level* is the logarithm of a share of healthy capacity: 0 for a healthy link, −0.69 for one at half rate.
A flow shows that every link it crossed has at least some level, and that one of them has no more.

Take a flow that read 24.2 GB/s under one leaf, where its peers read 48.5. Its `healthy` is 48.5. It shared no
link, so its `fair` is the same, and that is what a finding calls "expected". Its `level` is ln(24.2 / 48.5) =
−0.69, and so is that of both its `Uses`: the sender's link and the receiver's. Had it shared a full cable
with one other flow, `fair` would be 24.2 and its level 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from topodiag.analysis.diagnosis.collisions import Collisions
from topodiag.analysis.diagnosis.flows import (
    Media,
    Samples,
    Sharing,
    classify_flows,
    count_pairs,
    pair_keys,
    reverse_rows,
    routes_of,
)
from topodiag.analysis.diagnosis.tuning import (
    EVEN_SHARING,
    HEALTHY_SPREAD,
    MOST,
    NOMINAL,
    PERSISTENT_DIFFERENCE,
)
from topodiag.analysis.thresholds import marks_for
from topodiag.arrays import (
    Bools,
    Floats,
    Ints,
    combine,
    dense,
    highest,
    or_else,
    quantile_of,
    quantiles,
    split,
    total,
)
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Marks
from topodiag.topology.routes import Links, Routes, links_of

DEAD = -12.0
"""The level of a transfer that never finished."""


@dataclass(frozen=True)
class Uses:
    """A row for each link that each observation crossed."""

    flow: Ints
    link: Ints
    pooled: Floats
    """The level at which the link, shared fairly by all its flows, would hold this one to what it read."""
    single: Floats
    """The same for the one cable of it that the flow was on, shared with no more flows than it had to be.

    For a flow that was spread over several cables, it is the level of them all, under typical hashing.
    """
    scatter: Floats
    """The standard deviation that hashing such a flow adds to `single`."""
    share: Floats
    """Of the flow's traffic, on average."""
    hashed: Bools
    """Flows could collide on its cables."""


@dataclass(frozen=True)
class Observations:
    """A row for each measured direction of one or more steps. Variables that hold them are called `seen`.

    Rates are in GB/s, and NaN is unknown.
    """

    step: Ints
    round: Ints
    period: Ints
    """The round, for the purpose of time. Retests pick slow flows, so they count with the round before."""
    src: Ints
    dst: Ints
    pair: Ints
    """The same number for the repeats of one pair, in one direction and one step, and by one traced route."""
    source_port: Ints
    rate: Floats
    status: Ints
    retest: Bools
    exchange: Bools
    two_way: Bools
    """It shows the slower direction of an exchange."""
    site_profile: Bools
    saturating: Bools
    local: Bools
    """It stayed inside a node or an NVLink domain."""
    by_node: Bools
    """The transport chose among its nodes' NICs."""
    same_as: Ints
    """The row that is scored for it."""
    counts: Bools
    """It is scored: it is evidence, and no other row stands for it."""
    line: Floats
    """Its line rate, where it is held to one."""
    healthy: Floats
    """What it should give alone."""
    fair: Floats
    """What it should give beside the other flows of its round, if none collide."""
    likely: Floats
    """The same on average, with the collisions that the topology's routing brings."""
    if_hashed: Floats
    """The same under random hashing, whatever the topology says."""
    hash_variance: Floats
    """What it adds under random hashing to the variance of its round's total, in (GB/s)²."""
    warn: Floats
    fail: Floats
    """Its thresholds, as shares of `fair`."""
    level: Floats
    """The level of its fullest link: near 0, healthy links explain its rate."""
    n_trunks: Ints
    """The trunks that it crossed: 0 under one leaf, and 2 across a spine."""
    loaded: Bools
    """It shared a link with enough others for that to matter."""
    crowded: Bools
    """It could collide with others."""
    at_random: Bools
    """The switches are said or seen to hash, so new pairs take cables at random."""
    rehashed: Bools
    """So does the same pair, when it is repeated."""
    queue_pairs: Ints
    """Those that took paths of their own."""
    spread: Bools
    """Its queue pairs were hashed apart, over several cables of a trunk."""
    blind: Bools
    """It shared links of unknown capacity, or with an unknown load."""
    collided: Bools
    may_have_collided: Bools
    """Its rate fits a collision, if cables are shared evenly; and if they are not."""
    slow_everywhere: Bools
    from_load: Bools
    """Both are as in `Baseline`."""
    uses: Uses

    def __len__(self) -> int:
        return len(self.src)

    @cached_property
    def dead(self) -> Bools:
        """Tell which transfers never finished."""
        return np.asarray(self.rate == 0)

    @cached_property
    def under(self) -> Bools:
        """Tell which flows are under their threshold, for whatever reason."""
        return (self.rate < self.warn * self.fair) | self.dead

    @cached_property
    def recovered(self) -> Bools:
        """Tell which flows' pairs were retested, and were fine in more than three quarters of the retests."""
        again = self.counts & self.retest
        fine, repeats = (total(self.pair, rows, 0)[self.pair] for rows in (again & ~self.under, again))
        return np.asarray(fine > MOST * repeats)

    @cached_property
    def retests_alone(self) -> Ints:
        """Return the retests that had the whole network to themselves."""
        rows = np.flatnonzero(self.counts & self.retest & ~self.local)
        return np.asarray(rows[np.bincount(self.round[rows])[self.round[rows]] == 1])

    def sides(self, rows: Bools, n_endpoints: int) -> Bools:
        """Tell which endpoints sent one of these flows, and which received one."""
        return np.array([np.bincount(end[rows], minlength=n_endpoints) > 0 for end in (self.src, self.dst)])


def observe(fabric: Fabric, launch: Launch, samples: Samples, fixed: bool = False) -> Observations:
    """Hold the samples of one step against the wiring. `fixed` rules out that unknown routing is adaptive."""
    topology, links, size = fabric.topology, links_of(fabric), len(samples)
    media, reverse = classify_flows(fabric, launch, samples), reverse_rows(samples)
    routes, rate, line = routes_of(fabric, media, samples.source_port), media.rate, media.line
    flow, link, adaptive = routes.flow, routes.link, topology.routing == "adaptive"
    n_trunks = np.bincount(flow, (link >= links.first_trunk) * routes.share, size).round().astype(np.int32)

    # 1. What the flows of each round shared, and where they could collide.
    sharing = Sharing(links, routes, _slots(links, routes, media, samples), rate, line, adaptive)
    collisions = Collisions(sharing, "static" if fixed or links.exact else topology.routing, samples)
    beside_lost = _beside_lost_flows(sharing, collisions, media)
    crowded = sharing.any_use(collisions.hashed | sharing.blind) | beside_lost
    loaded = sharing.loaded | crowded

    # 2. What each flow would have read with its links to itself.
    pooled, single, unshared = _unshared_rates(sharing, collisions, media, adaptive)

    # 3. What a healthy flow reads, from its peers, and the thresholds that follow.
    exchanged = samples.exchange & ~media.local
    one_way_retest = ~samples.exchange & samples.retest & ~media.local
    # Flows that beat their share took paths that are not in the file: no host is faster than its link.
    possible = np.fmin(unshared, np.maximum(line, rate))
    readings = Readings(
        media.src, media.dst, possible, line, crowded, loaded, n_trunks == 0, exchanged, one_way_retest
    )
    baseline = find_baseline(readings, media.peers, marks_for(topology.marks, launch))
    healthy = np.where(media.on_a_link, baseline.healthy, np.nan)
    warn, fail = (np.where(samples.saturating, 1, 0.5) * mark for mark in (baseline.warn, baseline.fail))
    if media.peerless.any():
        healthy, warn, fail = _among_unlike_pairs(media, healthy, warn, fail)
    evidence = np.isfinite(healthy) | (rate == 0)
    # Levels are taken against this: `healthy`, less the few percent that more hops or load cost by design.
    standard = healthy * _loss_by_design(unshared / healthy, n_trunks, loaded)

    # 4. What it should read beside the other flows of its round, and whether a collision explains less.
    fair_share = sharing.fair_share(collisions.queue_pairs)
    fair_share = np.minimum(fair_share, fair_share[reverse])
    collided, may_have_collided = (
        found | found[reverse] | beside_lost for found in collisions.explain(rate, standard, links.exact)
    )
    held = collided & (rate < warn * healthy * fair_share)
    if topology.routing == "unknown" and not (fixed or collisions.random) and held.any():
        even = collisions.evened_out(held)
        spared = crowded & (rate > EVEN_SHARING * healthy * fair_share)  # only fixed paths spare a flow
        if even[held].mean() > NOMINAL and spared.sum() < (1 - MOST) * held.sum():  # the routing is adaptive
            collided &= ~even
    hashed = standard * np.minimum(collisions.hashing.mean, fair_share)
    keep = slice(None) if evidence.all() else evidence[flow]
    use_standard, use_dead, spread = standard[flow], (rate == 0)[flow], sharing.any_use(collisions.spread)
    pair = combine(2 * media.src + media.local, media.dst)
    planned = np.bincount(samples.round, ~samples.retest) > 0
    return Observations(
        step=np.zeros(size, np.int32),
        round=samples.round,
        period=np.maximum(np.cumsum(planned) - 1, 0)[samples.round],
        src=media.src,
        dst=media.dst,
        pair=dense(combine(pair, samples.source_port * links.exact))[0][media.same_as],
        source_port=samples.source_port,
        rate=rate,
        status=samples.status,
        retest=samples.retest,
        exchange=samples.exchange,
        two_way=media.two_way[media.same_as],
        site_profile=samples.site_profile,
        saturating=samples.saturating,
        local=media.local,
        by_node=media.by_node,
        same_as=media.same_as,
        counts=evidence & (media.same_as == np.arange(size)),
        line=line,
        healthy=healthy,
        fair=healthy * fair_share,
        likely=hashed if collisions.random else healthy * fair_share,
        if_hashed=hashed,
        hash_variance=healthy**2 * collisions.hashing.variance,
        warn=warn,
        fail=fail,
        level=_level(np.where(warn > 0, unshared, standard), standard, rate == 0),
        n_trunks=n_trunks,
        loaded=loaded,
        crowded=crowded,
        at_random=np.full(size, collisions.random),
        rehashed=spread | collisions.anew,
        queue_pairs=collisions.queue_pairs,
        spread=spread,
        blind=sharing.any_use(sharing.blind) | beside_lost,
        collided=collided & (rate > 0),
        may_have_collided=may_have_collided & (rate > 0),
        slow_everywhere=baseline.slow_everywhere,
        from_load=baseline.from_load,
        uses=Uses(
            media.same_as[flow[keep]],
            link[keep],
            _level(pooled, use_standard, use_dead)[keep].astype(np.float32),
            _level(single, use_standard, use_dead)[keep].astype(np.float32),
            collisions.scatter[keep].astype(np.float32),
            routes.share[keep].astype(np.float32),
            collisions.hashed[keep],
        ),
    )


def _slots(links: Links, routes: Routes, media: Media, samples: Samples) -> Ints:
    """Return for each use a key that is the same for the flows which shared that link at that time."""
    flow, link = routes.flow, routes.link
    # Undescribed wiring is one link, in which the two directions of an exchange do not meet.
    back = (link >= links.first_undescribed) & (samples.exchange & (media.src > media.dst))[flow]
    # What a node's own flows share is in their class of peers.
    apart = np.flatnonzero(media.by_node[flow] & (link < links.first_local))
    slot = combine(samples.round[flow], 2 * link + back) + len(apart)
    slot[apart] = np.arange(len(apart))[::-1]
    return slot


def _beside_lost_flows(sharing: Sharing, collisions: Collisions, media: Media) -> Bools:
    """Tell which spread flows shared a trunk with one that was lost between working ends.

    One dead path loses a whole flow, while its other queue pairs put an unknown load on the cables.
    """
    alive = media.rate > 0
    if alive.all() or not collisions.spread.any():
        return np.zeros(len(alive), bool)
    lost = ~alive & np.isin(media.src, media.src[alive]) & np.isin(media.dst, media.dst[alive])
    n_lost = total(sharing.slot, lost[sharing.flow], sharing.n_slots)[sharing.slot]
    return sharing.any_use(collisions.spread & (n_lost > 0))


def _unshared_rates(
    sharing: Sharing, collisions: Collisions, media: Media, adaptive: bool
) -> tuple[Floats, ...]:
    """Return, in GB/s, what a flow would read alone on a link that held it to its rate when shared.

    The first two are by use, as `Uses.pooled` and `Uses.single`. The third is by flow, for its fullest link.
    """
    rate = media.rate[sharing.flow]
    pooled = sharing.implied_capacity() / sharing.capacity * media.line[sharing.flow]
    # Without a line rate, only the flow's own rate says how full its links were.
    np.copyto(pooled, rate, where=np.isnan(sharing.capacity))
    room = or_else(sharing.room * collisions.width, 1)
    single = np.where(sharing.trunk, rate / room, pooled)
    np.maximum(single, pooled, out=single, where=collisions.hashed & sharing.oversubscribed)
    fullest = np.maximum(sharing.tightest(pooled if adaptive else np.maximum(pooled, single)), 0)
    np.maximum.at(fullest, media.same_as, fullest.copy())
    np.divide(rate, collisions.usual_limit, out=single, where=collisions.spread)
    return pooled, single, fullest[media.same_as] * media.on_a_link


def _level(reading: Floats, standard: Floats, dead: Bools) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        level = reading / standard
        np.log(level, out=level)
    level[np.isnan(level)] = 0
    level[level < DEAD / 2] = DEAD / 2
    level[dead] = DEAD
    return level


def _among_unlike_pairs(media: Media, healthy: Floats, warn: Floats, fail: Floats) -> tuple[Floats, ...]:
    """Pairs of one node differ by design, so only a GPU that is slow with every partner gets a warning."""
    rows = media.peerless & (media.rate > 0) & np.isfinite(healthy)
    if not rows.any():
        return healthy, warn, fail
    usual = quantile_of(media.rate[rows], 0.5)
    sides = np.array([2 * media.src, 2 * media.dst + 1])
    best = highest(sides[:, rows].ravel(), np.tile(media.rate[rows], 2), int(sides.max()) + 1)
    cleared = rows & (best[sides].min(axis=0) >= warn * usual)
    return np.where(rows, usual, healthy), np.where(cleared, 0, warn), np.where(rows, 0, fail)


def _loss_by_design(share: Floats, n_trunks: Ints, loaded: Bools) -> Floats:
    """Return by how much each flow's class runs under the best, where that is a matter of design.

    A class is the flows with as many hops, under load or not. Its upper quartile stands for it, so that
    faults in it have no say.
    """
    kind, known = 2 * n_trunks + loaded, share > 0
    upper = quantiles(kind[known], share[known], MOST, 2 * int(n_trunks.max(initial=0)) + 2)
    factor = upper / upper[np.argmax(total(kind[known], ~loaded[known], len(upper)))]
    benign = (factor > 1 - PERSISTENT_DIFFERENCE) & (factor <= 1)
    factor = np.where(benign, factor, np.repeat(np.where(benign, factor, 1)[::2], 2))
    return np.asarray(factor[kind])


def joined(steps: Sequence[Observations]) -> Observations:
    """Return the observations of several steps as one table, numbered on."""
    if len(steps) == 1:
        return steps[0]
    starts = np.cumsum([0, *map(len, steps)])

    def column(tables: Sequence[Any], name: str) -> Any:
        pieces = [getattr(table, name) for table in tables]
        if name in ("flow", "same_as"):
            pieces = [piece + start for piece, start in zip(pieces, starts, strict=False)]
        elif name in ("step", "round", "period", "pair"):
            firsts = np.cumsum([0, *(piece.max(initial=0) + 1 for piece in pieces)])
            pieces = [piece + first for piece, first in zip(pieces, firsts, strict=False)]
        return np.concatenate(pieces)

    uses = Uses(*(column([step.uses for step in steps], field.name) for field in fields(Uses)))
    return Observations(
        **{field.name: column(steps, field.name) for field in fields(Observations)[:-1]}, uses=uses
    )


_HIGHEST_THRESHOLD = 0.98
_STRAY_SHARE = 0.02
"""If more of its flows than this are fast, a class is not slow as a whole."""
FEWEST_ALONE = 3
"""This many pairs, each run alone, show what the hosts can do."""


@dataclass(frozen=True)
class Readings:
    """Columns by flow."""

    src: Ints
    dst: Ints
    rate: Floats
    """What it would read with its links to itself, if they are healthy and fairly shared; 0 if unknown."""
    line: Floats
    crowded: Bools
    """It could have collided, so its rate may be far too low."""
    loaded: Bools
    near: Bools
    """It crossed no trunk."""
    exchange: Bools
    one_way_retest: Bools
    """Both are of flows across the network."""


@dataclass(frozen=True)
class Baseline:
    """Columns by flow. The thresholds are shares of the expected rate."""

    healthy: Floats
    """What it should give alone, in GB/s. NaN if it has neither peers nor a line rate."""
    warn: Floats
    fail: Floats
    slow_everywhere: Bools
    """Its peers are all under the line rate's threshold, and `healthy` is what they give."""
    from_load: Bools
    """`healthy` is known only from flows that shared links, and the hosts may be able to do more."""


def find_baseline(readings: Readings, peers: Ints, marks: Marks) -> Baseline:
    """Find the healthy rate of each class of `peers`, whose flows all have the same line rate."""
    line, healthy = readings.line, NOMINAL * readings.line
    low, from_load = np.zeros((2, len(line)), bool)
    for _, rows in split(peers):
        if len(seen := rows[readings.rate[rows] > 0]):
            healthy[rows], low[rows], from_load[rows] = _class_rate(readings, seen, marks)
    # One direction is no slower than an exchange, which matters where all the retests are of faulty parts.
    if readings.exchange.any() and len(rows := np.flatnonzero(readings.one_way_retest)):
        known = readings.exchange & np.isfinite(healthy)
        size = int(max(readings.src.max(), readings.dst.max())) + 1
        of_end = highest(readings.src[known], healthy[known], size)
        exchanged = np.minimum(of_end[readings.src[rows]], of_end[readings.dst[rows]])
        low[rows] &= healthy[rows] > HEALTHY_SPREAD * exchanged
        healthy[rows] = np.fmax(healthy[rows], np.where(exchanged > 0, exchanged, np.nan))
    # A slow class among healthy ones is a set of faulty parts, and not a slow cluster.
    low &= 2 * low.sum() > np.isfinite(line).sum()
    by_line = ~low & (healthy < marks.line_warn * line)
    healthy[by_line] = max(NOMINAL, marks.line_warn) * line[by_line]
    # What a full trunk carries says little of what a host can do alone.
    alone = from_load & ~low & ~readings.loaded

    def threshold(of_peers: float, of_line_rate: float) -> Floats:
        of_line = of_line_rate * line / healthy
        return np.select(
            [by_line, alone], [of_line, np.fmax(of_line, of_peers)], _stricter(of_peers, of_line)
        )

    warn, fail = threshold(marks.peer_warn, marks.line_warn), threshold(marks.peer_fail, marks.line_fail)
    return Baseline(healthy, np.maximum(warn, fail), fail, low, from_load)


def _stricter(of_peers: float, of_line: Floats) -> Floats:
    """Apply the line rate's threshold too, unless the whole class is under it: that is one finding."""
    return np.where(of_line <= 1, np.maximum(of_peers, np.minimum(of_line, _HIGHEST_THRESHOLD)), of_peers)


def _class_rate(readings: Readings, rows: Ints, marks: Marks) -> tuple[float, bool, bool]:
    """Return a class's typical rate, whether that proves it all slow, and whether it was read under load."""
    src, dst, rate = readings.src[rows], readings.dst[rows], readings.rate[rows]
    alone, crowded, floor = (
        ~readings.loaded[rows],
        readings.crowded[rows],
        marks.line_warn * readings.line[rows[0]],
    )
    # A pair can be held against its own other runs, but agreeing with them proves nothing.
    if np.isnan(floor) and not np.ptp(pair_keys(src, dst)) and rate.min() > marks.peer_fail * rate.max():
        return np.nan, False, False
    rest, inside = ~alone, alone & readings.near[rows]
    if 4 * inside.sum() > alone.sum() > FEWEST_ALONE**2:  # those that cross trunks may all be slower
        near, any_ = (typical(rate[these], src[these], dst[these]) for these in (inside, alone))
        alone = inside if near >= HEALTHY_SPREAD * any_ else alone
    by_itself, under_load = (
        typical(rate[these], src[these], dst[these]) if these.any() else 0.0 for these in (alone, rest)
    )
    if not rest.any() and not by_itself < floor:
        return by_itself, False, False
    members, pairs = dense(np.r_[src, dst])[1], count_pairs(src, dst)
    # The flows that ran alone may all be retests of a faulty part, and load never makes a flow faster.
    if 2 * dense(np.r_[src[alone], dst[alone]])[1] > members and by_itself > HEALTHY_SPREAD * under_load:
        fast = alone & (rate >= max(floor, by_itself / marks.peer_fail))
        if by_itself < floor and fast.sum() > max(FEWEST_ALONE, _STRAY_SHARE * alone.sum()):
            return quantile_of(rate[fast], 0.5), False, False
        return by_itself, by_itself < floor and members > 2, False
    # A few pairs may all lie at the top of the healthy spread.
    best = by_itself if under_load < HEALTHY_SPREAD * by_itself else under_load
    sampled = count_pairs(src[alone], dst[alone]) >= FEWEST_ALONE and by_itself >= HEALTHY_SPREAD * best
    # With no topology, some of many partners share a leaf.
    proven = sampled or not crowded.any() or 2 * pairs >= FEWEST_ALONE * members > 2 * np.sum(~crowded)
    return best, bool(best < floor and proven and members > 2 and np.mean(rate >= floor) < _STRAY_SHARE), True


def typical(rate: Floats, src: Ints, dst: Ints) -> float:
    """Return the median of the healthy flows, even where a fault slows most of them.

    Those are the flows within the healthy spread of what the faster endpoints reach.
    """
    side, size = dense(np.concatenate([2 * src, 2 * dst + 1]))
    top = -quantile_of(-highest(side, np.tile(rate, 2), size), 0.25)
    middle = quantile_of(rate[rate >= HEALTHY_SPREAD * top], 0.5)
    return quantile_of(rate[rate >= min(HEALTHY_SPREAD * top, NOMINAL * middle)], 0.5)


@dataclass(frozen=True)
class Loads:
    """A row for each trunk and round with traffic. Rates are in GB/s."""

    link: Ints
    round: Ints
    n_flows: Floats
    carried: Floats
    likely: Floats
    """What a healthy one would have carried."""
    offered: Floats
    """The share of its line rate that flows at their own line rates would have filled; NaN if unknown."""


def loads_of(seen: Observations, links: Links) -> Loads:
    """Add up the flows on each trunk."""
    uses = np.flatnonzero((seen.uses.link >= links.first_trunk) & (seen.uses.link < links.first_undescribed))
    flow, link, share = seen.uses.flow[uses], seen.uses.link[uses], seen.uses.share[uses]
    slot, size = dense(combine(seen.round[flow], link))
    member = np.zeros(size, int)
    member[slot] = np.arange(len(slot))
    link, round_ = link[member], seen.round[flow[member]]
    carried, likely, offered = (
        total(slot, share * rate[flow], size)
        for rate in (seen.rate, seen.likely, seen.line * seen.fair / seen.healthy)
    )
    return Loads(link, round_, total(slot, None, size), carried, likely, offered / links.gbytes_per_s[link])
