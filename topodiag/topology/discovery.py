"""The wiring as traces can tell it apart, and which of the topology's cables each of its own may be.

Where the topology has the switches' addresses, that is its own wiring, with parallel cables that look alike
taken as one. Otherwise it is worked out from the answers, and a switch goes by its lowest address.

A switch answers from its loopback, from the port that the probe came in by, or, as Linux does by default,
from the port that the answer leaves by. Only the second tells one parallel cable from another.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.arrays import Bools, Ints, combine, dense, distinct, split
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import Cable, Switch, Topology
from topodiag.topology.traceroutes import SILENT, Traceroutes

UNKNOWN = -1
_MOSTLY_NAMED = 2 / 3
_WRONG_PORTS = 0.02
"""More answers than this from another switch's cable, and ports' addresses tell nothing of the way in."""


@dataclass(frozen=True)
class Wiring:
    """Its `topology` has the endpoints of the given one. Cables with the same `kin` cannot be told apart."""

    topology: Topology
    kin: Ints
    given_kin: Ints
    """By cable of this topology, and of the given one; UNKNOWN for one that has none in the other."""
    bundled: Bools
    """By cable: it stands for several, among which the switches hash unseen."""
    by_ports: bool
    """Switches answer from the port of entry."""
    guessed: bool = False
    """Which addresses are one switch's, or one cable's, was taken from their order."""


def wiring_of(fabric: Fabric, traces: Traceroutes) -> Wiring:
    """Return the wiring that some traces show."""
    owner = owners(fabric, traces.addresses)[0]
    middle = np.unique(traces.answers[traces.is_middle & (traces.answers != SILENT)])
    if not fabric.assumed.any() and np.count_nonzero(owner[middle] >= 0) >= _MOSTLY_NAMED * len(middle):
        return _as_given(fabric, traces)
    return _Discovery(fabric, traces, owner).wiring()


def owners(fabric: Fabric, addresses: Sequence[str]) -> tuple[Ints, Ints]:
    """Return each address's switch, and the hop that enters there. Both have a last place for SILENT."""
    topology, n_cables = fabric.topology, len(fabric.cable_a)
    switches, hops = defaultdict(set), defaultdict(set)
    for vertex, switch in enumerate(topology.switches, fabric.n_endpoints):
        for address in switch.addresses:
            switches[address].add(vertex)
    heads = np.r_[fabric.cable_b, fabric.cable_a].tolist()
    for i, cable in enumerate(topology.cables):
        for hop, port in ((i, cable.b_address), (n_cables + i, cable.a_address)):
            if port and heads[hop] >= fabric.n_endpoints:
                switches[port].add(heads[hop])
                hops[port].add(hop)
    # Unnumbered ports share their switch's address, and all leaves may share a gateway's.
    switch_of, hop_of = (
        np.array([*(min(own) if len(own := found[a]) == 1 else UNKNOWN for a in addresses), UNKNOWN])
        for found in (switches, hops)
    )
    return switch_of, hop_of


def _couples(fabric: Fabric) -> Ints:
    """Return a number for each cable, the same for those that join the same two ends."""
    ends = fabric.cable_a, fabric.cable_b
    return dense(combine(np.minimum(*ends), np.maximum(*ends)))[0]


def _as_given(fabric: Fabric, traces: Traceroutes) -> Wiring:
    topology, n_cables, couple = fabric.topology, len(fabric.cable_a), _couples(fabric)
    switch, hop = (column[traces.answers] for column in owners(fabric, traces.addresses))
    # The switch after the sender's leaf answers straight back, and so shows no wrong port.
    telling = (switch[:, :-1] >= 0) & (hop[:, 1:] >= 0)
    wrong = (np.r_[fabric.cable_a, fabric.cable_b][hop[:, 1:]] != switch[:, :-1]) & telling
    by_ports = bool(wrong.sum() <= _WRONG_PORTS * telling.sum())
    entered = np.bincount(np.tile(couple, 2)[hop[hop >= 0]], minlength=n_cables) > 0
    bundled = (np.bincount(couple)[couple] > 1) & ~(entered[couple] & by_ports)
    kin = np.where(bundled, np.unique(couple, return_index=True)[1][couple], np.arange(n_cables))
    kept = np.unique(kin)
    if not bundled.any():
        return Wiring(topology, kept, kin, bundled, by_ports)
    cables = (
        Cable(own.a, own.b, own.gbytes_per_s) if bundled[i] else own
        for i, own in ((i, topology.cables[i]) for i in kept.tolist())
    )
    ports = defaultdict(list)
    for own in topology.cables:
        ports[own.a].append(own.a_address)
        ports[own.b].append(own.b_address)
    switches = (replace(s, addresses=(*s.addresses, *filter(None, ports[s.name]))) for s in topology.switches)
    wired = replace(topology, switches=tuple(switches), cables=tuple(cables))
    return Wiring(wired, kept, kin, bundled[kept], by_ports)


