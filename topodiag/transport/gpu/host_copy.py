"""The rate of copies between a GPU and page-locked host memory, as in nvbandwidth's `memcpy_ce` tests."""

from topodiag.transport.gpu.cuda import cupy

_COPY_BYTES = 64 * 2**20


class HostCopy:
    """Runs in a worker that sees one GPU, on the CPUs near it."""

    def __init__(self) -> None:
        runtime = cupy.cuda.runtime
        runtime.setDevice(0)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        host, device = runtime.hostAlloc(_COPY_BYTES, 0), runtime.malloc(_COPY_BYTES)
        self._ways = (device, host, runtime.memcpyHostToDevice), (host, device, runtime.memcpyDeviceToHost)

    def open(self) -> None:
        """Return once CUDA has started."""

    def measure(self, seconds: float) -> float:
        """Return the GB/s of the slower direction."""
        return min(self.both_ways(seconds))

    def both_ways(self, seconds: float) -> list[float]:
        """Return the GB/s to the GPU, and from it. The first half of the time lets an idle link train up."""
        rates = []
        for way in self._ways * 2:
            count = max(1, round(seconds / 4 / self._time(way, 1)))
            rates.append(count * _COPY_BYTES / self._time(way, count) / 1e9)
        return rates[2:]

    def _time(self, way: tuple[int, int, int], count: int) -> float:
        (target, source, kind), start, stop = way, cupy.cuda.Event(), cupy.cuda.Event()
        start.record(self._stream)
        for _ in range(count):
            cupy.cuda.runtime.memcpyAsync(target, source, _COPY_BYTES, kind, self._stream.ptr)
        stop.record(self._stream)
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) / 1e3
