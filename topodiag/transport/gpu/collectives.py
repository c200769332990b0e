"""A group's timed loop of NCCL collectives."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from topodiag.schedule.cases import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, REDUCE_SCATTER
from topodiag.transport.collective.operands import Operands
from topodiag.transport.collective.work import Outcome, Work
from topodiag.transport.gpu.cuda import cupy, nccl
from topodiag.transport.gpu.device import Device
from topodiag.transport.protocol import Part

_HELD_OPERATIONS = 256
"""How many are queued before the stream is let go: well within CUDA's launch queue."""


class NcclCollectives:
    """One communicator's collectives."""

    _work: Work
    _operands: Operands
    _enqueue: Callable[[int, int], None]

    def __init__(self, device: Device, comm: Any, part: Part) -> None:
        self._device, self._comm, self._part = device, comm, part
        self._graph: Any = None
        self._capture_s = 0.0
        self._barrier()  # NCCL connects when it is first used
        device.stream.synchronize()

    def stage(self, work: Work) -> None:
        """Fill the inputs, poison the outputs, and capture the graph if there is to be one."""
        device = self._device
        self._work, self._graph = work, None
        self._operands = Operands(self._part, work, device.ring_limit_bytes)
        self._source = device.incoming if work.case.in_place else device.outgoing
        self._operands.fill(self._source, device.incoming)
        self._enqueue = self._operation()
        device.stream.synchronize()
        if work.graph_launches:
            began = time.perf_counter()
            device.stream.begin_capture()
            self._launch(range(work.iters))
            self._graph = device.stream.end_capture()
            self._graph.upload(device.stream)
            device.stream.synchronize()
            self._capture_s = time.perf_counter() - began

    def run(self) -> Outcome:
        """Time the staged work, and check it if it asks."""
        seconds = self._time_each_step() if self._work.stepwise else (self._time_all(),)
        self._comm.check_async_error()
        wrong, first_wrong = self._operands.check(self._device.incoming, self._device.staging)
        return Outcome(seconds, wrong, first_wrong, self._capture_s)

    def _time_all(self) -> float:
        device, work = self._device, self._work
        steps = work.graph_launches or work.iters
        launches = work.agg_iters * (len(self._part.members) if work.case.op == ALL_TO_ALL else 1)
        held = 1 if work.graph_launches else min(steps, _HELD_OPERATIONS // launches)
        if work.check:  # a case's first run: NCCL may connect now, and that can wait for the stream
            held = 0
        with device.gate.held():
            self._barrier()
            device.start.record(device.stream)
            self._step(range(held))
        self._step(range(held, steps))
        device.stop.record(device.stream)
        device.stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(device.start, device.stop)) / 1e3

    def _time_each_step(self) -> tuple[float, ...]:
        stream, seconds = self._device.stream, []
        self._barrier()
        stream.synchronize()
        for step in range(self._work.graph_launches or self._work.iters):
            began = time.perf_counter()
            self._step(range(step, step + 1))
            stream.synchronize()
            seconds.append(time.perf_counter() - began)
        return tuple(seconds)

    def _step(self, steps: range) -> None:
        if self._graph is None:
            self._launch(steps)
        else:
            for _ in steps:
                self._graph.launch(self._device.stream)

    def _launch(self, iterations: range) -> None:
        # Locals, because this loop sets the pace of small operations.
        enqueue, offsets, begin, end = self._enqueue, self._operands.offsets, nccl.groupStart, nccl.groupEnd
        source, target, count = self._source.pointer, self._device.incoming.pointer, self._work.agg_iters
        for iteration in iterations:
            first = iteration * count % len(offsets)
            begin()
            for input_at, output_at in offsets[first : first + count]:
                enqueue(source + input_at, target + output_at)
            end()

    def _operation(self) -> Callable[[int, int], None]:
        """Return a function that queues one operation, given the addresses of its input and output."""
        case, comm, stream = self._work.case, self._comm, self._device.stream.ptr
        count, dtype = self._operands.block_elements, getattr(nccl, f"NCCL_{case.dtype.upper()}")
        if case.op == ALL_TO_ALL:
            return partial(_all_to_all, comm, stream, count, dtype, self._operands.block_bytes)
        if case.op == ALL_GATHER:
            return lambda source, target: comm.allGather(source, target, count, dtype, stream)
        call = {ALL_REDUCE: comm.allReduce, REDUCE_SCATTER: comm.reduceScatter, BROADCAST: comm.broadcast}
        how = getattr(nccl, f"NCCL_{case.redop.upper()}") if case.redop else case.root
        chosen = call[case.op]
        return lambda source, target: chosen(source, target, count, dtype, how, stream)

    def _barrier(self) -> None:
        flag, stream = self._device.flags.pointer, self._device.stream.ptr
        self._comm.allReduce(flag, flag, 1, nccl.NCCL_UINT8, nccl.NCCL_MAX, stream)


def _all_to_all(
    comm: Any, stream: int, count: int, dtype: int, block_bytes: int, source: int, target: int
) -> None:
    for peer in range(comm.size()):
        comm.send(source + peer * block_bytes, count, dtype, peer, stream)
        comm.recv(target + peer * block_bytes, count, dtype, peer, stream)
