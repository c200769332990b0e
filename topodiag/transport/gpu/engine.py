"""What a worker does with NCCL: make a communicator, time a pair or a collective on it, and end it.

`Engine` takes the calls of `NcclTransport`, and hands the timed loops to a class for each kind of group.
"""

import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from topodiag.arrays import Bytes
from topodiag.control.deadline import Deadline
from topodiag.probe.sysfs import read_text
from topodiag.schedule.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    COLLECTIVE,
    REDUCE_SCATTER,
)
from topodiag.transport import pattern
from topodiag.transport.gpu.cuda import Device, cupy, has_started, nccl, nccl_library, nccl_versions, runtime
from topodiag.transport.host import with_cpu_wait
from topodiag.transport.operands import Operands
from topodiag.transport.protocol import Burst, Load, Member, Outcome, Work
from topodiag.transport.worker import LIBRARY_FAILED

_HELD_MESSAGES = 256
"""How many are queued before the stream is let go: well within CUDA's launch queue."""
_HELD_TRIPS = 64
_BRIEF_S = 0.002

_HELD_OPERATIONS = 256
"""How many are queued before the stream is let go: well within CUDA's launch queue."""

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LOOK_EVERY_S = 0.05
_IN_PROGRESS = 7
_MOST_FINALIZED = 2
_CLOSING_THREAD = "NCCL Service"
"""The one that closes the connections, as NCCL names it under NCCL_SET_THREAD_NAME."""
_LONGEST_CLOSING_S = 1.0


class Engine:
    """One GPU, and at most one communicator in use."""

    _member: Member
    _comm: Any
    _pair: "_SendRecv"
    _collectives: "_Collectives"
    _nccl_id: bytes

    def __init__(self) -> None:
        self._device = Device()
        self._watch, self._disposal = _ErrorWatch(), _Disposal()

    @staticmethod
    def open_early(gpu_uuid: str) -> None:
        """Start CUDA on a GPU. NCCL has still read none of its variables."""
        if not has_started():
            os.environ[_VISIBLE] = gpu_uuid
            runtime.setDevice(0)
            runtime.free(0)  # the usual way to have the context made

    @staticmethod
    def can_adopt(environment: Mapping[str, str]) -> bool:
        """Tell whether the process can still be given an environment. CUDA reads its choice of GPU once."""
        return not has_started() or environment.get(_VISIBLE) == os.environ.get(_VISIBLE)

    def describe(self) -> tuple[int, tuple[tuple[str, str], ...]]:
        """Return the memory that a ring may take, and the libraries' versions."""
        return self._device.ring_limit_bytes, nccl_versions()

    def offer(self, member: Member) -> bytes | None:
        """Return a new NCCL id, on the group's first rank."""
        self._member = member
        return self.hold(bytes(nccl.get_unique_id())) if member.position == 0 else None

    def hold(self, nccl_id: bytes) -> bytes:
        """Take the group's id, and return what will be given to NCCL."""
        self._nccl_id = nccl_id
        return self._nccl_id

    def connect(self) -> None:
        """Make the group's communicator."""
        member = self._member
        self._comm = nccl.NcclCommunicator(len(member.group), self._nccl_id, member.position)
        self._watch.follow(self._comm)
        if member.op == COLLECTIVE:
            self._collectives = _Collectives(self._device, self._comm, member)
        else:
            self._pair = _SendRecv(self._device, self._comm, member)

    def stage(self, load: Load) -> None:
        """Get a pair's load ready."""
        self._pair.stage(load)

    def transfer(self) -> float:
        """Time the staged load."""
        return self._pair.transfer()

    def ping_pong(self) -> Burst:
        """Time the staged exchange as round trips."""
        return with_cpu_wait(self._pair.ping_pong)

    def pad(self, willing: bool) -> bool:
        """Move some padding if both ends are willing."""
        return self._pair.pad(willing)

    def verify(self) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        return self._pair.verify()

    def stage_work(self, work: Work) -> None:
        """Get a collective ready."""
        self._collectives.stage(work)

    def run_work(self) -> Outcome:
        """Time and check the staged collective."""
        return self._collectives.run()

    def disconnect(self) -> None:
        """End the communicator."""
        self._device.stream.synchronize()
        for user in ("_pair", "_collectives"):  # NCCL waits for the communicator's graphs to go first
            vars(self).pop(user, None)
        self._watch.follow(None)
        if self._member.op == COLLECTIVE:  # its buffers can take gigabytes
            self._comm.destroy()
        else:
            self._disposal.retire(self._comm)


