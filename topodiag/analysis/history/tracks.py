"""Follow a finding through a run: when it was seen, and whether it came and went."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from topodiag.analysis.history.timeline import Timeline
from topodiag.analysis.history.wording import when
from topodiag.analysis.result import Finding
from topodiag.messages import counted

MOST_TIMES = 1_000


@dataclass
class Track:
    """Every occurrence of one cause."""

    finding: Finding
    """The gravest of them."""
    times: dict[int, float] = field(default_factory=dict)
    """When it was first seen in each step, by the step's place in the timeline."""
    score: float = 0
    of_groups: bool = False
    """Only collectives have seen it."""

    def see(self, finding: Finding, times: Iterable[tuple[int, float]], score: float) -> None:
        """Add occurrences, and the evidence that they hold."""
        self.finding = max(self.finding, finding, key=gravity)
        for place, time in times:
            self.times.setdefault(place, time)
        self.score += score

    def dated(self, timeline: Timeline) -> Finding:
        """Return the finding with its times, marked intermittent if a later cycle passed it."""
        finding = self.finding
        if not self.times:
            return finding
        seen, tested = timeline.cycles_of(self.times), timeline.cycles_testing(finding.endpoints, self.times)
        intermittent = finding.intermittent or max(tested - seen, default=-1) > min(seen)
        times = sorted(self.times.values())
        text = f"seen in {len(seen):,} of the {counted(len(tested), 'cycle')} that tested it"
        if not intermittent:
            text += f", from {when(times[0])} on"
        if len(times) > MOST_TIMES:
            times = [times[i] for i in np.linspace(0, len(times) - 1, MOST_TIMES).round().astype(int)]
        evidence = (text, *finding.evidence)
        return replace(finding, intermittent=intermittent, times=tuple(times), evidence=evidence)


def gravity(finding: Finding) -> tuple[bool, bool, float]:
    """Order findings from the least to the most grave."""
    return finding.severity == "fail", finding.confirmed, -(1.0 if finding.ratio is None else finding.ratio)
