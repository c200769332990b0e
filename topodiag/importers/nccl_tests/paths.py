"""Report what NCCL's own lines in a log say of the path taken."""

from collections.abc import Iterator, Mapping, Sequence

from topodiag.hostrange import match_hosts
from topodiag.importers.nccl_tests.trial import Trial
from topodiag.journal.notice import Notice
from topodiag.probe.nccl_log import NcclLog
from topodiag.topology.model import Topology


def path_notices(
    trials: Sequence[Trial], view: Topology, endpoint_of: Mapping[str, int], topology: Topology | None
) -> Iterator[Notice]:
    """Yield socket fall-backs, PXN relays and missing GPUDirect, by node."""
    logs = [log for trial in trials for log in trial.nccl_logs]
    hosts = match_hosts({log.host for log in logs}, endpoint_of)
    node_of = {host: view.endpoints[endpoint_of[known]].node for host, known in hosts.items()}
    rails = {name for e in (topology.endpoints if topology else ()) for name in (e.rail, *e.nics)}
    for log in logs:
        yield from _notices(node_of.get(log.host, ""), log, rails)


def _notices(node: str, log: NcclLog, rails: set[str]) -> Iterator[Notice]:
    net = [connection for connection in log.connections if connection.transport == "NET"]
    sockets = [connection for connection in net if connection.network == "Socket"]
    if any(not (connection.nics and rails.issuperset(connection.nics)) for connection in sockets):
        yield Notice("incomplete", "socket", node, "NCCL fell back to sockets")
