"""Join the audit, the diagnosis, collectives and a burn-in into one verdict.

The sign-off fails while a failure stands: one that no later run has cleared and no waiver accepts. Otherwise
it is incomplete while a stage, an endpoint of a stage or a figure of the contract lacks a complete run.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from topodiag.analysis.contract import Reading, breach, readings
from topodiag.analysis.result import Result, Waiver
from topodiag.analysis.signoff.cluster import has_topology_file, host_key, whole_cluster
from topodiag.analysis.signoff.figures import joined_result
from topodiag.analysis.signoff.model import STAGES, SignedRun, SignOff, StageName
from topodiag.analysis.signoff.repairs import follow_findings
from topodiag.analysis.signoff.stages import judge_stage, replacement, stages_of
from topodiag.analysis.waivers import waive
from topodiag.hostrange import abridge
from topodiag.topology.model import Contract, Topology

_UNDATED = "another tool's measurements carry no date, so the runs were taken in the order given"


def sign_off(
    results: Mapping[str, Result], waivers: Sequence[Waiver] = (), required: Collection[StageName] = STAGES
) -> SignOff:
    """Return one verdict on the runs of one cluster, which are given by name."""
    dated = all(result.launch.time > 0 for result in results.values())
    if dated:
        results = dict(sorted(results.items(), key=lambda item: item[1].launch.time))
    whole = whole_cluster(results)
    contracts = [run.topology.contract for run in results.values() if run.topology.contract != Contract()]
    cluster = replace(whole.topology, contract=contracts[-1] if contracts else Contract())
    repairs = follow_findings(results)
    runs = [
        SignedRun(
            name,
            waive(replace(result, findings=repairs.standing[name]), waivers),
            result.verdict,
            stages_of(result),
            replacement(result, dict(list(results.items())[place + 1 :])),
        )
        for place, (name, result) in enumerate(results.items())
    ]
    judged = [judge_stage(stage, cluster, runs, results, repairs.cleared, required) for stage in STAGES]
    contract = _contract(cluster, runs)
    strangers = _outside(cluster, results)
    incomplete = [
        *(lack for stage, lack in judged if lack and stage.required),
        *(f"{run.name}: {reason}" for run in runs if not run.replaced_by for reason in run.result.incomplete),
        *(
            f"no run on the whole cluster meets the contract's {r.name}; add one"
            for r in contract
            if r.met is None
        ),
        *(() if has_topology_file(whole) else strangers),
    ]
    notes = [*(strangers if has_topology_file(whole) else ()), *[_UNDATED] * (not dated), *_notes(runs)]
    joined = joined_result(cluster, runs)
    known = {finding.id for finding in joined.findings}
    breaches = [
        finding
        for finding in (breach(r) for r in contract if r.breached and not r.is_ceiling)
        if finding.id not in known
    ]
    joined = replace(
        joined, findings=(*breaches, *joined.findings), incomplete=tuple(incomplete), notes=tuple(notes)
    )
    stages = tuple(stage for stage, _ in judged)
    return SignOff(waive(joined, waivers), tuple(runs), stages, repairs.cleared, tuple(contract))


def _contract(cluster: Topology, runs: Sequence[SignedRun]) -> list[Reading]:
    """Return each of the contract's figures, from the latest run that settles it for the whole cluster."""
    latest: dict[str, Reading] = {}
    for run in runs:
        whole = run.result.topology.index.keys() >= cluster.index.keys() and not run.result.launch.simulated
        for reading in readings(run.result, cluster.contract):
            too_late = reading.is_ceiling and (reading.measured or 0) > reading.required
            if whole and (too_late or not reading.shortfall):
                latest[reading.name] = reading
            else:
                latest.setdefault(reading.name, replace(reading, measured=None, shortfall="no run shows it"))
    return list(latest.values())


def _outside(cluster: Topology, results: Mapping[str, Result]) -> list[str]:
    """Say which nodes some run knows, but the topology that is signed for does not."""
    ours = {host_key(node.name) for node in cluster.nodes}
    nodes = dict.fromkeys(node.name for result in results.values() for node in result.topology.nodes)
    if others := [name for name in nodes if host_key(name) not in ours]:
        return [f"this sign-off does not cover {abridge(others)}, which the topology {cluster.name} lacks"]
    return []


def _notes(runs: Sequence[SignedRun]) -> Iterator[str]:
    said: dict[str, list[str]] = {}
    for run in runs:
        for note in () if run.replaced_by else run.result.notes:
            said.setdefault(note, []).append(run.name)
    return (f"{', '.join(names)}: {note}" for note, names in said.items())
