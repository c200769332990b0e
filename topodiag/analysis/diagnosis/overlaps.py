"""Reconcile faults that were found one by one, but share a part or its flows."""

from dataclasses import replace
from functools import reduce

import numpy as np

from topodiag.analysis.diagnosis.faults import Fault, lies_between_switches
from topodiag.analysis.diagnosis.parts import LEAF, RAIL
from topodiag.analysis.diagnosis.score import Scorer
from topodiag.analysis.diagnosis.tuning import HEALTHY_SPREAD, MOST, NOMINAL, PROOF
from topodiag.arrays import Ints, split
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes import links_of


def reconcile(fabric: Fabric, scorer: Scorer, faults: list[Fault]) -> list[Fault]:
    """Keep each fault once, and confirm none that another could account for."""
    faults = without_partners(scorer, _without_repeats(scorer, _both_ways_as_one(faults)))
    faults = _unsure_of_whole_groups(fabric, _unsure_within_a_rival(scorer, faults))
    return _unsure_where_they_meet(fabric, scorer, faults)


def unsure_under_slow_spines(fabric: Fabric, faults: list[Fault]) -> list[Fault]:
    """Confirm no fault in some of a leaf's uplinks under faulty spines: one slow spine looks the same."""
    upper = [f for f in faults if f.kind in ("switch", "cluster") and lies_between_switches(fabric, f)]

    def judged(fault: Fault) -> Fault:
        over_it = (f for f in upper if fault.kind == "uplinks" and fault.endpoints[0] in f.endpoints)
        spines = next(over_it, None) if fault.partial else None
        return reduce(_or_else, spines.candidates or [spines.target], fault) if spines else fault

    return list(map(judged, faults))


def as_whole_nodes(fabric: Fabric, faults: list[Fault]) -> list[Fault]:
    """Make one finding of a node whose endpoints are all slow alike, or slower within a wider fault."""
    within, own = _wider_faults(fabric, faults), dict[int, list[Fault]]()
    for fault in (f for f in faults if f.kind == "endpoint" and f.measured and f.candidates and not f.doubt):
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
    contested = ((fault, fault.cause) for fault in faults if fault.cause and fault.cause.rivals)
    rivals = [
        (fault, h, scorer.flows(h.part, h.ways))
        for fault, cause in contested
        for h in (cause.best, *cause.rivals)
        if h.duty == 1 or scorer.parts.kind(h.part).trunks
    ]
    crossed = np.zeros(len(scorer.seen), bool)
    for *_, flows in rivals:
        crossed[flows] = True

    def judged(fault: Fault) -> Fault:
        if not fault.confirmed or crossed[fault.rows].mean() < MOST:
            return fault
        wider = (
            h.part
            for f, h, flows in rivals
            if (h.duty == 1 or fault.partial)
            and _as_deep(fault, f)
            and np.isin(fault.rows, flows).mean() >= MOST
        )
        names = dict.fromkeys([fault.target, *(name for part in wider for name in scorer.parts.names(part))])
        return replace(fault, confirmed=False, candidates=tuple(names)) if len(names) > 1 else fault

    return list(map(judged, faults))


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
        members = [f for f in faults if f.kind in kinds and not (f.doubt or lies_between_switches(fabric, f))]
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

    def judged(fault: Fault) -> Fault:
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

    return list(map(judged, faults))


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
        f: scorer.held_back_by(h) for f, h in shared.items() if h.lasting and parts.is_leaf_uplinks(h.part)
    }
    for fault in (fault for fault in shared if fault not in leaves):
        for leaf, held_back in leaves.items():
            if shared[fault].lasting or seen.spread[fault.rows].all():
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
            and not fault.cause.best.lasting
            and any(np.isin(fault.rows, flows).all() for flows in alike)
        ):
            kept.append(fault)
            if kind.trunks or kind in (LEAF, RAIL):
                switches += [(fault, scorer.flows(h.part)) for h in (fault.cause.best, *fault.cause.rivals)]
    return kept
