"""Hold what the ports of a link counted and measured against the thresholds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from scipy.special import gammainc

from topodiag.analysis.link_health.counts import HOSTS, Count
from topodiag.importers.counters.mlxlink import UNKNOWN_LINK
from topodiag.importers.counters.reading import LinkEnd
from topodiag.importers.endpoints import ANY_RAIL
from topodiag.messages import counted
from topodiag.probe.counter_kinds import Kind
from topodiag.topology.model import Cable, LinkLimits
from topodiag.units import format_line_rate

WARN = 0.5
"""A figure warns above this share of its threshold, as in NVIDIA's table of bit error rates."""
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
_OTHER_CAUSES = {
    Kind.BUFFER_OVERRUNS: "the firmware or the settings of either port may be at fault, and not the cable",
    Kind.BAD_PACKETS: "PortRcvErrors also counts packets that were sent malformed",
}
"""Why a counter, by itself, is no ground for replacing a cable."""
_BY_CHANCE = 1e-3
"""A link is over its limit if one just at the limit would count as many errors less often than this."""
_COPPER_BER = 1e-6
_FEW_ERRORS = "too few errors were counted to tell the rate; read the port again later, without clearing it"
_BIT_ERROR_RATES = {
    "raw_ber": "raw",
    "raw_ber_copper": "raw",
    "effective_ber": "effective",
    "symbol_ber": "symbol",
}
_FULL_SPEED = 0.9
"""Tools round a line rate, and differ in whether they count the encoding."""
_RESET = "the counter fell, so it was reset, or the readings are not in the order taken"


@dataclass(frozen=True)
class Symptom:
    """A figure of one port that is near or past its threshold."""

    fails: bool
    text: str
    count: Count | None = None
    doubt: str = ""
    """Why it confirms nothing."""
    gauge: str = ""

    @property
    def link_downs(self) -> float:
        """Return how often it says that the link went down."""
        return self.count.amount if self.count and self.count.kind is Kind.LINK_DOWNS else 0


def count_symptoms(counts: Sequence[Count], limits: LinkLimits) -> Iterator[Symptom]:
    """Yield, for each kind of error on one link, the counter that rose the most if it rose too much."""
    for kind, key in PHYSICAL.items():
        own = [count for count in counts if count.kind is kind and count.total]
        if kind is Kind.INPUT_ERRORS:  # where CRC errors are counted apart, as hosts do, those decide
            apart = {count.end for count in counts if count.kind is Kind.RECEIVE_ERRORS}
            own = [count for count in own if count.source != HOSTS and count.end not in apart]
        limit = getattr(limits, key)
        symptoms = [_symptom(count, kind, limit) for count in own if _figure(count) > WARN * limit]
        if symptoms:
            yield max(symptoms, key=lambda s: (s.fails, not s.doubt, s.count and _figure(s.count)))


def _figure(count: Count) -> float:
    return count.amount if count.kind is Kind.LINK_DOWNS else count.worst_hour


def _symptom(count: Count, kind: Kind, limit: float) -> Symptom:
    over = _figure(count) > limit or count.at_maximum
    if kind is Kind.LINK_DOWNS:
        text = f"went down {counted(max(round(count.amount), 1), 'time')} ({count})"
        text += f", where the threshold is {limit:,g}" * bool(limit)
    else:
        hour = f", {count.worst_hour:,.0f} of them in one hour" * (count.worst_hour < count.total)
        text = f"counted {kind.value.replace('recovery', 'recoverie')}s ({count}{hour})"
        text += f", where the threshold is {limit:,g} an hour" if limit else ", where there should be none"
    doubt = count.doubt or (_RESET if count.was_reset else _OTHER_CAUSES.get(kind, ""))
    return Symptom(over and not count.doubt, f"{port_name(count.end)} {text}", count, doubt)


def gauge_symptoms(
    end: LinkEnd, gauges: Mapping[str, float], limits: LinkLimits, cable: Cable | None
) -> Iterator[Symptom]:
    """Yield a port's speed under its cable's, high bit error rates, and optical power out of bounds."""
    speed, wanted = gauges.get("link_gbits", inf) / 8, cable and cable.gbytes_per_s
    if cable and not speed:
        yield Symptom(True, f"{port_name(end)} has no link", gauge="link_gbits")
    elif wanted and speed < _FULL_SPEED * wanted:
        text = f"runs at {format_line_rate(speed)}, where the topology has {format_line_rate(wanted)}"
        yield Symptom(True, f"{port_name(end)} {text}", gauge="link_gbits")
    yield from _bit_error_symptoms(end, gauges, limits)
    for way, verb in ("rx", "receives"), ("tx", "sends"):
        if (dbm := gauges.get(f"{way}_power_dbm")) is not None:
            low, high = (gauges.get(f"{way}_power_{level}_dbm", dbm) for level in ("low", "high"))
            if not low <= dbm <= high:
                bound = f"under its module's limit of {low:g}" if dbm < low else f"over its module's {high:g}"
                yield Symptom(
                    True, f"{port_name(end)} {verb} light at {dbm:g} dBm, {bound}", gauge=f"{way}_power_dbm"
                )


def _bit_error_symptoms(end: LinkEnd, gauges: Mapping[str, float], limits: LinkLimits) -> Iterator[Symptom]:
    for key, which in _BIT_ERROR_RATES.items():
        rate, limit = gauges.get(key, 0), getattr(limits, key)
        if limit is None:
            usual = _COPPER_BER if key == "raw_ber_copper" else getattr(UNKNOWN_LINK, which)
            limit = gauges.get(f"{which}_ber_limit", usual)
        errors = gauges.get(f"{which}_ber_errors", 0)
        article = "an" if which == "effective" else "a"
        text = f"has {article} {which} bit error rate of {rate:.2g}, where the threshold is {limit:.2g}"
        if _is_surely_over(rate, limit, errors):
            yield Symptom(True, f"{port_name(end)} {text}", gauge=key)
        elif rate > limit:
            yield Symptom(False, f"{port_name(end)} {text}", doubt=_FEW_ERRORS, gauge=key)
        elif _is_surely_over(rate, WARN * limit, errors):
            yield Symptom(False, f"{port_name(end)} {text}", gauge=key)


def _is_surely_over(rate: float, limit: float, errors: float) -> bool:
    """Test a rate that rests on so many errors, as a Poisson count. With 0 for unknown, it is believed."""
    if rate <= limit or errors <= 0:
        return rate > limit
    return round(errors) > 1 and bool(gammainc(errors, errors * limit / rate) < _BY_CHANCE)


def port_name(end: LinkEnd) -> str:
    """Return a port's name for a sentence."""
    node, _, rail = end.device.partition("/")
    if rail == ANY_RAIL and end.port:
        return f"{node}/{end.port}"
    return end.device if "/" in end.device or not end.port else f"{end.device} port {end.port}"


def gravest_first(symptoms: Iterable[Symptom]) -> list[Symptom]:
    """Put failures first, and sure ones before the doubtful."""
    return sorted(symptoms, key=lambda symptom: (not symptom.fails, bool(symptom.doubt)))
