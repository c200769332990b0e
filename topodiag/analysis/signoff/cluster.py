"""Choose the topology that a sign-off is of, and refuse runs of other clusters."""

from collections.abc import Iterator, Mapping

from topodiag.analysis.result import Result
from topodiag.errors import InputError
from topodiag.hostrange import abridge
from topodiag.topology.model import Topology


def has_topology_file(result: Result) -> bool:
    """Tell whether a run's topology was given, and not made from the hosts that happened to take part."""
    return "topology" in result.launch.settings or not all(s.assumed for s in result.topology.switches)


def whole_cluster(runs: Mapping[str, Result]) -> Result:
    """Return the run whose topology is signed for: the largest that was measured, and of equals the latest.

    An audit's is taken last, since a dump also lists storage hosts, and lacks what is unplugged.
    """
    name = max(
        reversed(list(runs)),
        key=lambda name: (runs[name].launch.command != "audit", len(runs[name].topology.endpoints)),
    )
    names = list(runs)
    for place, one in enumerate(names):
        for other in names[place + 1 :]:
            # Two retests on different nodes have nothing in common but the whole.
            reasons = _differences(runs[one], runs[other], compare_nodes=name in (one, other))
            if reason := next(reasons, None):
                raise InputError(
                    f"{one} and {other} are runs of different clusters: {reason}",
                    "report on each cluster by itself",
                )
    return runs[name]


def _differences(one: Result, other: Result, compare_nodes: bool) -> Iterator[str]:
    ours, theirs = one.topology, other.topology
    nodes, their_nodes = ([node.name for node in topology.nodes] for topology in (ours, theirs))
    shared = set(map(host_key, nodes)).intersection(map(host_key, their_nodes))
    if compare_nodes and 2 * len(shared) <= min(len(nodes), len(their_nodes)):
        yield f"one has the nodes {abridge(nodes, 3)}, and the other {abridge(their_nodes, 3)}"
    guids, their_guids = _guids(ours), _guids(theirs)
    both = guids.keys() & their_guids.keys()
    if 2 * sum(guids[name] != their_guids[name] for name in both) > len(both):
        yield "their NICs and switches have the same names, but other GUIDs"
    # An audit's topology is named after its dump's file, whatever that was called.
    named = all(has_topology_file(run) and run.launch.command != "audit" for run in (one, other))
    if named and not both and ours.name != theirs.name:
        yield f"their topologies are named {ours.name!r} and {theirs.name!r} (each run has its topology.yaml)"


def host_key(name: str) -> str:
    """Return what a host's short and qualified names share. An address stays whole."""
    return name if name.replace(".", "").isdigit() else name.casefold().partition(".")[0]


def _guids(topology: Topology) -> dict[str, str]:
    guids = {endpoint.label: endpoint.guid for endpoint in topology.endpoints}
    guids |= {switch.name: switch.guid for switch in topology.switches}
    return {
        name: guid.lower().replace(":", "").removeprefix("0x").lstrip("0")
        for name, guid in guids.items()
        if guid
    }
