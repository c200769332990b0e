"""From the rounds of one or more steps to their faults."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.special import bdtr

from topodiag.analysis.diagnosis import rules, tuning
from topodiag.analysis.diagnosis.faults import (
    Fault,
    SlowPairs,
    WarnReason,
    analyze_pairs,
    lies_between_switches,
)
from topodiag.analysis.diagnosis.flows import Samples, count_pairs, line_rates
from topodiag.analysis.diagnosis.likelihood import Assumptions, Cause, Hypothesis, Scorer
from topodiag.analysis.diagnosis.observations import Loads, Observations, joined, loads_of, observe
from topodiag.analysis.diagnosis.search import Search
from topodiag.analysis.diagnosis.tables_fit import TablesCheck, TablesFit, TracesCheck, unconfirmed_across
from topodiag.analysis.diagnosis.totals import Totals
from topodiag.analysis.diagnosis.tuning import FEWEST_ROUNDS, OVER_LINE_RATE
from topodiag.analysis.thresholds import marks_for
from topodiag.arrays import Bools, combine, dense, distinct, split, total
from topodiag.capabilities import capabilities
from topodiag.journal.records import Launch
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import ANY_RAIL
from topodiag.topology.routes import links_of
from topodiag.topology.traced import TracedFabric, traced_fabric
from topodiag.units import format_speed

_LOADED_RETESTS = 24
"""The rounds with which two batches of retests load a suspect trunk."""
_SELDOM = 0.25
"""Where fewer of the flows that could collide seem to have, the switches may be spreading them."""


@dataclass(frozen=True)
class Diagnosis:
    """The faults, and all that they were found from."""

    fabric: Fabric
    """With its switches marked as assumed if the measurements contradict the wiring, or a `TracedFabric`."""
    launch: Launch
    scorer: Scorer
    totals: Totals
    loads: Loads
    faults: list[Fault]
    suspects: list[Cause]
    """More flows could prove or clear them."""
    unexplained: Bools
    pairs: SlowPairs
    incomplete: list[str]
    tables: TablesFit | None = None
    """Where forwarding tables were given, or the rounds were steered by traces."""

    @property
    def seen(self) -> Observations:
        """Return the observations."""
        return self.scorer.seen

    @property
    def weak(self) -> Bools:
        """Tell which flows a fault slowed, or are slow with no excuse."""
        weak, under = self.pairs.weak | self.seen.dead | self.seen.slow_everywhere, self.seen.under
        for fault in self.faults:
            weak[fault.rows] |= under[fault.rows] & (fault.fails | ~self.seen.collided[fault.rows])
        return weak[self.seen.same_as]


def diagnose(
    fabric: Fabric, launch: Launch, steps: Sequence[Samples], list_outliers: bool = True
) -> Diagnosis:
    """Find the faults. If the flows contradict the forwarding tables or the traces, do without those."""
    if traces := tuple(each for samples in steps for each in samples.traces):
        check: TablesCheck = TracesCheck(traced_fabric(fabric, traces), launch, steps)
    elif fabric.topology.tables:
        check = TablesCheck(fabric, launch, steps)
    else:
        return _on_wiring(fabric, launch, steps, list_outliers)
    fit = TablesFit(check.misfit())
    if not fit.misfit:
        found = _on_wiring(check.fabric, launch, steps, list_outliers)
        fit, faults = check.beside(found.fabric, found.faults)
    if fit.misfit:
        found = _on_wiring(fabric.without_tables, launch, steps, list_outliers)
        faults = unconfirmed_across(found.seen, found.faults)
    return replace(found, faults=faults, tables=fit)


def _on_wiring(fabric: Fabric, launch: Launch, steps: Sequence[Samples], list_outliers: bool) -> Diagnosis:
    """Find the faults. If the flows contradict the file, do without it and confirm none."""
    found = _diagnose(fabric, launch, steps, list_outliers)
    wrong = next(filter(None, (check(found) for check in WIRING_CHECKS)), None)
    if wrong:
        found = _diagnose(_undescribed(fabric), launch, steps, list_outliers)
    elif np.count_nonzero(found.seen.rate > OVER_LINE_RATE * found.seen.line) < FEWEST_ROUNDS:
        if slow_only_under_load(found.seen)[0] < 2:
            return found
        # Miscabling looks like a fault of some flows: whether they collide depends on what else runs.
        faults = [
            replace(f, confirmed=False) if (f.intermittent or f.partial) and f.measured else f
            for f in found.faults
        ]
        return replace(found, faults=faults)
    faults = [replace(fault, confirmed=False) for fault in found.faults]
    return replace(found, faults=faults, incomplete=[*filter(None, [wrong]), *found.incomplete])


@lru_cache(maxsize=1)
def _undescribed(fabric: Fabric) -> Fabric:
    switches = tuple(replace(switch, assumed=True) for switch in fabric.topology.switches)
    return Fabric(replace(fabric.topology, switches=switches))


def _diagnose(fabric: Fabric, launch: Launch, steps: Sequence[Samples], list_outliers: bool) -> Diagnosis:
    """Find the faults, taking the topology to be right."""
    # 1. Set each flow beside what healthy links would give it. The scorer adds the run's noise.
    by_step = [observe(fabric, launch, samples) for samples in steps]
    seen = joined(by_step)
    scorer = Scorer(fabric, seen, _assumptions(fabric, launch, seen))

    # 2. Find the parts that slow single flows. A cluster that is slow everywhere needs no search.
    everywhere, known = _slow_cluster(fabric, launch, seen)
    search = Search(scorer, known)
    faults = rules.faults_of(scorer, search.causes)

    # 3. Among the flows that are left, find the trunks that carry too little in all.
    causes = [fault.cause for fault in faults if fault.cause and not _may_be_short(scorer, fault)]
    totals = Totals(scorer, [each for cause in causes for each in (cause.best, *cause.alternatives)])
    short, maybe_short = ([], []) if links_of(fabric).exact else totals.search()
    faults += rules.faults_of(scorer, short)

    # 4. Add the suspects that are not proven, but are too slow to pass.
    if list_outliers:
        never_fast = [cause for cause in search.suspects if _never_fast(scorer, cause.best)]
        faults += [fault for fault in rules.faults_of(scorer, never_fast) if fault.kind != "path"]
        faults += rules.faults_of(scorer, [c for c in maybe_short if _stays_short(scorer, c.best)])

    # 5. Hold the faults against each other, and list the slow pairs that none of them explains.
    unexplained = ~known & ~_accounted_for(scorer, faults)
    faults = rules.reconcile(scorer, faults)
    if any(fault.warn_reason is WarnReason.OTHER_TRAFFIC for fault in faults):
        unexplained &= seen.dead | (seen.n_trunks == 0)
    pairs = analyze_pairs(scorer, unexplained, list_outliers)
    faults = [*everywhere, *faults, *pairs.faults]

    reasons = [line for each in zip(steps, by_step, strict=True) for line in about_the_samples(fabric, *each)]
    if not any(fault.fails for fault in faults):
        reasons += nothing_shown_healthy(seen, unexplained)
    loads, suspects = loads_of(seen, links_of(fabric)), [*search.suspects, *maybe_short]
    return Diagnosis(fabric, launch, scorer, totals, loads, faults, suspects, unexplained, pairs, reasons)


def _assumptions(fabric: Fabric, launch: Launch, seen: Observations) -> Assumptions:
    routing, exact = fabric.topology.routing, links_of(fabric).exact
    seldom_collided = bool(seen.collided.sum() <= _SELDOM * seen.crowded.sum())
    return Assumptions(
        pooled=exact or (seldom_collided and not seen.spread.any()),
        single_paths=routing != "adaptive" and not exact,
        fixed_routes=routing in ("static", "unknown") and not (exact or seen.at_random.any()),
        timed=not capabilities(launch.transport).from_logs,
        steered=isinstance(fabric, TracedFabric),
    )


def _may_be_short(scorer: Scorer, fault: Fault) -> bool:
    """Tell whether trunks that only some rounds showed to be slow may be short in all of them."""
    by_chance = fault.intermittent and fault.measured and scorer.seen.spread[fault.rows].all()
    return lies_between_switches(scorer.fabric, fault) and bool(fault.warn_reason or by_chance)


def _never_fast(scorer: Scorer, best: Hypothesis) -> bool:
    """Tell whether a part was slow in all its flows. That is no pass, though they are too few for proof."""
    seen, flows = scorer.seen, scorer.flows(best.part, best.ways)
    if not best.persistent or seen.collided[best.explains].any():
        return False
    return bool(seen.under[flows].all() and len(np.unique(seen.round[flows])) > 1)


def _stays_short(scorer: Scorer, best: Hypothesis) -> bool:
    """Tell whether trunks carried far too little through all their retests. That is no pass either."""
    seen, rows = scorer.seen, best.explains
    retested = len(np.unique(seen.round[rows[seen.retest[rows]]])) >= _LOADED_RETESTS
    return retested and np.exp(best.level) < scorer.fabric.topology.marks.peer_fail


def _accounted_for(scorer: Scorer, faults: Sequence[Fault]) -> Bools:
    """Tell which slow flows need no finding of their own: a faulty part's, whatever rate they read."""
    seen, known = scorer.seen, np.zeros(len(scorer.seen), bool)
    for fault in faults:
        known[fault.rows] = True
        if best := fault.cause and fault.cause.best:
            known[best.covers] = True
            if best.duty == 1 or fault.fails:
                flows = scorer.flows(best.part, best.ways)
                known[flows[seen.dead[flows] == (not fault.measured)]] |= (
                    fault.kind != "path" or best.persistent
                )
    return known


