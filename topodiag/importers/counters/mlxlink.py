"""`mlxlink -m -c`, as text or with `--json`. Only its command line says which port it read."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from os import PathLike
from typing import Any

from topodiag.errors import InputError
from topodiag.importers.counters.reading import Port, Reading
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH
from topodiag.units import parse_speed

_FLAGS = re.I | re.A
SIGN = re.compile(
    r'^[ \t]*+(?:operational info|module info|physical counters and ber info)[ \t]*+$|"output"\s*+:\s*+\{'
    r'|"status"\s*+:\s*+\{\s*+"code"',
    _FLAGS | re.M,
)
UNNAMED = Port("", "")

_COMMAND = re.compile(r"^[^\n]{0,200}?\bmlxlink[ \t][^\n]{0,200}?(?<!\S)(?:-d|--device)\b[^\n]*+", re.M)
_COUNTERS = {
    "link down counter": "LinkDownCounter",
    "link error recovery counter": "LinkErrorRecoveryCounter",
    "symbol errors": "symbol_errors",
    "raw physical ber": "raw_ber",
    "effective physical ber": "effective_ber",
    "symbol ber": "symbol_ber",
}
_NUMBER = r"-?\d{1,20}(?:\.\d{1,20})?"
_POWER = re.compile(rf"({_NUMBER}(?:, ?{_NUMBER})*+) ?\[({_NUMBER})\.\.({_NUMBER})\]", _FLAGS)
_DARK_DBM = -30


def read(text: str, file: str | PathLike[str]) -> list[Reading]:
    """Return a reading for each output. One that follows no command line is of the port `UNNAMED`."""
    commands = ["", *_COMMAND.findall(text)]
    readings = [
        Reading(file, "mlxlink", {_port(command): counters})
        for command, output in zip(commands, _COMMAND.split(text), strict=True)
        if (counters := _counters(_fields(output, file)))
    ]
    if not readings:
        problem = "this output of mlxlink has no counters, bit error rate or optical power"
        raise InputError(problem, "save the output of `mlxlink -d DEVICE -m -c`", file)
    return readings


def _port(command: str) -> Port:
    device = re.search(r"\s(?:-d|--device)[ =]+(\S+)", command)
    if not device:
        return UNNAMED
    port = re.search(r"\s(?:-p|--port)[ =]+([\d/]+)", command)
    if lid := re.search(r"lid-(0x[0-9a-f]{1,4}|\d{1,5})\b", device[1], _FLAGS):
        number = int(lid[1], 16 if "x" in lid[1].lower() else 10)
        return Port(f"lid {number}", port[1] if port else "1")
    host = re.search(r"(?:\w@|\bssh )([\w.-]+)", command)
    return Port(host[1], device[1]) if host else UNNAMED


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
    return dict(fields)


def _leaves(section: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield name, str(value)


def _link_gbits(fields: Mapping[str, str], width: str) -> float | None:
    """Return the line rate, from `400G` or from `IB-NDR` and its width; 0 for a link that is down."""
    if fields.get("state", "").lower() in ("polling", "disable", "disabled", "down"):
        return 0
    speed = fields.get("speed", "")
    if ethernet := re.fullmatch(r"(\d{1,4})G(?:bE)?", speed, _FLAGS):
        return int(ethernet[1])
    with suppress(InputError):  # a generation that we do not know
        if width and (infiniband := re.fullmatch(r"(?:IB-)?([A-Z]DR)", speed, _FLAGS)):
            return 8 * parse_speed(f"{width} {infiniband[1]}")
    return None


def _counters(fields: Mapping[str, str]) -> dict[str, float]:
    counters = {
        name: float(fields[field])
        for field, name in _COUNTERS.items()
        if re.fullmatch(r"\d{1,20}(\.\d{1,20})?(e-\d{1,3})?", fields.get(field, ""), _FLAGS)
    }
    is_copper_ndr = "copper cable" in fields.get("cable type", "").lower() and "NDR" in fields.get(
        "speed", ""
    )
    if is_copper_ndr and "raw_ber" in counters:
        counters["raw_ber_copper"] = counters.pop("raw_ber")
    width = re.match(r"(\d{1,2})x", fields.get("width", ""), _FLAGS)
    if (gbits := _link_gbits(fields, width[0] if width else "")) is not None:
        counters["link_gbits"] = gbits
    for way in "rx", "tx":
        power = _POWER.fullmatch(fields.get(f"{way} power current [dbm]", ""))
        if power and (low := float(power[2])) < (high := float(power[3])):
            lanes = sorted(map(float, power[1].split(",")), reverse=True)
            used = (
                int(width[1]) if width else 0
            )  # a module may have more lanes than the link, and those are dark
            lanes = [dbm for i, dbm in enumerate(lanes) if not 0 < used <= i or dbm > _DARK_DBM]
            worst = min(lanes, key=lambda dbm: min(dbm - low, high - dbm))
            counters |= {
                f"{way}_power_dbm": worst,
                f"{way}_power_low_dbm": low,
                f"{way}_power_high_dbm": high,
            }
    return counters
