"""What each nccl-tests run really went over: which network, which NICs, and which version of NCCL.

A run over sockets, over multi-node NVLink or over another NIC than the topology's says nothing of the planned
cables. Nor can a host be blamed when the slow runs are exactly those of one NCCL version. Such runs are kept
apart from the rest, with a notice.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from statistics import median
from typing import NamedTuple

import numpy as np

from topodiag.hostrange import abridge, abridge_set, match_hosts, natural_key
from topodiag.importers.nccl_tests.output import FabricState, Trial, bandwidth, most_over_nics
from topodiag.journal.records import Notice
from topodiag.messages import counted
from topodiag.probe.nccl_log import NcclLog
from topodiag.probe.path_check import fell_back, lacks_gpudirect, no_gpudirect, used_sockets
from topodiag.schedule.rounds import LOCAL, PINNED, SITE
from topodiag.topology.fabric import Fabric
from topodiag.topology.model import FASTEST_NIC_GBYTES_PER_S, Topology
from topodiag.units import format_speed

SOCKETS = "sockets"
NVLINK = "NVLink"

_THEIR_NIC_GBYTES_PER_S = 100
"""A GPU that NVLink may join across hosts has at most 800G of NICs."""
_MARGIN = 1.1
_JOIN = (
    "Check the NVLink switches' fabric manager, and that `nvidia-smi -q` on this node shows its Fabric as "
    "Completed and Success, with its rack's ClusterUUID and CliqueId."
)
_NAME_DOMAINS = "give each node's `nvlink_domain` in a topology"

_SET_HCA = "set NCCL_IB_HCA to the fabric's NICs and measure again"
_DEVICE_NAME = re.compile(r"mlx\d_\w+|bnxt_re\d+|hfi\d_\d+|ionic_\d+")
"""Names that only RDMA devices have. A rail called `0`, `HCA-1` or `ib0` may be any of a host's."""


def _route_of(logs: Sequence[NcclLog]) -> str:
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
    rails = {name for e in topology.endpoints for name in (e.rail, *e.nics)} if topology else set()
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
    who, route = node or "a host", _route_of(logs)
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


# Multi-node NVLink


