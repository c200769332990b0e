"""Ethernet wiring from the switches' tables of LLDP neighbours."""

import json
import random
import re
from contextlib import suppress

import pytest

from tests.importers.wiring.exports import mutate
from tests.importers.wiring.test_lldp import as_json, as_plain
from topodiag.errors import InputError
from topodiag.importers.topology import load_plan, load_topology, parse_topology
from topodiag.importers.wiring.lldp_tables import read_tables
from topodiag.topology.write import dump_topology

# Each vendor's prompt, its header, and a row. A rule of dashes is `=`.
VENDORS = {
    "SONiC": (
        "admin@{}:~$ show lldp table\nCapability codes: (R) Router, (B) Bridge, (O) Other",
        "LocalPort|RemoteDevice|RemotePortID|Capability|RemotePortDescr\n=",
        "{own}|{name}|{port}||to rack 4",
    ),
    "EOS": (
        "{}#show lldp neighbors\nLast table change time   : 0:04:11 ago\nNumber of table inserts  : 6\n",
        "Port|   Neighbor Device ID|  Neighbor Port ID|TTL\n=",
        "{short}|{name}|{port}|120",
    ),
    "NX-OS": (
        "{}(config)# sh lldp nei\nCapability codes:\n  (R) Router, (B) Bridge",
        "Device ID|Local Intf|Hold-time|Capability|Port ID",
        "{name}|{short}|120|BR|{port}",
    ),
    "IOS XR": (
        "RP/0/RP0/CPU0:{}#show lldp neighbors\nMon Jan  4 09:00:00.120 UTC",
        "Device ID|Local Intf|Hold-time|Capability|Port ID",
        "{name}|{own}|120||{port}",
    ),
    "Junos": (
        "{{master:0}}\nops@{}> show lldp neighbors",
        "Local Interface|Parent Interface|Chassis Id|Port info|System Name",
        "{own}|-|02:00:00:00:00:01|{port}|{name}",
    ),
    "Cumulus 4": (
        "cumulus@{}:mgmt:~$ net show lldp\n",
        "LocalPort|Speed|Mode|RemoteHost|RemotePort\n=",
        "{own}|400G|Interface/L3|{name}|{port}",
    ),
    "Cumulus 5": (
        "cumulus@{}:mgmt:~$ nv show interface lldp",
        "Interface|Speed|Type|Remote Host|Remote Port\n=",
        "{own}|400G|swp|{name}|{port}",
    ),
    "OS10": (
        "{}# show lldp neighbors",
        "Loc PortID|Rem Host Name|Rem Port Id|Rem Chassis Id\n" + "-" * 80,
        "{own}|{name}|{port}|02:00:00:00:00:01",
    ),
    "Onyx": (
        "{} [standalone: master] # show lldp remote\n" + "-" * 80,
        "Local Interface|Device ID|Port ID|System Name\n" + "-" * 80,
        "{own}|02:00:00:00:00:01|{port}|{name}",
    ),
    "Huawei": (
        "<{}>display lldp neighbor brief",
        "Local Interface|Exptime(s)|Neighbor Interface|Neighbor Device\n" + "-" * 80,
        "{own}|101|{port}|{name}",
    ),
    "H3C": (
        "[{}]display lldp neighbor-information list\nChassis ID : * -- -- Nearest nontpmr bridge neighbor",
        "Local Interface|Chassis ID|Port ID|System Name",
        "{own}|0200-0000-0001|{port}|{name}",
    ),
}
CABLES = [
    *((f"gpu{n}", f"eth{r}", f"leaf{r}", f"Ethernet{n}") for n in range(1, 5) for r in (1, 2)),
    *(
        (f"leaf{r}", f"Ethernet{8 + 2 * s + i}", f"spine{s}", f"Ethernet{2 * r + i}")
        for r in (1, 2)
        for s in (1, 2)
        for i in (0, 1)
    ),
]
SWITCHES = "leaf1", "leaf2", "spine1", "spine2"


def rows_of(device, cables=CABLES):
    both_ways = [*cables, *((*cable[2:], *cable[:2]) for cable in cables)]
    return [(own, f"{name}.site.example", port) for near, own, name, port in both_ways if near == device]


def table(switch, rows, vendor="EOS"):
    prompt, header, row = VENDORS[vendor]
    header = header.replace("\n=", "\n" + "|".join(["-" * 22] * (header.count("|") + 1)))
    rows = [*rows, ("Management1", "tor", "Gi1/0/7")]
    lines = [row.format(own=own, short=own.replace("Ethernet", "Et"), name=n, port=p) for own, n, p in rows]
    cells = (line.split("|") for line in (*header.split("\n"), *lines))
    return prompt.format(switch) + "".join("\n" + "".join(f"{c:24}" for c in own) for own in cells) + "\n"


