"""From a file's list of cables to a topology: what the readers of wiring share.

A reader collects each cable in a `Survey`. If the file does not say which devices are hosts, it uses a `Plan`
instead, which infers that. `assemble` then gives each NIC its rail, and puts everything in an order that does
not depend on the file's.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from ipaddress import ip_address
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from topodiag.errors import InputError
from topodiag.hostrange import MAX_NAME_LENGTH, abridge_set, natural_key
from topodiag.messages import counted
from topodiag.topology.layout import NO_SPEED
from topodiag.topology.model import (
    LIMITS,
    Cable,
    Endpoint,
    Node,
    Port,
    Switch,
    Topology,
    check_count,
    parse_address,
)

MAX_LINE_LENGTH = 1000
"""Of a line that describes one port. No tool prints a longer one, and patterns stay quick below it."""

_ANONYMOUS = re.compile(r"-[0-9a-f]{16}\Z")
_ORDINAL_NAME = re.compile(r"HCA-\d+", re.I)

_Names = frozenset[str]
_MAX_NAMINGS = 16
"""How many of the most common ways of naming a host with fewer NICs is tried against."""

_SWITCH_WORD = re.compile(
    r"leaf|spine|switch|router"
    r"|(?<![a-z])(?:(?:ib|eth|[acs])?sw|tor|core|agg|(?:ib)?(?:lf|sp)|ibcr|exit|border|m?qm|m?sn)(?![a-z])",
    re.I,
)
_HOST_WORD = re.compile(
    r"host|node|serv|compute|worker|gpu|[dh]gx|(?<![a-z])(?:srv|cn|n|hca|nic)(?![a-z])", re.I
)
_RDMA_PORT = re.compile(
    r"mlx\d|hca|hfi\d|bnxt_re|roce|rdma|efa|ib\d+$|ib[ps]\d|en[opsx]\d|p\d+p\d|rail|nic", re.I
)
_SWITCH_PORT = re.compile(r"swp|ethernet|[a-z]*gig|(?:et|xe|ge)-\d|[a-z]*\d+/\d", re.I)
_HOST_PORT = re.compile(r"(?:eth|em|bond|net)\d+$", re.I)
_MOST_HOST_PORTS = 16
"""A device with more cables than this, or with a higher port number, is not guessed to be a host."""
_SAY_WHICH = "write hosts' ends as node/rail, or give each side a Type column: host or switch"
NOTHING = frozenset(("", "-", "--", "?", "n/a", "na", "none", "unknown", "tbd"))
"""What people write in place of a value."""
_NO_DEVICE = NOTHING | {"spare", "unused", "empty", "free", "reserved", "unconnected", "outbound"}


class Wire(NamedTuple):
    """A cable as one line of a file gives it. Its devices go by whatever tells them apart in that format."""

    a: Port
    b: Port
    line: int
    gbytes_per_s: float | None = None
    lanes: int | None = None
    label: str | None = None


@dataclass(frozen=True)
class Adapter:
    """A host's port. `nic` is None where the file does not name it."""

    host: str
    nic: str | None
    port: str | None = None
    guid: str | None = None
    description: str | None = None
    rack: str | None = None


