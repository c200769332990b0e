"""Run one case, and score what each method said."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.accuracy.baselines import usual_rules
from benchmarks.accuracy.cases import FAULTLESS, Case, smallest_loss
from benchmarks.accuracy.truth import CLAIMED, SHALLOW, TARGET, WIDER, Referee, Truth
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result
from topodiag.core.findings import Finding
from topodiag.importers.measurements import load_run
from topodiag.journal.records import End, Key, PairRound, Record, Run, StepEnd
from topodiag.runner.steps import run_plan, simulate_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.simulate.faults import Fault
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric

METHODS = ("diagnose", "csv", "median", "two-pass")


@dataclass(frozen=True)
class Score:
    """One method's answer to one case."""

    found: list[bool]
    turned: list[bool]
    """By fault: it was found, and it was found with the wrong direction."""
    right: int
    false: list[str]
    passed: bool
    outliers: int = 0
    """Warnings about a path, which accuse no part."""
    listed: list[bool] = field(default_factory=list)
    """By fault: it is the target or a candidate of a finding."""
    condemned: list[str] = field(default_factory=list)
    """The healthy parts that were confirmed as failed."""


@dataclass(frozen=True)
class Trial:
    """A case, its truth, and what came of it."""

    case: Case
    truths: list[Truth]
    results: dict[str, Result]
    scores: dict[str, Score]
    rounds: Counter[str]
    verdicts: dict[str, str]

    def flaws(self, method: str) -> list[str]:
        """List what a method got wrong where the target applies."""
        score = self.scores[method]
        flaws = [f"condemned {name}" for name in score.condemned]
        if self.case.scenario in ("wrong-file", "other-traffic"):
            return flaws + ["a healthy fabric failed"] * (self.verdicts[method] == "fail")
        flaws += [f"false {name}" for name in score.false]
        for truth, found, turned in zip(self.truths, score.found, score.turned, strict=True):
            if truth.standing in (TARGET, WIDER, CLAIMED) and (turned or not found):
                flaws.append(f"{'wrong direction' if found else 'missed'} {truth.fault}")
        return flaws if flaws or self.truths or score.passed else ["a healthy fabric did not pass"]


def run_trial(case: Case, quick: bool = False, faults: list[Fault] | None = None) -> Trial:
    """Diagnose the case. The analysis gets the topology as its owner describes it, and the samples.

    Unless `quick`, score the other methods too, and a bisection of a healthy fabric. `faults` take the
    place of the case's own.
    """
    referee = Referee(case, faults)
    site, faults = referee.site, referee.faults
    quick = quick or case.scenario in FAULTLESS[1:]
    fabric = Fabric(site.described)

    def diagnose(faults: list[Fault], cycles: int = 1) -> tuple[Simulator, Run]:
        simulator = referee.simulator(faults, case.conditions)
        launch = simulator.launch(site.launched, "burnin" if cycles > 1 else "diagnose")
        records: list[Record] = [launch]
        for cycle in range(cycles):
            plan = diagnosis_rounds(fabric, site.launched, case.seed + cycle)
            records += [*run_plan(plan, fabric, launch, simulator.measure, Key(cycle)), StepEnd(cycle, 0, 0)]
        return simulator, Run(fabric.topology, lambda: [*records, End(0)])

    simulator, run = diagnose(faults, case.cycles if case.scenario == "burn-in" else 1)
    results, launch = {"diagnose": analyze(run)}, simulator.launch(site.launched)
    if case.scenario == "smallest-loss" and (faults := smallest_loss(case, results["diagnose"])):
        referee, (simulator, run) = Referee(case, faults), diagnose(faults)
        results["diagnose"] = analyze(run)
    truths = [referee.claimed()] if case.scenario == "smallest-loss" and faults else referee.truths()
    if not quick:
        results["csv"] = _from_fixed_rounds(run)
        if not truths:
            launch, planned = replace(launch, command="bisection"), bisection_rounds(fabric, site.launched)
            results["bisection"] = analyze(simulate_plan(simulator, fabric, launch, planned))
    scores = {method: score_findings(result, truths, referee) for method, result in results.items()}
    if not quick:
        for method, accused in zip(METHODS[2:], usual_rules(simulator, site.launched), strict=True):
            scores[method] = _score_endpoints(accused, truths)
    rounds = Counter(
        "retest" if r.key.attempt else "fixed" for r in run.records() if isinstance(r, PairRound)
    )
    return Trial(
        case, truths, results, scores, rounds, {name: result.verdict for name, result in results.items()}
    )


