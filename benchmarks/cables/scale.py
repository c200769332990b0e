"""Time `plan diagnose --routes` on a large fat tree: python -m benchmarks.cables.scale.

The tables are the simulator's, written out as `dump_fts` prints them. They take 2.6 GB of scratch space.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from topodiag.simulate.shapes import shape_for
from topodiag.simulate.tables import dump_fts, make_tables, with_port_numbers
from topodiag.topology.fabric import Fabric
from topodiag.topology.write import dump_topology

MOST_SECONDS, MOST_GIB = 60, 4


def write_inputs(gpus: int, wiring: Path, dump: Path) -> int:
    """Write a topology and its tables, and return the number of switches."""
    topology = with_port_numbers(shape_for(gpus, routing="static").build())
    wiring.write_text(dump_topology(topology))
    with dump.open("w") as file:
        file.writelines(
            dump_fts(make_tables(Fabric(topology), np.ones(len(topology.cables), bool)), topology)
        )
    return len(topology.switches)


def main() -> int:
    """Print the results; return 1 if the tables were not used or a target is missed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cables.scale", description=__doc__)
    parser.add_argument("--gpus", type=int, default=16_384)
    gpus = parser.parse_args().gpus
    with tempfile.TemporaryDirectory() as scratch:
        wiring, dump, said = (Path(scratch, name) for name in ("pod.yaml", "dump_fts.txt", "stderr"))
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's
            switches = pool.submit(write_inputs, gpus, wiring, dump).result()
        line = [sys.executable, "-m", "topodiag", "plan", "diagnose", "--topology", wiring, "--routes", dump]
        began = time.monotonic()
        with said.open("w") as stderr:
            _, status, usage = os.wait4(
                subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=stderr).pid, 0
            )
        seconds, gib = time.monotonic() - began, usage.ru_maxrss / 2**20
        if status or "set aside" in said.read_text():
            print(said.read_text(), file=sys.stderr)
            return 1
        print(
            f"{gpus:,} endpoints, {switches:,} switches, {dump.stat().st_size / 1e9:.2f} GB of tables: "
            f"{seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU time), {gib:.2f} GiB"
        )
    return 0 if seconds <= MOST_SECONDS and gib <= MOST_GIB else 1


if __name__ == "__main__":
    sys.exit(main())
