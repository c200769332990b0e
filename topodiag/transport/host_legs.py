"""What a meter's worker measures through verbs: a NIC in loopback, and one pair from host buffers."""

from collections.abc import Sequence
from typing import Any

from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.schedule.rounds import ONE_WAY, PINNED
from topodiag.transport.protocol import Load, Member
from topodiag.transport.rdma import RdmaTransport, nic_loopback_gbytes_per_s

_MESSAGE_BYTES, _FEWEST_MESSAGES = 2**20, 8
_NO_HURRY_S = 10.0
"""The meter ends this process long before."""


class HostLegs:
    """Runs in a worker, on the CPUs near the NICs."""

    _transport: RdmaTransport

    def open(self) -> None:
        """Return once the libraries have loaded."""

    def measure(self, seconds: float, nics: Sequence[str]) -> float:
        """Return the GB/s of an endpoint's ports in loopback, one after another and added up."""
        return sum(nic_loopback_gbytes_per_s(nic, seconds / len(nics)) for nic in nics)

    def offer(self, binding: Binding, sends: bool) -> Any:
        """Return what the partner needs to connect."""
        self._transport = RdmaTransport(binding)
        return self._transport.offer(
            Member(ONE_WAY, (0, 1), int(not sends), PINNED, 0), Deadline(_NO_HURRY_S)
        )

    def connect(self, offers: Sequence[Any]) -> bool:
        """Connect, given the sender's offer and then the receiver's."""
        self._transport.connect(offers, Deadline(_NO_HURRY_S))
        return True

    def transfer(self, total_bytes: int) -> float:
        """Move about so many bytes; return their GB/s on the receiver, and 0 on the sender."""
        size_bytes = min(_MESSAGE_BYTES, 1 << (total_bytes // _FEWEST_MESSAGES).bit_length())
        load, deadline = Load(size_bytes, iters=max(1, total_bytes // size_bytes)), Deadline(_NO_HURRY_S)
        self._transport.stage(load, deadline)
        seconds = self._transport.transfer(deadline)
        return load.total_bytes / seconds / 1e9 if seconds else 0.0
