"""What the steps of a run found, weighed together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from topodiag.analysis.history.causes import absorb_symptoms, is_lone_dip
from topodiag.analysis.history.crossings import cross_paths
from topodiag.analysis.history.diary import Diary
from topodiag.analysis.history.dips import DipLog
from topodiag.analysis.history.parts import placed, widest_parts
from topodiag.analysis.history.steps import Step
from topodiag.analysis.history.tracks import Odds, Track, gravity, stands_as_failure, stands_out
from topodiag.analysis.history.trend import Trend
from topodiag.analysis.history.wording import counted
from topodiag.analysis.result import Finding, Flows, LinkStatus
from topodiag.analysis.step import Judgement
from topodiag.arrays import Bools, Floats, Ints
from topodiag.journal.records import PairRound, Status
from topodiag.topology.fabric import Fabric

CUT_OFF = "the run was cut off before this could be tested again, so it is only a warning"


@dataclass(frozen=True)
class Weighed:
    """The findings that stand, the steps that saw each, and what was put down to chance."""

    findings: Sequence[Finding]
    seen_at: dict[str, Sequence[int]]
    notes: Sequence[str] = ()


class Sightings:
    """The findings of every step so far."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self.diary = Diary()
        self._tracks: dict[str, Track] = {}
        self._dips = DipLog(fabric)
        self._trends: dict[tuple[int, tuple[int, ...]], Trend] = {}
        self._lone_dips: list[Track] = []
        """The warnings of single dips, while the run is in its first cycle."""

    def add_pairs(self, step: Step, rounds: Sequence[PairRound], judgement: Judgement) -> None:
        """Take in one turn of a step of pairs."""
        flows, times = judgement.flows, np.array([round_.time for round_ in rounds])
        tested = judgement.coverage.measured if step.finished else None
        place = self.diary.add(rounds[0].time, step.cycle, step.number, tested, flows)
        explained = np.zeros(self._fabric.n_endpoints, bool)
        tally = _Tally(flows, times, len(explained)) if judgement.findings else None
        for finding in judgement.findings:
            assert tally
            ends = list(finding.endpoints)
            if is_lone_dip(finding):
                self._lone_dips.append(Track(finding))
                self._lone_dips[-1].see(finding, place, tally.first_time(ends))
                continue
            explained[ends] = True
            track = self._see(finding, step, place, tally.first_time(ends))
            track.of_groups = False
            tally.support(track, ends)
        if self.diary.n_cycles > 1:
            self._lone_dips.clear()
        self._dips.add(place, times, flows, explained)
        if step.finished:
            # With other nodes in the job, pairs take other paths, and their figures are not alike.
            trend = self._trends.setdefault((step.number, step.launch.endpoints), Trend(self._fabric))
            trend.add(rounds[0].time, step.cycle, _own_levels(judgement))

    def add_groups(self, step: Step, findings: Iterable[Finding], tested: Bools) -> None:
        """Take in a step of collectives."""
        time = step.collectives[0].time
        place = self.diary.add(time, step.cycle, step.number, tested if step.finished else None, None)
        for finding in findings:
            first = finding.id not in self._tracks
            track = self._see(finding, step, place, time)
            track.of_groups |= first
            track.beyond_chance |= finding.kind == "corruption" or finding.ratio == 0

    def weigh(self, timed: bool, rails_chosen: bool) -> Weighed:
        """Return what stands of it all, with times if `timed`."""
        tracks = dict(self._tracks)
        notes: list[str] = []
        if self.diary.n_cycles > 1:
            heaps = self._widened(list(self._dips.heaps(self.diary)))
            tracks, notes = self._without_chance(tracks.values())
            _merge(tracks, heaps)
        _merge(tracks, self._lone_dips)
        _merge(tracks, self._widened(list(cross_paths(self._fabric, tracks.values()))))
        _merge(tracks, (Track(finding) for trend in self._trends.values() for finding in trend.findings()))
        if not rails_chosen:
            tracks = self._by_node(tracks.values())
        kept = absorb_symptoms(self._fabric, tracks.values())
        findings = [track.dated(self.diary) if timed else track.finding for track in kept]
        return Weighed(findings, {track.finding.id: track.places for track in kept}, notes)

    def _see(self, finding: Finding, step: Step, place: int, time: float) -> Track:
        thin = not (step.finished or finding.confirmed or finding.kind == "corruption")
        if thin and finding.severity == "fail":
            finding = replace(finding, severity="warn", evidence=(*finding.evidence, CUT_OFF))
        track = self._tracks.setdefault(finding.id, Track(finding))
        track.see(finding, place, time)
        return track

    def _without_chance(self, tracks: Iterable[Track]) -> tuple[dict[str, Track], list[str]]:
        """Leave out what a healthy cluster shows now and then, if it is watched for long enough."""
        tracks, n = list(tracks), self._fabric.n_endpoints
        of_kind: Counter[str] = Counter()
        for track in tracks:
            of_kind[track.finding.kind] += len(track.places)
        odds = Odds(self._dips.rate, self._dips.n_retests, len(self.diary.entries), n)
        kept, passing = {}, 0
        for track in tracks:
            finding = track.finding
            fails = finding.severity == "fail"
            if not (fails and stands_as_failure(track, odds)):
                if track.is_common(self.diary):
                    pass
                elif stands_out(track, of_kind[finding.kind], n) or (fails and finding.kind != "path"):
                    track = replace(track, finding=replace(finding, severity="warn"))
                else:
                    passing += len(track.places)
                    continue
            kept[finding.id] = track
        strewn = [f"{self._dips.strewn:,} of {counted(self._dips.n_flows, 'flow')} dipped"] * bool(
            self._dips.strewn
        )
        strewn += [f"single steps reported {counted(passing, 'passing slowdown')}"] * bool(passing)
        note = f"{' and '.join(strewn)}, on no part more often than chance explains: these are not faults"
        return kept, [note] if strewn else []

    def _by_node(self, tracks: Iterable[Track]) -> dict[str, Track]:
        """Name the node of an endpoint, where the transport may have used any of the node's NICs."""
        fabric, renamed = self._fabric, list(tracks)
        for track in renamed:
            if track.finding.kind == "endpoint" and not track.of_groups:
                end = track.finding.endpoints[0]
                members = np.flatnonzero(fabric.node_of == fabric.node_of[end]).tolist()
                if len(members) > 1:
                    node = fabric.topology.endpoints[end].node
                    track.finding = placed(fabric, "node", node, members, track.finding)
        merged: dict[str, Track] = {}
        _merge(merged, renamed)
        return merged

    def _widened(self, found: Sequence[Track]) -> list[Track]:
        """Name a node or a leaf in place of its endpoints, where they all show the same."""
        single = {track.finding.endpoints[0]: track for track in found if track.finding.kind == "endpoint"}
        affected = np.isin(np.arange(self._fabric.n_endpoints), list(single))
        tracks = [track for track in found if track.finding.kind != "endpoint"]
        for kind, target, members in widest_parts(self._fabric, affected, np.ones_like(affected)):
            if kind == "endpoint":
                tracks.append(single[members[0]])
                continue
            worst = max((single[i].finding for i in members), key=gravity)
            tracks.append(Track(placed(self._fabric, kind, target, members, worst), beyond_chance=True))
            tracks[-1].include(sighting for i in members for sighting in single[i].sightings())
        return tracks


