"""A topology as the audit sees it, and the findings that both the plan and the pattern can lead to."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from topodiag.core.findings import Finding, Severity
from topodiag.core.parts import is_endpoint
from topodiag.hostrange import natural_key
from topodiag.importers.wiring.survey import is_anonymous
from topodiag.messages import counted
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Cable, ConnectUplinks, Port, Swap, Topology
from topodiag.units import format_line_rate

T = TypeVar("T", bound=Hashable)
ANY_SWITCH = "another switch"
"""Stands for every switch above the leaves that goes by different names in the plan and the fabric."""
_MAX_PLACES_NAMED = 8
_FEWEST_FOLDED = 16


class Link(NamedTuple):
    """A cable seen from one of its ends."""

    cable: int
    near: str
    near_port: str | None
    far: str
    far_port: str | None

    def reversed(self) -> "Link":
        """Return the same cable, seen from its other end."""
        return Link(self.cable, self.far, self.far_port, self.near, self.near_port)

    @property
    def near_end(self) -> Port:
        """Return this end as findings know it: an endpoint as a whole, or a switch's port."""
        return Port(self.near, None if is_endpoint(self.near) else self.near_port)

    @property
    def near_place(self) -> str:
        """Return this end as a finding's target: an endpoint, or `switch:port`."""
        device, port = self.near_end
        return f"{device}:{port}" if port else device

    @property
    def far_place(self) -> str:
        """Return the other end, for a message."""
        return f"{self.far} port {self.far_port}" if self.far_port else self.far


class Cabling:
    """Views of a topology. Loopbacks, and cables to assumed switches, are in none of them."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.switches = [switch.name for switch in topology.switches if not switch.assumed]
        self.links: dict[str, list[Link]] = {name: [] for name in (*topology.labels, *self.switches)}
        for i, cable in enumerate(topology.cables):
            if cable.a != cable.b and cable.a in self.links and cable.b in self.links:
                self.links[cable.a].append(Link(i, cable.a, cable.a_port, cable.b, cable.b_port))
                self.links[cable.b].append(Link(i, cable.b, cable.b_port, cable.a, cable.a_port))
        self.node_of = {endpoint.label: endpoint.node for endpoint in topology.endpoints}
        self.rail_of = {endpoint.label: endpoint.rail for endpoint in topology.endpoints}
        self.rails_of: dict[str, list[str]] = {node.name: [] for node in topology.nodes}
        for endpoint in topology.endpoints:
            self.rails_of[endpoint.node].append(endpoint.rail)

    def cable(self, link: Link) -> Cable:
        """Return a link's cable."""
        return self.topology.cables[link.cable]

    def endpoints(self, labels: Iterable[str]) -> tuple[int, ...]:
        """Return the indices of those names that are endpoints."""
        index = self.topology.index
        return tuple(sorted({index[label] for label in labels if label in index}))

    def named(self, label: str) -> str:
        """Return an endpoint's label, with the host's own name for its NIC where that differs."""
        if label not in self.topology.index:
            return label
        endpoint = self.topology.endpoints[self.topology.index[label]]
        own = endpoint.nics[0] if len(endpoint.nics) == 1 else endpoint.rail
        if endpoint.description and endpoint.description.startswith(f"{endpoint.node} "):
            own = endpoint.description.split()[-1]
        return label if own == endpoint.rail else f"{label} ({own})"

    @cached_property
    def tier(self) -> Mapping[str, int]:
        """Return `Fabric.tier` by name; -1 for a name that the fabric lacks."""
        fabric = Fabric(self.topology)
        return defaultdict(lambda: -1, zip(fabric.names, fabric.tier.tolist(), strict=True))

    def uplinks(self, switch: str) -> list[Link]:
        """Return a switch's cables to the next tier."""
        return [link for link in self.links[switch] if self.tier[link.far] > self.tier[switch]]

    def below(self, switch: str) -> tuple[int, ...]:
        """Return the endpoints on a switch."""
        return self.endpoints(link.far for link in self.links[switch])

    def nodes_on(self, switch: str) -> set[str]:
        """Return the nodes that are cabled to a switch."""
        return {self.node_of[link.far] for link in self.links[switch] if is_endpoint(link.far)}

    @cached_property
    def bandwidth(self) -> Mapping[str, float]:
        """Return what each node's cables carry together; 0 where speeds are unknown."""
        total = dict.fromkeys(self.rails_of, 0.0)
        for endpoint in self.topology.endpoints:
            total[endpoint.node] += sum(self.cable(k).gbytes_per_s or 0 for k in self.links[endpoint.label])
        return total

    @cached_property
    def top_speed(self) -> Mapping[str, float]:
        """Return the speed of each switch's and each node's fastest cable; 0 where speeds are unknown."""
        top: dict[str, float] = defaultdict(float)
        for name, links in self.links.items():
            part = self.node_of.get(name, name)
            top[part] = max([top[part], *(self.cable(link).gbytes_per_s or 0.0 for link in links)])
        return top

    @cached_property
    def usual_host_speed(self) -> float:
        """Return the most common speed of the hosts' cables; 0 if it is unknown."""
        links = (link for label in self.topology.labels for link in self.links[label])
        return most_common([self.cable(link).gbytes_per_s or 0.0 for link in links] or [0.0])[0]

    @cached_property
    def usual_rails(self) -> Sequence[str]:
        """Return the rails that more than half of the named nodes of the main kind have."""
        named = {node: rails for node, rails in self.rails_of.items() if rails and not is_anonymous(node)}
        if not named:
            return ()
        size, _ = most_common(len(rails) for rails in named.values() for _ in rails)
        main = [rails for rails in named.values() if 2 * len(rails) >= size]
        counts = Counter(rail for rails in main for rail in rails)
        return [rail for rail, count in counts.most_common(size) if 2 * count > len(main)]

    @cached_property
    def peers(self) -> Mapping[str, int]:
        """Return the nodes that should be cabled alike, numbered in order.

        They have most of the usual rails, or a name like those that do, unless several lack just the
        same few rails. Storage and management hosts, a host with both more NICs and another kind of name,
        and adapters whose host is unknown, follow no pattern.
        """
        usual = set(self.usual_rails)
        named = [node for node in self.rails_of if not is_anonymous(node)]
        equipped = {node for node in named if 2 * len(usual.intersection(self.rails_of[node])) > len(usual)}
        stems = {stem(node) for node in equipped if len(self.rails_of[node]) <= len(usual)}
        equipped = {node for node in equipped if stem(node) in stems or not stems}
        lacked = {node: frozenset(usual.difference(self.rails_of[node])) for node in named}
        kinds = {rails for rails, count in Counter(lacked.values()).items() if len(rails) > 1 and count > 2}
        named_alike = {node for node in named if stem(node) in stems and lacked[node] not in kinds}
        return {node: i for i, node in enumerate(named) if node in equipped or node in named_alike}


