"""Cabling faults as findings, whether a plan or the fabric's own pattern showed them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from topodiag.analysis.audit.cabling import Cabling, Link, most_common
from topodiag.core.findings import Finding, Severity
from topodiag.hostrange import natural_key
from topodiag.messages import counted
from topodiag.topology.model import Port
from topodiag.topology.repairs import ConnectUplinks, Swap
from topodiag.units import format_line_rate

ANY_SWITCH = "another switch"
"""Stands for every switch above the leaves that goes by different names in the plan and the fabric."""
_MAX_PLACES_NAMED = 8
_FEWEST_FOLDED = 16


class Move(NamedTuple):
    """A cable whose far end belongs somewhere else."""

    link: Link
    to: str
    to_port: str | None
    reason: str
    """Completes `..., but `."""
    severity: Severity = "fail"


def miswired(cabling: Cabling, moves: Sequence[Move]) -> Iterator[Finding]:
    """Yield a finding for each cable. The two of a swap name each other."""
    for move, partner in zip(moves, _partners(moves), strict=True):
        link, name = move.link, _name(cabling, move.link)
        if partner:
            action = f"swap the cables in {link.far_place} and {partner.link.far_place}"
            if "/" in link.near and link.near.partition("/")[0] == partner.link.near.partition("/")[0]:
                action += f", or at the host, between {name} and {_name(cabling, partner.link)}"
        else:
            place = f"{move.to} port {move.to_port}" if move.to_port else move.to
            action = f"move this cable from {link.far_place} to {place}"
        swapped = f"; it is swapped with {_name(cabling, partner.link)}" if partner else ""
        yield Finding(
            "miswired",
            link.near_place,
            move.severity,
            f"{name} is cabled to {link.far_place}, but {move.reason}{swapped}",
            action,
            endpoints=cabling.endpoints([link.near]),
            cables=(link.cable,),
            repair=Swap(link.near_end, partner.link.near_end) if partner else None,
        )


def _name(cabling: Cabling, link: Link) -> str:
    return cabling.named(link.near) if "/" in link.near else link.near_place.replace(":", " port ")


def _partners(moves: Sequence[Move]) -> list[Move | None]:
    """Pair moves that undo each other: by port, then within a host, then between any two."""
    partners: list[Move | None] = [None] * len(moves)
    for by in "port", "host", "switch":
        waiting: dict[object, list[int]] = defaultdict(list)
        for i, move in enumerate(moves):
            if partners[i] or (by == "port") != bool(move.to_port and move.link.far_port):
                continue
            host = move.link.near.partition("/")[0] if by == "host" else None
            here, there = (move.link.far, move.link.far_port), (move.to, move.to_port)
            if by != "port":
                here, there = (here[0], None), (there[0], None)
            if waiting[host, there, here]:
                other = waiting[host, there, here].pop()
                partners[i], partners[other] = moves[other], move
            else:
                waiting[host, here, there].append(i)
    return partners


def too_few_uplinks(
    cabling: Cabling, switch: str, present: int, repair: ConnectUplinks, severity: Severity
) -> Finding:
    """Return the finding for a switch that lacks some of its uplinks."""
    expected = present + repair.count
    source = "the plan has" if repair.planned else "its peers have"
    action = "connect, reseat or replace the missing "
    action += "cable" if repair.count == 1 else f"{repair.count} cables"
    counts = Counter(_where_to(*cable) for cable in repair.cables)
    places = [f"{counts[place]} to {place}" for place in sorted(counts, key=natural_key)]
    if len(places) > _MAX_PLACES_NAMED:
        places[_MAX_PLACES_NAMED:] = ["..."]
    if places:
        action += f": {', '.join(places)}"
    return Finding(
        "uplinks",
        switch,
        severity,
        f"{switch} has {counted(present, 'uplink')}, where {source} {expected}",
        action,
        ratio=present / expected,
        endpoints=cabling.below(switch),
        repair=repair,
    )


def _where_to(lower: Port, upper: Port) -> str:
    place = upper.device or ANY_SWITCH
    if upper.name:
        place += f" port {upper.name}"
    if lower.name:
        place += f" from port {lower.name}"
    return place


def degraded(
    cabling: Cabling, link: Link, expected: float, lanes: int | None, source: str, severity: Severity
) -> Finding:
    """Return the finding for a slow cable."""
    cable = cabling.cable(link)
    speed = cable.gbytes_per_s or 0.0
    narrow = cable.lanes and lanes and cable.lanes < lanes
    width = f" on {cable.lanes} of {lanes} lanes" if narrow else ""
    return Finding(
        "degraded",
        link.near_place,
        severity,
        f"the link from {_name(cabling, link)} to {link.far_place} runs at {format_line_rate(speed)}{width}, "
        f"where {source} {format_line_rate(expected)}",
        "reseat the cable at both ends and clean its connectors; if it stays slow, "
        + ("replace it" if narrow else "check both ports' enabled speeds, then replace it"),
        ratio=speed / expected,
        measured=speed,
        expected=expected,
        endpoints=cabling.endpoints([link.near]),
        cables=(link.cable,),
    )


def merge_equally_slow(cabling: Cabling, findings: Sequence[Finding]) -> list[Finding]:
    """Make one finding of links that are all equally slow: that is a setting or a wrong plan, not cables."""
    ratio, count = most_common([f.ratio for f in findings if f.kind == "degraded"] or [None])
    if ratio is None or count < max(_FEWEST_FOLDED, 0.9 * len(cabling.topology.cables)):
        return list(findings)
    cluster = Finding(
        "cluster",
        cabling.topology.name,
        "fail",
        f"{count:,} of {len(cabling.topology.cables):,} links run at {ratio:.0%} of the speed they should",
        "check the switches' and NICs' enabled speeds and widths, the type of cable, and the plan's speed",
        ratio=ratio,
    )
    return [cluster, *(f for f in findings if (f.kind, f.ratio) != ("degraded", ratio))]
