"""Tell the runs that took multi-node NVLink from those that took the network, and find the hosts off it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from topodiag.hostrange import abridge, match_hosts, natural_key
from topodiag.importers.nccl_tests.pairs import bandwidth, most_over_nics
from topodiag.importers.nccl_tests.paths import NVLINK, route_of
from topodiag.importers.nccl_tests.trial import FabricState, Trial
from topodiag.journal.notice import Notice
from topodiag.schedule.rounds import LOCAL, PINNED, SITE
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import FASTEST_NIC_GBYTES_PER_S, Topology
from topodiag.units import format_speed

_RACK_SCALE_GPU = re.compile(r"\bG[BH]\d00")
"""The GPUs that NVLink may join across hosts. Each has at most 800G of NICs."""
_THEIR_NIC_GBYTES_PER_S = 100
_MARGIN = 1.1
_JOIN = (
    "Check the NVLink switches' fabric manager, and that `nvidia-smi -q` on this node shows its Fabric as "
    "Completed and Success, with its rack's ClusterUUID and CliqueId."
)
_NAME_DOMAINS = "give each node's `nvlink_domain` in a topology"


class NvlinkUse:
    """The route of each run on two hosts, from NCCL's log or else from its figure."""

    def __init__(self, trials: Sequence[Trial], paired: Sequence[Trial], topology: Topology | None) -> None:
        hosts = {host for trial in paired for host in trial.hosts}
        self._paired = paired
        self._node_of = match_hosts(hosts, (n.name for n in topology.nodes)) if topology else {}
        declared = {node.name: node.nvlink_domain for node in (topology.nodes if topology else ())}
        self._domain_of = {host: declared[node] for host, node in self._node_of.items() if declared[node]}
        self._line_of = line_rates(topology) if topology else {}
        self._states: dict[str, set[FabricState]] = defaultdict(set)
        states = [state for trial in trials for state in trial.fabric_states]
        everyone = hosts.union(*(trial.hosts for trial in trials))
        known = match_hosts({state.host for state in states}, everyone)
        for state in states:
            self._states[known.get(state.host, state.host)].add(state)
        self._too_fast = {id(trial): trial for trial in paired if self._outruns_nics(trial)}
        rode = [t for t in paired if id(t) in self._too_fast or route_of(t.nccl_logs) == NVLINK]
        self._rode = {frozenset(trial.hosts) for trial in rode}
        self._group_of = _groups(self._rode)
        """For each host that used NVLink, a name for all those that NVLink was seen to join."""
        self._also_without = self._rode & {
            frozenset(t.hosts)
            for t in paired
            if not (t.died or id(t) in self._too_fast or route_of(t.nccl_logs) == NVLINK)
        }
        """The pairs that were also run over the network, as NCCL_MNNVL_ENABLE=0 makes them."""
        self._any_network = any(not t.died and frozenset(t.hosts) not in self._rode for t in paired)

    def route(self, trial: Trial) -> str:
        """Name what a run took instead of RDMA, or should have taken; empty for RDMA."""
        if logged := route_of(trial.nccl_logs):
            return logged
        if _logs_network(trial) or not self._rode:
            return ""
        a, b = dict.fromkeys(trial.hosts)
        joined = a in self._group_of and self._group_of[a] == self._group_of.get(b)
        if trial.died:
            apart = {a, b} <= self._group_of.keys() or bool({a, b} & self._domain_of.keys())
            expected = joined or self._in_one_domain(trial) or not (apart or self._any_network)
            return NVLINK if expected else ""
        # Hosts that each reach a third by NVLink have it between them too, however slow it is.
        return NVLINK if id(trial) in self._too_fast or (joined and not self._also_without) else ""

    def profile(self, trial: Trial) -> str:
        """Return the profile that tells the analysis which links a run crossed."""
        if self.route(trial) == NVLINK:
            return LOCAL
        # Inside a domain, SITE would stand for NVLink.
        return PINNED if self._in_one_domain(trial) else SITE

    def _in_one_domain(self, trial: Trial) -> bool:
        """Tell whether the topology says that NVLink joins a run's hosts."""
        domains = {self._domain_of.get(host) for host in trial.hosts}
        return len(domains) == 1 and None not in domains

    def _outruns_nics(self, trial: Trial) -> bool:
        if trial.died or _logs_network(trial):
            return False
        rack_scale = self._in_one_domain(trial) or _RACK_SCALE_GPU.search(trial.gpu)
        limit = most_over_nics(trial) * (_THEIR_NIC_GBYTES_PER_S if rack_scale else FASTEST_NIC_GBYTES_PER_S)
        if self._in_one_domain(trial):
            line = min(self._line_of[self._node_of[host]] for host in trial.hosts)
            limit = np.fmin(limit, line * 2 * (1 - 1 / len(trial.hosts)))
        return bool(bandwidth(trial) > _MARGIN * limit)

    def notices(self) -> Iterator[Notice]:
        """Yield the hosts that are off their NVLink fabric, or may be, and say what the figures showed."""
        unjoined = {host: notice for host in self._states if (notice := self._unjoined(host))}
        yield from (unjoined[host] for host in sorted(unjoined, key=natural_key))
        networked = [
            trial
            for trial in self._paired
            if not (trial.died or self.route(trial) or _turned_off(trial) or unjoined.keys() & trial.hosts)
        ]
        if self._rode:
            yield from self._off_nvlink(networked)
        elif inside := [trial for trial in networked if self._in_one_domain(trial)]:
            message = f"{inside[0].place}: its hosts share an `nvlink_domain`, but no run took NVLink"
            action = (
                "check the Fabric in `nvidia-smi -q`; if you set NCCL_MNNVL_ENABLE=0, NCCL_DEBUG=INFO lets "
                "the logs show it"
            )
            yield Notice("incomplete", "nvlink", "", message, action)
        if inferred := [trial for trial in self._too_fast.values() if not route_of(trial.nccl_logs)]:
            yield self._say_what_was_inferred(inferred)

    def _unjoined(self, host: str) -> Notice | None:
        states = self._states[host]
        if not (waiting := [state for state in states if not state.completed]):
            return None
        lasting = {state.bus_id for state in waiting} - {state.bus_id for state in states if state.completed}
        node = self._node_of.get(host, host)
        what = "has not joined the NVLink fabric" if lasting else "was off the NVLink fabric in some runs"
        message = f"NCCL's log shows that {node} {what} (state {min(state.state for state in waiting)})."
        return Notice("fail" if lasting else "warn", "node", node, message, _JOIN)

    def _off_nvlink(self, networked: Sequence[Trial]) -> Iterator[Notice]:
        """Judge the hosts of the runs that took the network, while other runs took NVLink."""
        strays = defaultdict(set)
        for trial in networked:
            a, b = dict.fromkeys(trial.hosts)
            strays[a].add(b)
            strays[b].add(a)
        split, lone = set[str](), []
        for host in sorted(strays, key=natural_key):
            node, domain = self._node_of.get(host, host), self._domain_of.get(host)
            mates = {other for other in strays[host] if domain and self._domain_of.get(other) == domain}
            if host in self._group_of:
                apart = (
                    other
                    for other in mates
                    if self._group_of.get(other, "") not in ("", self._group_of[host])
                )
                split.update(apart)
            elif mates and not self._also_without:
                message = (
                    f"{node} took the network to {abridge(sorted(mates, key=natural_key))} in its own NVLink "
                    "domain, while other hosts used NVLink."
                )
                yield Notice("fail", "node", node, message, _JOIN, confirmed=False)
            elif mates or not (self._domain_of or self._is_elsewhere(host)):
                lone.append(node)
        if split:
            hosts = abridge(sorted(split, key=natural_key))
            message = f"NVLink joins {hosts} only in separate groups, where the topology has one domain"
            action = "compare their ClusterUUID and CliqueId in `nvidia-smi -q`, or correct `nvlink_domain`"
            yield Notice("incomplete", "nvlink split", "", message, action)
        if lone:
            message = (
                f"{abridge(lone)} reached no host by NVLink, as others did: that is right only for a host "
                "with no partner in its own rack"
            )
            action = f"check the Fabric in its `nvidia-smi -q`, or {_NAME_DOMAINS}"
            yield Notice("incomplete", "nvlink", "", message, action)

    def _is_elsewhere(self, host: str) -> bool:
        """Tell whether a host's log shows it on an NVLink fabric of its own, or that its GPUs have none."""
        if states := self._states.get(host):
            return all(state.has_uuid for state in states)
        return any(_logs_network(trial) for trial in self._paired if host in trial.hosts)

    def _say_what_was_inferred(self, trials: Sequence[Trial]) -> Notice:
        groups = defaultdict(list)
        for host in sorted(self._group_of, key=natural_key):
            groups[self._group_of[host]].append(host)
        within = [abridge(hosts) for hosts in groups.values()]
        message = (
            f"no NIC carries {format_speed(max(map(bandwidth, trials)))}, so the runs within "
            f"{' and '.join(within[:4])}{' and more' if within[4:] else ''} took multi-node NVLink, and are "
            "no yardstick for the rest"
        )
        action = "to test their NICs, set NCCL_MNNVL_ENABLE=0"
        if not all(map(self._in_one_domain, trials)):
            action = f"{_NAME_DOMAINS}; {action}"
        return Notice("note", "not-network", "", message, action)


