"""Find the NICs behind each endpoint, and the endpoints that cannot carry traffic.

Where there is no topology, the endpoints are made from the rails that the hosts have.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from topodiag.capabilities import Capabilities, capabilities
from topodiag.errors import InputError
from topodiag.hostrange import abridge, abridge_set
from topodiag.journal.records import Notice
from topodiag.probe.hosts import Host, commonest
from topodiag.probe.nccl_environment import turns_rdma_off
from topodiag.probe.nccl_view import NcclView
from topodiag.probe.nics import Nic, is_host_local, slot_of
from topodiag.probe.rails import ABSENT, Rail, discover_rails
from topodiag.topology.layout import assume_wiring, with_rails
from topodiag.topology.model import Endpoint, Topology

_NEEDS = {
    "rdma": "libibverbs and the card's provider",
    "efa": "the aws-ofi-nccl plugin with libfabric's efa provider",
    "plugin": "the site's network plugin",
}


@dataclass(frozen=True)
class HostPort:
    """An endpoint as its host shows it."""

    endpoint: Endpoint
    nics: Rail
    """Those that are there, up or not."""
    absent: tuple[str, ...] = ()
    gbytes_per_s: float | None = None
    """The line rate that it should have."""
    lanes: int | None = None
    """The lanes that the topology gives each of its cables."""


def rails_are_used(hosts: Sequence[Host], transport: str) -> bool:
    """Tell whether traffic will be bound to NICs: on one host, or where MPI chooses, it is not."""
    return capabilities(transport).chooses_rail and len(hosts) > 1


def find_ports(
    hosts: Sequence[Host], topology: Topology, transport: str, all_rails: bool = False
) -> dict[str, list[HostPort]]:
    """Return each host's endpoints in the topology, with their NICs; with `all_rails`, even unused ones."""
    can, used = capabilities(transport), all_rails or rails_are_used(hosts, transport)
    endpoints, cables = defaultdict(list), defaultdict(list)
    for endpoint in topology.endpoints:
        endpoints[endpoint.node].append(endpoint)
    for cable in topology.cables:
        cables[cable.a].append(cable)
        cables[cable.b].append(cable)
    counted = any(is_numbered(endpoint) for host in hosts for endpoint in endpoints[host.name])
    discovered = discover_rails(hosts, can.uses_sockets, counted=True) if counted else {}
    ports = defaultdict(list)
    for host in hosts:
        own = endpoints[host.name]
        for position, endpoint in enumerate(own):
            if is_numbered(endpoint):
                rail = _nth(discovered[host.name], position, len(own))
                port = (_from_rail if used else _unused)(endpoint, rail)
            else:
                port = _by_name(host, endpoint, can)
            rates = [cable.gbytes_per_s for cable in cables[endpoint.label]]
            lanes = {cable.lanes for cable in cables[endpoint.label]}
            ports[host.name].append(
                replace(
                    port,
                    gbytes_per_s=sum(filter(None, rates)) if rates and all(rates) else None,
                    lanes=lanes.pop() if len(lanes) == 1 else None,
                )
            )
    return ports


def is_numbered(endpoint: Endpoint) -> bool:
    """Tell whether an endpoint has a number and names no NIC."""
    return not endpoint.nics and endpoint.rail.isdecimal()


def _nth(rails: Sequence[Rail], position: int, count: int) -> Rail:
    """Return one of `count` rails. Where the file counts the NICs that a GPU owns, each is a rail."""
    nics = [nic for rail in rails for nic in rail]
    if len(nics) == count:
        return (nics[position],)
    return rails[position] if position < len(rails) else ()


def _from_rail(endpoint: Endpoint, rail: Rail) -> HostPort:
    absent = tuple(nic.name for nic in rail if nic.state == ABSENT) if rail else (f"rail {endpoint.rail}",)
    return HostPort(endpoint, tuple(nic for nic in rail if nic.state != ABSENT), absent)


def _unused(endpoint: Endpoint, rail: Rail) -> HostPort:
    """Return an endpoint that needs no NIC, with the RDMA ports whose state is still worth checking."""
    return HostPort(endpoint, tuple(nic for nic in rail if nic.kind != "ethernet" and nic.state != ABSENT))


def _by_name(host: Host, endpoint: Endpoint, can: Capabilities) -> HostPort:
    names = endpoint.nics or (endpoint.rail,)
    # A GUID is surer than a name, which shifts when another card drops off the bus.
    guid = (endpoint.guid or "").lower().removeprefix("0x").replace(":", "").lstrip("0")
    by_guid = _find_by_alias(host, guid) if len(names) == 1 else None
    found = {name: by_guid or _find_nic(host, name) for name in names}
    on_sockets = can.uses_sockets or (not can.uses_verbs and turns_rdma_off(host.ranks[0].nccl_settings))
    nics = tuple(nic if on_sockets else _prefer_rdma(host, nic) for nic in found.values() if nic)
    return HostPort(endpoint, nics, tuple(name for name, nic in found.items() if nic is None))


