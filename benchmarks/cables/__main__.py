"""Name faulty cables on routes that real OpenSM made, with modelled bandwidths.

    python -m benchmarks.cables --runs 90 --scenario stale

It needs ibsim-utils, opensm and infiniband-diags. Each run that misses or accuses wrongly gets a line.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from benchmarks.cables.routings import capture_all
from benchmarks.cables.trial import SCENARIOS, run_trial, tables_and_truths
from topodiag.simulate.simulator import WORLDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=90, help="for each scenario and world")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--scenario", choices=SCENARIOS, action="append")
    parser.add_argument("--world", choices=WORLDS, action="append")
    parser.add_argument("--dumps", type=Path, help="a folder that keeps OpenSM's tables for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        routings = capture_all(args.dumps or Path(scratch))
    rows = []
    for scenario in args.scenario or SCENARIOS:
        choices = list(tables_and_truths(scenario, routings))
        for world in args.world or ["tight"]:
            counts = Counter()
            for seed in range(args.seed, args.seed + args.runs):
                counts.update(run_trial(scenario, *choices[seed % len(choices)], world, seed))
            rows.append({"scenario": scenario, "world": world, **counts})
    print(tabulate(rows, headers="keys"))


if __name__ == "__main__":
    main()
