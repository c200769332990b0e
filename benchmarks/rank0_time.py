"""Time rank 0 through a whole diagnosis of a large cluster: python -m benchmarks.rank0_time.

Rank 0 is the real one, from the ranks' inventories to the result's files, with its retests and analysis.
Every order and reply really crosses MPI, over TCP between two network namespaces, which need root. As in a
job, they go to each rank until the ranks are placed, and then to one relay for each host.

The replies are modelled: a second process answers for all the other ranks, as DGX nodes under adaptive
routing, with one slow NIC in 1,000 and an outlier in one flow of 500. That leaves out the relays' own time,
a connection to each host, replies that a relay sends in several batches, rank 0's own transfers, and the
further retests that collisions bring.
"""

import argparse
import contextlib
import io
import json
import sys
import time
from pathlib import Path
from random import Random

from tabulate import tabulate

from tests.lab.fabric import Lab
from tests.measuring import pair_rounds
from tests.probe.machines import DGX_RAILS, Machine, eight_nic_node
from tests.probe.real_machines.nccl_model import view_of
from topodiag.cli.main import parse
from topodiag.control.deadline import Deadline
from topodiag.control.launcher import Signals
from topodiag.control.mpi import MpiControl
from topodiag.runner.dispatch import Coordinator
from topodiag.runner.messages import LEAVE, NO_REPLY, Batch, Order, Reply
from topodiag.runner.path_evidence import Teardown
from topodiag.transport.protocol import Readiness

GPUS_PER_NODE = 8
GBYTES_PER_S = 48.0
OUTLIERS = 1 / 500
RANKS_ROUND_S = 0.4
"""What the ranks themselves take for a round: about what benchmarks.time_to_result measures."""


class ModelledRanks:
    """Gives each rank's reply to an order, at once."""

    def __init__(self, folder: Path, outliers: float = 0) -> None:
        """`outliers` is the share of timed flows that read half their rate by chance."""
        self._outliers = outliers
        machine = Machine(folder, "n0")
        eight_nic_node(machine)
        self._inventory, self._random = machine.inventory(), Random(0)
        self._views = [view_of(machine, gpu.uuid, {}) for gpu in machine.gpus]
        self._parts, self._loads = {}, {}

    def reply(self, rank, order):
        match order.method:
            case "inventory":
                return self._inventory._replace(rank=rank, host=f"n{rank // GPUS_PER_NODE}")
            case "hear_nccl":
                return (self._views[rank % GPUS_PER_NODE],)
            case "prepare":
                return Readiness(2**29, (("nccl", "2.28.9"),))
            case "offer":
                (self._parts[rank],) = order.args
                return None if self._parts[rank].position else self._random.randbytes(128)
            case "stage":
                (self._loads[rank],) = order.args
            case "trial" | "transfer":
                (load,) = order.args or (self._loads[rank],)
                part = self._parts[rank]
                slow = not part.same_host and any(member % 1000 == 999 for member in part.group)
                slow |= order.method == "transfer" and self._random.random() < self._outliers
                return load.total_bytes / 1e9 / GBYTES_PER_S * (1 + slow) * self._random.uniform(1, 1.01)
            case "disconnect":
                return Teardown(False, "NET/IB/GDRDMA, 8 channels")
            case "health":
                return {0: ({}, 50.0)}
        return None

    def execute(self, order):
        """Stand in for rank 0's own phases."""
        return self.reply(0, order)

    def keep_padding(self, stop):
        pass


class Crowd:
    """Control for many ranks, whose messages all go to one process."""

    def __init__(self, control: MpiControl, size: int) -> None:
        self._control, self.rank, self.size, self.description = control, 0, size, control.description
        self.flushed, self.interface, self.sent = control.flushed, control.interface, 0

    def send(self, rank, order):
        self.sent += 1
        self._control.send(1, (rank, order))

    def poll(self):
        arrival = self._control.poll()
        return arrival and arrival[1]


def answer(control: MpiControl, ranks: ModelledRanks) -> None:
    while True:
        if (arrival := control.poll()) is None:
            time.sleep(0.001)
            continue
        rank, order = arrival[1]
        if isinstance(order, Batch):
            replies = [
                (to, *Reply(ranks.reply(to, own)))
                for to, own in order.orders().items()
                if own.method not in NO_REPLY
            ]
            if replies:
                control.send(0, (rank, Batch(replies)))
        elif order.method == LEAVE:
            return
        elif order.method not in NO_REPLY:
            control.send(0, (rank, Reply(ranks.reply(rank, order))))


def run_rank(size: int) -> None:
    """Be rank 0, which prints its results, or the process that answers it."""
    control = MpiControl(60)
    ranks = ModelledRanks(Path(f"sysfs{control.rank}").absolute(), OUTLIERS)
    if control.rank:
        answer(control, ranks)
    else:
        crowd, began_s = Crowd(control, size), time.process_time()
        coordinator = Coordinator(crowd, Signals(), 3600)
        coordinator._phases = ranks
        coordinator.gather_inventories()
        args = parse(["diagnose", "--topology", "pod.yaml", "--out", "run", "--timeout", "600"])
        with contextlib.redirect_stdout(io.StringIO()):
            args.run(args, coordinator)
        results = {"cpu_s": time.process_time() - began_s, "sent": crowd.sent}
        crowd.send(1, Order(LEAVE, 1))
        Deadline(60).wait_for(control.flushed)
        print(json.dumps(results))
    control.close(0, 60)


def write_pod(folder: Path, size: int) -> None:
    """Write the topology of the modelled ranks, as `pod.yaml`."""
    lines = ("version: 1", "name: pod", f"nodes: n[0-{size // GPUS_PER_NODE - 1}]", "speed: 400G")
    fabric = "fabric: {nodes_per_leaf: 32, spines: 32, routing: adaptive}"
    (folder / "pod.yaml").write_text("\n".join((*lines, f"rails: {list(DGX_RAILS)}", fabric)))


def measure(size: int) -> list[float]:
    """Return a row of the table."""
    with Lab(nodes=2, rails=1, spines=0) as lab:
        folder = lab.folder
        write_pod(folder, size)
        line = [sys.executable, "-m", "benchmarks.rank0_time", "--be-rank", size]
        done = lab.run(line, timeout=3600)
        if done.returncode:
            raise SystemExit(done.stderr)
        results, rounds = json.loads(done.stdout), len(pair_rounds(Path(folder, "run")))
        findings = json.loads(Path(folder, "run/result.json").read_text())["findings"]
    failures = sum(finding["severity"] == "fail" for finding in findings)
    cpu_s = results["cpu_s"]
    return [size, size // 1000, failures, rounds, results["sent"], cpu_s, cpu_s + rounds * RANKS_ROUND_S]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 16384])
    parser.add_argument("--be-rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be_rank:
        return run_rank(args.be_rank)
    print("Real messages, modelled replies. The launcher's and NCCL's own start-up are not included.\n")
    headers = (
        "ranks",
        "slow NICs",
        "failures",
        "rounds",
        "messages sent",
        "rank 0's CPU, s",
        f"with {RANKS_ROUND_S} s a round",
    )
    print(tabulate(map(measure, args.ranks), headers, "github", floatfmt=".1f", intfmt=","))


if __name__ == "__main__":
    main()
