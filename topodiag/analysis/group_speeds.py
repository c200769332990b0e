"""Compare each group's collectives with those of its like, and choose what to run again.

A slow group is run twice more under the same load, on new communicators, and then alone. It counts as slow
only if its best run is under its like's worst, and it is slow alone as well.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high

from topodiag.analysis.history.wording import listed
from topodiag.journal.records import CollectiveRound, CollectiveRow, Launch, Status
from topodiag.topology.fabric import Fabric

ALONE = 3
"""The attempt in which a suspect and a sound group each run alone. Those before it are under full load."""
_MOST_ROUNDS_ALONE = 8
_FEWEST_BYTES = 2**16
_SHORTEST_US = 100.0
"""A smaller or shorter operation measures the hosts' latency, and not a path's bandwidth."""


@dataclass(frozen=True)
class Slowness:
    """A group that was slower than its like in one case."""

    row: CollectiveRow
    """Its first run."""
    ratio: float
    """Its best against its like, over all the runs."""
    busbws: tuple[float, ...]
    usual_busbw: float
    n_like: int
    typical: str
    """One of its like that was not slow."""
    slow_under_load: bool
    ran_alone: bool
    slow_throughout: bool


@dataclass(frozen=True)
class Repeat:
    """Groups to run again at the same time, in the cases and at the size of these rows."""

    groups: tuple[str, ...]
    rows: tuple[CollectiveRow, ...]


def family(row: CollectiveRow) -> str:
    """Return the grouping that a row's group came from, such as `rail` or `rows:2`."""
    kind = row.group.partition(":")[0]
    return row.group.partition("[")[0] if kind in ("rows", "columns", "ranks") else kind


def has_failed(row: CollectiveRow) -> bool:
    """Tell whether a row's group never finished."""
    return row.status not in (Status.OK, Status.CORRUPT)


