"""The shape of a test fabric, and the `ip`, `tc` and `sysctl` lines that make it."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

HEAD = "head"
"""The namespace where the launcher runs, with the bridge of the unshaped management network."""

_HOST_SETTINGS = (
    "net.ipv6.conf.all.disable_ipv6=1",
    "net.ipv6.conf.default.disable_ipv6=1",
    "net.ipv4.conf.all.rp_filter=0",
    "net.ipv4.conf.default.rp_filter=0",
    "net.ipv4.conf.all.accept_local=1",
    # Every transfer should start alike, whatever ran before it and whatever this kernel's defaults are.
    "net.ipv4.tcp_congestion_control=reno",
    "net.ipv4.tcp_no_metrics_save=1",
    "net.ipv4.tcp_slow_start_after_idle=0",
)
_HASHED_FIELDS = {"static": 0x03, "l3": 0x03, "l4": 0x37}  # addresses; and protocol and ports


class Port(NamedTuple):
    """One end of a cable."""

    label: str
    namespace: str
    device: str
    address: str


@dataclass(frozen=True)
class Shape:
    """A rail-optimised fabric: a leaf for each rail, and a cable from every leaf to every spine."""

    nodes: int = 4
    rails: int = 2
    spines: int = 2
    mbit: float = 100
    uplink_mbit: float | None = None
    routing: Literal["static", "l3", "l4"] = "static"
    """A spine for each destination node; a hash for each pair; a hash for each connection."""
    namespace_per_nic: bool = False
    """Each rank sees one NIC and is a host of its own to NCCL, so that all can share one GPU."""
    seed: int = 1
    own_seeds: bool = False
    """Each switch hashes differently, so that a flow and its reverse take different spines."""
    addresses: bool = False
    """The topology gives those of the ports between switches."""

    def host(self, node, rail):
        """Return the namespace, and the launcher's host, that holds a NIC."""
        return f"node{node}-rail{rail}" if self.namespace_per_nic else f"node{node}"

    def hosts(self):
        """Return each host's address on the management network."""
        names = dict.fromkeys(self.host(*nic) for nic in product(range(self.nodes), range(self.rails)))
        return {name: f"10.0.0.{10 + i}" for i, name in enumerate(names)}

    def namespaces(self):
        leaves = [f"leaf{rail}" for rail in range(self.rails)]
        return [HEAD, *self.hosts(), *leaves, *(f"spine{spine}" for spine in range(self.spines))]

    def cables(self):
        """Yield each cable's lower port, upper port and Mbit/s."""
        for rail, node in product(range(self.rails), range(self.nodes)):
            net, leaf = f"10.{1 + rail}.{node}", f"leaf{rail}"
            nic = Port(f"node{node}/rail{rail}", self.host(node, rail), f"rail{rail}", f"{net}.2")
            yield nic, Port(leaf, leaf, f"node{node}", f"{net}.1"), self.mbit
        for rail, number in product(range(self.rails), range(self.spines)):
            net, leaf, spine = f"10.{100 + number}.{rail}", f"leaf{rail}", f"spine{number}"
            up, down = Port(leaf, leaf, spine, f"{net}.2"), Port(spine, spine, leaf, f"{net}.1")
            yield up, down, self.uplink_mbit or self.mbit

    def topology_yaml(self):
        """Return the fabric as a topology file."""
        return "\n".join(
            [
                "version: 1",
                "name: lab",
                f"nodes: node[0-{self.nodes - 1}]",
                f"rails: [{', '.join(f'rail{rail}' for rail in range(self.rails))}]",
                f"speed: {self.mbit:g}M",
                "fabric:",
                f"  routing: {'static' if self.routing == 'static' else 'ecmp'}",
                "  links:",
                *(
                    f"    - {{a: {a.label}, b: {b.label}, speed: {mbit:g}M{self._addresses(a, b)}}}"
                    for a, b, mbit in self.cables()
                ),
                "",
            ]
        )

    def _addresses(self, a, b):
        given = self.addresses and "/" not in a.label
        return f", a_address: {a.address}, b_address: {b.address}" if given else ""

    def etc_hosts(self):
        """Return a hosts file with every name, so that none is looked up elsewhere."""
        rows = [f"{address} {host} {host.partition('-')[0]}" for host, address in self.hosts().items()]
        return "\n".join(["127.0.0.1 localhost", f"10.0.0.1 {HEAD}", *rows, ""])

    def settings(self, namespace):
        """Return a namespace's sysctl values."""
        if not namespace.startswith(("leaf", "spine")):
            return _HOST_SETTINGS
        seed = 1000 * self.seed + self.namespaces().index(namespace) if self.own_seeds else self.seed
        return (
            *_HOST_SETTINGS,
            "net.ipv4.ip_forward=1",
            # Policy 1 would take the sending socket's random hash, which survives a veth.
            "net.ipv4.fib_multipath_hash_policy=3",
            f"net.ipv4.fib_multipath_hash_fields={_HASHED_FIELDS[self.routing]}",
            f"net.ipv4.fib_multipath_hash_seed={seed}",
        )


