"""What ranks need of their launcher's library, and the choice between MPI and torchrun's store."""

import resource
import time
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from topodiag.control import exit_monitor
from topodiag.control.launcher import under_torchrun
from topodiag.control.mpi import Blame, MpiControl
from topodiag.control.torch_store import Codec, TorchStoreControl

_FLUSH_OUTPUT_S = 0.3


class Control(Protocol):
    """Messages between rank 0 and each of the others. No call waits for another rank."""

    rank: int
    size: int
    description: str
    """The library and its version."""
    interface: str | None
    """The network interface that these messages are restricted to, if any."""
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
    exit_monitor.dismiss()
    time.sleep(_FLUSH_OUTPUT_S)
    control.abort(status)


def connect(
    timeout_s: float, codec: Codec, interface: str | None = None, blame: Blame | None = None
) -> Control:
    """Connect to the other ranks. Anyone may write to torchrun's store, so it uses `codec`."""
    # Over TCP, rank 0 holds a socket for every rank, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return (
        TorchStoreControl(timeout_s, codec) if under_torchrun() else MpiControl(timeout_s, interface, blame)
    )
