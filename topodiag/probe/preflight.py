"""The table of host checks, for a job's preflight and for `preflight --node`.

A host check is a function from a `Placement` to notices. It reads only what the ranks' inventories hold, so
it is quick. To add one, write the function and give it a line in `HOST_CHECKS`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tabulate import tabulate

from topodiag.core.causes import CLUE
from topodiag.hostrange import abridge
from topodiag.journal.records import Notice
from topodiag.messages import printable
from topodiag.probe import ethernet_checks as ethernet
from topodiag.probe import gpu_checks as gpu
from topodiag.probe import gpudirect_checks as gpudirect
from topodiag.probe import hardware_checks as hardware
from topodiag.probe import launch_checks as launch
from topodiag.probe import load_checks as load
from topodiag.probe.inventory import Inventory
from topodiag.probe.notices import merge_findings
from topodiag.probe.place import Placement, place_node
from topodiag.topology.model import Topology

State = Literal["ok", "warn", "fail", "unknown"]

_WORST_FIRST = ("fail", "warn", "unknown", "ok")
_MOST_MESSAGES = 2
_SAME = "the same on every host"
_OWN_GPU = "one for each active rank"
_FULL_PCIE = "every link at its maximum"
_SUPPORTED = "the kernel and driver support it"


class HostCheck(NamedTuple):
    """A line of the table."""

    name: str
    run: Callable[[Placement], Iterable[Notice]]
    healthy: str | Callable[[Placement], str] = ""
    """What its row says if it finds nothing. With no text, it then has no row."""
    shown_if: Callable[[Placement], bool] = lambda _: True
    """Whether it has anything to look at. If not, finding nothing earns no `ok`."""
    only: Literal["job", "node"] | None = None
    """By default it runs both in a job and under `preflight --node`."""
    harmless: tuple[str, ...] = ()
    """The kinds of its notes that leave its row `ok`. Other notes show as `warn`."""


class Row(NamedTuple):
    """The outcome of one check, for people to read."""

    check: str
    state: State
    detail: str


@dataclass(frozen=True)
class NodeCheck:
    """What `preflight --node` found."""

    topology: Topology
    """The one given, or else one of this host's rails."""
    endpoints: tuple[int, ...]
    n_gpus: int
    notices: tuple[Notice, ...]
    rows: tuple[Row, ...]


def check_launch(placement: Placement) -> list[Notice]:
    """Return what a job's checks find, less the ports that are down, which `placement.notices` holds."""
    outages = set(placement.outages)
    return merge_findings(n for _, notices in _run(placement) for n in notices if n not in outages)


def describe_checks(placement: Placement) -> list[Row]:
    """Return a row for each check that has something to look at in this job."""
    return _rows(placement, _run(placement))


def check_node(inventory: Inventory, topology: Topology | None, n_gpus: int | None) -> NodeCheck:
    """Check a host against its part of the topology and the number of GPUs that it should have, if given."""
    placement = place_node(inventory, topology, n_gpus)
    found = _run(placement)
    return NodeCheck(
        topology=placement.topology,
        endpoints=tuple(placement.topology.index[port.endpoint.label] for port in placement.ports),
        n_gpus=len(placement.hosts[0].gpus),
        notices=tuple(merge_findings(notice for _, notices in found for notice in notices)),
        rows=tuple(_rows(placement, found)),
    )


def as_table(rows: Iterable[Row]) -> str:
    """Return the rows as aligned text."""
    cells = [(row.check, row.state, printable(row.detail)) for row in rows]
    return tabulate(cells, Row._fields, disable_numparse=True)


def _run(placement: Placement) -> list[tuple[HostCheck, list[Notice]]]:
    here = "job" if placement.in_job else "node"
    return [(check, list(check.run(placement))) for check in HOST_CHECKS if check.only in (None, here)]


