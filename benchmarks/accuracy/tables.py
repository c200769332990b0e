"""Add up trials, and lay out the figures."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import mean

from tabulate import tabulate

from benchmarks.accuracy.cases import FAULTLESS
from benchmarks.accuracy.promises import Promises
from benchmarks.accuracy.rewiring import REWIRED
from benchmarks.accuracy.trial import METHODS, Trial
from benchmarks.accuracy.truth import SHALLOW, TARGET, WIDER, Truth

Tally = Counter[tuple[str, str]]
"""Counts by method and name."""
FIGURES = ["faults", "diagnose", "direction", "CSV alone", "direction", "90% of median", "two passes"]


class Tables:
    """Tallies by table and row."""

    def __init__(self) -> None:
        self.rows: dict[str, dict[tuple[str, ...], Tally]] = defaultdict(lambda: defaultdict(Counter))
        self.retests: list[int] = []
        self.promises = Promises()

    def add(self, trial: Trial) -> None:
        """Count a trial. Its accusations go to the row of its plainest fault."""
        case, truths = trial.case, trial.truths
        self.promises.add(trial)
        if case.scenario in FAULTLESS[1:]:
            return
        self.retests.append(trial.rounds["retest"])
        plainest = min(truths, key=lambda truth: truth.standing != TARGET, default=None)
        for method, score in trial.scores.items():
            for truth, found, turned in zip(truths, score.found, score.turned, strict=True):
                for tally in self._tallies(trial, truth):
                    tally.update(
                        {(method, "faults"): 1, (method, "found"): found + 0, (method, "turned"): turned + 0}
                    )
            for tally in self._tallies(trial, plainest):
                tally.update({(method, "right"): score.right, (method, "false"): len(score.false)})
            if not truths:
                counts = {
                    "runs": 1,
                    "passed": score.passed + 0,
                    "false": len(score.false),
                    "outliers": score.outliers,
                }
                self.rows["healthy"][case.world, case.routing].update(
                    {(method, k): n for k, n in counts.items()}
                )

    def _tallies(self, trial: Trial, truth: Truth | None) -> Iterator[Tally]:
        case = trial.case
        if truth is None or truth.standing == TARGET:
            yield self.rows["total"][(case.world,)]
            yield self.rows["shape"][(case.family,)]
            yield self.rows["routing"][(case.routing,)]
        if truth is None:
            return
        kind = case.scenario
        if kind in ("one-uplink", "uplinks-down") or (kind == "uplinks" and truth.standing == SHALLOW):
            kind += f", {case.routing}"
        if truth.standing in (TARGET, SHALLOW):
            yield self.rows[truth.standing][case.world, kind, f"{case.depth:.0%}" if case.depth else "dead"]
        elif truth.standing == WIDER:
            yield self.rows[WIDER][case.family if case.family in REWIRED else "fat trees", case.scenario]
        else:
            yield self.rows["special"][truth.standing, truth.fault.kind]

    def render(self) -> Iterator[str]:
        """Yield each table under its title."""
        for name, title, headers in [
            (TARGET, "Within the target: recall / precision, %", ["world", "fault", "left"]),
            ("total", "All of those, and the healthy fabrics' false findings", ["world"]),
            ("shape", "The same by shape", ["shape"]),
            ("routing", "The same by routing", ["routing"]),
            (WIDER, "Other shapes and faults (either name, or a candidate, counts)", ["shape", "fault"]),
            (SHALLOW, "Harder than the target", ["world", "fault", "left"]),
            ("special", "Ambiguous (either name, or a candidate, counts) or invisible", ["why", "fault"]),
        ]:
            yield _table(
                title, [*headers, *FIGURES], [[*k, *_figures(t)] for k, t in sorted(self.rows[name].items())]
            )
        headers = [
            "world",
            "routing",
            "fabrics",
            "diagnose",
            "CSV alone",
            "90% of median",
            "two passes",
            "bisection",
            "diagnose's outlier warnings",
        ]
        rows = [[*key, *_healthy(tally)] for key, tally in sorted(self.rows["healthy"].items())]
        yield _table("Healthy fabrics: passed (false accusations)", headers, rows)
        if self.retests:
            yield f"Retest rounds: {mean(self.retests):.1f} on average, {max(self.retests)} at most."
        yield self.promises.render()


def _table(title: str, headers: list[str], rows: list[list[str]]) -> str:
    return f"{title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}\n" if rows else ""


def _percent(part: int, whole: int) -> str:
    """Round down, so that 100 means all."""
    return f"{1000 * part // whole / 10:g}" if whole else "-"


def _figures(tally: Tally) -> Iterator[str]:
    yield str(tally["diagnose", "faults"])
    for method in METHODS:
        found, right = tally[method, "found"], tally[method, "right"]
        recall, precision = (
            _percent(found, tally[method, "faults"]),
            _percent(right, right + tally[method, "false"]),
        )
        yield f"{recall} / {precision}"
        if method in METHODS[:2]:
            yield _percent(found - tally[method, "turned"], found)


def _healthy(tally: Tally) -> Iterator[str]:
    yield str(tally["diagnose", "runs"])
    for method in (*METHODS, "bisection"):
        yield f"{tally[method, 'passed']} ({tally[method, 'false']})" if tally[method, "runs"] else "-"
    yield str(tally["diagnose", "outliers"])
