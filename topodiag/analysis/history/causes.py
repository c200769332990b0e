"""One cause gives one finding, however many steps and checks saw it in their own ways."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from topodiag.analysis.history.tracks import Track, gravity
from topodiag.analysis.history.wording import listed
from topodiag.analysis.result import Finding
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric

WIDTH = {"path": 0, "endpoint": 1, "node": 2, "uplinks": 2, "cable": 2, "switch": 3, "rail": 4, "cluster": 5}
"""The kinds that bandwidth shows. A finding can be a symptom of a wider one."""
ABOVE_LEAVES = ("uplinks", "cable")
"""The kinds whose endpoints are only their victims."""
SLOWING = ("degraded", "missing", "node", "rail", "cluster")
"""The kinds in which the hosts report what costs bandwidth."""


def is_lone_dip(finding: Finding) -> bool:
    """Tell whether a finding only warns of a slow path."""
    return finding.kind == "path" and finding.severity == "warn"


def is_of_a_group(finding: Finding) -> bool:
    """Tell whether a finding says only that some member of a collective's group is slow."""
    return finding.kind == "group" or (
        finding.kind == "rail" and not finding.confirmed and bool(finding.candidates)
    )


def could_cause(fabric: Fabric, cause: Finding, symptom: Finding) -> bool:
    """Tell whether a fault in one part would show as the other finding."""
    if is_of_a_group(cause):
        return False
    if is_of_a_group(symptom):
        return cause.kind in WIDTH and not set(symptom.endpoints).isdisjoint(cause.endpoints)
    inside = set(symptom.endpoints).intersection(cause.endpoints)
    if (cause.kind, symptom.kind) == ("cable", "uplinks"):
        return 0 < len(inside) == len(symptom.endpoints)
    if symptom.kind not in WIDTH or WIDTH.get(cause.kind, -1) <= WIDTH[symptom.kind]:
        return False
    if symptom.kind == "cable":  # named by both its ends, it is no symptom of anything wider
        return False
    if cause.kind in ABOVE_LEAVES:
        leaves = {int(fabric.leaf_of[end]) for end in symptom.endpoints}
        return symptom.kind == "path" and _holds_a_side(inside, symptom) and len(leaves) > 1
    if symptom.kind == "path":
        return _holds_a_side(inside, symptom)
    return 0 < len(inside) == len(symptom.endpoints)


def _holds_a_side(inside: Collection[int], path: Finding) -> bool:
    """Tell whether these of a path's endpoints could slow all its pairs, of which it may stand for many."""
    return 3 * len(inside) >= len(path.endpoints) > 0


def absorb_symptoms(fabric: Fabric, tracks: Iterable[Track]) -> list[Track]:
    """Fold each track into a wider one that explains it."""
    kept: list[Track] = []
    at: dict[int, list[Track]] = {}
    symptoms: dict[int, list[Track]] = {}
    for track in sorted(tracks, key=lambda t: (is_of_a_group(t.finding), -WIDTH.get(t.finding.kind, 0))):
        near = (other for end in track.finding.endpoints for other in reversed(at.get(end, ())))
        cause = next((other for other in near if _explains(fabric, other, track)), None)
        if cause:
            symptoms.setdefault(id(cause), []).append(track)
            continue
        kept.append(track)
        for end in track.finding.endpoints if track.finding.kind != "path" else ():
            at.setdefault(end, []).append(track)
    for track in kept:
        if its := symptoms.get(id(track)):
            track.times = {
                place: time for symptom in its for place, time in symptom.times.items()
            } | track.times
            also = f"other steps saw it as {listed([symptom.finding.id for symptom in its], 3)}"
            track.finding = replace(track.finding, evidence=(*track.finding.evidence, also))
    return kept


def _explains(fabric: Fabric, cause: Track, symptom: Track) -> bool:
    if cause.finding.severity == "warn" and symptom.finding.severity == "fail":
        return False
    if cause.of_groups and not symptom.of_groups:  # a slow collective inside a node says nothing of its NICs
        return False
    # A step that reported both has told them apart, and a passing trouble cannot explain a lasting one.
    together = len(symptom.times.keys() & cause.times.keys())
    if symptom.finding.kind == "path" and cause.finding.kind in ("endpoint", "node"):
        plausible = together < len(symptom.times)
    else:
        plausible = not together and len(cause.times) >= len(symptom.times)
    return plausible and could_cause(fabric, cause.finding, symptom.finding)


def with_seen_causes(inferred: Sequence[Finding], seen: Iterable[Finding]) -> list[Finding]:
    """Join what bandwidth showed with what the hosts reported, such as a NIC that trained at half width."""
    findings = {finding.id: finding for finding in inferred}
    at: dict[int, list[str]] = {}
    for finding in inferred:
        for end in finding.endpoints if finding.kind in WIDTH else ():
            at.setdefault(end, []).append(finding.id)
    for report in seen:
        near = dict.fromkeys(name for end in report.endpoints for name in at.get(end, ()))
        slowed = _slowed_by(report, [findings[name] for name in near if name in findings])
        parts = (f for f in slowed if f.kind != "path" and len(f.endpoints) >= len(report.endpoints))
        if part := findings.get(report.id) or next(parts, None):
            action = report.action if part in slowed and report.action else part.action
            findings[part.id] = replace(_joined(part, report), action=action)
            continue
        if slowed:  # it names the end that a pair could not
            worst = max(slowed, key=gravity)
            shown = f"{counted(len(slowed), 'finding')} of low bandwidth, such as {worst.id}: {worst.summary}"
            report = replace(
                report,
                severity=max(report, worst, key=gravity).severity,
                ratio=worst.ratio,
                # A warning at one end of a failed path is a good guess, but no ground for draining a node.
                confirmed=report.severity == "fail" or all(f.confirmed and f.kind != "path" for f in slowed),
                evidence=(f"it explains {shown}", *report.evidence),
            )
            for finding in slowed:
                del findings[finding.id]
        findings[report.id] = report
    return list(findings.values())


def _slowed_by(report: Finding, near: Sequence[Finding]) -> list[Finding]:
    """Return the findings that a reported fault explains, provided that most of its part is slow."""
    if report.kind not in SLOWING:
        return []
    ours = set(report.endpoints)
    slowed = [
        finding
        for finding in near
        if (finding.kind == "path" and _holds_a_side(ours.intersection(finding.endpoints), finding))
        or (finding.kind not in ABOVE_LEAVES and ours.issuperset(finding.endpoints))
        or (finding.kind == "node" and ours.issubset(finding.endpoints))
    ]
    if report.severity == "warn":  # what merely costs bandwidth stops no transfer
        slowed = [finding for finding in slowed if finding.ratio != 0]
    covered = ours.intersection(end for finding in slowed for end in finding.endpoints)
    return slowed if 2 * len(covered) > len(ours) else []


def _joined(finding: Finding, other: Finding) -> Finding:
    said = other.summary if other.id == finding.id else f"{other.kind} {other.target}: {other.summary}"
    return replace(
        finding,
        severity=max(finding, other, key=gravity).severity,
        evidence=tuple(dict.fromkeys((said, *other.evidence, *finding.evidence))),
        intermittent=finding.intermittent or other.intermittent,
        times=finding.times or other.times,
    )
