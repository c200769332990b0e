"""Regular two-tier fabrics, from a few numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from topodiag.topology.assumed import assume_wiring
from topodiag.topology.limits import check_count
from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology

Arrangement = Literal["rail-optimized", "top-of-rack"]
UNDESCRIBED_SPINE = Switch("fabric", assumed=True)


@dataclass(frozen=True)
class Layout:
    """Leaves are `leaf0`, `leaf1`, ... in the order of their first endpoints; spines `spine0`, ..."""

    gbytes_per_s: float | None = None
    arrangement: Arrangement = "rail-optimized"
    nodes_per_leaf: int | None = None
    """None: all of them."""
    spines: int | None = None
    """0: the leaves are not joined. None: they are, but nobody said how."""
    links_per_spine: int = 1
    uplink_gbytes_per_s: float | None = None


def wire_layout(name: str, nodes: Sequence[Node], endpoints: Sequence[Endpoint], layout: Layout) -> Topology:
    """Cable endpoints, ordered by node and then rail, as a layout says."""
    group = {node.name: i // (layout.nodes_per_leaf or len(nodes)) for i, node in enumerate(nodes)}
    by_rail = layout.arrangement == "rail-optimized"
    leaves: dict[tuple[int, str], str] = {}
    cables = []
    for endpoint in endpoints:
        key = group[endpoint.node], endpoint.rail if by_rail else ""
        leaf = leaves.get(key) or leaves.setdefault(key, f"leaf{len(leaves)}")
        cables += _host_cables(endpoint, leaf, layout.gbytes_per_s)
    switches = list(map(Switch, leaves.values()))
    if layout.spines is None and len(leaves) > 1:
        switches.append(UNDESCRIBED_SPINE)
        cables += [Cable(leaf, UNDESCRIBED_SPINE.name) for leaf in leaves.values()]
    elif layout.spines:
        check_count(len(cables) + len(leaves) * layout.spines * layout.links_per_spine, "cables")
        spines = [f"spine{i}" for i in range(layout.spines)]
        switches += map(Switch, spines)
        for leaf in leaves.values():
            for spine in spines:
                cables += [Cable(leaf, spine, layout.uplink_gbytes_per_s)] * layout.links_per_spine
    return Topology(name, tuple(nodes), tuple(endpoints), tuple(switches), tuple(cables))


def wire_undescribed(
    name: str, nodes: Sequence[Node], endpoints: Sequence[Endpoint], gbytes_per_s: float | None
) -> Topology:
    """Join endpoints through one assumed switch, with a cable of this speed for each NIC."""
    assumed = assume_wiring(name, endpoints[:1])
    cables = (
        cable
        for switch in assumed.switches
        for endpoint in endpoints
        for cable in _host_cables(endpoint, switch.name, gbytes_per_s)
    )
    return replace(assumed, nodes=tuple(nodes), endpoints=tuple(endpoints), cables=tuple(cables))


def _host_cables(endpoint: Endpoint, leaf: str, gbytes_per_s: float | None) -> list[Cable]:
    if len(endpoint.nics) < 2:
        return [Cable(endpoint.label, leaf, gbytes_per_s)]
    return [Cable(endpoint.label, leaf, gbytes_per_s, a_port=nic) for nic in endpoint.nics]
