"""The figures that a user's trust rests on, each beside its aim."""

from collections import Counter

from tabulate import tabulate

from benchmarks.accuracy.trial import Trial
from benchmarks.accuracy.truth import CLAIMED, SAME_PORTS, TARGET, TWO_ENDS, WIDER

CONDEMNED = "runs with no confirmed failure of a healthy part"
HEALTHY = "healthy fabrics that pass one diagnosis"
BURN_IN = "healthy fabrics that pass a burn-in of 2 to 100 cycles"
CLAIMS = "losses of the run's own smallest size that are reported"
LISTED = "faulty parts that are a finding's target or candidate"
SEVERAL = "the same, with several kinds at once"
ROUTED_AROUND = "apart from those: a quarter of a leaf's uplinks down, where flows collide"
NOT_FAILED = "healthy fabrics with a wrong file or other traffic that do not fail"
NO_LOAD = "healthy ECMP fabrics with under 12 rounds of retests"
AIMS = {CONDEMNED: 99.9, HEALTHY: 99.8, BURN_IN: 99.8, CLAIMS: 95, LISTED: 99, SEVERAL: 99}


class Promises:
    """How often each promise was put to the test, and how often it held."""

    def __init__(self) -> None:
        self._tried, self._held = Counter[str](), Counter[str]()

    @property
    def n_runs(self) -> int:
        """Return the number of trials."""
        return self._tried[CONDEMNED]

    def _count(self, promise: str, held: bool) -> None:
        self._tried[promise] += 1
        self._held[promise] += held

    def add(self, trial: Trial) -> None:
        """Count what `diagnose` said in a trial."""
        case, score = trial.case, trial.scores["diagnose"]
        self._count(CONDEMNED, not score.condemned)
        if case.scenario in ("healthy", "burn-in"):
            self._count(HEALTHY if case.scenario == "healthy" else BURN_IN, score.passed)
        if case.scenario == "healthy" and case.routing.startswith("ecmp"):
            self._count(NO_LOAD, trial.rounds["retest"] < 12)
        if case.scenario in ("wrong-file", "other-traffic"):
            self._count(NOT_FAILED, trial.verdicts["diagnose"] != "fail")
        for truth, listed in zip(trial.truths, score.listed, strict=True):
            if truth.standing == CLAIMED:
                self._count(CLAIMS, listed)
            elif truth.standing not in (TARGET, WIDER, SAME_PORTS, TWO_ENDS):
                continue
            elif truth.fault.down and case.routing != "adaptive":
                self._count(ROUTED_AROUND, listed)
            else:
                self._count(SEVERAL if case.scenario == "mixed" else LISTED, listed)

    def render(self) -> str:
        """Return the table."""
        rows = [
            [
                name,
                f"{self._held[name]:,} of {tried:,}",
                f"{10_000 * self._held[name] // tried / 100:g}",
                AIMS.get(name),
            ]
            for name in (*AIMS, ROUTED_AROUND, NOT_FAILED, NO_LOAD)
            if (tried := self._tried[name])
        ]
        return "\n" + tabulate(rows, ["", "held", "%", "aim"], "github", disable_numparse=True)
