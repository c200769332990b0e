"""What one rank knows of a round's path: whether the traffic kept to it, or why the group failed.

The evidence is the NICs' state and byte counters, the transport's error, and NCCL's log.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

from topodiag.journal.records import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.nccl_log import (
    BOOTSTRAP,
    Explanation,
    NcclLog,
    count_queue_pairs,
    explain_failure,
    parse_nccl_log,
    quote_attentions,
)
from topodiag.probe.path_check import (
    check_collective_path,
    check_mpi_path,
    check_own_rail,
    check_path,
    fell_back,
    lost_rdma,
)
from topodiag.probe.telemetry import find_port_down, read_traffic
from topodiag.schedule.collectives import COLLECTIVE
from topodiag.schedule.rounds import LOCAL, SITE
from topodiag.topology.model import RootCause
from topodiag.transport.protocol import Member, SoftwareError, TransferError, TransferTimeout
from topodiag.transport.verbs.objects import SetupError

SOFTWARE_KIND = "software"
"""The kind of notice that says why a transfer is no evidence about the network."""
_READ_THE_LOG = "The run folder's nccl.log has NCCL's log of the first such failure."


class Cause(IntEnum):
    """What a member's evidence points to. In a group, the highest takes precedence."""

    SILENCE = 0
    """A wait that ran out, which is how a dead path mostly looks."""
    LIKELY_SOFTWARE = 1
    """An error that nothing explains. It may only follow from another member's."""
    LOST_PACKETS = 2
    SOFTWARE = 3
    PORT_DOWN = 4


@dataclass(frozen=True)
class Teardown:
    """What a rank knows of a round's connections once they are gone."""

    broken: bool
    path: str | None = None
    notices: tuple[Notice, ...] = ()
    warning: str | None = None
    """NCCL's own words for a failure."""
    log: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    """Those that NCCL says it read, under a variant."""
    nics: tuple[str, ...] = ()
    """Those that NCCL says it used, where it was free to choose."""
    queue_pairs: int = 0
    """How many connections the last transfer was spread over, in each direction; 0 if unknown."""
    cause: int = int(Cause.SILENCE)
    reason: Notice | None = None
    """What to tell the user, if `cause` takes precedence in the group."""