def _own_levels(judgement: Judgement) -> Floats:
    """Return each endpoint's bandwidth; NaN where a partner or an uplink may have held it down."""
    levels = judgement.endpoints.measured.astype(float)
    levels[judgement.endpoints.status == LinkStatus.SUSPECT] = np.nan
    for finding in judgement.findings:
        ends = list(finding.endpoints)
        levels[ends] = np.nan if finding.kind in ("path", "uplinks") else judgement.endpoints.measured[ends]
    return levels


def _merge(tracks: dict[str, Track], more: Iterable[Track]) -> None:
    """Add tracks; where one has the id of another, the graver speaks and the other is its evidence."""
    for track in more:
        known = tracks.setdefault(track.finding.id, track)
        if known is not track:
            graver, other = sorted((known.finding, track.finding), key=lambda f: gravity(f)[:2], reverse=True)
            evidence = tuple(dict.fromkeys((*graver.evidence, other.summary)))
            known.finding = replace(graver, evidence=evidence) if other.summary != graver.summary else graver
            known.include(track.sightings())


class _Tally:
    """For each endpoint, how one step's rounds went."""

    def __init__(self, flows: Flows, times: Floats, n: int) -> None:
        self._flows, self._n, self._n_rounds = flows, n, len(times)
        self._rounds = self._count(np.ones(len(flows.src), bool))
        self._weak = self._count(flows.weak)
        self._broken = self._count(flows.status != Status.OK) > 0
        self._start = float(times[0])
        self._first = np.full(n, np.inf)
        for end in (flows.src, flows.dst):
            np.minimum.at(self._first, end[flows.weak], times[flows.round[flows.weak]])

    def first_time(self, endpoints: list[int]) -> float:
        """Return when any of them was first weak, or else when the step began."""
        first = float(self._first[endpoints].min(initial=np.inf))
        return first if first < np.inf else self._start

    def support(self, track: Track, endpoints: list[int]) -> None:
        """Note on a track how strongly this step bore it out."""
        if endpoints:
            track.beyond_chance |= bool(self._broken[endpoints].all())
            weak = int(self._weak[endpoints].min())
            if weak > track.weak_rounds:
                track.weak_rounds, track.rounds = weak, max(int(self._rounds[endpoints].min()), weak)

    def _count(self, rows: Bools) -> Ints:
        """Return in how many rounds each endpoint has one of the rows."""
        took_part = np.zeros((self._n_rounds, self._n), bool)
        for end in (self._flows.src, self._flows.dst):
            took_part[self._flows.round[rows], end[rows]] = True
        return np.asarray(took_part.sum(axis=0))
