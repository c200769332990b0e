"""With no plan: the cables that depart from the fabric's own prevailing pattern.

`HostPattern` compares hosts that share their leaves, `check_uplinks` switches that share their spines, and
`check_speeds` links in the same position. Older switches and side switches follow no pattern of the rest.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import networkx as nx

from topodiag.analysis.audit.cabling import (
    Cabling,
    Link,
    Move,
    degraded,
    most_common,
    stem,
    too_few_uplinks,
    upward_links,
)
from topodiag.core.findings import Finding, Severity
from topodiag.core.parts import is_endpoint
from topodiag.hostrange import abridge, natural_key
from topodiag.importers.wiring.survey import is_anonymous
from topodiag.topology.model import ConnectUplinks, Port, RestoreSwitch

_Leaves = frozenset[str]
_Wiring = Mapping[str, _Leaves]
"""The switches that each rail is cabled to."""
_MAX_GROUPS_ON_A_LEAF = 8


@dataclass(eq=False)
class _Group:
    """Nodes that share their leaves, such as a rack or a scalable unit."""

    wiring: dict[str, _Leaves]
    size: int
    """How many nodes are cabled exactly so."""
    span: range
    """The positions of those nodes in the order of names."""
    members: list[str] = field(default_factory=list)
    votes: Counter[tuple[str, _Leaves]] = field(default_factory=Counter)
    """How many members have each rail on which leaves."""


class HostPattern:
    """The groups that a fabric's nodes fall into, each node in the one that it fits best."""

    def __init__(self, cabling: Cabling) -> None:
        self.cabling = cabling
        self.wiring = {node: self._wiring_of(node) for node in cabling.peers}
        self.groups: list[_Group] = []
        self._on_leaf: dict[str, list[_Group]] = defaultdict(list)
        self._largest = 0
        self.undecided: set[str] = set()
        """Nodes that differ from as many of their neighbours as they agree with."""
        alike = defaultdict(list)
        for node, wiring in self.wiring.items():
            if wiring:
                alike[frozenset(wiring.items())].append(node)
        leaf_counts = [_leaf_count(wiring) for wiring in self.wiring.values() if len(wiring) > 1]
        usual, count = most_common(leaf_counts) if leaf_counts else (0, 0)
        # One swap makes two nodes of a two-rail fabric look as if they stood under a top-of-rack switch.
        self._usual_leaf_count = usual if 2 * count > len(leaf_counts) and (usual > 1 or count > 2) else None
        # Regular and common wirings come first: they start the groups that the others are compared with.
        for nodes in sorted(alike.values(), key=lambda nodes: (self._is_irregular(nodes[0]), -len(nodes))):
            for some in (
                [[node] for node in nodes] if self._is_irregular(nodes[0]) and len(nodes) < 3 else [nodes]
            ):
                self._place(some)
        agreeing = sum(map(self._vote, self.groups))
        self.prevails = 3 * agreeing >= 2 * sum(map(len, self.wiring.values())) > 0

    def _wiring_of(self, node: str) -> _Wiring:
        links = {rail: self.cabling.links[f"{node}/{rail}"] for rail in self.cabling.rails_of[node]}
        switches = {
            rail: frozenset(k.far for k in own if not is_endpoint(k.far)) for rail, own in links.items()
        }
        return {rail: leaves for rail, leaves in switches.items() if leaves}

    def _is_irregular(self, node: str) -> bool:
        """Tell whether a node has more leaves than most, or as many rails on fewer."""
        wiring, usual = self.wiring[node], self._usual_leaf_count
        return usual is not None and not min(usual, len(wiring)) <= _leaf_count(wiring) <= usual

    def _place(self, nodes: Sequence[str]) -> None:
        wiring = self.wiring[nodes[0]]
        first, last = self.cabling.peers[nodes[0]], self.cabling.peers[nodes[-1]]
        leaves = sorted({leaf for leaves in wiring.values() for leaf in leaves})
        near = dict.fromkeys(group for leaf in leaves for group in self._on_leaf[leaf])

        def fit(group: _Group) -> tuple[int, ...]:
            """Rank by shared leaves; on a tie by the order of names, and then fill the racks in order."""
            theirs = frozenset().union(*group.wiring.values())
            shared = sum(bool(own & theirs) for own in wiring.values())
            same = sum(group.wiring.get(rail) == own for rail, own in wiring.items())
            distance = max(group.span[0] - last, first - group.span[-1], 0)
            return shared, same, -distance, len(group.members) < self._largest, -group.span[0]

        group = max(near, key=fit, default=None)
        if group is None or not self._belongs(nodes, group, fit(group)[0]):
            group = _Group({}, len(nodes), range(first, last + 1))
            self.groups.append(group)
        group.members += nodes
        self._largest = max(self._largest, len(group.members))
        for rail in wiring.keys() - group.wiring.keys():
            group.wiring[rail] = wiring[rail]
            for leaf in wiring[rail]:
                if group not in self._on_leaf[leaf] and len(self._on_leaf[leaf]) < _MAX_GROUPS_ON_A_LEAF:
                    self._on_leaf[leaf].append(group)

    def _belongs(self, nodes: Sequence[str], group: _Group, shared_rails: int) -> bool:
        """Tell a few nodes that depart from a group from a group of their own that shares a leaf with it."""
        wiring = self.wiring[nodes[0]]
        if all(own <= group.wiring.get(rail, own) for rail, own in wiring.items()):
            return True
        outnumbered = group.size >= 2 * len(nodes) or (
            self._is_irregular(nodes[0]) and len(nodes) <= group.size
        )
        single_node = len(nodes) == 1 and 2 * shared_rails > len(wiring)
        return single_node or shared_rails == len(wiring) or (outnumbered and 2 * shared_rails >= len(wiring))

    def _vote(self, group: _Group) -> int:
        """Give each rail the leaves that most members have; return how many endpoints share theirs."""
        group.votes.update(item for node in group.members for item in self.wiring[node].items())
        for (rail, leaves), count in group.votes.items():
            if count > group.votes[rail, group.wiring[rail]] and self._usual_leaf_count != 1:
                group.wiring[rail] = leaves
        counts = [group.votes[item] for item in group.wiring.items()]
        return sum(counts) if len(group.members) > 1 or self._usual_leaf_count == 1 else 0

    def moves(self) -> Iterator[Move]:
        """Yield the cables that are on another leaf than their group's."""
        if not self.prevails:
            return
        may_straddle = self._usual_leaf_count == 1 and self._filled_port_by_port()
        for group in self.groups:
            leaves = frozenset().union(*group.wiring.values())
            for node in group.members:
                if may_straddle and self.cabling.peers[node] not in group.span:
                    continue
                for rail, own in self.wiring[node].items():
                    if not own <= group.wiring[rail]:
                        yield from self._moves_of(node, rail, group, own.isdisjoint(leaves))

    def _filled_port_by_port(self) -> bool:
        """Tell whether most leaves hold a part of a node, so that nodes between two leaves are on both."""
        loads = Counter(leaf for wiring in self.wiring.values() for own in wiring.values() for leaf in own)
        load, leaves = most_common(loads.values())
        return 2 * leaves > len(loads) and load % max(len(self.cabling.usual_rails), 1) > 0

    def _moves_of(self, node: str, rail: str, group: _Group, elsewhere: bool) -> Iterator[Move]:
        own, usual = self.wiring[node][rail], group.wiring[rail]
        like, unlike = group.votes[rail, usual], group.votes[rail, own]
        if like <= unlike and not self._is_irregular(node):
            self.undecided.add(node)
            return
        leaf = min(usual - own or usual)
        others = "another node" if like == 1 else f"{like} other nodes"
        reason = f"{rail} goes to {leaf} on {others} with the same leaves"
        agreeing = sum(group.wiring[other] == leaves for other, leaves in self.wiring[node].items())
        if elsewhere and 2 * agreeing <= len(self.wiring[node]):
            reason += " (by the order of names; if the node is in the other rack, move its other cables)"
        # Several nodes in a row on one other leaf may be a design that we do not know.
        severity: Severity = "warn" if elsewhere and unlike > 2 else "fail"
        for link in self.cabling.links[f"{node}/{rail}"]:
            # A link that is faster than anything on that leaf is on a newer switch by design.
            faster = (self.cabling.cable(link).gbytes_per_s or 0) > self.cabling.top_speed[leaf] > 0
            if link.far in own - usual and not faster:
                yield Move(link, leaf, None, reason, severity)

    def missing(self) -> Iterator[Finding]:
        """Yield absent leaves, absent endpoints, and endpoints with fewer cables than their peers."""
        cabling, usual_rails = self.cabling, self.cabling.usual_rails
        for group in self.groups:
            lacked = [rail for rail in usual_rails if rail not in group.wiring]
            if len(lacked) > 1 and 2 * len(lacked) >= len(usual_rails) and len(group.members) > 1:
                continue  # another kind of node, with fewer NICs
            for rail in usual_rails:
                if rail in lacked and len(group.members) > 1 and self._usual_leaf_count != 1:
                    yield self._missing_leaf(group, rail)
                else:
                    yield from self._missing_cables(group, rail)
        if not self.groups:
            return
        for node in cabling.peers:
            if not self.wiring[node] and not any(
                cabling.links[f"{node}/{r}"] for r in cabling.rails_of[node]
            ):
                labels = [f"{node}/{rail}" for rail in cabling.rails_of[node]]
                summary, action = (
                    f"{node} has no cable on any rail",
                    "power the node on and connect its cables",
                )
                target = labels[0] if len(labels) == 1 else node
                yield Finding("missing", target, "fail", summary, action, endpoints=cabling.endpoints(labels))

    def _missing_cables(self, group: _Group, rail: str) -> Iterator[Finding]:
        counts = {node: len(self.cabling.links.get(f"{node}/{rail}", ())) for node in group.members}
        usual, _ = most_common(sorted(filter(None, counts.values()), reverse=True) or [1])
        for node, count in counts.items():
            label = f"{node}/{rail}"
            has_another = len(self.cabling.rails_of[node]) >= len(self.cabling.usual_rails)
            if count >= usual or (has_another and label not in self.cabling.links):
                continue
            leaves = group.wiring.get(rail, frozenset())
            leaf = min(leaves - self.wiring[node].get(rail, frozenset()) or leaves, default="its leaf")
            summary = f"{label} has " + (f"{count} of its {usual} cables" if count else "no link")
            severity: Severity = "fail"
            if self._has_unnamed(leaf) and label not in self.cabling.links:
                summary, severity = f"{summary}, unless it is an unnamed adapter on {leaf}", "warn"
            action = f"connect it to {leaf}; if the cable is in, check it and the NIC"
            yield Finding(
                "missing", label, severity, summary, action, endpoints=self.cabling.endpoints([label])
            )

    def _has_unnamed(self, leaf: str) -> bool:
        return any(link.far.startswith("hca-") for link in self.cabling.links.get(leaf, ()))

    def _missing_leaf(self, group: _Group, rail: str) -> Finding:
        members = sorted(group.members, key=self.cabling.peers.__getitem__)
        name = self._likely_name(group, rail)
        labels = [f"{node}/{rail}" for node in members]
        leaf = f"their leaf, {name} by the others' names," if name else "their leaf"
        return Finding(
            "missing",
            name or labels[0],
            "fail",
            f"{rail} has no link on any of {abridge(members)}: {leaf} is absent from the fabric",
            "check that switch's power and its uplinks",
            endpoints=self.cabling.endpoints(labels),
            repair=RestoreSwitch(name) if name else None,
        )

    def _likely_name(self, group: _Group, rail: str) -> str | None:
        """Return the name of an absent leaf, where one number in leaves' names tells their rail."""
        siblings = [re.split(r"(\d+)", min(leaves)) for leaves in group.wiring.values()]
        cousins = [re.split(r"(\d+)", min(g.wiring[rail])) for g in self.groups[:16] if rail in g.wiring]
        if not cousins or len({len(parts) for parts in siblings + cousins}) > 1:
            return None
        places = [i for i, column in enumerate(zip(*siblings, strict=True)) if len(set(column)) > 1]
        if len(places) != 1 or len({parts[places[0]] for parts in cousins}) > 1:
            return None
        name = "".join([*siblings[0][: places[0]], cousins[0][places[0]], *siblings[0][places[0] + 1 :]])
        return None if name in self.cabling.links or len(cousins) < 2 else name


