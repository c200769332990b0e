"""Turn an audit's count of a switch's missing uplinks into cables, each with the ports to look at."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from topodiag.analysis.audit.cabling import Cabling, Link
from topodiag.hostrange import natural_key
from topodiag.topology.repair import ConnectUplinks

FEWEST_LEAVES = 3
"""Fewer leaves than this miss the same spine by chance too often to point at it."""


class MissingUplink(NamedTuple):
    """One absent cable. What is unknown is empty."""

    switch: str
    port: str = ""
    spine: str = ""
    spine_port: str = ""
    inferred: bool = False
    """Some of this comes from the fabric's pattern, and not from a plan."""


def missing_uplinks(cabling: Cabling, switch: str, repair: ConnectUplinks) -> list[MissingUplink]:
    """Return a record for each missing uplink of a switch, with what the pattern adds to the repair."""
    stated = [
        MissingUplink(switch, lower.name or "", upper.device, upper.name or "", inferred=not repair.planned)
        for lower, upper in repair.cables
    ]
    count, empty = repair.count, _empty_ports(cabling, switch)
    if len(empty) == count and _fits(stated, empty):
        stated = _with_ports(stated, empty)
    elif len(stated) > count:  # the peers differ in how they spread theirs, so these are only possibilities
        stated = []
    cables = [*stated, *[MissingUplink(switch)] * (count - len(stated))]
    return _with_spine_ports(cabling, switch, sorted(cables, key=_order))


def common_spine(cables: Sequence[MissingUplink], n_spines: int) -> tuple[str, int] | None:
    """Return the spine that far more than its share of the missing cables lead to, and their number."""
    counts = Counter(cable.spine for cable in cables if cable.spine).most_common(2)
    if not counts or n_spines < 2 or (len(counts) == 2 and counts[0][1] == counts[1][1]):
        return None
    spine, count = counts[0]
    leaves = {cable.switch for cable in cables if cable.spine == spine}
    stands_out = count >= min(2 / n_spines, 0.75) * len(cables)
    return (spine, count) if stands_out and len(leaves) >= FEWEST_LEAVES else None


def _fits(stated: Sequence[MissingUplink], empty: Sequence[MissingUplink]) -> bool:
    """Tell whether the empty ports can be those of the stated cables: by spine, or else by port."""
    spines = Counter(cable.spine for cable in stated if cable.spine)
    ports = {cable.port for cable in stated if cable.port and not cable.spine}
    return spines <= Counter(gap.spine for gap in empty) and ports <= {gap.port for gap in empty}


def _order(cable: MissingUplink) -> tuple[object, ...]:
    return not cable.port, natural_key(cable.port), not cable.spine, natural_key(cable.spine)


def _empty_ports(cabling: Cabling, switch: str) -> list[MissingUplink]:
    """Return the ports on which most peers have an uplink and this switch has nothing.

    Peers are the switches of its tier that share a switch above. A spine is given where most of them agree.
    """
    above = {link.far for link in cabling.uplinks(switch)}
    near = (link.far for spine in above for link in cabling.links[spine]) if above else cabling.switches
    peers = {name for name in near if cabling.tier[name] == cabling.tier[switch]} - {switch}
    links = [link for peer in peers for link in cabling.uplinks(peer) if link.near_port]
    users = Counter(link.near_port for link in links)
    votes = Counter((link.near_port, link.far) for link in links)
    spines = {port: spine for (port, spine), count in votes.items() if 2 * count > users[port]}
    taken = {link.near_port for link in cabling.links[switch]}
    ports = [port for port, count in users.items() if port and port not in taken and 2 * count > len(peers)]
    return sorted(
        (MissingUplink(switch, port, spines.get(port, ""), inferred=True) for port in ports), key=_order
    )


def _with_ports(stated: Iterable[MissingUplink], empty: Sequence[MissingUplink]) -> list[MissingUplink]:
    """Give each stated cable an empty port towards its spine, or else the spine that its port leads to."""
    cables, left = [], list(empty)
    for cable in sorted(stated, key=_order):
        on_port = [gap for gap in left if gap.port == cable.port]
        fits = [gap for gap in (*on_port, *left) if gap.spine == cable.spine] if cable.spine else on_port
        if not fits:  # it has neither, so any of the ports that are left over will do
            continue
        left.remove(fits[0])
        port, spine = cable.port or fits[0].port, cable.spine or fits[0].spine
        inferred = cable.inferred or (port, spine) != (cable.port, cable.spine)
        cables.append(cable._replace(port=port, spine=spine, inferred=inferred))
    return cables + left


def _with_spine_ports(cabling: Cabling, switch: str, cables: list[MissingUplink]) -> list[MissingUplink]:
    """Add the far ports, where this switch arrives on the same ports of most spines and they are empty."""
    usual = _usual_far_ports(cabling.uplinks(switch))
    for spine in {cable.spine for cable in cables if cable.spine in cabling.links}:
        rows = [i for i, cable in enumerate(cables) if cable.spine == spine and not cable.spine_port]
        empty = sorted(usual - {link.near_port for link in cabling.links[spine]}, key=natural_key)
        for i, port in zip(rows, empty, strict=True) if len(rows) == len(empty) else ():
            cables[i] = cables[i]._replace(spine_port=port, inferred=True)
    return cables


def _usual_far_ports(uplinks: Sequence[Link]) -> set[str]:
    n_spines = len({link.far for link in uplinks})
    counts = Counter(link.far_port for link in uplinks)
    return {port for port, count in counts.items() if port and count > 1 and 2 * count > n_spines}
