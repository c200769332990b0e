"""Datagrams of two sizes, which may not be fragmented: do full ones arrive, and by which interface?"""

import socket
import sys
from contextlib import ExitStack, suppress

from topodiag.control.deadline import Deadline

N_FULL, N_SMALL = 16, 32
_SMALL_BYTES = 1280
"""Every path carries this much."""
_HEADER_BYTES = {socket.AF_INET: 28, socket.AF_INET6: 48}
_MTU_DISCOVER = {socket.AF_INET: (socket.IPPROTO_IP, 10), socket.AF_INET6: (socket.IPPROTO_IPV6, 23)}
_PMTUDISC_PROBE = 3
"""Never fragment, and pay no heed to a path MTU that the kernel has learnt."""
_IP_PKTINFO, _PKTINFO_BYTES = 8, 12
_FULL, _SMALL = b"F", b"s"


def small_bytes(full_bytes: int) -> int:
    """Return the size of the packets that show the path to be alive."""
    return min(_SMALL_BYTES, full_bytes // 2)


class PacketCounter:
    """One end. Sizes are those of whole IP packets."""

    def __init__(self, address: str, interface: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with ExitStack() as undo:
            self._out, self._in = (undo.enter_context(socket.socket(family, socket.SOCK_DGRAM)) for _ in "io")
            self._out.setsockopt(*_MTU_DISCOVER[family], _PMTUDISC_PROBE)
            with suppress(PermissionError):  # before Linux 5.7 it takes root
                self._out.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
            self._out.bind((address, 0))
            if family == socket.AF_INET:  # IPv6 has no ARP, and no flux
                self._in.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
            self._in.bind((address, 0))
            self._in.setblocking(False)
            self._sockets = undo.pop_all()
        self._interface = interface
        self.address: tuple[str, int] = self._in.getsockname()[:2]

    def send(self, to: tuple[str, int], full_bytes: int, timeout_s: float) -> None:
        """Send the full packets first, so that the small ones cannot all arrive while those still queue."""
        self._out.settimeout(timeout_s / 2)
        deadline, header = Deadline(timeout_s / 2), _HEADER_BYTES[self._out.family]
        for mark, size in [(_FULL, full_bytes)] * N_FULL + [(_SMALL, small_bytes(full_bytes))] * N_SMALL:
            if not deadline.passed():
                self._out.sendto(mark * (size - header), to)

    def count(self, timeout_s: float) -> tuple[float, float, str | None]:
        """Return the shares of small and full packets that came; and any wrong interface that all took."""
        marks: list[bytes] = []
        ways: set[str] = set()

        def is_settled() -> bool:
            with suppress(BlockingIOError):
                while len(marks) < N_FULL + N_SMALL:
                    mark, details, _, _ = self._in.recvmsg(1, socket.CMSG_SPACE(_PKTINFO_BYTES))
                    marks.append(mark)
                    ways.update(
                        socket.if_indextoname(int.from_bytes(d[:4], sys.byteorder)) for *_, d in details
                    )
            return _FULL in marks or marks.count(_SMALL) == N_SMALL

        Deadline(timeout_s).wait_for(is_settled)
        wrong = None if self._interface in ways else min(ways, default=None)
        return marks.count(_SMALL) / N_SMALL, marks.count(_FULL) / N_FULL, wrong

    def close(self) -> None:
        """Release the sockets."""
        self._sockets.close()
