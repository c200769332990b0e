"""Watch one rank's round from its first byte to its last, to say which path it took."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from topodiag.journal.notice import Notice
from topodiag.probe.counters import read_traffic
from topodiag.probe.nccl_log import parse_nccl_log
from topodiag.probe.path_proof import prove_path
from topodiag.probe.seat import Seat
from topodiag.probe.unpinned_proof import check_collective_path, check_mpi_path
from topodiag.schedule.cases import COLLECTIVE
from topodiag.schedule.rounds import SITE
from topodiag.transport.protocol import Part


@dataclass(frozen=True)
class Parting:
    """What a rank knows of a round's connections once they are gone."""

    broken: bool
    path: str | None = None
    notices: tuple[Notice, ...] = ()
    warning: str | None = None
    """NCCL's last warning."""
    log: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    """Those that NCCL says it read, under a variant."""


class Witness:
    """The NICs' counters as a round began, and the bytes that its finished transfers have moved."""

    def __init__(self, seat: Seat, part: Part) -> None:
        self._seat, self._part = seat, part
        self._before = read_traffic(seat)
        self.moved_bytes = 0

    def testify(self, broken: bool, text: str | None, send_log: bool) -> Parting:
        """Weigh the counters, and NCCL's log if there is one."""
        seat, part = self._seat, self._part
        log = None if text is None else parse_nccl_log(text)
        if log is None and (part.same_host or (part.op == COLLECTIVE and not seat.host_devices)):
            return Parting(broken)
        warning = log.warnings[-1] if log and log.warnings else None
        text = text if send_log else None
        if log and part.op == COLLECTIVE and part.profile != SITE:
            return Parting(
                broken, warning=warning, variables={"NCCL_NET": log.network or "", **log.variables}
            )
        if log and part.op == COLLECTIVE:
            return Parting(broken, None, tuple(check_collective_path(seat, log)), warning, text)
        counted = self._before, read_traffic(seat)
        moved = self.moved_bytes * part.sends, self.moved_bytes * part.receives
        if seat.host_devices:
            return Parting(broken, notices=tuple(check_mpi_path(seat, *counted, *moved)))
        path, notices = prove_path(seat, part.profile, log, *counted, *moved)
        return Parting(broken, path, tuple(notices), warning, text)
