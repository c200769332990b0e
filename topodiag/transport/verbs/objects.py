"""An open port, registered memory, and a reliable queue pair. An error says if it can be the path's."""

import ctypes
import errno
import ipaddress
import math
import mmap
import os
import random
import resource
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import addressof, byref
from typing import NamedTuple

import numpy as np

from topodiag.arrays import Bytes
from topodiag.control.deadline import Deadline
from topodiag.probe.limits import RAISE_MEMLOCK
from topodiag.probe.rdma_errors import explain_status
from topodiag.probe.rdma_ports import GID_FIX, Gid, RdmaPort, UnusablePort, read_rdma_port
from topodiag.topology.model import RootCause
from topodiag.transport.protocol import SoftwareError, TransferError
from topodiag.transport.verbs import abi
from topodiag.units import format_size

_FIRST_UDP_PORT = 0xC000
"""RoCE v2 sends from this port plus the flow label, for labels of 14 bits. With 0, the kernel chooses."""
_RETRIES = 6
"""Soft-RoCE takes 7 to mean for ever."""
_ACK_UNIT_S, _ACK_EXPONENTS = 4.096e-6, (16, 20)
"""A NIC sends again after the unit times 2 to the exponent. Less would fire in a long queue."""
_PATIENCE = 1 / 6
"""Of a deadline, how long a NIC goes on retrying: a dead endpoint is named after a few lost transfers."""
_RECEIVES = 16
_COMPLETIONS = 256
_NO_WAY = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
"""On RoCE the kernel looks up the route and the next hop's MAC address while it connects."""

_LIBRARY_FIX = (
    "Install rdma-core 28 or later with the card's provider (libibverbs1 and ibverbs-providers with apt, "
    "libibverbs with dnf), and check that ibv_devinfo lists the port. Or use --transport tcp."
)
_DRIVER_FIX = "Look at dmesg on that host, and at the port in ibv_devinfo."


class SetupError(SoftwareError):
    """A host's software or settings stand in the way."""

    def __init__(self, problem: str, fix: str = _DRIVER_FIX, cause: RootCause | None = "software") -> None:
        super().__init__(problem)
        self.fix, self.cause = fix, cause


class NoAnswer(TransferError):
    """Packets went unanswered, as they do on a dead path."""


class Port:
    """An open device, with a protection domain, and one of its ports."""

    def __init__(self, name: str) -> None:
        try:
            self.library = library = abi.load()
        except (OSError, AttributeError) as error:
            raise SetupError(f"cannot load libibverbs ({error})", _LIBRARY_FIX) from error
        device, _, number = name.partition(":")
        self.name, self.number = name, int(number or 1)
        self.read_settings()
        with ExitStack() as undo:
            self.context = self._open(device)
            undo.callback(library.ibv_close_device, self.context)
            self.domain = self.made("ibv_alloc_pd", self.context)
            undo.callback(library.ibv_dealloc_pd, self.domain)
            limits = abi.ibv_device_attr()
            self.done("ibv_query_device", self.context, byref(limits))
            self.close = undo.pop_all().close
        self.operations = abi.ibv_context.from_address(self.context).ops
        self.most_requests: int = limits.max_qp_wr

    def _open(self, device: str) -> int:
        library, count = self.library, ctypes.c_int()
        if listed := library.ibv_get_device_list(byref(count)):
            try:
                for handle in (ctypes.c_void_p * count.value).from_address(listed):
                    if library.ibv_get_device_name(handle) == os.fsencode(device):
                        return self.made("ibv_open_device", handle)
            finally:
                library.ibv_free_device_list(listed)
        raise SetupError(f"libibverbs does not list {device}", _LIBRARY_FIX)

    def read_settings(self) -> None:
        """Choose the GID, which may move in its table when an address is set again."""
        try:
            self.settings: RdmaPort = read_rdma_port(self.name)
        except UnusablePort as error:
            raise SetupError(str(error), error.fix, error.cause) from error

    def attributes(self) -> abi.ibv_port_attr:
        """Return the port's present LID, MTU and limits."""
        attributes = abi.ibv_port_attr()
        self.done("ibv_query_port", self.context, self.number, byref(attributes))
        return attributes

    def made(self, function: str, *arguments: object) -> int:
        """Call a function that returns a new object."""
        if not (handle := getattr(self.library, function)(*arguments)):
            raise self.error(function, ctypes.get_errno())
        return int(handle)

    def done(self, function: str, *arguments: object) -> None:
        """Call a function that returns an error's number."""
        if code := getattr(self.library, function)(*arguments):
            raise self.error(function, code)

    def error(self, function: str, code: int) -> SetupError:
        """Explain a call that failed. Queues are locked in memory too, and a limit of 0 gives EPERM."""
        problem = f"{function} failed on {self.name}: {os.strerror(abs(code))}"
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
            problem += f"; this rank may lock only {format_size(limit)} of memory (ulimit -l)"
            return SetupError(problem, RAISE_MEMLOCK)
        return SetupError(problem)


