"""Report what NCCL's own lines in a log say of the path taken."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from topodiag.hostrange import match_hosts
from topodiag.importers.nccl_tests.trial import Trial
from topodiag.journal.notice import Notice
from topodiag.probe.checks.path_check import fell_back, lacks_gpudirect, no_gpudirect, used_sockets
from topodiag.probe.nccl.log import NcclLog
from topodiag.topology.model import Topology

SOCKETS = "sockets"
NVLINK = "NVLink"


def route_of(logs: Sequence[NcclLog]) -> str:
    """Name what some processes took between hosts instead of RDMA; empty if nothing shows that they did."""
    # A log that was filtered, or that stopped early, may name its network and no connection.
    if any(used_sockets(log) or (log.network == "Socket" and not log.connections) for log in logs):
        return SOCKETS
    connections = [connection for log in logs for connection in log.connections]
    if any("MNNVL" in c.via for c in connections) and not any(c.transport == "NET" for c in connections):
        return NVLINK
    return ""


def path_notices(
    trials: Sequence[Trial], view: Topology, endpoint_of: Mapping[str, int], topology: Topology | None
) -> Iterator[Notice]:
    """Yield socket fall-backs, PXN relays and missing GPUDirect, by node."""
    hosts = match_hosts({log.host for trial in trials for log in trial.nccl_logs}, endpoint_of)
    node_of = {host: view.endpoints[endpoint_of[known]].node for host, known in hosts.items()}
    rails = {name for e in (topology.endpoints if topology else ()) for name in (e.rail, *e.nics)}
    for trial in trials:
        several_hosts = len(set(trial.hosts)) > 1
        by_node: dict[str, list[NcclLog]] = {}
        for log in trial.nccl_logs:
            by_node.setdefault(node_of.get(log.host, ""), []).append(log)
        for node, logs in by_node.items():
            # NCCL chooses a network even on one host, where it carries nothing.
            if several_hosts or any(c.transport == "NET" for log in logs for c in log.connections):
                yield from _notices(node, logs, rails)


def _notices(node: str, logs: Sequence[NcclLog], rails: set[str]) -> Iterator[Notice]:
    who, route = node or "a host", route_of(logs)
    together = NcclLog(connections=tuple(c for log in logs for c in log.connections if c.transport == "NET"))
    if route == SOCKETS:
        used = {nic for connection in together.connections for nic in connection.nics}
        if not (used and used <= rails):  # or else the topology says that sockets are all there is
            yield replace(fell_back(who, efa=any(log.provider for log in logs)), target=node)
    elif route == NVLINK:
        message = f"The traffic of {who} took multi-node NVLink, and never reached the network."
        yield Notice("note", "not-network", node, message, "To test the NICs, set NCCL_MNNVL_ENABLE=0.")
    elif node and lacks_gpudirect(together):
        yield no_gpudirect(node)
    if any(connection.relay is not None for connection in together.connections):
        message = f"Some traffic of {who} was relayed through another GPU and its NIC (PXN)."
        action = "That is NCCL's default; to test each GPU's own NIC, set NCCL_PXN_DISABLE=1."
        yield Notice("note", "pxn", node, message, action)
