"""Which stages of an acceptance a run counts for, and which endpoints have been through each."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from topodiag.analysis.history.wording import name_endpoints
from topodiag.analysis.result import Result
from topodiag.analysis.signoff.cluster import host_key
from topodiag.analysis.signoff.model import Cleared, SignedRun, Stage, StageName
from topodiag.arrays import Bools
from topodiag.topology.model import Topology

COMMANDS: Mapping[StageName, str] = {
    "audit": "topodiag topology audit",
    "diagnosis": "topodiag diagnose",
    "collectives": "topodiag collectives",
    "burn-in": "topodiag burnin",
}


def stages_of(result: Result) -> tuple[StageName, ...]:
    """Return the stages that a run did. A burn-in also counts for those that its suite has as steps."""
    launch = result.launch
    steps = [step.get("command") for step in launch.settings.get("suite", {}).get("steps", ())]
    # Another tool's figures are a diagnosis if they could have named one slow endpoint.
    by_another_tool = (
        launch.command == "analyze" and result.coverage.smallest_loss.get("endpoint") is not None
    )
    did: Mapping[StageName, bool] = {
        "audit": launch.command == "audit",
        "diagnosis": launch.command in ("diagnose", "simulate") or "diagnose" in steps or by_another_tool,
        "collectives": launch.command == "collectives" or bool(result.collectives),
        "burn-in": launch.command == "burnin",
    }
    return tuple(stage for stage, done in did.items() if done)


def replacement(result: Result, later: Mapping[str, Result]) -> str | None:
    """Return the first complete run that did all that an incomplete one set out to do."""
    stages, launched = set(stages_of(result)), _labels(result, result.coverage.launched)
    for name, other in later.items() if result.incomplete else ():
        alike = stages <= set(stages_of(other)) if stages else other.launch.command == result.launch.command
        real = result.launch.simulated or not other.launch.simulated
        if alike and real and not other.incomplete and launched <= _labels(other, other.coverage.launched):
            return name
    return None


def judge_stage(
    stage: StageName,
    cluster: Topology,
    runs: Sequence[SignedRun],
    results: Mapping[str, Result],
    cleared: Sequence[Cleared],
    required: Collection[StageName],
) -> tuple[Stage, str]:
    """Return a stage's state, and what it lacks in words. `results` have all the findings that they had."""
    names = tuple(run.name for run in runs if stage in run.stages and not run.replaced_by)
    real = [name for name in names if not results[name].launch.simulated]
    remedy = f"add a run of `{COMMANDS[stage]}`"
    if not real:
        lack = f"the {stage} was only simulated" if names else f"no run did the {stage}"
        return Stage(
            stage, "simulated" if names else "missing", names, stage in required
        ), f"{lack}; {remedy}"
    # While it stands, the finding that a NIC is down speaks for that NIC, as it does in the run itself.
    absent = {run.name: _out_of_service(run.result) for run in runs}
    passed: set[str] = set()
    mended: set[str] = set()
    for name in real:
        passed |= _covered(stage, results[name], cluster) | absent[name]
        if stage == "burn-in":  # a short retest shows that a repair works, but not that it lasts
            faults = (c.finding for c in cleared if c.found_by == name and c.finding.severity == "fail")
            labels = {results[name].topology.labels[end] for finding in faults for end in finding.endpoints}
            passed, mended = passed - labels, mended | labels
    left = [end for end, label in enumerate(cluster.labels) if label not in passed]
    if not left:
        return Stage(stage, "done", names, stage in required), ""
    which = name_endpoints(cluster, left)
    lack = f"the {stage} did not cover {which}"
    if mended.issuperset(cluster.labels[end] for end in left):
        lack = f"{which} failed the burn-in, and had none since the repair"
    return Stage(stage, "partial", names, stage in required), f"{lack}; {remedy} that includes them"


def _covered(stage: StageName, result: Result, cluster: Topology) -> set[str]:
    """Return the labels of the endpoints that a run took through a stage."""
    if stage == "audit":  # a dump may call the NICs by other names, so nodes are matched
        named = [node.name for node in result.topology.nodes]
        named += [f.target.partition("/")[0] for f in result.findings if f.kind == "missing"]
        nodes = set(map(host_key, named))
        return {endpoint.label for endpoint in cluster.endpoints if host_key(endpoint.node) in nodes}
    covered = result.coverage.measured.copy()
    if stage == "collectives":  # a group inside one node shows nothing of the network
        endpoints, covered = result.topology.endpoints, np.zeros_like(covered)
        for members in {row.endpoints for row in result.collectives}:
            if len(cluster.nodes) == 1 or len({endpoints[end].node for end in members}) > 1:
                covered[list(members)] = True
    labels = _labels(result, covered)
    if not result.launch.rails_chosen and result.launch.command == "analyze":  # such logs name only hosts
        nodes = {label.partition("/")[0] for label in labels}
        labels |= {endpoint.label for endpoint in cluster.endpoints if endpoint.node in nodes}
    return labels


def _out_of_service(result: Result) -> set[str]:
    down = (f for f in result.findings if f.kind == "missing" and f.severity == "fail")
    return {result.topology.labels[end] for finding in down for end in finding.endpoints}


def _labels(result: Result, chosen: Bools) -> set[str]:
    return {result.topology.labels[end] for end in np.flatnonzero(chosen).tolist()}
