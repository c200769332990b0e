"""Diagnose seeded ECMP fabrics three times each: python -m benchmarks.accuracy.hashed.

Each is run healthy, with one NIC at half rate, and with half of one leaf's uplinks down.
"""

import argparse
from collections import Counter
from dataclasses import replace
from functools import partial
from multiprocessing import Pool
from random import Random
from statistics import median

from benchmarks.accuracy.__main__ import describe, replay
from benchmarks.accuracy.cases import DEPTHS, QUEUE_PAIRS, Case, launched_parts
from benchmarks.accuracy.fabrics import FAMILIES, WEIGHTS
from benchmarks.accuracy.trial import Trial, run_trial
from benchmarks.accuracy.truth import NO_YARDSTICK, SPARE, Referee
from topodiag.simulate.faults import Fault

RUNS = ("healthy", "nic", "uplinks")
_UNHASHED = ("unjoined",)


def draw_hashed(seed: int) -> Case:
    """Choose a healthy fabric. One in six hashes by address alone, whatever its queue pairs."""
    rng = Random(f"hashed {seed}")
    world = rng.choices(list(DEPTHS), (2, 2, 1, 1))[0]
    family = rng.choices(FAMILIES, [w * (f not in _UNHASHED) for f, w in zip(FAMILIES, WEIGHTS, strict=True)])
    routing = rng.choices(("ecmp", "ecmp-pair"), (5, 1))[0]
    return Case(seed, world, "healthy", 0.5, family[0], routing, rng.choice(QUEUE_PAIRS))


def faults_of(case: Case, run: str) -> list[Fault]:
    """Return the faults of a run; none where the fabric has no such part, or its hosts would not feel it."""
    rng, site = Random(f"{run} {case.seed}"), case.drawn[0]
    parts, faults = launched_parts(site), []
    if run == "nic":
        faults = [Fault("endpoint", rng.choice(parts["endpoint"]), 0.5, rng.choice(("both", "tx", "rx")))]
    if run == "uplinks" and parts["uplinks"] and case.family != "no-topology":
        leaf = rng.choice(parts["uplinks"])
        half, odd = divmod(sum(cable.a == leaf for cable in site.wired.cables), 2)
        faults = [] if odd else [Fault("uplink", leaf, 0, down=True)] * half
    unseen = any(truth.standing in (SPARE, NO_YARDSTICK) for truth in Referee(case, faults).truths())
    return [] if unseen else faults


def run_hashed(seed: int, runs: tuple[str, ...] = RUNS) -> dict[str, Trial]:
    """Return the trials that apply to a seed's fabric."""
    case = draw_hashed(seed)
    faults = {run: faults_of(case, run) for run in runs}
    return {run: run_trial(case, True, faults[run]) for run in runs if faults[run] or run == "healthy"}


def is_right(trial: Trial) -> bool:
    """Tell whether a healthy fabric passed, or the fault was named and no healthy part was confirmed."""
    score = trial.scores["diagnose"]
    return all(score.found) and not score.condemned if trial.truths else score.passed


def _without_results(seed: int, runs: tuple[str, ...]) -> dict[str, Trial]:
    trials = run_hashed(seed, runs)
    return {run: replace(trial, case=replace(trial.case), results={}) for run, trial in trials.items()}


def main() -> None:
    """Print each flaw, and then the figures."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.hashed", description=__doc__)
    parser.add_argument("--fabrics", type=int, default=1000, help="how many to run (default: 1000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, help="processes to use (default: one for each core)")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS, help="make only these")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="show these cases in full")
    args = parser.parse_args()
    if args.replay:
        for seed in args.replay:
            for trial in run_hashed(seed, args.runs).values():
                replay(trial)
        return
    tried, right, flawless, retests = Counter[str](), Counter[str](), Counter[str](), []
    with Pool(args.jobs) as pool:
        seeds = range(args.first, args.first + args.fabrics)
        for trials in pool.imap(partial(_without_results, runs=args.runs), seeds):
            for run, trial in trials.items():
                flaws = trial.flaws("diagnose")
                tried[run] += 1
                right[run] += is_right(trial)
                flawless[run] += is_right(trial) and not flaws
                if flaws or not is_right(trial):
                    outcome = "flawed" if is_right(trial) else "WRONG"
                    print(f"{outcome} {run} {describe(trial.case)}: {'; '.join(flaws[:3])}", flush=True)
            if "healthy" in trials:
                retests.append(trials["healthy"].rounds["retest"])
    print("\nSimulated:")
    for run, count in tried.items():
        print(f"{run}: {right[run]:,} of {count:,} right; {flawless[run]:,} with no other part accused")
    if retests:
        print(f"Retest rounds of a healthy fabric: median {median(retests):g}, at most {max(retests)}")


if __name__ == "__main__":
    main()
