"""Hold the NICs that NCCL's log shows in use against the topology's, or else against the other hosts'."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from statistics import median

from topodiag.hostrange import abridge, match_hosts, natural_key
from topodiag.importers.nccl_tests.pairs import bandwidth
from topodiag.importers.nccl_tests.trial import Trial
from topodiag.journal.notice import Notice
from topodiag.topology.model import Topology

_SET_HCA = "set NCCL_IB_HCA to the fabric's NICs and measure again"
_DEVICE_NAME = re.compile(r"mlx\d_\w+|bnxt_re\d+|hfi\d_\d+|ionic_\d+")
"""Names that only RDMA devices have. A rail called `0`, `HCA-1` or `ib0` may be any of a host's."""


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
        for endpoint in topology.endpoints if topology else ():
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
            shown = f"NCCL's log shows that {node} used {_listed(used - planned or used)}"
            if used - planned:
                message = f"{shown}, but the topology maps it to {_listed(planned)}"
                yield Notice(
                    "warn", "placement", node, message, f"{_SET_HCA}, or correct the topology's `nics`"
                )
                message = (
                    f"the runs of {node} over {_listed(used - planned)} show nothing of its planned cables"
                )
                yield Notice("incomplete", "wrong-nic", node, message)
            elif node in self._slow:
                message = f"{shown}, and most hosts {_listed(self._usual)}; every run of {node} is slow"
                yield Notice("warn", "placement", node, message, _SET_HCA)
                message = f"{node} is slow on another NIC than its peers', so it was not compared with them"
                yield Notice("incomplete", "other-nic", node, message)
            elif node in self._unusual:
                yield Notice("note", "other-nic", node, f"{shown}, and most hosts {_listed(self._usual)}")


def _listed(nics: set[str] | frozenset[str]) -> str:
    return abridge(sorted(nics, key=natural_key))
