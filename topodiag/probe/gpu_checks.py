"""Host checks of what in a GPU would look like a fault of the network: NVLink, memory errors, slow clocks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from topodiag.hostrange import abridge, abridge_set
from topodiag.journal.records import Level, Notice
from topodiag.messages import counted
from topodiag.probe.gpus import FABRIC_JOINED, FABRIC_NOT_STARTED, Gpu
from topodiag.probe.hosts import commonest
from topodiag.probe.notices import fold_hosts
from topodiag.probe.place import Placement

_JOIN_FABRIC = "See Fabric in `nvidia-smi -q`, check that the fabric manager runs, and read its log."
_RESET = "Drain the node, and reset the GPU with `nvidia-smi -r`; dmesg has the Xid."
COOL_GPU = "Check its cooling and the power supplies: `nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER`."


def gpus_in_use(placement: Placement) -> dict[str, list[Gpu]]:
    """Return each host's GPUs; none under a transport that leaves them idle."""
    hosts = placement.hosts if placement.capabilities.uses_nccl else ()
    return {host.name: [gpu for gpu in host.gpus if gpu.uuid] for host in hosts}


def _names(gpus: Iterable[Gpu]) -> str:
    return f"GPU {abridge(gpu.pci.bus_id for gpu in gpus)}"


def check_nvlinks(placement: Placement) -> Iterator[Notice]:
    """Find the GPUs with fewer NVLinks up than most of their model. How many it should have is not told."""
    hosts, counts = gpus_in_use(placement), defaultdict(list)
    for gpu in (gpu for gpus in hosts.values() for gpu in gpus if gpu.nvlinks is not None):
        counts[gpu.model].append(gpu.nvlinks or 0)
    usual = {model: commonest(own) for model, own in counts.items()}
    for host, gpus in hosts.items():
        if short := [gpu for gpu in gpus if gpu.nvlinks is not None and gpu.nvlinks < usual[gpu.model]]:
            fewest = min(short, key=lambda gpu: gpu.nvlinks or 0)
            message = f"On {host}, NVLinks are down at {_names(short)}: "
            message += f"{fewest.nvlinks} are up, where its peers have {usual[fewest.model]}."
            action = "See `nvidia-smi nvlink -s` and dmesg, then reset the GPU with `nvidia-smi -r`."
            yield Notice("warn", "node", host, message, action, cause="nvlink")


def check_fabric(placement: Placement) -> Iterator[Notice]:
    """Find the hosts whose GPUs have not joined the NVLink switches' fabric."""
    hosts, faults = gpus_in_use(placement), {}
    some_joined = any(gpu.fabric == FABRIC_JOINED for gpus in hosts.values() for gpu in gpus)
    for host, gpus in hosts.items():
        if apart := [gpu for gpu in gpus if gpu.fabric not in (None, FABRIC_JOINED)]:
            # A job whose hosts are all alike may have been meant to run without it.
            sure = some_joined or not (placement.in_job or apart[0].fabric == FABRIC_NOT_STARTED)
            message = f"On {host}, {_names(apart)} has not joined the NVLink fabric: {apart[0].fabric}."
            level: Level = "fail" if sure else "warn"
            faults[host] = Notice(level, "node", host, message, _JOIN_FABRIC, cause="nvlink")
    yield from fold_hosts(faults, placement)