class PathEvidence:
    """The NICs' counters as a round began, and what has become of its transfers."""

    def __init__(self, binding: Binding, member: Member) -> None:
        self._binding, self._member = binding, member
        self._on_the_rail = not member.same_host and member.profile != LOCAL
        self._before = read_traffic(binding)
        self._port_down: Notice | None = None
        self.moved_bytes = 0
        self.last_size_bytes = 0
        self.error: TransferError | None = None

    def port_is_down(self) -> bool:
        """Tell whether the round needs a port that is down, or has been seen down."""
        if self._on_the_rail and not self._binding.host_devices:  # MPI may take another
            self._port_down = self._port_down or find_port_down(self._binding)
        return self._port_down is not None

    def check(self, failed: bool, text: str | None, send_log: bool) -> Teardown:
        """Say why the group failed, or else check its path, from the counters and from NCCL's log."""
        log = None if text is None else parse_nccl_log(text)
        teardown = self._explain(log) if failed else self._check_path(log)
        strayed = any(notice.level == "incomplete" for notice in teardown.notices)
        if (failed or strayed) and self.port_is_down():
            # Advice on settings would mislead: NCCL only went round the port.
            notices = tuple(replace(notice, action="Its port is down.") for notice in teardown.notices)
            teardown = replace(teardown, notices=notices, cause=int(Cause.PORT_DOWN), reason=self._port_down)
        if log and (notes := quote_attentions(log.attentions, self._binding.host)):
            teardown = replace(teardown, notices=(*teardown.notices, *notes))
        return replace(teardown, log=text) if text and send_log else teardown

    def _explain(self, log: NcclLog | None) -> Teardown:
        binding = self._binding if self._on_the_rail else replace(self._binding, nic_kind="none")
        said = explain_failure(log.warnings if log else (), over_sockets=binding.nic_kind == "ethernet")
        cause, reason = find_cause(binding, self.error, log, said)
        return Teardown(True, warning=said.words if said else None, cause=int(cause), reason=reason)

    def _check_path(self, log: NcclLog | None) -> Teardown:
        binding, member = self._binding, self._member
        if log is None and (member.same_host or (member.op == COLLECTIVE and not binding.host_devices)):
            return Teardown(False)
        if log and member.op == COLLECTIVE and member.profile != SITE:
            return Teardown(False, variables={"NCCL_NET": log.network or "", **log.variables})
        counted = self._before, read_traffic(binding)
        if log and member.op == COLLECTIVE:
            notices = (
                [] if member.same_host and binding.shares_gpu else [*check_collective_path(binding, log)]
            )
            if member.one_rail and not any(notice.level == "incomplete" for notice in notices):
                for port in (binding, *binding.other_planes):
                    notices += check_own_rail(
                        port, log, *counted, self.moved_bytes // (1 + len(binding.other_planes))
                    )
            return Teardown(False, notices=tuple(notices))
        moved = self.moved_bytes * member.sends, self.moved_bytes * member.receives
        if binding.host_devices:
            return Teardown(False, notices=tuple(check_mpi_path(binding, *counted, *moved)))
        if log is None and binding.nic_kind == "rdma":  # a queue pair of our own cannot leave its port
            return Teardown(
                False, "RDMA", queue_pairs=binding.verbs_queue_pairs(member.source_port is not None)
            )
        path, notices = check_path(binding, member.profile, log, *counted, *moved)
        nics = {nic for c in log.connections for nic in c.nics} if log and member.profile == SITE else ()
        queue_pairs = count_queue_pairs(log, self.last_size_bytes) if log else 0
        return Teardown(False, path, tuple(notices), nics=tuple(sorted(nics)), queue_pairs=queue_pairs)


def find_cause(
    binding: Binding, error: TransferError | None, log: NcclLog | None, said: Explanation | None
) -> tuple[Cause, Notice | None]:
    """Weigh this rank's error and NCCL's log. A cause in software comes with its notice."""
    label = binding.label
    quoted = f' NCCL said: "{said.words}"' if said else ""
    if isinstance(error, SoftwareError):
        cause = error.cause if isinstance(error, SetupError) else None
        return Cause.SOFTWARE, software_notice(label, f"{error}.{quoted}", error.fix or _READ_THE_LOG, cause)
    if log is None:  # sockets, verbs and MPI have no other way to fail than by their path
        return Cause.SILENCE, None
    if lost_rdma(binding, log):
        return Cause.SOFTWARE, fell_back(label, efa=binding.nic_kind == "efa")
    if said and said.lost_packets:
        return Cause.LOST_PACKETS, None
    if said and said.fix:
        what = f"NCCL failed.{quoted} {said.meaning}".rstrip()
        return Cause.SOFTWARE, software_notice(label, what, said.fix, said.cause)
    if error is None:
        return Cause.SILENCE, None
    if not isinstance(error, TransferTimeout):
        return Cause.LIKELY_SOFTWARE, software_notice(label, f"{error}.{quoted}", _READ_THE_LOG)
    if binding.avoids_sockets and not log.connections:
        # NCCL logs each connection before it first uses it, so the rail was never tried.
        what = f"NCCL's ranks did not find each other ({error}).{quoted}"
        return Cause.LIKELY_SOFTWARE, software_notice(label, what, BOOTSTRAP)
    return Cause.SILENCE, None


def software_notice(label: str, what: str, fix: str, cause: RootCause | None = None) -> Notice:
    """Return the notice that an endpoint's transfer failed for a reason that is not the network's."""
    how = "in software, which says nothing of the network"
    if cause in ("mtu", "gid"):
        how = "because of a setting, so no cable is blamed"
    message = f"A transfer of {label} failed {how}: {what}"
    return Notice("incomplete", SOFTWARE_KIND, label, message.removesuffix(".") + ".", fix, cause=cause)