class Memory:
    """Pages that some ports may read and write. They lie on the NUMA node of the thread that makes them."""

    def __init__(self, ports: Sequence[Port], length: int) -> None:
        pages = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_DONTFORK)  # or, on old kernels, a fork would leave the NIC the child's copy
        self.bytes: Bytes = np.frombuffer(pages, np.uint8)
        self.address: int = self.bytes.ctypes.data
        self.regions: dict[Port, abi.ibv_mr] = {}
        access = abi.IBV_ACCESS_LOCAL_WRITE | abi.IBV_ACCESS_REMOTE_WRITE | abi.IBV_ACCESS_RELAXED_ORDERING
        with ExitStack() as undo:
            for port in ports:
                region = port.made(
                    "ibv_reg_mr_iova2", port.domain, self.address, length, self.address, access
                )
                undo.callback(port.library.ibv_dereg_mr, region)
                self.regions[port] = abi.ibv_mr.from_address(region)
            self.close = undo.pop_all().close


class Address(NamedTuple):
    """What a peer needs to connect to a queue pair."""

    number: int
    first_packet: int
    mtu_bytes: int
    lid: int
    gid_entry: int
    gid_value: bytes
    roce_version: int
    link_local_value: bytes
    """Of the GID for a peer that has no IPv6 address; empty if there is none."""

    @property
    def gid(self) -> Gid:
        """Return its port's GID."""
        return Gid(self.gid_entry, ipaddress.IPv6Address(self.gid_value), self.roce_version)

    @property
    def port_name(self) -> str:
        """Return its port as the switches know it."""
        return str(self.gid.ip) if self.roce_version else f"LID {self.lid}"


