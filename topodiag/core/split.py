"""A slow endpoint's path, measured leg by leg, and the cause that the figures point to.

    GPU ──PCIe── host memory ──PCIe── NIC ──cable── switch

A leg is *cleared* if it carried clearly more than the endpoint did, and it *limits* if it ran as slowly as
the endpoint while the same leg of a healthy partner did not. Anything between tells nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from topodiag.core.causes import Clue
from topodiag.topology.model import RootCause

_CLEARLY = 1.2
"""Two measurements of one bottleneck, made in different ways, can differ by nearly this factor."""
_ALIKE = 0.9
_LEAST_EFFICIENCY, _BEST_EFFICIENCY = 0.6, 0.9
"""The share of a PCIe link's rate that is left for data."""
_TRY_WITHOUT = (
    "Run `topodiag preflight --node` there as root, which reads ACS and the IOMMU, and check that "
    "`nvidia-smi topo -m` shows the GPU and the NIC behind one switch."
)
_RAISE_MTU = "Give the switch ports on its path an MTU no lower than the hosts'."


@dataclass(frozen=True)
class LoadedLink:
    """A PCIe link, read while data crossed it."""

    bus_id: str
    gt_per_s: float
    lanes: int
    max_gt_per_s: float
    max_lanes: int
    gbytes_per_s: float
    """What it can carry as it is."""

    @property
    def is_reduced(self) -> bool:
        """Tell whether it ran under its maximum."""
        return self.lanes < self.max_lanes or self.gt_per_s < self.max_gt_per_s


@dataclass(frozen=True)
class Leg:
    """One measurement. If it failed, it has only a `problem`."""

    gbytes_per_s: float | None = None
    links: tuple[LoadedLink, ...] = ()
    """The device's own, and those above it that were reduced."""
    slowdown: str | None = None
    """Why a GPU's hardware had cut its clocks."""
    problem: str | None = None
    control_gbytes_per_s: float | None = None
    """The same leg of a healthy partner, at the same time."""


@dataclass(frozen=True)
class Packets:
    """Datagrams of two sizes that could not be fragmented, in the direction that lost more."""

    small_bytes: int
    full_bytes: int
    small_share: float
    """The share that arrived."""
    full_share: float
    came_by: str | None = None
    """The interface by which those for this endpoint arrived, if it is not the endpoint's own."""


@dataclass(frozen=True)
class Split:
    """All that was measured of one slow endpoint. A leg that its transport does not have is None."""

    endpoint: int
    slow_gbytes_per_s: float
    """Its best flow, in its worse direction."""
    usual_gbytes_per_s: float
    partner: int | None = None
    loopback: Leg | None = None
    gpu_copy: Leg | None = None
    host_pair: Leg | None = None
    """To or from the partner, from host buffers."""
    pair_is_its_own: bool = False
    """Nothing but this endpoint's link can have slowed `host_pair`: neither the partner nor an uplink."""
    packets: Packets | None = None
    gpudirect: bool = True
    """False where the slow flows passed through host memory."""

    def clears(self, leg: Leg | None) -> bool:
        """Tell whether a leg carried too much to be what held the endpoint back."""
        if not leg or not leg.gbytes_per_s:
            return False
        midway = (self.slow_gbytes_per_s + self.usual_gbytes_per_s) / 2
        like_control = _ALIKE * (leg.control_gbytes_per_s or float("inf"))
        return leg.gbytes_per_s >= min(midway, max(like_control, _CLEARLY * self.slow_gbytes_per_s))

    def is_as_slow(self, leg: Leg | None) -> bool:
        """Tell whether a leg ran at about the endpoint's rate."""
        rate, slow = (leg and leg.gbytes_per_s) or 0, self.slow_gbytes_per_s
        return _LEAST_EFFICIENCY * slow < rate <= _CLEARLY * slow and not self.clears(leg)

    def is_limited_by(self, leg: Leg | None) -> bool:
        """Tell whether a leg was as slow as the endpoint, and clearly slower than the partner's."""
        control = (leg and leg.control_gbytes_per_s) or 0
        return bool(leg and self.is_as_slow(leg) and _CLEARLY * (leg.gbytes_per_s or 0) < control)