def _find_nic(host: Host, name: str) -> Nic | None:
    """Find a NIC by its name, with or without its port, or else by what a fabric dump calls it."""
    if nic := host.nics.get(name) or host.nics.get(name.removesuffix(":1")):
        return nic
    ports = (nic for nic in host.nics.values() if nic.name.startswith(f"{name}:"))
    return max(ports, key=lambda nic: nic.up, default=None) or _find_by_alias(host, name)


def _find_by_alias(host: Host, alias: str) -> Nic | None:
    return next((nic for nic in host.nics.values() if alias in nic.aliases), None)


def _prefer_rdma(host: Host, nic: Nic) -> Nic:
    """Return the RDMA port behind an interface, if it has one."""
    if nic.kind == "plugin":
        return nic
    return next((n for n in host.nics.values() if n.kind == "rdma" and n.interface == nic.name), nic)


def assume_ports(
    hosts: Sequence[Host], transport: str, every_rank: bool, all_rails: bool = False
) -> dict[str, list[HostPort]]:
    """Return endpoints named after each host's rails, or numbered where no rail can be chosen."""
    can = capabilities(transport)
    discovered, used = discover_rails(hosts, can.uses_sockets), rails_are_used(hosts, transport)
    if used and (bare := [name for name, rails in discovered.items() if not rails]):
        raise InputError(
            f"found no network interface to measure on {abridge_set(bare)}",
            "bring one up and give it an address, or name the rails with --topology",
        )
    usual = _usual_rates([nic for rails in discovered.values() for rail in rails for nic in rail])
    ports = {}
    for host in hosts:
        rails, count = discovered[host.name], len(host.ranks if every_rank else host.gpus)
        one_each = not every_rank and len(rails) == count and all(r[0].kind != "ethernet" for r in rails)
        if (used or all_rails) and (can.uses_nccl or can.uses_verbs):
            rails = [port for rail in rails for port in _single_ports(rail)]
        if used or one_each or (all_rails and rails):
            own = [_from_rail(_name_endpoint(host, rail), rail) for rail in rails]
        else:
            padded = [*rails, *[()] * count]
            own = [_unused(Endpoint(host.name, str(i)), padded[i]) for i in range(count)]
        ports[host.name] = [replace(port, gbytes_per_s=_rate(port, usual, transport)) for port in own]
    return ports


def has_rdma_rails(ports: Mapping[str, Sequence[HostPort]]) -> bool:
    """Tell whether most rails are set up for RDMA. Most Ethernet cards could do RoCE, used or not."""
    nics = [nic for own in ports.values() for port in own for nic in port.nics]
    ready = [
        nic.kind == "rdma"
        and nic.accessible
        and not nic.management
        and (nic.link_layer == "InfiniBand" or bool(nic.address))
        for nic in nics
    ]
    return 2 * sum(ready) > len(ready)


def require_queue_pairs(ports: Sequence[HostPort], transport: str) -> None:
    """Refuse rails of which none has reliable queue pairs."""
    nics = [nic for port in ports for nic in port.nics]
    if not nics or any(nic.kind == "rdma" for nic in nics):
        return
    if efa := [nic.name for nic in nics if nic.kind == "efa"]:
        raise InputError(
            f"the {transport} transport needs reliable connections, and EFA ({efa[0]}) has none",
            "use --transport nccl, or without GPUs --transport mpi",
        )
    names = abridge(dict.fromkeys(nic.name for nic in nics))
    raise InputError(
        f"the {transport} transport found no RDMA device behind {names}",
        "load the cards' RDMA driver and check ibv_devinfo, or use --transport tcp",
    )


def _single_ports(rail: Rail) -> list[Rail]:
    """Make each port an endpoint, so that it is measured and named alone. EFA's cannot be used alone."""
    return [rail] if rail[0].kind == "efa" else [(nic,) for nic in rail]


def uncounted_ports(hosts: Sequence[Host], ports: Mapping[str, Sequence[HostPort]]) -> list[HostPort]:
    """Return the rails that are left over where a topology counts fewer than the hosts have."""
    discovered = discover_rails(hosts, sockets=False, counted=True)
    taken = {(name, nic.name) for name, own in ports.items() for port in own for nic in port.nics}
    return [
        _from_rail(_name_endpoint(host, rail), rail)
        for host in hosts
        for rail in discovered[host.name]
        if (host.name, rail[0].name) not in taken
    ]


