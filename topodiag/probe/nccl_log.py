"""Read NCCL's log under `NCCL_DEBUG=INFO`, in the formats of 2.4 to 2.32.

`parse_nccl_log` gives the connections, settings and warnings. From those, `count_queue_pairs` tells how many
connections carry a flow, and `explain_failure` whether software or the path made a transfer fail.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from topodiag.core.causes import CAUSES
from topodiag.journal.records import Notice
from topodiag.probe.rdma_errors import Explanation as Explanation
from topodiag.probe.rdma_errors import explain_status
from topodiag.topology.model import RootCause

DATA_DIRECT = "_dma"
"""NCCL adds this to the name of a NIC that has a direct link to the GPU."""
_LONGEST_LINE = 2048
"""NCCL cuts its own lines at 1,024 bytes, so nothing longer needs to reach a pattern."""

SPEAKER = re.compile(r"(?<![\w.-])(?P<host>[\w.-]+):(?P<pid>\d{1,10}):\d{1,10} \[-?\d{1,9}\] ")
"""How each of NCCL's lines begins, after any time stamp or launcher's tag."""

_LEVEL = re.compile(r"NCCL (INFO|ATTN|WARN) ")
_VERSION = re.compile(r"NCCL version (\d{1,4}\.\d{1,4}\.\d{1,4})")
_CONNECTION = re.compile(
    r"(?:Channel|Ring) (?P<channel>\d{1,9})(?:/\d+)? : "
    r"(?P<src>\d{1,9})(?:\[\w*\])? -> (?P<dst>\d{1,9})(?:\[\w*\])?"
    r" (?:\[(?P<direction>send|receive)\] )?via (?P<via>.+)"
)
_NET = re.compile(r"NET/(?P<network>.+?)/(?P<device>\d{1,9})(?:\((?P<relay>\d{1,9})\))?(?P<flags>[/ ].*)?$")
_DEVICE_LIST = re.compile(r"NET/(IB|Socket) ?: Using (\[.*)")
_DEVICE = re.compile(r"\[(\d{1,9})\](?:=\{([^{}]*)\}|([^\s:\[]+):)")
_MEMBER = re.compile(r"\] ([^\s:\]]+):")
_VIRTUAL_DEVICE = re.compile(r"NET/IB ?: Made virtual device \[(\d{1,9})\] name=(\S+)")
_OFI_DEVICE = re.compile(r"NET/OFI NIC group (\d{1,9}) device #\d+ (\S+)")
_OFI_PROVIDER = re.compile(r"NET/OFI Selected provider is ([\w;-]+)", re.IGNORECASE)
_QUEUE_PAIR = re.compile(
    r"NET/IB.* (?:qpn|qp_num) \d+ mtu (?P<mtu>[1-5]) (?:.*GID (?P<gid>\d{1,3}) \((?P<prefix>\w{1,16})/)?"
)
_LINK_LOCAL_PREFIX = "80FE"
"""fe80::/64, as NCCL prints it on a little-endian host."""
_CHANNELS = re.compile(r" (\d{1,9}) p2p channels, (\d{1,9}) p2p channels per peer")
_CHUNK = re.compile(r"P2P Chunksize set to (\d{1,12})")
_SOCKETS = re.compile(r"NET/Socket: Using (\d{1,4}) threads and (\d{1,4}) sockets per thread")
_VARIABLE = re.compile(r"([A-Z]\w+) set (?:by environment )?to (.*)")
_RESET = re.compile(r"Comm config \w+ reset to (?:\S+ by )?(NCCL_\w+)=(.*)")

_VERBS = re.compile(r"IB(ext.*)?|NCCL RDMA Plugin.*")
"""NCCL's own transport, and the plugins that are copies of it. Others may spray packets, as EFA does."""
_RANKS = 2

