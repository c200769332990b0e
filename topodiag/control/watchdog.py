"""A deadline around a library call that may never return."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

from topodiag.control.deadline import Deadline
from topodiag.terminal import printable


@contextmanager
def after(timeout_s: float, act: Callable[[], object]) -> Iterator[None]:
    """Call `act` from another thread if the block is still running in `timeout_s`."""
    done = threading.Event()

    def watch() -> None:
        deadline = Deadline(timeout_s)
        while not done.wait(0.2):
            if deadline.passed():
                act()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def exit_after(timeout_s: float, status: int, message: str = "") -> AbstractContextManager[None]:
    """Exit with `status` if the block is still running in `timeout_s`. It must not hold the GIL."""
    return after(timeout_s, lambda: exit_now(status, message))


def exit_now(status: int, message: str = "", linger_s: float = 0.0) -> NoReturn:
    """End this process from any thread, after a pause in which the launcher can pass on what was said."""
    if message:
        print(f"topodiag: {printable(message)}", file=sys.stderr, flush=True)
    time.sleep(linger_s)
    os._exit(status)
