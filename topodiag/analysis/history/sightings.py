"""What each step of a run found, kept for weighing at its end."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.history.causes import is_lone_dip
from topodiag.analysis.history.diary import Diary
from topodiag.analysis.history.dips import DipLog
from topodiag.analysis.history.steps import Step
from topodiag.analysis.history.tracks import Track
from topodiag.analysis.history.trend import Trend
from topodiag.analysis.result import Finding, Flows, LinkStatus
from topodiag.analysis.step import Judgement
from topodiag.arrays import Bools, Floats, Ints
from topodiag.journal.records import PairRound, Status
from topodiag.topology.fabric import Crosses, Fabric

CUT_OFF = "the run was cut off before this could be tested again, so it is only a warning"


class Sightings:
    """The findings of every step so far."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.diary = Diary()
        self.tracks: dict[str, Track] = {}
        self.dips = DipLog(fabric)
        self.trends: dict[tuple[int, tuple[int, ...]], Trend] = {}
        self.lone_dips: list[Track] = []
        """The warnings of single dips, while the run is in its first cycle."""

    def add_pairs(self, step: Step, rounds: Sequence[PairRound], judgement: Judgement) -> None:
        """Take in one turn of a step of pairs."""
        flows, times = judgement.flows, np.array([round_.time for round_ in rounds])
        tested = judgement.coverage.measured if step.finished else None
        place = self.diary.add(rounds[0].time, step.cycle, step.number, tested, flows)
        explained = np.zeros(self.fabric.n_endpoints, bool)
        tally = _Tally(flows, times, len(explained)) if judgement.findings else None
        for finding in judgement.findings:
            assert tally
            ends = list(finding.endpoints)
            if is_lone_dip(finding):
                self.lone_dips.append(Track(finding))
                self.lone_dips[-1].see(finding, place, tally.first_time(ends))
                continue
            explained[ends] = True
            track = self._see(finding, step, place, tally.first_time(ends))
            track.of_groups = False
            tally.support(track, ends)
        if self.diary.n_cycles > 1:
            self.lone_dips.clear()
        self.dips.add(place, times, flows, explained)
        if step.finished:
            # With other nodes in the job, pairs take other paths, and their figures are not alike.
            trend = self.trends.setdefault((step.number, step.launch.endpoints), Trend(self.fabric))
            trend.add(rounds[0].time, step.cycle, _own_levels(judgement))

    def add_groups(self, step: Step, findings: Iterable[Finding], tested: Bools) -> None:
        """Take in a step of collectives."""
        time = step.collectives[0].time
        place = self.diary.add(time, step.cycle, step.number, tested if step.finished else None, None)
        for finding in findings:
            first = finding.id not in self.tracks
            track = self._see(finding, step, place, time)
            track.of_groups |= first
            track.broken |= finding.kind == "corruption" or finding.ratio == 0

    def _see(self, finding: Finding, step: Step, place: int, time: float) -> Track:
        thin = not (step.finished or finding.confirmed or finding.kind == "corruption")
        if thin and finding.severity == "fail":
            finding = replace(finding, severity="warn", evidence=(*finding.evidence, CUT_OFF))
        track = self.tracks.setdefault(finding.id, Track(finding))
        track.cut_off = not step.finished
        track.see(finding, place, time)
        return track


def _own_levels(judgement: Judgement) -> Floats:
    """Return each endpoint's bandwidth; NaN where a partner or an uplink may have held it down."""
    levels = judgement.endpoints.measured.astype(float)
    levels[judgement.endpoints.status == LinkStatus.SUSPECT] = np.nan
    for finding in judgement.findings:
        ends = list(finding.endpoints)
        levels[ends] = np.nan if finding.kind in ("path", "uplinks") else judgement.endpoints.measured[ends]
    return levels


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
            track.broken |= bool(self._broken[endpoints].all())
            weak = int(self._weak[endpoints].min())
            if weak > track.weak_rounds:
                track.weak_rounds, track.rounds = weak, max(int(self._rounds[endpoints].min()), weak)
        if track.finding.kind in ("uplinks", "cluster"):
            flows = self._flows
            own = np.isin(flows.src, endpoints) | np.isin(flows.dst, endpoints)
            own &= flows.crosses == Crosses.SPINE
            track.broken |= bool((flows.status[own] != Status.OK).any())
            if (weak := int(flows.weak[own].sum())) > track.weak_flows:
                track.weak_flows, track.flows = weak, int(own.sum())

    def _count(self, rows: Bools) -> Ints:
        """Return in how many rounds each endpoint has one of the rows."""
        took_part = np.zeros((self._n_rounds, self._n), bool)
        for end in (self._flows.src, self._flows.dst):
            took_part[self._flows.round[rows], end[rows]] = True
        return np.asarray(took_part.sum(axis=0))
