"""How fast the `rdma` transport can post writes from one core, against a library that completes them at once.

python -m benchmarks.rdma_loop   # needs gcc and libibverbs' headers

No byte moves, so this is the ceiling that Python sets, and says nothing of any NIC.
"""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from tabulate import tabulate

from tests.lab.instant_verbs import DEVICES, build_library, in_place_of_libibverbs
from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.schedule.rounds import EXCHANGE, PINNED
from topodiag.transport.protocol import Load, Member
from topodiag.transport.rdma import RING_LIMIT_BYTES, RdmaTransport
from topodiag.units import format_size

TARGET_GBITS_PER_S = 800
SIZES = (2**12, 2**16, RING_LIMIT_BYTES // 4)
"""The second is `ib_write_bw`'s default, and the last is ours."""
QUEUE_PAIRS = (1, 4)
SECONDS, REPEATS = 0.2, 5


def gbits_per_s(size_bytes: int, queue_pairs: int) -> float:
    """Time rounds as long as a job's at the target rate, on queue pairs that are their own peers."""
    rate, deadline = TARGET_GBITS_PER_S / 8, Deadline(600)
    binding = Binding(0, "host", 0, "host/0", nics=DEVICES[:1], gbytes_per_s=rate, queue_pairs=queue_pairs)
    load = Load(size_bytes, iters=round(SECONDS * rate * 1e9 / size_bytes), gbytes_per_s=rate)
    with closing(RdmaTransport(binding)) as transport:
        offer = transport.offer(Member(EXCHANGE, (0,), 0, PINNED, 1), deadline)
        transport.connect([offer, offer], deadline)
        seconds = []
        for _ in range(REPEATS):
            transport.stage(load, deadline)
            seconds.append(transport.transfer(deadline))
    return 8 * load.total_bytes / median(seconds) / 1e9


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        with in_place_of_libibverbs(build_library(Path(scratch)), root, copies=0):
            rates = {size: [gbits_per_s(size, count) for count in QUEUE_PAIRS] for size in SIZES}
    headers = ["message", *(f"Gbit/s, queue pairs: {count}" for count in QUEUE_PAIRS)]
    print(tabulate([[format_size(size), *own] for size, own in rates.items()], headers, floatfmt=",.0f"))
    if min(rates[SIZES[-1]]) < TARGET_GBITS_PER_S:
        sys.exit(f"under the target of {TARGET_GBITS_PER_S} Gbit/s")


if __name__ == "__main__":
    main()