def _leaf_count(wiring: _Wiring) -> int:
    """Return how many different leaves, or pairs of leaves, a node's rails go to."""
    return len(set(wiring.values()))


def check_uplinks(cabling: Cabling) -> Iterator[Finding | Move]:
    """Yield the switches that are short of uplinks, and the uplinks that go to the wrong spine."""
    by_tier: dict[int, dict[str, list[Link]]] = defaultdict(dict)
    for switch in cabling.switches:
        by_tier[cabling.tier[switch]][switch] = cabling.uplinks(switch)
    older = older_switches(cabling)
    for tier, uplinks in by_tier.items():
        pods = _pods(uplinks)
        alone = [pod[0] for pod in pods if len(pod) == 1 and not uplinks[pod[0]]]
        for pod in pods:
            aside = side_switches(cabling, {switch: uplinks[switch] for switch in pod})
            to_spines = {switch: [k for k in uplinks[switch] if k.far not in aside] for switch in pod}
            for alike in _kinds(cabling, [switch for switch in pod if to_spines[switch]], older):
                if len(alike) > 1:
                    yield from _Peers(cabling, {switch: to_spines[switch] for switch in alike}).faults()
        if tier == 1 and 0 < 2 * len(alone) <= len(uplinks) and (usual := _usual_count(uplinks)):
            for leaf in alone:
                if all(is_endpoint(link.far) for link in cabling.links[leaf]):
                    yield too_few_uplinks(cabling, leaf, 0, ConnectUplinks(usual, (), planned=False), "fail")