_LONGEST_QUOTE = 300
_MEMLOCK = (
    "Raise the limit on locked memory (ulimit -l unlimited) in the job; if it is, reload nvidia-peermem."
)
_GID = "Unset NCCL_IB_GID_INDEX or, before NCCL 2.21, set it to the port's RoCE v2 index, from `show_gids`."
_IMEX = (
    "Check that the IMEX service runs on every node of the rack (`nvidia-imex-ctl -N`), and that the job may "
    "write to its channel in /dev/nvidia-caps-imex-channels."
)
_NOT_PERMITTED = "On multi-node NVLink, CUDA error 800 means that IMEX did not let the GPUs share memory."
_HCA_LIST = "Have NCCL_IB_HCA name NICs of one link layer, the same on every host."
_PLUGIN = "Check NCCL_NET and NCCL_NET_PLUGIN, and that the plugin and libibverbs load on this host."
_GPU = "Check that the GPU has free memory, that its driver is new enough for NCCL, and dmesg for an Xid."
_SHARED_MEMORY = "Give the job a larger /dev/shm (in Docker, --shm-size)."
_FILES = "Raise the limit on open files (ulimit -n) in the job."
BOOTSTRAP = "Set NCCL_SOCKET_IFNAME to an interface over which all hosts reach each other, with no firewall."

_COMPLETION = re.compile(r"Got completion .*(?:status=|with error )(?:\w+\()?(\d{1,3})\b")
_NO_ANSWER = "(?:Connection timed out|No route to host|Network is unreachable)"
_RDMA_LOSS = re.compile(
    # A RoCE queue pair cannot be set up if its peer does not answer ARP.
    rf"ibv_modify_qp failed.*{_NO_ANSWER}|[Uu]nresponsive receiver|[Uu]nreachable remote"
)
_SOCKET_LOSS = re.compile(rf"[Ss]ocket.*{_NO_ANSWER}")
_KNOWN_ERRORS: tuple[tuple[str, RootCause | None, str], ...] = (
    (r"Too many open files", "software", _FILES),
    (r"Call to ibv_(?:reg_\w*mr|create_cq|create_qp)\w* failed", "software", _MEMLOCK),
    (r"Call to ibv_(?:modify_qp|query_gid) failed", "gid", _GID),
    (r"incompatible (?:devices|with the local)", "software", _HCA_LIST),
    (r"Failed to initialize any NET plugin|network \S+ not found", "software", _PLUGIN),
    (r"[Nn]o socket interface found|No IP interface found", "software", BOOTSTRAP),
    (r"[Ss]ocket.*Connection refused", None, BOOTSTRAP),  # so does a peer that has died
    (r"MNNVL .*not (?:working|supported)", "nvlink", _IMEX),
    (r"Cuda failure.*NVLink error", "nvlink", CAUSES["nvlink"].fix),
    (r"Cuda failure.*ECC error", "gpu", CAUSES["gpu"].fix),
    (r"Cuda failure.*(?:out of memory|driver version)", "software", _GPU),
    (r"Cuda failure|Failed to CUDA", None, _GPU),
    (r"/dev/shm/nccl", "software", _SHARED_MEMORY),
)
"""The first that matches counts."""
_CUDA_NOT_PERMITTED = re.compile(r"Cuda failure (?:800|'operation not permitted')")
_CONSEQUENCES = re.compile(r"non-fatal async event|\[Proxy Service|\[Service thread\]|closed by remote peer")
_ABOUT_SETTINGS = re.compile(r"network plugin|NET plugin|Invalid value|NET/Socket :")
_ABOUT_THE_HOST = re.compile(r"DEGRADED_BANDWIDTH")


@dataclass(frozen=True, slots=True)
class Connection:
    """One channel from one rank to another, as one of the two logged it."""

    host: str
    pid: int
    channel: int
    src: int
    dst: int
    direction: Literal["send", "receive"]
    transport: str
    """`NET`, `P2P` or `SHM`."""
    via: str
    """NCCL's own words, such as `NET/IB/1(2)/GDRDMA/Shared` or `P2P/MNNVL`."""
    network: str | None = None
    """Such as `IB`, `Socket`, `IBext_v8` or `AWS Libfabric`."""
    device: int | None = None
    nics: tuple[str, ...] = ()
    """What `device` stands for, where the log says: names, or PCI addresses for EFA. Several if fused."""
    relay: int | None = None
    """The rank through whose GPU and NIC it leaves (PXN)."""
    gdrdma: bool = False

    @property
    def peer(self) -> int:
        """Return the rank at the other end."""
        return self.dst if self.direction == "send" else self.src

    @property
    def sysfs_nics(self) -> set[str]:
        """Return the NICs as sysfs names them."""
        return {nic.removesuffix(DATA_DIRECT) for nic in self.nics}


