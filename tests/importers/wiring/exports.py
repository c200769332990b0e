"""Fabrics as other tools print them, after those tools' own format strings."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace

from topodiag.hostrange import compress
from topodiag.importers.topology import parse_topology
from topodiag.topology.layout import Layout, wire_layout
from topodiag.topology.model import Cable, Endpoint, Node, Switch, Topology

GENERATIONS = {3.125: ("EDR", "25.78125"), 6.25: ("HDR", "53.125"), 12.5: ("NDR", "106.25")}
"""By a lane's GB/s."""


def fabric(nodes=8, rails=4, nodes_per_leaf=4, spines=2, links=2, arrangement="rail-optimized"):
    """Return a healthy NDR fabric with every switch port numbered."""
    hosts = [Node(f"gpu{i:03}") for i in range(1, nodes + 1)]
    endpoints = [Endpoint(host.name, f"mlx5_{rail}") for host in hosts for rail in range(rails)]
    layout = Layout(50.0, arrangement, nodes_per_leaf, spines, links, 50.0)
    return with_ports(wire_layout("pod", hosts, endpoints, layout))


def wired(cables):
    """Return the fabric of some `(a, b)` cables at NDR, or `(a, b, GB/s)`."""
    names = dict.fromkeys(name for cable in cables for name in cable[:2])
    endpoints = tuple(Endpoint(*name.split("/")) for name in names if "/" in name)
    nodes = tuple(map(Node, dict.fromkeys(endpoint.node for endpoint in endpoints)))
    switches = tuple(Switch(name) for name in names if "/" not in name)
    return with_ports(
        Topology("pod", nodes, endpoints, switches, tuple(Cable(*(*c, 50.0)[:3]) for c in cables))
    )


def with_ports(topology):
    counters = defaultdict(lambda: itertools.count(1))

    def port(name):
        return None if "/" in name else str(next(counters[name]))

    cables = (replace(c, a_port=port(c.a), b_port=port(c.b), lanes=4) for c in topology.cables)
    return replace(topology, cables=tuple(cables))


def wiring(topology, ports=True):
    """Return the cables in a form that ignores their order and direction."""
    return sorted(
        (
            sorted([(c.a, (ports and c.a_port) or ""), (c.b, (ports and c.b_port) or "")]),
            c.gbytes_per_s,
        )
        for c in topology.cables
    )


class Subnet:
    """A topology with GUIDs, LIDs and node descriptions."""

    def __init__(self, topology, describe=None):
        names = [*(switch.name for switch in topology.switches), *topology.labels]
        self.lid = {name: i for i, name in enumerate(names, 1)}
        self.guid = {name: 0x0002C90300000000 + 16 * lid for name, lid in self.lid.items()}
        self.text = {n: n.replace("/", " ") if "/" in n else f"MF0;{n}:MQM9700/U1" for n in names}
        self.text |= describe or {}
        self.ports = {name: [] for name in names}
        for c in topology.cables:
            rate = c.lanes, *GENERATIONS[c.gbytes_per_s / c.lanes]
            self.ports[c.a].append((int(c.a_port or 1), c.b, int(c.b_port or 1), *rate))
            self.ports[c.b].append((int(c.b_port or 1), c.a, int(c.a_port or 1), *rate))
        self.ports = {name: sorted(ports) for name, ports in self.ports.items() if ports}


def ibnetdiscover(topology, describe=None):
    net, lines = (
        Subnet(topology, describe),
        ["#", "# Topology file: generated on Mon Jan  5 10:00:00 2026", "#"],
    )

    def node_id(name):
        return f'"{"H" if "/" in name else "S"}-{net.guid[name]:016x}"'

    def port_guid(name):
        return f"({net.guid[name]:x}) " if "/" in name else ""

    for name, ports in net.ports.items():
        lines += ["", "vendid=0x2c9", "devid=0x1021", f"sysimgguid=0x{net.guid[name]:x}"]
        if "/" in name:
            lines.append(f'Ca\t1 {node_id(name)}\t\t# "{net.text[name]}"')
        else:
            lines.append(
                f'Switch\t65 {node_id(name)}\t\t# "{net.text[name]}" base port 0 lid {net.lid[name]} lmc 0'
            )
        own = f"lid {net.lid[name]} lmc 0 " if "/" in name else ""
        for port, far, far_port, lanes, generation, _ in ports:
            lines.append(
                f"[{port}]{port_guid(name)}\t{node_id(far)}[{far_port}]{port_guid(far)}\t\t"
                f'# {own}"{net.text[far]}" lid {net.lid[far]} {lanes}x{generation}'
            )
    return "\n".join(lines) + "\n"


def ibnetdiscover_ports(topology, describe=None):
    net = Subnet(topology, describe)

    def half(name, port):
        return f"{'CA' if '/' in name else 'SW'} {net.lid[name]:5} {port:2} 0x{net.guid[name]:016x}"

    return "".join(
        f"{half(name, port)} {lanes}x {generation} - {half(far, far_port)} "
        f"( '{net.text[name]}' - '{net.text[far]}' )\n"
        for name, ports in net.ports.items()
        for port, far, far_port, lanes, generation, _ in ports
    )


