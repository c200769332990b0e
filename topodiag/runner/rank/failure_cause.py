"""One rank's view of why its group failed: a port, the path, or software."""

from enum import IntEnum

from topodiag.journal.notice import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.checks.path_check import fell_back, lost_rdma
from topodiag.probe.nccl.errors import BOOTSTRAP, Explanation
from topodiag.probe.nccl.log import NcclLog
from topodiag.transport.protocol import SoftwareError, TransferError, TransferTimeout

SOFTWARE_KIND = "software"
"""The kind of notice that says why a transfer is no evidence about the network."""
_READ_THE_LOG = "The run folder's nccl.log has NCCL's log of the first such failure."


class Cause(IntEnum):
    """What a member's evidence points to. In a group, the highest stands."""

    SILENCE = 0
    """A wait that ran out, which is how a dead path mostly looks."""
    LIKELY_SOFTWARE = 1
    """An error that nothing explains. It may only follow from another member's."""
    LOST_PACKETS = 2
    SOFTWARE = 3
    PORT_DOWN = 4


def find_cause(
    binding: Binding, error: TransferError | None, log: NcclLog | None, said: Explanation | None
) -> tuple[Cause, Notice | None]:
    """Weigh this rank's error and NCCL's log. A cause in software comes with its notice."""
    label = binding.label
    quoted = f' NCCL said: "{said.words}"' if said else ""
    if isinstance(error, SoftwareError):
        return Cause.SOFTWARE, software_notice(label, f"{error}.{quoted}", error.fix or _READ_THE_LOG)
    if log is None:  # sockets and MPI have no other way to fail than by their path
        return Cause.SILENCE, None
    if lost_rdma(binding, log):
        return Cause.SOFTWARE, fell_back(label, efa=binding.nic_kind == "efa")
    if said and said.lost_packets:
        return Cause.LOST_PACKETS, None
    if said and said.fix:
        return Cause.SOFTWARE, software_notice(label, f"NCCL failed.{quoted}", said.fix)
    if error is None:
        return Cause.SILENCE, None
    if not isinstance(error, TransferTimeout):
        return Cause.LIKELY_SOFTWARE, software_notice(label, f"{error}.{quoted}", _READ_THE_LOG)
    if binding.avoids_sockets and not log.connections:
        # NCCL logs each connection before it first uses it, so the rail was never tried.
        what = f"NCCL's ranks did not find each other ({error}).{quoted}"
        return Cause.LIKELY_SOFTWARE, software_notice(label, what, BOOTSTRAP)
    return Cause.SILENCE, None


def software_notice(label: str, what: str, fix: str) -> Notice:
    """Return the notice that an endpoint's transfer failed for a reason that is not the network's."""
    message = f"A transfer of {label} failed in software, which says nothing of the network: {what}"
    return Notice("incomplete", SOFTWARE_KIND, label, message.removesuffix(".") + ".", fix)
