"""Ethernet wiring from what the switches list of their neighbours, and from any hosts' own lists beside it.

A device knows its own ports' names. What it says of the far end may be short, an alias, a description or a
MAC address, and gives way to that end's own list.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from topodiag.hostrange import abridge, abridge_set, natural_key
from topodiag.importers.wiring.infiniband import DEFAULT_HOST
from topodiag.importers.wiring.neighbours import MAC_ADDRESS, Neighbour, Seen, is_management, is_switch, plain
from topodiag.importers.wiring.survey import Plan, Wire, plan_topology
from topodiag.topology.model import Port, Topology

_MANAGEMENT_PORT = re.compile(r"eth0|ma ?\d[\d/]*|(?:mgmt|management|meth|m-g|fxp|em\d|me\d|re\d:).*", re.I)
_OWN_NAME = re.compile(r"sonic|cumulus|switch|os10|huawei|h3c", re.I)
"""What a switch is called until it is configured."""
_CUT_AT = 20
"""Cisco's and Dell's tables show this much of a name at most, the latter with three dots."""
_NO_NICS = (
    "Unknown: which NIC each of these hosts has on a port, so two of one host's cables may be swapped "
    "unseen: {}. Add the hosts' own `lldpctl`, or run `lldpcli configure lldp portidsubtype ifname` on them."
)


def is_default_name(name: str) -> bool:
    """Tell a name that many machines may have."""
    return bool(DEFAULT_HOST.fullmatch(name) or _OWN_NAME.fullmatch(name))


def read_plan(switches: Seen, hosts: Seen, source: Path) -> Plan:
    """Return the cables that the switches list, and those of the hosts that lead to any switch of theirs."""
    plan = Plan(source)
    said = {n.name for own in (*switches.values(), *hosts.values()) for n in own}
    name_of = _names([*switches, *hosts], [name for name in said if _is_a_name(name)])
    for seen, is_host in (switches, False), (hosts, True):
        plan.is_host |= {plan.device(name_of[device]): is_host for device in seen}
    listed: dict[tuple[str, str], list[Neighbour]] = defaultdict(list)
    for device, neighbours in switches.items():
        near = plan.device(name_of[device])
        for neighbour in _on_the_fabric(near, neighbours, plan):
            far = plan.device(name_of[neighbour.name])
            listed[near, far].append(neighbour)
            if not is_switch(neighbour):
                plan.is_host.setdefault(far, True)
            elif neighbour.port_is_mac and far not in plan.is_host:  # as lldpd does on a host
                plan.is_host[far] = True
                plan.set_role(far, far)
    known = {device for pair in listed for device in pair}
    for host, neighbours in hosts.items():
        for neighbour in (n for n in neighbours if n.name in name_of and not is_management(n)):
            if (far := plan.device(name_of[neighbour.name])) in known:
                listed[plan.device(name_of[host]), far].append(neighbour)
    for (near, far), own in listed.items():
        theirs = listed.get((far, near), []) if near != far else []
        if not theirs or (len(own), near) > (len(theirs), far):
            for wire in _wires(near, far, own, theirs):
                plan.add(wire)
        for neighbour in own:
            plan.addresses[far] += neighbour.addresses
    plan.notes.append(f"Read the neighbours of {abridge_set([name_of[name] for name in switches])}.")
    return plan


def topology_of(plan: Plan, read: Collection[str], rails: Collection[str], needs_hosts: bool) -> Topology:
    """Return the topology. `read` are the switches whose lists were given, and `rails` the fabric's NICs."""
    topology = plan_topology(plan, needs_hosts=False)
    if needs_hosts and not topology.endpoints:
        remedy = "add the leaves' tables, with lldpd running on the hosts; `topology show` reads these alone"
        raise plan.error("these switches list only other switches", remedy)
    _refuse_absent_leaves(plan, topology, read)
    unnamed = {end.device for wire in plan.wires for end in wire[:2] if (end.name or "").startswith("#")}
    if unnamed:
        topology = replace(topology, notes=(*topology.notes, _NO_NICS.format(abridge_set(unnamed))))
    return _with_rails(topology, rails, plan) if rails else topology


def _is_a_name(name: str) -> bool:
    is_address = MAC_ADDRESS.fullmatch(name) or re.fullmatch(r"[\d.]*", name)
    return bool(plain(name)) and not is_address and not is_default_name(name)


def _names(own: Sequence[str], said: Iterable[str]) -> dict[str, str]:
    """Return one name for each device: without its domain, unless only that tells it from another."""
    whole = {name: plain(name.removesuffix("...")) for name in (*own, *sorted(said))}
    for name, start in whole.items():
        if name not in own and "." not in start and (len(name) == _CUT_AT or name.endswith("...")):
            longer = [whole[other] for other in own if other.lower().startswith(start.lower())]
            whole[name] = longer[0] if len(longer) == 1 else start
    by_host = defaultdict(set)
    for name in whole.values():
        by_host[name.partition(".")[0].lower()].add(name.lower())
    names = {}
    for name, long in whole.items():
        host = long.partition(".")[0]
        alike = by_host[host.lower()]
        longest = [a for a in alike if not any(b != a and b.startswith(a) for b in alike)]
        meant = [other for other in longest if other.startswith(long.lower())]
        names[name] = host if len(longest) == 1 else meant[0] if len(meant) == 1 else long
    return names


