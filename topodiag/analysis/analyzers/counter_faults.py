"""Hold each link's error counters, bit error rates and optics to their thresholds.

A `Symptom` is one value of one port that is near or past its threshold. `FaultyLinks` turns them into a
finding for each link, or one for a switch or a host whose links all went down together.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from statistics import median_low
from typing import NamedTuple

import numpy as np
from scipy.special import gammainc

from topodiag.analysis.analyzers.counter_readings import HOSTS, PHYSICAL, Count, subject_of
from topodiag.analysis.wording import listed
from topodiag.arrays import Bools
from topodiag.core.causes import CAUSES
from topodiag.core.findings import Finding, placed
from topodiag.core.parts import MOST, Part, is_endpoint, lower_switch, widest_parts
from topodiag.importers.counters.mlxlink import UNKNOWN_LINK
from topodiag.importers.counters.reading import LinkEnd
from topodiag.messages import counted
from topodiag.probe.counter_kinds import Kind
from topodiag.topology.fabric import Fabric, cable_name
from topodiag.topology.model import ANY_RAIL, Cable, LinkLimits
from topodiag.units import format_line_rate

WARN = 0.5
"""A value warns above this share of its threshold, as in NVIDIA's table of bit error rates."""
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
_FEWEST_TOGETHER = 3
"""This many of a switch's links must go down before the switch is the likelier cause."""
_IN_A_REBOOT = 4
"""A link may go down this often in one reboot: with the power, the firmware and the driver."""
_TELL_CRC = (
    "This counter also has frames that were too long. Compare the two ports' MTUs, and read their CRC or FEC "
    "errors: only those are evidence against the cable."
)
_ENABLE = "Ask why it was shut down, and enable it: `config interface startup PORT` on SONiC."
LOOK = "Read both its ports again under load, with `mlxlink -m -c` or the like, and replace nothing yet."
_TOGETHER = "Links that go down together share a cause: check the {}, and replace no cable yet."
_SHARED = {"switch": "switch's uptime, log and power", "node": "host's kernel log, NIC driver and power"}
_REBOOT = "only the switch counted it, and the host has no link that stayed up, so it may have been a reboot"


class Link(NamedTuple):
    """A host's cable is its endpoint. A port whose cable the topology does not number is a link by itself."""

    kind: str
    target: str
    endpoint: int | None = None
    cable: int | None = None


def link_at(fabric: Fabric, end: LinkEnd) -> Link:
    """Return the link of which a port is one end."""
    cable = None if end.cable is None else fabric.topology.cables[end.cable]
    for name in (cable.a, cable.b) if cable else (end.device,):
        if name in fabric.topology.index:
            return Link("endpoint", name, endpoint=fabric.topology.index[name])
    if end.cable is None:
        return Link("degraded", str(end))
    return Link("cable", cable_name(fabric, end.cable), cable=end.cable)


def on_cable(fabric: Fabric, cable: int, like: Finding) -> Finding:
    """Return a finding like another, about a cable between switches. Its endpoints are those under it."""
    endpoints = endpoints_under(fabric, cable)
    return replace(like, kind="cable", target=cable_name(fabric, cable), cables=(cable,), endpoints=endpoints)


def endpoints_under(fabric: Fabric, cable: int) -> tuple[int, ...]:
    """Return the endpoints below the lower switch of a cable."""
    below = np.array([lower_switch(fabric, cable)])
    while len(below) and fabric.tier[below[0]] > 1:
        near, far = np.r_[fabric.cable_a, fabric.cable_b], np.r_[fabric.cable_b, fabric.cable_a]
        below = np.unique(far[np.isin(near, below) & (fabric.tier[far] == fabric.tier[below[0]] - 1)])
    return tuple(np.flatnonzero(np.isin(fabric.leaf_of, below)).tolist())


@dataclass(frozen=True)
class Symptom:
    """A value of one port that is near or past its threshold."""

    fails: bool
    text: str
    count: Count | None = None
    caveat: str = ""
    """Why it confirms nothing."""
    gauge: str = ""
    action: str = ""
    """What to do first, if it is no evidence against the cable."""

    @property
    def link_downs(self) -> float:
        """Return how often it says that the link went down."""
        return self.count.amount if self.count and self.count.kind is Kind.LINK_DOWNS else 0

    @property
    def accuses_cable(self) -> bool:
        """Tell whether it is reason enough to work on the cable."""
        return self.fails and not self.caveat and not self.action


