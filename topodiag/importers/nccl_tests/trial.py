"""One run of one nccl-tests program, as its text or its JSON tells it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from topodiag.probe.nccl.log import NcclLog

ELEMENT_BYTES = {
    **dict.fromkeys(("char", "int8", "uint8", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int", "int32", "uint32", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}


class Timing(NamedTuple):
    """The figures of one size, in place or out of place."""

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


def version_of(code: int) -> str:
    """Spell NCCL's version code, such as 22809."""
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"
