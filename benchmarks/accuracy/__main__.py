"""Print recall and precision over seeded, simulated fabrics: python -m benchmarks.accuracy."""

import argparse
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from multiprocessing import Pool

from benchmarks.accuracy.cases import DEPTHS, SCENARIOS, Case, draw_case
from benchmarks.accuracy.fabrics import FAMILIES
from benchmarks.accuracy.tables import Tables
from benchmarks.accuracy.trial import Trial, run_trial
from topodiag.simulate.network import ROUTINGS

SLICES = {"world": DEPTHS, "scenario": SCENARIOS, "family": FAMILIES, "routing": ROUTINGS}


def main() -> None:
    """Run the benchmark, a slice of it, or one seed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--fabrics", type=int, default=3000, help="how many to run (default: 3000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, help="processes to use (default: one for each core)")
    for name, choices in SLICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, help="run only these")
    parser.add_argument("--queue-pairs", type=int, metavar="N", help="for every flow (default: 1 to 16)")
    parser.add_argument("--quick", action="store_true", help="score diagnose alone")
    parser.add_argument("--flaws", action="store_true", help="list each miss and false finding")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="show these cases in full")
    args = parser.parse_args()

    def draw(seed: int) -> Case:
        case = draw_case(seed)
        return replace(case, queue_pairs=args.queue_pairs or case.queue_pairs)

    if args.replay:
        for seed in args.replay:
            replay(run_trial(draw(seed)))
        return
    drawn = map(draw, islice(count(args.first), 10_000 + 1000 * args.fabrics))
    cases = (
        c for c in drawn if all(getattr(c, name) in (getattr(args, name) or SLICES[name]) for name in SLICES)
    )
    tables, cpu_s = Tables(), 0.0
    with suppress(KeyboardInterrupt), Pool(args.jobs) as pool:  # Ctrl-C prints the figures so far
        for trial, seconds in pool.imap(partial(timed_trial, quick=args.quick), islice(cases, args.fabrics)):
            tables.add(trial)
            cpu_s += seconds
            for method in trial.verdicts if args.flaws else ():
                if flaws := trial.flaws(method):
                    print(
                        f"{method:8} {describe(trial.case)}: {len(flaws)}: {'; '.join(flaws[:3])}", flush=True
                    )
    print(f"\nSimulated: {tables.promises.n_runs:,} fabrics in {cpu_s:.0f} s of CPU time.\n")
    print(*filter(None, tables.render()), sep="\n")


def timed_trial(case: Case, quick: bool) -> tuple[Trial, float]:
    """Return a trial without its bulky results, and the CPU seconds that it took."""
    began = time.process_time()
    try:
        trial = run_trial(case, quick)
    except Exception as error:
        error.add_note(f"in {describe(case)}")
        raise
    return replace(trial, case=replace(case), results={}), time.process_time() - began


def describe(case: Case) -> str:
    """Say in one line what a case is."""
    site, _ = case.drawn
    shape = site.shape
    return (
        f"seed {case.seed} {case.world} {case.scenario} {case.family} {shape.nodes}x{shape.rails} "
        f"{shape.layout}/{shape.nodes_per_leaf} {case.routing}{'?' * (site.described.routing == 'unknown')} "
        f"x{case.queue_pairs}"
    )


def replay(trial: Trial) -> None:
    """Print a case, its faults and all that was concluded."""
    site, _ = trial.case.drawn
    print(
        describe(trial.case),
        site.shape,
        f"{len(site.launched)} launched; rounds: {dict(trial.rounds)}",
        sep="\n",
    )
    for truth in trial.truths:
        print(f"  put in: {truth.fault} [{truth.standing}]")
    for method, result in trial.results.items():
        print(f"{method}: {result.verdict}", *result.incomplete, *trial.flaws(method), sep="\n  ! ")
        for f in result.findings:
            print(
                f"  {f.severity} {f.id} {f.direction} {f.ratio or 0:.2f}: {f.summary}",
                *f.evidence,
                *f.candidates,
                sep="\n      ",
            )
    print()


if __name__ == "__main__":
    main()
