"""Word misplaced cables as moves, and as swaps where two have each other's place."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from topodiag.analysis.audit.cabling import Cabling, Link
from topodiag.analysis.result import Finding, Severity


class Move(NamedTuple):
    """A cable whose far end belongs somewhere else."""

    link: Link
    to: str
    to_port: str | None
    reason: str
    """Completes `..., but `."""
    severity: Severity = "fail"


def findings(cabling: Cabling, moves: Sequence[Move]) -> Iterator[Finding]:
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