def _rows(placement: Placement, found: Iterable[tuple[HostCheck, list[Notice]]]) -> list[Row]:
    rows = []
    for check, said in found:
        if notices := [notice for notice in said if notice.kind != CLUE]:
            rows.append(_summarise(check, notices, placement.topology))
        elif said:
            rows.append(Row(check.name, "ok", f"Look here if it is slow. {said[0].message}"))
        elif check.healthy and check.shown_if(placement):
            detail = check.healthy(placement) if callable(check.healthy) else check.healthy
            rows += [Row(check.name, "ok", detail)] if detail else []
    return rows


def _summarise(check: HostCheck, notices: Sequence[Notice], topology: Topology) -> Row:
    """Return the row of a check that found something."""
    worst_first = sorted(notices, key=lambda notice: _WORST_FIRST.index(_state_of(notice, check)))
    shown = []
    for notice in worst_first[:_MOST_MESSAGES]:
        # A finding's message names the device, and leaves its endpoint to the target.
        at_endpoint = notice.level in ("warn", "fail") and notice.target in topology.index
        shown.append(f"{notice.target}: {notice.message}" if at_endpoint else notice.message)
    if len(notices) > _MOST_MESSAGES:
        shown.append(f"And {len(notices) - _MOST_MESSAGES} more.")
    return Row(check.name, _state_of(worst_first[0], check), " ".join(shown))


def _state_of(notice: Notice, check: HostCheck) -> State:
    if notice.level in ("fail", "incomplete"):
        return "fail"
    if notice.kind == "unknown":
        return "unknown"
    return "ok" if notice.kind in check.harmless else "warn"


def _has_gpus(placement: Placement) -> bool:
    return placement.capabilities.uses_nccl


def _has_own_gpus(placement: Placement) -> bool:
    return _has_gpus(placement) and not placement.share_gpu


def _has_nics(placement: Placement) -> bool:
    return any(binding.nics for binding in placement.bindings)


def _drives_rails(placement: Placement) -> bool:
    return placement.in_job and placement.uses_rails


def _has_pci(placement: Placement) -> bool:
    return any(rank.gpu or any(nic.pci for nic in rank.port.nics) for rank in placement.active_ranks)


def _node_has_pci(placement: Placement) -> bool:
    return bool(placement.hosts[0].usable_gpus) or _has_pci(placement)


def _has_rdma(placement: Placement) -> bool:
    return bool(placement.rdma_ranks)


def _has_mtus(placement: Placement) -> bool:
    return any(port.nic.mtu for port in ethernet.ip_ports(placement))


def _has_gids(placement: Placement) -> bool:
    return any(port.is_roce and port.gid.sorts for port in ethernet.ip_ports(placement))


def _has_peer_paths(placement: Placement) -> bool:
    return any(not path.needs_isolation for path in gpudirect.peer_paths(placement))


def _has_switches(placement: Placement) -> bool:
    return any(path.bridges for path in gpudirect.peer_paths(placement))


def _gpus_tell(field: str) -> Callable[[Placement], bool]:
    """Return a test of whether NVML gave a field of `Gpu` for every GPU, without which there is no `ok`."""

    def test(placement: Placement) -> bool:
        values = [getattr(each, field) for gpus in gpu.gpus_in_use(placement).values() for each in gpus]
        return bool(values) and None not in values

    return test


def _asked_nccl(placement: Placement) -> bool:
    return placement.uses_rails and any(host.views for host in placement.hosts)


def _has_peers(placement: Placement) -> bool:
    return len(placement.hosts) > 1


def _has_nccl_peers(placement: Placement) -> bool:
    return _has_gpus(placement) and _has_peers(placement)


def _count_ranks(placement: Placement) -> str:
    active = len({binding.rank for binding in placement.bindings})
    launched = sum(len(host.ranks) for host in placement.hosts)
    hosts = f"{len(placement.hosts)} hosts" if _has_peers(placement) else placement.hosts[0].name
    return f"{active} of {launched} ranks active, on {hosts}"


def _count_gpus(placement: Placement) -> str:
    count = placement.hosts[0].usable_gpus
    return f"{count} answer" if count else "this host has none"


