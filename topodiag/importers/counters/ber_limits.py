"""The bit error rates that a link may have, by its speed, FEC and cable."""

from typing import NamedTuple


class BerLimits(NamedTuple):
    """Before FEC, after it, and after physical-layer retransmission (PLR)."""

    raw: float
    effective: float
    symbol: float


UNKNOWN_LINK = BerLimits(1e-5, 1e-11, 1e-13)
"""The laxest limit that any link has, for one of which nothing is known."""


def infiniband_limits(generation: str, fec: str, copper: bool) -> BerLimits:
    """Return NVIDIA's limits. Where they depend on what is not known, such as the ASIC, take the laxest."""
    fec = fec.upper()
    has_plr, unknown = "PLR" in fec, fec in ("", "N/A")
    if generation == "NDR":
        if has_plr or unknown:
            return BerLimits(1e-6 if copper else 1e-5, 1e-11, 1e-13 if unknown else 1e-14)
        return BerLimits(1e-7 if copper else 1e-5, 1e-13, 1e-13)
    if generation == "HDR":
        return BerLimits(1e-5, 1e-13, 1e-13)
    if generation == "EDR":
        low_latency = "LL" in fec
        return BerLimits(1e-13 if fec == "NO FEC" else 1e-12 if low_latency else 1e-9, 1e-13, 1e-13)
    return UNKNOWN_LINK


def ethernet_limits(gbits: float) -> BerLimits:
    """Return what IEEE 802.3 allows after FEC. Before it, keep the margin that NVIDIA asks of like optics."""
    after_fec = 1e-13 if gbits >= 200 else 1e-12
    return BerLimits(UNKNOWN_LINK.raw, after_fec, after_fec)
