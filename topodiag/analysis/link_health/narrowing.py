"""Narrow what bandwidth showed to the link whose ports show the fault, and give both sides in one finding."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.diagnosis.edges import lies_in_trunks
from topodiag.analysis.history.causes import could_cause
from topodiag.analysis.history.tracks import gravity
from topodiag.analysis.history.wording import listed
from topodiag.analysis.link_health.links import lower_switch
from topodiag.analysis.link_health.siblings import Siblings
from topodiag.analysis.result import Finding, Flows, LinkStatus, Parts
from topodiag.topology.fabric import Crosses, Fabric

_FEW_CABLES = 4
"""A finding of whole switches comes down to one cable only where it has no more than these."""
_NEARLY_ALL = 0.9
_TOO_MUCH = "More was lost than this cable's share of the uplinks: retest them all after the repair."


class WeakFlows:
    """The ends of the flows that were slow or lost: endpoints, or nodes if the transport chose the NIC."""

    def __init__(self, fabric: Fabric, flows: Flows, rails_chosen: bool) -> None:
        self._part = np.arange(fabric.n_endpoints) if rails_chosen else fabric.node_of
        weak = flows.weak & (flows.crosses != Crosses.NODE)
        self._ends = self._part[np.stack([flows.src[weak], flows.dst[weak]])]

    def all_touch(self, cause: Finding, effect: Finding) -> bool:
        """Tell whether a failed endpoint was an end of nearly every weak flow of an unconfirmed finding."""
        if cause.kind != "endpoint" or cause.severity != "fail" or effect.confirmed or effect.ratio is None:
            return False
        its = self._ends[:, np.isin(self._ends, self._part[list(effect.endpoints)]).any(axis=0)]
        return bool(its.size and (its == self._part[cause.endpoints[0]]).any(axis=0).mean() >= _NEARLY_ALL)


def narrow(
    fabric: Fabric,
    inferred: Iterable[Finding],
    at_ports: Sequence[Finding],
    siblings: Siblings,
    weak: WeakFlows,
) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """Return the findings of ports, those of bandwidth that still stand, and those now surely explained."""
    causes = {finding.id: finding for finding in at_ports}
    effects: dict[str, list[Finding]] = {}
    standing, explained = list[Finding](), list[Finding]()
    for finding in inferred:
        own = [
            cause
            for cause in causes.values()
            if _explains(fabric, cause, finding) or weak.all_touch(cause, finding)
        ]
        if siblings.has_suspects and not any(cause.severity == "fail" for cause in own):
            for cause in siblings.among(_uplinks_of(fabric, finding), _is_of_uplinks(fabric, finding)):
                if _explains(fabric, cause, finding):
                    causes[cause.id] = _with(cause, causes.get(cause.id))
                    own.append(causes[cause.id])
        own = [cause for cause in own if cause.severity == "fail" or cause.id == finding.id] or own
        for name in dict.fromkeys(cause.id for cause in own):
            effects.setdefault(name, []).append(finding)
        if not own:
            standing.append(finding)
        elif all(cause.confirmed for cause in own):
            explained.append(finding)
    joined = [_both_sides(fabric, cause, effects.get(name, ())) for name, cause in causes.items()]
    return joined, standing, explained


def clear_victims(parts: Parts, victims: Collection[int], warn: float) -> None:
    """Take the blame off parts that only shared a finding's cause. One that read low is not shown sound."""
    rows = np.array([row for row in victims if parts.status[row] > LinkStatus.OK], int)
    sound = parts.measured[rows] >= warn * parts.expected[rows]
    parts.status[rows] = np.where(sound, LinkStatus.OK, LinkStatus.UNTESTED)
    parts.measured[rows[~sound]] = np.nan


def _is_of_uplinks(fabric: Fabric, finding: Finding) -> bool:
    return finding.kind != "cable" and lies_in_trunks(fabric, finding)


