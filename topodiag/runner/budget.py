"""A gate's budget of time, counted from the start of each rank's process.

Every rank keeps it for itself, before it starts MPI, so that the job ends in time whichever of them hangs.
The gate's step plans to be done well before that: see `gate.py`. No heavy library loads here.
"""

import argparse
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from topodiag.control.deadline import exit_now
from topodiag.control.launcher import launcher_rank, launcher_size
from topodiag.control.protocol import Control, abort_after_output
from topodiag.errors import Exit, InputError
from topodiag.runner.sizing import DEFAULT_TIMEOUT_S
from topodiag.units import format_duration, parse_duration

DEFAULT_BUDGET_S = 60.0
_LEAST_BUDGET_S, _MOST_BUDGET_S = 5.0, 86400.0
_DEADLINES_IN_A_BUDGET = 8
"""A dead cable costs two or three."""
_LEAST_TIMEOUT_S = 2.0
_EXIT_S = 1.0
"""For the launcher to end the job."""


def parse_budget(text: str) -> float:
    """Read bare seconds, or a duration such as `2m`."""
    seconds = parse_duration(text)
    if not _LEAST_BUDGET_S <= seconds <= _MOST_BUDGET_S:
        raise InputError(f"a budget is from {_LEAST_BUDGET_S:g} s to a day")
    return seconds


class Budget:
    """The time that a job has. Its moments are on the clock of `time.monotonic`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.began_at = time.monotonic() - _process_age_s()
        self.ends_at = self.began_at + seconds - _EXIT_S
        self.status: int | None = None
        """The job's, once it has been answered."""
        self.control: Control | None = None
        """Set once the ranks have connected."""

    @property
    def left_s(self) -> float:
        """Return the time until the answer is due."""
        return self.ends_at - time.monotonic()

    @property
    def timeout_s(self) -> float:
        """Return the deadline for one phase of a round."""
        return min(max(self.seconds / _DEADLINES_IN_A_BUDGET, _LEAST_TIMEOUT_S), DEFAULT_TIMEOUT_S)

    def enforce(self) -> None:
        """End this process when the time is up, whatever it is doing. Rank 0 goes first."""
        timer = threading.Timer(self.left_s + (_EXIT_S / 2 if launcher_rank() else 0), self._end)
        timer.daemon = True
        timer.start()

    def _end(self) -> None:
        if self.status is not None:
            exit_now(self.status)
        message = f"incomplete: rank 0 had no answer within the budget of {format_duration(self.seconds)}"
        if _is_first_or_last():
            print(f"topodiag: {message}", file=sys.stderr, flush=True)
        if self.control:  # some launchers would wait for ever for a rank that has stopped
            abort_after_output(self.control, Exit.INCOMPLETE)
        exit_now(Exit.INCOMPLETE)


def begin_gate(argv: Sequence[str]) -> Budget:
    """Start a gate's clock, and empty the list of good nodes that an earlier one left.

    That comes before the flags are checked, since a gate that fails on them must not leave the list either.
    """
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    for flag in ("--budget", "--good-nodes", "--b", "--g"):  # so few letters abbreviate other flags too
        parser.add_argument(flag, nargs="?")
    args = parser.parse_known_args(argv)[0]
    if args.good_nodes and _is_first_or_last():
        with suppress(OSError):
            if not holds_other_data(Path(args.good_nodes)):
                os.truncate(args.good_nodes, 0)
    seconds = DEFAULT_BUDGET_S
    with suppress(InputError):
        seconds = parse_budget(args.budget or "")
    budget = Budget(seconds)
    budget.enforce()
    return budget


def holds_other_data(path: Path) -> bool:
    """Tell a file that must not be replaced, such as a topology, a table or notes, from a list of names."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(set(file.read(4096)).intersection(b':{#"\0 \t,;=<('))


def _is_first_or_last() -> bool:
    """Choose two ranks, most likely on two hosts, so that one acts if the other hangs."""
    return launcher_rank() in (0, launcher_size() - 1)


def _process_age_s() -> float:
    """Return how long this process has run: on a shared file system, Python alone can take seconds."""
    try:
        start_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return 0.0
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK"))