def add_rails(hosts: Sequence[Host], topology: Topology, ports: Mapping[str, Sequence[HostPort]]) -> Topology:
    """Give a topology whose file names no NICs the rails that the hosts have."""
    shapes = [tuple((o.endpoint.rail, o.endpoint.nics) for o in ports[host.name]) for host in hosts]
    named = len(set(shapes)) == 1 and not any(nics for _, nics in shapes[0])
    count = commonest(map(len, shapes))
    try:
        return with_rails(
            topology, [rail for rail, _ in shapes[0]] if named else list(map(str, range(count)))
        )
    except InputError as error:
        raise InputError(error.problem, "name the rails with `topodiag topology import --rails`") from error


def _name_endpoint(host: Host, rail: Rail) -> Endpoint:
    first = rail[0]
    name = first.name
    if first.parent:  # each pod is given another virtual function, but the cable is the port's
        whole = (nic.name for nic in host.nics.values() if slot_of(nic) == slot_of(first) and not nic.parent)
        name = next(whole, f"pci-{first.parent}")
    names = tuple(nic.name for nic in rail)
    return Endpoint(host.name, name, names if names != (name,) else ())


def _usual_rates(nics: Sequence[Nic]) -> dict[str | None, float]:
    """Return the rate that most NICs of each model have, so that a slow one is compared with its peers."""
    rates = defaultdict(list)
    for nic in nics:
        if nic.up and nic.gbytes_per_s:
            rates[nic.model].append(nic.gbytes_per_s)
    return {model: commonest(values) for model, values in rates.items()}


def _rate(port: HostPort, usual: Mapping[str | None, float], transport: str) -> float | None:
    nics = port.nics[:1] if capabilities(transport).uses_sockets else port.nics
    if not nics or not all(nic.model in usual and (nic.gbytes_per_s or not nic.up) for nic in nics):
        return None
    return sum(max(usual[nic.model], (nic.up and nic.gbytes_per_s) or 0) for nic in nics)


def assume_topology(ports: Sequence[HostPort]) -> Topology:
    """Return a topology of these endpoints, whose wiring is unknown."""
    topology = assume_wiring("cluster", [port.endpoint for port in ports])
    # What a numbered endpoint sends need not pass through its ports.
    rates = {o.endpoint.label: None if is_numbered(o.endpoint) else o.gbytes_per_s for o in ports}
    return replace(topology, cables=tuple(replace(c, gbytes_per_s=rates[c.a]) for c in topology.cables))


def find_outages(
    hosts: Sequence[Host], ports: Sequence[HostPort], transport: str, uses_rails: bool
) -> list[Notice]:
    """Return a notice for each endpoint whose NICs cannot be used."""
    unknown = _unknown_rails(hosts, ports, transport)
    networks = {host.name: host.views[0] for host in hosts if host.views}
    found = (
        _find_outage(port, transport, uses_rails) or (uses_rails and _find_unlisted(port, networks))
        for port in ports
        if port.endpoint.rail not in unknown
    )
    return [outage for outage in found if outage]


def _unknown_rails(hosts: Sequence[Host], ports: Sequence[HostPort], transport: str) -> frozenset[str]:
    """Find the rails that no host has, which is the file's fault. Return them if they are not needed."""
    by_rail = defaultdict(list)
    for port in ports:
        by_rail[port.endpoint.rail].append(port)
    unknown = [rail for rail, own in by_rail.items() if all(o.absent and not o.nics for o in own)]
    # One host that lacks a NIC while it has its others has lost it.
    if len(unknown) < len(by_rail) and capabilities(transport).chooses_rail:
        unknown = [rail for rail in unknown if len(by_rail[rail]) > 1]
    if unknown and capabilities(transport).chooses_rail and len(hosts) > 1:
        present = abridge((nic.name for nic in hosts[0].nics.values() if not is_host_local(nic)), limit=12)
        nodes = abridge_set(port.endpoint.node for rail in unknown for port in by_rail[rail])
        raise InputError(
            f"no RDMA device or addressed interface on {nodes} is the topology's rail {abridge(unknown)}",
            f"use the hosts' own names ({hosts[0].name} has {present or 'none'}), or pass --transport mpi",
        )
    return frozenset(unknown)


