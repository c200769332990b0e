"""What a port's counter measures, by the names that drivers, InfiniBand's tools and switches give it.

The drivers are mlx5 and mlx4, bnxt_en and bnxt_re, ice, i40e and irdma, ionic, mana, efa and rxe.
"""

from collections.abc import Mapping
from enum import Enum
from functools import lru_cache

from topodiag.csvfile import heading_key

AT_MAXIMUM = " at maximum"
"""Ends the name under which a host reports a counter that can rise no further."""


class Kind(Enum):
    """Counters of one kind may count the same event, so they are never added up."""

    LINK_DOWNS = "link-down"
    LINK_RECOVERIES = "link recovery"
    INTEGRITY_ERRORS = "link integrity error"
    """Each is a run of damaged packets that was too long for the port's own threshold."""
    BUFFER_OVERRUNS = "buffer overrun"
    """InfiniBand sends only against credits, so these are a fault of flow control, and never congestion."""
    SYMBOL_ERRORS = "symbol error"
    RECEIVE_ERRORS = "receive error"
    BAD_PACKETS = "bad packet"
    """InfiniBand's receive errors: packets that the link damaged, and those that were sent malformed."""
    INPUT_ERRORS = "input error"
    """Receive errors together with frames that were too long or found no buffer."""
    TIMEOUTS = "retransmission timeout"
    RETRANSMISSIONS = "retransmission"
    PAUSES = "pause frame"
    DISCARDS = "discard"
    """Packets that found a port's buffer full. Flow control is there to prevent them."""
    ECN_MARKS = "ECN mark"
    CNPS = "CNP"
    """Congestion notification packets, with which a receiver answers ECN marks."""
    WAITS = "transmit wait"
    DROPS = "drop"
    """For any reason, such as a protocol that the port does not speak."""
    LOSSLESS_BYTES = "sent with PFC"
    LOSSY_BYTES = "sent without PFC"
    SENT = "sent"
    RECEIVED = "received"
    GAUGE = "gauge"
    """A level such as a bit error rate, of which one reading is enough."""
    OTHER = "other"


CONGESTION = (Kind.PAUSES, Kind.DISCARDS, Kind.ECN_MARKS, Kind.CNPS, Kind.WAITS, Kind.DROPS)
"""These rise on a healthy fabric too, wherever flows share a link."""
LINK_STATES = ("link_enabled", "link_up")
"""Gauges of 1 or 0, from tools that give no speed."""
_PRIORITIES = range(8)
_WITH_PFC, _WITHOUT_PFC = "tx_bytes_with_pfc", "tx_bytes_without_pfc"

