"""Start jobs from outside them, on some of the hosts of the user's launch line.

`Launcher` is what the supervisor needs of such a line: `MpiRun` here, or `slurm.Srun`. `run_attempt` runs one
job and sees that it ends, since a launcher may wait for ever on a dead node.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from topodiag.control.deadline import Deadline
from topodiag.journal.heartbeat import JOB, LATE_S, read_heartbeat
from topodiag.runner.sizing import order_timeout_s
from topodiag.textfile import read_text

_AT_ONCE = 32
_TIME_TO_END_S = 5.0
_PING = ("uname", "-n")

_HOST_LIST = re.compile(r"--?(H|host|hosts|hostlist)")
_HOST_FILE = re.compile(r"--?(f|hostfile|machinefile|default-hostfile)")
_RANKS = re.compile(r"--?(n|np|c)")
_FIRST_FAILURE = re.compile(r"noticed that process rank \d+ with PID \d+ on node (\S+) exited on signal")

_LOOK_S = 0.25
_TIME_TO_LEAVE_S = 10.0
_MOST_LINES = 5_000


class Launcher(Protocol):
    """A launch line that can be held to some of its hosts."""

    hosts: Sequence[str]
    """As the launcher calls them. There are none if the line does not say."""

    def line(self, hosts: Sequence[str]) -> list[str]:
        """Return the words that start a job's ranks on these hosts."""

    def one_task_line(self, host: str) -> list[str]:
        """Return the words that start one process on a host."""

    def first_failure(self, output: Sequence[str]) -> list[str]:
        """Return the hosts on which, by the launcher's own output, the job began to fail."""


class MpiRun:
    """An mpirun or mpiexec line of Open MPI or MPICH, up to the program. Host files go under `scratch`."""

    def __init__(self, words: Sequence[str], scratch: Path) -> None:
        self._words = [part for word in words for part in _flag_and_value(word)]
        self._scratch = scratch
        self._list_at, self._file_at, self._ranks_at = map(self._value_of, (_HOST_LIST, _HOST_FILE, _RANKS))
        self._listed = self._words[self._list_at].split(",") if self._list_at else []
        text = read_text(Path(self._words[self._file_at])) if self._file_at else ""
        self._filed = [entry for line in text.splitlines() if (entry := line.partition("#")[0].strip())]
        self._slots = Counter[str]()
        for entry in self._listed or self._filed:  # with both, Open MPI takes the list from among the file
            count = re.search(r"(?::|\s(?:slots|count|cpu)\s*=\s*)(\d+)", entry)
            self._slots[_host(entry)] += int(count[1]) if count else 1
        self.hosts: Sequence[str] = list(self._slots)

    def line(self, hosts: Sequence[str]) -> list[str]:
        """Return the line for some of its hosts, each with as many ranks as before."""
        if len(hosts) == len(self.hosts):
            return list(self._words)
        words = self._only(hosts)
        if self._ranks_at and words[self._ranks_at].isdecimal():
            kept = sum(self._slots[host] for host in hosts)
            words[self._ranks_at] = str(int(words[self._ranks_at]) * kept // max(self._slots.total(), 1))
        return words

    def one_task_line(self, host: str) -> list[str]:
        """Return the line for one host, with the same way of reaching it."""
        words = self._only([host])
        if self._ranks_at:
            words[self._ranks_at] = "1"
        return words

    def first_failure(self, output: Sequence[str]) -> list[str]:
        """Return the host that Open MPI names. MPICH also names ranks that it has killed itself."""
        found = _FIRST_FAILURE.search(" ".join(" ".join(output).split()))
        return [found[1]] if found else []

    def _value_of(self, flag: re.Pattern[str]) -> int | None:
        """Return where a flag's value is. A shell between the launcher and topodiag has its own."""
        for place, word in enumerate(self._words[:-1]):
            if Path(word).name in ("sh", "bash"):
                break
            if flag.fullmatch(word):
                return place + 1
        return None

    def _only(self, hosts: Sequence[str]) -> list[str]:
        words, kept = list(self._words), set(hosts)
        if self._list_at:
            words[self._list_at] = ",".join(entry for entry in self._listed if _host(entry) in kept)
        if self._file_at:
            with tempfile.NamedTemporaryFile("w", dir=self._scratch, prefix="hosts", delete=False) as file:
                file.writelines(f"{entry}\n" for entry in self._filed if _host(entry) in kept)
            words[self._file_at] = file.name
        return words


def _host(entry: str) -> str:
    return re.split(r"[:\s]", entry.strip())[0]


def _flag_and_value(word: str) -> list[str]:
    flag, equals, value = word.partition("=")
    ours = any(pattern.fullmatch(flag) for pattern in (_HOST_LIST, _HOST_FILE, _RANKS))
    return [flag, value] if equals and ours else [word]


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
    process = start_launcher(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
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
    end_launcher(process)
    echo.join(1.0)  # what the launcher left behind may keep the pipe open
    return Ending(status, tuple(output.copy()), stopped)


def _echo(stream: IO[str], kept: deque[str]) -> None:
    with stream:
        for line in stream:
            kept.append(line)
            print(line, end="", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class PingResult:
    """The hosts that answered, each with its own name, and what the launcher said of the rest."""

    present: dict[str, str]
    absent: dict[str, str]


def ping_hosts(launcher: Launcher, hosts: Sequence[str], timeout_s: float) -> PingResult:
    """Start a trivial command on each host, and try once more where that fails."""

    def ask(host: str) -> tuple[bool, str]:
        answered, said = _ping(launcher.one_task_line(host), timeout_s)
        return (answered, said) if answered else _ping(launcher.one_task_line(host), timeout_s)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = dict(zip(hosts, pool.map(ask, hosts), strict=True))
    return PingResult(
        {host: said for host, (answered, said) in answers.items() if answered},
        {host: said for host, (answered, said) in answers.items() if not answered},
    )


def _ping(words: Sequence[str], timeout_s: float) -> tuple[bool, str]:
    process = start_launcher([*words, *_PING], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        out, errors = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        end_launcher(process)
        return False, f"no answer in {timeout_s:g} s"
    if process.returncode == 0 and (names := re.findall(r"[\w.-]+", out)):
        return True, names[-1]
    complaint = next((line for line in errors.splitlines() if re.search(r"\w", line)), "")
    return False, complaint.strip() or f"status {process.returncode}"


def start_launcher(words: Sequence[str], **streams: Any) -> subprocess.Popen[str]:
    """Start a launcher in a session of its own, so that Ctrl-C reaches only the supervisor."""
    return subprocess.Popen(
        words, stdin=subprocess.DEVNULL, text=True, errors="replace", start_new_session=True, **streams
    )


def end_launcher(process: subprocess.Popen[str]) -> None:
    """Ask a launcher to end its job, and kill it if it does not."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_TIME_TO_END_S)
