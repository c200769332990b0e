"""The rules that stand between a likely cause and an accusation.

The likelihood model knows one kind of fault: a part that limits its flows. Each rule covers a fabric on which
something else looks the same, and its docstring says which. A rule takes the faults and returns them with
some unconfirmed, made warnings, joined or left out. `ONE_FAULT` and `AMONG_FAULTS`, at the end, list them in
order. `python -m benchmarks.accuracy.rules` switches each off in turn.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps

import numpy as np

from topodiag.analysis.diagnosis import tuning
from topodiag.analysis.diagnosis.faults import (
    ROUNDS_TO_CONFIRM,
    Fault,
    WarnReason,
    assess,
    lies_between_switches,
    middle_flow,
)
from topodiag.analysis.diagnosis.likelihood import BOTH_WAYS, Cause, Hypothesis, Scorer
from topodiag.analysis.diagnosis.parts import CLUSTER, ENDPOINT, GPU, LEAF, NODE, RAIL, UPLINKS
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
from topodiag.topology.routes import Links, links_of

Rule = Callable[[Scorer, list[Fault]], list[Fault]]

_UNLIKE = 0.45
"""Members of one faulty part differ by less than this in the share of their flows that are fast."""
_FAR_OVER = -np.log(MOST)
"""No scatter takes a flow this far over the level of a link that it crossed."""
_SEVERAL = 3
"""It takes this many slow rounds to call a trunk's level changing, and this many such trunks for a load."""


def faults_of(scorer: Scorer, causes: Iterable[Cause]) -> list[Fault]:
    """Return the faults behind some causes, each held to the rules about one fault."""
    return _apply(ONE_FAULT, scorer, [fault for cause in causes if (fault := assess(scorer, cause))])


