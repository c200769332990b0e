"""The worker's one GPU, and what it keeps there between rounds."""

from topodiag.transport.gpu.cuda import DeviceBuffer, cupy, pinned_bytes, runtime
from topodiag.transport.gpu.gate import Gate
from topodiag.transport.pattern import PIECE_BYTES

RING_LIMIT_BYTES = 512 * 2**20
"""Several times any GPU's L2 cache, which a small ring would measure instead of the path."""


class Device:
    """The only GPU that the worker's profile lets it see."""

    def __init__(self) -> None:
        runtime.setDevice(0)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.gate = Gate(self.stream)
        self.start, self.stop = cupy.cuda.Event(), cupy.cuda.Event()
        self.outgoing, self.incoming, self.flags = (DeviceBuffer(self.stream) for _ in range(3))
        self.flags.reserve(2)
        self.staging = pinned_bytes(PIECE_BYTES)
        self.ring_limit_bytes: int = min(RING_LIMIT_BYTES, runtime.memGetInfo()[0] // 8)
