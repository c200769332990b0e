"""The `mpi` transport: host buffers, over whichever path the MPI library chooses."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from topodiag.arrays import Bytes
from topodiag.control.deadline import Deadline
from topodiag.control.mpi import DATA_TAGS
from topodiag.schedule.cases import COLLECTIVE
from topodiag.transport.collective.work import Outcome, Work
from topodiag.transport.host_buffers import RING_LIMIT_BYTES, HostBuffers
from topodiag.transport.mpi_collectives import MpiCollectives
from topodiag.transport.protocol import Load, Part, Readiness, TransferError, TransferTimeout
from topodiag.transport.round_trips import Burst, time_on_host, with_cpu_wait

_SOCKET_GBYTES_PER_S = 1.5
_SOCKET_PIECE_BYTES = 32 * 1024
"""Over TCP a large message waits for an answer that queues behind the other direction's data, which
halves one direction of an exchange. Pieces this small need no answer."""
_LARGEST_PIECE_BYTES = 2**30
_WINDOW = 16
_SPIN_S = 0.0005
_EAGER_TESTS = 20
"""A round trip over RDMA is over within this many tests of its request, so nothing else is in its time."""


class _Direction:
    """A window of sends or receives, rotating through a ring."""

    def __init__(self, start: Callable[[Bytes], MPI.Request], ring: Bytes, load: Load, messages: int) -> None:
        small = load.gbytes_per_s < _SOCKET_GBYTES_PER_S
        piece_bytes = _SOCKET_PIECE_BYTES if small else _LARGEST_PIECE_BYTES
        self._start = start
        self._pieces = _pieces(ring, load.size_bytes, piece_bytes, messages if len(ring) else 0)
        # Receives in flight must not overlap.
        in_ring = len(ring) // load.size_bytes * -(-load.size_bytes // piece_bytes)
        self._window = min(max(_WINDOW, load.agg_iters), in_ring)
        self.in_flight: deque[MPI.Request] = deque()
        self.advanced_at = 0.0

    def advance(self) -> bool:
        """Retire what has finished and start what fits; tell whether anything moved."""
        moved = False
        while self.in_flight and self.in_flight[0].Test():
            self.in_flight.popleft()
            moved, self.advanced_at = True, time.perf_counter()
        while len(self.in_flight) < self._window and (piece := next(self._pieces, None)) is not None:
            self.in_flight.append(self._start(piece))
            moved = True
        return moved


def _pieces(ring: Bytes, size_bytes: int, piece_bytes: int, messages: int) -> Iterator[Bytes]:
    for number in range(messages):
        at = number * size_bytes % len(ring)
        for start in range(at, at + size_bytes, piece_bytes):
            yield ring[start : min(start + piece_bytes, at + size_bytes)]


class MpiTransport:
    """Pairs send under a tag that is new for each round, and groups have a new communicator."""

    _part: Part
    _load: Load
    _buffers: HostBuffers

    def __init__(self) -> None:
        self._abandoned: list[object] = []
        """Requests that timed out, with their buffers: MPI may still write to them."""
        self._group: MpiCollectives | None = None

    def prepare(self, profile: str, deadline: Deadline) -> Readiness:
        """Return at once: MPI is running already."""
        return Readiness(RING_LIMIT_BYTES)

    def offer(self, part: Part, deadline: Deadline) -> None:
        """Offer nothing: MPI knows the way."""
        self._part = part

    def connect(self, offers: Sequence[Any], deadline: Deadline) -> None:
        """Swap a byte, which makes MPI connect."""
        if self._part.op == COLLECTIVE:
            self._group = MpiCollectives(self._part, self._tag)
            self._group.greet(deadline)
        elif len(self._part.members) == 2:
            self._agree(True, deadline)

    def stage(self, load: Load, deadline: Deadline) -> None:
        """Fill the send buffer and poison the receive buffer."""
        self._load, self._buffers = load, HostBuffers(self._part, load)

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load; return the seconds that it took to arrive."""
        self._agree(True, deadline)
        started = time.perf_counter()
        self._agree(True, deadline)  # the peer sends nothing until our clock runs
        buffers = self._buffers
        arrived = self._move(buffers.outgoing, buffers.incoming, self._load, self._load.messages, deadline)
        return arrived - started if self._part.receives else 0.0

    def ping_pong(self, deadline: Deadline) -> Burst:
        """Time the staged exchange as round trips."""
        size, outgoing, incoming = (
            self._load.size_bytes,
            self._buffers.outgoing.data,
            self._buffers.incoming.data,
        )
        send, receive, peer, tag = MPI.COMM_WORLD.Isend, MPI.COMM_WORLD.Irecv, self._part.peer, self._tag
        answers = self._part.position == 1

        def finish(request: MPI.Request) -> None:
            tests = 0
            while not request.Test():
                if (tests := tests + 1) > _EAGER_TESTS:
                    if deadline.passed():
                        self._abandoned.append((request, outgoing, incoming))
                        raise TransferTimeout(deadline)
                    os.sched_yield()

        def trip(at: int) -> None:
            if answers:
                finish(receive(incoming[at : at + size], peer, tag))
            finish(send(outgoing[at : at + size], peer, tag))
            if not answers:
                finish(receive(incoming[at : at + size], peer, tag))

        try:
            return with_cpu_wait(lambda: time_on_host(trip, size, len(outgoing), self._load.iters))
        except MPI.Exception as error:
            self._abandoned.append((outgoing, incoming))
            raise TransferError(error.Get_error_string()) from error

    def pad(self, stop: Callable[[], bool], new_deadline: Callable[[], Deadline]) -> None:
        """Move further groups, into a spare buffer, while both ends agree to."""
        spare = np.empty_like(self._buffers.incoming)
        while self._agree(not stop(), deadline := new_deadline()):
            self._move(self._buffers.outgoing, spare, self._load, self._load.agg_iters, deadline)

    def verify(self, deadline: Deadline) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        return self._buffers.verify()

    def stage_work(self, work: Work, deadline: Deadline) -> None:
        """Fill the inputs and poison the outputs."""
        assert self._group
        self._group.stage(work)

    def run_work(self, deadline: Deadline) -> Outcome:
        """Time the staged work, and check it if it asks."""
        assert self._group
        return self._group.run(deadline)

    def disconnect(self, broken: bool, deadline: Deadline) -> None:
        """Free a group's communicator. MPI keeps its connections, and the next round has another tag."""
        group, self._group = self._group, None
        if group and broken:
            self._abandoned.append(group)
        elif group:
            group.close()

    def close(self) -> None:
        """Do nothing: control finalises MPI."""

    @property
    def _tag(self) -> int:
        return DATA_TAGS[self._part.serial % len(DATA_TAGS)]

    def _agree(self, willing: bool, deadline: Deadline) -> bool:
        answer = np.zeros(1, np.uint8)
        self._move(np.array([willing], np.uint8), answer, Load(1), 1, deadline)
        return willing and bool(answer[0])

    def _move(self, outgoing: Bytes, incoming: Bytes, load: Load, messages: int, deadline: Deadline) -> float:
        """Return when the last message arrived."""
        world, peer, tag = MPI.COMM_WORLD, self._part.peer, self._tag
        receives = _Direction(lambda piece: world.Irecv(piece, peer, tag), incoming, load, messages)
        sends = _Direction(lambda piece: world.Isend(piece, peer, tag), outgoing, load, messages)
        # Spinning ranks starve each other on a shared core, and a slow link needs no spinning.
        may_sleep = load.gbytes_per_s < _SOCKET_GBYTES_PER_S
        moved_at = time.perf_counter()
        try:
            while (moved := receives.advance() | sends.advance()) or receives.in_flight or sends.in_flight:
                if deadline.passed():
                    self._abandoned.append((receives, sends))
                    raise TransferTimeout(deadline)
                if moved:
                    moved_at = time.perf_counter()
                elif may_sleep and time.perf_counter() - moved_at > _SPIN_S:
                    time.sleep(_SPIN_S)
                else:
                    os.sched_yield()
        except MPI.Exception as error:
            self._abandoned.append((receives, sends))
            raise TransferError(error.Get_error_string()) from error
        return receives.advanced_at
