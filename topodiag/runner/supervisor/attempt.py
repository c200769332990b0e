"""Run one job to its end, and see that it has one: a launcher may wait for ever on a dead node."""

import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from topodiag.control.deadline import Deadline
from topodiag.journal.heartbeat import JOB, LATE_S, read_heartbeat
from topodiag.runner.deadlines import order_timeout_s
from topodiag.runner.supervisor import launcher

_LOOK_S = 0.25
_TIME_TO_LEAVE_S = 10.0
_MOST_LINES = 5_000


@dataclass(frozen=True)
class Ending:
    """How a job ended."""

    status: int | None
    """The launcher's; None if the supervisor had to end it."""
    output: Sequence[str]
    """Its last lines."""
    rank_0_stopped: bool = False


def run_attempt(
    words: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    timeouts_s: tuple[float, float],
    must_stop: Callable[[], bool],
) -> Ending:
    """Run a launch line, with its output on standard error. The timeouts are start-up's and a phase's."""
    startup_s, phase_s = timeouts_s
    (folder / JOB).unlink(missing_ok=True)
    process = launcher.start(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output: deque[str] = deque(maxlen=_MOST_LINES)
    echo = threading.Thread(target=_echo, args=(process.stdout, output), daemon=True)
    echo.start()
    # Each limit lets the job's own deadlines come first, since those can name a host.
    silence, began, stopped = Deadline(4 * startup_s + LATE_S), False, False
    while process.poll() is None and not must_stop():
        heartbeat = read_heartbeat(folder, JOB)
        if heartbeat and not heartbeat.late:
            silence, began = Deadline(order_timeout_s(phase_s) + LATE_S), True
        elif began and not (folder / JOB).exists():  # rank 0 is done
            silence.seconds = min(silence.seconds, _TIME_TO_LEAVE_S)
        if silence.passed():
            stopped = began and (folder / JOB).exists()
            break
        time.sleep(_LOOK_S)
    status = process.poll()
    launcher.end(process)
    echo.join(1.0)  # what the launcher left behind may keep the pipe open
    return Ending(status, tuple(output.copy()), stopped)


def _echo(stream: IO[str], kept: deque[str]) -> None:
    with stream:
        for line in stream:
            kept.append(line)
            with suppress(OSError):  # a job must not hang because its terminal has gone
                print(line, end="", file=sys.stderr, flush=True)