class _SendRecv:
    """One communicator's pair. A communicator of one rank sends to itself."""

    _load: Load
    _ring_bytes: int

    def __init__(self, device: Device, comm: Any, member: Member) -> None:
        self._device, self._comm, self._member = device, comm, member
        self._peer = (member.position + 1) % len(member.group)
        self._graph: Any = None
        self.agree(True)  # the first group that names a peer connects to it

    def stage(self, load: Load) -> None:
        """Fill the send ring, poison the receive ring, and capture the graph if there is to be one."""
        device, member = self._device, self._member
        self._load, self._graph = load, None
        self._ring_bytes = length = load.ring_bytes(device.ring_limit_bytes)
        if member.sends:
            tile = pattern.make_tile(member.rank, member.serial)
            device.outgoing.reserve(length)
            device.outgoing.repeat(tile, length)
            if load.plant_wrong_byte:
                offset, value = pattern.wrong_byte(tile, length)
                device.outgoing.set(value, 1, offset)
        if member.receives:
            # Padding lands after the ring, where it cannot cover up a wrong byte.
            device.incoming.reserve(length + load.size_bytes * load.padded)
            device.incoming.set(pattern.POISON, length)
        device.stream.synchronize()
        if load.graph_launches:
            device.stream.begin_capture()
            self._launch(range(load.iters))
            self._graph = device.stream.end_capture()
            self._graph.upload(device.stream)
            device.stream.synchronize()

    def transfer(self) -> float:
        """Run the staged load; return the seconds between two CUDA events around it."""
        device, load = self._device, self._load
        held = min(load.iters, max(1, _HELD_MESSAGES // load.agg_iters))
        with device.gate.held():
            self._swap_flags()
            device.start.record(device.stream)
            if load.total_bytes > _BRIEF_S * load.gbytes_per_s * 1e9:
                # Now the peer cannot send before our clock runs. In a brief run this would skew the time.
                self._swap_flags()
            if self._graph is None:
                self._launch(range(held))
            else:
                self._graph.launch(device.stream)
        if self._graph is None:
            self._launch(range(held, load.iters))
        for _ in range(1, load.graph_launches):
            self._graph.launch(device.stream)
        device.stop.record(device.stream)
        device.stop.synchronize()
        self._comm.check_async_error()
        return float(cupy.cuda.get_elapsed_time(device.start, device.stop)) / 1e3

    def ping_pong(self) -> list[float]:
        """Run the staged exchange as round trips, each held back until all are queued; return their seconds.

        An event follows each send, so it is recorded while the message is in flight.
        """
        device, load, seconds = self._device, self._load, list[float]()
        events = [cupy.cuda.Event() for _ in range(1 + min(load.iters, _HELD_TRIPS))]
        for first in range(0, load.iters, _HELD_TRIPS):
            trips = range(first, min(first + _HELD_TRIPS, load.iters))
            with device.gate.held():
                self._swap_flags()  # both streams are running from here on
                for trip, event in zip((first, *trips), events, strict=False):
                    self._round_trip(trip * load.size_bytes % self._ring_bytes, event)
            device.stream.synchronize()
            self._comm.check_async_error()
            used = events[: 1 + len(trips)]
            seconds += [float(cupy.cuda.get_elapsed_time(a, b)) / 1e3 for a, b in pairwise(used)]
        return seconds

    def _round_trip(self, at: int, sent: Any) -> None:
        device, comm = self._device, self._comm
        message = self._load.size_bytes, nccl.NCCL_UINT8, self._peer, device.stream.ptr
        if self._member.position:
            comm.recv(device.incoming.pointer + at, *message)
        comm.send(device.outgoing.pointer + at, *message)
        sent.record(device.stream)
        if not self._member.position:
            comm.recv(device.incoming.pointer + at, *message)

    def pad(self, willing: bool) -> bool:
        """Move about one more group if both ends are willing; tell whether they were."""
        if not self.agree(willing):
            return False
        load = self._load
        # Enough to dwarf the gap before the next call, and no more than was timed.
        groups = int(10 * _BRIEF_S * load.gbytes_per_s * 1e9 / (load.size_bytes * load.agg_iters))
        self._launch(range(min(max(1, groups), load.iters)), padding=True)
        self._device.stream.synchronize()  # or the rank would decide on the next while this one is in flight
        return True

    def agree(self, willing: bool) -> bool:
        """Tell the peer whether we are willing, and return whether both are."""
        device = self._device
        device.flags.set(willing, 1)
        self._swap_flags()
        return bool(device.flags.read(device.staging[:1], offset=1)[0]) and willing

    def verify(self) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        tile = pattern.make_tile(self._member.peer, self._member.serial)
        return pattern.describe_damage(self._received(), tile)

    def _received(self) -> Iterator[Bytes]:
        device, length = self._device, self._ring_bytes * self._member.receives
        for start in range(0, length, pattern.PIECE_BYTES):
            yield device.incoming.read(device.staging[: min(pattern.PIECE_BYTES, length - start)], start)

    def _swap_flags(self) -> None:
        flags, stream = self._device.flags.pointer, self._device.stream.ptr
        nccl.groupStart()
        self._comm.send(flags, 1, nccl.NCCL_UINT8, self._peer, stream)
        self._comm.recv(flags + 1, 1, nccl.NCCL_UINT8, self._peer, stream)
        nccl.groupEnd()

    def _launch(self, iterations: range, padding: bool = False) -> None:
        # Locals, because past the held messages this loop sets the pace of small ones.
        send, receive, begin, end = self._comm.send, self._comm.recv, nccl.groupStart, nccl.groupEnd
        sends, receives, peer, byte = self._member.sends, self._member.receives, self._peer, nccl.NCCL_UINT8
        source, target = self._device.outgoing.pointer, self._device.incoming.pointer
        size, count, ring = self._load.size_bytes, self._load.agg_iters, self._ring_bytes
        stream = self._device.stream.ptr
        for iteration in iterations:
            begin()
            for message in range(iteration * count, (iteration + 1) * count):
                at = message * size % ring
                if sends:
                    send(source + at, size, byte, peer, stream)
                if receives:
                    receive(target + (ring if padding else at), size, byte, peer, stream)
            end()


class _Collectives:
    """One communicator's collectives."""

    _work: Work
    _operands: Operands
    _enqueue: Callable[[int, int], None]

    def __init__(self, device: Device, comm: Any, member: Member) -> None:
        self._device, self._comm, self._member = device, comm, member
        self._graph: Any = None
        self._capture_s = 0.0
        self._barrier()  # NCCL connects when it is first used
        device.stream.synchronize()

    def stage(self, work: Work) -> None:
        """Fill the inputs, poison the outputs, and capture the graph if there is to be one."""
        device = self._device
        self._work, self._graph = work, None
        self._operands = Operands(self._member, work, device.ring_limit_bytes)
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
        launches = work.agg_iters * (len(self._member.group) if work.case.op == ALL_TO_ALL else 1)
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


class _ErrorWatch:
    """Ends the process on an error of NCCL's network thread. NCCL's kernels would wait for ever."""

    def __init__(self) -> None:
        self._comm: Any = None
        self._lock = threading.Lock()
        threading.Thread(target=self._look, daemon=True).start()

    def follow(self, comm: Any) -> None:
        """Watch this communicator, or none."""
        with self._lock:
            self._comm = comm

    def _look(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY_S)
            with self._lock:
                try:
                    if self._comm is not None:
                        self._comm.check_async_error()
                except nccl.NcclError as error:
                    if error.status != _IN_PROGRESS:
                        os._exit(LIBRARY_FAILED)  # NCCL has logged the reason


class _Disposal:
    """Closes a communicator's connections at once, and frees its memory two rounds later.

    ncclCommDestroy waits for a thread that looks up only every half second. After ncclCommFinalize, which
    CuPy lacks, that thread ends by itself. Destroying in the background is no way out: freeing GPU memory
    waits for the kernels that are being timed.
    """

    def __init__(self) -> None:
        self._finalize = getattr(ctypes.CDLL(nccl_library()), "ncclCommFinalize", None)
        self._finalized: deque[Any] = deque()

    def retire(self, comm: Any) -> None:
        """Take a communicator whose work is done."""
        if self._finalize is None or self._finalize(ctypes.c_void_p(comm.comm)):
            comm.destroy()
            return
        # That thread frees GPU memory as it ends, which would hold up CUDA calls in the next round.
        Deadline(_LONGEST_CLOSING_S).wait_for(lambda: not _has_thread(_CLOSING_THREAD))
        self._finalized.append(comm)
        if len(self._finalized) > _MOST_FINALIZED:
            self._finalized.popleft().destroy()


def _has_thread(name: str) -> bool:
    return any(
        (read_text(task / "comm") or "").startswith(name) for task in Path("/proc/self/task").iterdir()
    )
