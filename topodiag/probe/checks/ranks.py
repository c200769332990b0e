"""Preflight: is there a rank for each endpoint, with a GPU and a NIC of its own?"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from topodiag.hostrange import abridge
from topodiag.journal.notice import Notice
from topodiag.probe.hardware.cpus import CPUS_PER_WORKER
from topodiag.probe.hardware.hosts import Host, name_hosts
from topodiag.probe.hardware.inventory import Inventory
from topodiag.probe.hardware.nics import card_of, is_plumbing
from topodiag.probe.hardware.pci import OTHER_NUMA_NODE, UNKNOWN_DISTANCE
from topodiag.probe.notices import name_endpoints
from topodiag.probe.placement.gpu_nic_affinity import nearer_port, rail_distance
from topodiag.probe.placement.place import Placement
from topodiag.topology.model import Endpoint

_UNFENCE = "Give every rank all of its node's GPUs: under Slurm, --gpus-per-node and --gpu-bind=none."
_TAKE_WHOLE_NODES = (
    "Under Slurm, launch with `salloc --exclusive ... srun ...`, or give srun --cpus-per-task=4: "
    "`srun --exclusive` leaves each task one CPU. In a container, widen its cpuset."
)
_RAISE_QUOTA = (
    "Raise or remove the CPU limit: limits.cpu in Kubernetes, --cpus in Docker, CPUQuota in systemd."
)


def check_ranks(placement: Placement) -> Iterator[Notice]:
    """Compare the ranks with the endpoints of the nodes that they run on."""
    topology, launched = placement.topology, {host.name for host in placement.hosts}
    if len(launched) == 1 < len(topology.nodes):
        message = f"Every rank is on {min(launched)}, so no cable of {topology.name} would be measured."
        yield Notice("incomplete", "one-host", "", message, "Give the launcher a host file or a node count.")
    taken = {binding.label for binding in placement.bindings} | placement.out_of_service
    if live := _undriven(placement):
        message = f"No rank drives {name_endpoints(live)}, so some live ports are not measured."
        action = "Give the job all GPUs of its nodes and a rank for each, or name just the rails to "
        yield Notice("incomplete", "no-rank", "", message, action + "measure in a topology.")
    elif empty := [e for e in topology.endpoints if e.node in launched and e.label not in taken]:
        action = "Start a rank for each rail of every node"
        action += ", and give the job a GPU for each." if placement.transport == "nccl" else "."
        yield Notice("note", "no-rank", "", f"No rank drives {name_endpoints(empty)}.", action)


def _undriven(placement: Placement) -> list[Endpoint]:
    """Return the ports of the compute fabric that are up, and that NCCL will not measure."""
    ports = placement.undriven if placement.transport == "nccl" and placement.uses_rails else ()
    return [port.endpoint for port in ports if any(nic.up for nic in port.nics)]


def check_gpus(placement: Placement) -> Iterator[Notice]:
    """Find one GPU under two host names, and GPUs that no rank drives."""
    users = defaultdict(list)
    for binding in placement.bindings:
        if binding.shares_gpu:
            users[binding.gpu_uuid].append(binding.host)
    names = name_hosts(host for hosts in users.values() for host in hosts)
    if users and placement.share_gpu:
        yield Notice("note", "shared-gpu", "", f"Ranks on {names} share a GPU, which may limit their speed.")
    elif users:
        message = f"Ranks on {names} have the same GPU: one host may be running under several names."
        action = "Check the host list and the topology's gpus, or pass --share-gpu if this is meant."
        yield Notice("incomplete", "same-gpu", "", message, action)
    if fenced := [binding.host for binding in placement.bindings if binding.fenced]:
        message = (
            f"Ranks on {name_hosts(fenced)} may not open each other's GPUs, "
            "so links inside these nodes are not measured."
        )
        yield Notice("note", "fenced", "", message, _UNFENCE)
    # An endpoint that is out of service has been reported, and explains its host's idle GPUs.
    explained = {label.partition("/")[0] for label in placement.out_of_service}
    driven = Counter(host for host, _ in {(binding.host, binding.rank) for binding in placement.bindings})
    short = [h.name for h in placement.hosts if driven[h.name] < h.usable_gpus and h.name not in explained]
    if short and placement.transport == "nccl":
        action = "Start a rank for each GPU, and name each GPU's own NIC in the topology."
        yield Notice("note", "no-rank", "", f"No rank drives some GPUs of {name_hosts(short)}.", action)


def check_cpus(placement: Placement) -> Iterator[Notice]:
    """Find hosts where the job has too few CPUs, or too little of their time, to keep its NICs busy."""
    workers: dict[str, dict[int, Inventory]] = defaultdict(dict)
    for binding, active in zip(placement.bindings, placement.active_ranks, strict=True):
        if binding.gpu_uuid and not binding.shares_gpu:
            workers[binding.host][binding.rank] = active.inventory
    for is_short, action in ((_lack_cpus, _TAKE_WHOLE_NODES), (_lack_cpu_time, _RAISE_QUOTA)):
        if short := {host for host, ranks in workers.items() if is_short(ranks.values())}:
            message = f"The job has under {CPUS_PER_WORKER} CPUs for each GPU on {name_hosts(short)}, "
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


def check_passed_over(placement: Placement) -> Iterator[Notice]:
    """Find a fabric that is down on every host, which choosing rails from the live NICs would miss."""
    if placement.rails_named or len(placement.hosts) < 2:
        return
    reported = {label.partition("/")[0] for label in placement.out_of_service}
    dead = {host.name: _dead_cards(host) for host in placement.hosts if host.name not in reported}
    if hosts := [host for host in placement.hosts if dead.get(host.name)]:
        names = abridge(dict.fromkeys(name for host in hosts for name in dead[host.name].values()))
        message = f"Down, and so not measured: {names} on {name_hosts(host.name for host in hosts)}."
        action = "Bring them up (InfiniBand needs a subnet manager), or name the rails in a topology."
        main = any(len(dead[host.name]) >= len(_live_cards(host)) for host in hosts)
        yield Notice("incomplete" if main else "note", "passed-over", "", message, action)


def _live_cards(host: Host) -> set[str]:
    usable = (nic for nic in host.nics.values() if nic.address or nic.kind != "ethernet")
    return {card_of(nic) for nic in usable if nic.up and not nic.management and not is_plumbing(nic)}


def _dead_cards(host: Host) -> dict[str, str]:
    """Return a name for each card that is down though it has an address, or is of an all-dead fabric."""
    infiniband = [nic for nic in host.nics.values() if nic.link_layer == "InfiniBand"]
    meant = [nic for nic in host.nics.values() if nic.address and not is_plumbing(nic)]
    meant += [] if any(nic.up for nic in infiniband) else infiniband
    live = {card_of(nic) for nic in host.nics.values() if nic.up}
    return {card_of(nic): nic.name for nic in meant if card_of(nic) not in live}


def check_own_nics(placement: Placement) -> Iterator[Notice]:
    """Find endpoints whose names lead to one NIC, so that another goes untested."""
    owners: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for binding in placement.bindings if placement.uses_rails else ():
        for nic in binding.devices:
            owners[binding.host, nic][binding.label] = None
    if clashes := {place: labels for place, labels in owners.items() if len(labels) > 1}:
        (_, nic), labels = next(iter(clashes.items()))
        message = f"Two ranks would use one NIC on {name_hosts(host for host, _ in clashes)}: "
        message += f"{abridge(labels)} are all {nic}."
        action = "Name each NIC once in the topology. GPUs that share a NIC share its endpoint."
        yield Notice("incomplete", "same-nic", "", message, action)


def check_affinity(placement: Placement) -> Iterator[Notice]:
    """Find GPUs that are far from their NICs, where the PCI bus may be what is measured."""
    hosts = {host.name: host for host in placement.hosts}
    misplaced, far, unknown = [], [], []
    for binding, (port, gpu, *_) in zip(placement.bindings, placement.active_ranks, strict=True):
        if (
            not gpu
            or binding.nic_kind in ("ethernet", "none")
            or binding.shares_gpu
            or not placement.uses_rails
        ):
            continue
        own = rail_distance(gpu, port.nics)
        if own == UNKNOWN_DISTANCE:
            unknown.append(binding.host)
        elif nearer := nearer_port(gpu, port.nics, hosts[binding.host].nics.values()):
            misplaced.append((port.endpoint, gpu.pci.bus_id, nearer.name))
        elif own == OTHER_NUMA_NODE and not binding.turn:
            far.append(port.endpoint)
    if misplaced:
        first, bus_id, nearest = misplaced[0]
        endpoints = list(dict.fromkeys(endpoint for endpoint, _, _ in misplaced))
        message = f"A GPU is not on its nearest NIC at {name_endpoints(endpoints)}: "
        message += f"{bus_id} uses {first.label}, but shares a PCIe switch with {nearest}."
        action = "Compare the topology's rails and gpus with nvidia-smi topo -m."
        yield Notice("warn", "placement", placement.topology.name, message, action)
    if far:
        names = name_endpoints(list(dict.fromkeys(far)))
        yield Notice("note", "far-nic", "", f"A GPU reaches its NIC across CPU sockets at {names}.")
    if unknown:
        message = f"Which NIC is nearest to each GPU is unknown on {name_hosts(unknown)}."
        yield Notice("note", "unknown", "", message, "Give each rail its gpus in the topology.")
