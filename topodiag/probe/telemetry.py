"""What a rank reads from its own NICs and GPU during a run.

That is byte and error counters, port state, the GPU's temperature, and its PCIe link under load. What cannot
be read is left out, and is never a fault.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from topodiag.journal.records import Level, Notice
from topodiag.probe.binding import Binding
from topodiag.probe.counter_kinds import AT_MAXIMUM, Kind, is_at_maximum, kind_of, rise, with_bytes_by_class
from topodiag.probe.ethtool import read_statistics
from topodiag.probe.gpus import Gpu, read_celsius, read_gpu_errors, read_gpu_link
from topodiag.probe.nics import NET_CLASS, port_folders, read_port_state
from topodiag.probe.sysfs import (
    REAL_ROOT,
    Link,
    driver_of,
    find_root,
    link_gbytes_per_s,
    list_names,
    read_int,
    read_text,
)

_BYTES_PER_WORD = 4
_SATURATED = (2**32 - 1, 2**64 - 1)
# Other drivers may refresh their statistics only every second or two, which is longer than a round.
_PROMPT_DRIVERS = frozenset(
    (None, "mlx5_core", "virtio_net", "ena", "gve", "hv_netvsc", "ice", "i40e", "ixgbe", "igb")
)
_RDMA_ERRORS = (
    "counters/symbol_error",
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/port_rcv_errors",
    "counters/port_rcv_remote_physical_errors",
    "counters/port_xmit_discards",
    "hw_counters/rx_icrc_encapsulated",
    "hw_counters/rx_drops",
)
_OF_THE_TRANSPORT = (Kind.TIMEOUTS, Kind.RETRANSMISSIONS, Kind.DISCARDS, Kind.ECN_MARKS, Kind.CNPS)
"""The kinds that are read from `hw_counters`, where each driver has names of its own."""
_OF_THE_PORT = (
    *(Kind.SYMBOL_ERRORS, Kind.RECEIVE_ERRORS, Kind.PAUSES, Kind.DISCARDS),
    *(Kind.LOSSLESS_BYTES, Kind.LOSSY_BYTES),
)
"""The kinds that are read from ethtool's statistics."""
# Not rx_dropped, which counts every frame of a protocol that the host does not speak.
_ETHERNET_ERRORS = (
    "statistics/rx_errors",
    "statistics/tx_errors",
    "statistics/rx_crc_errors",
    "statistics/rx_missed_errors",
    "statistics/tx_dropped",
    "carrier_down_count",
)

_DOWN = "Check its cable and its switch; if many ports went down together, start with the switch."
_NO_MANAGER = "The link is back, but no subnet manager has set it up: check that one is running."

RESEAT_CARD = "Reseat the card or its riser, check the slot's BIOS settings, and see lspci -vv."
_ENOUGH_OF_A_PORT = 0.9
_FEWEST_READINGS = 3
"""In a row. A link takes a moment to train up."""


def read_traffic(binding: Binding, root: Path = REAL_ROOT) -> dict[str, tuple[int, int]]:
    """Return the bytes sent and received by the binding's NICs, and by the others of their kind."""
    root = find_root(root)
    counts: dict[str, tuple[int | None, int | None]] = {}
    if binding.host_devices or binding.nic_kind in ("rdma", "efa"):
        counts |= {name: _port_traffic(folder) for name, folder in port_folders(root).items()}
    if binding.host_devices or binding.nic_kind == "ethernet":
        counts |= {name: _interface_traffic(root / NET_CLASS / name) for name in list_names(root / NET_CLASS)}
    return {name: (tx, rx) for name, (tx, rx) in counts.items() if tx is not None and rx is not None}


def _port_traffic(port: Path) -> tuple[int | None, int | None]:
    tx, rx = (read_int(port / "counters" / name) for name in ("port_xmit_data", "port_rcv_data"))
    if tx is None or rx is None:  # EFA has only its own counters, which are in bytes
        return read_int(port / "hw_counters/tx_bytes"), read_int(port / "hw_counters/rx_bytes")
    # InfiniBand's counters stop at their maximum, and do not wrap.
    return (
        (None, None) if tx in _SATURATED or rx in _SATURATED else (tx * _BYTES_PER_WORD, rx * _BYTES_PER_WORD)
    )


def _interface_traffic(interface: Path) -> tuple[int | None, int | None]:
    if driver_of(interface / "device") not in _PROMPT_DRIVERS:
        return None, None
    return read_int(interface / "statistics/tx_bytes"), read_int(interface / "statistics/rx_bytes")


def read_errors(binding: Binding, root: Path = REAL_ROOT) -> dict[str, int]:
    """Return the error counts of the binding's NICs and GPU, by names such as `mlx5_3 symbol_error`."""
    root = find_root(root)
    ports = port_folders(root) if binding.nics else {}
    ports = {nic: ports[nic] for nic in binding.nics if nic in ports}
    sources = [(nic, folder, (*_RDMA_ERRORS, *_transport_counters(folder))) for nic, folder in ports.items()]
    is_infiniband = any(map(_counts_its_own_link_downs, ports.values()))
    interfaces = [] if is_infiniband else _interfaces(binding, ports.values(), root)
    sources += [(name, root / NET_CLASS / name, _ETHERNET_ERRORS) for name in interfaces]
    counts = {
        f"{device} {Path(file).name}": count
        for device, folder, files in sources
        for file in files
        if (count := read_int(folder / file)) is not None
    }
    if root == REAL_ROOT:  # the kernel knows nothing of another tree's interfaces
        counts |= {
            f"{interface} {name}": int(count)
            for interface in interfaces
            for name, count in with_bytes_by_class(read_statistics(interface)).items()
            if kind_of(name) in _OF_THE_PORT and " " not in name
        }
    return counts | read_gpu_errors(binding.gpu_uuid)


