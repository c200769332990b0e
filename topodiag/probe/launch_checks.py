"""Host checks of the launch: its ranks and their limits, the NICs that NCCL will use, and software."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from topodiag.errors import UnfitHosts
from topodiag.hostrange import abridge, abridge_set
from topodiag.journal.records import Notice
from topodiag.probe.endpoints import name_endpoints
from topodiag.probe.hosts import Host, commonest
from topodiag.probe.inventory import Inventory
from topodiag.probe.limits import CPUS_PER_WORKER, RAISE_MEMLOCK
from topodiag.probe.nccl_environment import UNSET
from topodiag.probe.nccl_view import OLDEST_WITH_PATHS
from topodiag.probe.nics import Nic, card_of, is_host_local, rough_gbytes_per_s, slot_of
from topodiag.probe.place import Placement
from topodiag.probe.rails import nearness, nic_distance, rail_distance
from topodiag.probe.sysfs import SAME_NUMA_NODE
from topodiag.topology.model import Endpoint, RootCause
from topodiag.units import format_size

_UNFENCE = "Give every rank all of its node's GPUs: under Slurm, --gpus-per-node and --gpu-bind=none."
_TAKE_WHOLE_NODES = (
    "Under Slurm, launch with `salloc --exclusive ... srun ...`, or give srun --cpus-per-task=4: "
    "`srun --exclusive` leaves each task one CPU. In a container, widen its cpuset."
)
_RAISE_QUOTA = (
    "Raise or remove the CPU limit: limits.cpu in Kubernetes, --cpus in Docker, CPUQuota in systemd."
)

_TOO_LITTLE_MEMLOCK_BYTES = 64 * 2**20
"""Distributions' defaults go up to this. Eight channels without GPUDirect lock more."""
_AMPLE_MEMLOCK_BYTES = 2**30

# Launch scripts rightly give each host or rank its own.
_LOCAL_SETTINGS = frozenset(
    ("NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_COMM_ID", "NCCL_RAS_ADDR", "NCCL_PROXY_CPUSET")
)
_OUTPUT_SETTINGS = ("_DEBUG_FILE", "_DUMP_FILE")
_MOST_HOSTS_NAMED = 8
_CAUSES_OF_DRIFT: dict[str, RootCause] = {
    "NCCL_IB_TC": "congestion",
    "NCCL_IB_GID_INDEX": "gid",
    "NCCL_NET_GDR_LEVEL": "gpudirect",
}


def check_ranks(placement: Placement) -> Iterator[Notice]:
    """Compare the ranks with the endpoints of the nodes that they run on."""
    topology, launched = placement.topology, {host.name for host in placement.hosts}
    if len(launched) == 1 < len(topology.nodes):
        message = f"Every rank is on {min(launched)}, so no cable of {topology.name} would be measured."
        yield Notice("incomplete", "one-host", "", message, "Give the launcher a host file or a node count.")
    taken = {binding.label for binding in placement.bindings} | placement.out_of_service
    if live := _undriven(placement):
        message = f"No rank drives {name_endpoints(live)}, so some live ports are not measured."
        more = "Start a rank for each rail of every node"
        if placement.capabilities.uses_nccl:
            more = "Give the job all GPUs of its nodes and a rank for each"
        action = f"{more}, or name just the rails to measure in a topology."
        yield Notice("incomplete", "no-rank", "", message, action)
    elif empty := [e for e in topology.endpoints if e.node in launched and e.label not in taken]:
        action = "Start a rank for each rail of every node"
        action += ", and give the job a GPU for each." if placement.capabilities.uses_nccl else "."
        yield Notice("note", "no-rank", "", f"No rank drives {name_endpoints(empty)}.", action)


def _undriven(placement: Placement) -> list[Endpoint]:
    """Return the ports of the compute fabric that are up, and that NCCL or verbs will not measure."""
    can = placement.capabilities
    ports = placement.undriven if (can.uses_nccl or can.uses_verbs) and placement.uses_rails else ()
    return [port.endpoint for port in ports if any(nic.up for nic in port.nics)]


