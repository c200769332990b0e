"""The transports by name."""

from topodiag.probe.binding import Binding
from topodiag.transport.nccl import NcclTransport
from topodiag.transport.protocol import Transport
from topodiag.transport.tcp import TcpTransport
from topodiag.transport.worker import Worker

TRANSPORTS = ("auto", "nccl", "mpi", "tcp")


def make_transport(name: str, binding: Binding, timeout_s: float, spare: Worker | None) -> Transport:
    """Return a binding's transport. Only NCCL has a use for a spare worker."""
    if name == "nccl":
        return NcclTransport(binding, timeout_s, spare)
    if spare:
        spare.kill()
    if name == "mpi":
        from topodiag.transport.mpi import MpiTransport  # importing it needs an MPI library

        return MpiTransport()
    return TcpTransport(binding)
