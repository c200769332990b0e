"""Merge the ranks' inventories into hosts, choose the transport, and add what NCCL says of each NIC."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from topodiag.capabilities import AUTO, capabilities
from topodiag.errors import InputError, UnfitHosts
from topodiag.hostrange import abridge, abridge_set, match_hosts, natural_key
from topodiag.journal.records import Notice
from topodiag.probe.gpus import Gpu
from topodiag.probe.inventory import Inventory
from topodiag.probe.nccl_environment import list_allows, turns_rdma_off
from topodiag.probe.nccl_view import PATHS, Device, NcclView, is_libfabric
from topodiag.probe.nics import Nic, slot_of
from topodiag.probe.sysfs import Pci
from topodiag.topology.model import Topology

T = TypeVar("T", bound=Hashable)
GPU_TRANSPORT, VERBS_TRANSPORT, CPU_TRANSPORT, TORCHRUN_CPU_TRANSPORT = "nccl", "rdma", "mpi", "tcp"
"""What `auto` chooses: with GPUs, with only RDMA NICs, with neither, and with neither and no MPI."""
WITHOUT_GPUS = "or pass --transport rdma, tcp or mpi to measure without GPUs"

_MOST_DEVICES = 32
"""NCCL stops listing RDMA ports here, though it can be pinned to any."""
_PLUGINS_INTERFACES = ("NCCL_FASTRAK_IFNAME", "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME")


@dataclass(frozen=True)
class Host:
    """All that the ranks of one node see between them."""

    name: str
    """The topology's name for it, where there is one."""
    ranks: tuple[Inventory, ...]
    gpus: tuple[Gpu, ...]
    """In bus order, as nvidia-smi numbers them. Those that no rank may use have no UUID."""
    nics: dict[str, Nic]
    views: tuple[NcclView, ...] = ()
    """The answers that NCCL gave."""
    rdma_off: bool = False
    """The site has told NCCL to use sockets."""

    @property
    def usable_gpus(self) -> int:
        """Return how many GPUs some rank may use."""
        return sum(gpu.uuid is not None for gpu in self.gpus)


def commonest(values: Iterable[T]) -> T:
    """Return the value that occurs most; of equals, the last in natural order, which is the newest."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], natural_key(str(value))))


def group_hosts(inventories: Sequence[Inventory], topology: Topology | None) -> list[Host]:
    """Return the hosts in the topology's order, or else in natural order."""
    seen = sorted({inventory.host for inventory in inventories}, key=natural_key)
    order = [node.name for node in topology.nodes] if topology else seen
    names = match_hosts(seen, order)
    if topology and (unknown := [host for host in seen if host not in names]):
        raise InputError(
            f"the topology {topology.name} lacks {abridge_set(unknown)}",
            f"add each host to its nodes ({abridge(order)}), or launch on those",
        )
    ranks = defaultdict(list)
    for inventory in sorted(inventories, key=lambda inventory: inventory.rank):
        ranks[names[inventory.host]].append(inventory)
    return [_merge(name, ranks[name]) for name in order if name in ranks]


def _merge(name: str, ranks: Sequence[Inventory]) -> Host:
    if len({rank.host.lower() for rank in ranks if "." in rank.host}) > 1:
        raise InputError(
            f"{abridge_set(rank.host for rank in ranks)} all match the topology's node {name}",
            "give these nodes their full names in the topology",
        )
    gpus = {gpu.pci.bus_id: gpu for rank in ranks for gpu in rank.gpus.others}
    gpus |= {gpu.pci.bus_id: gpu for rank in ranks for gpu in rank.gpus.visible}
    nics: dict[str, Nic] = {}
    for rank in ranks:
        for nic in rank.nics:
            known = nics.setdefault(nic.name, nic)
            if nic.accessible > known.accessible or (nic.address and not known.address):
                nics[nic.name] = nic
    views = tuple(view for rank in ranks for view in rank.views if not view.problem)
    return Host(name, tuple(ranks), tuple(gpus[bus_id] for bus_id in sorted(gpus)), nics, views)


