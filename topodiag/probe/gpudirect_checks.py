"""Host checks of what slows or stops GPUDirect RDMA where it is there: ACS, the IOMMU, relaxed ordering."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from topodiag.hostrange import abridge, abridge_set
from topodiag.journal.records import Notice
from topodiag.probe.inventory import Inventory
from topodiag.probe.notices import clue, fold_endpoints, fold_hosts
from topodiag.probe.place import Placement
from topodiag.probe.sysfs import SAME_NUMA_NODE, Pci, distance
from topodiag.topology.model import Endpoint

_CONNECTX_8 = "15b3:1023"
"""With Data Direct it needs the IOMMU, and ACS on some ports, as NVIDIA's `rdma_topo` sets them."""
_PASS_THROUGH = "Boot with `iommu=pt`, or turn the IOMMU off in the BIOS."
_RELAXED = "NCCL_IB_PCI_RELAXED_ORDERING"


class PeerPath(NamedTuple):
    """A GPU and a NIC that read and write each other's memory."""

    endpoint: Endpoint
    gpu: Pci
    nic: Pci
    inventory: Inventory
    needs_isolation: bool
    """ACS and the IOMMU are meant to be on: in a virtual machine, or for Data Direct."""

    @property
    def bridges(self) -> list[str]:
        """Return the bridges between the two, if they meet in a PCIe switch."""
        near = distance(self.gpu, self.nic) < SAME_NUMA_NODE
        return sorted(set(self.gpu.above) ^ set(self.nic.above)) if near else []


def peer_paths(placement: Placement) -> list[PeerPath]:
    """Return the paths over which this job would use GPUDirect RDMA."""
    return [
        PeerPath(port.endpoint, gpu.pci, nic.pci, inventory, inventory.virtual or nic.model == _CONNECTX_8)
        for binding, (port, gpu, inventory, _) in zip(placement.bindings, placement.active_ranks, strict=True)
        if gpu and placement.uses_rails and binding.avoids_sockets and binding.gpudirect is not False
        for nic in port.nics
        if nic.pci
    ]


def check_acs(placement: Placement) -> Iterator[Notice]:
    """Find the switch ports between a GPU and its NIC that send their traffic by way of the CPU."""
    redirected: dict[Endpoint, dict[str, None]] = defaultdict(dict)
    unread, virtual, meant = [], [], []
    for path in peer_paths(placement):
        acs = path.inventory.acs
        if path.inventory.virtual:
            virtual += [path.endpoint.node] if path.bridges else []
        elif not (bridges := [bridge for bridge in path.bridges if acs.get(bridge)]):
            unread += [path.endpoint.node] if any(bridge not in acs for bridge in path.bridges) else []
        elif path.needs_isolation:
            meant.append(path.endpoint)
        else:
            redirected[path.endpoint] |= dict.fromkeys(bridges)
    yield from fold_endpoints(_acs_faults(redirected), placement)
    if meant:
        message = "ACS is on between the GPU and its ConnectX-8, where only some ports should have it."
        yield clue(placement, meant, "acs", message, "Run `rdma_topo check`.")
    if unread:
        message = f"ACS is unread on {abridge_set(unread)}: it needs root."
        action = "Run `topodiag preflight --node` there as root, or look for ReqRedir+ in `sudo lspci -vvv`."
        yield Notice("note", "unknown", "", message, action)
    if virtual:
        message = f"ACS is unread on {abridge_set(virtual)}: a virtual machine does not see the real bridges."
        yield Notice("note", "unknown", "", message)


def _acs_faults(redirected: dict[Endpoint, dict[str, None]]) -> Iterator[Notice]:
    of_host: dict[str, dict[str, None]] = defaultdict(dict)
    for endpoint, bridges in redirected.items():
        of_host[endpoint.node] |= bridges
    for endpoint, bridges in redirected.items():
        message = f"ACS is on at {abridge(bridges)}, between {endpoint.rail} and its GPU, "
        message += "so their traffic goes by way of the CPU."
        action = "Turn ACS off in the BIOS or, until the next boot, with "
        action += f"`for b in {' '.join(of_host[endpoint.node])}; do setpci -s $b ECAP_ACS+0x6.w=0; done`."
        yield Notice("warn", "setting", endpoint.label, message, action, cause="acs")


def check_iommu(placement: Placement) -> Iterator[Notice]:
    """Find the hosts whose IOMMU translates the addresses of a GPU or of its NIC."""
    faults, suspects = {}, []
    for path in peer_paths(placement):
        translated = [pci.bus_id for pci in (path.gpu, path.nic) if pci.bus_id in path.inventory.translated]
        if not translated or path.needs_isolation:
            continue
        host = path.endpoint.node
        if not path.bridges:  # their traffic passes the CPU anyway, and Grace is built for that
            suspects.append(path.endpoint)
        elif host not in faults:
            message = f"On {host}, the IOMMU translates addresses for {abridge(translated)}, "
            message += "which GPUDirect RDMA does not support."
            faults[host] = Notice("warn", "setting", host, message, _PASS_THROUGH, cause="iommu")
    yield from fold_hosts(faults, placement)
    if suspects:
        message = "The IOMMU translates the addresses of its GPU or NIC."
        yield clue(placement, suspects, "iommu", message, _PASS_THROUGH)


def check_relaxed_ordering(placement: Placement) -> Iterator[Notice]:
    """Find the hosts where the site has turned off PCIe's relaxed ordering."""
    if off := [
        a.port.endpoint for a in placement.rdma_ranks if a.inventory.nccl_settings.get(_RELAXED) == "0"
    ]:
        message = f"{_RELAXED} is 0 on {abridge_set(endpoint.node for endpoint in off)}, "
        message += "which slows RDMA on many hosts, and most in virtual machines."
        endpoints = tuple(sorted({placement.topology.index[endpoint.label] for endpoint in off}))
        action = f"Set `{_RELAXED}=2`."
        yield Notice("note", "relaxed-ordering", "", message, action, endpoints=endpoints, cause="software")