def check_gpus(placement: Placement) -> Iterator[Notice]:
    """Find one GPU under two host names, and GPUs that no rank drives."""
    users = defaultdict(list)
    for binding in placement.bindings:
        if binding.shares_gpu:
            users[binding.gpu_uuid].append(binding.host)
    names = abridge_set(host for hosts in users.values() for host in hosts)
    if users and placement.share_gpu:
        yield Notice("note", "shared-gpu", "", f"Ranks on {names} share a GPU, which may limit their speed.")
    elif users:
        message = f"Ranks on {names} have the same GPU: one host may be running under several names."
        action = "Check the host list and the topology's gpus, or pass --share-gpu if this is meant."
        yield Notice("incomplete", "same-gpu", "", message, action)
    if fenced := [binding.host for binding in placement.bindings if binding.fenced]:
        message = (
            f"Ranks on {abridge_set(fenced)} may not open each other's GPUs, "
            "so links inside these nodes are not measured."
        )
        yield Notice("note", "fenced", "", message, _UNFENCE)
    # An endpoint that is out of service has been reported, and explains its host's idle GPUs.
    explained = _hosts_with_outages(placement)
    driven = Counter(host for host, _ in {(binding.host, binding.rank) for binding in placement.bindings})
    short = [h.name for h in placement.hosts if driven[h.name] < h.usable_gpus and h.name not in explained]
    if short and placement.capabilities.uses_nccl:
        action = "Start a rank for each GPU, and name each GPU's own NIC in the topology."
        yield Notice("note", "no-rank", "", f"No rank drives some GPUs of {abridge_set(short)}.", action)


def check_cpus(placement: Placement) -> Iterator[Notice]:
    """Find hosts where the job has too few CPUs, or too little of their time, to keep its NICs busy."""
    workers: dict[str, dict[int, Inventory]] = defaultdict(dict)
    for binding, active in zip(placement.bindings, placement.active_ranks, strict=True):
        if binding.gpu_uuid and not binding.shares_gpu:
            workers[binding.host][binding.rank] = active.inventory
    for is_short, action in ((_lack_cpus, _TAKE_WHOLE_NODES), (_lack_cpu_time, _RAISE_QUOTA)):
        if short := {host for host, ranks in workers.items() if is_short(ranks.values())}:
            message = f"The job has under {CPUS_PER_WORKER} CPUs for each GPU on {abridge_set(short)}, "
            message += "which can make healthy links read slow."
            endpoints = sorted({binding.endpoint for binding in placement.bindings if binding.host in short})
            yield Notice("note", "few-cpus", "", message, action, endpoints=tuple(endpoints))


def _lack_cpus(ranks: Collection[Inventory]) -> bool:
    """Tell whether a host's workers are crowded, all together or in the cpuset that some are held to."""
    cpusets = [frozenset(rank.cpus) for rank in ranks]
    return any(
        len(cpus) < CPUS_PER_WORKER * sum(own <= cpus for own in cpusets)
        for cpus in {*cpusets, frozenset[int]().union(*cpusets)}
    )


def _lack_cpu_time(ranks: Collection[Inventory]) -> bool:
    sharers = Counter(rank.cpu_quota for rank in ranks if rank.cpu_quota)
    return any(quota.cpus < CPUS_PER_WORKER * count for quota, count in sharers.items())


def check_dead_cards(placement: Placement) -> Iterator[Notice]:
    """Find a fabric that is down on every host, which choosing rails from the live NICs would miss."""
    if placement.rails_named or len(placement.hosts) < 2:
        return
    reported = _hosts_with_outages(placement)
    dead = {host.name: _dead_cards(host) for host in placement.hosts if host.name not in reported}
    if hosts := [host for host in placement.hosts if dead.get(host.name)]:
        names = abridge(dict.fromkeys(name for host in hosts for name in dead[host.name].values()))
        message = f"Down, and so not measured: {names} on {abridge_set(host.name for host in hosts)}."
        action = "Bring them up (InfiniBand needs a subnet manager), or name the rails in a topology."
        main = any(len(dead[host.name]) >= len(_live_cards(host)) for host in hosts)
        yield Notice("incomplete" if main else "note", "passed-over", "", message, action)


