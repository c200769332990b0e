"""Leave one finding for each cause, however many steps and sources saw it in their own ways.

`merge` lists the stages. They decide on facts alone: what was folded into a finding is recorded in its
`Draft`, and put into words afterwards.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from topodiag.analysis.analyzer import Findings, RunState
from topodiag.analysis.attribution import accounts_for, with_causes
from topodiag.analysis.result import BandwidthTable, Flows, LinkStatus, status_of
from topodiag.analysis.run_history import Occurrences
from topodiag.analysis.wording import Draft, Relation
from topodiag.arrays import Bools
from topodiag.core.causes import CAUSES
from topodiag.core.findings import (
    Finding,
    gravity,
    holds_a_side,
    is_of_a_group,
    is_slow_path_warning,
    lies_in_trunks,
)
from topodiag.core.parts import lower_switch
from topodiag.hostrange import natural_key
from topodiag.topology.fabric import Crosses, Fabric

_FEW_CABLES = 4
"""A finding of whole switches comes down to one cable only where it has no more than these."""
_NEARLY_ALL = 0.9


class Merged(NamedTuple):
    """The findings of a run, and the state in which they leave each cable and endpoint."""

    findings: list[Draft]
    """Failures first."""
    links: BandwidthTable
    endpoints: BandwidthTable
    seen_at: Mapping[str, Collection[int]]
    """By a finding's id, the places in the timeline of the steps whose traffic showed it."""


def merge(state: RunState, sources: Sequence[Findings], flows: Flows) -> Merged:
    """Join what traffic showed, what ports counted and what hosts reported."""
    fabric, history = state.fabric, state.history
    reported = [Draft.of(finding) for source in sources for finding in source.reported]

    # 1. Traffic: one finding for each part, and a symptom goes into the wider fault that explains it.
    traffic = _without_symptoms(fabric, _with_declines(history.significant(), history.declines()))
    slow = [history.dated(own) if state.is_dated else own.finding for own in traffic]

    # 2. A link whose ports show a fault takes the place of the slow traffic that it explains.
    weak = _WeakFlows(fabric, flows, state.launch.rails_chosen)
    searches = [source.links_behind for source in sources if source.links_behind]
    findings, explained = _narrowed_to_links(fabric, slow, _link_faults(sources, reported), searches, weak)

    # 3. What hosts reported joins the slow traffic that it explains. Hints follow, unless something failed.
    two_way = _sent_and_received(fabric, flows)
    findings = _with_reports(findings, reported, two_way)
    if not any(finding.severity == "fail" for finding in findings):
        hints = [Draft.of(hint) for source in sources for hint in source.hints]
        findings = _with_reports(findings, hints, two_way)

    # 4. What is still slow for no known reason takes its cause from the clues.
    findings = with_causes(state, findings, [clue for source in sources for clue in source.clues], two_way)
    for source in sources:
        if source.common_cause and (found := source.common_cause(findings)):
            findings = _with_common_cause(findings, *found)

    # 5. Mark the parts that the findings name, and clear those that were only victims.
    findings.sort(key=_importance)
    links, endpoints = _marked_parts(state, findings)
    _clear_victims(fabric, links, endpoints, findings, explained)
    _mark_failed_hosts(fabric, endpoints, findings)

    ids = {finding.id for finding in findings}
    seen_at = {own.finding.id: own.times for own in traffic if own.finding.id in ids}
    return Merged(findings, links, endpoints, seen_at)


def _importance(finding: Finding) -> tuple[object, ...]:
    """Put failures first, and among those wrong cabling, then the widest, then the deepest."""
    width = 0 if finding.traits.part == "path" else len(finding.endpoints)
    ratio = np.inf if finding.ratio is None else round(finding.ratio, 2)
    return finding.severity != "fail", not finding.traits.cabling, -width, ratio, natural_key(finding.id)


