"""Join the other ranks, by whatever the launcher provides."""

from topodiag.control.launcher import under_torchrun
from topodiag.control.mpi import MpiControl
from topodiag.control.protocol import Control
from topodiag.control.torch_store import TorchStoreControl


def connect(timeout_s: float) -> Control:
    """Return this rank's way to the others."""
    return TorchStoreControl(timeout_s) if under_torchrun() else MpiControl(timeout_s)
