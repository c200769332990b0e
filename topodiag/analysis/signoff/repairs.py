"""Follow each finding through the later runs, by the rules of `compare`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from topodiag.analysis.compare import follow_up
from topodiag.analysis.result import Finding, Result
from topodiag.analysis.signoff.model import Cleared


@dataclass(frozen=True)
class Repairs:
    """What became of every finding of some runs."""

    standing: Mapping[str, tuple[Finding, ...]]
    """By run. An id stands in one run only."""
    cleared: tuple[Cleared, ...]


def follow_findings(runs: Mapping[str, Result]) -> Repairs:
    """Clear a finding only by a later run that could have seen it. `runs` has the earliest first."""
    names, cleared = list(runs), []
    standing: dict[str, tuple[str, Finding]] = {}
    for place, name in enumerate(names):
        left = {finding.id: finding for finding in runs[name].findings}
        why: dict[str, str] = {}
        for later in names[place + 1 :]:
            for change in (
                follow_up(replace(runs[name], findings=tuple(left.values())), runs[later]) if left else ()
            ):
                finding = change.finding
                if change.outcome == "fixed":
                    cleared.append(Cleared(left.pop(finding.id), name, later))
                elif change.after and change.conclusive:  # the later finding takes its place
                    del left[finding.id]
                elif change.outcome == "still bad":
                    why[finding.id] = f"{later} saw it too" + (f": {change.reason}" if change.reason else "")
                else:
                    why.setdefault(finding.id, f"no later run clears it ({later}: {change.reason})")
        for finding in left.values():
            known = standing.get(finding.id)
            if not known or finding.severity == "fail" or known[1].severity == "warn":
                lines = (f"found by {name}", *filter(None, [why.get(finding.id)]))
                standing[finding.id] = name, replace(finding, evidence=(*finding.evidence, *lines))
    by_run = {name: tuple(f for its_run, f in standing.values() if its_run == name) for name in names}
    return Repairs(by_run, tuple(cleared))