def could_cause(fabric: Fabric, cause: Finding, symptom: Finding) -> bool:
    """Tell whether a fault in one part would show as the other finding."""
    cause_width, symptom_width = cause.traits.width, symptom.traits.width
    if is_of_a_group(cause) or cause_width is None:
        return False
    inside = set(symptom.endpoints).intersection(cause.endpoints)
    if is_of_a_group(symptom):
        return bool(inside)
    if (cause.traits.part, symptom.traits.part) == ("cable", "uplinks"):
        return 0 < len(inside) == len(symptom.endpoints)
    if symptom_width is None or cause_width <= symptom_width:
        return False
    if symptom.traits.part == "cable":  # named by both its ends, it is no symptom of anything wider
        return False
    if cause.traits.above_leaves:
        leaves = {int(fabric.leaf_of[end]) for end in symptom.endpoints}
        return symptom.traits.part == "path" and holds_a_side(inside, symptom) and len(leaves) > 1
    if symptom.traits.part == "path":
        return holds_a_side(inside, symptom)
    return 0 < len(inside) == len(symptom.endpoints)


# 1. Traffic


def _with_declines(traffic: Iterable[Occurrences], declines: Iterable[Finding]) -> Iterable[Occurrences]:
    """Add the parts that grew slower over the run. Where steps named one too, the graver finding leads."""
    by_id = {own.finding.id: own for own in traffic}
    for decline in map(Draft.of, declines):
        if own := by_id.get(decline.id):
            graver, other = sorted((own.finding, decline), key=lambda f: gravity(f)[:2], reverse=True)
            own.finding = graver.folding(Relation.SAME_PART, other)
        else:
            by_id[decline.id] = Occurrences(decline)
    return by_id.values()


def _without_symptoms(fabric: Fabric, traffic: Iterable[Occurrences]) -> list[Occurrences]:
    """Fold each finding into a wider one that explains it."""
    kept: list[Occurrences] = []
    at: dict[int, list[Occurrences]] = {}
    symptoms: dict[str, list[Occurrences]] = {}
    for own in sorted(
        traffic, key=lambda own: (is_of_a_group(own.finding), -(own.finding.traits.width or 0))
    ):
        near = (other for end in own.finding.endpoints for other in reversed(at.get(end, ())))
        if cause := next((other for other in near if _is_symptom(fabric, other, own)), None):
            symptoms.setdefault(cause.finding.id, []).append(own)
            continue
        kept.append(own)
        if own.finding.traits.part != "path":
            for end in own.finding.endpoints:
                at.setdefault(end, []).append(own)
    for own in kept:
        if its := symptoms.get(own.finding.id):
            own.times = {place: time for symptom in its for place, time in symptom.times.items()} | own.times
            own.finding = own.finding.folding(Relation.OTHER_STEPS, *(symptom.finding for symptom in its))
    return kept


def _is_symptom(fabric: Fabric, cause: Occurrences, symptom: Occurrences) -> bool:
    if cause.finding.severity == "warn" and symptom.finding.severity == "fail":
        return False
    if cause.unscored and not symptom.unscored:  # a slow collective inside a node says nothing of its NICs
        return False
    # A step that reported both has told them apart, and a brief fault cannot explain a persistent one.
    together = len(symptom.times.keys() & cause.times.keys())
    if symptom.finding.traits.part == "path" and cause.finding.traits.part in ("endpoint", "node"):
        plausible = together < len(symptom.times)
    else:
        plausible = not together and len(cause.times) >= len(symptom.times)
    return plausible and could_cause(fabric, cause.finding, symptom.finding)


# 2. Ports


def _link_faults(sources: Sequence[Findings], reported: Iterable[Finding]) -> list[Draft]:
    """Return the links whose ports show a fault, without those that went down once and stayed `missing`."""
    missing = {end for finding in reported if finding.kind == "missing" for end in finding.endpoints}
    gone = missing.intersection(end for source in sources for end in source.down_once)
    return [
        Draft.of(finding)
        for source in sources
        for finding in source.at_ports
        if finding.traits.part == "cable" or not finding.endpoints or not gone.issuperset(finding.endpoints)
    ]