@dataclass(slots=True)
class NcclLog:
    """What one process logged, or several together. `None` and empty mean that the log does not say."""

    host: str = ""
    pid: int = 0
    version: str | None = None
    network: str | None = None
    provider: str | None = None
    """The libfabric provider under the OFI plugin, such as `efa` or `tcp`."""
    devices: Mapping[str, Mapping[int, tuple[str, ...]]] = field(default_factory=dict)
    """For each of `IB`, `Socket` and `OFI`, the NICs behind each device index."""
    connections: tuple[Connection, ...] = ()
    p2p_channels: int | None = None
    p2p_channels_per_peer: int | None = None
    p2p_chunk_bytes: int | None = None
    sockets_per_channel: int | None = None
    sending_queue_pairs: int = 0
    """How many it connected to send on, over all of `connections`."""
    mtu_bytes: int | None = None
    """The smallest of its queue pairs'."""
    gid_index: int | None = None
    link_local_gid: bool | None = None
    relaxed_ordering: bool | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    """Those that NCCL says it took from the environment."""
    warnings: tuple[str, ...] = ()
    attentions: tuple[str, ...] = ()
    """From 2.32, what NCCL notes and then carries on from. None of it is the cause of a failure."""

    @property
    def provider_is_sockets(self) -> bool:
        """Tell whether libfabric only emulates RDMA, over TCP or UDP."""
        return (self.provider or "").lower().partition(";")[0] in ("tcp", "sockets", "udp")


def parse_nccl_log(text: str, earlier: NcclLog | None = None) -> NcclLog:
    """Read a log, or a piece of one that follows `earlier`.

    A process states its version, devices and variables only once, so these carry over from `earlier`;
    connections, queue pairs and complaints do not. Where processes disagree, the last to start counts.
    """
    earlier = earlier or NcclLog()
    whole = _Process(earlier, earlier.host, earlier.pid)
    for log in _read(text, earlier):
        whole.absorb(log)
    whole.log.version = _version(text) or whole.log.version
    return whole.finish()


def split_nccl_log(text: str) -> tuple[NcclLog, ...]:
    """Read a log that mixes several processes, and return what each said."""
    return tuple(_read(text, NcclLog(version=_version(text))))


def lasting_lines(text: str, kept: str) -> str:
    """Return the lines of a round's log that later rounds of the process need, and that are not yet `kept`.

    A process lists its devices as it starts, but names a variable only when it first needs it.
    """
    lines = []
    for line in text.splitlines(keepends=True):
        level = _LEVEL.search(line)
        if (level and level[1] != "INFO") or " via " in line or _QUEUE_PAIR.search(line):
            continue
        message = line[level.end() :] if level else line
        if not kept or (" set by environment to " in message and message not in kept):
            lines.append(line)
    return "".join(lines)


def _version(text: str) -> str | None:
    """Find the version, which old releases print bare and from rank 0 alone."""
    found = _VERSION.search(text)
    return found[1] if found else None


def _read(text: str, earlier: NcclLog) -> list[NcclLog]:
    processes: dict[tuple[str, int], _Process] = {}
    for host, pid, level, message in _messages(text):
        if (host, pid) not in processes:
            processes[host, pid] = _Process(earlier, host, pid)
        processes[host, pid].hear(level, message)
    return [process.finish() for process in processes.values()]


def _messages(text: str) -> Iterator[tuple[str, int, str, str]]:
    for line in text.splitlines():
        if "NCCL " in line and (level := _LEVEL.search(line, 0, _LONGEST_LINE)):
            speaker = SPEAKER.search(line, 0, level.start())
            host, pid = (speaker["host"], int(speaker["pid"])) if speaker else ("", 0)
            yield host, pid, level[1], line[level.end() : _LONGEST_LINE].strip()


def _family(network: str) -> str:
    """Name the device list that a network's indices refer to. The RDMA plugins print theirs as `IB`."""
    if network == "Socket":
        return "Socket"
    return "OFI" if "libfabric" in network.lower() or network == "OFI" else "IB"