class GroupSpeeds:
    """One step's groups, sorted into those that should be equally fast."""

    def __init__(self, fabric: Fabric, launch: Launch, rounds: Sequence[CollectiveRound]) -> None:
        self._fabric, self._through_mpi = fabric, launch.transport == "mpi"
        marks = fabric.topology.marks
        # Ranks that take turns on a CPU or a GPU differ by more than the mark for a warning.
        noisy = self._through_mpi or launch.settings.get("share_gpu")
        self._mark = marks.peer_fail if noisy else marks.peer_warn
        self._shapes: dict[tuple[int, ...], Hashable] = {}
        likes: dict[Hashable, dict[int, dict[str, CollectiveRow]]] = defaultdict(lambda: defaultdict(dict))
        self._uncompared: dict[str, str] = {}
        """The groupings whose speed is shown but not judged, each with the reason."""
        for round_ in rounds:
            for row in round_.rows:
                if row.judged and row.variant is None and self._is_comparable(row):
                    like = (family(row), self._shape(row), row.op, row.dtype, row.redop, row.in_place)
                    likes[like][round_.key.attempt][row.group] = row
        self._likes = [runs for runs in likes.values() if self._has_a_yardstick(list(runs[0].values()))]
        for runs in self._likes:
            self._uncompared.pop(family(next(iter(runs[0].values()))), None)

    def slow(self) -> Iterator[Slowness]:
        """Yield whatever was slow in its first run, with what became of it."""
        for runs in self._likes:
            usual = median_high(row.busbw for row in runs[0].values())
            suspects = {name for name, row in runs[0].items() if row.busbw < self._mark * usual}
            typical = next(name for name, row in runs[0].items() if row.busbw == usual)
            sound = {at: [r.busbw for g, r in rows.items() if g not in suspects] for at, rows in runs.items()}
            usuals = {attempt: median_high(busbws) for attempt, busbws in sound.items() if busbws} | {
                0: usual
            }
            for name in (name for name in runs[0] if name in suspects):
                own = {
                    attempt: runs[attempt][name].busbw for attempt in sorted(usuals) if name in runs[attempt]
                }
                loaded = [attempt for attempt in own if attempt < ALONE]
                under_load = max(own[a] for a in loaded) / min(usuals[a] for a in loaded)
                ratio = max(under_load, own[ALONE] / usuals[ALONE]) if ALONE in own else under_load
                yield Slowness(
                    runs[0][name],
                    ratio,
                    tuple(own.values()),
                    usual,
                    len(runs[0]) - 1,
                    typical,
                    slow_under_load=under_load < self._mark,
                    ran_alone=ALONE in own,
                    slow_throughout=ratio < self._mark and len(own) > ALONE,
                )

    def notes(self) -> Iterator[str]:
        """Say what was not compared, and what was slow without being named."""
        remarks = defaultdict(list)
        for name, reason in self._uncompared.items():
            remarks[f"speed shown but not judged, as {reason}"].append(name)
        slows = list(self.slow())
        named = {slow.row.group for slow in slows if slow.slow_throughout}
        for slow in slows:
            if slow.row.group not in named:
                remarks[_why_not_named(slow)].append(slow.row.group)
        for words, names in remarks.items():
            yield f"{listed(list(dict.fromkeys(names)))}: {words}"

    def _is_comparable(self, row: CollectiveRow) -> bool:
        if self._through_mpi and family(row) == "rail":
            self._uncompared["rail"] = "MPI chooses its own NICs"
        elif self._through_mpi and len(set(self._fabric.node_of[list(row.endpoints)])) == 1:
            self._uncompared[family(row)] = "MPI measures only host memory inside a node"
        else:
            return True
        return False

    def _has_a_yardstick(self, rows: Sequence[CollectiveRow]) -> bool:
        if not rows:
            return False
        size_bytes, time_us = median_high(r.size_bytes for r in rows), median_high(r.time_us for r in rows)
        if len(rows) < 2:
            self._uncompared.setdefault(family(rows[0]), "no other group is like it")
        elif size_bytes < _FEWEST_BYTES or time_us < _SHORTEST_US:
            self._uncompared[family(rows[0])] = "the size is too small to show bandwidth; raise --size"
        else:
            return True
        return False

    def _shape(self, row: CollectiveRow) -> Hashable:
        """Return what groups must share to be equally fast."""
        if row.endpoints not in self._shapes:
            fabric, ends = self._fabric, list(row.endpoints)
            nodes = fabric.node_of[ends].tolist()
            # Inside a node, the way between GPUs depends on which they are. Beyond it, on the wiring.
            way: Hashable = tuple(fabric.rail_of[ends].tolist()) if family(row) != "node" else ()
            if len(set(nodes)) > 1:
                way = tuple(
                    len(set(of[ends].tolist())) for of in (fabric.rail_of, fabric.leaf_of, fabric.domain_of)
                )
            line_rates = frozenset(rate for rate in fabric.line_gbytes_per_s[ends].tolist() if rate > 0)
            self._shapes[row.endpoints] = (tuple(sorted(Counter(nodes).values())), way, line_rates)
        return self._shapes[row.endpoints]


def _why_not_named(slow: Slowness) -> str:
    if not slow.slow_under_load:
        return "slow once but not when repeated, which is no fault"
    if slow.ran_alone:
        return "slow only while the other groups ran; `topodiag bisection` tests the links that they share"
    return "slow, but the repeats that would confirm it were not run"


def plan_repeats(
    fabric: Fabric, launch: Launch, rounds: Sequence[CollectiveRound], attempt: int
) -> list[Repeat]:
    """Return the rounds of an attempt, from 1, given those before it; none once nothing is in doubt."""
    doubts: dict[str, list[Slowness]] = defaultdict(list)
    for slow in GroupSpeeds(fabric, launch, rounds).slow() if attempt <= ALONE else ():
        if slow.slow_under_load and len(slow.busbws) == attempt:
            doubts[family(slow.row)].append(slow)
    repeats = []
    for name, slows in doubts.items():
        if attempt < ALONE:
            batches = [[row.group for round_ in rounds for row in round_.rows if family(row) == name]]
        else:
            suspects = list(dict.fromkeys(slow.row.group for slow in slows))
            n_rounds = 1 if name == "node" else min(len(suspects), _MOST_ROUNDS_ALONE)
            batches = [[slow.typical for slow in slows], *(suspects[i::n_rounds] for i in range(n_rounds))]
        rows = tuple(slow.row for slow in slows)
        repeats += [Repeat(tuple(dict.fromkeys(batch)), rows) for batch in batches]
    return repeats