def choose_transport(
    hosts: Sequence[Host], asked: str, suits_verbs: Callable[[], bool]
) -> tuple[str, list[Notice]]:
    """Resolve `auto`, and refuse a transport that some hosts could not take part in."""
    if capabilities(asked).uses_verbs and len(hosts) == 1:
        raise InputError(
            f"the {asked} transport measures between hosts, and every rank is on {hosts[0].name}",
            "launch on two or more, or test this one's NICs with `topodiag preflight --node --load`",
        )
    if asked != AUTO and not capabilities(asked).uses_nccl:
        return asked, []
    _refuse_broken_gpus(hosts)
    without = [host for host in hosts if not host.usable_gpus]
    hidden = abridge_set(host.name for host in without if host.gpus)
    if asked == AUTO and len(without) == len(hosts):
        reason = f"the GPUs of {hidden} were not given to this job" if hidden else "no host has a GPU"
        if len(hosts) > 1 and suits_verbs():
            return _chosen(VERBS_TRANSPORT, f"{reason}, and the rails have RDMA")
        return _chosen(CPU_TRANSPORT, reason)
    if without:
        check = "the job's GPU request and CUDA_VISIBLE_DEVICES" if hidden else "nvidia-smi there"
        raise UnfitHosts(
            f"no GPU is available on {abridge_set(host.name for host in without)}"
            + ("" if len(without) == len(hosts) else ", though the other hosts have them"),
            f"check {check}, {WITHOUT_GPUS}",
        ).on(host.name for host in without)
    if asked != AUTO:
        return asked, []
    return _chosen(GPU_TRANSPORT, "every host has a GPU")


def _chosen(transport: str, reason: str) -> tuple[str, list[Notice]]:
    return transport, [Notice("note", "transport", "", f"Using the {transport} transport: {reason}.")]


def _refuse_broken_gpus(hosts: Sequence[Host]) -> None:
    broken = defaultdict(list)
    for host in hosts:
        if problem := next((rank.gpus.problem for rank in host.ranks if rank.gpus.problem), None):
            broken[problem].append(host.name)
    if broken:
        cases = [f"on {abridge_set(names)}, {problem}" for problem, names in broken.items()]
        raise UnfitHosts(
            f"GPUs are present but unusable: {'; '.join(cases)}",
            f"check nvidia-smi there, leave those hosts out, {WITHOUT_GPUS}",
        ).on(name for names in broken.values() for name in names)


def with_nccl_facts(hosts: Sequence[Host]) -> list[Host]:
    """Return the hosts, with what NCCL's view and the site's settings say of each NIC."""
    listed = [_listed_nics(host) for host in hosts]
    # What a plugin drives on one host it is meant to drive on all, though NCCL leaves out a NIC that is down.
    for_plugin = {
        slot_of(host.nics[name])
        for host, nics in zip(hosts, listed, strict=True)
        for name, nic in nics.items()
        if nic.kind == "plugin" and name in host.nics
    }
    return [_combine(host, nics, for_plugin) for host, nics in zip(hosts, listed, strict=True)]


def with_site_lists(hosts: Sequence[Host]) -> list[Host]:
    """Return the hosts, with the NICs marked that the site keeps from NCCL, such as those for storage."""
    return [replace(_combine(host, {}, set()), rdma_off=False) for host in hosts]


