"""Cabling plans in DOT, as Cumulus PTM and NVIDIA Air take them: `"leaf1":"swp1" -- "gpu1":"eth1"`."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import NamedTuple

from topodiag.errors import InputError
from topodiag.importers.wiring.survey import Plan, Wire, is_device, plan_topology
from topodiag.messages import counted
from topodiag.topology.model import Port, Topology, check_count
from topodiag.units import parse_speed

SIGN = re.compile(
    r'^[ \t]*+(?:strict\s++)?(?:di)?graph\b\s{0,100}+(?:"[^"\n]{0,200}+"|[\w.-]{0,200}+)\s{0,100}+\{',
    re.I | re.M,
)
_ROLE_KEYS = ("function", "role", "type", "kind", "label")

MAX_DEPTH = 32
MAX_ATTRIBUTES = 256

_TOKEN = re.compile(
    r"""(?P<skip>\s++|//[^\n]*+|\#[^\n]*+|/\*.*?\*/)
      |(?P<text>"(?:[^"\\]++|\\.)*+")
      |(?P<html><(?:[^<>]++|<[^<>]*+>)*+>)
      |(?P<mark>--|->|[{}\[\];,=:+])
      |(?P<word>-?[\w.]++(?:-[\w.]++)*+)
      |(?P<bad>.)""",
    re.S | re.X,
)
_COMPASS = frozenset(("n", "ne", "e", "se", "s", "sw", "w", "nw", "c", "_"))

Attributes = Mapping[str, str]
Vertex = tuple[str, str | None]
"""A node's name, and a port."""


def read(text: str, file: str | PathLike[str]) -> Topology:
    """Read a cabling plan."""
    start = SIGN.search(text)
    graph, plan = _parse_dot(text, start.start() if start else 0, file), Plan(file)
    for name, attributes in graph.nodes.items():
        for key in reversed(_ROLE_KEYS):
            plan.set_role(plan.device(name), attributes.get(key, ""))
        if attributes.get("rack"):
            plan.racks[plan.device(name)] = attributes["rack"]
    seen: Counter[tuple[Port, Port]] = Counter()
    for edge in (edge for edge in graph.edges if is_device(edge.tail[0]) and is_device(edge.head[0])):
        a = plan.end(edge.tail[0], edge.tail[1] or edge.attributes.get("tailport"), edge.line)
        b = plan.end(edge.head[0], edge.head[1] or edge.attributes.get("headport"), edge.line)
        seen[a, b] += 1
        repeated = graph.strict and seen[a, b] + seen[b, a] > 1
        returning = graph.directed and a != b and seen[a, b] <= seen[b, a]
        if not (repeated or returning):
            plan.add(_wire(a, b, edge, file))
    cabled = {end.device for pair in seen for end in pair}
    if idle := sum(plan.device(re.split("[/:]", name)[0]) not in cabled for name in graph.nodes):
        plan.notes.append(f"Left out: {counted(idle, 'device')} with no cable.")
    return plan_topology(plan)


class Edge(NamedTuple):
    """An edge, with the defaults that apply to it."""

    tail: Vertex
    head: Vertex
    attributes: Attributes
    line: int


def _wire(a: Port, b: Port, edge: Edge, file: str | PathLike[str]) -> Wire:
    try:
        speed = _speed(edge.attributes)
    except InputError as error:
        raise error.at(file, edge.line) from None
    label = edge.attributes.get("label", "")[:255] or None
    if speed is None and label:
        with contextlib.suppress(InputError):
            speed, label = parse_speed(label), None
    return Wire(a, b, edge.line, speed, label=label)


def _speed(attributes: Attributes) -> float | None:
    text = attributes.get("speed") or attributes.get("bandwidth")
    return parse_speed(text) if text else None


# Graphviz's grammar


@dataclass
class Graph:
    """A graph, with its subgraphs flattened."""

    name: str = ""
    strict: bool = False
    directed: bool = False
    nodes: dict[str, Attributes] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)


@dataclass
class _Scope:
    """A subgraph. One that is opened again by its name still has its nodes and its own defaults."""

    members: dict[Vertex, None] = field(default_factory=dict)
    defaults: dict[str, Attributes] = field(default_factory=dict)
    named: dict[str, "_Scope"] = field(default_factory=dict)


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def _parse_dot(text: str, start: int, file: str | PathLike[str]) -> Graph:
    """Return the graph that starts at an offset."""
    return _Parser(_tokens(text, start, file), file).read_graph()


def _tokens(text: str, start: int, file: str | PathLike[str]) -> Iterator[_Token]:
    line = text.count("\n", 0, start) + 1
    for match in _TOKEN.finditer(text, start):
        kind, value = str(match.lastgroup), match[0]
        if kind == "bad":
            problem = f"{value!r} is never closed" if value in '"<' else f"unexpected {value!r}"
            raise InputError(problem, "put names in double quotes; the file may be cut short", file, line)
        if kind in ("text", "html"):
            yield _Token("text", value[1:-1].replace("\\\n", "").replace('\\"', '"'), line)
        elif kind != "skip":
            yield _Token(kind, value, line)
        line += value.count("\n")
    while True:
        yield _Token("end", "", line - text.endswith("\n"))


