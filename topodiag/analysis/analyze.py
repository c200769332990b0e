"""From a run's records to its result. Start here to follow a fault from the journal to the report.

1. `Steps` groups the records into steps, and `Analysis` feeds them to each analyzer that has evidence.
2. In `with_measurements` each analyzer finishes its work. What traffic showed goes into the run's history,
   `state.history`; any other findings come from the analyzer's `findings`.
3. `merge` takes both, leaves one finding for each cause, and marks the parts that they name.
4. `worded` writes into each finding what was folded into it.
5. `with_verified` says of each part whether the run shows it to be healthy.
6. Any baseline, a gate's need, the topology's contract and then the waivers, are applied to the result.

Memory stays bounded however long the run: no analyzer keeps more than a window of samples.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Self

from topodiag.analysis.analyzer import Analyzer, Item, RunState, Steps
from topodiag.analysis.analyzers.bandwidth import Bandwidth
from topodiag.analysis.analyzers.collectives import Collectives
from topodiag.analysis.analyzers.counters import Counters
from topodiag.analysis.analyzers.latency import Latency
from topodiag.analysis.analyzers.launches import Launches
from topodiag.analysis.analyzers.notices import HostNotices
from topodiag.analysis.baseline import hold_to_baseline
from topodiag.analysis.contract import hold_to_contract
from topodiag.analysis.gate import hold_to_need
from topodiag.analysis.merge import merge
from topodiag.analysis.result import PartSet, Result, Waiver
from topodiag.analysis.verified import all_parts, with_verified
from topodiag.analysis.waivers import waive
from topodiag.analysis.wording import worded
from topodiag.core.findings import KINDS
from topodiag.journal.records import Launch, Record, Run
from topodiag.topology.model import Contract

ANALYZERS: list[type[Analyzer]] = []
"""In the order in which they are fed, and in which their notes are listed."""


def register(analyzer: type[Analyzer]) -> None:
    """Add a source of evidence, and any new kinds of finding that it declares."""
    if taken := KINDS.keys() & analyzer.kinds.keys():
        raise ValueError(f"these kinds of finding exist already: {', '.join(sorted(taken))}")
    KINDS.update(analyzer.kinds)
    ANALYZERS.append(analyzer)


register(HostNotices)
register(Launches)
register(Bandwidth)
register(Latency)
register(Collectives)
register(Counters)


def analyze(run: Run, waivers: Sequence[Waiver] = ()) -> Result:
    """Return the verdict on a run, however long it is and however it ended."""
    records = iter(run.records())
    first = next(records)
    assert isinstance(first, Launch), "a run begins with a launch"
    analysis = Analysis(run, first)
    for record in records:
        analysis.add(record)
    analysis.cut_off()
    return waive(analysis.finish(), waivers)


class Analysis:
    """A run's analysis, as far as the records that it has been given."""

    def __init__(self, run: Run, first: Launch) -> None:
        self.state = RunState(run, first)
        self._steps = Steps(run.topology)
        self._started: dict[type[Analyzer], Analyzer] = {}
        list(self._steps.add(first))  # the state has it already
        self._analyzers()

    def add(self, record: Record) -> None:
        """Take in the next record."""
        self._feed(self._steps.add(record))

    def cut_off(self) -> None:
        """Take in the rounds of a step that has not ended. No more records may follow."""
        self._feed(self._steps.cut_off())

    def copy(self) -> Self:
        """Return one that can be finished while this one goes on."""
        shared = self.state.run, self.state.run.topology, self.state.fabric
        return deepcopy(self, {id(constant): constant for constant in shared})

    def finish(self) -> Result:
        """Return the result, before any waivers. The analysis is then used up."""
        return _result(self.state, self._analyzers())

    def _feed(self, items: Iterable[Item]) -> None:
        for item in items:
            self.state.add(item)
            for analyzer in self._analyzers():
                analyzer.add(item)

    def _analyzers(self) -> list[Analyzer]:
        """Start those that the run now has evidence for, and return all that are running."""
        state, started = self.state, self._started
        for source in ANALYZERS:
            if source not in started and (source.reads is None or source.reads in state.evidence):
                started[source] = source(state)
        return [started[source] for source in ANALYZERS if source in started]


def _result(state: RunState, analyzers: Sequence[Analyzer]) -> Result:
    result = state.empty_result()
    for analyzer in analyzers:
        result = analyzer.with_measurements(result)
    merged = merge(state, [analyzer.findings(result) for analyzer in analyzers], result.flows)
    findings = tuple(
        worded(draft, [line for analyzer in analyzers for line in analyzer.evidence_on(draft)])
        for draft in merged.findings
    )

    incomplete = (reason for analyzer in analyzers for reason in analyzer.incomplete(findings))
    notes = (note for analyzer in analyzers for note in analyzer.notes(findings))
    result = replace(
        result,
        findings=findings,
        links=merged.links,
        endpoints=merged.endpoints,
        timeline=state.history.timeline.points(merged.seen_at) if state.is_dated else (),
        incomplete=tuple(dict.fromkeys(incomplete)),
        notes=tuple(dict.fromkeys(notes)),
    )
    result = with_verified(result, state.fabric, _shown(state))
    result = hold_to_baseline(result, state.fabric, state.run)
    if state.launch.command == "gate":
        result = hold_to_need(result)
    return hold_to_contract(result) if result.topology.contract != Contract() else result


def _shown(state: RunState) -> PartSet:
    """Return the parts that the run would have found at fault. An audit of a dump sees every link's speed."""
    if state.launch.command == "audit" and not state.launch.settings.get("of_design"):
        return all_parts(state.fabric)
    return replace(state.verified, endpoints=state.verified.endpoints & ~state.dropped)
