"""What a topology file may hold: a pydantic model of each key, with the parsers of its values.

`load.py` builds a `Topology` from a file that has passed these checks.
"""

import math
import re
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from topodiag.errors import InputError
from topodiag.topology.layout import Arrangement
from topodiag.topology.model import BusBandwidth, Contract, Routing
from topodiag.units import parse_size, parse_speed
from topodiag.yamlfile import ANY_CASE, ONE_OR_MANY, FileModel, mistake, parsed_by

VERSION = 1
Op = Literal["all_reduce", "all_gather", "broadcast", "reduce_scatter", "all_to_all"]
_MICROSECONDS = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?(?:e-?[0-9]{1,2})?|\.[0-9]+)\s*(?:[uµμ]s(?:ec)?)?")


def _is_current(version: str) -> bool:
    return version.removesuffix(".0") == str(VERSION)


def _version(text: str) -> int:
    if not _is_current(text):
        raise InputError(f"this topodiag reads version {VERSION}, not {text[:20]!r}", "upgrade, or write 1")
    return VERSION


@lru_cache(maxsize=64)
def _speed(text: str) -> float | None:
    return None if text.lower() == "unknown" else parse_speed(text)


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise InputError(f"{text[:20]!r} is not a share", "write one such as 90% or 0.9")
    return share


def _limit(text: str) -> float:
    try:
        limit = math.inf if text.lower() in ("off", "none") else float(text)
    except ValueError:
        limit = -1
    if not limit >= 0:
        raise InputError(f"{text[:20]!r} is not a threshold", "write a number such as 120 or 1e-12, or `off`")
    return limit


def _bandwidth(text: str) -> float:
    """Refuse `370G`: cables are sold in bits and nccl-tests reports bytes, so it could be either."""
    if not text.lower().endswith(("/s", "/sec", "ps")):
        raise InputError(f"{text[:40]!r} lacks its unit", "write such as 370 GB/s or 2960 Gb/s")
    return parse_speed(text)


def _microseconds(text: str) -> float:
    match = _MICROSECONDS.fullmatch(text.strip())
    if not match or not float(match[1]):
        raise InputError(f"{text[:40]!r} is not a time in microseconds", "write a number such as 5 or 2.5")
    return float(match[1])


def _arrangement(text: str) -> str:
    return text.lower().replace("_", "-").replace(" ", "-").replace("optimised", "optimized")


def _rail_list(value: Any) -> Any:
    """Turn a count into the range of rails that it stands for."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        return [f"[0-{int(value) - 1}]"] if int(value) else []
    return value if isinstance(value, list) else [value]


def _node_list(value: Any) -> Any:
    """Refuse a count, as `rails` takes, which would be read as one host's name."""
    if isinstance(value, str) and value.isdigit():
        raise mistake(f"{value[:20]} is a count, but nodes need names", "write a range such as gpu[01-64]")
    return value if isinstance(value, list) else [value]


Speed = Annotated[float | None, parsed_by(_speed)]
Share = Annotated[float | None, parsed_by(_share)]
Limit = Annotated[float | None, parsed_by(_limit)]
Names = Annotated[list[str], ONE_OR_MANY]
_OR_NAME = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)


class RailEntry(FileModel):
    """A rail, on every node that has it."""

    name: str
    nics: Names = Field(default_factory=list)
    gpus: Names = Field(default_factory=list)


Rails = Annotated[list[Annotated[RailEntry, _OR_NAME]] | None, BeforeValidator(_rail_list)]


class NodeEntry(FileModel):
    """A node, or a range of like nodes."""

    name: str
    rack: str | None = None
    nvlink_domain: str | None = None
    rails: Rails = None


class EndpointEntry(FileModel):
    """What sets an endpoint, or a range of them, apart from its rail."""

    name: str
    nics: Names = Field(default_factory=list)
    gpus: Names = Field(default_factory=list)
    guid: str | None = None
    description: str | None = None


class SwitchEntry(FileModel):
    """A switch, or a range of like switches."""

    name: str
    rack: str | None = None
    guid: str | None = None
    description: str | None = None
    assumed: bool = False


