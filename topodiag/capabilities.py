"""What each source of measurements can show: our transports, the simulator, and other tools' files.

Code asks `capabilities(launch.transport)`, and never compares a transport's name:

    >>> capabilities("nccl").can_clear("tcp"), capabilities("tcp").can_clear("nccl")
    (True, False)

To add a transport, write a class that follows `transport.protocol.Transport`, as `transport/tcp.py` does,
and add one `register` line below. `--transport`, its help, suites and contracts then offer it.
"""

from dataclasses import dataclass
from enum import Flag, auto

from topodiag.errors import InputError

AUTO = "auto"
"""In place of a transport's name: choose one that suits the hosts."""


class Layer(Flag):
    """The hardware and software that traffic passes through, and in which it can therefore meet a fault."""

    NIC = auto()
    """The NICs, with the cables and switches between them."""
    RDMA = auto()
    GPU = auto()
    """GPU memory, and the PCIe or NVLink path to it."""
    NCCL = auto()


NO_LAYER = Layer(0)
EVERY_LAYER = ~NO_LAYER


@dataclass(frozen=True)
class Capabilities:
    """One source of measurements. The defaults claim nothing."""

    name: str
    """As in `Launch.transport`."""
    tests: Layer = NO_LAYER
    implementation: str = ""
    """`module:Class` of a transport that a job can run. It is imported when a rank first needs it."""
    chooses_rail: bool = False
    """It can send through a given NIC. `Launch.rails_chosen` says whether a run did."""
    collectives: bool = False
    """A job can run collectives over it, and they are then compared with their peers."""
    uses_mpi: bool = False
    """MPI carries its data, on a network of MPI's choosing. It cannot run under torchrun."""
    imported: bool = False
    """Another tool measured, and we read its files."""
    from_logs: bool = False
    """Each value is the mean of a long run at an unknown time, and only that tool can repeat it."""

    @property
    def runnable(self) -> bool:
        """Tell whether `--transport` takes this name."""
        return bool(self.implementation)

    @property
    def inspects_hosts(self) -> bool:
        """Tell whether its runs include the host checks, as every job of ours does."""
        return self.runnable

    @property
    def timed(self) -> bool:
        """Tell whether its records say when the traffic really ran."""
        return self.runnable

    @property
    def uses_nccl(self) -> bool:
        """Tell whether a job runs it in NCCL workers, each on a GPU."""
        return self.runnable and Layer.NCCL in self.tests

    @property
    def uses_sockets(self) -> bool:
        """Tell whether a job runs it over one socket for each flow, bound to one NIC's IP address."""
        return self.runnable and Layer.RDMA not in self.tests

    @property
    def uses_verbs(self) -> bool:
        """Tell whether a job runs it over queue pairs of its own, from host memory."""
        return self.in_host_memory and self.chooses_rail and Layer.RDMA in self.tests

    @property
    def in_host_memory(self) -> bool:
        """Tell whether a job keeps its messages in host memory, so that a flow in a node crosses no link."""
        return self.runnable and Layer.GPU not in self.tests

    def can_clear(self, found_with: str) -> bool:
        """Tell whether a clean run of this source shows that a fault found with another one is gone."""
        if found_with == self.name:
            return True
        earlier = _REGISTRY.get(found_with)
        if earlier is None or self.name not in _REGISTRY:
            return False
        return earlier.tests in self.tests and (self.chooses_rail or not earlier.chooses_rail)


_REGISTRY: dict[str, Capabilities] = {}


def register(name: str, tests: Layer, implementation: str = "", **abilities: bool) -> None:
    """Add a source of measurements. `abilities` are fields of `Capabilities`."""
    if name in _REGISTRY or name == AUTO:
        raise ValueError(f"the name {name!r} is taken")
    _REGISTRY[name] = Capabilities(name, tests, implementation, **abilities)


def capabilities(name: str) -> Capabilities:
    """Return what a source can show. An unknown one, as from a later release, is trusted with nothing."""
    return _REGISTRY.get(name) or Capabilities(name)


def transports() -> tuple[Capabilities, ...]:
    """Return the transports that a job can run."""
    return tuple(source for source in _REGISTRY.values() if source.runnable)


def transport_choices() -> tuple[str, ...]:
    """Return what `--transport` and a suite's `transport` accept."""
    return (AUTO, *(transport.name for transport in transports()))


def parse_transport(text: str, choices: tuple[str, ...] = ()) -> str:
    """Read a transport's name in any case. By default, it is one that a job can run."""
    name, choices = text.lower(), choices or tuple(transport.name for transport in transports())
    if name not in choices:
        raise InputError(f"{text[:40]!r} is not a transport", f"choose from {', '.join(choices)}")
    return name


_VERBS = Layer.NIC | Layer.RDMA

register("nccl", EVERY_LAYER, "topodiag.transport.nccl:NcclTransport", chooses_rail=True, collectives=True)
register("rdma", _VERBS, "topodiag.transport.rdma:RdmaTransport", chooses_rail=True)
register("mpi", _VERBS, "topodiag.transport.mpi:MpiTransport", collectives=True, uses_mpi=True)
register("tcp", Layer.NIC, "topodiag.transport.tcp:TcpTransport", chooses_rail=True)
register("nccl-tests", EVERY_LAYER, chooses_rail=True, imported=True, from_logs=True)
register("perftest", _VERBS, chooses_rail=True, imported=True, from_logs=True)
# A CSV does not say which tool wrote it, so it may have met a fault in any layer.
register("csv", EVERY_LAYER, chooses_rail=True, imported=True)
register("simulated", EVERY_LAYER, chooses_rail=True)
# An audit, or the preflight of one node, sends nothing.
register("none", NO_LAYER)
