"""Retransmissions are counted end to end: congestion raises them, as does a fault anywhere on the path."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from topodiag.analysis.history.parts import placed, widest_parts
from topodiag.analysis.link_health.counts import Count
from topodiag.analysis.result import Finding
from topodiag.arrays import Bools
from topodiag.messages import counted
from topodiag.probe.counter_kinds import Kind
from topodiag.topology.fabric import Fabric

STANDS_OUT = 10
"""An endpoint that retransmits this many times as much as the median one is no mere victim."""
_OWN = "Check this NIC's cable, and the error counters, PFC and ECN settings of its switch port."
_SHARED = "Congestion is the likely cause: check the PFC and ECN settings, and the switches' error counters."


def retransmitters(fabric: Fabric, counts: Iterable[Count], launched: Bools) -> Iterator[Finding]:
    """Yield the parts that retransmit past the threshold. Only timeouts that stand out fail, unconfirmed."""
    index, limit = fabric.topology.index, fabric.topology.link_health.retransmissions
    own = [c for c in counts if c.kind in (Kind.TIMEOUTS, Kind.RETRANSMISSIONS) and c.end.device in index]
    worst: dict[int, Count] = {}
    timeouts = np.zeros(fabric.n_endpoints)
    for count in sorted(own, key=lambda count: (count.kind is Kind.TIMEOUTS, count.worst_hour)):
        if count.kind is Kind.TIMEOUTS:
            timeouts[index[count.end.device]] = count.worst_hour
        if count.worst_hour > limit:
            worst[index[count.end.device]] = count
    affected = np.isin(np.arange(fabric.n_endpoints), list(worst))
    for kind, target, members in widest_parts(fabric, affected, launched | affected):
        count = max((worst[member] for member in members), key=lambda count: count.worst_hour)
        who = count.end.device
        if kind != "endpoint":
            who = f"{counted(len(members), 'endpoint')}, most of all {who},"
        text = f"{who} retransmitted ({count}), where the threshold is {limit:,g} an hour."
        finding = Finding(kind, target, "warn", text, _SHARED)
        if kind == "endpoint" and count.kind is Kind.TIMEOUTS and not count.doubt:
            usual = np.median(timeouts[launched]) if launched.any() else 0
            if count.worst_hour > STANDS_OUT * usual:
                finding = replace(finding, severity="fail", action=_OWN)
        yield placed(fabric, kind, target, members, finding)