def _slow_cluster(fabric: Fabric, launch: Launch, seen: Observations) -> tuple[list[Fault], Bools]:
    """Return a fault where all flows are under their line rate or none finished, and the flows lost."""
    lost, faults = np.zeros(len(seen), bool), list[Fault]()
    for _, rows in split(2 * seen.step + seen.local):
        lost[rows] = seen.dead[rows].all() and count_pairs(seen.src[rows], seen.dst[rows]) > 1
    for local in (False, True):
        rows = np.flatnonzero((lost | seen.slow_everywhere) & (seen.local == local) & seen.counts)
        if not len(rows) or (local and faults and lost[rows].all()):
            continue
        worst = rows[np.argmin(np.where(lost[rows], 0, (seen.healthy / seen.line)[rows]))]
        measured, line = 0.0 if lost[worst] else float(seen.healthy[worst]), float(seen.line[worst])
        members = np.unique(np.r_[seen.src[rows], seen.dst[rows]])
        nodes = np.unique(fabric.node_of[members]).tolist()
        # Every flow between two nodes passes through both.
        both = tuple(fabric.topology.nodes[node].name for node in nodes) if len(nodes) == 2 else ()
        fails = not measured or measured < marks_for(fabric.topology.marks, launch).line_fail * line
        fault = Fault("cluster", fabric.topology.name, rows, measured, line, fails, members, candidates=both)
        faults.append(replace(fault, confirmed=not both))
    return faults, lost


