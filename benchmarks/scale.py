"""Time a diagnosis's plan and analysis as the simulated cluster grows tenfold: python -m benchmarks.scale."""

import argparse
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

from tabulate import tabulate

from topodiag.analysis.analyze import analyze
from topodiag.analysis.retests.batch import plan_retests
from topodiag.journal.records import End, Run, StepEnd
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.simulate.faults import Fault
from topodiag.simulate.network import ROUTINGS
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric

STAGES = ("plan", "retests", "analysis")
MOST_GROWTH = 1.2
"""Of the time for each GPU, from one size to one ten times as large."""
MOST_GIB = 4


def diagnose(gpus: int, routing: str) -> dict[str, float]:
    """Return the CPU seconds of each stage and of the model, the peak memory, and what was found."""
    results: Counter[str] = Counter()

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        start = time.process_time()
        yield
        results[stage] += time.process_time() - start

    topology = shape_for(gpus, routing=routing.removesuffix("-pair")).build()
    # The faults grow with the cluster, so that the work for each finding is timed too.
    faults = [Fault("endpoint")] * (gpus // 1000) + [Fault("node"), Fault("uplinks")] * (1 + gpus // 20_000)
    simulator = Simulator(Fabric(topology), faults, routing=routing)
    launch = simulator.launch()
    with timed("plan"):
        fabric = Fabric(topology)
        planned = diagnosis_rounds(fabric, launch.endpoints)
    rounds = run_plan(
        planned, fabric, launch, timed("model")(simulator.measure), None, timed("retests")(plan_retests)
    )
    with timed("analysis"):
        result = analyze(Run(topology, lambda: [launch, *rounds, StepEnd(0, 0, 0), End(0)]))
    put_in = {f"{fault.kind}:{fault.target}" for fault in simulator.faults}
    return {
        **results,
        "total": sum(results[stage] for stage in STAGES),
        "GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "rounds": len(planned),
        "retest rounds": len(rounds) - len(planned),
        "faults": len(put_in),
        "found": len(put_in & {finding.id for finding in result.findings}),
    }


def main() -> int:
    """Print the table; return 1 if a target is missed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[1312, 13_104, 131_072])
    parser.add_argument("--routing", choices=ROUTINGS, default="adaptive")
    parser.add_argument("--repeats", type=int, default=3, help="each size's median run counts (default: 3)")
    args = parser.parse_args()
    rows = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a new process has a new peak of memory
        for gpus in args.gpus:
            runs = [pool.submit(diagnose, gpus, args.routing).result() for _ in range(args.repeats)]
            rows.append({"GPUs": gpus, **sorted(runs, key=lambda run: run["total"])[len(runs) // 2]})
    print(
        f"Simulated, {args.routing} routing. CPU seconds; the total leaves out the model, and GiB does not.\n"
    )
    print(tabulate(rows, "keys", "github", floatfmt=".2f"), end="\n\n")
    met = all(row["GiB"] <= MOST_GIB for row in rows)
    for small, large in pairwise(rows):
        size, growth = large["GPUs"] / small["GPUs"], large["total"] / small["total"]
        print(f"{size:.1f} times the GPUs took {growth:.1f} times as long.")
        met &= growth <= MOST_GROWTH * size
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
