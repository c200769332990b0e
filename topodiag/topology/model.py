"""A cluster as plain, frozen data: nodes, endpoints, switches and cables, and the thresholds for them.

An *endpoint* is one GPU's way into the fabric, written `node/rail`. `None` always means unknown. Every rank
imports this module, so it uses only the standard library.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from topodiag.errors import InputError

if TYPE_CHECKING:
    from topodiag.topology.tables import Tables

Routing = Literal["adaptive", "ecmp", "static", "unknown"]
RootCause = Literal[
    "cable",
    "nic",
    "pcie",
    "acs",
    "iommu",
    "gpudirect",
    "mtu",
    "gid",
    "arp",
    "congestion",
    "nvlink",
    "gpu",
    "software",
]
"""Why a part is faulty. A finding has one only where its evidence tells."""
ANY_RAIL = "any"
"""The rail of an endpoint that stands for whichever of its host's NICs were used."""
FASTEST_NIC_GBYTES_PER_S = 200
"""No GPU has more than 1.6T of NICs."""
LIMITS = {"nodes": 1_000_000, "endpoints": 2_000_000, "switches": 1_000_000, "cables": 5_000_000}
"""Far above any real cluster, and below what would exhaust a login node."""


@dataclass(frozen=True, slots=True)
class Node:
    """A host. Nodes with the same `nvlink_domain` reach each other over NVLink."""

    name: str
    rack: str | None = None
    nvlink_domain: str | None = None


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A GPU's way into the fabric: its NIC or NICs, and their cables."""

    node: str
    rail: str
    nics: tuple[str, ...] = ()
    """Device names on the host, where they are not just the rail's name."""
    gpus: tuple[str, ...] = ()
    """Indices or PCI bus ids of the GPUs that use it. Empty: whichever is nearest."""
    guid: str | None = None
    description: str | None = None

    @property
    def label(self) -> str:
        """Return `node/rail`, the name that users and cables know it by."""
        return f"{self.node}/{self.rail}"


@dataclass(frozen=True, slots=True)
class Switch:
    """A switch, whose name never holds `/`."""

    name: str
    rack: str | None = None
    guid: str | None = None
    description: str | None = None
    assumed: bool = False
    """It stands for wiring that nobody described, which may be oversubscribed. It is never blamed."""
    addresses: tuple[str, ...] = ()
    """IP addresses that belong to no one cable, such as its loopback's."""


class Port(NamedTuple):
    """Where a cable is plugged in."""

    device: str
    """A switch's name or an endpoint's label; empty if it is unknown."""
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Cable:
    """One physical cable. Each end is an endpoint's label or a switch's name."""

    a: str
    b: str
    gbytes_per_s: float | None = None
    """Line rate in one direction."""
    a_port: str | None = None
    b_port: str | None = None
    lanes: int | None = None
    label: str | None = None
    a_address: str | None = None
    b_address: str | None = None
    """The ports' IP addresses, as `parse_address` writes them."""


@dataclass(frozen=True, slots=True)
class Marks:
    """Thresholds: the shares of its peers, or of the line rate, under which a measurement warns or fails."""

    peer_warn: float = 0.90
    peer_fail: float = 0.80
    line_warn: float = 0.75
    line_fail: float = 0.70


@dataclass(frozen=True, slots=True)
class LinkLimits:
    """What a port may show before its link fails. docs/cables.md gives each default's source."""

    link_downs: float = 0
    """In a whole run. The counts below are for any one hour."""
    link_recoveries: float = 10
    integrity_errors: float = 0
    buffer_overruns: float = 0
    symbol_errors: float = 120
    receive_errors: float = 120
    retransmissions: float = 3600
    raw_ber: float | None = None
    """Unless they are given, the limits on bit error rates go by each link's speed, FEC and cable."""
    raw_ber_copper: float | None = None
    effective_ber: float | None = None
    symbol_ber: float | None = None


@dataclass(frozen=True, slots=True)
class BusBandwidth:
    """The least bus bandwidth, in GB/s, that each group of one kind must reach in a collective."""

    op: str
    groups: str
    gbytes_per_s: float
    size_bytes: int | None = None
    """Only messages of this size or more count. None: any size."""

    @property
    def name(self) -> str:
        """Return such as `all_reduce world`."""
        return f"{self.op} {self.groups}"