def reconcile(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Keep each fault once, and confirm none that another could account for."""
    return _apply(AMONG_FAULTS, scorer, faults)


def _apply(rules: Iterable[Rule], scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    for rule in rules:
        faults = rule(scorer, faults)
    return faults


def _unconfirms(applies: Callable[[Scorer, Fault, Hypothesis], bool]) -> Rule:
    """Make a rule that takes back the confirmation of each part for which a test holds."""

    @wraps(applies)
    def rule(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
        return [
            replace(fault, confirmed=False)
            if fault.confirmed and fault.part_kind and applies(scorer, fault, _best(fault))
            else fault
            for fault in faults
        ]

    return rule


def _best(fault: Fault) -> Hypothesis:
    assert fault.cause
    return fault.cause.best


def _as_deep(fault: Fault, stronger: Fault) -> bool:
    return abs(stronger.ratio - fault.ratio) <= (1 - HEALTHY_SPREAD) * stronger.ratio


def _wider_faults(scorer: Scorer, faults: list[Fault]) -> Ints:
    """Return for each endpoint how many faults of wider parts hold it."""
    wider = (fault.endpoints for fault in faults if fault.kind != "endpoint")
    return np.bincount(np.concatenate([[], *wider]).astype(int), minlength=scorer.fabric.n_endpoints)


# Rules about one fault


@_unconfirms
def members_differ(scorer: Scorer, fault: Fault, best: Hypothesis) -> bool:
    """Many slow NICs of one node, leaf or rail pass for the whole, unless all its endpoints show it alike."""
    if scorer.parts.kind(best.part).trunks or fault.part_kind in (ENDPOINT, GPU):
        return False
    seen, uses = scorer.seen, scorer.uses(scorer.parts.links(best.part, best.ways))
    uses = uses[seen.uses.link[uses] < scorer.parts.first_trunk]
    if not len(uses):
        return True
    member, flow = dense(seen.uses.link[uses] // 2)[0], seen.uses.flow[uses]
    fast = ~scorer.noise.slow[flow] & (seen.uses.single[uses] > best.level + scorer.noise.reach)
    often = np.bincount(member, fast) / np.bincount(member)
    return bool(np.ptp(often) >= _UNLIKE or (often.any() and not often.all() and best.duty < 1))


@_unconfirms
def fine_under_its_leaf(scorer: Scorer, fault: Fault, best: Hypothesis) -> bool:
    """A slow trunk that fixed routes lead to one host makes that host slow, but only across the spines."""
    seen, flows = scorer.seen, scorer.flows(best.part, best.ways)
    if scorer.parts.kind(best.part).trunks or np.mean(seen.n_trunks[fault.uncollided(seen)] > 0) <= NOMINAL:
        return False
    return not scorer.noise.slow[flows[seen.n_trunks[flows] == 0]].all()


@_unconfirms
def may_be_miscabled(scorer: Scorer, fault: Fault, best: Hypothesis) -> bool:
    """A host under another leaf than the file says looks flaky: fine alone, at half rate in a collision."""
    if not (fault.part_kind in (ENDPOINT, NODE) and fault.measured and fault.intermittent):
        return False
    alone = np.intersect1d(scorer.seen.retests_alone, scorer.flows(best.part, best.ways))
    halved = not best.in_intervals and abs(best.level + np.log(2)) < -np.log(HEALTHY_SPREAD)
    tested = len(alone) >= ROUNDS_TO_CONFIRM or (halved and scorer.assumptions.single_paths)
    return bool(tested and not scorer.seen.under[alone].any())


@_unconfirms
def many_devices_at_once(scorer: Scorer, fault: Fault, best: Hypothesis) -> bool:
    """A wrong file or another job slows a whole rail or cluster now and then, which no one device does."""
    return fault.intermittent and fault.part_kind in (RAIL, CLUSTER)


@_unconfirms
def no_healthy_rate_seen(scorer: Scorer, fault: Fault, best: Hypothesis) -> bool:
    """If every host was slow all along, the healthy rate comes only from a file, which may be wrong."""
    return bool(fault.part_kind == CLUSTER and fault.measured and best.persistent)


def only_one_endpoint(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A flaky sender, or a slow NIC whose equals are under other leaves, passes for its leaf's uplinks."""
    seen = scorer.seen

    def checked(fault: Fault) -> Fault:
        if not (fault.confirmed and fault.part_kind == UPLINKS):
            return fault
        # Fixed routes go by the receiver, so one slow uplink may well slow only what one endpoint receives.
        ends = [seen.src[fault.rows]] if fault.partial else [seen.src[fault.rows], seen.dst[fault.rows]]
        n_flows = np.bincount(np.concatenate(ends))
        return (
            fault.or_else(scorer.fabric.names[n_flows.argmax()])
            if n_flows.max() == len(fault.rows)
            else fault
        )

    return list(map(checked, faults))


@_unconfirms
def flaky_trunk_on_single_paths(scorer: Scorer, fault: Fault, best: Hypothesis) -> bool:
    """Where a flow keeps to one cable, a slow switch further up makes healthy trunks seem flaky."""
    return scorer.parts.kind(best.part).trunks and fault.intermittent and scorer.assumptions.single_paths


@_unconfirms
def often_beaten(scorer: Scorer, fault: Fault, best: Hypothesis) -> bool:
    """A slow spine of few slows most of a leaf's flows, as its uplinks would. But those would spare none."""
    if fault.part_kind != UPLINKS or best.pooled or not (best.persistent and scorer.assumptions.single_paths):
        return False
    uses, own = scorer.seen.uses, scorer.uses(scorer.parts.links(best.part, best.ways))
    spared = ~scorer.seen.spread[uses.flow[own]] & (uses.single[own] > best.level + _FAR_OVER)
    return bool(np.count_nonzero(spared) >= _SEVERAL)


def beside_another_leaf(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A leaf that has lost whole spines crowds the rest, so that a healthy leaf of its pod is as slow."""
    seen, parts = scorer.seen, scorer.parts

    def checked(fault: Fault, best: Hypothesis) -> Fault:
        if not (fault.confirmed and parts.is_leaf_uplinks(best.part) and seen.spread[fault.rows].all()):
            return fault
        crossed = np.bincount(parts.by_link[seen.uses.link[scorer.uses_of(fault.rows)]].indices)
        leaves = [p for p in np.flatnonzero(crossed).tolist() if p != best.part and parts.is_leaf_uplinks(p)]
        other = replace(best, part=max(leaves, key=crossed.item, default=best.part), ways=BOTH_WAYS)
        if not leaves or np.isin(fault.rows, scorer.held_back_by(other)).mean() < MOST:
            return fault
        fault = replace(fault, cause=Cause(best, (other,)), partners_uncleared=True)
        return fault.or_else(*parts.names(other.part))

    return [checked(fault, _best(fault)) for fault in faults]


def fine_alone(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A node or leaf whose NICs share a bus or thin uplinks is slow under load, and fine alone."""
    seen = scorer.seen

    def applies(fault: Fault, best: Hypothesis) -> bool:
        if fault.part_kind not in (NODE, LEAF) or fault.warn_reason or not fault.measured or best.pooled:
            return False
        alone = scorer.flows_alone(best)
        alone = alone[seen.retest[alone]]
        if len(alone) < 2 or seen.under[alone].any():
            return False
        # It must still have been slow when those ran, or it may just have recovered.
        return bool(seen.period[best.explains].max() >= seen.period[alone].max() - tuning.FEWEST_ROUNDS - 2)

    return [f.as_warning(WarnReason.UNDER_LOAD) if applies(f, _best(f)) else f for f in faults]


def brief(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A busy host is slow for a few rounds. That only warns, and of the whole cluster it is nothing."""
    seen, kept = scorer.seen, []
    for fault in faults:
        passing = fault.intermittent and len(np.unique(seen.round[fault.rows])) < tuning.FEWEST_ROUNDS
        if not (passing and fault.measured and not fault.warn_reason):
            kept.append(fault)
        elif fault.part_kind != CLUSTER:
            kept.append(fault if seen.retest[fault.rows].any() else fault.as_warning(WarnReason.BRIEF))
    return kept


# Rules among faults


def trunk_repeats_a_switch(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A slow switch shows again, at the same depth, in some flows of the trunks that lead to it."""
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


def partners_of_a_thin_leaf(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Traffic for a leaf with missing uplinks crowds onto the spines that it has left, at the sender too."""
    seen, parts, rows = scorer.seen, scorer.parts, {fault: fault.rows for fault in faults}
    trunks = {f: _best(f) for f in faults if f.measured and parts.kind(_best(f).part).trunks}
    shared = {f: best for f, best in trunks.items() if best.pooled or seen.spread[f.rows].all()}
    thin = {
        f: scorer.held_back_by(h) for f, h in shared.items() if h.persistent and parts.is_leaf_uplinks(h.part)
    }
    for fault, best in shared.items():
        spread = seen.spread[fault.rows].all()
        weak = fault.score < PROOF or (spread and not best.persistent)
        for leaf, held_back in thin.items():
            if fault in thin or not (weak or shared[leaf].level < best.level):
                continue
            if best.persistent or spread:
                only_with_it = np.isin(fault.rows, held_back).mean() > NOMINAL
            else:
                together = seen.round[np.intersect1d(scorer.flows(best.part), held_back)]
                only_with_it = np.isin(seen.round[fault.rows], together).all()
            if only_with_it:
                rows[leaf] = np.union1d(rows[leaf], rows.pop(fault))
                break
    return [replace(fault, rows=own) for fault, own in rows.items()]


def leaves_under_a_slow_spine(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Most spread flows have a queue pair on a slow spine, so that the busiest leaves look faulty too."""
    seen, parts = scorer.seen, scorer.parts
    trunks = [
        f for f in faults if f.measured and parts.kind(_best(f).part).trunks and seen.spread[f.rows].all()
    ]
    kept = dict(zip(faults, faults, strict=True))
    for spines in (f for f in trunks if f.fails and f.kind in ("switch", "cluster")):
        crossed = scorer.flows(_best(spines).part)
        leaves = (f for f in trunks if f.kind in ("uplinks", "path") and f in kept)
        under = [leaf for leaf in leaves if np.isin(leaf.rows, crossed).all()]
        # One leaf that is always slow may be a second fault, or the cause of the first.
        if len(under) == 1 and _best(under[0]).persistent:
            continue
        for leaf in under:
            del kept[leaf]
            rows = np.union1d(kept[spines].rows, leaf.rows)
            kept[spines] = replace(kept[spines].or_else(*leaf.candidates or [leaf.target]), rows=rows)
    return list(kept.values())


def within_a_candidate(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Where a leaf and a rail cannot be told apart, the members of the one not named are slow as well."""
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

    def checked(fault: Fault) -> Fault:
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

    return list(map(checked, faults))


def every_member_is_slow(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A slow leaf or rail with slower members is found member by member, and the least slow are healthy."""
    fabric = scorer.fabric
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
        if len(members) < 2:
            continue
        members.sort(key=lambda fault: fault.ratio)
        fault_at = np.full(fabric.n_endpoints, -1)
        for number, fault in enumerate(members):
            fault_at[fault.endpoints] = number
        for name, ends in groups:
            numbers = np.unique(fault_at[ends])
            if numbers[0] < 0 or len(numbers) == 1:
                continue
            for fault in (members[n] for n in numbers):
                if _as_deep(fault, members[numbers[-1]]):
                    changed[fault] = changed.get(fault, fault).or_else(name)
    return [changed.get(fault, fault) for fault in faults]


def node_under_a_wider_fault(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A slow rail or leaf gives a slow node's endpoints unlike levels, so that they are found one by one."""
    fabric, healthy = scorer.fabric, np.ones(scorer.fabric.n_endpoints, bool)
    healthy[[fault.endpoints[0] for fault in faults if fault.kind == "endpoint"]] = False
    within = _wider_faults(scorer, faults) > 0
    n_healthy, n_within, n_ends = (np.bincount(fabric.node_of, ends) for ends in (healthy, within, None))
    all_faulty = (n_healthy == 0) & (n_within > 0) & (n_ends > 1)
    return [
        fault.or_else(fabric.topology.nodes[node].name)
        if fault.kind == "endpoint" and all_faulty[node := fabric.node_of[fault.endpoints[0]]]
        else fault
        for fault in faults
    ]


def member_of_a_slow_part(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """The members of a slow leaf or rail differ as healthy ones do, so its slowest may be found as well."""
    wide = [fault for fault in faults if fault.kind in ("switch", "rail") and not fault.intermittent]
    # A slow leaf may be found as its uplinks and several of its endpoints, all alike.
    ends = [fault for fault in faults if fault.kind == "endpoint"]
    for uplinks in (fault for fault in faults if fault.kind == "uplinks"):
        if sum(_as_deep(end, uplinks) and end.endpoints[0] in uplinks.endpoints for end in ends) > 1:
            wide.append(uplinks)

    def checked(fault: Fault) -> Fault:
        if fault.kind not in ("endpoint", "node", "switch") or not fault.measured:
            return fault
        alike = (f for f in wide if len(f.endpoints) > len(fault.endpoints) and _as_deep(fault, f))
        part = next((f for f in alike if np.isin(fault.endpoints, f.endpoints).all()), None)
        same_way = part and (fault.kind == "switch" or fault.direction in (part.direction, None))
        return fault.or_else(part.target) if part and same_way else fault

    return list(map(checked, faults))


def much_of_a_slow_leaf(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A slow leaf with NICs of two speeds fits no one level, so that its faster NICs are found as well."""
    ends, changed = [f for f in faults if f.kind == "endpoint" and f.measured], dict[Fault, Fault]()
    places = np.array([end.endpoints[0] for end in ends], int)
    for leaf in (fault for fault in faults if fault.part_kind == LEAF):
        own = [ends[n] for n in np.flatnonzero(np.isin(places, leaf.endpoints))]
        if len(own) >= max(_SEVERAL, (1 - MOST) * len(leaf.endpoints)):
            changed |= {end: end.or_else(leaf.target) for end in own}
    return [changed.get(fault, fault) for fault in faults]


def where_two_faults_meet(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A slow rail's NICs are slower still under a slow leaf, even one that was not seen in every round."""
    wide = (f for f in faults if f.kind in ("node", "switch", "rail") and f.measured)
    holders: dict[int, list[Fault]] = {}
    for fault in (f for f in wide if not lies_between_switches(scorer.fabric, f)):
        for end in fault.endpoints.tolist():
            holders.setdefault(end, []).append(fault)

    def checked(fault: Fault) -> Fault:
        own = holders.get(fault.endpoints[0], []) if fault.kind == "endpoint" else []
        if len(own) < 2 or fault.ratio < HEALTHY_SPREAD * np.prod([f.ratio for f in own]):
            return fault
        return fault.or_else(*(f.target for f in own))

    return list(map(checked, faults))


def host_behind_a_slow_trunk(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Fixed routes can bring all that an endpoint receives from other leaves over one slow uplink."""
    trunks = [fault for fault in faults if lies_between_switches(scorer.fabric, fault)]

    def checked(fault: Fault) -> Fault:
        if fault.kind != "endpoint" or not scorer.seen.n_trunks[fault.rows].all():
            return fault
        above = next((f for f in trunks if _as_deep(fault, f) and fault.endpoints[0] in f.endpoints), None)
        return fault.or_else(*above.candidates or [above.target]) if above else fault

    return list(map(checked, faults)) if scorer.assumptions.fixed_routes else faults


def node_with_one_nic_in_view(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """With its other NICs on more slow rails or leaves than it, a slow endpoint passes for its whole node."""
    wide = (f for f in faults if f.kind in ("switch", "rail") and not lies_between_switches(scorer.fabric, f))
    n_hiding = _wider_faults(scorer, list(wide))

    def checked(fault: Fault) -> Fault:
        if fault.kind != "node":
            return fault
        in_view = fault.endpoints[n_hiding[fault.endpoints] == n_hiding[fault.endpoints].min()]
        if len(in_view) == 1 < len(fault.endpoints):
            return fault.or_else(scorer.fabric.names[in_view[0]])
        return fault

    return list(map(checked, faults))


def uplinks_under_slow_spines(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """One slow or dead spine looks like a fault in some of the uplinks of each leaf under it."""
    fabric, seen = scorer.fabric, scorer.seen
    upper = [f for f in faults if f.kind in ("switch", "cluster") and lies_between_switches(fabric, f)]
    # The spine itself may not have been found: few flows are lost on it, and retests crowd on one leaf.
    lost = seen.dead & (seen.n_trunks > 0)
    for at_hosts in (f for f in faults if f.confirmed and not lies_between_switches(fabric, f)):
        lost[at_hosts.rows] = False

    def checked(fault: Fault) -> Fault:
        if fault.kind != "uplinks" or not fault.partial:
            return fault
        if spines := next((f for f in upper if fault.endpoints[0] in f.endpoints), None):
            return fault.or_else(*spines.candidates or [spines.target])
        lost_elsewhere = not fault.measured and lost.sum() > lost[scorer.flows(_best(fault).part)].sum()
        return fault.or_else(fabric.topology.name) if lost_elsewhere else fault

    return list(map(checked, faults))


def other_traffic(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Other jobs slow the trunks too, but by ever-changing amounts. That is one warning, and no fault."""
    fabric = scorer.fabric
    seen, parts, links = scorer.seen, scorer.parts, links_of(fabric)
    # If the job has every endpoint, no other job can be loading just one leaf's uplinks.
    whole = scorer.used.all()
    above = {
        fault: best
        for fault in faults
        if fault.measured and (best := fault.cause and fault.cause.best)
        if parts.kind(best.part).trunks or (not best.persistent and seen.n_trunks[fault.rows].all())
        if not _deeper_than_a_load(scorer, best)
    }
    free = scorer.noise.uncollided & seen.under & ~seen.dead & (~seen.crowded | scorer.assumptions.pooled)
    for fault in (fault for fault in faults if fault not in above):
        deep = _deeper_than_a_load(scorer, _best(fault))
        free[scorer.flows(_best(fault).part) if deep else fault.rows] = False
    rows = _on_changing_trunks(scorer, links, free) if seen.n_trunks[free].any() else np.zeros(0, int)
    erratic = {fault for fault, best in above.items() if best.erratic or _flows_alone_differ(scorer, best)}
    passing = [fault for fault, best in above.items() if fault in erratic or best.in_intervals]
    # Nor, where the switches hash, just one cable or switch of those that our flows were steered over.
    told_apart = whole and scorer.assumptions.steered
    shared = any(
        parts.kind(part := above[fault].part).trunks
        and not (whole and parts.is_leaf_uplinks(part))
        and not (told_apart and not parts.is_whole_network(part))
        for fault in erratic
    )
    # No one fault slows all the trunks at once, and then lets them all recover.
    shared |= any(_all_trunks_recovered(scorer, fault) for fault in above)
    levels = [above[fault].level for fault in passing if above[fault].pooled]
    unlike = max(levels, default=0) - min(levels, default=0) > tuning.LEVEL_WINDOW
    changing = (f for f in passing if f.warn_reason or f in erratic or (unlike and above[f].pooled))
    if shared or len({fault.target for fault in changing}) >= _SEVERAL:
        rows = np.concatenate([rows, *(fault.rows for fault in passing)])
    rows = np.unique(rows[seen.under[rows]])
    if not len(rows):
        # Several trunks at once, of which some keep no level, may still be a load.
        # Where nearly all keep their levels, as no load would, the few others are no evidence against them.
        unsteady = [fault for fault, best in above.items() if not best.steady]
        doubted = unsteady if len(unsteady) < (1 - NOMINAL) * len(above) else list(above)
        several = unsteady and len({fault.target for fault in above}) >= _SEVERAL
        return [replace(f, confirmed=False) if several and f in doubted else f for f in faults]
    # Beside a changing load, only what is clearly slower than it and never lets up still counts.
    row, floor = (
        middle_flow(seen, rows, pooled=True),
        tuning.MOST * np.quantile((seen.rate / seen.fair)[rows], 0.1),
    )
    # A host that is alone under its leaves has no flow that the load cannot reach.
    hosts = [f for f in faults if f.measured and f not in above and seen.n_trunks[f.rows].all()]
    hosts = [f for f in hosts if not parts.kind(_best(f).part).trunks and f.ratio >= floor]
    above |= {fault: _best(fault) for fault in hosts if _best(fault).erratic}
    kept = [
        replace(f, confirmed=False) if f in hosts else f
        for f in faults
        if f not in above or (f.ratio < floor and f not in passing)
    ]
    trunks = np.unique(seen.uses.link[np.isin(seen.uses.flow, rows) & (seen.uses.link >= links.first_trunk)])
    ends = np.unique(np.r_[seen.src[rows], seen.dst[rows]])
    load = Fault("cluster", fabric.topology.name, rows, seen.rate[row], seen.fair[row], False, ends, trunks)
    names = (name for fault in above if fault not in kept for name in fault.candidates or [fault.target])
    return [*kept, replace(load, candidates=tuple(dict.fromkeys(names))).as_warning(WarnReason.OTHER_TRAFFIC)]


def _deeper_than_a_load(scorer: Scorer, best: Hypothesis) -> bool:
    """Tell whether hashed trunks lost more than other jobs, which share a cable fairly, are likely to take.

    One slow switch gives spread flows all manner of levels, by how many of their queue pairs cross it.
    """
    seen, rows = scorer.seen, best.explains
    by_total = seen.spread[rows].all() or (best.pooled and seen.at_random[rows].all())
    deep = best.level < tuning.FAR_DOWN and not best.recovered
    return bool(scorer.parts.kind(best.part).trunks and by_total and deep)


def _all_trunks_recovered(scorer: Scorer, fault: Fault) -> bool:
    """Tell whether all the trunks were slow for a while. With spread flows, being a candidate is enough."""
    assert fault.cause
    if fault.cause.alternatives and not scorer.seen.spread[fault.rows].all():
        return False
    every = fault.cause.best, *fault.cause.alternatives
    return any(h.recovered and h.duty == 1 and scorer.parts.is_whole_network(h.part) for h in every)


def _flows_alone_differ(scorer: Scorer, best: Hypothesis) -> bool:
    """Tell whether all trunks were slow, but at no one level for the flows that could not collide."""
    seen = scorer.seen
    if best.duty < 1 or best.pooled or not scorer.parts.is_whole_network(best.part):
        return False
    alone = np.flatnonzero(seen.counts & (seen.n_trunks > 0) & ~seen.crowded & ~seen.dead)
    if len(alone) < _SEVERAL**2:
        return False
    low, middle = np.quantile(seen.level[alone], (1 - tuning.NOMINAL, 0.5))
    spread = tuning.SLOW_SCATTERS * scorer.noise.scatter[alone[0]]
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
    across = seen.counts & (seen.n_trunks > 0) & (~seen.crowded | scorer.assumptions.pooled)
    n_held, n_across = (total(seen.step, rows, len(n_slow)) for rows in (slow & across, across))
    many &= n_held > tuning.PRONENESS * tuning.PRIOR_OUTLIERS * n_across  # fewer are outliers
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


def whole_node(scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """A node whose endpoints are found one by one, all slow alike or under a wider fault, is one fault."""
    fabric = scorer.fabric
    within, own = _wider_faults(scorer, faults), dict[int, list[Fault]]()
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


ONE_FAULT: list[Rule] = [
    members_differ,
    fine_under_its_leaf,
    may_be_miscabled,
    many_devices_at_once,
    no_healthy_rate_seen,
    only_one_endpoint,
    flaky_trunk_on_single_paths,
    often_beaten,
    beside_another_leaf,
    fine_alone,
    brief,
]
AMONG_FAULTS: list[Rule] = [
    trunk_repeats_a_switch,
    partners_of_a_thin_leaf,
    leaves_under_a_slow_spine,
    within_a_candidate,
    every_member_is_slow,
    node_under_a_wider_fault,
    member_of_a_slow_part,
    much_of_a_slow_leaf,
    where_two_faults_meet,
    host_behind_a_slow_trunk,
    node_with_one_nic_in_view,
    uplinks_under_slow_spines,
    other_traffic,
    whole_node,
]