class FaultyLinks:
    """The links that have symptoms, whether hosts or switches counted them."""

    def __init__(
        self,
        fabric: Fabric,
        counts: Iterable[Count],
        gauges: Mapping[LinkEnd, Mapping[str, float]],
        launched: Bools,
    ) -> None:
        self._fabric, self._launched, limits = fabric, launched, fabric.topology.link_health
        by_end = defaultdict(list)
        for count in counts:
            by_end[count.end].append(count)
        self._counts: dict[Link, list[Count]] = defaultdict(list)
        for end, own in by_end.items():
            self._counts[link_at(fabric, end)] += own
        symptoms = {link: list(_count_symptoms(own, limits)) for link, own in self._counts.items()}
        for end, levels in gauges.items():
            at_port = _gauge_symptoms(end, levels, limits, self._cable_at(end))
            symptoms.setdefault(link_at(fabric, end), []).extend(at_port)
        self._symptoms = {link: own for link, own in symptoms.items() if own}

    def _cable_at(self, end: LinkEnd) -> Cable | None:
        """Return the cable in a port. Where an endpoint's several could be meant, it is the slowest."""
        if end.cable is not None:
            return self._fabric.topology.cables[end.cable]
        own = self._host_cables.get(end.device, [])
        named = [c for c in own if end.port == (c.a_port if c.a == end.device else c.b_port)]
        cable = min(named or own, key=lambda cable: cable.gbytes_per_s or 0, default=None)
        if cable is None or cable.gbytes_per_s is None or len(own) > 1:
            return cable
        # One cable may stand for all of an endpoint's NICs, or for a bond's two ports. A reading is of one.
        endpoint = self._fabric.topology.endpoints[self._fabric.topology.index[end.device]]
        n_ports = 1 if endpoint.rail == ANY_RAIL else max(len(endpoint.nics), 1)
        if "bond" in endpoint.rail or "bond" in end.port:
            n_ports = max(n_ports, 2)
        return replace(cable, gbytes_per_s=cable.gbytes_per_s / n_ports)

    @cached_property
    def _host_cables(self) -> Mapping[str, list[Cable]]:
        cables = defaultdict(list)
        for cable in self._fabric.topology.cables:
            for device in cable.a, cable.b:
                if is_endpoint(device):
                    cables[device].append(cable)
        return cables

    def down_once(self) -> set[int]:
        """Return the endpoints whose link went down just once, where that is too often."""
        once = (link for link, symptoms in self._symptoms.items() if 0 < _link_downs(symptoms) < 2)
        return {link.endpoint for link in once if link.endpoint is not None}

    def findings(self) -> Iterator[Finding]:
        """Yield a finding for each cause."""
        left = dict(self._symptoms)
        for kind, target, links in self._down_together():
            # One that went down far more often than the others has a fault of its own.
            most = 2 * median_low(_link_downs(self._symptoms[link]) for link in links) + _IN_A_REBOOT
            alike = [link for link in links if link in left and _link_downs(left[link]) <= most]
            if own := {link: left.pop(link) for link in alike}:
                yield self._shared(kind, target, own)
        for link, symptoms in left.items():
            alone = link.endpoint is not None and self._rails[self._fabric.node_of[link.endpoint]] == 1
            yield self._finding(link, self._allowing_for_a_reboot(link, symptoms) if alone else symptoms)

    @cached_property
    def _rails(self) -> Mapping[int, int]:
        return Counter(self._fabric.node_of.tolist())

    def _allowing_for_a_reboot(self, link: Link, symptoms: Sequence[Symptom]) -> list[Symptom]:
        """Only warn of link-downs if the host did not count them too. A reboot clears its counters."""
        counted_by_host = any(
            is_endpoint(count.end.device) and count.total and not count.was_reset
            for count in self._counts.get(link, ())
            if any(
                count.kind is symptom.count.kind
                for symptom in symptoms
                if symptom.count and symptom.link_downs
            )
        )
        return [
            replace(symptom, fails=False, caveat=_REBOOT)
            if 0 < symptom.link_downs <= _IN_A_REBOOT and not counted_by_host
            else symptom
            for symptom in symptoms
        ]

    def _down_together(self) -> Iterator[tuple[str, str, list[Link]]]:
        """Yield the switches, and then the nodes, rails or cluster, nearly all of whose links went down."""
        fabric = self._fabric
        down = [link for link, own in self._symptoms.items() if any(symptom.link_downs for symptom in own)]
        at_hosts = {link.endpoint: link for link in down if link.endpoint is not None}
        at_switch: dict[int, list[Link]] = defaultdict(list)
        for link in down:
            if link.cable is not None:
                at_switch[int(fabric.cable_a[link.cable])].append(link)
                at_switch[int(fabric.cable_b[link.cable])].append(link)
            elif link.endpoint is not None and fabric.leaf_of[link.endpoint] >= 0:
                at_switch[int(fabric.leaf_of[link.endpoint])].append(link)
        for switch, links in at_switch.items():
            if len(links) >= _FEWEST_TOGETHER and not fabric.assumed[switch] and self._is_most(switch, links):
                yield "switch", fabric.names[switch], links
                for link in links:
                    at_hosts.pop(-1 if link.endpoint is None else link.endpoint, None)
        affected = np.isin(np.arange(fabric.n_endpoints), list(at_hosts))
        for kind, target, members in widest_parts(fabric, affected, self._launched | affected):
            if kind == "node" or len(members) >= _FEWEST_TOGETHER:
                yield kind, target, [at_hosts[member] for member in members]

    def _is_most(self, switch: int, links: Sequence[Link]) -> bool:
        """Tell whether these are nearly all of a switch's cables to hosts, or to several other switches."""
        fabric = self._fabric
        hosts = [link.endpoint for link in links if link.endpoint is not None]
        n_hosts = np.sum((fabric.leaf_of == switch) & self._launched)
        if len(set(fabric.node_of[hosts].tolist())) > 1 and len(hosts) > MOST * max(
            n_hosts, _FEWEST_TOGETHER
        ):
            return True
        cables = [link.cable for link in links if link.cable is not None]
        own = fabric.between_switches & ((fabric.cable_a == switch) | (fabric.cable_b == switch))
        neighbours = set((fabric.cable_a[cables] + fabric.cable_b[cables]).tolist())
        return len(neighbours) > 1 and len(cables) > MOST * max(own.sum(), _FEWEST_TOGETHER)

    def _finding(self, link: Link, symptoms: Sequence[Symptom]) -> Finding:
        first, *others = sorted(symptoms, key=lambda symptom: (not symptom.fails, bool(symptom.caveat)))
        sure = first.fails and not first.caveat
        counts = [symptom.count for symptom in symptoms if symptom.count]
        flaps = any(symptom.link_downs for symptom in symptoms)
        is_cable = any(symptom.accuses_cable for symptom in symptoms)
        finding = Finding(
            link.kind,
            link.target,
            "fail" if first.fails else "warn",
            f"{first.text}.",
            CAUSES["cable"].fix if is_cable else first.action if sure else LOOK,
            evidence=(
                *(f"{symptom.text}." for symptom in others),
                *([] if sure else dict.fromkeys(f"Unsure: {s.caveat}." for s in symptoms if s.caveat)),
            ),
            confirmed=sure,
            cause="cable" if is_cable else None,
            intermittent=flaps,
            from_readings=() if first.count and first.count.source == HOSTS else _subjects(symptoms),
            times=tuple(sorted({time for count in counts if count.source == HOSTS for time in count.times})),
        )
        if link.endpoint is not None:
            return placed(self._fabric, link.kind, link.target, [link.endpoint], finding)
        return finding if link.cable is None else on_cable(self._fabric, link.cable, finding)

    def _shared(self, kind: str, target: str, links: Mapping[Link, Sequence[Symptom]]) -> Finding:
        if kind != "switch":
            links = {link: self._allowing_for_a_reboot(link, own) for link, own in links.items()}
        each = [self._finding(link, own) for link, own in links.items()]
        fails = any(finding.severity == "fail" for finding in each)
        return Finding(
            kind,
            target,
            "fail" if fails else "warn",
            f"{counted(len(links), 'link')} went down: {listed([link.target for link in links], 4)}.",
            _TOGETHER.format(_SHARED.get(kind, "switches' uptime and logs, and the subnet manager's log")),
            evidence=(*(finding.summary for finding in each[:3]), *each[0].evidence),
            confirmed=kind == "node" and all(finding.confirmed for finding in each),
            endpoints=tuple(sorted({end for finding in each for end in finding.endpoints})),
            cables=tuple(cable for finding in each for cable in finding.cables),
            intermittent=True,
            from_readings=each[0].from_readings if all(finding.from_readings for finding in each) else (),
            times=tuple(sorted({time for finding in each for time in finding.times})),
        )