@dataclass(frozen=True, slots=True)
class Contract:
    """Absolute thresholds, which hold whatever the peers and the line rate are. None or empty: not named."""

    min_bisection: float | None = None
    """GB/s in one direction, with every endpoint of the topology running."""
    min_busbw: tuple[BusBandwidth, ...] = ()
    max_latency_us: float | None = None
    """One way, for every pair."""
    min_burn_in_s: float | None = None
    """How long a burn-in must load every endpoint. A sign-off has a default for it."""
    min_line_share: float | None = None
    """Of its line rate, for every endpoint."""
    transport: str | None = None
    """Measurements count only over this one, or one that shows as much."""


@dataclass(frozen=True)
class Topology:
    """A cluster. Endpoints are ordered by node, then rail; plans and samples name them by that index."""

    name: str
    nodes: tuple[Node, ...]
    endpoints: tuple[Endpoint, ...]
    switches: tuple[Switch, ...] = ()
    cables: tuple[Cable, ...] = ()
    routing: Routing = "unknown"
    marks: Marks = field(default_factory=Marks)
    nvlink_gbytes_per_s: float | None = None
    """What NVLink allows one GPU, in one direction."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What an import inferred or left out."""
    link_health: LinkLimits = field(default_factory=LinkLimits)
    lids: Mapping[int, str] = field(default_factory=dict, compare=False)
    """The GUID at each LID, in a topology that was read from a dump. LIDs change, so YAML has none."""
    contract: Contract = field(default_factory=Contract)
    tables: "Tables | None" = field(default=None, compare=False, repr=False)
    """The switches' forwarding tables, from `--routes`. They are no part of the YAML."""
    lacks_rails: bool = field(default=False, compare=False)
    """It was read from a file that names no NICs, so its rails are placeholders."""
    is_design: bool = field(default=False, compare=False)
    """It was read from a format in which people say how a fabric should be: our YAML, or DOT."""
    incomplete: tuple[str, ...] = field(default=(), compare=False)
    """Those of the notes which say that the file lacks some of the fabric's cables."""

    def same_cables(self, other: "Topology") -> bool:
        """Tell whether two topologies list the same cables, port for port, in any order."""
        ours, theirs = (
            Counter(frozenset(((c.a, c.a_port), (c.b, c.b_port))) for c in each.cables)
            for each in (self, other)
        )
        return ours == theirs

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Return each endpoint's label."""
        return tuple(endpoint.label for endpoint in self.endpoints)

    @cached_property
    def index(self) -> Mapping[str, int]:
        """Return each endpoint's index, by label."""
        return {label: i for i, label in enumerate(self.labels)}

    @cached_property
    def rails(self) -> tuple[str, ...]:
        """Return the rails' names, in order of first use."""
        return tuple(dict.fromkeys(endpoint.rail for endpoint in self.endpoints))


def check_count(count: int, parts: str) -> None:
    """Refuse a count of nodes, endpoints, switches or cables, before they are built."""
    if count > LIMITS[parts]:
        raise InputError(f"this makes more than {LIMITS[parts]:,} {parts}", "check the ranges and counts")


def parse_address(text: str) -> str:
    """Return an IP address as the kernel writes it, without any prefix length or zone."""
    try:
        return str(ipaddress.ip_interface(re.sub(r"%[^/]*", "", text.strip())).ip)
    except ValueError:
        raise InputError(f"{text[:60]!r} is not an IP address", "write such as 10.0.0.1") from None


# The repairs of cabling that an audit asks for. Journals store them, so their fields are a released format.


@dataclass(frozen=True)
class Swap:
    """Exchange the far ends of two cables, once. Each has a finding, in which it is `this`."""

    this: Port
    other: Port
    kind: Literal["swap"] = "swap"


@dataclass(frozen=True)
class ConnectUplinks:
    """Connect, reseat or replace a switch's missing uplinks."""

    count: int
    cables: tuple[tuple[Port, Port], ...]
    """The lower and the upper end of those that are known. More than `count` are only possibilities."""
    planned: bool
    """They come from a plan, and not from the fabric's pattern."""
    kind: Literal["connect-uplinks"] = "connect-uplinks"


@dataclass(frozen=True)
class RestoreSwitch:
    """Check the power and the uplinks of a switch that is absent from the fabric."""

    switch: str
    kind: Literal["restore-switch"] = "restore-switch"


Repair = Swap | ConnectUplinks | RestoreSwitch
