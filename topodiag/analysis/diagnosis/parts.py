"""The parts that can be blamed. Here a part is a number, with the links that leave and enter it.

`Parts.heading` gives the kind and target by which a finding, and so `core.parts.Part`, names it.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.sparse import csc_array, csr_array, vstack

from topodiag.arrays import Bools, Floats, Ints, distinct, in_order, split, total
from topodiag.hostrange import abridge, natural_key
from topodiag.topology.fabric import Fabric, cable_name, reversed_names
from topodiag.topology.model import ANY_RAIL
from topodiag.topology.routes import Links, links_of


@dataclass(frozen=True)
class Kind:
    """What is alike in all the parts of one kind."""

    finding: str
    """The kind of finding that names one."""
    trunks: bool = False
    """It lies wholly between switches."""
    directed: bool = True
    local: bool = False

    @property
    def has_trunks(self) -> bool:
        """Tell whether some of its links lie between switches."""
        return self.trunks or self == LEAF


ENDPOINT, NODE, RAIL = Kind("endpoint"), Kind("node"), Kind("rail")
GPU, NODE_INSIDE = Kind("endpoint", local=True), Kind("node", local=True)
CABLE = Kind("cable", trunks=True)
"""One cable between switches, which only forwarding tables or traces tell from its neighbours."""
LEAF = Kind("switch")
UPLINKS = Kind("uplinks", trunks=True)
UPPER_SWITCH = Kind("switch", trunks=True, directed=False)
TRUNK = Kind("path", trunks=True, directed=False)
"""The cables between two groups of switches in the same tier, as in a dragonfly."""
ALL_TRUNKS = Kind("cluster", trunks=True, directed=False)
CLUSTER = Kind("cluster", directed=False)
"""Every endpoint at once."""


class Parts:
    """Every part that a job touches, smallest kinds first. `ways` holds two matrices of parts by links."""

    def __init__(self, fabric: Fabric, used: Bools, by_node: bool) -> None:
        self._fabric, self._links = fabric, (links := links_of(fabric))
        self.first_trunk = links.first_trunk
        self._kinds: list[Kind] = []
        self._keys: list[Ints] = []
        self._matrices: list[list[csr_array]] = []
        self._switches, self._ports = dict(split(links.group_of)), dict(split(links.port_leaf))
        ends = np.flatnonzero(used)
        node, rail = fabric.node_of[ends], fabric.rail_of[ends]
        several = np.bincount(node)[node] > 1
        for small, large, first in ((ENDPOINT, NODE, 0), (GPU, NODE_INSIDE, links.first_local)):
            whole_nodes = fabric.topology.rails == (ANY_RAIL,) if first else by_node
            if not whole_nodes:
                self._add_hosts(small, ends, first + 2 * ends)
            self._add_hosts(large, node[several | whole_nodes], first + 2 * ends[several | whole_nodes])
        if not by_node:
            self._add_switches(links, used)
            size = total(rail, None, 0)[rail]
            spans = (distinct(rail, node, 0)[rail] > 1) & (size < len(ends))
            self._add_hosts(RAIL, rail[spans], 2 * ends[spans])
        self._add_hosts(CLUSTER, 0 * ends, 2 * ends)
        sizes = np.array([len(keys) for keys in self._keys])
        self._kind_of, self._key = np.repeat(np.arange(len(sizes)), sizes), np.concatenate(self._keys)
        self.ways: list[csr_array] = [vstack(way, "csr") for way in zip(*self._matrices, strict=True)]
        self.cost: Floats = np.log(np.maximum(sizes, 2))[self._kind_of]
        """The price of choosing each among those of its kind."""

    def _add(self, kind: Kind, leaving: tuple[Ints, Ints], entering: tuple[Ints, Ints]) -> None:
        """Add the parts of one kind, given a key and a link for each link out of them and into them."""
        keys = in_order(np.concatenate([leaving[0], entering[0]]))
        shape = len(keys), self._links.size
        self._kinds.append(kind)
        self._keys.append(keys)
        self._matrices.append(
            [
                csr_array((np.ones(len(key)), (np.searchsorted(keys, key), link)), shape)
                for key, link in (leaving, entering)
            ]
        )

    def _add_hosts(self, kind: Kind, key: Ints, sending: Ints) -> None:
        self._add(kind, (key, sending), (key, sending + 1))

    def _add_switches(self, links: Links, used: Bools) -> None:
        tail, head, trunk = links.tail, links.head, np.arange(links.first_trunk, links.first_undescribed)
        if links.exact:
            cable = np.flatnonzero(links.trunk_of_hop[: len(self._fabric.cable_a)] >= 0)
            ways = links.trunk_of_hop.reshape(2, -1)[:, cable]
            out, back = np.where(reversed_names(self._fabric, cable), ways[::-1], ways)
            self._add(CABLE, (cable, out), (cable, back))
        ports = used[links.port_endpoint] & ~links.assumed[links.port_leaf]
        leaf, sending = links.port_leaf[ports], 2 * links.port_endpoint[ports]
        described = ~links.assumed[tail] & ~links.assumed[head]
        out, into = described & np.isin(tail, leaf), described & np.isin(head, leaf)
        self._add(
            LEAF,
            (np.r_[leaf, tail[out]], np.r_[sending + 1, trunk[out]]),
            (np.r_[leaf, head[into]], np.r_[sending, trunk[into]]),
        )
        touched = np.isin(np.arange(links.n_groups), leaf) | (links.tier > 1)
        rise = links.tier[head] - links.tier[tail]
        for kind, out, into in (
            (UPLINKS, described & (rise >= 0) & touched[tail], described & (rise <= 0) & touched[head]),
            (UPPER_SWITCH, described & (links.tier[tail] > 1), described & (links.tier[head] > 1)),
        ):
            self._add(kind, (tail[out], trunk[out]), (head[into], trunk[into]))
        couple = np.minimum(tail, head) * links.n_groups + np.maximum(tail, head)
        out, into = (described & (rise == 0) & side for side in (tail < head, tail > head))
        self._add(TRUNK, (couple[out], trunk[out]), (couple[into], trunk[into]))
        every = trunk[described & (np.count_nonzero(links.tier > 1) != 1)]
        self._add(ALL_TRUNKS, (0 * every, every), (every[:0], every[:0]))

    def __len__(self) -> int:
        return len(self._key)

    @cached_property
    def by_link(self) -> csr_array:
        """Return a matrix of links by the parts that hold them."""
        return csr_array((self.ways[0] + self.ways[1]).T)

    @cached_property
    def _by_columns(self) -> list[csc_array]:
        return [way.tocsc() for way in self.ways]

    def ways_over(self, links: Ints) -> list[csr_array]:
        """Return `ways` with a column for only some links."""
        return [way[:, links].tocsr() for way in self._by_columns]

    def smallest_on(self, link: int) -> int:
        """Return the smallest part that holds a link."""
        return int(self.by_link.indices[self.by_link.indptr[link] : self.by_link.indptr[link + 1]].min())

    def of_kind(self, *kinds: Kind) -> Bools:
        """Tell which parts are of some kinds."""
        return np.array([kind in kinds for kind in self._kinds])[self._kind_of]

    def kind(self, part: int) -> Kind:
        """Return a part's kind."""
        return self._kinds[int(self._kind_of[part])]

    def by_size(self, part: int) -> tuple[int, bool, int]:
        """Return a key that sorts smaller parts first."""
        return int(self._kind_of[part]), not self.is_leaf_uplinks(part), part

    def links(self, part: int, ways: tuple[int, ...] = (0, 1)) -> Ints:
        """Return the links out of a part (way 0), into it (way 1), or both."""
        rows = (self.ways[way] for way in ways)
        return np.concatenate([way.indices[way.indptr[part] : way.indptr[part + 1]] for way in rows])

    def is_leaf_uplinks(self, part: int) -> bool:
        """Tell whether a part is one leaf's uplinks, and not a pod's."""
        return self.kind(part) == UPLINKS and self._links.tier[self._key[part]] == 1

    def is_whole_network(self, part: int) -> bool:
        """Tell whether all traffic between leaves crosses a part."""
        only_spines = self.kind(part) == UPPER_SWITCH and np.count_nonzero(self._links.tier > 1) == 1
        return only_spines or self.kind(part) == ALL_TRUNKS

    def endpoints(self, part: int) -> Ints:
        """Return a part's own endpoints; for one between switches, those of the leaves that it touches."""
        links, own = self._links, self.links(part)
        if not self.kind(part).trunks:
            return np.unique(own[own < links.first_trunk] % links.first_local // 2)
        groups = self._groups(part)
        while (links.tier[groups] > 1).any():
            downwards = links.tier[links.head] < links.tier[links.tail]
            groups = links.head[np.isin(links.tail, groups) & downwards]
        ports = [self._ports[leaf] for leaf in set(groups.tolist()) if leaf in self._ports]
        return in_order(links.port_endpoint[np.concatenate([np.zeros(0, int), *ports])])

    def _groups(self, part: int) -> Ints:
        """Return the groups of switches that a part above the hosts is named after."""
        if self.kind(part) == ALL_TRUNKS:
            return np.flatnonzero(
                self._links.tier > 1 if (self._links.tier > 1).any() else self._links.tier > 0
            )
        if self.kind(part) == CABLE:
            return self._links.tail[self.links(part, (0,)) - self.first_trunk]
        key = self._key[part]
        return np.array(divmod(key, self._links.n_groups) if self.kind(part) == TRUNK else [key])

    def names(self, part: int) -> list[str]:
        """Return a part's name, or those of all the switches that it could be."""
        topology, kind, key = self._fabric.topology, self.kind(part), int(self._key[part])
        if kind == CLUSTER:
            return [topology.name]
        if kind == CABLE:
            return [cable_name(self._fabric, key)]
        if kind in (ENDPOINT, GPU):
            return [topology.labels[key]]
        if kind in (NODE, NODE_INSIDE, RAIL):
            return [topology.rails[key] if kind == RAIL else topology.nodes[key].name]
        members = np.concatenate([self._switches[group] for group in self._groups(part).tolist()])
        return sorted((topology.switches[switch].name for switch in members), key=natural_key)

    def heading(self, part: int) -> tuple[str, str]:
        """Return the kind and the target of a finding about a part."""
        if self.is_whole_network(part):
            return "cluster", self._fabric.topology.name
        if self.kind(part) == TRUNK:
            switches = self._fabric.topology.switches
            sides = (abridge(switches[i].name for i in self._switches[group]) for group in self._groups(part))
            return "path", " ".join(sides)
        names = self.names(part)
        return self.kind(part).finding, abridge(names) if len(names) > 1 else names[0]


def parts_of(fabric: Fabric, used: Bools, by_node: bool) -> Parts:
    """Return the parts around some endpoints, worked out once for the batches and cycles of a run."""
    return _parts_of(fabric, used.tobytes(), by_node)


@lru_cache(maxsize=2)
def _parts_of(fabric: Fabric, used: bytes, by_node: bool) -> Parts:
    return Parts(fabric, np.frombuffer(used, bool), by_node)
