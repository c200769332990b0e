"""Reasons to doubt the topology file or the measurement itself, each with its remedy."""

from collections.abc import Iterator

import numpy as np
from scipy.special import bdtr

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.loads import Loads
from topodiag.analysis.diagnosis.media import line_rates
from topodiag.analysis.diagnosis.observations import Observations
from topodiag.analysis.diagnosis.samples import Samples
from topodiag.arrays import Bools, combine, dense, distinct, total
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import ANY_RAIL
from topodiag.topology.routes import links_of
from topodiag.units import format_speed

_WRONG_FILE = (
    "The wiring is not the topology's: {}. No switch or uplink was judged, and nothing is confirmed; "
    "make the topology from the fabric itself with `topodiag topology import`, and run again."
)
_TOO_SMALL = (
    "The messages were too small to fill a link, so no cable was held to its rate; raise --size or -e."
)
_FAR_OVER = 1.3
"""One round this far over a trunk's line rate is no rounding or buffering."""
_COLLIDING_INSIDE = 0.15
"""Flows under one leaf share nothing, so no more than this share of them dip, round after round."""
_FEWEST_COLLIDING = 8
_FEWEST_FINE_ALONE, _BY_CHANCE = 3, 0.02
"""This many slow pairs must be fine alone, and faults that come and go must be this unlikely to do that."""
_SHARED_BY_TWO = 0.4
"""A flow that shares a sound cable with one other still gets this share of what is expected of it."""


def beats_wiring(fabric: Fabric, seen: Observations, loads: Loads) -> str | None:
    """Say where traffic did what the described wiring does not allow."""
    links = links_of(fabric)
    pinned = seen.counts & ~seen.dead & ~seen.local & ~seen.by_node & ~seen.site_profile
    stranded = np.flatnonzero(pinned & (fabric.island_of[seen.src] != fabric.island_of[seen.dst]))
    if len(stranded) and not fabric.assumed.any():
        ends = " and ".join(fabric.names[end[stranded[0]]] for end in (seen.src, seen.dst))
        return _WRONG_FILE.format(f"traffic passed between {ends}, which it does not join")
    # Only what leads up is a true cut: sideways, adaptive routing may take longer paths.
    rising = links.tier[links.head] > links.tier[links.tail]
    capacity = total(links.tail[rising], links.gbytes_per_s[links.trunks][rising], links.n_groups)
    rows = np.flatnonzero(rising[loads.link - links.first_trunk] & np.isfinite(loads.offered))
    group = links.tail[loads.link[rows] - links.first_trunk]
    slot, size = dense(combine(loads.round[rows], group))
    load = total(slot, loads.carried[rows], size)[slot] / capacity[group]
    over = load > tuning.OVER_LINE_RATE
    if (load > _FAR_OVER).any() or (distinct(group[over], slot[over], links.n_groups) > 1).any():
        switch = fabric.topology.switches[int(np.argmax(links.group_of == group[np.nanargmax(load)]))].name
        return _WRONG_FILE.format(
            f"the uplinks of {switch} would have carried {np.nanmax(load):.0%} of their line rate (or the "
            "pairs of a round did not run at the same time)"
        )
    return None


def groups_otherwise(seen: Observations, unexplained: Bools) -> str | None:
    """Say so if flows that should stay under one leaf slow each other, as they would on uplinks."""
    inside = seen.counts & ~seen.local & ~seen.retest & ~seen.loaded & (seen.n_links == 0)
    slow = inside & unexplained & ~seen.dead & (seen.rate < seen.fail * seen.fair)
    flows, slowed = (np.bincount(seen.round, rows) for rows in (inside, slow))
    busy = 2 * flows > flows.max(initial=0)
    colliding = (slowed > 1) & (slowed > _COLLIDING_INSIDE * flows)
    if slow.sum() < _FEWEST_COLLIDING or colliding[busy].mean() < tuning.MOST or busy.sum() < 2:
        return None
    alone = seen.counts & seen.retest & np.isin(seen.pair, seen.pair[slow], kind="table")
    if alone.any() and seen.under[alone].mean() > tuning.MOST:  # as slow by themselves: many faulty parts
        return None
    return _WRONG_FILE.format(
        f"{slow.sum() / inside.sum():.0%} of the flows that should stay under one leaf were slow in company, "
        "between ends that are fine elsewhere"
    )


