"""Read what nccl-tests writes, as text or with `-J`, into a `Trial` for each run of a program.

The text may lie among launchers' prefixes and other programs' lines, and its columns differ by version,
program and flags. A run that died leaves its last row, or its JSON, unfinished.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path, PurePosixPath
from statistics import median
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from topodiag.errors import InputError
from topodiag.probe.nccl_log import SPEAKER, NcclLog, split_nccl_log

ELEMENT_BYTES = {
    **dict.fromkeys(("char", "int8", "uint8", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int", "int32", "uint32", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}

_LONGEST_LINE = 2048
_MOST_GPUS = 16

_FROM_NCCL = re.compile(r" NCCL (?:INFO|ATTN|WARN) |NCCL version")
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
_RACK_SCALE_GPU = re.compile(r"\bG[BH]\d00")
_FOOTER = re.compile(r"Out of bounds values\s*:\s*(\d{1,18})")
_LAST_WORDS = re.compile(r"Avg bus bandwidth|Collective test concluded")
_ERROR = re.compile(
    r"Test (?:NCCL failure|CUDA failure|failure|timeout)|(?:NCCL|Cuda) failure \S+:\d"
    r"|exited on signal|Segmentation fault"
)
# Open MPI's tags, which are not always followed by a space, and may fall inside a line.
_TAG = re.compile(r"\[[\w@.-]+,\d+\](?:\[[^\[\]]*\])?<std(?:out|err)>:")

_NUMBER_TEXT = r"N/A|-?(?:\d{1,15}(?:\.\d{1,9})?(?:e[+-]\d\d)?|inf|nan)"
_is_number = re.compile(_NUMBER_TEXT, re.ASCII).fullmatch
_LEADING_NUMBER = re.compile(_NUMBER_TEXT, re.ASCII)
_ROW = re.compile(
    rf"(?<![\w.])(\d{{1,15}})\s+(\d{{1,15}})\s+({'|'.join(ELEMENT_BYTES)})\b"
    r"(?:\s+(sum|prod|max|min|avg|mulsum|none)\b)?",
    re.ASCII,
)
_HEADER = re.compile(r"(?<!\w)(size\s+count|bytes\s+N)\s+type\s(.*busbw.*)")
_CHECKS = ("#wrong", "error", "res")

_SIGNS = (("devices", "bus_bw"), ("devices", "nccl_version"), ("start_time", "args", "env"))
"""Keys that mark such a file. A run that died early has written only the last."""
_BETWEEN = re.compile(r"[\s,:]*")
_BARE_INFINITY = re.compile(r'(?<=":)-?inf\b')
_DECODER = json.JSONDecoder()

_Number = Annotated[float, Field(ge=0, le=1e18)] | Literal["nan"]
_Count = Annotated[int, Field(ge=0, le=10**18)]


class Timing(NamedTuple):
    """The numbers of one size, in place or out of place."""

    time_us: float
    algbw: float
    busbw: float
    wrong: int | None
    """None where the program did not count wrong elements."""


class Row(NamedTuple):
    """One line of results. A run that died may end in a row with a timing missing."""

    size_bytes: int
    elements: int
    dtype: str
    redop: str | None
    root: int | None
    out_of_place: Timing | None
    in_place: Timing | None

    @property
    def timings(self) -> list[Timing]:
        """Return those that the row has, out of place first."""
        return [timing for timing in (self.out_of_place, self.in_place) if timing]


class FabricState(NamedTuple):
    """How far one GPU has come in joining its NVLink fabric, as NCCL logs it."""

    host: str
    bus_id: str
    has_uuid: bool
    """False too on the many hosts whose NVLink joins only their own GPUs."""
    state: int

    @property
    def completed(self) -> bool:
        """Tell whether it is neither of NVML's states `not started` and `in progress`."""
        return self.state not in (1, 2)