class _Process:
    """Gathers one process's lines into a log."""

    __slots__ = ("attentions", "connections", "devices", "log", "variables", "warnings")

    def __init__(self, earlier: NcclLog, host: str, pid: int) -> None:
        self.devices = {family: dict(devices) for family, devices in earlier.devices.items()}
        self.variables = dict(earlier.variables)
        self.connections: list[Connection] = []
        self.warnings: list[str] = []
        self.attentions: list[str] = []
        self.log = replace(earlier, host=host, pid=pid, devices=self.devices, variables=self.variables)
        self.log.sending_queue_pairs = 0

    def finish(self) -> NcclLog:
        self.log.connections, self.log.warnings = tuple(self.connections), tuple(self.warnings)
        self.log.attentions = tuple(self.attentions)
        return self.log

    def absorb(self, other: NcclLog) -> None:
        for name in (
            "host",
            "pid",
            "version",
            "network",
            "provider",
            "p2p_channels",
            "p2p_channels_per_peer",
            "p2p_chunk_bytes",
            "sockets_per_channel",
        ):
            setattr(self.log, name, getattr(other, name) or getattr(self.log, name))
        for name in "mtu_bytes", "gid_index", "link_local_gid", "relaxed_ordering":
            if getattr(other, name) is not None:
                setattr(self.log, name, getattr(other, name))
        for family, devices in other.devices.items():
            self.devices.setdefault(family, {}).update(devices)
        self.variables.update(other.variables)
        self.log.sending_queue_pairs += other.sending_queue_pairs
        self.connections += other.connections
        self.warnings += other.warnings
        self.attentions += other.attentions

    def hear(self, level: str, message: str) -> None:
        if level == "WARN":
            self.warnings.append(message)
        elif level == "ATTN":
            self.attentions.append(message)
        elif found := _CONNECTION.match(message):
            self._connect(found)
        elif found := _CHUNK.match(message):
            self.log.p2p_chunk_bytes = int(found[1])
        elif found := _SOCKETS.match(message):
            self.log.sockets_per_channel = int(found[1]) * int(found[2])
        elif found := _QUEUE_PAIR.match(message):
            self._add_queue_pair(found)
        elif message.startswith("NET/"):
            self._list_devices(message)
        elif message.startswith("Using network "):
            self.log.network = message.removeprefix("Using network ")
        elif found := _VARIABLE.match(message):
            # Numbers are followed by a full stop, and text is not.
            self.variables[found[1]] = re.sub(r"^(-?\d+)\.$", r"\1", found[2])
        elif found := _RESET.match(message):
            self.variables[found[1]] = found[2]
        elif found := _CHANNELS.search(message):
            self.log.p2p_channels, self.log.p2p_channels_per_peer = int(found[1]), int(found[2])
        elif found := _VERSION.match(message):
            self.log.version = found[1]

    def _add_queue_pair(self, found: re.Match[str]) -> None:
        self.log.sending_queue_pairs += 1  # the end that accepts a connection logs no such line
        mtu_bytes = 128 << int(found["mtu"])  # enum ibv_mtu
        self.log.mtu_bytes = min(self.log.mtu_bytes or mtu_bytes, mtu_bytes)
        if found["gid"]:
            self.log.gid_index = int(found["gid"])
            self.log.link_local_gid = found["prefix"].upper() == _LINK_LOCAL_PREFIX

    def _list_devices(self, message: str) -> None:
        if found := _DEVICE_LIST.match(message):
            if found[1] == "IB" and "; OOB" in message:
                self.log.relaxed_ordering = "[RO]" in message
            devices = self.devices.setdefault(found[1], {})
            for index, fused, name in _DEVICE.findall(found[2].partition("; OOB")[0]):
                # Where virtual devices were announced first, the indices are theirs.
                devices.setdefault(int(index), tuple(_MEMBER.findall(fused)) or (name,))
        elif found := _VIRTUAL_DEVICE.match(message):
            self.devices.setdefault("IB", {})[int(found[1])] = tuple(found[2].split("+"))
        elif found := _OFI_DEVICE.match(message):
            devices = self.devices.setdefault("OFI", {})
            devices[int(found[1])] = tuple(dict.fromkeys((*devices.get(int(found[1]), ())[:63], found[2])))
        elif found := _OFI_PROVIDER.match(message):
            self.log.provider = found[1]

    def _connect(self, found: re.Match[str]) -> None:
        via = found["via"]
        connection = Connection(
            host=self.log.host,
            pid=self.log.pid,
            channel=int(found["channel"]),
            src=int(found["src"]),
            dst=int(found["dst"]),
            direction="receive" if found["direction"] == "receive" else "send",
            transport="SHM" if via.startswith("direct shared memory") else via.partition("/")[0],
            via=via,
        )
        if net := _NET.match(via):
            device = int(net["device"])
            connection = replace(
                connection,
                network=net["network"],
                device=device,
                nics=self.devices.get(_family(net["network"]), {}).get(device, ()),
                relay=int(net["relay"]) if net["relay"] else None,
                gdrdma="/GDRDMA" in (net["flags"] or ""),
            )
        elif connection.transport not in ("P2P", "SHM"):
            return  # cut short: half a line would read as a path without GPUDirect
        self.connections.append(connection)


