"""Time from the launch to a named NIC, beside a script that runs `sendrecv_perf` over every pair.

    python -m benchmarks.time_to_culprit PATH/sendrecv_perf   # needs root, a GPU, and a binary built with MPI

All ranks share the GPU. The script runs each round's pairs at once, and moves as little as will measure them.
"""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import nccl_tests, rank0_time
from tests.lab.fabric import Lab
from tests.measuring import command
from topodiag.schedule.matching import round_robin

NODES, MBIT, SLOW_NODE = 16, 200, 11
SCRIPT_BYTES = 4 * 2**20
MODELLED_ENDPOINTS = 1024
MOST_RATIO, MOST_MODELLED_RATIO = 1 / 2, 1 / 20


def script(lab: Lab, binary: Path, n_rounds: int) -> tuple[float, list[str]]:
    """Return the script's mean seconds for a round, and the endpoint whose pairs were slowest."""
    began, times_us = time.monotonic(), defaultdict(list)
    line = [binary, "-b", SCRIPT_BYTES, "-e", SCRIPT_BYTES, "-n", 1, "-w", 1, "-c", 0]
    for turn in range(n_rounds):
        pairs = round_robin(range(NODES), turn)
        jobs = {pair: lab.start(line, nodes=pair, env=nccl_tests.ENVIRONMENT) for pair in pairs}
        for pair, job in jobs.items():
            for node in pair:
                times_us[node] += nccl_tests.times_us(job.finish())[SCRIPT_BYTES]
    slowest = max(times_us, key=lambda node: median(times_us[node]))
    return (time.monotonic() - began) / n_rounds, [f"node{slowest}/rail0"]


def bisection(lab: Lab) -> tuple[float, list[str]]:
    """Return our seconds, and the target of every finding."""
    began = time.monotonic()
    done = lab.run(command("bisection", "nccl", "--topology", lab.topology, "--agg-iters", 8))
    seconds = time.monotonic() - began
    return seconds, [finding["target"] for finding in json.loads(done.stdout)["findings"]]


def main() -> int:
    """Print the results; return 1 if one misses its target, or a tool names the wrong NIC."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path, help="nccl-tests' sendrecv_perf")
    about = "run only this many of the script's rounds, and take the rest to last as long"
    parser.add_argument("--rounds", type=int, choices=range(3, NODES), default=NODES - 1, help=about)
    args, slow = parser.parse_args(), f"node{SLOW_NODE}/rail0"
    with Lab(nodes=NODES, rails=1, spines=0, mbit=MBIT, namespace_per_nic=True) as lab:
        lab.set_rate(slow, "leaf0", MBIT / 2)
        ours_s, ours = bisection(lab)
        print(f"bisection named {ours} in {ours_s:.1f} s", flush=True)
        round_s, theirs = script(lab, args.binary.resolve(), args.rounds)
    theirs_s = round_s * (NODES - 1)
    print(
        f"The script named {theirs} in {theirs_s:.1f} s, at {round_s:.1f} s for each of {args.rounds} rounds"
    )
    ratio = ours_s / theirs_s
    print(f"At {NODES} endpoints: {ratio:.2f} of its time (target: {MOST_RATIO})", flush=True)
    # The job above stands for our start-up, and a whole diagnosis is added to it.
    large_s = ours_s + rank0_time.measure(MODELLED_ENDPOINTS)[-1]
    large_script_s = round_s * (MODELLED_ENDPOINTS - 1)
    modelled = large_s / large_script_s
    print(
        f"At {MODELLED_ENDPOINTS}, modelled: {large_s:.0f} s / {large_script_s:.0f} s = {modelled:.3f} "
        f"(target: {MOST_MODELLED_RATIO})"
    )
    return int(not (ours == theirs == [slow] and ratio <= MOST_RATIO and modelled <= MOST_MODELLED_RATIO))


if __name__ == "__main__":
    raise SystemExit(main())
