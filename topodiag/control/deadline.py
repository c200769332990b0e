"""Deadlines that count only the time in which this process ran, and a watchdog for calls that hang."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

from topodiag.messages import printable

LONGEST_TICK_S = 1.0
"""A longer gap between two polls means that this process was itself stopped, and is not counted."""
_ASK_EVERY_S = 0.05


class Deadline:
    """A time limit, to be polled several times a second."""

    def __init__(
        self,
        seconds: float,
        clock: Callable[[], float] = time.monotonic,
        is_called_off: Callable[[], bool] | None = None,
    ) -> None:
        """`is_called_off` is asked now and then whether there is still any point in waiting."""
        self.seconds = seconds
        self.waited_s = self._asked_s = 0.0
        self.called_off = False
        self._is_called_off = is_called_off
        self._clock = clock
        self._last_poll = clock()

    def passed(self) -> bool:
        """Tell whether the time is up, or the wait was called off."""
        now = self._clock()
        self.waited_s += min(now - self._last_poll, LONGEST_TICK_S)
        self._last_poll = now
        if self._is_called_off and not self.called_off and self.waited_s >= self._asked_s + _ASK_EVERY_S:
            self._asked_s, self.called_off = self.waited_s, self._is_called_off()
        return self.called_off or self.waited_s >= self.seconds

    def wait_for(self, done: Callable[[], object]) -> bool:
        """Poll until `done`; return False if time runs out. It sleeps: spinning ranks disturb the others."""
        started_s = self.waited_s
        while not done():
            if self.passed():
                return False
            time.sleep(min(0.005, max(0.0002, (self.waited_s - started_s) / 20)))
        return True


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
    """End this process from any thread, after a pause in which the launcher can pass on its output."""
    if message:
        print(f"topodiag: {printable(message)}", file=sys.stderr, flush=True)
    time.sleep(linger_s)
    os._exit(status)
