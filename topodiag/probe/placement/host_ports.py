"""Find the NICs behind each endpoint, and make up the endpoints where there is no topology."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from topodiag.errors import InputError
from topodiag.probe.hardware.hosts import Host, commonest, name_hosts
from topodiag.probe.hardware.nics import Nic, slot_of
from topodiag.probe.nccl.site_settings import turns_rdma_off
from topodiag.probe.placement.choose_nics import ABSENT, Rail, discover_rails
from topodiag.topology.assumed import assume_wiring
from topodiag.topology.model import Endpoint, Topology
from topodiag.topology.supplement import with_rails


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
    """Tell whether traffic will be bound to NICs: on one host and under `mpi` it is not."""
    return transport != "mpi" and len(hosts) > 1


def find_ports(
    hosts: Sequence[Host], topology: Topology, transport: str, all_rails: bool = False
) -> dict[str, list[HostPort]]:
    """Return each host's endpoints in the topology, with their NICs; with `all_rails`, even unused ones."""
    sockets, used = transport == "tcp", all_rails or rails_are_used(hosts, transport)
    endpoints, cables = defaultdict(list), defaultdict(list)
    for endpoint in topology.endpoints:
        endpoints[endpoint.node].append(endpoint)
    for cable in topology.cables:
        cables[cable.a].append(cable)
        cables[cable.b].append(cable)
    counted = any(is_counted(endpoint) for host in hosts for endpoint in endpoints[host.name])
    discovered = discover_rails(hosts, sockets, counted=True) if counted else {}
    ports = defaultdict(list)
    for host in hosts:
        own = endpoints[host.name]
        for position, endpoint in enumerate(own):
            if is_counted(endpoint):
                rail = _nth(discovered[host.name], position, len(own))
                port = (_from_rail if used else _unused)(endpoint, rail)
            else:
                port = _by_name(host, endpoint, sockets)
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


def is_counted(endpoint: Endpoint) -> bool:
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


def _by_name(host: Host, endpoint: Endpoint, sockets: bool) -> HostPort:
    names = endpoint.nics or (endpoint.rail,)
    # A GUID is surer than a name, which shifts when another card drops off the bus.
    guid = (endpoint.guid or "").lower().removeprefix("0x").replace(":", "").lstrip("0")
    by_guid = _find_by_alias(host, guid) if len(names) == 1 else None
    found = {name: by_guid or _find_nic(host, name) for name in names}
    nics = tuple(nic if sockets else _prefer_rdma(host, nic) for nic in found.values() if nic)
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
    """Return the RDMA port behind an interface, unless the site has turned RDMA off."""
    if nic.kind == "plugin" or turns_rdma_off(host.ranks[0].nccl_settings):
        return nic
    return next((n for n in host.nics.values() if n.kind == "rdma" and n.interface == nic.name), nic)


def assume_ports(
    hosts: Sequence[Host], transport: str, every_rank: bool, all_rails: bool = False
) -> dict[str, list[HostPort]]:
    """Return endpoints named after each host's rails, or numbered where no rail can be chosen."""
    discovered, used = discover_rails(hosts, transport == "tcp"), rails_are_used(hosts, transport)
    if used and (bare := [name for name, rails in discovered.items() if not rails]):
        raise InputError(
            f"found no network interface to measure on {name_hosts(bare)}",
            "bring one up and give it an address, or name the rails with --topology",
        )
    usual = _usual_rates([nic for rails in discovered.values() for rail in rails for nic in rail])
    ports = {}
    for host in hosts:
        rails, count = discovered[host.name], len(host.ranks if every_rank else host.gpus)
        one_each = not every_rank and len(rails) == count and all(r[0].kind != "ethernet" for r in rails)
        if (used or all_rails) and transport == "nccl":
            rails = [port for rail in rails for port in _single_ports(rail)]
        if used or one_each or (all_rails and rails):
            own = [_from_rail(_name_endpoint(host, rail), rail) for rail in rails]
        else:
            padded = [*rails, *[()] * count]
            own = [_unused(Endpoint(host.name, str(i)), padded[i]) for i in range(count)]
        ports[host.name] = [replace(port, gbytes_per_s=_rate(port, usual, transport)) for port in own]
    return ports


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
    """Return the rate that most NICs of each model have, so that a slow one is held to its peers."""
    rates = defaultdict(list)
    for nic in nics:
        if nic.up and nic.gbytes_per_s:
            rates[nic.model].append(nic.gbytes_per_s)
    return {model: commonest(values) for model, values in rates.items()}


def _rate(port: HostPort, usual: Mapping[str | None, float], transport: str) -> float | None:
    nics = port.nics[:1] if transport == "tcp" else port.nics
    if not nics or not all(nic.model in usual and (nic.gbytes_per_s or not nic.up) for nic in nics):
        return None
    return sum(max(usual[nic.model], (nic.up and nic.gbytes_per_s) or 0) for nic in nics)


def assume_topology(ports: Sequence[HostPort]) -> Topology:
    """Return a topology of these endpoints, whose wiring is unknown."""
    topology = assume_wiring("cluster", [port.endpoint for port in ports])
    # What a numbered endpoint sends need not pass through its ports.
    rates = {o.endpoint.label: None if is_counted(o.endpoint) else o.gbytes_per_s for o in ports}
    return replace(topology, cables=tuple(replace(c, gbytes_per_s=rates[c.a]) for c in topology.cables))
