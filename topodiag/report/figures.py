"""Numbers and names as people read them, at any magnitude."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from topodiag.hostrange import compress
from topodiag.messages import counted
from topodiag.units import format_share

UNKNOWN = "-"


def known(value: float | None) -> float | None:
    """Return a plain float, or None for what is unknown or not finite."""
    return None if value is None or not math.isfinite(value) else float(value)


def figure(value: float | None) -> str:
    """Give three significant digits, and never an exponent: 0.0125, 48.2, 3072."""
    value = known(value)
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:.{max(0, 2 - magnitude)}f}"


def percent(share: float | None) -> str:
    """Give a share as a whole percentage."""
    return UNKNOWN if known(share) is None else f"{share:.0%}"


def line_percent(share: float | None) -> str:
    """Give a share of the line rate, which may be far under 1%."""
    share = known(share)
    return UNKNOWN if share is None else format_share(share)


def moment(time: float) -> str:
    """Give seconds since the epoch in UTC, so that a report reads the same on any machine."""
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def some(names: Sequence[str], limit: int = 8) -> str:
    """List the first few names, and count the rest."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def name_range(names: Sequence[str], noun: str, width: int = 40) -> str:
    """Give names as a host range or, where that is too long, as their number and the first."""
    text = compress(names)
    if len(text) <= width or len(names) == 1:
        return text
    return f"{names[0]} and {counted(len(names) - 1, 'more ' + noun)}"