class LinkEntry(FileModel):
    """`count` cables from every name in `a` to every name in `b`."""

    a: str
    b: str
    count: int = Field(default=1, ge=1)
    speed: Speed = None
    a_port: str | None = None
    b_port: str | None = None
    lanes: int | None = Field(default=None, ge=1, le=1024)
    label: str | None = None


class FabricEntry(FileModel):
    """The wiring: a layout, or a list of links."""

    routing: Annotated[Routing, ANY_CASE] = "unknown"
    layout: Annotated[Arrangement, parsed_by(_arrangement)] = "rail-optimized"
    nodes_per_leaf: int | None = Field(default=None, ge=1)
    spines: int | None = Field(default=None, ge=0, le=100_000)
    links_per_spine: int = Field(default=1, ge=1)
    uplink_speed: Speed = None
    switches: Annotated[list[Annotated[SwitchEntry, _OR_NAME]], ONE_OR_MANY] = Field(default_factory=list)
    links: list[LinkEntry] | None = None


class MarksEntry(FileModel):
    """The thresholds that differ from the defaults."""

    peer_warn: Share = None
    peer_fail: Share = None
    line_warn: Share = None
    line_fail: Share = None


class LinkHealthEntry(FileModel):
    """The thresholds for ports' counters that differ from the defaults."""

    link_downs: Limit = None
    link_recoveries: Limit = None
    integrity_errors: Limit = None
    buffer_overruns: Limit = None
    symbol_errors: Limit = None
    receive_errors: Limit = None
    retransmissions: Limit = None
    raw_ber: Limit = None
    raw_ber_copper: Limit = None
    effective_ber: Limit = None
    symbol_ber: Limit = None


class BusBandwidthEntry(FileModel):
    """One collective's threshold."""

    op: Annotated[Op, parsed_by(lambda text: text.lower().replace("-", "_"))]
    groups: Annotated[Literal["world", "node", "rail", "leaf"], ANY_CASE] = "world"
    busbw: Annotated[float, parsed_by(_bandwidth)]
    size: Annotated[int | None, parsed_by(parse_size)] = None


class ContractEntry(FileModel):
    """The thresholds that a contract names."""

    min_bisection: Annotated[float | None, parsed_by(_bandwidth)] = None
    min_busbw: Annotated[list[BusBandwidthEntry], ONE_OR_MANY] = Field(default_factory=list)
    max_latency_us: Annotated[float | None, parsed_by(_microseconds)] = None

    @field_validator("min_busbw")
    @classmethod
    def _each_once(cls, entries: list[BusBandwidthEntry]) -> list[BusBandwidthEntry]:
        if len({(entry.op, entry.groups) for entry in entries}) < len(entries):
            raise mistake("one op is given twice for the same groups", "keep one")
        return entries

    def build(self) -> Contract:
        """Return the contract."""
        collectives = (BusBandwidth(e.op, e.groups, e.busbw, e.size) for e in self.min_busbw)
        return Contract(self.min_bisection, tuple(collectives), self.max_latency_us)


class TopologyFile(FileModel):
    """The whole file."""

    version: Annotated[Literal[1], parsed_by(_version)] = 1
    name: str | None = None
    nodes: Annotated[list[Annotated[NodeEntry, _OR_NAME]] | None, BeforeValidator(_node_list)] = None
    rails: Rails = None
    speed: Speed = None
    nvlink_speed: Speed = None
    endpoints: list[EndpointEntry] = Field(default_factory=list)
    marks: MarksEntry = MarksEntry()
    link_health: LinkHealthEntry = LinkHealthEntry()
    contract: ContractEntry = ContractEntry()
    fabric: FabricEntry = FabricEntry()

    @model_validator(mode="before")
    @classmethod
    def _version_first(cls, data: Any) -> Any:
        """Blame a later version, and not the keys that it brought."""
        version = data.get("version") if isinstance(data, dict) else None
        return data if version is None or _is_current(str(version)) else {"version": version}
