"""`mlxlink -m -c`, as text or with `--json`, and the bit error rates that its link may have.

Only mlxlink's command line says which port it read.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from os import PathLike
from typing import Any, NamedTuple

from topodiag.errors import InputError
from topodiag.importers.counters.reading import Format, Port, Reading
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH
from topodiag.units import parse_speed

_FLAGS = re.I | re.A
_SIGN = re.compile(
    r'^[ \t]*+(?:operational info|module info|physical counters and ber info)[ \t]*+$|"output"\s*+:\s*+\{'
    r'|"status"\s*+:\s*+\{\s*+"code"',
    _FLAGS | re.M,
)

_COMMAND = re.compile(r"^[^\n]{0,200}?\bmlxlink[ \t][^\n]{0,200}?(?<!\S)(?:-d|--device)\b[^\n]*+", re.M)
_COUNTERS = {
    "link down counter": "LinkDownCounter",
    "link error recovery counter": "LinkErrorRecoveryCounter",
    "symbol errors": "symbol_errors",
    "raw physical ber": "raw_ber",
    "effective physical ber": "effective_ber",
    "symbol ber": "symbol_ber",
}
_ERRORS_BEHIND = {"raw": "", "effective": "effective physical errors", "symbol": "symbol errors"}
"""For each bit error rate, the field that counts the errors from which it was worked out."""
_NO_LINK = (
    *("disable", "disabled", "down", "port pll down", "polling", "close port", "physical linkup", "sleep"),
    *("rx disable", "signal detect", "receiver detect", "sync peer", "negotiation", "training"),
    "subfsm active",
)
"""Every state but `Active`."""
_BUS_ADDRESS = re.compile(
    r"\S*(?:pciconf|pci_cr)\S*|/\S+|(?:[0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.\d", _FLAGS
)
_SSH_HOST = re.compile(r"\bssh .*?([\w.-]++) ++[\"']?(?:sudo )?\S*mlxlink")
_PROMPT_HOST = re.compile(r"\w@([\w.-]++)")
_COUNT = re.compile(r"\d{1,20}(\.\d{1,20})?(e-\d{1,3})?", _FLAGS)
_NUMBER = r"-?\d{1,20}(?:\.\d{1,20})?"
_POWER = re.compile(rf"({_NUMBER}(?:, ?{_NUMBER})*+) ?\[({_NUMBER})\.\.({_NUMBER})\]", _FLAGS)
_DARK_DBM = -30


def _read(text: str, file: str | PathLike[str]) -> list[Reading]:
    """Return a reading for each output. Its port is as far named as the command line above it goes."""
    commands = ["", *_COMMAND.findall(text)]
    readings = [
        Reading(file, FORMAT.name, {_port(command): counters}, named_by_file=True)
        for command, output in zip(commands, _COMMAND.split(text), strict=True)
        if (counters := _counters(_fields(output, file)))
    ]
    if not readings:
        problem = "this output of mlxlink has no counters, bit error rate or optical power"
        raise InputError(problem, "save the output of `mlxlink -d DEVICE -m -c`", file)
    return readings


FORMAT = Format("mlxlink", _read, _SIGN)


def _port(command: str) -> Port:
    device = re.search(r"\s(?:-d|--device)[ =]+(\S+)", command)
    if not device:
        return Port("", "")
    port = re.search(r"\s(?:-p|--port)[ =]+([\d/]+)", command)
    if lid := re.search(r"lid-(0x[0-9a-f]{1,4}|\d{1,5})\b", device[1], _FLAGS):
        number = int(lid[1], 16 if "x" in lid[1].lower() else 10)
        return Port(f"lid {number}", port[1] if port else "1")
    speaker = _SSH_HOST.search(command) or _PROMPT_HOST.search(command)
    host = speaker[1] if speaker else ""
    if _BUS_ADDRESS.fullmatch(device[1]):
        return Port(host, port[1] if port else "", bus_address=device[1])
    return Port(host, device[1])


def _fields(output: str, file: str | PathLike[str]) -> dict[str, str]:
    """Return the values of every section, by their names in lower case."""
    if start := re.search(r"^[ \t]*+\{", output, re.M):
        try:
            document, end = json.JSONDecoder().raw_decode(output, start.end() - 1)
            pairs, several = list(_leaves(document)), "{" in output[end:]
        except (ValueError, RecursionError):
            raise InputError("this JSON of mlxlink is cut short or damaged", "save it again", file) from None
    else:
        lines = (line[:MAX_LINE_LENGTH].partition(":") for line in output.split("\n"))
        pairs = [(name, value) for name, colon, value in lines if colon]
        several = False
    fields = [(" ".join(name.lower().split()), " ".join(value.split())) for name, value in pairs]
    names = [name for name, _ in fields]
    if several or any(names.count(name) > 1 for name in ("state", "rx power current [dbm]", *_COUNTERS)):
        problem = "several outputs of mlxlink follow each other, with nothing to say which port each is"
        raise InputError(problem, "give each a file, or keep each one's command line above it", file)
    values = dict(fields)
    if values.get("state", "n/a").lower() not in ("active", "n/a", *_NO_LINK):
        raise InputError(f"the state {values['state'][:40]!r} is not one of mlxlink's", "save it again", file)
    return values


def _leaves(section: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield name, str(value)


def _link_gbits(fields: Mapping[str, str], width: str) -> float | None:
    """Return the line rate, from `400G` or from `IB-NDR` and its width; 0 for a link that is down."""
    if fields.get("state", "").lower() in _NO_LINK:
        return 0
    speed = fields.get("speed", "")
    if ethernet := re.fullmatch(r"(\d{1,4})G(?:bE)?", speed, _FLAGS):
        return int(ethernet[1])
    with suppress(InputError):  # a generation that we do not know
        if width and (infiniband := re.fullmatch(r"(?:IB-)?([A-Z]DR)", speed, _FLAGS)):
            return 8 * parse_speed(f"{width} {infiniband[1]}")
    return None


def _ber_standards(fields: Mapping[str, str], counters: Mapping[str, float]) -> Iterator[tuple[str, float]]:
    """Yield what each bit error rate is compared with: this link's limit, and how many errors it rests on."""
    speed, gbits = fields.get("speed", "").upper(), counters.get("link_gbits", 0)
    if generation := re.fullmatch(r"(?:IB-)?([A-Z]DR)", speed):
        limits = _infiniband_limits(generation[1], fields.get("fec", ""), _is_copper(fields))
    else:
        limits = _ethernet_limits(gbits) if gbits else UNKNOWN_LINK
    bits = gbits * 1e9 * 60 * _number(fields, "time since last clear [min]")
    for which, field in _ERRORS_BEHIND.items():
        if (rate := counters.get(f"{which}_ber")) is not None:
            yield f"{which}_ber_limit", getattr(limits, which)
            yield f"{which}_ber_errors", _number(fields, field) or rate * bits