def _subjects(symptoms: Iterable[Symptom]) -> tuple[str, ...]:
    """Return what the switches' readings showed of a link, leaving out warnings beside a failure."""
    read = [s for s in symptoms if not (s.count and s.count.source == HOSTS)]
    grave = [symptom for symptom in read if symptom.fails] or read
    return tuple(dict.fromkeys(subject_of(s.count.name if s.count else s.gauge) for s in grave))


def _link_downs(symptoms: Iterable[Symptom]) -> float:
    return max((symptom.link_downs for symptom in symptoms), default=0)


def _count_symptoms(counts: Sequence[Count], limits: LinkLimits) -> Iterator[Symptom]:
    """Yield, for each kind of error on one link, the counter that rose the most if it rose too much."""
    for kind, key in PHYSICAL.items():
        own = [count for count in counts if count.kind is kind and count.total]
        if kind is Kind.INPUT_ERRORS:  # where CRC errors are counted apart, as hosts do, those decide
            apart = {count.end for count in counts if count.kind is Kind.RECEIVE_ERRORS}
            own = [count for count in own if count.source != HOSTS and count.end not in apart]
        limit = getattr(limits, key)
        symptoms = [_symptom(count, kind, limit) for count in own if _compared_value(count) > WARN * limit]
        if symptoms:
            yield max(symptoms, key=lambda s: (s.fails, not s.caveat, s.count and _compared_value(s.count)))