def check_cliques(placement: Placement) -> Iterator[Notice]:
    """Find the hosts outside the clique of their NVLink domain, whose pairs silently take the network."""
    named = {node.name: node.nvlink_domain for node in placement.topology.nodes}
    domains: dict[object, dict[str, tuple[str, int] | None]] = defaultdict(dict)
    for host, gpus in gpus_in_use(placement).items():
        for gpu in (gpu for gpu in gpus if gpu.fabric == FABRIC_JOINED):
            if domain := named.get(host) or (gpu.clique and gpu.clique[0]):
                domains[domain][host] = gpu.clique
    for cliques in domains.values():
        usual, members = commonest(cliques.values()), list(cliques.values())
        for host, clique in cliques.items():
            # Where no topology says otherwise, a rack may be divided on purpose, but hardly for one tray.
            alone = members.count(clique) == 1 and members.count(usual) > 1
            if usual and clique != usual and (named.get(host) or alone):
                message = f"{host} is not in the NVLink clique of {counted(members.count(usual), 'host')} "
                message += "of its domain, so its traffic to them takes the network."
                action = "Compare ClusterUUID and CliqueId in `nvidia-smi -q`, and the NVLink partitions."
                yield Notice("warn", "node", host, message, action, cause="nvlink")


def check_imex(placement: Placement) -> Iterator[Notice]:
    """Find the hosts of a multi-node NVLink fabric where this user has no IMEX channel."""
    gpus = gpus_in_use(placement)
    cliques = {name: {gpu.clique for gpu in own if gpu.clique} for name, own in gpus.items()}
    n_hosts = Counter(clique for own in cliques.values() for clique in own)
    joined = [
        host
        for host in placement.hosts
        if any(n_hosts[clique] > 1 or not placement.in_job for clique in cliques.get(host.name, ()))
        and host.ranks[0].nccl_settings.get("NCCL_MNNVL_ENABLE") != "0"
    ]
    action = "Give the job access to /dev/nvidia-caps-imex-channels/channel0, and see `nvidia-imex-ctl -N`."
    faults = {}
    for name in (host.name for host in joined if not any(rank.imex_channel for rank in host.ranks)):
        message = f"{name} has no IMEX channel that this user may open, and multi-node NVLink needs one."
        if placement.in_job:
            faults[name] = Notice("warn", "setting", name, message, action, cause="nvlink")
        else:  # a scheduler may make the channel only when a job starts
            yield Notice("note", "imex", "", message, action, cause="nvlink")
    yield from fold_hosts(faults, placement)
    if joined:
        message = f"The IMEX service is unread on {abridge_set(host.name for host in joined)}."
        yield Notice("note", "unknown", "", message, "`sudo nvidia-imex-ctl -N` shows every node's state.")


def check_memory(placement: Placement) -> Iterator[Notice]:
    """Find the GPUs with uncorrected memory errors, or rows that await remapping or could not have it."""
    for host, gpus in gpus_in_use(placement).items():
        if failed := [gpu for gpu in gpus if gpu.remap == "failed"]:
            message = f"On {host}, {_names(failed)} has failed to remap a row of its memory."
            action = "See `nvidia-smi -q -d ROW_REMAPPER`, and ask the vendor to replace the GPU."
            yield Notice("fail", "gpu", host, message, action, cause="gpu")
        if pending := [gpu for gpu in gpus if gpu.remap == "pending"]:
            message = f"On {host}, {_names(pending)} has a bad row of memory that only a reset will remap."
            yield Notice("warn", "gpu", host, message, _RESET, cause="gpu")
        if erring := [gpu for gpu in gpus if gpu.uncorrected]:
            errors = counted(sum(gpu.uncorrected or 0 for gpu in erring), "uncorrected memory error")
            message = f"On {host}, {_names(erring)} has had {errors} since the driver was loaded."
            yield Notice("warn", "gpu", host, message, _RESET, cause="gpu")


def check_clocks(placement: Placement) -> Iterator[Notice]:
    """Find the GPUs whose hardware has cut their clocks by half or more. A power cap does not count."""
    faults = {}
    for host, gpus in gpus_in_use(placement).items():
        if slowed := [gpu for gpu in gpus if gpu.slowdown]:
            message = f"On {host}, {_names(slowed)} is throttled: {slowed[0].slowdown}."
            faults[host] = Notice("warn", "node", host, message, COOL_GPU, cause="gpu")
    yield from fold_hosts(faults, placement)
