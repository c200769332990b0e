"""The running counts that NICs and GPUs keep. One that cannot be read is left out."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from topodiag.probe.hardware import nvml
from topodiag.probe.hardware.counter_kinds import AT_MAXIMUM, is_at_maximum, rise
from topodiag.probe.hardware.nics import NET_CLASS, port_folders
from topodiag.probe.hardware.sysfs import REAL_ROOT, driver_of, find_root, list_names, read_int, read_text
from topodiag.probe.placement.binding import Binding

_BYTES_PER_WORD = 4
_PEGGED = (2**32 - 1, 2**64 - 1)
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
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/out_of_sequence",
    "hw_counters/rx_icrc_encapsulated",
    "hw_counters/rx_drops",
    "hw_counters/retrans_pkts",
    "hw_counters/retrans_timeout_events",
    "hw_counters/unresponsive_remote_events",
)
# Not rx_dropped, which counts every frame of a protocol that the host does not speak.
_ETHERNET_ERRORS = (
    "statistics/rx_errors",
    "statistics/tx_errors",
    "statistics/rx_crc_errors",
    "statistics/rx_missed_errors",
    "statistics/tx_dropped",
    "carrier_down_count",
)
_NVLINK_ERRORS = {"replay": 0, "recovery": 1, "crc_flit": 2, "crc_data": 3}
"""By NVML's nvmlNvLinkErrorCounter_t."""
_NVLINK5_ERRORS = {"rcv_errors": 208, "link_integrity_errors": 211, "recovery": 215}
"""By NVML's field ids: from NVLink 5, the counters above are not kept."""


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
    return (None, None) if tx in _PEGGED or rx in _PEGGED else (tx * _BYTES_PER_WORD, rx * _BYTES_PER_WORD)


def _interface_traffic(interface: Path) -> tuple[int | None, int | None]:
    if driver_of(interface / "device") not in _PROMPT_DRIVERS:
        return None, None
    return read_int(interface / "statistics/tx_bytes"), read_int(interface / "statistics/rx_bytes")


def read_errors(binding: Binding, root: Path = REAL_ROOT) -> dict[str, int]:
    """Return the error counts of the binding's NICs and GPU, by names such as `mlx5_3 symbol_error`."""
    root = find_root(root)
    ports = port_folders(root) if binding.nics else {}
    sources: list[tuple[str, Path, tuple[str, ...]]] = [
        (nic, ports[nic], _RDMA_ERRORS) for nic in binding.nics if nic in ports
    ]
    if not any(_counts_its_own_link_downs(folder) for _, folder, _ in sources):
        sources += [(name, root / NET_CLASS / name, _ETHERNET_ERRORS) for name in _interfaces(binding, root)]
    counts = {
        f"{device} {Path(file).name}": count
        for device, folder, files in sources
        for file in files
        if (count := read_int(folder / file)) is not None
    }
    if (handle := _find_gpu(binding)) is not None:
        for name, count in _gpu_errors(nvml.library(), handle):
            if count is not None:
                counts[name] = counts.get(name, 0) + count
    return counts


def _counts_its_own_link_downs(port: Path) -> bool:
    """Tell an InfiniBand port, whose IPoIB interface also loses its carrier when its LID changes."""
    return (
        read_text(port / "link_layer") == "InfiniBand" and read_int(port / "counters/link_downed") is not None
    )


def _interfaces(binding: Binding, root: Path) -> list[str]:
    """Return the binding's interfaces and a bond's members, since a bond stays up while one of them flaps."""
    own = [*filter(None, [binding.interface]), *binding.nics] if binding.nics else []
    members = (read_text(root / NET_CLASS / name / "bonding/slaves") or "" for name in own)
    return list(dict.fromkeys([*own, *" ".join(members).split()]))


def rises(before: Mapping[str, int], now: Mapping[str, int]) -> dict[str, int]:
    """Return by how much the counts of `read_errors` rose, if they did or are stuck at their maximum."""
    risen = {}
    for name in now.keys() & before.keys():
        stuck = is_at_maximum(name.rpartition(" ")[2], now[name])
        if (amount := int(rise(before[name], now[name]))) or stuck:
            risen[name + AT_MAXIMUM * stuck] = amount
    return dict(sorted(risen.items()))


def _gpu_errors(library: Any, handle: Any) -> Iterator[tuple[str, int | None]]:
    yield "gpu pcie_replay", nvml.ask(library.nvmlDeviceGetPcieReplayCounter, handle)
    for link in range(library.NVML_NVLINK_MAX_LINKS):
        # A link that has just gone down is the one whose counts matter, so only absent ones are skipped.
        if nvml.ask(library.nvmlDeviceGetNvLinkState, handle, link) is None:
            continue
        ask = library.nvmlDeviceGetNvLinkErrorCounter
        counts = {name: nvml.ask(ask, handle, link, counter) for name, counter in _NVLINK_ERRORS.items()}
        if all(count is None for count in counts.values()):
            counts = _nvlink5_errors(library, handle, link)
        yield from ((f"nvlink {name}", count) for name, count in counts.items())


def _nvlink5_errors(library: Any, handle: Any, link: int) -> dict[str, int]:
    fields = [(field, link) for field in _NVLINK5_ERRORS.values()]
    answers = nvml.ask(library.nvmlDeviceGetFieldValues, handle, fields) or ()
    return {n: a.value.ullVal for n, a in zip(_NVLINK5_ERRORS, answers, strict=False) if a.nvmlReturn == 0}


def read_gpu_celsius(binding: Binding) -> float | None:
    """Return the temperature of the binding's GPU."""
    if (handle := _find_gpu(binding)) is None:
        return None
    library = nvml.library()
    celsius = nvml.ask(library.nvmlDeviceGetTemperature, handle, library.NVML_TEMPERATURE_GPU)
    return None if celsius is None else float(celsius)


def _find_gpu(binding: Binding) -> Any:
    try:
        return (
            nvml.ask(nvml.library().nvmlDeviceGetHandleByUUID, binding.gpu_uuid) if binding.gpu_uuid else None
        )
    except nvml.Unavailable:
        return None
