"""The `tcp` transport: one non-blocking socket for each pair, bound to the rail's interface."""

import errno
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from topodiag.arrays import Bytes
from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.transport.host import RING_LIMIT_BYTES, PairBuffers, time_on_host, with_cpu_wait
from topodiag.transport.protocol import (
    Burst,
    Load,
    Member,
    Readiness,
    SoftwareError,
    TransferError,
    TransferTimeout,
)

_LOOPBACK = "127.0.0.1"
_SLOW_GBYTES_PER_S = 0.125
_SLOW_WINDOW_BYTES = 208 * 1024
"""On a slow link the kernel's own windows take seconds to share a queue evenly; equal ones do at once."""
_HOST_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EPERM)

_CHUNK_BYTES = 2**20
_LOOK_MS = 10


class _HostError(SoftwareError):
    fix = "Check the interface's address, the hosts' firewalls and the limit on open files."


class TcpTransport:
    """One connection for each round. The pair's first rank listens."""

    _member: Member
    _load: Load
    _buffers: PairBuffers
    _sock: socket.socket
    _stream: "_Stream"

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._open: list[socket.socket] = []

    def prepare(self, profile: str, deadline: Deadline) -> Readiness:
        """Return at once: sockets need no start."""
        return Readiness(RING_LIMIT_BYTES)

    def source(self) -> tuple[str, str | None] | None:
        """Return the address and the interface that its sockets bind to."""
        return (self._binding.address, self._binding.interface) if self._binding.address else None

    def offer(self, member: Member, deadline: Deadline) -> Any:
        """Bind a socket; return its address, and a token that tells the peer from a stranger."""
        self._member = member
        with _as_transfer_error():
            self._sock = self._bind()
            if member.position == 0:
                self._sock.listen()
            return self._sock.getsockname(), os.urandom(16)

    def _bind(self) -> socket.socket:
        address = _LOOPBACK if self._member.same_host else self._binding.address
        if address is None:
            raise _HostError(f"{self._binding.label} has no IP address")
        sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._open.append(sock)
        if self._binding.interface and not self._member.same_host:
            # Before Linux 5.7 this takes root. The address still binds, and the byte counters tell.
            with suppress(PermissionError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._binding.interface.encode())
        if port := self._member.source_port or 0:  # an earlier round may have used it
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address, port))
        sock.setblocking(False)
        return sock

    def connect(self, offers: Sequence[Any], deadline: Deadline) -> None:
        """Connect, and swap tokens."""
        position = self._member.position
        address, expected = offers[1 - position]
        with _as_transfer_error():
            if position == 0:
                self._accept(deadline)
            else:
                self._call(address, deadline)
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Closing then drops unsent padding, and leaves no port waiting.
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if _swap(self._sock, offers[position][1], deadline) != expected:
                raise _HostError("something other than the peer answered")

    def _accept(self, deadline: Deadline) -> None:
        _wait_until_ready(self._sock, select.POLLIN, deadline)
        self._sock, _ = self._sock.accept()
        self._open.append(self._sock)
        self._sock.setblocking(False)

    def _call(self, address: Any, deadline: Deadline) -> None:
        code = self._sock.connect_ex(address)
        if code == errno.EINPROGRESS:
            _wait_until_ready(self._sock, select.POLLOUT, deadline)
            code = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            # A refusal is an answer, so the path works.
            kind = _HostError if code in (errno.ECONNREFUSED, *_HOST_ERRORS) else TransferError
            raise kind(f"cannot connect to {address[0]}: {os.strerror(code)}")

    def stage(self, load: Load, deadline: Deadline) -> None:
        """Fill the send buffer and poison the receive buffer."""
        self._load, self._buffers = load, PairBuffers(self._member, load)
        # An early trial can read low, so a measured rate has to be well under the limit.
        gbytes_per_s = min(self._binding.gbytes_per_s or np.inf, 2 * load.gbytes_per_s or np.inf)
        if gbytes_per_s <= _SLOW_GBYTES_PER_S and not self._member.same_host:
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SLOW_WINDOW_BYTES)

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load; return the seconds that it took to arrive."""
        load, buffers = self._load, self._buffers
        self._stream = stream = _Stream(
            self._sock, buffers.outgoing, buffers.incoming, load.total_bytes, load.padded
        )
        with _as_transfer_error():
            _swap(self._sock, b"r", deadline)
            started = time.perf_counter()
            _swap(self._sock, b"g", deadline)  # the peer sends nothing until our clock runs
            stream.pump(lambda: stream.finished() or deadline.passed())
        if not stream.finished():
            raise TransferTimeout(deadline)
        return stream.arrived_at - started if self._member.receives else 0.0

    def ping_pong(self, deadline: Deadline) -> Burst:
        """Time the staged exchange as round trips."""
        size, outgoing, incoming = (
            self._load.size_bytes,
            self._buffers.outgoing.data,
            self._buffers.incoming.data,
        )
        messages, answers = _Messages(self._sock, deadline), self._member.position == 1

        def trip(at: int) -> None:
            if answers:
                messages.receive(incoming[at : at + size])
            messages.send(outgoing[at : at + size])
            if not answers:
                messages.receive(incoming[at : at + size])

        with _as_transfer_error():
            return with_cpu_wait(lambda: time_on_host(trip, size, len(outgoing), self._load.iters))

    def pad(self, stop: Callable[[], bool], new_deadline: Callable[[], Deadline]) -> None:
        """Keep streaming until `stop`, or until the peer hangs up."""
        with suppress(OSError, TransferError):
            self._stream.pump(stop)

    def verify(self, deadline: Deadline) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        return self._buffers.verify()

    def disconnect(self, broken: bool, deadline: Deadline) -> None:
        """Close the sockets."""
        self.close()

    def close(self) -> None:
        """Close the sockets."""
        while self._open:
            self._open.pop().close()


class _Stream:
    """`total_bytes` through each ring that is not empty; if `endless`, padding follows them."""

    def __init__(
        self, sock: socket.socket, outgoing: Bytes, incoming: Bytes, total_bytes: int, endless: bool
    ) -> None:
        self._sock, self._endless = sock, endless
        self._outgoing, self._incoming = outgoing.data, incoming.data
        self._to_send = total_bytes if len(outgoing) else 0
        self._to_receive = total_bytes if len(incoming) else 0
        self._sent = self._received = 0
        self._sink = bytearray(_CHUNK_BYTES if endless else 0)
        self.arrived_at = 0.0

    def finished(self) -> bool:
        """Tell whether the timed bytes have all been handed over and have all arrived."""
        return self._sent >= self._to_send and self._received >= self._to_receive

    def pump(self, stop: Callable[[], bool]) -> None:
        """Move bytes until `stop`."""
        while not stop():
            sending = self._sent < self._to_send or (self._endless and self._to_send)
            receiving = self._received < self._to_receive or (self._endless and self._to_receive)
            ready = _poll(
                self._sock, (select.POLLOUT if sending else 0) | (select.POLLIN if receiving else 0)
            )
            try:
                if receiving and ready & ~select.POLLOUT:
                    self._receive()
                if sending and ready & ~select.POLLIN:
                    self._send()
            except BlockingIOError:
                continue

    def _send(self) -> None:
        at = self._sent % len(self._outgoing)
        count = _CHUNK_BYTES if self._endless else min(_CHUNK_BYTES, self._to_send - self._sent)
        self._sent += self._sock.send(self._outgoing[at : at + count])

    def _receive(self) -> None:
        left, at = self._to_receive - self._received, self._received % len(self._incoming)
        count = self._sock.recv_into(
            self._incoming[at : at + min(_CHUNK_BYTES, left)] if left else self._sink
        )
        if not count:
            raise TransferError("the peer closed the connection")
        if left:
            self._received += count
            self.arrived_at = time.perf_counter()


class _Messages:
    """Whole small messages, with as few system calls as a deadline allows."""

    def __init__(self, sock: socket.socket, deadline: Deadline) -> None:
        self._sock, self._deadline = sock, deadline
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def send(self, message: memoryview) -> None:
        """Hand a message to the kernel."""
        while message := message[self._sock.send(message) :]:
            _wait_until_ready(self._sock, select.POLLOUT, self._deadline)

    def receive(self, message: memoryview) -> None:
        """Sleep until a message has arrived."""
        if self._deadline.passed():
            raise TransferTimeout(self._deadline)
        while message:
            if not self._readable.poll(_LOOK_MS):
                _wait_until_ready(self._sock, select.POLLIN, self._deadline)
            if not (count := self._sock.recv_into(message)):
                raise TransferError("the peer closed the connection")
            message = message[count:]


def _swap(sock: socket.socket, token: bytes, deadline: Deadline) -> bytes:
    """Send a few bytes, and return as many from the peer."""
    _wait_until_ready(sock, select.POLLOUT, deadline)
    sock.sendall(token)
    answer = b""
    while len(answer) < len(token):
        _wait_until_ready(sock, select.POLLIN, deadline)
        if not (more := sock.recv(len(token) - len(answer))):
            raise TransferError("the peer closed the connection")
        answer += more
    return answer


def _wait_until_ready(sock: socket.socket, events: int, deadline: Deadline) -> None:
    """Wait for a socket to become readable or writable."""
    while not _poll(sock, events):
        if deadline.passed():
            raise TransferTimeout(deadline)


def _poll(sock: socket.socket, events: int) -> int:
    poller = select.poll()
    poller.register(sock, events)
    return sum(ready for _, ready in poller.poll(_LOOK_MS))


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = _HostError if error.errno in _HOST_ERRORS else TransferError
        raise kind(error.strerror or str(error)) from error


def loopback_gbytes_per_s(seconds: float = 0.2) -> float:
    """Measure what one rank's sockets carry each way with no link to hold them back."""
    chunk = np.zeros(2**18, np.uint8)
    with (
        socket.create_server((_LOOPBACK, 0)) as server,
        socket.create_connection(server.getsockname()) as near,
    ):
        near.setblocking(False)
        with server.accept()[0] as far:
            carried, started = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < seconds:
                with suppress(BlockingIOError):
                    near.send(chunk.data)
                carried += far.recv_into(chunk.data)
    return carried / elapsed / 1e9