# In a name, `{x}` stands for rx and tx, and `{n}` for each priority.
_NAMES = {
    Kind.LINK_DOWNS: """link_downed LinkDownedCounter LinkDownCounter link_down link_downs link_down_count
        link_down_events link_down_events_phy link_flaps flaps carrier_down_count carrier_changes
        carrier_transitions""",
    Kind.LINK_RECOVERIES: "link_error_recovery LinkErrorRecoveryCounter",
    Kind.INTEGRITY_ERRORS: "LocalLinkIntegrityErrors",
    Kind.BUFFER_OVERRUNS: "ExcessiveBufferOverrunErrors",
    # Not SONiC's FEC_SYMBOL_ERR or mlx5's rx_err_lane_N_phy, which count what FEC corrected.
    Kind.SYMBOL_ERRORS: """symbol_error symbol_errors SymbolErrorCounter rx_symbol_err_phy
        rx_pcs_symbol_err_phy rx_pcs_symbol_err illegal_bytes.nic port.illegal_bytes dot3StatsSymbolErrors
        eth-phy-SymbolErrorDuringCarrier""",
    Kind.RECEIVE_ERRORS: """rcv_errors rx_crc_errors rx_crc_errors_phy rx_crc_errors.nic port.rx_crc_errors
        rx_fcs_err_frames frames_rx_bad_fcs crc_errors in_crc_errors fcs_errors rx_fcs_errors in_fcs_errors
        dot3StatsFCSErrors eth-mac-FrameCheckSequenceErrors fec_uncorr fec_uncorrectable fec_uncorrected
        fec_uncorrectable_blocks rx_fec_uncorrectable_blocks fec_uncorrected_codewords""",
    Kind.BAD_PACKETS: "PortRcvErrors",
    Kind.INPUT_ERRORS: "rx_errors rx_err in_errors input_errors ifInErrors",
    Kind.TIMEOUTS: """local_ack_timeout_err to_retransmits tx_rdma_ack_timeout requester_timeout
        retrans_timeout_events unresponsive_remote_events""",
    Kind.RETRANSMISSIONS: """packet_seq_err out_of_sequence implied_nak_seq_err roce_adp_retrans
        seq_err_naks_rcvd oos_drop_count req_rx_pkt_seq_err resp_rx_outouf_seq tx_rdma_retx_pkts
        requester_oos_nak responder_oos rcvd_seq_err out_of_seq_request retrans_pkts""",
    Kind.PAUSES: """{x}_pause pfc_{x} pfc{n}_{x} {x}_pause_ctrl_phy {x}_global_pause {x}_prio{n}_pause
        {x}_pause_prio_{n} {x}_pause_frames {x}_pfc_frames {x}_pfc_ena_frames_pri{n} link_xoff_{x}.nic
        {x}_priority_{n}_xoff.nic port.link_xoff_{x} port.{x}_priority_{n}_xoff frames_{x}_pause
        frames_{x}_pripause""",
    Kind.DISCARDS: """rx_discards_phy rx_prio{n}_discards rx_prio{n}_buf_discard rx_prio{n}_cong_discard
        rx_stat_discard rx_discard_packets_cos{n} rx_roce_discards rx_dropped.nic port.rx_dropped
        frames_rx_dropped tx_drp ifOutDiscards out_discards""",
    Kind.ECN_MARKS: "ecn_marked np_ecn_marked_roce_packets rx_ecn_marked_pkts RxECNMrkd rx_rdma_ecn_pkts",
    Kind.CNPS: """np_cnp_sent rp_cnp_handled rp_cnp_ignored {x}_cnp_pkts cnpSent cnpHandled cnpIgnored
        {x}_rdma_cnp_pkts""",
    Kind.WAITS: "PortXmitWait xmit_wait",
    Kind.DROPS: """PortXmitDiscards {x}_dropped {x}_drops rx_drp rx_missed_errors ifInDiscards in_discards
        tx_discards_phy rx_out_of_buffer out_of_buffer""",
    Kind.LOSSLESS_BYTES: _WITH_PFC,
    Kind.LOSSY_BYTES: _WITHOUT_PFC,
    Kind.SENT: "PortXmitData tx_bytes tx_bytes_phy tx_octets out_octets ifOutOctets ifHCOutOctets",
    Kind.RECEIVED: "PortRcvData rx_bytes rx_bytes_phy rx_octets in_octets ifInOctets ifHCInOctets",
    Kind.OTHER: """PortRcvRemotePhysicalErrors PortRcvSwitchRelayErrors PortXmitConstraintErrors
        PortRcvConstraintErrors VL15Dropped QP1Dropped PortXmitPkts PortRcvPkts {x}_packets {x}_ok
        tx_errors ifOutErrors rnr_nak_retry_err tx_prio{n}_bytes""",
}
_GAUGES = {
    "raw_ber": "RawPhysicalBER pre_fec_ber fec_pre_ber",
    "raw_ber_copper": "",
    "effective_ber": "EffectivePhysicalBER post_fec_ber fec_post_ber",
    "symbol_ber": "",
    **{f"{which}_ber_{what}": "" for which in ("raw", "effective", "symbol") for what in ("limit", "errors")},
    "link_gbits": "",
    **dict.fromkeys(LINK_STATES, ""),
    **{
        f"{way}_power{level}_dbm": f"{way}_power{level}"
        for way in ("rx", "tx")
        for level in ("", "_low", "_high")
    },
}
_KIND_OF = {
    heading_key(name): kind
    for kind, names in _NAMES.items()
    for name in {name for x in ("rx", "tx") for n in _PRIORITIES for name in names.format(x=x, n=n).split()}
}
_GAUGE_OF = {heading_key(name): gauge for gauge, names in _GAUGES.items() for name in (gauge, *names.split())}
_UNITS = {"portxmitdata": 4, "portrcvdata": 4, "carrierchanges": 0.5, "carriertransitions": 0.5}
"""InfiniBand counts data in words of four bytes, and a link that goes down and up has changed twice."""
_BITS = {
    "linkdowned": 8,
    "linkerrorrecovery": 8,
    "locallinkintegrityerrors": 4,
    "excessivebufferoverrunerrors": 4,
    "symbolerror": 16,
    "portrcverrors": 16,
}
"""The widths of the narrow counters in InfiniBand's PortCounters."""


@lru_cache(maxsize=2**14)
def kind_of(counter: str) -> Kind | None:
    """Return what a counter measures, whatever its case and punctuation; None if it is not known."""
    return Kind.GAUGE if gauge_of(counter) else _KIND_OF.get(heading_key(counter))


def stalls_a_transfer(counter: str) -> bool:
    """Tell the timeouts that no healthy fabric has many of. EFA's are brief, and its usual way to resend."""
    return kind_of(counter) is Kind.TIMEOUTS and heading_key(counter) != heading_key("retrans_timeout_events")


def gauge_of(counter: str) -> str | None:
    """Return our name for a gauge, such as `raw_ber`."""
    return _GAUGE_OF.get(heading_key(counter))


@lru_cache(maxsize=1024)
def unit_of(counter: str) -> float:
    """Return the bytes or events that one count stands for."""
    return _UNITS.get(heading_key(counter), 1)


def with_bytes_by_class(counters: Mapping[str, float]) -> dict[str, float]:
    """Add to a port's counters the bytes that it sent in the priorities that have PFC, and in the others.

    mlx5 lists a priority's pause frames only while it has PFC.
    """
    sent = {n: counters.get(f"tx_prio{n}_bytes") for n in _PRIORITIES}
    lossless = [n for n in _PRIORITIES if f"rx_prio{n}_pause" in counters]
    if not lossless or None in sent.values():
        return dict(counters)
    protected = sum(sent.pop(n) or 0 for n in lossless)
    return {**counters, _WITH_PFC: protected, _WITHOUT_PFC: sum(filter(None, sent.values()))}


def is_at_maximum(counter: str, value: float) -> bool:
    """Tell whether a counter has stopped. InfiniBand's stay at their maximum until they are cleared."""
    bits = _BITS.get(heading_key(counter).removesuffix("counter"), 32)
    return value in (2**bits - 1, 2**32 - 1, 2**64 - 1)


def rise(before: float, now: float) -> float:
    """Return the least by which a counter rose. One that fell was reset, and has counted from 0 since."""
    return now - before if now >= before else now