def cause_of(split: Split) -> RootCause | None:
    """Return what the figures point to; None if they do not tell."""
    nic, gpu, pair = split.loopback, split.gpu_copy, split.host_pair
    if split.packets and split.packets.came_by:
        return "arp"
    if _loses_full_packets(split):
        return "mtu"
    if any(_narrow_links(split)):
        return "pcie"
    if split.is_limited_by(nic) and split.is_limited_by(gpu):
        return None  # it is something that they share, such as the way to host memory
    if split.clears(pair):
        if gpu and split.is_limited_by(gpu):
            return "gpu" if gpu.slowdown else "pcie"
        return "gpudirect" if split.gpudirect and split.clears(gpu) else None
    if split.is_limited_by(nic):
        # A reduced link that only host buffers cross would slow the loopback of a healthy NIC.
        return None if nic and any(link.is_reduced for link in nic.links) else "nic"
    return "cable" if split.clears(nic) and split.pair_is_its_own and split.is_as_slow(pair) else None


def _loses_full_packets(split: Split) -> bool:
    """A dirty cable loses long packets more often too, but never all of them and no short one."""
    return bool(split.packets and split.packets.small_share == 1 and not split.packets.full_share)


def _narrow_links(split: Split) -> Iterator[tuple[str, LoadedLink]]:
    """Yield the reduced links whose rate is the endpoint's, each after its owner.

    Traffic between a GPU and its NIC turns round below a link that lies above both.
    """
    nic, gpu = (set(leg.links if leg else ()) for leg in (split.loopback, split.gpu_copy))
    for owner, links in (("NIC", nic - gpu), ("GPU", gpu - nic)):
        for link in sorted(links, key=lambda link: link.bus_id):
            fits = _LEAST_EFFICIENCY <= split.slow_gbytes_per_s / link.gbytes_per_s <= 1
            if link.is_reduced and fits and _BEST_EFFICIENCY * link.gbytes_per_s < split.usual_gbytes_per_s:
                yield owner, link


def clue_of(split: Split) -> Clue | None:
    """Return the cause with its figures in words; None if there is neither."""
    cause, seen = cause_of(split), " ".join(_sentences(split))
    action = {"mtu": _RAISE_MTU, "gpudirect": _TRY_WITHOUT}.get(cause or "", "")
    if cause == "pcie":
        owner = next((owner for owner, _ in _narrow_links(split)), "GPU")
        action = f"Reseat the {owner} or its riser, check the slot's BIOS settings, and see `lspci -vv`."
    elif not cause and split.gpudirect and split.clears(split.host_pair):
        action = _TRY_WITHOUT
    return Clue(cause, seen, action, (split.endpoint,), proven=True) if seen else None


def _sentences(split: Split) -> Iterator[str]:
    if split.packets and split.packets.came_by:
        yield f"Packets for its address arrived by {split.packets.came_by}, which is another interface."
        return
    if (packets := split.packets) and _loses_full_packets(split):
        yield f"Every packet of {packets.small_bytes} bytes arrived, and none of {packets.full_bytes}."
        return
    for owner, link in _narrow_links(split):
        yield (
            f"Under load, the PCIe link at {link.bus_id}, on the way to the {owner}, ran at "
            f"{link.gt_per_s:g} GT/s x{link.lanes}, not {link.max_gt_per_s:g} GT/s x{link.max_lanes}."
        )
    legs = {"the NIC in loopback": split.loopback}
    if split.gpu_copy:  # or else the slow flows were themselves between host buffers
        legs |= {"the GPU against host memory": split.gpu_copy, "a pair from host buffers": split.host_pair}
    figures = [
        f"{name} {leg.gbytes_per_s:.3g} GB/s"
        + (f" (a healthy one {leg.control_gbytes_per_s:.3g})" if leg.control_gbytes_per_s else "")
        for name, leg in legs.items()
        if leg and leg.gbytes_per_s
    ]
    if figures:
        yield f"Measured apart: {'; '.join(figures)}."
    if split.gpu_copy and split.gpu_copy.slowdown:
        yield f"The GPU was throttled: {split.gpu_copy.slowdown}."
