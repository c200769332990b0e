"""Run a nccl-tests binary that the user built, and read its times."""

import subprocess
from collections import defaultdict

ENVIRONMENT = {"NCCL_TESTS_DEVICE": "0", "NCCL_DEBUG": "WARN"}
"""Puts every rank on the one GPU."""


def flags(
    first_bytes: int, last_bytes: int, iters: int, agg_iters: int, graphs: bool, repeats: int
) -> list[str]:
    """Return the flags for a sweep by factors of 4, run `repeats` times."""
    values = {
        "b": first_bytes,
        "e": last_bytes,
        "f": 4,
        "n": iters,
        "m": agg_iters,
        "G": int(graphs),
        "N": repeats,
    }
    return [word for flag, value in values.items() for word in (f"-{flag}", str(value))]


def times_us(done: subprocess.CompletedProcess[str]) -> dict[int, list[float]]:
    """Return, for each size, every out-of-place time for one operation."""
    times = defaultdict(list)
    for row in map(str.split, done.stdout.splitlines()):
        if len(row) >= 13 and row[0].isdecimal():  # size count type redop root time ...
            times[int(row[0])].append(float(row[5]))
    if done.returncode or not times:
        raise SystemExit(f"nccl-tests failed with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return times
