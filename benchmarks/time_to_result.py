"""Time a whole job beside nccl-tests' `sendrecv_perf`, and a default round, with two ranks on one GPU.

python -m benchmarks.time_to_result PATH/sendrecv_perf   # needs root, and a binary built with MPI
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from tabulate import tabulate

from benchmarks import nccl_tests
from tests.lab.fabric import Lab
from tests.launching import TOPODIAG, start_ranks
from tests.measuring import pair_rounds

SIZE, ITERS = "32M", 20
ROUNDS = 12
SHAPED_MBIT = (400, 1600)
MOST_RATIO, LONGEST_ROUND_S, TOLERANCE = 1.0, 0.6, 0.02
# NCCL refuses two ranks on one GPU unless it takes them for two hosts, as --share-gpu has it do.
AS_TWO_HOSTS = ("sh", "-c", 'NCCL_HOSTID=rank${OMPI_COMM_WORLD_RANK:-$PMI_RANK} exec "$@"', "sh")
OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
BISECTION = (*TOPODIAG, "bisection", "--transport", "nccl", "--share-gpu")


def wall_s(args, folder, env=None) -> float:
    """Return the time from starting the launcher to its exit."""
    began = time.monotonic()
    with start_ranks(2, args, env, folder) as job:
        job.wait()
        seconds, done = time.monotonic() - began, job.finish()
    if done.returncode:
        raise SystemExit(f"status {done.returncode}:\n{done.stdout}{done.stderr}")
    return seconds


def whole_jobs(binary: Path, folder: Path, repeats: int) -> tuple[float, float]:
    """Return our median time and nccl-tests', taken in turn after one run of each that fills the caches."""
    theirs = [*AS_TWO_HOSTS, binary, "-b", SIZE, "-e", SIZE, "-n", ITERS]
    # nccl-tests times its iterations twice: out of place, and in place.
    ours = [*BISECTION, "--size", SIZE, "-n", 2 * ITERS]
    env = nccl_tests.ENVIRONMENT | OVER_LOOPBACK
    times = [(wall_s(ours, folder), wall_s(theirs, folder, env)) for _ in range(1 + repeats)]
    return tuple(map(median, zip(*times[1:], strict=True)))


def default_rounds(rounds: int) -> list[str]:
    return [*BISECTION, "--pairing", "random", "--rounds", rounds, "--out", "run"]


def round_s(run: Path) -> float:
    """Return the mean time from one round's start to the next's. The first also starts NCCL."""
    return fmean(b.time - a.time for a, b in pairwise(pair_rounds(run)[1:]))


def shaped(mbit: int) -> tuple[float, float, float]:
    """Return a default round's time on a link of this rate, and its lowest and highest share of it."""
    with Lab(nodes=2, rails=1, spines=0, mbit=mbit, namespace_per_nic=True) as lab:
        lab.run([*default_rounds(ROUNDS // 2), "--topology", lab.topology])
        shares = [rate * 8e3 / mbit for each in pair_rounds(lab.folder / "run") for rate in each.gbytes_per_s]
        return round_s(lab.folder / "run"), min(shares), max(shares)


def main() -> int:
    """Print the results; return 1 if one misses its target."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path, help="nccl-tests' sendrecv_perf")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = whole_jobs(args.binary.resolve(), Path(name), args.repeats)
        print(f"Launch to result: {ours:.2f} s / {theirs:.2f} s = {ours / theirs:.2f} (target: {MOST_RATIO})")
        wall_s(default_rounds(ROUNDS), name)
        loopback_s = round_s(Path(name, "run"))
        print(f"A default round over loopback: {loopback_s:.2f} s (target: {LONGEST_ROUND_S})\n")
    rows = [(mbit, *shaped(mbit)) for mbit in SHAPED_MBIT]
    print(tabulate(rows, ("Mbit/s", "a round, s", "lowest / line rate", "highest"), "github", floatfmt=".3f"))
    exact = all(abs(share - 1) <= TOLERANCE for row in rows for share in row[2:])
    return int(not (ours <= MOST_RATIO * theirs and loopback_s <= LONGEST_ROUND_S and exact))


if __name__ == "__main__":
    raise SystemExit(main())
