"""From a run's records to its result. Start here to follow a fault from the journal to the report.

1. `in_steps` groups the records into steps, and `analyze` feeds them to each analyzer that has evidence.
2. In `with_measurements` each analyzer finishes its work. What traffic showed goes into the run's history,
   `state.history`; any other findings come from the analyzer's `findings`.
3. `merge` takes both, leaves one finding for each cause, and marks the parts that they name.
4. `worded` writes into each finding what was folded into it.
5. `with_verified` says of each part whether the run shows it to be healthy.
6. Any baseline, a gate's need, the topology's contract and then the waivers, are applied to the result.

Memory stays bounded however long the run: no analyzer keeps more than a window of samples.
"""

from collections.abc import Sequence
from dataclasses import replace

from topodiag.analysis.analyzer import Analyzer, RunState, in_steps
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
from topodiag.journal.records import Launch, Run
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
    items = in_steps(run.topology, run.records())
    first = next(items)
    assert isinstance(first, Launch), "a run begins with a launch"
    state = RunState(run, first)
    started: dict[type[Analyzer], Analyzer] = {}
    _start_analyzers(state, started)
    for item in items:
        state.add(item)
        for analyzer in _start_analyzers(state, started):
            analyzer.add(item)

    analyzers = _start_analyzers(state, started)  # an analyzer may have added notices to the last item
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
    result = hold_to_baseline(result, state.fabric, run)
    if state.launch.command == "gate":
        result = hold_to_need(result)
    if run.topology.contract != Contract():
        result = hold_to_contract(result)
    return waive(result, waivers) if waivers else result


def _shown(state: RunState) -> PartSet:
    """Return the parts that the run would have found at fault. An audit of a dump sees every link's speed."""
    if state.launch.command == "audit" and not state.launch.settings.get("of_design"):
        return all_parts(state.fabric)
    return replace(state.verified, endpoints=state.verified.endpoints & ~state.dropped)


def _start_analyzers(state: RunState, started: dict[type[Analyzer], Analyzer]) -> list[Analyzer]:
    """Start those that the run now has evidence for, and return all that are running."""
    for source in ANALYZERS:
        if source not in started and (source.reads is None or source.reads in state.evidence):
            started[source] = source(state)
    return [started[source] for source in ANALYZERS if source in started]
