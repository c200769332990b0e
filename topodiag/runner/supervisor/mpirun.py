"""An mpirun or mpiexec line, of Open MPI or MPICH, and how to leave hosts out of it."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from topodiag.textfile import read_text

_HOST_LIST = re.compile(r"--?(H|host|hosts|hostlist)")
_HOST_FILE = re.compile(r"--?(f|hostfile|machinefile|default-hostfile)")
_RANKS = re.compile(r"--?(n|np|c)")
_FIRST_FAILURE = re.compile(r"noticed that process rank \d+ with PID \d+ on node (\S+) exited on signal")


class MpiRun:
    """The words of a launch line, up to the program. Reduced host files are written under `scratch`."""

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

    def roll_call_line(self, host: str) -> list[str]:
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
        """Return where a flag's value stands. A shell between the launcher and topodiag has its own."""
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
