"""What ports and GPUs counted during a run: the hosts' own counters, and any readings of the switches.

- `counter_readings` works out what rose between the readings.
- `counter_faults` finds the links whose errors are past a threshold.
- `Siblings` finds the uplinks that carried less than the others of their switch.
- `counter_losses` finds the NICs that lose packets, and the settings that let them.

A counter that makes no finding is still shown: as evidence on a finding that lies there, or else in a note.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import betainc, stdtr

from topodiag.analysis.analyzer import Analyzer, Evidence, Findings, Item, RunState, Step
from topodiag.analysis.analyzers.counter_faults import (
    LOOK,
    FaultyLinks,
    Link,
    link_at,
    link_down_by,
    on_cable,
)
from topodiag.analysis.analyzers.counter_losses import Losses
from topodiag.analysis.analyzers.counter_readings import (
    HOSTS,
    PHYSICAL,
    TRAFFIC,
    TRAFFIC_READ,
    Count,
    PortEvidence,
    rises_between,
)
from topodiag.analysis.result import Result
from topodiag.analysis.wording import listed
from topodiag.arrays import Floats, Ints, mix, split
from topodiag.capabilities import Layer, capabilities
from topodiag.core.findings import Finding, lies_in_trunks
from topodiag.core.parts import is_endpoint, lower_switch
from topodiag.errors import InputError
from topodiag.importers.counters.files import load_readings, load_stored, stored_readings
from topodiag.importers.counters.reading import LinkEnd, Ports
from topodiag.journal.records import Launch, StepEnd
from topodiag.messages import counted
from topodiag.probe.counter_kinds import AT_MAXIMUM, CONGESTION, LINK_STATES, Kind, kind_of
from topodiag.topology.fabric import Crosses, Fabric, cable_name

MOST_SHOWN = 3
_STUCK = "counters are stuck at their maximum, and can show no rise: {}"
_ONCE = "with only one reading, these errors may be old, and decide nothing: {}"
_NEVER_SHOWN = (Kind.LOSSLESS_BYTES, Kind.LOSSY_BYTES, *TRAFFIC)
_FIND_THE_CAUSE = (
    "Read both ports' speed, width and error counters. If one is low or rising, clean and reseat the cable."
)
NAMED, FAILED, CONFIRMED = 0.05, 0.01, 0.002
"""Where bandwidth was lost, the chances among a switch's uplinks that name, fail and confirm a cable."""
ALONE = 1e-4
"""The chance, among all uplinks, that earns a warning where no bandwidth was lost."""
FULL_LOAD = 0.5
_ADAPTIVE_SPREAD = 0.03
_PRIOR_WEIGHT, _PRIOR_FREEDOM = 4, 12
"""The spread that the routing should give counts for this many siblings, and degrees of freedom."""
_ALIKE = 0.8
"""Of two cables of one switch, one that lacks this share of what the other lacks could be the cause."""
_LEAST_BYTES, _LEAST_S = 1e6, 0.01
"""Uplinks that carried less than these, the second at their line rate, were idle."""
_SAME_SPAN = 0.05
"""Ports are polled one after another, so their spans differ by up to this share."""
_UNROUTED = 1e-3
"""Under fixed routes, a cable with less than this share of the traffic is on no route."""
_WAYS = ("sent", "received", "carried")
_PAIR_SLOTS = 4096
"""For each leaf, which bounds the memory of a long run. Pairs that share one only make the test warier."""


