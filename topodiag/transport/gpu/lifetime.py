"""Watch a communicator for errors while it is in use, and get rid of it without holding up the next round."""

import ctypes
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from topodiag.control.deadline import Deadline
from topodiag.probe.sysfs import read_text
from topodiag.transport.gpu.cuda import nccl, nccl_library
from topodiag.transport.worker import LIBRARY_FAILED

_LOOK_EVERY_S = 0.05
_IN_PROGRESS = 7
_MOST_FINALIZED = 2
_CLOSING_THREAD = "NCCL Service"
"""The one that closes the connections, as NCCL names it under NCCL_SET_THREAD_NAME."""
_LONGEST_CLOSING_S = 1.0


class Watch:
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


class Disposal:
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
