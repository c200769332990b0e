"""Trace the paths that a rank's connections will take, with no privilege.

A probe has a connection's own addresses, protocol and ports, so the switches hash it alike, and a TTL that
runs out on the way. The kernel puts the switch's ICMP answer in the socket's error queue.
"""

import errno
import random
import select
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from topodiag.control.deadline import Deadline

BURST, INTERVAL_S = 6, 1.05
"""A Linux switch gives each sender six answers, and then one a second."""
GAP_S = 0.2
"""Between two of a rank's traces. A switch hears from dozens of ranks, and has a limit for all together."""
ANSWER_S = 0.15
"""A switch answers from its CPU, within tens of milliseconds."""

ROCE_PORT = 4791

_USUAL_TTLS = 64, 128, 255
_TRIES_FOR_LENGTH = 3
_MOST_SWITCHES = 9
"""On one path: five tiers."""


class _Family(NamedTuple):
    """Linux's numbers for one version of IP, some of which Python lacks."""

    family: socket.AddressFamily
    level: int
    ttl: int
    receive_errors: int
    receive_ttl: int
    ttl_message: int
    expired: tuple[int, int]
    """The origin and the ICMP type of "time exceeded"."""
    address: slice
    """Where the error's sender lies, behind `struct sock_extended_err`."""


_IPV4 = _Family(socket.AF_INET, socket.IPPROTO_IP, 2, 11, 12, 2, (2, 11), slice(20, 24))
_IPV6 = _Family(socket.AF_INET6, socket.IPPROTO_IPV6, 16, 25, 51, 52, (3, 3), slice(24, 40))


class Target(NamedTuple):
    """One connection to another rank."""

    address: str
    port: int
    peer_port: int
    length: int
    """How many switches lie between; 0 if that must be found out."""


class _Answer(NamedTuple):
    address: str | None = None
    """Of the switch at which the probe expired."""
    arrived: bool = False
    ttl: int = 0
    """What the answer had left of its own."""


class Pace:
    """A token bucket: when a rank may next ask each switch on a path for an answer."""

    def __init__(self) -> None:
        self._due = self._next = -float("inf")

    def take(self, now: float) -> float:
        """Return the time at which the next trace may begin."""
        start = max(now, self._next, self._due - (BURST - 1) * INTERVAL_S)
        self._due, self._next = max(self._due, start) + INTERVAL_S, start + GAP_S
        return start


def retries_for(n_routes: int) -> int:
    """Return how many of some routes may be traced again, where an answer is missing."""
    return max(n_routes // 4, 1)


class Tracer:
    """One rank's probes."""

    def __init__(self, address: str, interface: str | None, roce: bool) -> None:
        """Probes leave from this address, and are made like RoCE's packets or else like TCP's."""
        self._address, self._interface, self._roce = address, interface, roce
        self._ip, self._pace = _IPV6 if ":" in address else _IPV4, Pace()
        self._lengths: dict[str, int] = {}

    def trace(self, targets: Sequence[Target], deadline: Deadline) -> list[list[str | None] | None]:
        """Return for each target the answers of the switches after the first; None if it is out of reach."""
        time.sleep(random.random() * GAP_S)  # or all ranks would ask at the same instant
        paths = [self._blank_path(target, deadline) for target in targets]
        for most in (len(targets), retries_for(len(targets))):
            unfinished = [
                (path, to) for path, to in zip(paths, targets, strict=True) if path and None in path
            ]
            for path, target in unfinished[:most]:
                if self._wait_for_turn(deadline):
                    self._complete(path, target)
        return paths

    def _wait_for_turn(self, deadline: Deadline) -> bool:
        start = self._pace.take(time.monotonic())
        return deadline.wait_for(lambda: time.monotonic() >= start)

    def _blank_path(self, target: Target, deadline: Deadline) -> list[str | None] | None:
        """Count the switches, if need be, by the TTL of the peer's answer to a datagram for a closed port."""
        for _ in range(0 if target.length or deadline.passed() else _TRIES_FOR_LENGTH):
            if target.address not in self._lengths:
                answer = self._probe(socket.SOCK_DGRAM, 0, (target.address, target.peer_port), _USUAL_TTLS[0])
                length = next(ttl for ttl in _USUAL_TTLS if ttl >= answer.ttl) - answer.ttl
                if answer.arrived and length <= _MOST_SWITCHES:
                    self._lengths[target.address] = max(length, 1)
        length = target.length or self._lengths.get(target.address, 0)
        return [None] * (length - 1) if length else None

    def _complete(self, path: list[str | None], target: Target) -> None:
        kind, port = (socket.SOCK_DGRAM, ROCE_PORT) if self._roce else (socket.SOCK_STREAM, target.peer_port)
        for place in (place for place, address in enumerate(path) if address is None):
            answer = self._probe(kind, target.port, (target.address, port), place + 2)
            if answer.arrived:
                del path[place:]
                return
            path[place] = answer.address

    def _probe(self, kind: socket.SocketKind, port: int, to: tuple[str, int], ttl: int) -> _Answer:
        """Send one packet. Whatever goes wrong on this host counts as silence."""
        ip = self._ip
        with suppress(OSError), socket.socket(ip.family, kind) as sock:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for option, value in ((ip.ttl, ttl), (ip.receive_errors, 1), (ip.receive_ttl, 1)):
                sock.setsockopt(ip.level, option, value)
            if self._interface:
                with suppress(PermissionError):  # before Linux 5.7
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._interface.encode())
            sock.bind((self._address, port))
            if sock.connect_ex(to) not in (0, errno.EINPROGRESS):
                return _Answer()
            if kind == socket.SOCK_DGRAM:
                sock.send(b"")
            poller = select.poll()
            poller.register(sock, select.POLLOUT if kind == socket.SOCK_STREAM else select.POLLERR)
            if poller.poll(1000 * ANSWER_S):
                return self._read(sock, to[0])
        return _Answer()

    def _read(self, sock: socket.socket, peer: str) -> _Answer:
        ip = self._ip
        try:
            messages = {kind: data for _, kind, data in sock.recvmsg(0, 512, socket.MSG_ERRQUEUE)[1]}
        except BlockingIOError:  # TCP's own answer, and no ICMP
            error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            return _Answer(arrived=error in (0, errno.ECONNREFUSED))
        report = messages[ip.receive_errors]
        sender = socket.inet_ntop(ip.family, report[ip.address])
        if tuple(report[4:6]) == ip.expired:
            return _Answer(sender)
        (ttl,) = struct.unpack("i", messages.get(ip.ttl_message, bytes(4)))
        return _Answer(arrived=sender == peer, ttl=ttl)
