"""What the readers of other tools' measurements share, on the way from a file to a `Run`.

A reader finds the endpoints that its names stand for: `host/NIC`, or a host alone. Measurements that name
only hosts get a view of the cluster with one endpoint for each host. The reader then makes its rounds, and
calls `build_run`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import NamedTuple

import numpy as np

from topodiag.errors import InputError
from topodiag.hostrange import abridge, match_hosts, natural_key
from topodiag.journal.records import (
    CollectiveRound,
    End,
    Key,
    Launch,
    Notice,
    Notices,
    PairRound,
    Record,
    Run,
    Status,
)
from topodiag.schedule.rounds import EXCHANGE, ONE_WAY
from topodiag.topology.layout import assume_wiring
from topodiag.topology.model import ANY_RAIL, Cable, Endpoint, Switch, Topology

UNNAMED = "cluster"
"""The name of a topology that we had to assume."""


def build_run(
    source: str,
    topology: Topology,
    endpoints: Iterable[int],
    rounds: Iterable[PairRound | CollectiveRound],
    notices: Iterable[Notice],
    *,
    rails_chosen: bool = True,
    held_to_line_rate: bool = True,
    versions: Mapping[str, str] | None = None,
) -> Run:
    """Return the records that a job would have left, undated. `source` takes the place of its transport."""
    launch = Launch(
        0.0,
        "analyze",
        source,
        tuple(sorted(set(endpoints))),
        rails_chosen=rails_chosen,
        held_to_line_rate=held_to_line_rate,
        versions=versions or {},
    )
    records: list[Record] = [launch, Notices(0.0, tuple(dict.fromkeys(notices))), *rounds, End(0.0)]
    return Run(topology, lambda: records)


def round_of_one_pair(
    key: Key,
    flows: Sequence[tuple[int, int]],
    sweep: Sequence[tuple[int, float]],
    status: Status,
    detail: str,
    queue_pairs: Sequence[int],
) -> PairRound:
    """Return a round of one flow, or of one each way. Logs do not say which pairs ran at the same time.

    `sweep` has the GB/s at each size, smallest first. A run that failed has none, and a `detail` instead.
    """
    src, dst = np.array(flows, np.int32).T
    size_bytes, rate = sweep[-1] if sweep else (None, 0.0)
    return PairRound(
        key,
        0.0,
        EXCHANGE if len(flows) == 2 else ONE_WAY,
        "imported",
        src,
        dst,
        np.full(len(flows), rate),
        np.full(len(flows), status, np.uint8),
        size_bytes=size_bytes,
        curve=tuple((size, np.full(len(flows), smaller)) for size, smaller in sweep[:-1] if size),
        details=dict.fromkeys(range(len(flows)), detail) if detail else {},
        queue_pairs=np.array(queue_pairs, np.int32) if any(queue_pairs) else None,
    )


def unlike_runs(counts: Iterable[tuple[object, int]]) -> Notice:
    """Say that the runs are of several kinds, given each kind and its number of runs."""
    listed = ", ".join(f"{count} of {kind}" for kind, count in list(counts)[:6])
    return Notice("note", "unlike runs", "", f"only like runs are compared with each other: {listed}")


def not_compared(place: str, kind: object) -> Notice:
    """Say that one pair ran with flags of its own."""
    message = f"{place}: no other pair ran {kind}, so this one was not compared"
    return Notice("incomplete", "unlike runs", "", message, "run every pair with the same flags")


# Endpoints that are named by host and NIC


class Mention(NamedTuple):
    """A host and its rail or NIC, and where a file first names them."""

    host: str
    nic: str
    file: str | PathLike[str]
    line: int


def assume_endpoints(mentions: Mapping[str, Mention]) -> tuple[Topology, dict[str, int]]:
    """Make endpoints of the names, which may differ in letter case from row to row."""
    nodes: dict[str, str] = {}
    rails: dict[str, str] = {}
    meant = {
        name: Endpoint(nodes.setdefault(m.host.casefold(), m.host), rails.setdefault(m.nic.casefold(), m.nic))
        for name, m in mentions.items()
    }
    ordered = sorted(set(meant.values()), key=lambda e: (natural_key(e.node), natural_key(e.rail)))
    topology = assume_wiring(UNNAMED, ordered)
    return topology, {name: topology.index[endpoint.label] for name, endpoint in meant.items()}


def find_endpoints(
    mentions: Mapping[str, Mention], topology: Topology, own_names: bool = False
) -> dict[str, int]:
    """Find each name by its rail or by one of its NICs, in any letter case.

    On a host whose NICs are not named as its rails are, one name may fit two endpoints. It is read as the
    host's other names are written, unless `own_names` says that they come from the host itself.
    """
    by_rail: dict[str, dict[str, int]] = defaultdict(dict)
    by_nic: dict[str, dict[str, int]] = defaultdict(dict)
    for i, endpoint in enumerate(topology.endpoints):
        by_rail[endpoint.node][endpoint.rail.casefold()] = i
        for nic in endpoint.nics or (endpoint.rail,):
            by_nic[endpoint.node].setdefault(nic.casefold(), i)
    nodes = match_hosts({m.host for m in mentions.values()}, (node.name for node in topology.nodes))
    written: dict[str, set[str]] = defaultdict(set)
    for mention in mentions.values():
        written[nodes.get(mention.host, "")].add(mention.nic.casefold())
    index = {}
    for name, (host, nic, file, line) in mentions.items():
        node = nodes.get(host, "")
        as_rail = topology.index.get(f"{node}/{nic}", by_rail[node].get(nic.casefold()))
        as_nic = by_nic[node].get(nic.casefold())
        if as_rail is None or as_nic is None or as_rail == as_nic:
            found = as_nic if as_rail is None else as_rail
        elif own_names or _only_as(written[node], by_nic[node], by_rail[node]):
            found = as_nic
        elif written[node] <= by_rail[node].keys():
            found = as_rail
        else:
            problem = f"{name} is ambiguous: it is a rail, and also the NIC of {topology.labels[as_nic]}"
            raise InputError(problem, f"name all of {node}'s endpoints by rail, or all by NIC", file, line)
        if found is None:
            lacks = f"has no rail {nic!r} on {host}" if node else f"lacks the node {host!r}"
            remedy = "correct the name, or add it to the topology"
            raise InputError(f"the topology {topology.name!r} {lacks}", remedy, file, line)
        index[name] = found
    return index


def _only_as(names: set[str], these: Collection[str], others: Collection[str]) -> bool:
    return names.issubset(these) and not names.issubset(others)


# Hosts that are named alone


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
        switch_of, switches, trunks = _assumed_switches(leaves.items())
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


def _assumed_switches(
    leaves: Iterable[tuple[str, set[str]]],
) -> tuple[dict[str, str], tuple[Switch, ...], list[Cable]]:
    """Put nodes with the same leaves under one assumed switch: near pairs stay apart from far ones."""
    names: dict[frozenset[str], str] = {}
    switch_of = {node: names.setdefault(frozenset(its), f"leaves{len(names)}") for node, its in leaves}
    trunks = [Cable(name, "spines") for name in names.values() if len(names) > 1]
    switches = [*names.values(), *(["spines"] if trunks else [])]
    return switch_of, tuple(Switch(name, assumed=True) for name in switches), trunks
