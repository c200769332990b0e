"""Join the other ranks, by whatever the launcher provides."""

import resource
from contextlib import suppress

from topodiag.control.codec import Codec
from topodiag.control.launcher import under_torchrun
from topodiag.control.mpi import Blame, MpiControl
from topodiag.control.protocol import Control
from topodiag.control.torch_store import TorchStoreControl


def connect(
    timeout_s: float, codec: Codec, interface: str | None = None, blame: Blame | None = None
) -> Control:
    """Return this rank's way to the others. Anyone may write to torchrun's store, so it uses `codec`."""
    # Over TCP, rank 0 holds a socket for every rank, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return (
        TorchStoreControl(timeout_s, codec) if under_torchrun() else MpiControl(timeout_s, interface, blame)
    )
