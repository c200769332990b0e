"""Size a 72-hour burn-in of 1,024 GPUs, from synthetic records: python -m benchmarks.burnin_long.

The records come from the flow model, at a round a second, with its outliers. Each is encoded and
decoded as the journal would, and streamed into the analyser; none touches a disk.
"""

import argparse
import resource
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from topodiag.analysis.analyze import analyze
from topodiag.journal.codec import decode, encode
from topodiag.journal.records import End, Key, PairRound, Record, Run, StepEnd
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
        self.rounds = self.samples = self.steps = self.journal_bytes = 0
        self.own_cpu_s = self.mib_half_way = 0.0

    def records(self) -> Iterator[Record]:
        """Yield the run as a journal's reader would."""
        for line in self._lines():
            self.journal_bytes += len(line)
            yield decode(line, self.fabric.n_endpoints)

    def _lines(self) -> Iterator[bytes]:
        launch, rng = self.healthy.launch(command="burnin"), np.random.default_rng(0)
        yield encode(launch)
        while self.rounds < self.seconds:
            began = time.process_time()
            plan = diagnosis_rounds(self.fabric, launch.endpoints, self.steps)
            rounds = run_plan(plan, self.fabric, launch, self._measure, Key(self.steps))
            celsius = dict(enumerate(rng.integers(55, 75, self.fabric.n_endpoints).astype(float).tolist()))
            lines = list(map(encode, (*rounds, StepEnd(self.steps, 0, self.rounds, gpu_celsius=celsius))))
            self.steps += 1
            self.own_cpu_s += time.process_time() - began
            if 2 * self.rounds <= self.seconds:
                self.mib_half_way = peak_mib()
            yield from lines
        yield encode(End(self.rounds))

    def _measure(self, round_: Round, key: Key) -> PairRound:
        record = (self.flapping if key.cycle % 5 == 2 else self.healthy).measure(round_, key, self.rounds)
        self.rounds += 1
        self.samples += len(record.src)
        return replace(record, size_bytes=2**28, paths={PATH: np.arange(len(record.src), dtype=np.int32)})


def main() -> int:
    """Print what was run and what it comes to over 72 hours; return 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=WHOLE_HOURS, help="fewer are extrapolated")
    parser.add_argument("--gpus", type=int, default=1024)
    parser.add_argument("--routing", choices=ROUTINGS, default="adaptive")
    parser.add_argument("--world", choices=WORLDS, default="tight")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    source, began = Source(args), time.process_time()
    result = analyze(Run(source.fabric.topology, source.records))
    cpu_s, mib, scale = time.process_time() - began - source.own_cpu_s, peak_mib(), WHOLE_HOURS / args.hours
    whole_mib = mib + (mib - source.mib_half_way) * 2 * (scale - 1)
    print(f"Synthetic: {args.hours:g} h of {args.gpus:,} GPUs, {args.routing} routing, {args.world} world")
    print(f"{source.steps:,} steps, {source.rounds:,} rounds, {source.samples:,} samples")
    print(f"journal {source.journal_bytes / 1e6:,.0f} MB; decoding and analysis {cpu_s:.0f} CPU s")
    print(f"peak memory {mib:.0f} MiB, model included ({source.mib_half_way:.0f} half way)")
    if scale != 1:
        size = f"journal {source.journal_bytes * scale / 1e9:.2f} GB"
        print(
            f"Extrapolated to {WHOLE_HOURS} h: {size}, {cpu_s * scale / 60:.0f} CPU min, {whole_mib:.0f} MiB"
        )
    for finding in result.findings:
        print(f"{finding.severity} {finding.id}: {finding.evidence[0]}")
    print(*result.notes, sep="\n")
    (put_in,) = source.flapping.faults
    right = [(f.target, f.intermittent) for f in result.findings if f.severity == "fail"] == [
        (put_in.target, True)
    ]
    return int(whole_mib > MOST_GIB * 1024 or not right)


if __name__ == "__main__":
    sys.exit(main())
