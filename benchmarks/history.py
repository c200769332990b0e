"""Time `topodiag history` on a year of simulated nightly diagnoses: unseen, seen, and with one more night.

    python benchmarks/history.py [--gpus 1024] [--nights 365] [--world rough] [--folder DIR]

Every 40 nights a NIC is slow for three, and a last one is never repaired. It fails if the seen runs take over
10 s, or if any part but that NIC has failed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from topodiag.journal.writer import save_run
from topodiag.runner.steps import simulate_diagnosis
from topodiag.simulate.faults import parse_fault
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import WORLDS, Simulator
from topodiag.topology.fabric import Fabric

MOST_S = 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1024)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--world", choices=WORLDS, default="rough")
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    args = parser.parse_args()
    fabric, now = Fabric(shape_for(args.gpus).build()), time.time()
    labels = fabric.topology.labels

    def store(folder: Path, night: int) -> None:
        slow = [labels[night // 40]] if night % 40 in (10, 11, 12) and night < args.nights - 2 else []
        slow += [labels[-1]] if night > args.nights - 20 else []
        faults = [parse_fault(f"endpoint:{label}=50%") for label in slow]
        simulator = Simulator(fabric, faults, WORLDS[args.world], night)
        run = simulate_diagnosis(simulator, seed=night, time=now - (args.nights - night) * 86400)
        save_run(run, folder / f"{night:04}")

    def timed(folder: Path, what: str) -> tuple[float, list[str]]:
        began = time.perf_counter()
        line = [sys.executable, "-m", "topodiag", "history", folder, "--json"]
        parts = json.loads(subprocess.run(line, check=True, capture_output=True).stdout)["parts"]
        seconds = time.perf_counter() - began
        failed = [part["id"] for part in parts if part["status"] == "failed"]
        print(f"{what}: {seconds:.1f} s; of {len(parts):,} parts these have failed: {failed}", flush=True)
        return seconds, failed

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        for night in range(args.nights):
            store(folder, night)
        timed(folder, f"{args.nights} runs of {args.gpus:,} GPUs, unseen")
        seconds, failed = timed(folder, "seen")
        store(folder, args.nights)
        timed(folder, "with one more night")
    return int(seconds > MOST_S or failed != [f"endpoint:{labels[-1]}"])


if __name__ == "__main__":
    sys.exit(main())
