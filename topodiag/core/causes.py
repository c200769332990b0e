"""Why a part is faulty: the table of causes, and the evidence that points to one.

A finding says where a fault lies. Each source that can tell why does so in one of two ways:

- It sets `cause` on a finding, or on a notice of the level `warn` or `fail`, that it makes itself.
- It gives a `Clue`, which decides nothing alone. In the journal that is a `note` of the kind `CLUE`.

`analysis/attribution.py` joins both to the slow traffic that they explain.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from topodiag.topology.model import RootCause

CLUE = "clue"
"""The kind of a note that is shown only with a finding at its target."""
TEST_SETTING = "test-setting"
"""The kind of a note that the slow measurements were made otherwise than the fast ones, or made wrongly."""
_HEADER_BYTES = 82
"""For each packet of RoCE v2 over IPv4, with Ethernet's preamble and gap. InfiniBand's are smaller."""
_AT_A_HIGHER_PACKET_RATE = 0.8
"""An allowance for what a NIC loses beyond the headers."""


class Cause(NamedTuple):
    """What holds for every finding with one cause."""

    name: str
    """As it reads after `Cause:`."""
    fix: str
    """What to do, unless the evidence brings a more exact step."""
    reach: Literal["link", "host", "fabric"] = "host"
    """What it can slow: one link; any number of hosts' own NICs; or also the traffic between switches."""
    only_slows: bool = False
    """It stops no transfer."""
    is_also_a_symptom: bool = False
    """Any slow part brings it about nearby."""
    is_bounded: bool = False
    """Its cost can be worked out, so the `ratio` of a notice with this cause is a clue's `least_ratio`."""


CAUSES: dict[RootCause, Cause] = {
    "cable": Cause(
        "the cable or its transceivers",
        "Clean and reseat the cable at both ends; if that does not cure it, replace it and its transceivers.",
        reach="link",
    ),
    "nic": Cause(
        "the NIC",
        "Compare its firmware and `mlxconfig` settings with its peers', and reset it; then replace the NIC.",
    ),
    "pcie": Cause(
        "a PCIe link",
        "Reseat the card or its riser, check the slot's BIOS settings, and see `lspci -vv`.",
        only_slows=True,
    ),
    "acs": Cause(
        "PCIe ACS or the IOMMU",
        "Turn ACS off between GPU and NIC, in the BIOS or with `setpci`; in a VM, turn ATS on.",
    ),
    "iommu": Cause("the IOMMU", "Boot with `iommu=pt`, or turn the IOMMU off."),
    "gpudirect": Cause(
        "GPUDirect RDMA", "Load `nvidia-peermem`, or use the open driver, which has dma-buf.", only_slows=True
    ),
    "mtu": Cause(
        "the MTU",
        "Give the NIC the MTU of its peers and switches: `ip link set IF mtu 9000`.",
        reach="fabric",
        is_bounded=True,
    ),
    "gid": Cause(
        "the GID index",
        "Choose the RoCE v2 index with a routable address, which `show_gids` lists, or unset "
        "`NCCL_IB_GID_INDEX`.",
        reach="fabric",
    ),
    "arp": Cause(
        "ARP between rails of one subnet",
        "Set `arp_ignore=1` and `arp_announce=2`, and give each rail a routing table.",
    ),
    "congestion": Cause(
        "congestion or flow control",
        "Check PFC and ECN on the NICs and the switches, and that the traffic class is the lossless one.",
        reach="fabric",
        is_also_a_symptom=True,
    ),
    "nvlink": Cause("NVLink", "Check `nvidia-smi nvlink -s` and the fabric manager's log."),
    "gpu": Cause("the GPU", "Check `nvidia-smi -q`, and dmesg for an Xid."),
    "software": Cause(
        "software or a setting", "Give it the versions and settings of its healthy peers.", reach="fabric"
    ),
}


@dataclass(frozen=True)
class Clue:
    """Something seen that would explain a fault, if there is one where it was seen."""

    cause: RootCause | None
    """None where it only narrows the search, as a test does that clears the NIC."""
    seen: str
    """One sentence, with the values."""
    action: str = ""
    """The fix, or without a cause the next test. By default, the cause's row of `CAUSES` has it."""
    endpoints: tuple[int, ...] = ()
    """All that it was seen on, as indices into the topology. It explains nothing if most are healthy."""
    cables: tuple[int, ...] = ()
    """In place of `endpoints`, for what was seen between switches."""
    proven: bool = False
    """A measurement or an error showed the cause at work. It takes precedence over a suspect setting."""
    of_lost_transfers: bool = False
    """It tells why transfers never finished, and nothing of slow ones. A notice says so by a `ratio` of 0."""
    of_the_test: bool = False
    """The way of measuring may be all that is wrong, so no part is confirmed to be faulty."""
    least_ratio: float | None = None
    """The least share of the bandwidth that it leaves, in both directions alike; None if it may cost any.

    1 is for what slows nothing, but may stop a transfer. Of a loss that it cannot account for, it is only
    evidence.
    """


def payload_share(mtu_bytes: int) -> float:
    """Return what RDMA's headers leave of the line rate."""
    return mtu_bytes / (mtu_bytes + _HEADER_BYTES)


def least_ratio_of_mtu(packet_bytes: int, usual_bytes: int, rdma: bool = True) -> float:
    """Return the `least_ratio` of packets of an unusual size. Sockets may spend a CPU's time on each."""
    if packet_bytes >= usual_bytes:
        return 1.0
    if not rdma:
        return packet_bytes / usual_bytes
    return _AT_A_HIGHER_PACKET_RATE * payload_share(packet_bytes) / payload_share(usual_bytes)
