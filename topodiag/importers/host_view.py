"""A cluster as measurements that name only hosts can see it: one endpoint for each."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from topodiag.errors import InputError
from topodiag.hostrange import abridge, match_hosts, natural_key
from topodiag.topology.assumed import assume_wiring
from topodiag.topology.model import Cable, Endpoint, Switch, Topology

ANY_RAIL = "any"
"""The rail of an endpoint that stands for whichever of its host's NICs were used."""
UNNAMED = "cluster"
"""The name of a topology that we had to assume."""


def find_nodes(hosts: Collection[str], topology: Topology) -> dict[str, str]:
    """Return each host's node, or refuse the hosts that the topology lacks."""
    nodes = match_hosts(hosts, dict.fromkeys(endpoint.node for endpoint in topology.endpoints))
    if strangers := sorted(set(hosts) - set(nodes), key=natural_key):
        problem = f"the topology {topology.name!r} lacks {abridge(strangers)}"
        raise InputError(problem, "add them to it, correct the names, or leave out --topology")
    return nodes


def host_view(
    hosts: Collection[str], topology: Topology | None, whole_hosts: bool = False
) -> tuple[Topology, dict[str, int]]:
    """Return a topology in which each of the hosts has one endpoint, and each host's endpoint in it.

    With `whole_hosts`, not even a node's only endpoint stands for it.
    """
    if topology is None:
        nodes = {host: host for host in hosts}
        view = assume_wiring(UNNAMED, [Endpoint(host, ANY_RAIL) for host in sorted(hosts, key=natural_key)])
    else:
        nodes = find_nodes(hosts, topology)
        used = set(nodes.values())
        one_each = sum(endpoint.node in used for endpoint in topology.endpoints) == len(used)
        view = topology if one_each and not whole_hosts else _merge_rails(topology)
    index = {endpoint.node: i for i, endpoint in enumerate(view.endpoints)}
    return view, {host: index[node] for host, node in nodes.items()}


def _merge_rails(topology: Topology) -> Topology:
    """Give each node one endpoint, with one cable as fast as its slowest rail."""
    node_of = {endpoint.label: endpoint.node for endpoint in topology.endpoints}
    leaves: dict[str, set[str]] = {node: set() for node in node_of.values()}
    rates: dict[str, dict[str, float]] = {node: {} for node in leaves}
    for cable in topology.cables:
        for near, far in ((cable.a, cable.b), (cable.b, cable.a)):
            if near in node_of:
                leaves[node_of[near]].add("" if far in node_of else far)
                by_rail = rates[node_of[near]]
                by_rail[near] = by_rail.get(near, 0.0) + (cable.gbytes_per_s or 0.0)
    if all(len(its) == 1 and "" not in its for its in leaves.values()):
        switch_of = {node: min(its) for node, its in leaves.items()}
        switches = topology.switches
        trunks = [cable for cable in topology.cables if cable.a not in node_of and cable.b not in node_of]
    else:
        switch_of, switches, trunks = _stand_ins(leaves.items())
    nics: dict[str, list[str]] = {node: [] for node in leaves}
    for endpoint in topology.endpoints:
        if len(endpoint.nics) < 2:  # or else each is slower than the one cable that is left
            nics[endpoint.node] += endpoint.nics or (endpoint.rail,)
    endpoints = tuple(Endpoint(node, ANY_RAIL, tuple(dict.fromkeys(nics[node]))) for node in leaves)
    access = [
        Cable(endpoint.label, switch_of[endpoint.node], min(rates[endpoint.node].values(), default=0) or None)
        for endpoint in endpoints
    ]
    return replace(topology, endpoints=endpoints, switches=switches, cables=(*access, *trunks))


def _stand_ins(
    leaves: Iterable[tuple[str, set[str]]],
) -> tuple[dict[str, str], tuple[Switch, ...], list[Cable]]:
    """Put nodes with the same leaves under one assumed switch: near pairs stay apart from far ones."""
    names: dict[frozenset[str], str] = {}
    switch_of = {node: names.setdefault(frozenset(its), f"leaves{len(names)}") for node, its in leaves}
    trunks = [Cable(name, "spines") for name in names.values() if len(names) > 1]
    switches = [*names.values(), *(["spines"] if trunks else [])]
    return switch_of, tuple(Switch(name, assumed=True) for name in switches), trunks
