"""A rank's part in splitting a slow path. Whatever goes wrong, the reply is only that there is no figure."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from topodiag.core.split import Leg, LoadedLink
from topodiag.probe.binding import Binding
from topodiag.probe.nics import NET_CLASS, RDMA_CLASS, roce_payload_bytes
from topodiag.probe.sysfs import find_root, link_gbytes_per_s, read_int, read_text
from topodiag.transport.meter import GpuMeter, NicMeter
from topodiag.transport.packet_sizes import PacketCounter

_ROCE_HEADER_BYTES = 60
"""IPv4, UDP, BTH, RETH and ICRC: what the first packet of a write adds."""


class Legs:
    """Each public method but `run` and `close` is an order, and takes the seconds that it may use."""

    _binding: Binding

    def __init__(self) -> None:
        self._meters: dict[str, NicMeter | GpuMeter] = {}
        self._counter: PacketCounter | None = None

    def run(self, order: str, seconds: float, *args: Any) -> Any:
        """Return an order's result; None if it failed."""
        with suppress(Exception):
            return {name: getattr(self, name) for name in _ORDERS}[order](seconds, *args)
        return None

    def begin(self, seconds: float, binding: Binding) -> tuple[tuple[str, int], int] | None:
        """Start the workers. On Ethernet, return where packets are counted, and the size of the largest."""
        self.close()
        self._binding = binding
        if binding.nic_kind == "rdma":
            self._meters["nic"] = NicMeter(binding.nics, binding.cpus)
        if binding.gpu_uuid and binding.avoids_sockets:
            self._meters["gpu"] = GpuMeter(binding.gpu_uuid, binding.gpu_bus_id or "", binding.cpus)
        if not binding.address or not (full_bytes := _largest_packet_bytes(binding)):
            return None
        self._counter = PacketCounter(binding.address, binding.interface or "")
        return self._counter.address, full_bytes

    def send_packets(self, seconds: float, to: Sequence[Any], full_bytes: int) -> bool:
        """Send packets of both sizes to the partner."""
        assert self._counter
        self._counter.send((to[0], to[1]), full_bytes, seconds)
        return True

    def count_packets(self, seconds: float) -> tuple[float, float, str | None]:
        """Return the shares of the partner's small and full packets that came, and any wrong way in."""
        assert self._counter
        return self._counter.count(seconds)

    def measure(self, seconds: float, device: str) -> Leg | None:
        """Measure the `nic` in loopback, or the `gpu` against host memory, if the path has one."""
        if not (meter := self._meters.get(device)):
            return None
        if not (reading := meter.read(seconds)):
            return Leg(problem=meter.problem)
        links = (reading.pci.link, *reading.pci.reduced_above) if reading.pci else ()
        loaded = (
            LoadedLink(*link[:5], link_gbytes_per_s(link.gt_per_s, link.lanes)) for link in links if link
        )
        return Leg(reading.gbytes_per_s, tuple(loaded), reading.slowdown or None)

    def pair(self, seconds: float, method: str, *args: Any) -> Any:
        """Take a step of the pair from host buffers: a method of `HostLegs`."""
        args = (self._binding, *args) if method == "offer" else args
        return self._meters["nic"].call(method, seconds, *args) if method in _PAIR_STEPS else None

    def end(self, seconds: float) -> None:
        """Release everything."""
        self.close()

    def close(self) -> None:
        """End the workers, and close the socket."""
        for each in filter(None, (*self._meters.values(), self._counter)):
            each.close()
        self._meters, self._counter = {}, None


_ORDERS = ("begin", "send_packets", "count_packets", "measure", "pair", "end")
_PAIR_STEPS = ("offer", "connect", "transfer")


def _largest_packet_bytes(binding: Binding) -> int:
    """Return the size of the transport's largest IP packet; 0 if it sends none, as on InfiniBand."""
    root = find_root()
    mtu = read_int(root / NET_CLASS / (binding.interface or "") / "mtu") or 0
    if binding.nic_kind == "ethernet":
        return mtu
    device, _, port = binding.nics[0].partition(":")
    is_roce = read_text(root / RDMA_CLASS / device / "ports" / (port or "1") / "link_layer") == "Ethernet"
    return roce_payload_bytes(mtu) + _ROCE_HEADER_BYTES if is_roce and mtu else 0