def upward_links(cabling: Cabling) -> Iterator[Link]:
    """Yield each cable once, seen from the end nearer to the hosts."""
    seen = set()
    for name in sorted(cabling.links, key=cabling.tier.__getitem__):
        for link in cabling.links[name]:
            if link.cable not in seen:
                seen.add(link.cable)
                yield link


def stem(name: str) -> str:
    """Return a name without its numbers, or the GUID that was added to it."""
    return re.sub(r"[0-9a-f]{16}|\d+", "#", name.lower())


def most_common(values: Iterable[T]) -> tuple[T, int]:
    """Return the most common value, the first of equals, and its count."""
    return Counter(values).most_common(1)[0]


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
    for move, partner in zip(moves, _partners(cabling, moves), strict=True):
        link, name = move.link, _name(cabling, move.link)
        if partner:
            action = f"swap the cables in {link.far_place} and {partner.link.far_place}"
            if is_endpoint(link.near) and cabling.node_of[link.near] == cabling.node_of.get(
                partner.link.near
            ):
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
    return cabling.named(link.near) if is_endpoint(link.near) else link.reversed().far_place


def _partners(cabling: Cabling, moves: Sequence[Move]) -> list[Move | None]:
    """Pair moves that undo each other: by port, then within a host, then between any two."""
    partners: list[Move | None] = [None] * len(moves)
    for by in "port", "host", "switch":
        waiting: dict[object, list[int]] = defaultdict(list)
        for i, move in enumerate(moves):
            if partners[i] or (by == "port") != bool(move.to_port and move.link.far_port):
                continue
            host = cabling.node_of.get(move.link.near, move.link.near) if by == "host" else None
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
    action = "connect or reseat the missing "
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
        "reseat the cable at both ends and clean its connectors; if it stays slow, replace it"
        if narrow
        else "check both ports' enabled speeds and the cable's rated speed; then clean and reseat it",
        ratio=speed / expected,
        measured=speed,
        expected=expected,
        endpoints=cabling.endpoints([link.near]),
        cables=(link.cable,),
        cause="cable" if narrow else None,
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