class Counters(Analyzer):
    """The counters and GPU temperatures of each step's end, and the readings that came with the run."""

    reads = Evidence.COUNTERS

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._ports = Ports(self.fabric.topology)
        self._unread: list[str] = []
        self._readings = load_readings(state.run.counters, self._ports)
        self._reads_switches = bool(self._readings or stored_readings(state.run.folder))
        self._host_counts: dict[tuple[int, str], Count] = {}
        self._celsius = np.full(self.fabric.n_endpoints, np.nan)
        self._pairs = HashedPairs(self.fabric)
        self._during: tuple[float, float] | None = None
        """The run's first and last time, if its records say when the traffic really ran."""
        self._evidence = PortEvidence()
        self._notes = _CounterNotes(self.fabric, [], self._evidence)
        self._loss_notes: list[str] = []
        self.add(state.launch)

    def add(self, item: Item) -> None:
        """Take in what the hosts counted, and how long and where the traffic ran."""
        if isinstance(item, Step):
            if self._reads_switches:
                for round_ in (round_ for rounds in item.turns.values() for round_ in rounds):
                    self._pairs.add(round_.src, round_.dst)
            time = max((round_.time for rounds in item.turns.values() for round_ in rounds), default=0)
        else:
            time = item.time
        if isinstance(item, Launch) and capabilities(item.transport).timed and not item.simulated:
            self._during = self._during or (time, time)
        elif isinstance(item, StepEnd):
            self._add_counts(item)
        self._during = self._during and (self._during[0], max(self._during[1], time))

    def with_measurements(self, result: Result) -> Result:
        """Work out what rose between the readings, and add the cables on which each subject was read."""
        for path in reversed(stored_readings(self.state.run.folder)):  # a job adds to them until it ends
            try:
                self._readings[:0] = load_stored(path, self._ports)
            except InputError as error:  # the run still has its verdict
                self._unread.insert(0, f"reading {path.name} of the counters was left out: {error.problem}")
        if not self._readings:
            return result
        n_ports = 2 * int(self.fabric.described.sum())
        self._evidence = rises_between(self._readings, self._ports, n_ports, self._during)
        return replace(result, watched_cables=self._evidence.watched_cables(self.fabric))

    def findings(self, result: Result) -> Findings:
        """Return the links with errors, and what traffic counters and retransmissions hint at."""
        if not self._readings and not self._host_counts:
            return Findings()
        fabric, evidence, launched = self.fabric, self._evidence, self.state.launched
        counts = [*self._host_counts.values(), *evidence.counts]
        self._notes = _CounterNotes(fabric, counts, evidence)
        links = FaultyLinks(fabric, counts, evidence.gauges, launched)
        siblings = Siblings(fabric, evidence.counts, self._pairs.by_switch())
        losses = Losses(fabric, counts, launched)
        source = capabilities(self.state.launch.transport)
        self._loss_notes = list(losses.notes()) if Layer.RDMA in source.tests or source.imported else []
        return Findings(
            at_ports=list(links.findings()),
            down_once=links.down_once(),
            links_behind=siblings.behind,
            hints=[*losses.hints(), *siblings.alone(result.coverage.uplink_load)],
            common_cause=losses.common_cause,
        )

    def evidence_on(self, finding: Finding) -> Iterator[str]:
        """Yield what a finding's ports counted, and how hot its hottest GPU was."""
        yield from self._notes.on(finding)
        if known := [end for end in finding.endpoints if np.isfinite(self._celsius[end])]:
            hottest = max(known, key=lambda end: self._celsius[end])
            peak = f"the GPU of {self.fabric.names[hottest]} peaked at {self._celsius[hottest]:.0f} °C"
            yield f"{peak}, and the median GPU at {np.nanmedian(self._celsius):.0f} °C"

    def notes(self, findings: Sequence[Finding]) -> list[str]:
        """Return the counters that rose where no finding lies, and those that could not be used."""
        return [*self._unread, *self._loss_notes, *self._notes.notes(findings)]

    def _add_counts(self, end: StepEnd) -> None:
        for endpoint, rises in end.counters.items():
            for reported, rise in rises.items():
                name = reported.removesuffix(AT_MAXIMUM)
                new = Count(LinkEnd(self.fabric.names[endpoint]), HOSTS, name)
                count = self._host_counts.setdefault((endpoint, name), new)
                count.add(max(rise, 0), self.state.step_seconds, end.time)
                count.at_maximum |= name != reported
        warm = list(end.gpu_celsius)
        self._celsius[warm] = np.fmax(self._celsius[warm], list(end.gpu_celsius.values()))


