"""Load our own YAML topology, from a layout or from a list of links.

A pydantic model of each key checks the file and parses its values. The `Topology` is then built from it.
"""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from topodiag.capabilities import parse_transport
from topodiag.errors import InputError
from topodiag.hostrange import MAX_NAME_LENGTH, count_names, escape, expand
from topodiag.textfile import collector_paused
from topodiag.topology.layout import Arrangement, Layout, wire_layout, wire_undescribed
from topodiag.topology.model import (
    BusBandwidth,
    Cable,
    Contract,
    Endpoint,
    LinkLimits,
    Marks,
    Node,
    Routing,
    Switch,
    Topology,
    check_count,
    parse_address,
)
from topodiag.units import parse_duration, parse_share, parse_size, parse_speed
from topodiag.yamlfile import (
    ANY_CASE,
    ONE_OR_MANY,
    Document,
    FileModel,
    load_yaml,
    mistake,
    parsed_by,
    validate_yaml,
)

# What a file may hold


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
Share = Annotated[float | None, parsed_by(parse_share)]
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
    a_address: str | None = None
    b_address: str | None = None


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
    addresses: dict[str, Names] = Field(default_factory=dict)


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
    min_burn_in: Annotated[float | None, parsed_by(parse_duration)] = None
    min_line_share: Share = None
    transport: Annotated[str, parsed_by(parse_transport)] | None = None

    @field_validator("min_busbw")
    @classmethod
    def _each_once(cls, entries: list[BusBandwidthEntry]) -> list[BusBandwidthEntry]:
        if len({(entry.op, entry.groups) for entry in entries}) < len(entries):
            raise mistake("one op is given twice for the same groups", "keep one")
        return entries

    def build(self) -> Contract:
        """Return the contract."""
        collectives = (BusBandwidth(e.op, e.groups, e.busbw, e.size) for e in self.min_busbw)
        return Contract(
            self.min_bisection,
            tuple(collectives),
            self.max_latency_us,
            self.min_burn_in,
            self.min_line_share,
            self.transport,
        )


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


# From a checked file to a topology


_LAYOUT_KEYS = ("layout", "nodes_per_leaf", "spines", "links_per_spine", "uplink_speed")
_MAX_DEVICES = 256
"""The NICs, or the GPUs, of one endpoint."""

_Rails = Mapping[str, tuple[tuple[str, ...], tuple[str, ...]]]
"""Each rail's NICs and GPUs, by name."""
_RANGE = re.compile(r"\[[0-9]")


@collector_paused()
def load_yaml_topology(path: str | PathLike[str]) -> Topology:
    """Read a topology file."""
    return _build(load_yaml(path, TopologyFile))


@collector_paused()
def parse_yaml_topology(text: str, file: str | PathLike[str]) -> Topology:
    """Read a topology file's text."""
    return _build(validate_yaml(text, file, TopologyFile))


def _build(document: Document[TopologyFile]) -> Topology:
    file = document.value
    name = Path(document.file).stem if file.name is None else file.name
    wired = _from_layout(document, name) if file.fabric.links is None else _from_links(document, name)
    return replace(
        wired,
        switches=_with_addresses(document, wired.switches),
        is_design=True,
        routing=file.fabric.routing,
        marks=_thresholds(document),
        nvlink_gbytes_per_s=file.nvlink_speed,
        link_health=LinkLimits(**file.link_health.model_dump(exclude_none=True)),
        contract=file.contract.build(),
    )


def _from_layout(document: Document[TopologyFile], name: str) -> Topology:
    speed, fabric = document.value.speed, document.value.fabric
    given = fabric.model_fields_set
    nodes, endpoints = _read_hosts(document, ())
    for key in "links_per_spine", "uplink_speed":
        if key in given and fabric.spines is None:
            raise document.error(f"{key} needs `spines`", "say how many spines there are", "fabric", key)
    with document.at("fabric"):
        check_count(sum(len(endpoint.nics) for endpoint in endpoints), "cables")
        if given.isdisjoint(_LAYOUT_KEYS):
            wired = wire_undescribed(name, nodes, endpoints, speed)
        else:
            uplink = fabric.uplink_speed if "uplink_speed" in given else speed
            shape = fabric.layout, fabric.nodes_per_leaf, fabric.spines, fabric.links_per_spine
            wired = wire_layout(name, nodes, endpoints, Layout(speed, *shape, uplink))
    switches = {switch.name: switch for switch in wired.switches}
    for switch, i in _read_switches(document).items():
        if switch.name not in switches:
            remedy = "its switches are leaf0, leaf1, ... and spine0, ...; for other names, list `links`"
            raise document.error(f"the layout has no switch {switch.name}", remedy, "fabric", "switches", i)
        switches[switch.name] = replace(switch, assumed=switch.assumed or switches[switch.name].assumed)
    return replace(wired, switches=tuple(switches.values()))


