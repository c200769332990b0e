"""The `rdma` transport: RDMA writes between host buffers, over reliable queue pairs. It needs no GPU.

Before a transfer each end tells the other where its ring is, and after it how long its own writes took.
Both notes are writes with immediate data into the peer's mailbox.
"""

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.probe.limits import allowed_cpus, choose_cpus
from topodiag.probe.rdma_ports import UnusablePort, read_rdma_port
from topodiag.transport.host import PairBuffers, require_memory, time_on_host, with_cpu_wait
from topodiag.transport.protocol import Burst, Load, Member, Readiness, TransferError, TransferTimeout
from topodiag.transport.verbs.objects import Address, Memory, NoAnswer, Port, QueuePair, SetupError
from topodiag.transport.verbs.writes import Sender, Stream, Target, depth_for

RING_LIMIT_BYTES = 4 * 2**20
"""Small enough to stay in the CPU's cache: a host's NICs together can outrun its memory."""
_UNKNOWN_GBYTES_PER_S = 50.0
_SAFE_PACKET_BYTES = 1024
"""The largest that fits Ethernet's default MTU."""
_PAGE_BYTES = 4096
_PROBE, _RING, _SECONDS, _INBOX = (_PAGE_BYTES * page for page in range(4))
"""Places in the mailbox. The first three are written from, and the same three again written to."""
_SPINS = 100
"""Polls for a round trip's answer, before other processes get a turn."""
_MTU_FIX = (
    "Give every switch port between them an MTU of at least 4200 on RoCE (4096 on InfiniBand), "
    "or lower the MTU of the hosts' interfaces to the switches'."
)


class Offer(NamedTuple):
    """What a peer needs to connect. It travels as plain tuples."""

    addresses: Sequence[Address]
    inbox: Target

    def packed(self) -> Any:
        """Return it in the form that any control channel carries."""
        return [tuple(address) for address in self.addresses], tuple(self.inbox)

    @classmethod
    def unpack(cls, packed: Any) -> "Offer":
        """Undo `packed`."""
        return cls([Address(*address) for address in packed[0]], Target(*packed[1]))