class HashedPairs:
    """How many independent choices of an uplink each switch made.

    A switch may hash by address alone, so a pair that meets again takes the same cable, and only weighs more.
    Flows that are split into pairs of the weights w vary as (Σw)² / Σw² equal ones would.
    """

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._weights: dict[int, Ints] = defaultdict(lambda: np.zeros((2, _PAIR_SLOTS), np.int32))
        """By leaf, the flows of each pair that left it and that entered it by its uplinks."""

    def add(self, src: Ints, dst: Ints) -> None:
        """Take in the flows of a round."""
        far = self._fabric.crosses(src, dst) == Crosses.SPINE
        src, dst = src[far], dst[far]
        slots = mix(mix(np.minimum(src, dst), 0), np.maximum(src, dst)) % _PAIR_SLOTS
        for way, ends in enumerate((src, dst)):
            for leaf, rows in split(self._fabric.leaf_of[ends]):
                np.add.at(self._weights[int(leaf)][way], slots[rows], 1)

    def by_switch(self) -> Floats:
        """Return a row for each of `_WAYS`. A hash may be symmetric, so both directions make one pair."""
        tier = self._fabric.tier
        choices = np.zeros((len(_WAYS), len(tier)))
        for leaf, own in self._weights.items():
            weights = np.vstack([own, own.sum(axis=0)]).astype(float)
            choices[:, leaf] = weights.sum(axis=1) ** 2 / np.maximum(np.square(weights).sum(axis=1), 1)
        # Each switch above has an even share of the leaves' pairs, of which half leave their pod.
        peers = np.bincount(np.maximum(tier, 0))[np.maximum(tier, 0)]
        return np.where(tier > 1, choices.sum(axis=1, keepdims=True) / 2 / peers, choices)


@dataclass(frozen=True)
class _Shortfall:
    """An uplink's traffic beside its siblings'."""

    cable: int
    way: str
    share: float
    n_siblings: int
    chance: float
    """That the least of so many healthy uplinks would carry as little."""
    load: float
    """The siblings' mean share of their line rate between the readings."""


