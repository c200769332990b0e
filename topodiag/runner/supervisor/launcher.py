"""What the supervisor needs of a launcher, and the roll call that it holds through one."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

_AT_ONCE = 32
_TIME_TO_END_S = 5.0
ROLL_CALL = ("uname", "-n")


class Launcher(Protocol):
    """A launch line that can be held to some of its hosts."""

    hosts: Sequence[str]
    """As the launcher calls them. There are none if the line does not say."""

    def line(self, hosts: Sequence[str]) -> list[str]:
        """Return the words that start a job's ranks on these hosts."""

    def roll_call_line(self, host: str) -> list[str]:
        """Return the words that start one process on a host."""

    def first_failure(self, output: Sequence[str]) -> list[str]:
        """Return the hosts on which, by the launcher's own output, the job began to fail."""


@dataclass(frozen=True)
class RollCall:
    """The hosts that answered, each with its own name, and what the launcher said of the rest."""

    present: dict[str, str]
    absent: dict[str, str]


def call_the_roll(launcher: Launcher, hosts: Sequence[str], timeout_s: float) -> RollCall:
    """Start a trivial command on each host, and try once more where that fails."""

    def ask(host: str) -> tuple[bool, str]:
        answered, said = _ask(launcher.roll_call_line(host), timeout_s)
        return (answered, said) if answered else _ask(launcher.roll_call_line(host), timeout_s)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = dict(zip(hosts, pool.map(ask, hosts), strict=True))
    return RollCall(
        {host: said for host, (answered, said) in answers.items() if answered},
        {host: said for host, (answered, said) in answers.items() if not answered},
    )


def start(words: Sequence[str], **streams: Any) -> subprocess.Popen[str]:
    """Start a launcher in a session of its own, so that Ctrl-C reaches only the supervisor."""
    return subprocess.Popen(
        words, stdin=subprocess.DEVNULL, text=True, errors="replace", start_new_session=True, **streams
    )


def end(process: subprocess.Popen[str]) -> None:
    """Ask a launcher to end its job, and kill it if it does not."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_TIME_TO_END_S)


def _ask(words: Sequence[str], timeout_s: float) -> tuple[bool, str]:
    process = start([*words, *ROLL_CALL], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        out, errors = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        end(process)
        return False, f"no answer in {timeout_s:g} s"
    if process.returncode == 0 and (names := re.findall(r"[\w.-]+", out)):
        return True, names[-1]
    complaint = next((line for line in errors.splitlines() if re.search(r"\w", line)), "")
    return False, complaint.strip() or f"status {process.returncode}"