def _number(fields: Mapping[str, str], field: str) -> float:
    return float(fields[field]) if _COUNT.fullmatch(fields.get(field, "")) else 0


def _is_copper(fields: Mapping[str, str]) -> bool:
    return "copper cable" in fields.get("cable type", "").lower()


def _counters(fields: Mapping[str, str]) -> dict[str, float]:
    counters = {
        name: float(fields[field])
        for field, name in _COUNTERS.items()
        if _COUNT.fullmatch(fields.get(field, ""))
    }
    width = re.match(r"(\d{1,2})x", fields.get("width", ""), _FLAGS)
    if (gbits := _link_gbits(fields, width[0] if width else "")) is not None:
        counters["link_gbits"] = gbits
    counters |= dict(_ber_standards(fields, counters))
    if "raw_ber" in counters and _is_copper(fields) and "NDR" in fields.get("speed", ""):
        counters["raw_ber_copper"] = counters.pop("raw_ber")
    for way in "rx", "tx":
        power = _POWER.fullmatch(fields.get(f"{way} power current [dbm]", ""))
        if power and float(power[2]) < float(power[3]):
            low, high = float(power[2]), float(power[3])
            lanes = sorted(map(float, power[1].split(",")), reverse=True)
            # A module may have more lanes than the link, and those are dark.
            used = int(width[1]) if width else 0
            lanes = [dbm for i, dbm in enumerate(lanes) if not 0 < used <= i or dbm > _DARK_DBM]
            worst = min(lanes, key=lambda dbm: min(dbm - low, high - dbm))
            counters |= {
                f"{way}_power_dbm": worst,
                f"{way}_power_low_dbm": low,
                f"{way}_power_high_dbm": high,
            }
    return counters


# Limits on bit error rates, by speed, FEC and cable


class BerLimits(NamedTuple):
    """Before FEC, after it, and after physical-layer retransmission (PLR)."""

    raw: float
    effective: float
    symbol: float


UNKNOWN_LINK = BerLimits(1e-5, 1e-11, 1e-13)
"""The laxest limit that any link has, for one of which nothing is known."""


def _infiniband_limits(generation: str, fec: str, copper: bool) -> BerLimits:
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


def _ethernet_limits(gbits: float) -> BerLimits:
    """Return what IEEE 802.3 allows after FEC. Before it, keep the margin that NVIDIA asks of like optics."""
    after_fec = 1e-13 if gbits >= 200 else 1e-12
    return BerLimits(UNKNOWN_LINK.raw, after_fec, after_fec)
