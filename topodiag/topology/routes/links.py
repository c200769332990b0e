"""Number the directed links of a fabric, as finely as traffic between hosts can tell them apart."""

from functools import lru_cache

import numpy as np

from topodiag.arrays import Bools, Floats, Ints, highest, lowest, total
from topodiag.topology.fabric import Fabric
from topodiag.topology.routes.paths import Paths, alike_switches


class Links:
    """With n endpoints, the links are, in this order:

    - 2n host links: endpoint e sends over 2e and receives over 2e + 1;
    - 2n links inside nodes, numbered alike from `first_local`;
    - the trunks, from `first_trunk`: all the cables from one group of switches to another;
    - one for each island's undescribed wiring, from `first_undescribed`.

    Each leaf is a group. Switches that lead to the same leaves, such as a pod's spines, are one group.
    With forwarding tables each switch is a group, and each cable a trunk of its own.
    """

    def __init__(self, fabric: Fabric) -> None:
        n, n_cables = fabric.n_endpoints, len(fabric.cable_a)
        near, far = np.r_[fabric.cable_a, fabric.cable_b] - n, np.r_[fabric.cable_b, fabric.cable_a] - n
        speed, between = np.tile(fabric.cable_gbytes_per_s, 2), (near >= 0) & (far >= 0)
        assumed = fabric.assumed[n:]
        tier = np.where(assumed, 1, np.maximum(fabric.tier[n:], 1))
        self.exact = fabric.forwarding is not None
        apart = np.flatnonzero(fabric.has_hosts[n:] | assumed | self.exact)
        self.group_of: Ints = alike_switches(len(tier), near[between], far[between], apart)
        """By switch, in the topology's order."""
        self.n_groups = groups = int(self.group_of.max(initial=-1)) + 1
        self.tier: Ints = highest(self.group_of, tier, groups).astype(int)
        self.assumed: Bools = total(self.group_of, assumed, groups) > 0

        between[between] = self.group_of[near[between]] != self.group_of[far[between]]
        ends = self.group_of[near[between]] * groups + self.group_of[far[between]]
        trunks, trunk = (ends, np.arange(len(ends))) if self.exact else np.unique(ends, return_inverse=True)
        self.tail, self.head = np.divmod(trunks, max(groups, 1))
        """By trunk, the groups that it leaves and enters."""
        self.first_local, self.first_trunk = 2 * n, 4 * n
        self.first_undescribed = self.first_trunk + len(trunks)
        self.size = self.first_undescribed + int(fabric.island_of.max(initial=0)) + 1

        self.trunk_of_hop: Ints = np.full(2 * n_cables, -1)
        """The link that holds each hop between switches; -1 for the others. `forwarding` numbers hops."""
        self.trunk_of_hop[between] = self.first_trunk + trunk

        access = (near < 0) & (far >= 0)
        ports, port = np.unique(
            (near[access] + n).astype(np.int64) * groups + self.group_of[far[access]], return_inverse=True
        )
        self.port_endpoint, self.port_leaf = np.divmod(ports, max(groups, 1))
        """A row for each leaf that an endpoint is cabled to, in the endpoints' order."""
        self.port_speed: Floats = np.nan_to_num(total(port, speed[access], len(ports)), nan=1)

        cable = np.tile(np.arange(n_cables), 2)
        self.cable: Ints = np.r_[cable[near < 0], cable[far < 0], cable[between]]
        self.cable_link: Ints = np.r_[
            2 * (near[near < 0] + n), 2 * (far[far < 0] + n) + 1, self.first_trunk + trunk
        ]
        """A row for each direction of each cable."""
        speed = fabric.cable_gbytes_per_s[self.cable]
        self.n_cables: Floats = total(self.cable_link, None, self.size)
        known = self.n_cables > 0
        known[self.trunks] &= ~(self.assumed[self.tail] | self.assumed[self.head])
        self.gbytes_per_s: Floats = np.where(known, total(self.cable_link, speed, self.size), np.nan)
        self.slowest_cable: Floats = np.where(known, lowest(self.cable_link, speed, self.size), np.nan)
        members = np.bincount(self.group_of, minlength=groups)
        self.parallel = np.ones(self.size)
        """How many cables join two of its switches, on average."""
        couples = members[self.tail] * members[self.head]
        self.parallel[self.trunks] = np.maximum(self.n_cables[self.trunks] / couples, 1)
        self.paths = Paths(groups, self.tail, self.head, self.port_leaf) if len(trunks) else None

    @property
    def trunks(self) -> slice:
        """Select the trunks among all links."""
        return slice(self.first_trunk, self.first_undescribed)

    def cables_of(self, links: Ints) -> Ints:
        """Return the cables that make up some links."""
        return np.unique(self.cable[np.isin(self.cable_link, links, kind="table")])


@lru_cache(maxsize=2)
def links_of(fabric: Fabric) -> Links:
    """Return a fabric's links, worked out once."""
    return Links(fabric)
