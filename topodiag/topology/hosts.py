"""Turn a file's `nodes`, `rails` and `endpoints` into nodes and endpoints."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from topodiag.errors import InputError
from topodiag.hostrange import expand
from topodiag.topology.limits import check_count
from topodiag.topology.links import names_in
from topodiag.topology.model import Endpoint, Node
from topodiag.topology.schema import RailEntry, TopologyFile
from topodiag.yamlfile import Document

MAX_DEVICES = 256
"""The NICs, or the GPUs, of one endpoint."""

_Rails = Mapping[str, tuple[tuple[str, ...], tuple[str, ...]]]
"""Each rail's NICs and GPUs, by name."""


def read_hosts(document: Document[TopologyFile], linked: Iterable[str]) -> tuple[list[Node], list[Endpoint]]:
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
        if len(names) > MAX_DEVICES:
            raise InputError(f"an endpoint has more than {MAX_DEVICES} NICs or GPUs", "check the range")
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
                    raise unknown_endpoint(label, endpoints)
                by_label[label] = replace(by_label[label], **details)
    return list(by_label.values())


def unknown_endpoint(label: str, endpoints: Sequence[Endpoint]) -> InputError:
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
