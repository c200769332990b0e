"""What a run's traffic showed over time: when each step ran, what it found, and how each part read.

The analyzers of bandwidth, latency and collectives all write here, so a fault that several of them see is
one finding. A long run gives chance many tries, so it takes more evidence for a finding to be significant.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np
from scipy.special import stdtr

from topodiag.analysis.diagnosis.tuning import PROOF
from topodiag.analysis.result import BandwidthTable, Flows, LinkStatus, TimePoint, untested
from topodiag.analysis.wording import Draft, Recurrence, utc_time
from topodiag.arrays import Bools, Floats, Ints
from topodiag.core.findings import Finding, gravity, placed
from topodiag.core.parts import MOST, widest_parts
from topodiag.journal.records import StepEnd
from topodiag.topology.fabric import Fabric

COMMON = 0.1
"""What is seen in this share of the cycles that tested it is no outlier."""
MOST_TIMES = 1_000
MOST_TIME_POINTS = 500
MOST_STRETCHES = 64
LEAST_STRETCHES = 6
LEAST_LOSS = 0.05
_DECLINE_ACTION = (
    "look for what builds up with time: the heat of NICs, transceivers and GPUs, error counters, other load"
)


@dataclass
class Occurrences:
    """Every time that traffic showed one finding."""

    finding: Draft
    """The gravest of them."""
    times: dict[int, float] = field(default_factory=dict)
    """When it was first seen in each step, by the step's place in the timeline."""
    score: float = 0
    """The sum of the diagnosis's scores; infinite for what needs no statistics, such as a dead link."""
    unscored: bool = False
    """Only collectives or latency saw it, and they give no score."""


class RunHistory:
    """The steps of a run so far, with their findings and their readings of each part."""

    def __init__(self, fabric: Fabric) -> None:
        self.timeline = Timeline()
        self.links, self.endpoints = PartHistory(len(fabric.cable_a)), PartHistory(fabric.n_endpoints)
        self.n_windows = 0
        """How many windows of steps the diagnosis has searched, each of them a try for chance."""
        self._fabric = fabric
        self._trends: dict[Hashable, _Trend] = {}
        self._by_id: dict[str, Occurrences] = {}

    def add_scored(
        self, finding: Finding, times: Iterable[tuple[int, float]], score: float, finished: bool
    ) -> None:
        """Take in a finding of a window of steps of pairs, with each step's place and time."""
        self._add(finding, times, score, finished).unscored = False

    def add_unscored(self, findings: Iterable[Finding], place: int, finished: bool) -> None:
        """Take in the findings of a step that is analyzed by itself: of collectives, or of latency."""
        times = [(place, self.timeline.entries[place].time)]
        for finding in findings:
            is_new = finding.id not in self._by_id
            confirmed_failure = finding.severity == "fail" and finding.confirmed
            proven = confirmed_failure or finding.ratio == 0 or finding.kind == "corruption"
            self._add(finding, times, np.inf if proven else 0, finished).unscored |= is_new

    def _add(
        self, finding: Finding, times: Iterable[tuple[int, float]], score: float, finished: bool
    ) -> Occurrences:
        draft = Draft.of(finding)
        if finding.severity == "fail" and not (finished or finding.confirmed or finding.kind == "corruption"):
            draft = replace(draft, severity="warn", cut_off=True)
        own = self._by_id.setdefault(finding.id, Occurrences(draft))
        own.finding = max(own.finding, draft, key=gravity)
        for place, time in times:
            own.times.setdefault(place, time)
        own.score += score if finished else np.inf
        return own

    def add_levels(self, step: Hashable, time: float, cycle: int, gbytes_per_s: Floats) -> None:
        """Take in each endpoint's bandwidth, to be compared with the same `step` of other cycles."""
        self._trends.setdefault(step, _Trend(self._fabric)).add(time, cycle, gbytes_per_s)

    def declines(self) -> list[Finding]:
        """Return the parts whose bandwidth fell over the whole run."""
        return [finding for trend in self._trends.values() for finding in trend.findings()]

    def unconfirm(self, which: Callable[[Finding], bool]) -> None:
        """Take back the confirmation of some findings, when a later step disproves what it rested on."""
        for own in self._by_id.values():
            if which(own.finding):
                own.finding = replace(own.finding, confirmed=False)

    def significant(self) -> list[Occurrences]:
        """Return the findings that chance does not explain over all the cycles."""
        return [
            own for own in self._by_id.values() if self.timeline.n_cycles <= 1 or self._is_significant(own)
        ]

    def _is_significant(self, own: Occurrences) -> bool:
        """Apply Bonferroni's correction for the number of windows. Without a score, count the cycles."""
        if own.unscored and not own.score:
            tested = self.timeline.cycles_testing(own.finding.endpoints, own.times)
            return len(self.timeline.cycles_of(own.times)) >= COMMON * len(tested)
        return bool(own.score >= PROOF + np.log(max(self.n_windows, 1)))

    def dated(self, own: Occurrences) -> Draft:
        """Return the finding with its times, marked intermittent if a later cycle passed it."""
        finding = own.finding
        if not own.times:
            return finding
        seen = self.timeline.cycles_of(own.times)
        tested = self.timeline.cycles_testing(finding.endpoints, own.times)
        intermittent = finding.intermittent or max(tested - seen, default=-1) > min(seen)
        times = sorted(own.times.values())
        recurrence = Recurrence(len(seen), len(tested), None if intermittent else times[0])
        if len(times) > MOST_TIMES:
            times = [times[i] for i in np.linspace(0, len(times) - 1, MOST_TIMES).round().astype(int)]
        return replace(finding, intermittent=intermittent, times=tuple(times), recurrence=recurrence)