def _from_fixed_rounds(run: Run) -> Result:
    """Analyse a measurement CSV of the planned rounds, as from another tool."""
    labels = run.topology.labels
    lines = ["round,src,dst,GB/s"]
    for record in run.records():
        if isinstance(record, PairRound) and not record.key.attempt:
            rows = zip(record.src.tolist(), record.dst.tolist(), record.gbytes_per_s.tolist(), strict=True)
            lines += [f"{record.key.round},{labels[a]},{labels[b]},{rate:.3f}" for a, b, rate in rows]
    with TemporaryDirectory() as folder:
        path = Path(folder, "rounds.csv")
        path.write_text("\n".join(lines) + "\n")
        return analyze(load_run([path], run.topology))


def _names(finding: Finding, truth: Truth) -> bool:
    """Tell whether a finding is this fault. Being a candidate counts only where the fault is ambiguous."""
    if (finding.kind, finding.target) in truth.names:
        return True
    return truth.standing not in (TARGET, SHALLOW) and _lists(finding, truth)


def _lists(finding: Finding, truth: Truth) -> bool:
    """Tell whether the faulty part is a finding's target or one of its candidates."""
    own = {*truth.fault.target.split("+"), *(target for _, target in truth.names)}
    return (finding.kind, finding.target) in truth.names or not own.isdisjoint(finding.candidates)


def score_findings(result: Result, truths: list[Truth], referee: Referee) -> Score:
    """Count as false every finding that is no fault of ours, or a second one for the same cause."""
    found, turned, used = [], [], set()
    for truth in truths:
        finding = next((f for f in result.findings if _names(f, truth)), None)
        found.append(finding is not None)
        turned.append(
            bool(finding and truth.has_direction and (finding.direction or "both") != truth.fault.direction)
        )
        used |= {finding.id} if finding else set()
    rest = [finding for finding in result.findings if finding.id not in used]
    false = [f"{f.id} ({f.severity})" for f in rest if (f.kind, f.severity) != ("path", "warn")]
    # An endpoint that has no partner cannot be measured, and then `incomplete` is the right verdict.
    passed = result.verdict == ("incomplete" if referee.stranded else "pass")
    listed = [any(_lists(finding, truth) for finding in result.findings) for truth in truths]
    faulty = {name for truth in truths for name in truth.names}
    # An endpoint of a faulty node is no healthy part, and nor is a cluster with no healthy endpoint.
    faulty |= {
        ("endpoint", referee.site.wired.labels[end])
        for t in truths
        if t.fault.kind in ("node", "nvlink")
        for end in t.endpoints
    }
    if set(referee.site.launched) <= {end for truth in truths for end in truth.endpoints}:
        faulty.add(("cluster", referee.site.wired.name))
    failed = [f for f in result.findings if f.confirmed and f.severity == "fail"]
    condemned = [finding.id for finding in failed if (finding.kind, finding.target) not in faulty]
    return Score(found, turned, len(used), false, passed, len(rest) - len(false), listed, condemned)


def _score_endpoints(accused: set[int], truths: list[Truth]) -> Score:
    """Be generous: a part is found when half of its endpoints are accused, and each of them is right."""
    guilty = {end for truth in truths for end in truth.endpoints}
    found = [2 * len(truth.endpoints & accused) >= len(truth.endpoints) for truth in truths]
    return Score(
        found, [False] * len(truths), len(accused & guilty), list(map(str, accused - guilty)), not accused
    )