def _uplinks_of(fabric: Fabric, finding: Finding) -> Collection[int]:
    """Return the cables between switches in which a finding lies, or the uplinks of its leaves if it may."""
    if _is_of_uplinks(fabric, finding):
        return set(finding.cables)
    if finding.confirmed or finding.kind not in ("path", "endpoint"):
        return ()
    leaves = fabric.leaf_of[list(finding.endpoints)]
    at_leaves = np.isin(fabric.cable_a, leaves) | np.isin(fabric.cable_b, leaves)
    return set(np.flatnonzero(at_leaves & fabric.between_switches).tolist())


def _explains(fabric: Fabric, cause: Finding, effect: Finding) -> bool:
    if cause.id == effect.id:
        return True
    if cause.severity == "fail" and not effect.confirmed and cause.target in effect.candidates:
        return True
    if cause.kind == "cable" and _is_of_uplinks(fabric, effect):
        few = effect.kind in ("uplinks", "path") or len(effect.cables) <= _FEW_CABLES
        return few and cause.cables[0] in effect.cables
    if effect.kind in ("endpoint", "cable") and not effect.confirmed:
        is_leaf = cause.kind == "cable" and effect.kind == "endpoint"
        name = fabric.names[lower_switch(fabric, cause.cables[0])] if is_leaf else cause.target
        if name in effect.candidates:
            return True
    # A warning says too little to take the blame for a transfer that never finished, or for a wider part.
    if cause.severity == "warn" and (effect.ratio == 0 or effect.kind != "path"):
        return False
    if cause.kind == "endpoint" and lies_in_trunks(fabric, effect):
        return False
    return (effect.kind in ("path", "group") or not effect.confirmed) and could_cause(fabric, cause, effect)


def _with(finding: Finding, other: Finding | None) -> Finding:
    if other is None or other.summary == finding.summary:
        return other or finding
    return replace(
        finding, evidence=tuple(dict.fromkeys((other.summary, *other.evidence, *finding.evidence)))
    )


def _both_sides(fabric: Fabric, cause: Finding, effects: Sequence[Finding]) -> Finding:
    if not effects:
        return cause
    worst = max(effects, key=lambda effect: (effect.id == cause.id, gravity(effect)))
    same = worst.id == cause.id
    lost = worst.summary if same else f"{worst.kind.capitalize()} {worst.target}: {worst.summary}"
    others = [effect.id for effect in effects if effect is not worst]
    confirmed = cause.confirmed or (same and worst.confirmed)
    evidence = [
        *cause.evidence,
        *worst.evidence,
        *([f"It also explains {listed(others, 3)}."] if others else []),
    ]
    if worst.kind == "uplinks" and fabric.topology.routing == "adaptive":
        evidence += [_TOO_MUCH] * (1 - (worst.ratio or 0) > 2 / len(worst.cables))
    if confirmed or cause.candidates:
        candidates = () if confirmed else cause.candidates
    else:
        candidates = worst.candidates or (() if same else (worst.target,))
        candidates = tuple(dict.fromkeys((cause.target, *candidates))) if candidates else ()
    return replace(
        cause,
        severity="fail" if any(finding.severity == "fail" for finding in (cause, *effects)) else "warn",
        summary=f"{cause.summary} {lost}",
        action=worst.action if same and not cause.confirmed else cause.action,
        direction=worst.direction if same or _is_above(fabric, cause, worst) else None,
        ratio=worst.ratio,
        measured=worst.measured,
        expected=worst.expected,
        evidence=tuple(evidence),
        candidates=candidates,
        confirmed=confirmed,
        # A link that went down and carried nothing from then on is dead, and does not flap.
        intermittent=worst.intermittent or (cause.intermittent and not (same and worst.ratio == 0)),
        times=cause.times or worst.times,
    )


def _is_above(fabric: Fabric, cable: Finding, uplinks: Finding) -> bool:
    """Tell whether a cable is one of these uplinks, so that `tx` is the same way for both."""
    return (cable.kind, uplinks.kind) == ("cable", "uplinks") and bool(
        np.isin(cable.endpoints, uplinks.endpoints).all()
    )
