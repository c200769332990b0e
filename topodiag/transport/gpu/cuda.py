"""The worker's one GPU: CuPy's bindings, loaded in one place, and the stream and memory that outlast a round.

Only copies and memset are used, so NVRTC is not needed.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from topodiag.arrays import Bytes
from topodiag.errors import InputError
from topodiag.transport.pattern import PIECE_BYTES
from topodiag.transport.protocol import TransferError
from topodiag.units import format_size

_CUDA_ERROR_NOT_INITIALIZED = 3
_REMEDY = "install topodiag with its `cuda12` or `cuda13` extra, whichever the driver supports"

_RING_LIMIT_BYTES = 512 * 2**20
"""Several times any GPU's L2 cache, which a small ring would measure instead of the path."""

_WAIT_UNTIL_EQUAL = 1
_LONGEST_HOLD_S = 0.25
"""A launch blocks if a queue fills while the stream is held; the gate then opens by itself."""


try:
    import cupy
    from cupy.cuda import nccl, runtime
except ImportError as error:
    raise TransferError(f"CuPy cannot be loaded ({' '.join(str(error).split())[:160]}): {_REMEDY}") from None
if not nccl.available:
    raise TransferError(f"CuPy cannot load NCCL: {_REMEDY}")


__all__ = ["Device", "cupy", "has_started", "nccl", "nccl_library", "nccl_versions", "runtime"]


def has_started() -> bool:
    """Tell whether CUDA has read its environment, after which CUDA_VISIBLE_DEVICES chooses nothing."""
    status: int = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED


def nccl_library() -> str | None:
    """Return the file of the NCCL really loaded: CuPy prefers a wheel's to the one on LD_LIBRARY_PATH."""
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next((path for path in mapped if "libnccl.so" in path), None)


def nccl_versions() -> tuple[tuple[str, str], ...]:
    """Return the versions of NCCL and CuPy, and NCCL's file."""
    major, rest = divmod(nccl.get_version(), 10_000)
    return (
        ("nccl", f"{major}.{rest // 100}.{rest % 100}"),
        ("nccl_library", nccl_library() or "unknown"),
        ("cupy", cupy.__version__),
    )


class Device:
    """The only GPU that the worker's profile lets it see."""

    def __init__(self) -> None:
        runtime.setDevice(0)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.gate = _Gate(self.stream)
        self.start, self.stop = cupy.cuda.Event(), cupy.cuda.Event()
        self.outgoing, self.incoming, self.flags = (_DeviceBuffer(self.stream) for _ in range(3))
        self.flags.reserve(2)
        self.staging = _pinned_bytes(PIECE_BYTES)
        self.ring_limit_bytes: int = min(_RING_LIMIT_BYTES, runtime.memGetInfo()[0] // 8)


class _DeviceBuffer:
    """GPU memory that grows as needed and is kept between rounds. Work on it goes through one stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._capacity = 0
        self.pointer = 0

    def reserve(self, length: int) -> None:
        """Make room for `length` bytes; what it held may be lost."""
        if length <= self._capacity:
            return
        runtime.free(self.pointer)
        self.pointer = self._capacity = 0
        if length > (free := runtime.memGetInfo()[0]):
            problem = (
                f"a buffer of {format_size(length)} does not fit in the GPU's free {free / 2**30:.1f} GiB"
            )
            raise InputError(problem, "lower --size, or end whatever else is using the GPU")
        self.pointer, self._capacity = runtime.malloc(length), length

    def set(self, value: int, length: int, offset: int = 0) -> None:
        """Set bytes to one value."""
        runtime.memsetAsync(self.pointer + offset, value, length, self._stream.ptr)

    def repeat(self, tile: Bytes, length: int, offset: int = 0) -> None:
        """Fill `length` bytes with copies of the tile, doubling what is there each time."""
        start, done = self.pointer + offset, min(len(tile), length)
        runtime.memcpyAsync(start, tile.ctypes.data, done, runtime.memcpyHostToDevice, self._stream.ptr)
        while done < length:
            count = min(done, length - done)
            runtime.memcpyAsync(start + done, start, count, runtime.memcpyDeviceToDevice, self._stream.ptr)
            done += count
        self._stream.synchronize()

    def read(self, into: Bytes, offset: int = 0) -> Bytes:
        """Copy bytes to the host, once the stream's earlier work is done."""
        source = self.pointer + offset
        runtime.memcpyAsync(into.ctypes.data, source, len(into), runtime.memcpyDeviceToHost, self._stream.ptr)
        self._stream.synchronize()
        return into


class _Gate:
    """A word of host memory that holds the stream back, so that Python's launches are not timed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._word = _pinned_bytes(4).view("<u4")
        self._wait = getattr(ctypes.CDLL("libcuda.so.1"), "cuStreamWaitValue32_v2", None)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold an idle stream for the block. Where the driver cannot, the work just starts at once."""
        self._word[0] = 0
        timer = threading.Timer(_LONGEST_HOLD_S, self._open)
        timer.start()
        try:
            if self._wait is not None:
                stream, address = ctypes.c_void_p(self._stream.ptr), ctypes.c_uint64(self._word.ctypes.data)
                self._wait(stream, address, 1, _WAIT_UNTIL_EQUAL)
            yield
        finally:
            self._open()
            timer.cancel()

    def _open(self) -> None:
        self._word[0] = 1


def _pinned_bytes(length: int) -> Bytes:
    """Return page-locked host memory, which lasts as long as the worker."""
    pointer = runtime.hostAlloc(length, 0)
    return np.frombuffer(memoryview((ctypes.c_uint8 * length).from_address(pointer)), np.uint8)
