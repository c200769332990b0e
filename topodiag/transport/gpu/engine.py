"""The calls that a rank makes of its worker."""

from typing import Any

from topodiag.schedule.cases import COLLECTIVE
from topodiag.transport.collective.work import Outcome, Work
from topodiag.transport.gpu.collectives import NcclCollectives
from topodiag.transport.gpu.cuda import has_started, nccl, nccl_versions
from topodiag.transport.gpu.device import Device
from topodiag.transport.gpu.lifetime import Disposal, Watch
from topodiag.transport.gpu.sendrecv import SendRecv
from topodiag.transport.protocol import Load, Part
from topodiag.transport.round_trips import Burst, with_cpu_wait


class Engine:
    """One GPU, and at most one communicator in use."""

    _part: Part
    _comm: Any
    _pair: SendRecv
    _collectives: NcclCollectives
    _nccl_id: bytes

    def __init__(self) -> None:
        self._device = Device()
        self._watch, self._disposal = Watch(), Disposal()

    @staticmethod
    def is_untouched() -> bool:
        """Tell whether the process can still be given another environment."""
        return not has_started()

    def describe(self) -> tuple[int, tuple[tuple[str, str], ...]]:
        """Return the memory that a ring may take, and the libraries' versions."""
        return self._device.ring_limit_bytes, nccl_versions()

    def offer(self, part: Part) -> bytes | None:
        """Return a new NCCL id, on the group's first rank."""
        self._part = part
        return self.hold(bytes(nccl.get_unique_id())) if part.position == 0 else None

    def hold(self, nccl_id: bytes) -> bytes:
        """Take the group's id, and return what will be given to NCCL."""
        self._nccl_id = nccl_id
        return self._nccl_id

    def connect(self) -> None:
        """Make the group's communicator."""
        part = self._part
        self._comm = nccl.NcclCommunicator(len(part.members), self._nccl_id, part.position)
        self._watch.follow(self._comm)
        if part.op == COLLECTIVE:
            self._collectives = NcclCollectives(self._device, self._comm, part)
        else:
            self._pair = SendRecv(self._device, self._comm, part)

    def stage(self, load: Load) -> None:
        """Get a pair's load ready."""
        self._pair.stage(load)

    def transfer(self) -> float:
        """Time the staged load."""
        return self._pair.transfer()

    def ping_pong(self) -> Burst:
        """Time the staged exchange as round trips."""
        return with_cpu_wait(self._pair.ping_pong)

    def pad(self, willing: bool) -> bool:
        """Queue padding if both ends are willing."""
        return self._pair.pad(willing)

    def verify(self) -> str | None:
        """Describe the wrong bytes received, if there are any."""
        return self._pair.verify()

    def stage_work(self, work: Work) -> None:
        """Get a collective ready."""
        self._collectives.stage(work)

    def run_work(self) -> Outcome:
        """Time and check the staged collective."""
        return self._collectives.run()

    def disconnect(self) -> None:
        """End the communicator."""
        self._device.stream.synchronize()
        for user in ("_pair", "_collectives"):  # NCCL waits for the communicator's graphs to go first
            vars(self).pop(user, None)
        self._watch.follow(None)
        if self._part.op == COLLECTIVE:  # its buffers can take gigabytes
            self._comm.destroy()
        else:
            self._disposal.retire(self._comm)