class Siblings:
    """The bytes over each uplink, beside those over the other uplinks of its switch.

    The test is Student's t on the square root of an uplink's bytes against its siblings'. Their variance is
    pooled with that of pairs hashed at random, or with a few percent under adaptive routing. Few pairs
    often miss a cable altogether, so under a hash the chance is never less than the binomial one.
    """

    def __init__(self, fabric: Fabric, counts: Iterable[Count], flows: Floats) -> None:
        """`flows` is what `HashedPairs.by_switch` returns."""
        self._fabric, self._flows = fabric, flows
        self._bytes: dict[int, dict[int, list[Count | None]]] = defaultdict(dict)
        """By switch and uplink, the counts of what went up and what came down."""
        for count in sorted(counts, key=lambda count: count.kind is Kind.SENT):
            cable = count.end.cable
            if count.kind in TRAFFIC and cable is not None and fabric.between_switches[cable]:
                lower = lower_switch(fabric, cable)
                down = (fabric.names[lower] == count.end.device) != (count.kind is Kind.SENT)
                if count.n_spans and not (count.was_reset or count.at_maximum or count.caveat):
                    self._bytes[lower].setdefault(cable, [None, None])[down] = count
        self._short = {short.cable: short for switch in self._bytes for short in self._shortfalls(switch)}

    def behind(self, slow: Finding) -> list[Finding]:
        """Return those that carried less, of the uplinks in which some slow traffic lies or may lie."""
        fabric = self._fabric
        if not self._short:
            return []
        if slow.traits.part != "cable" and lies_in_trunks(fabric, slow):
            return self.among(set(slow.cables), surely_there=True)
        if slow.confirmed or slow.traits.part not in ("path", "endpoint"):
            return []
        leaves = fabric.leaf_of[list(slow.endpoints)]
        at_leaves = np.isin(fabric.cable_a, leaves) | np.isin(fabric.cable_b, leaves)
        return self.among(
            set(np.flatnonzero(at_leaves & fabric.between_switches).tolist()), surely_there=False
        )

    def among(self, cables: Collection[int], surely_there: bool) -> list[Finding]:
        """Return findings for those that carried less, of some cables among which bandwidth was lost.

        Unless it was `surely_there`, and not in a collision, it might have pointed to any switch.
        """
        tries = 1 if surely_there else len(self._bytes)
        own = (self._short[cable] for cable in cables if cable in self._short)
        named = [replace(short, chance=short.chance * tries) for short in own if short.chance * tries < NAMED]
        return self._findings(named, cables if surely_there else self._short, True)

    def alone(self, uplink_load: Mapping[str, float]) -> list[Finding]:
        """Return warnings for the uplinks that carried far less under full load, beyond any chance."""
        fabric = self._fabric
        sure = [
            short
            for short in self._short.values()
            if short.chance * len(self._bytes) < ALONE
            and short.share < fabric.topology.marks.peer_fail
            and max(short.load, uplink_load.get(fabric.names[lower_switch(fabric, short.cable)], 0))
            >= FULL_LOAD
        ]
        return self._findings(sure, self._short, False) if self._is_spread else []

    @property
    def _is_spread(self) -> bool:
        """Tell whether routing gives healthy uplinks equal shares. Fixed routes may give one few, or none."""
        return self._fabric.topology.routing in ("adaptive", "ecmp")

    def _shortfalls(self, switch: int) -> Iterator[_Shortfall]:
        """Yield each uplink that carried less, for the direction that shows it best."""
        up, down = ({c: n for c, ways in self._bytes[switch].items() if (n := ways[way])} for way in (0, 1))
        sums = [{c: [n] for c, n in up.items()}, {c: [n] for c, n in down.items()}]
        sums.append({cable: [up[cable], down[cable]] for cable in up.keys() & down.keys()})
        flows = self._flows[:, switch]
        found = (s for way, own, n in zip(_WAYS, sums, flows, strict=True) for s in self._test(way, own, n))
        yield from sorted(found, key=lambda short: -short.chance)

    def _test(self, way: str, counts: Mapping[int, Sequence[Count]], n_flows: float) -> Iterator[_Shortfall]:
        fabric = self._fabric
        # Only cables of one speed that were read equally often, and for as long, are alike.
        span = np.median([own[0].seconds for own in counts.values()] or [0])
        counts = {c: own for c, own in counts.items() if abs(own[0].seconds - span) <= _SAME_SPAN * span}
        kinds = {c: (own[0].n_spans, fabric.topology.cables[c].gbytes_per_s) for c, own in counts.items()}
        usual = Counter(kinds.values()).most_common(1)
        carried = {c: sum(count.amount for count in counts[c]) for c in counts if kinds[c] == usual[0][0]}
        least = -1 if self._is_spread else _UNROUTED * max(carried.values(), default=0)
        cables = sorted((cable for cable in carried if carried[cable] > least), key=carried.__getitem__)
        values = np.array([carried[cable] for cable in cables])
        line = 1e9 * (usual[0][0][1] or 0) if usual else 0
        if len(cables) < 2 or np.median(values) < max(_LEAST_BYTES, _LEAST_S * line):
            return
        roots = 2 * np.sqrt(values / values.mean())  # these vary alike, whatever a count's size
        adaptive, n_flows = fabric.topology.routing == "adaptive", max(n_flows, 1)
        prior = _ADAPTIVE_SPREAD**2 if adaptive else len(roots) / n_flows
        # Several may be slow: take the most that all stand apart from the rest.
        for n_slow in range(len(roots) // 2, 0, -1):
            rest = roots[n_slow:]
            variance = (_PRIOR_WEIGHT * prior + len(rest) * rest.var()) / (_PRIOR_WEIGHT + len(rest) - 1)
            shares = values[:n_slow] / values[n_slow:].mean()
            t = (roots[:n_slow] - rest.mean()) / np.sqrt(variance * (1 + 1 / len(rest)))
            chances = stdtr(_PRIOR_FREEDOM + len(rest) - 1, t)
            if not adaptive:
                drawn = n_flows * values[:n_slow] / values.sum()
                chances = np.maximum(chances, betainc(n_flows - drawn, drawn + 1, 1 - 1 / len(roots)))
            chances *= len(roots) * len(_WAYS)
            if chances[-1] < NAMED and shares[-1] < fabric.topology.marks.peer_warn:
                capacity = line * sum(count.seconds for count in counts[cables[-1]])
                load = float(values[n_slow:].mean() / capacity) if capacity else 0
                for cable, share, chance in zip(cables, shares, chances, strict=False):
                    yield _Shortfall(cable, way, float(share), len(rest), chance, load)
                return

    def _findings(
        self, shortfalls: Sequence[_Shortfall], possible: Collection[int], lost_bandwidth: bool
    ) -> list[Finding]:
        """Describe them. What a slow cable holds back is also missing on its upper switch's other cables."""
        findings, named = [], set[int]()
        for short in sorted(shortfalls, key=lambda short: -self._lacking[short.cable]):
            own = self._lacking[short.cable]
            beside = [other for other in self._short if other in possible and self._meet(short.cable, other)]
            as_likely = [other for other in beside if self._lacking[other] > _ALIKE * own]
            victim = any(other in named or _ALIKE * self._lacking[other] > own for other in beside)
            if not victim and len(as_likely) < 2:  # more of them point to that switch, or to its routes
                named.add(short.cable)
                findings.append(self._finding(short, as_likely, lost_bandwidth))
        return findings

    @cached_property
    def _lacking(self) -> Mapping[int, float]:
        """Return how many bytes fewer each suspect carried than its siblings did, both ways together."""
        lacking = {}
        for cable in self._short:
            uplinks = self._bytes[lower_switch(self._fabric, cable)]
            total = {c: sum(count.amount for count in ways if count) for c, ways in uplinks.items()}
            lacking[cable] = float(np.mean([n for c, n in total.items() if c != cable])) - total[cable]
        return lacking

    def _meet(self, cable: int, other: int) -> bool:
        """Tell whether two uplinks lead from different switches to the same one."""
        fabric = self._fabric
        lower = [lower_switch(fabric, each) for each in (cable, other)]
        upper = fabric.cable_a[[cable, other]] + fabric.cable_b[[cable, other]] - lower
        return bool(lower[0] != lower[1] and upper[0] == upper[1])

    def _finding(self, short: _Shortfall, as_likely: Sequence[int], lost_bandwidth: bool) -> Finding:
        fabric = self._fabric
        fails = lost_bandwidth and self._is_spread and short.chance < FAILED
        sure = fails and short.chance < CONFIRMED and not as_likely
        switch = fabric.names[lower_switch(fabric, short.cable)]
        others = (
            f"each of its {short.n_siblings} better uplinks" if short.n_siblings > 1 else "its other uplink"
        )
        finding = Finding(
            "cable",
            "",
            "fail" if fails and short.share < fabric.topology.marks.peer_fail else "warn",
            f"{switch} {short.way} {short.share:.0%} as much over this cable as over {others}.",
            _FIND_THE_CAUSE if sure else LOOK,
            candidates=tuple(cable_name(fabric, cable) for cable in (short.cable, *as_likely) if as_likely),
            confirmed=sure,
            from_readings=(TRAFFIC_READ,),
        )
        if not self._is_spread:
            finding = replace(finding, evidence=("Unsure: fixed routes may send less over a healthy cable.",))
        return on_cable(fabric, short.cable, finding)


class _CounterNotes:
    """What rose on each link, and what could not be counted."""

    def __init__(self, fabric: Fabric, counts: Sequence[Count], evidence: PortEvidence) -> None:
        self._fabric, self._counts, self._evidence = fabric, counts, evidence
        self._risen: dict[Link, list[Count]] = defaultdict(list)
        for count in sorted(counts, key=lambda count: (count.kind not in PHYSICAL, -count.total)):
            is_error = count.source == HOSTS or count.kind not in (Kind.OTHER, None)
            if count.total and is_error and count.kind not in _NEVER_SHOWN:
                self._risen[link_at(fabric, count.end)].append(count)
        self._stuck: dict[Link, list[str]] = defaultdict(list)
        for count in counts:
            if count.at_maximum and count.kind not in CONGESTION:
                self._stuck[link_at(fabric, count.end)].append(count.name)
        self._old: dict[Link, list[str]] = defaultdict(list)
        for end, counters in evidence.read_once.items():
            for name, value in counters.items():
                if value and kind_of(name) in PHYSICAL:
                    self._old[link_at(fabric, end)].append(f"{name} {value:,.0f}")

    def on(self, finding: Finding) -> list[str]:
        """Return what the ports of a finding counted."""
        risen, old = (_links_of([finding], links) for links in (self._risen, self._old))
        stuck = _links_of([finding], self._stuck)
        return [
            *self._rises(risen),
            *([_ONCE.format(_each(old, self._old))] if old else []),
            *([_STUCK.format(_each(stuck, self._stuck))] if stuck else []),
        ]

    def notes(self, findings: Iterable[Finding]) -> Iterator[str]:
        """Yield the notes on the run."""
        findings, evidence = list(findings), self._evidence
        accused = set(_links_of(findings, self._risen))
        for text in self._rises([link for link in self._risen if link not in accused]):
            yield f"with no finding there, {text}"
        levels = any(own.keys() - LINK_STATES for own in evidence.gauges.values())
        if evidence.read_once and not (evidence.counts or evidence.swept or levels or self._old):
            yield "one reading of the counters shows no rise; give one from before the load, and one after"
        if self._old:
            yield f"{_ONCE.format(_each(self._old, self._old))}; give a second reading, taken after some load"
        if self._stuck:
            yield f"{_STUCK.format(_each(self._stuck, self._stuck))}; clear them, and run again"
        if reset := list(dict.fromkeys(str(count.end) for count in self._counts if count.was_reset)):
            yield (
                f"counters fell on {listed(reset, MOST_SHOWN)}: they were reset, and count only from then, "
                "or the readings are not in the order taken"
            )
        if unknown := sorted({c.name for c in evidence.counts if c.kind is None and c.source == "CSV"}):
            yield f"these counters are not known, and were not analyzed: {listed(unknown)}"
        unplaced = (end for end in evidence.gauges if end.cable is None and not is_endpoint(end.device))
        if down := [str(end) for end in unplaced if link_down_by(evidence.gauges[end])]:
            yield (
                f"there is no link at {listed(down, MOST_SHOWN)}, but the topology has no port numbers to "
                "say whether there should be"
            )
        if outside := list(map(str, evidence.outside)):
            yield (
                f"the counters of {counted(len(outside), 'port')} that no cable of the topology has were not "
                f"analyzed: {listed(outside, MOST_SHOWN)}"
            )

    def _rises(self, links: Iterable[Link]) -> Iterator[str]:
        by_noise = sorted(links, key=lambda link: (-self._risen[link][0].total, link.target))
        errors = {link: [str(c) for c in self._risen[link] if c.kind not in CONGESTION] for link in by_noise}
        if own := [link for link in by_noise if errors[link]]:
            yield f"error counters rose on {_each(own, errors)}"
        # A driver counts one pause frame under several names, so the largest stands for its kind.
        largest = {link: {c.kind: str(c) for c in reversed(self._risen[link])} for link in by_noise}
        signs = {link: [own[kind] for kind in CONGESTION if kind in own] for link, own in largest.items()}
        if own := [link for link in by_noise if signs[link]]:
            kinds = [f"{kind.value}s" for kind in CONGESTION if any(kind in largest[link] for link in own)]
            yield f"congestion counters rose on {_each(own, signs, len(CONGESTION))}: {listed(kinds)}"


def _links_of(findings: Sequence[Finding], links: Collection[Link]) -> list[Link]:
    """Return those of some links on which findings lie. The endpoints of a `cable` are only its victims."""
    endpoints = {end for finding in findings if finding.traits.part != "cable" for end in finding.endpoints}
    cables = {cable for finding in findings for cable in finding.cables}
    targets = {finding.target for finding in findings}
    return [
        link for link in links if link.endpoint in endpoints or link.cable in cables or link.target in targets
    ]


def _each(links: Iterable[Link], texts: Mapping[Link, Sequence[str]], most: int = MOST_SHOWN) -> str:
    return listed([f"{link.target} ({listed(texts[link], most)})" for link in links], MOST_SHOWN)
