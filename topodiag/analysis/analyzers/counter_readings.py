"""From readings of ports' running totals to what rose between them. One reading alone shows no rise."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from topodiag.arrays import Bools
from topodiag.core.parts import is_endpoint
from topodiag.importers.counters.reading import WHOLE_FABRIC, LinkEnd, Port, Ports, Reading
from topodiag.probe.counter_kinds import LINK_STATES, Kind, gauge_of, is_at_maximum, kind_of, rise, unit_of
from topodiag.topology.fabric import Fabric

HOUR_S = 3600.0
HOSTS = "hosts"
"""The source of the counts that the ranks took themselves."""
_MOST_TIMES = 100
PHYSICAL = {
    Kind.LINK_DOWNS: "link_downs",
    Kind.LINK_RECOVERIES: "link_recoveries",
    Kind.INTEGRITY_ERRORS: "integrity_errors",
    Kind.BUFFER_OVERRUNS: "buffer_overruns",
    Kind.SYMBOL_ERRORS: "symbol_errors",
    Kind.RECEIVE_ERRORS: "receive_errors",
    Kind.BAD_PACKETS: "receive_errors",
    Kind.INPUT_ERRORS: "receive_errors",
}
"""The kinds of counter that only the link itself makes rise, each with the key of its threshold."""
TRAFFIC = (Kind.SENT, Kind.RECEIVED)
TRAFFIC_READ = "traffic"
_SUBJECTS = {
    Kind.LINK_DOWNS: "link-downs",
    Kind.LINK_RECOVERIES: "link recoveries",
    Kind.INTEGRITY_ERRORS: "link recoveries",
    Kind.BUFFER_OVERRUNS: "buffer overruns",
    Kind.SYMBOL_ERRORS: "symbol errors",
    Kind.RECEIVE_ERRORS: "receive errors",
    Kind.BAD_PACKETS: "receive errors",
    Kind.INPUT_ERRORS: "receive errors",
    Kind.SENT: TRAFFIC_READ,
    Kind.RECEIVED: TRAFFIC_READ,
    None: "",
}
_SWEPT = (
    "LinkDownedCounter",
    "LinkErrorRecoveryCounter",
    "SymbolErrorCounter",
    "PortRcvErrors",
    "ExcessiveBufferOverrunErrors",
)
_OUTSIDE_THE_RUN = "the readings' times lie outside the run"
_UNREAD = "the earlier ibqueryerrors may not have read this port"
_MOST_PORTS = 4
"""A sweep also counts empty ports and other hosts', but hardly this many for each port of the topology."""
_Point = tuple[int, float]
"""A reading's place among those of its tool, and a counter's value in it."""


@dataclass
class Count:
    """What one counter of one port counted during a run.

    Rises are added in the order of time. One in a longer span than an hour is spread evenly over it.
    """

    end: LinkEnd
    source: str
    name: str
    """The counter's name. A host puts the NIC's before it."""
    total: float = 0
    seconds: float = 0
    n_spans: int = 0
    times: list[float] = field(default_factory=list)
    """When it was seen to have risen, where that is known."""
    at_maximum: bool = False
    was_reset: bool = False
    caveat: str = ""
    """Why the rise may be older than the run."""
    worst_hour: float = 0
    """The most that it rose in one hour, or in all of a shorter run."""
    _this_hour: float = 0
    _hour_began_s: float = 0
    _end_s: float = 0

    @property
    def counter(self) -> str:
        """Return the name without a NIC's."""
        return self.name.rpartition(" ")[2] if self.source == HOSTS else self.name

    @property
    def kind(self) -> Kind | None:
        """Return what it measures."""
        return kind_of(self.counter)

    @property
    def amount(self) -> float:
        """Return the events or bytes that it counted."""
        return self.total * unit_of(self.counter)

    def add(self, rise: float, seconds: float, time: float | None = None) -> None:
        """Take in the rise over a span, which ended at `time` if that is known."""
        end_s = self._end_s + seconds if time is None else time
        if not self.n_spans or end_s - self._hour_began_s > HOUR_S:
            self._this_hour, self._hour_began_s = 0, end_s - seconds
        self._end_s = end_s
        self._this_hour += rise * HOUR_S / max(seconds, HOUR_S)
        self.worst_hour = max(self.worst_hour, self._this_hour)
        self.total += rise
        self.seconds += seconds
        self.n_spans += 1
        if rise and time and len(self.times) < _MOST_TIMES:
            self.times.append(time)

    def __str__(self) -> str:
        return f"{self.name} +{self.total:,.0f}{' or more' if self.at_maximum else ''}"


