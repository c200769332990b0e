"""Find out which rails reach each other, where no file says."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from networkx.utils import UnionFind

from topodiag.journal.notice import Notice
from topodiag.journal.records import Status
from topodiag.probe.binding import Binding
from topodiag.runner.coordinator.communicators import Communicators, Group, Workers
from topodiag.schedule.rounds import EXCHANGE, PINNED
from topodiag.topology.model import Switch, Topology

_PROBED_NODES = 8
"""Enough that a few dead NICs cannot make joined rails look unjoined."""


def find_joined_rails(
    workers: Workers, topology: Topology, planes: Sequence[Sequence[Binding]], timeout_s: float
) -> tuple[Topology, list[Notice]]:
    """Split a topology's one assumed switch into one for each set of rails that can connect."""
    if [switch.assumed for switch in topology.switches] != [True]:
        return topology, []
    # The first plane goes last, so that its workers are still there for the first round.
    found = [_probe_plane(workers, topology, bindings, timeout_s) for bindings in reversed(planes)][::-1]
    if all(len(own) == 1 for own in found):
        return topology, []
    islands = [island for own in found for island in own]
    return _split(topology, islands), [_describe(islands)]


def _probe_plane(
    workers: Workers, topology: Topology, bindings: Sequence[Binding], timeout_s: float
) -> list[list[str]]:
    by_node: dict[str, dict[str, Binding]] = defaultdict(dict)
    for binding in bindings:
        endpoint = topology.endpoints[binding.endpoint]
        by_node[endpoint.node].setdefault(endpoint.rail, binding)
    rails = list(dict.fromkeys(rail for node in by_node.values() for rail in node))
    fullest = sorted(by_node.values(), key=len, reverse=True)
    if len(fullest) < 2 or len(fullest[0]) < len(rails):
        return [rails]
    nodes = [node for node in fullest if len(node) >= len(fullest[1])]
    nodes = nodes[:: max(1, len(nodes) // _PROBED_NODES)][:_PROBED_NODES]
    return _find_islands(workers, nodes, rails, timeout_s)


def _find_islands(
    workers: Workers, nodes: Sequence[dict[str, Binding]], rails: Sequence[str], timeout_s: float
) -> list[list[str]]:
    joined = UnionFind(rails)
    for shift in range(1, len(rails) // 2 + 1):
        hops = [(rail, rails[(i + shift) % len(rails)]) for i, rail in enumerate(rails)]
        tried = {
            Group((near[a], far[b]), PINNED): (a, b)
            for near, far in zip(nodes[::2], nodes[1::2], strict=False)
            for a, b in hops
            if joined[a] != joined[b] and b in far and a in near
        }
        comms = Communicators(workers, EXCHANGE, list(tried), timeout_s)
        comms.connect()
        comms.close()
        for pair, hop in tried.items():
            if pair.status == Status.OK or pair.left_out:  # a failure of software shows no gap
                joined.union(*hop)
    islands = defaultdict(list)
    for rail in rails:
        islands[joined[rail]].append(rail)
    return list(islands.values())


def _split(topology: Topology, islands: Sequence[Sequence[str]]) -> Topology:
    (whole,) = topology.switches
    number = {rail: i for i, island in enumerate(islands) for rail in island}
    name = {endpoint.label: f"{whole.name}{number.get(endpoint.rail, 0)}" for endpoint in topology.endpoints}
    return replace(
        topology,
        switches=tuple(Switch(f"{whole.name}{i}", assumed=True) for i in range(len(islands))),
        cables=tuple(
            replace(cable, b=name[cable.a]) if cable.b == whole.name else replace(cable, a=name[cable.b])
            for cable in topology.cables
        ),
    )


def _describe(islands: Sequence[Sequence[str]]) -> Notice:
    sets = " | ".join(" ".join(island) for island in islands)
    message = f"The rails are not joined, so pairs stay within: {sets}"
    action = "if they should be joined, give a topology that says so"
    if len(set(map(len, islands))) > 1:  # no design joins all rails but some
        return Notice("incomplete", "rails", "", f"{message}, which is unevenly split", action)
    return Notice("note", "rails", "", message, action)