def slow_only_in_company(seen: Observations) -> tuple[int, float]:
    """Count the pairs of one step that stayed slow where nothing could collide, and were then fine alone.

    Return the most that any step had, and the chance that faults which come and go would do that.
    """
    if not len(lone := seen.lone_retests):
        return 0, 1
    pair = dense(combine(seen.step, seen.pair))[0]
    beside = seen.counts & seen.retest & ~seen.crowded & ~seen.dead & np.isin(pair, pair[lone])
    beside[lone] = False
    slow = beside & (seen.rate < seen.fail * seen.fair)
    often = total(pair, slow, 0)[pair] > 1
    lone = lone[often[lone]]
    fine = lone[~np.isin(pair[lone], pair[lone[seen.under[lone]]])]
    by_step = distinct(seen.step[fine], pair[fine], seen.step[-1] + 1)
    often &= seen.step == np.argmax(by_step)
    usual = (np.count_nonzero(slow & often) + 1) / (np.count_nonzero(beside & often) + 2)
    chance = bdtr(np.count_nonzero((seen.under & often)[lone]), np.count_nonzero(often[lone]), usual)
    return int(by_step.max()), float(chance) * len(by_step)


def fine_only_alone(seen: Observations) -> str | None:
    """Say so if more pairs were slow only in company than chance would explain."""
    n_fine, chance = slow_only_in_company(seen)
    if n_fine < _FEWEST_FINE_ALONE or chance > _BY_CHANCE:
        return None
    return _WRONG_FILE.format(
        f"{n_fine} pairs were slow beside flows that should share no cable with them, and fine alone"
    )


def about_the_samples(fabric: Fabric, samples: Samples, seen: Observations) -> Iterator[str]:
    """Yield what keeps one step's figures from saying anything of its cables."""
    rows = np.flatnonzero(~seen.local & ~seen.dead & ~samples.strayed)
    if len(rows) and not samples.saturating[rows].any():
        yield _TOO_SMALL
        return
    if len(rows) and np.isnan(seen.healthy[rows]).all():
        yield (
            "One pair was measured, and there is no line rate to hold it to, so it has nothing to be "
            "compared with; measure more pairs, or one NIC a host with a topology that gives its speed."
        )
    if fabric.topology.rails == (ANY_RAIL,):  # its one cable stands for any number of a host's NICs
        return
    rate, line = samples.rate[rows], line_rates(fabric, samples)[rows]
    # Where any NIC of a node may have carried a flow, only the node's total has a limit.
    unpinned, node = (samples.site_profile | seen.by_node)[rows], fabric.node_of[samples.src[rows]]
    if unpinned.any():
        sender, size = dense(combine(samples.round[rows], node))
        rate = np.where(unpinned, total(sender, rate, size)[sender], rate)
        line = np.where(unpinned, np.bincount(fabric.node_of, fabric.line_gbytes_per_s)[node], line)
    over = np.flatnonzero(samples.saturating[rows] & (rate > tuning.OVER_LINE_RATE * line))
    if len(over):
        worst = over[np.argmax((rate / line)[over])]
        end = fabric.topology.endpoints[samples.src[rows[worst]]]
        yield (
            f"{len(over):,} of {len(rows):,} flows read above their line rate: "
            f"{end.node if unpinned[worst] else end.label} sent {format_speed(rate[worst])} over links of "
            f"{format_speed(line[worst])}. They took another network, the topology's speed is too low, or "
            "the transfers were short enough to be buffered; check the speed and which NICs the transport "
            "uses, or raise --size."
        )


def nothing_shown_sound(seen: Observations, unexplained: Bools) -> Iterator[str]:
    """Refuse a pass where nearly all was slow, though collisions or dips could account for each flow."""
    rows = seen.counts & ~seen.local & np.isfinite(seen.line)
    share = seen.rate[rows] / seen.fair[rows]
    telling = (unexplained & ~seen.may_have_collided)[rows] & (share < seen.fail[rows])
    if len(share) and (share.max() < _SHARED_BY_TWO or (telling.mean() > 0.5 and len(share) > 1)):
        yield (
            f"The typical flow read {np.median(share):.0%} of an even share of sound links, and these rounds "
            "cannot tell slow links from flows that collide or dip; measure some pairs alone, or run "
            "`topodiag diagnose`."
        )