def _listed_nics(host: Host) -> dict[str, Nic]:
    """Return the NICs that NCCL lists, but for its sockets' interfaces, whose speeds it makes up."""
    nics: dict[str, Nic] = {}
    seen: dict[str, dict[str | None, Device]] = defaultdict(dict)
    for view in host.views:
        if view.sockets:
            continue
        for device in view.devices:
            members = _members(host, device)
            for member in members:
                if member.name not in nics:
                    nics[member.name] = _as_nccl_drives(member, view, device, len(members))
                # A ConnectX-8 may be listed twice: by its slot, and by its Data Direct link.
                other = seen[member.name].setdefault(view.gpu_uuid, device)
                if PATHS.index(device.path or "DIS") < PATHS.index(other.path or "DIS"):
                    seen[member.name][view.gpu_uuid] = device
    return {name: nic._replace(seen=seen[name]) for name, nic in nics.items()}


def _members(host: Host, device: Device) -> list[Nic]:
    """Find one of NCCL's devices in sysfs: by its name or, as plugins have their own names, by its place."""
    if len(device.bus_ids) < 2 and device.name in host.nics:
        return [host.nics[device.name]]
    nics = host.nics.values()
    if ports := [nic for nic in nics if nic.name.startswith(f"{device.name}:") and nic.up]:
        return ports
    placed = [nic for nic in nics if nic.pci and nic.pci.bus_id in device.bus_ids]
    unknown = Nic(device.name, "plugin", True, pci=Pci(device.bus_ids[0]) if device.bus_ids else None)
    return [nic for nic in placed if nic.kind != "ethernet"] or placed or [unknown]


def _as_nccl_drives(nic: Nic, view: NcclView, device: Device, n_members: int) -> Nic:
    pinned_by_name = nic.kind == "rdma" and not is_libfabric(view.network)
    # NCCL gives a bond the rate of one member.
    its_rate = device.gbytes_per_s if not nic.bond and "bond" not in nic.name else None
    return nic._replace(
        kind=nic.kind if pinned_by_name or nic.kind == "efa" else "plugin",
        gbytes_per_s=nic.gbytes_per_s or (its_rate and its_rate / n_members),
    )


def _combine(host: Host, listed: Mapping[str, Nic], for_plugin: set[tuple[str, str]]) -> Host:
    settings = host.ranks[0].nccl_settings
    # A launch script may give each rank its own list.
    hca_lists = {view.hca_list for view in host.views} or {
        rank.nccl_settings.get("NCCL_IB_HCA") for rank in host.ranks
    }
    interface_lists = {rank.nccl_settings.get("NCCL_SOCKET_IFNAME") for rank in host.ranks}
    rdma_off = turns_rdma_off(settings) and all(view.sockets for view in host.views)
    lists_all = bool(host.views) and sum(nic.kind == "rdma" for nic in listed.values()) < _MOST_DEVICES
    nics = {}
    for name, nic in host.nics.items():
        if name in listed:
            continue
        if slot_of(nic) in for_plugin or (not rdma_off and _needs_plugin(host, nic)):
            nic = nic._replace(kind="plugin")
        if lists := {"rdma": hca_lists, "ethernet": interface_lists}.get(nic.kind):
            nic = nic._replace(excluded=not any(list_allows(names, name) for names in lists))
        expected = nic.kind != "ethernet" and nic.up and nic.accessible and not nic.excluded
        nics[name] = nic._replace(unlisted=True) if expected and lists_all and not rdma_off else nic
    return replace(host, nics={**host.nics, **nics, **listed}, rdma_off=rdma_off)


def _needs_plugin(host: Host, nic: Nic) -> bool:
    """Tell whether an interface is one that sockets would use at a small part of its rate."""
    if nic.kind != "ethernet":
        return False
    settings = host.ranks[0].nccl_settings
    if any(nic.name in settings.get(variable, "").split(",") for variable in _PLUGINS_INTERFACES):
        return True
    if (nic.driver or "").startswith("cxi"):  # Slingshot
        return True
    names_a_plugin = settings.get("NCCL_NET", "").lower() not in ("", "ib", "socket")
    unexplained = names_a_plugin and not host.views and all(n.kind == "ethernet" for n in host.nics.values())
    return unexplained and bool(nic.pci and nic.address) and not nic.management