@dataclass
class Trial:
    """A run, or as much of one as the file holds."""

    file: Path
    line: int | None = None
    program: str | None = None
    """Such as `all_reduce_perf`."""
    hosts: list[str] = field(default_factory=list)
    """Each rank's host."""
    processes: set[tuple[str, int]] = field(default_factory=set)
    """Hosts and process ids."""
    groups: set[int] = field(default_factory=set)
    """Several where NCCL_TESTS_SPLIT ran communicators side by side."""
    rows: list[Row] = field(default_factory=list)
    excerpt: bool = True
    """The file may hold only part of what the run printed."""
    finished: bool = False
    failed_check: bool = False
    """The footer says that results were wrong."""
    error: str | None = None
    nccl_version: str | None = None
    nccl_logs: tuple[NcclLog, ...] = ()
    """What NCCL itself logged meanwhile, by process."""
    gpu: str = ""
    """The first rank's model, such as `NVIDIA GB200`."""
    fabric_states: list[FabricState] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    """NCCL's variables, where the file lists them."""

    @property
    def variables(self) -> list[Mapping[str, str]]:
        """Return NCCL's variables, as the file and each process's log have them."""
        return [self.environment, *(log.variables for log in self.nccl_logs)]

    @property
    def has_rack_scale_gpus(self) -> bool:
        """Tell whether its GPUs are of a model that NVLink may join across hosts."""
        return bool(_RACK_SCALE_GPU.search(self.gpu))

    @property
    def place(self) -> str:
        """Return where it starts, for messages."""
        return f"{self.file.name}:{self.line}" if self.line else self.file.name

    @property
    def nccl_versions(self) -> list[str]:
        """Return the versions that its ranks name: more than one where its hosts differ."""
        return sorted(filter(None, {self.nccl_version, *(log.version for log in self.nccl_logs)}))

    @property
    def warnings(self) -> dict[str, str]:
        """Return NCCL's warnings in order, each with the first host that gave it."""
        first: dict[str, str] = {}
        for log in self.nccl_logs:
            for warning in log.warnings:
                first.setdefault(warning[:200], log.host)
        return first

    @property
    def died(self) -> bool:
        """Tell whether the run stopped short. Of an excerpt, only an error message shows that."""
        return not self.finished and (not self.excerpt or self.error is not None)

    @property
    def corrupt(self) -> bool:
        """Tell whether any result was wrong, at any size."""
        return self.failed_check or any(timing.wrong for row in self.rows for timing in row.timings)

    def largest_rows(self) -> list[Row]:
        """Return the rows of the largest size that was timed: one for each type, reduction and root."""
        timed = [row for row in self.rows if row.timings]
        largest = max((row.size_bytes for row in timed), default=0)
        return [row for row in timed if row.size_bytes == largest]

    def operation(self) -> str:
        """Return the collective's name. Logs from before 2025 do not give it, so their rows must."""
        if self.program:
            name = self.program.partition("_perf")[0]
            return "all_to_all" if name == "alltoall" else name
        rows = self.largest_rows()
        return _infer_operation(rows[-1], len(self.hosts)) if rows else "unknown"


def _infer_operation(row: Row, n_ranks: int) -> str:
    reduces = row.redop not in (None, "none")
    in_shares = row.size_bytes > row.elements * ELEMENT_BYTES.get(row.dtype, row.size_bytes)
    if row.root is not None and row.root >= 0:
        return "unknown" if in_shares else "reduce" if reduces else "broadcast"
    first, last = row.timings[0], row.timings[-1]
    # Neither of the two point-to-point programs can check an in-place result.
    point_to_point = first.wrong is not None and last.wrong is None
    if in_shares:
        return "reduce_scatter" if reduces else "all_to_all" if point_to_point else "all_gather"
    if point_to_point or (n_ranks > 2 and first.algbw > 0.1 and first.busbw == first.algbw):
        return "sendrecv"
    return "all_reduce" if reduces else "unknown"


def _version_of(code: int) -> str:
    """Spell NCCL's version code, such as 22809."""
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def bandwidth(trial: Trial) -> float:
    """Return the bus bandwidth at the largest size, of a run that finished, in GB/s."""
    return sweep(trial)[-1][1]


def most_over_nics(trial: Trial) -> int:
    """Return how many GPUs' NICs, at most, add up in a run's bandwidth."""
    gpus = max(Counter(trial.hosts).values())
    # In sendrecv's ring one GPU of a host sends to the other host, and in an all-to-all each sends half.
    return min(gpus, {"sendrecv": 1, "all_to_all": 2}.get(trial.operation(), gpus))


def sweep(trial: Trial) -> list[tuple[int, float]]:
    """Return the bus bandwidth at each size, smallest first."""
    operation = trial.operation()
    by_size: dict[int, list[float]] = {}
    for row in trial.rows:
        if row.timings:
            by_size.setdefault(row.size_bytes, []).append(_bus_bandwidth(row, operation))
    return [(size, median(by_size[size])) for size in sorted(by_size)]


def _bus_bandwidth(row: Row, operation: str) -> float:
    # The better of the two: an outlier affects only one, and out of place some programs also copy locally.
    timing = max(row.timings, key=lambda timing: (timing.busbw, -timing.time_us))
    if timing.busbw < 1 and timing.time_us > 0:
        # Two decimals are too few for a slow link. Between two ranks the bus factor is 1 or a half.
        halved = operation in ("all_to_all", "all_gather", "reduce_scatter", "scatter", "gather")
        exact = row.size_bytes / timing.time_us / 1000 * (0.5 if halved else 1)
        if abs(exact - timing.busbw) <= 0.005:
            return exact
    return timing.busbw