def iblinkinfo(topology, describe=None, line=False):
    net, lines = Subnet(topology, describe), []
    for name, ports in reversed(net.ports.items()):
        guid, text = f"0x{net.guid[name]:016x}", net.text[name]
        if not line:
            lines.append(f"CA: {text}:" if "/" in name else f"Switch: {guid} {text}:")
        start = f'{guid} "{text:>30}" ' if line else f"      {guid} " if "/" in name else "      "
        start += f"{net.lid[name]:6} "
        for port, far, far_port, lanes, _, rate in ports:
            far_guid = f"0x{net.guid[far]:016x} " if line else ""
            lines.append(
                f"{start}{port:4}[  ] ==({lanes:2}X {rate:>13} Gbps Active/  LinkUp)==>  "
                f'{far_guid}{net.lid[far]:6} {far_port:4}[  ] "{net.text[far]}" ( )'
            )
        if "/" not in name:
            lines.append(f'{start}{254:4}[  ] ==(                Down/ Polling)==>             [  ] "" ( )')
    return "\n".join(lines) + "\n"


def iblinkinfo_line(topology, describe=None):
    return iblinkinfo(topology, describe, line=True)


def lst(topology, describe=None, both_ends=True):
    net = Subnet(topology, describe)

    def half(name, port):
        guids = " ".join(f"{which}GUID:{net.guid[name]:016x}" for which in ("System", "Node", "Port"))
        return (
            f"{{ {'CA Ports:01' if '/' in name else 'SW Ports:41'} {guids} VenID:02C9 DevID:D2F2 Rev:A0 "
            f"{{{net.text[name]}}} LID:{net.lid[name]:04X} PN:{port:02X} }}"
        )

    speeds = {"EDR": 25, "HDR": 50, "NDR": 100}
    return "".join(
        f"{half(name, port)} {half(far, far_port)} PHY={lanes}x LOG=ACT SPD={speeds[generation]}\n"
        for name, ports in net.ports.items()
        for port, far, far_port, lanes, generation, _ in ports
        if both_ends or name < far
    )


def _ends(cable):
    return [
        name.split("/") if "/" in name else [name, port]
        for name, port in ((cable.a, cable.a_port), (cable.b, cable.b_port))
    ]


def cut_sheet(topology):
    rows = (",".join([*a, *b, f"{c.gbytes_per_s * 8:g}G"]) for c in topology.cables for a, b in [_ends(c)])
    return "\n".join(["A Device,A Port,B Device,B Port,Speed", *rows]) + "\n"


def dot(topology):
    edges = (
        '  "{}":"{}" -- "{}":"{}" [speed="{:g}G"];'.format(*a, *b, c.gbytes_per_s * 8)
        for c in topology.cables
        for a, b in [_ends(c)]
    )
    return "\n".join(["graph plan {", *edges, "}"]) + "\n"


def _children(topology):
    below = {switch.name: {} for switch in topology.switches}
    for cable in topology.cables:
        below[cable.b][cable.a.partition("/")[0]] = None
    return [(name, "leaf" in name, compress(children)) for name, children in below.items()]


def slurm_conf(topology):
    return "".join(
        f"SwitchName={name} {'Nodes' if is_leaf else 'Switches'}={below}\n"
        for name, is_leaf, below in _children(topology)
    )


def slurm_yaml(topology):
    return "- topology: main\n  tree:\n    switches:\n" + "".join(
        f"      - switch: {name}\n        {'nodes' if is_leaf else 'children'}: {below}\n"
        for name, is_leaf, below in _children(topology)
    )


def host_file(topology):
    return "".join(f"{node.name} slots=8\n" for node in topology.nodes)


NVIDIA_SMI = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV18\tNV18\tNV18\tPXB\tNODE\tSYS\t0-55\t0\t\tN/A
GPU1\tNV18\t X \tNV18\tNV18\tPXB\tNODE\tSYS\t0-55\t0\t\tN/A
GPU2\tNV18\tNV18\t X \tNV18\tSYS\tSYS\tPIX\t56-111\t1\t\tN/A
GPU3\tNV18\tNV18\tNV18\t X \tSYS\tSYS\tPIX\t56-111\t1\t\tN/A
NIC0\tPXB\tPXB\tSYS\tSYS\t X \tNODE\tSYS
NIC1\tNODE\tNODE\tSYS\tSYS\tNODE\t X \tSYS
NIC2\tSYS\tSYS\tPIX\tPIX\tSYS\tSYS\t X

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_9
  NIC2: mlx5_1
"""

INFINIBAND = (ibnetdiscover, ibnetdiscover_ports, iblinkinfo, iblinkinfo_line, lst)
CABLE_LISTS = (*INFINIBAND, cut_sheet, dot)
ALL = (*CABLE_LISTS, slurm_conf, slurm_yaml, host_file)


JUNK = [*"\"'[]{}(),:;=#-/\\*&<>\n\t 0", "9" * 5000, "-1", "1e999", "²", "\x07", "\x85", "null", "[1-9]", ""]


def parse(text):
    return parse_topology(text, "pod")


def mutate(text, rng):
    pieces = rng.choice([text.splitlines(keepends=True), re.findall(r"\w+|\W", text), list(text)])
    for _ in range(rng.randint(1, 3)):
        i = rng.randrange(len(pieces) + 1)
        other = rng.choice(pieces or [""])
        pieces[i : rng.choice([i, i + 1, i + 1, i + 1, len(pieces)])] = [
            rng.choice(["", other, rng.choice(JUNK)])
        ]
    return "".join(pieces)
