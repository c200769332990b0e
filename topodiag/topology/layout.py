"""Build the wiring that a file does not list cable by cable.

A `Layout` gives a regular two-tier fabric from a few numbers. Where nothing is known, an *assumed* switch
joins the endpoints. `with_rails` and `with_speed` complete an imported file that lacks NICs or speeds.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from topodiag.errors import InputError
from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology, check_count

Arrangement = Literal["rail-optimized", "top-of-rack"]
UNDESCRIBED_SPINE = Switch("fabric", assumed=True)


NO_RAILS = "Unknown: the NICs, so each node has one rail. `topology import --rails` names them."
RAIL_PER_LEAF = (
    "Unknown: the NICs, so a node has a rail on each of its leaves. `topology import --rails` names them."
)
NO_SPEED = "Unknown: the speed of some or all cables. `topology import --speed` gives one."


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


def assume_wiring(
    name: str, endpoints: Sequence[Endpoint], gbytes_per_s: float | None = None, rails_joined: bool = True
) -> Topology:
    """Join endpoints, ordered by node and then rail, through one assumed switch or one for each rail."""

    def switch_of(endpoint: Endpoint) -> str:
        return "fabric" if rails_joined else f"fabric-{endpoint.rail.replace('/', '-')}"

    return Topology(
        name=name,
        nodes=tuple(map(Node, dict.fromkeys(endpoint.node for endpoint in endpoints))),
        endpoints=tuple(endpoints),
        switches=tuple(Switch(switch, assumed=True) for switch in dict.fromkeys(map(switch_of, endpoints))),
        cables=tuple(Cable(endpoint.label, switch_of(endpoint), gbytes_per_s) for endpoint in endpoints),
    )


def _host_cables(endpoint: Endpoint, leaf: str, gbytes_per_s: float | None) -> list[Cable]:
    if len(endpoint.nics) < 2:
        return [Cable(endpoint.label, leaf, gbytes_per_s)]
    return [Cable(endpoint.label, leaf, gbytes_per_s, a_port=nic) for nic in endpoint.nics]


# Completing an imported topology


def with_rails(topology: Topology, rails: Sequence[str]) -> Topology:
    """Name the NICs of a topology whose file has none. A node under one leaf has all of them on it."""
    if not topology.lacks_rails:
        raise InputError("this file names its own rails", "leave out --rails")
    check_count(len(topology.nodes) * len(rails), "endpoints")
    leaves = defaultdict(list)
    for cable in topology.cables:
        if "/" in cable.a:
            leaves[cable.a.partition("/")[0]].append(cable)
    endpoints, cables = [], []
    for node, own in leaves.items():
        if len(rails) % len(own):
            problem = f"{node} is under {len(own)} leaves, which {len(rails)} rails cannot share equally"
            raise InputError(problem, "give a rail for each leaf")
        for i, rail in enumerate(rails):
            endpoints.append(Endpoint(node, rail))
            cables.append(replace(own[i * len(own) // len(rails)], a=endpoints[-1].label))
    cables += [cable for cable in topology.cables if "/" not in cable.a]
    note = "Inferred: a node's rails are cabled to the leaves that the file puts it under, in order."
    notes = tuple(note if old in (NO_RAILS, RAIL_PER_LEAF) else old for old in topology.notes)
    return replace(topology, endpoints=tuple(endpoints), cables=tuple(cables), notes=notes, lacks_rails=False)


def with_speed(topology: Topology, gbytes_per_s: float) -> Topology:
    """Give cables of unknown speed this one: only the hosts', where one cable stands for several."""
    cables_counted = not topology.lacks_rails
    cables = tuple(
        replace(cable, gbytes_per_s=gbytes_per_s)
        if cable.gbytes_per_s is None and (cables_counted or "/" in cable.a + cable.b)
        else cable
        for cable in topology.cables
    )
    notes = tuple(note for note in topology.notes if note != NO_SPEED)
    return replace(topology, cables=cables, notes=notes)