class _Parser:
    def __init__(self, tokens: Iterator[_Token], file: str | PathLike[str]) -> None:
        self.tokens, self.file = tokens, file
        self.token = next(tokens)
        self.graph = Graph()
        self.scopes: list[_Scope] = []
        self.recalled = 0

    def take(self, *options: str) -> str | None:
        """Consume the next token if it is one of these marks or keywords."""
        if self.token.kind == "text" or (found := self.token.text.lower()) not in options:
            return None
        self.token = next(self.tokens)
        return found

    def error(self, wanted: str) -> InputError:
        if self.token.kind == "end":
            return InputError("the graph is cut short", "save the whole file", self.file, self.token.line)
        problem = f"expected {wanted}, not {self.token.text[:40]!r}"
        return InputError(problem, "check the DOT syntax here", self.file, self.token.line)

    def name(self) -> str:
        parts: list[str] = []
        while not parts or self.take("+"):
            if self.token.kind not in ("text", "word"):
                raise self.error("a name")
            parts.append(self.token.text)
            self.token = next(self.tokens)
        return "".join(parts)

    def read_graph(self) -> Graph:
        self.graph.strict = bool(self.take("strict"))
        self.graph.directed = self.take("graph", "digraph") == "digraph"
        self.graph.name = self.name() if self.token.kind != "mark" else ""
        self.block({"node": {}, "edge": {}, "graph": {}}, _Scope())
        if self.token.kind != "end":
            raise self.error("the end of the file, after one graph")
        return self.graph

    def block(self, outer: Mapping[str, Attributes], scope: _Scope) -> Collection[Vertex]:
        """Read statements in braces; return the nodes that they name."""
        if len(self.scopes) > MAX_DEPTH:
            raise self.error(f"at most {MAX_DEPTH} nested subgraphs")
        if not self.take("{"):
            raise self.error("{")
        self.recalled += len(scope.members)
        check_count(self.recalled, "cables")
        self.scopes.append(scope)
        defaults = {kind: self.bounded({**outer[kind], **scope.defaults.get(kind, {})}) for kind in outer}
        while not self.take("}"):
            if kind := self.take("node", "edge", "graph"):
                scope.defaults[kind] = self.attributes(scope.defaults.get(kind, {}))
                defaults[kind] = self.bounded({**outer[kind], **scope.defaults[kind]})
            elif not self.take(";", ","):
                scope.members |= dict.fromkeys(self.statement(defaults))
        return self.scopes.pop().members

    def statement(self, defaults: Mapping[str, Attributes]) -> Collection[Vertex]:
        line, groups = self.token.line, [self.operand(defaults)]
        while self.take("--", "->"):
            groups.append(self.operand(defaults))
        if len(groups) == 1:
            if own := self.attributes({}):
                for name, _ in groups[0]:
                    self.graph.nodes[name] = self.bounded({**self.graph.nodes[name], **own})
            return groups[0]
        attributes = self.attributes(defaults["edge"])
        for tails, heads in itertools.pairwise(groups):
            check_count(len(self.graph.edges) + len(tails) * len(heads), "cables")
            self.graph.edges += [Edge(tail, head, attributes, line) for tail in tails for head in heads]
        return [vertex for group in groups for vertex in group]

    def operand(self, defaults: Mapping[str, Attributes]) -> Collection[Vertex]:
        keyword = self.take("subgraph")
        if keyword and self.token.kind != "mark":
            return self.block(defaults, self.scopes[-1].named.setdefault(self.name(), _Scope()))
        if keyword or self.token[:2] == ("mark", "{"):
            return self.block(defaults, _Scope())
        vertices: list[Vertex] = []
        while not vertices or self.take(","):
            name, port = self.name(), None
            if self.take("="):
                self.name()
                return []
            if self.take(":"):
                port = self.name()
                if self.take(":"):
                    self.name()
                elif port in _COMPASS:
                    port = None
            self.graph.nodes.setdefault(name, defaults["node"])
            vertices.append((name, port))
        return vertices

    def attributes(self, inherited: Attributes) -> Attributes:
        own = {}
        while self.take("["):
            while not self.take("]"):
                key = self.name().lower()
                own[key] = self.name() if self.take("=") else "true"
                self.take(",", ";")
        return self.bounded({**inherited, **own}) if own else inherited

    def bounded(self, attributes: Attributes) -> Attributes:
        if len(attributes) > MAX_ATTRIBUTES:
            raise self.error(f"at most {MAX_ATTRIBUTES} attributes")
        return attributes
