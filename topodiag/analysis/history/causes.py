"""One cause gives one finding, however many steps and checks saw it in their own ways."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.history.parts import endpoint_finding
from topodiag.analysis.history.tracks import Track, gravity
from topodiag.analysis.history.wording import counted, listed
from topodiag.analysis.result import Finding
from topodiag.topology.fabric import Fabric

WIDTH = {"path": 0, "endpoint": 1, "node": 2, "uplinks": 2, "switch": 3, "rail": 4, "cluster": 5}
"""The kinds that bandwidth shows. A finding can be a symptom of a wider one."""
SLOWING = ("degraded", "missing", "node", "rail", "cluster")
"""The kinds in which the hosts report what costs bandwidth."""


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
    if symptom.kind not in WIDTH or WIDTH.get(cause.kind, -1) <= WIDTH[symptom.kind]:
        return False
    inside = set(symptom.endpoints).intersection(cause.endpoints)
    if cause.kind == "uplinks":
        leaves = {int(fabric.leaf_of[end]) for end in symptom.endpoints}
        return symptom.kind == "path" and bool(inside) and len(leaves) > 1
    return bool(inside) if symptom.kind == "path" else 0 < len(inside) == len(symptom.endpoints)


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
            track.include(sighting for symptom in its for sighting in symptom.sightings())
            also = f"other steps saw it as {listed([symptom.finding.id for symptom in its], 3)}"
            track.finding = replace(track.finding, evidence=(*track.finding.evidence, also))
    return kept


def _explains(fabric: Fabric, cause: Track, symptom: Track) -> bool:
    if cause.finding.severity == "warn" and symptom.finding.severity == "fail":
        return False
    if cause.of_groups and not symptom.of_groups:  # a slow collective inside a node says nothing of its NICs
        return False
    # A step that reported both has told them apart, and a passing trouble cannot explain a lasting one.
    together = len(set(symptom.places).intersection(cause.places))
    if symptom.finding.kind == "path" and cause.finding.kind in ("endpoint", "node"):
        plausible = together < len(symptom.places)
    else:
        plausible = not together and len(cause.places) >= len(symptom.places)
    return plausible and could_cause(fabric, cause.finding, symptom.finding)


def cross_paths(fabric: Fabric, tracks: Sequence[Track]) -> Iterator[Track]:
    """Yield the endpoints that failed with one partner after another, where those failed with no other."""
    paths_at: dict[int, dict[int, Track]] = {}
    for track in tracks:
        if track.finding.kind == "path" and track.finding.severity == "fail" and track.finding.confirmed:
            for end, other in (track.finding.endpoints[:2], track.finding.endpoints[1::-1]):
                paths_at.setdefault(end, {})[other] = track
    busy = Counter(int(fabric.leaf_of[end]) for end, paths in paths_at.items() if len(paths) > 1)
    for end, paths in paths_at.items():
        places = {place for track in paths.values() for place in track.places}
        if len(places) < 2 or len(paths) < 2:
            continue
        # Behind a bad uplink, every endpoint fails with many partners.
        alone = busy[int(fabric.leaf_of[end])] == 1 and all(len(paths_at[other]) == 1 for other in paths)
        if alone or len(paths) >= 3 * _busiest_other(fabric, end, paths_at):
            yield _crossing(fabric, end, list(paths.values()))


def _busiest_other(fabric: Fabric, end: int, paths_at: dict[int, dict[int, Track]]) -> float:
    """Return how many failed partners is usual among an endpoint's partners, and under its leaf."""
    mates = np.flatnonzero(fabric.leaf_of == fabric.leaf_of[end]).tolist()
    groups = (list(paths_at[end]), [mate for mate in mates if mate != end] or [end])
    return max(float(np.median([len(paths_at.get(other, ())) for other in group])) for group in groups)


def _crossing(fabric: Fabric, end: int, paths: Sequence[Track]) -> Track:
    label, worst = fabric.topology.labels[end], max((track.finding for track in paths), key=gravity)
    shared = set.intersection(*(set(track.finding.candidates) for track in paths)) - {label}
    like = replace(
        worst,
        summary=f"{'slow' if worst.ratio else 'failed'} with each of {counted(len(paths), 'partner')}",
        action="run `topodiag diagnose` for the direction; then reseat or replace its cable, or the NIC",
        direction=None,
        evidence=(),
        confirmed=not shared,
    )
    finding = endpoint_finding(fabric, end, like)
    return Track(replace(finding, candidates=(label, *sorted(shared)) if shared else ()), beyond_chance=True)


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
        part = next(
            (f for f in slowed if f.kind != "path" and len(f.endpoints) >= len(report.endpoints)), None
        )
        if part := findings.get(report.id, part):
            findings[part.id] = replace(_joined(part, report), action=report.action or part.action)
            continue
        if slowed:  # it names the end that a pair could not
            worst = max(slowed, key=gravity)
            shown = f"{counted(len(slowed), 'finding')} of low bandwidth, such as {worst.id}: {worst.summary}"
            report = replace(
                report,
                severity=max(report, worst, key=gravity).severity,
                ratio=worst.ratio,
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
        if finding.kind == "path"
        or (finding.kind != "uplinks" and ours.issuperset(finding.endpoints))
        or (finding.kind == "node" and ours.issubset(finding.endpoints))
    ]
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