@dataclass(slots=True)
class _Entry:
    """One step of one cycle and turn. Shares are measured over expected, and NaN without pairs."""

    time: float
    cycle: int
    number: int
    low_share: float = np.nan
    median_share: float = np.nan
    max_gpu_celsius: float | None = None
    seconds: float = 0.0


class Timeline:
    """The steps of a run, known elsewhere by their place in it."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self._cycles: dict[tuple[int, bytes], tuple[Bools, list[int]]] = {}

    def add(self, time: float, cycle: int, number: int, tested: Bools | None) -> int:
        """Note a step and return its place. One that was cut off has cleared nobody: `tested` is None."""
        self.entries.append(_Entry(time, cycle, number))
        if tested is not None:
            self._cycles.setdefault((number, np.packbits(tested).tobytes()), (tested, []))[1].append(cycle)
        return len(self.entries) - 1

    def add_shares(self, place: int, flows: Flows) -> None:
        """Note what share of the expected bandwidth a step's pairs reached."""
        compared = ~flows.retest & (flows.expected > 0)
        if compared.any():
            entry, shares = self.entries[place], flows.gbytes_per_s[compared] / flows.expected[compared]
            entry.low_share, entry.median_share = float(shares.min()), float(np.median(shares))

    def add_end(self, end: StepEnd, seconds: float) -> None:
        """Note how long the latest step took, and the hottest GPU at its end."""
        if self.entries:
            self.entries[-1].seconds += seconds
        if self.entries and end.gpu_celsius:
            self.entries[-1].max_gpu_celsius = max(end.gpu_celsius.values())

    @property
    def n_cycles(self) -> int:
        """Return the number of cycles begun."""
        return self.entries[-1].cycle - self.entries[0].cycle + 1 if self.entries else 0

    def cycles_of(self, places: Iterable[int]) -> set[int]:
        """Return the cycles that some steps belong to."""
        return {self.entries[place].cycle for place in places}

    def cycles_testing(self, endpoints: Sequence[int], places: Collection[int]) -> set[int]:
        """Return the cycles that could have seen again what the steps at `places` saw."""
        numbers = {self.entries[place].number for place in places}
        cycles = self.cycles_of(places)
        for (number, _), (tested, its_cycles) in self._cycles.items():
            if number in numbers and 2 * tested[list(endpoints)].sum() > len(endpoints):
                cycles.update(its_cycles)
        return cycles

    def points(self, seen_at: Mapping[str, Collection[int]]) -> tuple[TimePoint, ...]:
        """Return a point for each cycle or, in a long run, for each stretch of cycles."""
        if not self.entries:
            return ()
        width, first = -(-self.n_cycles // MOST_TIME_POINTS), self.entries[0].cycle
        stretches: dict[int, list[_Entry]] = {}
        for entry in self.entries:
            stretches.setdefault((entry.cycle - first) // width, []).append(entry)
        ids: dict[int, list[str]] = {}
        for name, places in seen_at.items():
            for stretch in {(cycle - first) // width for cycle in self.cycles_of(places)}:
                ids.setdefault(stretch, []).append(name)
        return tuple(_point(entries, ids.get(stretch, ())) for stretch, entries in stretches.items())


def _point(entries: Sequence[_Entry], ids: Iterable[str]) -> TimePoint:
    known = [entry for entry in entries if not np.isnan(entry.low_share)]
    return TimePoint(
        entries[0].time,
        entries[0].cycle + 1,  # people count from 1
        min((entry.low_share for entry in known), default=np.nan),
        float(np.median([entry.median_share for entry in known])) if known else np.nan,
        tuple(ids),
        max((entry.max_gpu_celsius for entry in entries if entry.max_gpu_celsius is not None), default=None),
        sum(entry.seconds for entry in entries),
    )


class PartHistory:
    """For each cable or endpoint, its most alarming reading and its latest healthy one."""

    def __init__(self, size: int) -> None:
        self._worst, self._healthy = untested(size), untested(size)

    def add(self, readings: BandwidthTable) -> None:
        """Take in a window's readings."""
        _copy(readings, self._worst, readings.status >= self._worst.status)
        _copy(readings, self._healthy, readings.status == LinkStatus.OK)

    def table(self, blamed: Ints, dropped: Bools) -> BandwidthTable:
        """Return the readings. `blamed` is the status that the run's findings give each part, if any.

        In time every part has an outlier, so only those with a finding keep their worst reading.
        """
        table = untested(len(blamed))
        never_healthy = self._healthy.status != LinkStatus.OK
        _copy(self._healthy, table, ~dropped)
        _copy(self._worst, table, (blamed > 0) | (never_healthy & ~dropped))
        unmarked = (blamed > 0) & (table.status <= LinkStatus.OK)  # no one step could see it
        table.status[unmarked] = blamed[unmarked]
        return table


def _copy(source: BandwidthTable, target: BandwidthTable, rows: Bools) -> None:
    for column in fields(BandwidthTable):
        np.copyto(getattr(target, column.name), getattr(source, column.name), "unsafe", rows)


class _Trend:
    """Each endpoint's bandwidth in one step of the suite, averaged over stretches that grow with the run.

    It finds bandwidth that declines too slowly for one step to see, or on every peer at once.
    """

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._stretches: list[Floats] = []
        """For each, the sum of every endpoint's readings, and their number."""
        self._starts: list[float] = []
        self._width = 1
        self._cycle = -1
        self._n_cycles = 0

    def add(self, time: float, cycle: int, gbytes_per_s: Floats) -> None:
        """Take in a reading for each endpoint; NaN where there is none."""
        if cycle != self._cycle:
            if self._n_cycles == MOST_STRETCHES * self._width:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches, self._starts = [a + b for a, b in pairs], self._starts[::2]
                self._width *= 2
            if self._n_cycles % self._width == 0:
                self._stretches.append(np.zeros((2, len(gbytes_per_s)), np.float32))
                self._starts.append(time)
            self._cycle, self._n_cycles = cycle, self._n_cycles + 1
        known = gbytes_per_s > 0
        self._stretches[-1] += np.where(known, gbytes_per_s, 0), known

    def findings(self) -> Iterator[Finding]:
        """Yield a finding for each part that ended the run clearly and steadily slower than it began."""
        if len(self._stretches) < LEAST_STRETCHES:
            return
        sums, counts = np.stack(self._stretches, axis=1)
        levels = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan).astype(float)
        quarter = max(len(levels) // 4, 2)
        tested = counts[:quarter].any(axis=0) & counts[-quarter:].any(axis=0)
        tested &= np.count_nonzero(counts, axis=0) >= LEAST_STRETCHES
        if not tested.any():
            return
        together = _mean(levels[:, tested] / _mean(levels[:, tested]), axis=1)[:, None]
        declining = np.zeros(len(tested), bool)
        declining[tested] = _declines(levels[:, tested], quarter)
        # Together, the endpoints show a loss that each one's own scatter hides.
        lower = _mean(levels[-quarter:]) < (1 - LEAST_LOSS / 2) * _mean(levels[:quarter])
        if _declines(together, quarter)[0] and lower.sum() > MOST * tested.sum():
            declining = tested
        for kind, target, members in widest_parts(self._fabric, declining, tested):
            yield placed(self._fabric, kind, target, members, self._finding(levels[:, members], quarter))

    def _finding(self, levels: Floats, quarter: int) -> Finding:
        early, late = float(np.nanmedian(levels[:quarter])), float(np.nanmedian(levels[-quarter:]))
        summary = (
            f"bandwidth sank by {1 - late / early:.0%} during the run: from {early:.3g} GB/s after "
            f"{utc_time(self._starts[0])} to {late:.3g} GB/s after {utc_time(self._starts[-quarter])}"
        )
        return Finding(
            "",
            "",
            "fail" if late / early < self._fabric.topology.marks.peer_fail else "warn",
            summary,
            _DECLINE_ACTION,
            ratio=late / early,
            measured=late,
            expected=early,
            times=tuple(self._starts[-quarter:]),
        )


def _mean(values: Floats, axis: int = 0) -> Floats:
    """Return the mean of what is known; NaN, with no warning, where nothing is."""
    known = np.isfinite(values).sum(axis)
    return np.asarray(np.nansum(values, axis) / np.where(known, known, np.nan))


def _declines(levels: Floats, quarter: int) -> Bools:
    """Tell for each column whether it fell by enough, and along a slope that scatter cannot explain.

    The test is Student's t on Pearson's correlation with time, with Bonferroni's correction for the columns.
    It assumes that the stretches scatter independently.
    """
    known = np.isfinite(levels)
    order = np.where(known, np.arange(len(levels))[:, None], np.nan)
    x, y = order - _mean(order), levels - _mean(levels)
    correlation = _mean(x * y) / np.sqrt(np.maximum(_mean(x * x) * _mean(y * y), 1e-300))
    freedom = known.sum(axis=0) - 2
    student = correlation * np.sqrt(freedom / np.maximum(1 - correlation**2, 1e-12))
    steady = stdtr(freedom, student) * levels.shape[1] < np.exp(-PROOF)
    fell = np.nanmedian(levels[-quarter:], axis=0) <= (1 - LEAST_LOSS) * np.nanmedian(
        levels[:quarter], axis=0
    )
    return np.asarray(steady & fell)