def _compared_value(count: Count) -> float:
    return count.amount if count.kind is Kind.LINK_DOWNS else count.worst_hour


def _symptom(count: Count, kind: Kind, limit: float) -> Symptom:
    over = _compared_value(count) > limit or count.at_maximum
    if kind is Kind.LINK_DOWNS:
        text = f"went down {counted(max(round(count.amount), 1), 'time')} ({count})"
        if limit:
            text += f", where the threshold is {limit:,g}"
    else:
        hour = f", {count.worst_hour:,.0f} of them in one hour" if count.worst_hour < count.total else ""
        text = f"counted {kind.value.replace('recovery', 'recoverie')}s ({count}{hour})"
        text += f", where the threshold is {limit:,g} an hour" if limit else ", where there should be none"
    caveat = count.caveat or (_RESET if count.was_reset else _OTHER_CAUSES.get(kind, ""))
    action = _TELL_CRC if kind is Kind.INPUT_ERRORS else ""
    return Symptom(over and not count.caveat, f"{_port_name(count.end)} {text}", count, caveat, action=action)


def link_down_by(gauges: Mapping[str, float]) -> str | None:
    """Return the gauge that shows a port to have no link, if one does."""
    return next((gauge for gauge in ("link_gbits", "link_up") if gauges.get(gauge) == 0), None)


def _gauge_symptoms(
    end: LinkEnd, gauges: Mapping[str, float], limits: LinkLimits, cable: Cable | None
) -> Iterator[Symptom]:
    """Yield a port's speed under its cable's, high bit error rates, and optical power out of bounds."""
    speed, wanted = gauges.get("link_gbits", inf) / 8, cable and cable.gbytes_per_s
    if cable and gauges.get("link_enabled") == 0:
        yield Symptom(True, f"{_port_name(end)} is disabled", gauge="link_enabled", action=_ENABLE)
    elif cable and (gauge := link_down_by(gauges)):
        yield Symptom(True, f"{_port_name(end)} has no link", gauge=gauge)
    elif wanted and speed < _FULL_SPEED * wanted:
        text = f"runs at {format_line_rate(speed)}, where the topology has {format_line_rate(wanted)}"
        yield Symptom(True, f"{_port_name(end)} {text}", gauge="link_gbits")
    yield from _bit_error_symptoms(end, gauges, limits)
    for way, verb in ("rx", "receives"), ("tx", "sends"):
        if (dbm := gauges.get(f"{way}_power_dbm")) is not None:
            low, high = (gauges.get(f"{way}_power_{level}_dbm", dbm) for level in ("low", "high"))
            if not low <= dbm <= high:
                bound = f"under its module's limit of {low:g}" if dbm < low else f"over its module's {high:g}"
                yield Symptom(
                    True, f"{_port_name(end)} {verb} light at {dbm:g} dBm, {bound}", gauge=f"{way}_power_dbm"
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
            yield Symptom(True, f"{_port_name(end)} {text}", gauge=key)
        elif rate > limit:
            yield Symptom(False, f"{_port_name(end)} {text}", caveat=_FEW_ERRORS, gauge=key)
        elif _is_surely_over(rate, WARN * limit, errors):
            yield Symptom(False, f"{_port_name(end)} {text}", gauge=key)


def _is_surely_over(rate: float, limit: float, errors: float) -> bool:
    """Test a rate that rests on so many errors, as a Poisson count. With 0 for unknown, it is believed."""
    if rate <= limit or errors <= 0:
        return rate > limit
    return round(errors) > 1 and bool(gammainc(errors, errors * limit / rate) < _BY_CHANCE)


def _port_name(end: LinkEnd) -> str:
    """Return a port's name for a sentence."""
    part = Part("endpoint", end.device)
    if part.rail == ANY_RAIL and end.port:
        return f"{part.node}/{end.port}"
    return end.device if is_endpoint(end.device) or not end.port else f"{end.device} port {end.port}"
