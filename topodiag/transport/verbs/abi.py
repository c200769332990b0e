"""The structs, constants and functions of libibverbs, under their names in `infiniband/verbs.h`.

A test holds them to that header, for x86-64 and aarch64. Fields that start with `_` stand for ones that we do
not use. A struct that the library allocates ends with the last field that we read.
"""

import ctypes
from ctypes import Structure, c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import cache

LIBRARY = "libibverbs.so.1"

IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_RELAXED_ORDERING = 1, 2, 1 << 20
IBV_QPT_RC = 2
IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS = 1, 2, 3
IBV_QPF_GRH_REQUIRED = 1
IBV_MTU_256 = 1
IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM = 0, 1
IBV_SEND_SIGNALED = 2
IBV_WC_WR_FLUSH_ERR, IBV_WC_RETRY_EXC_ERR = 5, 12

IBV_QP_STATE = 1 << 0
IBV_QP_ACCESS_FLAGS = 1 << 3
IBV_QP_PKEY_INDEX = 1 << 4
IBV_QP_PORT = 1 << 5
IBV_QP_AV = 1 << 7
IBV_QP_PATH_MTU = 1 << 8
IBV_QP_TIMEOUT = 1 << 9
IBV_QP_RETRY_CNT = 1 << 10
IBV_QP_RNR_RETRY = 1 << 11
IBV_QP_RQ_PSN = 1 << 12
IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13
IBV_QP_MIN_RNR_TIMER = 1 << 15
IBV_QP_SQ_PSN = 1 << 16
IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17
IBV_QP_DEST_QPN = 1 << 20