def _transport_counters(port: Path) -> list[str]:
    names = list_names(port / "hw_counters")
    return [f"hw_counters/{name}" for name in names if kind_of(name) in _OF_THE_TRANSPORT]


def _counts_its_own_link_downs(port: Path) -> bool:
    """Tell an InfiniBand port, whose IPoIB interface also loses its carrier when its LID changes."""
    return (
        read_text(port / "link_layer") == "InfiniBand" and read_int(port / "counters/link_downed") is not None
    )


def _interfaces(binding: Binding, ports: Iterable[Path], root: Path) -> list[str]:
    """Return the binding's interfaces and a bond's members, since a bond stays up while one of them flaps."""
    # A RoCE port's first GID is that of its own interface, where the binding's may be a VLAN on it.
    behind = (read_text(port / "gid_attrs/ndevs/0") for port in ports)
    own = [*filter(None, [binding.interface, *behind]), *binding.nics] if binding.nics else []
    members = (read_text(root / NET_CLASS / name / "bonding/slaves") or "" for name in own)
    return list(dict.fromkeys([*own, *" ".join(members).split()]))


def rises(before: Mapping[str, int], now: Mapping[str, int]) -> dict[str, int]:
    """Return by how much the counts of `read_errors` rose, if they did or are stuck at their maximum."""
    risen = {}
    for name in now.keys() & before.keys():
        stuck = is_at_maximum(name.rpartition(" ")[2], now[name])
        if (amount := int(rise(before[name], now[name]))) or stuck:
            risen[name + AT_MAXIMUM if stuck else name] = amount
    return dict(sorted(risen.items()))


def read_gpu_celsius(binding: Binding) -> float | None:
    """Return the temperature of the binding's GPU."""
    return read_celsius(binding.gpu_uuid)


def find_port_down(binding: Binding, root: Path = REAL_ROOT) -> Notice | None:
    """Return the finding for a port that is down. A state that cannot be read is no fault."""
    root = find_root(root)
    if binding.nic_kind == "ethernet" or (binding.nic_kind == "plugin" and binding.interface in binding.nics):
        state = read_text(root / NET_CLASS / (binding.interface or "") / "operstate")
        if state in ("down", "lowerlayerdown"):
            return _went_down(binding, str(binding.interface), state)
        return None
    ports = port_folders(root) if binding.nics else {}
    for nic in (nic for nic in binding.nics if nic in ports):
        state = read_port_state(ports[nic] / "state")
        if state and not state.startswith("ACTIVE"):
            return _went_down(binding, nic, state)
    return None


def _went_down(binding: Binding, nic: str, state: str) -> Notice:
    message = f"The port {nic} is down (state {state}); it was up when the run began."
    return Notice(
        "fail", "missing", binding.label, message, _NO_MANAGER if state in ("INIT", "ARMED") else _DOWN
    )


def is_too_slow(gt_per_s: float, lanes: int, gbytes_per_s: float | None) -> bool:
    """Tell whether a PCIe link is too slow to fill a port of this rate."""
    return link_gbytes_per_s(gt_per_s, lanes) < _ENOUGH_OF_A_PORT * (gbytes_per_s or 0)


def describe_link(link: Link, owner: str) -> str:
    """Return a sentence on a link that runs under its maximum."""
    return (
        f"The PCIe link of {owner} runs at {link.gt_per_s:g} GT/s x{link.lanes}, "
        f"not {link.max_gt_per_s:g} GT/s x{link.max_lanes}."
    )


def gpu_link_level(gpu: Gpu, gbytes_per_s: float | None) -> Level | None:
    """Return the severity of a GPU's PCIe link for a port of this rate; None if healthy or saving power."""
    if not (link := gpu.pci.link):
        return None
    gt_per_s = link.max_gt_per_s if gpu.saves_power else link.gt_per_s
    too_slow = is_too_slow(gt_per_s, link.lanes, gbytes_per_s)
    if link.lanes < link.max_lanes or (link.slot_known and gt_per_s < link.max_gt_per_s):
        return "fail" if too_slow and not gpu.asleep else "warn"
    # In a virtual machine the slot may be an older one, which matters only if it holds the port back.
    return "warn" if too_slow and gt_per_s < link.max_gt_per_s else None


class LoadedGpuLink:
    """A GPU's PCIe link, read straight after each transfer, since an idle GPU slows it to save power."""

    def __init__(self, binding: Binding, at_start: Gpu | None) -> None:
        """`at_start` is the GPU as preflight saw it; None for a transport that uses none."""
        self._binding, self._at_start = binding, at_start
        self._reduced: list[Link] = []
        """The latest readings, since the last one at full speed and width."""

    def read(self) -> None:
        """Take a reading. The GPU must have just been working."""
        if self._at_start and (link := read_gpu_link(self._at_start)):
            self._reduced = [*self._reduced, link][-_FEWEST_READINGS:] if link.is_reduced else []

    def notices(self) -> tuple[Notice, ...]:
        """Return the fault that the latest readings agree on, unless preflight has reported it."""
        if not self._at_start or len(self._reduced) < _FEWEST_READINGS:
            return ()
        link = max(self._reduced, key=lambda link: link_gbytes_per_s(link.gt_per_s, link.lanes))
        loaded = Gpu(self._at_start.pci._replace(link=link), busy=True)
        level = gpu_link_level(loaded, self._binding.gbytes_per_s)
        if level is None or gpu_link_level(self._at_start, self._binding.gbytes_per_s) in (level, "fail"):
            return ()
        message = describe_link(link, f"GPU {link.bus_id}, under load,")
        return (Notice(level, "degraded", self._binding.label, message, RESEAT_CARD, cause="pcie"),)
