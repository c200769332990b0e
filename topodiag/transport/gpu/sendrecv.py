"""A pair's timed loop of NCCL sends and receives."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from topodiag.arrays import Bytes
from topodiag.transport import pattern
from topodiag.transport.gpu.cuda import cupy, nccl
from topodiag.transport.gpu.device import Device
from topodiag.transport.protocol import Load, Part

_HELD_MESSAGES = 256
"""How many are queued before the stream is let go: well within CUDA's launch queue."""
_HELD_TRIPS = 64
_BRIEF_S = 0.002


class SendRecv:
    """One communicator's pair. A communicator of one rank sends to itself."""

    _load: Load
    _ring_bytes: int

    def __init__(self, device: Device, comm: Any, part: Part) -> None:
        self._device, self._comm, self._part = device, comm, part
        self._peer = (part.position + 1) % len(part.members)
        self._graph: Any = None
        self.agree(True)  # the first group that names a peer connects to it

    def stage(self, load: Load) -> None:
        """Fill the send ring, poison the receive ring, and capture the graph if there is to be one."""
        device, part = self._device, self._part
        self._load, self._graph = load, None
        self._ring_bytes = length = load.ring_bytes(device.ring_limit_bytes)
        if part.sends:
            tile = pattern.make_tile(part.rank, part.serial)
            device.outgoing.reserve(length)
            device.outgoing.repeat(tile, length)
            if load.plant_wrong_byte:
                offset, value = pattern.wrong_byte(tile, length)
                device.outgoing.set(value, 1, offset)
        if part.receives:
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
                # Now the peer cannot send before our clock runs. In a brief run this would be in the figure.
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
        if self._part.position:
            comm.recv(device.incoming.pointer + at, *message)
        comm.send(device.outgoing.pointer + at, *message)
        sent.record(device.stream)
        if not self._part.position:
            comm.recv(device.incoming.pointer + at, *message)

    def pad(self, willing: bool) -> bool:
        """Queue about one more group if both ends are willing; tell whether they were."""
        if not self.agree(willing):
            return False
        load = self._load
        # Enough to outlast the gap before the next call, and no more than was timed.
        groups = int(10 * _BRIEF_S * load.gbytes_per_s * 1e9 / (load.size_bytes * load.agg_iters))
        self._launch(range(min(max(1, groups), load.iters)), padding=True)
        return True

    def agree(self, willing: bool) -> bool:
        """Tell the peer whether we are willing, and return whether both are."""
        device = self._device
        device.flags.set(willing, 1)
        self._swap_flags()
        return bool(device.flags.read(device.staging[:1], offset=1)[0]) and willing

    def verify(self) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        tile = pattern.make_tile(self._part.peer, self._part.serial)
        return pattern.describe_damage(self._received(), tile)

    def _received(self) -> Iterator[Bytes]:
        device, length = self._device, self._ring_bytes * self._part.receives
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
        sends, receives, peer, byte = self._part.sends, self._part.receives, self._peer, nccl.NCCL_UINT8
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