@dataclass
class PortEvidence:
    """What some readings say of a topology's ports."""

    counts: list[Count] = field(default_factory=list)
    gauges: dict[LinkEnd, dict[str, float]] = field(default_factory=dict)
    """Each port's latest levels."""
    read_once: dict[LinkEnd, dict[str, float]] = field(default_factory=dict)
    """The counters that only one reading has."""
    outside: dict[Port, None] = field(default_factory=dict)
    """The ports that the topology lacks."""
    swept: set[str] = field(default_factory=set)
    """The subjects that were read twice on every port, though those with no errors are not listed."""

    def watched_cables(self, fabric: Fabric) -> dict[str, Bools]:
        """Tell, by subject and cable, whether one of its ports has a usable rise or level."""
        ends, index = defaultdict[str, set[LinkEnd]](set), fabric.topology.index
        for count in (count for count in self.counts if not count.at_maximum):
            ends[subject_of(count.name)].add(count.end)
        for end, levels in self.gauges.items():
            for gauge in levels:
                ends[subject_of(gauge)].add(end)
        watched = {}
        for subject in (ends.keys() | self.swept) - {""}:
            hosts = [index[end.device] for end in ends[subject] if end.device in index]
            watched[subject] = np.isin(fabric.cable_a, hosts) | np.isin(fabric.cable_b, hosts)
            watched[subject][[end.cable for end in ends[subject] if end.cable is not None]] = True
            watched[subject] |= subject in self.swept
        return watched


def rises_between(
    readings: Sequence[Reading], ports: Ports, n_ports: int, during: tuple[float, float] | None
) -> PortEvidence:
    """Work out each counter's rise. `during` is the run's first and last time, where it has real ones."""
    evidence, by_tool = PortEvidence(), defaultdict[str, list[Reading]](list)
    for reading in readings:
        by_tool[reading.tool].append(reading)
    for own in by_tool.values():
        if all(reading.time is not None for reading in own):
            own.sort(key=lambda reading: reading.time or 0)
        _Series(own, ports, n_ports, during, evidence).add_to_evidence()
    return evidence


