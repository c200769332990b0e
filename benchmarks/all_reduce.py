"""Time our all-reduce beside nccl-tests' `all_reduce_perf`, across rate-limited links on one GPU.

python -m benchmarks.all_reduce PATH/all_reduce_perf   # needs root, and a binary built with MPI
"""

import argparse
import json
from pathlib import Path

from tabulate import tabulate

from benchmarks import nccl_tests
from tests.lab.fabric import Lab
from tests.launching import TOPODIAG
from topodiag.units import format_size

MBIT = 200
FIRST_BYTES, LAST_BYTES = 2**22, 2**24
ITERS = 4
TOLERANCE = 0.05


def compare(lab: Lab, binary: str, graphs: bool) -> list[tuple[str, str, float, float, float, float]]:
    """Give both programs the same flags; return a row for each size."""
    # Only nccl-tests has the last two words, which repeat its run.
    flags = [*nccl_tests.flags(FIRST_BYTES, LAST_BYTES, ITERS, 1, graphs, 1)[:-2], "-w", "1"]
    theirs = nccl_tests.times_us(lab.run([binary, *flags, "-c", "0"], env=nccl_tests.ENVIRONMENT))
    launch = ["--topology", lab.topology, "--share-gpu", "--json", "--ops", "all_reduce", "--groups", "world"]
    done = lab.run([*TOPODIAG, "collectives", *launch, *flags])
    if done.returncode:
        raise SystemExit(f"topodiag ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return [
        (
            "graph" if graphs else "plain",
            format_size(row["bytes"]),
            row["time_us"],
            theirs[row["bytes"]][0],
            row["time_us"] / theirs[row["bytes"]][0],
            row["busbw"] * 8e3 / MBIT,
        )
        for row in json.loads(done.stdout)["collectives"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path, help="nccl-tests' all_reduce_perf")
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    with Lab(nodes=args.ranks, rails=1, spines=0, mbit=MBIT, namespace_per_nic=True) as lab:
        rows = [row for graphs in (False, True) for row in compare(lab, str(args.binary.resolve()), graphs)]
    print(f"{args.ranks} ranks over {MBIT} Mbit/s links, float32 sum, out of place, means of {ITERS}\n")
    headers = ("launch", "size", "our µs", "nccl-tests' µs", "ratio", "our busbw / line rate")
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".0f", ".0f", ".3f", ".3f")))
    if any(abs(row[4] - 1) > TOLERANCE for row in rows):
        raise SystemExit(f"the two differ by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
