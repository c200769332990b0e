"""The nested groups of a fabric: leaves, then pods, each with the cables that lead out of it."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from topodiag.arrays import Bools, Floats, Ints
from topodiag.topology.fabric import Fabric


@dataclass(frozen=True)
class Tier:
    """Groups of switches. Traffic between two groups crosses the uplinks of both."""

    height: int
    """1 for leaves, 2 for pods."""
    group_of: Ints
    """By endpoint. Those with no switch share the last group, which has no uplinks."""
    cable: Ints
    """The uplinks. `owner`, `near` and `far` give each one's group and its two ends."""
    owner: Ints
    near: Ints
    far: Ints
    n_uplinks: Ints
    gbytes_per_s: Floats
    """By group, what its uplinks carry together. NaN where the wiring does not say."""
    blameable: Bools
    """By group: its uplinks are described, and carry nobody else's traffic."""

    @property
    def n_groups(self) -> int:
        """Return the number of groups."""
        return len(self.n_uplinks)


_KNOWN: WeakKeyDictionary[Fabric, tuple[Tier, ...]] = WeakKeyDictionary()


def tiers_of(fabric: Fabric) -> tuple[Tier, ...]:
    """Return the leaves, and each tier above them that has uplinks of its own."""
    if fabric not in _KNOWN:
        heights = range(1, max(2, int(fabric.tier.max(initial=0))))
        _KNOWN[fabric] = tuple(_tier(fabric, height) for height in heights)
    return _KNOWN[fabric]


def _tier(fabric: Fabric, height: int) -> Tier:
    cable = np.flatnonzero(fabric.between_switches)
    a, b = fabric.cable_a[cable], fabric.cable_b[cable]
    cable, near, far = np.tile(cable, 2), np.r_[a, b], np.r_[b, a]
    group, n_groups = _group_switches(fabric, height, near, far)
    here = (fabric.tier[near] == height) & (group[near] < n_groups - 1)
    up = here & (fabric.tier[far] > height)
    # Leaves with nothing above them reach each other sideways.
    has_up = np.bincount(group[near[up]], minlength=n_groups) > 0
    sideways = here & (fabric.tier[far] == height) & (group[near] != group[far]) & ~has_up[group[near]]
    keep = up | sideways
    owner = group[near[keep]]
    n_uplinks = np.bincount(owner, minlength=n_groups)
    blameable = n_uplinks > 0
    blameable[owner[fabric.assumed[near[keep]] | fabric.assumed[far[keep]]]] = False
    if len(np.unique(near[sideways])) != 2:  # in a ring or a mesh, other leaves' traffic passes through
        blameable[group[near[sideways]]] = False
    group_of = np.where(fabric.leaf_of >= 0, group[fabric.leaf_of], n_groups - 1)
    carried = np.bincount(owner, fabric.cable_gbytes_per_s[cable[keep]], n_groups)
    speed = np.where(blameable, carried * _planes(fabric, group_of, n_groups), np.nan)
    return Tier(height, group_of, cable[keep], owner, near[keep], far[keep], n_uplinks, speed, blameable)


def _group_switches(fabric: Fabric, height: int, near: Ints, far: Ints) -> tuple[Ints, int]:
    """Give each vertex a group, and return their number; the last takes whatever holds no endpoint."""
    size = len(fabric.names)
    inner = (np.maximum(fabric.tier[near], fabric.tier[far]) <= height) & (height > 1)
    graph = coo_array((np.ones(inner.sum(), bool), (near[inner], far[inner])), shape=(size, size))
    component = connected_components(graph, directed=False)[1]
    used = np.unique(component[fabric.leaf_of[fabric.leaf_of >= 0]])
    number = np.full(size, len(used), np.int32)
    number[used] = np.arange(len(used))
    return number[component], len(used) + 1


def _planes(fabric: Fabric, group_of: Ints, n_groups: int) -> Floats:
    """Return the planes that each group stands for, where its endpoints are cabled to several leaves."""
    host, switch = np.minimum(fabric.cable_a, fabric.cable_b), np.maximum(fabric.cable_a, fabric.cable_b)
    access = (host < fabric.n_endpoints) & (switch >= fabric.n_endpoints)
    host, switch = host[access], switch[access]
    every = np.bincount(group_of[host], minlength=n_groups)
    own = np.bincount(group_of[host], switch == fabric.leaf_of[host], n_groups)
    return np.maximum(every, 1) / np.maximum(own, 1)
