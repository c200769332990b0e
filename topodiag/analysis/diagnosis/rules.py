"""Rules."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.faults import Fault, WarnReason, lies_between_switches, middle_flow
from topodiag.analysis.diagnosis.likelihood import Hypothesis, Scorer
from topodiag.analysis.diagnosis.parts import LEAF, RAIL
from topodiag.analysis.diagnosis.tuning import HEALTHY_SPREAD, MOST, NOMINAL, PROOF
from topodiag.arrays import (
    Bools,
    Floats,
    Ints,
    Ranked,
    combine,
    dense,
    distinct,
    highest,
    quantiles,
    split,
    total,
)
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import Links, links_of


def reconcile(fabric: Fabric, scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Keep each fault once, and confirm none that another could account for."""
    faults = without_partners(scorer, _without_repeats(scorer, _both_ways_as_one(faults)))
    faults = _unsure_of_whole_groups(fabric, _unsure_within_a_rival(scorer, faults))
    return _unsure_where_they_meet(fabric, scorer, faults)


def unsure_under_slow_spines(fabric: Fabric, faults: list[Fault]) -> list[Fault]:
    """Confirm no fault in some of a leaf's uplinks under faulty spines: one slow spine looks the same."""
    upper = [f for f in faults if f.kind in ("switch", "cluster") and lies_between_switches(fabric, f)]

    def on_a_link(fault: Fault) -> Fault:
        over_it = (f for f in upper if fault.kind == "uplinks" and fault.endpoints[0] in f.endpoints)
        spines = next(over_it, None) if fault.partial else None
        return reduce(_or_else, spines.candidates or [spines.target], fault) if spines else fault

    return list(map(on_a_link, faults))


def as_whole_nodes(fabric: Fabric, faults: list[Fault]) -> list[Fault]:
    """Make one finding of a node whose endpoints are all slow alike, or slower within a wider fault."""
    within, own = _wider_faults(fabric, faults), dict[int, list[Fault]]()
    for fault in (
        f for f in faults if f.kind == "endpoint" and f.measured and f.candidates and not f.warn_reason
    ):
        own.setdefault(int(fabric.node_of[fault.endpoints[0]]), []).append(fault)
    sizes, kept = np.bincount(fabric.node_of), dict(zip(faults, faults, strict=True))
    for node, its in own.items():
        ends = np.unique([fault.endpoints[0] for fault in its])
        clear = [fault for fault in its if not within[fault.endpoints[0]]]
        if not (clear and 1 < len(ends) == sizes[node]):
            continue
        first, name = clear[0], fabric.topology.nodes[node].name
        if all(_as_deep(f, first) or (f not in clear and f.ratio < first.ratio) for f in its):
            kept = {old: new for old, new in kept.items() if old is first or old not in its}
            kept[first] = replace(
                first,
                kind="node",
                target=name,
                rows=np.unique(np.concatenate([fault.rows for fault in its])),
                fails=any(fault.fails for fault in clear),
                endpoints=ends,
                links=np.concatenate([fault.links for fault in its]),
                candidates=tuple(dict.fromkeys([name, *(other for f in its for other in f.candidates)])),
            )
    return list(kept.values())


def _wider_faults(fabric: Fabric, faults: list[Fault]) -> Ints:
    """Return for each endpoint how many faults of wider parts hold it."""
    wider = (fault.endpoints for fault in faults if fault.kind != "endpoint")
    return np.bincount(np.concatenate([[], *wider]).astype(int), minlength=fabric.n_endpoints)


