"""Name faulty cables under ECMP by traces, with modelled switches and bandwidths.

    python -m benchmarks.traced --gpus 1024 4096 16384 --runs 5

Past 2,048 GPUs the fabric has three tiers. Each run that misses or accuses wrongly gets a line.
"""

import argparse
from collections import Counter
from typing import get_args

import numpy as np
from tabulate import tabulate

from benchmarks.traced.trial import FILES, accusations, draw_faults, fabrics_of, names_of, run_trial
from topodiag.simulate.probes import Answering
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import WORLDS

_MOST = ("rounds", "retests", "probing_s", "cpu_s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpus", type=int, nargs="+", default=[1024, 4096, 16384])
    parser.add_argument("--runs", type=int, default=10, help="for each size")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--faults", type=int, default=10, help="cables in each run")
    parser.add_argument("--world", choices=WORLDS, default="tight")
    parser.add_argument("--file", choices=FILES, default=FILES[0], help="what the topology gives")
    parser.add_argument("--answering", choices=get_args(Answering), default="entry")
    parser.add_argument("--routing", choices=("ecmp", "ecmp-pair", "adaptive"), default="ecmp")
    args = parser.parse_args()
    rows = []
    for gpus in args.gpus:
        real, given = fabrics_of(shape_for(gpus).build(), args.file)
        sums, most = Counter(), Counter()
        for seed in range(args.seed, args.seed + args.runs):
            faults = draw_faults(real, args.faults, np.random.default_rng(seed))
            how = {"routing": args.routing, "answering": args.answering}
            _, result, counts = run_trial(real, given, faults, seed, args.world, **how)
            if counts["named"] < counts["faults"] or counts["false"]:
                found = {finding.id for finding in accusations(result)}
                missed = [fault for fault in faults if found.isdisjoint(names_of(real, fault))]
                false = found.difference(*(names_of(real, fault) for fault in faults))
                print(f"{gpus} GPUs, seed {seed}: missed", *missed, "| accused", *false, flush=True)
                print(*(note for note in result.notes if "traces" in note))
            sums.update(counts)
            most |= counts
        totals = {name: value for name, value in sums.items() if name not in _MOST}
        rows.append(
            {"GPUs": gpus, "runs": args.runs, **totals, **{f"most {name}": most[name] for name in _MOST}}
        )
    print(tabulate(rows, headers="keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
