"""Time `topodiag latency` on NCCL beside nccl-tests' `sendrecv_perf`, with two ranks on one GPU.

python -m benchmarks.latency PATH/sendrecv_perf   # needs root, and a binary built with MPI
"""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks import nccl_tests
from tests.lab.delay import delayed
from tests.lab.fabric import Lab
from tests.launching import TOPODIAG

SIZE_BYTES = 16
ITERS = 20
DELAYS_S = (0, 0.02)
"""Added to one direction of one cable."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path, help="nccl-tests' sendrecv_perf")
    parser.add_argument("--repeats", type=int, default=5)
    args, rows = parser.parse_args(), []
    theirs = [args.binary.resolve(), *nccl_tests.flags(SIZE_BYTES, SIZE_BYTES, ITERS, 1, False, args.repeats)]
    with Lab(nodes=2, rails=1, spines=0, mbit=1000, namespace_per_nic=True) as lab:
        ours = [
            *TOPODIAG,
            "latency",
            "--topology",
            lab.topology,
            "--share-gpu",
            "--json",
            "--size",
            SIZE_BYTES,
        ]
        for delay_s in DELAYS_S:
            with delayed(lab, "node0/rail0", "leaf0", delay_s) if delay_s else nullcontext():
                their_us = nccl_tests.times_us(lab.run(theirs, env=nccl_tests.ENVIRONMENT))[SIZE_BYTES]
                our_us = [pair["latency_us"] for pair in json.loads(lab.run(ours).stdout)["pairs"]]
            spreads = (f"{median(us):,.0f} ({min(us):,.0f} to {max(us):,.0f})" for us in (our_us, their_us))
            rows.append((f"{delay_s / 2 * 1e6:,.0f}", *spreads, f"{median(our_us) / median(their_us):.2f}"))
    headers = ("added one way, µs", "`latency`, µs", "`sendrecv_perf`, µs", "ratio")
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
