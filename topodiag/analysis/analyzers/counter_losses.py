"""Packets that were lost, and whether the fabric's lossless settings are to blame.

Pause frames, ECN marks and CNPs are flow control at work. Our own flows raise them wherever they share a
link, so they never make a finding. Loss does, and it is counted end to end: a sender's retransmissions say
nothing of where its packets were dropped. So loss at many endpoints is one finding about the settings.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from topodiag.analysis.analyzers.counter_faults import endpoints_under, link_at
from topodiag.analysis.analyzers.counter_readings import Count
from topodiag.analysis.wording import name_endpoints
from topodiag.arrays import Bools, Floats
from topodiag.core.findings import Finding, lies_in_trunks, placed
from topodiag.core.parts import levels, widest_parts
from topodiag.messages import counted
from topodiag.probe.counter_kinds import Kind, stalls_a_transfer
from topodiag.topology.fabric import Fabric

STANDS_OUT = 10
"""An endpoint that retransmits this many times as much as the median one is no mere victim."""
_MANY = 3
"""So many endpoints or findings more likely share a cause than have one each."""
_ONE_END = 0.4
"""A lost packet is counted at both ends, so a node at one end of them all has about half of the counts."""
_LEAST_BYTES = 1e9
"""A NIC that sent less carried no load, and its priorities say nothing."""
_RESENT = (Kind.TIMEOUTS, Kind.RETRANSMISSIONS)
_CHECK_THE_PORT = "Read the CRC and FEC errors of its switch port, and that port's PFC and ECN settings."
_CHECK_SETTINGS = (
    "Check that PFC and ECN are on for RoCE's priority on every NIC (`mlnx_qos -i IF`) and switch, and that "
    "`NCCL_IB_TC` maps to it. Then measure again, and replace no cable before that."
)
_CHECK_CLASS = (
    "Set `NCCL_IB_TC` to the fabric's lossless class, and check that `mlnx_qos -i IF` trusts DSCP and maps "
    "it to the priority that has PFC. Then measure again."
)
_CHECK_SWITCHES = "Read the switches' error counters and discards, as with --collect."
_OR_A_CABLE = "Unsure: no discard was read, and a cable that damages packets between switches looks the same."


class Losses:
    """What each endpoint lost. The masks are by endpoint."""

    def __init__(self, fabric: Fabric, counts: Iterable[Count], launched: Bools) -> None:
        self._fabric, self._launched = fabric, launched
        self._limit = fabric.topology.link_health.retransmissions
        self._largest: dict[Kind | None, dict[int, Count]] = {}
        """By kind and endpoint, the counter that rose the most."""
        stalled = np.zeros(fabric.n_endpoints, bool)
        for count in sorted((count for count in counts if count.total), key=lambda count: count.worst_hour):
            link = link_at(fabric, count.end)
            if link.endpoint is not None:
                self._largest.setdefault(count.kind, {})[link.endpoint] = count
                if count.worst_hour > self._limit and not count.caveat:
                    stalled[link.endpoint] |= stalls_a_transfer(count.counter)
            elif link.cable is not None and count.kind is Kind.DISCARDS:
                below = endpoints_under(fabric, link.cable)
                self._largest.setdefault(count.kind, {}).update(dict.fromkeys(below, count))
        self._resent = self._hourly(*_RESENT) > self._limit
        self._discarded = self._hourly(Kind.DISCARDS) > self._limit
        self._outside_pfc = self._hourly(Kind.LOSSY_BYTES) > np.maximum(
            self._hourly(Kind.LOSSLESS_BYTES), _LEAST_BYTES
        )
        self._misclassified = self._outside_pfc & self._resent
        timeouts = self._hourly(Kind.TIMEOUTS)
        usual = np.quantile(timeouts[launched], 0.5, method="lower") if launched.any() else 0
        self._timed_out = timeouts > max(self._limit, STANDS_OUT * usual)
        for endpoint, count in self._largest.get(Kind.TIMEOUTS, {}).items():
            self._timed_out[endpoint] &= not count.caveat
        self._failing = self._timed_out | stalled
        """Timeouts fail however many endpoints have them. To stand out only says where the fault lies."""
        self._suspects = self._find_suspects()

    def _hourly(self, *kinds: Kind) -> Floats:
        """Return the most that a counter of these kinds rose in an hour."""
        most = np.zeros(self._fabric.n_endpoints)
        for own in (self._largest.get(kind, {}) for kind in kinds):
            most[list(own)] = np.maximum(most[list(own)], [count.worst_hour for count in own.values()])
        return most

    def _find_suspects(self) -> Bools:
        """Return the few endpoints, if any, that were one end of all that was lost."""
        if self._misclassified.any():
            return np.zeros_like(self._resent)
        if 0 < self._timed_out.sum() < _MANY:
            return self._timed_out
        if self._resent.sum() < _MANY:
            return self._resent
        node_of = self._fabric.node_of
        by_node = np.bincount(node_of, self._hourly(*_RESENT), minlength=2)
        second, first = np.sort(by_node)[-2:]
        alone = first >= max(_ONE_END * by_node.sum(), 2 * second)
        return np.asarray(self._resent & (node_of == by_node.argmax()) & alone)

    def hints(self) -> Iterator[Finding]:
        """Yield the few parts that retransmit. Only timeouts fail, unconfirmed."""
        fabric = self._fabric
        for kind, target, members in widest_parts(fabric, self._suspects, self._launched | self._suspects):
            finding = Finding(kind, target, "warn", self._summary(members, _RESENT), _CHECK_THE_PORT)
            if self._failing[members].any():
                finding = replace(finding, severity="fail")
            if self._discarded[members].all() and not self._is_infiniband:
                finding = replace(finding, cause="congestion", action=_CHECK_SETTINGS)
            yield placed(fabric, kind, target, members, finding)

    def common_cause(self, findings: Sequence[Finding]) -> tuple[Finding, Collection[str]] | None:
        """Return the one finding on the settings, with the ids of the slow traffic that it explains."""
        lossy = self._resent | self._discarded
        unreported = self._failing.any() and not any(f.severity == "fail" for f in findings)
        if lossy.sum() < _MANY and not (self._misclassified.any() or unreported):
            return None
        effects = self._explained(findings, lossy)
        # A link that is dead or damages packets makes all who cross it retransmit.
        if any(
            f.severity == "fail" and _may_lose_packets(self._fabric, f) for f in findings if f not in effects
        ):
            effects = self._explained(findings, self._discarded | self._misclassified)
        ids = {effect.id for effect in effects}
        if not (ids or unreported) and (
            not self._resent.any() or self._suspects.any() or any(f.severity == "fail" for f in findings)
        ):
            return None
        finding = self._on_settings(self._misclassified if self._misclassified.any() else lossy)
        if unreported:  # it takes in any warning on the same part
            return finding, {*ids, finding.id}
        return None if finding.id in {other.id for other in findings} - ids else (finding, ids)

    def _explained(self, findings: Sequence[Finding], lossy: Bools) -> list[Finding]:
        """Return the slow traffic that loss explains: what is wide, and what is scattered over many parts.

        A rail, or a part that was slow with every partner, may well have a fault of its own. It must also
        differ from the endpoints that were not slow, in its traffic class or in how much it lost.
        """
        if self._is_infiniband:
            return []
        throttled = self._discarded | (self._hourly(Kind.PAUSES, Kind.CNPS) > self._limit)
        slow = [
            finding
            for finding in findings
            if finding.traits.width is not None
            and finding.ratio
            and finding.cause in (None, "congestion")
            and not (finding.confirmed and finding.kind in ("cable", "switch"))
            and _mostly(lossy, finding)
        ]
        peers = self._launched.copy()
        for finding in findings:
            if finding.ratio is not None and finding.kind != "cluster":
                peers[list(finding.endpoints)] = False
        lost = self._hourly(*_RESENT, Kind.DISCARDS)
        lost_more = lost > STANDS_OUT * (np.median(lost[peers]) if peers.any() else 0)
        odd_class = self._misclassified & (2 * self._outside_pfc[peers].sum() <= peers.sum())
        sure = [
            f
            for f in slow
            if f.kind == "cluster" or _mostly(odd_class, f) or (f.kind == "rail" and _mostly(lost_more, f))
        ]
        confirmed = [f for f in slow if f not in sure and f.confirmed and _mostly(throttled & lost_more, f)]
        scattered = [f for f in slow if f not in sure and not f.confirmed and f.kind != "rail"]
        scattered += confirmed if len(confirmed) >= _MANY else []
        n_parts = sum(len(f.endpoints) // 2 if f.kind == "path" else 1 for f in scattered)  # a path's pairs
        return [*sure, *scattered] if sure or n_parts >= _MANY else []

    def _on_settings(self, affected: Bools) -> Finding:
        members = np.flatnonzero(affected).tolist()
        kind, target = self._narrowest_part(members)
        resent = np.flatnonzero(affected & self._resent).tolist()
        discarded = np.flatnonzero(self._discarded).tolist()
        said = [self._summary(resent, _RESENT)] if resent else []
        said += [self._summary(discarded, (Kind.DISCARDS,))] if discarded else []
        action = _CHECK_SETTINGS
        if self._misclassified.any():
            said, action = [self._sent_outside_pfc(members), *said], _CHECK_CLASS
        elif self._is_infiniband:
            action = _CHECK_SWITCHES
        elif not discarded:
            said, action = [*said, _OR_A_CABLE], f"{_CHECK_SWITCHES} {_CHECK_SETTINGS}"
        return Finding(
            kind,
            target,
            "fail" if self._failing.any() else "warn",
            said[0],
            action,
            evidence=tuple(said[1:]),
            endpoints=tuple(members),
            cause=None if self._is_infiniband else "congestion",
        )

    def _narrowest_part(self, members: Sequence[int]) -> tuple[str, str]:
        if len(members) == 1:
            return "endpoint", self._fabric.names[members[0]]
        return next(
            (kind, names[groups[0]])
            for kind, group_of, names in reversed(levels(self._fabric))
            if len(groups := np.unique(group_of[list(members)])) == 1 and groups[0] >= 0
        )

    def _summary(self, members: Sequence[int], kinds: Sequence[Kind]) -> str:
        """Name the largest count past the threshold. Timeouts come first, as each stalls a transfer."""
        own = (self._largest.get(kind, {}).get(member) for kind in kinds for member in members)
        past = (count for count in own if count and count.worst_hour > self._limit)
        count = max(past, key=lambda count: (count.kind is Kind.TIMEOUTS, count.worst_hour))
        threshold = f"where the threshold is {self._limit:,g} an hour"
        if count.kind is Kind.DISCARDS:
            ports = f"Ports that serve {counted(len(members), 'endpoint')}"
            return f"{ports} discarded packets, most of all {count.end} ({count}), {threshold}."
        who = count.end.device
        if len(members) > 1:
            who = f"{counted(len(members), 'endpoint')}, most of all {who},"
        return f"{who} retransmitted ({count}), {threshold}."

    def _sent_outside_pfc(self, members: Sequence[int]) -> str:
        lossy, lossless = (
            self._hourly(k)[list(members)].sum() for k in (Kind.LOSSY_BYTES, Kind.LOSSLESS_BYTES)
        )
        who = name_endpoints(self._fabric.topology, members)
        return f"{who} sent {lossy / (lossy + lossless):.0%} of the bytes in priorities that have no PFC."

    def notes(self) -> Iterator[str]:
        """Yield a note on the NICs whose traffic missed the lossless priority, though none was lost."""
        if members := np.flatnonzero(self._outside_pfc & ~self._resent).tolist():
            yield f"{self._sent_outside_pfc(members)} RoCE there may lose packets under load: see NCCL_IB_TC"

    @property
    def _is_infiniband(self) -> bool:
        """Tell a fabric that is lossless with no settings. Only InfiniBand's tools give switches GUIDs."""
        return any(switch.guid for switch in self._fabric.topology.switches)


def _mostly(mask: Bools, finding: Finding) -> bool:
    return 2 * int(mask[list(finding.endpoints)].sum()) > len(finding.endpoints)


def _may_lose_packets(fabric: Fabric, finding: Finding) -> bool:
    return finding.ratio == 0 or finding.cause == "cable" or lies_in_trunks(fabric, finding)