class _WeakFlows:
    """The ends of the flows that were slow or lost: endpoints, or nodes if the transport chose the NIC."""

    def __init__(self, fabric: Fabric, flows: Flows, rails_chosen: bool) -> None:
        self._part = np.arange(fabric.n_endpoints) if rails_chosen else fabric.node_of
        weak = flows.weak & (flows.crosses != Crosses.NODE)
        self._ends = self._part[np.stack([flows.src[weak], flows.dst[weak]])]

    def all_touch(self, cause: Finding, effect: Finding) -> bool:
        """Tell whether a failed endpoint was an end of nearly every weak flow of an unconfirmed finding."""
        if (
            cause.traits.part != "endpoint"
            or cause.severity != "fail"
            or effect.confirmed
            or effect.ratio is None
        ):
            return False
        its = self._ends[:, np.isin(self._ends, self._part[list(effect.endpoints)]).any(axis=0)]
        return bool(its.size and (its == self._part[cause.endpoints[0]]).any(axis=0).mean() >= _NEARLY_ALL)


def _narrowed_to_links(
    fabric: Fabric,
    slow: Iterable[Draft],
    link_faults: Iterable[Draft],
    searches: Sequence[Callable[[Finding], Iterable[Finding]]],
    weak: _WeakFlows,
) -> tuple[list[Draft], list[Draft]]:
    """Return the links with the traffic that none explains; and apart, the traffic surely explained."""
    links = {link.id: link for link in link_faults}
    searched: set[str] = set()
    effects: dict[str, list[Draft]] = {}
    unexplained, explained = list[Draft](), list[Draft]()
    for effect in slow:
        own = [c for c in links.values() if _link_explains(fabric, c, effect) or weak.all_touch(c, effect)]
        if not any(cause.severity == "fail" for cause in own):
            for found in (Draft.of(link) for search in searches for link in search(effect)):
                if not _link_explains(fabric, found, effect):
                    continue
                if found.id not in searched:
                    known = links.get(found.id)
                    links[found.id] = found.folding(Relation.ALSO_SEEN, known) if known else found
                    searched.add(found.id)
                own.append(links[found.id])
        own = [cause for cause in own if cause.severity == "fail" or cause.id == effect.id] or own
        for name in dict.fromkeys(cause.id for cause in own):
            effects.setdefault(name, []).append(effect)
        if not own:
            unexplained.append(effect)
        elif all(cause.confirmed for cause in own):
            explained.append(effect)
    joined = [_with_effects(fabric, link, effects.get(name, ())) for name, link in links.items()]
    return [*joined, *unexplained], explained


def _link_explains(fabric: Fabric, cause: Finding, effect: Finding) -> bool:
    if cause.id == effect.id:
        return True
    if cause.severity == "fail" and not effect.confirmed and cause.target in effect.candidates:
        return True
    if cause.traits.part == "cable" and effect.traits.part != "cable" and lies_in_trunks(fabric, effect):
        few = effect.traits.part in ("uplinks", "path") or len(effect.cables) <= _FEW_CABLES
        return few and cause.cables[0] in effect.cables
    if effect.traits.part in ("endpoint", "cable") and not effect.confirmed:
        is_leaf = cause.traits.part == "cable" and effect.traits.part == "endpoint"
        name = fabric.names[lower_switch(fabric, cause.cables[0])] if is_leaf else cause.target
        if name in effect.candidates:
            return True
    # A warning says too little to take the blame for a transfer that never finished, or for a wider part.
    if cause.severity == "warn" and (effect.ratio == 0 or effect.traits.part != "path"):
        return False
    if cause.traits.part == "endpoint" and lies_in_trunks(fabric, effect):
        return False
    return (effect.traits.part in ("path", "group") or not effect.confirmed) and could_cause(
        fabric, cause, effect
    )


def _with_effects(fabric: Fabric, link: Draft, effects: Sequence[Draft]) -> Draft:
    """Return a link's finding with the bandwidth of the worst of the slow traffic that it explains."""
    if not effects:
        return link
    worst = max(effects, key=lambda effect: (effect.id == link.id, gravity(effect)))
    same = worst.id == link.id
    confirmed = link.confirmed or (same and worst.confirmed)
    if confirmed or link.candidates:
        candidates = () if confirmed else link.candidates
    else:
        candidates = worst.candidates or (() if same else (worst.target,))
        candidates = tuple(dict.fromkeys((link.target, *candidates))) if candidates else ()
    evenly_spread = worst.traits.part == "uplinks" and fabric.topology.routing == "adaptive"
    advice = worst if same and not link.confirmed else link
    return replace(
        link.folding(Relation.LOSS_AT_PORT, worst, *(effect for effect in effects if effect is not worst)),
        severity="fail" if any(finding.severity == "fail" for finding in (link, *effects)) else "warn",
        action=advice.action,
        cause=advice.cause,
        direction=worst.direction if same or _is_one_of(link, worst) else None,
        ratio=worst.ratio,
        measured=worst.measured,
        expected=worst.expected,
        line_share=worst.line_share,
        candidates=candidates,
        confirmed=confirmed,
        # A link that went down and carried nothing from then on is dead, and does not flap.
        intermittent=worst.intermittent or (link.intermittent and not (same and worst.ratio == 0)),
        times=link.times or worst.times,
        exceeds_its_share=evenly_spread and 1 - (worst.ratio or 0) > 2 / len(worst.cables),
    )


