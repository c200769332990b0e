"""A group's collectives over MPI. All are non-blocking, so that a deadline can end the wait."""

import os
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

from topodiag.arrays import Bytes
from topodiag.control.deadline import Deadline
from topodiag.errors import InputError
from topodiag.schedule.cases import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER
from topodiag.transport.collective.host_buffer import HostBuffer
from topodiag.transport.collective.operands import Operands
from topodiag.transport.collective.work import Outcome, Work
from topodiag.transport.host_buffers import RING_LIMIT_BYTES
from topodiag.transport.pattern import PIECE_BYTES
from topodiag.transport.protocol import Part, TransferError, TransferTimeout

_REDUCTIONS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX}
_MOST_ELEMENTS = 2**31 - 1
"""Before version 4, MPI counts in a C int."""
_GREET_ALL_UP_TO = 64


class MpiCollectives:
    """One group's communicator. After a failure, keep this object: MPI may still write to its buffers."""

    _work: Work
    _operands: Operands

    def __init__(self, part: Part, tag: int) -> None:
        self._part, self._tag = part, tag
        self._comm: MPI.Intracomm = MPI.Intracomm(MPI.COMM_NULL)
        self._outgoing, self._incoming = HostBuffer(), HostBuffer()
        self._staging = np.empty(PIECE_BYTES, np.uint8)
        self._requests: list[MPI.Request] = []

    def greet(self, deadline: Deadline) -> None:
        """Swap a message with the others. Making a communicator blocks, so dead paths must show first."""
        members, own, world = self._part.members, self._part.position, MPI.COMM_WORLD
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
            members = everyone.Incl(list(self._part.members))
            self._comm = MPI.COMM_WORLD.Create_group(members, self._tag)
            self._comm.Set_errhandler(MPI.ERRORS_RETURN)
            members.Free()
            everyone.Free()
        self._work = work
        self._operands = Operands(self._part, work, RING_LIMIT_BYTES, scatters_to_start=True)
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
        if case.root == self._part.position and not case.in_place:
            target[:] = source  # MPI's broadcast has one buffer
        return comm.Ibcast(received, case.root or 0)

    def _wait(self, requests: Iterable[MPI.Request], deadline: Deadline) -> None:
        try:
            self._requests = list(requests)
            # A collective moves only while MPI is called, so sleeping here would be in the figure.
            while not MPI.Request.Testall(self._requests):
                if deadline.passed():
                    raise TransferTimeout(deadline)
                os.sched_yield()
        except MPI.Exception as error:
            raise TransferError(error.Get_error_string()) from error
