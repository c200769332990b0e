"""The `tcp` transport: sockets bound to the rail's interface."""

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

from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.transport.host_buffers import RING_LIMIT_BYTES, HostBuffers
from topodiag.transport.protocol import Load, Part, Readiness, SoftwareError, TransferError, TransferTimeout
from topodiag.transport.round_trips import Burst, time_on_host, with_cpu_wait
from topodiag.transport.tcp_stream import Messages, Stream, swap, wait_until_ready

_LOOPBACK = "127.0.0.1"
_SLOW_GBYTES_PER_S = 0.125
_SLOW_WINDOW_BYTES = 208 * 1024
"""On a slow link the kernel's own windows take seconds to share a queue evenly; equal ones do at once."""


_HOST_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EPERM)


class _HostError(SoftwareError):
    fix = "Check the interface's address, the hosts' firewalls and the limit on open files."


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = _HostError if error.errno in _HOST_ERRORS else TransferError
        raise kind(error.strerror or str(error)) from error


class TcpTransport:
    """One connection for each round. The pair's first rank listens."""

    _part: Part
    _load: Load
    _buffers: HostBuffers
    _sock: socket.socket
    _stream: Stream

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._open: list[socket.socket] = []

    def prepare(self, profile: str, deadline: Deadline) -> Readiness:
        """Return at once: sockets need no start."""
        return Readiness(RING_LIMIT_BYTES)

    def offer(self, part: Part, deadline: Deadline) -> Any:
        """Bind a socket; return its address, and a token that tells the peer from a stranger."""
        self._part = part
        with _as_transfer_error():
            self._sock = self._bind()
            if part.position == 0:
                self._sock.listen()
            return self._sock.getsockname(), os.urandom(16)

    def _bind(self) -> socket.socket:
        address = _LOOPBACK if self._part.same_host else self._binding.address
        if address is None:
            raise _HostError(f"{self._binding.label} has no IP address")
        sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._open.append(sock)
        if self._binding.interface and not self._part.same_host:
            # Before Linux 5.7 this takes root. The address still binds, and the byte counters tell.
            with suppress(PermissionError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._binding.interface.encode())
        sock.bind((address, 0))
        sock.setblocking(False)
        return sock

    def connect(self, offers: Sequence[Any], deadline: Deadline) -> None:
        """Connect, and swap tokens."""
        position = self._part.position
        address, expected = offers[1 - position]
        with _as_transfer_error():
            if position == 0:
                self._accept(deadline)
            else:
                self._call(address, deadline)
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Closing then drops unsent padding, and leaves no port waiting.
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if swap(self._sock, offers[position][1], deadline) != expected:
                raise _HostError("something other than the peer answered")

    def _accept(self, deadline: Deadline) -> None:
        wait_until_ready(self._sock, select.POLLIN, deadline)
        self._sock, _ = self._sock.accept()
        self._open.append(self._sock)
        self._sock.setblocking(False)

    def _call(self, address: Any, deadline: Deadline) -> None:
        code = self._sock.connect_ex(address)
        if code == errno.EINPROGRESS:
            wait_until_ready(self._sock, select.POLLOUT, deadline)
            code = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            # A refusal is an answer, so the path works.
            kind = _HostError if code in (errno.ECONNREFUSED, *_HOST_ERRORS) else TransferError
            raise kind(f"cannot connect to {address[0]}: {os.strerror(code)}")

    def stage(self, load: Load, deadline: Deadline) -> None:
        """Fill the send buffer and poison the receive buffer."""
        self._load, self._buffers = load, HostBuffers(self._part, load)
        # An early trial can read low, so a measured rate has to be well under the mark.
        gbytes_per_s = min(self._binding.gbytes_per_s or np.inf, 2 * load.gbytes_per_s or np.inf)
        if gbytes_per_s <= _SLOW_GBYTES_PER_S and not self._part.same_host:
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SLOW_WINDOW_BYTES)

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load; return the seconds that it took to arrive."""
        load, buffers = self._load, self._buffers
        self._stream = stream = Stream(
            self._sock, buffers.outgoing, buffers.incoming, load.total_bytes, load.padded
        )
        with _as_transfer_error():
            swap(self._sock, b"r", deadline)
            started = time.perf_counter()
            swap(self._sock, b"g", deadline)  # the peer sends nothing until our clock runs
            stream.pump(lambda: stream.finished() or deadline.passed())
        if not stream.finished():
            raise TransferTimeout(deadline)
        return stream.arrived_at - started if self._part.receives else 0.0

    def ping_pong(self, deadline: Deadline) -> Burst:
        """Time the staged exchange as round trips."""
        size, outgoing, incoming = (
            self._load.size_bytes,
            self._buffers.outgoing.data,
            self._buffers.incoming.data,
        )
        messages, answers = Messages(self._sock, deadline), self._part.position == 1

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