def _is_one_of(cable: Finding, uplinks: Finding) -> bool:
    """Tell whether a cable is one of these uplinks, so that `tx` is the same way for both."""
    parts = cable.traits.part, uplinks.traits.part
    return parts == ("cable", "uplinks") and {*cable.endpoints} <= {*uplinks.endpoints}


# 3. Hosts


def _sent_and_received(fabric: Fabric, flows: Flows) -> Bools:
    ends, far = np.arange(fabric.n_endpoints), flows.crosses != Crosses.NODE
    return np.isin(ends, flows.src[far]) & np.isin(ends, flows.dst[far])


def _with_reports(known: Sequence[Draft], reports: Iterable[Draft], two_way: Bools) -> list[Draft]:
    """Join slow traffic with what was seen directly, such as a NIC that trained at half width."""
    findings = {finding.id: finding for finding in known}
    at: dict[int, list[str]] = {}
    for finding in known:
        if finding.traits.width is not None:
            for end in finding.endpoints:
                at.setdefault(end, []).append(finding.id)
    for report in reports:
        near = dict.fromkeys(name for end in report.endpoints for name in at.get(end, ()))
        losses = (findings[name] for name in near if name in findings)
        slowed = _slowed_by(report, [f for f in losses if accounts_for(report.least_ratio, f, two_way)])
        as_wide = (f for f in slowed if f.traits.part != "path" and len(f.endpoints) >= len(report.endpoints))
        if part := findings.get(report.id) or next(as_wide, None):
            joined = part.folding(Relation.ALSO_SEEN, report)
            if _knows_better(report, part, part in slowed):
                joined = replace(
                    joined,
                    action=report.action or (CAUSES[report.cause].fix if report.cause else part.action),
                    cause=report.cause,
                    cause_evidence=report.summary if report.cause else "",
                )
            findings[part.id] = replace(
                joined,
                severity=max(part, report, key=gravity).severity,
                intermittent=part.intermittent or report.intermittent,
                times=part.times or report.times,
            )
            continue
        if slowed:  # the report names the end that a pair could not
            slowed.sort(key=gravity, reverse=True)
            report = replace(
                report.folding(Relation.LOSS_AT_HOST, *slowed),
                severity=max(report, slowed[0], key=gravity).severity,
                ratio=slowed[0].ratio,
                # A warning at one end of a failed path is a good guess, but no ground for draining a node.
                confirmed=report.severity == "fail"
                or all(f.confirmed and f.traits.part != "path" for f in slowed),
            )
            for finding in slowed:
                del findings[finding.id]
        findings[report.id] = report
    return list(findings.values())


def _knows_better(report: Finding, part: Finding, slows_it: bool) -> bool:
    """Tell whether a report's cause and action take the place of those of the finding that it joins."""
    if part.cause:
        return slows_it and bool(report.cause) and report.severity == "fail"
    return slows_it and bool(report.action or report.cause)


def _slowed_by(report: Finding, near: Sequence[Draft]) -> list[Draft]:
    """Return the findings that a reported fault explains, provided that most of its part is slow."""
    if not report.traits.slows_traffic:
        return []
    ours = set(report.endpoints)
    slowed = [
        finding
        for finding in near
        if (finding.traits.part == "path" and holds_a_side(ours.intersection(finding.endpoints), finding))
        or (not finding.traits.above_leaves and ours.issuperset(finding.endpoints))
        or (finding.traits.part == "node" and ours.issubset(finding.endpoints))
    ]
    if report.severity == "warn":  # what merely costs bandwidth stops no transfer
        slowed = [finding for finding in slowed if finding.ratio != 0]
    covered = ours.intersection(end for finding in slowed for end in finding.endpoints)
    return slowed if 2 * len(covered) > len(ours) else []


