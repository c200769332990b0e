"""The neighbours in the output of `lldpctl`: plain, or with `-f json`, `json0` or `keyvalue`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from topodiag.errors import InputError
from topodiag.importers.wiring.survey import numbered_lines

SIGN = re.compile(r'^[ \t]*+(?:\{\s*+"lldp"\s*+:|lldp\.\S+\.via=|lldp neighbors:)', re.I | re.M)

_KEY_VALUE = re.compile(r"lldp\.(\S+?)\.(via|(?:chassis|port)\.[\w.-]+)=(.*)", re.I)
_ID_TYPES = ("mac", "ifname", "ifalias", "local", "ip")


@dataclass
class Neighbour:
    """What one device said of itself on one of ours."""

    interface: str
    chassis: str = ""
    name: str = ""
    port: str = ""
    port_is_mac: bool = False
    port_description: str = ""
    medium: str = ""
    """Such as `25GbaseSR`."""
    capabilities: set[str] = field(default_factory=set)
    """Those that are enabled, in lower case."""


def read_neighbours(text: str, file: str | PathLike[str]) -> list[Neighbour]:
    """Return the neighbours in one device's output."""
    sign = SIGN.search(text)
    if not sign:
        raise InputError("this is not the output of lldpctl", "save `lldpctl -f json` for each host", file)
    start = sign[0].lstrip().lower()
    try:
        if start.startswith("{"):
            neighbours = list(_from_json(json.JSONDecoder().raw_decode(text[sign.start() :].lstrip())[0]))
        else:
            neighbours = list(_from_key_values(text) if start.startswith("lldp.") else _from_plain(text))
        if all(n.interface and (n.chassis or n.name) and n.port for n in neighbours):
            return neighbours
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        pass
    raise InputError("this output of lldpctl is cut short or damaged", "save `lldpctl -f json` again", file)


def _each(value: Any) -> list[Any]:
    """`-f json` gives an object for one item and a list for several; `json0` always gives a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _first(value: Any) -> Any:
    return next(iter(_each(value)), {})


def _text(value: Any) -> str:
    value = _first(value)
    return str(value.get("value", "") if isinstance(value, dict) else value).strip()[:200]


def _from_json(document: Any) -> Iterator[Neighbour]:
    for entry in _each(_first(document["lldp"]).get("interface")):
        for interface, said in [(entry["name"], entry)] if "via" in entry else entry.items():
            chassis, port = _first(said["chassis"]), _first(said["port"])
            name = _text(chassis.get("name"))
            if "id" not in chassis:  # `-f json` makes the name the key
                ((name, chassis),) = chassis.items()
            yield Neighbour(
                _text(interface),
                _text(chassis["id"]),
                _text(name),
                _text(port["id"]),
                _first(port["id"]).get("type") == "mac",
                _text(port.get("descr")),
                _text(_first(port.get("auto-negotiation")).get("current")),
                {_text(able["type"]).lower() for able in _each(chassis.get("capability")) if able["enabled"]},
            )


def _from_key_values(text: str) -> list[Neighbour]:
    neighbours: list[Neighbour] = []
    for _, line in numbered_lines(text):
        if pair := _KEY_VALUE.fullmatch(line):
            if pair[2].lower() == "via" or not neighbours or neighbours[-1].interface != pair[1]:
                neighbours.append(Neighbour(pair[1]))
            _set(neighbours[-1], pair[2].lower().split("."), pair[3])
    return neighbours


def _from_plain(text: str) -> list[Neighbour]:
    neighbours: list[Neighbour] = []
    for _, line in numbered_lines(text):
        key, _, value = (part.strip() for part in line.partition(":"))
        kind, _, rest = value.partition(" ")
        keys = {
            "chassisid": (["chassis", kind], rest),
            "sysname": (["chassis", "name"], value),
            "capability": (["chassis", kind.rstrip(",").lower(), "enabled"], rest),
            "portid": (["port", kind], rest),
            "portdescr": (["port", "descr"], value),
            "mau oper type": (["port", "auto-negotiation", "current"], value),
        }
        if key.lower() == "interface":
            neighbours.append(Neighbour(value.partition(",")[0]))
        elif neighbours and key.lower() in keys:
            _set(neighbours[-1], *keys[key.lower()])
    return neighbours


def _set(neighbour: Neighbour, key: list[str], value: str) -> None:
    value = value.strip()[:200]
    match key:
        case ["chassis", "name"]:
            neighbour.name = value
        case ["chassis", kind] if kind in _ID_TYPES:
            neighbour.chassis = value
        case ["chassis", capability, "enabled"] if value.lower() == "on":
            neighbour.capabilities.add(capability)
        case ["port", "descr"]:
            neighbour.port_description = value
        case ["port", kind] if kind in _ID_TYPES:
            neighbour.port, neighbour.port_is_mac = value, kind == "mac"
        case ["port", "auto-negotiation", "current"]:
            neighbour.medium = value