def _find_outage(port: HostPort, transport: str, uses_rails: bool) -> Notice | None:
    """Say why an endpoint's NICs cannot be used, if they cannot."""
    label, node = port.endpoint.label, port.endpoint.node
    if port.absent:
        action = "Look for the card in lspci and dmesg, and check its name in the topology."
        return Notice("fail", "missing", label, f"{node} has no {abridge(port.absent)}.", action)
    for nic in port.nics:
        if not nic.up:
            return Notice(
                "fail", "missing", label, f"{nic.name} is not up ({nic.state}).", _action_for_down(nic)
            )
    if not uses_rails:
        return None
    can = capabilities(transport)
    for nic in port.nics[: 1 if can.uses_sockets else None]:
        if can.uses_verbs and nic.kind != "rdma":
            message = f"{label} was not measured: {nic.name} has no RDMA device."
            action = "Load the card's RDMA driver, and check that ibv_devinfo lists it."
            return Notice("incomplete", "no-rdma", label, message, action, cause="software")
        if (can.uses_sockets or nic.kind == "ethernet") and not nic.address:
            message = f"{label} was not measured: {nic.name} has no IP address for sockets to use."
            return Notice("incomplete", "no-address", label, message, "Give its interface an address.")
        if not can.uses_sockets and not nic.accessible:
            message = f"{label} was not measured: {nic.name} has no device file in /dev/infiniband."
            action = "Give the container the RDMA devices, or load the ib_uverbs module."
            return Notice("incomplete", "no-access", label, message, action)
    return None


def _find_unlisted(port: HostPort, views: Mapping[str, NcclView]) -> Notice | None:
    """Say that NCCL cannot use a port that is up, so that no other is measured in its place."""
    nic = next((nic for nic in port.nics if nic.unlisted), None)
    if nic is None:
        return None
    label, view = port.endpoint.label, views[port.endpoint.node]
    used = "falls back to TCP sockets" if view.sockets else f"uses the network {view.network}"
    message = f"{label} was not measured: NCCL does not list {nic.name}, and {used}."
    action = f"Check that NCCL can load {_NEEDS[nic.kind]}, and that LD_LIBRARY_PATH reaches every rank."
    return Notice("incomplete", "socket-fallback" if view.sockets else "unlisted", label, message, action)


def _action_for_down(nic: Nic) -> str:
    if nic.state.startswith(("INIT", "ARMED")):
        return "The link is there, but no subnet manager has set it up: check that one is running."
    if "Disabled" in nic.state and nic.link_layer == "InfiniBand":
        return "The port is switched off: enable it with ibportstate or mlxlink."
    return "Check that the port is enabled at both ends and its cable seated; `mlxlink` says why it is down."


# Faults that many endpoints share


_FEWEST_FOR_A_RAIL = 3


def fold_faults(faults: Iterable[Notice], endpoints: Sequence[Endpoint], cluster: str) -> list[Notice]:
    """Move a fault that all the endpoints of the cluster, a node or a rail share onto that part."""
    by_label = {endpoint.label: endpoint for endpoint in endpoints}
    nodes, rails = Counter(e.node for e in endpoints), Counter(e.rail for e in endpoints)
    alike = defaultdict(list)
    for fault in faults:
        alike[fault.level, fault.kind, fault.action].append(fault)
    folded = []
    for group in alike.values():
        if len(nodes) > 1 and len(group) == len(endpoints) >= _FEWEST_FOR_A_RAIL:
            folded.append(_for_part(group, "cluster", cluster))
            continue
        wholes, group = _gather(group, {f.target: by_label[f.target].node for f in group}, nodes, "node", 2)
        folded += wholes
        parts = {f.target: by_label[f.target].rail for f in group}
        wholes, group = _gather(group, parts, rails, "rail", _FEWEST_FOR_A_RAIL)
        folded += wholes + group
    return folded


def _gather(
    faults: Sequence[Notice], part_of: Mapping[str, str], sizes: Mapping[str, int], kind: str, fewest: int
) -> tuple[list[Notice], list[Notice]]:
    """Return a notice for each part whose every endpoint is faulty, and the other faults."""
    members = defaultdict(list)
    for fault in faults:
        members[part_of[fault.target]].append(fault)
    whole = {part: own for part, own in members.items() if len(own) == sizes[part] >= fewest}
    rest = [fault for fault in faults if part_of[fault.target] not in whole]
    return [_for_part(own, kind, part) for part, own in whole.items()], rest


def _for_part(faults: Sequence[Notice], kind: str, target: str) -> Notice:
    first = faults[0]
    message = f"All {len(faults)} endpoints of {target} are alike. At {first.target}: {first.message}"
    if first.level == "incomplete":
        return replace(first, target=target if kind == "node" else "", message=message)
    return replace(first, kind=kind, target=target, message=message)


def name_endpoints(endpoints: Sequence[Endpoint]) -> str:
    """Return any number of endpoints in a few words."""
    if len(endpoints) <= 3:
        return ", ".join(endpoint.label for endpoint in endpoints)
    return f"{len(endpoints)} endpoints of {abridge(dict.fromkeys(e.node for e in endpoints))}"