def _from_links(document: Document[TopologyFile], name: str) -> Topology:
    for key in _LAYOUT_KEYS:
        if key in document.value.fabric.model_fields_set:
            raise document.error(f"{key} and links both describe the wiring", "keep one form", "fabric", key)
    cables, first_use = _read_links(document)
    nodes, endpoints = _read_hosts(document, first_use)
    switches = {switch.name: switch for switch in _read_switches(document)}
    _check_ends(document, first_use, nodes, endpoints, switches)
    switches |= {end: Switch(end) for end in first_use if "/" not in end and end not in switches}
    return Topology(name, tuple(nodes), tuple(endpoints), tuple(switches.values()), tuple(cables))


def _check_ends(
    document: Document[TopologyFile],
    first_use: Mapping[str, int],
    nodes: Sequence[Node],
    endpoints: Sequence[Endpoint],
    declared: Mapping[str, Switch],
) -> None:
    labels = {endpoint.label for endpoint in endpoints}
    hosts = {node.name for node in nodes}
    for end, i in first_use.items():
        if "/" in end and end not in labels:
            raise _unknown_endpoint(end, endpoints).at(document.file, document.line("fabric", "links", i))
        if end in hosts and end not in declared:
            problem = f"{end} is a node, but a name without / is a switch"
            raise document.error(problem, f"write {end}/RAIL", "fabric", "links", i)


def _read_switches(document: Document[TopologyFile]) -> dict[Switch, int]:
    """Return the switches that the file describes, each with its position in the list."""
    switches = {}
    names: set[str] = set()
    for i, entry in enumerate(document.value.fabric.switches):
        with document.at("fabric", "switches", i):
            for name in names_in(entry.name):
                if "/" in name:
                    raise InputError(f"the switch {name!r} has a / in its name", "move it to `description`")
                if name in names:
                    raise InputError(f"the switch {name} is listed twice", "list it once")
                names.add(name)
                switches[Switch(name, entry.rack, entry.guid, entry.description, entry.assumed)] = i
            check_count(len(names), "switches")
    return switches


def _with_addresses(document: Document[TopologyFile], switches: Sequence[Switch]) -> tuple[Switch, ...]:
    by_name = {switch.name: switch for switch in switches}
    for name, texts in document.value.fabric.addresses.items():
        with document.at("fabric", "addresses", name):
            if name not in by_name:
                close = difflib.get_close_matches(name, list(by_name)[:5000], 1)
                remedy = f"did you mean {close[0]}?" if close else "name a switch of the wiring"
                raise InputError(f"there is no switch {name[:60]!r}", remedy)
            addresses = (parse_address(each) for text in texts for each in names_in(text))
            by_name[name] = replace(by_name[name], addresses=tuple(dict.fromkeys(addresses)))
    return tuple(by_name.values())


def _thresholds(document: Document[TopologyFile]) -> Marks:
    marks = Marks(**document.value.marks.model_dump(exclude_none=True))
    for kind, warn, fail in (
        ("peer", marks.peer_warn, marks.peer_fail),
        ("line", marks.line_warn, marks.line_fail),
    ):
        if fail > warn:
            problem = f"{kind}_fail ({fail:.0%}) is above {kind}_warn ({warn:.0%})"
            raise document.error(problem, "set both, with the warning at or above the failure", "marks")
    return marks


