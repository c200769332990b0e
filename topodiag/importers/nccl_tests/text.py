"""Find the runs in what nccl-tests printed, among launchers' prefixes and other programs' lines."""

import re
from collections.abc import Mapping
from enum import IntEnum
from itertools import pairwise
from pathlib import Path

from topodiag.errors import InputError
from topodiag.importers.nccl_tests.table import LEADING_FIGURE, Columns, OpenRow
from topodiag.importers.nccl_tests.trial import FabricState, Trial, version_of
from topodiag.probe.nccl.log import SPEAKER, split_nccl_log

_LONGEST_LINE = 2048
_MOST_GPUS = 16


class _Stage(IntEnum):
    """The parts of a run's output, in order. A step back starts another run."""

    NOTHING = 0
    VERSION = 1
    PROGRAM = 2
    SETTINGS = 3
    DEVICES = 4
    RANKS = 5
    HEADER = 6
    ROWS = 7
    FOOTER = 8


_VERSION = re.compile(r"nccl-tests version \S+(?: nccl-headers=\d+ nccl-library=(\d{1,9}))?")
_NCCL_VERSION = re.compile(r"NCCL version (\d{1,4}\.\d{1,4}\.\d{1,4})")
_PROGRAM = re.compile(r"Collective test starting: (\S+)")
_SETTINGS = re.compile(
    r"nThread \d+ nGpus \d+ minBytes \d+ maxBytes (\d{1,18})(?: step: (\d{1,18})\((\w+)\))?"
)
_REDUCED = re.compile(r"Reducing maxBytes to (\d{1,18})")
_RANK = re.compile(
    r"#\s*Rank\s+(?P<rank>\d{1,9})\s+(?:Group\s+(?P<group>-?\d{1,10})\s+)?(?:Pid\s+(?P<pid>\d{1,10})\s+)?"
    r"on\s+(?P<host>[^\s/]{1,255})\s+device\s"
)
_FABRIC = re.compile(r"MNNVL busId (\w++) fabric UUID ([0-9a-f.]++) cliqueId \w++ state (\d) ")
_FOOTER = re.compile(r"Out of bounds values\s*:\s*(\d{1,18})")
_LAST_WORDS = re.compile(r"Avg bus bandwidth|Collective test concluded")
_ERROR = re.compile(
    r"Test (?:NCCL failure|CUDA failure|failure|timeout)|(?:NCCL|Cuda) failure \S+:\d"
    r"|exited on signal|Segmentation fault"
)
# Open MPI's tags, which are not always followed by a space, and may fall inside a line.
_TAG = re.compile(r"\[[\w@.-]+,\d+\](?:\[[^\[\]]*\])?<std(?:out|err)>:")


def read_trials(text: str, file: Path) -> list[Trial]:
    """Return a file's runs. NCCL's log alone gives one without rows, and any other file none."""
    reader = _Reader(file)
    for number, line in enumerate(text.split("\n"), 1):
        reader.read(_TAG.sub(" ", line[:_LONGEST_LINE]) if "<std" in line else line[:_LONGEST_LINE], number)
    return reader.finish()


def _hosts(ranks: Mapping[int, str]) -> list[str]:
    """Return each rank's host. People shorten the list, and what is left of it must not pass for a pair."""
    hosts: list[str] = []
    for before, rank in pairwise([-1, *sorted(ranks)]):
        within_host = ranks.get(before) == ranks[rank] and rank - before < _MOST_GPUS
        hosts += [ranks[rank]] * (rank - before if within_host else 1)
    return hosts if len(hosts) > max(ranks, default=0) or len(set(hosts)) > 2 else []


