"""Give slow traffic its cause, from the clues that the run's sources gave.

A clue explains a finding only if it divides the slow parts from the healthy ones: it was seen on most of the
finding's endpoints, and most endpoints that have it are slow. So a setting that all hosts share never
explains one slow NIC. Nor does a setting explain a loss that is greater than its cost.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from topodiag.analysis.analyzer import RunState
from topodiag.analysis.wording import Draft
from topodiag.arrays import Bools
from topodiag.core.causes import CAUSES, Clue
from topodiag.core.findings import KINDS, Finding, holds_a_side, is_slow_path_warning, lies_in_trunks
from topodiag.topology.model import RootCause

_MOST_QUOTED = 2
"""So many clues of one cause are quoted for it. The rest are alike, but of other endpoints."""
_MOST_OTHERS = 3
_NODE_WIDTH, _RAIL_WIDTH = (KINDS[kind].width or 0 for kind in ("node", "rail"))
_Suspect = tuple[RootCause | None, float | None]
"""A cause and its `least_ratio`, which tells an MTU that is too small from one that is too large."""


def accounts_for(least_ratio: float | None, loss: Finding, two_way: Bools) -> bool:
    """Tell whether a setting can have caused a loss. `two_way` has the endpoints that sent and received."""
    if least_ratio is None or loss.ratio is None:
        return True
    if least_ratio == 1:
        return loss.ratio == 0
    spares_a_direction = loss.direction in ("tx", "rx") and two_way[list(loss.endpoints)].all()
    return loss.ratio >= least_ratio and not spares_a_direction


def with_causes(
    state: RunState, findings: Sequence[Draft], clues: Sequence[Clue], two_way: Bools
) -> list[Draft]:
    """Return the findings, with a cause for each loss of bandwidth that the clues explain."""
    if all(finding.ratio is None for finding in findings):
        return list(findings)
    every = [*clues, *_faults_as_clues(findings)]
    attribution = _Attribution(state, findings, every)
    return [
        _explained(finding, attribution, two_way) if every and finding.ratio is not None else finding
        for finding in findings
    ]


def _faults_as_clues(findings: Sequence[Finding]) -> Iterator[Clue]:
    """Yield the host checks that stayed findings of their own, as one does that only warns."""
    for finding in findings:
        if finding.cause and finding.ratio is None and not finding.cables:
            clue = Clue(finding.cause, finding.summary, finding.action, finding.endpoints)
            yield replace(clue, least_ratio=finding.least_ratio)


def _explained(finding: Draft, attribution: "_Attribution", two_way: Bools) -> Draft:
    clues = attribution.clues_on(finding)
    enough = [clue for clue in clues if accounts_for(clue.least_ratio, finding, two_way)]
    decisive = [] if finding.cause else [clue for clue in enough if _decides(clue, finding)]
    # A clue finds the cable only by ruling out the rest. Of equals, the first takes precedence.
    best = max(decisive, key=lambda c: (c.cause is not None, c.cause != "cable", c.proven), default=None)
    alike = [clue for clue in decisive if best and clue.cause == best.cause]
    others = {(clue.cause, clue.action): clue.seen for clue in reversed(clues) if clue not in alike}
    finding = replace(finding, clues=tuple(reversed(others.values()))[:_MOST_OTHERS])
    if any(clue.of_the_test for clue in enough) and not finding.cause:
        finding = replace(finding, confirmed=False)
    if not best:
        return finding
    alike.sort(key=lambda clue: (not clue.of_the_test, not clue.proven))  # a setting names its own fix
    default = CAUSES[best.cause].fix if best.cause else finding.action
    return replace(
        finding,
        cause=best.cause,
        cause_evidence=" ".join(list(dict.fromkeys(clue.seen for clue in alike))[:_MOST_QUOTED]),
        action=next((clue.action for clue in alike if clue.action), default),
    )


def _decides(clue: Clue, finding: Finding) -> bool:
    """Tell whether a clue that lies on a finding may name its cause. If not, it is only evidence."""
    if clue.proven or not clue.cause:
        return True
    cause = CAUSES[clue.cause]
    if cause.is_also_a_symptom and (finding.traits.width or 0) < _RAIL_WIDTH:
        return False
    # A setting is there all the time.
    return not (
        finding.intermittent or is_slow_path_warning(finding) or (cause.only_slows and not finding.ratio)
    )


class _Attribution:
    """The clues by place, and which endpoints are slow."""

    def __init__(self, state: RunState, findings: Sequence[Finding], clues: Sequence[Clue]) -> None:
        self._fabric, self._measured, self._clues = state.fabric, state.measured, clues
        self._losses = [finding for finding in findings if finding.ratio is not None]
        self._at_endpoint: dict[int, list[int]] = defaultdict(list)
        self._at_cable: dict[int, list[int]] = defaultdict(list)
        self._suspected: dict[_Suspect, set[int]] = defaultdict(set)
        """The endpoints with an unproven clue of each sort."""
        for number, clue in enumerate(clues):
            for end in clue.endpoints:
                self._at_endpoint[end].append(number)
            for cable in clue.cables:
                self._at_cable[cable].append(number)
            if not clue.proven:
                self._suspected[clue.cause, clue.least_ratio].update(clue.endpoints)
        self._slow = cache(self._slow_up_to)
        self._divides = cache(self._are_most_slow)

    def clues_on(self, finding: Finding) -> list[Clue]:
        """Return the clues that cover a finding and spare its healthy peers, in their sources' order."""
        width = max(finding.traits.width or 0, _NODE_WIDTH)
        covered: dict[RootCause | None, set[int]] = defaultdict(set)
        near = set[int]()
        for end in finding.endpoints:
            for number in self._at_endpoint.get(end, ()):
                clue = self._clues[number]
                alike = number if clue.proven or not clue.cause else (clue.cause, clue.least_ratio)
                if self._can_reach(clue, finding) and self._divides(alike, width):
                    covered[clue.cause].add(end)
                    near.add(number)
        chosen = {number for number in near if self._covers(covered[self._clues[number].cause], finding)}
        for number in {number for cable in finding.cables for number in self._at_cable.get(cable, ())}:
            if 2 * len(set(finding.cables).intersection(self._clues[number].cables)) > len(finding.cables):
                chosen.add(number)
        return [self._clues[number] for number in sorted(chosen)]

    def _can_reach(self, clue: Clue, finding: Finding) -> bool:
        if clue.of_lost_transfers and finding.ratio:
            return False
        reach = CAUSES[clue.cause].reach if clue.cause else "fabric"
        if lies_in_trunks(self._fabric, finding):
            return reach == "fabric"
        return reach != "link" or len(finding.endpoints) == 1

    def _covers(self, endpoints: set[int], finding: Finding) -> bool:
        if finding.traits.part == "path":
            return holds_a_side(endpoints, finding)
        return 2 * len(endpoints) > len(finding.endpoints)

    def _are_most_slow(self, alike: int | _Suspect, width: int) -> bool:
        """Tell whether most endpoints are slow that have one clue, given by number, or a suspected cause."""
        ends = list(self._clues[alike].endpoints if isinstance(alike, int) else self._suspected[alike])
        slow = self._slow(width)[ends]
        return bool(2 * slow.sum() > (slow | self._measured[ends]).sum())

    def _slow_up_to(self, width: int) -> Bools:
        """Leave out wider findings: a NIC that is slower than a slow cluster has a cause of its own."""
        slow = np.zeros(self._fabric.n_endpoints, bool)
        for finding in self._losses:
            if (finding.traits.width or 0) <= width:
                slow[list(finding.endpoints)] = True
        return slow