class RdmaTransport:
    """The ports and memory last for the job, and the queue pairs for a round."""

    _member: Member
    _load: Load
    _buffers: PairBuffers
    _sender: Sender
    _mailbox: Memory
    _peer_inbox: Target
    _peer_port: str

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._ports: list[Port] = []
        self._rings: Memory | None = None
        self._stream: Stream | None = None
        self._peer_ring: Target | None = None
        self._job, self._round = ExitStack(), ExitStack()
        self._has_failed = False

    def prepare(self, profile: str, deadline: Deadline) -> Readiness:
        """Move to the CPUs near the NIC, so that the buffers come to lie on its NUMA node."""
        if self._binding.cpus:
            with suppress(OSError):
                os.sched_setaffinity(0, choose_cpus(self._binding.cpus, allowed_cpus()))
        return Readiness(RING_LIMIT_BYTES)

    def source(self) -> tuple[str, str | None] | None:
        """Return the IP address and interface that packets leave from; None but on one port of RoCE v2."""
        with suppress(UnusablePort):
            port = read_rdma_port(self._binding.nics[0])
            if port.source_address and len(self._binding.nics) == 1:
                return port.source_address, port.interface
        return None

    def offer(self, member: Member, deadline: Deadline) -> Any:
        """Make the queue pairs, on each of the endpoint's ports in turn."""
        self._member = member
        if not self._ports:
            self._open()
        elif self._has_failed:
            for port in self._ports:
                port.read_settings()
        self._reserve(RING_LIMIT_BYTES)
        count = self._binding.verbs_queue_pairs(steered=member.source_port is not None)
        depth = depth_for((self._binding.gbytes_per_s or _UNKNOWN_GBYTES_PER_S) / count)
        ports = (self._ports[number % len(self._ports)] for number in range(count))
        self._sender = sender = Sender(
            [self._round.enter_context(closing(QueuePair(p, depth))) for p in ports]
        )
        return Offer(
            [pair.address for pair in sender.queue_pairs], sender.target_in(self._mailbox, _INBOX)
        ).packed()

    def _open(self) -> None:
        with ExitStack() as undo:
            ports = [undo.enter_context(closing(Port(name))) for name in self._binding.nics]
            self._mailbox = undo.enter_context(closing(Memory(ports, 2 * _INBOX)))
            self._ports, self._job = ports, undo.pop_all()

    def _reserve(self, ring_bytes: int) -> Memory:
        """Return memory whose halves each hold a ring: the outgoing one, then the incoming one."""
        if self._rings is None or len(self._rings.bytes) < 2 * ring_bytes:
            require_memory(2 * ring_bytes)
            self._free_rings()
            self._rings = Memory(self._ports, 2 * _PAGE_BYTES * -(-ring_bytes // _PAGE_BYTES))
        return self._rings

    def _free_rings(self) -> None:
        if self._rings:
            self._rings.close()
        self._rings = None

    def connect(self, offers: Sequence[Any], deadline: Deadline) -> None:
        """Get the queue pairs ready. They send nothing yet: a peer that is not ready would drop it."""
        peer = Offer.unpack(offers[1 - self._member.position])
        self._peer_inbox, self._peer_port = peer.inbox, peer.addresses[0].port_name
        for own, address in zip(self._sender.queue_pairs, peer.addresses, strict=True):
            own.connect(address, deadline.seconds, self._member.source_port)

    def greet(self, deadline: Deadline) -> None:
        """Send a small packet and then a full one over each queue pair.

        They take the same path, so losing only the second tells a small MTU from a dead cable. A new
        connection at a lower MTU could be hashed past the fault.
        """
        self._probe(lambda _: _SAFE_PACKET_BYTES, deadline)
        try:
            self._probe(lambda pair: pair.mtu_bytes, deadline)
        except NoAnswer as error:
            pair = self._sender.queue_pairs[0]
            if pair.mtu_bytes <= _SAFE_PACKET_BYTES:
                raise
            problem = (
                f"the path to {self._peer_port} carries packets of {_SAFE_PACKET_BYTES} bytes, "
                f"but loses those of the ports' MTU, {pair.mtu_bytes}"
            )
            raise SetupError(problem, _MTU_FIX, "mtu") from error

    def _probe(self, length: Callable[[QueuePair], int], deadline: Deadline) -> None:
        sender = self._sender
        for number, pair in enumerate(sender.queue_pairs):
            sender.aim(self._mailbox, self._peer_inbox, number, notify=False)
            sender.write(_PROBE, length(pair))
        _wait_for(sender.collect, deadline)

    def stage(self, load: Load, deadline: Deadline) -> None:
        """Fill the send buffer and poison the receive buffer."""
        length = load.ring_bytes(RING_LIMIT_BYTES)
        rings = self._reserve(length)
        half = len(rings.bytes) // 2
        self._load, self._peer_ring, self._stream = load, None, None
        self._buffers = PairBuffers(self._member, load, (rings.bytes[:length], rings.bytes[half:][:length]))
        if self._member.sends:
            rate = load.gbytes_per_s or self._binding.gbytes_per_s or _UNKNOWN_GBYTES_PER_S
            self._stream = Stream(self._sender, rings, load.size_bytes, length, load.messages, rate)

    def _swap_rings(self, deadline: Deadline) -> Target:
        """Return the peer's ring, once the peer has staged it."""
        if self._peer_ring is None:
            assert self._rings
            own = self._sender.target_in(self._rings, len(self._rings.bytes) // 2)
            layout = struct.Struct(f"<Q{len(own.keys)}I")
            address, *keys = self._swap(_RING, layout, (own.address, *own.keys), deadline)
            self._peer_ring = Target(address, keys)
        return self._peer_ring

    def _swap(
        self, place: int, layout: struct.Struct, note: Sequence[float], deadline: Deadline, busy: bool = False
    ) -> tuple[Any, ...]:
        """Send a note and return the peer's. If `busy`, the stream goes on meanwhile."""
        sender, first = self._sender, self._sender.queue_pairs[0]
        layout.pack_into(self._mailbox.bytes.data, place, *note)
        sender.aim(self._mailbox, self._peer_inbox)
        sender.write(place, layout.size)
        ours, has_come = sender.n_posted, False

        def swapped() -> bool:
            nonlocal has_come
            sender.collect()
            has_come = has_come or first.has_received()
            return has_come and sender.n_completed >= ours

        if busy and self._stream:
            self._stream.keep_up(lambda: swapped() or deadline.passed())
        _wait_for(swapped, deadline)
        first.post_receive()
        return layout.unpack_from(self._mailbox.bytes.data, _INBOX + place)

    def transfer(self, deadline: Deadline) -> float:
        """Move the staged load; return the seconds that the peer's writes took to arrive."""
        target, padded = self._swap_rings(deadline), self._load.padded
        seconds = self._stream.run(target, padded, deadline.passed) if self._stream else 0.0
        if seconds is None:
            raise TransferTimeout(deadline)
        return float(self._swap(_SECONDS, struct.Struct("<d"), [seconds], deadline, padded)[0])

    def ping_pong(self, deadline: Deadline) -> Burst:
        """Time the staged exchange as round trips, over the first queue pair."""
        target, sender, first = self._swap_rings(deadline), self._sender, self._sender.queue_pairs[0]
        assert self._rings
        sender.aim(self._rings, target)
        size, answers = self._load.size_bytes, self._member.position == 1

        def receive() -> None:
            spins = 0
            while not first.has_received():
                if (spins := spins + 1) > _SPINS:
                    sender.collect()
                    os.sched_yield()
                    if deadline.passed():
                        raise TransferTimeout(deadline)

        def trip(offset: int) -> None:
            if answers:
                receive()
            sender.write(offset, size)
            first.post_receive()  # these two run while the message is on its way
            sender.collect()
            if not answers:
                receive()

        burst = with_cpu_wait(lambda: time_on_host(trip, size, len(self._buffers.outgoing), self._load.iters))
        _wait_for(sender.collect, deadline)
        return burst

    def pad(self, stop: Callable[[], bool], new_deadline: Callable[[], Deadline]) -> None:
        """Go on writing the same bytes until `stop`, then let the queues run empty."""
        if self._stream:
            with suppress(TransferError):  # the measurement is made, and the next round will meet the fault
                self._stream.keep_up(stop)
                _wait_for(self._sender.collect, new_deadline())

    def verify(self, deadline: Deadline) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        return self._buffers.verify()

    def disconnect(self, broken: bool, deadline: Deadline) -> None:
        """Destroy the queue pairs."""
        self._has_failed = broken
        self._round.close()

    def close(self) -> None:
        """Release the queue pairs, the memory and the devices."""
        self._round.close()
        self._free_rings()
        self._job.close()
        self._ports = []


def _wait_for(done: Callable[[], bool], deadline: Deadline) -> None:
    if not deadline.wait_for(done):
        raise TransferTimeout(deadline)


def nic_loopback_gbytes_per_s(nic: str, seconds: float = 0.5, timeout_s: float = 5.0) -> float:
    """Return the rate of writes between two queue pairs of one port, which cross its PCIe link both ways.

    The memory lies on the calling thread's NUMA node. Raise TransferError: if the host's software or settings
    are at fault, a `SetupError`, which has a `fix` and a `cause`.
    """
    with ExitStack() as stack:
        port = stack.enter_context(closing(Port(nic)))
        memory = stack.enter_context(closing(Memory([port], 2 * RING_LIMIT_BYTES)))
        depth = depth_for(_UNKNOWN_GBYTES_PER_S)
        near, far = (stack.enter_context(closing(QueuePair(port, depth))) for _ in range(2))
        near.connect(far.address, timeout_s)
        far.connect(near.address, timeout_s)
        sender, size_bytes = Sender([near]), RING_LIMIT_BYTES // 4
        deadline, count, rate = Deadline(timeout_s), 1, _UNKNOWN_GBYTES_PER_S
        while True:
            stream = Stream(sender, memory, size_bytes, RING_LIMIT_BYTES, count, rate)
            taken_s = stream.run(sender.target_in(memory, RING_LIMIT_BYTES), False, deadline.passed)
            if taken_s is None:
                raise TransferTimeout(deadline)
            rate = count * size_bytes / taken_s / 1e9
            if taken_s >= seconds / 2:
                return rate
            count = round(count * min(16, seconds / taken_s))
