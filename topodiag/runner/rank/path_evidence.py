"""Gather what a rank knows of a round's path: the NICs' state and byte counters, and NCCL's log."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from topodiag.journal.notice import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.checks.path_check import check_path
from topodiag.probe.checks.path_check_unpinned import check_collective_path, check_mpi_path, check_own_rail
from topodiag.probe.nccl.errors import explain_failure, quote_attentions
from topodiag.probe.nccl.log import NcclLog, parse_nccl_log
from topodiag.probe.nccl.queue_pairs import count_queue_pairs
from topodiag.probe.telemetry import find_port_down, read_traffic
from topodiag.runner.rank.failure_cause import Cause, find_cause
from topodiag.schedule.cases import COLLECTIVE
from topodiag.schedule.rounds import LOCAL, SITE
from topodiag.transport.protocol import Member, TransferError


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
    """How many connections NCCL spread the last transfer over, in each direction; 0 if unknown."""
    cause: int = int(Cause.SILENCE)
    reason: Notice | None = None
    """What to tell the user, if `cause` is the one that stands in the group."""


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
        path, notices = check_path(binding, member.profile, log, *counted, *moved)
        nics = {nic for c in log.connections for nic in c.nics} if log and member.profile == SITE else ()
        queue_pairs = count_queue_pairs(log, self.last_size_bytes) if log else 0
        return Teardown(False, path, tuple(notices), nics=tuple(sorted(nics)), queue_pairs=queue_pairs)
