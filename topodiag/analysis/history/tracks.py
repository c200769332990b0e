"""Follow a finding through a run: when it was seen, whether it came and went, and whether it is chance."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, pdtrc

from topodiag.analysis.history.diary import Diary
from topodiag.analysis.history.wording import counted, when
from topodiag.analysis.result import Finding

MOST_TIMES = 1_000
COMMON = 0.1
"""What is seen in this share of the cycles that tested it needs no other proof."""
CHANCE = 1e-3
"""The most often that a healthy run, however long and large, may show a pattern that we call a fault."""
ONE_PART = ("endpoint", "path")
"""The kinds that a few unlucky dips can imitate."""


@dataclass
class Track:
    """Every sighting of one cause."""

    finding: Finding
    """The gravest of them."""
    places: "array[int]" = field(default_factory=lambda: array("I"))
    """The steps that saw it, in the diary."""
    times: "array[float]" = field(default_factory=lambda: array("d"))
    weak_rounds: int = 0
    rounds: int = 0
    """In the step that showed it best, its endpoints were weak in `weak_rounds` of these."""
    beyond_chance: bool = False
    """A transfer never finished or held wrong bytes, or the finding has passed a test of its own."""
    of_groups: bool = False
    """Only collectives have seen it."""

    def see(self, finding: Finding, place: int, time: float) -> None:
        """Add a sighting."""
        self.finding = max(self.finding, finding, key=gravity)
        if place not in self.places[-1:]:
            self.places.append(place)
            self.times.append(time)

    def include(self, sightings: Iterable[tuple[int, float]]) -> None:
        """Add the places and times of what turned out to be this same cause."""
        merged = sorted((dict(sightings) | dict(self.sightings())).items())
        self.places, self.times = array("I", (p for p, _ in merged)), array("d", (t for _, t in merged))

    def sightings(self) -> Iterable[tuple[int, float]]:
        """Return each sighting's place and time."""
        return zip(self.places, self.times, strict=True)

    def is_common(self, diary: Diary) -> bool:
        """Tell whether it was seen in too many of its cycles to be doubted."""
        tested = diary.cycles_testing(self.finding.endpoints, self.places)
        return len(diary.cycles_of(self.places)) >= COMMON * len(tested)

    def dated(self, diary: Diary) -> Finding:
        """Return the finding with its times, marked intermittent if a later cycle passed it."""
        finding = self.finding
        if not self.places:
            return finding
        seen, tested = diary.cycles_of(self.places), diary.cycles_testing(finding.endpoints, self.places)
        intermittent = finding.intermittent or max(tested - seen, default=-1) > min(seen)
        text = f"seen in {len(seen):,} of the {counted(len(tested), 'cycle')} that tested it"
        if not intermittent:
            text += f", from {when(self.times[0])} on"
        times = self.times.tolist()
        if len(times) > MOST_TIMES:
            times = [times[i] for i in np.linspace(0, len(times) - 1, MOST_TIMES).round().astype(int)]
        evidence = (text, *finding.evidence)
        return replace(finding, intermittent=intermittent, times=tuple(times), evidence=evidence)


def gravity(finding: Finding) -> tuple[bool, bool, float]:
    """Order findings from the least to the most grave."""
    return finding.severity == "fail", finding.confirmed, -(1.0 if finding.ratio is None else finding.ratio)


class Odds(NamedTuple):
    """How often a run's sound flows dipped, and how many chances it gave them to fall together."""

    dip_rate: float
    n_retests: int
    n_steps: int
    n_endpoints: int


def stands_as_failure(track: Track, odds: Odds) -> bool:
    """Tell whether a failure that is rare in its run is more than that run's dips falling together."""
    finding = track.finding
    if track.beyond_chance:
        return True
    if finding.kind not in ONE_PART or not track.weak_rounds:
        return finding.confirmed
    if finding.kind == "path":  # whatever earned it a retest, a dip or a collision, and then a dip in each
        each_part = odds.n_retests * odds.dip_rate ** (track.weak_rounds - 1) / odds.n_endpoints
    else:
        each_part = odds.n_steps * bdtrc(track.weak_rounds - 1, track.rounds, odds.dip_rate)
    return bool(odds.n_endpoints * pdtrc(len(track.places) - 1, each_part) < CHANCE)


def stands_out(track: Track, sightings_of_its_kind: int, n_endpoints: int) -> bool:
    """Tell whether a rare warning came back to one part more often than warnings strewn at random would."""
    parts = max(n_endpoints / max(len(track.finding.endpoints), 1), 10)
    return bool(parts * bdtrc(len(track.places) - 1, sightings_of_its_kind, 1 / parts) < CHANCE)
