"""Time a pair's round trips, and how long the process waited for a CPU meanwhile."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Burst(NamedTuple):
    """Round trips that ran back to back."""

    seconds: list[float]
    """What each took."""
    cpu_wait_s: float | None
    """For all of them together; None where the kernel does not count it."""


def cpu_wait_s() -> float | None:
    """Return how long this process's threads have been runnable without a CPU, from Linux's schedstat."""
    waits = []
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            _, waited_ns, timeslices = map(int, path.read_text().split())
            waits += [waited_ns] if timeslices else []  # a kernel that keeps no count gives zeros
    return sum(waits) / 1e9 if waits else None


def with_cpu_wait(run: Callable[[], list[float]]) -> Burst:
    """Run some round trips between two looks at the wait for a CPU."""
    before = cpu_wait_s()
    seconds = run()
    after = cpu_wait_s()
    return Burst(seconds, None if before is None or after is None else max(after - before, 0.0))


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
