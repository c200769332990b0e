"""A routed RoCE v2 fabric for the guest, as lines of shell. Cables' ends are named as in its topology.

The switches are network namespaces. Soft-RoCE works only in the first one, so all NICs are there, and a rule
sends each one's packets by its own cable. Addresses are those of `tests.lab.wiring`.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product

_HOSTS = ""
"""In place of a namespace's name: the first."""
_MTU = 4200


def _place(near, far):
    """Return the namespace and the device at the near end of a cable."""
    if "/" in near:
        return _HOSTS, _short(near)
    return near, _short(far)


def _short(end):
    return end.replace("node", "n").replace("/rail", "r")


def device_of(endpoint):
    """Return the name of an endpoint's RDMA device."""
    return f"rxe_{_short(endpoint)}"


def _run(tool, namespace, *lines):
    within = f"-n {namespace} " if namespace else ""
    return "\n".join([f"{tool} {within}-b - <<END", *lines, "END", ""])


def _queue(near, far):
    """Return where packets wait for a cable. Linux 6.1 crashes if a queue pair goes while packets of its own
    are queued, so a NIC queues copies, on a device apart."""
    namespace, device = _place(near, far)
    return namespace, f"{device}-queue" if namespace == _HOSTS else device


def _shaper(device, mbit):
    return f"qdisc replace dev {device} root handle 1: tbf rate {mbit}mbit burst 8k limit 8m"


def set_rate(a, b, mbit):
    """Change a cable's rate, in both directions."""
    return "".join(_run("tc", space, _shaper(queue, mbit)) for space, queue in (_queue(a, b), _queue(b, a)))


def cut(a, b):
    """Make a cable lose every packet where it arrives, so that no sender sees an error of its own."""
    ends = _place(a, b), _place(b, a)
    return "".join(
        _run("tc", space, f"filter add dev {end} ingress matchall action drop") for space, end in ends
    )


def heal(a, b):
    """Undo a cut."""
    ends = _place(a, b), _place(b, a)
    return "".join(_run("tc", space, f"filter del dev {end} ingress") for space, end in ends)


def set_mtu(near, far, mtu=_MTU):
    """Change the MTU at the near end of a cable."""
    namespace, device = _place(near, far)
    return _run("ip", namespace, f"link set {device} mtu {mtu}")


@dataclass(frozen=True)
class Fabric:
    """A leaf for each rail, and a cable from every leaf to every spine. Leaves hash addresses and ports."""

    nodes: int
    rails: int
    spines: int
    mbit: int

    def cables(self):
        """Yield each cable's lower end, upper end and subnet. The lower end has .2, and the upper .1."""
        for rail, node in product(range(self.rails), range(self.nodes)):
            yield f"node{node}/rail{rail}", f"leaf{rail}", f"10.{1 + rail}.{node}"
        for rail, spine in product(range(self.rails), range(self.spines)):
            yield f"leaf{rail}", f"spine{spine}", f"10.{100 + spine}.{rail}"

    def topology(self, nodes, rails):
        """Return the text of a topology of the first nodes and rails. One rail needs no spine."""
        endpoints = [f"node{node}/rail{rail}" for node, rail in product(range(nodes), range(rails))]
        lower = endpoints + [f"leaf{rail}" for rail in range(rails) if rails > 1]
        links = [
            f"    - {{a: {a}, b: {b}, speed: {self.mbit}M, a_address: {net}.2, b_address: {net}.1}}"
            for a, b, net in self.cables()
            if a in lower
        ]
        return "\n".join(
            [
                *("version: 1", "name: soft-roce", f"nodes: node[0-{nodes - 1}]", f"speed: {self.mbit}M"),
                f"rails: [{', '.join(f'rail{rail}' for rail in range(rails))}]",
                *("fabric:", "  routing: ecmp", "  links:", *links, "endpoints:"),
                *(f"  - {{name: {name}, nics: {device_of(name)}}}" for name in endpoints),
            ]
        )

    def build(self):
        """Return the script that makes it."""
        ip, tc, veths, nics = defaultdict(list), defaultdict(list), [], []
        for number, (a, b, net) in enumerate(self.cables()):
            (space, lower), (switch, upper) = _place(a, b), _place(b, a)
            home = f"netns {space}" if space else ""
            veths.append(
                f"link add {lower} mtu {_MTU} {home} type veth peer {upper} mtu {_MTU} netns {switch}"
            )
            for near, far, address in ((a, b, f"{net}.2"), (b, a, f"{net}.1")):
                (namespace, device), (_, queue) = _place(near, far), _queue(near, far)
                ip[namespace] += [f"addr add {address}/24 dev {device}", f"link set {device} up"]
                tc[namespace] += [f"qdisc add dev {device} clsact", *self._shaped(queue)]
            if space == _HOSTS:
                queue, table = _queue(a, b)[1], 100 + number
                ip[space] += [
                    f"link add {queue} up mtu {_MTU} type ifb",
                    f"route add 10.0.0.0/8 via {net}.1 dev {lower} table {table}",
                    f"route add throw {net}.2 table {table}",
                    f"rule add pref 1 from {net}.2 iif lo lookup {table}",
                ]
                tc[space].append(
                    f"filter add dev {lower} egress matchall action mirred egress redirect dev {queue}"
                )
                nics.append(f"link add {device_of(a)} type rxe netdev {lower}")
            else:
                ip[switch].append(f"route add 10.{1 + int(a.removeprefix('leaf'))}.0.0/16 via {net}.2")
        for rail in range(self.rails if self.spines else 0):
            hops = (f"nexthop via 10.{100 + spine}.{rail}.1" for spine in range(self.spines))
            ip[f"leaf{rail}"].append(f"route add 10.0.0.0/8 {' '.join(hops)}")
        # Every NIC's address is local here, so the local table must come after the NICs' own.
        ip[_HOSTS] += ["link set lo up", "rule add pref 2 lookup local", "rule del pref 0"]
        switches = [namespace for namespace in ip if namespace != _HOSTS]
        hosts = ("rp_filter=0", "accept_local=1", "arp_ignore=1", "arp_announce=2")
        hashing = "net.ipv4.fib_multipath_hash_policy=3 net.ipv4.fib_multipath_hash_fields=0x37"
        return "".join(
            [
                *(f"sysctl -qw net.ipv4.conf.all.{each} net.ipv4.conf.default.{each}\n" for each in hosts),
                _run("ip", _HOSTS, *(f"netns add {switch}" for switch in switches), *veths),
                *(f"ip netns exec {each} sysctl -qw net.ipv4.ip_forward=1 {hashing}\n" for each in switches),
                *(_run("ip", namespace, *lines) for namespace, lines in ip.items()),
                *(_run("tc", namespace, *lines) for namespace, lines in tc.items()),
                _run("rdma", _HOSTS, *nics),
            ]
        )

    def _shaped(self, device):
        """Packets under 64 bytes go ahead, or one direction's data would hold up the other's ACKs."""
        return [
            _shaper(device, self.mbit),
            f"qdisc add dev {device} parent 1:1 handle 2: prio bands 2 priomap{' 1' * 16}",
            f"qdisc add dev {device} parent 2:2 bfifo limit 8m",
            f"filter add dev {device} parent 2: protocol ip u32 match u16 0 0xffc0 at 2 flowid 2:1",
        ]