def _on_the_fabric(switch: str, neighbours: Iterable[Neighbour], plan: Plan) -> Iterator[Neighbour]:
    """Yield one neighbour for each port. A NIC's firmware may speak beside its host, and with no name."""
    by_port = defaultdict(list)
    for neighbour in neighbours:
        if not (_MANAGEMENT_PORT.fullmatch(neighbour.interface) or is_management(neighbour)):
            by_port[neighbour.interface].append(neighbour)
    unknown = []
    for port, own in by_port.items():
        named = {n.name: n for n in sorted(own, key=lambda n: bool(n.port_name)) if _is_a_name(n.name)}
        if len(named) == 1:
            yield from named.values()
        else:
            unknown.append(port)
    if unknown:
        plan.incomplete.append(
            f"Left out: {switch} has on {abridge(unknown)} a neighbour with no name of its own, or several. "
            "Run lldpd on the hosts, and give each its name."
        )
        plan.notes.append(plan.incomplete[-1])


def _wires(near: str, far: str, own: Sequence[Neighbour], theirs: Sequence[Neighbour]) -> Iterator[Wire]:
    """Yield the cables between two devices, of which the nearer lists at least as many."""
    far_ports = _matched([n.port_name for n in own], [n.interface for n in theirs])
    near_ports = _matched([n.port_name for n in theirs], [n.interface for n in own])
    by_near_port = {near_ports.get(n.port_name): n.interface for n in theirs}
    ends = {n.interface: by_near_port.get(n.interface) or far_ports.get(n.port_name) for n in own}
    spare = sorted({n.interface for n in theirs} - set(ends.values()), key=natural_key)
    unmatched = sorted((port for port in ends if not ends[port]), key=natural_key)
    ends |= zip(unmatched, spare, strict=False)
    for n in own:
        # Junos shows a port's description, which may be the same on several.
        said = n.port_name if sum(other.port_name == n.port_name for other in own) == 1 else None
        yield Wire(Port(near, n.interface), Port(far, ends[n.interface] or said), 1, n.gbytes_per_s)


def _matched(said: Sequence[str | None], ports: Sequence[str]) -> Mapping[str | None, str]:
    """Return the port that each name means: by its numbers, as `Hu1/0/3`, or by its order, as an alias."""
    by_numbers = {tuple(re.findall(r"\d+", port)): port for port in ports}
    names = sorted(set(filter(None, said)), key=natural_key)
    found: dict[str | None, str] = {
        name: port
        for name in names
        if (port := name if name in ports else by_numbers.get(tuple(re.findall(r"\d+", name))))
    }
    if len(set(found.values())) < len(names) == len(ports):
        return dict(zip(names, sorted(ports, key=natural_key), strict=True))
    return found


def _refuse_absent_leaves(plan: Plan, topology: Topology, read: Collection[str]) -> None:
    """Refuse the tables of only some leaves. The hosts' cables to the others would be called missing."""

    def stem(name: str) -> str:
        return re.sub(r"\d+", "#", name.lower())

    leaves = {cable.b for cable in topology.cables if "/" in cable.a}
    stems, given = set(map(stem, leaves)), {name.partition(".")[0].lower() for name in read}
    others = {switch.name for switch in topology.switches} - leaves
    # Where the spines are named as the leaves are, a name tells nothing.
    above = {end for c in topology.cables if leaves & {c.a, c.b} for end in (c.a, c.b)}
    absent = [name for name in others - above if stem(name) in stems and name.lower() not in given]
    if absent and not any(stem(name) in stems for name in others & above):
        problem = f"the spines list {abridge_set(absent)}, but no file has the neighbours of that leaf"
        raise plan.error(problem, "add every leaf's table, or leave out those of the spines")


def _with_rails(topology: Topology, rails: Collection[str], plan: Plan) -> Topology:
    """Keep the NICs of these names. If the switches name none, the rails get them, in their leaves' order."""
    if set(rails) <= set(topology.rails):
        names = {rail: rail for rail in rails}
    elif len(rails) == len(topology.rails) and all(map(str.isdecimal, topology.rails)):
        names = dict(zip(sorted(topology.rails, key=int), rails, strict=True))
    else:
        found = abridge_set(topology.rails, 16)
        raise plan.error(
            f"the switches list the rails {found}", "give --rails some of them, or a name for each"
        )
    kept = {e.label: replace(e, rail=names[e.rail]) for e in topology.endpoints if e.rail in names}
    nodes = {endpoint.node for endpoint in kept.values()}
    return replace(
        topology,
        nodes=tuple(node for node in topology.nodes if node.name in nodes),
        endpoints=tuple(kept.values()),
        cables=tuple(
            replace(cable, a=kept[cable.a].label) if cable.a in kept else cable
            for cable in topology.cables
            if cable.a in kept or "/" not in cable.a + cable.b
        ),
    )
