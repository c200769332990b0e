"""The time and peak memory of every command that needs no launcher, and of the Python API.

    python -m benchmarks.commands [--gpus 128 1024 10240] [--repeats 3] [--only WORD]

Each runs in a process of its own, on simulated runs, so its imports count. Times are CPU seconds, the best of
the repeats. The exit status is 1 if any grows faster than the cluster between the last two sizes.
`--fault cable` makes forwarding tables, with a row for each switch and endpoint, which do grow faster.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

SLACK = 1.2
INPUTS = (
    "simulate --gpus {gpus} --fault nic --fault uplinks --out A",
    "simulate --gpus {gpus} --out B",
)
COMMANDS = (
    "diagnose --help",
    "simulate --gpus {gpus} --fault nic",
    "simulate --gpus {gpus} --fault cable",
    "status A",
    "analyze A",
    "analyze A --json",
    "analyze A --baseline B",
    "compare A B",
    *(f"report A --format {name}" for name in ("html", "markdown", "csv", "junit", "prometheus", "graphml")),
    "report A --format html --redact",
    "report A B --spec acceptance -o signoff",
    "history A B",
    "plan diagnose --topology A/topology.yaml",
    "plan retest A",
    "topology show A/topology.yaml",
    "topology import A/topology.yaml",
    "topology audit A/topology.yaml --against B/topology.yaml",
)
CALLS = (
    "load_topology('A/topology.yaml')",
    "to_dict(analyze('A'))",
    "to_graph(analyze('A'))",
    "render_report('A')",
)
_VERDICTS = (0, 1, 3)


def cost(words: list[str], folder: Path) -> tuple[float, float]:
    """Run Python with some arguments; return its CPU seconds and its peak MB."""
    with tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(
            [sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL, stderr=errors
        )
        _, ending, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(ending)
        errors.seek(0)
        said = errors.read()
    if child.returncode not in _VERDICTS or "Traceback" in said:
        raise SystemExit(f"{' '.join(words)} ended with status {child.returncode}:\n{said}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def arguments(line: str, gpus: int) -> list[str]:
    """Return Python's arguments for a command or a call."""
    if line in CALLS:
        return ["-c", f"from topodiag import *; {line}"]
    return ["-m", "topodiag", *line.format(gpus=gpus).split()]


def main() -> int:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[128, 1024, 10240])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", metavar="WORD", help="time only the lines that hold it")
    args = parser.parse_args()
    costs: dict[str, list[tuple[float, float]]] = {line: [] for line in COMMANDS + CALLS if args.only in line}
    for gpus in args.gpus:
        with tempfile.TemporaryDirectory() as scratch:
            for line in INPUTS:
                cost(arguments(line, gpus), Path(scratch))
            for line, own in costs.items():
                own.append(min(cost(arguments(line, gpus), Path(scratch)) for _ in range(args.repeats)))
    rows = [[line.format(gpus="N"), *(s for s, _ in own), round(own[-1][1])] for line, own in costs.items()]
    headers = ["", *(f"{gpus:,} GPUs, s" for gpus in args.gpus), f"MB at {args.gpus[-1]:,}"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))
    if len(args.gpus) < 2:
        return 0
    most = SLACK * args.gpus[-1] / args.gpus[-2]
    return int(any(own[-1][0] > most * own[-2][0] for own in costs.values()))


if __name__ == "__main__":
    sys.exit(main())
