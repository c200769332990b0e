"""Time our NCCL loop beside nccl-tests' `sendrecv_perf`, on one GPU.

python -m benchmarks.sendrecv PATH/sendrecv_perf self
python -m benchmarks.sendrecv PATH/sendrecv_perf fabric   # needs root, and a binary built with MPI
"""

import argparse
import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks import nccl_tests
from tests.lab.fabric import Lab
from tests.launching import TOPODIAG
from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.schedule.rounds import EXCHANGE, SITE
from topodiag.transport.nccl import NcclTransport
from topodiag.transport.protocol import Load, Member
from topodiag.units import format_size

SELF_SIZES = [16 * 4**step for step in range(13)]
SELF_ITERS = 20
FABRIC_MBIT = 400
FABRIC_CASES = [(2**20, 1), (2**22, 1), (2**24, 1), (2**20, 8)]
FABRIC_BYTES = 2**25


def our_self_times_us(agg_iters: int, graphs: bool, repeats: int) -> dict[int, list[float]]:
    """Send to ourselves through the product's transport, which leaves only the tool's own overhead."""
    transport, times = NcclTransport(Binding(0, "self", 0, "self/0")), defaultdict(list)
    transport.prepare(SITE, Deadline(120))
    transport.connect([transport.offer(Member(EXCHANGE, (0,), 0, SITE, 1), Deadline(60))], Deadline(60))
    for size in SELF_SIZES:
        rate = 0.0
        for _ in range(1 + repeats):
            load = Load(size, agg_iters, SELF_ITERS, int(graphs), gbytes_per_s=rate)
            transport.stage(load, Deadline(60))
            seconds = transport.transfer(Deadline(60))
            rate = load.total_bytes / seconds / 1e9
            times[size].append(seconds / load.messages * 1e6)
        del times[size][0]  # the warm-up
        if damage := transport.verify(Deadline(60)):
            raise SystemExit(damage)
    transport.close()
    return times


def compare_self(binary: str, repeats: int) -> None:
    """Print both times for every size, count and launch mode."""
    columns = {"size": list(map(format_size, SELF_SIZES))}
    for graphs in (False, True):
        for agg_iters in (1, 8):
            # -e sets the memory that nccl-tests rotates through: 512M, like ours.
            flags = nccl_tests.flags(SELF_SIZES[0], 2**29, SELF_ITERS, agg_iters, graphs, repeats)
            env = os.environ | nccl_tests.ENVIRONMENT
            theirs = nccl_tests.times_us(
                subprocess.run([binary, *flags], env=env, capture_output=True, text=True)
            )
            ours = our_self_times_us(agg_iters, graphs, repeats)
            both = [(median(ours[size]), median(theirs[size])) for size in SELF_SIZES]
            title = f"{'graph' if graphs else 'plain'}, -m {agg_iters}"
            columns[title] = [f"{a:.2f} / {b:.2f} = {a / b:.2f}" for a, b in both]
    print(f"One rank to itself: our µs for an operation / nccl-tests', medians of {repeats}\n")
    print(tabulate(columns, "keys", "github", disable_numparse=True))


def compare_fabric(binary: str, repeats: int) -> None:
    """Print both times for an exchange between two nodes over rate-limited links."""
    rows = []
    with Lab(nodes=2, rails=1, spines=0, mbit=FABRIC_MBIT, namespace_per_nic=True) as lab:
        for size, agg_iters in FABRIC_CASES:
            iters = FABRIC_BYTES // size // agg_iters
            flags = nccl_tests.flags(size, size, iters, agg_iters, False, repeats)
            done = lab.run([binary, *flags, "-w", "1", "-c", "0"], env=nccl_tests.ENVIRONMENT)
            theirs = median(nccl_tests.times_us(done)[size])
            launch = ["--topology", lab.topology, "--share-gpu", "--json", "--pairing", "random"]
            load = ["--size", size, "-n", iters, "-m", agg_iters, "--rounds", repeats]
            pairs = json.loads(lab.run([*TOPODIAG, "bisection", *launch, *load]).stdout)["pairs"]
            rates = [pair["gbytes_per_s"] for pair in pairs if not pair["retest"]]
            ours = size / median(rates) / 1e3
            rows.append(
                (format_size(size), agg_iters, ours, theirs, ours / theirs, max(rates) * 8e3 / FABRIC_MBIT)
            )
    print(f"Two ranks over {FABRIC_MBIT} Mbit/s links, plain launches, medians of {repeats}\n")
    headers = ("size", "-m", "our µs", "nccl-tests' µs", "ratio", "our highest / line rate")
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".0f", ".0f", ".3f", ".3f")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path, help="nccl-tests' sendrecv_perf")
    parser.add_argument("where", choices=("self", "fabric"))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    (compare_self if args.where == "self" else compare_fabric)(str(args.binary.resolve()), args.repeats)


if __name__ == "__main__":
    main()
