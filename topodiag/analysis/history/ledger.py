"""Add up what the windows of a run found. A window is as many steps as are judged together."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.diagnosis.tuning import PROOF
from topodiag.analysis.history.causes import absorb_symptoms
from topodiag.analysis.history.steps import Step, Turn
from topodiag.analysis.history.timeline import Timeline
from topodiag.analysis.history.tracks import Track, gravity
from topodiag.analysis.history.trend import Trend
from topodiag.analysis.result import Finding
from topodiag.analysis.step import Judgement
from topodiag.arrays import Bools
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric

CUT_OFF = "this has not been tested again, so it is only a warning"
COMMON = 0.1
"""A slow group that is seen in this share of the cycles that tested it is no passing dip."""


class Ledger:
    """The findings of every step so far, each with its score."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self.timeline = Timeline()
        self._tracks: dict[str, Track] = {}
        self._trends: dict[tuple[int, tuple[int, ...]], Trend] = {}
        self._n_windows = self._n_flows = self._n_dips = 0

    def add_pairs(self, turns: Sequence[Turn], judgement: Judgement) -> None:
        """Take in a window of steps of pairs."""
        self._n_windows += turns[-1].step.finished
        blamed = np.zeros(self._fabric.n_endpoints, bool)
        for finding in judgement.findings:
            support = judgement.support[finding.id]
            where = zip((turns[step] for step in support.steps), support.rounds, strict=True)
            times = [(turn.place, turn.rounds[round_].time) for turn, round_ in where]
            self._see(finding, turns[-1].step, times, support.score).of_groups = False
            blamed[list(finding.endpoints)] = True
        for (step, rounds, place), figures in zip(turns, judgement.steps, strict=True):
            flows = figures.flows
            self.timeline.add_shares(place, flows)
            self._n_flows += len(flows.src)
            self._n_dips += int(
                (flows.gbytes_per_s < self._fabric.topology.marks.peer_warn * flows.expected)[
                    ~blamed[flows.src] & ~blamed[flows.dst]
                ].sum()
            )
            if step.finished:
                # With other nodes in the job, pairs take other paths, and their figures are not alike.
                trend = self._trends.setdefault((step.number, step.launch.endpoints), Trend(self._fabric))
                trend.add(rounds[0].time, step.cycle, figures.levels)

    def add_groups(self, step: Step, findings: Iterable[Finding], tested: Bools, time: float) -> None:
        """Take in a step that is judged by itself: of collectives, or of latency."""
        place = self.timeline.add(time, step.cycle, step.number, tested if step.finished else None)
        for finding in findings:
            first = finding.id not in self._tracks
            proven = (
                finding.kind == "corruption" or finding.ratio == 0 or gravity(finding)[:2] == (True, True)
            )
            self._see(finding, step, [(place, time)], np.inf if proven else 0).of_groups |= first

    def _see(self, finding: Finding, step: Step, times: Iterable[tuple[int, float]], score: float) -> Track:
        if finding.severity == "fail" and not (
            step.finished or finding.confirmed or finding.kind == "corruption"
        ):
            finding = replace(finding, severity="warn", evidence=(*finding.evidence, CUT_OFF))
        track = self._tracks.setdefault(finding.id, Track(finding))
        track.see(finding, times, score if step.finished else np.inf)
        return track

    def tracks(self) -> tuple[list[Track], list[str]]:
        """Return what stands, and a note on what was put down to chance."""
        tracks, notes = dict(self._tracks), []
        if self.timeline.n_cycles > 1:
            tracks = {name: track for name, track in tracks.items() if self._stands(track)}
            notes = [
                f"{self._n_dips:,} of {counted(self._n_flows, 'flow')} dipped or collided, on no part "
                "more often than chance explains: no fault"
            ] * bool(self._n_dips)
        for finding in (finding for trend in self._trends.values() for finding in trend.findings()):
            track = tracks.setdefault(finding.id, Track(finding))
            graver, other = sorted((track.finding, finding), key=lambda f: gravity(f)[:2], reverse=True)
            if track.finding is not finding:
                track.finding = replace(
                    graver, evidence=tuple(dict.fromkeys((*graver.evidence, other.summary)))
                )
        return absorb_symptoms(self._fabric, tracks.values()), notes

    def _stands(self, track: Track) -> bool:
        """Ask more of a longer run, which gives chance more windows to try."""
        if track.of_groups and not track.score:
            tested = self.timeline.cycles_testing(track.finding.endpoints, track.times)
            return len(self.timeline.cycles_of(track.times)) >= COMMON * len(tested)
        return bool(track.score >= PROOF + np.log(max(self._n_windows, 1)))