def _read_hosts(document: Document[TopologyFile], linked: Iterable[str]) -> tuple[list[Node], list[Endpoint]]:
    """Return the nodes and endpoints. What the file leaves out comes from the names in its links."""
    file = document.value
    seen = _linked_rails(linked)
    shared = _read_rails(document, file.rails, "rails")
    nodes = _read_nodes(document) if file.nodes is not None else [(Node(name), None) for name in seen]
    rails = [
        next(known for known in (own, shared, seen.get(node.name, {})) if known is not None)
        for node, own in nodes
    ]
    with document.at("rails"):
        check_count(sum(map(len, rails)), "endpoints")
    endpoints = [
        Endpoint(node.name, rail, *devices)
        for (node, _), own in zip(nodes, rails, strict=True)
        for rail, devices in own.items()
    ]
    if not nodes:
        raise document.error(
            "there are no nodes", "add `nodes`, or links with an end like node/rail", "nodes"
        )
    if not endpoints:
        raise document.error("there are no rails", "add `rails`: the NICs' names, or their count", "rails")
    return [node for node, _ in nodes], _with_details(document, endpoints)


def _linked_rails(linked: Iterable[str]) -> dict[str, _Rails]:
    """Return each node's rails, all in the order in which the links first use them."""
    order: dict[str, int] = {}
    by_node: dict[str, list[str]] = {}
    for name in linked:
        node, _, rail = name.partition("/")
        if node and rail:
            order.setdefault(rail, len(order))
            by_node.setdefault(node, []).append(rail)
    return {n: dict.fromkeys(sorted(rails, key=order.__getitem__), ((), ())) for n, rails in by_node.items()}


def _read_nodes(document: Document[TopologyFile]) -> list[tuple[Node, _Rails | None]]:
    nodes: dict[str, tuple[Node, _Rails | None]] = {}
    endpoints = 0
    for i, entry in enumerate(document.value.nodes or ()):
        rails = _read_rails(document, entry.rails, "nodes", i, "rails")
        with document.at("nodes", i):
            names = _names(entry.name, "nodes")
            endpoints += len(names) * len(rails or ())
            check_count(len(nodes) + len(names), "nodes")
            check_count(endpoints, "endpoints")
            for name in names:
                if "/" in name:
                    raise InputError(f"the node {name!r} has a / in its name", "give just the host name")
                if name in nodes:
                    raise InputError(f"the node {name} is listed twice", "list it once")
                nodes[name] = Node(name, entry.rack, entry.nvlink_domain), rails
    return list(nodes.values())


def _names(text: str, what: str) -> list[str]:
    """Return a range's names. Refuse `gpu1 gpu2`, which would otherwise be read as one."""
    stems = [word.rstrip("0123456789[]-") for word in text.split() if word[-1] in "0123456789]"]
    if 1 < len(stems) == len(text.split()) and len(set(stems)) == 1 and "\\" not in text:
        raise InputError(f"{text[:60]!r} looks like several {what}", "separate them with commas")
    if not (names := expand(text)):
        raise InputError(f"one of the {what} has no name", "name it, or remove the entry")
    return names


def _read_rails(
    document: Document[TopologyFile], entries: Sequence[RailEntry] | None, *path: str | int
) -> _Rails | None:
    if entries is None:
        return None
    rails = {}
    for i, entry in enumerate(entries):
        with document.at(*path, i):
            devices = _devices(entry.nics), _devices(entry.gpus)
            for name in _names(entry.name, "rails"):
                if name in rails:
                    raise InputError(f"the rail {name} is listed twice", "list it once")
                rails[name] = devices
            check_count(len(rails), "endpoints")
    return rails


def _devices(ranges: Sequence[str]) -> tuple[str, ...]:
    names: list[str] = []
    for text in ranges:
        names += expand(text)
        if len(names) > _MAX_DEVICES:
            raise InputError(f"an endpoint has more than {_MAX_DEVICES} NICs or GPUs", "check the range")
    if len(set(names)) < len(names):
        raise InputError("a NIC or GPU is listed twice", "list it once")
    return tuple(names)


def _with_details(document: Document[TopologyFile], endpoints: list[Endpoint]) -> list[Endpoint]:
    if not document.value.endpoints:
        return endpoints
    by_label = {endpoint.label: endpoint for endpoint in endpoints}
    given = 0
    for i, entry in enumerate(document.value.endpoints):
        with document.at("endpoints", i):
            details = {key: getattr(entry, key) for key in entry.model_fields_set - {"name"}}
            details |= {key: _devices(details[key]) for key in ("nics", "gpus") if key in details}
            labels = names_in(entry.name)
            check_count(given := given + len(labels), "endpoints")
            for label in labels:
                if label not in by_label:
                    raise _unknown_endpoint(label, endpoints)
                by_label[label] = replace(by_label[label], **details)
    return list(by_label.values())


