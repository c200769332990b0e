"""Run one case, and score what each method said."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.accuracy.baselines import usual_rules
from benchmarks.accuracy.cases import Case
from benchmarks.accuracy.truth import SHALLOW, TARGET, Referee, Truth
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Finding, Result
from topodiag.importers.measurements import load_run
from topodiag.journal.records import PairRound, Run
from topodiag.runner.simulation import simulate_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.pairings import bisection_rounds
from topodiag.simulate.simulator import Simulator
from topodiag.simulate.worlds import WORLDS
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
    dips: int = 0
    """Warnings about a path, which accuse no part."""


@dataclass(frozen=True)
class Trial:
    """A case, its truth, and what came of it."""

    case: Case
    truths: list[Truth]
    results: dict[str, Result]
    scores: dict[str, Score]
    rounds: Counter[str]

    def flaws(self, method: str) -> list[str]:
        """List what a method got wrong where the target applies."""
        score = self.scores[method]
        flaws = [f"false {name}" for name in score.false]
        for truth, found, turned in zip(self.truths, score.found, score.turned, strict=True):
            if truth.standing == TARGET and (turned or not found):
                flaws.append(f"{'wrong direction' if found else 'missed'} {truth.fault}")
        return flaws if flaws or self.truths or score.passed else ["a healthy fabric did not pass"]


def run_trial(case: Case, quick: bool = False) -> Trial:
    """Diagnose the case. The analysis gets the topology as its owner describes it, and the samples.

    Unless `quick`, score the other methods too, and a bisection of a healthy fabric.
    """
    referee = Referee(case)
    site, truths = referee.site, referee.truths()
    simulator = Simulator(referee.fabric, referee.faults, WORLDS[case.world], case.seed, case.routing)
    fabric, launch = Fabric(site.described), simulator.launch(site.launched)
    run = simulate_plan(simulator, fabric, launch, diagnosis_rounds(fabric, site.launched, case.seed))
    results = {"diagnose": analyze(run)}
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
    return Trial(case, truths, results, scores, rounds)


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
    words = {
        word.strip(",'").removesuffix("'s")
        for text in finding.candidates
        for word in text.replace(":", " ").split()
    }
    return truth.standing not in (TARGET, SHALLOW) and truth.fault.target in words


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
    return Score(found, turned, len(used), false, passed, len(rest) - len(false))


def _score_endpoints(accused: set[int], truths: list[Truth]) -> Score:
    """Be generous: a part is found when half of its endpoints are accused, and each of them is right."""
    guilty = {end for truth in truths for end in truth.endpoints}
    found = [2 * len(truth.endpoints & accused) >= len(truth.endpoints) for truth in truths]
    return Score(
        found, [False] * len(truths), len(accused & guilty), list(map(str, accused - guilty)), not accused
    )