def count_queue_pairs(log: NcclLog, size_bytes: int) -> int:
    """Return how many connections carry messages of this size in one direction; 0 if the log does not say.

    A switch hashes each on its own. A message is cut evenly over channels. Each channel has a connection for
    each direction, whose queue pairs or sockets all carry an equal share: in turn, or under
    NCCL_IB_SPLIT_DATA_ON_QPS at once.
    """
    network = [connection for connection in log.connections if connection.transport == "NET"]
    if not network or not size_bytes:
        return 0
    return _channels_used(log, size_bytes) * max(_per_channel(log, connection) for connection in network)


def _channels_used(log: NcclLog, size_bytes: int) -> int:
    """Choose as addP2pToPlan does between hosts. NCCL connects every channel, but small sends use few."""
    most, chunk_bytes = log.p2p_channels_per_peer, log.p2p_chunk_bytes
    if not (most and chunk_bytes and log.p2p_channels):
        return 0
    channels = min(most, max(1, log.p2p_channels // _RANKS), math.ceil(2 * size_bytes / chunk_bytes))
    while size_bytes > channels * chunk_bytes and 2 * channels <= most:
        channels *= 2
    return channels


def _per_channel(log: NcclLog, connection: Connection) -> int:
    if connection.network == "Socket":
        return log.sockets_per_channel or 1  # without helper threads, the control socket carries the data
    if not _VERBS.fullmatch(connection.network or ""):
        return 0
    # What was connected counts first: some releases, such as 2.32.7, obey the variable without logging it.
    channels = sum(own.transport == "NET" and own.direction == "send" for own in log.connections)
    if channels and log.sending_queue_pairs >= channels:
        return log.sending_queue_pairs // channels
    per_port = log.variables.get("NCCL_IB_QPS_PER_CONNECTION", "1")
    return int(per_port) * max(1, len(connection.nics)) if per_port.isdecimal() else 0


def explain_failure(
    warnings: Sequence[str], over_sockets: bool, over_nvlink: bool = False
) -> Explanation | None:
    """Choose the warning that names the cause.

    Unless `over_sockets`, sockets only set connections up. `over_nvlink` says that NVLink joins the hosts.
    """
    for warning in warnings:
        words = warning[:_LONGEST_QUOTE]
        if completion := _COMPLETION.search(warning):
            said = explain_status(int(completion[1]), words, on_gpu=True)
            if said.fix or said.lost_packets:
                return said
        if _RDMA_LOSS.search(warning):
            return Explanation(words, lost_packets=True)
        if _SOCKET_LOSS.search(warning):
            return Explanation(words, lost_packets=True) if over_sockets else Explanation(words, BOOTSTRAP)
        if over_nvlink and _CUDA_NOT_PERMITTED.search(warning):
            return Explanation(words, _IMEX, cause="nvlink", meaning=_NOT_PERMITTED)
        for pattern, cause, fix in _KNOWN_ERRORS:
            if re.search(pattern, warning):
                return Explanation(words, fix, cause=cause)
    causes = [warning for warning in warnings if not _CONSEQUENCES.search(warning)] or warnings
    return Explanation(causes[-1][:_LONGEST_QUOTE]) if causes else None


def quote_attentions(attentions: Sequence[str], host: str) -> list[Notice]:
    """Return a note for each such line of NCCL's that bears on speed. Most are about its own housekeeping."""
    notes = []
    for attention in dict.fromkeys(attentions):
        words = attention[:_LONGEST_QUOTE]
        if _ABOUT_THE_HOST.search(attention):
            notes.append(Notice("note", "nccl-attention", host, f'NCCL on {host} said: "{words}"'))
        elif _ABOUT_SETTINGS.search(attention):  # every host says the same, and one note will do
            notes.append(Notice("note", "nccl-attention", "", f'NCCL said: "{words}"'))
    return notes