_WRONG_FILE = (
    "The wiring is not the topology's: {}. No switch or uplink was analyzed, and nothing is confirmed; "
    "make the topology from the fabric itself with `topodiag topology import`, and run again."
)
_TOO_SMALL = (
    "The messages were too small to fill a link, so no cable was held to its rate; raise --size or -e."
)
_FAR_OVER = 1.3
"""One round this far over a trunk's line rate is no rounding or buffering."""
_COLLIDING_INSIDE = 0.15
"""Flows under one leaf share nothing, so no more than this share of them are outliers, round after round."""
_FEWEST_COLLIDING = 8
_FEWEST_FINE_ALONE, _BY_CHANCE = 3, 0.02
"""This many slow pairs must be fine alone, and faults that come and go must be this unlikely to do that."""
_SHARED_BY_TWO = 0.4
"""A flow that shares a healthy cable with one other still gets this share of what is expected of it."""


def beats_the_wiring(found: Diagnosis) -> str | None:
    """Where nodes share a leaf that the file keeps apart, traffic is faster than its uplinks allow."""
    fabric, seen, loads, links = found.fabric, found.seen, found.loads, links_of(found.fabric)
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


def collides_under_one_leaf(found: Diagnosis) -> str | None:
    """Where most nodes are racked otherwise, flows that should stay under one leaf slow each other."""
    seen, unexplained = found.seen, np.ones(len(found.seen), bool)
    for fault in found.faults:
        unexplained[fault.rows] = bool(fault.warn_reason) or (fault.intermittent and not fault.confirmed)
    inside = seen.counts & ~seen.local & ~seen.retest & ~seen.loaded & (seen.n_trunks == 0)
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
        f"{slow.sum() / inside.sum():.0%} of the flows that should stay under one leaf were slow under load, "
        "between ends that are fine elsewhere"
    )