# The text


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
        if _FROM_NCCL.search(line):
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
            self._reach(_Stage.VERSION).nccl_version = _version_of(int(found[1])) if found[1] else None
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
        """Keep NCCL's part of a line, and return the piece of a row that may come before it."""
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
        """Keep the first error, and return the piece of a row that may come before it."""
        found = _ERROR.search(line)
        if not found:
            return line
        *before, speaker = line[: found.start()].split() or [""]
        speaker = speaker if speaker.endswith(":") else ""
        self._trial.error = self._trial.error or f"{speaker} {line[found.start() :]}".strip()[:300]
        return " ".join(before)

    def _glued(self, before: str, word: str) -> int:
        """Return the length of the row's last number, in a word where a host's name follows it unspaced."""
        for cut in range(min(len(word), 16)):
            if word[cut:] in self._hosts:
                return cut
        if before == "N/":
            return 1
        number = _LEADING_NUMBER.match(word)
        return number.end() if number and word[number.end() :][:1].isalpha() else 0


# The text's table of results


@dataclass(frozen=True)
class Columns:
    """The names of the numbers that follow a row's type and reduction."""

    names: Sequence[str]
    time_unit_us: float = 1.0

    @classmethod
    def of_header(cls, line: str) -> "Columns | None":
        """Return the columns that a line announces, if it is the header."""
        if found := _HEADER.search(line):
            names = [name for name in found[2].split() if name not in ("redop", "op", "timestamp")]
            return cls(names, 1000.0 if found[1].startswith("bytes") else 1.0)
        return None

    @classmethod
    def of_width(cls, width: int) -> "Columns":
        """Return the columns of a row with this many numbers, where the header is lost."""
        per_iteration = ("i_min", "i_max", "i_p99", "i_cv%") if width >= 16 else ()
        group = ("time", "algbw", "busbw", "#wrong", *per_iteration)
        return cls(("root", *group, *group) if width % 4 == 1 else (*group, *group))


@dataclass
class OpenRow:
    """A row as it is printed: in pieces, between which other output may fall."""

    start: re.Match[str]
    numbers: list[str]

    @classmethod
    def of_line(cls, line: str) -> "OpenRow | None":
        """Return the row that begins on a line, after any prefix."""
        found = _ROW.search(line)
        return cls(found, list(takewhile(_is_number, line[found.end() :].split()))) if found else None

    def is_whole(self, columns: Columns | None) -> bool:
        """Tell whether it has all its numbers."""
        return len(self.numbers) >= (len(columns.names) if columns else 8)

    def go_on(self, line: str) -> None:
        """Add the numbers on a later line, if it has a timing's worth of them."""
        numbers = list(takewhile(_is_number, dropwhile(lambda word: not _is_number(word), line.split())))
        if len(numbers) >= 4:
            self.numbers += numbers

    def close(self, columns: Columns | None) -> Row:
        """Return the row, with the timings that are whole."""
        columns = columns or Columns.of_width(len(self.numbers))
        cells = list(zip(columns.names, self.numbers, strict=False))
        root = dict(cells).get("root", "")
        starts = [i for i, (name, _) in enumerate(cells) if name in ("time", "cputime")]
        timings = [
            _timing(dict(cells[start:end]), columns.time_unit_us)
            for start, end in zip(starts, [*starts[1:], None], strict=False)
        ]
        out_of_place, in_place = [*timings, None, None][:2]
        size, elements, dtype, redop = self.start.groups()
        root_rank = int(root) if root.removeprefix("-").isdecimal() else None
        return Row(int(size), int(elements), dtype, redop, root_rank, out_of_place, in_place)


def _timing(cells: dict[str, str], time_unit_us: float) -> Timing | None:
    numbers = [cells.get("time", cells.get("cputime", "")), cells.get("algbw", ""), cells.get("busbw", "")]
    # The check comes last, so without it the bandwidth may have lost digits.
    if not any(name in cells for name in _CHECKS) or not all(number[:1].isdecimal() for number in numbers):
        return None
    time, algbw, busbw = map(float, numbers)
    # Before `#wrong` the column held the largest rounding error, which is no count.
    wrong = cells.get("#wrong", "")
    counted = wrong[:1].isdecimal() and "e-" not in wrong
    return Timing(time * time_unit_us, algbw, busbw, min(int(float(wrong)), 2**62) if counted else None)