def veth_lines(shape, prefix):
    """Yield the `ip` lines that make every device, each inside the namespace that keeps it."""
    for i, host in enumerate(shape.hosts()):
        yield f"link add mgmt0 netns {prefix}{host} type veth peer name port{i} netns {prefix}{HEAD}"
    for a, b, _ in shape.cables():
        near, far = (f"name {port.device} netns {prefix}{port.namespace} mtu 9000" for port in (a, b))
        yield f"link add {near} type veth peer {far}"


def ip_lines(shape):
    """Return the `ip` lines that give each namespace its addresses and routes."""
    lines = defaultdict(lambda: ["link set lo up"])
    lines[HEAD] += ["link add mgmt0 up type bridge", "addr add 10.0.0.1/24 dev mgmt0"]
    for i, (host, address) in enumerate(shape.hosts().items()):
        lines[HEAD].append(f"link set port{i} master mgmt0 up")
        lines[host] += [f"addr add {address}/24 dev mgmt0", "link set mgmt0 up"]
    for a, b, _ in shape.cables():
        for port in (a, b):
            lines[port.namespace] += [
                f"addr add {port.address}/24 dev {port.device}",
                f"link set {port.device} gso_max_size 32768 up",  # within the shaper's burst
            ]
    for rail in range(shape.rails):
        for node in range(shape.nodes):
            lines[shape.host(node, rail)] += _nic_routes(node, rail)
        for spine in range(shape.spines):
            lines[f"spine{spine}"].append(f"route add 10.{1 + rail}.0.0/16 via 10.{100 + spine}.{rail}.2")
        lines[f"leaf{rail}"] += _leaf_routes(shape, rail)
    return lines


def _nic_routes(node, rail):
    """Send by the destination's rail, unless the socket is bound to a NIC's address."""
    net, table = f"10.{1 + rail}.{node}", 100 + rail
    way = f"via {net}.1 dev rail{rail}"
    return [
        f"route add 10.{1 + rail}.0.0/16 {way}",
        f"route add 10.0.0.0/8 {way} metric {table}",
        f"rule add from {net}.2 lookup {table} pref {table}",
        f"route add 10.0.0.0/8 {way} table {table}",
        f"route add 10.0.0.0/24 dev mgmt0 table {table}",
    ]


def _leaf_routes(shape, rail):
    spines = [f"via 10.{100 + spine}.{rail}.1" for spine in range(shape.spines)]
    others = [other for other in range(shape.rails) if other != rail and spines]
    if shape.routing == "static":
        return [
            f"route add 10.{1 + other}.{node}.0/24 {spines[node % len(spines)]}"
            for other, node in product(others, range(shape.nodes))
        ]
    return [f"route add 10.{1 + other}.0.0/16 nexthop {' nexthop '.join(spines)}" for other in others]


def rate_line(device, mbit):
    """Return the `tc` line that sets the rate of what leaves a shaped device."""
    rate = f"rate {round(mbit * 1e6)}bit burst 64k cburst 64k"
    return f"class replace dev {device} parent 1: classid 1:2 htb {rate} prio 1 quantum 65536"


def shaper_lines(device, mbit):
    """Return the `tc` lines that shape a device."""
    return [
        f"qdisc replace dev {device} root handle 1: htb default 2",
        rate_line(device, mbit),
        f"qdisc add dev {device} parent 1:2 bfifo limit 4096k",
        # Packets under 128 bytes go ahead, or one direction's data would hold up the other's ACKs.
        f"class add dev {device} parent 1: classid 1:1 htb rate 100mbit prio 0 quantum 65536",
        f"filter add dev {device} parent 1: protocol ip u32 match u16 0 0xff80 at 2 flowid 1:1",
    ]


def cut_line(device):
    """Return the `tc` line that loses all that leaves a device, while the link stays up."""
    return f"qdisc replace dev {device} root handle 9: blackhole"