def slow_only_under_load(seen: Observations) -> tuple[int, float]:
    """Count the pairs of one step that stayed slow where nothing could collide, and were then fine alone.

    Return the most that any step had, and the chance that faults which come and go would do that.
    """
    if not len(alone := seen.retests_alone):
        return 0, 1
    pair = dense(combine(seen.step, seen.pair))[0]
    beside = seen.counts & seen.retest & ~seen.crowded & ~seen.dead & np.isin(pair, pair[alone])
    beside[alone] = False
    slow = beside & (seen.rate < seen.fail * seen.fair)
    often = total(pair, slow, 0)[pair] > 1
    alone = alone[often[alone]]
    fine = alone[~np.isin(pair[alone], pair[alone[seen.under[alone]]])]
    by_step = distinct(seen.step[fine], pair[fine], seen.step[-1] + 1)
    often &= seen.step == np.argmax(by_step)
    usual = (np.count_nonzero(slow & often) + 1) / (np.count_nonzero(beside & often) + 2)
    chance = bdtr(np.count_nonzero((seen.under & often)[alone]), np.count_nonzero(often[alone]), usual)
    return int(by_step.max()), float(chance) * len(by_step)


def fine_only_alone(found: Diagnosis) -> str | None:
    """Where a few nodes are miscabled, more pairs are slow only under load than chance would explain."""
    n_fine, chance = slow_only_under_load(found.seen)
    if n_fine < _FEWEST_FINE_ALONE or chance > _BY_CHANCE:
        return None
    return _WRONG_FILE.format(
        f"{n_fine} pairs were slow beside flows that should share no cable with them, and fine alone"
    )


WIRING_CHECKS = [beats_the_wiring, collides_under_one_leaf, fine_only_alone]
"""Each says how the flows contradict the topology file, if they do."""


def about_the_samples(fabric: Fabric, samples: Samples, seen: Observations) -> Iterator[str]:
    """Yield what keeps one step's measurements from saying anything of its cables."""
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


def nothing_shown_healthy(seen: Observations, unexplained: Bools) -> Iterator[str]:
    """Refuse a pass where nearly all was slow, though collisions or outliers could account for each flow."""
    rows = seen.counts & ~seen.local & np.isfinite(seen.line)
    share = seen.rate[rows] / seen.fair[rows]
    uncollided = (unexplained & ~seen.may_have_collided)[rows] & (share < seen.fail[rows])
    if len(share) and (share.max() < _SHARED_BY_TWO or (uncollided.mean() > 0.5 and len(share) > 1)):
        yield (
            f"The typical flow read {np.median(share):.0%} of an even share of healthy links, and these "
            "rounds cannot tell slow links from collisions or outliers; measure some pairs alone, or run "
            "`topodiag diagnose`."
        )
