"""Merge the ranks' views into hosts, and choose the transport that suits them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from topodiag.errors import InputError
from topodiag.hostrange import abridge, match_hosts, natural_key
from topodiag.journal.notice import Notice
from topodiag.probe.hardware.gpus import Gpu
from topodiag.probe.hardware.inventory import Inventory
from topodiag.probe.hardware.nics import Nic
from topodiag.probe.nccl.view import NcclView
from topodiag.probe.unfit import UnfitHosts
from topodiag.topology.model import Topology

T = TypeVar("T", bound=Hashable)

WITHOUT_GPUS = "or pass --transport tcp or mpi to measure without GPUs"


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


def name_hosts(names: Iterable[str]) -> str:
    """Return any number of host names in a few words."""
    return abridge(sorted(set(names), key=natural_key))


def commonest(values: Iterable[T]) -> T:
    """Return the value that occurs most; of equals, the last in natural order, which is the newest."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], natural_key(str(value))))


def group_hosts(inventories: Sequence[Inventory], topology: Topology | None) -> list[Host]:
    """Return the hosts in the topology's order, or else in natural order."""
    seen = sorted({inventory.host for inventory in inventories}, key=natural_key)
    order = [node.name for node in topology.nodes] if topology else seen
    names = match_hosts(seen, order)
    if topology and (strangers := [host for host in seen if host not in names]):
        raise InputError(
            f"the topology {topology.name} lacks {name_hosts(strangers)}",
            f"add each host to its nodes ({abridge(order)}), or launch on those",
        )
    ranks = defaultdict(list)
    for inventory in sorted(inventories, key=lambda inventory: inventory.rank):
        ranks[names[inventory.host]].append(inventory)
    return [_merge(name, ranks[name]) for name in order if name in ranks]


def _merge(name: str, ranks: Sequence[Inventory]) -> Host:
    if len({rank.host.lower() for rank in ranks if "." in rank.host}) > 1:
        raise InputError(
            f"{name_hosts(rank.host for rank in ranks)} all match the topology's node {name}",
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


def choose_transport(hosts: Sequence[Host], asked: str) -> tuple[str, list[Notice]]:
    """Resolve `auto`, and refuse NCCL where some hosts could not take part."""
    if asked not in ("auto", "nccl"):
        return asked, []
    _refuse_broken_gpus(hosts)
    without = [host for host in hosts if not host.usable_gpus]
    hidden = name_hosts(host.name for host in without if host.gpus)
    if asked == "auto" and len(without) == len(hosts):
        reason = f"the GPUs of {hidden} were not given to this job" if hidden else "no host has a GPU"
        return "mpi", [Notice("note", "transport", "", f"Using the mpi transport: {reason}.")]
    if without:
        raise UnfitHosts(
            f"no GPU is available on {name_hosts(host.name for host in without)}"
            + ("" if len(without) == len(hosts) else ", though the other hosts have them"),
            (
                "check the job's GPU request and CUDA_VISIBLE_DEVICES, "
                if hidden
                else "check nvidia-smi there, "
            )
            + WITHOUT_GPUS,
        ).on(host.name for host in without)
    chosen = Notice("note", "transport", "", "Using the nccl transport: every host has a GPU.")
    return "nccl", [chosen] if asked == "auto" else []


def _refuse_broken_gpus(hosts: Sequence[Host]) -> None:
    broken = defaultdict(list)
    for host in hosts:
        if problem := next((rank.gpus.problem for rank in host.ranks if rank.gpus.problem), None):
            broken[problem].append(host.name)
    if broken:
        cases = [f"on {name_hosts(names)}, {problem}" for problem, names in broken.items()]
        raise UnfitHosts(
            f"GPUs are present but unusable: {'; '.join(cases)}",
            f"check nvidia-smi there, leave those hosts out, {WITHOUT_GPUS}",
        ).on(name for names in broken.values() for name in names)
