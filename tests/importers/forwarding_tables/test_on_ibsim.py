"""Tables that real OpenSM made, as the real tools print them."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.lab.ibsim import ENGINES, Subnet, three_tiers, two_tiers, why_no_ibsim
from tests.needs import unavailable
from topodiag.importers.forwarding_tables import with_routes
from topodiag.importers.topology import load_topology
from topodiag.topology.fabric import Fabric

pytestmark = pytest.mark.slow

HOP = re.compile(r"^\[(\d+)\] -> (?:switch|ca) port", re.M)
SWITCH = re.compile(r'^\[\d+\] -> switch port .*"MF0;([^:]+):', re.M)


@pytest.fixture(autouse=True)
def ibsim():
    if reason := why_no_ibsim():
        unavailable(reason)


def findings(cli, *argv):
    result = json.loads(cli(*argv, "--json")[1])
    return {f["id"]: (f["severity"], f["confirmed"]) for f in result["findings"]}, " ".join(result["notes"])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [two_tiers, three_tiers])
def test_every_format_gives_the_paths_that_ibtracert_does(shape, engine, tmp_path):
    with Subnet(shape()) as subnet:
        subnet.route(engine)
        topology, lids = load_topology(subnet.save("ibnetdiscover")), subnet.lids()
        for switch in topology.switches:
            (tmp_path / switch.name).write_text(subnet.run("ibroute", lids[switch.name]))
        dumps = subnet.save("dump_fts"), subnet.folder / "opensm-lfts.dump", subnet.folder / "opensm.fdbs"
        first, *others = (with_routes(topology, [dump]) for dump in (*dumps, tmp_path))
        assert all(np.array_equal(other.tables.ports, first.tables.ports) for other in others)

        forwarding, rng, lengths = Fabric(first).forwarding, random.Random(0), set()
        for _ in range(16):
            ends = rng.sample(range(len(topology.labels)), 2)
            trace = subnet.run("ibtracert", *(lids[topology.labels[end].replace("/", " ")] for end in ends))
            theirs = list(zip(SWITCH.findall(trace), map(int, HOP.findall(trace)[1:]), strict=True))
            assert forwarding.path(*ends) == theirs
            lengths.add(len(theirs))
    assert max(lengths) == (3 if shape is two_tiers else 5)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_slow_cable_is_named_and_tables_that_changed_confirm_nothing(cli, tmp_path, engine):
    with Subnet(two_tiers(leaves=4, hosts=8, spines=4)) as subnet:
        subnet.route(engine)
        wiring, before = subnet.save("ibnetdiscover"), subnet.save("dump_fts")
        subnet.unlink("leaf3", 16)
        subnet.route(engine)
        after = subnet.save("dump_fts")
        flags = "--topology", wiring, "--routes", before, "--out", tmp_path / "run"
        found, _ = findings(cli, "simulate", *flags, "--fault", "cable:leaf1:11=60%,tx")
        assert found == {"cable:leaf1:11 spine1:3": ("fail", True)}

        found, notes = findings(cli, "analyze", tmp_path / "run", "--routes", before, "--routes", after)
    assert "changed during the run" in notes
    assert not any(confirmed for _, confirmed in found.values())


def test_cables_that_no_route_uses_are_the_subnet_managers_matter(cli):
    with Subnet(three_tiers(pods=3, leaves=4, hosts=4, spines=2, parallel=2, cores=4)) as subnet:
        results = {}
        for engine in "ftree", "minhop":
            subnet.route(engine)
            flags = subnet.save("ibnetdiscover"), "--routes", subnet.save("dump_fts")
            results[engine] = json.loads(cli("topology", "audit", *flags, "--json")[1])["findings"]
    (finding,) = results["minhop"]
    assert (results["ftree"], finding["kind"], finding["confirmed"]) == ([], "routing", False)
    assert "subnet manager" in finding["action"] and "No route uses" in finding["evidence"][0]


def test_tables_go_by_guid_so_they_outlive_a_switchs_new_name():
    with Subnet(two_tiers()) as subnet:
        subnet.route("ftree")
        wiring, dump = subnet.save("ibnetdiscover"), subnet.save("dump_fts")
        tables = with_routes(load_topology(wiring), [dump]).tables
        wiring.write_text(wiring.read_text().replace("spine", "top"))
        renamed = with_routes(replace(load_topology(wiring), name="renamed"), [dump]).tables
    assert not renamed.flaw and np.array_equal(renamed.ports, tables.ports)
