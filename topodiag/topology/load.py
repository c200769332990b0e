"""Load our own YAML topology, in either form."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from topodiag.errors import InputError
from topodiag.gc_pause import collector_paused
from topodiag.topology.hosts import read_hosts, unknown_endpoint
from topodiag.topology.layout import Layout, wire_layout, wire_undescribed
from topodiag.topology.limits import check_count
from topodiag.topology.links import names_in, read_links
from topodiag.topology.model import Endpoint, LinkLimits, Marks, Node, Switch, Topology
from topodiag.topology.schema import TopologyFile
from topodiag.yamlfile import Document, load_yaml, validate_yaml

_LAYOUT_KEYS = ("layout", "nodes_per_leaf", "spines", "links_per_spine", "uplink_speed")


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
        routing=file.fabric.routing,
        marks=_marks(document),
        nvlink_gbytes_per_s=file.nvlink_speed,
        link_health=LinkLimits(**file.link_health.model_dump(exclude_none=True)),
        contract=file.contract.build(),
    )


def _from_layout(document: Document[TopologyFile], name: str) -> Topology:
    speed, fabric = document.value.speed, document.value.fabric
    given = fabric.model_fields_set
    nodes, endpoints = read_hosts(document, ())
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
    cables, first_use = read_links(document)
    nodes, endpoints = read_hosts(document, first_use)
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
            raise unknown_endpoint(end, endpoints).at(document.file, document.line("fabric", "links", i))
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


def _marks(document: Document[TopologyFile]) -> Marks:
    marks = Marks(**document.value.marks.model_dump(exclude_none=True))
    for kind, warn, fail in (
        ("peer", marks.peer_warn, marks.peer_fail),
        ("line", marks.line_warn, marks.line_fail),
    ):
        if fail > warn:
            problem = f"{kind}_fail ({fail:.0%}) is above {kind}_warn ({warn:.0%})"
            raise document.error(problem, "set both, with the warning at or above the failure", "marks")
    return marks