def _name_networks(placement: Placement) -> str:
    return ", ".join(sorted({view.network for host in placement.hosts for view in host.views}))


def _name_ports(placement: Placement) -> str:
    return f"up: {abridge(nic.name for port in placement.ports for nic in port.nics)}"


HOST_CHECKS = [
    HostCheck("ranks", launch.check_ranks, _count_ranks, only="job"),
    HostCheck("GPUs", launch.check_gpus, _OWN_GPU, _has_gpus, only="job", harmless=("shared-gpu",)),
    HostCheck("CPUs", launch.check_cpus, "enough for every GPU", _has_own_gpus, only="job"),
    HostCheck("NCCL's network", launch.check_network, _name_networks, _asked_nccl, only="job"),
    HostCheck("other NICs", launch.check_dead_cards, only="job"),
    HostCheck("second ports", launch.check_second_ports, only="job"),
    HostCheck("the site's NICs", launch.check_excluded, only="job", harmless=("excluded",)),
    HostCheck("GPUs", hardware.check_node_gpus, _count_gpus, only="node"),
    HostCheck("port state", hardware.check_node_ports, _name_ports, only="node"),
    HostCheck("NICs for GPUs", hardware.check_node_balance, only="node"),
    HostCheck("NICs", hardware.check_own_nics, "each endpoint has its own", _drives_rails),
    HostCheck("GPU to NIC", hardware.check_affinity, "each on its nearest", _has_rdma),
    HostCheck("port state", lambda placement: placement.outages, "every port is up", _has_nics, only="job"),
    HostCheck("port rate and width", hardware.check_rates, "none under its expected rate", _has_nics),
    HostCheck("PCIe", hardware.check_pcie, _FULL_PCIE, _has_pci, only="job"),
    HostCheck("PCIe", hardware.check_node_pcie, _FULL_PCIE, _node_has_pci, only="node"),
    HostCheck("NICs in loopback", load.check_loopback, load.nic_rates, only="node"),
    HostCheck("GPUs to host memory", load.check_gpu_copies, load.gpu_rates, only="node"),
    HostCheck("GPUDirect", hardware.check_gpudirect, _SUPPORTED, _has_rdma, harmless=("far-gpu",)),
    HostCheck("ACS", gpudirect.check_acs, "off between each GPU and its NIC", _has_switches),
    HostCheck("IOMMU", gpudirect.check_iommu, "it translates for no GPU or NIC", _has_peer_paths),
    HostCheck("relaxed ordering", gpudirect.check_relaxed_ordering),
    HostCheck("MTU", ethernet.check_mtu, "none under its peers'", _has_mtus),
    HostCheck("GIDs", ethernet.check_gids, "each rail has a routable one", _has_gids),
    HostCheck("ARP", ethernet.check_arp, "each rail answers for itself", _has_mtus),
    HostCheck("bonds", ethernet.check_bonds),
    HostCheck("NVLinks", gpu.check_nvlinks, "as many up as on like GPUs", _gpus_tell("nvlinks")),
    HostCheck("NVLink fabric", gpu.check_fabric, "every GPU has joined", _gpus_tell("fabric")),
    HostCheck("NVLink cliques", gpu.check_cliques, "one in each domain", _gpus_tell("clique"), only="job"),
    HostCheck("IMEX", gpu.check_imex),
    HostCheck("GPU memory", gpu.check_memory, "no uncorrected errors", _gpus_tell("uncorrected")),
    HostCheck("GPU clocks", gpu.check_clocks, "none is throttled", _gpus_tell("slowdown")),
    HostCheck("locked memory", launch.check_memlock, "no low limit", _has_rdma, only="job"),
    HostCheck("drivers and firmware", launch.check_versions, _SAME, _has_peers, only="job"),
    HostCheck("NCCL settings", launch.check_settings, _SAME, _has_nccl_peers, only="job"),
]
"""In the order of their rows."""