def _pods(uplinks: Mapping[str, Sequence[Link]]) -> list[list[str]]:
    """Return the switches of one tier, grouped by the switches that they share above."""
    groups = nx.utils.UnionFind(uplinks)
    for switch, links in uplinks.items():
        groups.union(switch, *(link.far for link in links))
    pods = defaultdict(list)
    for switch in uplinks:
        pods[groups[switch]].append(switch)
    return list(pods.values())


def _kinds(cabling: Cabling, pod: Sequence[str], older: set[str]) -> Iterable[list[str]]:
    """Set apart older switches, and the leaves of hosts with far less bandwidth, such as storage."""
    weights = {}
    for switch in pod:
        hosts = cabling.nodes_on(switch)
        if named := [cabling.bandwidth[host] for host in hosts if not is_anonymous(host)]:
            weights[switch] = statistics.median_high(named)
    heaviest = max(weights.values(), default=0.0)
    light = {switch for switch, weight in weights.items() if 0 < 2 * weight <= heaviest}
    kinds = defaultdict(list)
    for switch in pod:
        kinds[switch in light, switch in older and cabling.top_speed[switch]].append(switch)
    return kinds.values()


def _usual_count(uplinks: Mapping[str, Sequence[Link]]) -> int:
    """Return the largest count that a third of the switches have, and two at least; or else the median."""
    counts = Counter(len(links) for links in uplinks.values() if links)
    n_usual = [count for count, switches in counts.items() if switches >= max(2, len(uplinks) / 3)]
    return max(n_usual) if n_usual else sorted(counts.elements())[counts.total() // 2] if counts else 0


class _Peers:
    """Switches that should have the same uplinks, and what most of them have."""

    def __init__(self, cabling: Cabling, uplinks: Mapping[str, Sequence[Link]]) -> None:
        self.cabling, self.uplinks = cabling, uplinks
        self.spreads = {switch: Counter(link.far for link in links) for switch, links in uplinks.items()}
        # A switch with nothing below it may be a border leaf, so it sets no standard.
        voters = {switch: links for switch, links in uplinks.items() if self._load(switch)} or uplinks
        self.usual = _usual_count(voters)
        full = [switch for switch, links in voters.items() if len(links) == self.usual]
        spread, n_usual = most_common(frozenset(self.spreads[switch].items()) for switch in full)
        self.wanted = Counter(dict(spread)) if 2 * n_usual > len(full) else Counter[str]()
        # Uplinks that do not divide evenly among the spines have to differ from leaf to leaf.
        self.is_rule = n_usual > 1 and 3 * n_usual >= 2 * len(full) and len(set(self.wanted.values())) == 1
        self.rate, _ = most_common(_rate(cabling, uplinks[switch]) for switch in full)
        self.load = statistics.median_high(map(self._load, full))
        self.stems = set(map(stem, full))
        self.stem, _ = most_common(map(stem, full))
        self.sharing = Counter(frozenset(own.items()) for own in self.spreads.values())
        self.reach = Counter(spine for own in self.spreads.values() for spine in own)

    def _load(self, switch: str) -> int:
        tier = self.cabling.tier
        return sum(tier[link.far] < tier[switch] for link in self.cabling.links[switch])

    def faults(self) -> Iterator[Finding | Move]:
        """Yield the switches that are short of uplinks, and the uplinks that go to the wrong spine."""
        for switch, links in self.uplinks.items():
            spread = self.spreads[switch]
            even = len(set(spread.values())) == 1
            if len(links) < self.usual and not 0 < self.rate <= _rate(self.cabling, links):
                thinner = even and len(spread) > 1 and spread.keys() == self.wanted.keys()
                if not (thinner and not self._load(switch)):
                    severity: Severity = "fail" if self._clearly_short(switch, thinner) else "warn"
                    yield too_few_uplinks(self.cabling, switch, len(links), self._repair(switch), severity)
            elif len(links) == self.usual and self.is_rule:
                # Several cables that all keep to a pattern of their own are seldom mistakes.
                own_pattern = even and (spread - self.wanted).total() > 1
                if not (own_pattern and stem(switch) != self.stem):
                    yield from _on_wrong_spines(links, spread, self.wanted, "warn" if own_pattern else "fail")

    def _repair(self, switch: str) -> ConnectUplinks:
        spines = sorted((self.wanted - self.spreads[switch]).elements(), key=natural_key)
        cables = tuple((Port(switch), Port(spine)) for spine in spines)
        return ConnectUplinks(self.usual - len(self.uplinks[switch]), cables, planned=False)

    def _clearly_short(self, switch: str, thinner: bool) -> bool:
        """Tell whether no design explains a leaf's few uplinks. `thinner`: as many fewer to every spine."""
        spread, load = self.spreads[switch], self._load(switch)
        for_fewer_hosts = 4 * load <= 3 * self.load and spread.total() * self.load >= load * self.usual
        # If most are cabled just so, the others may be border leaves with cables to spare.
        prevails = 2 * self.sharing[frozenset(spread.items())] > len(self.uplinks)
        lacked = self.wanted - spread
        to_extras = bool(lacked) and all(2 * self.reach[s] <= len(self.uplinks) > 3 for s in lacked)
        by_design = thinner and (len(spread) > 2 or stem(switch) not in self.stems)
        return self.cabling.tier[switch] == 1 and not (for_fewer_hosts or prevails or to_extras or by_design)


def _rate(cabling: Cabling, links: Sequence[Link]) -> float:
    return sum(cabling.cable(link).gbytes_per_s or 0 for link in links)


def _on_wrong_spines(
    links: Sequence[Link], spread: Counter[str], wanted: Counter[str], severity: Severity
) -> Iterator[Move]:
    surplus, lacking = spread - wanted, sorted((wanted - spread).elements(), key=natural_key)
    for link in reversed(links):
        if surplus[link.far] and lacking:
            surplus[link.far] -= 1
            spine = lacking.pop()
            reason = (
                f"{link.near} has {spread[link.far]} there and {spread[spine]} on {spine}, "
                f"where its peers have {wanted[link.far]} and {wanted[spine]}"
            )
            yield Move(link, spine, None, reason, severity)


def check_speeds(cabling: Cabling) -> Iterator[Finding]:
    """Yield the cables that are slower than most on their rail, or between the same two tiers."""
    older = older_switches(cabling)
    for links in similar_links(cabling):
        if rated := [link for link in links if cabling.cable(link).gbytes_per_s]:
            yield from _check_similar_links(cabling, rated, older)


def similar_links(cabling: Cabling) -> list[list[Link]]:
    """Return the cables of each rail, and those between each two tiers."""
    alike: dict[Hashable, list[Link]] = defaultdict(list)
    for link in upward_links(cabling):
        alike[cabling.rail_of.get(link.near) or (cabling.tier[link.near], cabling.tier[link.far])].append(
            link
        )
    return list(alike.values())


def _check_similar_links(cabling: Cabling, links: Sequence[Link], older: set[str]) -> Iterator[Finding]:
    speeds = [cabling.cable(link).gbytes_per_s or 0.0 for link in links]
    usual, n_usual = most_common(sorted(speeds, reverse=True))
    at_usual = [link for link, speed in zip(links, speeds, strict=True) if speed == usual]
    lanes, _ = most_common(cabling.cable(link).lanes for link in at_usual)
    stems = {stem(link.near) for link in at_usual}
    on_switch: dict[str, Counter[float]] = defaultdict(Counter)
    for link, speed in zip(links, speeds, strict=True):
        on_switch[_switch(link)][speed] += 1
    for link, speed in zip(links, speeds, strict=True):
        around = on_switch[_switch(link)]
        if cabling.cable(link).lanes == 1:  # a port's last resort, never a design
            expected = usual if usual > speed else 4 * speed
            yield degraded(
                cabling,
                link,
                expected,
                max(lanes or 0, 2) if usual > speed else 4,
                "it should run at",
                "fail",
            )
        elif any(end in older and speed == cabling.top_speed[end] for end in (link.near, link.far)):
            continue
        elif speed < usual and not (around[speed] > 1 and _is_slower_by_design(cabling, link, speed, around)):
            node = cabling.node_of.get(link.near)
            other_kind = (
                node is not None and stem(link.near) not in stems and not _has_faster(cabling, node, speed)
            )
            may_be_designed = other_kind or _may_be_an_older_spine(cabling, link, lanes)
            severity: Severity = "fail" if 2 * n_usual >= len(links) and not may_be_designed else "warn"
            yield degraded(cabling, link, usual, lanes, "similar links run at", severity)
        elif speed < (local := max(around, key=lambda s: (around[s], s))) and around[local] > 1:
            yield degraded(cabling, link, local, None, "similar links on that switch run at", "fail")


def _switch(link: Link) -> str:
    """Return the leaf of a host's cable, or the lower switch of any other."""
    return link.far if is_endpoint(link.near) else link.near


def _has_faster(cabling: Cabling, node: str, speed: float) -> bool:
    return cabling.top_speed[node] > speed


def _may_be_an_older_spine(cabling: Cabling, link: Link, lanes: int | None) -> bool:
    """Tell whether a link at full width runs as fast as any of several on the switch above it."""
    cable = cabling.cable(link)
    several = not is_endpoint(link.near) and len(cabling.links[link.far]) > 2
    return several and cable.lanes == lanes and cable.gbytes_per_s == cabling.top_speed[link.far]


def _is_slower_by_design(cabling: Cabling, link: Link, speed: float, around: Counter[float]) -> bool:
    """Tell an older part of the fabric, where this speed is the rule, from a fault."""
    if 2 * around[speed] <= around.total():
        return False
    if is_endpoint(link.near):
        return not _has_faster(cabling, cabling.node_of[link.near], speed)
    return len(around) == 1 and _usual_speed_below(cabling, link.near) < cabling.usual_host_speed


def _usual_speed_below(cabling: Cabling, switch: str) -> float:
    down = (link for link in cabling.links[switch] if cabling.tier[link.far] < cabling.tier[switch])
    return most_common([cabling.cable(link).gbytes_per_s or 0.0 for link in down] or [0.0])[0]


def older_switches(cabling: Cabling) -> set[str]:
    """Return the switches that limit their own links, as an earlier generation does.

    Most of their hosts have no faster link elsewhere. One with no hosts counts if it serves such a switch.
    """
    top = cabling.top_speed
    # Hosts set the measure: slow uplinks on a leaf whose hosts are as fast as any are a fault.
    fastest = max((top[node] for node in cabling.rails_of), default=0.0)
    slow = [switch for switch in cabling.switches if 0 < top[switch] < fastest]
    older = set()
    for switch in slow:
        nodes = cabling.nodes_on(switch)
        if 2 * sum(top[node] <= top[switch] for node in nodes) > len(nodes):
            older.add(switch)
    for switch in sorted(slow, key=cabling.tier.__getitem__):
        if not cabling.below(switch) and any(link.far in older for link in cabling.links[switch]):
            older.add(switch)
    return older


def side_switches(cabling: Cabling, uplinks: Mapping[str, Sequence[Link]]) -> set[str]:
    """Return the switches above a pod that are not its spines.

    They differ from those in two of name, speed and having hosts; or in one, if they serve half as many.
    """
    served: dict[str, set[str]] = defaultdict(set)
    for switch, links in uplinks.items():
        for link in links:
            served[link.far].add(switch)
    if not served:
        return set()
    reach = statistics.median_high(len(below) for below in served.values() for _ in below)
    spines = [upper for upper, below in served.items() if len(below) >= reach]

    def traits(switch: str) -> tuple[object, ...]:
        return stem(switch), cabling.top_speed[switch], bool(cabling.below(switch))

    usual = [most_common(column) for column in zip(*map(traits, spines), strict=True)]
    unlike = Counter[str]()
    for upper in served:
        for own, (theirs, count) in zip(traits(upper), usual, strict=True):
            unlike[upper] += own != theirs and 2 * count > len(spines)
    return {
        upper for upper, below in served.items() if unlike[upper] >= (1 if 2 * len(below) <= reach else 2)
    }
