"""What one counter of one port counted during a run."""

from dataclasses import dataclass, field

from topodiag.importers.counters.reading import LinkEnd
from topodiag.probe.counter_kinds import Kind, kind_of, unit_of

HOUR_S = 3600.0
HOSTS = "hosts"
"""The source of the counts that the ranks took themselves."""
_MOST_TIMES = 100


@dataclass
class Count:
    """Rises are added in the order of time. One in a longer span than an hour is spread evenly over it."""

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
    doubt: str = ""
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
        return f"{self.name} +{self.total:,.0f}{' or more' * self.at_maximum}"
