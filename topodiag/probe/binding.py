"""What an active rank is bound to. Every rank imports this, so it stays light."""

from dataclasses import dataclass
from typing import Literal

NicKind = Literal["rdma", "efa", "plugin", "ethernet", "none"]
"""`plugin` is any other NIC that a network plugin of NCCL drives, such as Slingshot's."""


@dataclass(frozen=True)
class Binding:
    """A rank's endpoint, and the devices that it drives."""

    rank: int
    host: str
    endpoint: int
    label: str
    turn: int = 0
    """Its place among the ranks whose GPUs share this endpoint."""
    gpu_bus_id: str | None = None
    gpu_uuid: str | None = None
    shares_gpu: bool = False
    fenced: bool = False
    """The host's ranks may not open each other's GPUs, so NCCL cannot connect them."""
    nics: tuple[str, ...] = ()
    nic_kind: NicKind = "none"
    interface: str | None = None
    """The network interface that sockets bind to."""
    address: str | None = None
    bootstrap_interface: str | None = None
    """Off the rails, for the sockets over which NCCL sets its connections up."""
    cpus: tuple[int, ...] = ()
    gbytes_per_s: float | None = None
    """The line rate, from the topology or else from the NIC."""
    channels: int = 2
    """NCCL's channels for a network peer: the same on every binding, as both ends of a pair must agree."""
    host_devices: tuple[str, ...] = ()
    """Under `mpi`, which chooses for itself: the ports and interfaces of all the host's rails."""
    plane: int = 0
    """A GPU with several ports drives one at a time. Its rank has a binding for each, in another plane."""
    other_planes: tuple["Binding", ...] = ()
    """In plane 0, the same GPU's other bindings. A collective is not pinned, and may use them all at once."""
    gpudirect: bool | None = None
    """Whether NCCL can be expected to use GPUDirect between the GPU and the NICs."""
    queue_pairs: int = 1
    """For each of NCCL's connections, or each flow of `rdma`: like `channels`, the same on every binding."""
    nccl_topology: str | None = None
    """For `NCCL_TOPO_FILE`, where nothing else would hold a plugin to these NICs."""

    def verbs_queue_pairs(self, steered: bool) -> int:
        """Return how many queue pairs carry a flow of `rdma`. One that is steered keeps to a single path."""
        return 1 if steered else self.queue_pairs

    @property
    def devices(self) -> tuple[str, ...]:
        """Return what its bytes pass through: the interface on Ethernet, and else the NICs."""
        return (self.interface or "",) if self.nic_kind == "ethernet" else self.nics

    @property
    def avoids_sockets(self) -> bool:
        """Tell whether traffic over NCCL's sockets would have left its path."""
        return self.nic_kind in ("rdma", "efa", "plugin")

    @property
    def named_in_log(self) -> bool:
        """Tell whether NCCL's log calls the NICs as we do. Plugins have names of their own."""
        return self.nic_kind not in ("efa", "plugin")
