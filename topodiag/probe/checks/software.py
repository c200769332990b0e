"""Preflight: is any host set up unlike the rest, or its NCCL too old?"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.probe.hosts import Host, commonest, name_hosts
from topodiag.probe.nccl.profiles import UNSET
from topodiag.probe.nccl.view import OLDEST_WITH_PATHS
from topodiag.probe.place import Placement
from topodiag.probe.rails import rail_distance
from topodiag.probe.sysfs import SAME_NUMA_NODE
from topodiag.probe.unfit import UnfitHosts

# Launch scripts rightly give each host or rank its own.
_LOCAL_SETTINGS = frozenset(
    ("NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_COMM_ID", "NCCL_RAS_ADDR", "NCCL_PROXY_CPUSET")
)
_OUTPUT_SETTINGS = ("_DEBUG_FILE", "_DUMP_FILE")
_MOST_HOSTS_NAMED = 8


def check_versions(placement: Placement) -> Iterator[Notice]:
    """Find the hosts whose drivers, firmware or libraries differ from the rest; refuse too old an NCCL."""
    _refuse_old_nccl(placement)
    facts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for host in placement.hosts:
        for name, version in host.ranks[0].versions.items():
            facts[name.replace("_", " ")][host.name].add(version)
    for port, gpu, *_ in placement.active_ranks:
        devices = [(f"NIC {nic.model}", nic.firmware) for nic in port.nics]
        for model, firmware in [*devices, *([(gpu.model, gpu.firmware)] if gpu else [])]:
            if firmware:
                facts[f"{model} firmware"][port.endpoint.node].add(firmware)
    for name, hosts in facts.items():
        values = {host: " and ".join(sorted(versions)) for host, versions in hosts.items()}
        yield from _find_odd_ones(name, values, placement.topology.name)


def _refuse_old_nccl(placement: Placement) -> None:
    """Raise UnfitHosts where only NCCL could tell a GPU's NIC and its GPUDirect, and it is too old to.

    The PCI bus settles both for a NIC behind its GPU's own switch, and sockets need neither.
    """
    old = {
        host.name: str(view.version)
        for host in placement.hosts
        for view in host.views
        if view.is_too_old_for_paths and not view.sockets
    }
    unfit = {
        host: old[host]
        for port, gpu, *_ in placement.active_ranks
        if (host := port.endpoint.node) in old and gpu and rail_distance(gpu, port.nics) >= SAME_NUMA_NODE
    }
    if unfit:
        versions = " and ".join(sorted(set(unfit.values())))
        problem = (
            f"NCCL {versions} on {abridge(unfit)} is too old: it does not say which NIC is near each GPU, "
            "and the PCI bus does not show it there"
        )
        remedy = f"install NCCL {OLDEST_WITH_PATHS} or later, as topodiag's `cuda12` and `cuda13` extras do"
        raise UnfitHosts(problem, remedy).on(unfit)


def check_settings(placement: Placement) -> Iterator[Notice]:
    """Find the hosts whose NCCL settings differ, as when a launcher does not pass them on."""
    hosts = placement.hosts if placement.transport == "nccl" else ()
    for name in sorted({name for host in hosts for name in _shared_settings(host)}):
        values = {host.name: host.ranks[0].nccl_settings.get(name, UNSET) for host in hosts}
        yield from _find_odd_ones(name, values, placement.topology.name)


def _shared_settings(host: Host) -> Iterator[str]:
    names = host.ranks[0].nccl_settings
    return (name for name in names if name not in _LOCAL_SETTINGS and not name.endswith(_OUTPUT_SETTINGS))


def _find_odd_ones(name: str, values: Mapping[str, str], cluster: str) -> Iterator[Notice]:
    """Name a few hosts that differ from a majority. Without one, no host is the odd one."""
    holders = defaultdict(list)
    for host, value in values.items():
        holders[value].append(host)
    if len(holders) < 2:
        return
    usual = commonest(values.values())
    odd, action = (
        len(values) - len(holders[usual]),
        "Make the hosts alike, or expect their results to differ.",
    )
    if odd < len(holders[usual]) and odd <= _MOST_HOSTS_NAMED:
        for host in (host for host, value in values.items() if value != usual):
            message = f"{host} has {name} {values[host]}, where {len(holders[usual])} hosts have {usual}."
            yield Notice("warn", "drift", host, message, action)
    else:
        largest = sorted(holders.items(), key=lambda item: -len(item[1]))[:4]
        cases = "; ".join(f"{value} on {name_hosts(hosts)}" for value, hosts in largest)
        more = "; and others" if len(holders) > len(largest) else ""
        yield Notice("warn", "drift", cluster, f"The hosts differ in {name}: {cases}{more}.", action)