# 4. Causes


def _with_common_cause(findings: Sequence[Draft], cause: Finding, explained: Collection[str]) -> list[Draft]:
    """Put one finding, such as of a fabric that drops packets, in the place of the many that it explains."""
    draft = Draft.of(cause)
    if effects := sorted((f for f in findings if f.id in explained), key=gravity, reverse=True):
        draft = replace(
            draft.folding(Relation.LOSS_AT_HOST, *effects),
            severity=max(draft, effects[0], key=gravity).severity,
            ratio=effects[0].ratio,
            measured=effects[0].measured,
            expected=effects[0].expected,
        )
    return [draft, *(finding for finding in findings if finding.id not in explained)]


# 5. The parts' status


def _marked_parts(state: RunState, findings: Iterable[Finding]) -> tuple[BandwidthTable, BandwidthTable]:
    """Return the readings of the cables and of the endpoints, each with its status."""
    fabric, dropped = state.fabric, state.dropped
    cables, endpoints = np.zeros(len(fabric.cable_a), np.uint8), np.zeros(fabric.n_endpoints, np.uint8)
    for finding in findings:
        if (
            (finding.ratio is None and not finding.cables)
            or is_slow_path_warning(finding)
            or is_of_a_group(finding)
        ):
            continue
        only_victims = finding.traits.part == "uplinks" or lies_in_trunks(fabric, finding)
        for column, rows in (
            (cables, [*finding.cables]),
            (endpoints, [] if only_victims else [*finding.endpoints]),
        ):
            column[rows] = np.maximum(column[rows], status_of(finding))
    gone = np.r_[dropped, np.zeros(len(fabric.names) - len(dropped), bool)]
    links = state.history.links.table(cables, gone[fabric.cable_a] | gone[fabric.cable_b])
    return links, state.history.endpoints.table(endpoints, dropped)


def _mark_failed_hosts(fabric: Fabric, endpoints: BandwidthTable, findings: Iterable[Finding]) -> None:
    """Show no endpoint as `ok` where it or its node fails for another reason than its bandwidth."""
    for finding in findings:
        if finding.severity == "fail" and finding.ratio is None and finding.part(fabric.topology).node:
            rows = [end for end in finding.endpoints if endpoints.status[end] == LinkStatus.OK]
            endpoints.status[rows] = status_of(finding) if finding.confirmed else LinkStatus.SUSPECT


def _clear_victims(
    fabric: Fabric,
    links: BandwidthTable,
    endpoints: BandwidthTable,
    findings: Sequence[Finding],
    explained: Sequence[Finding],
) -> None:
    """Leave the blame that slow traffic spread only on the links that turned out to be its cause."""
    if not explained:
        return
    warn = fabric.topology.marks.peer_warn
    named_cables = {cable for finding in findings for cable in finding.cables}
    named_ends = {end for f in findings if not f.traits.above_leaves for end in f.endpoints}
    _unblame(links, {cable for finding in explained for cable in finding.cables} - named_cables, warn)
    _unblame(endpoints, {end for finding in explained for end in finding.endpoints} - named_ends, warn)
    for finding in findings:
        if finding.traits.part in ("cable", "endpoint") and finding.confirmed and finding.severity == "fail":
            links.status[list(finding.cables)] = LinkStatus.WEAK
            if finding.traits.part == "endpoint":
                endpoints.status[list(finding.endpoints)] = LinkStatus.WEAK


def _unblame(table: BandwidthTable, victims: Collection[int], warn: float) -> None:
    """Call a victim healthy if it read well. One that read low was not shown healthy, so it is untested."""
    rows = np.array([row for row in victims if table.status[row] > LinkStatus.OK], int)
    healthy = table.measured[rows] >= warn * table.expected[rows]
    table.status[rows] = np.where(healthy, LinkStatus.OK, LinkStatus.UNTESTED)
    table.measured[rows[~healthy]] = np.nan
