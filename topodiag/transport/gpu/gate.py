"""Hold a stream while work is queued behind it, so that Python's launches are not in the timed region."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from topodiag.transport.gpu.cuda import pinned_bytes

_WAIT_UNTIL_EQUAL = 1
_LONGEST_HOLD_S = 0.25
"""A launch blocks if a queue fills while the stream is held; the gate then opens by itself."""


class Gate:
    """A word of host memory that the stream waits on."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._word = pinned_bytes(4).view("<u4")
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
