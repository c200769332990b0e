"""Time the readers of other tools' measurements as their input grows tenfold.

Run it as: python -m benchmarks.measurements
"""

import argparse
import gc
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tabulate import tabulate

from tests.importers.outputs import json_log, measurement_csv, nccl_lines, text_log
from topodiag.analysis.analyze import analyze
from topodiag.errors import InputError
from topodiag.importers.measurements import load_run

MOST_GROWTH = 12
_SWEEP = tuple(2**power for power in range(20, 34))


def _ring(n: int) -> list[tuple[str, str]]:
    """Return n pairs, in which each host has four partners."""
    return [(f"gpu{i // 2}", f"gpu{(i // 2 + 1 + i % 2) % (n // 2)}") for i in range(n)]


def _one_large_job(n: int) -> list[str]:
    hosts = [f"gpu{i}" for i in range(n)]
    return [text_log(hosts, 48, "all_reduce", nccl=nccl_lines(hosts))]


# Each gives the files for a scale of 1 or 10.
INPUTS: dict[str, Callable[[int], list[str]]] = {
    "CSV, more endpoints": lambda k: [measurement_csv(400 * k, rounds=12)],
    "CSV, more rounds": lambda k: [measurement_csv(256, rounds=15 * k)],
    "text, a file a pair": lambda k: [text_log(pair, 48, sizes=_SWEEP) for pair in _ring(100 * k)],
    "text, pairs in one file": lambda k: ["".join(text_log(p, 48, sizes=_SWEEP) for p in _ring(100 * k))],
    "JSON, a file a pair": lambda k: [json_log(pair, 48, sizes=_SWEEP) for pair in _ring(100 * k)],
    "text with NCCL's lines": lambda k: _one_large_job(500 * k),
    "no log: long lines of digits": lambda k: [("1 " * 1000 + "\n") * 200 * k],
}


def seconds(folder: Path) -> tuple[float, float]:
    """Return the CPU time to read a folder, and then to analyse it."""
    gc.collect()
    start, run = time.process_time(), None
    with suppress(InputError):
        run = load_run([folder])
    read = time.process_time()
    if run:
        analyze(run)
    return read - start, time.process_time() - read


def measure(make: Callable[[int], list[str]], repeats: int) -> list[list[float]]:
    """Return the input's MB and the least times of several, at both scales."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        sizes = [
            sum(Path(folder, f"{i}.txt").write_text(text) for i, text in enumerate(make(scale))) / 1e6
            for folder, scale in ((small, 1), (large, 10))
        ]
        # In turns, so that a busy moment on the machine does not fall on one scale alone.
        times = [[seconds(Path(small)), seconds(Path(large))] for _ in range(repeats)]
    return [[sizes[i], *(min(turn[i][stage] for turn in times) for stage in (0, 1))] for i in (0, 1)]


def main() -> int:
    """Print the table; return 1 if reading grows too fast."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.measurements", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    rows, growths = [], []
    for name, make in INPUTS.items():
        small, large = measure(make, repeats)
        growths.append(large[1] / small[1])
        rows.append([name, *large[:2], growths[-1], large[2], sum(large[1:]) / sum(small[1:])])
    headings = ["input", "MB at 10x", "read, s", "growth", "analysis, s", "growth of both"]
    print(tabulate(rows, headings, "github", floatfmt=".2f"))
    return int(max(growths) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
