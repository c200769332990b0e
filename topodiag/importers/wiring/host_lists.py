"""The files in which schedulers and launchers list hosts. They name no NICs and no cables.

Slurm's trees and blocks come as `topology.conf`, `scontrol show topology` or `topology.yaml`. An MPI host
file has `host slots=8` for Open MPI, `host:8` for MPICH, or bare names.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

from topodiag.errors import InputError
from topodiag.hostrange import MAX_NAME_LENGTH, abridge, expand
from topodiag.importers.wiring.survey import MAX_LINE_LENGTH
from topodiag.topology.layout import NO_RAILS, NO_SPEED, RAIL_PER_LEAF, assume_wiring
from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology, check_count
from topodiag.yamlfile import line_of, parse_yaml, plain_key

SLURM_CONF = re.compile(r"^[ \t]*+(?:switch|block|ring)name[ \t]*+=", re.I | re.M)
SLURM_YAML = re.compile(
    r"""^[ \t]*+[-\[][ \t]*+\{?[ \t]*+["']?(?:topology|cluster_default|tree|block)["']?[ \t]*+:""",
    re.I | re.M,
)

_PAIR = re.compile(r'(\w++)[ \t]*+=[ \t]*+(?!\w++=)(?:"([^"]*+)"|(\S*+))[ \t]*+|(\w++)=[ \t]*+')
# scontrol adds unions of blocks, which its older releases call blocks too.
_UNION = re.compile(
    r"aggregatedblock[ \t]*+=[ \t]*+(\S++)|blockname[ \t]*+=[ \t]*+([^\s,\[]*+[,\[]\S*+)", re.I
)
# The rest of a wrapped list, or an entry whose first key is misspelt.
_STRAY = re.compile(
    r"(?:.*(?:nodes|switches)\s*+=|(?=.*[\d\]])[\w.,\[\]-]++(?:$|\s++\w++=)"
    r"|(?:switch|block)n?a?m?e?$)",
    re.I,
)
_KEYS = {"switchname", "blockname", "ringname", "nodes", "switches", "linkspeed", "level"}
_KEYS |= {"blocksize", "blocksizes", "blockindex", "ringindex", "ringsize", "size"}
_YAML_LISTS = {"tree": ("switches", "switch"), "block": ("blocks", "block"), "ring": ("rings", "ring")}
_YAML_LISTS |= {"torus3d": ("toruses", "name")}

_HOST_LINE = re.compile(
    r"(?:[\w.-]++@)?(?P<host>\w(?:[\w.-]++|\[[\d,-]++\]|\{[\d,.]++\}|,(?=\w))*+)"
    r"(?::\d++(?::[\w.-]++)?|[ \t]++\d++)?(?:[ \t]++[A-Za-z][\w-]*+[ \t]*+=[ \t]*+\S++)*+",
    re.A,
)


class _Entry(NamedTuple):
    """A switch, a block, a ring or a torus."""

    kind: str
    name: str
    nodes: str
    children: str
    line: Callable[[], int]


def read_slurm_conf(text: str, file: str | PathLike[str]) -> Topology:
    """Read `topology.conf`, or the output of `scontrol show topology`."""
    entries: list[_Entry] = []
    unions: list[str] = []
    for number, line in _logical_lines(text):
        if re.match(r"(?i)include\s", line):
            raise InputError("Include is not followed", "give `scontrol show topology` instead", file, number)
        if union := _UNION.match(line):
            unions.append(union[1] or union[2])
            continue
        if not SLURM_CONF.match(line):
            if _STRAY.match(line[:MAX_LINE_LENGTH]) and (entries or "=" in line):
                remedy = "keep an entry on one line, which starts with SwitchName= or BlockName="
                raise InputError("this line is misspelt, wrapped or cut short", remedy, file, number)
            continue
        pairs = _pairs(line, file, number)
        kind = next(iter(pairs)).removesuffix("name")
        name = pairs[f"{kind}name"]
        if pairs.get("level", "0") != "0" and "switches" not in pairs:
            raise InputError(f"{name} is cut short: it lacks Switches=", "save whole lines", file, number)
        if kind == "switch" and pairs.keys().isdisjoint(("nodes", "switches", "level")):
            raise InputError(
                f"the switch {name[:40]!r} has no nodes or switches",
                "the file may be cut short",
                file,
                number,
            )
        lists = (pairs.get(key, "").replace("(null)", "") for key in ("nodes", "switches"))
        entries.append(_Entry(kind, name, next(lists), next(lists), partial(int, number)))
    note = (
        f"Left out: the larger blocks {', '.join(name[:40] for name in unions[:6])}. "
        "If NVLink joins such a block, import the file and give its nodes one `nvlink_domain`."
    )
    return _build(entries, file, [note] if unions else [])


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield lines without their comments, joined where one ends in a backslash."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = line.partition("#")[0].rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number - len(parts) + 1, "".join(parts).strip()
            parts = []


def _pairs(line: str, file: str | PathLike[str], number: int) -> dict[str, str]:
    pairs, position = {}, 0
    while position < len(line):
        match = _PAIR.match(line, position)
        key = (match[1] or match[4]).lower() if match else ""
        if not match or key not in _KEYS or key in pairs:
            problem = f"{line[position : position + 40]!r} is not a parameter here, or is cut short"
            raise InputError(
                problem, "write Nodes= or Switches= once, with no spaces in the list", file, number
            )
        pairs[key], position = match[2] or match[3] or "", match.end()
    return pairs


def read_slurm_yaml(text: str, file: str | PathLike[str]) -> Topology:
    """Read the default topology of `topology.yaml`, or else the first that lists nodes."""

    def get(value: Any, key: str, kind: type, *path: str | int) -> Any:
        found = {plain_key(k): v for k, v in value.items()}.get(key) if isinstance(value, dict) else value
        if not isinstance(value, dict) or not isinstance(found, kind | None):
            problem = f"{key!r} is not as topology.yaml(5) describes it"
            raise InputError(problem, "check the indentation", file, line_of(text, (*path, key)))
        return kind() if found is None else found

    def entries(topology: Any, i: int) -> Iterator[_Entry]:
        for plugin, (key, name) in _YAML_LISTS.items():
            for j, item in enumerate(get(get(topology, plugin, dict, i), key, list, i, plugin)):
                path = (i, plugin, key, j)
                regions = [item, *get(item, "regions", list, *path)]
                nodes = ",".join(get(region, "nodes", str, *path) for region in regions)
                children = get(item, "children", str, *path)
                yield _Entry(name, get(item, name, str, *path), nodes, children, partial(line_of, text, path))

    document = parse_yaml(text, file)
    topologies = document if isinstance(document, list) else [document]
    found = [list(entries(topology, i)) for i, topology in enumerate(topologies)]
    names = [get(topology, "topology", str, i) for i, topology in enumerate(topologies)]
    default = [get(t, "cluster_default", str, i).lower() in ("true", "yes") for i, t in enumerate(topologies)]
    chosen = max(range(len(found)), key=lambda i: (bool(found[i]), default[i]))
    others = abridge(name for i, name in enumerate(names) if i != chosen)
    return _build(found[chosen], file, [f"Read {names[chosen]}. Left out: {others}."] if others else [])


def _build(entries: Sequence[_Entry], file: str | PathLike[str], notes: list[str]) -> Topology:
    nodes: dict[str, list[str]] = {}
    children: dict[str, list[str]] = {}
    kind = "switch" if any(entry.kind == "switch" for entry in entries) else None
    total = 0
    for entry in entries:
        if kind not in (None, entry.kind):
            continue
        try:
            name = entry.name.replace("/", "-")
            if not 0 < len(name) <= MAX_NAME_LENGTH or name in nodes:
                raise InputError(
                    f"the name {entry.name[:40]!r} is empty, too long or used twice", "correct it"
                )
            nodes[name] = list(dict.fromkeys(expand(entry.nodes)))
            children[name] = list(dict.fromkeys(expand(entry.children.replace("/", "-"))))
            check_count(total := total + len(nodes[name]) + len(children[name]), "endpoints")
            if "/" in entry.nodes:
                raise InputError(f"a node of {name} has a / in its name", "give just the host name")
        except InputError as error:
            raise error.at(file, entry.line()) from None
    if not any(nodes.values()):
        raise InputError("the file lists no nodes", "give a tree or block topology, or a host file", file)
    if kind is None:
        return _groups(entries[0].kind, nodes, file, notes)
    for entry in entries:
        below = children.get(entry.name.replace("/", "-"), ())
        if lost := [name for name in below if name not in nodes or name == entry.name]:
            problem = f"{abridge(lost)} under {entry.name} is not defined as another switch"
            raise InputError(problem, "add it; the file may be cut short", file, entry.line())
    if any(entry.kind != kind for entry in entries):
        notes.append("Left out: the blocks and rings, in favour of the tree.")
    return _tree(nodes, children, Path(file).stem, notes)


def _groups(
    kind: str, members: dict[str, list[str]], file: str | PathLike[str], notes: list[str]
) -> Topology:
    group_of = {node: name for name, nodes in reversed(members.items()) for node in nodes}
    hosts = _bare_hosts([node for nodes in members.values() for node in nodes], file)
    if kind != "block":
        return replace(hosts, notes=(*notes, "Left out: how the nodes are arranged.", *hosts.notes))
    note = "Inferred: each block is an NVLink domain. If not, import the file and delete `nvlink_domain`."
    nodes = tuple(Node(node.name, nvlink_domain=group_of[node.name]) for node in hosts.nodes)
    return replace(hosts, nodes=nodes, notes=(*notes, note, *hosts.notes))


def _tree(
    nodes: dict[str, list[str]], children: dict[str, list[str]], name: str, notes: list[str]
) -> Topology:
    leaves_of: dict[str, list[str]] = {}
    for switch in (switch for switch in nodes if not children[switch]):
        for node in nodes[switch]:
            leaves_of.setdefault(node, []).append(switch)
    # scontrol repeats a node on every switch above its own, which is the one with the fewest.
    for switch in sorted(filter(children.__getitem__, nodes), key=lambda switch: len(nodes[switch])):
        for node in nodes[switch]:
            leaves_of.setdefault(node, [switch])
    plugs = [(Endpoint(n, str(i)), leaf) for n, leaves in leaves_of.items() for i, leaf in enumerate(leaves)]
    cables = [Cable(endpoint.label, leaf) for endpoint, leaf in plugs]
    cables += [Cable(child, parent) for parent, below in children.items() for child in below]
    notes += _listed_again(leaves_of)
    notes.append(RAIL_PER_LEAF if len(plugs) > len(leaves_of) else NO_RAILS)
    notes += [NO_SPEED, "Unknown: how many cables join two switches. One stands for all."]
    return Topology(
        name,
        tuple(map(Node, leaves_of)),
        tuple(endpoint for endpoint, _ in plugs),
        tuple(map(Switch, nodes)),
        tuple(cables),
        notes=tuple(notes),
        lacks_rails=True,
    )


def _listed_again(leaves_of: dict[str, list[str]]) -> list[str]:
    """Name the nodes that are under more leaves than most: two ranges may overlap by mistake."""
    usual = median_high(map(len, leaves_of.values()))
    again = [node for node, leaves in leaves_of.items() if len(leaves) > usual]
    if not again:
        return []
    return [
        f"Listed under more leaves than the other nodes: {abridge(again)}. {again[0]} is under "
        f"{' and '.join(leaves_of[again[0]][:8])}; check whether their ranges overlap by mistake."
    ]


# Host files


def _lines(text: str) -> Iterable[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.partition("#")[0].strip():
            yield number, line


def is_host_file(text: str) -> bool:
    """Tell whether most lines name a host. A row of a CSV is not a list of hosts."""
    lines = [line for _, line in _lines(text[:10_000])]
    hosts = [line for line in lines if _HOST_LINE.fullmatch(line)]
    rows = [line for line in hosts if "," in line and "[" not in line and "{" not in line]
    return 2 * len(hosts) > len(lines) and (2 * len(rows) <= len(hosts) or len(lines) == 1)


def read_host_file(text: str, file: str | PathLike[str]) -> Topology:
    """Read a host file. Slots are ranks and not NICs, so they say nothing of rails."""
    hosts: list[str] = []
    for number, line in _lines(text):
        try:
            if not (match := _HOST_LINE.fullmatch(line)):
                raise InputError(
                    f"{line[:40]!r} does not name a host", "write HOST, or start the line with #"
                )
            hosts += expand(match["host"])
            check_count(len(hosts), "endpoints")
        except InputError as error:
            raise error.at(file, number) from None
    return _bare_hosts(hosts, file)


def _bare_hosts(hosts: Iterable[str], file: str | PathLike[str]) -> Topology:
    """Return a topology that knows only its hosts."""
    endpoints = [Endpoint(host, "0") for host in dict.fromkeys(hosts)]
    check_count(len(endpoints), "nodes")
    notes = NO_RAILS, NO_SPEED, "Unknown: the switches."
    return replace(assume_wiring(Path(file).stem, endpoints), notes=notes, lacks_rails=True)
