"""The `mpi` transport: pairs and collectives in host memory, over whichever path the MPI library chooses.

Every call is non-blocking, so that a deadline can end the wait.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from topodiag.arrays import Bytes
from topodiag.control.deadline import Deadline
from topodiag.control.mpi import DATA_TAGS
from topodiag.errors import InputError
from topodiag.probe.binding import Binding
from topodiag.schedule.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, COLLECTIVE, REDUCE_SCATTER
from topodiag.transport.host import RING_LIMIT_BYTES, HostBuffer, PairBuffers, time_on_host, with_cpu_wait
from topodiag.transport.operands import Operands
from topodiag.transport.pattern import PIECE_BYTES
from topodiag.transport.protocol import (
    Burst,
    Load,
    Member,
    Outcome,
    Readiness,
    TransferError,
    TransferTimeout,
    Work,
)

_SOCKET_GBYTES_PER_S = 1.5
_SOCKET_PIECE_BYTES = 32 * 1024
"""Over TCP a large message waits for an answer that queues behind the other direction's data, which
halves one direction of an exchange. Pieces this small need no answer."""
_LARGEST_PIECE_BYTES = 2**30
_WINDOW = 16
_SPIN_S = 0.0005
_EAGER_TESTS = 20
"""A round trip over RDMA is over within this many tests of its request, so nothing else is in its time."""

_REDUCTIONS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX}
_MOST_ELEMENTS = 2**31 - 1
"""Before version 4, MPI counts in a C int."""
_GREET_ALL_UP_TO = 64


class MpiTransport:
    """Pairs send under a tag that is new for each round, and groups have a new communicator."""

    _member: Member
    _load: Load
    _buffers: PairBuffers

    def __init__(self, binding: Binding) -> None:
        """Ignore the binding: MPI chooses its own NICs."""
        self._abandoned: list[object] = []
        """Requests that timed out, with their buffers: MPI may still write to them."""
        self._group: MpiCollectives | None = None

    def prepare(self, profile: str, deadline: Deadline) -> Readiness:
        """Return at once: MPI is running already."""
        return Readiness(RING_LIMIT_BYTES)

    def offer(self, member: Member, deadline: Deadline) -> None:
        """Offer nothing: MPI knows the way."""
        self._member = member

    def connect(self, offers: Sequence[Any], deadline: Deadline) -> None:
        """Swap a byte, which makes MPI connect."""
        if self._member.op == COLLECTIVE:
            self._group = MpiCollectives(self._member, self._tag)
            self._group.greet(deadline)
        elif len(self._member.group) == 2:
            self._agree(True, deadline)

    def stage(self, load: Load, deadline: Deadline) -> None:
        """Fill the send buffer and poison the receive buffer."""
        self._load, self._buffers = load, PairBuffers(self._member, load)

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load; return the seconds that it took to arrive."""
        self._agree(True, deadline)
        started = time.perf_counter()
        self._agree(True, deadline)  # the peer sends nothing until our clock runs
        buffers = self._buffers
        arrived = self._move(buffers.outgoing, buffers.incoming, self._load, self._load.messages, deadline)
        return arrived - started if self._member.receives else 0.0

    def ping_pong(self, deadline: Deadline) -> Burst:
        """Time the staged exchange as round trips."""
        size, outgoing, incoming = (
            self._load.size_bytes,
            self._buffers.outgoing.data,
            self._buffers.incoming.data,
        )
        send, receive, peer, tag = MPI.COMM_WORLD.Isend, MPI.COMM_WORLD.Irecv, self._member.peer, self._tag
        answers = self._member.position == 1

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
        return DATA_TAGS[self._member.serial % len(DATA_TAGS)]

    def _agree(self, willing: bool, deadline: Deadline) -> bool:
        answer = np.zeros(1, np.uint8)
        self._move(np.array([willing], np.uint8), answer, Load(1), 1, deadline)
        return willing and bool(answer[0])

    def _move(self, outgoing: Bytes, incoming: Bytes, load: Load, messages: int, deadline: Deadline) -> float:
        """Return when the last message arrived."""
        world, peer, tag = MPI.COMM_WORLD, self._member.peer, self._tag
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


