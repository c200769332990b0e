"""A rank's part in a pair's ping-pong, and the few figures that it sends to rank 0."""

from typing import NamedTuple

import numpy as np

from topodiag.control.deadline import Deadline
from topodiag.transport.protocol import Load, Transport

_FAST_SHARE = 0.1


class RoundTrips(NamedTuple):
    """Seconds for one round trip."""

    median_s: float
    fast_s: float
    """The time that the fastest tenth kept to."""
    cpu_wait_s: float | None
    """How long this rank waited for a CPU in the usual burst; None where the kernel does not count it."""


def play(transport: Transport, load: Load, n_bursts: int, deadline: Deadline) -> RoundTrips:
    """Run the staged load several times, so that one long stall does not pass for a host that is busy."""
    bursts = [transport.ping_pong(deadline) for _ in range(n_bursts)]
    fast_s, median_s = np.quantile([s for burst in bursts for s in burst.seconds], (_FAST_SHARE, 0.5))
    waits = [burst.cpu_wait_s / load.iters for burst in bursts if burst.cpu_wait_s is not None]
    return RoundTrips(float(median_s), float(fast_s), float(np.median(waits)) if waits else None)
