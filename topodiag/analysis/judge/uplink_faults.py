"""Describe the fault of a leaf or pod whose uplinks stand out: its direction, its level and its doubles."""

from dataclasses import replace

import numpy as np

from topodiag.analysis.judge.crossings import BOTH, RX, TX
from topodiag.analysis.judge.fault import Fault, Level, direction_of, level_of
from topodiag.analysis.judge.grouping import total
from topodiag.analysis.judge.uplink_signs import Signs
from topodiag.arrays import Bools, Ints


def fault_of_all(signs: Signs, hits: Bools | None = None) -> Fault:
    """Return one fault for groups that are all slow, or all have slow flows: it lies above them."""
    crossings, fabric = signs.crossings, signs.crossings.evidence.fabric
    rows = crossings.rows if hits is None else np.unique(crossings.flow[hits])
    everything = np.arange(len(crossings.flow))
    remark = "Some flows of most leaves stood out, which points to one spine or its links."
    return Fault(
        kind="cluster",
        target=fabric.topology.name,
        level=_pooled_level(signs, everything, np.nan)
        if hits is None
        else level_of(crossings.evidence, rows),
        direction=None,
        rows=rows,
        partial=hits is not None,
        remarks=() if hits is None else (remark,),
        endpoints=np.unique(crossings.endpoint),
        confirmed=True,
        candidates=tuple(fabric.names[vertex] for vertex in np.unique(crossings.tier.far)),
        uplinks=crossings.tier.cable,
    )


def fault_of_group(signs: Signs, group: int, ends: Ints) -> tuple[Fault, int]:
    """Return a group's fault, and the view that shows it. `ends` are all the group's own."""
    crossings, evidence, tier = signs.crossings, signs.crossings.evidence, signs.crossings.tier
    hits = signs.hits(group)[ends]
    pooled = bool(signs.pooled[group].any() or hits.mean() > 0.75)
    view = _slow_view(signs, group, ends, hits, pooled)
    keep = (crossings.key[ends] % 2 == view) | (view == BOTH)
    rows, hits = crossings.flow[ends[keep]], hits[keep]
    remarks: tuple[str, ...] = ()
    if pooled:
        level = _pooled_level(signs, ends[keep], signs.standing.share[group, view])
        if signs.recurs[group].any() and hits.any() and level_of(evidence, rows[hits]).fails:
            level = replace(level, fails=True)
    else:
        remarks = (
            f"{hits.sum()} of its {len(rows)} flows stood out, which points to some uplinks, not all.",
        )
        rows = rows[hits]
        level = level_of(evidence, rows)
    names = _switch_names(signs, group)
    fault = Fault(
        kind="uplinks",
        target=names[0],
        level=level,
        direction=direction_of(evidence, rows, view != RX, view != TX),
        rows=rows,
        endpoints=np.flatnonzero(tier.group_of == group),
        confirmed=bool(np.ptp(evidence.samples.round[rows]) > 0),
        candidates=names if len(names) > 1 else (),
        uplinks=tier.cable[tier.owner == group],
        partial=not pooled,
        remarks=remarks,
    )
    return _with_only_partner(signs, fault, group, ends), view


def _slow_view(signs: Signs, group: int, ends: Ints, hits: Bools, pooled: bool) -> int:
    """Name one direction only where the other lost far less."""
    crossings, way = signs.crossings, signs.crossings.key[ends] % 2
    lone = ~crossings.crowded[ends]
    slow_alone = total(way[lone], crossings.evidence.slow[crossings.flow[ends[lone]]].astype(float), 2)
    share = slow_alone / total(way[lone], None, 2)
    if pooled and not lone.all() and share.max() >= 0.75 and slow_alone.max() > 1:
        # Lone flows say it without the scatter of collisions.
        return BOTH if share.min() > 0.5 else int(share.argmax())
    loss = total(way, hits.astype(float), 2)
    if pooled:
        shares = signs.standing.share[group, :BOTH]
        loss = np.nan_to_num(1 - np.where(np.isfinite(shares), shares, signs.mean[group, :BOTH]))
    slow = (loss >= (0.35 if pooled else 0.2) * loss.max()) | signs.pooled[group, :BOTH]
    return BOTH if slow[TX] == slow[RX] else TX if slow[TX] else RX


def _pooled_level(signs: Signs, ends: Ints, share: float) -> Level:
    """Return the level of lone flows if those are slow, and otherwise of all that loaded the uplinks."""
    crossings, evidence = signs.crossings, signs.crossings.evidence
    hashed = crossings.crowded[ends]
    lone = crossings.flow[ends[~hashed]]
    if hashed.any() and len(lone) > 2 and evidence.slow[lone].mean() > 0.75:
        return level_of(evidence, lone)
    rows = crossings.flow[ends[crossings.loaded[ends] | hashed]]
    measured, expected = float(evidence.samples.rate[rows].mean()), float(evidence.likely[rows].mean())
    mark = evidence.reference.fail[rows].mean()
    # Peers are the better standard, unless they are slow themselves.
    if 0 < share < 1 and measured > 0 and (hashed.any() or share < measured / expected + 0.05):
        expected = measured / float(share)
        if hashed.any():  # the cables set the pace of flows that collide, whatever the hosts fall short by
            mark = evidence.fabric.topology.marks.peer_fail
    return Level(measured, expected, bool(measured < mark * expected))


def _with_only_partner(signs: Signs, fault: Fault, group: int, ends: Ints) -> Fault:
    """List both groups where nothing tells their uplinks apart."""
    crossings, evidence, tier = signs.crossings, signs.crossings.evidence, signs.crossings.tier
    # A loss too small to put a flow under its mark shows in all those at full load.
    slight = fault.level.ratio > evidence.reference.warn[fault.rows].mean()
    shows = crossings.loaded if slight else evidence.telling[crossings.flow]
    partners = crossings.partner[ends]
    partner = int(np.bincount(partners, 1 + shows[ends] * len(ends)).argmax())
    only_met = (partners == partner).all() and signs.n_flows[partner, BOTH] == len(ends)
    # Two leaves of a pod may meet others too, but only under a load that both can carry.
    shared = np.count_nonzero(shows[ends] & (partners == partner))
    most = crossings.sums(shows)[[group, partner], BOTH].max()
    only_slow = signs.pooled[partner].any() and shared > 0.9 * most
    if not (only_met or (only_slow and not crossings.crowded[ends].any())):
        return fault
    row = fault.rows[np.argmin(evidence.ratio[fault.rows])]
    pair = np.array([evidence.samples.src[row], evidence.samples.dst[row]])
    return replace(
        fault,
        kind="path",
        target=" ".join(evidence.fabric.names[end] for end in pair),
        direction=None,
        endpoints=pair,
        confirmed=False,
        candidates=tuple(name for one in sorted((group, partner)) for name in _switch_names(signs, one)),
        uplinks=tier.cable[np.isin(tier.owner, (group, partner))],
        remarks=(
            *fault.remarks,
            "These switches were slow only with each other, so their uplinks look alike.",
        ),
    )


def _switch_names(signs: Signs, group: int) -> tuple[str, ...]:
    tier, names = signs.crossings.tier, signs.crossings.evidence.fabric.names
    return tuple(names[vertex] for vertex in np.unique(tier.near[tier.owner == group]))
