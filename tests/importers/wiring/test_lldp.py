"""Ethernet wiring from lldpctl's output."""

import json
import random
import re
import shutil
from contextlib import suppress

import pytest

from tests.importers.wiring.exports import mutate
from topodiag.analysis.audit.run import audit
from topodiag.errors import InputError
from topodiag.importers.topology import load_topology, parse_topology
from topodiag.topology.write import dump_topology


def as_json(rows):
    def entry(interface, name, port, role):
        chassis = {
            "id": {"type": "mac", "value": f"id:{name}"},
            "capability": {"type": role, "enabled": True},
        }
        return {
            interface: {
                "via": "LLDP",
                "chassis": {name: chassis},
                "port": {"id": {"type": "ifname", "value": port}},
            }
        }

    entries = [entry(*row) for row in rows]
    return json.dumps({"lldp": {"interface": entries[0] if len(entries) == 1 else entries}}, indent=1)


def as_json0(rows):
    def entry(interface, name, port, role):
        chassis = {
            "id": [{"value": f"id:{name}"}],
            "name": [{"value": name}],
            "capability": [{"type": role, "enabled": True}],
        }
        return {"name": interface, "via": "LLDP", "chassis": [chassis], "port": [{"id": [{"value": port}]}]}

    return json.dumps({"lldp": [{"interface": [entry(*row) for row in rows]}]})


def as_key_values(rows):
    return "".join(
        f"lldp.{interface}.{line}\n"
        for interface, name, port, role in rows
        for line in (
            "via=LLDP",
            f"chassis.mac=id:{name}",
            f"chassis.name={name}",
            f"chassis.{role}.enabled=on",
            f"port.ifname={port}",
        )
    )


def as_plain(rows):
    return "-----\nLLDP neighbors:\n-----\n" + "".join(
        f"Interface:    {interface}, via: LLDP, RID: 1\n  Chassis:\n    ChassisID:    mac id:{name}\n"
        f"    SysName:      {name}\n    Capability:   {role}, on\n"
        f"  Port:\n    PortID:       ifname {port}\n-----\n"
        for interface, name, port, role in rows
    )


FORMS = as_json, as_json0, as_key_values, as_plain


def host(number, leaves=(0, 1)):
    rails = [
        (f"eth{rail}", f"leaf{leaf}", f"FourHundredGigE1/0/{number}", "Router")
        for rail, leaf in enumerate(leaves)
    ]
    return [*rails, ("eno1", "tor", f"GigabitEthernet1/0/{number}", "Bridge")]


@pytest.fixture
def folder(tmp_path):
    """Save the files of four hosts, and of other devices in their place or beside them."""

    def save(form=as_json, **others):
        (tmp_path / "pod").mkdir(exist_ok=True)
        for name, rows in ({f"gpu{number}": host(number) for number in range(1, 5)} | others).items():
            (tmp_path / "pod" / f"{name}.lldp.txt").write_text(form(rows))
        return tmp_path / "pod"

    return save


def cables(topology):
    return {(cable.a, cable.b, cable.b_port) for cable in topology.cables}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_leaves_and_ports_without_the_management_network(folder, form):
    topology = load_topology(folder(form))
    assert cables(topology) == {
        *((f"gpu{n}/eth{r}", f"leaf{r}", f"FourHundredGigE1/0/{n}") for n in range(1, 5) for r in (0, 1)),
        *((leaf, "fabric", None) for leaf in ("leaf0", "leaf1")),
    }
    assert topology.name == "pod" and topology.switches[-1].assumed
    assert parse_topology(dump_topology(topology), "pod") == topology


@pytest.mark.parametrize(
    "rows, status, found",
    [
        (host(3), 0, []),
        (host(3, (1, 0)), 1, ["miswired:gpu3/eth0", "miswired:gpu3/eth1"]),
        (host(3)[:1], 1, ["missing:gpu3/eth1"]),
        ([], 3, []),
    ],
)
def test_the_audit_finds_a_swap_and_a_dead_port_and_passes_no_silent_host(cli, folder, rows, status, found):
    done, out, _ = cli("topology", "audit", *sorted(folder(gpu3=rows).iterdir()), "--json")
    assert (done, [finding["id"] for finding in json.loads(out)["findings"]]) == (status, found)


