"""Size a 72-hour burn-in of 1,024 GPUs, from synthetic records: python -m benchmarks.burnin_long.

The records come from the flow model, at a round a second, with its outliers. They are written to a run
folder, and followed step by step as a job's are. 72 hours need 1 GB of temporary disk.
"""

import argparse
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from topodiag.journal.codec import JOURNAL_FILE
from topodiag.journal.records import End, Key, PairRound, Record, StepEnd
from topodiag.journal.writer import Journal
from topodiag.runner.burnin.follow import Follower
from topodiag.runner.steps import run_plan
from topodiag.schedule.diagnose import diagnosis_rounds
from topodiag.schedule.rounds import Round
from topodiag.simulate.faults import Fault
from topodiag.simulate.network import ROUTINGS
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import WORLDS, Simulator
from topodiag.topology.fabric import Fabric

WHOLE_HOURS = 72
MOST_GIB = 4
MOST_AFTER_S = 60
PATH = "NET/IB/GDRDMA, 8 channels"


def peak_mib() -> float:
    """Return the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Source:
    """Repeated diagnoses of a fabric with one link that is at half rate one cycle in five."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.fabric = Fabric(shape_for(args.gpus, routing=args.routing.removesuffix("-pair")).build())
        self.healthy, self.flapping = (
            Simulator(self.fabric, faults, WORLDS[args.world], args.seed, args.routing)
            for faults in ([], [Fault("endpoint")])
        )
        self.seconds = args.hours * 3600
        self.rounds = self.samples = self.steps = 0

    def parts(self) -> Iterator[list[Record]]:
        """Yield the launch, each step's records, and the end."""
        launch, rng = self.healthy.launch(command="burnin"), np.random.default_rng(0)
        yield [launch]
        while self.rounds < self.seconds:
            plan = diagnosis_rounds(self.fabric, launch.endpoints, self.steps)
            rounds = run_plan(plan, self.fabric, launch, self._measure, Key(self.steps))
            celsius = dict(enumerate(rng.integers(55, 75, self.fabric.n_endpoints).astype(float).tolist()))
            yield [*rounds, StepEnd(self.steps, 0, self.rounds, gpu_celsius=celsius)]
            self.steps += 1
        yield [End(self.rounds)]

    def _measure(self, round_: Round, key: Key) -> PairRound:
        record = (self.flapping if key.cycle % 5 == 2 else self.healthy).measure(round_, key, self.rounds)
        self.rounds += 1
        self.samples += len(record.src)
        return replace(record, size_bytes=2**28, paths={PATH: np.arange(len(record.src), dtype=np.int32)})


def status_s(folder: Path) -> float:
    """Return the wall time of `topodiag status`, imports included."""
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "topodiag", "status", folder], check=True, capture_output=True)
    return time.monotonic() - began


def main() -> int:
    """Print what was run and what it took; return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=WHOLE_HOURS)
    parser.add_argument("--gpus", type=int, default=1024)
    parser.add_argument("--routing", choices=ROUTINGS, default="adaptive")
    parser.add_argument("--world", choices=WORLDS, default="tight")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    source, following_s = Source(args), 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        follower = Follower(folder)
        with Journal.create(folder, source.fabric.topology) as journal:
            for records in source.parts():
                if isinstance(records[0], End):
                    follower.so_far()
                    running_s = status_s(folder)
                for record in records:
                    journal.append(record, sync=False)
                began = time.process_time()
                follower.advance(math.inf)
                following_s += time.process_time() - began
        began = time.monotonic()
        result = follower.result()
        after_s, ended_s = time.monotonic() - began, status_s(folder)
        journal_bytes = (folder / JOURNAL_FILE).stat().st_size
    print(f"Synthetic: {args.hours:g} h of {args.gpus:,} GPUs, {args.routing} routing, {args.world} world")
    print(f"{source.steps:,} steps, {source.rounds:,} rounds, {source.samples:,} samples")
    print(f"journal {journal_bytes / 1e6:,.0f} MB; peak memory {peak_mib():.0f} MiB, model included")
    print(f"analysis during the run: {following_s:.0f} CPU s, {following_s / source.seconds:.2%} of its time")
    print(f"verdict {after_s:.1f} s after the end; status {running_s:.1f} s before it, {ended_s:.1f} s after")
    for finding in result.findings:
        print(f"{finding.severity} {finding.id}: {finding.evidence[0]}")
    print(*result.notes, sep="\n")
    (put_in,) = source.flapping.faults
    right = [(f.target, f.intermittent) for f in result.findings if f.severity == "fail"] == [
        (put_in.target, True)
    ]
    return int(peak_mib() > MOST_GIB * 1024 or after_s > MOST_AFTER_S or not right)


if __name__ == "__main__":
    sys.exit(main())
