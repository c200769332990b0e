"""What the transports that work in host memory share: their buffers, and the timing of round trips."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from topodiag.arrays import Bytes
from topodiag.errors import InputError
from topodiag.transport import pattern
from topodiag.transport.protocol import Burst, Load, Member
from topodiag.units import format_size

RING_LIMIT_BYTES = 32 * 2**20


class PairBuffers:
    """The rings of one staged load. A direction that is not used has an empty one."""

    def __init__(self, member: Member, load: Load, rings: tuple[Bytes, Bytes] | None = None) -> None:
        """`rings` are the outgoing and the incoming one, for a transport that has memory of its own."""
        length = len(rings[0]) if rings else load.ring_bytes(RING_LIMIT_BYTES)
        require_memory(2 * length)
        outgoing, incoming = rings or (np.empty(length, np.uint8), np.empty(length, np.uint8))
        self._member = member
        self.outgoing: Bytes = outgoing[: length * member.sends]
        self.incoming: Bytes = incoming[: length * member.receives]
        self.incoming[:] = pattern.POISON
        tile = pattern.make_tile(member.rank, member.serial)
        pattern.fill(self.outgoing, tile)
        if load.plant_wrong_byte and member.sends:
            offset, value = pattern.wrong_byte(tile, length)
            self.outgoing[offset] = value

    def verify(self) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        step = pattern.PIECE_BYTES
        pieces = (self.incoming[start : start + step] for start in range(0, len(self.incoming), step))
        return pattern.describe_damage(pieces, pattern.make_tile(self._member.peer, self._member.serial))


class HostBuffer:
    """Memory that grows as needed."""

    def __init__(self) -> None:
        self.bytes: Bytes = np.empty(0, np.uint8)

    def reserve(self, length: int) -> None:
        """Make room for `length` bytes; what it held may be lost."""
        if length > len(self.bytes):
            require_memory(2 * length)
            self.bytes = np.empty(length, np.uint8)

    def set(self, value: int, length: int, offset: int = 0) -> None:
        """Set bytes to one value."""
        self.bytes[offset : offset + length] = value

    def repeat(self, tile: Bytes, length: int, offset: int = 0) -> None:
        """Fill `length` bytes with copies of the tile."""
        pattern.fill(self.bytes[offset : offset + length], tile)

    def read(self, into: Bytes, offset: int = 0) -> Bytes:
        """Return as many bytes as `into` holds; they need no copying."""
        return self.bytes[offset : offset + len(into)]


def require_memory(needed_bytes: int) -> None:
    """Refuse buffers that would have the kernel kill the rank."""
    if needed_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        raise InputError(f"{format_size(needed_bytes)} of buffers do not fit in memory", "lower --size")


def time_on_host(trip: Callable[[int], None], size_bytes: int, ring_bytes: int, count: int) -> list[float]:
    """Time `trip(offset)` through a ring of messages, after one untimed trip that waits for the peer."""
    offsets = [number * size_bytes % ring_bytes for number in range(count)]
    clock = time.perf_counter
    trip(0)
    times = [clock()]
    for offset in offsets:
        trip(offset)
        times.append(clock())
    return list(np.diff(times).tolist())


def with_cpu_wait(run: Callable[[], list[float]]) -> Burst:
    """Run some round trips between two looks at the wait for a CPU."""
    before = _cpu_wait_s()
    seconds = run()
    after = _cpu_wait_s()
    return Burst(seconds, None if before is None or after is None else max(after - before, 0.0))


def _cpu_wait_s() -> float | None:
    """Return how long this process's threads have been runnable without a CPU, from Linux's schedstat."""
    waits = []
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            _, waited_ns, timeslices = map(int, path.read_text().split())
            waits += [waited_ns] if timeslices else []  # a kernel that keeps no count gives zeros
    return sum(waits) / 1e9 if waits else None
