"""What a port's counter measures, by the names that sysfs, infiniband-diags, mlxlink and switches give it."""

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
    CONGESTION = "congestion"
    SENT = "sent"
    RECEIVED = "received"
    GAUGE = "gauge"
    """A level such as a bit error rate, of which one reading is enough."""
    OTHER = "other"


_NAMES = {
    Kind.LINK_DOWNS: """link_downed LinkDownedCounter LinkDownCounter link_down link_downs link_down_count
        link_down_events link_down_events_phy link_flaps flaps carrier_down_count carrier_changes
        carrier_transitions""",
    Kind.LINK_RECOVERIES: "link_error_recovery LinkErrorRecoveryCounter",
    Kind.INTEGRITY_ERRORS: "LocalLinkIntegrityErrors",
    Kind.BUFFER_OVERRUNS: "ExcessiveBufferOverrunErrors",
    Kind.SYMBOL_ERRORS: """symbol_error symbol_errors SymbolErrorCounter rx_symbol_err_phy
        dot3StatsSymbolErrors""",
    Kind.RECEIVE_ERRORS: """rcv_errors rx_crc_errors rx_crc_errors_phy crc_errors in_crc_errors
        fcs_errors rx_fcs_errors in_fcs_errors dot3StatsFCSErrors fec_uncorrectable fec_uncorrected
        fec_uncorrectable_blocks fec_uncorrected_codewords""",
    Kind.BAD_PACKETS: "PortRcvErrors",
    Kind.INPUT_ERRORS: "rx_errors rx_err in_errors input_errors ifInErrors",
    Kind.TIMEOUTS: "local_ack_timeout_err retrans_timeout_events unresponsive_remote_events",
    Kind.RETRANSMISSIONS: "packet_seq_err out_of_sequence roce_adp_retrans retrans_pkts",
    Kind.CONGESTION: """PortXmitWait xmit_wait PortXmitDiscards tx_dropped
        tx_drops rx_dropped rx_drops rx_missed_errors ifInDiscards ifOutDiscards in_discards out_discards
        rx_pause tx_pause pfc_rx pfc_tx ecn_marked""",
    Kind.SENT: "PortXmitData tx_bytes tx_bytes_phy tx_octets out_octets ifOutOctets ifHCOutOctets",
    Kind.RECEIVED: "PortRcvData rx_bytes rx_bytes_phy rx_octets in_octets ifInOctets ifHCInOctets",
    Kind.OTHER: """PortRcvRemotePhysicalErrors PortRcvSwitchRelayErrors PortXmitConstraintErrors
        PortRcvConstraintErrors VL15Dropped QP1Dropped PortXmitPkts PortRcvPkts tx_packets rx_packets
        tx_errors ifOutErrors rnr_nak_retry_err""",
}
_GAUGES = {
    "raw_ber": "RawPhysicalBER pre_fec_ber",
    "raw_ber_copper": "",
    "effective_ber": "EffectivePhysicalBER post_fec_ber",
    "symbol_ber": "",
    **{f"{which}_ber_{what}": "" for which in ("raw", "effective", "symbol") for what in ("limit", "errors")},
    "link_gbits": "",
    **{
        f"{way}_power{level}_dbm": f"{way}_power{level}"
        for way in ("rx", "tx")
        for level in ("", "_low", "_high")
    },
}
_KIND_OF = {heading_key(name): kind for kind, names in _NAMES.items() for name in names.split()}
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


@lru_cache(maxsize=1024)
def kind_of(counter: str) -> Kind | None:
    """Return what a counter measures, whatever its case and punctuation; None if it is not known."""
    return Kind.GAUGE if gauge_of(counter) else _KIND_OF.get(heading_key(counter))


def gauge_of(counter: str) -> str | None:
    """Return our name for a gauge, such as `raw_ber`."""
    return _GAUGE_OF.get(heading_key(counter))


@lru_cache(maxsize=1024)
def unit_of(counter: str) -> float:
    """Return the bytes or events that one count stands for."""
    return _UNITS.get(heading_key(counter), 1)


def is_at_maximum(counter: str, value: float) -> bool:
    """Tell whether a counter has stopped. InfiniBand's stay at their maximum until they are cleared."""
    bits = _BITS.get(heading_key(counter).removesuffix("counter"), 32)
    return value in (2**bits - 1, 2**32 - 1, 2**64 - 1)


def rise(before: float, now: float) -> float:
    """Return the least by which a counter rose. One that fell was reset, and has counted from 0 since."""
    return now - before if now >= before else now