# The JSON


class _Timing(BaseModel):
    time: _Number = Field(validation_alias=AliasChoices("time", "cpu_time"))
    alg_bw: _Number
    bus_bw: _Number
    nwrong: _Count | None = None


class _Result(BaseModel):
    size: _Count
    count: _Count
    type: str
    redop: str | None = None
    root: int | None = None
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _Device(BaseModel):
    hostname: str = Field(pattern=r"^[^\s/]{1,255}$")
    pid: int = 0
    group: int = 0
    device_info: str = ""


class _Config(BaseModel):
    nthreads: int = Field(1, ge=1, le=64)
    ngpus: int = Field(1, ge=1, le=64)
    devices: list[_Device] = []


class _Check(BaseModel):
    count: int


class _Report(BaseModel):
    """The parts that we use. Of the file's copy of the whole environment, only NCCL's variables are kept."""

    args: list[str] = []
    env: list[str] = []
    nccl_version: _Count | None = None
    config: _Config = _Config(nthreads=1, ngpus=1)
    results: list[_Result] = []
    out_of_bounds: _Check | None = None
    errors: list[str] = []


def is_json_report(text: str) -> bool:
    """Tell whether a text has such a file's keys, and is no printed log that happens to quote them."""
    return any(all(f'"{key}"' in text for key in keys) for keys in _SIGNS) and "# Using devices" not in text


def read_json_trials(text: str, file: Path) -> list[Trial]:
    """Return the run in a file, or the runs where several were joined."""
    trials = []
    for document in _documents(_BARE_INFINITY.sub('"nan"', text), file):
        try:
            trials.append(_trial(_Report.model_validate(document), file))
        except ValidationError as error:
            first = error.errors()[0]
            keys = [str(key) for key in first["loc"] if key != "constrained-float"]
            problem = f"{'.'.join(keys)} is {'missing' if first['type'] == 'missing' else 'not valid'}"
            raise InputError(problem, "give the file as nccl-tests -J wrote it", file) from None
    return trials


def _documents(text: str, file: Path) -> Iterator[dict[str, Any]]:
    at = 0
    while (at := text.find("{", at)) >= 0:
        try:
            document, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if text.rstrip().endswith("}") and '"out_of_bounds"' in text[at:]:
                line = getattr(error, "lineno", None)
                raise InputError(
                    "the JSON is damaged", "give it as nccl-tests wrote it", file, line
                ) from None
            document, at = _salvage(text, at + 1), len(text)
        yield document


def _salvage(text: str, at: int) -> dict[str, Any]:
    """Return the whole members of an unclosed object, and the whole items of its results."""

    def take() -> Any:
        nonlocal at
        between = _BETWEEN.match(text, at)
        value, at = _DECODER.raw_decode(text, between.end() if between else at)
        return value

    document: dict[str, Any] = {}
    with suppress(ValueError, RecursionError):
        while True:
            key = str(take())
            try:
                document[key] = take()
            except ValueError:
                if key != "results":
                    raise
                document[key], at = [], text.index("[", at) + 1
                while True:
                    document[key].append(take())
    return document


def _trial(report: _Report, file: Path) -> Trial:
    config = report.config
    # Each process lists only the first of its GPUs.
    gpus = min(config.nthreads * config.ngpus, 64)
    return Trial(
        file,
        program=PurePosixPath(report.args[0]).name if report.args else None,
        hosts=[device.hostname for device in config.devices for _ in range(gpus)],
        processes={(device.hostname, device.pid) for device in config.devices},
        groups={device.group for device in config.devices},
        rows=[
            Row(
                r.size,
                r.count,
                r.type,
                r.redop,
                r.root,
                _json_timing(r.out_of_place),
                _json_timing(r.in_place),
            )
            for r in report.results
        ],
        excerpt=False,
        finished=report.out_of_bounds is not None,
        failed_check=bool(report.out_of_bounds and report.out_of_bounds.count),
        error=next((error[:300] for error in report.errors if error), None),
        nccl_version=_version_of(report.nccl_version) if report.nccl_version else None,
        gpu=config.devices[0].device_info if config.devices else "",
        environment=dict(entry.partition("=")[::2] for entry in report.env if entry.startswith("NCCL_")),
    )


def _json_timing(timing: _Timing | None) -> Timing | None:
    if timing is None or timing.time == "nan" or timing.alg_bw == "nan" or timing.bus_bw == "nan":
        return None
    return Timing(timing.time, timing.alg_bw, timing.bus_bw, timing.nwrong)
