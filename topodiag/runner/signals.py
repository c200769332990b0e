"""SIGTERM and Ctrl-C: rank 0 stops measuring and reports, while the other ranks stay alive for it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Signals:
    """Remembers a request to stop, and raises KeyboardInterrupt only where that is safe."""

    def __init__(self) -> None:
        self.received = False
        self._raising = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.receive)

    def receive(self, *_: object) -> None:
        """Take a request to stop, from a signal or from another rank."""
        self.received = True
        if self._raising:
            self._raising = False  # launchers often deliver one twice
            raise KeyboardInterrupt

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a request to stop, even an earlier one, end the block."""
        self._raising = True
        try:
            if self.received:
                self.receive()
            yield
        finally:
            self._raising = False
