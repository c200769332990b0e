"""The little that ranks need of their launcher's library. No call waits for another rank."""

import time
from typing import Any, NoReturn, Protocol

from topodiag.control import witness

_LAST_WORDS_S = 0.3


class Control(Protocol):
    """Messages between rank 0 and each of the others."""

    rank: int
    size: int
    description: str
    """The library and its version."""
    interface: str | None
    """The one that we hold these messages to, if any."""
    remedy: str
    """What to do if they do not get through."""

    def send(self, rank: int, message: Any) -> None:
        """Start sending a message."""

    def flushed(self) -> bool:
        """Push on with the messages being sent; tell whether all have left."""

    def poll(self) -> tuple[int, Any] | None:
        """Return the next message that has arrived, after its sender's rank."""

    def close(self, status: int, timeout_s: float) -> None:
        """Leave together with the other ranks; if they do not come in time, exit with `status`."""

    def abort(self, status: int) -> NoReturn:
        """End every rank now."""


def abort_after_output(control: Control, status: int) -> NoReturn:
    """End every rank after a pause: a launcher drops output that it has not yet passed on."""
    witness.dismiss()
    time.sleep(_LAST_WORDS_S)
    control.abort(status)