@dataclass
class Survey:
    """The cables of one file, each once."""

    file: str | PathLike[str]
    wires: list[Wire] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    """Those of the notes which say that the file lacks cables."""
    listed_twice: set[int] = field(default_factory=set)
    """The positions of the wires that the file gave from both ends."""
    addresses: dict[str | Port, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Those of devices and of ports, as the file writes them."""
    _by_end: dict[Port, int] = field(default_factory=dict)

    def add(self, wire: Wire) -> None:
        """Add a cable, unless it is one that is already known from its other end."""
        ends = [end for end in (wire.a, wire.b) if end.name is not None]
        for end in ends:
            if end in self._by_end:
                self._confirm(self._by_end[end], wire, end)
                return
        if wire.a == wire.b:
            raise self.error(f"{wire.a.device} is cabled to itself", "correct one end", wire.line)
        if len(self.wires) >= LIMITS["cables"]:
            check_count(len(self.wires) + 1, "cables")
        self._by_end.update(dict.fromkeys(ends, len(self.wires)))
        self.wires.append(wire)

    def _confirm(self, position: int, wire: Wire, end: Port) -> None:
        known = self.wires[position]
        if {known.a, known.b} != {wire.a, wire.b}:
            problem = f"port {end.name} of {end.device} already has another cable, on line {known.line}"
            raise self.error(problem, "correct one of the two, or capture the fabric again", wire.line)
        if known.a == wire.b:
            self.listed_twice.add(position)
        if wire.gbytes_per_s and (known.gbytes_per_s is None or wire.gbytes_per_s < known.gbytes_per_s):
            self.wires[position] = known._replace(gbytes_per_s=wire.gbytes_per_s, lanes=wire.lanes)

    def own_addresses(self) -> dict[str | Port, tuple[str, ...]]:
        """Return the IP addresses that tell one device or port from all others. 127.0.0.1 does not."""
        owners = defaultdict(set)
        for owner, texts in self.addresses.items():
            for text in dict.fromkeys(texts):
                with suppress(InputError):  # such as `dhcp` or `unnumbered`
                    owners[parse_address(text)].add(owner)
        own: dict[str | Port, tuple[str, ...]] = {}
        for address, its in owners.items():
            # Unnumbered ports borrow the address of their switch.
            owner, *others = its if len(its) == 1 else {o.device if isinstance(o, Port) else o for o in its}
            if not (others or ip_address(address).is_loopback or ip_address(address).is_link_local):
                own[owner] = (*own.get(owner, ()), address)
        return own

    def note_incomplete(self, sign: str) -> None:
        """Record a sign that the file lacks some of the fabric's cables."""
        self.incomplete.append(f"The file may be cut short: {sign}")
        self.notes.append(self.incomplete[-1])

    def error(self, problem: str, remedy: str, line: int | None = None) -> InputError:
        """Return an error placed in this file."""
        return InputError(problem, remedy, self.file, line)

    def broken_line(self, tool: str, line: int) -> InputError:
        """Return the error for a line that starts like one of a tool's but is not whole."""
        return self.error(
            f"this line of {tool} output is cut short or damaged", "save the whole output, unwrapped", line
        )


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are neither blank nor comments, trimmed, with their numbers."""
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip()) and not line.startswith("#"):
            yield number, line[:MAX_LINE_LENGTH]


def in_full(port: str) -> str:
    """Return a switch's port with `Ethernet` spelt out, which tables shorten to `Et` or `Eth`."""
    return re.sub(r"\AEth?(?=\d)", "Ethernet", port)


# The topology


def is_anonymous(node: str) -> bool:
    """Tell whether a node is one adapter of an unidentified machine, and so is named by its GUID."""
    return bool(_ANONYMOUS.search(node))


def assemble(survey: Survey, switches: Mapping[str, Switch], adapters: Mapping[Port, Adapter]) -> Topology:
    """Return the topology. Each end of each wire is an adapter, or a port of one of the switches."""
    if not adapters:
        raise survey.error("the file lists no cable to a host", "give the whole file; it may be cut short")
    far = {near: far for wire in survey.wires for near, far in ((wire.a, wire.b), (wire.b, wire.a))}
    plugs = [Plug(adapter.host, adapter.nic, far[end].device) for end, adapter in adapters.items()]
    rails = _infer_rails(plugs)
    endpoints = dict(zip(adapters, map(_endpoint, adapters.values(), rails), strict=True))
    key = cache(natural_key)
    ordered = sorted(endpoints.values(), key=lambda e: (is_anonymous(e.node), key(e.node), key(e.rail)))
    racks = {adapter.host: adapter.rack for adapter in adapters.values() if adapter.rack}

    def place(end: Port) -> Port:
        if end in adapters:
            return Port(endpoints[end].label, adapters[end].port)
        return Port(switches[end.device].name, end.name)

    ends = [(place(wire.a), place(wire.b)) for wire in survey.wires]
    tier = _tiers(ends)

    def rank(end: Port) -> tuple[float, object, object]:
        return tier.get(end.device, float("inf")), key(end.device), key(end.name or "")

    cables, addresses = [], survey.own_addresses()
    for pair, wire in zip(ends, survey.wires, strict=True):
        a, b = sorted(pair, key=rank)
        order = (0, rank(b), rank(a)) if "/" in a.device else (1, rank(a), rank(b))
        address = {at: addresses.get(end, (None,))[0] for at, end in zip(pair, wire[:2], strict=True)}
        cable = Cable(a.device, b.device, wire.gbytes_per_s, a.name, b.name, wire.lanes, wire.label)
        cables.append(
            (order, replace(cable, a_address=address[a], b_address=address[b]) if addresses else cable)
        )
    switches = {name: replace(s, addresses=addresses.get(name, ())) for name, s in switches.items()}
    return Topology(
        name=Path(survey.file).stem,
        nodes=tuple(Node(name, racks.get(name)) for name in dict.fromkeys(e.node for e in ordered)),
        endpoints=tuple(ordered),
        switches=tuple(sorted(switches.values(), key=lambda switch: rank(Port(switch.name)))),
        cables=tuple(cable for _, cable in sorted(cables, key=lambda item: item[0])),
        notes=(*survey.notes, *_notes(plugs, rails, survey)),
        incomplete=tuple(survey.incomplete),
    )


def _endpoint(adapter: Adapter, rail: str) -> Endpoint:
    """Return an endpoint that keeps its own name for its NIC. `HCA-3` is a place in a list, not a device."""
    nic = adapter.nic
    nics = (nic,) if nic and nic != rail and not _ORDINAL_NAME.match(nic) else ()
    description = None if adapter.description == f"{adapter.host} {rail}" else adapter.description
    return Endpoint(adapter.host, rail, nics, guid=adapter.guid, description=description)


def _tiers(ends: Iterable[tuple[Port, Port]]) -> dict[str, int]:
    """Return each name's hops from the nearest endpoint."""
    neighbours = defaultdict(set)
    for a, b in ends:
        neighbours[a.device].add(b.device)
        neighbours[b.device].add(a.device)
    tier = {name: 0 for name in neighbours if "/" in name}
    queue = list(tier)
    for name in queue:
        for other in neighbours[name]:
            if other not in tier:
                tier[other] = tier[name] + 1
                queue.append(other)
    return tier


class Plug(NamedTuple):
    """A host's NIC, and the switch that it is cabled to."""

    host: str
    nic: str | None
    leaf: str


def _notes(plugs: Sequence[Plug], rails: Sequence[str], survey: Survey) -> Iterable[str]:
    hosts = defaultdict(list)
    for plug, rail in zip(plugs, rails, strict=True):
        if plug.nic not in (None, rail):
            hosts[plug.nic, rail].append(plug.host)
    for (nic, rail), names in sorted(hosts.items(), key=lambda item: (-len(item[1]), item[0]))[:16]:
        yield f"Inferred: {nic} is rail {rail} on {abridge_set(names, 3)}."
    if len(hosts) > 16:
        yield f"Inferred: the rails of {len(hosts) - 16} more NIC names; `endpoints` lists them."
    if unnamed := sum(plug.nic is None for plug in plugs):
        yield f"Inferred: the rails of {counted(unnamed, 'unnamed NIC')}, from the wiring."
    if any(wire.gbytes_per_s is None for wire in survey.wires):
        yield NO_SPEED


# Rails, where hosts name their NICs differently or not at all. A translation is chosen for each way of
# naming and not for each host, so that one host's swapped cables stay visible.


def _infer_rails(plugs: Sequence[Plug]) -> list[str]:
    """Return each plug's rail. Rails take the names that most hosts use, and differ within a host."""
    naming_of = _namings(plugs)
    by_naming: dict[_Names, list[Plug]] = defaultdict(list)
    for plug in plugs:
        if plug.nic is not None:
            by_naming[naming_of[plug.host]].append(plug)
    namings = sorted(by_naming, key=lambda names: (-len(by_naming[names]), -len(names), sorted(names)))
    usual = namings[0] if namings else frozenset()
    alike = [names for names in namings if names <= usual or names >= usual]
    named = Counter(plug.leaf for plug in plugs if plug.nic)
    rail_of_leaf = _majorities([(p.leaf, p.nic) for names in alike for p in by_naming[names] if p.nic], named)
    translations: dict[_Names, Mapping[str, str]] = {names: {} for names in alike}
    for names in namings:
        if names not in translations:
            table = translations[names] = _translate(names, usual, by_naming[names], rail_of_leaf)
            found = _majorities([(p.leaf, table.get(p.nic, p.nic)) for p in by_naming[names] if p.nic], named)
            rail_of_leaf.update({leaf: rail for leaf, rail in found.items() if leaf not in rail_of_leaf})
    rails = [p.nic and translations[naming_of[p.host]].get(p.nic, p.nic) for p in plugs]
    return _fill_unnamed(plugs, rails, rail_of_leaf, usual)


def _namings(plugs: Sequence[Plug]) -> dict[str, _Names]:
    """Return each host's NIC names, counting those it lacks if it has most of a common set."""
    own: dict[str, set[str]] = defaultdict(set)
    for plug in plugs:
        if plug.nic is not None:
            own[plug.host].add(plug.nic)
    counts = Counter(map(frozenset, own.values()))
    common = sorted(counts, key=lambda names: (-counts[names], sorted(names)))[:_MAX_NAMINGS]
    whole = {
        names: next((c for c in common if names <= c and 2 * len(names) > len(c)), names) for names in counts
    }
    return {host: whole[frozenset(names)] for host, names in own.items()}


def _majorities(votes: Iterable[tuple[str, str]], voters: Mapping[str, int]) -> dict[str, str]:
    """Return the value with most of each key's votes. A vote or two among many voters may be stray cables."""
    counts = Counter(votes)
    cast = Counter(key for key, _ in counts.elements())
    return {
        key: value
        for (key, value), count in counts.items()
        if 2 * count > cast[key] and (count > 2 or 2 * count >= voters[key])
    }


def _translate(
    names: _Names, usual: _Names, plugs: Sequence[Plug], rail_of_leaf: Mapping[str, str]
) -> dict[str, str]:
    """Return the rails of one way of naming: by the leaves that it shares, or else by the names' order."""
    votes = ((p.nic, rail_of_leaf[p.leaf]) for p in plugs if p.nic and p.leaf in rail_of_leaf)
    table = _majorities(votes, Counter(p.nic for p in plugs if p.nic))
    if len({table.get(name, name) for name in names}) < len(names):
        table = {}
    if len(names) == len(usual):
        left = sorted(names - table.keys(), key=natural_key)
        free = sorted(usual - set(table.values()), key=natural_key)
        if len(left) == len(free):
            table.update(zip(left, free, strict=True))
    return table


def _fill_unnamed(
    plugs: Sequence[Plug], rails: Sequence[str | None], rail_of_leaf: Mapping[str, str], usual: _Names
) -> list[str]:
    """Give a NIC with no name its leaf's rail, or else the first rail that its host has free."""
    filled = {i: rail for i, rail in enumerate(rails) if rail}
    taken = {(plugs[i].host, rail) for i, rail in filled.items()}
    in_order = sorted(usual, key=natural_key)
    tried: Counter[str] = Counter()
    unnamed = (i for i, rail in enumerate(rails) if not rail)
    for i in sorted(unnamed, key=lambda i: natural_key(plugs[i].leaf)):
        host, rail = plugs[i].host, rail_of_leaf.get(plugs[i].leaf)
        while rail is None or (host, rail) in taken:
            rail = in_order[tried[host]] if tried[host] < len(in_order) else str(tried[host])
            tried[host] += 1
        filled[i] = rail
        taken.add((host, rail))
    return [filled[i] for i in range(len(plugs))]


# Hosts and switches, in files that list only named devices and their ports


@dataclass
class Plan(Survey):
    """A survey whose devices go by their names, in any letter case."""

    is_host: dict[str, bool] = field(default_factory=dict)
    """What the file itself says."""
    racks: dict[str, str] = field(default_factory=dict)
    chassis: dict[str, str] = field(default_factory=dict)
    """The modular switch that each of its chips is in."""
    _spellings: dict[str, str] = field(default_factory=dict)

    def end(self, name: str, port: str | None, line: int) -> Port:
        """Return a cable's end. With no port, `node/rail` and `switch:port` give both."""
        if not port and ("/" in name or ":" in name):
            is_endpoint = "/" in name.partition(":")[0]
            name, _, port = name.partition("/" if is_endpoint else ":")
            if is_endpoint:
                self.is_host[self.device(name)] = True
        if not name.strip() or max(len(name), len(port or "")) > MAX_NAME_LENGTH:
            raise self.error("a device's name is empty or far too long", "name both ends of the cable", line)
        return Port(self.device(name), port or None)

    def device(self, name: str) -> str:
        """Return a device's name as the file first spelt it."""
        tidy = unicodedata.normalize("NFC", name).strip().replace("/", "-")
        return self._spellings.setdefault(tidy.casefold(), tidy)

    def set_role(self, device: str, role: str) -> None:
        """Take note of a role such as `leaf` or `server`, if it is one that we know."""
        if (is_host := _by_name(role)) is not None:
            self.is_host[device] = is_host


def is_device(name: str) -> bool:
    """Tell a device's name from a word that marks a port as unused."""
    return name.lower() not in _NO_DEVICE


def _by_name(name: str) -> bool | None:
    return False if _SWITCH_WORD.search(name) else True if _HOST_WORD.search(name) else None


def _by_ports(ports: list[str], host: re.Pattern[str], switch: re.Pattern[str] | None = None) -> bool | None:
    for pattern, is_host in (host, True), (switch, False):
        if pattern and 2 * sum(bool(pattern.match(port)) for port in ports) > len(ports):
            return is_host
    return None


def plan_topology(plan: Plan, needs_hosts: bool = True) -> Topology:
    """Return the hosts, switches and cables of a plan."""
    if not plan.wires:
        raise plan.error("the file lists no cables", "give the whole file; it may be cut short")
    is_host = _roles(plan)
    if not any(is_host.values()) and not needs_hosts:
        return _with_backplanes(_switches_alone(plan, is_host), plan.chassis)
    if not any(is_host.values()):
        remedy = "add the rows of the hosts' cables, or give this file to `topology audit --against`"
        raise plan.error("there are only switches", remedy)
    adapters = {}
    for i, wire in enumerate(plan.wires):
        # Cables to a host with no port named are each a NIC of their own.
        a, b = (Port(e.device, f"#{i}") if is_host[e.device] and not e.name else e for e in wire[:2])
        plan.wires[i] = Wire(a, b, *wire[2:])
        for end, given in (a, wire.a), (b, wire.b):
            if is_host[end.device]:
                adapters[end] = Adapter(end.device, given.name, rack=plan.racks.get(end.device))
    switches = {name: Switch(name, plan.racks.get(name)) for name, host in is_host.items() if not host}
    return _with_backplanes(assemble(plan, switches, adapters), plan.chassis)


def _switches_alone(plan: Plan, names: Collection[str]) -> Topology:
    switches = tuple(Switch(name, plan.racks.get(name)) for name in sorted(names, key=natural_key))
    cables = tuple(
        Cable(w.a.device, w.b.device, w.gbytes_per_s, w.a.name, w.b.name, label=w.label) for w in plan.wires
    )
    note = "The file lists no hosts, so it serves only as a plan for `topology audit --against`."
    return Topology(Path(plan.file).stem, (), (), switches, cables, notes=(*plan.notes, note))


def _with_backplanes(topology: Topology, chassis: Mapping[str, str]) -> Topology:
    """Join the chips of each modular switch: a plan lists cables, and not the links inside a chassis."""
    if not chassis:
        return topology
    inside = {chip: f"{name}-backplane" for chip, name in chassis.items()}
    backplanes = [Switch(name, assumed=True) for name in sorted(set(inside.values()), key=natural_key)]
    links = [Cable(chip, inside[chip]) for chip in sorted(inside, key=natural_key)]
    note = f"Inferred: each chip on the blades of {counted(len(backplanes), 'modular switch')} is a switch."
    return replace(
        topology,
        switches=(*topology.switches, *backplanes),
        cables=(*topology.cables, *links),
        notes=(*topology.notes, note),
    )


def _roles(plan: Plan) -> dict[str, bool]:
    """Return whether each device is a host: as the file says, or by its ports, its name or its place."""
    ports: dict[str, list[str]] = defaultdict(list)
    neighbours: dict[str, Counter[str]] = defaultdict(Counter)
    for wire in plan.wires:
        for near, far in (wire.a, wire.b), (wire.b, wire.a):
            ports[near.device].append(near.name or "")
            neighbours[near.device][far.device] += 1
    roles = {}
    for name, own in ports.items():
        signs = (
            plan.is_host.get(name),
            _by_ports(own, _RDMA_PORT),
            _by_name(name),
            _by_ports(own, _HOST_PORT, _SWITCH_PORT),
        )
        if (role := next((sign for sign in signs if sign is not None), None)) is not None:
            roles[name] = role
    any_host = any(roles.values())
    unmarked = [name for name in ports if name not in roles]
    roles |= {n: _could_be_host(ports[n]) and _by_place(neighbours[n], roles, any_host) for n in unmarked}
    if not any(roles.values()) and any(_could_be_host(ports[name]) for name in unmarked):
        raise plan.error("nothing tells which devices are hosts", _SAY_WHICH)
    _refuse_implausible(plan, roles, unmarked, neighbours)
    for is_host, what in (True, "hosts"), (False, "switches"):
        if guessed := [name for name in ports if name not in plan.is_host and roles[name] == is_host]:
            which = abridge_set(guessed)
            plan.notes.append(f"Inferred from names, ports and wiring to be {what}: {which}.")
    return roles


def _could_be_host(ports: Collection[str]) -> bool:
    numbers = [int(port) for port in ports if port.isdecimal()]
    return max([len(ports), *numbers]) <= _MOST_HOST_PORTS


def _refuse_implausible(
    plan: Plan, roles: Mapping[str, bool], unmarked: Collection[str], neighbours: Mapping[str, Counter[str]]
) -> None:
    """Refuse a reading with fewer hosts than devices that are taken for spines for want of any sign."""
    n_hosts = sum(roles.values())
    unexplained = [n for n in unmarked if not roles[n] and not any(roles[other] for other in neighbours[n])]
    if n_hosts and len(unexplained) > max(n_hosts, 2):
        reading = f"{counted(n_hosts, 'host')} and {counted(len(roles) - n_hosts, 'switch')}"
        which = abridge_set(unexplained, 3)
        problem = f"this would be {reading}, which is implausible: nothing tells whether {which} are hosts"
        raise plan.error(problem, _SAY_WHICH)


def _by_place(neighbours: Mapping[str, int], roles: Mapping[str, bool], any_host: bool) -> bool:
    """Take a device for a host if it hangs on one cable, or under switches that have no other hosts."""
    if any(roles.get(name) for name in neighbours):
        return False
    return sum(neighbours.values()) == 1 or (not any_host and all(name in roles for name in neighbours))