class NvlinkUse:
    """The route of each run on two hosts, from NCCL's log or else from its bandwidth."""

    def __init__(self, trials: Sequence[Trial], paired: Sequence[Trial], topology: Topology | None) -> None:
        hosts = {host for trial in paired for host in trial.hosts}
        nodes = topology.nodes if topology else ()
        self._paired = paired
        self._node_of = match_hosts(hosts, (node.name for node in nodes))
        declared = {node.name: node.nvlink_domain for node in nodes}
        self._domain_of = {host: declared[node] for host, node in self._node_of.items() if declared[node]}
        self._line_of = line_rates(topology) if topology else {}
        self._states: dict[str, set[FabricState]] = defaultdict(set)
        states = [state for trial in trials for state in trial.fabric_states]
        everyone = hosts.union(*(trial.hosts for trial in trials))
        known = match_hosts({state.host for state in states}, everyone)
        for state in states:
            self._states[known.get(state.host, state.host)].add(state)
        self._too_fast = {id(trial): trial for trial in paired if self._outruns_nics(trial)}
        over_nvlink = [t for t in paired if id(t) in self._too_fast or _route_of(t.nccl_logs) == NVLINK]
        self._over_nvlink = {frozenset(trial.hosts) for trial in over_nvlink}
        self._group_of = _groups(self._over_nvlink)
        """For each host that used NVLink, a name for all those that NVLink was seen to join."""
        self._also_without = self._over_nvlink & {
            frozenset(t.hosts)
            for t in paired
            if not (t.died or id(t) in self._too_fast or _route_of(t.nccl_logs) == NVLINK)
        }
        """The pairs that were also run over the network, as NCCL_MNNVL_ENABLE=0 makes them."""
        self._any_network = any(not t.died and frozenset(t.hosts) not in self._over_nvlink for t in paired)

    def route(self, trial: Trial) -> str:
        """Name what a run took instead of RDMA, or should have taken; empty for RDMA."""
        if logged := _route_of(trial.nccl_logs):
            return logged
        if _logs_network(trial) or not self._over_nvlink:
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
        rack_scale = self._in_one_domain(trial) or trial.has_rack_scale_gpus
        limit = most_over_nics(trial) * (_THEIR_NIC_GBYTES_PER_S if rack_scale else FASTEST_NIC_GBYTES_PER_S)
        if self._in_one_domain(trial):
            line = min(self._line_of[self._node_of[host]] for host in trial.hosts)
            limit = np.fmin(limit, line * 2 * (1 - 1 / len(trial.hosts)))
        return bool(bandwidth(trial) > _MARGIN * limit)

    def notices(self) -> Iterator[Notice]:
        """Yield the hosts that are off their NVLink fabric, or may be, and say what the bandwidths showed."""
        unjoined = {host: notice for host in self._states if (notice := self._unjoined(host))}
        yield from (unjoined[host] for host in sorted(unjoined, key=natural_key))
        networked = [
            trial
            for trial in self._paired
            if not (trial.died or self.route(trial) or _turned_off(trial) or unjoined.keys() & trial.hosts)
        ]
        if self._over_nvlink:
            yield from self._off_nvlink(networked)
        elif inside := [trial for trial in networked if self._in_one_domain(trial)]:
            message = f"{inside[0].place}: its hosts share an `nvlink_domain`, but no run took NVLink"
            action = (
                "check the Fabric in `nvidia-smi -q`; if you set NCCL_MNNVL_ENABLE=0, NCCL_DEBUG=INFO lets "
                "the logs show it"
            )
            yield Notice("incomplete", "nvlink", "", message, action)
        if inferred := [trial for trial in self._too_fast.values() if not _route_of(trial.nccl_logs)]:
            yield self._say_what_was_inferred(inferred)

    def _unjoined(self, host: str) -> Notice | None:
        states = self._states[host]
        if not (waiting := [state for state in states if not state.completed]):
            return None
        never_joined = {state.bus_id for state in waiting} - {
            state.bus_id for state in states if state.completed
        }
        node = self._node_of.get(host, host)
        what = (
            "has not joined the NVLink fabric" if never_joined else "was off the NVLink fabric in some runs"
        )
        message = f"NCCL's log shows that {node} {what} (state {min(state.state for state in waiting)})."
        return Notice("fail" if never_joined else "warn", "node", node, message, _JOIN, cause="nvlink")

    def _off_nvlink(self, networked: Sequence[Trial]) -> Iterator[Notice]:
        """Report the hosts of the runs that took the network, while other runs took NVLink."""
        strays = defaultdict(set)
        for trial in networked:
            a, b = dict.fromkeys(trial.hosts)
            strays[a].add(b)
            strays[b].add(a)
        split, isolated = set[str](), []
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
                    f"{node} took the network to {abridge_set(mates)} in its own NVLink "
                    "domain, while other hosts used NVLink."
                )
                yield Notice("fail", "node", node, message, _JOIN, confirmed=False, cause="nvlink")
            elif mates or not (self._domain_of or self._is_elsewhere(host)):
                isolated.append(node)
        if split:
            hosts = abridge_set(split)
            message = f"NVLink joins {hosts} only in separate groups, where the topology has one domain"
            action = "compare their ClusterUUID and CliqueId in `nvidia-smi -q`, or correct `nvlink_domain`"
            yield Notice("incomplete", "nvlink split", "", message, action)
        if isolated:
            message = (
                f"{abridge(isolated)} reached no host by NVLink, as others did: that is right only for a "
                "host with no partner in its own rack"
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
            "not compared with the rest"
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


# NICs


class NicUse:
    """Which RDMA devices carried each node's traffic, as far as the logs say."""

    def __init__(self, trials: Sequence[Trial], topology: Topology | None) -> None:
        speakers = {log.host for trial in trials for log in trial.nccl_logs if log.host}
        self._node_of = match_hosts(speakers, (n.name for n in topology.nodes)) if topology else {}
        self._used: dict[str, set[str]] = defaultdict(set)
        for trial in trials:
            for node, nics in self._used_in(trial).items():
                self._used[node] |= nics
        choices = Counter(map(frozenset, self._used.values()))
        self._usual, count = max(choices.items(), key=itemgetter(1), default=(frozenset(), 0))
        prevails = count > 1 and 2 * count > len(self._used)
        self._unusual = {node for node, nics in self._used.items() if prevails and nics != self._usual}
        self._slow: set[str] = set()
        listed = (log.devices.get("IB", {}).values() for trial in trials for log in trial.nccl_logs)
        seen = {nic for devices in listed for nics in devices for nic in nics}
        names: dict[str, set[str]] = defaultdict(set)
        endpoints = topology.endpoints if topology else ()
        for endpoint in endpoints:
            names[endpoint.node].update(nic.partition(":")[0] for nic in endpoint.nics or (endpoint.rail,))
        self._planned = {
            node: nics
            for node, nics in names.items()
            if all(n in seen or _DEVICE_NAME.fullmatch(n) for n in nics)
        }

    def _used_in(self, trial: Trial) -> dict[str, set[str]]:
        used: dict[str, set[str]] = defaultdict(set)
        for log in trial.nccl_logs:
            for connection in log.connections:
                if log.host and connection.nics and (connection.network or "").startswith("IB"):
                    used[self._node_of.get(log.host, log.host)].update(connection.sysfs_nics)
        return used

    def off_path(self, trial: Trial) -> bool:
        """Tell whether a host of this run used a NIC that the topology does not give it."""
        return any(not nics <= self._planned.get(node, nics) for node, nics in self._used_in(trial).items())

    def slow_on_unusual_nics(self, like: Sequence[Trial], share: float) -> list[Trial]:
        """Return the runs of each host that chose other NICs than most, and is slow in all of them."""
        runs: dict[str, list[Trial]] = defaultdict(list)
        for trial in like:
            if not trial.died:
                for node in self._unusual.intersection(self._used_in(trial)) or [""]:
                    runs[node].append(trial)
        if not (rest := runs.pop("", None)):
            return []
        least = share * median(map(bandwidth, rest))
        slow = {node: trials for node, trials in runs.items() if max(map(bandwidth, trials)) < least}
        self._slow.update(slow)
        return [trial for trials in slow.values() for trial in trials]

    def notices(self) -> Iterator[Notice]:
        """Yield a finding for each node that used a NIC off the topology, or is slow on an unusual one."""
        for node in sorted(self._used, key=natural_key):
            used, planned = self._used[node], self._planned.get(node, self._used[node])
            nics = abridge_set(used - planned or used)
            shown = f"NCCL's log shows that {node} used {nics}"
            if used - planned:
                message = f"{shown}, but the topology maps it to {abridge_set(planned)}"
                yield Notice(
                    "warn", "placement", node, message, f"{_SET_HCA}, or correct the topology's `nics`"
                )
                message = f"the runs of {node} over {nics} show nothing of its planned cables"
                yield Notice("incomplete", "wrong-nic", node, message)
            elif node in self._slow:
                message = f"{shown}, and most hosts {abridge_set(self._usual)}; every run of {node} is slow"
                yield Notice("warn", "placement", node, message, _SET_HCA)
                message = f"{node} is slow on another NIC than its peers', so it was not compared with them"
                yield Notice("incomplete", "other-nic", node, message)
            elif node in self._unusual:
                message = f"{shown}, and most hosts {abridge_set(self._usual)}"
                yield Notice("note", "other-nic", node, message)


# Versions of NCCL


class SlowVersion(NamedTuple):
    """A version whose every run is slow beside the like runs of another."""

    version: str
    trials: Sequence[Trial]
    faster_version: str
    faster_trials: Sequence[Trial]

    def notices(self) -> Iterator[Notice]:
        """Yield the finding, and the reason why the fabric cannot pass."""
        slow, fast = _typical(self.trials), _typical(self.faster_trials)
        message = (
            f"every run with NCCL {self.version} is slow ({counted(len(self.trials), 'run')}, "
            f"{format_speed(slow)}), where those with NCCL {self.faster_version} give {format_speed(fast)}"
        )
        if shared := set.intersection(*(set(trial.hosts) for trial in self.trials)):
            message += f"; the slow runs all include {abridge_set(shared)}"
        action = "run every pair with one NCCL version before you suspect a host or a cable"
        yield Notice("warn", "drift", "", message, action, cause="software")
        hosts = abridge_set({host for trial in self.trials for host in trial.hosts})
        message = f"the runs with NCCL {self.version}, on {hosts}, were compared only with each other"
        yield Notice("incomplete", "versions", "", message, action)


def slow_versions(like: Sequence[Trial], share: float) -> list[SlowVersion]:
    """Return the versions none of whose runs reach this share of the fastest version's median."""
    by_version: dict[str, list[Trial]] = {}
    for trial in like:
        if not trial.died and (version := " and ".join(trial.nccl_versions)):
            by_version.setdefault(version, []).append(trial)
    if len(by_version) < 2:
        return []
    fastest = max(by_version, key=lambda version: _typical(by_version[version]))
    least = share * _typical(by_version[fastest])
    return [
        SlowVersion(version, trials, fastest, by_version[fastest])
        for version, trials in by_version.items()
        if version != fastest and max(map(bandwidth, trials)) < least
    ]


def _typical(trials: Sequence[Trial]) -> float:
    return median(map(bandwidth, trials))
