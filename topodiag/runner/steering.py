"""Whether a job's flows are steered, over which transport, and the probes that its ranks send for that."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from topodiag.analysis.diagnosis.diagnose import diagnose
from topodiag.analysis.diagnosis.faults import lies_between_switches
from topodiag.analysis.diagnosis.flows import gather
from topodiag.capabilities import capabilities, transports
from topodiag.journal.records import Key, Launch, Notices, PairRound, Record
from topodiag.messages import counted
from topodiag.probe.assignment import planes_by_pcie
from topodiag.probe.endpoints import HostPort
from topodiag.runner.session import Session
from topodiag.runner.steered_plan import not_steered, trace_round
from topodiag.topology.fabric import Fabric
from topodiag.topology.traceroutes import Traceroutes
from topodiag.transport.tracing import INTERVAL_S

_ONE_QUEUE_PAIR_GBYTES_PER_S = 50
"""The fastest link that the one queue pair of a steered flow is known to fill."""
_SPARE_S = 5


def companion_of(transport: str) -> str | None:
    """Return the transport that runs steered rounds beside one that cannot be steered, on the same NICs."""
    return (
        next(own.name for own in transports() if own.uses_verbs)
        if capabilities(transport).uses_nccl
        else None
    )


def steered_transport(session: Session, turn: int) -> str | None:
    """Return the transport to steer; None where that is not wanted, or the fabric gives it nothing to do."""
    fabric, launch, bindings = session.fabric, session.launch, session.turns[turn].values()
    topology, members = fabric.topology, list(session.turns[turn])
    if launch.settings.get("no_trace") or topology.routing not in ("ecmp", "unknown") or topology.tables:
        return None
    n_cables = np.bincount(np.r_[fabric.cable_a, fabric.cable_b], minlength=fabric.n_endpoints)[members]
    leaves = np.unique(fabric.leaf_of[members])
    if not launch.rails_chosen or len({binding.host for binding in bindings}) < 2 or (n_cables != 1).any():
        return None
    if leaves[0] < 0 or not (
        fabric.assumed[leaves].any() or (len(leaves) > 1 and fabric.between_switches.any())
    ):
        return None
    transport = companion_of(launch.transport) or launch.transport
    ports: dict[str, list[HostPort]] = defaultdict(list)
    for binding in bindings:
        own = {nic.name: nic for nic in session.coordinator.inventories[binding.rank].nics}
        # A bond has a hash of its own, and InfiniBand's switches none.
        nics = [own[name] for name in {*binding.nics, binding.interface} if name in own]
        if any(nic.bond or nic.link_layer != "Ethernet" for nic in nics):
            return None
        if capabilities(transport).uses_verbs and binding.nic_kind != "rdma":
            return None
        rail = tuple(own[name] for name in binding.nics if name in own)
        ports[binding.host].append(HostPort(topology.endpoints[binding.endpoint], rail))
    # A companion loads all NICs from host memory at once. A shared PCIe link would pass for slow cables.
    if transport != launch.transport and any(planes_by_pcie(ports).values()):
        return None
    return transport


def can_replace_the_plan(session: Session, transport: str) -> bool:
    """Tell whether steered rounds would test the hosts as well as the job's own rounds do."""
    fastest = max(binding.gbytes_per_s or 0 for binding in session.bindings)
    too_fast = capabilities(transport).uses_verbs and fastest > _ONE_QUEUE_PAIR_GBYTES_PER_S
    return transport == session.launch.transport and not too_fast


def leaves_doubt(fabric: Fabric, launch: Launch, rounds: Sequence[PairRound]) -> bool:
    """Tell whether some rounds show a fault, or a suspect, that may lie between switches."""
    if not any(len(round_.src) for round_ in rounds):
        return False
    found = diagnose(fabric, launch, [gather(fabric.topology, rounds)])
    across = found.seen.n_trunks > 0
    return any(
        lies_between_switches(found.fabric, fault) or (not fault.confirmed and across[fault.rows].all())
        for fault in found.faults
    ) or any(found.scorer.parts.kind(cause.best.part).trunks for cause in found.suspects)


class RankProber:
    """A `steered_plan.Prober` on the ranks of one turn."""

    def __init__(self, session: Session, turn: int, finished: Mapping[Key, Record]) -> None:
        self._session, self._finished = session, finished
        self._rank = {endpoint: binding.rank for endpoint, binding in session.turns[turn].items()}
        self._addresses: dict[int, str] = {}
        self.while_busy = session.coordinator.while_busy

    def start(self) -> bool:
        """Learn the ranks' addresses, and tell whether all have one."""
        workers = self._session.workers
        orders = dict.fromkeys(self._rank.values(), (capabilities(workers.transport).uses_verbs,))
        replies = workers.coordinator.call("source", orders, workers.timeout_s)
        self._addresses = {end: replies[rank] for end, rank in self._rank.items()}
        return all(isinstance(address, str) for address in replies.values())

    def trace(self, routes: Traceroutes) -> Traceroutes:
        """Have all ranks trace their routes at once."""
        targets, rows = defaultdict(list), defaultdict(list)

        def sort_by_rank() -> None:
            columns = routes.src, routes.dst, routes.port, routes.peer_port, routes.length
            for row, (src, dst, *rest) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
                if src in self._rank and dst in self._rank:  # a resumed step may have lost some
                    targets[self._rank[src]].append((self._addresses[dst], *rest))
                    rows[self._rank[src]].append(row)

        def join() -> Traceroutes:
            paths = {row: path for rank in rows for row, path in zip(rows[rank], replies[rank], strict=True)}
            return routes.with_answers([paths.get(row) for row in range(len(routes))])

        self.while_busy(sort_by_rank)
        timeout_s = 2 * INTERVAL_S * max(map(len, targets.values()), default=0) + _SPARE_S
        replies = self._session.coordinator.call(
            "trace", {r: (own,) for r, own in targets.items()}, timeout_s
        )
        return self.while_busy(join)

    def record(self, key: Key, find: Callable[[], Traceroutes | None]) -> PairRound | None:
        """Journal the traces that `find` gives as a round, unless an interrupted job has left that round."""
        if isinstance(record := self._finished.get(key), PairRound):
            return record
        began = time.time()
        if not (traces := find()):
            return None
        self._session.record(record := trace_round(key, began, traces))
        if not self._session.quiet:
            what = counted(len(traces), "route") + " again" * traces.again
            self._session.say(f"traced {what}, {traces.whole.sum():,} of them all the way")
        return record

    def note(self, why: str) -> None:
        """Journal the reason why flows cannot be steered."""
        self._session.record(Notices(time.time(), (not_steered(why),)))
