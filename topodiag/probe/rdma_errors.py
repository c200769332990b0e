"""What a failed RDMA work completion points to, whichever program reports its status."""

from typing import NamedTuple

from topodiag.topology.model import RootCause

RETRY_EXCEEDED = 12
_ACCESS = (
    "Check that ACS and the IOMMU are off between GPU and NIC (`sudo lspci -vvv | grep ACSCtl`); "
    "NCCL_NET_GDR_LEVEL=LOC shows if it is that."
)
_HOST_ACCESS = "Look in both hosts' dmesg for faults of the IOMMU (DMAR or AMD-Vi), and for the NIC's errors."
_LENGTH = (
    "Give both ends the same MTU (`ibv_devinfo` shows `active_mtu`), and the same versions and settings."
)
_STATUSES = {  # of libibverbs' enum ibv_wc_status
    1: "a length error: a packet was not of the size that its receiver expected",
    4: "a protection error: the NIC could not reach its own host's buffer",
    9: "an invalid request: the far NIC refused a packet's size or kind",
    10: "an access error: the far NIC refused access to its buffer",
    11: "an operation error: the far NIC could not reach its buffer",
}


class Explanation(NamedTuple):
    """A program's own words for a failure, and what they point to."""

    words: str
    fix: str | None = None
    """For a fault of software that we know."""
    lost_packets: bool = False
    cause: RootCause | None = None
    meaning: str = ""
    """A sentence that says what the words mean, where they are only a number."""


def explain_status(status: int, words: str = "", on_gpu: bool = False) -> Explanation:
    """Explain an `ibv_wc_status`. `on_gpu` says that the buffers may be in GPU memory."""
    words = words or f"a completion with status {status}"
    if status not in _STATUSES:
        return Explanation(words, lost_packets=status == RETRY_EXCEEDED)
    meaning = f"Status {status} is {_STATUSES[status]}."
    if status in (1, 9):
        return Explanation(words, _LENGTH, cause="mtu" if status == 1 else None, meaning=meaning)
    if not on_gpu:
        return Explanation(words, _HOST_ACCESS, meaning=meaning)
    # A peer that has freed its buffer, as one does that ends, also gives status 10.
    return Explanation(words, _ACCESS, cause=None if status == 10 else "acs", meaning=meaning)