class _Series:
    """The readings of one tool, in the order taken."""

    def __init__(
        self,
        readings: Sequence[Reading],
        ports: Ports,
        n_ports: int,
        during: tuple[float, float] | None,
        evidence: PortEvidence,
    ) -> None:
        self._readings, self._ports, self._during, self._evidence = readings, ports, during, evidence
        self._n_ports = n_ports
        self._first_listed: dict[str, int] = {}
        """By device, the first reading that lists one of its ports."""

    def add_to_evidence(self) -> None:
        sweeps, by_counter = (
            [r.sweep for r in self._readings if r.sweep and self._is_whole(r)],
            self._points(),
        )
        # Sweeps that list none of our ports may be of another fabric, if they list others or read far more.
        silent = not any(reading.ports for reading in self._readings)
        our_size = all(sweep.ports <= _MOST_PORTS * self._n_ports for sweep in sweeps)
        if len(sweeps) > 1 and (by_counter or (silent and our_size)):
            suppressed = {name for sweep in sweeps for name in sweep.suppressed}
            self._evidence.swept |= {subject_of(name) for name in _SWEPT if name not in suppressed}
        for (end, counter), points in by_counter.items():
            if gauge := gauge_of(counter):
                self._evidence.gauges.setdefault(end, {})[gauge] = points[-1][1]
                continue
            count = Count(end, self._readings[0].tool, counter)
            if kind_of(counter) not in TRAFFIC:
                points = [*self._left_out(count, *points[0]), *points]
            if kind_of(counter) in PHYSICAL and len(points) == 1 and self._is_gone(counter, *points[0]):
                points.append((points[0][0] + 1, 0))
            if len(points) > 1:
                self._add_rises(count, points)
                self._evidence.counts.append(count)
            elif points[0][0] == len(self._readings) - 1 or not self._readings[0].sweep:
                self._evidence.read_once.setdefault(end, {})[counter] = points[0][1]

    def _is_whole(self, reading: Reading) -> bool:
        return reading.sweeps_fabric(self._n_ports)

    def _is_gone(self, counter: str, place: int, value: float) -> bool:
        """Tell whether the next sweep would have listed a counter, had it not fallen."""
        later = next(iter(self._readings[place + 1 :]), None)
        sweep = later and self._is_whole(later) and not later.begins_job and later.sweep
        return bool(sweep and counter not in sweep.suppressed and value > sweep.thresholds.get(counter, 0))

    def _points(self) -> Mapping[tuple[LinkEnd, str], list[_Point]]:
        points = defaultdict(list)
        for place, reading in enumerate(self._readings):
            for port, counters in reading.ports.items():
                if (end := self._ports.find(port)) is None:
                    self._evidence.outside[port] = None
                    continue
                self._first_listed.setdefault(end.device, place)
                for counter, value in counters.items():
                    # An endpoint may have several NICs, each with counters of its own.
                    points[
                        end._replace(port=port.number) if is_endpoint(end.device) else end, counter
                    ].append((place, value))
        return points

    def _left_out(self, count: Count, place: int, value: float) -> Iterator[_Point]:
        """Yield the value that a sweep implies for a counter that is first listed in the next one."""
        before, now = self._readings[place - 1].sweep, self._readings[place].sweep
        if place and before and now and count.name not in before.suppressed:
            covered = before.ports >= max(now.ports, WHOLE_FABRIC * self._n_ports)
            if not covered and self._first_listed[count.end.device] == place:
                count.caveat = _UNREAD
            yield place - 1, min(before.thresholds.get(count.name, 0), value)

    def _add_rises(self, count: Count, points: Sequence[_Point]) -> None:
        readings = self._readings
        spans = [(a, b) for a, b in pairwise(points) if not readings[b[0]].begins_job]
        if not (inside := [(a, b) for a, b in spans if self._in_the_run(a[0], b[0])]) and spans:
            count.caveat = _OUTSIDE_THE_RUN
        run_s = self._during[1] - self._during[0] if self._during else 0
        for (first, before), (last, now) in inside or spans:
            start, end = readings[first].time, readings[last].time
            seconds = max(run_s / len(spans), HOUR_S) if start is None or end is None else max(end - start, 0)
            count.add(rise(before, now), seconds, end)
            count.was_reset |= now < before
            count.at_maximum |= is_at_maximum(count.name, now)

    def _in_the_run(self, first: int, last: int) -> bool:
        """Tell whether the span between two readings overlaps the run, or nothing says otherwise."""
        start, end = self._readings[first].time, self._readings[last].time
        if self._during is None or start is None or end is None or end < self._during[0] / 2:
            return True  # such small times do not count from the epoch
        return start <= self._during[1] and end >= self._during[0]


def subject_of(counter: str) -> str:
    """Return what a counter or a gauge tells of a link; empty if no finding rests on it."""
    if gauge := gauge_of(counter):
        if gauge in LINK_STATES:
            return "link state"
        return "optical power" if "power" in gauge else "bit error rate" if "ber" in gauge else "speed"
    return _SUBJECTS.get(kind_of(counter), "")
