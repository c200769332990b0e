"""Judge a GPU's PCIe link. An idle GPU slows it to save power, so its rank reads it again under load."""

from topodiag.journal.notice import Level, Notice
from topodiag.probe.hardware.gpus import Gpu, read_gpu_link
from topodiag.probe.hardware.pci import Link, link_gbytes_per_s
from topodiag.probe.placement.binding import Binding

RESEAT_CARD = "Reseat the card or its riser, check the slot's BIOS settings, and see lspci -vv."
_ENOUGH_OF_A_PORT = 0.9
_FEWEST_READINGS = 3
"""In a row. A link takes a moment to train up."""


def starves(gt_per_s: float, lanes: int, gbytes_per_s: float | None) -> bool:
    """Tell whether a PCIe link is too slow to fill a port of this rate."""
    return link_gbytes_per_s(gt_per_s, lanes) < _ENOUGH_OF_A_PORT * (gbytes_per_s or 0)


def describe_link(link: Link, owner: str) -> str:
    """Return a sentence on a link that runs under its maximum."""
    return (
        f"The PCIe link of {owner} runs at {link.gt_per_s:g} GT/s x{link.lanes}, "
        f"not {link.max_gt_per_s:g} GT/s x{link.max_lanes}."
    )


def judge_gpu_link(gpu: Gpu, gbytes_per_s: float | None) -> Level | None:
    """Return how grave the link is for a port of this rate; None if it is healthy, or only saves power."""
    if not (link := gpu.pci.link):
        return None
    gt_per_s = link.max_gt_per_s if gpu.saves_power else link.gt_per_s
    too_slow = starves(gt_per_s, link.lanes, gbytes_per_s)
    if link.lanes < link.max_lanes or (link.slot_known and gt_per_s < link.max_gt_per_s):
        return "fail" if too_slow and not gpu.asleep else "warn"
    # In a virtual machine the slot may be an older one, which matters only if it holds the port back.
    return "warn" if too_slow and gt_per_s < link.max_gt_per_s else None


class LoadedGpuLink:
    """The link of a rank's GPU, as it is straight after each load."""

    def __init__(self, binding: Binding, at_start: Gpu | None) -> None:
        """`at_start` is the GPU as preflight saw it; None for a transport that uses none."""
        self._binding, self._at_start = binding, at_start
        self._reduced: list[Link] = []
        """The latest readings, since the last one at full speed and width."""

    def read(self) -> None:
        """Take a reading. The GPU must have just been working."""
        if self._at_start and (link := read_gpu_link(self._at_start)):
            self._reduced = [*self._reduced, link][-_FEWEST_READINGS:] if link.is_reduced else []

    def notices(self) -> tuple[Notice, ...]:
        """Return the fault that the latest readings agree on, unless preflight has reported it."""
        if not self._at_start or len(self._reduced) < _FEWEST_READINGS:
            return ()
        link = max(self._reduced, key=lambda link: link_gbytes_per_s(link.gt_per_s, link.lanes))
        loaded = Gpu(self._at_start.pci._replace(link=link), busy=True)
        level = judge_gpu_link(loaded, self._binding.gbytes_per_s)
        if level is None or judge_gpu_link(self._at_start, self._binding.gbytes_per_s) in (level, "fail"):
            return ()
        message = describe_link(link, f"GPU {link.bus_id}, under load,")
        return (Notice(level, "degraded", self._binding.label, message, RESEAT_CARD),)
