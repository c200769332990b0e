"""A deadline around a library call that may never return."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from topodiag.control.deadline import Deadline


@contextmanager
def exit_after(timeout_s: float, status: int, message: str = "", linger_s: float = 0.0) -> Iterator[None]:
    """Exit with `status` if the block is still running in `timeout_s`. It must not hold the GIL."""
    done = threading.Event()

    def watch() -> None:
        deadline = Deadline(timeout_s)
        while not done.wait(0.2):
            if deadline.passed():
                if message:
                    print(f"topodiag: {message}", file=sys.stderr, flush=True)
                time.sleep(linger_s)
                os._exit(status)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
