"""Switch each rule of the diagnosis off in turn: python -m benchmarks.accuracy.rules.

A fabric is diagnosed with all the rules, and again without each one that changed anything.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from multiprocessing import Pool
from typing import Any

from tabulate import tabulate

from benchmarks.accuracy.cases import Case, draw_case
from benchmarks.accuracy.trial import Trial, run_trial
from topodiag.analysis.diagnosis.diagnose import WIRING_CHECKS
from topodiag.analysis.diagnosis.rules import AMONG_FAULTS, ONE_FAULT

Rule = Callable[..., Any]
_LISTS: tuple[list[Any], ...] = (ONE_FAULT, AMONG_FAULTS, WIRING_CHECKS)
RULES = [rule.__name__ for rules in _LISTS for rule in rules]


@contextmanager
def _replaced(change: Callable[[Rule], Rule | None]) -> Iterator[None]:
    before = [list(rules) for rules in _LISTS]
    for rules in _LISTS:
        rules[:] = filter(None, map(change, rules))
    try:
        yield
    finally:
        for rules, own in zip(_LISTS, before, strict=True):
            rules[:] = own


def without(name: str) -> Any:
    """Return a context in which one rule is switched off."""
    return _replaced(lambda rule: None if rule.__name__ == name else rule)


def errors(trial: Trial) -> tuple[int, int, int, int]:
    """Count what went wrong, the gravest first.

    Those are healthy parts confirmed, a wrong verdict, faults in no finding, and all other flaws.
    """
    score, verdict = trial.scores["diagnose"], trial.verdicts["diagnose"]
    wrong_verdict = verdict == ("pass" if trial.truths else "fail")
    others = len(trial.flaws("diagnose")) + len(score.false)
    return len(score.condemned), int(wrong_verdict), score.listed.count(False), others


def effects(case: Case) -> dict[str, int]:
    """Return for each rule that changed anything whether it made the result better (1) or worse (-1)."""
    acted = set()

    def watched(rule: Rule) -> Rule:
        @wraps(rule)
        def run(*args: Any) -> Any:
            result = rule(*args)
            if result if rule in checks else _facts(result) != _facts(args[1]):
                acted.add(rule.__name__)
            return result

        return run

    checks = list(WIRING_CHECKS)
    with _replaced(watched):
        with_all = errors(run_trial(case, quick=True))
    found = {}
    for name in acted:
        with without(name):
            lacking = errors(run_trial(case, quick=True))
        found[name] = (lacking > with_all) - (lacking < with_all)
    return found


def _facts(faults: list[Any]) -> set[tuple[Any, ...]]:
    return {(f.kind, f.target, f.direction, f.fails, f.confirmed, f.candidates) for f in faults}


def main() -> None:
    """Print how often each rule acted, helped and harmed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.rules", description=__doc__)
    parser.add_argument("--fabrics", type=int, default=3000, help="how many to run (default: 3000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="run these instead")
    parser.add_argument("--jobs", type=int, help="processes to use (default: one for each core)")
    args = parser.parse_args()
    cases = list(map(draw_case, args.seeds or range(args.first, args.first + args.fabrics)))
    seeds = defaultdict[tuple[str, int], list[int]](list)
    with Pool(args.jobs) as pool:
        for case, found in zip(cases, pool.imap(effects, cases), strict=True):
            for name, effect in found.items():
                seeds[name, effect].append(case.seed)
    rows = [
        [name, *(len(seeds[name, effect]) for effect in (1, 0, -1)), seeds[name, 1][:4], seeds[name, -1][:4]]
        for name in RULES
    ]
    print(f"Simulated: {len(cases):,} fabrics.\n")
    print(tabulate(rows, ["rule", "better", "no better", "worse", "needed by", "worse on"], "github"))


if __name__ == "__main__":
    main()
