"""Dumps of forwarding tables: as people save them, damaged, of another fabric, and from real OpenSM."""

import gzip
import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.importers.wiring.exports import mutate
from tests.lab.ibsim import ENGINES, Subnet, three_tiers, two_tiers, why_no_ibsim
from tests.needs import unavailable
from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit
from topodiag.errors import InputError
from topodiag.importers.forwarding_tables import with_routes
from topodiag.importers.topology import load_topology
from topodiag.simulate.shapes import Shape
from topodiag.simulate.tables import dump_fts, make_tables, with_port_numbers
from topodiag.topology.fabric import Fabric
from topodiag.topology.tables import TABLES_FILE, load_tables, save_tables
from topodiag.topology.write import dump_topology

POD = replace(with_port_numbers(Shape(4, 2, nodes_per_leaf=4, spines=2).build()), routing="static")
TABLES = make_tables(Fabric(POD), np.ones(len(POD.cables), bool))
DUMP = "".join(dump_fts(TABLES, POD))


@pytest.mark.parametrize(
    "content",
    [
        DUMP.replace("\n", "\r\n"),
        DUMP.encode("utf-16"),
        gzip.compress(DUMP.encode()),
        f"$ sudo dump_fts\nibwarn: [12] a warning\n{DUMP}$ ",
        re.sub(r"(?m)^", "    ", DUMP),
        re.sub(r" +", "\t", DUMP),
        DUMP + DUMP,
    ],
    ids=["CRLF", "UTF-16", "gzip", "pasted with its prompt", "indented", "tabs", "twice"],
)
def test_a_dump_reads_the_same_however_it_was_saved(saved, content):
    tables = with_routes(POD, [saved(content)]).tables
    assert not tables.flaw and np.array_equal(tables.ports, TABLES.ports)


@pytest.mark.parametrize(
    "content, said",
    [
        ("", "empty|no unicast forwarding table"),
        (dump_topology(POD), "no unicast forwarding table"),
        (DUMP[: DUMP.rindex("0x0003")], "cut short"),
        (re.sub(r"0x0003 \d+", "0x0003 ", DUMP), "cut short or damaged"),
        (gzip.compress(DUMP.encode())[:-20], "cut short or damaged"),
        (DUMP.replace("(leaf", "(edge").replace("(spine", "(top"), "none of its switches"),
    ],
    ids=["empty", "a topology", "no last rows", "a row with no port", "half an archive", "another fabric"],
)
def test_a_bad_dump_is_refused_with_its_cause_before_anything_is_written(cli, saved, tmp_path, content, said):
    flags = "--routes", saved(content, "tables"), "--out", tmp_path / "run"
    status, _, error = cli("topology", "audit", saved(dump_topology(POD)), *flags)
    assert (status, bool(re.search(said, error)), (tmp_path / "run").exists()) == (2, True, False), error


@pytest.mark.parametrize(
    "content, said",
    [
        (DUMP[DUMP.index("Unicast", 1) :], "no table for leaf0"),
        (DUMP[: DUMP.rindex("Unicast")], "cannot be followed"),
        (DUMP.replace(POD.endpoints[0].node, POD.endpoints[2].node), "where the topology has"),
    ],
    ids=["a leaf is missing", "a spine is missing", "a host has moved"],
)
def test_tables_that_do_not_fit_the_cables_are_set_aside(cli, saved, content, said):
    status, out, _ = cli(
        "topology", "audit", saved(dump_topology(POD)), "--routes", saved(content, "t"), "--json"
    )
    (note,) = (note for note in json.loads(out)["notes"] if "set aside" in note)
    assert (status, said in note) == (0, True), note


def test_a_damaged_dump_gives_a_result_or_a_clear_error(saved, cases=120):
    rng, refused = random.Random(0), 0
    for _ in range(cases):
        try:
            topology = with_routes(POD, [saved(mutate(DUMP, rng))])
        except InputError as error:
            assert error.remedy and len(str(error)) < 1000
            refused += 1
        else:
            assert not any(finding.confirmed for finding in analyze(audit(topology)).findings)
    assert 0 < refused < cases


def test_a_run_folder_keeps_the_tables_and_says_if_they_are_damaged(tmp_path):
    save_tables(TABLES, tmp_path)
    stored = load_tables(tmp_path)
    assert (stored.switches, stored.endpoints, stored.read_again) == (TABLES.switches, TABLES.endpoints, True)
    assert np.array_equal(stored.ports, TABLES.ports)
    (tmp_path / TABLES_FILE).write_bytes((tmp_path / TABLES_FILE).read_bytes()[:-30])
    with pytest.raises(InputError, match="is damaged"):
        load_tables(tmp_path)


def test_the_real_tools_files_all_hold_the_same_tables(samples, saved):
    folder = samples / "routes/rail256-ftree"
    topology = load_topology(saved(gzip.decompress((folder / "ibnetdiscover.txt.gz").read_bytes())))
    dumps = [path for path in folder.iterdir() if re.search("fts|fdbs", path.name)]
    first, *others = (with_routes(topology, [dump]).tables for dump in dumps)
    assert others and not first.flaw and all(np.array_equal(t.ports, first.ports) for t in others)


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
@pytest.mark.slow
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
@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_tables_go_by_guid_so_they_outlive_a_switchs_new_name():
    with Subnet(two_tiers()) as subnet:
        subnet.route("ftree")
        wiring, dump = subnet.save("ibnetdiscover"), subnet.save("dump_fts")
        tables = with_routes(load_topology(wiring), [dump]).tables
        wiring.write_text(wiring.read_text().replace("spine", "top"))
        renamed = with_routes(replace(load_topology(wiring), name="renamed"), [dump]).tables
    assert not renamed.flaw and np.array_equal(renamed.ports, tables.ports)