def _unsure_within_a_rival(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Confirm no part whose slow flows mostly crossed a candidate of another finding that is as deep."""
    contested = ((fault, fault.cause) for fault in faults if fault.cause and fault.cause.alternatives)
    alternatives = [
        (fault, h, scorer.flows(h.part, h.ways))
        for fault, cause in contested
        for h in (cause.best, *cause.alternatives)
        if h.duty == 1 or scorer.parts.kind(h.part).trunks
    ]
    crossed = np.zeros(len(scorer.seen), bool)
    for *_, flows in alternatives:
        crossed[flows] = True

    def on_a_link(fault: Fault) -> Fault:
        if not fault.confirmed or crossed[fault.rows].mean() < MOST:
            return fault
        wider = (
            h.part
            for f, h, flows in alternatives
            if (h.duty == 1 or fault.partial)
            and _as_deep(fault, f)
            and np.isin(fault.rows, flows).mean() >= MOST
        )
        names = dict.fromkeys([fault.target, *(name for part in wider for name in scorer.parts.names(part))])
        return replace(fault, confirmed=False, candidates=tuple(names)) if len(names) > 1 else fault

    return list(map(on_a_link, faults))


def _unsure_of_whole_groups(fabric: Fabric, faults: list[Fault]) -> list[Fault]:
    """Where all the members of a leaf or a rail are slow, the least slow may only show the whole."""
    links, topology = links_of(fabric), fabric.topology
    name_of = dict(zip(links.group_of.tolist(), (switch.name for switch in topology.switches), strict=True))
    leaves = (
        (name_of[leaf], links.port_endpoint[ports])
        for leaf, ports in split(links.port_leaf)
        if not links.assumed[leaf]
    )
    rails = ((topology.rails[rail], ends) for rail, ends in split(fabric.rail_of) if len(topology.rails) > 1)
    changed: dict[Fault, Fault] = {}
    for kinds, groups in (("endpoint", "node"), leaves), (("endpoint", "switch"), rails):
        members = [
            f for f in faults if f.kind in kinds and not (f.warn_reason or lies_between_switches(fabric, f))
        ]
        members.sort(key=lambda fault: fault.ratio)
        fault_at = np.full(fabric.n_endpoints, -1)
        for number, fault in enumerate(members):
            fault_at[fault.endpoints] = number
        for name, ends in groups if len(members) > 1 else ():
            numbers = np.unique(fault_at[ends])
            for fault in (members[n] for n in numbers) if numbers[0] >= 0 and len(numbers) > 1 else ():
                if _as_deep(fault, members[numbers[-1]]):
                    changed[fault] = _or_else(changed.get(fault, fault), name)
    return [changed.get(fault, fault) for fault in faults]


def _or_else(fault: Fault, name: str) -> Fault:
    names = dict.fromkeys((*(fault.candidates or [fault.target]), name))
    return replace(fault, confirmed=False, candidates=tuple(names))


def _unsure_where_they_meet(fabric: Fabric, scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Confirm no host whose evidence lies where wider faults are."""
    within = _wider_faults(fabric, faults)
    sound = np.ones(fabric.n_endpoints, bool)
    sound[[fault.endpoints[0] for fault in faults if fault.kind == "endpoint"]] = False
    n_sound, n_shared, n_ends = (np.bincount(fabric.node_of, ends) for ends in (sound, within > 0, None))
    wide = [fault for fault in faults if fault.kind in ("switch", "rail")]
    whole = [fault for fault in wide if not fault.intermittent]
    trunks = [fault for fault in faults if lies_between_switches(fabric, fault)]
    hidden = np.concatenate([[], *(fault.endpoints for fault in wide if fault not in trunks)])
    named = {name for fault in faults if fault.kind in ("endpoint", "node") for name in fault.candidates}
    maybe_within = within + np.isin(
        fabric.leaf_of, [i for i, name in enumerate(fabric.names) if name in named]
    )
    all_faulty = (n_sound == 0) & (n_shared > 0) & (n_ends > 1)

    def on_a_link(fault: Fault) -> Fault:
        # A wider fault gives a faulty node's endpoints unlike levels, so that they are found one by one.
        if fault.kind == "endpoint" and all_faulty[node := fabric.node_of[fault.endpoints[0]]]:
            return _or_else(fault, fabric.topology.nodes[node].name)
        # Members of a slow part differ as healthy ones do.
        if fault.kind in ("endpoint", "node", "switch") and fault.measured and within[fault.endpoints[0]]:
            alike = (f for f in whole if len(f.endpoints) > len(fault.endpoints) and _as_deep(fault, f))
            part = next((f for f in alike if np.isin(fault.endpoints, f.endpoints).all()), None)
            if part and (fault.kind == "switch" or fault.direction in (part.direction, None)):
                return _or_else(fault, part.target)
        # Where two meet, an endpoint is slower than either though nothing is wrong with it.
        if fault.kind == "endpoint" and fault.measured and maybe_within[fault.endpoints[0]] > 1:
            return replace(fault, confirmed=False)
        if fault.kind not in ("endpoint", "node"):
            return fault
        above = [f for f in trunks if _as_deep(fault, f) and fault.endpoints[0] in f.endpoints]
        # Fixed routes can bring all that an endpoint receives from other leaves over one slow uplink.
        across = fault.kind == "endpoint" and scorer.seen.n_links[fault.rows].all()
        if across and scorer.rules.fixed_routes and above:
            return reduce(_or_else, above[0].candidates or [above[0].target], fault)
        # A flaky leaf can pass for its uplinks and some of its hosts, all flaky alike.
        if fault.intermittent and (flaky := [f for f in above if f.kind == "uplinks" and f.intermittent]):
            return _or_else(fault, flaky[0].target)
        # With its other NICs on faulty rails or leaves, a node shows no more than one endpoint would.
        own = np.setdiff1d(fault.endpoints, hidden) if fault.kind == "node" else fault.endpoints
        if len(own) == 1 < len(fault.endpoints):
            return _or_else(fault, fabric.names[own[0]])
        return fault

    return list(map(on_a_link, faults))


def _both_ways_as_one(faults: list[Fault]) -> list[Fault]:
    """Join the two directions of one flaky part, of which one may by chance have been slow every time."""
    kept: list[Fault] = []
    place_of: dict[int, int] = {}
    for fault in sorted(faults, key=lambda fault: -fault.score):
        assert fault.cause
        place = place_of.setdefault(fault.cause.best.part, len(kept))
        first = kept[place] if place < len(kept) else fault
        if {first.direction, fault.direction} == {"tx", "rx"} and _as_deep(fault, first):
            kept[place] = replace(
                first,
                rows=np.union1d(first.rows, fault.rows),
                direction="both",
                intermittent=first.intermittent or fault.intermittent,
            )
        else:
            kept.append(fault)
    return kept


def _as_deep(fault: Fault, stronger: Fault) -> bool:
    return abs(stronger.ratio - fault.ratio) <= (1 - HEALTHY_SPREAD) * stronger.ratio


def without_partners(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Fold in the trunks that were short only while they also served a leaf that always is.

    Traffic for a leaf with missing cables crowds onto the spines that it has left, at the sender too.
    """
    seen, parts, rows = scorer.seen, scorer.parts, {fault: fault.rows for fault in faults}
    above = {
        f: f.cause.best for f in faults if f.cause and f.measured and parts.kind(f.cause.best.part).trunks
    }
    shared = {f: best for f, best in above.items() if best.pooled or seen.spread[f.rows].all()}
    leaves = {
        f: scorer.held_back_by(h) for f, h in shared.items() if h.persistent and parts.is_leaf_uplinks(h.part)
    }
    for fault in (fault for fault in shared if fault not in leaves):
        for leaf, held_back in leaves.items():
            if shared[fault].persistent or seen.spread[fault.rows].all():
                served = np.isin(fault.rows, held_back).mean() > NOMINAL
            else:
                together = seen.round[np.intersect1d(scorer.flows(shared[fault].part), held_back)]
                served = np.isin(seen.round[fault.rows], together).all()
            if served and (shared[leaf].level < shared[fault].level or fault.score < PROOF):
                rows[leaf] = np.union1d(rows[leaf], rows.pop(fault))
                break
    return [replace(fault, rows=own) for fault, own in rows.items()]


def _without_repeats(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Leave out what lies between switches and only shows a stronger fault again, at the same depth."""
    kept: list[Fault] = []
    switches: list[tuple[Fault, Ints]] = []
    for fault in sorted(faults, key=lambda fault: (fault.kind == "uplinks", -fault.score)):
        assert fault.cause
        kind = scorer.parts.kind(fault.cause.best.part)
        alike = (flows for other, flows in switches if _as_deep(fault, other))
        if not (
            kind.trunks
            and not fault.cause.best.persistent
            and any(np.isin(fault.rows, flows).all() for flows in alike)
        ):
            kept.append(fault)
            if kind.trunks or kind in (LEAF, RAIL):
                switches += [
                    (fault, scorer.flows(h.part)) for h in (fault.cause.best, *fault.cause.alternatives)
                ]
    return kept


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
        if parts.kind(best.part).trunks or (not best.persistent and seen.n_links[fault.rows].all())
    }
    free = scorer.noise.uncollided & seen.under & ~seen.dead & (~seen.crowded | scorer.rules.pooled)
    for fault in (fault for fault in faults if fault not in above):
        free[fault.rows] = False
    rows = _on_changing_trunks(scorer, links, free) if seen.n_links[free].any() else np.zeros(0, int)
    erratic = {fault for fault, best in above.items() if best.erratic or _flows_alone_differ(scorer, best)}
    passing = [fault for fault, best in above.items() if fault in erratic or best.in_intervals]
    shared = any(
        parts.kind(part := above[fault].part).trunks and not (whole and parts.is_leaf_uplinks(part))
        for fault in erratic
    )
    levels = [above[fault].level for fault in passing if above[fault].pooled]
    unlike = max(levels, default=0) - min(levels, default=0) > tuning.LEVEL_WINDOW
    changing = (f for f in passing if f.warn_reason or f in erratic or (unlike and above[f].pooled))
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
    return [*kept, replace(load, candidates=tuple(dict.fromkeys(names))).as_warning(WarnReason.OTHER_TRAFFIC)]


def _flows_alone_differ(scorer: Scorer, best: Hypothesis) -> bool:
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
    n_sharing, slowed = (total(slot, flows, 0)[slot] for flows in (None, slow[uses.flow[own]]))
    held = slow[uses.flow[own]] & (2 * slowed > n_sharing)
    held &= (n_sharing == 1) | (uses.pooled[own] > seen.level[uses.flow[own]] - tuning.LEVEL_WINDOW / 2)
    own, alone = own[held], n_sharing[held] == 1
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
    many &= n_held > tuning.PRONENESS * tuning.PRIOR_OUTLIERS * n_across  # fewer are passing dips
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
