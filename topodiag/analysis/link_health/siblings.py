"""Find the uplinks that carried less than the others of their switch."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtr

from topodiag.analysis.link_health.counts import Count
from topodiag.analysis.link_health.links import LOOK, REPAIR, lower_switch, on_cable
from topodiag.analysis.link_health.watched import TRAFFIC_READ
from topodiag.analysis.result import Finding
from topodiag.arrays import Floats
from topodiag.probe.counter_kinds import Kind
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.cable_names import cable_name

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


@dataclass(frozen=True)
class Shortfall:
    """An uplink's traffic beside its siblings'."""

    cable: int
    way: str
    share: float
    n_siblings: int
    chance: float
    """That the least of so many sound uplinks would carry as little."""
    load: float
    """The siblings' mean share of their line rate between the readings."""


class Siblings:
    """The bytes over each cable between switches.

    The test is Student's t on the square root of an uplink's bytes against its siblings'. Their variance is
    pooled with that of flows hashed at random, or with a few percent under adaptive routing.
    """

    def __init__(self, fabric: Fabric, counts: Iterable[Count], flows: Floats) -> None:
        """Take the number of flows that left and that entered each switch by its uplinks, in two rows."""
        self._fabric, self._flows = fabric, flows
        self._bytes: dict[int, dict[int, list[Count | None]]] = defaultdict(dict)
        """By switch and uplink, the counts of what went up and what came down."""
        for count in sorted(counts, key=lambda count: count.kind is Kind.SENT):
            cable = count.end.cable
            if (
                count.kind in (Kind.SENT, Kind.RECEIVED)
                and cable is not None
                and fabric.between_switches[cable]
            ):
                lower = lower_switch(fabric, cable)
                down = (fabric.names[lower] == count.end.device) != (count.kind is Kind.SENT)
                if count.n_spans and not (count.was_reset or count.at_maximum or count.doubt):
                    self._bytes[lower].setdefault(cable, [None, None])[down] = count
        self._short = {short.cable: short for switch in self._bytes for short in self._shortfalls(switch)}

    @property
    def has_suspects(self) -> bool:
        """Tell whether any uplink carried less than its siblings."""
        return bool(self._short)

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
        """Tell whether routing gives sound uplinks equal shares. Fixed routes may give one few, or none."""
        return self._fabric.topology.routing in ("adaptive", "ecmp")

    def _shortfalls(self, switch: int) -> Iterator[Shortfall]:
        """Yield each uplink that carried less, for the direction that shows it best."""
        up, down = ({c: n for c, ways in self._bytes[switch].items() if (n := ways[way])} for way in (0, 1))
        sums = [{c: [n] for c, n in up.items()}, {c: [n] for c, n in down.items()}]
        sums.append({cable: [up[cable], down[cable]] for cable in up.keys() & down.keys()})
        flows = (*self._flows[:, switch], self._flows[:, switch].sum())
        found = (s for way, own, n in zip(_WAYS, sums, flows, strict=True) for s in self._test(way, own, n))
        yield from sorted(found, key=lambda short: -short.chance)

    def _test(self, way: str, counts: Mapping[int, Sequence[Count]], n_flows: float) -> Iterator[Shortfall]:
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
        prior = _ADAPTIVE_SPREAD**2 if fabric.topology.routing == "adaptive" else len(roots) / max(n_flows, 1)
        # Several may be slow: take the most that all stand apart from the rest.
        for n_slow in range(len(roots) // 2, 0, -1):
            rest = roots[n_slow:]
            variance = (_PRIOR_WEIGHT * prior + len(rest) * rest.var()) / (_PRIOR_WEIGHT + len(rest) - 1)
            shares = values[:n_slow] / values[n_slow:].mean()
            t = (roots[:n_slow] - rest.mean()) / np.sqrt(variance * (1 + 1 / len(rest)))
            chances = stdtr(_PRIOR_FREEDOM + len(rest) - 1, t) * len(roots) * len(_WAYS)
            if chances[-1] < NAMED and shares[-1] < fabric.topology.marks.peer_warn:
                capacity = line * sum(count.seconds for count in counts[cables[-1]])
                load = float(values[n_slow:].mean() / capacity) if capacity else 0
                for cable, share, chance in zip(cables, shares, chances, strict=False):
                    yield Shortfall(cable, way, float(share), len(rest), chance, load)
                return

    def _findings(
        self, shortfalls: Sequence[Shortfall], possible: Collection[int], lost_bandwidth: bool
    ) -> list[Finding]:
        """Word them. What a slow cable holds back is also missing on its upper switch's other cables."""
        findings, named = [], set[int]()
        for short in sorted(shortfalls, key=lambda short: -self._lacking[short.cable]):
            own = self._lacking[short.cable]
            beside = [other for other in self._short if other in possible and self._meet(short.cable, other)]
            rivals = [other for other in beside if self._lacking[other] > _ALIKE * own]
            victim = any(other in named or _ALIKE * self._lacking[other] > own for other in beside)
            if not victim and len(rivals) < 2:  # more of them point to that switch, or to its routes
                named.add(short.cable)
                findings.append(self._finding(short, rivals, lost_bandwidth))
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

    def _finding(self, short: Shortfall, rivals: Sequence[int], lost_bandwidth: bool) -> Finding:
        fabric = self._fabric
        fails = lost_bandwidth and self._is_spread and short.chance < FAILED
        sure = fails and short.chance < CONFIRMED and not rivals
        switch = fabric.names[lower_switch(fabric, short.cable)]
        others = "other uplink" if short.n_siblings == 1 else f"each of its {short.n_siblings} better uplinks"
        finding = Finding(
            "cable",
            "",
            "fail" if fails and short.share < fabric.topology.marks.peer_fail else "warn",
            f"{switch} {short.way} {short.share:.0%} as much over this cable as over "
            f"{'its ' * (short.n_siblings == 1)}{others}.",
            f"Check both ports' speed, width and error counters. {REPAIR}" if sure else LOOK,
            candidates=tuple(cable_name(fabric, cable) for cable in (short.cable, *rivals) if rivals),
            confirmed=sure,
            from_readings=(TRAFFIC_READ,),
        )
        if not self._is_spread:
            finding = replace(finding, evidence=("Unsure: fixed routes may send less over a sound cable.",))
        return on_cable(fabric, short.cable, finding)
