"""A topology as the audit looks at it: who is cabled to whom, and which parts are alike."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from topodiag.importers.wiring.survey import is_anonymous
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Cable, Port, Topology

T = TypeVar("T", bound=Hashable)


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
        return Port(self.near, None if "/" in self.near else self.near_port)

    @property
    def near_place(self) -> str:
        """Return this end as a finding's target: an endpoint, or `switch:port`."""
        device, port = self.near_end
        return f"{device}:{port}" if port else device

    @property
    def far_place(self) -> str:
        """Return the other end, for a message."""
        return f"{self.far} port {self.far_port}" if self.far_port else self.far


def most_common(values: Iterable[T]) -> tuple[T, int]:
    """Return the most common value, the first of equals, and its count."""
    return Counter(values).most_common(1)[0]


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
            part = name.partition("/")[0]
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


def stem(name: str) -> str:
    """Return a name without its numbers, or the GUID that was added to it."""
    return re.sub(r"[0-9a-f]{16}|\d+", "#", name.lower())


def upward_links(cabling: Cabling) -> Iterator[Link]:
    """Yield each cable once, seen from the end nearer to the hosts."""
    seen = set()
    for name in sorted(cabling.links, key=cabling.tier.__getitem__):
        for link in cabling.links[name]:
            if link.cable not in seen:
                seen.add(link.cable)
                yield link