def line_rates(topology: Topology) -> dict[str, float]:
    """Return the line rate of all each node's NICs together; NaN where it is not known."""
    fabric = Fabric(topology)
    totals = np.bincount(fabric.node_of, fabric.line_gbytes_per_s, len(topology.nodes))
    return {node.name: float(total) for node, total in zip(topology.nodes, totals, strict=True)}


def _logs_network(trial: Trial) -> bool:
    return any(connection.transport == "NET" for log in trial.nccl_logs for connection in log.connections)


def _turned_off(trial: Trial) -> bool:
    """Tell whether a run's own settings kept it off NVLink."""
    off = ("NCCL_MNNVL_ENABLE", "0"), ("NCCL_CUMEM_ENABLE", "0"), ("NCCL_P2P_DISABLE", "1")
    return any(variables.get(name) == value for variables in trial.variables for name, value in off)


def _groups(pairs: Iterable[frozenset[str]]) -> dict[str, str]:
    """Return, for each host of some pairs, one of the hosts that a chain of pairs joins it to."""
    members: dict[str, set[str]] = {}
    for a, b in pairs:
        ours, theirs = members.setdefault(a, {a}), members.setdefault(b, {b})
        if ours is not theirs:
            ours |= theirs
            members |= dict.fromkeys(theirs, ours)
    return {host: min(group) for host, group in members.items()}
