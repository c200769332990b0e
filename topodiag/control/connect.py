"""Join the other ranks, by whatever the launcher provides."""

from topodiag.control.mpi import MpiControl
from topodiag.control.protocol import Control


def connect(timeout_s: float) -> Control:
    """Return this rank's way to the others."""
    return MpiControl(timeout_s)