class MpiCollectives:
    """One group's communicator. After a failure, keep this object: MPI may still write to its buffers."""

    _work: Work
    _operands: Operands

    def __init__(self, member: Member, tag: int) -> None:
        self._member, self._tag = member, tag
        self._comm: MPI.Intracomm = MPI.Intracomm(MPI.COMM_NULL)
        self._outgoing, self._incoming = HostBuffer(), HostBuffer()
        self._staging = np.empty(PIECE_BYTES, np.uint8)
        self._requests: list[MPI.Request] = []

    def greet(self, deadline: Deadline) -> None:
        """Swap a message with the others. Making a communicator blocks, so dead paths must show first."""
        members, own, world = self._member.group, self._member.position, MPI.COMM_WORLD
        n = len(members)
        # MPI's trees and butterflies join members that are a power of two apart.
        gaps = range(1, n) if n <= _GREET_ALL_UP_TO else [1 << bit for bit in range((n - 1).bit_length())]
        peers = {members[(own + way * gap) % n] for gap in gaps for way in (1, -1)}
        nothing = self._staging[:0]
        calls = (world.Irecv, world.Isend)
        self._wait((call(nothing, peer, self._tag) for peer in peers for call in calls), deadline)

    def stage(self, work: Work) -> None:
        """Fill the inputs and poison the outputs."""
        if not self._comm:
            everyone = MPI.COMM_WORLD.Get_group()
            members = everyone.Incl(list(self._member.group))
            self._comm = MPI.COMM_WORLD.Create_group(members, self._tag)
            self._comm.Set_errhandler(MPI.ERRORS_RETURN)
            members.Free()
            everyone.Free()
        self._work = work
        self._operands = Operands(self._member, work, RING_LIMIT_BYTES, scatters_to_start=True)
        if self._operands.block_elements > _MOST_ELEMENTS:
            raise InputError("MPI cannot count that many elements", "lower --size")
        self._source = self._incoming if work.case.in_place else self._outgoing
        self._operands.fill(self._source, self._incoming)

    def run(self, deadline: Deadline) -> Outcome:
        """Time the staged work, and check it if it asks."""
        count, operands = self._work.agg_iters, self._operands
        slots = [
            (
                self._source.bytes[a : a + operands.input_bytes],
                self._incoming.bytes[b : b + operands.output_bytes],
            )
            for a, b in operands.offsets
        ]
        self._wait([self._comm.Ibarrier()], deadline)
        began = time.perf_counter()
        for iteration in range(self._work.iters):
            first = iteration * count % len(slots)
            self._wait((self._start(*slot) for slot in slots[first : first + count]), deadline)
        seconds = time.perf_counter() - began
        return Outcome((seconds,), *operands.check(self._incoming, self._staging))

    def close(self) -> None:
        """Free the communicator of a group that did not fail."""
        if self._comm:
            self._comm.Free()

    def _start(self, source: Bytes, target: Bytes) -> MPI.Request:
        case, comm = self._work.case, self._comm
        sent: Any = MPI.IN_PLACE if case.in_place else source.view(case.dtype)
        received = target.view(case.dtype)
        if case.op == ALL_REDUCE:
            return comm.Iallreduce(sent, received, _REDUCTIONS[str(case.redop)])
        if case.op == REDUCE_SCATTER:
            whole = source.view(case.dtype) if case.in_place else received
            return comm.Ireduce_scatter_block(sent, whole, _REDUCTIONS[str(case.redop)])
        if case.op == ALL_GATHER:
            return comm.Iallgather(sent, received)
        if case.op == ALL_TO_ALL:
            return comm.Ialltoall(sent, received)
        if case.root == self._member.position and not case.in_place:
            target[:] = source  # MPI's broadcast has one buffer
        return comm.Ibcast(received, case.root or 0)

    def _wait(self, requests: Iterable[MPI.Request], deadline: Deadline) -> None:
        try:
            self._requests = list(requests)
            # A collective moves only while MPI is called, so sleeping here would skew the time.
            while not MPI.Request.Testall(self._requests):
                if deadline.passed():
                    raise TransferTimeout(deadline)
                os.sched_yield()
        except MPI.Exception as error:
            raise TransferError(error.Get_error_string()) from error