def test_the_leaves_own_files_add_the_uplinks(folder):
    def leaf(rail):
        """gpu1 forwards packets, as a host of containers does."""
        below = [
            (f"FourHundredGigE1/0/{n}", f"gpu{n}.site", f"eth{rail}", "Station" if n > 1 else "Router")
            for n in range(1, 5)
        ]
        return [*below, ("swp9", "spine0", f"swp{rail}", "Router")]

    topology = load_topology(
        folder(leaf0=leaf(0), leaf1=leaf(1), spine0=[("swp0", "leaf0", "swp9", "Router")])
    )
    assert {cable for cable in cables(topology) if "/" not in cable[0]} == {
        (f"leaf{r}", "spine0", f"swp{r}") for r in (0, 1)
    }
    assert len(topology.endpoints) == 8


@pytest.mark.parametrize("heard", [[], host(3)[:1]], ids=["nothing", "one rail"])
def test_a_cable_that_only_the_leaf_has_heard_of_is_not_missing(cli, folder, heard):
    leaves = {
        f"leaf{rail}": [
            (f"FourHundredGigE1/0/{n}", f"gpu{n}.site", f"eth{rail}", "Station") for n in range(1, 5)
        ]
        for rail in (0, 1)
    }
    assert cables(load_topology(folder(gpu3=heard, **leaves))) == cables(load_topology(folder()))
    assert cli("topology", "audit", folder(gpu3=heard, **leaves))[0] == 0


def test_rails_chooses_the_interfaces_and_a_copied_file_is_refused(cli, folder):
    status, out, _ = cli("topology", "import", folder(), "--rails", "eno1", "--speed", "1G")
    assert (status, parse_topology(out, "pod").rails) == (0, ("eno1",))
    assert "no host has a neighbour on eth7" in cli("topology", "import", folder(), "--rails", "eth7")[2]
    assert "two cables are listed for leaf0" in cli("topology", "show", folder(gpu2=host(1)))[2]


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_file_gives_a_topology_or_a_clear_error(form):
    rng, read = random.Random(0), 0
    for _ in range(80):
        with suppress(InputError):
            topology = parse_topology(mutate(form(host(1)), rng), "gpu1")
            assert parse_topology(dump_topology(topology), "gpu1") == topology
            audit(topology)
            read += 1
    assert 0 < read < 80


def test_a_switch_keeps_the_management_addresses_that_no_other_has(folder):
    def with_addresses(rows):
        added = r"\g<0>lldp.\1.chassis.mgmt-ip=10.0.0.1\2\nlldp.\1.chassis.mgmt-ip=172.17.0.1\n"
        return re.sub(r"lldp\.(\w+)\.chassis\.name=leaf(\d)\n", added, as_key_values(rows))

    switches = load_topology(folder(with_addresses)).switches
    assert [switch.addresses for switch in switches] == [("10.0.0.10",), ("10.0.0.11",), ()]


def test_real_sites_files(samples, tmp_path):
    assert cables(load_topology(samples / "lldpctl/clnet36.json")) == {
        ("clnet36/eth0", "CL-RLF233", "FourHundredGigE1/0/98")
    }
    found = []
    for form in "json", "json0", "keyvalue":
        (tmp_path / form).mkdir()
        for name, sample in ("node0", "one-neighbour"), ("leaf0", "four-neighbours"):
            shutil.copy(samples / f"lldpctl/{sample}.{form}", tmp_path / form / f"{name}.{form}")
        found.append(cables(load_topology(tmp_path / form)))
    assert (
        found
        == [{("node0/rail0", "leaf0", "n0"), ("leaf0", "spine0", "leaf0"), ("leaf0", "spine1", "leaf0")}] * 3
    )
