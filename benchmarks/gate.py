"""Whether a gate verifies every endpoint of a large job within its budget: python -m benchmarks.gate.

As in `rank0_time`, rank 0 and its messages are real, and the replies are modelled, with one slow NIC in
1,000. Here the clock is the gate's own, so rank 0 really waits for as long as the ranks would take.
"""

import argparse
import contextlib
import io
import json
import sys
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.rank0_time import RANKS_ROUND_S, Crowd, ModelledRanks, answer, write_pod
from tests.lab.fabric import Lab
from tests.measuring import pair_rounds
from topodiag.cli.main import parse
from topodiag.control.deadline import Deadline
from topodiag.control.launcher import Signals
from topodiag.control.mpi import MpiControl
from topodiag.runner.budget import DEFAULT_BUDGET_S, Budget
from topodiag.runner.dispatch import Coordinator
from topodiag.runner.messages import LEAVE, Order

START_UP_S = 15.0
"""An allowance for the start of MPI, CUDA and NCCL on a large job. It was not measured."""


class WaitingRanks(ModelledRanks):
    """Rank 0's own phases, which take as long as the ranks' would."""

    def execute(self, order):
        time.sleep(RANKS_ROUND_S if order.method == "transfer" else 0)
        return super().execute(order)


def run_rank(size: int) -> None:
    """Be rank 0, which prints the seconds until its answer, or the process that answers it."""
    budget, control = Budget(DEFAULT_BUDGET_S), MpiControl(60)
    ranks = WaitingRanks(Path(f"sysfs{control.rank}").absolute())
    if control.rank:
        answer(control, ranks)
    else:
        time.sleep(START_UP_S)
        crowd = Crowd(control, size)
        coordinator = Coordinator(crowd, Signals(), 300, budget=budget)
        coordinator._phases = ranks
        coordinator.gather_inventories()
        args = parse(["gate", "--topology", "pod.yaml", "--out", "run"])
        with contextlib.redirect_stdout(io.StringIO()):
            args.run(args, coordinator)
        print(time.monotonic() - budget.began_at)
        crowd.send(1, Order(LEAVE, 1))
        Deadline(60).wait_for(control.flushed)
    control.close(0, 60)


def measure(size: int) -> list[float]:
    """Return a row of the table."""
    with Lab(nodes=2, rails=1, spines=0) as lab:
        write_pod(lab.folder, size)
        done = lab.run([sys.executable, "-m", "benchmarks.gate", "--be-rank", size])
        if done.returncode:
            raise SystemExit(done.stderr)
        result = json.loads((lab.folder / "run/result.json").read_text())
        rounds = sum(len(round_.src) > 0 for round_ in pair_rounds(lab.folder / "run"))
    failed = sum(finding["severity"] == "fail" for finding in result["findings"])
    left = sum(part.startswith("endpoint:") for part in result["coverage"]["not_verified"])
    return [size, rounds, size // 1000, failed, left, len(result["repair"]["good_nodes"]), float(done.stdout)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--be-rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be_rank:
        return run_rank(args.be_rank)
    rows = [measure(size) for size in args.ranks]
    print(f"Modelled replies, {START_UP_S:g} s allowed for start-up, and {RANKS_ROUND_S} s for a round.\n")
    headers = "GPUs", "rounds", "slow NICs", "failures", "endpoints not verified", "good nodes", "answer, s"
    print(tabulate(rows, headers, "github", floatfmt=".1f", intfmt=","))
    if any(slow != failed or left or took > DEFAULT_BUDGET_S for _, _, slow, failed, left, _, took in rows):
        raise SystemExit("The target is missed: every endpoint verified or failed, within the budget.")


if __name__ == "__main__":
    main()