class _Reader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._trials: list[Trial] = []
        self._number = 0
        self._begin()

    def _begin(self) -> None:
        self._trial = Trial(self._file)
        self._stage = _Stage.NOTHING
        self._ranks: dict[int, str] = {}
        self._hosts: set[str] = set()
        self._columns: Columns | None = None
        self._rows: list[OpenRow] = []
        self._max_bytes, self._factor, self._increment = 0, 1, 0
        self._nccl_lines: list[str] = []

    def finish(self) -> list[Trial]:
        self._end()
        return self._trials

    def _end(self) -> None:
        trial = self._trial
        trial.hosts = _hosts(self._ranks)
        trial.nccl_logs = split_nccl_log("\n".join(self._nccl_lines))
        trial.rows = [row.close(self._columns) for row in self._rows]
        if self._rows and self._rows[-1].is_whole(self._columns) and not trial.error:
            # People leave the footer out when they paste, and a job can be killed while it tidies up.
            next_bytes = trial.rows[-1].size_bytes * self._factor + self._increment
            trial.finished |= 0 < self._max_bytes < next_bytes
        if self._stage or trial.nccl_logs or trial.error:
            self._trials.append(trial)

    def _reach(self, stage: _Stage, repeats: bool = False) -> Trial:
        """Move on to a stage, of this run or else of the next."""
        if stage < self._stage or (stage == self._stage and not repeats):
            if stage >= _Stage.ROWS and any(trial.died for trial in self._trials[-100:]):
                problem = "several runs wrote to this file at once, so their rows cannot be told apart"
                remedy = "give each run a file of its own; if this was one job, build nccl-tests with MPI=1"
                raise InputError(problem, remedy, self._file, self._number)
            self._end()
            self._begin()
        self._stage = stage
        self._trial.line = self._trial.line or self._number
        self._trial.excerpt &= stage > _Stage.RANKS
        return self._trial

    def read(self, line: str, number: int) -> None:
        self._number = number
        if " NCCL INFO " in line or " NCCL WARN " in line or "NCCL version" in line:
            line = self._take_nccl_line(line)
        line = self._take_error(line)
        if self._read_preamble(line):
            return
        if "busbw" in line and (columns := Columns.of_header(line)):
            self._reach(_Stage.HEADER)
            self._columns = columns
        elif row := OpenRow.of_line(line):
            self._reach(_Stage.ROWS, repeats=True)
            self._rows.append(row)
        elif found := _FOOTER.search(line):
            trial = self._reach(_Stage.FOOTER)
            trial.finished, trial.failed_check = True, int(found[1]) > 0
        elif self._stage == _Stage.ROWS and _LAST_WORDS.search(line):
            self._reach(_Stage.FOOTER).finished = True
        elif self._stage == _Stage.ROWS and not self._rows[-1].is_whole(self._columns):
            self._rows[-1].go_on(line)

    def _read_preamble(self, line: str) -> bool:
        if found := _RANK.search(line):
            trial = self._reach(_Stage.RANKS, repeats=int(found["rank"]) not in self._ranks)
            self._ranks[int(found["rank"])] = found["host"]
            self._hosts.add(found["host"].partition(".")[0])
            trial.gpu = trial.gpu or line[found.end() :].rpartition("]")[2].strip()
            trial.groups.add(int(found["group"] or 0))
            trial.processes.add((found["host"], int(found["pid"] or 0)))
        elif found := _VERSION.search(line):
            self._reach(_Stage.VERSION).nccl_version = version_of(int(found[1])) if found[1] else None
        elif found := _PROGRAM.search(line):
            self._reach(_Stage.PROGRAM).program = found[1]
        elif found := _SETTINGS.search(line):
            self._reach(_Stage.SETTINGS)
            self._max_bytes, step = int(found[1]), int(found[2] or 1)
            self._factor, self._increment = (step, 0) if found[3] == "factor" else (1, step)
        elif found := _REDUCED.search(line):
            self._max_bytes = int(found[1])
        elif "# Using devices" in line:
            self._reach(_Stage.DEVICES)
        else:
            return False
        return True

    def _take_nccl_line(self, line: str) -> str:
        """Keep NCCL's part of a line, and return the piece of a row that may stand before it."""
        speaker = SPEAKER.search(line)
        cut = speaker.start() if speaker else line.find("NCCL ")
        if speaker and line[:cut].strip():
            cut += self._glued(line[cut - 2 : cut], speaker["host"])
        self._nccl_lines.append(line[cut:])
        if speaker and (gpu := _FABRIC.search(line)):
            host = line[cut : speaker.end("host")]
            self._trial.fabric_states.append(FabricState(host, gpu[1], bool(gpu[2].strip("0.")), int(gpu[3])))
        if version := _NCCL_VERSION.search(line):  # all that NCCL_DEBUG=VERSION prints
            self._trial.nccl_version = self._trial.nccl_version or version[1]
        return line[:cut]

    def _take_error(self, line: str) -> str:
        """Keep the first error, and return the piece of a row that may stand before it."""
        found = _ERROR.search(line)
        if not found:
            return line
        *before, speaker = line[: found.start()].split() or [""]
        speaker = speaker if speaker.endswith(":") else ""
        self._trial.error = self._trial.error or f"{speaker} {line[found.start() :]}".strip()[:300]
        return " ".join(before)

    def _glued(self, before: str, word: str) -> int:
        """Return the length of the row's last figure, in a word where a host's name follows it unspaced."""
        for cut in range(min(len(word), 16)):
            if word[cut:] in self._hosts:
                return cut
        if before == "N/":
            return 1
        figure = LEADING_FIGURE.match(word)
        return figure.end() if figure and word[figure.end() :][:1].isalpha() else 0