class QueuePair:
    """One reliable connection, with a completion queue for its sends and one for its receives."""

    def __init__(self, port: Port, depth: int) -> None:
        """`depth` is how many writes it should hold, if the device allows."""
        library, attributes, settings = port.library, port.attributes(), port.settings
        # A request may take several of the slots that a device counts.
        self.port, self.depth = port, min(depth, port.most_requests // 2)
        self.longest_write_bytes: int = attributes.max_msg_sz
        self._needs_global_route = bool(attributes.flags & abi.IBV_QPF_GRH_REQUIRED)
        self._completion, self._receive, self._refused = abi.ibv_wc(), abi.ibv_recv_wr(), ctypes.c_void_p()
        self._poll: Callable[[int, int, int], int] = port.operations.poll_cq
        self._post: Callable[[int, int, int], int] = port.operations.post_send
        with ExitStack() as undo:
            # On a dead path every queued write completes, signalled or not, and must not overrun this.
            self._sends = port.made("ibv_create_cq", port.context, self.depth, None, None, 0)
            undo.callback(library.ibv_destroy_cq, self._sends)
            self._receives = port.made("ibv_create_cq", port.context, _COMPLETIONS, None, None, 0)
            undo.callback(library.ibv_destroy_cq, self._receives)
            room = abi.ibv_qp_cap(self.depth, _RECEIVES, 1, 1)
            wanted = abi.ibv_qp_init_attr(None, self._sends, self._receives, None, room, abi.IBV_QPT_RC)
            self._handle = port.made("ibv_create_qp", port.domain, byref(wanted))
            undo.callback(library.ibv_destroy_qp, self._handle)
            self._initialize()
            self.close = undo.pop_all().close
        self.address = Address(
            abi.ibv_qp.from_address(self._handle).qp_num,
            random.getrandbits(24),  # so that no packet of an earlier connection is taken for one of ours
            256 << attributes.active_mtu - abi.IBV_MTU_256,
            attributes.lid,
            settings.gid.entry,
            settings.gid.value.packed,
            settings.gid.roce_version,
            settings.link_local.value.packed if settings.link_local else b"",
        )
        self._gid = settings.gid
        self.mtu_bytes = self.address.mtu_bytes

    def _initialize(self) -> None:
        port = self.port
        state = abi.ibv_qp_attr(abi.IBV_QPS_INIT, port_num=port.number, pkey_index=port.settings.pkey_index)
        state.qp_access_flags = abi.IBV_ACCESS_REMOTE_WRITE
        mask = abi.IBV_QP_STATE | abi.IBV_QP_PKEY_INDEX | abi.IBV_QP_PORT | abi.IBV_QP_ACCESS_FLAGS
        port.done("ibv_modify_qp", self._handle, byref(state), mask)
        for _ in range(_RECEIVES):
            self.post_receive()

    def connect(self, peer: Address, timeout_s: float, source_port: int | None = None) -> None:
        """Get ready to receive and to send. On a dead path, a write then fails well within `timeout_s`."""
        own = self.port.settings
        if own.link_local and peer.gid.value.is_link_local:
            self._gid = own.link_local
        elif peer.link_local_value and own.gid.value.is_link_local:
            peer = peer._replace(gid_value=peer.link_local_value)
        self._require_like_gids(peer.gid)
        self.mtu_bytes = min(self.address.mtu_bytes, peer.mtu_bytes)
        state = abi.ibv_qp_attr(abi.IBV_QPS_RTR, dest_qp_num=peer.number, rq_psn=peer.first_packet)
        state.path_mtu = abi.IBV_MTU_256 + int(math.log2(self.mtu_bytes / 256))
        state.ah_attr, state.max_dest_rd_atomic, state.min_rnr_timer = self._path(peer, source_port), 1, 12
        mask = abi.IBV_QP_STATE | abi.IBV_QP_AV | abi.IBV_QP_PATH_MTU | abi.IBV_QP_DEST_QPN
        mask |= abi.IBV_QP_RQ_PSN | abi.IBV_QP_MAX_DEST_RD_ATOMIC | abi.IBV_QP_MIN_RNR_TIMER
        patience = Deadline(_PATIENCE * timeout_s)
        while code := self.port.library.ibv_modify_qp(self._handle, byref(state), mask):
            if code == errno.ETIMEDOUT and not patience.passed():
                continue  # the kernel waits only a second for ARP, which a busy switch may miss
            if code in _NO_WAY:
                raise self._silence(f"cannot reach {peer.port_name}: {os.strerror(code)}")
            raise self.port.error("ibv_modify_qp", code)

        state = abi.ibv_qp_attr(abi.IBV_QPS_RTS, sq_psn=self.address.first_packet, max_rd_atomic=1)
        fitting = int(math.log2(patience.seconds / (_RETRIES + 1) / _ACK_UNIT_S))
        state.timeout, state.retry_cnt, state.rnr_retry = int(np.clip(fitting, *_ACK_EXPONENTS)), _RETRIES, 7
        mask = abi.IBV_QP_STATE | abi.IBV_QP_TIMEOUT | abi.IBV_QP_RETRY_CNT | abi.IBV_QP_RNR_RETRY
        mask |= abi.IBV_QP_SQ_PSN | abi.IBV_QP_MAX_QP_RD_ATOMIC
        self.port.done("ibv_modify_qp", self._handle, byref(state), mask)

    def _require_like_gids(self, theirs: Gid) -> None:
        """Refuse ends that can never talk. Only an end that may be in the wrong says so."""
        name, ours = self.port.name, self._gid
        if bool(ours.roce_version) != bool(theirs.roce_version):
            raise TransferError("one port is InfiniBand, and the other Ethernet")
        if ours.roce_version and _sort_of(ours) != _sort_of(theirs):
            problem = f"{name} has {ours}, which cannot reach its peer's {theirs}"
            if ours.is_routable and not theirs.is_routable:
                raise TransferError(problem)
            raise SetupError(problem, GID_FIX, "gid")

    def _path(self, peer: Address, source_port: int | None) -> abi.ibv_ah_attr:
        own = self.port.settings
        path = abi.ibv_ah_attr(dlid=peer.lid, sl=own.service_level, port_num=self.port.number)
        other_subnet = not own.is_roce and own.gid.subnet != peer.gid.subnet
        if other_subnet:
            path.dlid = peer.gid.floating_lid or peer.lid
        if own.is_roce or other_subnet or self._needs_global_route:
            label = source_port - _FIRST_UDP_PORT if source_port else 0
            gid = (ctypes.c_uint64 * 2).from_buffer_copy(peer.gid_value)
            path.is_global = 1
            path.grh = abi.ibv_global_route(gid, label, self._gid.entry, 255, own.traffic_class)
        return path

    def _silence(self, problem: str) -> TransferError:
        """Blame the path, unless the first router would have ended it anyway."""
        own = self.port.settings
        if own.is_roce and not self._gid.is_routable:
            return SetupError(
                f"{problem}; {own.name} has {self._gid}, which no router passes on", GID_FIX, "gid"
            )
        return NoAnswer(problem)

    def post(self, first_request: int) -> None:
        """Queue the chain of `ibv_send_wr` at an address. The library copies it."""
        if code := self._post(self._handle, first_request, addressof(self._refused)):
            raise SetupError(f"ibv_post_send failed on {self.port.name}: {os.strerror(abs(code))}")

    def post_receive(self) -> None:
        """Make room for one more of the peer's writes with immediate data."""
        if code := self.port.operations.post_recv(self._handle, byref(self._receive), byref(self._refused)):
            raise SetupError(f"ibv_post_recv failed on {self.port.name}: {os.strerror(abs(code))}")

    def has_sent(self) -> bool:
        """Take the next completion of a signalled write, if the peer has acknowledged one."""
        return self._take(self._sends)

    def has_received(self) -> bool:
        """Take the next completion of the peer's writes with immediate data, if one has arrived."""
        return self._take(self._receives)

    def _take(self, queue: int) -> bool:
        if not (count := self._poll(queue, 1, addressof(self._completion))):
            return False
        if count < 0:
            raise SetupError(f"ibv_poll_cq failed on {self.port.name}")
        if not (status := self._completion.status):
            return True
        if status == abi.IBV_WC_WR_FLUSH_ERR and queue == self._receives:
            while self.has_sent():  # the write that broke the connection says why
                pass
        words = self.port.library.ibv_wc_status_str(status).decode()
        problem = f"RDMA error {status} on {self.port.name}: {words}"
        if status == abi.IBV_WC_RETRY_EXC_ERR:
            raise self._silence(problem)
        if status == abi.IBV_WC_WR_FLUSH_ERR:
            raise TransferError(problem)
        said = explain_status(status)
        problem += f" (vendor error {self._completion.vendor_err:#x})"
        raise SetupError(problem, said.fix or _DRIVER_FIX, said.cause)


def _sort_of(gid: Gid) -> tuple[int, int, bool]:
    return gid.roce_version, gid.ip.version, gid.value.is_link_local
