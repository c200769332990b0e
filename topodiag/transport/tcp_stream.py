"""Move bytes over one non-blocking socket, both ways at once."""

import select
import socket
import time
from collections.abc import Callable

from topodiag.arrays import Bytes
from topodiag.control.deadline import Deadline
from topodiag.transport.protocol import TransferError, TransferTimeout

_CHUNK_BYTES = 2**20
_LOOK_MS = 10


def wait_until_ready(sock: socket.socket, events: int, deadline: Deadline) -> None:
    """Wait for a socket to become readable or writable."""
    while not _poll(sock, events):
        if deadline.passed():
            raise TransferTimeout(deadline)


def swap(sock: socket.socket, token: bytes, deadline: Deadline) -> bytes:
    """Send a few bytes, and return as many from the peer."""
    wait_until_ready(sock, select.POLLOUT, deadline)
    sock.sendall(token)
    answer = b""
    while len(answer) < len(token):
        wait_until_ready(sock, select.POLLIN, deadline)
        if not (more := sock.recv(len(token) - len(answer))):
            raise TransferError("the peer closed the connection")
        answer += more
    return answer


def _poll(sock: socket.socket, events: int) -> int:
    poller = select.poll()
    poller.register(sock, events)
    return sum(ready for _, ready in poller.poll(_LOOK_MS))


class Messages:
    """Whole small messages, with as few system calls as a deadline allows."""

    def __init__(self, sock: socket.socket, deadline: Deadline) -> None:
        self._sock, self._deadline = sock, deadline
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)

    def send(self, message: memoryview) -> None:
        """Hand a message to the kernel."""
        while message := message[self._sock.send(message) :]:
            wait_until_ready(self._sock, select.POLLOUT, self._deadline)

    def receive(self, message: memoryview) -> None:
        """Sleep until a message has arrived."""
        if self._deadline.passed():
            raise TransferTimeout(self._deadline)
        while message:
            if not self._readable.poll(_LOOK_MS):
                wait_until_ready(self._sock, select.POLLIN, self._deadline)
            if not (count := self._sock.recv_into(message)):
                raise TransferError("the peer closed the connection")
            message = message[count:]


class Stream:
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
            ready = _poll(self._sock, select.POLLOUT * bool(sending) | select.POLLIN * bool(receiving))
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