def _hosts_with_outages(placement: Placement) -> set[str]:
    return {port.endpoint.node for port in placement.ports if port.endpoint.label in placement.out_of_service}


def _live_cards(host: Host) -> set[str]:
    usable = (nic for nic in host.nics.values() if nic.address or nic.kind != "ethernet")
    return {card_of(nic) for nic in usable if nic.up and not nic.management and not is_host_local(nic)}


def _dead_cards(host: Host) -> dict[str, str]:
    """Return a name for each card that is down though it has an address, or is of an all-dead fabric."""
    infiniband = [nic for nic in host.nics.values() if nic.link_layer == "InfiniBand"]
    meant = [nic for nic in host.nics.values() if nic.address and not is_host_local(nic)]
    meant += [] if any(nic.up for nic in infiniband) else infiniband
    live = {card_of(nic) for nic in host.nics.values() if nic.up}
    return {card_of(nic): nic.name for nic in meant if card_of(nic) not in live}


def check_network(placement: Placement) -> Iterator[Notice]:
    """Find the hosts where NCCL gave no answer, or would use sockets."""
    if not placement.capabilities.uses_nccl or not placement.uses_rails:
        return
    silent = defaultdict(list)
    for host in placement.hosts:
        if problem := next(
            (view.problem for rank in host.ranks for view in rank.views if view.problem), None
        ):
            silent[problem].append(host.name)
    if silent:
        names = abridge_set(name for names in silent.values() for name in names)
        message = f"NCCL could not describe {names} ({next(iter(silent))}), so NICs were chosen from sysfs."
        yield Notice("note", "unknown", "", message, "Check the table that `topodiag preflight` prints.")
    kinds = {binding.host: binding.nic_kind for binding in placement.bindings}
    if plain := [host for host, kind in kinds.items() if kind == "ethernet"]:
        message = f"NCCL uses TCP sockets on {abridge_set(plain)}, which cannot fill a fast link."
        yield Notice("note", "tcp-sockets", "", message, "If the NICs have a network plugin, load it.")
    on_sockets = (host.name for host in placement.hosts if any(view.sockets for view in host.views))
    if overruled := [name for name in on_sockets if kinds.get(name, "ethernet") != "ethernet"]:
        message = f"The site's settings make NCCL use TCP sockets on {abridge_set(overruled)}, and not RDMA."
        yield Notice("note", "tcp-sockets", "", message, "Check NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA.")


def _chosen_rails(placement: Placement) -> dict[str, list[Nic]]:
    """Return each host's rails; none where a topology named them, or they are not used."""
    rails: dict[str, list[Nic]] = defaultdict(list)
    if placement.capabilities.uses_nccl and placement.uses_rails and not placement.rails_named:
        for port in (*(active.port for active in placement.active_ranks), *placement.undriven):
            rails[port.endpoint.node] += port.nics
    return rails


def check_second_ports(placement: Placement) -> Iterator[Notice]:
    """Find a rail's card whose other port is live but slower on every host: storage, or a degraded plane."""
    hosts_of, chosen = defaultdict(list), _chosen_rails(placement)
    for host in placement.hosts:
        rails = [nic for nic in chosen[host.name] if nic.kind == "rdma"]
        slots, cards = set(map(slot_of, rails)), {(card_of(nic), nic.link_layer) for nic in rails}
        for nic in host.nics.values():
            live = nic.kind == "rdma" and nic.up and nic.accessible and not (nic.excluded or nic.management)
            spare = live and slot_of(nic) not in slots and (card_of(nic), nic.link_layer) in cards
            if spare and rough_gbytes_per_s(nic) < max(map(rough_gbytes_per_s, rails)):
                hosts_of[nic.name].append(host.name)
    if hosts_of:
        message = f"Up, but slower than the rail on the same card, and so not measured: {_where(hosts_of)}."
        action = (
            "If they are not for storage, check their cables. If they are, leave them out of NCCL_IB_HCA."
        )
        yield Notice("incomplete", "slower-port", "", message, action)