def session(vendor="EOS", cables=CABLES, switches=SWITCHES, said=lambda name, port: port):
    def rows(switch):
        return [(own, name, said(name, port)) for own, name, port in rows_of(switch, cables)]

    return "".join(table(switch, rows(switch), vendor) for switch in switches)


def wiring(topology):
    return sorted(
        (*(c.a.split("/") if "/" in c.a else (c.a, c.a_port)), c.b, c.b_port) for c in topology.cables
    )


def by_mac(name, port):
    return f"0200.0000.0{name[3]}0{port[3]}" if name.startswith("gpu") else port


SAVED = {
    "as printed": lambda text: text,
    "spacing lost": lambda text: re.sub(r"  +", " ", text),
    "tabs": lambda text: re.sub(r"(?<=\S)  +", "\t", text),
    "indented": lambda text: "    " + text.replace("\n", "\n    "),
    "paged": lambda text: re.sub(
        r"\n(?=Et\w*2 |gpu2)", "\n --More-- " + "\b" * 10 + " " * 10 + "\b" * 10, text
    ),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("vendor", VENDORS)
def test_every_vendors_tables_give_each_cable_once(vendor, saved):
    topology = parse_topology(SAVED[saved](session(vendor)), "pod.txt")
    assert wiring(topology) == sorted(CABLES) and not topology.incomplete
    assert {cable.gbytes_per_s for cable in topology.cables} == {50 if "Cumulus" in vendor else None}


def test_files_with_no_prompt_or_a_default_one_are_named_after_their_switches(tmp_path):
    for switch in SWITCHES:
        text = table("localhost", rows_of(switch))
        (tmp_path / f"{switch}_show_lldp_neighbors.txt").write_text(
            text[text.index("Last") * (switch < "s") :]
        )
    topology = load_topology(tmp_path)
    assert wiring(topology) == sorted(CABLES)
    assert parse_topology(dump_topology(topology), tmp_path.name) == topology


@pytest.mark.parametrize(
    "alias",
    [lambda n: f"Hu{n}", lambda n: f"etp{n // 2 + 1}{'ab'[n % 2]}", lambda n: "uplink to a leaf"],
    ids=["short", "alias", "description"],
)
def test_a_switchs_own_name_for_a_port_takes_precedence(alias):
    def said(name, port):
        return port if name.startswith("gpu") else alias(int(port.removeprefix("Ethernet")))

    assert wiring(parse_topology(session("Junos", said=said), "pod")) == sorted(CABLES)


SWAPPED = [(a, {"eth1": "eth2", "eth2": "eth1"}[p] if a == "gpu3" else p, b, q) for a, p, b, q in CABLES]


@pytest.mark.parametrize(
    "cables, found",
    [
        (CABLES, []),
        (SWAPPED, ["miswired:gpu3/eth1", "miswired:gpu3/eth2"]),
        (CABLES[1:], ["missing:gpu1/eth1"]),
        (CABLES[:-1], ["uplinks:leaf2"]),
    ],
)
def test_the_audit_finds_a_swap_and_what_is_missing(cli, write, cables, found):
    status, out, _ = cli("topology", "audit", write("pod.txt", session(cables=cables)), "--json")
    assert (status, [finding["id"] for finding in json.loads(out)["findings"]]) == (bool(found), found)


def test_a_plan_may_write_the_ports_short(cli, write):
    rows = "".join(",".join(cable).replace("Ethernet", "Eth") + "\n" for cable in CABLES)
    plan = write("plan.csv", "Local Device,Local Port,Remote Device,Remote Port\n" + rows)
    status, out, _ = cli("topology", "audit", write("pod.txt", session()), "--against", plan, "--json")
    assert (status, json.loads(out)["findings"]) == (0, []) and "numbers ports differently" not in out
    tabbed = plan.read_text().replace(",", "\t")
    assert wiring(parse_topology(tabbed, "plan.tsv")) == wiring(load_topology(plan))


def test_hosts_that_give_only_mac_addresses_get_their_nics_from_rails_or_their_own_files(
    cli, write, tmp_path
):
    (tmp_path / "pod").mkdir()
    file = write("pod/switches.txt", session(said=by_mac))
    assert any("swapped unseen" in note for note in load_topology(file).notes)
    status, out, _ = cli("topology", "import", file, "--rails", "eth[1-2]")
    assert (status, wiring(parse_topology(out, "pod"))) == (0, sorted(CABLES))
    for host in "gpu1", "gpu2", "gpu3", "gpu4":
        write(f"pod/{host}.json", as_json([(*row, "Router") for row in rows_of(host, SWAPPED)]))
    assert wiring(load_topology(tmp_path / "pod")) == sorted(SWAPPED)


def test_the_lldpctl_of_switches_alone_is_enough(write, tmp_path):
    for switch in SWITCHES:
        write(f"{switch}.txt", as_plain([(*row, "Router") for row in rows_of(switch)]))
    assert wiring(load_topology(tmp_path)) == sorted(CABLES)


def test_a_nameless_neighbour_leaves_the_audit_incomplete_unless_its_host_speaks_too():
    firmware = ("Ethernet1", "", "0200.0000.0099")
    assert not parse_topology(table("leaf1", [firmware, *rows_of("leaf1")]), "pod").incomplete
    rows = [firmware, *(row for row in rows_of("leaf1") if row[0] != "Ethernet1")]
    assert "Ethernet1" in parse_topology(table("leaf1", rows), "pod").incomplete[0]


@pytest.mark.parametrize(
    "text, problem",
    [
        (session(switches=("leaf1", "spine1", "spine2")), "no file has the neighbours of that leaf"),
        (session(switches=("spine1",)), "only other switches"),
        (session(switches=("leaf1", "leaf1")), "second file for leaf1"),
        (session(switches=("leaf1",)) + "Total entries displayed: 64\n", "should have 64 rows"),
        (session(switches=("leaf1",)) + "Et7      gpu", "cut short"),
    ],
    ids=lambda value: value[:12],
)
def test_what_lacks_part_of_the_wiring_is_refused(text, problem):
    with pytest.raises(InputError, match=problem):
        parse_topology(text, "pod")


def test_ciscos_long_names():
    header = "Device ID           Local Intf     Hold-time  Capability      Port ID\n"
    rows = (
        "gpu-hall2-row07-n001.site\n                    Eth1/1         120        S               ens1\n"
        "gpu-hall2-row07-n002Eth1/2         120                        ens1\n"
    )
    (read,) = read_tables(header + rows, "leaf1")
    assert [(n.interface, n.name, n.port) for n in read.neighbours] == [
        ("Ethernet1/1", "gpu-hall2-row07-n001.site", "ens1"),
        ("Ethernet1/2", "gpu-hall2-row07-n002", "ens1"),
    ]


def test_nvue_lists_every_interface_with_its_addresses():
    rows = [
        ("Interface", "Admin Status", "Oper Status", "Speed", "Remote Host", "Remote Port", "Summary"),
        ("lo", "up", "unknown", "", "", "", "IP Address: 10.255.0.1/32"),
        ("", "", "", "", "", "", "IP Address: 127.0.0.1/8"),
        ("swp1", "up", "up", "400G", "gpu1", "eth1", ""),
        ("swp2", "up", "down", "", "", "", ""),
        ("swp9", "up", "up", "400G", "spine1", "swp1", "IP Address:   10.1.0.1/31"),
    ]
    topology = parse_topology("".join("".join(f"{c:14}" for c in row) + "\n" for row in rows), "leaf1.txt")
    assert [(c.a, c.b, c.a_address) for c in topology.cables] == [
        ("gpu1/eth1", "leaf1", None),
        ("leaf1", "spine1", "10.1.0.1"),
    ]
    assert topology.switches[0].addresses == ("10.255.0.1",)


@pytest.mark.parametrize("vendor", ["SONiC", "EOS", "NX-OS"])
def test_a_damaged_file_gives_a_topology_or_a_clear_error(vendor):
    rng, read = random.Random(0), 0
    for _ in range(30):
        with suppress(InputError):
            topology = parse_topology(mutate(session(vendor), rng), "pod")
            assert parse_topology(dump_topology(topology), "pod") == topology
            read += 1
    assert 0 < read < 30


def test_real_sites_files(samples):
    assert wiring(load_plan(samples / "switch-lldp/eos-neighbors.txt")) == [
        ("eos-neighbors", f"Ethernet{n}", "arista2", f"Ethernet{n}") for n in range(2, 8)
    ]
    assert wiring(load_plan(samples / "switch-lldp/sonic-table.txt")) == [
        ("sonic-table", f"Ethernet{108 + 4 * n}", f"T1-{n}", "hundredGigE1/2") for n in (1, 2)
    ]
