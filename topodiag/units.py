"""Sizes, speeds and durations, as people write them."""

import math
import re

from topodiag.errors import InputError

_NUMBER = r"(\d{1,20}(?:\.\d{0,25})?(?:e[+-]\d{1,2})?|\.\d{1,25})"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])i?)?b?", re.I | re.A)
_SPEED = re.compile(_NUMBER + r"\s*([kmgt])\s*(|b|bit|bits|be|byte|bytes)(|/s|/sec|ps)", re.I | re.A)
_INFINIBAND = re.compile(r"(?:(1|2|4|8|12)\s*x\s*)?([a-z]dr\d{0,3})", re.I | re.A)
_DURATION_PART = re.compile(_NUMBER + r"\s*([a-z]*)\s*", re.I | re.A)

LANE_GBITS_PER_S = {
    "SDR": 2.0,
    "DDR": 4.0,
    "QDR": 8.0,
    "FDR10": 10.0,
    "FDR": 13.64,
    "EDR": 25.0,
    "HDR": 50.0,
    "NDR": 100.0,
    "XDR": 200.0,
}
"""What an InfiniBand lane carries after line coding: QDR is sold as 40 Gb/s, but four lanes move 32."""
_TWO_LANES = {"HDR100": "HDR", "NDR200": "NDR", "XDR400": "XDR"}
_FOUR_LANES = {"HDR200": "HDR", "NDR400": "NDR", "XDR800": "XDR"}
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Return the bytes in `16`, `32M` or `1.5 GiB`. Every prefix is binary, as in nccl-tests."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text[:40]!r} is not a size", "write bytes, or a size such as 64K, 32M or 1G")
    size = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())
    if not size.is_integer() and not match[2]:
        raise InputError(f"{text!r} is not a whole number of bytes", "add a unit, as in 1.5M")
    return int(size)


def parse_speed(text: str) -> float:
    """Return the GB/s of `400G`, `100M`, `400 Gb/s`, `50 GB/s`, `NDR` or `2x NDR`."""
    text = text.strip()
    if (named := _infiniband_speed(text)) is not None:
        return named
    match = _SPEED.fullmatch(text)
    if not match:
        problem = "has no unit" if re.fullmatch(_NUMBER, text) else "is not a speed"
        raise InputError(f"{text[:40]!r} {problem}", "write a speed such as 400G, 400 Gb/s, 50 GB/s or NDR")
    number, prefix, unit, per_second = match.groups()
    if unit == "B" and per_second in ("", "PS"):  # people write 400GB for a 400 Gb/s link
        raise InputError(
            f"{text!r} could be bits or bytes", f"write {prefix.upper()}b/s or {prefix.upper()}B/s"
        )
    in_bytes = unit == "B" or unit.lower().startswith("byte")
    speed = float(number) / {"k": 1e6, "m": 1e3, "g": 1, "t": 1e-3}[prefix.lower()] / (1 if in_bytes else 8)
    if not 1e-9 <= speed <= 1e9:
        raise InputError(f"{text!r} is not the speed of a working link", "write a speed such as 400G")
    return speed


def _infiniband_speed(text: str) -> float | None:
    match = _INFINIBAND.fullmatch(text)
    if not match:
        return None
    name = match[2].upper()
    lanes = int(match[1] or (2 if name in _TWO_LANES else 4))
    lane = LANE_GBITS_PER_S.get((_TWO_LANES | _FOUR_LANES).get(name, name))
    return None if lane is None else lanes * lane / 8


def parse_share(text: str) -> float:
    """Return the share in `90%` or `0.9`."""
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise InputError(f"{text[:20]!r} is not a share", "write one such as 90% or 0.9")
    return share


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `90s`, `1h30m`, `3 days` or `01:30:00`."""
    text = text.strip()
    if clock := re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,5}):([0-5]\d):([0-5]\d)", text, re.A):
        return float(sum(int(n or 0) * s for n, s in zip(clock.groups(), (86400, 3600, 60, 1), strict=True)))
    if re.fullmatch(_NUMBER, text, re.A):
        return float(text)
    parts = _DURATION_PART.findall(text[:100])
    if not parts or _DURATION_PART.sub("", text) or any(unit.lower() not in _SECONDS for _, unit in parts):
        raise InputError(f"{text[:40]!r} is not a duration", "write one such as 90s, 30m, 1h30m or 3d")
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)


def format_size(size_bytes: int) -> str:
    """Return a size such as `16 B`, `32 MiB` or `1.5 GiB`."""
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_speed(gbytes_per_s: float) -> str:
    """Return a bandwidth to three digits or more, such as `0.0125 GB/s`, `48.2 GB/s` or `3200 GB/s`."""
    return f"{gbytes_per_s:.0f} GB/s" if gbytes_per_s >= 100 else f"{gbytes_per_s:.3g} GB/s"


def format_share(share: float) -> str:
    """Return a share as a whole percentage, or to one digit where that would be 0%: `96%`, `0.01%`."""
    places = -math.floor(math.log10(100 * share)) if 0 < share < 0.01 else 0
    return f"{share:.{places}%}"


def format_line_rate(gbytes_per_s: float) -> str:
    """Return a cable's speed as it is sold, such as `400G` or `100M`, in a form that parses back exactly."""
    gbits = gbytes_per_s * 8
    text = f"{gbits:g}G" if gbits >= 1 else f"{gbits * 1000:g}M"
    return text if parse_speed(text) == gbytes_per_s else f"{float(gbytes_per_s)!r} GB/s"


def format_duration(seconds: float) -> str:
    """Return a duration in its two largest units, such as `0.25s`, `42s`, `5m30s` or `3d2h`."""
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    whole = round(seconds)
    parts = [(whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "m"), (whole % 60, "s")]
    first = next(i for i, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)