def _where(hosts_of: Mapping[str, Iterable[str]]) -> str:
    return f"{abridge(hosts_of)} on {abridge_set(host for hosts in hosts_of.values() for host in hosts)}"


def check_excluded(placement: Placement) -> Iterator[Notice]:
    """Find ports that the site's list leaves out, though they are as good as the rails that it keeps."""
    rails = _chosen_rails(placement)
    found: dict[bool, dict[str, list[str]]] = {True: defaultdict(list), False: defaultdict(list)}
    for host in placement.hosts:
        for nic in _as_good(host, rails[host.name]):
            nearer = (
                nearness(nic_distance(gpu, nic)) < nearness(rail_distance(gpu, rails[host.name]))
                for gpu in host.gpus
            )
            found[any(nearer)][nic.name].append(host.name)
    for is_a_rail, hosts_of in found.items():
        if hosts_of:
            message = f"Left out by the site's list of NICs, and so not measured: {_where(hosts_of)}."
            if is_a_rail:
                message += " No NIC that was measured is as near to some GPUs."
                action = "Correct NCCL_IB_HCA or NCCL_SOCKET_IFNAME, or name the rails in a topology."
                yield Notice("incomplete", "excluded", "", message, action)
            else:
                yield Notice("note", "excluded", "", message)


def _as_good(host: Host, rails: list[Nic]) -> list[Nic]:
    excluded = [nic for nic in host.nics.values() if nic.excluded and nic.up and not nic.management]
    if not excluded or not rails:
        return []
    slots, slowest = set(map(slot_of, rails)), min(map(rough_gbytes_per_s, rails))
    return [
        nic
        for nic in excluded
        if nic.kind == rails[0].kind and slot_of(nic) not in slots and rough_gbytes_per_s(nic) >= slowest > 0
    ]


def check_memlock(placement: Placement) -> Iterator[Notice]:
    """Find ranks that may lock too little memory for NCCL to register its buffers."""
    limits: dict[str, int] = {}
    for active in placement.rdma_ranks:
        if (limit := active.inventory.memlock_bytes) is not None and limit < _AMPLE_MEMLOCK_BYTES:
            limits[active.port.endpoint.node] = limit
    if limits:
        least = min(limits.values())
        message = f"Ranks on {abridge_set(limits)} may lock only {format_size(least)} of memory (ulimit -l)."
        too_little = least <= _TOO_LITTLE_MEMLOCK_BYTES
        yield Notice("incomplete" if too_little else "note", "memlock", "", message, RAISE_MEMLOCK)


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
    hosts = placement.hosts if placement.capabilities.uses_nccl else ()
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
    odd = len(values) - len(holders[usual])
    action = "Make the hosts alike, or expect their results to differ."
    cause = _CAUSES_OF_DRIFT.get(name, "software")
    if odd < len(holders[usual]) and odd <= _MOST_HOSTS_NAMED:
        for host in (host for host, value in values.items() if value != usual):
            message = f"{host} has {name} {values[host]}, where {len(holders[usual])} hosts have {usual}."
            yield Notice("warn", "drift", host, message, action, cause=cause)
    else:
        largest = sorted(holders.items(), key=lambda item: -len(item[1]))[:4]
        cases = "; ".join(f"{value} on {abridge_set(hosts)}" for value, hosts in largest)
        more = "; and others" if len(holders) > len(largest) else ""
        message = f"The hosts differ in {name}: {cases}{more}."
        yield Notice("warn", "drift", cluster, message, action, cause=cause)
