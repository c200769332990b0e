"""The transports by name."""

from topodiag.probe.seat import Seat
from topodiag.transport.nccl import NcclTransport
from topodiag.transport.protocol import Transport
from topodiag.transport.tcp import TcpTransport

TRANSPORTS = ("auto", "nccl", "mpi", "tcp")


def make_transport(name: str, seat: Seat) -> Transport:
    """Return a seat's transport."""
    if name == "mpi":
        from topodiag.transport.mpi import MpiTransport  # importing it needs an MPI library

        return MpiTransport()
    return NcclTransport(seat) if name == "nccl" else TcpTransport(seat)