class ibv_context_ops(Structure):
    """The header's inline functions call through this table, and the library does not export them."""

    _fields_ = (
        ("_before", c_void_p * 11),
        ("poll_cq", ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
        ("_between", c_void_p * 13),
        ("post_send", ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("post_recv", ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
    )


class ibv_context(Structure):
    _fields_ = (("device", c_void_p), ("ops", ibv_context_ops))


class ibv_mr(Structure):
    _fields_ = (("_before", c_void_p * 4), ("handle", c_uint32), ("lkey", c_uint32), ("rkey", c_uint32))


class ibv_qp(Structure):
    _fields_ = (("_before", c_void_p * 6), ("handle", c_uint32), ("qp_num", c_uint32))


class ibv_device_attr(Structure):
    _fields_ = (("_before", c_uint32 * 28), ("max_qp_wr", c_int), ("_after", c_uint64 * 14))


class ibv_port_attr(Structure):
    _fields_ = (
        ("state", c_int),
        ("max_mtu", c_int),
        ("active_mtu", c_int),
        ("gid_tbl_len", c_int),
        ("port_cap_flags", c_uint32),
        ("max_msg_sz", c_uint32),
        ("_counters", c_uint32 * 2),
        ("pkey_tbl_len", c_uint16),
        ("lid", c_uint16),
        ("_between", c_uint8 * 11),
        ("flags", c_uint8),
        ("_after", c_uint32 * 4),
    )


class ibv_qp_cap(Structure):
    _fields_ = (
        ("max_send_wr", c_uint32),
        ("max_recv_wr", c_uint32),
        ("max_send_sge", c_uint32),
        ("max_recv_sge", c_uint32),
        ("max_inline_data", c_uint32),
    )


class ibv_qp_init_attr(Structure):
    _fields_ = (
        ("qp_context", c_void_p),
        ("send_cq", c_void_p),
        ("recv_cq", c_void_p),
        ("srq", c_void_p),
        ("cap", ibv_qp_cap),
        ("qp_type", c_int),
        ("sq_sig_all", c_int),
    )


class ibv_global_route(Structure):
    _fields_ = (
        ("dgid", c_uint64 * 2),
        ("flow_label", c_uint32),
        ("sgid_index", c_uint8),
        ("hop_limit", c_uint8),
        ("traffic_class", c_uint8),
    )


class ibv_ah_attr(Structure):
    _fields_ = (
        ("grh", ibv_global_route),
        ("dlid", c_uint16),
        ("sl", c_uint8),
        ("src_path_bits", c_uint8),
        ("static_rate", c_uint8),
        ("is_global", c_uint8),
        ("port_num", c_uint8),
    )


class ibv_qp_attr(Structure):
    _fields_ = (
        ("qp_state", c_int),
        ("cur_qp_state", c_int),
        ("path_mtu", c_int),
        ("path_mig_state", c_int),
        ("qkey", c_uint32),
        ("rq_psn", c_uint32),
        ("sq_psn", c_uint32),
        ("dest_qp_num", c_uint32),
        ("qp_access_flags", c_uint32),
        ("cap", ibv_qp_cap),
        ("ah_attr", ibv_ah_attr),
        ("alt_ah_attr", ibv_ah_attr),
        ("pkey_index", c_uint16),
        ("_between", c_uint8 * 4),
        ("max_rd_atomic", c_uint8),
        ("max_dest_rd_atomic", c_uint8),
        ("min_rnr_timer", c_uint8),
        ("port_num", c_uint8),
        ("timeout", c_uint8),
        ("retry_cnt", c_uint8),
        ("rnr_retry", c_uint8),
        ("_after", c_uint8 * 11),
    )


class ibv_sge(Structure):
    _fields_ = (("addr", c_uint64), ("length", c_uint32), ("lkey", c_uint32))


class ibv_send_wr(Structure):
    """`remote_addr` and `rkey` are those of `wr.rdma`. The pointers are numbers, for NumPy to fill in."""

    _fields_ = (
        ("wr_id", c_uint64),
        ("next", c_uint64),
        ("sg_list", c_uint64),
        ("num_sge", c_int),
        ("opcode", c_int),
        ("send_flags", c_uint32),
        ("imm_data", c_uint32),
        ("remote_addr", c_uint64),
        ("rkey", c_uint32),
        ("_after", c_uint32 * 19),
    )


class ibv_recv_wr(Structure):
    _fields_ = (("wr_id", c_uint64), ("next", c_void_p), ("sg_list", c_void_p), ("num_sge", c_int))


class ibv_wc(Structure):
    _fields_ = (
        ("wr_id", c_uint64),
        ("status", c_int),
        ("opcode", c_int),
        ("vendor_err", c_uint32),
        ("_after", c_uint32 * 7),
    )


FUNCTIONS = {
    "ibv_get_device_list": (c_void_p, c_void_p),
    "ibv_free_device_list": (None, c_void_p),
    "ibv_get_device_name": (c_char_p, c_void_p),
    "ibv_open_device": (c_void_p, c_void_p),
    "ibv_close_device": (c_int, c_void_p),
    "ibv_query_device": (c_int, c_void_p, c_void_p),
    "ibv_query_port": (c_int, c_void_p, c_uint8, c_void_p),
    "ibv_alloc_pd": (c_void_p, c_void_p),
    "ibv_dealloc_pd": (c_int, c_void_p),
    # Unlike ibv_reg_mr, it drops the flag for relaxed ordering where the kernel lacks that.
    "ibv_reg_mr_iova2": (c_void_p, c_void_p, c_void_p, c_size_t, c_uint64, c_uint32),
    "ibv_dereg_mr": (c_int, c_void_p),
    "ibv_create_cq": (c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int),
    "ibv_destroy_cq": (c_int, c_void_p),
    "ibv_create_qp": (c_void_p, c_void_p, c_void_p),
    "ibv_modify_qp": (c_int, c_void_p, c_void_p, c_int),
    "ibv_destroy_qp": (c_int, c_void_p),
    "ibv_wc_status_str": (c_char_p, c_int),
}
"""Each function's result, then its arguments."""


@cache
def load() -> ctypes.CDLL:
    """Return the library. Raise OSError if it is not there, and AttributeError if it is too old."""
    library = ctypes.CDLL(LIBRARY, use_errno=True)
    for name, (result, *arguments) in FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