def _components(size: int, one: Ints, other: Ints) -> Ints:
    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(size, size))
    return np.asarray(connected_components(graph, directed=False)[1])


class _Discovery:
    """Switches are numbered from the leaves up. Columns by address have a last place for SILENT."""

    def __init__(self, fabric: Fabric, traces: Traceroutes, owner: Ints) -> None:
        self._fabric, self._traces, self._owner = fabric, traces, owner
        self._described = not fabric.assumed[fabric.leaf_of].any()
        self._leaf = fabric.leaf_of if self._described else self._find_leaves()
        self._n_leaves = int(self._leaf.max()) + 1
        rows = (traces.length > 2) & (traces.answers[:, 0] != SILENT) & (self._leaf[traces.src] >= 0)
        self._below, self._above = np.unique([self._leaf[traces.src[rows]], traces.answers[rows, 0]], axis=1)
        """A row for each leaf, and each address that answered next after it."""
        trunks = fabric.between_switches & fabric.described
        self._parallel = int(np.bincount(_couples(fabric)[trunks]).max(initial=0))
        """The most cables that the topology has between two switches; 0 if it has none."""

    def _find_leaves(self) -> Ints:
        """Join the endpoints that are one switch apart, or for which the same last switch answered."""
        traces, n = self._traces, self._fabric.n_endpoints
        near, far = traces.length == 1, traces.last != SILENT
        one, other = np.r_[traces.dst[near], traces.dst[far]], np.r_[traces.src[near], n + traces.last[far]]
        leaf = _components(n + len(traces.addresses), one, other)[:n]
        return np.where(np.isin(leaf, leaf[traces.dst[far]]), leaf, UNKNOWN)

    def wiring(self) -> Wiring:
        """Return the wiring."""
        traces = self._traces
        _, n_leaves = np.unique(self._above, return_counts=True)
        by_ports = guessed = False
        upper: Ints = np.arange(len(traces.addresses))
        if 2 * np.count_nonzero(n_leaves > 1) <= len(n_leaves):  # a loopback would be seen from every leaf
            upper = self._by_next_port()
            if not (by_ports := self._is_plausible(upper)):
                upper, guessed = self._by_order(), True
        switch = np.full(len(traces.addresses) + 1, UNKNOWN)
        middle = traces.answers[traces.is_middle & (traces.answers != SILENT)]
        switch[middle] = np.where(upper[middle] >= 0, self._n_leaves + upper[middle], UNKNOWN)
        switch[traces.last] = self._leaf[traces.dst]
        switch[SILENT] = UNKNOWN
        switches = self._named(switch)
        trunks = list(self._trunks(switch, switches, by_ports, guessed))
        hosts = [
            Cable(label, switches[leaf].name, None if np.isnan(rate) else rate)
            for label, leaf, rate in zip(
                self._fabric.topology.labels,
                self._leaf.tolist(),
                self._fabric.line_gbytes_per_s.tolist(),
                strict=True,
            )
            if leaf >= 0
        ]
        kin, given_kin = self._kin([*hosts, *trunks])
        speed = {own: self._fabric.cable_gbytes_per_s[rows].min() for own, rows in split(given_kin + 1)}
        trunks = [
            replace(cable, gbytes_per_s=float(speed[own + 1])) if own >= 0 and speed[own + 1] > 0 else cable
            for cable, own in zip(trunks, kin[len(hosts) :].tolist(), strict=True)
        ]
        wired = replace(self._fabric.topology, switches=tuple(switches.values()), cables=(*hosts, *trunks))
        bundled = (np.arange(len(kin)) >= len(hosts)) & (self._parallel > 1 and not by_ports)
        guessed |= len({(cable.a, cable.b) for cable in trunks}) < len(trunks)
        return Wiring(wired, kin, given_kin, bundled, by_ports, guessed)

    def _by_next_port(self) -> Ints:
        """Take the addresses that come before one port for one switch: a cable has only one other end."""
        answers, size = self._traces.answers, len(self._traces.addresses)
        both = (answers[:, :-1] != SILENT) & (answers[:, 1:] != SILENT)
        return _components(2 * size, answers[:, :-1][both], size + answers[:, 1:][both])[:size]

    def _is_plausible(self, upper: Ints) -> bool:
        """Refuse switches that no two leaves share, or that have more cables to a leaf than can be."""
        most = self._parallel or max(int(np.bincount(self._below).max(initial=0)) // 2, 1)
        widest = np.bincount(dense(combine(self._below, upper[self._above]))[0]).max(initial=0)
        return bool(widest <= most and distinct(upper[self._above], self._below, 1).max() > 1)

    def _by_order(self) -> Ints:
        """Take each leaf's lowest address for one spine, its next for another, and so on, as plans go."""
        traces, upper = self._traces, np.full(len(self._traces.addresses) + 1, UNKNOWN)
        if traces.length.max() > 3 or self._parallel > 1:
            return upper
        seen = {leaf: self._above[rows] for leaf, rows in split(self._below)}
        most = max(map(len, seen.values()), default=0)
        for addresses in (own for own in seen.values() if len(own) == most):
            upper[addresses] = np.arange(most)
        # A leaf that sees fewer has those through which the others reach it.
        arrived = np.flatnonzero((traces.last != SILENT) & (upper[traces.answers[:, 0]] >= 0))
        through, at = upper[traces.answers[arrived, 0]], self._leaf[traces.dst[arrived]]
        for leaf, addresses in seen.items():
            if len(addresses) < most and len(spines := np.unique(through[at == leaf])) == len(addresses):
                upper[addresses] = spines
        return upper

    def _named(self, switch: Ints) -> dict[int, Switch]:
        """Return the switches, under the topology's names as far as those are known."""
        names, found = self._fabric.names, dict(split(switch + 1))
        switches, taken = {}, set[str]()
        for number in np.union1d(self._leaf[self._leaf >= 0], switch[switch >= 0]).tolist():
            own = found.get(number + 1, np.zeros(0, int))
            addresses, owner = tuple(self._traces.addresses[i] for i in own), set(self._owner[own].tolist())
            known = [names[vertex] for vertex in owner if vertex >= 0]
            if self._described and number < self._n_leaves:
                name = names[number]
            else:
                name = known[0] if len(known) == 1 and known[0] not in taken else next(iter(addresses), "?")
            taken.add(name)
            switches[number] = Switch(name, addresses=addresses)
        return switches

    def _trunks(
        self, switch: Ints, switches: dict[int, Switch], by_ports: bool, spines_by_ports: bool
    ) -> Iterator[Cable]:
        """Yield the cables between switches that follow each other on some route."""
        traces, rows = self._traces, np.flatnonzero(self._traces.length > 1)
        at = np.column_stack([self._leaf[traces.src], switch[traces.answers]])
        at[rows, traces.length[rows] - 1] = self._leaf[traces.dst[rows]]
        ports = np.where(by_ports | (spines_by_ports & traces.is_middle), traces.answers, SILENT)
        joined = (at[:, :-1] >= 0) & (at[:, 1:] >= 0) & (at[:, :-1] != at[:, 1:])
        columns = at[:, :-1][joined], at[:, 1:][joined], ports[joined]
        _, first = np.unique(combine(combine(*columns[:2]), columns[2] + 1), return_index=True)
        entries: dict[tuple[int, int], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for tail, head, port in zip(*(column[first].tolist() for column in columns), strict=True):
            own = entries[min(tail, head), max(tail, head)][head > tail]
            own += [traces.addresses[port]] if port != SILENT else []
        for (a, b), sides in entries.items():
            for a_address, b_address in list(zip_longest(*sides)) or [(None, None)]:
                yield Cable(switches[a].name, switches[b].name, a_address=a_address, b_address=b_address)

    def _kin(self, cables: Sequence[Cable]) -> tuple[Ints, Ints]:
        """Match cables by both their ends where those have names; else by their leaf; else not at all."""
        fabric, given = self._fabric, self._fabric.topology
        leaves = {fabric.names[leaf] for leaf in np.unique(fabric.leaf_of).tolist()}
        found = Counter(frozenset((cable.a, cable.b)) for cable in cables)
        listed = Counter(frozenset((cable.a, cable.b)) for cable in given.cables)

        def key(cable: Cable) -> Hashable:
            ends = frozenset((cable.a, cable.b))
            if host := next((end for end in ends if end in given.index), None):
                return host
            return ends if ends in found and ends in listed else ends & leaves

        real = fabric.described | ~fabric.between_switches
        numbers: dict[Hashable, int] = {}
        given_kin = [
            numbers.setdefault(key(cable), len(numbers)) if is_real else UNKNOWN
            for cable, is_real in zip(given.cables, real.tolist(), strict=True)
        ]
        return np.array([numbers.get(key(cable), UNKNOWN) for cable in cables], int), np.array(given_kin, int)