def _unknown_endpoint(label: str, endpoints: Sequence[Endpoint]) -> InputError:
    """Return the error for a label that names no endpoint, saying which half is wrong."""
    node, _, rail = label.partition("/")
    if not node or not rail:
        return InputError(f"{label!r} is not an endpoint", "write node/rail")
    if rails := [endpoint.rail for endpoint in endpoints if endpoint.node == node]:
        return InputError(
            f"{node} has no rail {rail!r}", f"use {', '.join(rails[:16])}, or add it to `rails`"
        )
    nodes = list(dict.fromkeys(endpoint.node for endpoint in endpoints))
    close = difflib.get_close_matches(node, nodes[:5000], 1)
    remedy = f"did you mean {close[0]}? If not, add it" if close else "add it"
    return InputError(f"the node {node!r} of {label} is not in `nodes`", remedy)


def names_in(text: str) -> list[str]:
    """Return what a range stands for. Text with no bracketed number is one name, commas and all."""
    if "[" in text and _RANGE.search(text):
        return expand(text)
    if not 0 < len(text) <= 2 * MAX_NAME_LENGTH:
        raise InputError("a name is empty or far too long", f"use 1 to {MAX_NAME_LENGTH} characters")
    return [text]


def literal(name: str) -> str:
    """Return the text that `names_in` reads as just this name."""
    return escape(name) if _RANGE.search(name) else name


def _read_links(document: Document[TopologyFile]) -> tuple[list[Cable], dict[str, int]]:
    """Return the cables, and for each name at their ends the position of the first link that has it."""
    _check_size(document)
    cables: list[Cable] = []
    first_use: dict[str, int] = {}
    ports: dict[tuple[str, str], int] = {}
    for i, link in enumerate(document.value.fabric.links or ()):
        try:
            made = _cables(link, document.value.speed)
        except InputError as error:
            raise error.at(document.file, document.line("fabric", "links", i)) from None
        for cable in made:
            for name, port in (cable.a, cable.a_port), (cable.b, cable.b_port):
                first_use.setdefault(name, i)
                if port is None:
                    continue
                if (name, port) in ports:
                    other = document.line("fabric", "links", ports[name, port])
                    problem = f"port {port} of {name} already has a cable, from line {other}"
                    remedy = 'list each cable once, with a port of its own; "[1-4]" is a range of ports'
                    raise document.error(problem, remedy, "fabric", "links", i)
                ports[name, port] = i
        cables += made
    return cables, first_use


def _check_size(document: Document[TopologyFile]) -> None:
    """Refuse too many cables before making any."""
    total = 0
    for i, link in enumerate(document.value.fabric.links or ()):
        try:
            near, far = (count_names(end) if _RANGE.search(end) else 1 for end in (link.a, link.b))
            check_count(total := total + near * far * link.count, "cables")
        except InputError as error:
            raise error.at(document.file, document.line("fabric", "links", i)) from None


def _cables(link: LinkEntry, default_speed: float | None) -> Sequence[Cable]:
    near, far = names_in(link.a), names_in(link.b)
    total = len(near) * len(far) * link.count
    is_loopback = link.a_port and link.b_port
    if not is_loopback and (both := set(near).intersection(far)):
        raise InputError(f"{min(both)} is linked to itself", "correct one end")
    speed = link.speed if "speed" in link.model_fields_set else default_speed
    ends = [(a, b) for a in near for b in far for _ in range(link.count)]
    details = (_each(text, total) for text in (link.a_port, link.b_port, link.label))
    addresses = (
        [each and parse_address(each) for each in _each(text or None, total)]
        for text in (link.a_address, link.b_address)
    )
    return [
        Cable(a, b, speed, a_port, b_port, link.lanes, label, a_address, b_address)
        for (a, b), a_port, b_port, label, a_address, b_address in zip(
            ends, *details, *addresses, strict=True
        )
    ]


def _each(text: str | None, total: int) -> Sequence[str | None]:
    """Return a port, label or address for each cable, from one for all or a range with one for each."""
    values: Sequence[str | None] = names_in(text) if text else [text]
    if len(values) not in (1, total):
        raise InputError(f"{text!r} has {len(values)} values for {total} cables", "give one for each cable")
    return values if len(values) == total else list(values) * total
